"""One step's attention on a CPU. Assigns each request to the decode kernel, the prefill kernel or the fallback."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionSpec, OffloadedSegmentInput, RequestAttentionInput
from kvcompact.attention.cpu.descriptors import SegmentDescriptor, describe_segments
from kvcompact.attention.cpu.fallback import FallbackAttention
from kvcompact.attention.cpu.launcher import KernelLauncher
from kvcompact.attention.cpu.retrieval import FallbackRetrieval, NumbaRetrieval, NumbaSparsePrefill, RetrievalQueries
from kvcompact.attention.dense import AttentionState, LogitParams
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kernels.cpu import capabilities
from kvcompact.kv_cache.segments import Counts
from kvcompact.settings import PAGE_SLOTS

# One prefill block takes as long as the decode kernel takes for this fraction of the block's queries.
DECODE_BREAK_EVEN_FRACTION = 0.2
# From this query length on, PyTorch's attention on AMX matrix units is faster than the Numba kernels.
MIN_AMX_QUERY_LENGTH = 64
# The retrieval kernel has one bit of an int64 for each query head of a group.
MAX_RETRIEVAL_GROUP_SIZE = 64

_LayerRunner = KernelLauncher | FallbackAttention | NumbaRetrieval | NumbaSparsePrefill | FallbackRetrieval


class CpuAttentionMetadata:
    def __init__(
        self, kv_tensors: KVCacheTensors, spec: AttentionSpec, requests: Sequence[RequestAttentionInput]
    ) -> None:
        num_tokens = sum(request.query_length for request in requests)
        self._key_slots = kv_tensors.keys.flatten(0, 1)
        self._value_slots = kv_tensors.values.flatten(0, 1)
        self._result = AttentionState(
            torch.empty(num_tokens, spec.num_query_heads, kv_tensors.head_dim),
            torch.empty(num_tokens, spec.num_query_heads, 1),
        )
        self._runners = _create_runners(kv_tensors, spec, requests, self._result)
        slot_mapping = np.concatenate([_get_slot_mapping(request) for request in requests], 1)
        self._slot_mappings = torch.from_numpy(slot_mapping.reshape(-1, spec.num_kv_heads, num_tokens)).unbind()

    def store_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        indices = (self._slot_mappings[layer],)
        self._key_slots.index_put_(indices, keys)
        self._value_slots.index_put_(indices, values)

    def compute_attention(self, layer: int, queries: Tensor, logit_params: LogitParams) -> Tensor:
        for runner in self._runners:
            runner.run_layer(layer, queries, logit_params)
        output, lse = self._result
        if logit_params.sinks is None:
            return output.to(queries.dtype, copy=True)
        return (output * (lse - logit_params.sinks[:, None]).sigmoid()).to(queries.dtype)


def _create_runners(
    kv_tensors: KVCacheTensors, spec: AttentionSpec, requests: Sequence[RequestAttentionInput], result: AttentionState
) -> list[_LayerRunner]:
    """Return runners that together write every row of `result`."""
    dtype = kv_tensors.keys.dtype
    can_use_numba = capabilities.supports_numba(dtype) and kv_tensors.head_dim % 4 == 0
    has_amx = dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    max_decode_length = max(1, DECODE_BREAK_EVEN_FRACTION * capabilities.get_block_lanes() / spec.group_size)
    describe = partial(describe_segments, kv_tensors=kv_tensors, sliding_window=spec.sliding_window)
    decode_descriptors: list[SegmentDescriptor] = []
    prefill_descriptors: list[SegmentDescriptor] = []
    retrieval_requests: list[RetrievalQueries] = []
    runners: list[_LayerRunner] = []
    batch_offset = 0
    for request in requests:
        tokens = range(request.query_length)
        if not can_use_numba or (has_amx and len(tokens) >= MIN_AMX_QUERY_LENGTH):
            runners.append(FallbackAttention(kv_tensors, spec, list(describe(request, batch_offset, tokens)), result))
        elif len(tokens) > max_decode_length:
            prefill_descriptors += describe(request, batch_offset, tokens)
        else:
            for token in tokens:
                decode_descriptors += describe(request, batch_offset, range(token, token + 1))
        retrieval_requests += (
            RetrievalQueries(range(batch_offset, batch_offset + len(tokens)), segment)
            for segment in request.segments
            if isinstance(segment, OffloadedSegmentInput) and segment.uses_retrieval and segment.slots.num_tokens
        )
        batch_offset += len(tokens)
    runners += [
        KernelLauncher(kv_tensors, spec, descriptors, result)
        for descriptors in (decode_descriptors, prefill_descriptors)
        if descriptors
    ]
    # Retrieval runs last, because its threshold is relative to the total weight that the other runners found.
    if can_use_numba and capabilities.supports_int8_dot():
        prompts = [request for request in retrieval_requests if request.segment.is_prompt]
        runners += [NumbaSparsePrefill(dtype, spec, request, result) for request in prompts]
        retrieval_requests = [request for request in retrieval_requests if not request.segment.is_prompt]
    if retrieval_requests and can_use_numba and spec.group_size <= MAX_RETRIEVAL_GROUP_SIZE:
        runners.append(NumbaRetrieval(dtype, spec, retrieval_requests, result))
    elif retrieval_requests:
        runners.append(FallbackRetrieval(spec, retrieval_requests, result))
    return runners


def _get_slot_mapping(request: RequestAttentionInput) -> Counts:
    """Return the pool indices, [heads, tokens], of the slots for the new tokens of `request`."""
    slots = request.raw_slots
    columns, offsets = np.divmod(np.arange(slots.end - request.query_length, slots.end), PAGE_SLOTS)
    return slots.table[:, columns].astype(np.int64) * PAGE_SLOTS + offsets
