"""The Numba kernels for sparse prefill on x86, which estimate every logit with 8-bit integer products.

That is four times the arithmetic rate of float32, and much more accurate than a sketch. The first kernel quantizes one
KV head's keys, less their block means. The second scores them for a few query tokens at a time, and updates those
tokens' output over the tokens on the device. Both round to vectors short enough for a dot product to fit in int16.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from kvcompact.config.offload import PAGES_PER_SKETCH_BLOCK, SKETCH_BLOCK_TOKENS
from kvcompact.kernels.cpu.capabilities import CACHE_LINE_BYTES
from kvcompact.kernels.cpu.fetch import (
    FETCH_BATCH,
    QUERY_DTYPE,
    RETRIEVAL_ARGS_DTYPE,
    allocate_buffers,
    attend_fetched,
    load_int8_scale,
)
from kvcompact.kernels.cpu.intrinsics import (
    JIT_OPTIONS,
    cast_pointer,
    f32,
    get_num_threads,
    get_thread_index,
    prefetch_line,
)
from kvcompact.kernels.cpu.simd import (
    SimdVector,
    apply_softcap,
    emit_broadcast,
    emit_load,
    emit_store,
    emit_unpack_bfloat16,
    load_vector,
    reduce_max,
    reduce_sum,
    store_vector,
)
from kvcompact.kernels.sketch_format import KEY_MEAN_FACTOR, VALUE_MEAN_FACTOR
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS
from kvcompact.settings import PAGE_SLOTS

# A row is one query head of one token. An item has about ITEM_ROWS rows, and a tile is what fits in the registers.
ITEM_ROWS = 16
TILE_ROWS = 4
TILE_KEYS = 32
# Keys are stored unsigned, with an offset. With these limits, the sum of two products does not saturate.
KEY_OFFSET = 128
MAX_KEY = 127
MAX_QUERY = 63
MAX_NORM = math.isqrt(2**15 - 1)
# A weight is a bfloat16 whose bits are linear in the logit, which is Schraudolph's approximation of the exponential.
# Its error is within 4%, and the offset makes the mean error 0. The limits keep sums of weights normal and finite.
BITS_PER_LOGIT = 128 / math.log(2)
UNIT_WEIGHT_BITS = 127 * 128 - 6.87
WEIGHT_BITS_RANGE = (40 * 128, 227 * 128)
# One row's products or weights for one block.
ROW_BYTES = 2 * SKETCH_BLOCK_TOKENS
REGISTER_BYTES = 32

_INT8, _INT16, _INT32 = (ir.IntType(num_bits) for num_bits in (8, 16, 32))
_INT16_REGISTER = ir.VectorType(_INT16, REGISTER_BYTES // 2)


def get_max_item_tokens(group_size: int) -> int:
    return max(1, ITEM_ROWS // group_size)


def get_block_bytes(head_dim: int) -> int:
    """Return the size of a block of quantized keys: [tiles, channel pairs, TILE_KEYS, 2] uint8, then their scale."""
    return SKETCH_BLOCK_TOKENS * head_dim + CACHE_LINE_BYTES


def _emit_clamp(builder: Any, compare: Any, bits: Any) -> Any:
    for comparison, bound in zip("><", WEIGHT_BITS_RANGE, strict=True):
        bounds = bits.type([bound] * bits.type.count)
        bits = builder.select(compare(comparison, bits, bounds), bits, bounds)
    return bits


@intrinsic
def _store_bytes(_typing_context: Any, _address: Any, vector: Any) -> Any:
    """Store the lowest byte of the integer part of each lane."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        integers = builder.fptosi(arguments[1], ir.VectorType(_INT32, vector.lanes))
        emit_store(builder, arguments[0], 0, builder.trunc(integers, ir.VectorType(_INT8, vector.lanes)))

    return numba.void(numba.int64, vector), emit_ir


