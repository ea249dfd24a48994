"""Keeps the page tables of the latest batch on the device, so that a step uploads only the columns that are new."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import (
    CompactedSegmentInput,
    OffloadedSegmentInput,
    RawSegmentInput,
    RequestAttentionInput,
)
from kvcompact.attention.upload import upload_arrays
from kvcompact.kernels.cuda import cache_ops, common
from kvcompact.kernels.rope import Rope
from kvcompact.kv_cache.segments import Counts, OffloadedSegment, PageIds, SlotRange, count_pages

# A request has these fields after those that `common` lists.
MEAN_COMPACTED, MAX_COMPACTED, HOST_TABLE, SKETCH_IDS, NUM_SKETCH_BLOCKS, USES_RETRIEVAL = range(
    common.REQUEST_FIELDS.value, common.REQUEST_FIELDS.value + 6
)
# A table that has grown by more columns is uploaded whole.
MAX_PATCHED_COLUMNS = 8


@dataclass
class DeviceTable:
    source: object  # Holding the host arrays keeps their ids, which are the cache keys, from being reused.
    buffer: Tensor
    fields: tuple[int, ...]
    num_columns: int = 0  # Of a raw table: how many leading columns are up to date.


class RequestDescription(NamedTuple):
    fields: bytes  # int64
    tables: tuple[DeviceTable, ...]  # They own the device memory that the fields point to.


def _get_first_segment(request: RequestAttentionInput) -> CompactedSegmentInput | OffloadedSegmentInput | None:
    """Return the segment before the raw one."""
    match request.segments:
        case [RawSegmentInput()]:
            return None
        case [CompactedSegmentInput() | OffloadedSegmentInput() as segment, RawSegmentInput()]:
            return segment
    segment_types = [type(segment).__name__ for segment in request.segments]
    raise ValueError(
        f"segments has types {segment_types}; expected at most one compacted or offloaded segment, then one raw"
    )


class TableCache:
    """A device table lives for as long as the latest batch, or the metadata of an earlier one, refers to it."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._host_rope = Rope(rope.frequencies.cpu())
        self._device = device
        self._tables: WeakValueDictionary[object, DeviceTable] = WeakValueDictionary()
        self._descriptions: dict[RequestAttentionInput, RequestDescription] = {}
        self._has_patched = False

    def describe_requests(self, requests: Sequence[RequestAttentionInput]) -> tuple[Counts, object]:
        """Return the fields of each request, and an object that owns the device memory that they point to."""
        known = self._descriptions
        if new_requests := list(dict.fromkeys([request for request in requests if request not in known])):
            first_segments = list(map(_get_first_segment, new_requests))
            raw_tables = self._update_raw_tables([request.raw_slots for request in new_requests])
            known |= zip(
                new_requests, map(self._describe_request, new_requests, first_segments, raw_tables), strict=True
            )
        descriptions = list(map(known.__getitem__, requests))
        self._descriptions = dict(zip(requests, descriptions, strict=True))
        packed_fields = bytearray().join([description.fields for description in descriptions])
        fields = np.frombuffer(packed_fields, np.int64).reshape(len(requests), -1)
        fields[1:, common.FIRST_TOKEN.value] = fields[:-1, common.QUERY_LENGTH.value].cumsum()
        return fields, descriptions

    def get_raw_table(self, table: PageIds) -> Tensor:
        """Return the device copy of a raw `table` from the last `describe_requests` call."""
        device_table = self._tables[id(table)]
        buffer = device_table.buffer
        offset = (device_table.fields[0] - buffer.data_ptr()) // buffer.itemsize
        return buffer.narrow(0, offset, table.size).view(table.shape)

    def get_host_table(self, segment: OffloadedSegment) -> Tensor:
        """Return the device copy of the table of a `segment` from the last `describe_requests` call."""
        return self._tables[segment].buffer[: segment.table.size].view(segment.table.shape)

    def _describe_request(
        self,
        request: RequestAttentionInput,
        segment: CompactedSegmentInput | OffloadedSegmentInput | None,
        raw_table: DeviceTable,
    ) -> RequestDescription:
        raw = request.raw_slots
        address, num_columns = raw_table.fields
        tables: tuple[DeviceTable, ...] = (raw_table,)
        compacted_fields: tuple[int, ...] = 0, address, 0, address, address, 0, 0
        offloaded_fields: tuple[int, ...] = address, address, 0, 0
        if isinstance(segment, CompactedSegmentInput):
            key = id(segment.slots.table), id(segment.slots.lengths), segment.position_offset
            self._tables[key] = table = self._tables.get(key) or self._upload_compacted_table(segment)
            compacted_fields = segment.prefix_length, *table.fields
            tables += (table,)
        elif segment and segment.slots.num_tokens:
            if not (host_table := self._tables.get(segment.slots)):
                self._tables[segment.slots] = host_table = self._upload_host_table(segment.slots)
            offloaded_fields = *host_table.fields, segment.uses_retrieval
            tables += (host_table,)
        fields = 0, request.query_length, address, num_columns, raw.start, raw.end, *compacted_fields, *offloaded_fields
        return RequestDescription(array("q", fields).tobytes(), tables)

    def _update_raw_tables(self, slot_ranges: list[SlotRange]) -> list[DeviceTable]:
        """Return the device table of each range, after uploading the tables and the columns that are missing."""
        tables: dict[int, DeviceTable] = {}
        missing: dict[int, SlotRange] = {}
        patch_targets: list[int] = []
        patch_columns = []
        for slots in slot_ranges:
            table = self._tables.get(key := id(slots.table))
            num_columns = count_pages(slots.end)
            if not table or num_columns - table.num_columns > MAX_PATCHED_COLUMNS:
                missing[key] = slots
                continue
            tables[key] = table
            address, row_stride = table.fields
            for column in range(table.num_columns, num_columns):
                patch_targets += address + column * slots.table.itemsize, row_stride, len(slots.table)
                patch_columns.append(slots.table[:, column])
                table.num_columns = column + 1
        if missing:
            buffer = upload_arrays([slots.table for slots in missing.values()], torch.int32, self._device)
            address = buffer.data_ptr()
            for key, slots in missing.items():
                fields = address, slots.table.shape[1]
                self._tables[key] = tables[key] = DeviceTable(slots.table, buffer, fields, count_pages(slots.end))
                address += slots.table.nbytes
        # The first launch is unconditional, so that a warm-up of any length compiles the kernel.
        if patch_columns or not self._has_patched:
            self._patch_columns(patch_targets or [0, 0, 0], patch_columns)
        return [tables[id(slots.table)] for slots in slot_ranges]

    def _patch_columns(self, targets: list[int], columns: list[PageIds]) -> None:
        self._has_patched = True
        records = upload_arrays([np.array(targets), *columns], torch.int64, self._device)
        cache_ops.patch_columns[(len(targets) // cache_ops.PATCH_FIELDS.value,)](records)

    def _upload_host_table(self, segment: OffloadedSegment) -> DeviceTable:
        buffer = upload_arrays((segment.table, segment.sketch_ids), torch.int32, self._device)
        address = buffer.data_ptr()
        return DeviceTable(
            None, buffer, (address, address + segment.table.size * buffer.itemsize, len(segment.sketch_ids))
        )

    def _upload_compacted_table(self, compacted: CompactedSegmentInput) -> DeviceTable:
        segment = compacted.slots
        rotation = torch.cat(self._host_rope.turn(torch.tensor(-compacted.position_offset))).numpy().view(np.int32)
        buffer = upload_arrays((segment.table, segment.lengths, rotation), torch.int32, self._device)
        lengths_address = buffer.data_ptr() + segment.table.size * buffer.itemsize
        rotation_address = lengths_address + segment.lengths.size * buffer.itemsize
        fields = buffer.data_ptr(), segment.table.shape[1], lengths_address, rotation_address
        return DeviceTable(segment, buffer, (*fields, int(segment.lengths.mean()), int(segment.lengths.max())))
