"""Checks every kernel against the reference and times it, on a GPU if there is one. Downloads nothing.

The shapes are those of Qwen3-4B (32 query heads, 8 KV heads of 128 channels), with random contents and compacted head
lengths as skewed as a trained compactor's. With no GPU, the CPU backend runs on smaller inputs.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from timeit import repeat, timeit

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# This allows the benchmark to run from a checkout that is not installed.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from retrieval_workload import (
    SPARSE_PREFILL_TOLERANCE,
    OffloadShape,
    OffloadWorkload,
    RetrievalConfig,
    get_relative_error,
)
from workload import (
    TOLERANCE,
    RequestShape,
    Workload,
    WorkloadConfig,
    create_scatter_arguments,
    measure_attention_error,
    measure_gather_error,
    measure_scatter_error,
)

from kvcompact.attention.backend import (
    CompactedSegmentInput,
    GraphAttentionBackend,
    RawSegmentInput,
    RequestAttentionInput,
)
from kvcompact.attention.factory import create_attention_backend
from kvcompact.config.offload import DEFAULT_FETCH_THRESHOLD, SKETCH_BLOCK_TOKENS
from kvcompact.kernels.sketch_format import PREFILL_THRESHOLD_FACTOR
from kvcompact.kv_cache.segments import CompactedSegment, SlotRange, count_pages
from kvcompact.models.linear import MergedLinear
from kvcompact.settings import PAGE_SLOTS

NUM_LAYERS = 36
NUM_QUERY_HEADS = 32
NUM_KV_HEADS = 8
HEAD_DIM = 128
SPAN_SIZE = 512
# (number of requests, past_length, max_compacted_length)
DECODE_SHAPES = ((1, 512, 0), (1, 32000, 0), (1, 1024, 64000), (16, 8000, 0), (32, 1024, 64000))
# (query_length, past_length, max_compacted_length)
PREFILL_SHAPES = (
    (4096, 2048, 8000),
    (4096, 8000, 24000),
    (4096, 0, 0),
    (8192, 0, 0),
    (8192, 24576, 0),
    (8192, 122880, 0),
    (512, 0, 0),
    (512, 8000, 0),
    (512, 512, 64000),
    (64, 2048, 32000),
)
# (number of requests, query_length, offloaded length, whether they use retrieval)
OFFLOAD_SHAPES = (
    (1, 1, 8192, True),
    (1, 1, 65536, True),
    (16, 1, 16384, True),
    (1, 16, 65536, False),
    (1, 4096, 65536, False),
)
LINEAR_ROW_COUNTS = (1, 4, 8, 16, 512)


def capture_on_gpu(function: Callable[[], object]) -> Callable[[], object]:
    """Return the replay of `function` as a CUDA graph, or `function` itself with no GPU."""
    if not torch.cuda.is_available():
        return function
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@dataclass(frozen=True)
class KernelResult:
    kernel: str
    case: str
    error: float
    passed: bool
    microseconds: float
    speed: str


def count_compacted_slots(workload: Workload) -> int:
    segments = (segment for request in workload.requests for segment in request.segments)
    return sum(int(segment.slots.lengths.sum()) for segment in segments if isinstance(segment, CompactedSegmentInput))


def create_raw_segment(length: int) -> RawSegmentInput:
    """Return a segment for all layers whose table maps every slot to page 0."""
    return RawSegmentInput(SlotRange(np.zeros((NUM_LAYERS * NUM_KV_HEADS, count_pages(length)), np.int32), 0, length))


def create_compacted_segment() -> CompactedSegmentInput:
    """Return a segment for all layers whose table maps every slot to page 0."""
    lengths = np.arange(NUM_LAYERS * NUM_KV_HEADS) * 8
    table = np.zeros((len(lengths), count_pages(lengths[-1])), np.int32)
    return CompactedSegmentInput(CompactedSegment(table, lengths), position_offset=1000, prefix_length=0)


class KernelBenchmark:
    def __init__(self, device: str, length_divisor: int) -> None:
        self._device = device
        self._length_divisor = length_divisor
        self._dtype = torch.float32
        if device == "cuda":
            self._dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        source = torch.ones(2**28 // length_divisor, dtype=torch.uint8, device=device)
        destination = torch.empty_like(source)
        self.copy_bandwidth = 2 * len(source) / self._measure_seconds(lambda: destination.copy_(source))

    def _measure_seconds(self, function: Callable[[], object]) -> float:
        """Return the median time of one call. On a GPU, Triton's timer clears the L2 cache between calls."""
        if self._device == "cuda":
            from triton.testing import do_bench

            return float(do_bench(function, return_mode="median")) / 1e3
        return statistics.median(repeat(function, number=1, repeat=5))

    def _measure_bandwidth(
        self, kernel: str, label: str, error: float, function: Callable[[], object], num_slots: int
    ) -> KernelResult:
        seconds = self._measure_seconds(function)
        bandwidth = num_slots * 2 * HEAD_DIM * self._dtype.itemsize / seconds
        speed = f"{bandwidth / 1e9:.1f} GB/s, {bandwidth / self.copy_bandwidth:.0%} of a copy"
        return KernelResult(kernel, label, error, error <= TOLERANCE[self._dtype], seconds * 1e6, speed)

    def _create_workload(self, *shapes: RequestShape, num_layers: int = 1) -> Workload:
        config = WorkloadConfig(
            shapes, NUM_QUERY_HEADS, NUM_KV_HEADS, HEAD_DIM, dtype=self._dtype, num_layers=num_layers
        )
        workload = Workload(config, self._device)
        # Near-uniform attention over a long context averages to less than the tolerance, which would hide errors.
        workload.queries *= 2
        return workload

    def time_decode(self, num_requests: int, past_length: int, max_compacted_length: int) -> KernelResult:
        past_length //= self._length_divisor
        max_compacted_length //= self._length_divisor
        workload = self._create_workload(*[RequestShape(1, past_length, max_compacted_length)] * num_requests)
        error = measure_attention_error(create_attention_backend, workload)
        backend = create_attention_backend(workload.kv_tensors, workload.spec)
        options = {"for_cuda_graph": True} if isinstance(backend, GraphAttentionBackend) else {}
        metadata = backend.build_metadata(workload.requests, **options)
        attend = capture_on_gpu(lambda: metadata.compute_attention(0, workload.queries, workload.logit_params))
        num_slots = num_requests * NUM_KV_HEADS * (past_length + 1) + count_compacted_slots(workload)
        label = f"{num_requests} x ({past_length} raw, max compacted head {max_compacted_length})"
        return self._measure_bandwidth("decode", label, error, attend, num_slots)

    def time_prefill(self, query_length: int, past_length: int, max_compacted_length: int) -> KernelResult:
        query_length //= self._length_divisor
        past_length //= self._length_divisor
        max_compacted_length //= self._length_divisor
        workload = self._create_workload(RequestShape(max(query_length, 1), past_length, max_compacted_length))
        error = measure_attention_error(create_attention_backend, workload)
        metadata = create_attention_backend(workload.kv_tensors, workload.spec).build_metadata(workload.requests)
        seconds = self._measure_seconds(lambda: metadata.compute_attention(0, workload.queries, workload.logit_params))
        mean_slots = past_length + query_length / 2 + count_compacted_slots(workload) / NUM_KV_HEADS
        has_context = past_length or max_compacted_length
        baseline_seconds = self._time_pytorch_attention(workload, int(mean_slots) if has_context else None)
        speed = f"{4 * NUM_QUERY_HEADS * HEAD_DIM * query_length * mean_slots / seconds / 1e12:.2f} TFLOP/s"
        speed += f", {baseline_seconds / seconds:.0%} of PyTorch's fastest attention"
        label = f"{query_length} new, {past_length} raw, max compacted head {max_compacted_length}"
        return KernelResult("prefill", label, error, error <= TOLERANCE[self._dtype], seconds * 1e6, speed)

    def _time_pytorch_attention(self, workload: Workload, num_slots: int | None) -> float:
        """Time equal arithmetic on contiguous tensors: unmasked over `num_slots` keys, or causal if that is None."""
        keys, values = workload.sample_normal(2, 1, NUM_KV_HEADS, num_slots or workload.keys.shape[1], HEAD_DIM)
        attend = partial(
            scaled_dot_product_attention, workload.queries[None], keys, values, is_causal=not num_slots, enable_gqa=True
        )
        seconds = []
        for backends in permutations((SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)):
            with sdpa_kernel([*backends, SDPBackend.MATH], set_priority=True):
                seconds.append(self._measure_seconds(attend))
        return min(seconds)

    def time_offloaded(
        self, num_requests: int, query_length: int, length: int, uses_retrieval: bool, is_prompt: bool = False
    ) -> KernelResult:
        num_blocks = max(1, length // self._length_divisor // SKETCH_BLOCK_TOKENS)
        length = num_blocks * SKETCH_BLOCK_TOKENS
        query_length = max(1, query_length // self._length_divisor)
        shapes = [OffloadShape(query_length, 192, num_blocks, uses_retrieval, is_prompt)] * num_requests
        config = WorkloadConfig((), NUM_QUERY_HEADS, NUM_KV_HEADS, HEAD_DIM, dtype=self._dtype, num_layers=1)
        # A prompt's lower threshold would select every token of this short context.
        threshold = DEFAULT_FETCH_THRESHOLD / (PREFILL_THRESHOLD_FACTOR if is_prompt else 1)
        retrieval = RetrievalConfig(threshold, num_planted_tokens=min(length, 300))
        workload = OffloadWorkload(shapes, config, retrieval, self._device)
        metadata = create_attention_backend(workload.kv_tensors, workload.spec).build_metadata(workload.requests)
        output = workload.run_attention(metadata)
        fetch_count = workload.pop_fetch_count()
        error = get_relative_error(output, workload.compute_expected_attention())
        attend = partial(metadata.compute_attention, 0, workload.queries, workload.logit_params)
        seconds = self._measure_seconds(capture_on_gpu(attend) if uses_retrieval else attend)
        num_slots = fetch_count if uses_retrieval else num_requests * NUM_KV_HEADS * length
        speed = f"{num_slots * 2 * HEAD_DIM * self._dtype.itemsize / seconds / 1e9:.1f} GB/s from host memory, "
        speed += f"{num_slots / num_requests / NUM_KV_HEADS:.0f} tokens per KV head"
        label = f"{num_requests} x ({query_length} new, {length} offloaded)"
        kernel = "sparse" if is_prompt else "retrieve" if uses_retrieval else "stage"
        tolerance = TOLERANCE[self._dtype] + is_prompt * SPARSE_PREFILL_TOLERANCE
        return KernelResult(kernel, label, error, error <= tolerance, seconds * 1e6, speed)

    def time_linear_layers(self) -> Iterator[KernelResult]:
        """Time a CPU's linear layers with bfloat16 weights, over more of them than the L3 cache holds."""
        layer = torch.nn.Linear(1024, 4096, bias=False).bfloat16().float().requires_grad_(False)
        packed_layers = [MergedLinear([layer]) for _ in range(16)]
        for row_count in LINEAR_ROW_COUNTS:
            rows = torch.randn(row_count, layer.in_features)
            error = get_relative_error(packed_layers[0].multiply_eager(rows), layer(rows))
            calls = [partial(packed.multiply_eager, rows) for packed in packed_layers[: 1024 // row_count]]
            seconds = self._measure_seconds(lambda calls=calls: [call() for call in calls]) / len(calls)  # type: ignore[misc]
            rate = 2 * layer.weight.numel() / seconds / 1e9
            speed = f"{rate:.1f} GB/s of bfloat16 weights, {rate * row_count:.0f} GFLOP/s"
            passed = error <= TOLERANCE[torch.float32]
            yield KernelResult("linear", f"{row_count} x 1024 x 4096", error, passed, seconds * 1e6, speed)

    def time_metadata(self) -> Iterator[KernelResult]:
        """Time the host's work for one step of all layers. No page is read."""
        workload = self._create_workload(RequestShape(1, 0))
        backend = create_attention_backend(workload.kv_tensors, workload.spec)
        if not isinstance(backend, GraphAttentionBackend):
            return

        def create_request(query_length: int, raw_length: int) -> RequestAttentionInput:
            return RequestAttentionInput(query_length, [create_compacted_segment(), create_raw_segment(raw_length)])

        def create_result(kernel: str, label: str, seconds: list[float]) -> KernelResult:
            microseconds = statistics.median(seconds) * 1e6
            return KernelResult(kernel, f"{label}, {NUM_LAYERS} layers", 0, True, microseconds, "host time")

        requests = [create_request(1, 1024) for _ in range(256)]
        metadata = backend.build_metadata(requests, for_cuda_graph=True)
        update_seconds = []
        for step in range(32):
            # At each step one request in PAGE_SLOTS starts a page, and so has a new raw table.
            for index in range(step % PAGE_SLOTS, len(requests), PAGE_SLOTS):
                request = requests[index]
                requests[index] = replace(request, segments=[request.segments[0], create_raw_segment(1024)])
            update_seconds.append(timeit(partial(metadata.update_requests, requests), number=1))
        yield create_result("update", "256 requests", update_seconds)
        seconds = [timeit(partial(backend.build_metadata, [create_request(4096, 8192)]), number=1) for _ in range(32)]
        yield create_result("batch", "4096 new tokens", seconds)

    def time_store(self) -> KernelResult:
        num_tokens = 4096 // self._length_divisor
        workload = self._create_workload(RequestShape(num_tokens, 0))
        metadata = create_attention_backend(workload.kv_tensors, workload.spec).build_metadata(workload.requests)
        error = measure_attention_error(create_attention_backend, workload)
        store = partial(metadata.store_kv, 0, workload.keys, workload.values)
        return self._measure_bandwidth("store", f"{num_tokens} tokens", error, store, 2 * NUM_KV_HEADS * num_tokens)

    def time_span_copies(self) -> Iterator[KernelResult]:
        num_layers = max(1, NUM_LAYERS // self._length_divisor)
        workload = self._create_workload(RequestShape(SPAN_SIZE, 0), num_layers=num_layers)
        backend = create_attention_backend(workload.kv_tensors, workload.spec)
        num_slots = NUM_KV_HEADS * num_layers * SPAN_SIZE
        label = f"{SPAN_SIZE} tokens, {num_layers} layers"
        error = measure_gather_error(create_attention_backend, workload)
        gather = partial(backend.gather_span, workload.requests[0].raw_slots, 0)
        yield self._measure_bandwidth("gather", label, error, gather, 2 * num_slots)
        scatter = partial(backend.scatter_span, *create_scatter_arguments(workload, num_slots // 16))
        error = measure_scatter_error(create_attention_backend, workload, num_slots // 16)
        yield self._measure_bandwidth("scatter", f"{label}, 16x", error, scatter, num_slots // 8)

    def time_all_kernels(self) -> Iterator[KernelResult]:
        for shape in DECODE_SHAPES:
            yield self.time_decode(*shape)
        for shape in PREFILL_SHAPES:
            yield self.time_prefill(*shape)
        for offload_shape in OFFLOAD_SHAPES:
            yield self.time_offloaded(*offload_shape)
        if self._device == "cpu":
            yield self.time_offloaded(1, 2048, 65536, uses_retrieval=True, is_prompt=True)
            yield from self.time_linear_layers()
        yield self.time_store()
        yield from self.time_span_copies()
        yield from self.time_metadata()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--shrink", type=int, help="divide the lengths by this (default: 1 on a GPU, 16 on a CPU)")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    benchmark = KernelBenchmark("cuda" if on_gpu else "cpu", options.shrink or (1 if on_gpu else 16))
    device = torch.cuda.get_device_name() if on_gpu else "No GPU: timing the CPU path, not Triton"
    print(f"{device}; torch {torch.__version__}; copies run at {benchmark.copy_bandwidth / 1e9:.0f} GB/s")
    results = []
    for result in benchmark.time_all_kernels():
        results.append(result)
        status = "ok" if result.passed else "WRONG"
        print(
            f"{result.kernel:9}{result.case:48}{status:6}error {result.error:.0e}"
            f"{result.microseconds:11.0f} us  {result.speed}",
            flush=True,
        )
    if options.json:
        options.json.write_text(json.dumps({"device": device, "results": list(map(asdict, results))}, indent=2))
    return int(not all(result.passed for result in results))


if __name__ == "__main__":
    sys.exit(main())
