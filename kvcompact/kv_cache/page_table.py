"""The page tables of one request. Only page ids change here; `PageOps` lists the work on the pages' contents."""

import copy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvcompact.config.model import ModelConfig
from kvcompact.kv_cache.block import CachedBlock, get_table_indices
from kvcompact.kv_cache.block_hash import PageKind
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.kv_cache.offload_ops import OffloadOps
from kvcompact.kv_cache.page_pool import PagePool, concatenate_page_ids
from kvcompact.kv_cache.segments import CompactedSegment, Counts, OffloadedSegment, PageIds, SlotRange, count_pages
from kvcompact.settings import PAGE_SLOTS

# A table that outgrows its array gets room for this many more columns. Until then, backends upload only new columns.
SPARE_COLUMNS = 64


@dataclass
class PageOps:
    """Page copies and clears that the worker applies before it writes to the pages, and the step's offloading."""

    pages_to_zero: list[PageIds] = field(default_factory=list)
    copy_sources: list[PageIds] = field(default_factory=list)
    copy_destinations: list[PageIds] = field(default_factory=list)
    offload_ops: OffloadOps = field(default_factory=OffloadOps)

    def to_arrays(self) -> list[PageIds]:
        return list(map(concatenate_page_ids, (self.pages_to_zero, self.copy_sources, self.copy_destinations)))

    def allocate_zeroed_pages(self, pool: PagePool, count: int) -> PageIds:
        self.pages_to_zero.append(pool.allocate_pages(count))
        return self.pages_to_zero[-1]

    def copy_on_write(self, pool: PagePool, page_ids: PageIds, appendable: NDArray[np.bool_] | bool = False) -> PageIds:
        """Return `page_ids` with each shared page replaced by a private copy, unless it is `appendable`."""
        needs_copy = pool.get_shared_mask(page_ids) & np.logical_not(appendable)
        writable_ids = page_ids.copy()
        writable_ids[needs_copy] = pool.allocate_pages(int(needs_copy.sum()))
        pool.decrement_refs(page_ids[needs_copy])
        self.copy_sources.append(page_ids[needs_copy])
        self.copy_destinations.append(writable_ids[needs_copy])
        return writable_ids


def count_raw_pages(start: int, end: int) -> int:
    """Return the pages per head for tokens `start` to `end`. Token t is always in slot t % PAGE_SLOTS of its page."""
    return count_pages(end) - start // PAGE_SLOTS if end > start else 0


