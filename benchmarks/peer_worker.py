"""Time one engine through its Python API. versus_peers.py runs this script in that engine's environment.

It reads a JSON job from standard input, and prints one line of JSON measurements per round.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

Prompts = list[list[int]]
Measurements = dict[str, float]
# Takes the prompts and `max_tokens`, and yields the index of a prompt each time that it receives a token.
TokenGenerator = Callable[[Prompts, int], Iterator[int]]
OUTPUT_TOKENS = 48
SECOND_TURN_TOKENS = 32
RESULT_PREFIX = "RESULT "


def record_token_times(generate_tokens: TokenGenerator, prompts: Prompts, max_tokens: int) -> list[list[float]]:
    """Return the arrival time of each token of each prompt, in seconds from the start of the call."""
    token_times: list[list[float]] = [[] for _ in prompts]
    start_time = time.perf_counter()
    for prompt_index in generate_tokens(prompts, max_tokens):
        token_times[prompt_index].append(time.perf_counter() - start_time)
    return token_times


def measure_round(generate_tokens: TokenGenerator, prompts: Prompts) -> Measurements:
    """Time two turns. The second turn adds the last SECOND_TURN_TOKENS of each prompt.

    Decode throughput is measured over the interval in which all conversations are decoding.
    """
    cold_times = record_token_times(generate_tokens, [prompt[:-SECOND_TURN_TOKENS] for prompt in prompts], 1)
    warm_times = record_token_times(generate_tokens, prompts, OUTPUT_TOKENS)
    overlap_start = max(times[0] for times in warm_times)
    overlap_end = min(times[-1] for times in warm_times)
    if len(prompts) > 1 and overlap_end <= overlap_start:  # The engine serves the requests sequentially.
        num_tokens = sum(len(times) - 1 for times in warm_times)
        seconds = sum(times[-1] - times[0] for times in warm_times)
    else:
        num_tokens = sum(overlap_start < arrival <= overlap_end for times in warm_times for arrival in times)
        seconds = overlap_end - overlap_start
    return {"cold_s": max(times[0] for times in cold_times), "next_s": overlap_start, "decode": num_tokens / seconds}


def load_kvcompact(job: dict[str, Any], overrides: Measurements) -> TokenGenerator:
    from kvcompact import LLM
    from kvcompact.core.sampling import SamplingParams
    from kvcompact.tokenization.prompt import Prompt

    # The documented API has no token ids as input and no per-token events, so this steps the engine directly.
    engine = LLM(job["model"], speculation=False, **job["options"]).engine

    def generate_tokens(prompts: Prompts, max_tokens: int) -> Iterator[int]:
        sampling_params = SamplingParams(max_tokens, ignore_eos=True)
        requests = [engine.add_prompt(Prompt(prompt, 0), sampling_params) for prompt in prompts]
        engine.reset_peak_pages()
        while engine.has_unfinished_requests:
            yield from (requests.index(event.request) for event in engine.step())
        overrides["kv_bytes"] = engine.get_stats().peak_used_pages * engine.page_bytes

    return generate_tokens


def load_vllm(job: dict[str, Any], _: Measurements) -> TokenGenerator:
    from vllm import LLM, SamplingParams

    engine = LLM(
        job["model"],
        dtype=job["dtype"],
        max_model_len=job["max_context"],
        kv_cache_memory_bytes=job["kv_memory"],
        hf_overrides={"max_position_embeddings": job["max_context"]},
        enforce_eager=job["vllm_eager"],
    ).llm_engine
    call_counter = itertools.count()

    def generate_tokens(prompts: Prompts, max_tokens: int) -> Iterator[int]:
        sampling_params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
        call_index = next(call_counter)
        for prompt_index, prompt in enumerate(prompts):
            engine.add_request(f"{prompt_index} {call_index}", {"prompt_token_ids": prompt}, sampling_params)
        while engine.has_unfinished_requests():
            yield from (int(output.request_id.split()[0]) for output in engine.step())

    return generate_tokens


def load_transformers(job: dict[str, Any], overrides: Measurements) -> TokenGenerator:
    """The first turn prefills one prompt and copies its cache; its time is multiplied by the number of prompts."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"], device_map="auto")
    first_turn_caches: list[Any] = []

    @torch.inference_mode()
    def generate_tokens(prompts: Prompts, max_tokens: int) -> Iterator[int]:
        is_first_turn = max_tokens == 1
        start_time = time.perf_counter()
        token_ids = prompts[:1] if is_first_turn else [prompt[-SECOND_TURN_TOKENS:] for prompt in prompts]
        cache: Any = None if is_first_turn else first_turn_caches.pop()
        for _ in range(max_tokens):
            input_ids = torch.tensor(token_ids, device=model.device)
            output = model(input_ids=input_ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            token_ids = output.logits.argmax(-1).tolist()
            cache = output.past_key_values
            yield from range(len(prompts))
        if is_first_turn:
            overrides["cold_s"] = (time.perf_counter() - start_time) * len(prompts)
            cache.batch_repeat_interleave(len(prompts))
            first_turn_caches.append(cache)

    return generate_tokens


def load_llama_cpp(job: dict[str, Any], overrides: Measurements) -> TokenGenerator:
    """The first turn prefills one prompt and copies its cache; its time is multiplied by the number of prompts."""
    import llama_cpp
    import numpy as np

    model_params = llama_cpp.llama_model_default_params()
    model_params.n_gpu_layers = 999
    context_params = llama_cpp.llama_context_default_params()
    context_params.n_ctx = job["conversations"] * (job["max_context"] + 256)
    context_params.n_seq_max = job["conversations"]
    context_params.n_threads = job["threads"]
    context_params.n_threads_batch = job["threads"]
    batch_size = context_params.n_batch
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(job["gguf"].encode(), model_params)
    context = llama_cpp.llama_init_from_model(model, context_params)
    batch = llama_cpp.llama_batch_init(batch_size, 0, 1)
    kv_memory = llama_cpp.llama_get_memory(context)
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def decode_batch(token_ids: Prompts, start_position: int) -> Prompts:
        """Append equally many tokens to each sequence, and return each sequence's greedy next token."""
        length = len(token_ids[0])
        batch.n_tokens = len(token_ids) * length
        for row, (sequence_id, offset) in enumerate(itertools.product(range(len(token_ids)), range(length))):
            batch.token[row] = token_ids[sequence_id][offset]
            batch.pos[row] = start_position + offset
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = sequence_id
            batch.logits[row] = offset + 1 == length
        assert llama_cpp.llama_decode(context, batch) == 0
        pointers = (llama_cpp.llama_get_logits_ith(context, row) for row in range(length - 1, batch.n_tokens, length))
        return [[int(np.ctypeslib.as_array(pointer, (vocab_size,)).argmax())] for pointer in pointers]

    def prefill_and_copy(prompt: list[int], num_sequences: int) -> None:
        llama_cpp.llama_memory_clear(kv_memory, False)
        start_time = time.perf_counter()
        for position in range(0, len(prompt), batch_size):
            decode_batch([prompt[position : position + batch_size]], position)
        overrides["cold_s"] = (time.perf_counter() - start_time) * num_sequences
        for sequence_id in range(1, num_sequences):
            llama_cpp.llama_memory_seq_cp(kv_memory, 0, sequence_id, -1, -1)
        # llama.cpp defers the copies to the next decode, so one dummy token triggers them here.
        decode_batch([[0]] * num_sequences, len(prompt))
        llama_cpp.llama_memory_seq_rm(kv_memory, -1, len(prompt), -1)

    def generate_tokens(prompts: Prompts, max_tokens: int) -> Iterator[int]:
        if max_tokens == 1:
            prefill_and_copy(prompts[0], len(prompts))
            yield from range(len(prompts))
            return
        position = len(prompts[0]) - SECOND_TURN_TOKENS
        token_ids = [prompt[-SECOND_TURN_TOKENS:] for prompt in prompts]
        for _ in range(max_tokens):
            next_token_ids = decode_batch(token_ids, position)
            position += len(token_ids[0])
            token_ids = next_token_ids
            yield from range(len(prompts))

    return generate_tokens


# A loader's generator may write to `overrides` the measurements that add to or replace those of `measure_round`.
ENGINE_LOADERS = {
    "kvcompact": load_kvcompact,
    "vllm": load_vllm,
    "transformers": load_transformers,
    "llama.cpp": load_llama_cpp,
}


def main() -> None:
    job = json.load(sys.stdin)
    overrides: Measurements = {}
    generate_tokens = ENGINE_LOADERS[job["engine"]](job, overrides)
    for prompts in job["rounds"]:
        print(RESULT_PREFIX + json.dumps(measure_round(generate_tokens, prompts) | overrides), flush=True)


if __name__ == "__main__":
    main()
