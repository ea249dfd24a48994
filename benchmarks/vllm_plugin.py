"""Measure vLLM, with or without the plug-in: time to first token, KV blocks in use, and needle accuracy.

Run it in vLLM's environment, once per arm, with the same --seed. It prints one line of JSON per length.
"""

import argparse
import json
import os
import time
from pathlib import Path
from statistics import median
from typing import Any

from kvcompact.engine.external.vllm.adapter import create_vllm_engine
from kvcompact.evals.encoding import encode_questions
from kvcompact.evals.scoring import METRICS, summarize_scores
from kvcompact.evals.tasks.items import build_sweep_item
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.settings import DEFAULT_MODEL, parse_token_count
from kvcompact.tokenization.chat import ChatTokenizer

DEPTHS = (0, 25, 50, 75, 100)


def generate_answer(engine: Any, token_ids: list[int], max_tokens: int, cache_salt: str) -> tuple[str, float, int]:
    """Return the greedy answer, the seconds until its first token, and the peak number of blocks in use."""
    from vllm import SamplingParams

    pool = engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    start_time = time.perf_counter()
    prompt = {"prompt_token_ids": token_ids, "cache_salt": cache_salt}
    engine.add_request("question", prompt, SamplingParams(temperature=0, max_tokens=max_tokens, min_tokens=2))
    timed_outputs = []
    peak_blocks = 0
    while engine.has_unfinished_requests():
        timed_outputs += [(output, time.perf_counter() - start_time) for output in engine.step()]
        peak_blocks = max(peak_blocks, pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
    return timed_outputs[-1][0].outputs[0].text, timed_outputs[0][1], peak_blocks


def measure_length(engine: Any, tokenizer: ChatTokenizer, length: int, options: argparse.Namespace) -> dict[str, Any]:
    sources = TaskSources.from_files(options.haystack, ())
    scores = []
    cold_seconds = []
    block_counts = []
    for sample in range(options.samples):
        instance = build_sweep_item(tokenizer, "mixed", length, DEPTHS, sources, options.seed, sample).instance
        for index, question in enumerate(encode_questions(tokenizer, instance.examples)):
            token_ids = question.context.token_ids + question.question_token_ids
            text, seconds, num_blocks = generate_answer(
                engine, token_ids, question.max_new_tokens, f"{length}.{sample}"
            )
            scores.append(METRICS[instance.metric](text, instance.examples[index].answers))
            block_counts.append(num_blocks)
            if index == 0:  # The other questions find the context in the prefix cache.
                cold_seconds.append(seconds)
    return {
        "length": length,
        "needles": summarize_scores(scores),
        "median_ttft_s": median(cold_seconds),
        "peak_blocks": max(block_counts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--plugin", type=json.loads, help="the plug-in's options as JSON; omit it for the full cache")
    parser.add_argument("--vllm-options", type=json.loads, default={}, help="arguments of vllm.LLM as JSON")
    parser.add_argument("--lengths", type=parse_token_count, nargs="+", default=[8000], help="context lengths")
    parser.add_argument("--samples", type=int, default=20, help=f"contexts per length, of {len(DEPTHS)} needles each")
    parser.add_argument("--haystack", type=Path, help="a text file; generated prose by default")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # The block pool is accessible only if the engine core runs in this process.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    plugin_config = {} if options.plugin is None else {"additional_config": {"kvcompact": options.plugin}}
    engine = create_vllm_engine(options.model, plugin_config | options.vllm_options, use_connector=False)
    tokenizer = ChatTokenizer.load(options.model)
    generate_answer(engine, list(range(64)), 2, "warm-up")
    for length in options.lengths:
        print(json.dumps(measure_length(engine, tokenizer, length, options)), flush=True)


if __name__ == "__main__":
    main()
