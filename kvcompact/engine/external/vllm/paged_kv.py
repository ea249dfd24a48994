"""Reads and writes slots in the KV cache of one vLLM worker, in the memory layout of any attention backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import extract_layer_index

from kvcompact.attention.upload import copy_to_device

# Every dtype represents the integers below this exactly.
DIGIT_BASE = 128


@dataclass(frozen=True)
class SlotLocation:
    """The location of consecutive slots of a request. It is the same in every layer."""

    slot_mapping: Tensor
    block_indices: Tensor  # Into the first dimension of a layer's cache.
    first_offset: int  # Of the first slot in its block.


class PagedKV:
    """The KV of one layer has the shape [2, slots, heads, head_dim], with the heads of this worker."""

    def __init__(self, vllm_config: Any) -> None:
        modules = vllm_config.compilation_config.static_forward_context
        names = [name for name, module in modules.items() if isinstance(module, AttentionLayerBase)]
        self.layers = [modules[name] for name in sorted(names, key=extract_layer_index)]
        self.block_size: int = vllm_config.cache_config.block_size
        self.num_total_heads: int = vllm_config.model_config.get_total_num_kv_heads()
        # With fewer heads than workers, several workers hold the same head.
        first_head = get_tensor_model_parallel_rank() * self.num_total_heads // get_tensor_model_parallel_world_size()
        self.head_slice = slice(first_head, first_head + self.layers[0].num_kv_heads)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.layers[0].kv_cache.device
        return device

    def locate_slots(self, block_ids: Sequence[int], start: int, end: int) -> SlotLocation:
        """Locate the slots from `start` to `end` of the request whose blocks are `block_ids`."""
        table_indices, offsets = np.divmod(np.arange(start, end), self.block_size)
        slot_mapping = np.array(block_ids, np.int64)[table_indices] * self.block_size + offsets
        # A backend may divide each of the scheduler's blocks into smaller ones.
        block_indices, offsets = np.divmod(slot_mapping, self._block_layout.shape[1])
        block_indices = np.concatenate((block_indices[:1], block_indices[1:][offsets[1:] == 0]))
        return SlotLocation(
            copy_to_device(slot_mapping, self.device), copy_to_device(block_indices, self.device), int(offsets[0])
        )

    def read_layer(self, layer: Any, location: SlotLocation) -> Tensor:
        blocks: Tensor = layer.kv_cache[location.block_indices].flatten(1)[:, self._block_layout]
        return blocks.transpose(0, 1).flatten(1, 2).narrow(1, location.first_offset, len(location.slot_mapping))

    def read_layers(self, location: SlotLocation) -> Tensor:
        """Return a tensor of the shape [2, layers, heads, slots, head_dim]."""
        return torch.stack([self.read_layer(layer, location).transpose(1, 2) for layer in self.layers], 1)

    def write_layer(self, layer: Any, location: SlotLocation, kv: Tensor) -> None:
        layer.impl.do_kv_cache_update(layer, *kv.contiguous(), layer.kv_cache, location.slot_mapping)

    @cached_property
    def _block_layout(self) -> Tensor:
        """The offset of each element in a flattened block, with the shape [2, slots, heads, head_dim].

        The layout depends on the attention backend, and a block's shape does not determine it. vLLM's cache update
        therefore writes the index of each element to a scratch block, one digit at a time.
        """
        layer = self.layers[0]
        block = torch.zeros_like(layer.kv_cache[:1])
        indices = torch.arange(block.numel(), device=self.device).view(2, -1, layer.num_kv_heads, layer.head_size)
        indices_by_offset = torch.zeros_like(indices).flatten()
        slot_mapping = torch.arange(indices.shape[1], device=self.device)
        for power in (DIGIT_BASE**exponent for exponent in range(4)):
            layer.impl.do_kv_cache_update(layer, *(indices // power % DIGIT_BASE).to(block.dtype), block, slot_mapping)
            indices_by_offset += block.flatten().long() * power
        return indices_by_offset.argsort().view_as(indices)
