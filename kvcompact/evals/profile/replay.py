"""Replays a conversation under one arm, and measures each turn."""

from collections.abc import Iterator

import psutil
import torch

from kvcompact.api import LLM
from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.evals.profile.conversation import ProfileTranscript
from kvcompact.evals.results import Results
from kvcompact.memory.memory import Memory
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.memory.token_usage import CountedPrompt, PrefillCounter
from kvcompact.messages import read_messages
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import ChatInput, Tool


def replay_transcript(
    llm: LLM, memory: Memory | None, transcript: ProfileTranscript, reply_tokens: int
) -> Iterator[Results]:
    """Yield the measurements of each turn of `transcript`.

    The generated reply of `reply_tokens` tokens is timed and discarded. The next prompt has the transcript's reply.
    """
    engine = llm.engine
    renderer = PromptRenderer(llm.template)
    device = llm.model.device
    estimator = TokenEstimator(renderer.count_text, lambda prompt: renderer.count_prompt(prompt, ()))
    prefill_counter = PrefillCounter(estimator)
    all_messages = read_messages(transcript.messages)
    for turn_number, (num_messages, num_tokens) in enumerate(transcript.turn_token_counts.items(), 1):
        messages = transcript.messages[:num_messages]
        initial_compaction_seconds = engine.compaction_seconds
        initial_reference_tokens = engine.num_reference_tokens
        engine.reset_peak_pages()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

        start_time = engine.get_synchronized_time()
        prepared = memory.prepare(messages, transcript.tools, now=False) if memory else None
        memory_seconds = engine.get_synchronized_time() - start_time
        chat_input = ChatInput(
            prepared.messages if prepared else messages,
            [Tool.from_openai(tool) for tool in (prepared.tools if prepared else transcript.tools)],
            prefers_no_reasoning=True,
        )
        prompt = renderer.render_prompt(chat_input, None)
        request = engine.add_prompt(prompt, SamplingParams(reply_tokens, ignore_eos=True))
        while not (request.output_token_ids or request.finish_reason):
            engine.step()
        first_token_time = engine.get_synchronized_time()

        head_slot_counts = _get_head_slot_counts(llm, request)
        decode_start_time = engine.get_synchronized_time()
        engine.run_until_finished([request])
        decode_seconds = engine.get_synchronized_time() - decode_start_time
        num_decoded_tokens = len(request.output_token_ids) - 1
        num_reference_tokens = engine.num_reference_tokens - initial_reference_tokens
        full_prompt = sent_prompt = CountedPrompt(all_messages[:num_messages], transcript.tools, num_tokens)
        omitted_tokens = prepared.saved_tokens if prepared else 0
        if prepared and omitted_tokens:
            sent_prompt = CountedPrompt(read_messages(prepared.messages), prepared.tools, request.num_prompt_tokens)
        prefilled_tokens, full_prefilled_tokens = prefill_counter.count_prefill(sent_prompt, full_prompt)
        offload = engine.config.offload
        is_offloaded = offload and offload.get_offloaded_length(request.num_prompt_tokens, request.num_prompt_tokens)
        yield {
            "turn": turn_number,
            "tokens": num_tokens,
            "prompt_tokens": request.num_prompt_tokens,
            "cached_tokens": request.num_cached_tokens,
            "kv_bytes": request.kv_bytes,
            "host_bytes": request.host_bytes,
            "peak_kv_bytes": engine.get_stats().peak_used_pages * engine.page_bytes,
            "projected_full_kv_bytes": llm.model.get_uncompacted_bytes(num_tokens),
            "process_bytes": psutil.Process().memory_info().rss,
            "device_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
            "ttft_s": first_token_time - start_time,
            "memory_s": memory_seconds,
            "compact_s": engine.compaction_seconds - initial_compaction_seconds,
            "decode_tokens_per_s": num_decoded_tokens / decode_seconds if num_decoded_tokens > 0 else None,
            "is_compacted": bool(omitted_tokens or head_slot_counts or is_offloaded),
            "omitted_tokens": omitted_tokens,
            "prefilled_tokens": prefilled_tokens,
            "full_prefilled_tokens": full_prefilled_tokens,
            "saved_tokens": full_prefilled_tokens - prefilled_tokens,
            "spent_tokens": num_reference_tokens + (prepared.spent_tokens if prepared else 0),
            "heads": head_slot_counts,
        }


def _get_head_slot_counts(llm: LLM, request: Request) -> Results | None:
    """Return the number of compacted slots in each layer and KV head, or None if nothing was compacted."""
    if not (compacted_counts := llm.engine.get_compacted_counts(request)):
        return None
    num_compacted_tokens, slot_counts = compacted_counts
    return {
        "compacted_tokens": num_compacted_tokens,
        "layers": llm.model.config.global_layers,
        "slots": slot_counts.reshape(-1, llm.model.config.num_kv_heads).tolist(),
    }
