"""Compares decoding with and without speculation, on a reply that copies a file and on free prose."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kvcompact.config.args import EngineArgs
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.base import BaseEngine
from kvcompact.engine.factory import create_engine, load_model
from kvcompact.tokenization.prompt import Prompt

SOURCE_FILES = [json.encoder.__file__, json.decoder.__file__]
SOURCE_CHARACTERS = 1200
PROSE_TOPICS = ["a lighthouse keeper who finds a letter", "why cities grew up along rivers"]


def list_tasks() -> dict[str, list[tuple[str, str]]]:
    """Return the user message of each task, and the start of its reply."""
    sources = [
        text[text.index("\ndef ") + 1 :][:SOURCE_CHARACTERS] for text in map(Path.read_text, map(Path, SOURCE_FILES))
    ]
    edit_request = "```python\n{}\n```\nRewrite this code with the variable s renamed to text. Change nothing else."
    return {
        "copy": [(edit_request.format(source), "```python\n") for source in sources],
        "prose": [(f"Write 500 words about {topic}.", "") for topic in PROSE_TOPICS],
    }


def decode_prompts(
    engines: list[BaseEngine], prompts: list[Prompt], params: SamplingParams, seconds: list[float]
) -> list[list[list[int]]]:
    """Return each engine's outputs, and add its time after the first tokens to `seconds`.

    The engine with the fewest tokens steps next, so both see the same load. On one CPU thread, the time is CPU time.
    """
    uses_cpu_time = engines[0].model.device.type == "cpu" and torch.get_num_threads() == 1
    get_time = time.process_time if uses_cpu_time else engines[0].get_synchronized_time
    batches = [
        [engine.add_prompt(prompt, replace(params, seed=seed)) for seed, prompt in enumerate(prompts)]
        for engine in engines
    ]
    while arms := [arm for arm, engine in enumerate(engines) if engine.has_unfinished_requests]:
        arm = min(arms, key=lambda arm: sum(len(request.token_ids) for request in batches[arm]))
        is_decoding = all(request.sampled_tokens for request in batches[arm])
        start_time = get_time()
        engines[arm].step()
        seconds[arm] += (get_time() - start_time) * is_decoding
    return [[request.output_token_ids for request in batch] for batch in batches]


def compare_engines(engines: list[BaseEngine], batches: list[list[Prompt]], params: SamplingParams) -> dict[str, Any]:
    """The second of `engines` speculates."""
    initial_stats = engines[1].get_stats()
    seconds = [0.0, 0.0]
    results = [decode_prompts(engines, batch, params, seconds) for batch in batches]
    stats = engines[1].get_stats()
    return {
        "output_tokens": sum(len(output) for plain, _ in results for output in plain),
        "plain_seconds": round(seconds[0], 2),
        "speed_up": round(seconds[0] / seconds[1], 2),
        "draft_tokens": stats.num_draft_tokens - initial_stats.num_draft_tokens,
        "accepted_tokens": stats.num_accepted_tokens - initial_stats.num_accepted_tokens,
        "same_output": all(plain == speculative for plain, speculative in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv", default="none")
    parser.add_argument("--max-resident-length", type=int, help="with --kv offload: a low value forces retrieval")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--batch-size", type=int, default=1)
    options = parser.parse_args()
    args = EngineArgs.from_options(vars(options), kv_memory=2**28)
    model, tokenizer = load_model(args)
    engines = [create_engine(replace(args, speculation=flag), model, tokenizer) for flag in (False, True)]
    # This compiles the kernels, including those of retrieval.
    warm_up_prompt = Prompt([1] * (256 + (options.max_resident_length or 0)), 0)
    decode_prompts(engines, [warm_up_prompt], SamplingParams(6, logit_bias={1: 100}), [0.0, 0.0])
    params = SamplingParams(options.max_tokens, options.temperature)
    for name, tasks in list_tasks().items():
        prompts = [
            Prompt(tokenizer.encode_context(message).token_ids + tokenizer.encode_question(message, "", reply_start), 0)
            for message, reply_start in tasks
        ]
        batches = [[prompt] * options.batch_size for prompt in prompts]
        print(json.dumps({"task": name} | compare_engines(engines, batches, params)), flush=True)


if __name__ == "__main__":
    main()
