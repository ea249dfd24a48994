"""Compacts a request in the KV cache of one worker. Nothing here waits for the device."""

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather

from kvcompact.compactors.base import Compactor, SpanKV
from kvcompact.core.budget import Budget
from kvcompact.engine.external.vllm.paged_kv import PagedKV
from kvcompact.kernels.rope import Rope, apply_rotation
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.vllm_plugin.step import LayoutChange


class LayoutRewriter:
    def __init__(self, paged_kv: PagedKV, compactor: Compactor) -> None:
        self._paged_kv = paged_kv
        self._compactor = compactor.to(paged_kv.device)
        self._rope = Rope(compactor.shape.rope.frequencies.to(paged_kv.device))

    def apply_change(self, change: LayoutChange) -> None:
        """Write the compacted spans after the final slots, then the raw window, rotated back to its new positions."""
        paged_kv = self._paged_kv
        source = change.source
        target = change.target
        compacted_spans = []
        position_offset = source.position_offset
        for span, num_slots in target.spans:
            if num_slots:
                compacted_spans.append(self._compact_span(change, span, num_slots, span.start - position_offset))
            position_offset += span.position_offset

        # The first replaced block may start with final slots, which are copied.
        num_copied_slots = target.first_written_slot % paged_kv.block_size
        start = target.first_written_slot - num_copied_slots
        source_slots, target_slots = (
            paged_kv.locate_slots(block_ids, start, target.trigger_length - layout.num_removed_slots)
            for block_ids, layout in ((change.source_block_ids, source), (change.target_block_ids, target))
        )
        distance = torch.full((), source.position_offset - target.position_offset, device=paged_kv.device)
        rotation = self._rope.turn(distance)
        # One layer at a time bounds the temporary memory. Its slots are read in full before any is overwritten.
        for layer_index, layer in enumerate(paged_kv.layers):
            kv = paged_kv.read_layer(layer, source_slots)
            window = kv[:, target.raw_start - source.num_removed_slots - start :]
            window[0] = apply_rotation(window[0], *rotation)
            parts = (kv[:, :num_copied_slots], *(span_kv[:, layer_index] for span_kv in compacted_spans), window)
            paged_kv.write_layer(layer, target_slots, torch.cat(parts, 1))

    def _compact_span(self, change: LayoutChange, span: SpanRange, num_slots: int, start_position: int) -> Tensor:
        """Return the compacted slots of this worker's heads, with the shape [2, layers, slots, heads, head_dim]."""
        paged_kv = self._paged_kv
        source = change.source
        start = span.start - source.num_removed_slots
        kv = paged_kv.read_layers(paged_kv.locate_slots(change.source_block_ids, start, start + span.num_tokens))
        # The compactor scores a slot from all heads, so every worker compacts the whole span.
        kv = tensor_model_parallel_all_gather(kv, 2)
        keys, values = kv[:, :, :: kv.shape[2] // paged_kv.num_total_heads].float()
        raw_positions = torch.arange(span.start, span.end, device=kv.device) - source.position_offset
        budget = Budget(num_slots * self._compactor.shape.heads, uniform=True)
        span_kv = SpanKV(self._rope.move(keys, -raw_positions), values)
        slots = self._compactor.finish(self._compactor.compact(span_kv, budget))
        positions = slots.map_positions(start_position, span.num_tokens, span.num_positions)
        compacted_kv = torch.stack((self._rope.move(slots.keys, positions), slots.values)).to(kv.dtype)
        return compacted_kv.view(2, *keys.shape[:2], num_slots, -1)[:, :, paged_kv.head_slice].transpose(2, 3)
