"""The attention backend for CUDA. Builds each step's metadata, and launches the Triton kernels."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from kvcompact.attention.backend import AttentionSpec, OffloadedSegmentInput, RequestAttentionInput
from kvcompact.attention.cuda import table_cache
from kvcompact.attention.cuda.dense_prefill import select_dense_prefill
from kvcompact.attention.cuda.kernel_arguments import align_pointer, get_strided_arguments
from kvcompact.attention.cuda.launch_schedule import LaunchSchedule, RequestSizes, build_launch_schedule
from kvcompact.attention.cuda.retrieval import OffloadedQueries, RetrievalLauncher
from kvcompact.attention.cuda.staged_prefill import StagedPrefill
from kvcompact.attention.dense import LogitParams
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.attention.upload import copy_to_device, upload_arrays
from kvcompact.kernels.cuda import attention, cache_ops, common
from kvcompact.kernels.cuda.tiles import TileConfig, select_tiles
from kvcompact.kv_cache.segments import Counts, SlotRange, count_pages, get_ragged_indices
from kvcompact.settings import PAGE_SLOTS

NO_WINDOW = 2**30
# Elements of partial results that one program of `merge_splits` loads at a time.
MERGE_TILE_ELEMENTS = 4096
PREFILL_MERGE_ROWS = 8
# A CUDA graph keeps its launch schedule until the length of a row has changed by more than this.
MAX_SCHEDULE_DRIFT_SLOTS = 32


class DeviceInfo(NamedTuple):
    capability: int  # 90 for sm_90
    num_sms: int


def get_device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        # CPU tensors run in Triton's interpreter, which executes one program at a time.
        return DeviceInfo(0, 4)
    properties = torch.cuda.get_device_properties(device)
    return DeviceInfo(10 * properties.major + properties.minor, properties.multi_processor_count)


class TritonBackend:
    supports_cuda_graphs = True

    def __init__(self, kv_tensors: KVCacheTensors, spec: AttentionSpec, device_info: DeviceInfo | None = None) -> None:
        self.kv_tensors = kv_tensors
        self.spec = spec
        self.device = kv_tensors.keys.device
        self.device_info = device_info or get_device_info(self.device)
        self.launch_options = {
            "DIM": kv_tensors.head_dim,
            "BLOCK_D": max(16, next_power_of_2(kv_tensors.head_dim)),
            **common.COMPILER_OPTIONS,
        }
        self.prefill_tile, self.decode_tile = select_tiles(
            self.device_info.capability, kv_tensors.keys.dtype, self.launch_options["BLOCK_D"]
        )
        self.dense_prefill = select_dense_prefill(kv_tensors, spec, self.device_info.capability)
        # (is_prefill, has_sinks) of each variant of `merge_splits` that has been launched.
        self.merge_variants: set[tuple[bool, bool]] = set()
        self.table_cache = table_cache.TableCache(spec.rope, self.device)

    @cached_property
    def copy_stream(self) -> Any:
        """The stream that copies offloaded pages to the device. Its kernels are scheduled before the main stream's."""
        return torch.get_device_module(self.device).Stream(priority=-1)

    def build_metadata(
        self, requests: Sequence[RequestAttentionInput], for_cuda_graph: bool = False
    ) -> "TritonAttentionMetadata":
        """Build the attention metadata. With `for_cuda_graph`, the launches do not depend on sequence lengths."""
        return TritonAttentionMetadata(self, requests, for_cuda_graph, use_dense=not for_cuda_graph)

    def gather_span(self, slots: SlotRange, start_position: int) -> tuple[Tensor, Tensor]:
        kv_tensors = self.kv_tensors
        rope = self.spec.rope
        num_tokens = slots.end - slots.start
        first_column = slots.start // PAGE_SLOTS
        table = slots.table[:, first_column : count_pages(slots.end)]
        metadata = upload_arrays((table, self.spec.get_rope_mask(len(table))), torch.int32, self.device)
        keys = kv_tensors.keys.new_empty(len(table), num_tokens, self.launch_options["DIM"])
        values = torch.empty_like(keys)
        cos, sin = rope.turn(-torch.arange(start_position, start_position + num_tokens, device=self.device))
        cache_ops.gather_span[count_pages(num_tokens), len(table)](
            keys, values, kv_tensors.keys, kv_tensors.values, metadata, metadata[table.size :], cos, sin,
            table.shape[1], slots.start - first_column * PAGE_SLOTS, num_tokens, PAIRS=rope.pairs,
            **self.launch_options,
        )  # fmt: skip
        return keys, values

    def scatter_span(self, slot_mapping: Counts, keys: Tensor, values: Tensor, bias: Tensor, positions: Tensor) -> None:
        kv_tensors = self.kv_tensors
        rope = self.spec.rope
        cache_ops.scatter_span[(count_pages(len(slot_mapping)),)](
            kv_tensors.keys, kv_tensors.values, kv_tensors.slot_params, copy_to_device(slot_mapping, self.device),
            align_pointer(keys.contiguous()), align_pointer(values.contiguous()), bias.contiguous(),
            *rope.turn(positions), len(slot_mapping), PAIRS=rope.pairs, **self.launch_options,
        )  # fmt: skip


