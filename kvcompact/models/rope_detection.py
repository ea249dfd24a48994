"""Identifies each layer's RoPE by comparing the keys of the same tokens at two different positions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcompact.kernels.rope import Rope, apply_rotation
from kvcompact.models.probe import AttentionCall, ProbeError, compute_relative_error, flatten_tokens

# The shift is large enough to rotate the low-frequency channels and to exceed the position at which a scaling may
# start, and small enough for the float32 angles of transformers to be accurate to 0.002 radians.
POSITION_SHIFT = 40_009


@dataclass(frozen=True, eq=False)
class RopeLayout:
    """A layer's keys rotate as `rope` does, once their channels are in `channel_order`."""

    rope: Rope
    # None stands for the identity. Applied to both queries and keys, the permutation leaves the logits unchanged.
    channel_order: Tensor | None

    def reorder_channels(self, vectors: Tensor) -> Tensor:
        return vectors if self.channel_order is None else vectors.index_select(-1, self.channel_order)


def detect_rope_layouts(
    calls: Mapping[int, AttentionCall],
    shifted_calls: Sequence[AttentionCall],
    tables: Sequence[Tensor],
    tolerance: float,
) -> dict[int, RopeLayout | None]:
    """Return each layer's RopeLayout, or None if it has no RoPE. `shifted_calls` are POSITION_SHIFT positions later."""
    ropes = [Rope(table) for table in tables]
    head_dims = {call.keys.shape[-1] for call in calls.values()}
    candidates = {head_dim: list(_create_candidates(ropes, head_dim)) for head_dim in head_dims}
    cos_sin = {id(rope): rope.turn(torch.tensor(POSITION_SHIFT)) for rope in ropes}

    def measure_error(layout: RopeLayout | None, keys: Tensor, shifted_keys: Tensor) -> float:
        if layout is None:
            return compute_relative_error(keys, shifted_keys)
        rotated_keys = apply_rotation(layout.reorder_channels(keys), *cos_sin[id(layout.rope)])
        return compute_relative_error(rotated_keys, layout.reorder_channels(shifted_keys))

    rope_layouts = {}
    for (index, call), shifted_call in zip(calls.items(), shifted_calls, strict=True):
        keys = flatten_tokens(call.keys)
        shifted_keys = flatten_tokens(shifted_call.keys)
        errors = {layout: measure_error(layout, keys, shifted_keys) for layout in (None, *candidates[keys.shape[-1]])}
        rope_layouts[index] = min(errors, key=errors.__getitem__)
        if (error := errors[rope_layouts[index]]) > tolerance:
            raise ProbeError(
                f"the keys of layer {index} depend on the position other than by a known RoPE: "
                f"relative error {error:.2g} after a shift of {POSITION_SHIFT:,} positions exceeds {tolerance}"
            )
    return rope_layouts


def get_group_rope(
    rope_layouts: Mapping[int, RopeLayout | None], layers: Sequence[int]
) -> tuple[Rope | None, tuple[int, ...]]:
    """Return the RoPE that `layers` share, if any has one, and the indices within `layers` of those with none."""
    ropes = {id(layout.rope): layout.rope for layer in layers if (layout := rope_layouts[layer])}
    if len(ropes) > 1:
        raise ProbeError(f"layers {list(layers)} have the same window but {len(ropes)} RoPE tables; expected one")
    nope_layers = tuple(index for index, layer in enumerate(layers) if rope_layouts[layer] is None)
    return next(iter(ropes.values()), None), nope_layers


def _create_candidates(ropes: Sequence[Rope], head_dim: int) -> Iterator[RopeLayout]:
    """Yield each table with each layout: leading or trailing channels, split or interleaved pairs, either direction."""
    for rope in (rope for rope in ropes if 2 * rope.pairs <= head_dim):
        identity_order = torch.arange(head_dim, device=rope.frequencies.device)
        for start in sorted({0, head_dim - 2 * rope.pairs}):
            rotated, unrotated = identity_order.roll(-start).tensor_split([2 * rope.pairs])
            for pairs in (rotated.view(2, -1), rotated.view(-1, 2).T):
                for directed_pairs in (pairs, pairs.flip(0)):
                    order = torch.cat((directed_pairs.flatten(), unrotated))
                    yield RopeLayout(rope, None if order.equal(identity_order) else order)
