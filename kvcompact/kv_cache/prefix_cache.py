"""Maps block hashes to complete blocks, which stay in the pool until their pages are needed."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile

import numpy as np

from kvcompact.kv_cache.block import CachedBlock, get_table_indices
from kvcompact.kv_cache.block_hash import BlockHasher, PageKind
from kvcompact.kv_cache.page_pool import PagePool, concatenate_page_ids
from kvcompact.kv_cache.page_table import RawPageTable, RequestPageTables
from kvcompact.kv_cache.segments import Counts, PageIds
from kvcompact.settings import PAGE_SLOTS


class PrefixCache:
    """A segmented LRU cache. A block is on probation until a conversation needs it for its next turn."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._probation: OrderedDict[str, CachedBlock] = OrderedDict()
        self._protected: OrderedDict[str, CachedBlock] = OrderedDict()
        pool.eviction_callback = self._evict_until_free

    def __contains__(self, block_hash: str) -> bool:
        return block_hash in self._protected or block_hash in self._probation

    def get_block(self, block_hash: str) -> CachedBlock | None:
        return self._protected.get(block_hash) or self._probation.get(block_hash)

    def get_aligned_block(self, block_hash: str, start_lengths: Counts | int) -> CachedBlock | None:
        """Return the block if it starts at `start_lengths`. A block that was packed after other slots is evicted."""
        block = self.get_block(block_hash)
        if block and (block.start_lengths != start_lengths).any():
            self.evict_block(block_hash)
            return None
        return block

    def get_leading_page_ids(self, block_hashes: Iterable[str]) -> list[PageIds]:
        """Return the pages of each block, up to the first that is not cached."""
        return [block.page_ids for block in takewhile(bool, map(self.get_block, block_hashes)) if block]

    def count_used_pages(self, block_hashes: Iterable[str]) -> int:
        """Return how many distinct pages of the cached blocks among `block_hashes` are used by requests."""
        blocks = map(self.get_block, block_hashes)
        return self.pool.count_used(np.unique(concatenate_page_ids(block.page_ids for block in blocks if block)))

    def add_block(self, block_hash: str, block: CachedBlock) -> None:
        assert block_hash not in self
        self.pool.add_cache_refs(block.page_ids)
        self._probation[block_hash] = block

    def add_page_columns(
        self, hasher: BlockHasher, kind: PageKind, page_ids: PageIds, first_column: int, start: int, end: int
    ) -> None:
        """Add the pages that tokens `start` to `end` complete. `page_ids` starts at page number `first_column`."""
        if not len(page_ids):
            return
        # The page that contains `start` also holds its earlier tokens, even if the raw segment starts inside it.
        indices_by_hash = {
            block_hash: column - first_column
            for column in range(start // PAGE_SLOTS, end // PAGE_SLOTS)
            if (block_hash := hasher.hash_page_column(column, kind)) not in self
        }
        if indices_by_hash:
            columns = np.ascontiguousarray(page_ids.T[list(indices_by_hash.values())])
            self.pool.add_cache_refs(columns.ravel())
            self._probation.update(zip(indices_by_hash, map(CachedBlock.from_page_column, columns), strict=True))

    def add_table_pages(self, hasher: BlockHasher, table: RawPageTable, start: int) -> None:
        """Add the pages of `table` that its tokens from `start` on complete."""
        first_column = table.start // PAGE_SLOTS
        self.add_page_columns(hasher, table.kind, table.page_ids, first_column, max(start, table.start), table.end)

    def add_compacted_blocks(self, hasher: BlockHasher, tables: RequestPageTables, start: int = 0) -> None:
        """Add the blocks of the compacted segment of `tables` that end after token `start`."""
        for (_, start_lengths), (end, end_lengths) in pairwise(tables.lengths_by_span_end.items()):
            if tables.compacted and end > start and (block_hash := hasher.hash_compacted_block(end)) not in self:
                page_ids = tables.compacted.table[get_table_indices(start_lengths, end_lengths)]
                self.add_block(block_hash, CachedBlock(page_ids, start_lengths, end_lengths))

    def promote_blocks(self, block_hashes: list[str]) -> None:
        """Move blocks to the protected queue. `block_hashes[0]` is evicted last; unknown hashes are ignored."""
        for block_hash in reversed(block_hashes):
            if block := self._pop_block(block_hash):
                self._protected[block_hash] = block

    def evict_block(self, block_hash: str) -> None:
        if block := self._pop_block(block_hash):
            self.pool.remove_cache_refs(block.page_ids)

    def iter_page_ids(self) -> Iterator[PageIds]:
        return (block.page_ids for queue in (self._probation, self._protected) for block in queue.values())

    def _pop_block(self, block_hash: str) -> CachedBlock | None:
        return self._protected.pop(block_hash, None) or self._probation.pop(block_hash, None)

    def _evict_until_free(self, num_pages: int) -> None:
        for queue in (self._probation, self._protected):
            for _ in range(len(queue)):
                if self.pool.num_free_pages >= num_pages:
                    return
                block_hash, block = next(iter(queue.items()))
                if 0 < len(block.page_ids) == self.pool.count_used(block.page_ids):
                    # Evicting the block would free no page. Promoting it keeps later evictions from rescanning it.
                    self.promote_blocks([block_hash])
                else:
                    self.evict_block(block_hash)
