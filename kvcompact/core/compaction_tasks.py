"""Describes the spans of a request that are ready to be compacted."""

from kvcompact.config.compaction import CompactionConfig
from kvcompact.core.budget import Budget
from kvcompact.core.request import Request
from kvcompact.core.scheduler_output import CompactionTask
from kvcompact.kv_cache.manager import KVCacheManager
from kvcompact.settings import AUTO

# An automatic budget depends on the text this far before a span, in which a verbatim block may have started.
BLOCK_LOOKBACK_TOKENS = 32_000


def create_compaction_tasks(
    request: Request, kv_cache: KVCacheManager, compaction: CompactionConfig
) -> list[CompactionTask]:
    if not (tables := kv_cache.find_page_tables(request)):
        return []
    is_automatic = compaction.ratio == AUTO
    position_offset = tables.position_offset
    tasks = []
    for span in request.schedule.iter_ready_spans(tables.num_computed_tokens, tables.raw.start):
        lookback_start = max(0, span.start - BLOCK_LOOKBACK_TOKENS) if is_automatic else span.start
        tasks.append(
            CompactionTask(
                request.request_id,
                span,
                tables.raw.get_slot_range(span.start, span.end),
                Budget(kv_cache.estimator.get_slot_budget(span), is_automatic, compaction.uniform),
                span.start - position_offset,
                request.schedule.num_prefix_tokens,
                request.token_ids[span.start : span.end],
                request.token_ids[lookback_start : span.start],
            )
        )
        position_offset += span.position_offset
    return tasks
