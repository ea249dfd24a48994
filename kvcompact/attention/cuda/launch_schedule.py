"""Assigns the programs of an attention launch to query blocks, for all layers at once.

A query block gets one program per KV head, plus extra programs in proportion to its share of the launch's work if its
longest head would otherwise delay the launch. The kernel divides each layer's heads among those programs.
"""

from typing import NamedTuple

import numpy as np

from kvcompact.attention.backend import AttentionSpec
from kvcompact.kernels.cuda.tiles import TileConfig
from kvcompact.kv_cache.segments import Counts, get_ragged_indices

# A rank that no query block has, so its program returns at once.
IDLE_RANK = 2**30


class RequestSizes(NamedTuple):
    """One entry per request."""

    query_length: Counts
    past_length: Counts  # raw slots before the new tokens
    mean_compacted: Counts  # over the heads of all layers
    max_compacted: Counts


class LaunchSchedule(NamedTuple):
    """Both arrays have the program fields that `common` lists."""

    programs: Counts  # in launch order
    query_blocks: Counts
    num_partials: int  # upper bound in any layer; 0 if no head is split


def build_launch_schedule(
    sizes: RequestSizes, selected: np.ndarray, spec: AttentionSpec, tile: TileConfig, num_sms: int, pad: bool
) -> LaunchSchedule:
    """Schedule the requests in the mask `selected`. With `pad`, the result's sizes depend only on the query lengths."""
    target_programs = num_sms * tile.programs_per_sm
    request, block = get_ragged_indices(-(-sizes.query_length * spec.group_size // tile.block_rows) * selected)
    first_row = block * tile.block_rows
    raw_length = sizes.past_length[request] + first_row // spec.group_size + 1
    if spec.sliding_window:
        raw_length = np.minimum(raw_length, spec.sliding_window)
    work = (raw_length + sizes.mean_compacted[request]) * spec.num_kv_heads
    split_slots = max(tile.min_split_slots, -(-int(work.sum()) // target_programs))
    is_split = raw_length + sizes.max_compacted[request] > split_slots
    extra_programs = work // split_slots * is_split
    # The kernel splits the total by this count, so a count of 1 splits nothing.
    extra_programs[extra_programs == 1] = 0
    first_partial = 2 * (np.cumsum(extra_programs) - extra_programs)
    query_blocks = np.column_stack((request, first_row, extra_programs, first_partial, np.zeros_like(request)))

    block_index, rank = get_ragged_indices(spec.num_kv_heads + extra_programs)
    # Ranks are in descending order of length, so work / (rank + 1) bounds a program's work. Launch the longest first.
    order = np.argsort(-work[block_index] / (rank + 1))
    programs = query_blocks[block_index[order]]
    programs[:, -1] = rank[order]
    if not pad:
        return LaunchSchedule(programs, query_blocks, 2 * int(extra_programs.sum()))
    padding = np.zeros((target_programs - extra_programs.sum(), programs.shape[1]), np.int64)
    padding[:, -1] = IDLE_RANK
    return LaunchSchedule(np.concatenate((programs, padding)), query_blocks, 2 * target_programs)
