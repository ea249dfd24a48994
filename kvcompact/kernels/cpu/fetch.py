"""Exact attention to the offloaded tokens that a query has selected, for the retrieval and sparse prefill kernels."""

from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from kvcompact.kernels.cpu.capabilities import CACHE_LINE_BYTES
from kvcompact.kernels.cpu.intrinsics import JIT_OPTIONS, cast_pointer, decode_float16, f32, prefetch_line
from kvcompact.kernels.cpu.kernel_args import list_fields
from kvcompact.kernels.cpu.simd import apply_softcap, compute_exp, load_vector, reduce_max, reduce_sum, store_vector
from kvcompact.kernels.int8 import INT8_MAX
from kvcompact.settings import PAGE_SLOTS

# The query tokens of one item. `table` and `sketch_ids` are the addresses of the int32 arrays of an `OffloadedSegment`.
QUERY_DTYPE = np.dtype(list_fields("first_token num_tokens table num_columns sketch_ids num_blocks"))
# The fields up to `softcap` change with the layer. `fetch_counts` has one int64 for each thread. Only sparse prefill
# uses `kv_head` and `quantized_keys`.
RETRIEVAL_ARGS_DTYPE = np.dtype(
    list_fields("queries head_stride token_stride first_head")
    + list_fields("scale softcap log_threshold", np.float64)
    + list_fields("keys values slot_params codes scales means factors projection num_heads num_kv_heads")
    + list_fields("output lse query_records num_records max_blocks fetch_counts kv_head quantized_keys")
)
# The number of fetched tokens in one step of the online softmax.
FETCH_BATCH = 16


@register_jitable(**JIT_OPTIONS)
def allocate_buffers(sizes: Any) -> Any:
    """Return an array that must be kept alive, and the aligned addresses in it of buffers of `sizes` bytes."""
    scratch = np.empty(sizes.sum() + len(sizes) * CACHE_LINE_BYTES, np.uint8)
    addresses = np.empty(len(sizes), np.int64)
    end = np.int64(scratch.ctypes.data)
    for index in range(len(sizes)):
        addresses[index] = -(-end // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        end = addresses[index] + sizes[index]
    return scratch, addresses


@register_jitable(forceinline=True, **JIT_OPTIONS)
def load_int8_scale(slot_params: int, slot: int, index: int) -> Any:
    """Return the multiplier of the key of `slot` if `index` is 0, and of its value if `index` is 1."""
    return decode_float16(cast_pointer(slot_params + 6 * slot, np.uint16)[index]) * f32(1 / INT8_MAX)


def attend_fetched(
    args: Any, tokens: Any, state: Any, first_row: int, group_size: int, head_dim: int, host_itemsize: int
) -> None:
    """Add `tokens` to the softmax `state` of one query token's heads, and store the result from output row `first_row`.

    `tokens` is the page table, the address of int32 token indices, which is overwritten, and their count. `state` is
    the addresses of the heads' scaled queries, accumulators, reference logits and sums of weights, and of scratch space
    for `group_size * FETCH_BATCH` floats. The last three parameters are constants.
    """
    raise NotImplementedError("attend_fetched can be called from compiled code only")


@overload(attend_fetched, prefer_literal=True, strict=False, jit_options=JIT_OPTIONS)
def _specialize_attend_fetched(_args: Any, _tokens: Any, _state: Any, _first_row: Any, *constants: Any) -> Any:
    num_heads, num_channels, element_bytes = (constant.literal_value for constant in constants)
    head_bytes = 4 * num_channels
    slot_bytes = num_channels * element_bytes

    def attend_tokens(
        args: Any, tokens: Any, state: Any, first_row: int, _group_size: int, _head_dim: int, _host_itemsize: int
    ) -> None:
        table, indices, count = tokens
        queries, accumulators, maxima, sums, weights = state
        max_logits = cast_pointer(maxima, np.float32)
        weight_sums = cast_pointer(sums, np.float32)
        weight_values = cast_pointer(weights, np.float32)
        keys = args.keys
        values = args.values
        slots = cast_pointer(indices, np.uint32)
        for position in range(count):
            slots[position] = table[slots[position] // PAGE_SLOTS] * PAGE_SLOTS + slots[position] % PAGE_SLOTS
        for start in range(0, count, FETCH_BATCH):
            batch_size = min(FETCH_BATCH, count - start)
            for position in range(batch_size):
                next_offset = np.int64(slots[min(start + position + FETCH_BATCH, count - 1)]) * slot_bytes
                for line in range(0, slot_bytes, CACHE_LINE_BYTES):
                    prefetch_line(keys + next_offset + line)
                    prefetch_line(values + next_offset + line)
                slot = np.int64(slots[start + position])
                key = load_vector(keys + slot * slot_bytes, num_channels, element_bytes)
                if element_bytes == 1:
                    key = key * load_int8_scale(args.slot_params, slot, 0)
                for head in range(num_heads):
                    query = load_vector(queries + head * head_bytes, num_channels, 4)
                    weight_values[head * FETCH_BATCH + position] = reduce_sum(key * query)
            for head in range(num_heads):
                head_weights = weights + 4 * head * FETCH_BATCH
                if args.softcap:
                    store_vector(head_weights, apply_softcap(load_vector(head_weights, FETCH_BATCH, 4), args.softcap))
                for position in range(batch_size, FETCH_BATCH):
                    weight_values[head * FETCH_BATCH + position] = -np.inf
                logits = load_vector(head_weights, FETCH_BATCH, 4)
                maximum = reduce_max(logits)
                if maximum > max_logits[head]:
                    decay = np.exp(max(max_logits[head] - maximum, f32(-60)))
                    max_logits[head] = maximum
                    weight_sums[head] *= decay
                    accumulator = load_vector(accumulators + head * head_bytes, num_channels, 4)
                    store_vector(accumulators + head * head_bytes, accumulator * decay)
                exponentials = compute_exp(logits - max_logits[head])
                weight_sums[head] += reduce_sum(exponentials)
                store_vector(head_weights, exponentials)
            for head in range(num_heads):
                accumulator = load_vector(accumulators + head * head_bytes, num_channels, 4)
                for position in range(batch_size):
                    slot = np.int64(slots[start + position])
                    weight = weight_values[head * FETCH_BATCH + position]
                    if element_bytes == 1:
                        weight *= load_int8_scale(args.slot_params, slot, 1)
                    value = load_vector(values + slot * slot_bytes, num_channels, element_bytes)
                    accumulator = accumulator + value * weight
                store_vector(accumulators + head * head_bytes, accumulator)
        for head in range(num_heads):
            accumulator = load_vector(accumulators + head * head_bytes, num_channels, 4)
            store_vector(args.output + (first_row + head) * head_bytes, accumulator / weight_sums[head])
            cast_pointer(args.lse, np.float32)[first_row + head] = max_logits[head] + np.log(weight_sums[head])

    return attend_tokens
