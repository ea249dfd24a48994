"""The KV cache manager for `--kv offload`, which adds a pool of host pages and a pool of sketch blocks.

A short request is *resident*: its pages stay in the device pool, and are cached there. A long request copies every full
page of a global layer to the host pool, and caches it there. It keeps only its newest tokens in the device pool, and
one sketch block for each SKETCH_BLOCK_TOKENS of the others.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from kvcompact.config.engine import EngineConfig
from kvcompact.config.offload import PAGES_PER_SKETCH_BLOCK, SKETCH_BLOCK_TOKENS
from kvcompact.config.speculation import RETRIEVAL_COST_FRACTION
from kvcompact.kv_cache.block import CachedBlock
from kvcompact.kv_cache.block_hash import BlockHasher, is_raw_page_hash
from kvcompact.kv_cache.manager import CacheRequest, KVCacheManager, PoolUsage
from kvcompact.kv_cache.offload_ops import PageCopy, SketchTask
from kvcompact.kv_cache.page_pool import PagePool, concatenate_page_ids
from kvcompact.kv_cache.page_table import PageOps, PageTableSnapshot, RawPageTable, RequestPageTables
from kvcompact.kv_cache.prefix_cache import PrefixCache
from kvcompact.kv_cache.prefix_match import PrefixMatch
from kvcompact.kv_cache.prefix_restore import BlockLocation, PrefixRestorer
from kvcompact.kv_cache.segments import Counts, OffloadedSegment, PageIds
from kvcompact.settings import PAGE_SLOTS


@dataclass
class _OffloadState:
    host_table: RawPageTable  # The request's full pages, from its first token.
    sketch_ids: PageIds = field(default_factory=lambda: np.zeros(0, np.int32))
    # How many tokens of `host_table`, and how many of `sketch_ids`, have been offered to the prefix cache.
    num_cached_tokens: int = 0
    num_cached_sketches: int = 0
    pending_uploads: list[PageCopy] = field(default_factory=list)  # Device pages that the next step must fill.
    # Backends cache a table by its identity, so the segment is reused until it grows.
    segment: OffloadedSegment | None = None


class OffloadCacheManager(KVCacheManager):
    """Arrays of page counts have two entries: the device pool's and the host pool's."""

    def __init__(
        self, config: EngineConfig, device: BlockLocation, host: BlockLocation, num_sketch_blocks: int
    ) -> None:
        super().__init__(config, *device)
        assert config.offload
        self._offload = config.offload
        self._host = host
        self._host_restorer = PrefixRestorer(config.model, host)
        self.host_pool = host.prefix_cache.pool
        self.sketch_pool = PagePool(num_sketch_blocks)
        self._sketch_cache = PrefixCache(self.sketch_pool)
        self._states: dict[int, _OffloadState] = {}

    def get_usage(self) -> PoolUsage:
        """The sketches count as the device pages of the same size."""
        count_sketch_pages = self.estimator.count_sketch_pages
        sketches = self.sketch_pool
        host_page_bytes = self.estimator.host_page_bytes
        return PoolUsage(
            self.pool.num_pages + count_sketch_pages(sketches.num_pages),
            self.pool.num_used_pages + count_sketch_pages(sketches.num_used_pages),
            self.pool.num_free_pages + count_sketch_pages(sketches.num_free_pages),
            self.pool.peak_used_pages + count_sketch_pages(sketches.peak_used_pages),
            self.host_pool.num_pages * host_page_bytes,
            self.host_pool.num_used_pages * host_page_bytes,
            self.host_pool.peak_used_pages * host_page_bytes,
        )

    def reset_peak_usage(self) -> None:
        for pool in (self.pool, self.host_pool, self.sketch_pool):
            pool.reset_peak()

    def count_available_pages(self) -> Counts:
        return np.append(super().count_available_pages(), self.host_pool.num_available_pages)

    def count_required_pages(self, request: CacheRequest) -> Counts:
        num_host_pages = self._count_required_host_pages(request, request.num_tokens_to_compute)
        if request.parent:
            num_host_pages = max(0, num_host_pages - self.count_host_pages(request.parent))
        return np.append(super().count_required_pages(request), num_host_pages)

    def count_reserved_pages(self, request: CacheRequest) -> Counts:
        # Each step frees the pages of its chunk, so a prefill needs the difference from its peak again and again.
        num_device_pages = self.estimate_peak_pages(request, request.num_tokens_to_compute)
        num_host_pages = self._count_required_host_pages(request, request.num_tokens_to_compute)
        used_counts = self.get_page_tables(request).count_distinct_pages(), self.count_host_pages(request)
        return np.maximum(0, np.subtract((num_device_pages, num_host_pages), used_counts))

    def count_shared_pages(self, request: CacheRequest) -> Counts:
        match = self._match_prefix(request, set())
        num_device_pages = self.pool.count_used(concatenate_page_ids(self._find_shared_columns(request, match)))
        return np.array([num_device_pages, self._host.prefix_cache.count_used_pages(match.raw_hashes)])

    def list_saved_columns(self, request: CacheRequest) -> list[tuple[str, BlockLocation]]:
        saved_columns = super().list_saved_columns(request)
        if saved_columns and self._has_device_pages(self._match_prefix(request, set())):
            return [column for column in saved_columns if not is_raw_page_hash(column[0])]
        return saved_columns

    def count_host_pages(self, request: CacheRequest) -> int:
        return self._states[request.request_id].host_table.page_ids.size

    def measure_footprint(self, request: CacheRequest) -> tuple[int, int]:
        num_pages, _ = super().measure_footprint(request)
        num_pages += self.estimator.count_sketch_pages(len(self._states[request.request_id].sketch_ids))
        return num_pages, self.count_host_pages(request) * self.estimator.host_page_bytes

    def add_request(self, request: CacheRequest, restore_prefix: bool) -> int:
        state = _OffloadState(RawPageTable(self.host_pool, self._model.num_global_heads, "raw"))
        if request.parent:
            parent_state = self._states[request.parent.request_id]
            state = replace(parent_state, host_table=parent_state.host_table.fork_table(), pending_uploads=[])
            self.sketch_pool.increment_refs(state.sketch_ids)
        self._states[request.request_id] = state
        try:
            return super().add_request(request, restore_prefix)
        except BaseException:
            self.free_request(request)
            raise

    def free_request(self, request: CacheRequest) -> None:
        super().free_request(request)
        if state := self._states.pop(request.request_id, None):
            self.host_pool.decrement_refs(state.host_table.page_ids.ravel())
            self.sketch_pool.decrement_refs(state.sketch_ids)

    def pin_request(self, request: CacheRequest) -> None:
        """An offloaded context has no compacted segment."""

    def limit_chunk_end(self, request: CacheRequest, start: int, end: int) -> int:
        end = super().limit_chunk_end(request, start, end)
        offload = self._offload
        if self.get_page_tables(request).raw.start < self._get_offloaded_length(request, start):
            # The request has inherited resident pages, beside which a full chunk would exceed the estimated peak.
            end = min(end, offload.max_resident_length)
        if not self._has_sparse_prefill(request):
            return end
        # All queries of a chunk must select from the same tokens, so that the KV does not depend on the chunking.
        return min(end, self._get_next_offload_length(start))

    def get_layout_end(self, request: CacheRequest, start: int) -> int:
        return min(super().limit_chunk_end(request, start, sys.maxsize), self._get_next_offload_length(start))

    def estimate_attention_bytes(self, request: CacheRequest) -> float:
        num_offloaded_slots = self.get_page_tables(request).raw.start * self._model.num_global_heads
        retrieval_bytes = RETRIEVAL_COST_FRACTION * num_offloaded_slots * self._model.slot_bytes
        return super().estimate_attention_bytes(request) + retrieval_bytes

    def find_exhausted_pool(self, request: CacheRequest, num_tokens: int) -> str | None:
        state = self._states[request.request_id]
        end = self.get_page_tables(request).num_computed_tokens + num_tokens
        num_host_pages = self._count_required_host_pages(request, end) - state.host_table.page_ids.size
        num_sketch_blocks = self._get_offloaded_length(request, end) // SKETCH_BLOCK_TOKENS - len(state.sketch_ids)
        if (
            num_host_pages > self.host_pool.num_available_pages
            or num_sketch_blocks > self.sketch_pool.num_available_pages
        ):
            return "host_memory"
        return super().find_exhausted_pool(request, num_tokens)

    def allocate_slots(
        self, request: CacheRequest, num_tokens: int, num_tentative_tokens: int, page_ops: PageOps
    ) -> PageTableSnapshot:
        state = self._states[request.request_id]
        raw_table = self.get_page_tables(request).raw
        start = raw_table.end
        snapshot = super().allocate_slots(request, num_tokens, num_tentative_tokens, page_ops)
        offload_ops = page_ops.offload_ops
        offload_ops.uploads += state.pending_uploads
        offload_ops.restored_sketches += self._allocate_sketches(state, raw_table.start)

        first_column = state.host_table.page_ids.shape[1]
        # A page with tentative tokens is copied in a later step.
        num_columns = (raw_table.end - num_tentative_tokens) // PAGE_SLOTS - first_column
        if num_columns and not self._is_resident(request, raw_table.end):
            device_ids = raw_table.page_ids[:, first_column - raw_table.start // PAGE_SLOTS :][:, :num_columns]
            offload_ops.downloads.append(PageCopy(device_ids.ravel(), state.host_table.append_columns(num_columns)))
        offload_ops.new_sketches += self._allocate_sketches(state, self._get_offloaded_length(request, raw_table.end))

        if state.segment is None or state.segment.num_tokens != raw_table.start:
            table = state.host_table.page_ids[:, : raw_table.start // PAGE_SLOTS].copy()
            state.segment = OffloadedSegment(table, state.sketch_ids[: raw_table.start // SKETCH_BLOCK_TOKENS])
        # Output tokens that are recomputed after a preemption form a chunk, like a prompt.
        is_decode = num_tokens == 1 + num_tentative_tokens and start >= request.num_prompt_tokens
        is_sparse = start >= self._offload.max_resident_length and (is_decode or self._has_sparse_prefill(request))
        snapshot.offloaded = state.segment
        snapshot.uses_retrieval = is_sparse
        snapshot.is_prompt = not is_decode
        return snapshot

    def commit_tokens(self, request: CacheRequest, start: int) -> None:
        state = self._states[request.request_id]
        state.pending_uploads = []
        super().commit_tokens(request, start)
        raw_table = self.get_page_tables(request).raw
        raw_table.drop_before(self._get_offloaded_length(request, raw_table.end))
        if hasher := request.block_hasher:
            for index in range(state.num_cached_sketches, len(state.sketch_ids)):
                if (block_hash := hasher.hash_sketch_block(index)) not in self._sketch_cache:
                    self._sketch_cache.add_block(block_hash, CachedBlock.from_page_column(state.sketch_ids[[index]]))
            state.num_cached_sketches = len(state.sketch_ids)

    def check_invariants(self, live_requests: Iterable[CacheRequest]) -> None:
        live_requests = list(live_requests)
        super().check_invariants(live_requests)
        states = [self._states[request.request_id] for request in live_requests]
        host_page_ids = (state.host_table.page_ids.ravel() for state in states)
        self.host_pool.check_invariants(host_page_ids, self._host.prefix_cache.iter_page_ids())
        self.sketch_pool.check_invariants((state.sketch_ids for state in states), self._sketch_cache.iter_page_ids())

    def _is_resident(self, request: CacheRequest, num_computed_tokens: int) -> bool:
        return self._offload.is_resident(num_computed_tokens, len(request.token_ids))

    def _count_required_host_pages(self, request: CacheRequest, num_tokens: int) -> int:
        return 0 if self._is_resident(request, num_tokens) else self.estimator.count_host_pages(num_tokens)

    def _get_offloaded_length(self, request: CacheRequest, num_computed_tokens: int) -> int:
        return self._offload.get_offloaded_length(num_computed_tokens, len(request.token_ids))

    def _has_sparse_prefill(self, request: CacheRequest) -> bool:
        """A request that scores its prompt is prefilled exactly."""
        return self._offload.sparse_prefill and not request.num_prompt_logprobs

    def _get_next_offload_length(self, start: int) -> int:
        """Return the first length above `start` at which decoding may move tokens out of the device pool."""
        if start < self._offload.max_resident_length:
            return self._offload.max_resident_length
        return start + SKETCH_BLOCK_TOKENS - (start - self._offload.raw_window_size) % SKETCH_BLOCK_TOKENS

    def _allocate_sketches(self, state: _OffloadState, num_tokens: int) -> list[SketchTask]:
        """Extend the sketches of `state` to cover `num_tokens` tokens, and return the tasks that fill the new ones."""
        indices = range(len(state.sketch_ids), num_tokens // SKETCH_BLOCK_TOKENS)
        if not indices:
            return []
        state.sketch_ids = np.append(state.sketch_ids, self.sketch_pool.allocate_pages(len(indices)))
        columns = state.host_table.page_ids
        return [
            SketchTask(
                int(state.sketch_ids[index]),
                columns[:, index * PAGES_PER_SKETCH_BLOCK :][:, :PAGES_PER_SKETCH_BLOCK],
                index == 0,
            )
            for index in indices
        ]

    def _has_device_pages(self, match: PrefixMatch) -> bool:
        return all(block_hash in self.prefix_cache for block_hash in match.raw_hashes)

    def _find_shared_columns(self, request: CacheRequest, match: PrefixMatch) -> list[PageIds]:
        """Return the first pages that `request` would hold on the device, as far as they are cached there."""
        raw_start = 0 if self._has_device_pages(match) else self._get_offloaded_length(request, match.num_tokens)
        return self.prefix_cache.get_leading_page_ids(match.raw_hashes[raw_start // PAGE_SLOTS :])

    def _match_prefix(self, request: CacheRequest, unavailable_hashes: set[str]) -> PrefixMatch:
        """Return the longer of the match in the host pool and the match in the pages of resident requests."""
        match = super()._match_prefix(request, unavailable_hashes)
        max_tokens = min(request.next_sample_index, self._offload.max_resident_length) - 1
        if match.num_tokens + PAGE_SLOTS > max_tokens:
            return match
        assert request.block_hasher
        device_match = self.matcher.find_longest_match(
            request.schedule, request.block_hasher, max_tokens, self.prefix_cache.__contains__
        )
        return device_match if device_match.num_tokens > match.num_tokens else match

    def _promote_blocks(self, block_hashes: list[str]) -> None:
        for location in (self._device, self._host):
            location.prefix_cache.promote_blocks(block_hashes)

    def _locate_block(self, block_hash: str) -> BlockLocation:
        return self._host if is_raw_page_hash(block_hash) else self._device

    def _cache_raw_pages(self, request: CacheRequest, hasher: BlockHasher, start: int) -> None:
        state = self._states[request.request_id]
        if not self._is_resident(request, self.get_page_tables(request).num_computed_tokens):
            self._host.prefix_cache.add_table_pages(hasher, state.host_table, min(start, state.num_cached_tokens))
            state.num_cached_tokens = state.host_table.end
        elif not state.pending_uploads:
            super()._cache_raw_pages(request, hasher, start)

    def _attach_match(
        self, request: CacheRequest, hasher: BlockHasher, match: PrefixMatch, tables: RequestPageTables
    ) -> None:
        state = self._states[request.request_id]
        # A failed attempt may have attached host pages already.
        self.host_pool.decrement_refs(state.host_table.page_ids.ravel())
        state.host_table = RawPageTable(self.host_pool, self._model.num_global_heads, "raw")
        if self._has_device_pages(match):
            # A long request copies only the pages that the host pool lacks.
            host_columns = self._host.prefix_cache.get_leading_page_ids(match.raw_hashes)
            state.host_table.attach_columns(host_columns, 0, len(host_columns) * PAGE_SLOTS)
            super()._attach_match(request, hasher, match, tables)
            return
        self._host_restorer.attach_columns(hasher, state.host_table, match.raw_hashes, 0, match.num_tokens)
        self._restorer.attach_window_layers(match, hasher, tables)

        raw_start = self._get_offloaded_length(request, match.num_tokens)
        shared_columns = self._find_shared_columns(request, match)
        tables.raw.attach_columns(shared_columns, raw_start, raw_start + len(shared_columns) * PAGE_SLOTS)
        host_page_ids = state.host_table.page_ids[:, tables.raw.end // PAGE_SLOTS :]
        if host_page_ids.size:
            state.pending_uploads = [PageCopy(tables.raw.append_columns(host_page_ids.shape[1]), host_page_ids.ravel())]

        sketch_hashes = list(map(hasher.hash_sketch_block, range(raw_start // SKETCH_BLOCK_TOKENS)))
        self._sketch_cache.promote_blocks(sketch_hashes)
        state.sketch_ids = np.concatenate([state.sketch_ids, *self._sketch_cache.get_leading_page_ids(sketch_hashes)])
        self.sketch_pool.increment_refs(state.sketch_ids)