class _AttentionLaunch(NamedTuple):
    """The part of a batch that runs with one tile configuration."""

    tile: TileConfig
    is_prefill: bool
    programs: Tensor
    query_blocks: Tensor
    num_partials: int


class _DenseRange(NamedTuple):
    """Raw slots of one request that `DensePrefill` attends to instead of the paged kernel."""

    tokens: slice
    table: Tensor
    slots: range


def _get_lengths(fields: Counts) -> Counts:
    """Return the slots of each request's longest head."""
    return fields[:, common.RAW_END.value] - fields[:, common.RAW_START.value] + fields[:, table_cache.MAX_COMPACTED]


class TritonAttentionMetadata:
    def __init__(
        self, backend: TritonBackend, requests: Sequence[RequestAttentionInput], for_cuda_graph: bool, use_dense: bool
    ) -> None:
        self._backend = backend
        self._for_cuda_graph = for_cuda_graph
        self._query_lengths = [request.query_length for request in requests]
        self._requests = requests
        self._dense_ranges: list[_DenseRange] = []
        self._paged_metadata: TritonAttentionMetadata | None = None
        fields, self._table_owner = backend.table_cache.describe_requests(requests)
        arrays, schedules = self._build_arrays(fields, use_dense)
        self._buffer = upload_arrays(arrays, torch.int64, backend.device)
        parts = self._buffer.split([array.size for array in arrays])
        self._request_fields, self._store_blocks, *views = (
            part.view(array.shape) for part, array in zip(parts, arrays, strict=True)
        )
        self._launches = [
            _AttentionLaunch(self._get_tile(is_prefill), is_prefill, programs, query_blocks, schedule.num_partials)
            for (is_prefill, schedule), programs, query_blocks in zip(
                schedules.items(), views[::2], views[1::2], strict=True
            )
        ]
        self._retrieval = None
        first_segments = [request.segments[0] for request in requests]
        offloaded = [segment for segment in first_segments if isinstance(segment, OffloadedSegmentInput)]
        if offloaded and len(queries := self._describe_retrieval(fields)):
            self._retrieval = RetrievalLauncher(
                backend.spec, backend.device_info.num_sms, offloaded[0].storage, queries
            )
        exact = [
            OffloadedQueries(
                range(first_token, first_token + length), segment, backend.table_cache.get_host_table(segment.slots)
            )
            for segment, first_token, length in zip(
                first_segments, fields[:, common.FIRST_TOKEN.value].tolist(), self._query_lengths, strict=True
            )
            if isinstance(segment, OffloadedSegmentInput) and segment.slots.num_tokens and not segment.uses_retrieval
        ]
        self._staged_prefill = StagedPrefill(backend, exact) if exact else None

    def update_requests(self, requests: Sequence[RequestAttentionInput], end_offsets: Counts | int = 0) -> None:
        """Overwrite the metadata in place for other `requests` with the same query lengths."""
        if not self._for_cuda_graph:
            raise ValueError("update_requests requires metadata that was built with for_cuda_graph=True")
        if (query_lengths := [request.query_length for request in requests]) != self._query_lengths:
            raise ValueError(f"requests have query lengths {query_lengths}; expected {self._query_lengths}")
        fields, self._table_owner = self._backend.table_cache.describe_requests(requests)
        fields[:, common.RAW_END.value] += end_offsets
        if self._retrieval:
            self._retrieval.update_queries(self._describe_retrieval(fields))
        elif fields[:, table_cache.NUM_SKETCH_BLOCKS].any():
            raise ValueError("requests have offloaded segments, but the metadata was built for requests without them")
        # Any launch schedule gives the right result, and one for similar lengths is about as well balanced.
        if np.abs(_get_lengths(fields) - self._scheduled_lengths).max() <= MAX_SCHEDULE_DRIFT_SLOTS:
            arrays = [fields[:, : common.REQUEST_FIELDS.value]]
        else:
            arrays, _ = self._build_arrays(fields, use_dense=False)
        staged = upload_arrays(arrays, torch.int64, self._backend.device)
        self._buffer[: len(staged)].copy_(staged)

    def _describe_retrieval(self, fields: Counts) -> Counts:
        """Return the queries for `RetrievalLauncher`. In a CUDA graph all take part, for a constant count."""
        uses_retrieval = fields[:, table_cache.USES_RETRIEVAL]
        if self._for_cuda_graph and (fields[:, table_cache.NUM_SKETCH_BLOCKS] * (1 - uses_retrieval)).any():
            raise ValueError("for_cuda_graph=True requires uses_retrieval=True in every nonempty offloaded segment")
        # A request that repeats the previous one pads a CUDA graph's batch, and its fetches are not counted.
        last_slots = fields[:, [common.RAW_TABLE.value, common.RAW_END.value]]
        counts_fetches = np.append(True, (last_slots[1:] != last_slots[:-1]).any(1))
        rows, offsets = get_ragged_indices(
            fields[:, common.QUERY_LENGTH.value] * (uses_retrieval | self._for_cuda_graph)
        )
        segment_fields = fields[rows, table_cache.HOST_TABLE : table_cache.USES_RETRIEVAL]
        return np.column_stack((fields[rows, common.FIRST_TOKEN.value] + offsets, segment_fields, counts_fetches[rows]))

    def _get_tile(self, is_prefill: bool) -> TileConfig:
        return self._backend.prefill_tile if is_prefill else self._backend.decode_tile

    def _build_arrays(self, fields: Counts, use_dense: bool) -> tuple[list[np.ndarray], dict[bool, LaunchSchedule]]:
        """Return the arrays to upload, and the schedules keyed by whether they are for prefill."""
        backend = self._backend
        self._scheduled_lengths = _get_lengths(fields)
        kernel_fields = fields[:, : common.REQUEST_FIELDS.value]
        if use_dense and backend.dense_prefill:
            for request, row in zip(self._requests, kernel_fields, strict=True):
                if num_slots := backend.dense_prefill.count_slots(request):
                    first_token = int(row[common.FIRST_TOKEN.value])
                    tokens = slice(first_token, first_token + request.query_length)
                    table = backend.table_cache.get_raw_table(request.raw_slots.table)
                    slots = range(request.raw_slots.start, request.raw_slots.start + num_slots)
                    self._dense_ranges.append(_DenseRange(tokens, table, slots))
                    row[common.RAW_START.value] = slots.stop
        query_length = kernel_fields[:, common.QUERY_LENGTH.value]
        past_length = kernel_fields[:, common.RAW_END.value] - kernel_fields[:, common.RAW_START.value] - query_length
        sizes = RequestSizes(
            query_length, past_length, fields[:, table_cache.MEAN_COMPACTED], fields[:, table_cache.MAX_COMPACTED]
        )
        schedules = {
            is_prefill: build_launch_schedule(
                sizes, selected, backend.spec, self._get_tile(is_prefill), backend.device_info.num_sms,
                self._for_cuda_graph,
            )
            for is_prefill, selected in ((True, query_length > 1), (False, query_length == 1))
            if selected.any()
        }  # fmt: skip
        request_index, block_index = get_ragged_indices(-(-query_length // PAGE_SLOTS))
        arrays = [kernel_fields, np.column_stack((request_index, block_index * PAGE_SLOTS))]
        for schedule in schedules.values():
            arrays += schedule.programs, schedule.query_blocks
        return arrays, schedules

    def store_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        kv_tensors = self._backend.kv_tensors
        num_kv_heads = self._backend.spec.num_kv_heads
        cache_ops.store_kv[len(self._store_blocks), num_kv_heads](
            kv_tensors.keys, kv_tensors.values, *get_strided_arguments(keys), *get_strided_arguments(values),
            self._request_fields, self._store_blocks, layer * num_kv_heads, **self._backend.launch_options,
        )  # fmt: skip

    def compute_attention(self, layer: int, queries: Tensor, logit_params: LogitParams) -> Tensor:
        backend = self._backend
        if self._dense_ranges and logit_params.softcap:
            # cuDNN has no soft cap, and the metadata was built before `logit_params` was known.
            if self._paged_metadata is None:
                self._paged_metadata = TritonAttentionMetadata(backend, self._requests, False, use_dense=False)
            return self._paged_metadata.compute_attention(layer, queries, logit_params)
        num_query_heads, num_tokens, head_dim = queries.shape
        output = queries.new_empty(num_tokens, num_query_heads, head_dim)
        output_lse = queries.new_empty(num_tokens, num_query_heads, dtype=torch.float32)
        # Retrieval's threshold is relative to the total weight without the sinks, so they are then added last.
        deferred_sinks = logit_params.sinks if self._retrieval else None
        if self._retrieval:
            logit_params = logit_params._replace(sinks=None)
        for launch in self._launches:
            self._launch_attention(launch, layer, queries, logit_params, output, output_lse)
        for tokens, table, slots in self._dense_ranges:
            assert backend.dense_prefill
            layer_table = table.narrow(0, layer * backend.spec.num_kv_heads, backend.spec.num_kv_heads)
            backend.dense_prefill.accumulate_slots(
                output[tokens], output_lse[tokens], queries[:, tokens].transpose(0, 1), backend.kv_tensors, layer_table,
                slots, logit_params.scale,
            )  # fmt: skip
        if self._staged_prefill:
            self._staged_prefill.run_layer(layer, queries, logit_params, output, output_lse)
        if self._retrieval:
            self._retrieval.run_layer(layer, queries, logit_params, output, output_lse)
        if deferred_sinks is not None:
            output *= (output_lse * math.log(2) - deferred_sinks).sigmoid()[..., None]
        return output

    def _launch_attention(
        self,
        launch: _AttentionLaunch,
        layer: int,
        queries: Tensor,
        logit_params: LogitParams,
        output: Tensor,
        lse: Tensor,
    ) -> None:
        kv_tensors = self._backend.kv_tensors
        spec = self._backend.spec
        tile = launch.tile
        constants: dict[str, Any] = {
            "KV_HEADS": spec.num_kv_heads,
            "GROUP": spec.group_size,
            "BLOCK_H": 1 << (spec.num_kv_heads - 1).bit_length(),
            "BLOCK_M": tile.block_rows,
            "BLOCK_N": tile.block_slots,
            "MIN_SPLIT_BLOCKS": tile.min_split_slots // tile.block_slots,
            **self._backend.launch_options,
        }
        # With no split head the kernel writes no partial result, and any float32 tensor serves as the argument.
        partials = partial_lse = lse
        if launch.num_partials:
            partial_lse = lse.new_empty(launch.num_partials * tile.block_rows)
            partials = lse.new_empty(len(partial_lse), constants["BLOCK_D"])
        buffers = output, lse, partials, partial_lse, logit_params.sinks, self._request_fields
        layer_arguments = layer * spec.num_kv_heads, spec.sliding_window or NO_WINDOW
        slot_params = lse if kv_tensors.slot_params is None else kv_tensors.slot_params
        # Separate unmasked loops lengthen compilation, and help only where tensor cores are the bottleneck.
        unmasked_loop = launch.is_prefill and kv_tensors.keys.dtype != torch.float32
        attention.attend_pages[(len(launch.programs),)](
            *buffers, launch.programs, *layer_arguments, *get_strided_arguments(queries),
            kv_tensors.keys, kv_tensors.values, slot_params, int(layer not in spec.nope_layers),
            float(logit_params.scale), HAS_BIAS=kv_tensors.has_bias, PACKING=kv_tensors.slots_per_cell,
            SOFTCAP=float(logit_params.softcap or 0), PAIRS=spec.rope.pairs, UNMASKED_LOOP=unmasked_loop,
            PREFETCH=tile.prefetch, **constants, num_warps=tile.num_warps, num_stages=tile.num_stages,
            maxnreg=tile.maxnreg,
        )  # fmt: skip
        # A variant's first launch is unconditional, so that a warm-up of any length compiles it.
        variant = launch.is_prefill, logit_params.sinks is not None
        if launch.num_partials or variant not in self._backend.merge_variants:
            self._backend.merge_variants.add(variant)
            merge_rows = PREFILL_MERGE_ROWS if launch.is_prefill else 1
            row_tiles = tile.block_rows // merge_rows if launch.is_prefill else min(spec.group_size, tile.block_rows)
            attention.merge_splits[len(launch.query_blocks), spec.num_kv_heads, row_tiles](
                *buffers, launch.query_blocks, *layer_arguments, MERGE_ROWS=merge_rows,
                MERGE_SPLITS=min(64, MERGE_TILE_ELEMENTS // (merge_rows * constants["BLOCK_D"])), **constants,
            )  # fmt: skip
