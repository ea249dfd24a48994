"""Parses and serializes llama.cpp's state of one sequence, with keys and values in float16.

The format is private, and its header has changed between versions. It is therefore inferred from a state that llama.cpp
wrote, and accepted only if that state round-trips byte for byte.
"""

import struct
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcompact.errors import ModelError

VERSION_HINT = "llama-cpp-python 0.3.38 is known to work."
FLOAT16 = 1  # The id of the type in ggml.
# A cell consists of its position, its number of sequences and its sequence id.
_CELL_BYTES = 12
_MAX_HEADER_BYTES = 32
# The size of the type and the dimensions that precede the keys, or the values, of a layer.
_LAYER_HEADER_BYTES = 12


@dataclass(frozen=True)
class StateFormat:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    header: bytes  # Precedes the cell count.
    kv_header: bytes  # Precedes the keys: a flag for transposed values, the layer count, and zeros.

    @classmethod
    def infer_format(
        cls, state: bytes, num_tokens: int, num_layers: int, num_kv_heads: int, head_dim: int
    ) -> "StateFormat":
        """Infer the format from `state`, which holds `num_tokens` tokens."""
        cells = _serialize_cells(num_tokens)
        if (cells_start := state.find(cells, 0, _MAX_HEADER_BYTES + len(cells))) >= 0:
            cells_end = cells_start + len(cells)
            for header_size in range(8, _MAX_HEADER_BYTES, 4):
                kv_header = state[cells_end : cells_end + header_size]
                candidate = cls(num_layers, num_kv_heads, head_dim, state[:cells_start], kv_header)
                if (
                    kv_header[1:] == struct.pack("<II", 0, num_layers).ljust(header_size, b"\0")[1:]
                    and candidate._get_state_bytes(num_tokens) == len(state)
                    and candidate.serialize_kv(candidate.parse_state(state)) == state
                ):
                    return candidate
        raise ModelError(f"cannot use the cache of llama.cpp: the format of its state is unknown. {VERSION_HINT}")

    def parse_state(self, state: bytes) -> Tensor:
        """Return the keys and values, with the shape [2, layers, kv_heads, slots, head_dim]."""
        (num_slots,) = struct.unpack_from("<I", state, len(self.header))
        offset = len(self.header) + 4 + num_slots * _CELL_BYTES + len(self.kv_header)
        layer_rows = np.frombuffer(state, np.float16, offset=offset).reshape(2, self.num_layers, -1)
        keys, values = torch.from_numpy(layer_rows[..., _LAYER_HEADER_BYTES // layer_rows.itemsize :].copy())
        if self._values_transposed:
            values = values.view(self.num_layers, -1, num_slots).mT.flatten(1)
        kv = torch.stack((keys, values)).view(2, self.num_layers, num_slots, self.num_kv_heads, self.head_dim)
        return kv.transpose(2, 3)

    def serialize_kv(self, kv: Tensor) -> bytes:
        row_width = self.num_kv_heads * self.head_dim
        keys, values = kv.transpose(2, 3).flatten(3).half()
        key_header = struct.pack("<iQ", FLOAT16, 2 * row_width)
        value_header = key_header
        if self._values_transposed:
            value_header = struct.pack("<iII", FLOAT16, 2, row_width)
            values = values.mT
        parts = [self.header, _serialize_cells(kv.shape[3]), self.kv_header]
        for layer_header, layers in ((key_header, keys), (value_header, values)):
            for layer in layers:
                parts += layer_header, layer.numpy().tobytes()
        return b"".join(parts)

    @property
    def _values_transposed(self) -> bool:
        return bool(self.kv_header[0])

    def _get_state_bytes(self, num_slots: int) -> int:
        kv_bytes = 2 * self.num_layers * (_LAYER_HEADER_BYTES + 2 * num_slots * self.num_kv_heads * self.head_dim)
        return len(self.header) + len(_serialize_cells(num_slots)) + len(self.kv_header) + kv_bytes


def _serialize_cells(num_cells: int) -> bytes:
    cells = np.column_stack((np.arange(num_cells), np.ones(num_cells), np.zeros(num_cells))).astype("<i4")
    return struct.pack("<I", num_cells) + cells.tobytes()
