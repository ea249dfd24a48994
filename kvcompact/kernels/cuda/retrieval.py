"""Retrieval attention in Triton, as `attention.retrieval_reference` defines it. Logits are in units of log 2.

The four kernels run in the order of this file, after the paged kernel. A query is one new token, and a tile's rows are
the query heads of one KV head. Padding rows repeat the last one. A query's sketch blocks are interleaved over its
splits. Its partial results are one for the sink tokens, followed by one for each split.
"""

import triton
import triton.language as tl

from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.kernels import sketch_format
from kvcompact.kernels.cuda.common import PAGE, get_channel_mask, load_field, load_slot_ids, load_vectors
from kvcompact.kernels.cuda.fetch_cache import get_entry_rows, load_cached_slots
from kvcompact.kernels.cuda.host_pages import load_host_slots
from kvcompact.kernels.cuda.softmax import LOG2_E, MIN_LOGIT, accumulate_block, apply_softcap, compute_scores
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS

BLOCK_TOKENS = tl.constexpr(SKETCH_BLOCK_TOKENS)
NUM_SINK_TOKENS = tl.constexpr(SINK_TOKENS)
LEAST_SQUARES_FACTOR = tl.constexpr(sketch_format.LEAST_SQUARES_FACTOR)
ERROR_BOUND_FACTOR = tl.constexpr(sketch_format.ERROR_BOUND_FACTOR)
KEY_MEAN_FACTOR = tl.constexpr(sketch_format.KEY_MEAN_FACTOR)
VALUE_MEAN_FACTOR = tl.constexpr(sketch_format.VALUE_MEAN_FACTOR)
SCALE_FACTOR = tl.constexpr(sketch_format.SCALE_FACTOR)
# The smallest dimension that `tl.dot` accepts. Tokens are fetched this many at a time.
MIN_DOT_SIZE = tl.constexpr(16)
MAX_PARTIALS = tl.constexpr(64)

# A batch has one row of int64 fields per query.
TOKEN_INDEX = tl.constexpr(0)  # index in the batch
HOST_TABLE = tl.constexpr(1)  # address of int32 [heads, columns]
SKETCH_IDS = tl.constexpr(2)  # address of int32 [blocks]
NUM_BLOCKS = tl.constexpr(3)
COUNTS_FETCHES = tl.constexpr(4)  # 0 for a query that pads a batch
CACHE_STEP = tl.constexpr(5)  # the same for all queries, and higher in each batch
FIRST_PARTIAL = tl.constexpr(6)
NUM_SPLITS = tl.constexpr(7)  # 0 for an empty segment
QUERY_FIELDS = tl.constexpr(8)

UNSPECIALIZED_ARGUMENTS = ["records", "splits", "head_stride", "token_stride", "first_head"]


