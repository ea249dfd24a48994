"""Applies `OffloadOps`: copies pages between the device and the host pool, and builds sketches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.attention.offloaded_kv import OffloadedKV
from kvcompact.attention.upload import copy_to_device
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS, OffloadConfig
from kvcompact.kernels.int8 import quantize_slots
from kvcompact.kv_cache.offload_ops import OffloadOps, PageCopy, SketchTask
from kvcompact.kv_cache.segments import Counts, PageIds
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.offload.host_pool import HostPool
from kvcompact.retrieval.fetch_cache import FetchCache
from kvcompact.retrieval.sketch import SketchTensors
from kvcompact.settings import PAGE_SLOTS
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.worker.calibration import measure_channel_magnitudes

# The number of keys that one pass copies or encodes, which bounds the temporary tensors.
MAX_KEYS_PER_PASS = {"cpu": 2**14, "cuda": 2**18}


class OffloadRunner:
    """No method reads the device, so on CUDA all of the work is queued behind the forward pass."""

    def __init__(
        self,
        config: OffloadConfig,
        model: TransformersModel,
        kv_tensors: KVCacheTensors,
        host_pool: HostPool,
        num_sketch_blocks: int,
        tokenizer: ChatTokenizer | None,
        has_fetch_cache: bool,
    ) -> None:
        self._model = model
        self._kv_tensors = kv_tensors
        self._host_pool = host_pool
        self._tokenizer = tokenizer
        self._is_calibrated = False
        self._max_keys_per_pass = MAX_KEYS_PER_PASS[model.device.type]
        sketches = SketchTensors.create_empty(
            num_sketch_blocks, model.config.num_global_heads, model.config.head_dim, config.code_bits, model.device
        )
        fetch_counter = torch.zeros((), dtype=torch.int64, device=model.device)
        fetch_cache = None
        if has_fetch_cache:
            fetch_cache = FetchCache(
                num_sketch_blocks, model.config.num_global_heads, model.config.head_dim, model.dtype, model.device
            )
        self.storage = OffloadedKV(host_pool.tensors, sketches, config.fetch_threshold, fetch_counter, fetch_cache)

    def prepare_host_pages(self, page_ids: PageIds | Counts) -> None:
        """Commit the host pages `page_ids`, and drop their cached tokens. Every write to them must follow this."""
        self._host_pool.commit_pages(int(page_ids.max()) + 1)
        if self.storage.fetch_cache:
            sorted_ids = np.sort(page_ids).astype(np.int64)
            self.storage.fetch_cache.invalidate_pages(copy_to_device(sorted_ids, self._model.device))

    def run_before_forward(self, ops: OffloadOps) -> None:
        for device_ids, host_ids in self._split_copies(ops.uploads):
            pools = self._kv_tensors.keys, self._kv_tensors.values
            for pool, pages in zip(pools, self.storage.read_pages(host_ids[:, None]), strict=True):
                pool.index_copy_(0, device_ids, pages.to(pool.dtype))
        self._build_sketches(ops.restored_sketches)

    def run_after_forward(self, ops: OffloadOps) -> None:
        if ops.downloads:
            self.prepare_host_pages(np.concatenate([copy.host_page_ids for copy in ops.downloads]))
        for device_ids, host_ids in self._split_copies(ops.downloads):
            self._write_host_pages(host_ids, self._kv_tensors.keys[device_ids], self._kv_tensors.values[device_ids])
        self._build_sketches(ops.new_sketches)

    def _split_copies(self, copies: Sequence[PageCopy]) -> Sequence[Tensor]:
        """Return the page ids of `copies` on the device, in parts of shape [2, pages]: device ids, then host ids."""
        if not copies:
            return ()
        page_ids = copy_to_device(np.concatenate(copies, axis=1, dtype=np.int64), self._model.device)
        return tuple(page_ids.split(self._max_keys_per_pass // PAGE_SLOTS, 1))

    def _write_host_pages(self, page_ids: Tensor, keys: Tensor, values: Tensor) -> None:
        host_tensors = self.storage.host_tensors
        sources: Sequence[Tensor] = keys, values
        if host_tensors.compacted_format == "int8":
            slot_indices = torch.arange(len(page_ids) * PAGE_SLOTS, device=keys.device)
            bias = torch.zeros(len(slot_indices), device=keys.device)
            sources = quantize_slots(keys.flatten(0, 1), values.flatten(0, 1), bias, slot_indices, len(slot_indices))
        for pool, source in zip(host_tensors.get_tensors().values(), sources, strict=True):
            # Each CUDA thread stores one element, and wide stores use the host link better.
            pool.flatten(1).view(torch.int64).index_copy_(0, page_ids, source.view(len(page_ids), -1).view(torch.int64))

    def _build_sketches(self, tasks: Sequence[SketchTask]) -> None:
        sketches = self.storage.sketches
        device = self._model.device
        if tasks and not self._is_calibrated:
            # This takes a short forward pass, which a server that sees only short requests never needs.
            sketches.set_projections(*measure_channel_magnitudes(self._model, self._tokenizer))
            self._is_calibrated = True
        batch_size = max(1, self._max_keys_per_pass // (SKETCH_BLOCK_TOKENS * self._model.config.num_global_heads))
        for start in range(0, len(tasks), batch_size):
            sketch_ids, page_ids, is_first_block = zip(*tasks[start : start + batch_size], strict=True)
            keys, values = (
                tensor.unflatten(1, (-1, SKETCH_BLOCK_TOKENS))
                for tensor in self.storage.read_pages(copy_to_device(np.hstack(page_ids), device))
            )
            block_ids = copy_to_device(np.array(sketch_ids, np.int64), device)
            sketches.write_blocks(block_ids, keys, values, copy_to_device(np.array(is_first_block), device))
