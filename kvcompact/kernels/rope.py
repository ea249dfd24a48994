"""Rotary position embedding (RoPE): shifts keys and queries from one position to another."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    """Channel i pairs with channel i + pairs; channels past 2 * pairs are not rotated (partial rotary)."""

    frequencies: Tensor  # [pairs], float64, radians per position

    @property
    def pairs(self) -> int:
        return len(self.frequencies)

    def turn(self, distance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines, [*distance.shape, pairs], of a shift by `distance`, which may be fractional."""
        # The angles are float64, because at position 100,000 a float32 angle has an error of up to 0.004 radians.
        angles = distance.to(self.frequencies)[..., None] * self.frequencies
        return angles.cos().float(), angles.sin().float()

    def move(self, vectors: Tensor, distance: Tensor) -> Tensor:
        """Return `vectors`, [..., head_dim], rotated forward by `distance` positions."""
        return apply_rotation(vectors, *self.turn(distance))

    def get_layer_rope(self, layer: int) -> "Rope":
        """Return the RoPE of one layer, for vectors of any shape."""
        return self


@dataclass(frozen=True)
class LayeredRope(Rope):
    """The RoPE of a group of layers in which some have none. `move` leaves the vectors of those layers unchanged."""

    num_layers: int
    nope_layers: tuple[int, ...]

    @cached_property
    def _has_rope(self) -> Tensor:
        flags = [layer not in self.nope_layers for layer in range(self.num_layers)]
        return torch.tensor(flags, device=self.frequencies.device)

    def turn(self, distance: Tensor) -> tuple[Tensor, Tensor]:
        raise ValueError(f"layers {self.nope_layers} have no RoPE: call rope.get_layer_rope(layer).turn")

    def move(self, vectors: Tensor, distance: Tensor) -> Tensor:
        """Rotate `vectors`, [layers, kv_heads, tokens, head_dim]. No other shape identifies a vector's layer."""
        if vectors.dim() != 4 or len(vectors) != self.num_layers:
            raise ValueError(
                f"layers {self.nope_layers} have no RoPE, so rope.move needs [{self.num_layers}, kv_heads, tokens, "
                f"head_dim], not {list(vectors.shape)}: pass all layers, or call rope.get_layer_rope(layer).move"
            )
        return torch.where(self._has_rope.view(-1, 1, 1, 1), apply_rotation(vectors, *super().turn(distance)), vectors)

    def get_layer_rope(self, layer: int) -> Rope:
        has_rope = range(self.num_layers)[layer] not in self.nope_layers
        return Rope(self.frequencies if has_rope else torch.zeros_like(self.frequencies))


def apply_rotation(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the result of `Rope.turn`, computing in float32 and keeping the dtype."""
    pairs = cos.shape[-1]
    low, high, unrotated = vectors.tensor_split((pairs, 2 * pairs), -1)
    rotated_low = torch.addcmul(low * cos, high, sin, value=-1)
    rotated_high = torch.addcmul(high * cos, low, sin)
    return torch.cat((rotated_low, rotated_high, unrotated), -1).to(vectors.dtype)
