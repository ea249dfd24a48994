"""Stores KV blocks by hash, in host memory and on disk. The native and the external engines both use it."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from safetensors.torch import load, save
from torch import Tensor

from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.offload.disk_cache import DiskCache

# The maximum size of the blocks that have been read and wait for the writer thread.
MAX_BACKLOG_BYTES = 2**26
# The time after which `submit_pending_writes` returns, so that it does not stall running requests.
MAX_SUBMIT_SECONDS = 0.01

BlockTensors = dict[str, Tensor]
BlockReader = Callable[[str], BlockTensors | None]
"""Returns the contents of the block with a hash, or None if it has been evicted."""


class _QueuedBlock(NamedTuple):
    block_hash: str
    file_name: str
    reader: BlockReader


class _WriteJob(NamedTuple):
    future: Future[None]
    first_block_index: int
    num_bytes: int = 0


class BlockStore:
    """A block is read only when the writer is ready for it, so a slow disk costs no memory.

    A block that is evicted before then is not saved. Other threads may call only `load_block` and `queue_file`.
    """

    def __init__(self, disk_cache: DiskCache | None, host_capacity_bytes: int = 0) -> None:
        self.disk_cache = disk_cache
        self.num_queued_blocks = 0
        self.num_completed_blocks = 0  # Every block with a lower index has been written or skipped.
        self._host_blocks: OrderedDict[str, BlockTensors] = OrderedDict()
        self._free_host_bytes = host_capacity_bytes
        self._queue: deque[_QueuedBlock] = deque()
        self._write_jobs: dict[str, _WriteJob] = {}  # Keyed by file name.
        self._claim_jobs: deque[_WriteJob] = deque()
        self._writer = ThreadPoolExecutor(1, "kvcompact-offload")

    @property
    def num_pending_blocks(self) -> int:
        return self.num_queued_blocks - self.num_completed_blocks

    def has_block(self, hasher: BlockHasher, block_hash: str) -> bool:
        if block_hash in self._host_blocks:
            return True
        return self.disk_cache is not None and self.disk_cache.has_file(hasher.get_file_name(block_hash))

    def load_block(self, hasher: BlockHasher, block_hash: str) -> BlockTensors | None:
        if block_hash in self._host_blocks or not self.disk_cache:
            return self._host_blocks.get(block_hash)
        content = self.disk_cache.read_file(hasher.get_file_name(block_hash))
        return load(content) if content else None

    def add_host_blocks(self, hasher: BlockHasher, blocks: dict[str, BlockTensors]) -> None:
        """Keep `blocks` in host memory, evicting the oldest others, and queue them for the disk."""
        for block_hash, tensors in blocks.items():
            self._free_host_bytes += _count_bytes(self._host_blocks.pop(block_hash, {})) - _count_bytes(tensors)
            self._host_blocks[block_hash] = tensors
            while self._free_host_bytes < 0:
                self._free_host_bytes += _count_bytes(self._host_blocks.popitem(last=False)[1])
        self.queue_writes(hasher, list(blocks), self._host_blocks.get)

    def queue_writes(self, hasher: BlockHasher, block_hashes: list[str], reader: BlockReader) -> None:
        """Queue blocks for the disk. `submit_pending_writes` later gets their contents from `reader`."""
        if not self.disk_cache or self.disk_cache.is_paused or hasher.owner is None:
            return
        blocks = [_QueuedBlock(block_hash, hasher.get_file_name(block_hash), reader) for block_hash in block_hashes]
        # The writer runs jobs in order, so the claim precedes the writes of these blocks.
        file_names = [block.file_name for block in blocks]
        future = self._writer.submit(self.disk_cache.claim_blocks, hasher.owner, hasher.request_time, file_names)
        self._claim_jobs.append(_WriteJob(future, self.num_queued_blocks))
        self._queue.extend(blocks)
        self.num_queued_blocks += len(blocks)

    def queue_file(self, file_name: str, content: bytes, owner: str) -> None:
        """Queue a small file for the disk cache, which evicts and deletes it like a block of `owner`."""
        if self.disk_cache and not self.disk_cache.is_paused:
            self._writer.submit(self.disk_cache.claim_blocks, owner, time.time(), [file_name])
            self._writer.submit(self.disk_cache.write_file, file_name, content)

    def submit_pending_writes(self) -> bool:
        """Pass some queued blocks to the writer thread. Returns whether another call would pass more at once."""
        if not (disk_cache := self.disk_cache):
            return False
        self._collect_finished_jobs()
        backlog_bytes = sum(job.num_bytes for job in self._write_jobs.values())
        deadline = time.monotonic() + MAX_SUBMIT_SECONDS
        while self._queue and backlog_bytes < MAX_BACKLOG_BYTES and time.monotonic() < deadline:
            block_index = self.num_queued_blocks - len(self._queue)
            block_hash, file_name, reader = self._queue.popleft()
            if file_name in self._write_jobs or disk_cache.touch_file(file_name) or not (tensors := reader(block_hash)):
                continue
            future = self._writer.submit(_write_block, disk_cache, file_name, tensors)
            self._write_jobs[file_name] = _WriteJob(future, block_index, _count_bytes(tensors))
            backlog_bytes += _count_bytes(tensors)
        job_indices = (job.first_block_index for job in (*self._write_jobs.values(), *self._claim_jobs))
        self.num_completed_blocks = min([self.num_queued_blocks - len(self._queue), *job_indices])
        return bool(self._queue) and backlog_bytes < MAX_BACKLOG_BYTES

    def flush(self) -> None:
        while self.num_pending_blocks:
            if not self.submit_pending_writes():
                time.sleep(0.001)

    def _collect_finished_jobs(self) -> None:
        """Remove the finished jobs, and raise their exceptions."""
        for file_name in [file_name for file_name, job in self._write_jobs.items() if job.future.done()]:
            self._write_jobs.pop(file_name).future.result()
        while self._claim_jobs and self._claim_jobs[0].future.done():
            self._claim_jobs.popleft().future.result()


def _count_bytes(tensors: BlockTensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _write_block(disk_cache: DiskCache, file_name: str, tensors: BlockTensors) -> None:
    disk_cache.write_file(file_name, save(tensors))
