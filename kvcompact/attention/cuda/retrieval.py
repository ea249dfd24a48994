"""Builds the metadata of the Triton retrieval kernels, and launches them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from kvcompact.attention.backend import AttentionSpec, OffloadedSegmentInput
from kvcompact.attention.cuda.kernel_arguments import get_host_arguments, get_strided_arguments
from kvcompact.attention.dense import LogitParams
from kvcompact.attention.offloaded_kv import OffloadedKV
from kvcompact.attention.upload import upload_arrays
from kvcompact.kernels.cuda import retrieval
from kvcompact.kernels.cuda.common import COMPILER_OPTIONS
from kvcompact.kv_cache.segments import Counts, get_ragged_indices

# Segments are split until a launch has about this many programs per multiprocessor. They mostly wait for host memory.
PROGRAMS_PER_SM = 8
MAX_SPLITS = retrieval.MAX_PARTIALS.value - 1
SCAN_WARPS = 4


class OffloadedQueries(NamedTuple):
    """The new tokens of one request, with the device copy of its offloaded segment's table."""

    tokens: range  # Indices in the batch.
    segment: OffloadedSegmentInput
    table: Tensor


class RetrievalLauncher:
    """Its launches and the addresses that they use depend only on the number of queries, not on their segments.

    A row of `queries` has the fields that `kernels.cuda.retrieval` lists before CACHE_STEP.
    """

    def __init__(self, spec: AttentionSpec, num_sms: int, storage: OffloadedKV, queries: Counts) -> None:
        self._spec = spec
        self._storage = storage
        self._device = storage.sketches.codes.device
        self._num_queries = len(queries)
        self._num_extra_splits = num_sms * PROGRAMS_PER_SM // spec.num_kv_heads
        self._num_splits = min(self._num_queries + self._num_extra_splits, self._num_queries * MAX_SPLITS)
        self._buffer = self._upload_metadata(queries)

    def update_queries(self, queries: Counts) -> None:
        """Overwrite the metadata in place for the same number of other `queries`."""
        self._buffer.copy_(self._upload_metadata(queries))

    def _upload_metadata(self, fields: Counts) -> Tensor:
        """Return all fields of the queries, followed by the splits."""
        cache_step = next(self._storage.fetch_cache.step_counter) if self._storage.fetch_cache else 0
        block_counts = fields[:, retrieval.NUM_BLOCKS.value]
        extra_splits = block_counts * self._num_extra_splits // max(1, int(block_counts.sum()))
        split_counts = np.minimum(np.minimum(1 + extra_splits, MAX_SPLITS), block_counts)
        first_partials = np.cumsum(split_counts + 1) - (split_counts + 1)
        # No query has the split MAX_SPLITS, so the programs of the unused rows return at once.
        splits = np.tile([0, MAX_SPLITS], (self._num_splits, 1))
        splits[: split_counts.sum()] = np.column_stack(get_ragged_indices(split_counts))
        records = np.column_stack((fields, np.full(len(fields), cache_step), first_partials, split_counts))
        return upload_arrays((records, splits), torch.int64, self._device)

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams, output: Tensor, lse: Tensor) -> None:
        """Merge retrieval into `output` and `lse`, which hold the attention over the page pool without sinks."""
        storage = self._storage
        sketches = storage.sketches
        num_kv_heads = self._spec.num_kv_heads
        num_query_heads, _, head_dim = queries.shape
        min_dot_size = retrieval.MIN_DOT_SIZE.value
        block_dim = max(min_dot_size, next_power_of_2(head_dim))
        sizes: dict[str, Any] = {"QUERY_HEADS": num_query_heads, "DIM": head_dim, "BLOCK_D": block_dim}
        constants = sizes | {
            "SOFTCAP": float(logit_params.softcap or 0),
            "GROUP": self._spec.group_size,
            "CODE_BYTES": sketches.code_bits // 8,
            "BLOCK_G": max(min_dot_size, next_power_of_2(self._spec.group_size)),
            "BLOCK_B": next_power_of_2(max(min_dot_size, sketches.code_bits) // 8),
            **COMPILER_OPTIONS,
        }
        records, splits = self._buffer.tensor_split([self._num_queries * retrieval.QUERY_FIELDS.value])
        projected_queries = lse.new_empty(self._num_queries, num_query_heads, sketches.code_bits)
        partial_lse = lse.new_empty(self._num_queries + self._num_splits, num_query_heads)
        partials = lse.new_empty(*partial_lse.shape, block_dim)
        buffers = projected_queries, torch.empty_like(partial_lse), partials, partial_lse, records
        inputs = *buffers, *get_strided_arguments(queries)
        layer_arguments = *get_host_arguments(storage.host_tensors), layer * num_kv_heads, float(logit_params.scale)
        retrieval.prepare_queries[self._num_queries, num_kv_heads, 1 + math.ceil(sketches.code_bits / min_dot_size)](
            *inputs, sketches.query_projection, *layer_arguments, **constants
        )
        log2_threshold = math.log2(storage.fetch_threshold) if storage.fetch_threshold else -math.inf
        cache = storage.fetch_cache
        cache_tensors = (cache.vectors, cache.slots, cache.stamps) if cache else (None, None, None)
        for fetch in (False, True):
            retrieval.scan_sketches[self._num_splits, num_kv_heads](
                *inputs, splits, lse, storage.num_fetched_tokens, sketches.codes, sketches.scales, sketches.means,
                sketches.factors, *cache_tensors, *layer_arguments, log2_threshold, FETCH=fetch,
                NUM_HEADS=len(sketches.query_projection), **constants, num_warps=SCAN_WARPS, num_stages=1,
            )  # fmt: skip
        retrieval.merge_retrieved[self._num_queries, num_query_heads](
            output, lse, partials, partial_lse, records, **sizes, **COMPILER_OPTIONS
        )
