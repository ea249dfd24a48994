"""Random paged batches, and a slot-by-slot reference implementation that shares no code with the kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import (
    AttentionBackend,
    AttentionSpec,
    CompactedSegmentInput,
    RawSegmentInput,
    RequestAttentionInput,
)
from kvcompact.attention.dense import LogitParams
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.config.engine import CompactedFormat
from kvcompact.kernels.rope import Rope
from kvcompact.kv_cache.segments import CompactedSegment, Counts, PageIds, SlotRange, count_pages
from kvcompact.settings import PAGE_SLOTS

BackendFactory = Callable[[KVCacheTensors, AttentionSpec], AttentionBackend]

# The maximum absolute error on inputs of unit variance: a few ULPs of each dtype.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3.2e-2}
# The number of unquantized slots at the start of an int8 segment.
PREFIX_LENGTH = 21
FIRST_INT8_PAGE = count_pages(PREFIX_LENGTH)
# The reference computes the logits of this many new tokens at a time, which bounds its memory.
REFERENCE_CHUNK_TOKENS = 1024


@dataclass(frozen=True)
class RequestShape:
    query_length: int
    past_length: int  # The number of raw tokens before the new ones.
    max_compacted_length: int = 0  # The length of the longest compacted head, or 0 for no compacted segment.


@dataclass(frozen=True)
class WorkloadConfig:
    requests: tuple[RequestShape, ...]
    num_query_heads: int = 6
    num_kv_heads: int = 2
    head_dim: int = 64
    rotary_dim: int | None = None
    dtype: torch.dtype = torch.float32
    sliding_window: int = 0
    softcap: float | None = None
    has_sinks: bool = False
    compacted_format: CompactedFormat = "plain"
    share_segments: bool = False  # Whether requests with equal `max_compacted_length` share one compacted segment.
    num_layers: int = 2
    first_page: int = 0
    nope_layers: tuple[int, ...] = ()


class Workload:
    """A pool of random slots in shuffled pages, and one step's new tokens for the last layer."""

    def __init__(self, config: WorkloadConfig, device: str = "cpu", seed: int = 0) -> None:
        self.config = config
        self.layer = config.num_layers - 1
        self._rng = np.random.default_rng(seed)
        self._generator = torch.Generator(device).manual_seed(seed)
        self._device = device
        num_heads = config.num_layers * config.num_kv_heads
        shapes = [(shape, self._sample_lengths(shape.max_compacted_length, num_heads)) for shape in config.requests]
        num_pages = sum(
            num_heads * count_pages(2 * PAGE_SLOTS + shape.past_length + shape.query_length)
            + int((-(-lengths // PAGE_SLOTS)).sum())
            for shape, lengths in shapes
        )
        self._free_pages = self._rng.permutation(num_pages).astype(np.int32) + config.first_page
        self.kv_tensors = KVCacheTensors.create_empty(
            config.first_page + num_pages, config.head_dim, config.dtype, torch.device(device), config.compacted_format
        )
        self.pools = self.kv_tensors.get_slot_views()
        for name, pool in self.pools.items():
            if name != "slot_params" or config.compacted_format == "plain":
                pool[config.first_page * PAGE_SLOTS :].normal_(generator=self._generator)
        num_pairs = (config.rotary_dim or config.head_dim) // 2
        rope = Rope(10000 ** -(torch.arange(num_pairs, dtype=torch.float64, device=device) / num_pairs))
        self.spec = AttentionSpec(
            config.num_query_heads, config.num_kv_heads, rope, config.sliding_window, config.nope_layers
        )
        self._segments: dict[int, CompactedSegment] = {}
        self.requests = [self._create_request(shape, lengths) for shape, lengths in shapes]
        num_tokens = sum(shape.query_length for shape in config.requests)
        # The memory layout is token-major, like that of a model's projections.
        self.queries = self.sample_normal(num_tokens, config.num_query_heads, config.head_dim).transpose(0, 1)
        self.keys = self.sample_normal(num_tokens, config.num_kv_heads, config.head_dim).transpose(0, 1)
        self.values = self.sample_normal(num_tokens, config.num_kv_heads, config.head_dim).transpose(0, 1)
        sinks = self.sample_normal(config.num_query_heads) if config.has_sinks else None
        self.logit_params = LogitParams(config.head_dim**-0.5, config.softcap, sinks)

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).to(self.config.dtype)

    def _sample_lengths(self, max_length: int, num_heads: int) -> Counts:
        """Return head lengths that are as skewed as a trained compactor's. The last head is the longest."""
        lengths = np.ceil(max_length * self._rng.random(num_heads) ** 7).astype(np.int64)
        lengths[-1] = max_length
        if max_length and self.config.compacted_format == "int8":
            lengths += FIRST_INT8_PAGE * PAGE_SLOTS - 1
        return lengths

    def _allocate_table(self, lengths: Counts) -> PageIds:
        table = np.full((len(lengths), count_pages(int(lengths.max()))), -1, np.int32)
        is_used = np.arange(table.shape[1]) * PAGE_SLOTS < lengths[:, None]
        table[is_used], self._free_pages = np.split(self._free_pages, [is_used.sum()])
        return table

    def _create_request(self, shape: RequestShape, lengths: Counts) -> RequestAttentionInput:
        start = int(self._rng.integers(2 * PAGE_SLOTS))
        end = start + shape.past_length + shape.query_length
        raw = RawSegmentInput(SlotRange(self._allocate_table(np.full(len(lengths), end)), start, end))
        if self.config.compacted_format == "plain":
            self.pools["slot_params"].view(-1, PAGE_SLOTS)[torch.from_numpy(raw.slots.table).to(self._device)] = 0
        if not shape.max_compacted_length:
            return RequestAttentionInput(shape.query_length, [raw])
        segment = self._segments.get(shape.max_compacted_length)
        if segment is None or not self.config.share_segments:
            segment = CompactedSegment(self._allocate_table(lengths), lengths)
            self._segments[shape.max_compacted_length] = segment
            if self.config.compacted_format == "int8":
                self._fill_int8_pages(segment)
        compacted = CompactedSegmentInput(segment, int(self._rng.integers(100_000)), PREFIX_LENGTH)
        return RequestAttentionInput(shape.query_length, [compacted, raw])

    def _fill_int8_pages(self, segment: CompactedSegment) -> None:
        """Fill the pages after the prefix with random bytes, which include NaN patterns, and mark some slots empty."""
        kv_tensors = self.kv_tensors
        assert kv_tensors.slot_params is not None
        table = segment.table[:, FIRST_INT8_PAGE:]
        page_ids = torch.from_numpy(table[table >= 0]).to(self._device).long()
        for pool in (kv_tensors.keys.view(torch.int8), kv_tensors.values.view(torch.int8)):
            pool[page_ids] = pool[page_ids].random_(-127, 128, generator=self._generator)
        params = self.sample_normal(*kv_tensors.slot_params[page_ids].shape).half()
        params[..., :2] = 1 + params[..., :2].abs()
        params[:, ::3, -1, 2] = -torch.inf
        kv_tensors.slot_params[page_ids] = params

    def _read_compacted_head(self, segment: CompactedSegment, head: int) -> tuple[Tensor, Tensor, Tensor | int]:
        """Return the keys, values and biases of row `head` of `segment`."""
        length = int(segment.lengths[head])
        if self.config.compacted_format != "int8":
            slots = self.get_slot_ids(segment.table, head, 0, length)
            bias = self.pools["slot_params"][slots] if self.config.compacted_format == "plain" else 0
            return self.pools["keys"][slots], self.pools["values"][slots], bias
        prefix = self.get_slot_ids(segment.table, head, 0, PREFIX_LENGTH)
        cells = self.get_slot_ids(segment.table, head, FIRST_INT8_PAGE * PAGE_SLOTS, length)
        params = self.pools["slot_params"][cells].flatten(0, 1).double()
        keys, values = (
            torch.cat((pool[prefix], pool[cells].view(torch.int8).view(-1, pool.shape[1]) * params[:, [index]] / 127))
            for index, pool in enumerate((self.pools["keys"], self.pools["values"]))
        )
        return keys, values, torch.nn.functional.pad(params[:, 2], (PREFIX_LENGTH, 0))

    def get_slot_ids(self, table: PageIds, head: int, start: int, end: int) -> Tensor:
        indices = np.arange(start, end)
        slot_ids = table[head, indices // PAGE_SLOTS].astype(np.int64) * PAGE_SLOTS + indices % PAGE_SLOTS
        return torch.from_numpy(slot_ids).to(self._device)

    def rotate_vectors(self, vectors: Tensor, distance: Tensor) -> Tensor:
        """Apply RoPE for `distance` positions, as a complex multiplication in float64."""
        frequencies = self.spec.rope.frequencies
        low, high, unrotated = vectors.double().tensor_split([len(frequencies), 2 * len(frequencies)], -1)
        rotated = torch.complex(low, high) * torch.exp(1j * distance.to(frequencies)[..., None] * frequencies)
        return torch.cat((rotated.real, rotated.imag, unrotated), -1)

    def compute_expected_attention(self) -> Tensor:
        """Return the reference for `compute_attention`. It does not read the slots that `store_kv` writes."""
        first_token = 0
        outputs = []
        for request in self.requests:
            tokens = slice(first_token, first_token + request.query_length)
            for offset in range(0, request.query_length, REFERENCE_CHUNK_TOKENS):
                chunk = slice(offset, offset + REFERENCE_CHUNK_TOKENS)
                heads = range(self.config.num_query_heads)
                outputs.append(torch.stack([self._attend_head(request, tokens, chunk, head) for head in heads], 1))
            first_token += request.query_length
        return torch.cat(outputs)

    def _attend_head(self, request: RequestAttentionInput, tokens: slice, chunk: slice, query_head: int) -> Tensor:
        config = self.config
        scale, softcap, sinks = self.logit_params
        kv_head = query_head // (config.num_query_heads // config.num_kv_heads)
        head = self.layer * config.num_kv_heads + kv_head

        def compute_logits(queries: Tensor, keys: Tensor) -> Tensor:
            logits = queries.double() @ keys.double().T * scale
            return softcap * torch.tanh(logits / softcap) if softcap else logits

        queries = self.queries[query_head, tokens][chunk]
        raw = request.raw_slots
        past = self.get_slot_ids(raw.table, head, raw.start, raw.end - request.query_length)
        raw_keys = torch.cat((self.pools["keys"][past], self.keys[kv_head, tokens]))
        values = [self.pools["values"][past], self.values[kv_head, tokens]]
        positions = torch.arange(len(raw_keys), device=self._device)
        distance = positions[len(past) :, None][chunk] - positions
        is_masked = (distance < 0) | (distance >= (config.sliding_window or len(positions)))
        logits = [compute_logits(queries, raw_keys).masked_fill(is_masked, -torch.inf)]
        for segment in request.segments:
            if isinstance(segment, CompactedSegmentInput):
                compacted_keys, compacted_values, bias = self._read_compacted_head(segment.slots, head)
                shift = 0 if self.layer in config.nope_layers else -segment.position_offset
                logits.append(compute_logits(self.rotate_vectors(queries, torch.tensor(shift)), compacted_keys) + bias)
                values.append(compacted_values)
        if sinks is not None:
            logits.append(sinks[query_head].double().expand(len(queries), 1))
            values.append(torch.zeros_like(values[1][:1]))
        return torch.cat(logits, 1).softmax(1) @ torch.cat(values).double()


def measure_attention_error(create_backend: BackendFactory, workload: Workload) -> float:
    """Return the maximum error of `store_kv` followed by `compute_attention`."""
    expected = workload.compute_expected_attention()
    metadata = create_backend(workload.kv_tensors, workload.spec).build_metadata(workload.requests)
    metadata.store_kv(workload.layer, workload.keys, workload.values)
    return _get_max_error(metadata.compute_attention(workload.layer, workload.queries, workload.logit_params), expected)


def measure_gather_error(create_backend: BackendFactory, workload: Workload, start_position: int = 70_001) -> float:
    config = workload.config
    raw = workload.requests[0].raw_slots
    keys, values = create_backend(workload.kv_tensors, workload.spec).gather_span(raw, start_position)
    slots = torch.stack([workload.get_slot_ids(raw.table, head, raw.start, raw.end) for head in range(len(raw.table))])
    shifts = (-start_position - torch.arange(raw.end - raw.start)).repeat(config.num_layers, config.num_kv_heads, 1)
    shifts[list(config.nope_layers)] = 0
    expected_keys = workload.rotate_vectors(workload.pools["keys"][slots], shifts.flatten(0, 1))
    return max(_get_max_error(keys, expected_keys), _get_max_error(values, workload.pools["values"][slots]))


def create_scatter_arguments(workload: Workload, num_slots: int) -> tuple[Counts, Tensor, Tensor, Tensor, Tensor]:
    first_slot = workload.config.first_page * PAGE_SLOTS
    slots = first_slot + np.random.default_rng(0).permutation(len(workload.pools["keys"]) - first_slot)[:num_slots]
    bias, positions = workload.sample_normal(2, len(slots)).float()
    keys = workload.sample_normal(len(slots), workload.config.head_dim).float()
    values = workload.sample_normal(len(slots), workload.config.head_dim)
    return slots, keys, values, bias, positions.abs() * 3000


def measure_scatter_error(create_backend: BackendFactory, workload: Workload, num_slots: int) -> float:
    """Return the maximum error over the entire pool, so that a write to a wrong slot is detected too."""
    slots, keys, values, bias, positions = create_scatter_arguments(workload, num_slots)
    first_slot = workload.config.first_page * PAGE_SLOTS
    pools = [pool[first_slot:] for pool in workload.pools.values()]
    expected_pools = [pool.float().clone() for pool in pools]
    for expected, source in zip(expected_pools, (workload.rotate_vectors(keys, positions), values, bias), strict=True):
        expected[torch.from_numpy(slots - first_slot).to(expected.device)] = source.float()
    create_backend(workload.kv_tensors, workload.spec).scatter_span(slots, keys, values, bias, positions)
    return max(_get_max_error(actual, expected) for actual, expected in zip(pools, expected_pools, strict=True))


def _get_max_error(actual: Tensor, expected: Tensor) -> float:
    assert actual.shape == expected.shape
    return float((actual.double() - expected).abs().nan_to_num(torch.inf).max())
