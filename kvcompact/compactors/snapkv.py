"""The `snapkv` baseline (arXiv 2404.14469), with the question unseen: the context's own last tokens do the scoring."""

import torch
from torch.nn import functional

from kvcompact.compactors.base import Compactor, CompactSpan, SpanKV
from kvcompact.compactors.choice import choose
from kvcompact.core.budget import Budget

POOLING_WIDTH = 5


class SnapKVCompactor(Compactor):
    """Each head keeps the query window, and the earlier tokens to which that window attends most."""

    wants_queries = True
    query_window = 64
    takes_uniform = True
    squeeze = 1.0

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        assert span.references
        num_layers, num_kv_heads, num_tokens, _ = span.keys.shape
        num_scored_tokens = num_tokens - self.query_window
        positions = torch.arange(num_tokens, device=span.keys.device)
        # These exceed every attention weight, so the window is kept first, from its newest token.
        scores = (2.0 + positions).repeat(num_layers, num_kv_heads, 1)
        for layer_index in range(num_layers if num_scored_tokens > 0 else 0):
            rope = self.shape.rope.get_layer_rope(layer_index)
            keys = rope.move(span.keys[layer_index].float(), positions)[:, :num_scored_tokens]
            weights = span.references.compute_attention_probs(layer_index, keys).mean(1)
            scores[layer_index, :, :num_scored_tokens] = functional.avg_pool1d(
                weights, POOLING_WIDTH, stride=1, padding=POOLING_WIDTH // 2
            )
        return CompactSpan.keeping(span, choose(scores.flatten(0, 1), budget.slots, uniform=True))
