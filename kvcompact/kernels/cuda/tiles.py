"""Launch settings of the attention kernels, by GPU architecture and head size."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
import triton

from kvcompact.storage import write_atomically


@dataclass(frozen=True)
class TileConfig:
    block_rows: int
    block_slots: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 2  # Long heads are split until a launch has about this many programs per multiprocessor.
    min_split_slots: int = 512  # Shorter splits cost more to merge than they save.
    # Load page ids one iteration ahead. Otherwise that load takes a pipeline stage from the K and V loads.
    prefetch: bool = False
    maxnreg: int | None = None


# Keyed by the bytes of one padded key. These fit the 99 KiB of shared memory of sm_89.
PREFILL_TILES = {
    128: TileConfig(128, 64, 4, 3),
    256: TileConfig(128, 32, 8, 3),
    512: TileConfig(64, 32, 8, 2),
    1024: TileConfig(16, 16, 4, 2),
    2048: TileConfig(16, 16, 8, 1),
}
DECODE_TILES = {
    128: TileConfig(16, 64, 4, 3, programs_per_sm=4, min_split_slots=256),
    256: TileConfig(16, 64, 4, 3, programs_per_sm=4, min_split_slots=256),
    512: TileConfig(16, 32, 4, 2, programs_per_sm=4, min_split_slots=256),
    1024: TileConfig(16, 16, 4, 2, programs_per_sm=4, min_split_slots=256),
    2048: TileConfig(16, 16, 8, 1, programs_per_sm=4, min_split_slots=256),
}
HOPPER_PREFILL_TILES = {256: TileConfig(128, 128, 8, 3, prefetch=True)}
# Float32 products use no tensor cores, and large tiles of them spill registers.
FLOAT32_BLOCK_ROWS = 32


def select_tiles(capability: int, dtype: torch.dtype, padded_head_dim: int) -> tuple[TileConfig, TileConfig]:
    """Return the prefill and the decode settings. `capability` is 90 for sm_90."""
    if (path := _get_tuned_path(capability, dtype, padded_head_dim)).exists():
        prefill_fields, decode_fields = json.loads(path.read_text())
        return TileConfig(**prefill_fields), TileConfig(**decode_fields)
    key_bytes = max(128, padded_head_dim * dtype.itemsize)
    prefill = PREFILL_TILES[key_bytes]
    if dtype == torch.float32:
        prefill = replace(prefill, block_rows=min(prefill.block_rows, FLOAT32_BLOCK_ROWS))
    elif capability == 90:
        prefill = HOPPER_PREFILL_TILES.get(key_bytes, prefill)
    return prefill, DECODE_TILES[key_bytes]


def save_tuned_tiles(capability: int, dtype: torch.dtype, padded_head_dim: int, tiles: list[TileConfig]) -> Path:
    """Make `select_tiles` return `tiles`, the prefill and the decode settings. Returns the path of their file."""
    path = _get_tuned_path(capability, dtype, padded_head_dim)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(list(map(asdict, tiles))).encode())
    return path


def _get_tuned_path(capability: int, dtype: torch.dtype, padded_head_dim: int) -> Path:
    """The best settings depend on the compiler, so they are stored in its cache under its version."""
    name = f"triton-{triton.__version__}-sm_{capability}-{dtype}-{padded_head_dim}.json"
    return Path(triton.knobs.cache.dir, "kvcompact-tiles", name)
