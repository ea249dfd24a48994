"""Sizes the page pool, and with `--kv offload` the host pool and the sketch pool, from the free memory."""

from typing import NamedTuple

import psutil
import torch

from kvcompact.config.engine import EngineConfig
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.errors import ConfigError, format_option
from kvcompact.kv_cache.page_estimator import PageEstimator
from kvcompact.offload.host_pool import get_available_host_bytes
from kvcompact.settings import WORKSPACE_BYTES, format_bytes

# On a CPU, the page pool and a host pool in RAM each take this fraction of the free RAM.
DEFAULT_CPU_FRACTION = 1 / 4
DEFAULT_HOST_FRACTION = 1 / 2
# Half of a large disk would be far more than a prefix cache needs.
MAX_DEFAULT_FILE_BYTES = 2**36
# The sketches take at most this fraction of the device's KV memory. The rest holds windows and prefill chunks.
MAX_SKETCH_FRACTION = 1 / 2
# Short requests use no sketch, so on a CPU the sketches of a default host pool take only this fraction.
DEFAULT_CPU_SKETCH_FRACTION = 1 / 16


class PoolSizes(NamedTuple):
    num_pages: int
    num_host_pages: int = 0
    num_sketch_blocks: int = 0


def resolve_pool_sizes(config: EngineConfig, device: torch.device, page_bytes: int) -> PoolSizes:
    device_bytes = _resolve_device_bytes(device, config.kv_memory, config.gpu_memory_utilization)
    if not config.offload:
        return PoolSizes(device_bytes // page_bytes)
    host_bytes = _resolve_host_bytes(device, config)
    if device.type == "cpu" and config.host_memory is None:
        host_bytes = min(host_bytes, _get_max_default_host_bytes(config, device_bytes))
    pool_sizes = split_offload_memory(config, device_bytes, host_bytes, page_bytes)
    if not pool_sizes.num_sketch_blocks:
        raise ConfigError(
            f"{format_option('kv', 'offload')} cannot store {SKETCH_BLOCK_TOKENS} tokens with "
            f"{format_bytes(host_bytes)} of {format_option('host_memory')} and "
            f"{format_bytes(device_bytes)} of {format_option('kv_memory')}"
        )
    return pool_sizes


def split_offload_memory(config: EngineConfig, device_bytes: int, host_bytes: int, page_bytes: int) -> PoolSizes:
    """Give the sketch pool one block for each block of the host pool, and the page pool the rest of `device_bytes`."""
    estimator = PageEstimator(config)
    host_pages_per_block = estimator.count_host_pages(SKETCH_BLOCK_TOKENS)
    num_blocks = min(
        host_bytes // (host_pages_per_block * estimator.host_page_bytes),
        int(device_bytes * MAX_SKETCH_FRACTION) // estimator.sketch_block_bytes,
    )
    num_pages = (device_bytes - num_blocks * estimator.sketch_block_bytes) // page_bytes
    return PoolSizes(num_pages, num_blocks * host_pages_per_block, num_blocks)


def get_default_gpu_pool_bytes(free_bytes: int) -> int:
    """`free_bytes` is the GPU's free memory after the weights are loaded."""
    return max(0, free_bytes // 2, int(free_bytes * 0.9) - WORKSPACE_BYTES)


def _resolve_device_bytes(device: torch.device, kv_memory: int | None, utilization: float | None) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        default_bytes = get_default_gpu_pool_bytes(free_bytes)
        if utilization and not kv_memory:
            allowed_bytes = int(total_bytes * utilization) - torch.cuda.memory_reserved(device)
            default_bytes = min(allowed_bytes, free_bytes) - WORKSPACE_BYTES
            if default_bytes <= 0:
                raise ConfigError(
                    f"{format_option('gpu_memory_utilization', utilization)} leaves no memory for KV on {device}, "
                    f"which has {format_bytes(free_bytes)} free of {format_bytes(total_bytes)} after loading the model"
                )
    else:
        free_bytes = psutil.virtual_memory().available
        default_bytes = int(free_bytes * DEFAULT_CPU_FRACTION)
    _check_size("kv_memory", kv_memory, free_bytes, f"on {device}")
    return int(kv_memory or default_bytes)


def _get_max_default_host_bytes(config: EngineConfig, device_bytes: int) -> int:
    """Return the host pool whose sketches take the default fraction, or else hold one request of the maximum length."""
    estimator = PageEstimator(config)
    max_tokens = config.compaction.max_context or config.model.max_position_embeddings
    num_blocks = max(
        int(device_bytes * DEFAULT_CPU_SKETCH_FRACTION) // estimator.sketch_block_bytes,
        -(-max_tokens // SKETCH_BLOCK_TOKENS),
    )
    return estimator.count_host_pages(num_blocks * SKETCH_BLOCK_TOKENS) * estimator.host_page_bytes


def _resolve_host_bytes(device: torch.device, config: EngineConfig) -> int:
    free_bytes = get_available_host_bytes(config.has_host_file)
    if config.has_host_file:
        location = "on the data directory's disk"
        default_bytes = min(free_bytes * DEFAULT_HOST_FRACTION, MAX_DEFAULT_FILE_BYTES)
    else:
        location = "in RAM"
        default_bytes = free_bytes * (DEFAULT_CPU_FRACTION if device.type == "cpu" else DEFAULT_HOST_FRACTION)
    _check_size("host_memory", config.host_memory, free_bytes, location)
    return config.host_memory or int(default_bytes)


def _check_size(option: str, num_bytes: int | None, free_bytes: int, location: str) -> None:
    if num_bytes is not None and not 0 < num_bytes <= free_bytes:
        raise ConfigError(
            f"{format_option(option)} must be above 0 and within the {format_bytes(free_bytes)} free {location}, "
            f"not {format_bytes(num_bytes)}"
        )
