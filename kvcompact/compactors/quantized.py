"""The `int8` and `int4` baselines, which keep every token at a lower precision."""

from dataclasses import replace

import torch
from torch import Tensor

from kvcompact.compactors.base import Compactor, CompactSpan, SpanKV
from kvcompact.core.budget import Budget

INT4_GROUP_SIZE = 32
# Each group has a float16 scale and a float16 offset.
INT4_GROUP_BYTES = INT4_GROUP_SIZE // 2 + 4


class Int8Compactor(Compactor):
    """Returns every slot unchanged. The page pool quantizes them, because the method's preset sets `int8`."""

    takes_uniform = True
    squeeze = 1.0

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        mask = torch.ones(span.keys.shape[:3], dtype=torch.bool, device=span.keys.device)
        return CompactSpan.keeping(span, mask, slot_count=mask.numel())


class Int4Compactor(Int8Compactor):
    """Simulates KIVI (arXiv 2402.02750): keys are rounded per channel after RoPE, and values per token.

    No attention kernel reads int4, so the rounded slots are stored in the model's dtype.
    """

    @property
    def simulated_slot_bytes(self) -> float:
        return 2 * self.shape.head_dim * INT4_GROUP_BYTES / INT4_GROUP_SIZE

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        rope = self.shape.rope
        positions = torch.arange(span.keys.shape[2])
        keys = rope.move(round_to_int4(rope.move(span.keys.float(), positions), dim=2), -positions)
        rounded_span = replace(span, keys=keys.to(span.keys.dtype), values=round_to_int4(span.values, dim=3))
        return super().compact(rounded_span, budget)


def round_to_int4(tensor: Tensor, dim: int, group_size: int = INT4_GROUP_SIZE) -> Tensor:
    """Round each group of `group_size` elements along `dim` to 16 even levels from its minimum to its maximum."""
    rounded_groups = []
    for group in tensor.float().split(group_size, dim):
        minimum, maximum = group.aminmax(dim=dim, keepdim=True)
        step = (maximum - minimum).clamp_min(1e-6) / 15
        rounded_groups.append(((group - minimum) / step).round() * step + minimum)
    return torch.cat(rounded_groups, dim).to(tensor.dtype)
