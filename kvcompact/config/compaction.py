"""The resolved settings that determine which spans are compacted, when, and to what size."""

from dataclasses import dataclass
from typing import Literal

from kvcompact.settings import AUTO_PROSE_RATIO, Ratio

MAX_POSITION_SCALE = 64

ScheduleKind = Literal["none", "spans", "sliding_window"]
"""Whether old spans are kept raw, compacted, or dropped."""


def get_default_span_size(max_position_embeddings: int) -> int:
    return min(512, max_position_embeddings // 8)


@dataclass(frozen=True, kw_only=True)
class CompactionConfig:
    """Every field changes the contents of the KV cache, so all of them are in the key of saved blocks."""

    schedule_kind: ScheduleKind
    max_position_embeddings: int
    ratio: Ratio
    raw_window_size: int  # The number of newest tokens that are never compacted.
    span_size: int
    interval: int  # The number of tokens between compactions, a multiple of `span_size`.
    max_context: int | None  # With None, the position scale limits the length.
    position_scale: float | None  # Tokens per position in a compacted span. `max_context` may raise it.
    # With `max_context` and no `position_scale`, use the smallest scale that fits `max_context`.
    minimize_position_scale: bool
    int8: bool
    uniform: bool

    @property
    def expected_ratio(self) -> float:
        return AUTO_PROSE_RATIO if self.ratio == "auto" else self.ratio
