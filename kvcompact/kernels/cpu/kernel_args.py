"""The argument structs of the Numba attention kernels. Arrays and tensors are passed as addresses."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from kvcompact.kernels.cpu.intrinsics import JIT_OPTIONS, cast_pointer, decode_float16, f32
from kvcompact.kernels.int8 import BIAS_INDEX, INT8_MAX
from kvcompact.settings import PAGE_SLOTS


def list_fields(names: str, dtype: type = np.int64) -> list[tuple[str, type]]:
    return [(name, dtype) for name in names.split()]


# One `SegmentDescriptor`. `rotation` is the address of the cosines and sines to apply to the queries, or 0 for none.
SEGMENT_DTYPE = np.dtype(
    list_fields("table num_columns start ends first_token num_tokens rotation is_compacted is_int8")
    + list_fields("keys values slot_params slots_per_cell")
)
# The fields up to `softcap` change with the layer. The decode kernel writes `num_threads`, for the merge kernel.
ATTENTION_ARGS_DTYPE = np.dtype(
    list_fields("queries head_stride token_stride first_head")
    + list_fields("scale softcap", np.float64)
    + list_fields("has_bias num_kv_heads rope_pairs sliding_window output lse")
    + list_fields("segments num_segments partials num_threads")
)
# The initial running maximum. With -inf, a fully masked page would give NaN.
MIN_LOGIT = f32(-1e30)


@register_jitable(**JIT_OPTIONS)
def load_int8_params(destination: Any, slot_params: int, first_slot: int, num_visible: int) -> None:
    """Fill three rows of `destination` with the biases, key scales and value scales of PAGE_SLOTS int8 slots.

    The slots after the first `num_visible` get a bias of -inf.
    """
    params = cast_pointer(slot_params + 6 * first_slot, np.uint16)
    for slot in range(PAGE_SLOTS):
        destination[slot] = decode_float16(params[3 * slot + BIAS_INDEX]) if slot < num_visible else -np.inf
        destination[PAGE_SLOTS + slot] = decode_float16(params[3 * slot]) * f32(1 / INT8_MAX)
        destination[2 * PAGE_SLOTS + slot] = decode_float16(params[3 * slot + 1]) * f32(1 / INT8_MAX)