class RawPageTable:
    """The pages in which every head stores tokens `start` to `end`.

    `page_ids` is a view of a wider array. New columns are written in place, and no column is ever overwritten.
    """

    page_ids: PageIds
    _buffer: PageIds
    _first_column: int  # The index in `_buffer` of the first column of `page_ids`.

    def __init__(self, pool: PagePool, num_heads: int, kind: PageKind) -> None:
        self._pool = pool
        self.num_heads = num_heads
        self.kind = kind
        self.start = 0
        self.end = 0
        self._replace_columns(np.zeros((num_heads, 0), np.int32))

    def get_slot_range(self, start: int, end: int) -> SlotRange:
        origin = (self.start // PAGE_SLOTS - self._first_column) * PAGE_SLOTS
        return SlotRange(self._buffer, start - origin, end - origin)

    def get_full_range(self) -> SlotRange:
        return self.get_slot_range(self.start, self.end)

    def count_pages_to_append(self, num_tokens: int) -> int:
        return self._count_new_columns(num_tokens) * self.num_heads + self._count_shared_partial_pages()

    def append_tokens(self, num_tokens: int, page_ops: PageOps) -> None:
        if self._count_shared_partial_pages():
            last_column = page_ops.copy_on_write(self._pool, self.page_ids[:, -1])
            self._replace_columns(np.column_stack((self.page_ids[:, :-1], last_column)))
        if num_columns := self._count_new_columns(num_tokens):
            self._extend_columns(page_ops.allocate_zeroed_pages(self._pool, self.num_heads * num_columns), num_columns)
        self.end += num_tokens

    def append_columns(self, num_columns: int) -> PageIds:
        """Append full pages that the caller will overwrite whole, and return their ids in head order."""
        new_ids = self._pool.allocate_pages(self.num_heads * num_columns)
        self._extend_columns(new_ids, num_columns)
        self.end += num_columns * PAGE_SLOTS
        return new_ids

    def fork_table(self) -> Self:
        self._pool.increment_refs(self.page_ids.ravel())
        child = copy.copy(self)
        child._replace_columns(self.page_ids.copy())
        return child

    def attach_columns(self, columns: list[PageIds], start: int, end: int) -> None:
        """Reference `columns`, which hold tokens `start` to `end`. The table must be empty."""
        shape = self.num_heads, count_raw_pages(start, end)
        self._replace_columns(np.stack(columns, 1) if columns else np.zeros(shape, np.int32))
        self._pool.increment_refs(self.page_ids.ravel())
        self.start = start
        self.end = end

    def drop_before(self, token_index: int) -> None:
        if token_index <= self.start:
            return
        num_columns = token_index // PAGE_SLOTS - self.start // PAGE_SLOTS
        self.start = token_index
        if self.num_heads and (num_columns := self.page_ids.shape[1] if token_index >= self.end else num_columns):
            self._pool.decrement_refs(self.page_ids[:, :num_columns].ravel())
            self.page_ids = self.page_ids[:, num_columns:]
            self._first_column += num_columns

    def _replace_columns(self, page_ids: PageIds) -> None:
        self.page_ids = self._buffer = page_ids
        self._first_column = 0

    def _extend_columns(self, new_ids: PageIds, num_new_columns: int) -> None:
        num_old_columns = self.page_ids.shape[1]
        num_columns = num_old_columns + num_new_columns
        if self._first_column + num_columns > self._buffer.shape[1]:
            self._buffer = np.zeros((self.num_heads, num_columns + SPARE_COLUMNS), np.int32)
            self._buffer[:, :num_old_columns] = self.page_ids
            self._first_column = 0
        self.page_ids = self._buffer[:, self._first_column : self._first_column + num_columns]
        self.page_ids[:, num_old_columns:] = new_ids.reshape(self.num_heads, num_new_columns)

    def _count_new_columns(self, num_tokens: int) -> int:
        # The table keeps the pages of rejected drafts and of lookahead slots.
        return max(0, count_raw_pages(self.start, self.end + num_tokens) - int(self.page_ids.shape[1]))

    def _count_shared_partial_pages(self) -> int:
        """Return how many partly filled last pages must be copied before they are written."""
        if not (self.end % PAGE_SLOTS and self.page_ids.size):
            return 0
        return int(np.count_nonzero(self._pool.get_shared_mask(self.page_ids[:, -1])))


class StatePageTable(RawPageTable):
    """The pages of a recurrent state: one column, which every step overwrites."""

    def count_pages_to_append(self, num_tokens: int) -> int:
        return int(self._pool.get_shared_mask(self.page_ids).sum()) if self.page_ids.size else self.num_heads

    def append_tokens(self, num_tokens: int, page_ops: PageOps) -> None:
        if self.page_ids.size:
            self._replace_columns(page_ops.copy_on_write(self._pool, self.page_ids[:, 0])[:, None])
        else:
            self._replace_columns(page_ops.allocate_zeroed_pages(self._pool, self.num_heads)[:, None])


@dataclass(eq=False, slots=True)
class PageTableSnapshot:
    """The pages of the first `num_tokens` tokens of a request. Later decode steps reuse it until a page changes."""

    num_tokens: int
    raw: SlotRange
    compacted: CompactedSegment | None
    position_offset: int
    sliding: SlotRange
    state_page_ids: PageIds
    offloaded: OffloadedSegment | None = None  # The tokens before `raw`, with `--kv offload`.
    uses_retrieval: bool = False  # Whether the new tokens select from `offloaded`, or attend to all of it.
    is_prompt: bool = False  # With `offloaded`, whether the new tokens are prefilled, not decoded.

    def extend_to(self, num_tokens: int) -> "PageTableSnapshot":
        """Return a snapshot of `num_tokens` tokens, which must fit in the same pages."""
        if not (num_new_tokens := num_tokens - self.num_tokens):
            return self
        raw, sliding = (replace(slots, end=slots.end + num_new_tokens) for slots in (self.raw, self.sliding))
        return replace(self, num_tokens=num_tokens, raw=raw, sliding=sliding)


class RequestPageTables:
    """The global layers use `compacted` followed by `raw`; the others use `sliding` or `state`."""

    def __init__(self, pool: PagePool, model: ModelConfig) -> None:
        self._pool = pool
        self.raw = RawPageTable(pool, model.num_global_heads, "raw")
        self.sliding = RawPageTable(pool, model.num_sliding_heads, "sliding")
        self.state: RawPageTable = StatePageTable(pool, model.num_state_pages, "state")
        self.compacted: CompactedSegment | None = None
        self.position_offset = 0  # The sum of `position_offset` over the compacted spans.
        # The lengths of `compacted` after the full pages of the prefix, after the prefix, and after each span.
        self.lengths_by_span_end: dict[int, Counts] = {}

    @property
    def num_computed_tokens(self) -> int:
        return self.raw.end

    def count_cells(self) -> int:
        """Return the cells in use over all heads. A cell holds one slot, except in an int8 span."""
        num_raw_cells = sum(table.num_heads * (table.end - table.start) for table in (self.raw, self.sliding))
        return num_raw_cells + (int(self.compacted.lengths.sum()) if self.compacted else 0)

    def create_snapshot(self) -> PageTableSnapshot:
        return PageTableSnapshot(
            self.raw.end,
            self.raw.get_full_range(),
            self.compacted,
            self.position_offset,
            self.sliding.get_full_range(),
            self.state.page_ids,
        )

    def list_page_ids(self) -> list[PageIds]:
        """Return the pages of each table. The pages in which the prefix ends can be in both `raw` and `compacted`."""
        page_ids = [table.page_ids.ravel() for table in self._raw_tables]
        return [*page_ids, self.compacted.table[self.compacted.table >= 0]] if self.compacted else page_ids

    def count_distinct_pages(self) -> int:
        num_pages = sum(map(len, self.list_page_ids()))
        if self.compacted and len(self.lengths_by_span_end) <= 2:  # It holds only the prefix.
            num_pages -= len(np.intersect1d(self.raw.page_ids[:, :1], self.compacted.table))
        return num_pages

    def fork_tables(self) -> "RequestPageTables":
        """Return tables that share these pages. Whichever request writes to a partly filled page copies it first."""
        if self.compacted:
            self._pool.increment_refs(self.compacted.table[self.compacted.table >= 0])
        child = copy.copy(self)
        child.raw, child.sliding, child.state = (table.fork_table() for table in self._raw_tables)
        child.lengths_by_span_end = dict(self.lengths_by_span_end)
        return child

    def free_pages(self) -> None:
        for page_ids in self.list_page_ids():
            self._pool.decrement_refs(page_ids)

    def count_pages_to_append(self, num_tokens: int) -> int:
        return sum([table.count_pages_to_append(num_tokens) for table in self._raw_tables if table.num_heads])

    def append_tokens(self, num_tokens: int, page_ops: PageOps) -> None:
        end = self.raw.end + num_tokens
        for table in self._raw_tables:
            if table.num_heads:
                table.append_tokens(num_tokens, page_ops)
        self.set_length(end)

    def set_length(self, num_tokens: int) -> None:
        """Add or remove final tokens within the allocated pages."""
        self.raw.end = self.sliding.end = num_tokens

    def start_compacted_segment(self, num_tokens: int) -> None:
        """Move the pages of the first `num_tokens` tokens from `raw` to `compacted`, without copying them."""
        table = self.raw.page_ids[:, : count_pages(num_tokens)].copy()
        self._pool.increment_refs(table.ravel())
        ends = num_tokens // PAGE_SLOTS * PAGE_SLOTS, num_tokens
        self.lengths_by_span_end = {end: np.full(len(table), end) for end in ends}
        self.compacted = CompactedSegment(table, self.lengths_by_span_end[num_tokens])
        self.raw.drop_before(num_tokens)

    def begin_compaction(self, span: SpanRange) -> None:
        """Account for `span`, whose slots the caller then appends or attaches."""
        if self.compacted is None:
            self.start_compacted_segment(span.start)
        self.position_offset += span.position_offset

    def append_compacted_span(self, end: int, cell_counts: Counts, page_ops: PageOps) -> Counts:
        """Replace the raw tokens before `end` with `cell_counts` cells per head, and return their slot mapping."""
        assert self.compacted
        self.raw.drop_before(end)
        start_lengths = self.compacted.lengths
        end_lengths = start_lengths + cell_counts
        table = _pad_table(self.compacted.table, end_lengths)
        (partial_heads,) = np.nonzero((cell_counts > 0) & (start_lengths % PAGE_SLOTS > 0))
        partial_pages = partial_heads, start_lengths[partial_heads] // PAGE_SLOTS
        # No request reads beyond its own length, so the slots after the last written one can be used without a copy.
        appendable = self._pool.num_written_slots[table[partial_pages]] == start_lengths[partial_heads] % PAGE_SLOTS
        table[partial_pages] = page_ops.copy_on_write(self._pool, table[partial_pages], appendable)
        heads, columns = get_table_indices(start_lengths, end_lengths)
        is_missing = table[heads, columns] < 0
        table[heads[is_missing], columns[is_missing]] = page_ops.allocate_zeroed_pages(
            self._pool, int(is_missing.sum())
        )
        page_ids = table[heads, columns]
        self._pool.num_written_slots[page_ids] = np.minimum(end_lengths[heads] - columns * PAGE_SLOTS, PAGE_SLOTS)
        self.compacted = CompactedSegment(table, end_lengths)
        self.lengths_by_span_end[end] = end_lengths
        return CachedBlock(page_ids, start_lengths, end_lengths).get_slot_mapping()

    def attach_compacted_blocks(self, blocks_by_end: dict[int, CachedBlock]) -> None:
        """Replace raw tokens with blocks that are already in the pool, keyed by the token at which each ends."""
        assert self.compacted
        if not blocks_by_end:
            return
        old_table = self.compacted.table
        last_end = max(blocks_by_end)
        table = _pad_table(old_table, blocks_by_end[last_end].end_lengths)
        for end, block in blocks_by_end.items():
            table[get_table_indices(block.start_lengths, block.end_lengths)] = block.page_ids
            self.lengths_by_span_end[end] = block.end_lengths
        self.raw.drop_before(last_end)
        self._pool.increment_refs(table[table >= 0])
        self._pool.decrement_refs(old_table[old_table >= 0])
        self.compacted = CompactedSegment(table, blocks_by_end[last_end].end_lengths)

    @property
    def _raw_tables(self) -> tuple[RawPageTable, ...]:
        return self.raw, self.sliding, self.state


def _pad_table(table: PageIds, lengths: Counts) -> PageIds:
    """Return a copy of `table` with enough columns for `lengths`. The new entries are -1."""
    padded_table = np.full((len(table), count_pages(int(lengths.max()))), -1, np.int32)
    padded_table[:, : table.shape[1]] = table
    return padded_table
