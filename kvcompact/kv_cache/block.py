"""The unit of prefix caching and offloading: one page of every head, or one compacted span."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from kvcompact.kv_cache.segments import Counts, PageIds, get_ragged_indices
from kvcompact.settings import PAGE_SLOTS


@dataclass(frozen=True)
class CachedBlock:
    """Slots `start_lengths` to `end_lengths` of each head. Its first and last pages may also hold other slots."""

    page_ids: PageIds  # In head order.
    start_lengths: Counts
    end_lengths: Counts

    @classmethod
    def from_page_column(cls, page_ids: PageIds) -> Self:
        """Create the block of one full page for each head."""
        return cls(page_ids, *_get_column_bounds(len(page_ids)))

    def get_slot_mapping(self) -> Counts:
        """Return the pool index of each slot, in head order."""
        page_counts = _count_pages_per_head(self.start_lengths, self.end_lengths)
        heads, indices = get_ragged_indices(self.end_lengths - self.start_lengths)
        columns, offsets = np.divmod(self.start_lengths[heads] % PAGE_SLOTS + indices, PAGE_SLOTS)
        page_ids = self.page_ids[(page_counts.cumsum() - page_counts)[heads] + columns]
        return np.asarray(page_ids.astype(np.int64) * PAGE_SLOTS + offsets)


def get_table_indices(start_lengths: Counts, end_lengths: Counts) -> tuple[Counts, Counts]:
    """Return the page-table row and column of each page that holds slots `start_lengths` to `end_lengths`."""
    heads, indices = get_ragged_indices(_count_pages_per_head(start_lengths, end_lengths))
    return heads, start_lengths[heads] // PAGE_SLOTS + indices


def _count_pages_per_head(start_lengths: Counts, end_lengths: Counts) -> Counts:
    return np.asarray((-(-end_lengths // PAGE_SLOTS) - start_lengths // PAGE_SLOTS) * (end_lengths > start_lengths))


@cache
def _get_column_bounds(num_heads: int) -> tuple[Counts, Counts]:
    return np.zeros(num_heads, np.int64), np.full(num_heads, PAGE_SLOTS)
