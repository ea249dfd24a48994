"""Times the bfloat16 attention kernel under each launch setting on this GPU, and caches the fastest for the engine."""

import argparse
import sys
from dataclasses import replace
from itertools import product

import torch
from bench import capture_on_gpu
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench
from workload import TOLERANCE, RequestShape, Workload, WorkloadConfig, measure_attention_error

from kvcompact.attention.cuda.backend import TritonBackend
from kvcompact.kernels.cuda.tiles import TileConfig, save_tuned_tiles


def time_tile(workload: Workload, tile: TileConfig) -> float:
    """Return the median microseconds of one layer's attention, or infinity if `tile` exceeds the GPU's resources."""
    backend = TritonBackend(workload.kv_tensors, workload.spec)
    backend.prefill_tile = backend.decode_tile = tile
    try:
        error = measure_attention_error(lambda *_: backend, workload)
    except OutOfResources:
        return float("inf")
    if error > TOLERANCE[workload.config.dtype]:
        raise RuntimeError(f"{tile} gives error {error:.3g}; expected at most {TOLERANCE[workload.config.dtype]}")
    metadata = backend.build_metadata(workload.requests)
    attend = capture_on_gpu(lambda: metadata.compute_attention(0, workload.queries, workload.logit_params))
    return float(do_bench(attend, return_mode="median")) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head-dim", type=int, default=128)
    head_dim = parser.parse_args().head_dim
    if not torch.cuda.is_available():
        print("Tuning needs a GPU")
        return 1
    fastest_tiles = []
    for phase, requests in (
        ("prefill", (RequestShape(4096, 5000, 20000),)),
        ("decode", (RequestShape(1, 1024, 64000),) * 8),
    ):
        workload = Workload(WorkloadConfig(requests, 32, 8, head_dim, dtype=torch.bfloat16, num_layers=1), "cuda")
        backend = TritonBackend(workload.kv_tensors, workload.spec)
        current = backend.prefill_tile if phase == "prefill" else backend.decode_tile
        row_options = (64, 128) if phase == "prefill" else (16,)
        tiles = [
            replace(current, block_rows=rows, block_slots=slots, num_warps=warps, num_stages=stages, prefetch=prefetch)
            for rows, slots, warps, stages, prefetch in product(row_options, (64, 128), (4, 8), (2, 3), (False, True))
        ]
        timings = {tile: time_tile(workload, tile) for tile in dict.fromkeys([current, *tiles])}
        for tile in sorted(timings, key=timings.__getitem__):
            print(f"{phase:8}{tile}: {timings[tile]:.0f} us{' (in use)' * (tile == current)}", flush=True)
        fastest_tiles.append(min(timings, key=timings.__getitem__))
    padded_head_dim = int(backend.launch_options["BLOCK_D"])
    print(f"Saved {save_tuned_tiles(backend.device_info.capability, torch.bfloat16, padded_head_dim, fastest_tiles)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
