"""Retrieval attention in plain PyTorch. It defines the result of the Numba and Triton kernels, and reads every key."""

import math

import torch
from torch import Tensor

from kvcompact.attention.backend import OffloadedSegmentInput
from kvcompact.attention.dense import AttentionState, LogitParams
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.kernels.sketch_format import (
    ERROR_BOUND_FACTOR,
    LEAST_SQUARES_FACTOR,
    PREFILL_THRESHOLD_FACTOR,
    SCALE_FACTOR,
)
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS


def compute_retrieval_attention(
    queries: Tensor,
    segment: OffloadedSegmentInput,
    first_head: int,
    raw_lse: Tensor,
    logit_params: LogitParams,
    uses_exact_logits: bool = False,
) -> AttentionState:
    """Attend `queries`, [kv_heads, group_size, tokens, head_dim], to `segment`.

    `raw_lse` is the log-sum-exp of their logits over the tokens on the device. A token is fetched if the upper
    bound of its weight exceeds the threshold for any query head of the group. The other tokens of a block count as its
    mean value, with the sum of their estimated weights.

    `uses_exact_logits` defines sparse prefill on x86, whose kernel approximates those logits with 8-bit integers. They
    replace the estimates and their bounds, and the threshold is lower.
    """

    def apply_softcap(logits: Tensor) -> Tensor:
        return torch.tanh(logits / logit_params.softcap) * logit_params.softcap if logit_params.softcap else logits

    storage = segment.storage
    sketches = storage.sketches
    device = queries.device
    heads = slice(first_head, first_head + len(queries))
    block_ids = torch.from_numpy(segment.slots.sketch_ids).to(device)
    codes, scales, means, factors = (
        pool[block_ids, heads].transpose(0, 1)
        for pool in (sketches.codes, sketches.scales, sketches.means, sketches.factors)
    )
    key_means, value_means = (means * factors[..., :SCALE_FACTOR, None]).unbind(2)
    signs = (codes[..., None] >> torch.arange(8, device=device) & 1).flatten(-2) * 2.0 - 1
    token_scales = (scales * factors[..., SCALE_FACTOR, None]).flatten(1)[:, None, None]
    keys, values = storage.read_pages(torch.from_numpy(segment.slots.table[heads]).to(device))

    queries = queries.float() * logit_params.scale
    exact_logits = apply_softcap(queries @ keys[:, None].float().mT)
    mean_logits = (queries @ key_means[:, None].mT).repeat_interleave(SKETCH_BLOCK_TOKENS, -1)
    projected_queries = queries @ sketches.query_projection[heads, None]
    residual_logits = projected_queries @ signs.flatten(1, 2)[:, None].mT * token_scales
    error_bounds = ERROR_BOUND_FACTOR * projected_queries.norm(dim=-1, keepdim=True) * token_scales
    upper_bounds = apply_softcap(mean_logits + residual_logits + error_bounds)
    is_sink = torch.arange(keys.shape[1], device=device) < SINK_TOKENS
    estimates = torch.where(is_sink, exact_logits, apply_softcap(mean_logits + LEAST_SQUARES_FACTOR * residual_logits))
    threshold = storage.fetch_threshold
    if uses_exact_logits:
        estimates = upper_bounds = exact_logits
        threshold *= PREFILL_THRESHOLD_FACTOR
    total_lse = torch.logaddexp(raw_lse, estimates.logsumexp(-1, keepdim=True))
    log_threshold = math.log(threshold) if threshold else -math.inf
    is_selected = (upper_bounds > total_lse + log_threshold).any(1, True) & ~is_sink
    storage.num_fetched_tokens.add_(is_selected.sum())

    is_fetched = is_selected | is_sink
    logits = torch.where(is_fetched, exact_logits, estimates)
    weights = logits.softmax(-1)
    block_weights = (weights * ~is_fetched).unflatten(-1, (-1, SKETCH_BLOCK_TOKENS)).sum(-1)
    output = (weights * is_fetched) @ values[:, None].float() + block_weights @ value_means[:, None]
    return AttentionState(output, logits.logsumexp(-1, keepdim=True))
