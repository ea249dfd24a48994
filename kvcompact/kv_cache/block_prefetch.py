"""Loads a waiting request's saved blocks into the prefix cache over several steps, so no step waits for the disk."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from kvcompact.kv_cache.manager import CacheRequest, KVCacheManager
from kvcompact.kv_cache.prefix_restore import BlockLocation, BlockUnavailableError, LoadedBlock, insert_page_column

# The number of blocks of one request that may have been read and wait in host memory.
MAX_READ_AHEAD_BLOCKS = 32
# The time that one call may spend copying blocks into the pool.
MAX_COPY_SECONDS = 0.01


@dataclass
class _Prefetch:
    unread_blocks: Iterator[tuple[str, BlockLocation]]
    reads: deque[tuple[str, BlockLocation, Future[LoadedBlock | None]]] = field(default_factory=deque)


class BlockPrefetcher:
    """Each block is tried once. One that is corrupt, or evicted again, is left to `KVCacheManager.add_request`.

    So are compacted blocks, which are few and can be placed only in a request's page tables.
    """

    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._reader = ThreadPoolExecutor(1, "kvcompact-prefetch")
        self._prefetches: dict[int, _Prefetch] = {}

    def advance_request(self, request: CacheRequest) -> bool:
        """Insert the blocks that have been read, start further reads, and return whether the prefetch is complete."""
        if not (hasher := request.block_hasher):
            return True
        if request.request_id not in self._prefetches:
            self._prefetches[request.request_id] = _Prefetch(iter(self._kv_cache.list_saved_columns(request)))
        prefetch = self._prefetches[request.request_id]
        deadline = time.monotonic() + MAX_COPY_SECONDS
        while prefetch.reads and prefetch.reads[0][2].done() and time.monotonic() < deadline:
            block_hash, (prefix_cache, _), read = prefetch.reads.popleft()
            if (loaded_block := read.result()) and block_hash not in prefix_cache:
                try:
                    insert_page_column(prefix_cache, block_hash, loaded_block)
                except BlockUnavailableError:
                    return True
        for block_hash, location in islice(prefetch.unread_blocks, MAX_READ_AHEAD_BLOCKS - len(prefetch.reads)):
            assert location.offload_tier
            read = self._reader.submit(location.offload_tier.load_block, hasher, block_hash)
            prefetch.reads.append((block_hash, location, read))
        return not prefetch.reads

    def discard_request(self, request: CacheRequest) -> None:
        self._prefetches.pop(request.request_id, None)
