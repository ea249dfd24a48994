"""Both backends against the reference. Triton runs on a GPU if there is one, else in its interpreter."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from bench import capture_on_gpu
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

from kvcompact.attention.cpu.backend import CpuBackend
from kvcompact.kernels.cpu import capabilities

MIXED = (
    RequestShape(1, 40, 300),
    RequestShape(37, 21, 90),
    RequestShape(1, 0),
    RequestShape(5, 0),
    RequestShape(1, 530, 17),
)
RAW = (RequestShape(1, 300), RequestShape(45, 30), RequestShape(1, 3), RequestShape(3, 2))
CONFIGS = {
    "mixed": WorkloadConfig(MIXED),
    "float16": WorkloadConfig(MIXED, dtype=torch.float16),
    "bfloat16": WorkloadConfig(MIXED, dtype=torch.bfloat16),
    "no bias": WorkloadConfig(MIXED[:3], compacted_format="none"),
    "int8": WorkloadConfig(MIXED, compacted_format="int8"),
    "int8, float16, shared": WorkloadConfig(
        (*MIXED[:2], RequestShape(1, 7, 90)), dtype=torch.float16, compacted_format="int8", share_segments=True
    ),
    "int8, bfloat16": WorkloadConfig(MIXED, dtype=torch.bfloat16, compacted_format="int8"),
    "long bfloat16 chunks": WorkloadConfig(
        (RequestShape(300, 2200, 2500), RequestShape(70, 0)), 3, 1, dtype=torch.bfloat16, num_layers=1
    ),
    "one long head": WorkloadConfig((RequestShape(1, 5, 9000),), 2, 2, 16),
    "shared context": WorkloadConfig(
        (RequestShape(1, 9, 70), RequestShape(6, 0, 70), RequestShape(1, 2, 70), RequestShape(1, 1, 33)),
        share_segments=True,
    ),
    "sliding window": WorkloadConfig(RAW, sliding_window=19),
    "window of one": WorkloadConfig(RAW, sliding_window=1),
    "soft cap and sinks": WorkloadConfig(MIXED[:3], softcap=1.5, has_sinks=True),
    "sliding sinks": WorkloadConfig(RAW, sliding_window=7, has_sinks=True),
    "partial rotary, head 96": WorkloadConfig(MIXED[:2], 2, 2, 96, rotary_dim=48),
    "head 128, group 7": WorkloadConfig(MIXED[:2], 7, 1, 128, dtype=torch.float16),
    "head 256": WorkloadConfig(MIXED[:2], 2, 1, 256),
    "NoPE layer": WorkloadConfig(MIXED[:2], num_layers=5, nope_layers=(1, 4)),
    "NoPE layer, float16": WorkloadConfig(MIXED[:2], dtype=torch.float16, nope_layers=(1,)),
    "RoPE layer after a NoPE layer": WorkloadConfig(MIXED[:2], nope_layers=(0,)),
    "wide sliding window": WorkloadConfig(
        (RequestShape(150, 900), RequestShape(1, 900)), 2, 1, 16, dtype=torch.float16, sliding_window=600
    ),
    "split chunk, soft cap and sinks": WorkloadConfig(
        (RequestShape(40, 600, 1500),), 3, 3, 16, softcap=1.5, has_sinks=True
    ),
    "split chunk, int8": WorkloadConfig(
        (RequestShape(9, 300, 1100),), 2, 2, 32, dtype=torch.float16, compacted_format="int8"
    ),
    "soft cap, float16": WorkloadConfig(
        (RequestShape(70, 300, 400),), 2, 1, dtype=torch.float16, softcap=1.5, compacted_format="none"
    ),
    "head 512": WorkloadConfig(MIXED[:2], 2, 1, 512, dtype=torch.float16),
    "group 20": WorkloadConfig((RequestShape(1, 9, 40), RequestShape(3, 4)), 20, 1, 16),
    "offsets past int32": WorkloadConfig(MIXED[:2], 2, 1, 128, dtype=torch.float16, first_page=2**20),
}


@pytest.fixture(params=["cpu", "triton"])
def backend_class(request):
    if request.param == "cpu":
        return CpuBackend
    pytest.importorskip("triton")
    from kvcompact.attention.cuda.backend import TritonBackend

    return TritonBackend


def create_workload(backend_class, config):
    if backend_class is CpuBackend:
        return Workload(config)
    if torch.cuda.is_available():
        return Workload(config, "cuda")
    if config.dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot multiply bfloat16; this case needs a GPU")
    return Workload(config)


@pytest.mark.parametrize("name", CONFIGS)
def test_stored_kv_and_attention_match_the_reference(backend_class, name):
    workload = create_workload(backend_class, CONFIGS[name])
    assert measure_attention_error(backend_class, workload) <= TOLERANCE[workload.config.dtype]


@pytest.mark.parametrize(
    "name", ["mixed", "float16", "bfloat16", "partial rotary, head 96", "offsets past int32", "NoPE layer"]
)
def test_gather_and_scatter_match_the_reference(backend_class, name):
    workload = create_workload(backend_class, CONFIGS[name])
    tolerance = TOLERANCE[workload.config.dtype]
    assert measure_gather_error(backend_class, workload) <= tolerance
    assert measure_scatter_error(backend_class, workload, 53) <= tolerance


def test_reference_detects_a_missing_bias():
    def create_backend_without_bias(kv_tensors, spec):
        return CpuBackend(replace(kv_tensors, compacted_format="none", slot_params=None), spec)

    assert measure_attention_error(create_backend_without_bias, Workload(CONFIGS["mixed"])) > 0.05


@pytest.mark.parametrize("query_length", [1, 40])
def test_pages_beyond_the_head_length_are_not_read(backend_class, query_length):
    workload = create_workload(backend_class, WorkloadConfig((RequestShape(query_length, 16, 800),)))
    compacted, _ = workload.requests[0].segments
    table = compacted.slots.table
    table[table < 0] = 2**30
    assert measure_attention_error(backend_class, workload) <= TOLERANCE[torch.float32]


def create_triton_backend(config):
    """Return a workload and its Triton backend. With no GPU, it gets an H100's tiles and multiprocessor count."""
    pytest.importorskip("triton")
    from kvcompact.attention.cuda.backend import DeviceInfo, TritonBackend

    on_gpu = torch.cuda.is_available()
    workload = Workload(config, "cuda" if on_gpu else "cpu")
    return workload, TritonBackend(workload.kv_tensors, workload.spec, None if on_gpu else DeviceInfo(90, 132))


