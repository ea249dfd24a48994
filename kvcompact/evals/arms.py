"""Experiment arms: combinations of a KV compaction method and a memory policy."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvcompact.memory.policies import find_policy
from kvcompact.plugins import get_short_name
from kvcompact.settings import ANCHOR_POSITIONS, KVPRESS_PREFIX, NO_RATIO_KV_METHODS, Ratio, format_ratio

FULL_CACHE_ARM_NAME = "full cache"
# Without --budget, the memory budget is this fraction of the conversation's tokens, clamped to the bounds below.
DEFAULT_BUDGET_FRACTION = 0.25
MIN_DEFAULT_BUDGET = 500
MAX_DEFAULT_BUDGET = 4000


@dataclass(frozen=True)
class Arm:
    """One evaluated configuration. The field names are keys in results.json."""

    kv: str = "none"
    ratio: Ratio | None = None
    memory: str = "none"
    anchor: str = ANCHOR_POSITIONS[0]

    @property
    def name(self) -> str:
        anchor_suffix = "" if self.anchor == ANCHOR_POSITIONS[0] else f" (anchor {self.anchor})"
        memory_name = "" if self.memory == "none" else get_short_name(self.memory) + anchor_suffix
        ratio_suffix = "" if self.ratio is None else f" {format_ratio(self.ratio)}"
        kv_name = "" if self.kv == "none" else get_short_name(self.kv) + ratio_suffix
        return " + ".join(filter(None, (memory_name, kv_name))) or FULL_CACHE_ARM_NAME

    @property
    def is_kvpress(self) -> bool:
        return self.kv.startswith(KVPRESS_PREFIX)

    @property
    def record(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Arm":
        return cls(record["kv"], record["ratio"], record["memory"], record["anchor"])


FULL_CACHE_ARM = Arm()


def build_arms(
    methods: Sequence[str],
    ratios: Sequence[Ratio | None],
    memory_policies: Sequence[str],
    anchor_positions: Sequence[str],
) -> list[Arm]:
    """Return the Cartesian product of the options, without varying a ratio or anchor that an arm does not use."""
    return [
        Arm(kv, ratio, memory, anchor)
        for memory in memory_policies
        for anchor in (anchor_positions if find_policy(memory).anchor else ANCHOR_POSITIONS[:1])
        for kv in methods
        for ratio in ([None] if kv in NO_RATIO_KV_METHODS else ratios)
    ]


def get_default_budget(num_tokens: int) -> int:
    return min(max(int(DEFAULT_BUDGET_FRACTION * num_tokens), MIN_DEFAULT_BUDGET), MAX_DEFAULT_BUDGET)
