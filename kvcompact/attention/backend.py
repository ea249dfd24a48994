"""The interface that the CPU and CUDA attention backends implement, and the inputs that they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvcompact.attention.dense import LogitParams
from kvcompact.attention.offloaded_kv import OffloadedKV
from kvcompact.kernels.rope import Rope
from kvcompact.kv_cache.segments import CompactedSegment, Counts, OffloadedSegment, SlotRange


@dataclass(frozen=True)
class RawSegmentInput:
    """Uncompacted tokens, to which the causal mask and the sliding window apply."""

    slots: SlotRange


@dataclass(frozen=True)
class CompactedSegmentInput:
    """A compacted segment, all of which is visible to every query."""

    slots: CompactedSegment
    position_offset: int  # Positions removed by position scaling. Queries are rotated back by this number.
    prefix_length: int  # The number of raw tokens at the start of each head.


@dataclass(frozen=True)
class OffloadedSegmentInput:
    """Tokens in host memory, all of which precede every query."""

    slots: OffloadedSegment
    storage: OffloadedKV
    uses_retrieval: bool  # Whether each query selects tokens with the sketches, or attends to all of them.
    is_prompt: bool = False  # With retrieval, an x86 CPU selects a prompt's tokens by 8-bit logits instead.


SegmentInput = CompactedSegmentInput | OffloadedSegmentInput | RawSegmentInput


@dataclass(frozen=True, eq=False)
class RequestAttentionInput:
    """The KV that one request attends to in a step.

    `segments` are in token order. The last is raw, and its last `query_length` slots receive the new tokens.
    """

    query_length: int
    segments: Sequence[SegmentInput]

    @property
    def raw_slots(self) -> SlotRange:
        """The slots of the segment that receives the new tokens."""
        last_segment = self.segments[-1]
        assert isinstance(last_segment, RawSegmentInput)
        return last_segment.slots


@dataclass(frozen=True)
class AttentionSpec:
    """The attention parameters that all layers of one layer group share."""

    num_query_heads: int
    num_kv_heads: int
    rope: Rope
    sliding_window: int = 0  # The number of tokens visible to a query, including itself; 0 for no limit.
    nope_layers: tuple[int, ...] = ()  # Indices within the group of the layers without RoPE, which are never rotated.

    @property
    def group_size(self) -> int:
        """The number of query heads per KV head."""
        return self.num_query_heads // self.num_kv_heads

    def get_rope_mask(self, num_heads: int) -> NDArray[np.bool_]:
        """Return whether each of a page table's `num_heads` rows belongs to a layer with RoPE."""
        return np.isin(np.arange(num_heads) // self.num_kv_heads, self.nope_layers, invert=True)


class AttentionMetadata(Protocol):
    """One step of one layer group. `layer` is an index within the group, and tokens are in request order."""

    def store_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Write the new tokens' `keys` and `values`, [kv_heads, tokens, head_dim], to their pages."""
        ...

    def compute_attention(self, layer: int, queries: Tensor, logit_params: LogitParams) -> Tensor:
        """Attend `queries`, [query_heads, tokens, head_dim], to the pages. Return [tokens, query_heads, head_dim]."""
        ...


class GraphAttentionMetadata(AttentionMetadata, Protocol):
    """Decode metadata whose kernel launches and tensor addresses do not depend on sequence lengths."""

    def update_requests(self, requests: Sequence[RequestAttentionInput], end_offsets: Counts | int = 0) -> None:
        """Overwrite the metadata in place for the same number of `requests`, each with one new token.

        `end_offsets` is added to the end of each raw segment, which must not then need another page.
        """
        ...


class AttentionBackend(Protocol):
    """Attention and slot copies on one page pool, for one layer group."""

    spec: AttentionSpec

    def build_metadata(self, requests: Sequence[RequestAttentionInput]) -> AttentionMetadata: ...

    def gather_span(self, slots: SlotRange, start_position: int) -> tuple[Tensor, Tensor]:
        """Return the keys without RoPE and the values, [heads, tokens, head_dim], of `slots`.

        `start_position` is the position of the first token.
        """
        ...

    def scatter_span(self, slot_mapping: Counts, keys: Tensor, values: Tensor, bias: Tensor, positions: Tensor) -> None:
        """Rotate `keys`, [slots, head_dim], to `positions`, and write the slots to a pool in the plain format."""
        ...


@runtime_checkable
class GraphAttentionBackend(AttentionBackend, Protocol):
    """A backend whose decode launches can be captured in a CUDA graph."""

    supports_cuda_graphs: bool

    def build_metadata(
        self, requests: Sequence[RequestAttentionInput], for_cuda_graph: bool = False
    ) -> GraphAttentionMetadata:
        """Build the attention metadata. `update_requests` requires `for_cuda_graph=True`."""
        ...
