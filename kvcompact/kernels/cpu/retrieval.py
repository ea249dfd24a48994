"""The Numba kernel for retrieval attention: it scans the sketches, and reads only the selected tokens' KV.

A work item is one KV head of a few consecutive query tokens of a request. Its state starts from the output over the
tokens on the device, which the kernel updates in place. The item's queries are the lanes of a vector, so one table
lookup per part of a code scores a key for all of them. A tile is the lanes of up to four consecutive keys.

The threshold is relative to the total weight, which is known only after the scan. The scan therefore compares with the
total so far, and saves only the tiles that pass, as candidates.
"""

from functools import cache, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.kernels.cpu.capabilities import CACHE_LINE_BYTES
from kvcompact.kernels.cpu.fetch import FETCH_BATCH, QUERY_DTYPE, RETRIEVAL_ARGS_DTYPE, allocate_buffers, attend_fetched
from kvcompact.kernels.cpu.intrinsics import (
    JIT_OPTIONS,
    cast_pointer,
    f32,
    get_num_threads,
    get_thread_index,
    prefetch_line,
)
from kvcompact.kernels.cpu.kernel_args import MIN_LOGIT
from kvcompact.kernels.cpu.simd import (
    SimdVector,
    apply_softcap,
    compute_exp,
    elementwise_max,
    emit_concatenation,
    emit_load,
    get_sign_bits,
    load_vector,
    reduce_sum,
    repeat_lanes,
    spread_group_min,
    store_vector,
    zero_where_negative,
)
from kvcompact.kernels.sketch_format import (
    ERROR_BOUND_FACTOR,
    KEY_MEAN_FACTOR,
    LEAST_SQUARES_FACTOR,
    SCALE_FACTOR,
    VALUE_MEAN_FACTOR,
)
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS

TILE_LANES = 16


def _count_group_lanes(group_size: int) -> int:
    return 1 << (group_size - 1).bit_length()


