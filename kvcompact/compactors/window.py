"""The `window` method keeps the attention sinks and the newest tokens, and drops all tokens between them."""

import torch

from kvcompact.compactors.base import Compactor, CompactSpan, SpanKV
from kvcompact.core.budget import Budget


class WindowCompactor(Compactor):
    """The sinks are in the raw prefix and the newest tokens are in the raw tail, so a span compacts to zero slots."""

    drops_old_spans = True

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        mask = torch.zeros(span.keys.shape[:3], dtype=torch.bool, device=span.keys.device)
        return CompactSpan.keeping(span, mask, slot_count=0)
