"""Times `--kv offload` with exact prefill against `--kv none` on real weights and text, in alternating rounds.

Both engines restore the context from `--cache`, as in `offload_fidelity.py`. Each round then appends a new turn, and
times its prefill and the decoding after it. It also times a cold prompt of each length in `--cold-tokens`.
"""

import random
import statistics
from collections import defaultdict

from offload_fidelity import Experiment, create_parser

from kvcompact.config.args import EngineArgs
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.native import NativeEngine
from kvcompact.settings import parse_token_count
from kvcompact.tokenization.prompt import Prompt

DECODE_TOKENS = 24


def time_request(engine: NativeEngine, token_ids: list[int], cache_salt: str) -> tuple[float, float]:
    """Return the seconds to the first token, and the mean seconds for each later one."""
    params = SamplingParams(DECODE_TOKENS + 1, ignore_eos=True)
    start_time = engine.get_synchronized_time()
    request = engine.add_request(engine.create_request(Prompt(token_ids, 0), params, cache_salt=cache_salt, owner=None))
    while request.is_pending and not request.output_token_ids:
        engine.step()
    first_token_time = engine.get_synchronized_time()
    engine.run_until_finished([request])
    return first_token_time - start_time, (engine.get_synchronized_time() - first_token_time) / DECODE_TOKENS


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--turn-tokens", type=int, default=256)
    parser.add_argument("--cold-tokens", type=parse_token_count, nargs="*", default=[512])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    experiment = Experiment(options)
    experiment.prefill_context()
    context_ids = experiment.context_ids
    engines = {
        "none": experiment.full_engine,
        "offload": experiment.create_engine(EngineArgs(kv="offload", sparse_prefill=False)),
    }
    for engine in engines.values():
        time_request(engine, context_ids, "")
    rng = random.Random(0)
    timings = defaultdict(list)
    for round_index in range(options.rounds):
        start = rng.randrange(len(context_ids) - options.turn_tokens)
        cases = {f"turn after {len(context_ids):,}": (context_ids + context_ids[start:][: options.turn_tokens], "")}
        cases |= {
            f"cold {length:,}": (context_ids[:length], f"{round_index} {length}") for length in options.cold_tokens
        }
        for case, (token_ids, cache_salt) in cases.items():
            for name in sorted(engines, reverse=bool(round_index % 2)):
                timings[case, name].append(time_request(engines[name], token_ids, cache_salt))
    for case in cases:
        for index, metric in enumerate(("first token", "per token")):
            full_times, offload_times = ([row[index] for row in timings[case, name]] for name in engines)
            ratios = [full / offload for full, offload in zip(full_times, offload_times, strict=True)]
            print(
                f"{case:18} {metric:12} none {statistics.median(full_times):.4f} s, "
                f"offload {statistics.median(offload_times):.4f} s: {statistics.median(ratios):.2f}x "
                f"({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} rounds)"
            )


if __name__ == "__main__":
    main()
