"""Computes slot budgets and page requirements from token counts alone."""

from kvcompact.config.engine import EngineConfig
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS, SKETCH_BLOCKS_PER_CACHE_ENTRY
from kvcompact.kv_cache.compaction_schedule import CompactionSchedule, SpanRange
from kvcompact.kv_cache.page_table import RequestPageTables, count_raw_pages
from kvcompact.kv_cache.segments import count_pages
from kvcompact.settings import AUTO, PAGE_SLOTS


class PageEstimator:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._num_heads = config.model.num_global_heads

    @property
    def host_page_bytes(self) -> int:
        """An int8 slot also has three float16 parameters."""
        model = self._config.model
        is_int8 = self._config.offload and self._config.offload.int8
        return PAGE_SLOTS * (2 * model.head_dim + 6 if is_int8 else 2 * model.head_dim * model.itemsize)

    @property
    def sketch_block_bytes(self) -> int:
        """The size of one sketch block over all heads with its share of the fetch cache, or 0 without offloading."""
        model = self._config.model
        offload = self._config.offload
        # A cache entry is a key, a value and two int64 fields.
        entry_bytes = 2 * model.head_dim * model.itemsize + 2 * 8 if self._config.has_fetch_cache else 0
        sketch_bytes = offload.get_sketch_block_bytes(model.head_dim) if offload else 0
        return self._num_heads * (sketch_bytes + entry_bytes // SKETCH_BLOCKS_PER_CACHE_ENTRY)

    def count_host_pages(self, num_tokens: int) -> int:
        return num_tokens // PAGE_SLOTS * self._num_heads if self._config.offload else 0

    def count_sketch_pages(self, num_sketch_blocks: int) -> int:
        """Return the size of `num_sketch_blocks` blocks in device pages, rounded up, for reports of device memory."""
        model = self._config.model
        return -(-num_sketch_blocks * self.sketch_block_bytes // (2 * PAGE_SLOTS * model.head_dim * model.itemsize))

    def estimate_peak_sketch_pages(self, num_tokens: int) -> int:
        offload = self._config.offload
        num_offloaded_tokens = offload.get_offloaded_length(num_tokens, num_tokens) if offload else 0
        return self.count_sketch_pages(num_offloaded_tokens // SKETCH_BLOCK_TOKENS)

    def get_slot_budget(self, span: SpanRange) -> int:
        """Return the maximum number of slots, over all heads, that the compactor may keep of `span`."""
        if self._config.compaction.ratio == AUTO:
            return self._count_raw_slots(span)
        return self._count_expected_slots(span)

    def count_compaction_pages(self, span: SpanRange) -> int:
        """Return the free pages that compacting `span` requires. Each head may start a page and copy a shared one."""
        return count_pages(self._count_cells(self.get_slot_budget(span))) + 2 * self._num_heads

    def estimate_peak_pages(
        self, schedule: CompactionSchedule, num_tokens: int, parent: RequestPageTables | None = None
    ) -> int:
        """Return an upper bound on the pages that a request uses up to `num_tokens`, excluding those of `parent`.

        With the ratio `auto`, the bound holds for prose. Denser text takes more pages, and may preempt other requests.
        """
        model = self._config.model
        num_inherited_tokens = parent.num_computed_tokens if parent else 0
        # A prefill chunk ends at a trigger length, and the longest chunk is the one before the first trigger.
        first_span = schedule.get_next_span(0)
        max_chunk_tokens = min(
            self._config.max_num_batched_tokens, first_span.trigger_length if first_span else num_tokens
        )
        pages_per_sliding_head = min(
            count_raw_pages(num_inherited_tokens, num_tokens), count_pages(model.sliding_window + max_chunk_tokens) + 1
        )
        # A recurrent state that the prefix cache holds is copied before it is updated.
        num_state_pages = 2 * model.num_state_pages
        num_global_pages = self._estimate_global_pages(schedule, num_tokens, parent)
        return num_global_pages + model.num_sliding_heads * pages_per_sliding_head + num_state_pages

    def estimate_peak_uniform_slots(self, schedule: CompactionSchedule, num_tokens: int) -> int:
        """Return the peak number of slots per head, up to `num_tokens`, of a uniform cache that is stored densely."""
        peak_slots = num_removed_slots = 0
        for span in schedule.iter_ready_spans(num_tokens):
            peak_slots = max(peak_slots, span.trigger_length - num_removed_slots)
            num_removed_slots += span.num_tokens - self.get_slot_budget(span) // self._num_heads
        return max(peak_slots, num_tokens - num_removed_slots)

    def _estimate_global_pages(
        self, schedule: CompactionSchedule, num_tokens: int, parent: RequestPageTables | None
    ) -> int:
        raw_start = parent.raw.start if parent else 0
        num_inherited_tokens = parent.num_computed_tokens if parent else 0
        if offload := self._config.offload:
            max_resident_pages = count_pages(offload.get_max_resident_tokens(self._config.max_num_batched_tokens))
            return self._num_heads * min(count_raw_pages(num_inherited_tokens, num_tokens), max_resident_pages)
        # Each head also needs the prefix, one partly filled page, and a copy of its parent's last page.
        num_prefix_pages = count_pages(0 if raw_start else schedule.num_prefix_tokens)
        overhead_pages = self._num_heads * (num_prefix_pages + 1 + bool(parent))
        peak_pages = num_compacted_pages = num_cells = 0
        for span in schedule.iter_ready_spans(num_tokens, raw_start):
            num_raw_pages = self._num_heads * count_raw_pages(max(raw_start, num_inherited_tokens), span.trigger_length)
            peak_pages = max(peak_pages, num_compacted_pages + num_raw_pages + self.count_compaction_pages(span))
            num_cells += self._count_cells(self._count_expected_slots(span))
            num_compacted_pages = overhead_pages + count_pages(num_cells)
            raw_start = span.end
        num_raw_pages = self._num_heads * count_raw_pages(max(raw_start, num_inherited_tokens), num_tokens)
        return max(peak_pages, num_compacted_pages + num_raw_pages)

    def _count_raw_slots(self, span: SpanRange) -> int:
        """A span that occupies no positions is dropped, so it has no slots to keep."""
        return self._num_heads * span.num_tokens if span.num_positions else 0

    def _count_expected_slots(self, span: SpanRange) -> int:
        return int(self._count_raw_slots(span) / self._config.compaction.expected_ratio)

    def _count_cells(self, num_slots: int) -> int:
        """In int8, the last cell of each head may be partly filled."""
        slots_per_cell = self._config.slots_per_cell
        return num_slots if slots_per_cell == 1 else num_slots // slots_per_cell + self._num_heads
