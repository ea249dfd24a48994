"""Page geometry, and the descriptions of slots that the allocator and the attention backends share. Imports no torch.

A page holds PAGE_SLOTS slots of one KV head. A page table is an int32 array [heads, columns], with one row for each KV
head of each layer in a layer group. The columns that a segment covers are never overwritten, so a backend may cache a
table's device copy by the identity of the array, and upload only the columns that a longer segment adds.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvcompact.settings import PAGE_SLOTS

PageIds = NDArray[np.int32]
Counts = NDArray[np.int64]


@dataclass(slots=True)
class SlotRange:
    """Consecutive tokens that all heads store: slots `start` to `end` along each row of `table`."""

    table: PageIds
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class CompactedSegment:
    """The raw prefix followed by the compacted spans. Head h stores the first `lengths[h]` cells of `table[h]`.

    A cell is the storage of one raw slot. It holds one compacted slot, or several in the int8 format.
    """

    table: PageIds
    lengths: Counts

    def locate_cells(self, start: int) -> tuple[Counts, Counts]:
        """Return the head and the pool index of every cell from index `start` of its row onward."""
        heads, indices = get_ragged_indices(self.lengths - start)
        columns, offsets = np.divmod(start + indices, PAGE_SLOTS)
        return heads, self.table[heads, columns].astype(np.int64) * PAGE_SLOTS + offsets


@dataclass(frozen=True, eq=False)
class OffloadedSegment:
    """A request's first tokens, in host memory. It is empty until the request is long enough to be offloaded."""

    table: PageIds  # Pages of the host pool, all full.
    sketch_ids: PageIds  # One block of the sketch pool for each SKETCH_BLOCK_TOKENS tokens.

    @property
    def num_tokens(self) -> int:
        return int(self.table.shape[1]) * PAGE_SLOTS


def count_pages(num_slots: int) -> int:
    """Return the number of pages that one head needs for `num_slots` slots."""
    return -(-num_slots // PAGE_SLOTS)


def get_ragged_indices(counts: Counts) -> tuple[Counts, Counts]:
    """Return the row and the column of every element of a ragged array whose row lengths are `counts`."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