def get_max_item_tokens(group_size: int) -> int:
    """Return the number of query tokens that can share one scan of the sketches."""
    return max(1, TILE_LANES // _count_group_lanes(group_size))


@register_jitable(forceinline=True, **JIT_OPTIONS)
def _estimate_logits(products: Any, scales: Any, error_bounds: Any, mean_logits: Any) -> Any:
    """Return the least-squares estimates of a tile's logits, and their upper bounds."""
    return products * LEAST_SQUARES_FACTOR * scales + mean_logits, (products + error_bounds) * scales + mean_logits


@intrinsic(prefer_literal=True)
def _sum_table_rows(
    _typing_context: Any, _table: Any, _offsets: Any, num_keys: Any, lanes: Any, code_bytes: Any, part_bits: Any
) -> Any:
    """Return a tile with the sum of the table rows of each of `num_keys` codes.

    The uint16 offsets of the rows have the layout [parts of a byte, SKETCH_BLOCK_TOKENS, code_bytes].
    """
    row_type = SimdVector(lanes.literal_value).llvm_type
    num_bytes = code_bytes.literal_value
    num_parts = 8 // part_bits.literal_value
    part_table_bytes = 4 * lanes.literal_value << part_bits.literal_value

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        table, offsets, *_ = arguments

        def load_row(key: int, index: int) -> Any:
            byte, part = divmod(index, num_parts)
            position = (part * SKETCH_BLOCK_TOKENS + key) * num_bytes + byte
            offset = builder.zext(emit_load(builder, offsets, 2 * position, ir.IntType(16)), table.type)
            return emit_load(builder, builder.add(table, offset), index * part_table_bytes, row_type)

        def add_rows(left: Any, right: Any) -> Any:
            return builder.fadd(left, right, flags=("contract",))

        def sum_rows(key: int, indices: range) -> Any:
            if len(indices) <= 4:
                return reduce(add_rows, (load_row(key, index) for index in indices))
            return add_rows(sum_rows(key, indices[::2]), sum_rows(key, indices[1::2]))

        indices = range(num_bytes * num_parts)
        return emit_concatenation(builder, [sum_rows(key, indices) for key in range(num_keys.literal_value)])

    tile_type = SimdVector(num_keys.literal_value * lanes.literal_value)
    return tile_type(numba.int64, numba.int64, num_keys, lanes, code_bytes, part_bits), emit_ir


@cache
def compile_kernel(
    group_size: int,
    item_tokens: int,
    head_dim: int,
    code_bits: int,
    itemsize: int,
    host_itemsize: int,
    has_softcap: bool,
) -> Any:
    """Return the kernel, which takes the address of a RETRIEVAL_ARGS_DTYPE struct.

    `item_tokens` is 1 or `get_max_item_tokens(group_size)`. `itemsize` is that of the queries, and `host_itemsize` that
    of the offloaded KV, which is 1 for int8.
    """
    code_bytes = code_bits // 8
    block_code_bytes = SKETCH_BLOCK_TOKENS * code_bytes
    head_bytes = 4 * head_dim
    # Lanes beyond an item's heads or tokens repeat the last one.
    group_lanes = _count_group_lanes(group_size)
    lanes = item_tokens * group_lanes
    row_bytes = 4 * lanes
    tile_keys = min(SINK_TOKENS, max(1, TILE_LANES // lanes))
    tile_lanes = tile_keys * lanes
    tile_bytes = 4 * tile_lanes
    # With wide rows, a table for whole bytes would not fit in the L1 cache.
    part_bits = 8 if lanes <= 4 else 4
    table_bytes = (code_bits // part_bits << part_bits) * row_bytes

    # This cannot be split into inner functions: Numba would remove their writes through pointers as dead code.
    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def attend_retrieved(args_address: Any) -> None:
        args = numba.carray(args_address, 1, RETRIEVAL_ARGS_DTYPE)[0]
        query_records = numba.carray(cast_pointer(args.query_records, QUERY_DTYPE), args.num_records)
        thread = get_thread_index()
        softcap = f32(args.softcap)
        max_keys = args.max_blocks * SKETCH_BLOCK_TOKENS
        max_tiles = max_keys // tile_keys
        list_length = max_keys + 1

        scratch, addresses = allocate_buffers(np.array((
            table_bytes, code_bits * row_bytes, 4 * block_code_bytes, 4 * SKETCH_BLOCK_TOKENS,
            SKETCH_BLOCK_TOKENS * row_bytes, lanes * head_bytes, lanes * head_bytes,
            tile_bytes, tile_bytes, tile_bytes, tile_bytes, tile_bytes,
            4 * FETCH_BATCH * group_size, 8 * item_tokens, 4 * item_tokens * list_length,
            2 * tile_bytes * args.max_blocks, 2 * tile_bytes * max_tiles, 4 * max_tiles + 4,
        )))  # fmt: skip
        lookup_table, projected, row_offsets, key_scales, block_products, queries, accumulators = addresses[:7]
        tile, second_tile, totals, limits, weight_sums, batch_weights, fetch_counts, fetch_lists = addresses[7:15]
        # A block's record has the sum of the weights outside its candidates, and the logit that they are relative to.
        # A candidate's record has its estimated logits and their upper bounds.
        block_records, candidate_records, candidate_indices = addresses[15:]
        tile_values = cast_pointer(tile, np.float32)
        second_tile_values = cast_pointer(second_tile, np.float32)
        total_values = cast_pointer(totals, np.float32)
        sum_values = cast_pointer(weight_sums, np.float32)
        num_fetched = cast_pointer(fetch_counts, np.int64)
        fetched_keys = cast_pointer(fetch_lists, np.int32)
        candidate_keys = cast_pointer(candidate_indices, np.int32)
        for lane in range(tile_lanes):
            tile_values[lane] = 0
        mask_signs = np.array((1, -1), np.float32)
        zero_tile = load_vector(tile, tile_lanes, 4)
        zero_row = load_vector(tile, lanes, 4)

        for item in range(thread, args.num_records * args.num_kv_heads, get_num_threads()):
            record = query_records[item % args.num_records]
            kv_head = item // args.num_records
            table_row = args.first_head + kv_head
            table = cast_pointer(record.table + 4 * table_row * record.num_columns, np.int32)
            sketch_ids = cast_pointer(record.sketch_ids, np.int32)
            num_blocks = record.num_blocks

            projection = args.projection + 4 * table_row * head_dim * code_bits
            for lane in range(lanes):
                token = record.first_token + min(lane // group_lanes, record.num_tokens - 1)
                head = kv_head * group_size + min(lane % group_lanes, group_size - 1)
                offset = head * args.head_stride + token * args.token_stride
                query = load_vector(args.queries + itemsize * offset, head_dim, itemsize) * args.scale
                store_vector(queries + lane * head_bytes, query)
                query_values = cast_pointer(queries + lane * head_bytes, np.float32)
                product = load_vector(projection, code_bits, 4) * query_values[0]
                for channel in range(1, head_dim):
                    projection_row = load_vector(projection + 4 * channel * code_bits, code_bits, 4)
                    product = product + projection_row * query_values[channel]
                for tile_lane in range(lane, tile_lanes, lanes):
                    tile_values[tile_lane] = f32(ERROR_BOUND_FACTOR) * np.sqrt(reduce_sum(product * product))
                store_vector(lookup_table, product)
                for bit in range(code_bits):
                    element = cast_pointer(lookup_table, np.float32)[bit]
                    cast_pointer(projected, np.float32)[bit * lanes + lane] = element
            error_bounds = load_vector(tile, tile_lanes, 4)
            # Entry c of the table for a part is the product of the projected query with the signs that c encodes.
            for first_bit in range(0, code_bits, part_bits):
                entries = lookup_table + (first_bit // part_bits << part_bits) * row_bytes
                entry = zero_row
                for bit in range(part_bits):
                    entry = entry - load_vector(projected + (first_bit + bit) * row_bytes, lanes, 4)
                store_vector(entries, entry)
                for bit in range(part_bits):
                    step = load_vector(projected + (first_bit + bit) * row_bytes, lanes, 4) * 2
                    for code in range(1 << bit):
                        entry = load_vector(entries + code * row_bytes, lanes, 4) + step
                        store_vector(entries + (code + (1 << bit)) * row_bytes, entry)

            # The first pass attends to the sink tokens, whose exact logits count towards the threshold.
            for is_sink_pass in (True, False):
                # A lane's accumulator and sum of weights are relative to its entry of `totals`.
                for lane in range(lanes):
                    token = record.first_token + min(lane // group_lanes, record.num_tokens - 1)
                    row = (token * args.num_kv_heads + kv_head) * group_size + min(lane % group_lanes, group_size - 1)
                    output = load_vector(args.output + row * head_bytes, head_dim, 4)
                    store_vector(accumulators + lane * head_bytes, output)
                    sum_values[lane] = 1
                    for tile_lane in range(lane, tile_lanes, lanes):
                        total_values[tile_lane] = cast_pointer(args.lse, np.float32)[row]
                for token in range(item_tokens):
                    num_fetched[token] = SINK_TOKENS if is_sink_pass else 0
                    for key_index in range(SINK_TOKENS):
                        fetched_keys[token * list_length + key_index] = key_index

                # Scan the blocks from the newest, whose weight tends to be larger. The last iteration scans nothing.
                num_candidates = 0
                num_counted = 0
                tail_sum = zero_tile
                for num_scanned in range(0 if is_sink_pass else num_blocks + 1):
                    if num_scanned & (num_scanned - 1) == 0 or num_scanned == num_blocks:
                        # Add the weights since the last update to the totals, and derive the limits from them.
                        maxima = load_vector(totals, tile_lanes, 4)
                        for candidate in range(num_counted, num_candidates):
                            logits = load_vector(candidate_records + 2 * candidate * tile_bytes, tile_lanes, 4)
                            maxima = elementwise_max(maxima, logits)
                        sums = tail_sum * compute_exp(load_vector(totals, tile_lanes, 4) - maxima)
                        for candidate in range(num_counted, num_candidates):
                            logits = load_vector(candidate_records + 2 * candidate * tile_bytes, tile_lanes, 4)
                            sums = sums + compute_exp(logits - maxima)
                        store_vector(tile, maxima)
                        store_vector(second_tile, sums)
                        for lane in range(lanes):
                            maximum = MIN_LOGIT
                            for tile_lane in range(lane, tile_lanes, lanes):
                                maximum = max(maximum, tile_values[tile_lane])
                            total = np.exp(total_values[lane] - maximum)
                            for tile_lane in range(lane, tile_lanes, lanes):
                                total += second_tile_values[tile_lane] * np.exp(tile_values[tile_lane] - maximum)
                            lse = maximum + np.log(total)
                            sum_values[lane] *= np.exp(max(total_values[lane] - lse, f32(-60)))
                            # A key is selected if its upper bound, before the soft cap, exceeds any head's limit.
                            limit = f32(lse + args.log_threshold)
                            if has_softcap:
                                limit = softcap * np.arctanh(max(f32(-1), min(f32(1), limit / softcap)))
                            for tile_lane in range(lane, tile_lanes, lanes):
                                total_values[tile_lane] = lse
                                cast_pointer(limits, np.float32)[tile_lane] = max(limit, MIN_LOGIT)
                        num_counted = num_candidates
                        tail_sum = zero_tile
                    block = num_blocks - 1 - num_scanned
                    if block < 0:
                        break

                    index = np.int64(sketch_ids[block]) * args.num_heads + table_row
                    next_index = np.int64(sketch_ids[max(block - 1, 0)]) * args.num_heads + table_row
                    for line in range(0, SKETCH_BLOCK_TOKENS, CACHE_LINE_BYTES):
                        prefetch_line(args.scales + next_index * SKETCH_BLOCK_TOKENS + line)
                    for line in range(0, 2 * head_dim, CACHE_LINE_BYTES):
                        prefetch_line(args.means + next_index * 2 * head_dim + line)
                    prefetch_line(args.factors + 12 * next_index)
                    next_codes = args.codes + next_index * block_code_bytes
                    factors = cast_pointer(args.factors + 12 * index, np.float32)
                    key_mean = load_vector(args.means + index * 2 * head_dim, head_dim, 1) * factors[KEY_MEAN_FACTOR]
                    for lane in range(lanes):
                        mean_logit = reduce_sum(key_mean * load_vector(queries + lane * head_bytes, head_dim, 4))
                        for tile_lane in range(lane, tile_lanes, lanes):
                            tile_values[tile_lane] = mean_logit
                    codes = cast_pointer(args.codes + index * block_code_bytes, np.uint8)
                    for part in range(8 // part_bits):
                        part_offsets = cast_pointer(row_offsets + 2 * part * block_code_bytes, np.uint16)
                        for byte in range(block_code_bytes):
                            part_offsets[byte] = (codes[byte] >> part * part_bits & (1 << part_bits) - 1) * row_bytes
                    scales = load_vector(args.scales + index * SKETCH_BLOCK_TOKENS, SKETCH_BLOCK_TOKENS, 1)
                    store_vector(key_scales, scales * factors[SCALE_FACTOR])

                    # These loops are separate, because the CPU overlaps short iterations better than long ones.
                    first_key = 0 if block else SINK_TOKENS
                    for key_index in range(first_key, SKETCH_BLOCK_TOKENS, tile_keys):
                        prefetch_line(next_codes + key_index * code_bytes)
                        offsets = row_offsets + 2 * key_index * code_bytes
                        products = _sum_table_rows(lookup_table, offsets, tile_keys, lanes, code_bytes, part_bits)
                        store_vector(block_products + key_index * row_bytes, products)
                    mean_logits = load_vector(tile, tile_lanes, 4)
                    block_limits = load_vector(limits, tile_lanes, 4)
                    block_totals = load_vector(totals, tile_lanes, 4)
                    first_candidate = num_candidates
                    block_sum = zero_tile
                    for key_index in range(first_key, SKETCH_BLOCK_TOKENS, tile_keys):
                        products = load_vector(block_products + key_index * row_bytes, tile_lanes, 4)
                        tile_scales = repeat_lanes(load_vector(key_scales + 4 * key_index, tile_keys, 4), lanes)
                        logits, bounds = _estimate_logits(products, tile_scales, error_bounds, mean_logits)
                        # An estimate can exceed its bound. Testing both keeps the other tiles' weights below 1.
                        is_candidate = get_sign_bits(block_limits - elementwise_max(bounds, logits)) != 0
                        logits = apply_softcap(logits, softcap) if has_softcap else logits
                        # A branch on `is_candidate` would often be mispredicted.
                        weights = compute_exp(logits - block_totals)
                        block_sum = block_sum + zero_where_negative(weights, mask_signs[np.int64(is_candidate)])
                        candidate_keys[num_candidates] = block * SKETCH_BLOCK_TOKENS + key_index
                        num_candidates += is_candidate
                    for candidate in range(first_candidate, num_candidates):
                        key_index = candidate_keys[candidate] % SKETCH_BLOCK_TOKENS
                        products = load_vector(block_products + key_index * row_bytes, tile_lanes, 4)
                        tile_scales = repeat_lanes(load_vector(key_scales + 4 * key_index, tile_keys, 4), lanes)
                        logits, bounds = _estimate_logits(products, tile_scales, error_bounds, mean_logits)
                        logits = apply_softcap(logits, softcap) if has_softcap else logits
                        store_vector(candidate_records + 2 * candidate * tile_bytes, logits)
                        store_vector(candidate_records + (2 * candidate + 1) * tile_bytes, bounds)
                    store_vector(block_records + 2 * block * tile_bytes, block_sum)
                    store_vector(block_records + (2 * block + 1) * tile_bytes, block_totals)
                    tail_sum = tail_sum + block_sum

                # Select keys from the candidates. The other keys of a block count as its mean value.
                for lane in range(lanes):
                    accumulator = load_vector(accumulators + lane * head_bytes, head_dim, 4)
                    store_vector(accumulators + lane * head_bytes, accumulator * sum_values[lane])
                candidate = 0
                candidate_keys[num_candidates] = -1
                for block in range(-1 if is_sink_pass else num_blocks - 1, -1, -1):
                    total_lse = load_vector(totals, tile_lanes, 4)
                    decay = compute_exp(
                        load_vector(block_records + (2 * block + 1) * tile_bytes, tile_lanes, 4) - total_lse
                    )
                    block_sum = load_vector(block_records + 2 * block * tile_bytes, tile_lanes, 4) * decay
                    while candidate_keys[candidate] >= block * SKETCH_BLOCK_TOKENS:
                        logits = load_vector(candidate_records + 2 * candidate * tile_bytes, tile_lanes, 4)
                        bounds = load_vector(candidate_records + (2 * candidate + 1) * tile_bytes, tile_lanes, 4)
                        margins = spread_group_min(load_vector(limits, tile_lanes, 4) - bounds, group_lanes)
                        block_sum = block_sum + zero_where_negative(compute_exp(logits - total_lse), margins)
                        selection = get_sign_bits(margins)
                        first_key = candidate_keys[candidate]
                        for group in range(tile_keys * item_tokens):
                            token = group % item_tokens
                            fetched_keys[token * list_length + num_fetched[token]] = first_key + group // item_tokens
                            num_fetched[token] += selection >> group * group_lanes & 1
                        candidate += 1
                    store_vector(tile, block_sum)
                    index = np.int64(sketch_ids[block]) * args.num_heads + table_row
                    factor = cast_pointer(args.factors + 12 * index, np.float32)[VALUE_MEAN_FACTOR]
                    value_mean = load_vector(args.means + (2 * index + 1) * head_dim, head_dim, 1) * factor
                    for lane in range(lanes):
                        weight = f32(0)
                        for tile_lane in range(lane, tile_lanes, lanes):
                            weight += tile_values[tile_lane]
                        sum_values[lane] += weight
                        accumulator = load_vector(accumulators + lane * head_bytes, head_dim, 4)
                        store_vector(accumulators + lane * head_bytes, accumulator + value_mean * weight)

                for token in range(record.num_tokens):
                    count = num_fetched[token]
                    cast_pointer(args.fetch_counts, np.int64)[thread] += 0 if is_sink_pass else count
                    lane = token * group_lanes
                    vectors = queries + lane * head_bytes, accumulators + lane * head_bytes
                    state = vectors[0], vectors[1], totals + 4 * lane, weight_sums + 4 * lane, batch_weights
                    selected = table, fetch_lists + 4 * token * list_length, count
                    row = ((record.first_token + token) * args.num_kv_heads + kv_head) * group_size
                    attend_fetched(args, selected, state, row, group_size, head_dim, host_itemsize)
        scratch[0] = 0  # This keeps `scratch` alive: Numba frees an array after the last use of its name.

    return attend_retrieved
