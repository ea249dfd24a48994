"""Copies blocks between the page pool and the block store. This is the native engine's `OffloadTier`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.page_table import PageOps
from kvcompact.kv_cache.prefix_cache import PrefixCache
from kvcompact.kv_cache.segments import Counts
from kvcompact.offload.block_store import BlockStore, BlockTensors
from kvcompact.settings import PAGE_SLOTS


@dataclass(frozen=True)
class _BlockContents:
    kv_tensors: KVCacheTensors
    tensors: BlockTensors
    prepare_pages: Callable[[Counts], None] | None

    @property
    def slot_counts(self) -> Counts:
        return self.tensors["counts"].numpy()

    def write_slots(self, slot_mapping: Counts, page_ops: PageOps) -> None:
        if self.prepare_pages:
            self.prepare_pages(slot_mapping // PAGE_SLOTS)
        self.kv_tensors.apply_page_ops(*page_ops.to_arrays())
        slot_indices = torch.from_numpy(slot_mapping).to(self.kv_tensors.keys.device)
        for name, slot_view in self.kv_tensors.get_slot_views().items():
            slot_view.index_copy_(0, slot_indices, self.tensors[name].to(slot_view.device))


class BlockTransfer:
    def __init__(
        self,
        block_store: BlockStore,
        prefix_cache: PrefixCache,
        kv_tensors: KVCacheTensors,
        prepare_pages: Callable[[Counts], None] | None = None,
    ) -> None:
        """If `kv_tensors` are a host pool's, `prepare_pages` is called with the ids of the pages before each write."""
        self._prepare_pages = prepare_pages
        self._block_store = block_store
        self._prefix_cache = prefix_cache
        self._kv_tensors = kv_tensors

    def has_block(self, hasher: BlockHasher, block_hash: str) -> bool:
        return self._block_store.has_block(hasher, block_hash)

    def load_block(self, hasher: BlockHasher, block_hash: str) -> _BlockContents | None:
        tensors = self._block_store.load_block(hasher, block_hash)
        return _BlockContents(self._kv_tensors, tensors, self._prepare_pages) if tensors else None

    def save_blocks(self, hasher: BlockHasher, block_hashes: list[str]) -> None:
        self._block_store.queue_writes(hasher, block_hashes, self._read_block)

    def _read_block(self, block_hash: str) -> BlockTensors | None:
        if not (block := self._prefix_cache.get_block(block_hash)):
            return None
        slot_indices = torch.from_numpy(block.get_slot_mapping()).to(self._kv_tensors.keys.device)
        slot_views = self._kv_tensors.get_slot_views()
        tensors = {name: slot_view.index_select(0, slot_indices).cpu() for name, slot_view in slot_views.items()}
        return tensors | {"counts": torch.from_numpy(block.end_lengths - block.start_lengths)}
