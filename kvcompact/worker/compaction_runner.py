"""Gathers spans from the page pool, runs the compactor, and scatters the compacted slots into allocated pages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
from torch import Tensor

from kvcompact.attention.factory import create_attention_backend
from kvcompact.attention.kv_tensors import CompactedSlots, KVCacheTensors
from kvcompact.attention.upload import copy_to_device
from kvcompact.compactors.base import Compactor, SpanKV
from kvcompact.compactors.validation import ValidatedSpan, compact_and_validate
from kvcompact.core.scheduler_output import CompactionTask
from kvcompact.kv_cache.page_table import PageOps
from kvcompact.kv_cache.segments import Counts
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.text.priority_spans import find_priority_spans, find_verbatim_spans
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.worker.reference_queries import compute_reference_queries

# How far before a span to search for the title of a list that continues in it.
TITLE_LOOKBACK_TOKENS = 512


class CompactionRunner:
    def __init__(
        self,
        model: TransformersModel,
        kv_tensors: KVCacheTensors,
        compactor: Compactor,
        tokenizer: ChatTokenizer | None,
    ) -> None:
        """`tokenizer` is needed for automatic budgets and reference queries."""
        self._model = model
        self._kv_tensors = kv_tensors
        self._compactor = compactor
        self._tokenizer = tokenizer
        self._backend = create_attention_backend(kv_tensors, model.global_attention_spec)
        self._nope_heads = ~model.global_attention_spec.get_rope_mask(model.shape.heads)
        self.num_reference_tokens = 0

    def compact_spans(self, tasks: Sequence[CompactionTask]) -> list[ValidatedSpan]:
        """Compact the span of each task. Only one uncompacted span is outside the pool at a time."""
        return compact_and_validate(self._compactor, ((self._gather_span(task), task.budget) for task in tasks))

    def count_cells(self, task: CompactionTask, result: ValidatedSpan) -> Counts:
        """Return the number of page-table cells that each head needs for the slots of `result`."""
        return self._kv_tensors.count_cells(result.counts, self._count_padding_cells(task))

    def scatter_span(
        self, task: CompactionTask, result: ValidatedSpan, slot_mapping: Counts, page_ops: PageOps
    ) -> None:
        """Apply `page_ops`, then write the slots of `result` to `slot_mapping` at their scaled positions."""
        self._kv_tensors.apply_page_ops(*page_ops.to_arrays())
        if not len(slot_mapping):
            return
        positions = self._get_rope_positions(task, result)
        slots = CompactedSlots(result.counts, result.slots.keys, result.slots.values, result.slots.bias, positions)
        self._kv_tensors.write_compacted_slots(self._backend, slot_mapping, self._count_padding_cells(task), slots)

    def _count_padding_cells(self, task: CompactionTask) -> int:
        """Only the first span can have padding, which separates it from the raw prefix."""
        is_first_span = task.span.start == task.num_prefix_tokens
        return self._kv_tensors.count_padding_cells(task.num_prefix_tokens) if is_first_span else 0

    def _get_rope_positions(self, task: CompactionTask, result: ValidatedSpan) -> Tensor:
        """Return the position to which each slot's key is rotated, which is 0 in a layer without RoPE."""
        positions = result.slots.map_positions(task.start_position, task.span.num_tokens, task.span.num_positions)
        if self._nope_heads.any():
            positions.masked_fill_(copy_to_device(np.repeat(self._nope_heads, result.counts), positions.device), 0)
        return positions

    def _gather_span(self, task: CompactionTask) -> SpanKV:
        keys, values = self._backend.gather_span(task.slot_range, task.span.start)
        head_shape = (-1, self._model.config.num_kv_heads)
        span_kv = SpanKV(keys.unflatten(0, head_shape), values.unflatten(0, head_shape))
        if task.budget.automatic and self._tokenizer:
            priority_mask, verbatim_mask = self._build_token_masks(task, self._tokenizer)
            span_kv = replace(span_kv, favoured=priority_mask, quotable=verbatim_mask)
        if self._compactor.wants_queries and self._tokenizer:
            references = compute_reference_queries(
                self._model, self._tokenizer, span_kv, task.token_ids, self._compactor.query_window
            )
            span_kv = replace(span_kv, references=references)
            self.num_reference_tokens += references.tokens
        return span_kv

    def _build_token_masks(self, task: CompactionTask, tokenizer: ChatTokenizer) -> Tensor:
        """Return the priority mask and the verbatim mask of the span's tokens, stacked."""
        preceding_ids = task.preceding_token_ids
        # A verbatim block cannot start in an earlier message.
        eos_token_ids = self._model.eos_token_ids
        message_ids = list(takewhile(lambda token_id: token_id not in eos_token_ids, reversed(preceding_ids)))[::-1]
        masks = (
            tokenizer.get_token_mask(find_priority_spans, preceding_ids[-TITLE_LOOKBACK_TOKENS:], task.token_ids),
            tokenizer.get_token_mask(find_verbatim_spans, message_ids, task.token_ids),
        )
        return copy_to_device(np.array(masks), self._model.device)
