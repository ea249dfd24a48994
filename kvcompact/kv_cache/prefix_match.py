"""Finds the longest prefix of a request whose KV blocks are all cached.

Resuming at token t requires the spans that were compacted by t, and the tokens that were raw at t exactly as they were
computed: recomputing them after a compacted span gives other keys and values. A request therefore resumes only where
every block is cached, and its KV equals that of a prefill from the start.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from kvcompact.config.engine import EngineConfig
from kvcompact.kv_cache.block_hash import BlockHasher, PageKind
from kvcompact.kv_cache.compaction_schedule import CompactionSchedule, SpanRange
from kvcompact.kv_cache.segments import count_pages
from kvcompact.settings import PAGE_SLOTS


@dataclass(frozen=True)
class PrefixMatch:
    """The hashes of the blocks that form a request's KV cache after `num_tokens` tokens."""

    num_tokens: int
    spans: list[SpanRange]
    prefix_hashes: list[str]
    compacted_hashes: dict[int, str]  # Keyed by the token at which each block ends.
    raw_hashes: list[str]
    sliding_hashes: list[str]
    state_hashes: list[str]  # At most one.

    @property
    def block_hashes(self) -> list[str]:
        compacted_hashes = self.compacted_hashes.values()
        return [*self.prefix_hashes, *compacted_hashes, *self.raw_hashes, *self.sliding_hashes, *self.state_hashes]


def iter_resume_ranges(
    spans: Sequence[SpanRange], num_cached_spans: int, max_tokens: int
) -> Iterator[tuple[int, range]]:
    """Yield each count of compacted spans, from `num_cached_spans` down, with the cache lengths at which it occurs.

    `spans` are the ready spans at `max_tokens`. A count inside a compaction interval never occurs, and is skipped.
    """
    boundaries = [0, *(span.trigger_length for span in spans), max_tokens + 1]
    for num_spans in range(num_cached_spans, -1, -1):
        if lengths := range(boundaries[num_spans], boundaries[num_spans + 1]):
            yield num_spans, lengths


class PrefixMatcher:
    def __init__(self, config: EngineConfig) -> None:
        self._model = config.model
        # A request resumes only at a multiple of this. A recurrent state is cached once a span, in full pages.
        num_pages = count_pages(config.compaction.span_size) if config.model.num_state_pages else 1
        self.resume_stride = num_pages * PAGE_SLOTS

    def build_match(self, schedule: CompactionSchedule, hasher: BlockHasher, num_tokens: int) -> PrefixMatch:
        def hash_columns(kind: PageKind, num_heads: int, start: int, end: int) -> list[str]:
            columns = range(start // PAGE_SLOTS, end // PAGE_SLOTS) if num_heads else ()
            return [hasher.hash_page_column(column, kind) for column in columns]

        model = self._model
        spans = list(schedule.iter_ready_spans(num_tokens))
        prefix_end = spans[0].start if spans else 0
        # The partial last page of the prefix is a block of the compacted segment.
        block_ends = [prefix_end] * bool(prefix_end % PAGE_SLOTS) + [span.end for span in spans]
        return PrefixMatch(
            num_tokens,
            spans,
            hash_columns("raw", model.num_global_heads, 0, prefix_end),
            {end: hasher.hash_compacted_block(end) for end in block_ends},
            hash_columns("raw", model.num_global_heads, spans[-1].end if spans else 0, num_tokens),
            hash_columns("sliding", model.num_sliding_heads, model.get_window_start(num_tokens), num_tokens),
            hash_columns("state", model.num_state_pages, max(0, num_tokens - PAGE_SLOTS), num_tokens),
        )

    def find_longest_match(
        self, schedule: CompactionSchedule, hasher: BlockHasher, max_tokens: int, is_cached: Callable[[str], bool]
    ) -> PrefixMatch:
        full_match = self.build_match(schedule, hasher, max_tokens // PAGE_SLOTS * PAGE_SLOTS)
        spans = full_match.spans
        compacted_hashes = full_match.compacted_hashes
        cached_ends = set(takewhile(lambda end: is_cached(compacted_hashes[end]), compacted_hashes))
        has_prefix = all(map(is_cached, full_match.prefix_hashes))
        num_cached_spans = sum(span.end in cached_ends for span in spans) if has_prefix else 0
        for num_spans, lengths in iter_resume_ranges(spans, num_cached_spans, full_match.num_tokens):
            raw_start = spans[num_spans - 1].end if num_spans else 0
            if num_tokens := self._find_resume_length(hasher, is_cached, raw_start, lengths):
                return self.build_match(schedule, hasher, num_tokens)
        return self.build_match(schedule, hasher, 0)

    def _find_resume_length(
        self, hasher: BlockHasher, is_cached: Callable[[str], bool], raw_start: int, lengths: range
    ) -> int:
        """Return the largest of `lengths` whose raw, sliding and state blocks are cached, or 0."""

        def has_column(column: int, kind: PageKind) -> bool:
            return is_cached(hasher.hash_page_column(column, kind))

        model = self._model
        num_columns = lengths[-1] // PAGE_SLOTS
        if model.num_global_heads:
            columns = range(raw_start // PAGE_SLOTS, num_columns)
            num_columns = next((column for column in columns if not has_column(column, "raw")), num_columns)
        while model.num_state_pages and num_columns:
            if num_columns * PAGE_SLOTS % self.resume_stride == 0 and has_column(num_columns - 1, "state"):
                break
            num_columns -= 1
        column = num_columns - 1
        while model.num_sliding_heads and num_columns * PAGE_SLOTS >= lengths.start:
            if column < model.get_window_start(num_columns * PAGE_SLOTS) // PAGE_SLOTS:
                break
            if not has_column(column, "sliding"):
                num_columns = column
            column -= 1
        return num_columns * PAGE_SLOTS if num_columns * PAGE_SLOTS >= lengths.start else 0
