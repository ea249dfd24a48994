"""Fills empty page tables with the blocks of a prefix match, from the pool or from the offload tier."""

from typing import NamedTuple, Protocol

from kvcompact.config.model import ModelConfig
from kvcompact.errors import CapacityError
from kvcompact.kv_cache.block import CachedBlock
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.page_table import PageOps, RawPageTable, RequestPageTables
from kvcompact.kv_cache.prefix_cache import PrefixCache
from kvcompact.kv_cache.prefix_match import PrefixMatch
from kvcompact.kv_cache.segments import Counts
from kvcompact.settings import PAGE_SLOTS


class LoadedBlock(Protocol):
    """The contents of a block, in host memory."""

    @property
    def slot_counts(self) -> Counts: ...

    def write_slots(self, slot_mapping: Counts, page_ops: PageOps) -> None:
        """Apply `page_ops`, then copy the block's slots to `slot_mapping` in the pool."""
        ...


class OffloadTier(Protocol):
    """Storage for blocks outside the page pool."""

    def has_block(self, hasher: BlockHasher, block_hash: str) -> bool: ...

    def load_block(self, hasher: BlockHasher, block_hash: str) -> LoadedBlock | None: ...

    def save_blocks(self, hasher: BlockHasher, block_hashes: list[str]) -> None: ...


class BlockLocation(NamedTuple):
    """The cache of one page pool, and the tier to which its blocks are saved."""

    prefix_cache: PrefixCache
    offload_tier: OffloadTier | None


class BlockUnavailableError(Exception):
    """A matched block is corrupt, has been deleted since the match, or cannot be stored."""

    def __init__(self, block_hash: str) -> None:
        super().__init__(block_hash)
        self.block_hash = block_hash


def insert_page_column(prefix_cache: PrefixCache, block_hash: str, loaded_block: LoadedBlock) -> None:
    """Copy a block of one page per head into the pool of `prefix_cache`, and protect it from eviction."""
    pool = prefix_cache.pool
    num_heads = len(loaded_block.slot_counts)
    if num_heads > pool.num_available_pages:
        raise BlockUnavailableError(block_hash)
    page_ops = PageOps()
    block = CachedBlock.from_page_column(page_ops.allocate_zeroed_pages(pool, num_heads))
    try:
        loaded_block.write_slots(block.get_slot_mapping(), page_ops)
        prefix_cache.add_block(block_hash, block)
        prefix_cache.promote_blocks([block_hash])
    except CapacityError as error:  # The system has no space for the host pages.
        raise BlockUnavailableError(block_hash) from error
    finally:
        pool.decrement_refs(block.page_ids)


class PrefixRestorer:
    def __init__(self, model: ModelConfig, location: BlockLocation) -> None:
        self._model = model
        self._prefix_cache, self._offload_tier = location

    def attach_match(self, match: PrefixMatch, hasher: BlockHasher, tables: RequestPageTables) -> None:
        """Attach the blocks of `match` to the empty `tables`. The caller frees `tables` if this raises."""
        raw_start = 0
        if match.spans:
            self.attach_columns(hasher, tables.raw, match.prefix_hashes, 0, len(match.prefix_hashes) * PAGE_SLOTS)
            tables.start_compacted_segment(tables.num_computed_tokens)
            self._attach_compacted_blocks(hasher, tables, match.compacted_hashes)
            tables.position_offset = sum(span.position_offset for span in match.spans)
            raw_start = match.spans[-1].end
        self.attach_columns(hasher, tables.raw, match.raw_hashes, raw_start, match.num_tokens)
        self.attach_window_layers(match, hasher, tables)

    def attach_window_layers(self, match: PrefixMatch, hasher: BlockHasher, tables: RequestPageTables) -> None:
        """Attach the blocks of the sliding-window and the recurrent layers."""
        window_start = self._model.get_window_start(match.num_tokens)
        self.attach_columns(hasher, tables.sliding, match.sliding_hashes, window_start, match.num_tokens)
        self.attach_columns(hasher, tables.state, match.state_hashes, 0, 0)

    def _attach_compacted_blocks(
        self, hasher: BlockHasher, tables: RequestPageTables, hashes_by_end: dict[int, str]
    ) -> None:
        # Consecutive blocks that are in the pool are attached in one call, which keeps the time linear in their number.
        assert tables.compacted
        pending_blocks: dict[int, CachedBlock] = {}
        lengths = tables.compacted.lengths
        for end, block_hash in hashes_by_end.items():
            if block := self._prefix_cache.get_aligned_block(block_hash, lengths):
                pending_blocks[end] = block
                lengths = block.end_lengths
                continue
            tables.attach_compacted_blocks(pending_blocks)
            pending_blocks = {}
            loaded_block = self._load_block(hasher, block_hash)
            page_ops = PageOps()
            loaded_block.write_slots(tables.append_compacted_span(end, loaded_block.slot_counts, page_ops), page_ops)
            lengths = tables.compacted.lengths
        tables.attach_compacted_blocks(pending_blocks)
        self._prefix_cache.add_compacted_blocks(hasher, tables)

    def attach_columns(
        self, hasher: BlockHasher, table: RawPageTable, block_hashes: list[str], start: int, end: int
    ) -> None:
        for block_hash in block_hashes:
            if block_hash not in self._prefix_cache:
                insert_page_column(self._prefix_cache, block_hash, self._load_block(hasher, block_hash))
        columns = []
        for block_hash in block_hashes:
            if not (block := self._prefix_cache.get_block(block_hash)):
                raise BlockUnavailableError(block_hash)
            columns.append(block.page_ids)
        table.attach_columns(columns, start, end)

    def _load_block(self, hasher: BlockHasher, block_hash: str) -> LoadedBlock:
        if not self._offload_tier or not (loaded_block := self._offload_tier.load_block(hasher, block_hash)):
            raise BlockUnavailableError(block_hash)
        return loaded_block
