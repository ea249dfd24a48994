"""Differentiable attention over compacted slots, and the gradient of the hard selection of slots."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvcompact.attention.dense import AttentionState, LogitParams, compute_dense_attention, compute_logits
from kvcompact.models.transformers_adapter import LayerInput


@dataclass(frozen=True)
class SlotTensors:
    keys: Tensor  # [..., slots, head_dim], with RoPE applied
    values: Tensor  # [..., slots, head_dim]
    bias: Tensor  # [..., slots]


@dataclass(frozen=True)
class CandidateSlots:
    """All slots of one layer that the compactor could have kept."""

    slots: SlotTensors
    kept: Tensor  # [kv_heads, tokens]
    gate: Tensor  # [kv_heads, tokens]: its gradient is the change in loss from keeping each slot


def compute_layer_attention(
    layer: LayerInput, shared: SlotTensors, uneven: list[SlotTensors] | None, candidates: CandidateSlots | None
) -> Tensor:
    """Attend to `shared`, whose bias is a [tokens, slots] mask, and to `uneven`, which has one entry per KV head."""
    num_kv_heads, num_tokens, head_dim = layer.keys.shape
    logit_params = layer.logit_params
    queries = layer.queries.float().reshape(num_kv_heads, -1, head_dim)
    shared = replace(shared, bias=shared.bias.repeat(queries.shape[1] // num_tokens, 1))
    state = _compute_attention_state(queries, shared, logit_params)
    if uneven:
        head_states = [
            _compute_attention_state(head_queries, slots, logit_params)
            for head_queries, slots in zip(queries.split(1), uneven, strict=True)
        ]
        uneven_state = AttentionState(*(torch.cat(tensors, 1) for tensors in zip(*head_states, strict=True)))
        state = state.merge_state(uneven_state)
    output, lse = (tensor[0] for tensor in state.add_sinks(logit_params.sinks))
    if candidates:
        output = _SelectionGradient.apply(
            output, candidates.gate, logit_params, queries.detach(), lse.detach(), candidates
        )
    return output.reshape(-1, num_tokens, head_dim).transpose(0, 1).to(layer.queries.dtype)


def _compute_attention_state(queries: Tensor, slots: SlotTensors, logit_params: LogitParams) -> AttentionState:
    if not slots.keys.numel():
        return AttentionState.create_empty(queries[None])
    num_kv_heads, _, head_dim = queries.shape
    keys = slots.keys.float().view(1, num_kv_heads, -1, head_dim)
    values = slots.values.float().view(1, num_kv_heads, -1, head_dim)
    return compute_dense_attention(queries[None], keys, values, slots.bias.view(-1, keys.shape[2]), logit_params)


class _SelectionGradient(torch.autograd.Function):
    """The identity on `output`. The backward pass gives the gate each candidate's first-order effect on the loss."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        _gate: Tensor,
        logit_params: LogitParams,
        queries: Tensor,
        lse: Tensor,
        candidates: CandidateSlots,
    ) -> Tensor:
        ctx.save_for_backward(output)
        ctx.inputs = logit_params, queries, lse, candidates
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (output,) = ctx.saved_tensors
        (gradient,) = gradients
        logit_params, queries, lse, candidates = ctx.inputs
        slots = candidates.slots
        log_probs = (compute_logits(queries, slots.keys, slots.bias[:, None], logit_params) - lse).clamp_min_(-40)
        # This is the attention weight that a kept slot has, or that a dropped slot would have if it were added.
        weight = torch.where(candidates.kept[:, None], log_probs.clamp_max(0).exp_(), log_probs.sigmoid())
        loss_effect = gradient @ slots.values.float().mT - (gradient * output).sum(-1, keepdim=True)
        return gradient, (weight * loss_effect).sum(1), None, None, None, None