@pytest.mark.parametrize("sliding_window", [0, 300])
def test_splits_on_a_large_gpu_match_the_reference(sliding_window):
    requests = (
        RequestShape(90, 700, 0 if sliding_window else 2000),
        RequestShape(1, 1200, 0 if sliding_window else 9000),
        RequestShape(2, 0),
    )
    workload, backend = create_triton_backend(
        WorkloadConfig(requests, 6, 3, 128, dtype=torch.float16, sliding_window=sliding_window)
    )
    assert measure_attention_error(lambda *_: backend, workload) <= TOLERANCE[torch.float16]


def test_graph_metadata_built_from_dummy_requests_accepts_any_lengths():
    workload, backend = create_triton_backend(
        WorkloadConfig((RequestShape(1, 700, 3000), RequestShape(1, 0), RequestShape(1, 1500)), 4, 2, 16)
    )
    expected = workload.compute_expected_attention()
    metadata = backend.build_metadata([workload.requests[1]] * 3, for_cuda_graph=True)
    outputs = []

    def run_attention():
        outputs.append(metadata.compute_attention(workload.layer, workload.queries, workload.logit_params))

    replay = capture_on_gpu(run_attention)
    metadata.update_requests(workload.requests)
    metadata.store_kv(workload.layer, workload.keys, workload.values)
    replay()
    assert (outputs[-1] - expected).abs().max() <= TOLERANCE[torch.float32]
    with pytest.raises(ValueError, match=r"expected \[1, 1, 1\]"):
        metadata.update_requests(workload.requests[:2])
    with pytest.raises(ValueError, match="for_cuda_graph=True"):
        backend.build_metadata(workload.requests).update_requests(workload.requests)


def test_triton_backend_rejects_an_unsupported_segment_list():
    workload, backend = create_triton_backend(WorkloadConfig(MIXED[:1]))
    compacted, raw = workload.requests[0].segments
    with pytest.raises(ValueError, match="expected at most one compacted or offloaded segment"):
        backend.build_metadata([replace(workload.requests[0], segments=[compacted, compacted, raw])])


def test_unaligned_and_padded_inputs_match_the_reference():
    workload, backend = create_triton_backend(WorkloadConfig(MIXED[:2], dtype=torch.float16))
    workload.queries = torch.nn.functional.pad(workload.queries, (1, 2))[..., 1:-2]
    workload.keys = torch.cat((workload.keys.new_zeros(1), workload.keys.flatten()))[1:].view(workload.keys.shape)
    assert measure_attention_error(lambda *_: backend, workload) <= TOLERANCE[torch.float16]


@pytest.mark.gpu
def test_no_operation_synchronizes_the_device():
    requests = (RequestShape(2048, 17_000, 300), RequestShape(1, 900, 50))
    workload, backend = create_triton_backend(WorkloadConfig(requests, 4, 2, dtype=torch.float16))
    scatter_arguments = create_scatter_arguments(workload, 53)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metadata = backend.build_metadata(workload.requests)
        metadata.store_kv(workload.layer, workload.keys, workload.values)
        output = metadata.compute_attention(workload.layer, workload.queries, workload.logit_params)
        backend.build_metadata(workload.requests[1:], for_cuda_graph=True).update_requests(workload.requests[1:])
        backend.gather_span(workload.requests[1].raw_slots, 5)
        backend.scatter_span(*scatter_arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


@pytest.mark.parametrize("name", ["mixed", "int8, bfloat16", "sliding sinks"])
@pytest.mark.parametrize(("capability", "value"), [("supports_numba", False), ("get_block_lanes", 16)])
def test_cpu_backend_without_numba_or_avx512_matches_the_reference(monkeypatch, name, capability, value):
    monkeypatch.setattr(capabilities, capability, lambda *_: value)
    assert measure_attention_error(CpuBackend, Workload(CONFIGS[name])) <= TOLERANCE[CONFIGS[name].dtype]


def test_benchmark_script_checks_every_kernel():
    script = Path(__file__).parents[2] / "kernels" / "bench.py"
    process = subprocess.run([sys.executable, script, "--shrink", "128"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    kernel_names = {line.split()[0] for line in process.stdout.splitlines()[1:]}
    assert kernel_names >= {"decode", "prefill", "retrieve", "stage", "store", "gather", "scatter"}
