"""The pages of offloaded KV, in host memory that is reserved up front and committed as pages are first used."""

import ctypes
import math
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

import psutil
import torch
from torch import Tensor

from kvcompact.attention.kv_tensors import KVCacheTensors, allocate_tensor
from kvcompact.errors import CapacityError, ConfigError, format_option
from kvcompact.offload.disk_cache import RESERVE_BYTES
from kvcompact.settings import format_bytes
from kvcompact.storage import create_private_directory, get_data_directory

# The number of pages that are committed at a time.
SLAB_PAGES = 4096
# From cuda.h and driver_types.h.
CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
HOST_REGISTER_PORTABLE_AND_MAPPED = 3


class HostPool(ABC):
    tensors: KVCacheTensors  # The device can address these.

    def __init__(self, num_pages: int) -> None:
        self._num_pages = num_pages
        self._num_committed_pages = 0

    def commit_pages(self, num_pages: int) -> None:
        """Make the first `num_pages` pages usable. Raises `CapacityError` if the system has no space for them."""
        if num_pages > self._num_committed_pages:
            end = min(math.ceil(num_pages / SLAB_PAGES) * SLAB_PAGES, self._num_pages)
            self._commit_range(self._num_committed_pages, end)
            self._num_committed_pages = end

    @abstractmethod
    def _commit_range(self, start: int, end: int) -> None: ...


class MemoryHostPool(HostPool):
    """For a CPU. The operating system commits each page of the tensors when it is first written."""

    def __init__(self, num_pages: int, head_dim: int, dtype: torch.dtype, int8: bool) -> None:
        super().__init__(num_pages)
        allocate = partial(allocate_tensor, device=torch.device("cpu"))
        self.tensors = KVCacheTensors.create_for_host(num_pages, head_dim, dtype, int8, allocate)

    def _commit_range(self, start: int, end: int) -> None:
        pass


class FileHostPool(HostPool):
    """For a CPU. Each tensor maps an unlinked file, so the OS can evict its pages and none outlives the process."""

    def __init__(self, num_pages: int, head_dim: int, dtype: torch.dtype, int8: bool) -> None:
        super().__init__(num_pages)
        # The system's temporary directory may be in memory, where the pages could not be evicted.
        self._directory = get_data_directory()
        create_private_directory(self._directory)
        self._files: list[tuple[int, int]] = []  # Each file's descriptor, and its bytes per page.
        self.tensors = KVCacheTensors.create_for_host(num_pages, head_dim, dtype, int8, self._map_file)

    def _map_file(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        page_bytes = math.prod(shape[1:]) * dtype.itemsize
        with tempfile.TemporaryFile(dir=self._directory) as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        self._files.append((descriptor, page_bytes))
        os.ftruncate(descriptor, shape[0] * page_bytes)
        return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=dtype).view(shape)

    def _commit_range(self, start: int, end: int) -> None:
        # Writing to a hole of a mapped file on a full disk would kill the process with SIGBUS.
        try:
            for descriptor, page_bytes in self._files:
                os.lseek(descriptor, start * page_bytes, os.SEEK_SET)
                with os.fdopen(descriptor, "wb", closefd=False) as file:
                    file.write(bytes((end - start) * page_bytes))
        except OSError as error:
            committed_bytes = start * sum(page_bytes for _, page_bytes in self._files)
            raise CapacityError(
                f"cannot extend the offloaded KV in {self._directory} beyond {format_bytes(committed_bytes)}: "
                f"{error.strerror}; free disk space, or lower {format_option('host_memory')}"
            ) from error


class _PinnedBuffer:
    """Anonymous memory that is pinned from its start. The CUDA tensors that view it keep it alive."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
        # A child process would otherwise get a copy of every pinned page.
        memory.madvise(mmap.MADV_DONTFORK)
        with suppress(OSError):  # Huge pages are faster to pin, but the kernel may lack them.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._device = device
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._num_pinned_bytes = 0
        self._slabs: list[Tensor] = []
        weakref.finalize(self, _unpin_slabs, self._slabs, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,), "typestr": "|u1", "data": (self._bytes.data_ptr(), False), "version": 2
        }  # fmt: skip

    def pin_bytes(self, end: int) -> None:
        """Pin the first `end` bytes. Except in the last call, `end` must be a multiple of the system's page size."""
        if not len(slab := self._bytes[self._num_pinned_bytes : end]):
            return
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            status = runtime.cudaHostRegister(slab.data_ptr(), len(slab), HOST_REGISTER_PORTABLE_AND_MAPPED)
        if int(status):
            # CUDA keeps the error until it is read, which the check after the next kernel launch does.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
            raise CapacityError(
                f"cannot pin {format_bytes(len(slab))} more of host memory for offloaded KV: "
                f"{runtime.cudaGetErrorString(status)}; free memory, or lower {format_option('host_memory')}"
            )
        self._slabs.append(slab)
        self._num_pinned_bytes = end


def _unpin_slabs(slabs: list[Tensor], device: torch.device) -> None:
    torch.cuda.synchronize(device)  # Queued kernels may still use the memory.
    for slab in slabs:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(slab.data_ptr()))


class PinnedHostPool(HostPool):
    """For CUDA. The tensors are CUDA tensors over pinned host memory, so all accesses are ordered by their stream.

    PyTorch's pinned allocator is not used, because it commits all memory at once and rounds up to a power of two.
    """

    def __init__(self, device: torch.device, num_pages: int, head_dim: int, dtype: torch.dtype, int8: bool) -> None:
        super().__init__(num_pages)
        self._device = device
        self._buffers: list[tuple[_PinnedBuffer, int]] = []  # Each buffer, and its bytes per page.
        self.tensors = KVCacheTensors.create_for_host(num_pages, head_dim, dtype, int8, self._map_memory)

    def _map_memory(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        page_bytes = math.prod(shape[1:]) * dtype.itemsize
        buffer = _PinnedBuffer(shape[0] * page_bytes, self._device)
        self._buffers.append((buffer, page_bytes))
        # PyTorch and Triton look up a tensor's device by its first address, which must therefore be pinned.
        buffer.pin_bytes(SLAB_PAGES * page_bytes)
        return torch.as_tensor(buffer, device=self._device).view(dtype).view(shape)

    def _commit_range(self, start: int, end: int) -> None:
        for buffer, page_bytes in self._buffers:
            buffer.pin_bytes(end * page_bytes)


def _can_address_pinned_memory(device: torch.device) -> bool:
    """Return whether `device` reads registered host memory at its host address."""
    value = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(
        ctypes.byref(value), CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device.index
    )
    return bool(value.value)


def get_available_host_bytes(is_file: bool) -> int:
    """Return the space that a host pool could take."""
    if not is_file:
        return int(psutil.virtual_memory().available)
    create_private_directory(get_data_directory())
    return max(0, shutil.disk_usage(get_data_directory()).free - RESERVE_BYTES)


def create_host_pool(
    device: torch.device, num_pages: int, head_dim: int, dtype: torch.dtype, int8: bool, is_file: bool = False
) -> HostPool:
    if device.type == "cpu":
        return (FileHostPool if is_file else MemoryHostPool)(num_pages, head_dim, dtype, int8)
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if sys.platform != "linux" or not _can_address_pinned_memory(device):
        raise ConfigError(
            f"{format_option('kv', 'offload')} needs a CUDA driver for Linux that maps pinned host memory at its host "
            f"address, which {device} does not have: pass {format_option('kv', 'none')}"
        )
    return PinnedHostPool(device, num_pages, head_dim, dtype, int8)
