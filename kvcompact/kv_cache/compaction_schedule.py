"""Determines when each span of a request is compacted, and how many positions it then occupies.

A schedule depends on token counts alone, so a request gets the same KV cache however it is batched.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvcompact.config.compaction import MAX_POSITION_SCALE, CompactionConfig
from kvcompact.errors import CapacityError, format_option
from kvcompact.settings import DEFAULT_POSITION_SCALE

# The first tokens are attention sinks, so they stay raw even with no system prompt.
SINK_TOKENS = 4
# Accuracy falls near the end of a model's trained window, so the position scale is raised until the context takes
# this fraction of it. It is not raised for that purpose beyond the scales that compactors are trained with.
TARGET_POSITION_UTILIZATION = 0.65
MAX_TRAINED_POSITION_SCALE = 16
# When a schedule is chosen, a reply counts as at most this fraction of the model's positions.
REPLY_POSITION_FRACTION = 1 / 8


@dataclass(frozen=True)
class SpanRange:
    """Tokens `start` to `end`, which are compacted when the cache holds `trigger_length` tokens."""

    start: int
    end: int
    trigger_length: int
    num_positions: int  # The number of RoPE positions that the span occupies after compaction.

    @property
    def num_tokens(self) -> int:
        return self.end - self.start

    @property
    def position_offset(self) -> int:
        """The number of positions that compacting the span frees."""
        return self.num_tokens - self.num_positions


class CompactionSchedule:
    """The schedule of one request. This base class never compacts."""

    # Distinguishes the blocks of schedules that have the same configuration and prefix. No UTF-8 salt contains 0xFF.
    cache_key_suffix = b""

    def __init__(self, config: CompactionConfig, num_prefix_tokens: int) -> None:
        self.num_prefix_tokens = max(num_prefix_tokens, SINK_TOKENS)
        self._config = config
        # The largest token count at which no query-key distance exceeds `max_position_embeddings`.
        self._max_length = config.max_position_embeddings

    @property
    def max_model_len(self) -> int:
        return min(self._max_length, self._config.max_context or self._max_length)

    def check_length(self, num_tokens: int) -> None:
        if num_tokens <= self.max_model_len:
            return
        if self.max_model_len == self._config.max_context:
            limit = f"{format_option('max_context')} of {self.max_model_len:,}"
        else:
            limit = self._describe_max_length()
        raise CapacityError(f"the prompt has {num_tokens:,} tokens, beyond {limit}", (num_tokens, self.max_model_len))

    def get_next_span(self, raw_start: int) -> SpanRange | None:
        """Return the next span to compact, for a cache whose raw segment starts at token `raw_start`."""
        return None

    def iter_ready_spans(self, num_tokens: int, raw_start: int = 0) -> Iterator[SpanRange]:
        """Yield the spans from token `raw_start` on whose `trigger_length` is at most `num_tokens`."""
        while (span := self.get_next_span(raw_start)) and span.trigger_length <= num_tokens:
            yield span
            raw_start = span.end

    def _describe_max_length(self) -> str:
        return (
            f"the model's trained window of {self._config.max_position_embeddings:,}: "
            f"compact with {format_option('kv', 'still')} or a memory policy such as append"
        )


class SpanSchedule(CompactionSchedule):
    """Compacts each span to its slot budget, and divides its positions by `position_scale`.

    With `num_context_tokens`, the cache is flushed at that length: everything before the raw window is compacted.
    """

    def __init__(self, config: CompactionConfig, num_prefix_tokens: int, num_context_tokens: int = 0) -> None:
        super().__init__(config, num_prefix_tokens)
        self._num_context_tokens = num_context_tokens
        window_size = config.raw_window_size
        # A token that is prefilled directly after a compacted span lacks its local context, so the delay is never 0.
        if num_context_tokens:
            self._compaction_delay = max(window_size, config.span_size)
            max_tail_tokens = window_size + config.span_size
        else:
            self._compaction_delay = max_tail_tokens = window_size or config.span_size
        self._max_raw_tokens = self.num_prefix_tokens + config.interval + max_tail_tokens
        # A flush may round up by one position.
        self._num_compacted_positions = config.max_position_embeddings - self._max_raw_tokens - 1
        self.position_scale = self._select_position_scale()
        if self._num_compacted_positions > 0:
            self._max_length = max(self._max_length, self._compute_max_length())

    def get_next_span(self, raw_start: int) -> SpanRange | None:
        span_size = self._config.span_size
        interval = self._config.interval
        flush_end = self._get_flush_end()
        start = max(raw_start, self.num_prefix_tokens)
        end = start + span_size
        # All spans of an interval are triggered with its last one. Intervals restart at the end of a flush.
        origin = self.num_prefix_tokens if start < flush_end else max(self.num_prefix_tokens, flush_end)
        interval_end = start - (start - origin) % interval + interval
        trigger_length = interval_end + self._compaction_delay + self._count_extra_raw_tokens(interval_end)
        if start < flush_end:
            trigger_length = min(trigger_length, self._num_context_tokens)
            # A partial last span joins the span before it, because a few tokens alone would get no slots.
            if flush_end < end + span_size:
                end = flush_end
                trigger_length = self._num_context_tokens
        return SpanRange(start, end, trigger_length, self._count_positions(end - start))

    def _select_position_scale(self) -> float:
        config = self._config
        is_minimized = config.minimize_position_scale and config.max_context and not config.position_scale
        scale = 1 if is_minimized else config.position_scale or DEFAULT_POSITION_SCALE
        # A method that keeps every token at its position, such as `int8`, does not extend the context.
        if self._num_compacted_positions <= 0 or config.ratio == config.position_scale == 1:
            return scale
        required_scale = ((config.max_context or 0) - self._max_raw_tokens) / self._num_compacted_positions
        if required_scale > 1 or is_minimized:
            preferred_scale = min(required_scale / TARGET_POSITION_UTILIZATION, MAX_TRAINED_POSITION_SCALE)
            scale = max(scale, math.ceil(4 * max(required_scale, preferred_scale)) / 4)
        return min(scale, MAX_POSITION_SCALE, config.span_size)

    def _compute_max_length(self) -> int:
        return self._max_raw_tokens + int(self._num_compacted_positions * self.position_scale)

    def _describe_max_length(self) -> str:
        config = self._config
        hints = []
        if self._num_compacted_positions > 0 and config.max_context is None:
            hints.append(f"raise {format_option('max_context')}")
        if self.num_prefix_tokens > config.span_size:
            hints.append("shorten the system prompt and tools")
        if config.raw_window_size > config.span_size and self.num_prefix_tokens < config.max_position_embeddings:
            hints.append(f"lower {format_option('window')}")
        return (
            f"the {self._max_length:,} that fit the model's {config.max_position_embeddings:,} positions, because the "
            f"system prompt ({self.num_prefix_tokens:,} tokens) and the raw window ({config.raw_window_size:,}) are "
            f"not compacted: {', or '.join(hints) or 'use a memory policy such as append'}"
        )

    def _get_flush_end(self) -> int:
        return self._num_context_tokens - self._config.raw_window_size

    def _count_extra_raw_tokens(self, interval_end: int) -> int:
        return 0

    def _count_positions(self, num_tokens: int) -> int:
        return max(1, int(num_tokens / self.position_scale))


class SlidingWindowSchedule(SpanSchedule):
    """Drops old spans together with their positions, and spends their slot budget on a longer raw window."""

    def _compute_max_length(self) -> int:
        return 10**9

    def _get_flush_end(self) -> int:
        window_start = super()._get_flush_end()
        budget = max(0, int((window_start - self.num_prefix_tokens) / self._config.expected_ratio))
        return window_start - min(budget, max(0, self._num_compacted_positions))

    def _count_extra_raw_tokens(self, interval_end: int) -> int:
        ratio = self._config.expected_ratio
        budget = (interval_end - self.num_prefix_tokens) / (ratio - 1) if ratio > 1 else math.inf
        return int(min(budget, max(0, self._num_compacted_positions)))

    def _count_positions(self, num_tokens: int) -> int:
        return 0


def create_schedule(
    config: CompactionConfig, num_prefix_tokens: int, num_context_tokens: int = 0
) -> CompactionSchedule:
    if config.schedule_kind == "none":
        return CompactionSchedule(config, num_prefix_tokens)
    schedule_class = SlidingWindowSchedule if config.schedule_kind == "sliding_window" else SpanSchedule
    return schedule_class(config, num_prefix_tokens, num_context_tokens)


def create_prompt_schedule(
    config: CompactionConfig, num_prefix_tokens: int, num_prompt_tokens: int, max_tokens: int
) -> CompactionSchedule:
    """Return a schedule that reaches the length limit of a request with no prefix, if this request needs it to.

    A raw prefix takes positions from the compacted spans. When the rest are too few for the prompt and the start of its
    reply, the position scale is raised, up to the largest scale that compactors are trained with.
    """
    schedule = create_schedule(config, num_prefix_tokens)
    num_tokens = num_prompt_tokens + min(max_tokens, int(REPLY_POSITION_FRACTION * config.max_position_embeddings))
    if config.schedule_kind != "spans" or config.max_context or num_tokens <= schedule.max_model_len:
        return schedule
    rescaled = SpanSchedule(replace(config, max_context=create_schedule(config, 0).max_model_len), num_prefix_tokens)
    rescaled.cache_key_suffix = b"\xffrescaled"
    is_usable = (
        rescaled.position_scale <= MAX_TRAINED_POSITION_SCALE and rescaled.max_model_len > schedule.max_model_len
    )
    return rescaled if is_usable else schedule
