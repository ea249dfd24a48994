"""Aggregates each arm's turns into measured statistics and, separately, projections computed from them."""

from collections.abc import Sequence
from statistics import fmean, median, stdev

from kvcompact.engine.pool_sizes import get_default_gpu_pool_bytes
from kvcompact.evals.arms import FULL_CACHE_ARM_NAME, Arm
from kvcompact.evals.plan import CapacityPlanner
from kvcompact.evals.results import Results
from kvcompact.memory.token_usage import find_break_even_step
from kvcompact.settings import AUTO

# The conversation length at which `ttft_at_8k_s` is reported.
REFERENCE_LENGTH = 8000
# TTFT at a length is averaged over a window of this fraction of the turns, so that it includes compaction stalls.
AVERAGING_WINDOW_FRACTION = 0.1
MIN_AVERAGING_WINDOW = 3
SUMMED_KEYS = ("prefilled_tokens", "full_prefilled_tokens", "saved_tokens", "spent_tokens", "compact_s", "memory_s")
# Two processes that do the same work may differ in speed by this fraction.
MIN_TIMING_NOISE = 0.1
# A mean saving in TTFT needs this many turns, and must exceed this many standard errors.
MIN_COMPARED_TURNS = 5
MIN_STANDARD_ERRORS = 2.5


def summarize_profile_arms(
    arms: Sequence[Results], memory_bytes: int, planner: CapacityPlanner | None
) -> list[Results]:
    """Add `measured` and `projected` statistics to each of `arms`, for a GPU with `memory_bytes` of memory.

    `planner` is None for an external engine, whose capacity is projected from the measured peak.
    """
    full_cache_turns: Sequence[Results] = next((arm["turns"] for arm in arms if arm["name"] == FULL_CACHE_ARM_NAME), [])
    summaries = []
    for arm in arms:
        measured = _summarize_turns(arm["turns"], full_cache_turns) if arm["turns"] else {}
        projected = _project_capacity(arm, measured, memory_bytes, planner) if measured else {}
        stored_fields = {key: value for key, value in arm.items() if key not in ("setup", "full_kv_bytes", "itemsize")}
        summaries.append({"name": arm["name"], "measured": measured, "projected": projected} | stored_fields)
    return summaries


def _summarize_turns(turns: Sequence[Results], full_cache_turns: Sequence[Results]) -> Results:
    """Summarize `turns`. Either arm may have stopped early, so only their common turns are compared."""
    ttfts = [turn["ttft_s"] for turn in turns]
    window_size = max(MIN_AVERAGING_WINDOW, round(AVERAGING_WINDOW_FRACTION * len(turns)))
    reference_turns = sorted(turns, key=lambda turn: abs(turn["tokens"] - REFERENCE_LENGTH))[:window_size]
    reaches_reference_length = turns[-1]["tokens"] >= 0.9 * REFERENCE_LENGTH
    decode_speeds = [turn["decode_tokens_per_s"] for turn in turns[-window_size:] if turn["decode_tokens_per_s"]]
    return {
        "turns": len(turns),
        "tokens": turns[-1]["tokens"],
        "kv_bytes": turns[-1]["kv_bytes"],
        "host_bytes": turns[-1]["host_bytes"],
        **{key: _find_maximum(turns, key) for key in ("peak_kv_bytes", "process_bytes", "device_bytes")},
        "median_ttft_s": median(ttfts),
        "worst_ttft_s": max(ttfts),
        "ttft_at_8k_s": fmean(turn["ttft_s"] for turn in reference_turns) if reaches_reference_length else None,
        "ttft_at_end_s": fmean(ttfts[-window_size:]),
        "decode_tokens_per_s": median(decode_speeds) if decode_speeds else None,
        **{key: sum(turn[key] for turn in turns) for key in SUMMED_KEYS},
        "break_even_turn": find_break_even_step(turn["saved_tokens"] - turn["spent_tokens"] for turn in turns),
        "faster_from_turn": find_faster_turn(turns, full_cache_turns),
    }


def find_faster_turn(turns: Sequence[Results], full_cache_turns: Sequence[Results]) -> int | None:
    """Return the turn from which cumulative TTFT is below the full cache's by more than the noise, or None.

    Before its first compaction an arm does the full cache's work, so those turns only measure the noise.
    """
    pairs = [(turn["ttft_s"], baseline["ttft_s"]) for turn, baseline in zip(turns, full_cache_turns, strict=False)]
    start = next((index for index, turn in enumerate(turns) if turn["is_compacted"]), len(turns))
    if len(pairs) - start < MIN_COMPARED_TURNS:
        return None
    noise_ratio = median(ttft / baseline for ttft, baseline in pairs[:start]) if start else 1
    threshold = min(1, noise_ratio) * (1 - MIN_TIMING_NOISE)
    savings = [threshold * baseline - ttft for ttft, baseline in pairs[start:]]
    if fmean(savings) <= MIN_STANDARD_ERRORS * stdev(savings) / len(savings) ** 0.5:
        return None
    return find_break_even_step([0] * start + savings)


def _project_capacity(arm: Results, measured: Results, memory_bytes: int, planner: CapacityPlanner | None) -> Results:
    """Project KV size and concurrency at the conversation's full length."""
    uncompacted_bytes = arm["full_kv_bytes"]
    if planner:
        plan = planner.plan_arm(Arm.from_record(arm))
        # The plan for `auto` assumes prose, so denser text shows only in the measured peak.
        measured_bytes = measured["peak_kv_bytes"] * planner.model_config.itemsize // arm["itemsize"]
        if arm["ratio"] == AUTO and plan["kv_bytes"] and measured_bytes > plan["kv_bytes"]:
            plan = {"kv_bytes": measured_bytes, "conversations": planner.available_kv_bytes // measured_bytes}
    else:
        peak_bytes = uncompacted_bytes if arm["stopped"] else measured["peak_kv_bytes"]
        pool_bytes = get_default_gpu_pool_bytes(memory_bytes - arm["weight_bytes"])
        plan = {"kv_bytes": peak_bytes, "conversations": pool_bytes // peak_bytes}
    return {
        "full_kv_bytes": uncompacted_bytes,
        "kv_saving": None if arm["stopped"] else uncompacted_bytes / measured["kv_bytes"],
        "memory_bytes": memory_bytes,
        "gpu_kv_bytes": plan["kv_bytes"],
        "conversations_that_fit": plan["conversations"],
        "total_host_bytes": (plan["conversations"] or 0) * plan.get("host_bytes", 0),
    }


def _find_maximum(turns: Sequence[Results], key: str) -> int | None:
    return max((turn[key] for turn in turns if turn[key] is not None), default=None)
