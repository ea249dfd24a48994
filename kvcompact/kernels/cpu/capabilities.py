"""Properties of the CPU that select between kernels. Imports no Numba, which may not be installed."""

import sys
from functools import cache
from importlib.util import find_spec

import torch

CACHE_LINE_BYTES = 64


@cache
def supports_numba(dtype: torch.dtype) -> bool:
    """Return whether the Numba kernels can run on tensors of `dtype`."""
    has_openmp = sys.platform == "linux" and torch.backends.openmp.is_available()
    return dtype != torch.float16 and has_openmp and find_spec("numba") is not None


@cache
def get_block_lanes() -> int:
    """Return the number of queries in a prefill block, for which four accumulators fill half of the registers."""
    return 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16


def supports_int8_dot() -> bool:
    """Return whether the CPU has AVX2's instruction for dot products of byte pairs."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_fast_sparse_prefill(dtype: torch.dtype) -> bool:
    """Return whether the 8-bit kernel runs, and competes with float32 attention instead of bfloat16 instructions."""
    return dtype == torch.float32 and supports_numba(dtype) and supports_int8_dot()


def supports_bf16_dot(dtype: torch.dtype) -> bool:
    """Return whether products of `dtype` can use the AVX-512 instruction for dot products of bfloat16 pairs."""
    return dtype == torch.bfloat16 and get_block_lanes() == 64 and torch.cpu._is_avx512_bf16_supported()
