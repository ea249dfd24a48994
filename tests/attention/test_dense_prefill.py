"""Dense attention over a long chunk's past raw tokens. With no GPU, PyTorch's CPU attention replaces the CUDA one."""

from dataclasses import replace

import pytest
import torch
from workload import TOLERANCE, RequestShape, Workload, WorkloadConfig, measure_attention_error

pytest.importorskip("triton")
from kvcompact.attention.cuda.backend import TritonBackend, get_device_info
from kvcompact.attention.cuda.dense_prefill import DensePrefill, run_flash_attention, select_dense_prefill

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BASE_CONFIG = WorkloadConfig((), 4, 2, 64, dtype=torch.float16)


def run_cpu_attention(queries, keys, values, scale):
    group_size = queries.shape[1] // keys.shape[1]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        queries, keys.repeat_interleave(group_size, 1), values.repeat_interleave(group_size, 1), scale=scale
    )


def run_with_small_tiles(config):
    """Return the error against the reference, and the shapes and strides of each dense call."""
    layouts = []

    def record_attention(*arguments):
        layouts.append(tuple((tensor.shape, tensor.stride()) for tensor in arguments[:3]))
        return (run_flash_attention if DEVICE == "cuda" else run_cpu_attention)(*arguments)

    def create_backend(kv_tensors, spec):
        backend = TritonBackend(kv_tensors, spec)
        backend.dense_prefill = DensePrefill(record_attention, query_tile_tokens=32, kv_tile_slots=64)
        return backend

    return measure_attention_error(create_backend, Workload(config, DEVICE)), layouts


@pytest.mark.parametrize(
    ("requests", "options", "expected_calls"),
    [
        ((RequestShape(32, 64),), {}, 1),
        ((RequestShape(1, 70), RequestShape(59, 150, 90), RequestShape(5, 200), RequestShape(32, 65)), {}, 5),
        ((RequestShape(64, 130, 700),), {"has_sinks": True, "head_dim": 96}, 4),
        ((RequestShape(32, 63), RequestShape(31, 200), RequestShape(40, 200)), {}, 0),
        ((RequestShape(32, 100, 40),), {"softcap": 1.5}, 0),
    ],
    ids=["one tile", "mixed batch", "sinks and a split head", "below the thresholds", "soft cap"],
)
def test_dense_tiles_match_the_reference_with_one_layout(requests, options, expected_calls):
    error, layouts = run_with_small_tiles(replace(BASE_CONFIG, requests=requests, **options))
    assert error <= TOLERANCE[torch.float16]
    assert len(layouts) == expected_calls
    assert len(set(layouts)) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [80, 90])
def test_default_tiles_match_the_reference(capability):
    workload = Workload(replace(BASE_CONFIG, requests=(RequestShape(4000, 33_000, 500),), head_dim=128), DEVICE)
    if get_device_info(workload.kv_tensors.keys.device).capability < capability:
        pytest.skip(f"needs sm_{capability}")
    backend = TritonBackend(workload.kv_tensors, workload.spec)
    backend.dense_prefill = select_dense_prefill(workload.kv_tensors, workload.spec, capability)
    assert backend.dense_prefill.count_slots(workload.requests[0]) == 32_768
    # Larger queries make the attention peaked, so that a missing tile changes the output by more than the tolerance.
    workload.queries *= 3
    assert measure_attention_error(lambda *_: backend, workload) <= TOLERANCE[torch.float16]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"sliding_window": 8}, {"dtype": torch.float32}])
def test_dense_prefill_is_not_selected_for_unsupported_layers(options):
    workload = Workload(replace(BASE_CONFIG, requests=(RequestShape(2, 2),), **options), DEVICE)
    assert select_dense_prefill(workload.kv_tensors, workload.spec, 90) is None
