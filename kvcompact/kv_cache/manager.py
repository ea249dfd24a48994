"""Owns every page: the page tables of live requests, their reservations, and the prefix cache."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from kvcompact.config.engine import EngineConfig
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import CompactionSchedule, SpanRange
from kvcompact.kv_cache.page_estimator import PageEstimator
from kvcompact.kv_cache.page_table import PageOps, PageTableSnapshot, RequestPageTables
from kvcompact.kv_cache.prefix_cache import PrefixCache
from kvcompact.kv_cache.prefix_match import PrefixMatch, PrefixMatcher
from kvcompact.kv_cache.prefix_restore import BlockLocation, BlockUnavailableError, OffloadTier, PrefixRestorer
from kvcompact.kv_cache.segments import Counts, count_pages
from kvcompact.settings import PAGE_SLOTS

# The next turn may diverge this far before the end of the prompt, because templates rewrite the reply's header.
REWIND_TOKENS = 64
# An uncompacted conversation with fewer tokens is cheap to recompute, so it is not offloaded.
MIN_OFFLOAD_TOKENS = 2000
# Resume points are also offloaded at this distance from the end of a new prompt and at each doubling of it, so that
# an edited prompt finds one.
MIN_EDIT_DISTANCE = 512


class CacheRequest(Protocol):
    """The fields of `core.request.Request` that the manager reads."""

    request_id: int
    token_ids: list[int]
    schedule: CompactionSchedule
    block_hasher: BlockHasher | None
    num_prompt_tokens: int
    num_cached_tokens: int
    num_prompt_logprobs: int

    @property
    def parent(self) -> "CacheRequest | None": ...

    @property
    def next_sample_index(self) -> int: ...

    @property
    def num_tokens_to_compute(self) -> int: ...


@dataclass(frozen=True)
class PoolUsage:
    """Device memory in pages, and host memory in bytes."""

    num_pages: int
    num_used_pages: int
    num_free_pages: int
    peak_used_pages: int
    host_capacity_bytes: int = 0
    used_host_bytes: int = 0
    peak_host_bytes: int = 0


class KVCacheManager:
    """Allocating methods require that the pool has enough available pages, which the scheduler ensures.

    For admission, page counts are arrays with one entry for each pool. This class has one pool.
    """

    def __init__(self, config: EngineConfig, prefix_cache: PrefixCache, offload_tier: OffloadTier | None) -> None:
        self.pool = prefix_cache.pool
        self.prefix_cache = prefix_cache
        self.estimator = PageEstimator(config)
        self.matcher = PrefixMatcher(config)
        self._model = config.model
        self._device = BlockLocation(prefix_cache, offload_tier)
        self._restorer = PrefixRestorer(config.model, self._device)
        self._tables: dict[int, RequestPageTables] = {}
        # Pages that were reserved at admission for the rest of a prefill, and are not yet allocated.
        self._reservations: dict[int, int] = {}

    def find_page_tables(self, request: CacheRequest) -> RequestPageTables | None:
        """Return None unless `request` is running or pinned."""
        return self._tables.get(request.request_id)

    def get_page_tables(self, request: CacheRequest) -> RequestPageTables:
        return self._tables[request.request_id]

    def get_usage(self) -> PoolUsage:
        pool = self.pool
        return PoolUsage(pool.num_pages, pool.num_used_pages, pool.num_free_pages, pool.peak_used_pages)

    def reset_peak_usage(self) -> None:
        self.pool.reset_peak()

    def count_available_pages(self) -> Counts:
        return np.array([self.pool.num_available_pages])

    def count_required_pages(self, request: CacheRequest) -> Counts:
        """Return the pages that the prefill of `request` needs if it shares none."""
        return np.array([self.estimate_peak_pages(request, request.num_tokens_to_compute)])

    def count_reserved_pages(self, request: CacheRequest) -> Counts:
        """Return the pages that the rest of the prefill of a running `request` needs."""
        return np.array([max(0, self._reservations[request.request_id])])

    def measure_footprint(self, request: CacheRequest) -> tuple[int, int]:
        """Return the device memory of `request`, in pages, and its host memory, in bytes."""
        return self.get_page_tables(request).count_distinct_pages(), 0

    def estimate_peak_pages(self, request: CacheRequest, num_tokens: int) -> int:
        """Return an upper bound on the pages of `request` up to `num_tokens`, excluding those of its parent."""
        parent_tables = self.find_page_tables(request.parent) if request.parent else None
        return self.estimator.estimate_peak_pages(request.schedule, num_tokens, parent_tables)

    def count_shared_pages(self, request: CacheRequest) -> Counts:
        """Return how many pages of the longest prefix match of `request` are already used by other requests."""
        return np.array([self.prefix_cache.count_used_pages(self._match_prefix(request, set()).block_hashes)])

    def list_saved_columns(self, request: CacheRequest) -> list[tuple[str, BlockLocation]]:
        """Return the page columns of the longest match that are only in the offload tier, and protect the others."""
        match = self._match_prefix(request, set())
        self._promote_blocks(match.block_hashes)
        block_hashes = *match.prefix_hashes, *match.raw_hashes, *match.sliding_hashes, *match.state_hashes
        located_blocks = ((block_hash, self._locate_block(block_hash)) for block_hash in block_hashes)
        return [
            (block_hash, location) for block_hash, location in located_blocks if block_hash not in location.prefix_cache
        ]

    def add_request(self, request: CacheRequest, restore_prefix: bool) -> int:
        """Create the page tables of `request`, and return the number of tokens that the prefix cache supplied."""
        num_cached_tokens = 0
        num_reserved_pages = self.estimate_peak_pages(request, request.num_tokens_to_compute)
        if request.block_hasher and restore_prefix:
            tables = self._restore_prefix(request, request.block_hasher)
            num_cached_tokens = tables.num_computed_tokens
            num_reserved_pages -= sum(map(len, tables.list_page_ids()))
        elif request.parent:
            tables = self.get_page_tables(request.parent).fork_tables()
        else:
            tables = RequestPageTables(self.pool, self._model)
        self._tables[request.request_id] = tables
        self._reservations[request.request_id] = num_reserved_pages
        return num_cached_tokens

    def free_request(self, request: CacheRequest) -> None:
        if tables := self._tables.pop(request.request_id, None):
            del self._reservations[request.request_id]
            tables.free_pages()

    def pin_request(self, request: CacheRequest) -> None:
        """Prepare the KV of a prefilled context for the requests that will continue it."""
        if request.schedule.get_next_span(0) is None:
            # The attention kernels read a compacted segment once for all the requests that share it.
            tables = self.get_page_tables(request)
            tables.start_compacted_segment(tables.num_computed_tokens)

    def limit_chunk_end(self, request: CacheRequest, start: int, end: int) -> int:
        """Return the end, at most `end`, of the longest chunk from token `start` that one step may compute."""
        # A chunk ends where a compaction is triggered, and where a recurrent state is cached.
        if span := request.schedule.get_next_span(self.get_page_tables(request).raw.start):
            end = min(end, span.trigger_length)
        if self._model.num_state_pages and request.block_hasher:
            end = min(end, start - start % self.matcher.resume_stride + self.matcher.resume_stride)
        return end

    def get_layout_end(self, request: CacheRequest, start: int) -> int:
        """Return the first length above `start` at which decoding compacts or offloads tokens, or caches a state."""
        return self.limit_chunk_end(request, start, sys.maxsize)

    def get_stable_end(self, request: CacheRequest, snapshot: PageTableSnapshot) -> int:
        """Return the length up to which decode steps may reuse the `snapshot` of a committed decode step."""
        sliding = self.get_page_tables(request).sliding
        end = count_pages(snapshot.num_tokens) * PAGE_SLOTS
        if sliding.num_heads:
            first_column = snapshot.sliding.start // PAGE_SLOTS
            has_freed_page = sliding.start == sliding.end or sliding.get_full_range().start // PAGE_SLOTS > first_column
            # The step that fills a page frees the pages outside the window, before the next one is allocated.
            end = 0 if has_freed_page else end - 1
        return min(end, self.get_layout_end(request, snapshot.num_tokens - 1) - 1)

    def estimate_attention_bytes(self, request: CacheRequest) -> float:
        """Return the cost of attention for one more token of `request`, in bytes read."""
        return self.get_page_tables(request).count_cells() * self._model.slot_bytes

    def find_exhausted_pool(self, request: CacheRequest, num_tokens: int) -> str | None:
        """Return the option that sizes a pool which lacks the pages for `num_tokens` more tokens, if there is one."""
        num_pages = self.get_page_tables(request).count_pages_to_append(num_tokens)
        return "kv_memory" if num_pages > self.pool.num_available_pages else None

    def find_exhausted_pool_for_span(self, span: SpanRange) -> str | None:
        return "kv_memory" if self.estimator.count_compaction_pages(span) > self.pool.num_available_pages else None

    def allocate_slots(
        self, request: CacheRequest, num_tokens: int, num_tentative_tokens: int, page_ops: PageOps
    ) -> PageTableSnapshot:
        """The last `num_tentative_tokens`, which are drafts or lookahead, may be removed before `commit_tokens`."""
        tables = self.get_page_tables(request)
        num_used_pages = self.pool.num_used_pages
        tables.append_tokens(num_tokens, page_ops)
        self._reservations[request.request_id] += num_used_pages - self.pool.num_used_pages
        return tables.create_snapshot()

    def commit_tokens(self, request: CacheRequest, start: int) -> None:
        """Cache the pages that the tokens from `start` on have filled, and free those outside the sliding window."""
        tables = self.get_page_tables(request)
        if request.block_hasher:
            self._cache_full_pages(request, request.block_hasher, start)
        if tables.sliding.num_heads:
            tables.sliding.drop_before(self._model.get_window_start(tables.num_computed_tokens))

    def attach_cached_span(self, request: CacheRequest, span: SpanRange) -> bool:
        """Replace the raw tokens of `span` with their cached compacted block, and return whether there was one.

        In half precision a second compaction may keep other slots, and later cached spans align with only the first.
        """
        if not request.block_hasher:
            return False
        tables = self.get_page_tables(request)
        start_lengths = tables.compacted.lengths if tables.compacted else span.start
        block = self.prefix_cache.get_aligned_block(request.block_hasher.hash_compacted_block(span.end), start_lengths)
        if block is None:
            return False
        num_used_pages = self.pool.num_used_pages
        tables.begin_compaction(span)
        tables.attach_compacted_blocks({span.end: block})
        self._reservations[request.request_id] += num_used_pages - self.pool.num_used_pages
        return True

    def allocate_compacted_slots(
        self, request: CacheRequest, span: SpanRange, cell_counts: Counts
    ) -> tuple[Counts, PageOps]:
        """Replace the raw pages of `span` with `cell_counts` cells per head. Returns their slot mapping."""
        tables = self.get_page_tables(request)
        page_ops = PageOps()
        num_used_pages = self.pool.num_used_pages
        tables.begin_compaction(span)
        slot_mapping = tables.append_compacted_span(span.end, cell_counts, page_ops)
        self._reservations[request.request_id] += num_used_pages - self.pool.num_used_pages
        return slot_mapping, page_ops

    def commit_compacted_span(self, request: CacheRequest, span: SpanRange) -> None:
        """Cache `span`, after the slots from `allocate_compacted_slots` have been written."""
        if request.block_hasher:
            start = 0 if span.start == request.schedule.num_prefix_tokens else span.start
            self.prefix_cache.add_compacted_blocks(request.block_hasher, self.get_page_tables(request), start)

    def cache_resume_points(self, request: CacheRequest) -> None:
        """Protect from eviction, and offload, the blocks from which the conversation is likely to continue."""
        hasher = request.block_hasher
        tables = self.find_page_tables(request)
        if not (hasher and tables):
            return
        if tables.compacted:
            prefix_end = request.schedule.num_prefix_tokens
            self.prefix_cache.add_page_columns(hasher, "raw", tables.compacted.table, 0, 0, prefix_end)
        self.prefix_cache.add_compacted_blocks(hasher, tables)
        self._cache_full_pages(request, hasher, 0)
        prompt_end = min(request.num_prompt_tokens, tables.num_computed_tokens)
        lengths = [prompt_end - REWIND_TOKENS, prompt_end - 1, tables.num_computed_tokens - 1]
        self._promote_blocks(self._list_block_hashes(request.schedule, hasher, lengths))
        if self._device.offload_tier and (tables.compacted or tables.num_computed_tokens >= MIN_OFFLOAD_TOKENS):
            distance = MIN_EDIT_DISTANCE
            while prompt_end - distance > request.num_cached_tokens:
                lengths.append(prompt_end - distance)
                distance *= 2
            for (_, tier), block_hashes in self._group_blocks(
                self._list_block_hashes(request.schedule, hasher, lengths)
            ):
                assert tier
                tier.save_blocks(hasher, block_hashes)

    def check_invariants(self, live_requests: Iterable[CacheRequest]) -> None:
        """Raise `AssertionError` unless every page is free, in the tables of `live_requests`, or cached."""
        table_page_ids = (
            page_ids for request in live_requests for page_ids in self.get_page_tables(request).list_page_ids()
        )
        self.pool.check_invariants(table_page_ids, self.prefix_cache.iter_page_ids())

    def _locate_block(self, block_hash: str) -> BlockLocation:
        return self._device

    def _group_blocks(self, block_hashes: list[str]) -> Iterable[tuple[BlockLocation, list[str]]]:
        groups = defaultdict(list)
        for block_hash in block_hashes:
            groups[self._locate_block(block_hash)].append(block_hash)
        return groups.items()

    def _promote_blocks(self, block_hashes: list[str]) -> None:
        self.prefix_cache.promote_blocks(block_hashes)

    def _attach_match(
        self, request: CacheRequest, hasher: BlockHasher, match: PrefixMatch, tables: RequestPageTables
    ) -> None:
        self._restorer.attach_match(match, hasher, tables)

    def _cache_raw_pages(self, request: CacheRequest, hasher: BlockHasher, start: int) -> None:
        self.prefix_cache.add_table_pages(hasher, self.get_page_tables(request).raw, start)

    def _cache_full_pages(self, request: CacheRequest, hasher: BlockHasher, start: int) -> None:
        tables = self.get_page_tables(request)
        self._cache_raw_pages(request, hasher, start)
        if tables.sliding.num_heads:
            self.prefix_cache.add_table_pages(hasher, tables.sliding, start)
        end = tables.num_computed_tokens
        if tables.state.page_ids.size and end % self.matcher.resume_stride == 0:
            column = end // PAGE_SLOTS - 1
            self.prefix_cache.add_page_columns(hasher, "state", tables.state.page_ids, column, end - PAGE_SLOTS, end)

    def _list_block_hashes(self, schedule: CompactionSchedule, hasher: BlockHasher, lengths: list[int]) -> list[str]:
        """Return the distinct blocks needed to resume at each of `lengths`, rounded down to a resume point."""
        stride = self.matcher.resume_stride
        resume_lengths = list(dict.fromkeys(max(0, length) // stride * stride for length in lengths))
        if schedule.get_next_span(0) is None and self._model.is_all_global:
            resume_lengths = [max(resume_lengths)]  # Its blocks include those of every shorter length.
        matches = (self.matcher.build_match(schedule, hasher, length) for length in resume_lengths)
        return list(dict.fromkeys(block_hash for match in matches for block_hash in match.block_hashes))

    def _match_prefix(self, request: CacheRequest, unavailable_hashes: set[str]) -> PrefixMatch:
        hasher = request.block_hasher
        assert hasher

        @cache
        def is_cached(block_hash: str) -> bool:
            if block_hash in unavailable_hashes:
                return False
            prefix_cache, tier = self._locate_block(block_hash)
            return block_hash in prefix_cache or bool(tier and tier.has_block(hasher, block_hash))

        # The token before the first sampled position is always computed, because its logits are needed.
        return self.matcher.find_longest_match(request.schedule, hasher, request.next_sample_index - 1, is_cached)

    def _restore_prefix(self, request: CacheRequest, hasher: BlockHasher) -> RequestPageTables:
        unavailable_hashes: set[str] = set()
        verified_hashes: set[str] = set()
        while True:
            match = self._match_prefix(request, unavailable_hashes)
            tables = RequestPageTables(self.pool, self._model)
            try:
                # Promoting first keeps the load of one block from evicting another.
                self._promote_blocks(match.block_hashes)
                self._attach_match(request, hasher, match, tables)
            except BaseException as error:
                tables.free_pages()
                if not isinstance(error, BlockUnavailableError):
                    raise
                unavailable_hashes.add(error.block_hash)
            else:
                return tables
            # Corruption rarely affects one file only, and a corrupt file is replaced only after a read has failed.
            for block_hash in set(match.block_hashes) - verified_hashes - unavailable_hashes:
                prefix_cache, tier = self._locate_block(block_hash)
                if block_hash not in prefix_cache:
                    verified_hashes.add(block_hash)
                    if not (tier and tier.load_block(hasher, block_hash)):
                        unavailable_hashes.add(block_hash)
