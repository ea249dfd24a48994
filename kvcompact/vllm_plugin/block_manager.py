"""Allocates, releases and caches the blocks of compacted requests, in place of vLLM's `KVCacheManager`.

The blocks come from vLLM's own pool, and are evicted from its prefix cache like any others.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

from kvcompact.vllm_plugin.layouts import SlotLayout, count_peak_slots, find_layout_index, limit_to_layout
from kvcompact.vllm_plugin.options import require_internals
from kvcompact.vllm_plugin.step import CompactionStep, LayoutChange

KV_CACHE_GROUP = 0


@dataclass
class _BlockTable:
    layouts: Sequence[SlotLayout]
    layout_index: int = 0
    blocks: list[Any] = field(default_factory=list)  # Empty until the request is admitted.
    num_cached_blocks: int = 0
    num_reserved_blocks: int = 0  # The peak of the request's prefill, or 0 after it.

    @property
    def layout(self) -> SlotLayout:
        return self.layouts[self.layout_index]

    @property
    def block_ids(self) -> list[int]:
        return [block.block_id for block in self.blocks]


class CompactingBlockManager:
    """Overrides the methods of `vllm_manager` that involve a request's blocks, and delegates the others to it."""

    def __init__(self, vllm_manager: Any, block_size: int, plan_layouts: Callable[[Any], Sequence[SlotLayout]]) -> None:
        require_internals(
            vllm_manager,
            *("allocate_slots", "cache_blocks", "free", "get_blocks", "get_computed_blocks", "create_kv_cache_blocks"),
            *("enable_caching", "prefix_cache_lookup_enabled", "watermark_blocks", "block_pool.hash_block_size"),
            *("block_pool.get_new_blocks", "block_pool.free_blocks", "block_pool.get_num_free_blocks"),
            *("block_pool.touch", "block_pool.get_cached_block", "block_pool._insert_block_hash"),
        )
        self.enable_caching: bool = vllm_manager.enable_caching
        self.plan_layouts = plan_layouts
        self._vllm_manager = vllm_manager
        self._pool = vllm_manager.block_pool
        self._block_size = block_size
        self._tables: dict[str, _BlockTable] = {}
        self._step = CompactionStep()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vllm_manager, name)

    # The methods that vLLM's scheduler calls.

    def get_computed_blocks(self, request: Any, max_cache_hit_length: int | None = None) -> tuple[Any, int, int]:
        """Return the blocks of the longest cached prefix, its number of tokens, and no shared-prefix boundary."""
        if self.enable_caching and self._vllm_manager.prefix_cache_lookup_enabled(request):
            max_tokens = request.num_tokens - 1
            if hasattr(request, "get_max_cache_hit_length"):  # Since vLLM 0.36.
                max_tokens = request.get_max_cache_hit_length(max_cache_hit_length)
            layouts = self._get_table(request).layouts
            for layout_index in range(find_layout_index(layouts, max_tokens), -1, -1):
                if blocks := self._match_layout(request, layouts, layout_index, max_tokens):
                    num_tokens = len(blocks) * self._block_size + layouts[layout_index].num_removed_slots
                    return self._wrap_blocks(blocks), num_tokens, 0
        return self._wrap_blocks([]), 0, 0

    def allocate_slots(
        self,
        request: Any,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: Any = None,
        has_scheduled_reqs: bool = True,
        **unused_options: Any,
    ) -> Any:
        """Schedule the compaction that is due, if any. Return the blocks to append, or None if too few are free."""
        table = self._get_table(request)
        start = request.num_computed_tokens + num_new_computed_tokens
        layout_index = find_layout_index(table.layouts, start)
        if not table.blocks:
            cached_blocks = list(new_computed_blocks.blocks[KV_CACHE_GROUP])
            if not self._admit_request(request, layout_index, cached_blocks, has_scheduled_reqs):
                return None
        layout = table.layouts[layout_index]
        is_compacted = layout_index > table.layout_index
        num_kept_blocks = layout.first_written_slot // self._block_size if is_compacted else len(table.blocks)
        released_blocks = table.blocks[num_kept_blocks:]
        num_new_blocks = self._count_blocks(start + num_new_tokens - layout.num_removed_slots) - num_kept_blocks
        if num_new_blocks > self._pool.get_num_free_blocks() + sum(block.ref_cnt == 1 for block in released_blocks):
            return None
        if start + num_new_tokens >= request.num_tokens:
            table.num_reserved_blocks = 0
        if is_compacted:
            self._change_layout(request.request_id, num_kept_blocks, num_new_blocks)
            return self._wrap_blocks([])
        new_blocks = self._pool.get_new_blocks(num_new_blocks) if num_new_blocks > 0 else []
        table.blocks += new_blocks
        return self._wrap_blocks(new_blocks)

    def get_blocks(self, request_id: str) -> Any:
        return self._wrap_blocks(self._tables[request_id].blocks)

    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        """`finish_step` and `free` cache the blocks."""

    def free(self, request: Any) -> None:
        """Release the blocks of a finished or preempted request. Its raw window is cached for its continuation."""
        if table := self._tables.pop(request.request_id, None):
            self._cache_full_blocks(request, table, includes_window=True)
            self._pool.free_blocks(table.blocks[::-1])
            # A request may be preempted in the step of its compaction. That must still run, for the cached blocks.
            self._step.block_tables.pop(request.request_id, None)

    # The methods that `CompactingScheduler` calls.

    def limit_chunk(self, request: Any, start: int, num_new_tokens: int) -> int:
        """Return how many of the `num_new_tokens` tokens from index `start` precede the next compaction."""
        layouts = self._get_table(request).layouts
        return limit_to_layout(layouts, find_layout_index(layouts, start), start + num_new_tokens) - start

    def finish_step(self, requests: Iterable[Any]) -> CompactionStep:
        """Return the work of the step. `requests` are its scheduled requests, with their token counts advanced."""
        step = self._step
        self._step = CompactionStep()
        for request in requests:
            table = self._tables[request.request_id]
            self._cache_full_blocks(request, table, _is_window_reusable(table, request.num_prompt_tokens))
            if table.layout_index:
                step.offsets[request.request_id] = table.layout.num_removed_slots, table.layout.position_offset
        return step

    def _get_table(self, request: Any) -> _BlockTable:
        if request.request_id not in self._tables:
            self._tables[request.request_id] = _BlockTable(self.plan_layouts(request))
        return self._tables[request.request_id]

    def _wrap_blocks(self, blocks: list[Any]) -> Any:
        return self._vllm_manager.create_kv_cache_blocks((list(blocks),))

    def _count_blocks(self, num_slots: int) -> int:
        return -(-num_slots // self._block_size)

    def _admit_request(self, request: Any, layout_index: int, cached_blocks: list[Any], is_contended: bool) -> bool:
        """Reference `cached_blocks`, if the peak of the prefill fits beside the peaks of the prefills in progress."""
        table = self._tables[request.request_id]
        num_peak_blocks = self._count_blocks(count_peak_slots(table.layouts, request.num_tokens, layout_index))
        kept_blocks = cached_blocks
        if find_layout_index(table.layouts, request.num_tokens - 1) > layout_index:
            kept_blocks = cached_blocks[: table.layouts[layout_index].num_final_slots // self._block_size]
        num_required_blocks = (
            num_peak_blocks
            - sum(block.ref_cnt > 0 for block in kept_blocks)
            + sum(max(0, other.num_reserved_blocks - len(other.blocks)) for other in self._tables.values())
            + is_contended * self._vllm_manager.watermark_blocks
        )
        if num_required_blocks > self._pool.get_num_free_blocks():
            return False
        self._pool.touch(cached_blocks)
        table.blocks = cached_blocks
        table.layout_index = layout_index
        table.num_cached_blocks = len(cached_blocks)
        table.num_reserved_blocks = num_peak_blocks
        return True

    def _change_layout(self, request_id: str, num_kept_blocks: int, num_new_blocks: int) -> None:
        """Replace the blocks that the compaction writes, because the prefix cache or other requests may hold them."""
        table = self._tables[request_id]
        source = table.layout
        source_block_ids = table.block_ids
        self._pool.free_blocks(table.blocks[num_kept_blocks:][::-1])
        table.blocks[num_kept_blocks:] = self._pool.get_new_blocks(num_new_blocks)
        table.layout_index += 1
        table.num_cached_blocks = min(table.num_cached_blocks, num_kept_blocks)
        self._step.changes.append(LayoutChange(source, table.layout, source_block_ids, table.block_ids))
        self._step.block_tables[request_id] = table.block_ids

    def _match_layout(
        self, request: Any, layouts: Sequence[SlotLayout], layout_index: int, max_tokens: int
    ) -> list[Any]:
        """Return the longest run of cached blocks that ends at a token which is computed under this layout."""
        layout = layouts[layout_index]
        max_tokens = limit_to_layout(layouts, layout_index, max_tokens + 1) - 1
        min_blocks = max(1, self._count_blocks(layout.trigger_length - layout.num_removed_slots))
        max_blocks = (max_tokens - layout.num_removed_slots) // self._block_size

        def get_cached_blocks(block_index: int) -> Any:
            block_hash, _ = self._hash_block(request, layouts, layout_index, block_index)
            return self._pool.get_cached_block(block_hash, [KV_CACHE_GROUP])

        if max_blocks < min_blocks or not get_cached_blocks(min_blocks - 1):
            return []
        blocks = [block for (block,) in takewhile(bool, map(get_cached_blocks, range(max_blocks)))]
        return blocks if len(blocks) >= min_blocks else []

    def _cache_full_blocks(self, request: Any, table: _BlockTable, includes_window: bool) -> None:
        # With asynchronous scheduling, the id of the last computed token may not be known yet.
        num_tokens = min(request.num_computed_tokens, request.num_tokens)
        if not self.enable_caching or num_tokens < table.layout.trigger_length:
            return
        num_slots = num_tokens - table.layout.num_removed_slots
        if not includes_window:
            num_slots = min(num_slots, table.layout.num_final_slots)
        for block_index in range(table.num_cached_blocks, num_slots // self._block_size):
            block_hash, num_hashed_tokens = self._hash_block(request, table.layouts, table.layout_index, block_index)
            key = make_block_hash_with_group_id(block_hash, KV_CACHE_GROUP)
            self._pool._insert_block_hash(key, table.blocks[block_index], num_hashed_tokens)
            table.num_cached_blocks = block_index + 1

    def _hash_block(
        self, request: Any, layouts: Sequence[SlotLayout], layout_index: int, block_index: int
    ) -> tuple[bytes, int]:
        """Return the hash of a full block, and the number of tokens that it covers.

        The content is determined by those tokens, the cache salt, the raw prefix, and the last layout that wrote it.
        """
        end_slot = (block_index + 1) * self._block_size
        index = bisect_right(layouts, end_slot - 1, hi=layout_index + 1, key=lambda item: item.first_written_slot) - 1
        num_tokens = max(layouts[index].trigger_length, end_slot + layouts[index].num_removed_slots)
        num_token_blocks, num_remaining_tokens = divmod(num_tokens, self._pool.hash_block_size)
        remaining_ids = list(map(int, request.all_token_ids[num_tokens - num_remaining_tokens : num_tokens]))
        num_prefix_tokens = layouts[0].raw_start if index else 0
        content = repr((num_prefix_tokens, index, block_index, remaining_ids)).encode()
        # vLLM's hash of a block of tokens covers all earlier tokens and the cache salt.
        return hashlib.sha256(request.block_hashes[num_token_blocks - 1] + content).digest(), num_tokens


def _is_window_reusable(table: _BlockTable, num_prompt_tokens: int) -> bool:
    """Return whether another prompt is likely to diverge from this one under the current layout.

    Each compaction rewrites the raw window, so caching all of its versions would evict other conversations.
    """
    last_prompt_index = find_layout_index(table.layouts, num_prompt_tokens - 1)
    return table.layout_index in (0, last_prompt_index - 1, last_prompt_index)
