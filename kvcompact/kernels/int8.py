"""Symmetric int8 quantization of compacted slots.

A cell, the storage of one raw slot, holds as many int8 slots as the pool's dtype has bytes. Each slot also has three
float16 parameters: the maximum magnitude of its key, that of its value, and its logit bias.
"""

import torch
from torch import Tensor

INT8_MAX = 127
BIAS_INDEX = 2


def quantize_slots(
    keys: Tensor, values: Tensor, bias: Tensor, slot_indices: Tensor, num_slots: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `num_slots` rows of int8 keys, int8 values and parameters, with the inputs at rows `slot_indices`.

    The other rows are zero, with a bias of -inf.
    """
    params = keys.new_zeros(num_slots, 3, dtype=torch.float16)
    params[:, BIAS_INDEX].fill_(-torch.inf)
    params[slot_indices, BIAS_INDEX] = bias.half()

    def quantize_vectors(vectors: Tensor, param_index: int) -> Tensor:
        magnitudes = vectors.abs().amax(-1).clamp(1e-4, torch.finfo(torch.float16).max).half()
        params[slot_indices, param_index] = magnitudes
        scaled = vectors * (INT8_MAX / magnitudes.float())[:, None]
        quantized = vectors.new_zeros(num_slots, vectors.shape[-1], dtype=torch.int8)
        quantized[slot_indices] = scaled.round().clamp(-INT8_MAX, INT8_MAX).to(torch.int8)
        return quantized

    return quantize_vectors(keys, 0), quantize_vectors(values, 1), params


def dequantize_cells(keys: Tensor, values: Tensor, params: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the keys, values and biases of the slots in cells `keys` and `values`, [..., cells, head_dim]."""
    params = params.flatten(-3, -2).float()
    dtype = keys.dtype if keys.is_floating_point() else torch.float32

    def dequantize_vectors(cells: Tensor, param_index: int) -> Tensor:
        quantized = cells.view(torch.int8).view(*params.shape[:-1], -1)
        return (quantized * (params[..., param_index, None] / INT8_MAX)).to(dtype)

    return dequantize_vectors(keys, 0), dequantize_vectors(values, 1), params[..., BIAS_INDEX]
