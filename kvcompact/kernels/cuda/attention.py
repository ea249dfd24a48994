"""Paged attention in Triton. Prefill and decode run the same kernels with different tile sizes.

The rows of a query block are tokens times the query heads of one KV head, so each key is read once for its group.
A head's KV blocks are its compacted blocks followed by its raw blocks. The kernel divides them among the query block's
programs from the head lengths of the current layer, so that the host builds one schedule for all layers.
"""

import triton
import triton.language as tl

from kvcompact.kernels.cuda.common import (
    COMPACTED_COLUMNS,
    COMPACTED_LENGTHS,
    COMPACTED_TABLE,
    EXTRA_PROGRAMS,
    FIRST_PARTIAL,
    FIRST_ROW,
    FIRST_TOKEN,
    PAGE,
    PREFIX_LENGTH,
    PROGRAM_FIELDS,
    PROGRAM_RANK,
    QUERY_LENGTH,
    QUERY_ROTATION,
    RAW_COLUMNS,
    RAW_END,
    RAW_START,
    RAW_TABLE,
    REQUEST_FIELDS,
    REQUEST_INDEX,
    get_channel_mask,
    get_table_row,
    load_field,
    load_rotated,
    load_vectors,
)
from kvcompact.kernels.cuda.softmax import LOG2_E, MIN_LOGIT, attend_compacted, attend_masked, attend_unmasked


