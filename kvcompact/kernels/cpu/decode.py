"""The Numba kernels for decode attention, which read each page once and in place.

A work item is one KV head of one segment. The pages of all items are divided equally among the threads, and each thread
writes a partial result for every item that it processes. A second kernel merges the partial results.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from kvcompact.kernels.cpu.capabilities import CACHE_LINE_BYTES
from kvcompact.kernels.cpu.intrinsics import (
    JIT_OPTIONS,
    cast_pointer,
    f32,
    get_num_threads,
    get_thread_index,
    prefetch_line,
)
from kvcompact.kernels.cpu.kernel_args import ATTENTION_ARGS_DTYPE, MIN_LOGIT, SEGMENT_DTYPE, load_int8_params
from kvcompact.kernels.cpu.simd import apply_softcap, compute_exp, load_vector, reduce_max, reduce_sum, store_vector
from kvcompact.settings import PAGE_SLOTS

# The size of a scratch row, which has one float32 per slot of a page.
ROW_BYTES = 4 * PAGE_SLOTS
PREFETCH_PAGES = 2


@register_jitable(**JIT_OPTIONS)
def _count_item_pages(args: Any, segments: Any, item: int) -> Any:
    segment = segments[item // args.num_kv_heads]
    end = cast_pointer(segment.ends, np.int64)[args.first_head + item % args.num_kv_heads]
    return -(-end // PAGE_SLOTS) - segment.start // PAGE_SLOTS if end > segment.start else 0


@register_jitable(**JIT_OPTIONS)
def _compute_page_offsets(args: Any, segments: Any) -> Any:
    """Return the cumulative page counts of the work items, starting with 0."""
    offsets = np.empty(args.num_segments * args.num_kv_heads + 1, np.int64)
    offsets[0] = 0
    for item in range(len(offsets) - 1):
        offsets[item + 1] = offsets[item] + _count_item_pages(args, segments, item)
    return offsets


@register_jitable(**JIT_OPTIONS)
def _get_thread_pages(offsets: Any, item: int, thread: int, num_threads: int) -> Any:
    """Return the start and end, possibly in reverse order, of the pages of `item` that `thread` processes."""
    start = max(offsets[-1] * thread // num_threads, offsets[item])
    end = min(offsets[-1] * (thread + 1) // num_threads, offsets[item + 1])
    return start - offsets[item], end - offsets[item]


@register_jitable(**JIT_OPTIONS)
def _get_partial(args: Any, index: int, head_dim: int) -> Any:
    """Return partial result `index`: one query's weighted sum of values, its maximum logit and its sum of weights."""
    return numba.carray(cast_pointer(args.partials + 4 * index * (head_dim + 2), np.float32), head_dim + 2)


