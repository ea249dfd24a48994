"""A KV method plug-in. Each head learns a linear score of its keys and values, and the top-scoring slots are kept.

kvcompact train --kv examples/linear_score.py:LinearScore --minutes 5
kvcompact sweep --kv none,still,examples/linear_score.py:LinearScore
"""

import torch

from kvcompact.compactors import Budget, Compactor, CompactSpan, Shape, SpanKV, choose


class LinearScore(Compactor):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.weight = torch.nn.Parameter(0.01 * torch.randn(shape.heads, 2 * shape.head_dim, 1))
        self.head_score = torch.nn.Parameter(torch.zeros(shape.heads, 1))

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        slots = torch.cat((span.keys, span.values), -1).flatten(0, 1).float()  # [heads, tokens, 2 * head_dim]
        scores = (slots @ self.weight)[..., 0] + 10 * self.head_score
        return CompactSpan.keeping(span, choose(scores, budget.slots))
