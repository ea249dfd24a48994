"""The slot budget of one span. The scheduler and the compactors share it, so this module imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """The maximum number of slots that a compacted span may keep, summed over all heads."""

    slots: int
    automatic: bool = False  # The method chooses how many slots to keep, up to `slots`.
    uniform: bool = False  # Every head must get the same number of slots, with zero bias.

    @classmethod
    def at_ratio(cls, raw_slots: int, ratio: float, uniform: bool = False) -> "Budget":
        return cls(int(raw_slots / ratio), uniform=uniform)