@intrinsic
def _multiply_tile(_typing_context: Any, _products: Any, _keys: Any, _query_words: Any, _num_pairs: Any) -> Any:
    """Store the int16 products of TILE_ROWS queries with TILE_KEYS keys, in rows of ROW_BYTES.

    `query_words` is [1 + num_pairs, TILE_ROWS, 2] int16: the initial sums, then the channel pairs, each twice.
    """
    bytes_type = ir.VectorType(_INT8, REGISTER_BYTES)

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        products, keys, query_words, num_pairs = arguments
        function_type = ir.FunctionType(_INT16_REGISTER, [bytes_type, bytes_type])
        multiply_pairs = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.pmadd.ub.sw")

        def broadcast_word(address: Any, byte_offset: int, result_type: Any) -> Any:
            word = emit_load(builder, address, byte_offset, _INT32)
            return builder.bitcast(emit_broadcast(builder, word, REGISTER_BYTES // 4), result_type)

        offsets = range(0, 2 * TILE_KEYS, REGISTER_BYTES)
        accumulators = [
            [cgutils.alloca_once_value(builder, broadcast_word(query_words, 4 * row, _INT16_REGISTER)) for _ in offsets]
            for row in range(TILE_ROWS)
        ]
        # Each iteration takes two pairs.
        with cgutils.for_range_slice(builder, num_pairs.type(0), num_pairs, num_pairs.type(2)) as (first_pair, _):
            step_keys = builder.add(keys, builder.mul(first_pair, keys.type(2 * TILE_KEYS)))
            step_words = builder.add(query_words, builder.mul(first_pair, keys.type(4 * TILE_ROWS)))
            for pair in range(2):
                key_vectors = [
                    emit_load(builder, step_keys, 2 * pair * TILE_KEYS + offset, bytes_type) for offset in offsets
                ]
                for row, row_accumulators in enumerate(accumulators):
                    query = broadcast_word(step_words, 4 * ((1 + pair) * TILE_ROWS + row), bytes_type)
                    for key_vector, accumulator in zip(key_vectors, row_accumulators, strict=True):
                        product = builder.call(multiply_pairs, [key_vector, query])
                        builder.store(builder.add(builder.load(accumulator), product), accumulator)
        for row, row_accumulators in enumerate(accumulators):
            for offset, accumulator in zip(offsets, row_accumulators, strict=True):
                emit_store(builder, products, row * ROW_BYTES + offset, builder.load(accumulator))

    return numba.void(*[numba.int64] * 4), emit_ir


@intrinsic
def _load_products(_typing_context: Any, _address: Any) -> Any:
    vector_type = SimdVector(TILE_KEYS)

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        products = emit_load(builder, arguments[0], 0, ir.VectorType(_INT16, TILE_KEYS))
        return builder.sitofp(products, vector_type.llvm_type)

    return vector_type(numba.int64), emit_ir


@intrinsic
def _store_weights(_typing_context: Any, _address: Any, bits: Any) -> Any:
    """Store the integer parts of `bits`, clamped to WEIGHT_BITS_RANGE, as int16."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        clamped = _emit_clamp(builder, builder.fcmp_ordered, arguments[1])
        emit_store(builder, arguments[0], 0, builder.fptosi(clamped, ir.VectorType(_INT16, bits.lanes)))

    return numba.void(numba.int64, bits), emit_ir


@intrinsic
def _convert_products(_typing_context: Any, _address: Any, _multiplier: Any, _offset: Any) -> Any:
    """Replace a row of products with the weights whose bits are `product * multiplier / 2**15 + offset`."""
    function_type = ir.FunctionType(_INT16_REGISTER, [_INT16_REGISTER] * 2)

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        multiply = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.pmul.hr.sw")
        add = cgutils.get_or_insert_function(builder.module, function_type, "llvm.sadd.sat.v16i16")
        address = arguments[0]
        multipliers, offsets = (emit_broadcast(builder, scalar, _INT16_REGISTER.count) for scalar in arguments[1:])
        for byte_offset in range(0, ROW_BYTES, REGISTER_BYTES):
            scaled = builder.call(multiply, [emit_load(builder, address, byte_offset, _INT16_REGISTER), multipliers])
            bits = builder.call(add, [scaled, offsets])
            emit_store(builder, address, byte_offset, _emit_clamp(builder, builder.icmp_signed, bits))

    return numba.void(numba.int64, numba.int16, numba.int16), emit_ir


@intrinsic
def _load_weights(_typing_context: Any, _address: Any) -> Any:
    """Return a row of weights, those of the even keys first."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return emit_unpack_bfloat16(builder, emit_load(builder, arguments[0], 0, SimdVector(ROW_BYTES // 4).llvm_type))

    return SimdVector(SKETCH_BLOCK_TOKENS)(numba.int64), emit_ir


@intrinsic
def _compare_weights(_typing_context: Any, _address: Any, _limit_bits: Any) -> Any:
    """Return a mask of which of 64 stored weights exceed the bfloat16 whose bits are `limit_bits`."""
    weights_type = ir.VectorType(_INT16, 64)

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        limits = emit_broadcast(builder, arguments[1], weights_type.count)
        is_larger = builder.icmp_signed(">", emit_load(builder, arguments[0], 0, weights_type), limits)
        return builder.bitcast(is_larger, ir.IntType(64))

    return numba.int64(numba.int64, numba.int16), emit_ir


@cache
def compile_quantize_kernel(head_dim: int, host_itemsize: int) -> Any:
    """Return the kernel that fills `quantized_keys`, which takes the address of a RETRIEVAL_ARGS_DTYPE struct."""
    head_bytes = 4 * head_dim
    slot_bytes = head_dim * host_itemsize
    block_bytes = get_block_bytes(head_dim)
    max_norm = MAX_NORM - math.sqrt(head_dim) / 2  # Rounding can lengthen a vector.

    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def quantize_keys(args_address: Any) -> None:
        args = numba.carray(args_address, 1, RETRIEVAL_ARGS_DTYPE)[0]
        record = numba.carray(cast_pointer(args.query_records, QUERY_DTYPE), 1)[0]
        table_row = args.first_head + args.kv_head
        table = cast_pointer(record.table + 4 * table_row * record.num_columns, np.int32)
        scratch, addresses = allocate_buffers(np.array((SKETCH_BLOCK_TOKENS * head_bytes, head_dim)))
        residuals, rounded = addresses
        for block in range(get_thread_index(), record.num_blocks, get_num_threads()):
            index = np.int64(cast_pointer(record.sketch_ids, np.int32)[block]) * args.num_heads + table_row
            factor = cast_pointer(args.factors + 12 * index, np.float32)[KEY_MEAN_FACTOR]
            key_mean = load_vector(args.means + index * 2 * head_dim, head_dim, 1) * factor
            max_square = f32(1e-30)
            for token in range(SKETCH_BLOCK_TOKENS):
                column = block * PAGES_PER_SKETCH_BLOCK + token // PAGE_SLOTS
                next_slot = np.int64(table[min(column + 1, record.num_columns - 1)]) * PAGE_SLOTS + token % PAGE_SLOTS
                for line in range(0, slot_bytes, CACHE_LINE_BYTES):
                    prefetch_line(args.keys + next_slot * slot_bytes + line)
                slot = np.int64(table[column]) * PAGE_SLOTS + token % PAGE_SLOTS
                key = load_vector(args.keys + slot * slot_bytes, head_dim, host_itemsize)
                if host_itemsize == 1:
                    key = key * load_int8_scale(args.slot_params, slot, 0)
                residual = key - key_mean
                store_vector(residuals + token * head_bytes, residual)
                squares = residual * residual
                max_square = max(
                    max_square, reduce_sum(squares) * f32(max_norm**-2), reduce_max(squares) * f32(MAX_KEY**-2.0)
                )
            key_scale = np.sqrt(max_square)
            destination = args.quantized_keys + block * block_bytes
            cast_pointer(destination + SKETCH_BLOCK_TOKENS * head_dim, np.float32)[0] = key_scale
            for token in range(SKETCH_BLOCK_TOKENS):
                residual = load_vector(residuals + token * head_bytes, head_dim, 4)
                _store_bytes(rounded, residual * (f32(1) / key_scale) + (KEY_OFFSET + 0.5))
                tile = cast_pointer(destination + token // TILE_KEYS * TILE_KEYS * head_dim, np.uint16)
                for pair in range(head_dim // 2):
                    tile[pair * TILE_KEYS + token % TILE_KEYS] = cast_pointer(rounded, np.uint16)[pair]
        scratch[0] = 0  # This keeps `scratch` alive: Numba frees an array after the last use of its name.

    return quantize_keys


@cache
def compile_attention_kernel(
    group_size: int, head_dim: int, itemsize: int, host_itemsize: int, has_softcap: bool
) -> Any:
    """Return the kernel that attends to `quantized_keys`. Its query records all belong to one request.

    `itemsize` is that of the queries, and `host_itemsize` that of the offloaded KV, which is 1 for int8.
    """
    head_bytes = 4 * head_dim
    num_pairs = head_dim // 2
    block_bytes = get_block_bytes(head_dim)
    max_norm = MAX_NORM - math.sqrt(head_dim) / 2
    max_rows = -(-get_max_item_tokens(group_size) * group_size // TILE_ROWS) * TILE_ROWS
    tile_word_bytes = 4 * TILE_ROWS * (1 + num_pairs)

    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def attend_selected(args_address: Any) -> None:
        args = numba.carray(args_address, 1, RETRIEVAL_ARGS_DTYPE)[0]
        query_records = numba.carray(cast_pointer(args.query_records, QUERY_DTYPE), args.num_records)
        thread = get_thread_index()
        softcap = f32(args.softcap)
        num_blocks = args.max_blocks
        kv_head = args.kv_head
        table_row = args.first_head + kv_head
        table = cast_pointer(query_records[0].table + 4 * table_row * query_records[0].num_columns, np.int32)
        sketch_ids = cast_pointer(query_records[0].sketch_ids, np.int32)
        scratch, addresses = allocate_buffers(np.array((
            max_rows * head_bytes, max_rows // TILE_ROWS * tile_word_bytes, group_size * head_bytes,
            4 * FETCH_BATCH * group_size, 4 * max_rows, 4 * max_rows, 4 * max_rows, 2 * max_rows,
            num_blocks * max_rows * ROW_BYTES, 4 * num_blocks * SKETCH_BLOCK_TOKENS,
        )))  # fmt: skip
        queries, query_words, accumulators, batch_weights, scales, references, sums, limits = addresses[:8]
        # The weights are [blocks, rows, keys], and relative to the rows' total weights on the device.
        weights, selected_indices = addresses[8:]
        query_scales = cast_pointer(scales, np.float32)
        reference_logits = cast_pointer(references, np.float32)
        weight_sums = cast_pointer(sums, np.float32)
        limit_bits = cast_pointer(limits, np.int16)
        selected_keys = cast_pointer(selected_indices, np.int32)

        for item in range(thread, args.num_records, get_num_threads()):
            record = query_records[item]
            num_rows = record.num_tokens * group_size
            # Rows beyond `num_rows` repeat the last one.
            for row in range(max_rows):
                token, head = divmod(min(row, num_rows - 1), group_size)
                token += record.first_token
                offset = (kv_head * group_size + head) * args.head_stride + token * args.token_stride
                query = load_vector(args.queries + itemsize * offset, head_dim, itemsize) * args.scale
                store_vector(queries + row * head_bytes, query)
                squares = query * query
                max_square = max(reduce_sum(squares) * f32(max_norm**-2), reduce_max(squares) * f32(MAX_QUERY**-2.0))
                query_scales[row] = np.sqrt(max(max_square, f32(1e-30)))
                query_values = cast_pointer(queries + row * head_bytes, np.float32)
                tile_words = query_words + row // TILE_ROWS * tile_word_bytes
                words = cast_pointer(tile_words + 4 * (row % TILE_ROWS), np.uint32)
                channel_sum = np.int64(0)
                for pair in range(num_pairs):
                    low = np.int64(np.rint(query_values[2 * pair] / query_scales[row]))
                    high = np.int64(np.rint(query_values[2 * pair + 1] / query_scales[row]))
                    words[(1 + pair) * TILE_ROWS] = (low & 0xFF | (high & 0xFF) << 8) * 0x10001
                    channel_sum += low + high
                words[0] = (-KEY_OFFSET * channel_sum & 0xFFFF) * 0x10001
                output_row = (token * args.num_kv_heads + kv_head) * group_size + head
                reference_logits[row] = cast_pointer(args.lse, np.float32)[output_row]
                weight_sums[row] = 1

            for block in range(num_blocks):
                block_keys = args.quantized_keys + block * block_bytes
                block_weights = weights + block * max_rows * ROW_BYTES
                index = np.int64(sketch_ids[block]) * args.num_heads + table_row
                for line in range(0, 2 * head_dim, CACHE_LINE_BYTES):
                    prefetch_line(args.means + index * 2 * head_dim + line)
                prefetch_line(args.factors + 12 * index)
                for first_key in range(0, SKETCH_BLOCK_TOKENS, TILE_KEYS):
                    for row in range(0, num_rows, TILE_ROWS):
                        tile_words = query_words + row // TILE_ROWS * tile_word_bytes
                        products = block_weights + row * ROW_BYTES + 2 * first_key
                        _multiply_tile(products, block_keys + first_key * head_dim, tile_words, num_pairs)
                key_scale = cast_pointer(block_keys + SKETCH_BLOCK_TOKENS * head_dim, np.float32)[0]
                factor = cast_pointer(args.factors + 12 * index, np.float32)[KEY_MEAN_FACTOR]
                key_mean = load_vector(args.means + index * 2 * head_dim, head_dim, 1) * factor
                for row in range(num_rows):
                    mean_logit = reduce_sum(key_mean * load_vector(queries + row * head_bytes, head_dim, 4))
                    product_scale = query_scales[row] * key_scale
                    bits_offset = f32(UNIT_WEIGHT_BITS) - reference_logits[row] * f32(BITS_PER_LOGIT)
                    row_weights = block_weights + row * ROW_BYTES
                    multiplier = product_scale * f32(BITS_PER_LOGIT * 2**15) + f32(0.5)
                    mean_bits = mean_logit * f32(BITS_PER_LOGIT) + bits_offset
                    if not has_softcap and max(multiplier, abs(mean_bits)) < 2**15:
                        _convert_products(row_weights, np.int16(multiplier), np.int16(mean_bits))
                        continue
                    for products in range(row_weights, row_weights + ROW_BYTES, 2 * TILE_KEYS):
                        logits = _load_products(products) * product_scale + mean_logit
                        logits = apply_softcap(logits, softcap) if has_softcap else logits
                        _store_weights(products, logits * BITS_PER_LOGIT + bits_offset)
                for row in range(num_rows):
                    weight_sums[row] += reduce_sum(_load_weights(block_weights + row * ROW_BYTES))

            for token in range(record.num_tokens):
                first_row = token * group_size
                output_row = ((record.first_token + token) * args.num_kv_heads + kv_head) * group_size
                for head in range(group_size):
                    limit = f32(weight_sums[first_row + head] * np.exp(args.log_threshold))
                    limit_bits[head] = limit.view(np.int32) >> 16
                    weight_sums[first_row + head] = 1
                    output = load_vector(args.output + (output_row + head) * head_bytes, head_dim, 4)
                    store_vector(accumulators + head * head_bytes, output)
                # Select the keys that exceed any head's limit, and clear their weights.
                count = 0
                for first_key in range(0, num_blocks * SKETCH_BLOCK_TOKENS, 64):
                    block, key_offset = divmod(first_key, SKETCH_BLOCK_TOKENS)
                    token_weights = weights + (block * max_rows + first_row) * ROW_BYTES + 2 * key_offset
                    mask = 0 if first_key else (1 << SINK_TOKENS) - 1
                    for head in range(group_size):
                        prefetch_line(token_weights + (2 * max_rows + head) * ROW_BYTES)
                        prefetch_line(token_weights + (2 * max_rows + head) * ROW_BYTES + CACHE_LINE_BYTES)
                        mask |= _compare_weights(token_weights + head * ROW_BYTES, limit_bits[head])
                    while mask:
                        key_index = trailing_zeros(mask)
                        mask &= mask - 1
                        selected_keys[count] = first_key + key_index
                        count += 1
                        for head in range(group_size):
                            cast_pointer(token_weights + head * ROW_BYTES, np.int16)[key_index] = 0
                cast_pointer(args.fetch_counts, np.int64)[thread] += count - SINK_TOKENS
                # The other keys of a block count as its mean value.
                for block in range(num_blocks):
                    index = np.int64(sketch_ids[block]) * args.num_heads + table_row
                    factor = cast_pointer(args.factors + 12 * index, np.float32)[VALUE_MEAN_FACTOR]
                    value_mean = load_vector(args.means + (2 * index + 1) * head_dim, head_dim, 1) * factor
                    for head in range(group_size):
                        row_weights = weights + (block * max_rows + first_row + head) * ROW_BYTES
                        weight = reduce_sum(_load_weights(row_weights))
                        weight_sums[first_row + head] += weight
                        accumulator = load_vector(accumulators + head * head_bytes, head_dim, 4)
                        store_vector(accumulators + head * head_bytes, accumulator + value_mean * weight)
                for head in range(group_size):
                    accumulator = load_vector(accumulators + head * head_bytes, head_dim, 4)
                    store_vector(accumulators + head * head_bytes, accumulator / weight_sums[first_row + head])
                    reference_logits[first_row + head] += np.log(weight_sums[first_row + head])
                    weight_sums[first_row + head] = 1
                token_queries = queries + first_row * head_bytes
                state = token_queries, accumulators, references + 4 * first_row, sums + 4 * first_row, batch_weights
                selection = table, selected_indices, count
                attend_fetched(args, selection, state, output_row, group_size, head_dim, host_itemsize)
        scratch[0] = 0  # This keeps `scratch` alive: Numba frees an array after the last use of its name.

    return attend_selected
