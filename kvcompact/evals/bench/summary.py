"""Summarizes the rounds of a workload, and compares them with those of a baseline arm."""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from kvcompact.evals.results import Results

MEMORY_KEYS = ("kv_bytes", "host_kv_bytes", "process_bytes", "device_bytes")
# The exponent that turns an arm's value over the baseline's into a speedup.
SPEEDUP_EXPONENTS = {"ttft_s": -1, "itl_s": -1, "output_tokens_per_s": 1}


def summarize_rounds(rounds: Sequence[Results], baseline_rounds: Mapping[str, Sequence[Results]]) -> Results:
    """`baseline_rounds` holds the same workload's rounds by the name of each arm to compare with."""
    if not rounds:
        return {"rounds": 0, "requests": 0, "speedups": {}}
    memory = {key: max(record[key] for record in rounds) for key in MEMORY_KEYS if key in rounds[0]}
    speedups = {name: _compute_speedups(rounds, others) for name, others in baseline_rounds.items() if others}
    return _summarize_speed(rounds) | memory | {"speedups": speedups}


def _summarize_speed(rounds: Sequence[Results]) -> Results:
    rows = [row for record in rounds for row in record["rows"]]
    return {
        "rounds": len(rounds),
        "requests": len(rows),
        "ttft_s": median(row["ttft_s"] for row in rows),
        "p95_ttft_s": float(np.percentile([row["ttft_s"] for row in rows], 95)),
        "itl_s": median(row["itl_s"] for row in rows),
        "max_itl_s": max(row["max_itl_s"] for row in rows),
        "output_tokens_per_s": sum(row["output_tokens"] for row in rows) / sum(record["seconds"] for record in rounds),
        "cached_fraction": sum(row["cached_tokens"] for row in rows) / sum(row["prompt_tokens"] for row in rows),
    }


def _compute_speedups(rounds: Sequence[Results], baseline_rounds: Sequence[Results]) -> Results:
    """Return each metric's median and range over the rounds that both arms ran, which have the same inputs."""
    pairs = [
        (_summarize_speed([record]), _summarize_speed([baseline_record]))
        for record, baseline_record in zip(rounds, baseline_rounds, strict=False)
    ]
    speedups: Results = {"rounds": len(pairs)}
    for key, exponent in SPEEDUP_EXPONENTS.items():
        # The ITL is 0 if all the tokens of a reply arrive in one step.
        if ratios := [(arm[key] / baseline[key]) ** exponent for arm, baseline in pairs if arm[key] and baseline[key]]:
            speedups[key] = {"ratio": median(ratios), "range": [min(ratios), max(ratios)]}
    return speedups
