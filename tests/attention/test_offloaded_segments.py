"""Attention over offloaded segments against the reference. With no GPU, Triton runs in its interpreter."""

import gc
from dataclasses import replace

import pytest
import torch
from bench import capture_on_gpu
from retrieval_workload import (
    SPARSE_PREFILL_TOLERANCE,
    OffloadShape,
    OffloadWorkload,
    RetrievalConfig,
    get_relative_error,
)
from workload import TOLERANCE, WorkloadConfig

from kvcompact.attention.cpu.backend import CpuBackend
from kvcompact.errors import CapacityError
from kvcompact.kernels.cpu import capabilities
from kvcompact.kernels.sketch_format import PREFILL_THRESHOLD_FACTOR
from kvcompact.offload import host_pool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BASE_CONFIG = WorkloadConfig((), 6, 2, 64)
DECODE = (OffloadShape(1, 40, 4), OffloadShape(1, 20, 0), OffloadShape(1, 3, 1))
MIXED = (OffloadShape(2, 30, 3), OffloadShape(1, 9, 1, False), OffloadShape(1, 0, 1), OffloadShape(12, 5, 2, False))
# The shapes, the changes to BASE_CONFIG, and the retrieval settings.
CASES = {
    "decode": (DECODE, {}, {}),
    "sparse and exact chunks": (MIXED, {}, {}),
    "a chunk of several scans": ((OffloadShape(11, 30, 5), OffloadShape(1, 4, 2)), {}, {}),
    "float16": (MIXED, {"dtype": torch.float16, "head_dim": 128}, {}),
    "bfloat16": (MIXED, {"dtype": torch.bfloat16, "head_dim": 128}, {}),
    "soft cap and sinks": (MIXED, {"softcap": 8.0, "has_sinks": True}, {}),
    "int8": (MIXED, {}, {"int8": True}),
    "int8, bfloat16": (MIXED, {"dtype": torch.bfloat16}, {"int8": True}),
    "40 code bits, no fetch cache": (DECODE, {}, {"code_bits": 40, "has_fetch_cache": False}),
    "8 code bits, head 16": (DECODE, {"head_dim": 16}, {"code_bits": 8}),
    "head 96, group 1": (MIXED, {"head_dim": 96, "num_query_heads": 2}, {}),
    "head 256": (DECODE, {"head_dim": 256, "num_query_heads": 2, "num_kv_heads": 1}, {}),
    "group 20": (DECODE, {"num_query_heads": 20, "num_kv_heads": 1}, {"fetch_threshold": 0.05}),
    "more blocks than splits": ((OffloadShape(1, 9, 70),), {"num_kv_heads": 1, "num_layers": 1}, {}),
}


def create_triton_backend(workload):
    pytest.importorskip("triton")
    from kvcompact.attention.cuda.backend import TritonBackend

    if DEVICE == "cpu" and workload.config.dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot multiply bfloat16; this case needs a GPU")
    return TritonBackend(workload.kv_tensors, workload.spec)


@pytest.fixture(params=["numba", "fallback", "triton"])
def build_case(request, monkeypatch):
    """Return a function that returns the workload of a case and its metadata."""
    is_triton = request.param == "triton"
    if request.param == "fallback":
        monkeypatch.setattr(capabilities, "supports_numba", lambda *_: False)

    def build_workload_and_metadata(name, **overrides):
        shapes, options, retrieval_options = CASES[name]
        retrieval = RetrievalConfig(**{"fetch_threshold": 1 / 256} | retrieval_options | overrides)
        workload = OffloadWorkload(shapes, replace(BASE_CONFIG, **options), retrieval, DEVICE if is_triton else "cpu")
        backend = create_triton_backend(workload) if is_triton else CpuBackend(workload.kv_tensors, workload.spec)
        return workload, backend.build_metadata(workload.requests)

    return build_workload_and_metadata


@pytest.mark.parametrize("name", CASES)
def test_output_and_fetch_count_match_the_reference(build_case, name):
    workload, metadata = build_case(name)
    tolerance = TOLERANCE[workload.config.dtype]
    expected = workload.compute_expected_attention()
    expected_count = workload.pop_fetch_count()
    assert get_relative_error(workload.run_attention(metadata), expected) <= tolerance
    assert workload.pop_fetch_count() == pytest.approx(expected_count, rel=tolerance)
    shapes = CASES[name][0]
    num_blocks = sum(shape.query_length * shape.num_blocks for shape in shapes if shape.uses_retrieval)
    assert 0 < expected_count < 0.8 * 128 * num_blocks * workload.config.num_kv_heads


@pytest.mark.parametrize("name", ["40 code bits, no fetch cache", "soft cap and sinks", "bfloat16"])
def test_zero_threshold_matches_dense_attention(build_case, name):
    workload, metadata = build_case(name, fetch_threshold=0)
    expected = workload.compute_expected_attention(exact=True)
    assert get_relative_error(workload.run_attention(metadata), expected) <= TOLERANCE[workload.config.dtype]


