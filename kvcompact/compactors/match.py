"""The `match` method: attention matching (arXiv 2602.16284).

The biases and values of the kept slots are fitted to reproduce the attention mass and output of the uncompacted span.
"""

import torch
from torch import Tensor

from kvcompact.compactors.base import Compactor, CompactSpan, SpanKV
from kvcompact.compactors.choice import choose
from kvcompact.core.budget import Budget

# The bounds of exp(bias), which is the number of tokens that one slot represents.
MIN_SLOT_WEIGHT = 0.05
MAX_SLOT_WEIGHT = 20.0
NUM_DESCENT_STEPS = 30
# The L2 penalty on the change of a value, in units of squared attention.
RIDGE_PENALTY = 1.0


class MatchCompactor(Compactor):
    wants_queries = True
    takes_uniform = True
    squeeze = 1.0  # The fit assumes that the keys keep their original positions.

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        references = span.references
        assert references
        num_layers, num_kv_heads, num_tokens, _ = span.keys.shape
        keys = self.shape.rope.move(span.keys.float(), torch.arange(num_tokens))

        def compute_attention_probs(layer_index: int) -> Tensor:
            # The clamp prevents denormal weights, which make matrix products on a CPU many times slower.
            return references.compute_attention_probs(layer_index, keys[layer_index]).clamp_min(1e-12)

        scores = torch.cat([compute_attention_probs(layer_index).square().sum(1) for layer_index in range(num_layers)])
        kept = choose(scores, budget.slots, budget.uniform).kept
        slots = CompactSpan.keeping(span, kept)
        counts = slots.counts.flatten().tolist()
        values = slots.values.split(counts)
        biases = slots.bias.split(counts)
        for layer_index in range(num_layers):
            for head, probs in enumerate(compute_attention_probs(layer_index), layer_index * num_kv_heads):
                if not 0 < counts[head] < num_tokens:
                    continue
                kept_probs = probs[:, kept[head]]
                weights = probs.new_ones(counts[head]) if budget.uniform else _fit_weights(kept_probs, probs.sum(1))
                biases[head].copy_(weights.log())
                span_values = span.values[layer_index, head % num_kv_heads].float()
                values[head].copy_(_fit_values(kept_probs * weights, values[head].float(), probs, span_values))
        return slots


def _fit_weights(kept_probs: Tensor, target_mass: Tensor) -> Tensor:
    """Solve `kept_probs @ weights = target_mass` by non-negative least squares."""
    gram = kept_probs.T @ kept_probs
    projected_mass = kept_probs.T @ target_mass
    weights = kept_probs.new_ones(kept_probs.shape[1])
    # Every term is positive, so this multiplicative update decreases the error without a step size.
    for _ in range(NUM_DESCENT_STEPS):
        weights = (weights * projected_mass / (gram @ weights)).clamp(MIN_SLOT_WEIGHT, MAX_SLOT_WEIGHT)
    return weights


def _fit_values(kept_probs: Tensor, kept_values: Tensor, span_probs: Tensor, span_values: Tensor) -> Tensor:
    """Solve `kept_probs @ values = span_probs @ span_values` by ridge regression towards `kept_values`."""
    kept_probs = kept_probs * span_probs.sum(1, keepdim=True) / kept_probs.sum(1, keepdim=True)
    gram = kept_probs.T @ kept_probs + RIDGE_PENALTY * torch.eye(len(kept_values), device=kept_values.device)
    correction: Tensor = torch.linalg.solve(gram, kept_probs.T @ (span_probs @ span_values - kept_probs @ kept_values))
    return kept_values + correction
