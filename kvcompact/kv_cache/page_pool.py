"""Allocates page ids and counts their references. The contents of the pages are in `KVCacheTensors`.

A page is *used* while a request's page table references it, *cached* while only the prefix cache does, and otherwise
*free*. Every method that takes `page_ids` requires them to be distinct.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from kvcompact.kv_cache.segments import PageIds


def concatenate_page_ids(arrays: Iterable[PageIds]) -> PageIds:
    return np.concatenate([np.zeros(0, np.int32), *arrays])


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.num_free_pages = num_pages
        self.num_used_pages = 0
        self.peak_used_pages = 0
        # Evicts cached pages until the requested number of pages is free.
        self.eviction_callback: Callable[[int], None] = lambda _: None
        # The number of compacted slots in each page. The request that wrote the last one may append in place.
        self.num_written_slots = np.zeros(num_pages, dtype=np.int8)
        # A stack reuses freed pages before untouched ones, so resident memory follows `peak_used_pages`.
        self._free_stack = np.arange(num_pages - 1, -1, -1, dtype=np.int32)
        self._ref_counts = np.zeros(num_pages, dtype=np.int32)
        self._cache_ref_counts = np.zeros(num_pages, dtype=np.int32)

    @property
    def num_available_pages(self) -> int:
        """The number of pages that are free or can be evicted."""
        return self.num_pages - self.num_used_pages

    def reset_peak(self) -> None:
        self.peak_used_pages = self.num_used_pages

    def allocate_pages(self, count: int) -> PageIds:
        if count > self.num_free_pages:
            self.eviction_callback(count)
        assert count <= self.num_free_pages, f"cannot allocate {count} pages with {self.num_free_pages} free"
        self.num_free_pages -= count
        page_ids = self._free_stack[self.num_free_pages : self.num_free_pages + count][::-1].copy()
        self.num_written_slots.put(page_ids, 0)
        self._ref_counts.put(page_ids, 1)
        self.num_used_pages += count
        self.peak_used_pages = max(self.peak_used_pages, self.num_used_pages)
        return page_ids

    def increment_refs(self, page_ids: PageIds) -> None:
        self.num_used_pages += len(page_ids) - self.count_used(page_ids)
        self._ref_counts[page_ids] += 1
        self.peak_used_pages = max(self.peak_used_pages, self.num_used_pages)

    def decrement_refs(self, page_ids: PageIds) -> None:
        self._ref_counts[page_ids] -= 1
        self.num_used_pages -= len(page_ids) - self.count_used(page_ids)
        self._free_unreferenced(page_ids)

    def add_cache_refs(self, page_ids: PageIds) -> None:
        """Keep `page_ids` off the free list after the last request has released them."""
        self._cache_ref_counts.put(page_ids, self._cache_ref_counts.take(page_ids) + 1)

    def remove_cache_refs(self, page_ids: PageIds) -> None:
        self._cache_ref_counts[page_ids] -= 1
        self._free_unreferenced(page_ids)

    def count_used(self, page_ids: PageIds) -> int:
        return int(np.count_nonzero(self._ref_counts[page_ids]))

    def get_shared_mask(self, page_ids: PageIds) -> NDArray[np.bool_]:
        return np.asarray(self._ref_counts[page_ids] + self._cache_ref_counts[page_ids] > 1)

    def check_invariants(self, table_page_ids: Iterable[PageIds], cached_page_ids: Iterable[PageIds] = ()) -> None:
        """Raise `AssertionError` unless the reference counts and the free list match the two lists of references."""
        table_counts, cache_counts, free_counts = (
            np.bincount(concatenate_page_ids(arrays), minlength=self.num_pages)
            for arrays in (table_page_ids, cached_page_ids, [self._free_stack[: self.num_free_pages]])
        )
        invalid_ids = np.flatnonzero(
            (table_counts != self._ref_counts)
            | (cache_counts != self._cache_ref_counts)
            | (free_counts != (table_counts + cache_counts == 0))
        )
        if len(invalid_ids):
            page_id = invalid_ids[0]
            raise AssertionError(
                f"{len(invalid_ids)} pages have wrong reference counts: page {page_id} is in {table_counts[page_id]} "
                f"tables and {cache_counts[page_id]} cached blocks, has the counts {self._ref_counts[page_id]} and "
                f"{self._cache_ref_counts[page_id]}, and is on the free list {free_counts[page_id]} times"
            )
        if self.num_used_pages != (expected := np.count_nonzero(table_counts)):
            raise AssertionError(f"num_used_pages is {self.num_used_pages}, but {expected} pages are in tables")

    def _free_unreferenced(self, page_ids: PageIds) -> None:
        freed_ids = page_ids[self._ref_counts[page_ids] + self._cache_ref_counts[page_ids] == 0]
        self._free_stack[self.num_free_pages : self.num_free_pages + len(freed_ids)] = freed_ids[::-1]
        self.num_free_pages += len(freed_ids)
