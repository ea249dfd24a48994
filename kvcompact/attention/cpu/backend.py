"""The attention backend for CPUs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.backend import AttentionSpec, RequestAttentionInput
from kvcompact.attention.cpu.fallback import copy_slots
from kvcompact.attention.cpu.metadata import CpuAttentionMetadata
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kernels.rope import apply_rotation
from kvcompact.kv_cache.segments import Counts, SlotRange

# Rotating a few heads at a time keeps the temporary tensors in the CPU's cache.
HEADS_PER_PASS = 6


class CpuBackend:
    def __init__(self, kv_tensors: KVCacheTensors, spec: AttentionSpec) -> None:
        self.kv_tensors = kv_tensors
        self.spec = spec

    def build_metadata(self, requests: Sequence[RequestAttentionInput]) -> CpuAttentionMetadata:
        return CpuAttentionMetadata(self.kv_tensors, self.spec, requests)

    def gather_span(self, slots: SlotRange, start_position: int) -> tuple[Tensor, Tensor]:
        keys = copy_slots(self.kv_tensors.keys, slots)
        cos, sin = self.spec.rope.turn(-torch.arange(start_position, start_position + slots.end - slots.start))
        rope_heads = torch.from_numpy(np.flatnonzero(self.spec.get_rope_mask(len(keys))))
        # Slices are views, which saves a copy when all heads have RoPE.
        for start in range(0, len(rope_heads), HEADS_PER_PASS):
            chunk = slice(start, start + HEADS_PER_PASS)
            heads = rope_heads[chunk] if self.spec.nope_layers else chunk
            keys[heads] = apply_rotation(keys[heads], cos, sin)
        return keys, copy_slots(self.kv_tensors.values, slots)

    def scatter_span(self, slot_mapping: Counts, keys: Tensor, values: Tensor, bias: Tensor, positions: Tensor) -> None:
        indices = torch.from_numpy(slot_mapping)
        pools = self.kv_tensors.get_slot_views().values()
        for pool, source in zip(pools, (self.spec.rope.move(keys, positions), values, bias), strict=True):
            pool.index_copy_(0, indices, source.to(pool.dtype))