@triton.jit
def _get_query_heads(GROUP: tl.constexpr, BLOCK_G: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * GROUP + tl.minimum(tl.arange(0, BLOCK_G), GROUP - 1)


@triton.jit
def _get_query_rows(strided_queries: tl.tuple, record: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    queries, head_stride, token_stride = strided_queries
    return queries + (heads.to(tl.int64) * head_stride + tl.load(record + TOKEN_INDEX) * token_stride) * DIM


@triton.jit
def _get_host_table_row(record: tl.tensor, head: tl.tensor) -> tl.tensor:
    columns = tl.load(record + NUM_BLOCKS) * (BLOCK_TOKENS // PAGE)
    return tl.load(record + HOST_TABLE).to(tl.pointer_type(tl.int32)) + head * columns


@triton.jit
def _create_state(BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    return (
        tl.zeros((BLOCK_G, BLOCK_D), tl.float32),
        tl.full((BLOCK_G,), MIN_LOGIT, tl.float32),
        tl.zeros((BLOCK_G,), tl.float32),
    )


@triton.jit
def _attend_tokens(
    state: tl.tuple,
    query_block: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    valid: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tl.tuple:
    scores = tl.where(valid[None, :], compute_scores(query_block, keys, scale, SOFTCAP), float("-inf"))
    return accumulate_block(state, scores, scale, values)


@triton.jit
def _store_partial(
    partials: tl.tensor, partial_lse: tl.tensor, index: tl.tensor, state: tl.tuple, GROUP: tl.constexpr
) -> tl.tensor:
    """Normalise `state`, store it at the rows `index`, and return its log-sum-exp."""
    accumulator, row_max, row_sum = state
    valid = tl.arange(0, accumulator.shape[0]) < GROUP
    target = partials + index[:, None] * accumulator.shape[1] + tl.arange(0, accumulator.shape[1])[None, :]
    tl.store(target, accumulator * (1 / row_sum)[:, None], mask=valid[:, None])
    lse = row_max + tl.log2(row_sum)
    tl.store(partial_lse + index, lse, mask=valid)
    return lse


@triton.jit
def _load_query_planes(
    projected_rows: tl.tensor, dtype: tl.constexpr, CODE_BYTES: tl.constexpr, BLOCK_B: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Return the projected queries as one tile for each bit plane of the codes, and the factor of each row.

    A code of fewer than MIN_DOT_SIZE bytes is repeated across a tile's columns, so it needs fewer than 8 planes.
    """
    COLUMNS: tl.constexpr = MIN_DOT_SIZE if BLOCK_B < MIN_DOT_SIZE else BLOCK_B
    NUM_PLANES: tl.constexpr = 8 * BLOCK_B // COLUMNS
    # Dividing by the largest magnitude keeps the planes within the range of float16.
    factors = tl.maximum(tl.max(tl.abs(load_vectors(projected_rows, 8 * CODE_BYTES, 8 * BLOCK_B)), 1), 1e-20)
    column = tl.arange(0, COLUMNS)[None, :]
    first_bits = projected_rows[:, None] + column % BLOCK_B * 8 + column // BLOCK_B * NUM_PLANES
    planes = ()
    for plane in tl.static_range(NUM_PLANES):
        tile = tl.load(first_bits + plane, mask=column % BLOCK_B < CODE_BYTES, other=0.0) * (1 / factors)[:, None]
        planes = planes + (tile.to(tl.float32 if dtype == tl.float32 else tl.float16),)  # type: ignore[assignment]  # noqa: RUF005
    return planes, factors


@triton.jit
def _load_mean(
    sketches: tl.tuple, sketch: tl.tensor, INDEX: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    _, _, means, factors = sketches
    channel = tl.arange(0, BLOCK_D)[None, :]
    levels = tl.load(means + (2 * sketch + INDEX) * DIM + channel, mask=channel < DIM, other=0)
    return levels.to(tl.float32) * tl.load(factors + 3 * sketch + INDEX)


@triton.jit
def _estimate_logits(
    sketches: tl.tuple,
    sketch: tl.tensor,
    query_block: tl.tensor,
    planes: tl.tuple,
    row_factors: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the upper bounds and the estimates of the logits, [rows, BLOCK_TOKENS], of one head's block `sketch`."""
    codes, scales, _, factors = sketches
    tokens = sketch * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    column = tl.arange(0, planes[0].shape[1])[:, None]
    code_pointers = codes + tokens[None, :] * CODE_BYTES + column % BLOCK_B
    if CODE_BYTES == BLOCK_B:
        code_bytes = tl.load(code_pointers)
    else:
        code_bytes = tl.load(code_pointers, mask=column % BLOCK_B < CODE_BYTES, other=0)
    token_scales = tl.load(scales + tokens).to(tl.float32) * tl.load(factors + 3 * sketch + SCALE_FACTOR)
    key_mean = _load_mean(sketches, sketch, KEY_MEAN_FACTOR, DIM, query_block.shape[1])
    if len(planes) < 8:
        code_bytes = code_bytes >> (column // BLOCK_B * len(planes)).to(tl.uint8)
    products = tl.zeros((query_block.shape[0], BLOCK_TOKENS), tl.float32)
    squared_norms = tl.zeros((query_block.shape[0],), tl.float32)
    for plane in tl.static_range(len(planes)):
        squared_norms += tl.sum(planes[plane].to(tl.float32) * planes[plane].to(tl.float32), 1)
        signs = tl.where((code_bytes & (1 << plane)) != 0, 1.0, -1.0).to(planes[0].dtype)
        products = tl.dot(planes[plane], signs, products, input_precision="ieee")
    mean_logits = tl.sum(query_block.to(tl.float32) * key_mean, 1)[:, None] * scale
    logit_scales = token_scales[None, :] * (row_factors * scale)[:, None]
    residual_logits = products * logit_scales
    error_bounds = ERROR_BOUND_FACTOR * tl.sqrt(squared_norms)[:, None] * logit_scales
    upper_bounds = apply_softcap(mean_logits + residual_logits + error_bounds, 1.0, SOFTCAP)
    least_squares = apply_softcap(mean_logits + LEAST_SQUARES_FACTOR * residual_logits, 1.0, SOFTCAP)
    return upper_bounds * LOG2_E, least_squares * LOG2_E


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGUMENTS)
def prepare_queries(
    projected_queries: tl.tensor,
    estimated_lse: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    records: tl.tensor,
    queries: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    query_projection: tl.tensor,
    host_keys: tl.tensor,
    host_values: tl.tensor,
    host_params: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    """Program (query, KV head, 0) attends to the sink tokens. The others project MIN_DOT_SIZE code bits each."""
    record = records + tl.program_id(0) * QUERY_FIELDS
    if load_field(record, NUM_SPLITS) == 0:
        return
    head = first_head + tl.program_id(1)
    query_heads = _get_query_heads(GROUP, BLOCK_G)
    query_rows = _get_query_rows((queries, head_stride, token_stride), record, query_heads, DIM)
    query_block = load_vectors(query_rows, DIM, BLOCK_D)
    is_row_valid = tl.arange(0, BLOCK_G) < GROUP
    lane = tl.arange(0, MIN_DOT_SIZE)
    if tl.program_id(2) == 0:
        is_sink = lane < NUM_SINK_TOKENS
        slots = load_slot_ids(_get_host_table_row(record, head), lane, is_sink)
        host = host_keys, host_values, host_params
        keys, values = load_host_slots(host, slots, is_sink, query_block.dtype, DIM, BLOCK_D)
        state = _attend_tokens(_create_state(BLOCK_G, BLOCK_D), query_block, keys, values, is_sink, scale, SOFTCAP)
        index = load_field(record, FIRST_PARTIAL) * QUERY_HEADS + query_heads
        tl.store(estimated_lse + index, _store_partial(partials, partial_lse, index, state, GROUP), mask=is_row_valid)
    else:
        bit = (tl.program_id(2) - 1) * MIN_DOT_SIZE + lane[None, :]
        channel = tl.arange(0, BLOCK_D)[:, None]
        source = query_projection + (head * DIM + channel) * (8 * CODE_BYTES) + bit
        projection = tl.load(source, mask=(channel < DIM) & (bit < 8 * CODE_BYTES), other=0.0)
        projected = tl.dot(query_block.to(tl.float32), projection, input_precision="ieee")
        target = projected_queries + (tl.program_id(0) * QUERY_HEADS + query_heads[:, None]) * (8 * CODE_BYTES) + bit
        tl.store(target, projected, mask=is_row_valid[:, None] & (bit < 8 * CODE_BYTES))


@triton.jit(do_not_specialize=UNSPECIALIZED_ARGUMENTS)
def scan_sketches(
    projected_queries: tl.tensor,
    estimated_lse: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    records: tl.tensor,
    queries: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    splits: tl.tensor,
    raw_lse: tl.tensor,
    fetch_counter: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    means: tl.tensor,
    factors: tl.tensor,
    cache_vectors: tl.tensor,
    cache_slots: tl.tensor,
    cache_stamps: tl.tensor,
    host_keys: tl.tensor,
    host_values: tl.tensor,
    host_params: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    log2_threshold: tl.tensor,
    FETCH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    """Program (split, KV head) estimates the split's log-sum-exp, or with FETCH computes its partial result.

    `splits` lists (query, index among the query's splits) pairs. The cache's tensors may be None.
    """
    query = load_field(splits + 2 * tl.program_id(0), 0)
    split = load_field(splits + 2 * tl.program_id(0), 1)
    record = records + query * QUERY_FIELDS
    num_splits = load_field(record, NUM_SPLITS)
    if split >= num_splits:
        return
    head = first_head + tl.program_id(1)
    query_heads = _get_query_heads(GROUP, BLOCK_G)
    query_rows = _get_query_rows((queries, head_stride, token_stride), record, query_heads, DIM)
    query_block = load_vectors(query_rows, DIM, BLOCK_D)
    projected_rows = projected_queries + (query * QUERY_HEADS + query_heads) * (8 * CODE_BYTES)
    planes, row_factors = _load_query_planes(projected_rows, query_block.dtype, CODE_BYTES, BLOCK_B)
    first_index = load_field(record, FIRST_PARTIAL) * QUERY_HEADS + query_heads
    if FETCH:
        partial = tl.arange(0, MAX_PARTIALS)[None, :]
        source = estimated_lse + first_index[:, None] + partial * QUERY_HEADS
        split_lse = tl.load(source, mask=partial <= num_splits, other=float("-inf"))
        window_lse = tl.load(raw_lse + tl.load(record + TOKEN_INDEX) * QUERY_HEADS + query_heads)
        max_lse = tl.maximum(tl.max(split_lse, 1), window_lse)
        total_weight = tl.sum(tl.exp2(split_lse - max_lse[:, None]), 1) + tl.exp2(window_lse - max_lse)
        cutoffs = max_lse + tl.log2(total_weight) + log2_threshold
        page_ids = _get_host_table_row(record, head)

    sketches = codes, scales, means, factors
    sketch_ids = tl.load(record + SKETCH_IDS).to(tl.pointer_type(tl.int32))
    accumulator, row_max, row_sum = _create_state(BLOCK_G, BLOCK_D)
    fetch_count = 0
    num_blocks = load_field(record, NUM_BLOCKS)
    for block in range(split, num_blocks, num_splits):
        sketch = tl.load(sketch_ids + block).to(tl.int64) * NUM_HEADS + head
        upper_bounds, logits = _estimate_logits(
            sketches, sketch, query_block, planes, row_factors, scale, SOFTCAP, DIM, CODE_BYTES, BLOCK_B
        )
        is_estimated = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS) >= NUM_SINK_TOKENS
        if FETCH:
            is_selected = (tl.max(upper_bounds - cutoffs[:, None], 0) > 0) & is_estimated
            is_estimated = is_estimated & ~is_selected
        logits = tl.where(is_estimated[None, :], logits, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        decay = tl.exp2(row_max - new_max)
        block_weight = tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_sum = row_sum * decay + block_weight
        row_max = new_max
        if FETCH:
            value_mean = _load_mean(sketches, sketch, VALUE_MEAN_FACTOR, DIM, BLOCK_D)
            accumulator = accumulator * decay[:, None] + block_weight[:, None] * value_mean
            num_selected = tl.sum(is_selected.to(tl.int32), 0)
            fetch_count += num_selected
            for first_rank in range(0, num_selected, MIN_DOT_SIZE):
                rank = first_rank + tl.arange(0, MIN_DOT_SIZE)
                # The selected token of each rank follows all tokens whose running count is at most that rank.
                precedes = tl.cumsum(is_selected.to(tl.int32), 0)[None, :] <= rank[:, None]
                tokens = block * BLOCK_TOKENS + tl.sum(precedes.to(tl.int32), 1)
                valid = rank < num_selected
                slots = load_slot_ids(page_ids, tokens, valid)
                host = host_keys, host_values, host_params
                if cache_vectors is None:
                    keys, values = load_host_slots(host, slots, valid, query_block.dtype, DIM, BLOCK_D)
                else:
                    entries = get_entry_rows(tokens, sketch_ids, num_blocks) * NUM_HEADS + head
                    keys, values = load_cached_slots(
                        (cache_vectors, cache_slots, cache_stamps), entries, tl.load(record + CACHE_STEP), host, slots,
                        valid, DIM, BLOCK_D,
                    )  # fmt: skip
                state = accumulator, row_max, row_sum
                accumulator, row_max, row_sum = _attend_tokens(state, query_block, keys, values, valid, scale, SOFTCAP)

    index = first_index + (1 + split) * QUERY_HEADS
    if FETCH:
        _store_partial(partials, partial_lse, index, (accumulator, row_max, row_sum), GROUP)
        tl.atomic_add(fetch_counter, fetch_count * tl.load(record + COUNTS_FETCHES), sem="relaxed")
    else:
        tl.store(estimated_lse + index, row_max + tl.log2(row_sum), mask=tl.arange(0, BLOCK_G) < GROUP)


@triton.jit(do_not_specialize=["records"])
def merge_retrieved(
    output: tl.tensor,
    output_lse: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    records: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Program (query, query head) merges the partial results into the paged kernel's output, by log-sum-exp."""
    record = records + tl.program_id(0) * QUERY_FIELDS
    num_splits = load_field(record, NUM_SPLITS)
    if num_splits == 0:
        return
    partial = tl.arange(0, MAX_PARTIALS)
    valid = partial <= num_splits
    index = (load_field(record, FIRST_PARTIAL) + partial) * QUERY_HEADS + tl.program_id(1)
    channel = tl.arange(0, BLOCK_D)
    row = tl.load(record + TOKEN_INDEX) * QUERY_HEADS + tl.program_id(1)
    mask = get_channel_mask(valid, DIM, BLOCK_D)
    split_outputs = tl.load(partials + index[:, None] * BLOCK_D + channel[None, :], mask=mask, other=0.0)
    split_lse = tl.load(partial_lse + index, mask=valid, other=float("-inf"))
    window_output = tl.load(output + row * DIM + channel, mask=channel < DIM).to(tl.float32)
    window_lse = tl.load(output_lse + row)
    max_lse = tl.maximum(tl.max(split_lse, 0), window_lse)
    split_weights = tl.exp2(split_lse - max_lse)
    window_weight = tl.exp2(window_lse - max_lse)
    total_weight = tl.sum(split_weights, 0) + window_weight
    merged = (tl.sum(split_outputs * split_weights[:, None], 0) + window_output * window_weight) / total_weight
    # Several threads read each element of the output, and one writes it.
    tl.debug_barrier()
    tl.store(output + row * DIM + channel, merged, mask=channel < DIM)
    tl.store(output_lse + row, max_lse + tl.log2(total_weight))