@pytest.mark.skipif(
    not capabilities.supports_numba(torch.float32) or not capabilities.supports_int8_dot(), reason="needs Linux on x86"
)
@pytest.mark.parametrize(
    ("options", "int8", "query_scale"),
    [
        ({}, False, 1.5),
        ({}, False, 8),
        ({"softcap": 8.0, "has_sinks": True}, False, 1.5),
        ({"dtype": torch.bfloat16, "head_dim": 128, "num_query_heads": 2}, True, 1.5),
    ],
    ids=["float32", "large logits", "soft cap", "int8, bfloat16"],
)
def test_sparse_prefill_with_8_bit_logits_approximates_the_reference(options, int8, query_scale):
    shapes = OffloadShape(13, 30, 6, is_prompt=True), OffloadShape(1, 9, 2, is_prompt=True)
    config = replace(BASE_CONFIG, **options)
    workload = OffloadWorkload(shapes, config, RetrievalConfig(1 / 128 / PREFILL_THRESHOLD_FACTOR, int8=int8))
    workload.queries *= query_scale
    backend = CpuBackend(workload.kv_tensors, workload.spec)
    expected = workload.compute_expected_attention()
    expected_count = workload.pop_fetch_count()
    actual = workload.run_attention(backend.build_metadata(workload.requests))
    assert get_relative_error(actual, expected) <= SPARSE_PREFILL_TOLERANCE + TOLERANCE[config.dtype]
    assert workload.pop_fetch_count() == pytest.approx(expected_count, rel=0.04)
    assert 0 < expected_count < 0.2 * 128 * (13 * 6 + 2) * config.num_kv_heads

    workload = OffloadWorkload(shapes, config, RetrievalConfig(0, int8=int8))
    workload.queries *= query_scale
    actual = workload.run_attention(CpuBackend(workload.kv_tensors, workload.spec).build_metadata(workload.requests))
    assert get_relative_error(actual, workload.compute_expected_attention(exact=True)) <= TOLERANCE[config.dtype]


