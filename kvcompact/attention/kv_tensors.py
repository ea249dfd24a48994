"""The tensors of a page pool, and the operations that depend on the format of its compacted spans."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionBackend
from kvcompact.attention.upload import copy_to_device
from kvcompact.config.engine import CompactedFormat
from kvcompact.kernels import int8
from kvcompact.kernels.cpu.capabilities import CACHE_LINE_BYTES
from kvcompact.kv_cache.segments import CompactedSegment, Counts, PageIds, count_pages, get_ragged_indices
from kvcompact.settings import PAGE_SLOTS


class CompactedSlots(NamedTuple):
    """The slots of one compacted span, concatenated in head order."""

    counts: Counts  # [heads]
    keys: Tensor  # [slots, head_dim], without RoPE
    values: Tensor  # [slots, head_dim]
    bias: Tensor  # [slots]
    positions: Tensor  # [slots]: the position to which each key is rotated


class CellRange(NamedTuple):
    """Cells `start` to `ends[h]` of each head h, which all have one encoding."""

    start: int
    ends: Counts
    is_int8: bool = False


@dataclass(frozen=True)
class KVCacheTensors:
    """A pool in the "none" or "plain" format. Every slot of an allocated page is initialized.

    In the plain format, `slot_params` is the float32 logit bias, [pages, PAGE_SLOTS], which is 0 for raw slots.
    """

    keys: Tensor  # [pages, PAGE_SLOTS, head_dim], with RoPE applied
    values: Tensor  # [pages, PAGE_SLOTS, head_dim]
    compacted_format: CompactedFormat
    slot_params: Tensor | None

    @staticmethod
    def create_empty(
        num_pages: int, head_dim: int, dtype: torch.dtype, device: torch.device, compacted_format: CompactedFormat
    ) -> "KVCacheTensors":
        """Allocate a pool. On a CPU this reserves address space only, and memory is committed as pages are zeroed."""
        keys = allocate_tensor((num_pages, PAGE_SLOTS, head_dim), dtype, device)
        values = allocate_tensor(keys.shape, dtype, device)
        match compacted_format:
            case "none":
                return KVCacheTensors(keys, values, compacted_format, None)
            case "plain":
                bias = allocate_tensor((num_pages, PAGE_SLOTS), torch.float32, device)
                return KVCacheTensors(keys, values, compacted_format, bias)
            case "int8":
                params = allocate_tensor((num_pages, PAGE_SLOTS, dtype.itemsize, 3), torch.float16, device)
                return Int8KVCacheTensors(keys, values, compacted_format, params)

    @staticmethod
    def create_for_host(
        num_pages: int,
        head_dim: int,
        dtype: torch.dtype,
        int8: bool,
        allocate: Callable[[tuple[int, ...], torch.dtype], Tensor],
    ) -> "KVCacheTensors":
        """Create the pool of offloaded pages with `allocate`. With `int8`, each cell holds one quantized slot."""
        shape = num_pages, PAGE_SLOTS, head_dim
        if not int8:
            return KVCacheTensors(allocate(shape, dtype), allocate(shape, dtype), "none", None)
        params = allocate((num_pages, PAGE_SLOTS, 1, 3), torch.float16)
        return Int8KVCacheTensors(allocate(shape, torch.int8), allocate(shape, torch.int8), "int8", params)

    @staticmethod
    def get_page_bytes(head_dim: int, dtype: torch.dtype, compacted_format: CompactedFormat) -> int:
        page = KVCacheTensors.create_empty(1, head_dim, dtype, torch.device("cpu"), compacted_format)
        return sum(tensor.nbytes for tensor in page.get_tensors().values())

    @property
    def head_dim(self) -> int:
        return self.keys.shape[-1]

    @property
    def has_bias(self) -> bool:
        """Whether `slot_params` holds one logit bias per cell."""
        return self.compacted_format == "plain"

    @property
    def slots_per_cell(self) -> int:
        """The number of compacted slots that fit in the storage of one raw slot."""
        return 1

    def prefault_memory(self) -> None:
        """Commit all memory now. On a CPU, page faults otherwise add a tenth to the time of a prefill."""
        for tensor in self.get_tensors().values():
            tensor.zero_()

    def view_with_head_dim(self, *, head_dim: int) -> "KVCacheTensors":
        """View the pool as n = `self.head_dim // head_dim` times more pages. Page p becomes pages n * p onward."""
        shape = -1, PAGE_SLOTS, head_dim
        return KVCacheTensors(self.keys.view(shape), self.values.view(shape), "none", None)

    def get_slot_views(self) -> dict[str, Tensor]:
        """Return a view of each tensor whose first index is `page_id * PAGE_SLOTS + offset`."""
        return {name: tensor.flatten(0, 1) for name, tensor in self.get_tensors().items()}

    def apply_page_ops(self, pages_to_zero: PageIds, copy_sources: PageIds, copy_destinations: PageIds) -> None:
        """Copy pages, then zero `pages_to_zero`, so that no data of a page's previous owner remains."""
        if not len(pages_to_zero) + len(copy_destinations):
            return
        groups = pages_to_zero, copy_sources, copy_destinations
        page_ids = copy_to_device(np.concatenate(groups).astype(np.int64), self.keys.device)
        zero_ids, source_ids, destination_ids = page_ids.split([len(group) for group in groups])
        for tensor in self.get_tensors().values():
            if len(copy_destinations):
                tensor[destination_ids] = tensor[source_ids]
            if len(pages_to_zero):
                tensor.index_fill_(0, zero_ids, 0)

    def count_padding_cells(self, prefix_length: int) -> int:
        """Return the number of empty cells between a raw prefix and the first compacted span."""
        return 0

    def count_cells(self, slot_counts: Counts, num_padding_cells: int) -> Counts:
        """Return the number of cells that each head needs for `num_padding_cells` and then its `slot_counts` slots."""
        return num_padding_cells - (-slot_counts // self.slots_per_cell)

    def count_compacted_slots(self, segment: CompactedSegment, prefix_length: int) -> Counts:
        """Return the number of slots that each head of `segment` holds after its raw prefix."""
        return segment.lengths - prefix_length

    def split_by_encoding(self, segment: CompactedSegment, prefix_length: int) -> list[CellRange]:
        """Return the ranges of `segment` that attention reads."""
        return [CellRange(0, segment.lengths)]

    def write_compacted_slots(
        self, backend: AttentionBackend, cell_mapping: Counts, num_padding_cells: int, slots: CompactedSlots
    ) -> None:
        """Write `slots` to `cell_mapping`, which lists the pool indices of the cells that `count_cells` counted."""
        backend.scatter_span(cell_mapping, slots.keys, slots.values, slots.bias, slots.positions)

    def get_tensors(self) -> dict[str, Tensor]:
        tensors = {"keys": self.keys, "values": self.values}
        return tensors if self.slot_params is None else tensors | {"slot_params": self.slot_params}


@dataclass(frozen=True)
class Int8KVCacheTensors(KVCacheTensors):
    """A pool whose compacted spans are quantized as `kernels.int8` describes. Page tables count cells.

    The raw prefix is not quantized, and the rest of its last page stays zero: int8 data that is read as floating point
    can be NaN, which corrupts a softmax even if the slot is masked.
    """

    slot_params: Tensor  # [pages, PAGE_SLOTS, slots_per_cell, 3], float16

    @property
    def slots_per_cell(self) -> int:
        return self.slot_params.shape[2]

    def count_padding_cells(self, prefix_length: int) -> int:
        return count_pages(prefix_length) * PAGE_SLOTS - prefix_length

    def count_compacted_slots(self, segment: CompactedSegment, prefix_length: int) -> Counts:
        heads, cells = segment.locate_cells(prefix_length)
        bias = self.slot_params.flatten(0, 1)[torch.from_numpy(cells)][..., int8.BIAS_INDEX]
        slot_counts = bias.isfinite().sum(-1).cpu().numpy()
        return np.bincount(heads, slot_counts, len(segment.lengths)).astype(np.int64)

    def split_by_encoding(self, segment: CompactedSegment, prefix_length: int) -> list[CellRange]:
        prefix = CellRange(0, np.full_like(segment.lengths, prefix_length))
        return [prefix, CellRange(prefix_length + self.count_padding_cells(prefix_length), segment.lengths, True)]

    def write_compacted_slots(
        self, backend: AttentionBackend, cell_mapping: Counts, num_padding_cells: int, slots: CompactedSlots
    ) -> None:
        device = self.keys.device
        cell_counts = self.count_cells(slots.counts, num_padding_cells)
        first_cells = np.cumsum(cell_counts) - cell_counts + num_padding_cells
        heads, indices = get_ragged_indices(slots.counts)
        slot_indices = copy_to_device(first_cells[heads] * self.slots_per_cell + indices, device)
        keys = backend.spec.rope.move(slots.keys.float(), slots.positions)
        num_slots = len(cell_mapping) * self.slots_per_cell
        quantized = int8.quantize_slots(keys, slots.values, slots.bias, slot_indices, num_slots)
        cell_indices = copy_to_device(cell_mapping, device)
        pools = self.keys.view(torch.int8), self.values.view(torch.int8), self.slot_params
        for pool, cells in zip(pools, quantized, strict=True):
            pool.flatten(0, 1).index_copy_(0, cell_indices, cells.view(len(cell_mapping), *pool.shape[2:]))


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy requests huge pages from Linux, which are faster both to commit and to read.
    num_bytes = math.prod(shape) * dtype.itemsize
    buffer = torch.from_numpy(np.empty(num_bytes + CACHE_LINE_BYTES, np.uint8))
    return buffer[-buffer.data_ptr() % CACHE_LINE_BYTES :][:num_bytes].view(dtype).view(shape)
