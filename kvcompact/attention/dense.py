"""Attention over contiguous keys and values. It returns the log-sum-exp too, so that partial results can be merged."""

from typing import NamedTuple

import torch
from torch import Tensor


class LogitParams(NamedTuple):
    """The parameters with which a layer computes attention logits."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [query_heads]: the logit of an extra slot whose value is zero


class AttentionState(NamedTuple):
    """The float32 result of attention over a subset of the slots."""

    output: Tensor  # [..., queries, head_dim]
    lse: Tensor  # [..., queries, 1]: the log-sum-exp of the logits

    @staticmethod
    def create_empty(queries: Tensor) -> "AttentionState":
        """Return the state of `queries` over no slots."""
        output = torch.zeros_like(queries, dtype=torch.float32)
        return AttentionState(output, torch.full_like(output[..., :1], -torch.inf))

    def merge_state(self, other: "AttentionState") -> "AttentionState":
        """Return the state over the union of this state's slots and those of `other`, which must be disjoint."""
        lse = torch.logaddexp(self.lse, other.lse)
        return AttentionState(torch.lerp(self.output, other.output, (other.lse - lse).exp()), lse)

    def add_sinks(self, sinks: Tensor | None) -> "AttentionState":
        """Include the logits `sinks` in the softmax. The leading dimensions must flatten to [query_heads, tokens]."""
        if sinks is None:
            return self
        logits = sinks.float().repeat_interleave(self.lse.numel() // len(sinks)).view(self.lse.shape)
        return self.merge_state(AttentionState(torch.zeros_like(self.output), logits))


def build_causal_mask(query_positions: Tensor, key_positions: Tensor, sliding_window: int = 0) -> Tensor:
    """Return an additive mask, [queries, keys], that hides later keys and those outside a nonzero `sliding_window`."""
    distance = query_positions[:, None] - key_positions
    is_visible = distance >= 0
    if sliding_window:
        is_visible &= distance < sliding_window
    return torch.where(is_visible, 0.0, -torch.inf)


def compute_logits(queries: Tensor, keys: Tensor, bias: Tensor | None, logit_params: LogitParams) -> Tensor:
    logits = (queries.float() * logit_params.scale) @ keys.float().mT
    if logit_params.softcap:
        logits = torch.tanh(logits / logit_params.softcap) * logit_params.softcap
    return logits if bias is None else logits + bias


def compute_dense_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, logit_params: LogitParams, causal: bool = False
) -> AttentionState:
    """Attend `queries`, [batch, heads, queries, head_dim], to `keys` and `values`, [batch, heads, slots, head_dim].

    `bias` is float32 and broadcasts to the logits; it must leave every query at least one visible slot. With `causal`,
    query i attends to slots 0 to i. The result is differentiable with respect to every tensor.
    """
    requires_grad = any(tensor is not None and tensor.requires_grad for tensor in (queries, keys, values, bias))
    if queries.is_cpu and not logit_params.softcap and not requires_grad:
        # scaled_dot_product_attention calls this operator, but drops the log-sum-exp.
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, is_causal=causal, attn_mask=bias, scale=logit_params.scale
        )
        return AttentionState(output.float(), lse[..., None])
    logits = compute_logits(queries, keys, bias, logit_params)
    if causal:
        logits = logits + logits.new_full(logits.shape[-2:], -torch.inf).triu(1)
    row_max = logits.detach().amax(-1, keepdim=True)
    # The clamp prevents denormal weights, which make matrix products on a CPU many times slower.
    weights = (logits - row_max).clamp_min(-60).exp()
    row_sum = weights.sum(-1, keepdim=True)
    return AttentionState(weights @ values.float() / row_sum, row_max + row_sum.log())


def compute_grouped_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, logit_params: LogitParams, causal: bool = False
) -> AttentionState:
    """Attend `queries`, [kv_heads, group_size, queries, head_dim], to KV of shape [kv_heads, slots, head_dim].

    The query heads of a group share their KV head without a copy.
    """
    shape = -1, queries.shape[1], -1, -1
    return compute_dense_attention(
        queries, keys[:, None].expand(shape), values[:, None].expand(shape), mask, logit_params, causal
    )
