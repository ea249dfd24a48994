"""Exact attention over offloaded segments, which are copied to the device one tile of one layer at a time.

A second stream copies the next tile while the current one is attended to, so the workspace is two tiles.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kvcompact.attention.cuda.kernel_arguments import get_host_arguments, get_strided_arguments
from kvcompact.attention.cuda.retrieval import OffloadedQueries
from kvcompact.attention.dense import LogitParams
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.kernels.cuda import host_pages
from kvcompact.settings import PAGE_SLOTS

if TYPE_CHECKING:
    from kvcompact.attention.cuda.backend import TritonBackend

TILE_BYTES = 2**25
# A few programs saturate the host link. More would only take multiprocessors from attention.
COPY_PROGRAMS = 16
COPY_WARPS = 16
COPY_BLOCK_BYTES = 2**15


class _Tile(NamedTuple):
    layer: int
    request_index: int
    first_slot: int
    num_slots: int


class StagedPrefill:
    def __init__(self, backend: "TritonBackend", requests: Sequence[OffloadedQueries]) -> None:
        self._backend = backend
        self._requests = requests
        num_kv_heads = backend.spec.num_kv_heads
        block_bytes = 2 * SKETCH_BLOCK_TOKENS * num_kv_heads * backend.kv_tensors.keys[0, 0].nbytes
        self._tile_slots = max(1, TILE_BYTES // block_bytes) * SKETCH_BLOCK_TOKENS
        self._num_layers = len(requests[0].table) // num_kv_heads
        num_pages = num_kv_heads * self._tile_slots // PAGE_SLOTS
        self._identity_table = torch.arange(num_pages, dtype=torch.int32, device=backend.device)
        self._prefetched: dict[_Tile, Tensor] = {}

    def run_layer(self, layer: int, queries: Tensor, logit_params: LogitParams, output: Tensor, lse: Tensor) -> None:
        """Merge the attention over the offloaded segments into `output` and `lse`."""
        tiles = self._list_tiles(layer)
        next_tiles = tiles[1:] + self._list_tiles(layer + 1)[:1]
        for index, tile in enumerate(tiles):
            # A layer that shares the KV of an earlier one is not the layer that was prefetched.
            if (staged := self._prefetched.get(tile)) is None:
                staged = self._allocate_tile(tile)
                self._copy_tile(tile, staged)
            self._prefetched = {key: self._allocate_tile(key) for key in next_tiles[index : index + 1]}
            tokens = self._requests[tile.request_index].tokens
            rows = slice(tokens.start, tokens.stop)
            with self._prefetch_concurrently():
                self._attend_tile(staged, queries[:, rows], logit_params, output[rows], lse[rows])

    def _list_tiles(self, layer: int) -> list[_Tile]:
        return [
            _Tile(layer, index, first_slot, min(self._tile_slots, request.segment.slots.num_tokens - first_slot))
            for index, request in enumerate(self._requests if layer < self._num_layers else ())
            for first_slot in range(0, request.segment.slots.num_tokens, self._tile_slots)
        ]

    def _allocate_tile(self, tile: _Tile) -> Tensor:
        keys = self._backend.kv_tensors.keys
        return keys.new_empty(2, self._backend.spec.num_kv_heads, tile.num_slots, keys.shape[-1])

    @contextmanager
    def _prefetch_concurrently(self) -> Iterator[None]:
        """Fill `_prefetched` on the copy stream. The streams join at exit, so no tensor is freed during a copy."""
        copy_stream = self._backend.copy_stream
        main_stream = torch.get_device_module(self._backend.device).current_stream()
        copy_stream.wait_stream(main_stream)
        try:
            with torch.get_device_module(self._backend.device).stream(copy_stream):
                for tile, staged in self._prefetched.items():
                    self._copy_tile(tile, staged)
            yield
        finally:
            main_stream.wait_stream(copy_stream)

    def _copy_tile(self, tile: _Tile, staged: Tensor) -> None:
        request = self._requests[tile.request_index]
        num_kv_heads = self._backend.spec.num_kv_heads
        options = self._backend.launch_options
        host_pages.stage_tile[(COPY_PROGRAMS,)](
            *staged, *get_host_arguments(request.segment.storage.host_tensors), request.table, request.table.shape[1],
            tile.layer * num_kv_heads, tile.first_slot, tile.num_slots, KV_HEADS=num_kv_heads,
            BLOCK_N=min(SKETCH_BLOCK_TOKENS, COPY_BLOCK_BYTES // (options["BLOCK_D"] * staged.itemsize)), **options,
            num_warps=COPY_WARPS,
        )  # fmt: skip

    def _attend_tile(
        self, staged: Tensor, queries: Tensor, logit_params: LogitParams, output: Tensor, lse: Tensor
    ) -> None:
        backend = self._backend
        spec = backend.spec
        num_tokens = queries.shape[1]
        num_slots = staged.shape[2]
        dense = backend.dense_prefill
        if dense and dense.supports_length(num_tokens) and num_slots == self._tile_slots and not logit_params.softcap:
            dense.accumulate_tile(output, lse, queries.transpose(0, 1), staged[:1], staged[1:], logit_params.scale)
            return
        tile = backend.prefill_tile
        host_pages.attend_staged[-(-num_tokens * spec.group_size // tile.block_rows), spec.num_kv_heads](
            output, lse, *get_strided_arguments(queries), num_tokens, *staged, self._identity_table, num_slots,
            float(logit_params.scale), SOFTCAP=float(logit_params.softcap or 0), KV_HEADS=spec.num_kv_heads,
            GROUP=spec.group_size, BLOCK_M=tile.block_rows, BLOCK_N=tile.block_slots, PREFETCH=tile.prefetch,
            **backend.launch_options, num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=tile.maxnreg,
        )  # fmt: skip
