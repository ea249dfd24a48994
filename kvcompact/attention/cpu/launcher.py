"""Packs segment descriptors into the argument structs of the Numba attention kernels, and launches the kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionSpec
from kvcompact.attention.cpu.descriptors import SegmentDescriptor
from kvcompact.attention.dense import AttentionState, LogitParams
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kernels.cpu import capabilities


def pack_layer_args(
    queries: Tensor, dtype: torch.dtype, first_head: int, logit_params: LogitParams
) -> tuple[Tensor, tuple[float, ...]]:
    """Return the leading fields of a kernel's argument struct, and the queries that must outlive the launch."""
    if queries.stride(2) != 1 or queries.dtype != dtype:
        queries = queries.to(dtype).contiguous()
    return queries, (
        queries.data_ptr(),
        *queries.stride()[:2],
        first_head,
        logit_params.scale,
        logit_params.softcap or 0,
    )


class KernelLauncher:
    """Runs the decode kernel if every descriptor has one query token, or the prefill kernel if all have several."""

    def __init__(
        self,
        kv_tensors: KVCacheTensors,
        spec: AttentionSpec,
        descriptors: Sequence[SegmentDescriptor],
        result: AttentionState,
    ) -> None:
        """The kernels write the rows of the descriptors' tokens in `result`, [tokens, query_heads, head_dim]."""
        # These modules import Numba, which is not installed on every platform.
        from kvcompact.kernels.cpu import decode, intrinsics, kernel_args, prefill

        self._spec = spec
        self._dtype = kv_tensors.keys.dtype
        self._launch_parallel = intrinsics.launch_parallel
        self._num_threads = torch.get_num_threads()
        kernel_shape = spec.group_size, kv_tensors.head_dim, self._dtype.itemsize
        if descriptors[0].num_tokens == 1:
            self._attention_kernel, self._merge_kernel = decode.compile_kernels(*kernel_shape)
        else:
            packing = 2 if capabilities.supports_bf16_dot(self._dtype) else 1
            self._attention_kernel = prefill.compile_kernel(*kernel_shape, capabilities.get_block_lanes(), packing)
            self._merge_kernel = None

        # The structs hold addresses only, so this list keeps the arrays and tensors alive.
        self._referenced: list[object] = [result]
        self._segments = np.array(self._pack_descriptors(descriptors), kernel_args.SEGMENT_DTYPE)
        self._nope_segments = self._segments.copy()
        self._nope_segments["rotation"] = 0
        num_partials = len(descriptors) * spec.num_kv_heads + self._num_threads
        self._partials = np.empty((num_partials, spec.group_size, kv_tensors.head_dim + 2), np.float32)
        self._step_args = (
            kv_tensors.has_bias,
            spec.num_kv_heads, spec.rope.pairs, spec.sliding_window, result.output.data_ptr(), result.lse.data_ptr(),
            self._segments.ctypes.data, len(descriptors), self._partials.ctypes.data, 0,
        )  # fmt: skip
        self._args = np.empty(1, kernel_args.ATTENTION_ARGS_DTYPE)
        self._args_address = self._args.ctypes.data

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams) -> None:
        queries, layer_args = pack_layer_args(queries, self._dtype, layer * self._spec.num_kv_heads, logit_params)
        self._args[0] = layer_args + self._step_args
        if layer in self._spec.nope_layers:
            self._args["segments"] = self._nope_segments.ctypes.data
        self._launch_parallel(self._attention_kernel.address, self._args_address, self._num_threads)
        if self._merge_kernel:
            self._merge_kernel.ctypes(self._args_address)

    def _pack_descriptors(self, descriptors: Sequence[SegmentDescriptor]) -> list[tuple[int, ...]]:
        """Return the fields of `kernel_args.SEGMENT_DTYPE` for each of `descriptors`."""
        shifts = torch.tensor([-descriptor.position_offset for descriptor in descriptors])
        rotations = torch.cat(self._spec.rope.turn(shifts), -1).numpy()
        records: list[tuple[int, ...]] = []
        for descriptor, rotation in zip(descriptors, rotations, strict=True):
            table = np.ascontiguousarray(descriptor.table, np.int32)
            ends = np.ascontiguousarray(descriptor.ends, np.int64)
            pool = descriptor.kv_tensors
            self._referenced += pool, table, ends, rotation
            records.append((
                table.ctypes.data, table.shape[1], descriptor.start, ends.ctypes.data, descriptor.first_token,
                descriptor.num_tokens, rotation.ctypes.data if descriptor.position_offset else 0,
                descriptor.is_compacted, descriptor.is_int8, pool.keys.data_ptr(), pool.values.data_ptr(),
                0 if pool.slot_params is None else pool.slot_params.data_ptr(),
                pool.slots_per_cell if descriptor.is_int8 else 1,
            ))  # fmt: skip
        return records
