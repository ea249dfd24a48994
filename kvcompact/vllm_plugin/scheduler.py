"""Extends vLLM's synchronous or asynchronous scheduler with compaction."""

from collections.abc import Callable, Sequence
from typing import Any

from kvcompact.errors import ConfigError
from kvcompact.vllm_plugin.block_manager import CompactingBlockManager
from kvcompact.vllm_plugin.layouts import SlotLayout
from kvcompact.vllm_plugin.options import require_internals
from kvcompact.vllm_plugin.step import STEP_ATTRIBUTE


def create_scheduler(base_class: Any, plan_layouts: Callable[[Any], Sequence[SlotLayout]], **options: Any) -> Any:
    """`plan_layouts` takes a request of vLLM, and `options` are the arguments of `base_class`."""
    require_internals(base_class, "schedule", "_mamba_block_aligned_split")

    class CompactingScheduler(base_class):  # type: ignore[misc]
        def schedule(self, *args: Any, **kwargs: Any) -> Any:
            output = super().schedule(*args, **kwargs)
            requests = (self.requests[request_id] for request_id in output.num_scheduled_tokens)
            setattr(output, STEP_ATTRIBUTE, self.kv_cache_manager.finish_step(requests))
            return output

        def _mamba_block_aligned_split(
            self, request: Any, num_new_tokens: int, num_cached_tokens: int = 0, num_external_tokens: int = 0
        ) -> Any:
            """End the chunk at the next compaction. This is the one hook through which vLLM shortens any chunk."""
            start = request.num_computed_tokens + num_cached_tokens
            return self.kv_cache_manager.limit_chunk(request, start, num_new_tokens)

    scheduler = CompactingScheduler(**options)
    require_internals(
        scheduler, "requests", "block_size", "need_mamba_block_aligned_split", "kv_cache_manager.num_kv_cache_groups"
    )
    if (num_groups := scheduler.kv_cache_manager.num_kv_cache_groups) != 1:
        raise ConfigError(f"the kvcompact plug-in needs one KV cache group, and vLLM created {num_groups}")
    scheduler.need_mamba_block_aligned_split = True
    scheduler.kv_cache_manager = CompactingBlockManager(scheduler.kv_cache_manager, scheduler.block_size, plan_layouts)
    return scheduler
