"""The Numba kernel for prefill attention. Each lane of a vector is one query of a query block.

A block holds the queries of one KV head, in token order. It attends to its request's raw pages, then to the compacted
ones. The operands of a product are 32-bit words: one float32, or two bfloat16 on a CPU with AVX-512 BF16.
"""

from functools import cache
from typing import Any

import numba
import numpy as np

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
from kvcompact.kernels.cpu.simd import (
    apply_softcap,
    compute_exp,
    elementwise_max,
    load_vector,
    multiply_add,
    pack_bfloat16,
    store_vector,
)
from kvcompact.settings import PAGE_SLOTS

# This is added to a logit once for each position by which its slot is outside the query's visible range.
MASK_PENALTY = -1e32


@cache
def compile_kernel(group_size: int, head_dim: int, itemsize: int, lanes: int, packing: int) -> Any:
    """Return the kernel, which takes the address of an ATTENTION_ARGS_DTYPE struct.

    `itemsize` is the size of a stored element in bytes, and `packing` is the number of elements in a word.
    """
    row_bytes = 4 * lanes
    num_words = head_dim // packing
    page_bytes = PAGE_SLOTS * head_dim * itemsize
    scratch_size = (3 * head_dim + PAGE_SLOTS + 2) * lanes + (2 * head_dim + 4) * PAGE_SLOTS + head_dim

    # This cannot be split into inner functions: Numba would remove their writes through pointers as dead code.
    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def attend_blocks(args_address: Any) -> None:
        args = numba.carray(args_address, 1, ATTENTION_ARGS_DTYPE)[0]
        segments = numba.carray(cast_pointer(args.segments, SEGMENT_DTYPE), args.num_segments)
        sliding_window = args.sliding_window
        softcap = f32(args.softcap)
        thread = get_thread_index()
        num_threads = get_num_threads()

        # These are addresses in `scratch`. The first four have one row of lanes per channel or per slot.
        scratch = np.zeros(scratch_size, np.float32)
        queries = -(-np.int64(scratch.ctypes.data) // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        rotated = queries + head_dim * row_bytes
        accumulators = rotated + head_dim * row_bytes
        weights = accumulators + head_dim * row_bytes
        query_offsets = weights + PAGE_SLOTS * row_bytes
        lane_buffer = query_offsets + row_bytes
        keys = lane_buffer + row_bytes
        values = keys + 4 * PAGE_SLOTS * head_dim
        query_buffer = values + 4 * PAGE_SLOTS * head_dim
        # This has a row of slot biases, followed for int8 slots by rows of key scales and value scales.
        page_params = cast_pointer(query_buffer + 4 * head_dim, np.float32)
        zeros = load_vector(lane_buffer, lanes, 4)

        task_index = -1
        for raw_index in range(args.num_segments):
            raw = segments[raw_index]
            num_blocks = 0 if raw.is_compacted else -(-raw.num_tokens * group_size // lanes)
            for task in range(args.num_kv_heads * num_blocks):
                task_index += 1
                if task_index % num_threads != thread:
                    continue
                kv_head = task % args.num_kv_heads
                table_row = args.first_head + kv_head
                first_query = task // args.num_kv_heads * lanes
                num_queries = min(lanes, raw.num_tokens * group_size - first_query)
                past_end = cast_pointer(raw.ends, np.int64)[table_row] - raw.num_tokens
                # These are the raw slots of the block's first and last tokens.
                min_slot = past_end + first_query // group_size
                max_slot = past_end + (first_query + num_queries - 1) // group_size
                for lane in range(lanes):
                    token, head = divmod(first_query + min(lane, num_queries - 1), group_size)
                    query_head = kv_head * group_size + head
                    offset = query_head * args.head_stride + (raw.first_token + token) * args.token_stride
                    store_vector(query_buffer, load_vector(args.queries + itemsize * offset, head_dim, itemsize))
                    cast_pointer(query_offsets, np.float32)[lane] = past_end + token - min_slot
                    for channel in range(head_dim):
                        element = cast_pointer(query_buffer, np.float32)[channel]
                        cast_pointer(queries, np.float32)[channel * lanes + lane] = element
                for channel in range(head_dim):
                    store_vector(accumulators + channel * row_bytes, zeros)
                row_max = zeros + MIN_LOGIT
                row_sum = zeros
                scale = f32(args.scale)

                for segment_index in range(raw_index, args.num_segments):
                    segment = segments[segment_index]
                    if segment_index > raw_index and not segment.is_compacted:
                        break
                    start = segment.start
                    end = cast_pointer(segment.ends, np.int64)[table_row]
                    is_int8 = segment.is_int8
                    segment_keys = segment.keys
                    segment_values = segment.values
                    if not segment.is_compacted:
                        start = max(start, min_slot + 1 - sliding_window) if sliding_window else start
                        end = max_slot + 1
                    for channel in range(head_dim):
                        row = load_vector(queries + channel * row_bytes, lanes, 4)
                        store_vector(rotated + channel * row_bytes, row)
                    for channel in range(args.rope_pairs if segment.rotation else 0):
                        partner = channel + args.rope_pairs
                        cos = cast_pointer(segment.rotation, np.float32)[channel]
                        sin = cast_pointer(segment.rotation, np.float32)[partner]
                        low = load_vector(rotated + channel * row_bytes, lanes, 4)
                        high = load_vector(rotated + partner * row_bytes, lanes, 4)
                        store_vector(rotated + channel * row_bytes, low * cos - high * sin)
                        store_vector(rotated + partner * row_bytes, high * cos + low * sin)
                    for word in range(num_words if packing == 2 else 0):
                        low = load_vector(rotated + word * row_bytes, lanes, 4)
                        high = load_vector(rotated + (word + num_words) * row_bytes, lanes, 4)
                        store_vector(rotated + word * row_bytes, pack_bfloat16(low, high))

                    table = cast_pointer(segment.table + 4 * table_row * segment.num_columns, np.int32)
                    last_column = (end - 1) // PAGE_SLOTS
                    # A tile is PAGE_SLOTS slots.
                    tiles_per_page = segment.slots_per_cell
                    end_tile = (last_column + 1) * tiles_per_page if end > start else 0
                    for tile in range(start // PAGE_SLOTS * tiles_per_page, end_tile):
                        column = tile // tiles_per_page if is_int8 else tile
                        tile_in_page = tile % tiles_per_page if is_int8 else 0
                        column_start = column * PAGE_SLOTS
                        next_page = table[min(column + 1, last_column)]
                        first_slot = (np.int64(table[column]) * tiles_per_page + tile_in_page) * PAGE_SLOTS
                        if is_int8:
                            num_visible = (end - column_start) * tiles_per_page - tile_in_page * PAGE_SLOTS
                            load_int8_params(page_params, segment.slot_params, first_slot, num_visible)
                        for slot in range(0 if is_int8 else PAGE_SLOTS):
                            bias = f32(0)
                            if args.has_bias and segment.is_compacted:
                                bias = cast_pointer(segment.slot_params, np.float32)[first_slot + slot]
                            page_params[slot] = bias if start <= column_start + slot < end else -np.inf
                        for line in range(0, 0 if itemsize == 4 else page_bytes, CACHE_LINE_BYTES):
                            prefetch_line(segment_keys + next_page * page_bytes + line)
                            prefetch_line(segment_values + next_page * page_bytes + line)

                        # Float32 pages are read in place, and others are converted to words.
                        is_in_place = itemsize == 4 and not is_int8
                        page_offset = 4 * first_slot * head_dim
                        key_words = cast_pointer(segment_keys + page_offset if is_in_place else keys, np.float32)
                        value_words = cast_pointer(segment_values + page_offset if is_in_place else values, np.float32)
                        # A key word pairs channels that are half a head apart, and a value word pairs adjacent slots.
                        for slot in range(0 if is_in_place else PAGE_SLOTS):
                            offset = (first_slot + slot) * head_dim
                            high_offset = offset + head_dim - num_words
                            if is_int8:
                                key_scale = page_params[PAGE_SLOTS + slot]
                                value_scale = page_params[2 * PAGE_SLOTS + slot]
                                low_key = load_vector(segment_keys + offset, num_words, 1) * key_scale
                                high_key = load_vector(segment_keys + high_offset, num_words, 1) * key_scale
                                value = load_vector(segment_values + offset, head_dim, 1) * value_scale
                            else:
                                low_key = load_vector(segment_keys + offset * itemsize, num_words, itemsize)
                                high_key = load_vector(segment_keys + high_offset * itemsize, num_words, itemsize)
                                value = load_vector(segment_values + offset * itemsize, head_dim, itemsize)
                            key = pack_bfloat16(low_key, high_key) if packing == 2 else low_key
                            store_vector(keys + 4 * slot * num_words, key)
                            value_address = values + 4 * (slot // packing) * head_dim
                            if slot % packing:
                                value = pack_bfloat16(load_vector(value_address, head_dim, 4), value)
                            store_vector(value_address, value)

                        for slot in range(0, PAGE_SLOTS, 4):
                            sum0 = sum1 = sum2 = sum3 = zeros
                            for word in range(num_words):
                                if itemsize == 4:  # A burst of prefetches for a whole page would stall the loop.
                                    line = next_page * page_bytes + 4 * (slot * head_dim + 4 * word)
                                    prefetch_line((segment_values if word & 2 else segment_keys) + line)
                                query = load_vector(rotated + word * row_bytes, lanes, 4)
                                sum0 = multiply_add(sum0, query, key_words[slot * num_words + word], packing)
                                sum1 = multiply_add(sum1, query, key_words[(slot + 1) * num_words + word], packing)
                                sum2 = multiply_add(sum2, query, key_words[(slot + 2) * num_words + word], packing)
                                sum3 = multiply_add(sum3, query, key_words[(slot + 3) * num_words + word], packing)
                            store_vector(weights + slot * row_bytes, sum0)
                            store_vector(weights + (slot + 1) * row_bytes, sum1)
                            store_vector(weights + (slot + 2) * row_bytes, sum2)
                            store_vector(weights + (slot + 3) * row_bytes, sum3)

                        needs_mask = not segment.is_compacted and (
                            column_start + PAGE_SLOTS > min_slot or 0 < sliding_window <= max_slot - column_start
                        )
                        old_max = row_max
                        for slot in range(PAGE_SLOTS):
                            logits = load_vector(weights + slot * row_bytes, lanes, 4) * scale
                            logits = (apply_softcap(logits, softcap) if softcap else logits) + page_params[slot]
                            if needs_mask:
                                distance = load_vector(query_offsets, lanes, 4) + f32(min_slot - column_start - slot)
                                window_penalty = MASK_PENALTY if sliding_window else 0
                                logits = logits + elementwise_max(distance * -1, 0) * MASK_PENALTY
                                logits = logits + elementwise_max(distance - (sliding_window - 1), 0) * window_penalty
                            store_vector(weights + slot * row_bytes, logits)
                            row_max = elementwise_max(row_max, logits)
                        decay = compute_exp(old_max - row_max)
                        row_sum = row_sum * decay
                        for slot in range(0, PAGE_SLOTS, packing):
                            weight = compute_exp(load_vector(weights + slot * row_bytes, lanes, 4) - row_max)
                            row_sum = row_sum + weight
                            if packing == 2:
                                next_logits = load_vector(weights + (slot + 1) * row_bytes, lanes, 4)
                                next_weight = compute_exp(next_logits - row_max)
                                row_sum = row_sum + next_weight
                                weight = pack_bfloat16(weight, next_weight)
                            store_vector(weights + slot * row_bytes, weight)

                        for channel in range(0, head_dim, 4):
                            rows = accumulators + channel * row_bytes
                            sum0 = load_vector(rows, lanes, 4) * decay
                            sum1 = load_vector(rows + row_bytes, lanes, 4) * decay
                            sum2 = load_vector(rows + 2 * row_bytes, lanes, 4) * decay
                            sum3 = load_vector(rows + 3 * row_bytes, lanes, 4) * decay
                            for word in range(PAGE_SLOTS // packing):
                                weight = load_vector(weights + word * packing * row_bytes, lanes, 4)
                                sum0 = multiply_add(sum0, weight, value_words[word * head_dim + channel], packing)
                                sum1 = multiply_add(sum1, weight, value_words[word * head_dim + channel + 1], packing)
                                sum2 = multiply_add(sum2, weight, value_words[word * head_dim + channel + 2], packing)
                                sum3 = multiply_add(sum3, weight, value_words[word * head_dim + channel + 3], packing)
                            store_vector(rows, sum0)
                            store_vector(rows + row_bytes, sum1)
                            store_vector(rows + 2 * row_bytes, sum2)
                            store_vector(rows + 3 * row_bytes, sum3)

                # A lane can be read only through memory, and the query offsets are no longer needed.
                store_vector(query_offsets, row_max)
                store_vector(lane_buffer, row_sum)
                for lane in range(num_queries):
                    token, head = divmod(first_query + lane, group_size)
                    output_row = ((raw.first_token + token) * args.num_kv_heads + kv_head) * group_size + head
                    lane_max = cast_pointer(query_offsets, np.float32)[lane]
                    lane_sum = cast_pointer(lane_buffer, np.float32)[lane]
                    cast_pointer(args.lse, np.float32)[output_row] = lane_max + np.log(lane_sum)
                    for channel in range(head_dim):
                        element = cast_pointer(accumulators, np.float32)[channel * lanes + lane]
                        cast_pointer(args.output, np.float32)[output_row * head_dim + channel] = element / lane_sum
        scratch[0] = 0  # This keeps `scratch` alive: Numba frees an array after the last use of its name.

    return attend_blocks
