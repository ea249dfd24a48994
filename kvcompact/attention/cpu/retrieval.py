"""Adds retrieval over offloaded segments to the attention over the tokens in the page pool."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionSpec, OffloadedSegmentInput
from kvcompact.attention.cpu.launcher import pack_layer_args
from kvcompact.attention.dense import AttentionState, LogitParams
from kvcompact.attention.retrieval_reference import compute_retrieval_attention
from kvcompact.kernels.sketch_format import PREFILL_THRESHOLD_FACTOR


class RetrievalQueries(NamedTuple):
    tokens: range  # Indices in the batch.
    segment: OffloadedSegmentInput


class _RetrievalLauncher:
    """Launches kernels that take a RETRIEVAL_ARGS_DTYPE struct, and update the rows of the queries in `result`."""

    def __init__(
        self,
        dtype: torch.dtype,
        spec: AttentionSpec,
        requests: Sequence[RetrievalQueries],
        result: AttentionState,
        item_tokens: int,
        threshold: float,
    ) -> None:
        # These modules import Numba, which is not installed on every platform.
        from kvcompact.kernels.cpu import fetch, intrinsics

        self._dtype = dtype
        self._spec = spec
        self._storage = storage = requests[0].segment.storage
        self._launch_parallel = intrinsics.launch_parallel
        host_tensors = storage.host_tensors
        sketches = storage.sketches
        # The structs hold addresses only, so this list keeps the arrays and tensors alive.
        self._referenced: list[object] = [result]
        records = []
        for tokens, segment in requests:
            table = np.ascontiguousarray(segment.slots.table, np.int32)
            sketch_ids = np.ascontiguousarray(segment.slots.sketch_ids, np.int32)
            self._referenced += table, sketch_ids
            fields = table.ctypes.data, table.shape[1], sketch_ids.ctypes.data, len(sketch_ids)
            records += [(token, min(item_tokens, tokens.stop - token), *fields) for token in tokens[::item_tokens]]
        self._query_records = np.array(records, fetch.QUERY_DTYPE)
        self._fetch_counts = np.zeros(torch.get_num_threads(), np.int64)
        sketch_pools = sketches.codes, sketches.scales, sketches.means, sketches.factors, sketches.query_projection
        self._step_args = (
            math.log(threshold) if threshold else -math.inf,
            host_tensors.keys.data_ptr(), host_tensors.values.data_ptr(),
            0 if host_tensors.slot_params is None else host_tensors.slot_params.data_ptr(),
            *(pool.data_ptr() for pool in sketch_pools), len(sketches.query_projection), spec.num_kv_heads,
            result.output.data_ptr(), result.lse.data_ptr(), self._query_records.ctypes.data, len(records),
            self._query_records["num_blocks"].max(), self._fetch_counts.ctypes.data,
        )  # fmt: skip
        self._args = np.empty(1, fetch.RETRIEVAL_ARGS_DTYPE)
        self._args_address = self._args.ctypes.data

    def _launch_kernels(
        self, kernels: Sequence[Any], layer: int, queries: Tensor, logit_params: LogitParams, *extra_args: int
    ) -> None:
        queries, layer_args = pack_layer_args(queries, self._dtype, layer * self._spec.num_kv_heads, logit_params)
        self._args[0] = layer_args + self._step_args + extra_args
        self._fetch_counts.fill(0)
        for kernel in kernels:
            self._launch_parallel(kernel.address, self._args_address, len(self._fetch_counts))
        self._storage.num_fetched_tokens.add_(sum(self._fetch_counts.tolist()))


class NumbaRetrieval(_RetrievalLauncher):
    """Selects tokens with the sketches."""

    def __init__(
        self, dtype: torch.dtype, spec: AttentionSpec, requests: Sequence[RetrievalQueries], result: AttentionState
    ) -> None:
        from kvcompact.kernels.cpu import retrieval

        storage = requests[0].segment.storage
        has_chunks = any(len(request.tokens) > 1 for request in requests)
        item_tokens = retrieval.get_max_item_tokens(spec.group_size) if has_chunks else 1
        super().__init__(dtype, spec, requests, result, item_tokens, storage.fetch_threshold)
        shape = spec.group_size, item_tokens, storage.host_tensors.head_dim, storage.sketches.code_bits
        itemsizes = dtype.itemsize, storage.host_tensors.keys.itemsize
        self._compile_kernel = partial(retrieval.compile_kernel, *shape, *itemsizes)

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams) -> None:
        self._launch_kernels([self._compile_kernel(bool(logit_params.softcap))], layer, queries, logit_params, 0, 0)


class NumbaSparsePrefill(_RetrievalLauncher):
    """Selects tokens for one request's prompt chunk with 8-bit copies of the keys, one KV head at a time."""

    def __init__(
        self, dtype: torch.dtype, spec: AttentionSpec, request: RetrievalQueries, result: AttentionState
    ) -> None:
        from kvcompact.kernels.cpu import sparse_prefill

        storage = request.segment.storage
        item_tokens = sparse_prefill.get_max_item_tokens(spec.group_size)
        super().__init__(
            dtype, spec, [request], result, item_tokens, storage.fetch_threshold * PREFILL_THRESHOLD_FACTOR
        )
        head_dim = storage.host_tensors.head_dim
        host_itemsize = storage.host_tensors.keys.itemsize
        self._quantize_kernel = sparse_prefill.compile_quantize_kernel(head_dim, host_itemsize)
        self._compile_kernel = partial(
            sparse_prefill.compile_attention_kernel, spec.group_size, head_dim, dtype.itemsize, host_itemsize
        )
        self._quantized_bytes = len(request.segment.slots.sketch_ids) * sparse_prefill.get_block_bytes(head_dim)

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams) -> None:
        kernels = self._quantize_kernel, self._compile_kernel(bool(logit_params.softcap))
        quantized_keys = torch.empty(self._quantized_bytes, dtype=torch.uint8)
        for kv_head in range(self._spec.num_kv_heads):
            self._launch_kernels(kernels, layer, queries, logit_params, kv_head, quantized_keys.data_ptr())


class FallbackRetrieval:
    """Runs the PyTorch reference, for a dtype or a platform that the Numba kernel does not support."""

    def __init__(self, spec: AttentionSpec, requests: Sequence[RetrievalQueries], result: AttentionState) -> None:
        self._spec = spec
        self._requests = requests
        self._result = result

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams) -> None:
        head_shape = self._spec.num_kv_heads, -1
        for tokens, segment in self._requests:
            rows = slice(tokens.start, tokens.stop)
            state = AttentionState(*(tensor[rows].transpose(0, 1).unflatten(0, head_shape) for tensor in self._result))
            grouped_queries = queries[:, rows].unflatten(0, head_shape)
            first_head = layer * self._spec.num_kv_heads
            retrieved = compute_retrieval_attention(grouped_queries, segment, first_head, state.lse, logit_params)
            for destination, source in zip(state, state.merge_state(retrieved), strict=True):
                destination.copy_(source)
