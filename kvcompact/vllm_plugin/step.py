"""The data that the scheduler attaches to each of its outputs, for the workers."""

from dataclasses import dataclass, field

from kvcompact.vllm_plugin.layouts import SlotLayout

STEP_ATTRIBUTE = "kvcompact_step"


@dataclass(frozen=True)
class LayoutChange:
    """Rewrites a request's slots from the layout `source` to `target`. The two lists of blocks may overlap."""

    source: SlotLayout
    target: SlotLayout
    source_block_ids: list[int]
    target_block_ids: list[int]


@dataclass
class CompactionStep:
    # These must run in order and before the forward pass, because either may reuse the blocks that one has released.
    changes: list[LayoutChange] = field(default_factory=list)
    # Both are keyed by the ids of scheduled requests.
    block_tables: dict[str, list[int]] = field(default_factory=dict)  # Replaces a worker's append-only table.
    offsets: dict[str, tuple[int, int]] = field(default_factory=dict)  # `num_removed_slots` and `position_offset`.
