"""Answer metrics and confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean, stdev
from typing import Any

from kvcompact.evals.matching import compute_copied_fraction, compute_word_f1, contains_answer

Z_95 = 1.959964
# With fewer contexts that differ, a two-sided sign test cannot reach the 5% level even if they all agree.
MIN_DIFFERING_CONTEXTS = 6

METRICS: dict[str, Callable[[str, Sequence[str]], float]] = {
    "any": lambda prediction, answers: float(any(contains_answer(prediction, answer) for answer in answers)),
    "all": lambda prediction, answers: fmean(contains_answer(prediction, answer) for answer in answers),
    "f1": lambda prediction, answers: max(compute_word_f1(prediction, answer) for answer in answers),
    # RULER tests for a substring, ignoring case.
    "ruler_all": lambda prediction, answers: fmean(answer.lower() in prediction.lower() for answer in answers),
    "ruler_any": lambda prediction, answers: float(any(answer.lower() in prediction.lower() for answer in answers)),
    "prefix": lambda prediction, answers: compute_copied_fraction(prediction, answers[0]),
}


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of `proportion`."""
    weight = Z_95**2 / sample_size
    center = (proportion + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return max(0.0, center - margin), min(1.0, center + margin)


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% normal-approximation interval of the mean of `values`."""
    margin = Z_95 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 1.0
    return fmean(values) - margin, fmean(values) + margin


def compute_paired_difference(
    scores: Sequence[float], baseline_scores: Sequence[float], context_ids: Sequence[Hashable] | None = None
) -> dict[str, Any]:
    """Return the mean of `scores` minus `baseline_scores` on the same items, with a 95% confidence interval.

    The interval is Agresti and Min's, generalized to real values, over the mean differences of the contexts.
    """
    differences = [score - baseline for score, baseline in zip(scores, baseline_scores, strict=True)]
    context_means = _average_by_context(differences, context_ids)
    # Two pseudo-observations of opposite sign prevent a zero-width interval when a small sample has no differences.
    adjusted_count = sum(weight for _, weight in context_means) + 2
    center = sum(weight * mean for mean, weight in context_means) / adjusted_count
    second_moment = (sum(weight * mean**2 for mean, weight in context_means) + 1) / adjusted_count
    margin = Z_95 * math.sqrt((second_moment - center**2) / adjusted_count)
    return {
        "count": len(differences),
        "difference": fmean(differences),
        "interval": (max(-1.0, center - margin), min(1.0, center + margin)),
        "significant": abs(center) > margin and sum(mean != 0 for mean, _ in context_means) >= MIN_DIFFERING_CONTEXTS,
        "gained": sum(difference > 0 for difference in differences),
        "lost": sum(difference < 0 for difference in differences),
    }


def summarize_scores(scores: Sequence[float], context_ids: Sequence[Hashable] | None = None) -> dict[str, Any]:
    mean = fmean(scores)
    weights = [weight for _, weight in _average_by_context(scores, context_ids)]
    interval = compute_wilson_interval(mean, sum(weights))
    return {"count": len(scores), "contexts": len(weights), "accuracy": mean, "interval": interval}


def _average_by_context(values: Sequence[float], context_ids: Sequence[Hashable] | None) -> list[tuple[float, float]]:
    """Return each context's mean and weight. Without `context_ids`, each value has its own context.

    A weight is proportional to the context's number of values. The weights sum to Kish's effective sample size, which
    is the number of contexts if they all have as many values.
    """
    groups = defaultdict(list)
    for value, context_id in zip(values, context_ids or range(len(values)), strict=True):
        groups[context_id].append(value)
    scale = len(values) / sum(len(group) ** 2 for group in groups.values())
    return [(fmean(group), scale * len(group)) for group in groups.values()]