@triton.jit
def _get_visible_range(
    request: tl.tensor, row: tl.tensor, window: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and the last raw slot that `row` sees. A padding row sees those of the last token."""
    raw_end = load_field(request, RAW_END)
    last_visible = tl.minimum(raw_end - load_field(request, QUERY_LENGTH) + row // GROUP, raw_end - 1)
    return tl.maximum(load_field(request, RAW_START), last_visible + 1 - window), last_visible


@triton.jit
def _select_head(per_head: tl.tensor, is_selected: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_selected, per_head, 0), 0)


@triton.jit
def _plan_splits(
    program: tl.tensor,
    request: tl.tensor,
    first_head: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MIN_SPLIT_BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return for each KV head its compacted length, KV block count, split count and first partial result.

    The split counts sum to at most KV_HEADS + EXTRA_PROGRAMS, and those above 1 to at most 2 * EXTRA_PROGRAMS.
    """
    head = tl.arange(0, BLOCK_H)
    lengths = tl.load(request + COMPACTED_LENGTHS).to(tl.pointer_type(tl.int32))
    has_length = head < tl.minimum(load_field(request, COMPACTED_COLUMNS), 1) * KV_HEADS
    compacted_lengths = tl.load(lengths + first_head + head, mask=has_length, other=0)
    first_row = load_field(program, FIRST_ROW)
    raw_start, _ = _get_visible_range(request, first_row, window, GROUP)
    _, raw_last = _get_visible_range(request, first_row + BLOCK_M - 1, window, GROUP)
    raw_blocks = tl.cdiv(raw_last + 1 - raw_start // PAGE * PAGE, BLOCK_N)
    block_counts = tl.where(head < KV_HEADS, tl.cdiv(compacted_lengths, BLOCK_N) + raw_blocks, 0)
    extra_programs = tl.maximum(load_field(program, EXTRA_PROGRAMS), 1)
    split_blocks = tl.maximum(tl.cdiv(tl.sum(block_counts, 0), extra_programs), MIN_SPLIT_BLOCKS)
    split_counts = tl.cdiv(block_counts, split_blocks)
    partial_counts = tl.where(split_counts > 1, split_counts, 0)
    first_partials = load_field(program, FIRST_PARTIAL) + tl.cumsum(partial_counts, 0) - partial_counts
    return compacted_lengths, block_counts, split_counts, first_partials


@triton.jit
def _store_output(
    output: tl.tensor,
    output_lse: tl.tensor,
    sinks: tl.tensor,
    accumulator: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    request: tl.tensor,
    row: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Normalise the softmax state of `row`, and store the output and its base-2 log-sum-exp."""
    query_head = kv_head * GROUP + row % GROUP
    if sinks is not None:
        sink_logits = tl.load(sinks + query_head).to(tl.float32) * LOG2_E
        new_max = tl.maximum(row_max, sink_logits)
        decay = tl.exp2(row_max - new_max)
        accumulator *= decay[:, None]
        row_sum = row_sum * decay + tl.exp2(sink_logits - new_max)
        row_max = new_max
    valid = row < load_field(request, QUERY_LENGTH) * GROUP
    index = (tl.load(request + FIRST_TOKEN) + row // GROUP) * (KV_HEADS * GROUP) + query_head
    target = output + index[:, None] * DIM + tl.arange(0, accumulator.shape[1])[None, :]
    tl.store(target, accumulator * (1 / row_sum)[:, None], mask=get_channel_mask(valid, DIM, accumulator.shape[1]))
    tl.store(output_lse + index, row_max + tl.log2(row_sum), mask=valid)


@triton.jit(
    do_not_specialize=[
        "sinks", "requests", "programs", "first_head", "window", "head_stride", "token_stride", "has_rope"
    ]
)  # fmt: skip
def attend_pages(
    output: tl.tensor,
    output_lse: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,
    requests: tl.tensor,
    programs: tl.tensor,
    first_head: tl.tensor,
    window: tl.tensor,
    queries: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_params: tl.tensor,
    has_rope: tl.tensor,
    scale: tl.tensor,
    HAS_BIAS: tl.constexpr,
    PACKING: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAIRS: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    PREFETCH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MIN_SPLIT_BLOCKS: tl.constexpr,
) -> None:
    """Attend one query block to one split of one KV head. The strides are in units of DIM elements.

    A head with one split is written to `output`; the others go to `partials`, for `merge_splits`.
    """
    program = programs + tl.program_id(0) * PROGRAM_FIELDS
    request = requests + tl.load(program + REQUEST_INDEX) * REQUEST_FIELDS
    compacted_lengths, block_counts, split_counts, first_partials = _plan_splits(
        program, request, first_head, window, KV_HEADS, GROUP, BLOCK_H, BLOCK_M, BLOCK_N, MIN_SPLIT_BLOCKS
    )
    rank = load_field(program, PROGRAM_RANK)
    if rank >= tl.sum(split_counts, 0):
        return
    # Longer heads take lower ranks, which the schedule launches first.
    head = tl.arange(0, BLOCK_H)
    priority = block_counts * BLOCK_H - head
    first_ranks = tl.sum(tl.where(priority[None, :] > priority[:, None], split_counts[None, :], 0), 1)
    is_selected = (first_ranks <= rank) & (rank < first_ranks + split_counts)
    kv_head = _select_head(head, is_selected)
    split = rank - _select_head(first_ranks, is_selected)
    split_count = _select_head(split_counts, is_selected)
    block_count = _select_head(block_counts, is_selected)
    compacted_length = _select_head(compacted_lengths, is_selected)
    partial_index = _select_head(first_partials, is_selected) + split
    start = split * block_count // split_count * BLOCK_N
    end = (split + 1) * block_count // split_count * BLOCK_N

    first_row = load_field(program, FIRST_ROW)
    row_count = load_field(request, QUERY_LENGTH) * GROUP
    row = first_row + tl.arange(0, BLOCK_M)
    clamped_row = tl.minimum(row, row_count - 1)
    token = tl.load(request + FIRST_TOKEN) + clamped_row // GROUP
    query_head = (kv_head * GROUP + clamped_row % GROUP).to(tl.int64)
    query_rows = queries + (query_head * head_stride + token * token_stride) * DIM
    state = (
        tl.zeros((BLOCK_M, BLOCK_D), tl.float32),
        tl.full((BLOCK_M,), MIN_LOGIT, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )

    if start < compacted_length:
        if has_rope:
            cos = tl.load(request + QUERY_ROTATION).to(tl.pointer_type(tl.float32))
            rotated = load_rotated(query_rows, cos, cos + PAIRS, DIM, PAIRS, BLOCK_D).to(keys.dtype.element_ty)
        else:
            rotated = load_vectors(query_rows, DIM, BLOCK_D).to(keys.dtype.element_ty)
        compacted_table = get_table_row(request, first_head + kv_head, COMPACTED_TABLE, COMPACTED_COLUMNS)
        compacted_end = tl.minimum(end, compacted_length)
        # An int8 pool keeps the prefix unquantised, and its int8 cells start on the next page.
        plain_end = tl.minimum(compacted_end, load_field(request, PREFIX_LENGTH)) if PACKING > 1 else compacted_end
        tail_start = start
        if UNMASKED_LOOP and PACKING == 1:
            tail_start = plain_end // BLOCK_N * BLOCK_N
            state = attend_compacted(
                state, rotated, keys, values, slot_params, compacted_table, start, tail_start, scale,
                HAS_BIAS, 1, False, SOFTCAP, DIM, BLOCK_N, PREFETCH, None,
            )  # fmt: skip
        state = attend_compacted(
            state, rotated, keys, values, slot_params, compacted_table, tail_start, plain_end, scale,
            HAS_BIAS, 1, True, SOFTCAP, DIM, BLOCK_N, PREFETCH and not UNMASKED_LOOP, 1 if UNMASKED_LOOP else None,
        )  # fmt: skip
        if PACKING > 1:
            state = attend_compacted(
                state, rotated, keys, values, slot_params, compacted_table,
                tl.maximum(start, tl.cdiv(plain_end, PAGE) * PAGE), compacted_end, scale,
                False, PACKING, True, SOFTCAP, DIM, BLOCK_N, False, None,
            )  # fmt: skip

    raw_offset = tl.cdiv(compacted_length, BLOCK_N) * BLOCK_N
    if end > raw_offset:
        top_first, top_last = _get_visible_range(request, first_row, window, GROUP)
        bottom_first, bottom_last = _get_visible_range(request, first_row + BLOCK_M - 1, window, GROUP)
        origin = top_first // PAGE * PAGE
        raw_start = origin + tl.maximum(start - raw_offset, 0)
        raw_end = origin + end - raw_offset
        raw_table = get_table_row(request, first_head + kv_head, RAW_TABLE, RAW_COLUMNS)
        query_block = load_vectors(query_rows, DIM, BLOCK_D).to(keys.dtype.element_ty)
        unmasked_start = raw_start
        unmasked_end = raw_start
        if UNMASKED_LOOP:
            unmasked_start = origin + tl.cdiv(bottom_first - origin, BLOCK_N) * BLOCK_N
            unmasked_start = tl.minimum(tl.maximum(unmasked_start, raw_start), raw_end)
            unmasked_end = origin + (top_last + 1 - origin) // BLOCK_N * BLOCK_N
            unmasked_end = tl.minimum(tl.maximum(unmasked_end, unmasked_start), raw_end)
            state = attend_unmasked(
                state, query_block, keys, values, raw_table, unmasked_start, unmasked_end, scale,
                SOFTCAP, DIM, BLOCK_N, PREFETCH,
            )  # fmt: skip
        first_visible, last_visible = _get_visible_range(request, row, window, GROUP)
        state = attend_masked(
            state, query_block, keys, values, raw_table, raw_start, tl.minimum(raw_end, bottom_last + 1),
            unmasked_start, unmasked_end - unmasked_start, first_visible, last_visible, top_first, scale,
            SOFTCAP, DIM, BLOCK_N, PREFETCH,
        )  # fmt: skip

    accumulator, row_max, row_sum = state
    if split_count == 1:
        _store_output(
            output, output_lse, sinks, accumulator, row_max, row_sum, request, row, kv_head, KV_HEADS, GROUP, DIM
        )
    else:
        # `row_sum` is 0 in a row that sees no slot of this split.
        row_sum = tl.maximum(row_sum, 1e-30)
        index = partial_index * BLOCK_M + tl.arange(0, BLOCK_M)
        target = partials + index[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
        tl.store(target, accumulator * (1 / row_sum)[:, None], mask=(row < row_count)[:, None])
        tl.store(partial_lse + index, row_max + tl.log2(row_sum))


@triton.jit(do_not_specialize=["sinks", "requests", "query_blocks", "first_head", "window"])
def merge_splits(
    output: tl.tensor,
    output_lse: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,
    requests: tl.tensor,
    query_blocks: tl.tensor,
    first_head: tl.tensor,
    window: tl.tensor,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MIN_SPLIT_BLOCKS: tl.constexpr,
) -> None:
    """Program (query block, KV head, row tile) merges the partial results of MERGE_ROWS rows by log-sum-exp."""
    program = query_blocks + tl.program_id(0) * PROGRAM_FIELDS
    if load_field(program, EXTRA_PROGRAMS) == 0:
        return
    request = requests + tl.load(program + REQUEST_INDEX) * REQUEST_FIELDS
    _, _, split_counts, first_partials = _plan_splits(
        program, request, first_head, window, KV_HEADS, GROUP, BLOCK_H, BLOCK_M, BLOCK_N, MIN_SPLIT_BLOCKS
    )
    kv_head = tl.program_id(1)
    is_selected = tl.arange(0, BLOCK_H) == kv_head
    split_count = _select_head(split_counts, is_selected)
    first_partial = _select_head(first_partials, is_selected)
    if split_count == 1:
        return
    first_row = load_field(program, FIRST_ROW)
    tile_row = tl.program_id(2) * MERGE_ROWS + tl.arange(0, MERGE_ROWS)
    clamped_row = tl.minimum(tile_row, load_field(request, QUERY_LENGTH) * GROUP - 1 - first_row)
    accumulator = tl.zeros((MERGE_ROWS, BLOCK_D), tl.float32)
    row_max = tl.full((MERGE_ROWS,), MIN_LOGIT, tl.float32)
    row_sum = tl.zeros((MERGE_ROWS,), tl.float32)
    for first_split in range(0, split_count, MERGE_SPLITS):
        split = first_split + tl.arange(0, MERGE_SPLITS)[:, None]
        index = (first_partial + tl.minimum(split, split_count - 1)) * BLOCK_M + clamped_row[None, :]
        lse = tl.where(split < split_count, tl.load(partial_lse + index), float("-inf"))
        block = tl.load(partials + index[:, :, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, None, :])
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        decay = tl.exp2(row_max - new_max)
        weights = tl.exp2(lse - new_max[None, :])
        accumulator = accumulator * decay[:, None] + tl.sum(block * weights[:, :, None], 0)
        row_sum = row_sum * decay + tl.sum(weights, 0)
        row_max = new_max
    row = first_row + tile_row
    _store_output(output, output_lse, sinks, accumulator, row_max, row_sum, request, row, kv_head, KV_HEADS, GROUP, DIM)
