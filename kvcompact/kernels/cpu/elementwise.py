"""Single-pass RMS normalization and RoPE. In bfloat16, intermediate results are rounded as in transformers."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from kvcompact.kernels.cpu.intrinsics import JIT_OPTIONS, cast_pointer, f32, u32


@register_jitable(forceinline=True, **JIT_OPTIONS)
def _round_element(value: Any, itemsize: int) -> Any:
    """Round `value` to bfloat16 if `itemsize` is 2, to nearest with ties to even."""
    if itemsize == 4:
        return f32(value)
    bits = f32(value).view(np.uint32)
    return u32(u32(bits + u32(0x7FFF) + (bits >> 16 & 1)) & u32(0xFFFF0000)).view(np.float32)


@register_jitable(forceinline=True, **JIT_OPTIONS)
def _load_element(address: int, index: int, itemsize: int) -> Any:
    if itemsize == 4:
        return cast_pointer(address, np.float32)[index]
    return u32(u32(cast_pointer(address, np.uint16)[index]) << 16).view(np.float32)


@register_jitable(forceinline=True, **JIT_OPTIONS)
def _store_element(address: int, index: int, itemsize: int, value: Any) -> None:
    if itemsize == 4:
        cast_pointer(address, np.float32)[index] = value
    else:
        cast_pointer(address, np.uint16)[index] = f32(_round_element(value, 2)).view(np.uint32) >> 16


@cache
def compile_rms_norm(itemsize: int) -> Any:
    """Return the kernel of `rms_norm`, which takes addresses."""

    @numba.njit(cache=True, nogil=True, **JIT_OPTIONS)
    def normalize_rows(inputs: int, weight: int, outputs: int, num_rows: int, size: int, epsilon: float) -> None:
        for row in range(num_rows):
            input_row = inputs + itemsize * row * size
            output_row = outputs + itemsize * row * size
            sum_of_squares = f32(0)
            for index in range(size):
                element = _load_element(input_row, index, itemsize)
                sum_of_squares += element * element
            scale = f32(1) / np.sqrt(sum_of_squares / f32(size) + f32(epsilon))
            for index in range(size):
                normalized = _round_element(_load_element(input_row, index, itemsize) * scale, itemsize)
                _store_element(output_row, index, itemsize, normalized * _load_element(weight, index, itemsize))

    return normalize_rows


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalize the last dimension of `rows`, and scale it by `weight`. Both must be bfloat16, or both float32."""
    rows = rows.contiguous()
    size = rows.shape[-1]
    output = torch.empty_like(rows)
    kernel = compile_rms_norm(rows.itemsize)
    kernel(rows.data_ptr(), weight.data_ptr(), output.data_ptr(), rows.numel() // size, size, epsilon)
    return output


@cache
def compile_rope(itemsize: int) -> Any:
    """Return the kernel of `apply_rope_in_place`, which takes addresses, and strides in elements."""

    @numba.njit(cache=True, nogil=True, **JIT_OPTIONS)
    def rotate_vectors(
        vectors: int, num_heads: int, num_tokens: int, dim: int, head_stride: int, token_stride: int, cos: int, sin: int
    ) -> None:
        for token in range(num_tokens):
            cos_row = cos + itemsize * token * dim
            sin_row = sin + itemsize * token * dim
            for head in range(num_heads):
                low_half = vectors + itemsize * (head * head_stride + token * token_stride)
                high_half = low_half + itemsize * (dim // 2)
                for index in range(dim // 2):
                    low = _load_element(low_half, index, itemsize)
                    high = _load_element(high_half, index, itemsize)
                    cosine = _load_element(cos_row, index, itemsize)
                    sine = _load_element(sin_row, index, itemsize)
                    new_low = _round_element(low * cosine, itemsize) - _round_element(high * sine, itemsize)
                    new_high = _round_element(high * cosine, itemsize) + _round_element(low * sine, itemsize)
                    _store_element(low_half, index, itemsize, new_low)
                    _store_element(high_half, index, itemsize, new_high)

    return rotate_vectors


def apply_rope_in_place(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `queries` and `keys`, [1, heads, tokens, dim], by the contiguous `cos` and `sin`, [1, tokens, dim]."""
    kernel = compile_rope(queries.itemsize)
    for vectors in (queries, keys):
        kernel(vectors.data_ptr(), *vectors.shape[1:], *vectors.stride()[1:3], cos.data_ptr(), sin.data_ptr())
    return queries, keys
