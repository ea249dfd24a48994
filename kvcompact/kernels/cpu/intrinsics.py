"""Low-level operations for the Numba kernels: pointer casts, prefetching, float16 decoding and OpenMP threads."""

import ctypes
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

# These are all the fast-math flags except those that assume that no value is NaN or infinite.
JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}
f32 = np.float32
u32 = np.uint32

# The kernels run on PyTorch's threads. Numba's thread pool would compete with them, since both spin while idle.
_openmp = ctypes.CDLL(torch._C.__file__)
_openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
_openmp.GOMP_parallel.restype = None


def _bind_openmp_getter(name: str) -> Any:
    """Make the OpenMP function `omp_get_<name>` callable from compiled code."""
    address = ctypes.cast(getattr(_openmp, f"omp_get_{name}"), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"kvcompact_{name}", address)
    return numba.types.ExternalFunction(f"kvcompact_{name}", numba.int32())


get_thread_index = _bind_openmp_getter("thread_num")
get_num_threads = _bind_openmp_getter("num_threads")


def launch_parallel(function_address: int, args_address: int, max_threads: int) -> None:
    """Call a C function with the argument `args_address` on up to `max_threads` threads, and wait for all of them."""
    _openmp.GOMP_parallel(function_address, args_address, max_threads, 0)


@intrinsic
def cast_pointer(_typing_context: Any, address: Any, dtype: Any) -> Any:
    """Return `address` as a pointer to `dtype`. Indexing it has no bounds checks."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(dtype.dtype)(address, dtype), emit_ir


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = ir.IntType(8).as_pointer()
    int32 = ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
    builder.call(prefetch, [builder.inttoptr(address, pointer), int32(0), int32(3), int32(1)])


@intrinsic
def prefetch_line(_typing_context: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Pages are too small and scattered for the hardware prefetcher."""
    return numba.void(address), lambda _context, builder, _signature, arguments: emit_prefetch(builder, arguments[0])


@register_jitable(**JIT_OPTIONS)
def decode_float16(bits: Any) -> Any:
    """Return the value of the float16 whose bit pattern is `bits`. Infinity is decoded as 65,536."""
    return u32((u32(bits) & 0x7FFF) << 13 | (u32(bits) & 0x8000) << 16).view(np.float32) * f32(2.0**112)
