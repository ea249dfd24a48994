"""Hard top-k selection of slots, with a surrogate gradient for their scores."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Choice:
    kept: Tensor  # [heads, tokens] bool
    gate: Tensor | None = None  # Training sets its gradient to each slot's first-order effect on the loss.


def choose(scores: Tensor, count: int, uniform: bool = False) -> Choice:
    """Select the `count` highest `scores` over all heads or, with `uniform`, the same number in every head.

    If `scores` require a gradient, logistic noise is added before the selection.
    """
    candidate_scores = scores if uniform else scores.reshape(1, -1)
    count_per_row = count // len(candidate_scores)
    if not (scores.requires_grad and 0 < count_per_row < candidate_scores.shape[1]):
        return Choice(_get_row_top_k_mask(candidate_scores, count_per_row).view_as(scores))
    noisy_scores = candidate_scores.detach() + torch.rand_like(candidate_scores).logit(1e-6)
    kept = _get_row_top_k_mask(noisy_scores, count_per_row)
    gate = _ScoreGradient.apply(candidate_scores, noisy_scores.where(kept, torch.inf).amin(1, keepdim=True))
    return Choice(kept.view_as(scores), gate.view_as(scores))


def get_top_k_mask(scores: Tensor, count: int) -> Tensor:
    """Return a mask of the `count` highest `scores`, over all dimensions."""
    return _get_row_top_k_mask(scores.reshape(1, -1), count).view_as(scores)


def _get_row_top_k_mask(scores: Tensor, count: int) -> Tensor:
    indices = scores.topk(min(count, scores.shape[1]), sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True)


class _ScoreGradient(torch.autograd.Function):
    """Converts each slot's effect on the loss into a gradient for its score."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, threshold: Tensor) -> Tensor:
        ctx.save_for_backward(scores, threshold)
        return torch.zeros_like(scores)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        scores, threshold = ctx.saved_tensors
        (loss_effect,) = gradients
        keep_probability = torch.sigmoid(scores - threshold)
        sigmoid_slope = keep_probability * (1 - keep_probability) + 0.002
        # The budget is fixed, so keeping one slot drops another: only the difference from the mean effect counts.
        mean_effect = (sigmoid_slope * loss_effect).sum(1, keepdim=True) / sigmoid_slope.sum(1, keepdim=True)
        gradient = sigmoid_slope * (loss_effect - mean_effect)
        return 0.02 * gradient / gradient.square().sum().sqrt().clamp_min(1e-20) + 2e-7 * scores, None
