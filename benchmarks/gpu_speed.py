"""Time the engine against a tuned uncompacted baseline, on a model of Qwen3-4B's shape.

It downloads nothing: the weights are seeded random numbers, and the compactor is untrained, with per-head slot
counts as uneven as a trained compactor's. It therefore measures time only, not accuracy. Random weights attend more
diffusely than trained ones, so the threshold of `offload` is set to fetch as many tokens as with trained weights.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

# The benchmark must run from a checkout in which kvcompact is not installed.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from full_cache_baseline import measure_baseline_decode, measure_baseline_ttft, measure_seconds

from kvcompact.cli.argument_types import create_choice_parser, create_list_parser
from kvcompact.compactors.still import StillCompactor
from kvcompact.config.args import EngineArgs
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.factory import create_engine_config
from kvcompact.engine.native import NativeEngine
from kvcompact.models.loader import resolve_device
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.settings import format_bytes, parse_bytes, parse_token_count
from kvcompact.tokenization.prompt import Prompt

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151_936}
QWEN3_4B_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
TOY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
TOY_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
METHODS = ("still", "offload", "none")
RATIO = 16
MAX_SEQUENCES = 256
DECODE_STEPS = 32
# Pages are budgeted for this many output tokens per sequence, because early sequences decode while later ones prefill.
OUTPUT_TOKENS = 64
# Per decoded token and KV head, as granite-4.0-350m fetches at 30k tokens with the default threshold.
TRAINED_FETCH_COUNT = 476
THRESHOLD_SEARCH_STEPS = 12


@dataclass(frozen=True)
class SpeedMeasurement:
    ttft_s: float
    decode_tokens_per_s: float
    sequences: int
    fetched_tokens: float | None = None  # With `offload`: the mean for one decoded token and KV head.


def create_model(toy: bool) -> TransformersModel:
    torch.manual_seed(0)
    sizes = TOY | TOY_HEADS if toy else QWEN3_4B | QWEN3_4B_HEADS
    config = Qwen3Config(**sizes, tie_word_embeddings=True, max_position_embeddings=262_144)
    with resolve_device("auto") as device:
        module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if device.type == "cuda" else None)
    model = TransformersModel(module, "random weights")
    model.optimize_layers()
    return model


def create_engine(model: TransformersModel, method: str, options: argparse.Namespace, kv_memory: int) -> NativeEngine:
    compactor = None
    if method == "still":
        torch.manual_seed(0)
        compactor = StillCompactor(model.shape).requires_grad_(False)
        compactor.own_readout.normal_(0, 0.25)
        compactor.head_score.normal_(0, 0.15)
        compactor.to(model.device)
    args = EngineArgs(kv=method, kv_memory=kv_memory, prefix_cache=False, speculation=False)
    if method == "offload":
        args = replace(args, host_memory=options.host_memory)
    else:
        args = replace(args, ratio=RATIO, window=options.window)
    engine = NativeEngine(create_engine_config(args, model, compactor), model, compactor)
    engine.warm_up()
    return engine


def create_prompt(model: TransformersModel, token_count: int) -> Prompt:
    return Prompt(torch.randint(model.vocab_size, (token_count,)).tolist(), 0)


def count_sequences(kv_memory: int, sequence_bytes: int) -> int:
    return max(1, min(MAX_SEQUENCES, kv_memory // sequence_bytes))


def measure_baseline(model: TransformersModel, token_count: int, options: argparse.Namespace) -> SpeedMeasurement:
    sequence_count = count_sequences(options.kv_memory, model.get_uncompacted_bytes(token_count + OUTPUT_TOKENS))
    ttft = measure_baseline_ttft(model, create_prompt(model, token_count).token_ids, options.repeat)
    return SpeedMeasurement(
        ttft, measure_baseline_decode(model, token_count, sequence_count, DECODE_STEPS), sequence_count
    )


def calibrate_threshold(engine: NativeEngine, prompt: Prompt, fetch_count: int) -> None:
    """Bisect the threshold until a token after `prompt` fetches about `fetch_count` tokens per KV head."""
    assert engine.offload_runner
    storage = engine.offload_runner.storage
    engine.model_runner.cuda_graphs = None  # They have captured the threshold.
    request = engine.add_prompt(prompt, SamplingParams(OUTPUT_TOKENS, ignore_eos=True))
    while not (request.output_token_ids or request.finish_reason):
        engine.step()
    low, high = 0.01 / len(prompt.token_ids), 1.0
    for _ in range(THRESHOLD_SEARCH_STEPS):
        storage.fetch_threshold = math.sqrt(low * high)
        initial_count = engine.count_fetched_tokens()
        engine.step()
        if engine.count_fetched_tokens() - initial_count > fetch_count * engine.model.config.num_global_heads:
            low = storage.fetch_threshold
        else:
            high = storage.fetch_threshold
    engine.abort_request(request)
    engine.model_runner.capture_graphs(engine.kv_cache.pool, engine.config.max_num_seqs)


def measure_engine(engine: NativeEngine, token_count: int, options: argparse.Namespace) -> SpeedMeasurement:
    """Measure TTFT and decode throughput. Each sequence has a distinct random prompt, which is prefilled in full."""
    prompt = create_prompt(engine.model, token_count)
    ttft = measure_seconds(
        lambda: engine.run_until_finished([engine.add_prompt(prompt, SamplingParams(1))]), options.repeat
    )
    if engine.config.offload and token_count >= engine.config.offload.max_resident_length:
        calibrate_threshold(engine, prompt, options.fetch_count)
    sequence_count = count_sequences(options.kv_memory, engine.estimate_peak_bytes(token_count + OUTPUT_TOKENS, 0))
    sequence_count = min(sequence_count, engine.config.max_num_seqs)
    host_bytes = engine.get_stats().host_capacity_bytes
    if engine.config.offload and not engine.config.offload.is_resident(token_count + OUTPUT_TOKENS, 0):
        sequence_bytes = engine.model.get_uncompacted_bytes(token_count + 2 * OUTPUT_TOKENS)
        sequence_count = min(sequence_count, count_sequences(host_bytes, sequence_bytes))
    sampling = SamplingParams(1024, ignore_eos=True)
    sequences = [engine.add_prompt(create_prompt(engine.model, token_count), sampling) for _ in range(sequence_count)]
    while not all(sequence.output_token_ids or sequence.finish_reason for sequence in sequences):
        engine.step()
    event_counts: list[int] = []
    initial_fetch_count = engine.count_fetched_tokens()
    seconds = measure_seconds(lambda: event_counts.extend(len(engine.step()) for _ in range(DECODE_STEPS)))
    for sequence in sequences:
        if sequence.error:
            raise sequence.error
        engine.abort_request(sequence)
    fetch_count = engine.count_fetched_tokens() - initial_fetch_count
    mean_fetch_count = fetch_count / sum(event_counts) / engine.model.config.num_global_heads if host_bytes else None
    return SpeedMeasurement(ttft, sum(event_counts) / seconds, sequence_count, mean_fetch_count)


def measure_method(
    model: TransformersModel, method: str, options: argparse.Namespace
) -> Iterator[tuple[int, SpeedMeasurement]]:
    # A full cache that exceeds the pool still runs one sequence, as the baseline does.
    minimum_bytes = model.get_uncompacted_bytes(max(options.tokens) + 2048) if method == "none" else 0
    engine = create_engine(model, method, options, max(options.kv_memory, minimum_bytes))
    for token_count in options.tokens:
        yield token_count, measure_engine(engine, token_count, options)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--kv",
        type=create_list_parser(create_choice_parser("method", METHODS)),
        default=",".join(METHODS),
        help="KV methods",
    )
    parser.add_argument(
        "--tokens", type=create_list_parser(parse_token_count), default="512,8k,32k,64k,128k", help="prompt lengths"
    )
    parser.add_argument("--window", type=parse_token_count, default=2048, help="window of `still`, in tokens")
    parser.add_argument("--host-memory", type=parse_bytes, help="host pool of `offload`; None is half of the free RAM")
    parser.add_argument("--fetch-count", type=int, default=TRAINED_FETCH_COUNT, help="tokens per KV head for `offload`")
    parser.add_argument("--kv-memory", type=parse_bytes, default="16GiB", help="KV memory available to each method")
    parser.add_argument("--repeat", type=int, default=3, help="number of runs for the median TTFT")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write one object for each method and length")
    parser.add_argument("--toy", action="store_true", help="use a tiny model, to test this script on a CPU")
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device: pass --toy to run a tiny model on the CPU")
    return options


def main() -> None:
    options = parse_options()
    model = create_model(options.toy)
    device = torch.cuda.get_device_name() if model.device.type == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, {format_bytes(options.kv_memory)} of KV. Random weights: time only.")
    baselines = {token_count: measure_baseline(model, token_count, options) for token_count in options.tokens}
    rows = []
    for method in options.kv:
        for token_count, result in measure_method(model, method, options):
            baseline = baselines[token_count]
            row = {"kv": method, "tokens": token_count, "window": options.window, "device": device, **asdict(result)}
            baseline_fields = {name: value for name, value in asdict(baseline).items() if value is not None}
            rows.append(row | {f"baseline_{name}": value for name, value in baseline_fields.items()})
            fetched = "" if result.fetched_tokens is None else f"; {result.fetched_tokens:.0f} fetched per KV head"
            print(
                f"{method:7} {token_count:7,} tokens: TTFT {result.ttft_s:.3f} s against {baseline.ttft_s:.3f} "
                f"({baseline.ttft_s / result.ttft_s:.2f}x); {result.decode_tokens_per_s:,.0f} tokens/s over "
                f"{result.sequences} sequences against {baseline.decode_tokens_per_s:,.0f} over {baseline.sequences} "
                f"({result.decode_tokens_per_s / baseline.decode_tokens_per_s:.2f}x){fetched}",
                flush=True,
            )
            if options.json:
                options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
