"""Translates a request's segments into the one form that both the Numba kernels and the PyTorch fallback read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from kvcompact.attention.backend import (
    CompactedSegmentInput,
    OffloadedSegmentInput,
    RawSegmentInput,
    RequestAttentionInput,
)
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kv_cache.segments import Counts, PageIds


@dataclass(frozen=True)
class SegmentDescriptor:
    """Cells `start` to `ends[h]` of each row h of `table`, and the query tokens that attend to them.

    The query tokens are the last slots of a raw descriptor, and their compacted descriptors directly follow it.
    """

    kv_tensors: KVCacheTensors
    table: PageIds
    start: int
    ends: Counts
    first_token: int  # The index in the batch of the first query token.
    num_tokens: int
    is_compacted: bool = False  # Also true of offloaded tokens, which every query sees too.
    position_offset: int = 0
    is_int8: bool = False


def describe_segments(
    request: RequestAttentionInput, batch_offset: int, tokens: range, kv_tensors: KVCacheTensors, sliding_window: int
) -> Iterator[SegmentDescriptor]:
    """Yield the descriptors for `tokens`, a range of the new tokens of `request`, with the raw descriptor first.

    `batch_offset` is the index in the batch of the request's first new token.
    """
    first_token = batch_offset + tokens.start
    for segment in reversed(request.segments):
        match segment:
            case RawSegmentInput(slots):
                past_end = slots.end - request.query_length
                start = slots.start
                if sliding_window:
                    start = max(start, past_end + tokens.start + 1 - sliding_window)
                ends = np.full(len(slots.table), past_end + tokens.stop)
                yield SegmentDescriptor(kv_tensors, slots.table, start, ends, first_token, len(tokens))
            case CompactedSegmentInput(compacted, position_offset, prefix_length):
                for start, ends, is_int8 in kv_tensors.split_by_encoding(compacted, prefix_length):
                    yield SegmentDescriptor(
                        kv_tensors,
                        compacted.table,
                        start,
                        ends,
                        first_token,
                        len(tokens),
                        True,
                        position_offset,
                        is_int8,
                    )
            case OffloadedSegmentInput(offloaded, storage, uses_retrieval):
                if offloaded.num_tokens and not uses_retrieval:
                    ends = np.full(len(offloaded.table), offloaded.num_tokens)
                    is_int8 = storage.host_tensors.compacted_format == "int8"
                    yield SegmentDescriptor(
                        storage.host_tensors, offloaded.table, 0, ends, first_token, len(tokens), True, 0, is_int8
                    )
            case _:
                assert_never(segment)
