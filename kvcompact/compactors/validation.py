"""Runs a compactor on a batch of spans and validates its output, which is written to pages that requests share."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvcompact.compactors.base import Compactor, CompactSpan, SpanKV
from kvcompact.core.budget import Budget
from kvcompact.errors import CompactorError, KvcompactError, format_option


@dataclass(frozen=True)
class ValidatedSpan:
    slots: CompactSpan
    counts: NDArray[np.int64]  # [heads]: a host copy of `slots.counts`


def compact_and_validate(compactor: Compactor, spans: Iterable[tuple[SpanKV, Budget]]) -> list[ValidatedSpan]:
    """Compact each span to its budget. One device read fetches the slot counts and checks of the whole batch."""
    name = type(compactor).__name__
    results = []
    summaries = []
    for span, budget in spans:
        try:
            slots = compactor.finish(compactor.compact(span, budget))
            _check_shapes(name, slots, span)
            summaries.append(_summarize_slots(slots, span))
        except (KvcompactError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CompactorError(f"{name} failed: {type(error).__name__}: {error}") from error
        results.append((slots, budget))
    host_summaries = torch.stack(summaries).cpu().numpy()
    return [_check_summary(name, *result, summary) for result, summary in zip(results, host_summaries, strict=True)]


def _check_shapes(name: str, slots: CompactSpan, span: SpanKV) -> None:
    slot_count = len(slots.keys)
    vector_shape = (slot_count, span.keys.shape[-1])
    expected = [tuple(span.keys.shape[:2]), vector_shape, vector_shape, (slot_count,), (slot_count,)]
    shapes = [tuple(tensor.shape) for tensor in (slots.counts, slots.keys, slots.values, slots.bias, slots.positions)]
    if shapes != expected:
        raise CompactorError(
            f"the counts, keys, values, bias and positions of {name} have shapes {shapes}; expected {expected}"
        )


def _summarize_slots(slots: CompactSpan, span: SpanKV) -> Tensor:
    """Return the three flags of `_check_summary` followed by each head's slot count, without waiting for the device."""
    sums = [tensor.sum(dtype=torch.float32) for tensor in (slots.keys, slots.values, slots.bias, slots.positions)]
    is_finite = torch.stack(sums).sum().isfinite()
    is_out_of_range = ((slots.positions < 0) | (slots.positions > span.keys.shape[2])).any()
    flags = torch.stack((is_finite, is_out_of_range, slots.bias.any()))
    return torch.cat((flags, slots.counts.flatten().to(flags.device, torch.int64, non_blocking=True)))


def _check_summary(name: str, slots: CompactSpan, budget: Budget, summary: NDArray[np.int64]) -> ValidatedSpan:
    is_finite, is_out_of_range, has_bias = summary[:3]
    counts = summary[3:]
    if not counts.sum() == len(slots.keys) <= budget.slots or counts.min() < 0:
        raise CompactorError(
            f"{name} returned {len(slots.keys)} slots for a budget of {budget.slots}; "
            f"its counts sum to {counts.sum()} and their minimum is {counts.min()}"
        )
    # A NaN corrupts a softmax even when it is masked.
    if not is_finite:
        raise CompactorError(
            f"a span compacted by {name} overflowed to non-finite values: "
            f"pass {format_option('dtype', 'bfloat16')} or {format_option('dtype', 'float32')}"
        )
    if is_out_of_range:
        low, high = map(float, slots.positions.aminmax())
        raise CompactorError(f"{name} returned a slot outside its span: positions are in [{low:g}, {high:g}]")
    if budget.uniform and (counts.min() < counts.max() or has_bias):
        raise CompactorError(
            f"{name} returned uneven heads or a bias for a uniform budget: "
            f"counts are in [{counts.min()}, {counts.max()}] and the bias is {'non-zero' if has_bias else 'zero'}"
        )
    return ValidatedSpan(slots, counts)
