"""The KV cache of a request on an external engine, held as dense tensors between calls to that engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvcompact.engine.external.adapter import InjectedKV
from kvcompact.kernels.rope import Rope
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.kv_cache.prefix_match import iter_resume_ranges
from kvcompact.offload.block_store import BlockStore

SLOT_AXIS = 3


def shift_key_positions(kv: Tensor, rope: Rope, distance: int) -> Tensor:
    return torch.stack((rope.move(kv[0], torch.tensor(distance)), kv[1])) if distance else kv


@dataclass(frozen=True)
class DenseKVState:
    """Tensors have the shape of `InjectedKV.kv`, and keys have the rotation that the native engine would give them."""

    num_computed_tokens: int = 0
    spans: tuple[SpanRange, ...] = ()
    compacted_blocks: tuple[Tensor, ...] = ()  # One for each span. The first also holds the prefix.
    raw_kv: Tensor | None = None  # The tokens after the last span.

    @property
    def raw_start(self) -> int:
        return self.spans[-1].end if self.spans else 0

    @property
    def position_offset(self) -> int:
        return sum(span.position_offset for span in self.spans)

    @property
    def num_compacted_slots(self) -> int:
        return sum(block.shape[SLOT_AXIS] for block in self.compacted_blocks)

    @property
    def num_slots(self) -> int:
        """The number of slots in each head."""
        return self.num_compacted_slots + self.num_computed_tokens - self.raw_start

    @property
    def num_removed_slots(self) -> int:
        return self.num_computed_tokens - self.num_slots

    def to_injected_kv(self, rope: Rope) -> InjectedKV | None:
        """Shift the keys so that the next token has the position `num_slots`, which the external engine gives it."""
        if self.raw_kv is None:
            return None
        parts = [shift_key_positions(self.raw_kv, rope, -self.num_removed_slots)]
        if self.compacted_blocks:
            compacted_kv = torch.cat(self.compacted_blocks, SLOT_AXIS)
            parts.insert(0, shift_key_positions(compacted_kv, rope, self.position_offset - self.num_removed_slots))
        return InjectedKV(torch.cat(parts, SLOT_AXIS))

    def append_tokens(self, exported_kv: Tensor, rope: Rope) -> "DenseKVState":
        new_kv = shift_key_positions(exported_kv, rope, self.num_removed_slots)
        raw_kv = new_kv if self.raw_kv is None else torch.cat((self.raw_kv, new_kv), SLOT_AXIS)
        return replace(self, num_computed_tokens=self.num_computed_tokens + new_kv.shape[SLOT_AXIS], raw_kv=raw_kv)

    def get_raw_kv(self, start: int, end: int) -> Tensor:
        assert self.raw_kv is not None
        return self.raw_kv[:, :, :, start - self.raw_start : end - self.raw_start]

    def replace_span(self, span: SpanRange, compacted_kv: Tensor) -> "DenseKVState":
        block = torch.cat((self.get_raw_kv(self.raw_start, span.start), compacted_kv), SLOT_AXIS)
        raw_kv = self.get_raw_kv(span.end, self.num_computed_tokens).clone()
        return DenseKVState(self.num_computed_tokens, (*self.spans, span), (*self.compacted_blocks, block), raw_kv)


def save_kv_state(store: BlockStore, hasher: BlockHasher, state: DenseKVState) -> None:
    """Save `state`, which must be at the trigger length of its last span."""
    assert state.raw_kv is not None
    block_hashes = [hasher.hash_compacted_block(span.end) for span in state.spans]
    block_hashes.append(hasher.hash_raw_tail(state.spans[-1].trigger_length))
    blocks = ({"kv": kv} for kv in (*state.compacted_blocks, state.raw_kv))
    store.add_host_blocks(hasher, dict(zip(block_hashes, blocks, strict=True)))


def restore_kv_state(
    store: BlockStore, hasher: BlockHasher, spans: Sequence[SpanRange], max_tokens: int
) -> DenseKVState:
    """Return the longest saved state. `spans` are the ready spans at `max_tokens`."""
    blocks: list[Tensor] = []
    for span in spans:
        if not (tensors := store.load_block(hasher, hasher.hash_compacted_block(span.end))):
            break
        blocks.append(tensors["kv"])
    for num_spans, lengths in iter_resume_ranges(spans, len(blocks), max_tokens):
        if num_spans and (tensors := store.load_block(hasher, hasher.hash_raw_tail(lengths.start))):
            return DenseKVState(lengths.start, tuple(spans[:num_spans]), tuple(blocks[:num_spans]), tensors["kv"])
    return DenseKVState()
