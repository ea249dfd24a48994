"""Paged attention in PyTorch on contiguous copies of the pages, for requests that the Numba kernels do not take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionSpec
from kvcompact.attention.cpu.descriptors import SegmentDescriptor
from kvcompact.attention.dense import (
    AttentionState,
    LogitParams,
    build_causal_mask,
    compute_dense_attention,
    compute_grouped_attention,
)
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kernels.int8 import dequantize_cells
from kvcompact.kv_cache.segments import SlotRange, count_pages
from kvcompact.settings import PAGE_SLOTS


def copy_slots(pool: Tensor, slots: SlotRange) -> Tensor:
    """Return a copy, [heads, slots, ...], of `slots` in `pool`, [pages, PAGE_SLOTS, ...]."""
    first_column, offset = divmod(slots.start, PAGE_SLOTS)
    page_ids = torch.from_numpy(slots.table[:, first_column : count_pages(slots.end)])
    pages = pool.index_select(0, page_ids.flatten()).view(len(page_ids), -1, *pool.shape[2:])
    return pages[:, offset : offset + slots.end - slots.start]


class FallbackAttention:
    """Computes the attention of one request, and writes it to the request's rows of `result`."""

    def __init__(
        self,
        kv_tensors: KVCacheTensors,
        spec: AttentionSpec,
        descriptors: Sequence[SegmentDescriptor],
        result: AttentionState,
    ) -> None:
        self._kv_tensors = kv_tensors
        self._spec = spec
        self._raw, *self._compacted = descriptors
        self._result = result

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams) -> None:
        spec = self._spec
        tokens = slice(self._raw.first_token, self._raw.first_token + self._raw.num_tokens)
        first_head = layer * spec.num_kv_heads
        grouped_queries = queries[:, tokens].unflatten(0, (spec.num_kv_heads, -1))
        state = self._attend_raw(grouped_queries, first_head, logit_params)
        for descriptor in self._compacted:
            shift = 0 if layer in spec.nope_layers else -descriptor.position_offset
            rotated_queries = spec.rope.move(grouped_queries, torch.tensor(shift))
            head_states = [
                self._attend_compacted(head_queries, descriptor, head, logit_params)
                for head, head_queries in enumerate(rotated_queries.split(1), first_head)
            ]
            state = state.merge_state(AttentionState(*map(torch.cat, zip(*head_states, strict=True))))
        for destination, source in zip(self._result, state, strict=True):
            destination[tokens] = source.flatten(0, 1).transpose(0, 1)

    def _attend_raw(self, queries: Tensor, first_head: int, logit_params: LogitParams) -> AttentionState:
        raw = self._raw
        slots = SlotRange(raw.table[first_head : first_head + len(queries)], raw.start, int(raw.ends[0]))
        keys = copy_slots(self._kv_tensors.keys, slots)
        values = copy_slots(self._kv_tensors.values, slots)
        num_slots = keys.shape[1]
        num_past = num_slots - raw.num_tokens
        if 0 < self._spec.sliding_window < num_slots:
            positions = torch.arange(num_slots)
            mask = build_causal_mask(positions[num_past:], positions, self._spec.sliding_window)
            return compute_grouped_attention(queries, keys, values, mask, logit_params)
        state = compute_grouped_attention(queries, keys[:, num_past:], values[:, num_past:], None, logit_params, True)
        if not num_past:
            return state
        past_state = _attend_unmasked(queries, keys[:, :num_past], values[:, :num_past], None, logit_params)
        return state.merge_state(past_state)

    def _attend_compacted(
        self, queries: Tensor, descriptor: SegmentDescriptor, head: int, logit_params: LogitParams
    ) -> AttentionState:
        """Attend to row `head` of the descriptor's table. Heads differ in length, so they are not batched."""
        kv_tensors = descriptor.kv_tensors
        cells = SlotRange(descriptor.table[head : head + 1], descriptor.start, int(descriptor.ends[head]))
        if cells.end <= cells.start:
            return AttentionState.create_empty(queries)
        keys = copy_slots(kv_tensors.keys, cells)
        values = copy_slots(kv_tensors.values, cells)
        bias = None
        if descriptor.is_int8 or kv_tensors.has_bias:
            assert kv_tensors.slot_params is not None
            bias = copy_slots(kv_tensors.slot_params, cells)
            if descriptor.is_int8:
                keys, values, bias = dequantize_cells(keys, values, params=bias)
        return _attend_unmasked(queries, keys.to(queries.dtype), values.to(queries.dtype), bias, logit_params)


def _attend_unmasked(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, logit_params: LogitParams
) -> AttentionState:
    """Attend with no causal mask, which allows a group's query heads to be flattened into one sequence of queries."""
    mask = None if bias is None else bias[:, None, None]
    state = compute_dense_attention(queries.flatten(1, 2)[:, None], keys[:, None], values[:, None], mask, logit_params)
    return AttentionState(*(tensor.reshape(*queries.shape[:3], -1) for tensor in state))
