"""Scores answers and aggregates them per task, depth, length and arm."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from kvcompact.evals.results import Results
from kvcompact.evals.scoring import METRICS, compute_paired_difference, summarize_scores
from kvcompact.inputs import EvalExample

# Where the full cache scores below this accuracy, a result reflects the model more than the compaction method.
FULL_CACHE_FAILURE_THRESHOLD = 0.5
# The fields of a trial that are summed over contexts.
TRIAL_COST_KEYS = ("prefill_s", "compact_s", "memory_s", "spent_tokens")
# The sizes that are averaged over contexts. The first two count device memory only.
SIZE_KEYS = ("kv_slots", "kv_bytes", "host_kv_bytes", "full_kv_bytes")
# A row has None for these if the full cache could not answer its question.
FIDELITY_KEYS = ("kl", "top1_agreement", "reference_tokens")


def score_answer(example: EvalExample, answer: Results, metric: str) -> Results:
    """Return the result row for `answer`. Its `item` id is stable across runs, which allows paired comparisons."""
    score = METRICS[metric](answer["prediction"], example.answers)
    item_key = repr((example.context, example.question, example.answers, metric))
    return {
        "item": hashlib.sha256(item_key.encode()).hexdigest()[:16],
        "context_id": hashlib.sha256(example.context.encode()).hexdigest()[:16],
        "task": example.task,
        "question": example.question,
        "answer": example.answers,
        "correct": score == 1,
        "score": score,
        **dict.fromkeys(FIDELITY_KEYS),
        **answer,
    }


def group_records(records: Iterable[Results], key: str) -> dict[Any, list[Results]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.get(key)].append(record)
    return dict(groups)


def compare_paired_rows(
    rows: Sequence[Results], baseline_rows: Sequence[Results], score_key: str = "score"
) -> Results | None:
    """Return the paired difference over the items common to `rows` and `baseline_rows`, or None if there are none."""
    baseline_scores = {row["item"]: row[score_key] for row in baseline_rows}
    pairs = [
        (row[score_key], baseline_scores[row["item"]], row.get("context_id", index))
        for index, row in enumerate(rows)
        if row["item"] in baseline_scores
    ]
    return compute_paired_difference(*zip(*pairs, strict=True)) if pairs else None


def summarize_rows(rows: Sequence[Results]) -> Results:
    """Return the accuracy of `rows`, and their fidelity as means over the full cache's tokens."""
    summary = summarize_scores([row["score"] for row in rows], [row["context_id"] for row in rows])
    measured_rows = [row for row in rows if row.get("reference_tokens")]
    token_counts = [row["reference_tokens"] for row in measured_rows]
    for key in ("kl", "top1_agreement"):
        summary[key] = fmean([row[key] for row in measured_rows], token_counts) if measured_rows else None
    return summary | {"reference_tokens": sum(token_counts)}


def summarize_eval_rows(rows: Sequence[Results]) -> Results:
    """Return the overall and per-task statistics of an `eval` run."""

    def summarize_subset(subset: Sequence[Results]) -> Results:
        means = _compute_means(subset, ("answer_nll", *SIZE_KEYS) if "answer_nll" in subset[0] else SIZE_KEYS)
        return summarize_rows(subset) | means

    tasks = {task: summarize_subset(task_rows) for task, task_rows in group_records(rows, "task").items() if task}
    return summarize_subset(rows) | {"tasks": tasks}


