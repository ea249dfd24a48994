"""A linear layer whose weights are stored in bfloat16, packed into panels of consecutive output features.

Bfloat16 rows need AVX-512 BF16: a 32-bit word of a panel holds two consecutive input features of one output feature.
Float32 rows are for AVX2: a word holds one input feature of two output features, which are widened in registers. That
is lossless, and halves the memory traffic that bounds a decode step.
"""

import copy
import mmap
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from kvcompact.kernels.cpu.capabilities import CACHE_LINE_BYTES
from kvcompact.kernels.cpu.intrinsics import (
    JIT_OPTIONS,
    emit_prefetch,
    get_num_threads,
    get_thread_index,
    launch_parallel,
)
from kvcompact.kernels.cpu.kernel_args import list_fields
from kvcompact.kernels.cpu.simd import (
    SimdVector,
    compute_exp,
    elementwise_max,
    emit_load,
    emit_multiply_add,
    emit_store,
    emit_unpack_bfloat16,
    load_vector,
    store_bfloat16,
    store_vector,
)

# By the itemsize of the rows. The accumulators of BLOCK_ROWS rows and one weight vector fill the registers.
PANEL_WIDTHS = {2: 64, 4: 16}
BLOCK_ROWS = 6
# By the itemsize of the rows. A thread multiplies this many bytes of rows, which stay in L2, by all of its panels.
ROW_GROUP_BYTES = {2: 2**20, 4: 2**18}
PREFETCH_BYTES = 4096
HUGE_PAGE_BYTES = 2**21
# From this row count on, threads divide the rows, which balance better than the panels.
MIN_ROWS_TO_SPLIT = 96
LINEAR_ARGS_DTYPE = np.dtype(
    list_fields("input output num_rows swish factor residual weight bias in_features out_features")
    + list_fields("scale", np.float64)
)


