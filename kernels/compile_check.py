"""Compiles every Triton kernel for sm_80, sm_89 and sm_90 with no GPU, and checks its shared memory.

The backend's launch code runs against a driver that stops after compiling, so each kernel gets exactly the argument
types, alignments and tile configurations that it would get on a GPU. The script also checks that other lengths, strides
and batch sizes cause no recompilation.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import torch
import triton
from retrieval_workload import OffloadShape, OffloadWorkload, RetrievalConfig
from torch import Tensor
from triton.backends.compiler import GPUTarget
from workload import RequestShape, Workload, WorkloadConfig, create_scatter_arguments

from kvcompact.attention.cuda.backend import DeviceInfo, TritonBackend
from kvcompact.attention.cuda.dense_prefill import DensePrefill

# Bytes per thread block: the CUDA C++ Programming Guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
NUM_SMS = 128
ATTENTION_KERNELS = {"store_kv", "attend_pages", "merge_splits"}
OFFLOAD_KERNELS = {"stage_tile", "attend_staged", "prepare_queries", "scan_sketches", "merge_retrieved"}
OFFLOAD_BATCHES = (
    (OffloadShape(1, 16, 2), OffloadShape(16, 16, 2, False)),
    (OffloadShape(3, 1, 1), OffloadShape(1, 7, 3, False), OffloadShape(1, 0, 16), OffloadShape(5, 0, 1, False)),
)
OTHER_BATCHES = (
    (RequestShape(1, 0),),
    (RequestShape(31, 700, 900),),
    (RequestShape(1, 600), RequestShape(3, 1, 5), RequestShape(47, 33)),
)


class CompileOnlyDriver:
    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        """Triton keeps a cache of binaries per device, so each capability is reported as a separate device."""
        return self._capability

    def get_current_stream(self, _device: int) -> int:
        return 0


def list_configs() -> Iterator[WorkloadConfig]:
    requests = (RequestShape(16, 16, 16), RequestShape(1, 16, 16))
    for head_dim in (64, 96, 128, 256):
        yield WorkloadConfig(requests, 32, 8, head_dim, dtype=torch.bfloat16)
    for head_dim in (64, 128, 256):
        yield WorkloadConfig(requests, 32, 8, head_dim, dtype=torch.float32)
    yield WorkloadConfig(
        requests, 8, 1, 256, rotary_dim=64, dtype=torch.float16, sliding_window=8, softcap=50, has_sinks=True
    )
    yield WorkloadConfig(requests, 8, 1, 512, dtype=torch.bfloat16)
    yield WorkloadConfig(requests, 32, 32, 128, dtype=torch.bfloat16, compacted_format="none")
    yield WorkloadConfig(requests, 32, 8, 128, dtype=torch.bfloat16, compacted_format="int8")


def launch_kernels(workload: Workload, capability: int) -> None:
    backend = TritonBackend(workload.kv_tensors, workload.spec, DeviceInfo(capability, NUM_SMS))
    if not workload.config.sliding_window:
        backend.dense_prefill = DensePrefill(create_dense_outputs, query_tile_tokens=16, kv_tile_slots=16)
    metadata = backend.build_metadata(workload.requests)
    metadata.store_kv(workload.layer, workload.keys, workload.values)
    metadata.compute_attention(workload.layer, workload.queries, workload.logit_params)
    backend.gather_span(workload.requests[0].raw_slots, 0)
    if workload.config.compacted_format == "plain":
        backend.scatter_span(*create_scatter_arguments(workload, workload.requests[0].query_length))


def launch_offload_kernels(config: WorkloadConfig, shapes: Sequence[OffloadShape], capability: int) -> None:
    retrieval = RetrievalConfig(int8=config.compacted_format == "int8")
    workload = OffloadWorkload(shapes, replace(config, sliding_window=0), retrieval)
    backend = TritonBackend(workload.kv_tensors, workload.spec, DeviceInfo(capability, NUM_SMS))
    workload.run_attention(backend.build_metadata(workload.requests))


def create_dense_outputs(queries: Tensor, _keys: Tensor, _values: Tensor, _scale: float) -> tuple[Tensor, Tensor]:
    """Return uninitialised tensors with the types of cuDNN's results."""
    return torch.empty_like(queries), torch.empty(queries.shape[:3])


def check_config(capability: int, config: WorkloadConfig) -> tuple[bool, str]:
    """Compile the kernels that `config` launches. Return whether it passes, and a line for the report."""
    binaries = {}
    run_kernel = triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        binary = run_kernel(kernel, *arguments, **{**options, "warmup": True})
        assert binary.asm["cubin"]
        binaries[binary.hash] = binary

    triton.runtime.driver.set_active(CompileOnlyDriver(capability))
    with patch.object(triton.JITFunction, "run", compile_only):
        launch_kernels(Workload(config), capability)
        launch_offload_kernels(config, OFFLOAD_BATCHES[0], capability)
        warm_hashes = set(binaries)
        launch_offload_kernels(config, OFFLOAD_BATCHES[1], capability)
        for requests in OTHER_BATCHES:
            workload = Workload(replace(config, requests=requests, num_layers=1))
            workload.queries = workload.queries.contiguous()
            workload.keys = workload.keys.contiguous()
            launch_kernels(workload, capability)
    limit = SHARED_MEMORY[capability]
    missing = (ATTENTION_KERNELS | OFFLOAD_KERNELS) - {binary.name for binary in binaries.values()}
    failures = [f"{name} was not launched" for name in missing]
    failures += [f"{binary.name} recompiled" for key, binary in binaries.items() if key not in warm_hashes]
    failures += [f"{binary.name} exceeds the limit" for binary in binaries.values() if binary.metadata.shared > limit]
    sizes = ", ".join(f"{binary.name} {binary.metadata.shared / 1024:.0f}" for binary in binaries.values())
    status = f"FAILED: {', '.join(failures)}" if failures else "ok"
    line = f"sm_{capability} {config.dtype} head {config.head_dim}: {sizes} of {limit // 1024} KiB: {status}"
    return not failures, line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(SHARED_MEMORY), metavar="80|89|90")
    parser.add_argument("--jobs", type=int, help="number of compiler processes (default: one per CPU)")
    options = parser.parse_args()
    capabilities, configs = zip(*product(options.capabilities, list_configs()), strict=True)
    all_passed = True
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as executor:
        for passed, line in executor.map(check_config, capabilities, configs):
            print(line, flush=True)
            all_passed &= passed
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