def summarize_sweep_arms(
    arms: Sequence[Results], rows: Sequence[Results], contexts: Sequence[Results]
) -> list[Results]:
    """Add overall and per-length statistics to each of a sweep's `arms`.

    The baseline at each length is the full cache or, if it did not run at that length, the first arm that did.
    """
    full_cache_name = next((arm["name"] for arm in arms if arm["kv"] == arm["memory"] == "none"), None)
    contexts_by_length = group_records(contexts, "length")
    length_summaries: dict[str, list[Results]] = defaultdict(list)
    for length, length_rows in sorted(group_records(rows, "length").items()):
        rows_by_arm = group_records(length_rows, "arm")
        contexts_by_arm = group_records(contexts_by_length[length], "arm")
        baseline_name = full_cache_name if full_cache_name in rows_by_arm else next(iter(rows_by_arm))
        for arm_name, arm_rows in rows_by_arm.items():
            summary: Results = {"length": length}
            baseline_rows: Sequence[Results] = ()
            if arm_name != baseline_name:
                summary["versus"] = baseline_name
                baseline_rows = rows_by_arm[baseline_name]
            summary |= _summarize_accuracy(arm_rows, baseline_rows, rows_by_arm.get(full_cache_name, ()))
            length_summaries[arm_name].append(
                summary | _summarize_costs(contexts_by_arm[arm_name], contexts_by_arm.get(full_cache_name, ()))
            )
    overall = {name: _summarize_accuracy(arm_rows, (), ()) for name, arm_rows in group_records(rows, "arm").items()}
    return [{**arm, **overall.get(arm["name"], {}), "lengths": length_summaries[arm["name"]]} for arm in arms]


def _summarize_accuracy(
    rows: Sequence[Results], baseline_rows: Sequence[Results], full_cache_rows: Sequence[Results]
) -> Results:
    def summarize_subset(subset: Sequence[Results], full_cache_subset: Sequence[Results]) -> Results:
        summary = summarize_rows(subset)
        if paired := compare_paired_rows(subset, baseline_rows):
            summary |= {"paired": paired, "gained": paired["gained"], "lost": paired["lost"]}
        if full_cache_subset:
            full_cache_accuracy = fmean(row["score"] for row in full_cache_subset)
            summary["full_cache_fails"] = full_cache_accuracy < FULL_CACHE_FAILURE_THRESHOLD
        return summary

    def summarize_groups(key: str) -> list[Results]:
        full_cache_groups = group_records(full_cache_rows, key)
        return [
            {key: value, **summarize_subset(subset, full_cache_groups.get(value, ()))}
            for value, subset in group_records(rows, key).items()
            if value is not None
        ]

    depth_summaries = summarize_groups("depth")
    depth_accuracies = [summary["accuracy"] for summary in depth_summaries]
    return {
        **summarize_subset(rows, full_cache_rows),
        "depths": depth_summaries,
        "depth_gap": max(depth_accuracies) - min(depth_accuracies) if depth_accuracies else None,
        "tasks": summarize_groups("task"),
        "turns": summarize_groups("turn"),
    }


def _summarize_costs(contexts: Sequence[Results], full_cache_contexts: Sequence[Results]) -> Results:
    """The times cover the timed contexts only. `full_cache_contexts` has the same items as `contexts`, or none."""
    timed_contexts = [context for context in contexts if context.get("timed", True)]
    prefill_ratios = [
        sum(context.get(key, 0) for key in ("prefill_s", "compact_s", "memory_s")) / full_cache_context["prefill_s"]
        for context, full_cache_context in zip(contexts, full_cache_contexts, strict=False)
        if context.get("timed", True) and full_cache_context.get("timed", True)
    ]
    return {
        "timed_contexts": len(timed_contexts),
        "ttft_s": median(context["ttft_s"] for context in timed_contexts),
        "prefill_ratio": median(prefill_ratios) if prefill_ratios else None,
        "prefill_ratio_range": (min(prefill_ratios), max(prefill_ratios)) if prefill_ratios else None,
        **_compute_means(contexts, SIZE_KEYS),
        "peak_kv_bytes": max(context["peak_kv_bytes"] for context in contexts),
        **{key: sum(context.get(key, 0) for context in timed_contexts) for key in TRIAL_COST_KEYS},
        "spent_tokens": sum(context.get("spent_tokens", 0) for context in contexts),
    }


def _compute_means(records: Sequence[Results], keys: Sequence[str]) -> Results:
    """A key that an earlier release did not record counts as 0."""
    return {key: fmean(record.get(key, 0) for record in records) for key in keys}