@intrinsic(prefer_literal=True)
def _multiply_block(_typing_context: Any, _addresses: Any, _sizes: Any, bias: Any, itemsize: Any) -> Any:
    """Store the products of up to BLOCK_ROWS rows with one panel, plus `bias`, as float32.

    The addresses are those of the sums, the rows, the panel and the first line to prefetch. The sizes are the row count
    and the number of pairs of input features. Each row count has its own loop, with its sums in registers.
    """
    packing = 4 // itemsize.literal_value
    pair_bytes = 4 * bias.lanes
    words_type = SimdVector(bias.lanes * packing // 2).llvm_type

    def emit_loop(builder: Any, addresses: Any, row_count: int, num_pairs: Any, bias_vector: Any) -> None:
        def advance_address(address: Any, index: Any, stride: int) -> Any:
            return builder.add(address, builder.mul(index, index.type(stride)))

        sums, rows, panel, prefetch_address = addresses
        row_addresses = [advance_address(rows, num_pairs, row * 8 // packing) for row in range(row_count)]
        accumulators = [cgutils.alloca_once_value(builder, bias_vector) for _ in range(row_count)]
        with cgutils.for_range(builder, num_pairs) as loop:
            for line in range(0, pair_bytes, CACHE_LINE_BYTES):
                line_address = builder.add(prefetch_address, prefetch_address.type(line))
                emit_prefetch(builder, advance_address(line_address, loop.index, pair_bytes))
            for word in range(2 // packing):
                pair_address = advance_address(panel, loop.index, pair_bytes)
                weights = emit_load(builder, pair_address, word * pair_bytes // 2, words_type)
                weights = weights if packing == 2 else emit_unpack_bfloat16(builder, weights)
                for row_address, accumulator in zip(row_addresses, accumulators, strict=True):
                    input_address = advance_address(row_address, loop.index, 8 // packing)
                    scalar = emit_load(builder, input_address, 4 * word, ir.FloatType())
                    total = emit_multiply_add(builder, builder.load(accumulator), weights, scalar, packing)
                    builder.store(total, accumulator)
        for row, accumulator in enumerate(accumulators):
            emit_store(builder, sums, row * pair_bytes, builder.load(accumulator))

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        addresses = cgutils.unpack_tuple(builder, arguments[0])
        num_rows, num_pairs = cgutils.unpack_tuple(builder, arguments[1])
        for row_count in range(1, BLOCK_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", num_rows, num_rows.type(row_count))):
                emit_loop(builder, addresses, row_count, num_pairs, arguments[2])

    return numba.void(
        numba.types.UniTuple(numba.int64, 4), numba.types.UniTuple(numba.int64, 2), bias, itemsize
    ), emit_ir


@cache
def compile_kernel(itemsize: int) -> Any:
    """Return the kernel for rows of `itemsize`, which takes the address of a LINEAR_ARGS_DTYPE struct."""
    width = PANEL_WIDTHS[itemsize]
    vector_bytes = 4 * width
    group_bytes = ROW_GROUP_BYTES[itemsize]

    @numba.cfunc(numba.void(numba.types.voidptr), cache=True, **JIT_OPTIONS)
    def multiply_panels(args_address: Any) -> None:
        args = numba.carray(args_address, 1, LINEAR_ARGS_DTYPE)[0]
        thread = get_thread_index()
        num_threads = get_num_threads()
        num_pairs = args.in_features // 2
        num_panels = args.out_features // width
        row_bytes = args.in_features * itemsize
        if args.num_rows >= MIN_ROWS_TO_SPLIT:
            start_row = args.num_rows * thread // num_threads
            num_rows = args.num_rows * (thread + 1) // num_threads - start_row
            start_panel = 0
            end_panel = num_panels
        else:
            start_row = 0
            num_rows = args.num_rows
            start_panel = num_panels * thread // num_threads
            end_panel = num_panels * (thread + 1) // num_threads
        scratch = np.empty(BLOCK_ROWS * width, np.float32)
        sums = np.int64(scratch.ctypes.data)
        # Blocks have equal sizes, because one with few rows is bound by the latency of its additions.
        num_blocks = -(-num_rows // BLOCK_ROWS)
        blocks_per_group = max(4, group_bytes // (BLOCK_ROWS * row_bytes))
        for first_block in range(0, num_blocks, blocks_per_group):
            for panel in range(start_panel, end_panel):
                weights = args.weight + panel * num_pairs * vector_bytes
                bias = load_vector(args.bias + panel * vector_bytes, width, 4)
                for block in range(first_block, min(first_block + blocks_per_group, num_blocks)):
                    row = start_row + num_rows * block // num_blocks
                    row_count = start_row + num_rows * (block + 1) // num_blocks - row
                    addresses = sums, args.input + row * row_bytes, weights, weights + PREFETCH_BYTES
                    _multiply_block(addresses, (row_count, num_pairs), bias, itemsize)
                    for index in range(row_count):
                        result = load_vector(sums + index * vector_bytes, width, 4)
                        byte_offset = itemsize * ((row + index) * args.out_features + panel * width)
                        if args.swish:
                            result = result / (compute_exp(elementwise_max(result, -60) * -1) + 1)
                        if args.factor:
                            result = result * load_vector(args.factor + byte_offset, width, itemsize)
                        if args.residual:
                            result = result * args.scale + load_vector(args.residual + byte_offset, width, itemsize)
                        if itemsize == 2:
                            store_bfloat16(args.output + byte_offset, result)
                        else:
                            store_vector(args.output + byte_offset, result)
        scratch[0] = 0  # This keeps `scratch` alive: Numba frees an array after the last use of its name.

    return multiply_panels


def can_pack_weight(weight: Tensor) -> bool:
    """Return whether `weight` divides into panels, and bfloat16 represents it exactly."""
    if weight.shape[0] % PANEL_WIDTHS[weight.itemsize] or weight.shape[1] % 2:
        return False
    return weight.dtype == torch.bfloat16 or not weight.view(torch.int16)[:, ::2].count_nonzero()


def _allocate_panels(num_elements: int) -> Tensor:
    """Return bfloat16 storage in huge pages if the system has them, which makes reading it from memory faster."""
    if 2 * num_elements < HUGE_PAGE_BYTES:
        return torch.empty(num_elements, dtype=torch.bfloat16)
    mapping = mmap.mmap(-1, 2 * num_elements + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    storage = torch.frombuffer(mapping, dtype=torch.bfloat16)
    offset = -storage.data_ptr() % HUGE_PAGE_BYTES
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, offset, 2 * num_elements)
    return storage[offset // 2 :][:num_elements]


class PackedLinear:
    """Takes rows in the dtype of `weight`, which must pass `can_pack_weight`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        out_features, self.in_features = weight.shape
        self._dtype = weight.dtype
        width = PANEL_WIDTHS[weight.itemsize]
        panels = _allocate_panels(weight.numel())
        # This is a view of the panels with the elements in the order of `weight`.
        if weight.dtype == torch.bfloat16:
            panels = panels.view(-1, self.in_features // 2, width, 2).permute(0, 2, 1, 3)
        else:
            panels = panels.view(-1, self.in_features, width // 2, 2).permute(0, 3, 2, 1)
        panels.copy_(weight.view(panels.shape))
        self._bind_weights(panels, torch.zeros(out_features) if bias is None else bias.float())
        self._kernel_address = compile_kernel(weight.itemsize).address

    def _bind_weights(self, panels: Tensor, bias: Tensor) -> None:
        self.out_features = len(bias)
        self._panels = panels
        self._bias = bias
        self._layer_args = panels.data_ptr(), bias.data_ptr(), self.in_features, self.out_features
        self._args = np.empty(1, LINEAR_ARGS_DTYPE)
        self._args_address = self._args.ctypes.data

    def split_in_halves(self) -> list["PackedLinear"]:
        """Return a layer for each half of the output features, with no copy, or none if a panel spans both halves."""
        if len(self._panels) % 2:
            return []
        halves = [copy.copy(self), copy.copy(self)]
        for half, panels, bias in zip(halves, self._panels.chunk(2), self._bias.chunk(2), strict=True):
            half._bind_weights(panels, bias)
        return halves

    def multiply(self, rows: Tensor, swish: bool = False, factor: Tensor | None = None) -> Tensor:
        """Return the layer's output for `rows`, passed through SiLU if `swish`, and multiplied by any `factor`."""
        *batch_shape, in_features = rows.shape
        assert in_features == self.in_features and rows.dtype == self._dtype
        rows = rows.contiguous()
        output = rows.new_empty((*batch_shape, self.out_features))
        factor_address = 0 if factor is None else factor.data_ptr()
        self.launch_kernel(rows.data_ptr(), output.data_ptr(), rows.numel() // in_features, swish, factor_address)
        return output

    def launch_kernel(
        self,
        rows: int,
        output: int,
        num_rows: int,
        swish: bool = False,
        factor: int = 0,
        residual: int = 0,
        scale: float = 1,
    ) -> None:
        """Do as `multiply` on addresses. With `residual`, store `residual + scale * result`.

        `factor` and `residual` have the shape of `output`, and may be equal to it.
        """
        self._args[0] = (rows, output, num_rows, swish, factor, residual, *self._layer_args, scale)
        launch_parallel(self._kernel_address, self._args_address, torch.get_num_threads())

    def select_rows(self, indices: Tensor) -> Tensor:
        """Return `unpack_weight()[indices]`, without unpacking the other rows."""
        row_shape = self._panels.shape[: 2 if self._dtype == torch.bfloat16 else 3]
        rows = self._panels[torch.unravel_index(indices, row_shape)]
        return rows.reshape(*indices.shape, self.in_features).to(self._dtype)

    def unpack_weight(self) -> Tensor:
        """Return the weight as [out_features, in_features]."""
        return self._panels.reshape(self.out_features, -1).to(self._dtype)