@cache
def compile_kernels(group_size: int, head_dim: int, itemsize: int) -> Any:
    """Return the attention and merge kernels, which take the address of an ATTENTION_ARGS_DTYPE struct.

    `itemsize` is 2 for bfloat16 and 4 for float32.
    """
    head_bytes = 4 * head_dim

    # This cannot be split into inner functions: Numba would remove their writes through pointers as dead code.
    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def attend_pages(args_address: Any) -> None:
        args = numba.carray(args_address, 1, ATTENTION_ARGS_DTYPE)[0]
        segments = numba.carray(cast_pointer(args.segments, SEGMENT_DTYPE), args.num_segments)
        page_offsets = _compute_page_offsets(args, segments)
        thread = get_thread_index()
        num_threads = get_num_threads()
        args.num_threads = num_threads
        softcap = f32(args.softcap)

        # These are addresses in `scratch`. The first four have one row per query head of the group.
        scratch = np.zeros(2 * group_size * (head_dim + PAGE_SLOTS) + group_size + 4 * PAGE_SLOTS, np.float32)
        queries = -(-np.int64(scratch.ctypes.data) // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        accumulators = queries + group_size * head_bytes
        weights = accumulators + group_size * head_bytes
        weight_sums = weights + group_size * ROW_BYTES
        # This has a row of slot biases, followed for int8 slots by rows of key scales and value scales.
        page_params = weight_sums + group_size * ROW_BYTES
        max_logits = cast_pointer(page_params + 3 * ROW_BYTES, np.float32)
        weights_pointer = cast_pointer(weights, np.float32)
        page_params_pointer = cast_pointer(page_params, np.float32)
        zeros = load_vector(page_params, PAGE_SLOTS, 4)

        for item in range(len(page_offsets) - 1):
            start_page, end_page = _get_thread_pages(page_offsets, item, thread, num_threads)
            if start_page >= end_page:
                continue
            segment = segments[item // args.num_kv_heads]
            kv_head = item % args.num_kv_heads
            start = segment.start
            end = cast_pointer(segment.ends, np.int64)[args.first_head + kv_head]
            is_int8 = segment.is_int8
            slots_per_cell = segment.slots_per_cell
            keys = segment.keys
            values = segment.values
            bias_pool = segment.slot_params if args.has_bias else 0
            table = cast_pointer(segment.table + 4 * (args.first_head + kv_head) * segment.num_columns, np.int32)
            rotation = cast_pointer(segment.rotation, np.float32)
            scratch[:] = 0
            for head in range(group_size):
                offset = (kv_head * group_size + head) * args.head_stride + segment.first_token * args.token_stride
                scaled_query = load_vector(args.queries + itemsize * offset, head_dim, itemsize) * args.scale
                store_vector(queries + head * head_bytes, scaled_query)
                max_logits[head] = MIN_LOGIT
                query = cast_pointer(queries + head * head_bytes, np.float32)
                for channel in range(args.rope_pairs if segment.rotation else 0):
                    low = query[channel]
                    high = query[channel + args.rope_pairs]
                    cos = rotation[channel]
                    sin = rotation[channel + args.rope_pairs]
                    query[channel] = low * cos - high * sin
                    query[channel + args.rope_pairs] = high * cos + low * sin

            end_column = end_page + start // PAGE_SLOTS
            for column in range(start_page + start // PAGE_SLOTS, end_column):
                column_start = column * PAGE_SLOTS
                first_cell = np.int64(table[column]) * PAGE_SLOTS
                prefetch_cell = np.int64(table[min(column + PREFETCH_PAGES, end_column - 1)]) * PAGE_SLOTS
                # An int8 page holds `slots_per_cell` tiles of PAGE_SLOTS slots.
                for tile_start in range(0, slots_per_cell * PAGE_SLOTS, PAGE_SLOTS):
                    bias = zeros
                    first_slot = first_cell * slots_per_cell + tile_start
                    if is_int8:
                        num_visible = (end - column_start) * slots_per_cell - tile_start
                        load_int8_params(page_params_pointer, segment.slot_params, first_slot, num_visible)
                        bias = load_vector(page_params, PAGE_SLOTS, 4)
                    elif bias_pool and segment.is_compacted:
                        prefetch_line(bias_pool + 4 * prefetch_cell)
                        bias = load_vector(bias_pool + 4 * first_cell, PAGE_SLOTS, 4)
                    if not is_int8 and (column_start < start or column_start + PAGE_SLOTS > end):
                        for slot in range(PAGE_SLOTS):
                            page_params_pointer[slot] = 0 if start <= column_start + slot < end else -np.inf
                        bias = bias + load_vector(page_params, PAGE_SLOTS, 4)

                    for slot in range(PAGE_SLOTS):
                        for line in range(0, head_dim * itemsize, CACHE_LINE_BYTES):
                            prefetch_line(keys + (prefetch_cell + slot) * head_dim * itemsize + line)
                            prefetch_line(values + (prefetch_cell + slot) * head_dim * itemsize + line)
                        offset = (first_slot + slot) * head_dim
                        if is_int8:
                            key = load_vector(keys + offset, head_dim, 1)
                        else:
                            key = load_vector(keys + offset * itemsize, head_dim, itemsize)
                        for head in range(group_size):
                            product = key * load_vector(queries + head * head_bytes, head_dim, 4)
                            weights_pointer[head * PAGE_SLOTS + slot] = reduce_sum(product)

                    for head in range(group_size):
                        logits = load_vector(weights + head * ROW_BYTES, PAGE_SLOTS, 4)
                        if is_int8:
                            logits = logits * load_vector(page_params + ROW_BYTES, PAGE_SLOTS, 4)
                        logits = (apply_softcap(logits, softcap) if softcap else logits) + bias
                        weight_sum = load_vector(weight_sums + head * ROW_BYTES, PAGE_SLOTS, 4)
                        tile_max = reduce_max(logits)
                        if tile_max > max_logits[head]:
                            decay = np.exp(max(max_logits[head] - tile_max, f32(-60)))
                            max_logits[head] = tile_max
                            weight_sum = weight_sum * decay
                            accumulator = load_vector(accumulators + head * head_bytes, head_dim, 4)
                            store_vector(accumulators + head * head_bytes, accumulator * decay)
                        tile_weights = compute_exp(logits - max_logits[head])
                        store_vector(weight_sums + head * ROW_BYTES, weight_sum + tile_weights)
                        if is_int8:
                            tile_weights = tile_weights * load_vector(page_params + 2 * ROW_BYTES, PAGE_SLOTS, 4)
                        store_vector(weights + head * ROW_BYTES, tile_weights)

                    for head in range(group_size):
                        accumulator = load_vector(accumulators + head * head_bytes, head_dim, 4)
                        for slot in range(PAGE_SLOTS):
                            offset = (first_slot + slot) * head_dim
                            if is_int8:
                                value = load_vector(values + offset, head_dim, 1)
                            else:
                                value = load_vector(values + offset * itemsize, head_dim, itemsize)
                            accumulator = accumulator + value * weights_pointer[head * PAGE_SLOTS + slot]
                        store_vector(accumulators + head * head_bytes, accumulator)

            for head in range(group_size):
                partial = _get_partial(args, (item + thread) * group_size + head, head_dim)
                store_vector(partial.ctypes.data, load_vector(accumulators + head * head_bytes, head_dim, 4))
                partial[head_dim] = max_logits[head]
                partial[head_dim + 1] = reduce_sum(load_vector(weight_sums + head * ROW_BYTES, PAGE_SLOTS, 4))
        scratch[0] = 0  # This keeps `scratch` alive: Numba frees an array after the last use of its name.

    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def merge_partials(args_address: Any) -> None:
        args = numba.carray(args_address, 1, ATTENTION_ARGS_DTYPE)[0]
        segments = numba.carray(cast_pointer(args.segments, SEGMENT_DTYPE), args.num_segments)
        page_offsets = _compute_page_offsets(args, segments)
        output = cast_pointer(args.output, np.float32)
        lse = cast_pointer(args.lse, np.float32)
        num_query_heads = args.num_kv_heads * group_size
        for index in range(args.num_segments):
            first_row = segments[index].first_token * num_query_heads
            for row in range(first_row, first_row + num_query_heads):
                lse[row] = MIN_LOGIT
                for channel in range(head_dim):
                    output[row * head_dim + channel] = 0
        for item in range(len(page_offsets) - 1):
            token = segments[item // args.num_kv_heads].first_token
            for thread in range(args.num_threads):
                start_page, end_page = _get_thread_pages(page_offsets, item, thread, args.num_threads)
                for head in range(group_size if start_page < end_page else 0):
                    row = (token * args.num_kv_heads + item % args.num_kv_heads) * group_size + head
                    partial = _get_partial(args, (item + thread) * group_size + head, head_dim)
                    old_lse = lse[row]
                    max_logit = partial[head_dim]
                    new_lse = np.logaddexp(old_lse, max_logit + np.log(partial[head_dim + 1]))
                    lse[row] = new_lse
                    decay = np.exp(old_lse - new_lse)
                    weight = np.exp(max_logit - new_lse)
                    for channel in range(head_dim):
                        offset = row * head_dim + channel
                        output[offset] = output[offset] * decay + partial[channel] * weight

    return attend_pages, merge_partials
