"""Translates scheduled requests into model inputs, and keeps those of decoding requests from step to step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import (
    CompactedSegmentInput,
    OffloadedSegmentInput,
    RawSegmentInput,
    RequestAttentionInput,
    SegmentInput,
)
from kvcompact.attention.offloaded_kv import OffloadedKV
from kvcompact.config.model import ModelConfig
from kvcompact.core.scheduler_output import ScheduledRequest
from kvcompact.kv_cache.page_table import PageTableSnapshot
from kvcompact.kv_cache.segments import Counts, OffloadedSegment, SlotRange, get_ragged_indices

# Each row reads its request's KV separately. With more repeated reads per head, an eager step is likely to be faster.
MAX_REPEATED_SLOTS = 2**16


class GraphBatch(NamedTuple):
    """The inputs of a CUDA graph, with one row for each new token."""

    model_inputs: Counts  # One column for each row.
    inputs_by_group: list[list[RequestAttentionInput]]
    end_offsets: Counts  # How many slots each row's raw segments extend beyond those of its inputs. May be negative.
    logits_rows: Counts | None  # The rows whose logits are needed, or None for all.
    uses_retrieval: bool


class InputBatch:
    """A request's inputs are the same objects while its pages are unchanged, so backends describe them only once."""

    def __init__(self, config: ModelConfig, offloaded_kv: OffloadedKV | None) -> None:
        self._config = config
        self._offloaded_kv = offloaded_kv
        self._empty_segment = OffloadedSegment(np.zeros((config.num_global_heads, 0), np.int32), np.zeros(0, np.int32))
        self._row_inputs: dict[PageTableSnapshot, list[RequestAttentionInput]] = {}

    def build_graph_batch(self, requests: Sequence[ScheduledRequest], max_rows: int) -> GraphBatch | None:
        """Return None if the step should run eagerly."""
        token_ids = [token_id for request in requests for token_id in request.token_ids]
        has_chunks = len(token_ids) > len(requests)
        if len(token_ids) > max_rows or (has_chunks and not self._should_split_chunks(requests)):
            return None
        snapshots = [request.snapshot for request in requests]
        retrieval_flags = {
            snapshot.uses_retrieval
            for snapshot in snapshots
            if snapshot.offloaded and len(snapshot.offloaded.sketch_ids)
        }
        if False in retrieval_flags:
            return None
        previous_inputs = self._row_inputs
        rows = [
            previous_inputs.get(request.snapshot)
            or self.build_attention_inputs(request.snapshot, 1, request.num_prefix_tokens)
            for request in requests
        ]
        self._row_inputs = dict(zip(snapshots, rows, strict=True))
        positions = np.array([request.start for request in requests])
        end_offsets = positions + 1 - [snapshot.num_tokens for snapshot in snapshots]
        logits_counts = [request.num_logits for request in requests]
        logits_rows = None
        if has_chunks or 0 in logits_counts:
            token_counts = np.array([len(request.token_ids) for request in requests])
            indices, offsets = get_ragged_indices(token_counts)
            positions = positions[indices] + offsets
            end_offsets = end_offsets[indices] + offsets
            rows = [rows[index] for index in indices]
            if sum(logits_counts) < len(rows):
                logits_rows = np.flatnonzero(offsets >= (token_counts - logits_counts)[indices])
        inputs_by_group = [[row[group] for row in rows] for group in range(len(rows[0]))]
        model_inputs = self.stack_model_inputs(token_ids, positions, snapshots)
        return GraphBatch(model_inputs, inputs_by_group, end_offsets, logits_rows, bool(retrieval_flags))

    def stack_model_inputs(self, token_ids: list[int], positions: Counts, snapshots: list[PageTableSnapshot]) -> Counts:
        model_inputs = np.array([token_ids, positions], np.int64)
        if not self._config.recurrent_layers:
            return model_inputs
        return np.vstack((model_inputs, np.hstack([snapshot.state_page_ids for snapshot in snapshots])))

    def build_attention_inputs(
        self, tables: PageTableSnapshot, query_length: int, num_prefix_tokens: int
    ) -> list[RequestAttentionInput]:
        """Return one input for each layer group, for a request whose last `query_length` tokens are new."""
        inputs = []
        if self._config.global_layers:
            segments: list[SegmentInput] = [RawSegmentInput(tables.raw)]
            if tables.compacted:
                segments.insert(0, CompactedSegmentInput(tables.compacted, tables.position_offset, num_prefix_tokens))
            elif self._offloaded_kv:
                offloaded = tables.offloaded or self._empty_segment
                flags = tables.uses_retrieval, tables.is_prompt
                segments.insert(0, OffloadedSegmentInput(offloaded, self._offloaded_kv, *flags))
            inputs.append(RequestAttentionInput(query_length, segments))
        if self._config.sliding_layers:
            inputs.append(
                RequestAttentionInput(query_length, [RawSegmentInput(self._split_shared_pages(tables.sliding))])
            )
        return inputs

    def _should_split_chunks(self, requests: Sequence[ScheduledRequest]) -> bool:
        """Drafts are not counted, as their cost limits them already. Nor is retrieval, which always runs per query."""
        if self._config.recurrent_layers:  # The tokens of one request advance its state in sequence.
            return False
        num_repeated_slots = 0
        for request in requests:
            if num_repeats := len(request.token_ids) - request.num_draft_tokens - 1:
                tables = request.snapshot
                slots = tables.raw if self._config.global_layers else tables.sliding
                num_compacted_slots = int(tables.compacted.lengths.mean()) if tables.compacted else 0
                num_repeated_slots += num_repeats * (slots.end - slots.start + num_compacted_slots)
        return num_repeated_slots <= MAX_REPEATED_SLOTS

    def _split_shared_pages(self, slot_range: SlotRange) -> SlotRange:
        """Give one table row to each of the narrow sliding heads that share a page."""
        config = self._config
        heads_per_page = config.sliding_heads_per_page
        if heads_per_page == 1:
            return slot_range
        table = slot_range.table[:, None] * heads_per_page + np.arange(heads_per_page, dtype=np.int32)[:, None]
        num_heads = len(config.sliding_layers) * config.num_sliding_kv_heads
        return SlotRange(table.reshape(-1, table.shape[-1])[:num_heads], slot_range.start, slot_range.end)


def fill_pending_tokens(token_ids: Tensor, sampled_token_ids: Tensor | None) -> None:
    """Replace each `~row` in `token_ids` with that row of the previous step's `sampled_token_ids`, on the device."""
    if sampled_token_ids is not None:
        torch.where(token_ids < 0, sampled_token_ids.take((~token_ids).clamp_min_(0)), token_ids, out=token_ids)
