"""Computes, from token counts alone, which slot and which RoPE position each token of a request has in vLLM.

A request's slots are contiguous: the raw prefix, the compacted spans, then the raw window. vLLM's attention kernels
therefore run unmodified.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from kvcompact.config.engine import EngineConfig
from kvcompact.errors import ConfigError
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS, SpanRange, create_schedule
from kvcompact.kv_cache.page_estimator import PageEstimator


@dataclass(frozen=True)
class SlotLayout:
    """Between two compactions, raw token `t` has slot `t - num_removed_slots` and position `t - position_offset`."""

    raw_start: int  # The first token of the raw window.
    trigger_length: int = 0  # The token count from which this layout applies.
    num_removed_slots: int = 0
    position_offset: int = 0
    # The compaction that creates this layout replaces `spans`, each by its number of slots per head.
    spans: tuple[tuple[SpanRange, int], ...] = ()
    first_written_slot: int = 0

    @property
    def num_final_slots(self) -> int:
        """The number of slots before the raw window. No later compaction changes them."""
        return self.raw_start - self.num_removed_slots

    def replace_spans(self, spans: Iterable[tuple[SpanRange, int]]) -> "SlotLayout":
        spans = tuple(spans)
        last_span, _ = spans[-1]
        return SlotLayout(
            raw_start=last_span.end,
            trigger_length=last_span.trigger_length,
            num_removed_slots=self.num_removed_slots + sum(span.num_tokens - num_slots for span, num_slots in spans),
            position_offset=self.position_offset + sum(span.position_offset for span, _ in spans),
            spans=spans,
            first_written_slot=self.num_final_slots,
        )


def find_layout_index(layouts: Sequence[SlotLayout], token_index: int) -> int:
    """Return the index of the layout under which the token at `token_index` is computed."""
    return bisect_right(layouts, token_index, key=lambda layout: layout.trigger_length) - 1


def limit_to_layout(layouts: Sequence[SlotLayout], layout_index: int, num_tokens: int) -> int:
    """Return `num_tokens`, or the token count at which the layout at `layout_index` is replaced if that is smaller."""
    is_last = layout_index + 1 == len(layouts)
    return num_tokens if is_last else min(num_tokens, layouts[layout_index + 1].trigger_length)


def count_peak_slots(layouts: Sequence[SlotLayout], num_tokens: int, first_index: int = 0) -> int:
    """Return the most slots per head that a request holds, from the layout at `first_index` until `num_tokens`."""
    return max(
        limit_to_layout(layouts, index, num_tokens) - layouts[index].num_removed_slots
        for index in range(first_index, find_layout_index(layouts, num_tokens - 1) + 1)
    )


class LayoutPlanner:
    """Guarantees that a request of `max_model_len` tokens fits both the model's positions and `num_pool_slots`."""

    def __init__(self, config: EngineConfig, max_model_len: int, num_pool_slots: int) -> None:
        self._config = config
        self._max_model_len = max_model_len
        self._num_pool_slots = num_pool_slots
        self.plan_layouts = lru_cache(maxsize=64)(self._plan_layouts)
        self._build_layouts(SINK_TOKENS)

    def _plan_layouts(self, num_prefix_tokens: int) -> Sequence[SlotLayout]:
        """The scheduler cannot reject a request, so a raw prefix that breaks the guarantee is halved until it fits."""
        try:
            return self._build_layouts(num_prefix_tokens)
        except ConfigError:
            return self._plan_layouts(num_prefix_tokens // 2)

    def _build_layouts(self, num_prefix_tokens: int) -> Sequence[SlotLayout]:
        schedule = create_schedule(self._config.compaction, num_prefix_tokens)
        if schedule.max_model_len < self._max_model_len:
            raise ConfigError(
                f"max_model_len={self._max_model_len:,} exceeds the {schedule.max_model_len:,} tokens that fit the "
                f"model's {self._config.model.max_position_embeddings:,} positions: lower it, or kvcompact.window"
            )
        estimator = PageEstimator(self._config)
        num_heads = self._config.model.num_global_heads
        layouts = [SlotLayout(schedule.num_prefix_tokens)]
        for _, spans in groupby(schedule.iter_ready_spans(self._max_model_len), key=lambda span: span.trigger_length):
            slot_counts = ((span, estimator.get_slot_budget(span) // num_heads) for span in spans)
            layouts.append(layouts[-1].replace_spans(slot_counts))
        if (peak_slots := count_peak_slots(layouts, self._max_model_len)) > self._num_pool_slots:
            raise ConfigError(
                f"a request of max_model_len={self._max_model_len:,} tokens needs {peak_slots:,} slots after "
                f"compaction, and vLLM's KV cache has {self._num_pool_slots:,}: enlarge it, or lower max_model_len"
            )
        return layouts