@pytest.mark.parametrize("int8", [False, True])
def test_fetch_cache_changes_no_bit_and_serves_tokens_until_their_pages_are_invalidated(int8):
    workload = OffloadWorkload(MIXED[:1], BASE_CONFIG, RetrievalConfig(1 / 256, int8=int8), DEVICE)
    backend = create_triton_backend(workload)
    storage = workload.storage

    def run_step():
        return workload.run_attention(backend.build_metadata(workload.requests))

    assert torch.equal(run_step(), run_step())
    cached_slots = storage.fetch_cache.slots.clone()
    # Only the cache has the old values now, and the tokens that were just used keep their entries.
    storage.host_tensors.values.neg_()
    expected = workload.compute_expected_attention()
    assert get_relative_error(run_step(), expected) > 10 * TOLERANCE[torch.float32]
    assert torch.equal(storage.fetch_cache.slots, cached_slots)
    page_ids = (cached_slots[cached_slots >= 0] // 16).unique()
    storage.fetch_cache.invalidate_pages(page_ids[1:])
    assert torch.equal(storage.fetch_cache.slots >= 0, cached_slots // 16 == page_ids[0])
    storage.fetch_cache.invalidate_pages(page_ids[:1])
    assert get_relative_error(run_step(), expected) <= TOLERANCE[torch.float32]


@pytest.mark.gpu
def test_fetch_cache_changes_no_bit_when_many_queries_contend_for_its_entries():
    config = WorkloadConfig((), 8, 2, 128, dtype=torch.bfloat16)
    workload = OffloadWorkload([OffloadShape(64, 9, 40)], config, RetrievalConfig(), DEVICE)
    backend = create_triton_backend(workload)
    offloaded, raw = workload.requests[0].segments
    uncached_segment = replace(offloaded, storage=replace(workload.storage, fetch_cache=None))
    uncached = backend.build_metadata([replace(workload.requests[0], segments=[uncached_segment, raw])])
    for step in range(200):
        workload.queries = 3 * workload.sample_normal(*workload.queries.shape)
        for _ in range(step % 3):  # Skipped steps make every entry evictable, so hits and evictions race.
            next(workload.storage.fetch_cache.step_counter)
        output = workload.run_attention(backend.build_metadata(workload.requests))
        assert torch.equal(output, workload.run_attention(uncached))


def test_graph_metadata_built_from_empty_segments_accepts_any_lengths_and_counts_no_padding():
    workload = OffloadWorkload(DECODE, BASE_CONFIG, RetrievalConfig(), DEVICE)
    expected = workload.compute_expected_attention()
    expected_count = workload.pop_fetch_count()
    rows = [0, 1, 2, 2]
    workload.queries, workload.keys, workload.values = (
        tensor[:, rows] for tensor in (workload.queries, workload.keys, workload.values)
    )
    backend = create_triton_backend(workload)
    metadata = backend.build_metadata([workload.requests[1]] * 4, for_cuda_graph=True)
    outputs = []
    replay = capture_on_gpu(lambda: outputs.append(workload.run_attention(metadata)))
    metadata.update_requests([workload.requests[row] for row in rows])
    replay()
    assert get_relative_error(outputs[-1], expected[rows]) <= TOLERANCE[torch.float32]
    assert workload.pop_fetch_count() == expected_count


def test_graph_metadata_rejects_segments_that_it_would_ignore():
    workload = OffloadWorkload(MIXED[1:3], BASE_CONFIG, RetrievalConfig(), DEVICE)
    exact, sparse = workload.requests
    backend = create_triton_backend(workload)
    with pytest.raises(ValueError, match="requires uses_retrieval=True"):
        backend.build_metadata([sparse], for_cuda_graph=True).update_requests([exact])
    metadata = backend.build_metadata([replace(sparse, segments=sparse.segments[1:])], for_cuda_graph=True)
    with pytest.raises(ValueError, match="built for requests without them"):
        metadata.update_requests([sparse])


@pytest.mark.parametrize("previous_layers", [(0, 1), (0,), (2,)], ids=["in order", "skipped", "repeated"])
def test_exact_attention_over_several_tiles_matches_dense_attention(monkeypatch, previous_layers):
    shapes = (OffloadShape(60, 5, 5, False), OffloadShape(2, 0, 4, False))
    config = replace(BASE_CONFIG, dtype=torch.float16, num_layers=3, has_sinks=True)
    workload = OffloadWorkload(shapes, config, RetrievalConfig(), DEVICE)
    backend = create_triton_backend(workload)
    from kvcompact.attention.cuda import dense_prefill, staged_prefill
    from tests.attention.test_dense_prefill import run_cpu_attention

    key_counts = []

    def record_attention(*arguments):
        key_counts.append(arguments[1].shape[2])
        return (dense_prefill.run_flash_attention if DEVICE == "cuda" else run_cpu_attention)(*arguments)

    monkeypatch.setattr(staged_prefill, "TILE_BYTES", 2 * 256 * config.num_kv_heads * config.head_dim * 2)
    backend.dense_prefill = dense_prefill.DensePrefill(record_attention, query_tile_tokens=32)
    metadata = backend.build_metadata(workload.requests)
    for layer in previous_layers:
        metadata.compute_attention(layer, workload.queries, workload.logit_params)
    key_counts.clear()
    error = get_relative_error(workload.run_attention(metadata), workload.compute_expected_attention())
    assert error <= TOLERANCE[torch.float16]
    assert key_counts == [256] * 4


@pytest.mark.gpu
def test_default_tiles_match_the_reference_without_synchronizing():
    shapes = (OffloadShape(2048, 130, 150, False), OffloadShape(1, 200, 100))
    config = WorkloadConfig((), 16, 8, 128, dtype=torch.bfloat16)
    workload = OffloadWorkload(shapes, config, RetrievalConfig(), DEVICE)
    workload.queries *= 2
    backend = create_triton_backend(workload)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metadata = backend.build_metadata(workload.requests)
        metadata.compute_attention(0, workload.queries, workload.logit_params)
        output = workload.run_attention(metadata)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert get_relative_error(output, workload.compute_expected_attention()) <= TOLERANCE[torch.bfloat16]


@pytest.mark.gpu
def test_pinned_pool_takes_no_device_memory_and_is_unpinned_with_its_last_tensor(monkeypatch):
    unpinned_slabs = []
    unpin_slabs = host_pool._unpin_slabs

    def record_slabs(slabs, device):
        assert all(slab.is_pinned() for slab in slabs)
        unpin_slabs(slabs, device)
        unpinned_slabs.extend(slabs)

    monkeypatch.setattr(host_pool, "_unpin_slabs", record_slabs)
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    num_pages = 2 * host_pool.SLAB_PAGES + 7
    pool = host_pool.create_host_pool(torch.device("cuda"), num_pages, 24, torch.float16, False)
    pool.commit_pages(num_pages)
    assert torch.cuda.memory_allocated() == allocated_bytes
    keys = pool.tensors.keys
    del pool
    assert len(unpinned_slabs) == 2
    assert keys.fill_(3).eq(3).all()
    del keys
    assert sum(map(len, unpinned_slabs)) == 2 * num_pages * 16 * 24 * 2
    assert not any(slab.is_pinned() for slab in unpinned_slabs)


@pytest.mark.gpu
def test_failure_to_pin_is_a_capacity_error_and_can_be_retried(monkeypatch):
    num_pages = 2 * host_pool.SLAB_PAGES
    pool = host_pool.create_host_pool(torch.device("cuda"), num_pages, 16, torch.float16, False)
    with monkeypatch.context() as patch:
        patch.setattr(host_pool, "HOST_REGISTER_PORTABLE_AND_MAPPED", 2**20)  # CUDA rejects this flag.
        with pytest.raises(CapacityError, match=r"cannot pin 2.* lower host_memory"):
            pool.commit_pages(num_pages)
    pool.commit_pages(num_pages)
    assert pool.tensors.keys.fill_(3).eq(3).all()
