"""Paged batches with offloaded segments, in which a few planted tokens draw most of each query's attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from workload import RequestShape, Workload, WorkloadConfig

from kvcompact.attention.backend import AttentionMetadata, OffloadedSegmentInput, RequestAttentionInput
from kvcompact.attention.dense import AttentionState, build_causal_mask, compute_grouped_attention
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.attention.offloaded_kv import OffloadedKV
from kvcompact.attention.retrieval_reference import compute_retrieval_attention
from kvcompact.config.offload import DEFAULT_FETCH_THRESHOLD, PAGES_PER_SKETCH_BLOCK, SKETCH_BLOCK_TOKENS
from kvcompact.kernels.cpu.capabilities import supports_int8_dot
from kvcompact.kernels.int8 import quantize_slots
from kvcompact.kv_cache.segments import OffloadedSegment
from kvcompact.offload.host_pool import create_host_pool
from kvcompact.retrieval.fetch_cache import FetchCache
from kvcompact.retrieval.sketch import SketchTensors

# The scaled logit of a planted token is about this much above that of a random one.
PLANTED_LOGIT = 7
REFERENCE_SLOTS = 2048
# On x86, sparse prefill's weights have errors of a few percent, which also move some tokens across the threshold.
SPARSE_PREFILL_TOLERANCE = 0.025


class OffloadShape(NamedTuple):
    query_length: int
    past_length: int  # The number of tokens on the device before the new ones.
    num_blocks: int  # The number of offloaded sketch blocks.
    uses_retrieval: bool = True
    is_prompt: bool = False


@dataclass(frozen=True)
class RetrievalConfig:
    fetch_threshold: float = DEFAULT_FETCH_THRESHOLD
    code_bits: int | None = None  # By default, one bit per channel.
    int8: bool = False
    has_fetch_cache: bool = True
    num_planted_tokens: int = 24  # For each request and KV head.


class OffloadWorkload(Workload):
    def __init__(
        self, shapes: Sequence[OffloadShape], config: WorkloadConfig, retrieval: RetrievalConfig, device: str = "cpu"
    ) -> None:
        requests = tuple(RequestShape(shape.query_length, shape.past_length) for shape in shapes)
        super().__init__(replace(config, requests=requests, compacted_format="none"), device)
        self._retrieval = retrieval
        self._num_heads = config.num_layers * config.num_kv_heads
        self._first_head = self.layer * config.num_kv_heads
        block_counts = [shape.num_blocks for shape in shapes]
        num_blocks = sum(block_counts)
        self.storage = self._create_storage(max(1, num_blocks))
        page_ids = self._rng.permutation(self._num_heads * num_blocks * PAGES_PER_SKETCH_BLOCK).astype(np.int32)
        boundaries = np.cumsum(block_counts)[:-1]
        tables = np.split(page_ids.reshape(self._num_heads, -1), boundaries * PAGES_PER_SKETCH_BLOCK, 1)
        sketch_ids = np.split(self._rng.permutation(num_blocks).astype(np.int32), boundaries)
        for index, (shape, queries) in enumerate(zip(shapes, self._split_tokens(self.queries), strict=True)):
            segment = OffloadedSegment(tables[index].copy(), sketch_ids[index])
            if shape.num_blocks:
                self._fill_segment(segment, queries)
            offloaded = OffloadedSegmentInput(segment, self.storage, shape.uses_retrieval, shape.is_prompt)
            self.requests[index] = replace(self.requests[index], segments=[offloaded, *self.requests[index].segments])

    def _split_tokens(self, tensor: Tensor) -> Sequence[Tensor]:
        return tuple(tensor.split([request.query_length for request in self.requests], 1))

    def _create_storage(self, num_blocks: int) -> OffloadedKV:
        config = self.config
        device = self.queries.device
        num_pages = num_blocks * self._num_heads * PAGES_PER_SKETCH_BLOCK
        pool_arguments = num_pages, config.head_dim, config.dtype, self._retrieval.int8
        if device.type == "cuda":
            host_pool = create_host_pool(device, *pool_arguments)
            host_pool.commit_pages(num_pages)
            host_tensors = host_pool.tensors
        else:
            host_tensors = KVCacheTensors.create_for_host(
                *pool_arguments, lambda shape, dtype: torch.empty(shape, dtype=dtype)
            )
        code_bits = self._retrieval.code_bits or config.head_dim
        sketches = SketchTensors.create_empty(num_blocks, self._num_heads, config.head_dim, code_bits, device)
        sketches.set_projections(*(1 + self.sample_normal(2, self._num_heads, config.head_dim).float().abs() / 4))
        fetch_counter = torch.zeros((), dtype=torch.int64, device=device)
        fetch_cache = None
        if self._retrieval.has_fetch_cache:
            fetch_cache = FetchCache(num_blocks, self._num_heads, config.head_dim, config.dtype, device)
        return OffloadedKV(host_tensors, sketches, self._retrieval.fetch_threshold, fetch_counter, fetch_cache)

    def _fill_segment(self, segment: OffloadedSegment, queries: Tensor) -> None:
        config = self.config
        device = queries.device
        shape = 2, self._num_heads, len(segment.sketch_ids)
        blocks = self.sample_normal(*shape, SKETCH_BLOCK_TOKENS, config.head_dim)
        blocks += self.sample_normal(*shape, 1, config.head_dim) / 2
        keys, values = blocks.flatten(2, 3)
        for head, group_queries in enumerate(queries.chunk(config.num_kv_heads), self._first_head):
            candidates = group_queries.flatten(0, 1)
            tokens = self._rng.choice(segment.num_tokens, self._retrieval.num_planted_tokens, replace=False)
            targets = candidates[self._rng.integers(len(candidates), size=len(tokens))]
            keys[head, tokens] += targets * (PLANTED_LOGIT * config.head_dim**-0.5)
        sources: Sequence[Tensor] = keys.flatten(0, 1), values.flatten(0, 1)
        if self._retrieval.int8:
            indices = torch.arange(len(sources[0]), device=device)
            sources = quantize_slots(sources[0], sources[1], torch.zeros_like(indices), indices, len(indices))
        page_ids = torch.from_numpy(segment.table).to(device).flatten().long()
        for pool, source in zip(self.storage.host_tensors.get_tensors().values(), sources, strict=True):
            pool.index_copy_(0, page_ids, source.view(-1, *pool.shape[1:]))
        block_ids = torch.from_numpy(segment.sketch_ids).to(device).long()
        is_first_block = torch.arange(len(block_ids), device=device) == 0
        self.storage.sketches.write_blocks(block_ids, blocks[0], blocks[1], is_first_block)

    def compute_expected_attention(self, exact: bool = False) -> Tensor:
        """Return the retrieval reference, which adds to the fetch counter, or with `exact` dense attention."""
        parts = map(self._split_tokens, (self.queries, self.keys, self.values))
        states = [self._attend_request(*inputs, exact=exact) for inputs in zip(self.requests, *parts, strict=True)]
        outputs = [state.add_sinks(self.logit_params.sinks).output.flatten(0, 1) for state in states]
        return torch.cat(outputs, 1).transpose(0, 1)

    def _attend_request(
        self, request: RequestAttentionInput, queries: Tensor, new_keys: Tensor, new_values: Tensor, *, exact: bool
    ) -> AttentionState:
        raw = request.raw_slots
        heads = range(self._first_head, self._num_heads)
        past_end = raw.end - request.query_length
        past = torch.stack([self.get_slot_ids(raw.table, head, raw.start, past_end) for head in heads])
        keys = torch.cat((self.pools["keys"][past], new_keys), 1).float()
        values = torch.cat((self.pools["values"][past], new_values), 1).float()
        queries = queries.unflatten(0, (len(heads), -1)).float()
        positions = torch.arange(keys.shape[1], device=keys.device)
        mask = build_causal_mask(positions[past.shape[1] :], positions)
        state = compute_grouped_attention(queries, keys, values, mask, self.logit_params)
        segment = request.segments[0]
        assert isinstance(segment, OffloadedSegmentInput)
        if not segment.slots.num_tokens:
            return state
        if segment.uses_retrieval and not exact:
            options = self.logit_params, segment.is_prompt and queries.is_cpu and supports_int8_dot()
            return state.merge_state(compute_retrieval_attention(queries, segment, heads.start, state.lse, *options))
        keys, values = self.storage.read_pages(torch.from_numpy(segment.slots.table[heads]).to(keys.device))
        # Merging a part at a time bounds the memory of the logits.
        for part in zip(keys.float().split(REFERENCE_SLOTS, 1), values.float().split(REFERENCE_SLOTS, 1), strict=True):
            state = state.merge_state(compute_grouped_attention(queries, *part, None, self.logit_params))
        return state

    def run_attention(self, metadata: AttentionMetadata) -> Tensor:
        metadata.store_kv(self.layer, self.keys, self.values)
        return metadata.compute_attention(self.layer, self.queries, self.logit_params)

    def pop_fetch_count(self) -> int:
        """Return the fetch counter, and reset it."""
        fetch_count = int(self.storage.num_fetched_tokens)
        self.storage.num_fetched_tokens.zero_()
        return fetch_count


def get_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the error by norm. Rounding can move one token across the threshold, so no maximum error is bounded."""
    assert actual.shape == expected.shape
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf))
