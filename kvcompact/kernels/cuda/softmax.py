"""Online softmax over the pages of one KV head. Logits are in units of log 2.

The state is (accumulator, row_max, row_sum). No loop masks its K and V loads: an out-of-range index is clamped to a
valid slot and its logit is set to -inf, which keeps the loads vectorised and asynchronous.
"""

import triton
import triton.language as tl

from kvcompact.kernels.cuda.common import PAGE, load_vectors
from kvcompact.kernels.int8 import INT8_MAX

INT8_STEP = tl.constexpr(1 / INT8_MAX)
LOG2_E = tl.constexpr(1.4426950408889634)
# Initial running maximum. With -inf, a fully masked row would give NaN.
MIN_LOGIT = tl.constexpr(-1e30)


@triton.jit
def apply_softcap(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Limit `scores` so that their products with `scale` are within SOFTCAP, unless that is 0."""
    if SOFTCAP > 0:
        limit = SOFTCAP / scale
        scores = (2 * tl.sigmoid(scores * (2 / limit)) - 1) * limit
    return scores


@triton.jit
def compute_scores(queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Return scores that give logits when multiplied by `scale`."""
    # By default float32 operands would be rounded to TF32.
    return apply_softcap(tl.dot(queries, tl.trans(keys), input_precision="ieee"), scale, SOFTCAP)


@triton.jit
def accumulate_block(state: tl.tuple, scores: tl.tensor, scale: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Add one block to `state`. Applying the positive `scale` here fuses it with the subtraction of the maximum."""
    accumulator, row_max, row_sum = state
    scale *= LOG2_E
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    row_sum = row_sum * decay + tl.sum(weights, 1)
    accumulator = tl.dot(weights.to(values.dtype), values, accumulator * decay[:, None], input_precision="ieee")
    return accumulator, new_max, row_sum


@triton.jit
def _load_page_ids(page_table: tl.tensor, index: tl.tensor, last_index: tl.tensor) -> tl.tensor:
    return tl.load(page_table + (tl.minimum(index, last_index) >> 4))


@triton.jit
def attend_unmasked(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> tl.tuple:
    """Add slots `start` to `end`, which every row sees. `start` begins a page, and the range is whole blocks."""
    lane = tl.arange(0, BLOCK_N)
    if PREFETCH:
        page_ids = _load_page_ids(page_table, start + lane, tl.maximum(end - 1, 0))
    for block_start in range(start, end, BLOCK_N):
        if not PREFETCH:
            page_ids = tl.load(page_table + (block_start >> 4) + lane // PAGE)
        offsets = page_ids.to(tl.int64) * (PAGE * DIM) + lane % PAGE * DIM
        if PREFETCH:
            page_ids = _load_page_ids(page_table, block_start + BLOCK_N + lane, end - 1)
        scores = compute_scores(queries, load_vectors(keys + offsets, DIM, queries.shape[1]), scale, SOFTCAP)
        state = accumulate_block(state, scores, scale, load_vectors(values + offsets, DIM, queries.shape[1]))
    return state


@triton.jit
def attend_masked(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    gap_start: tl.tensor,
    gap_length: tl.tensor,
    first_visible: tl.tensor,
    last_visible: tl.tensor,
    min_index: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> tl.tuple:
    """Add slots `start` to `end`, except for `gap_length` slots at `gap_start`, with a visible range for each row."""
    lane = tl.arange(0, BLOCK_N)
    if PREFETCH:
        page_ids = _load_page_ids(page_table, start + tl.where(start >= gap_start, gap_length, 0) + lane, end - 1)
    for offset in range(start, end - gap_length, BLOCK_N):
        index = offset + tl.where(offset >= gap_start, gap_length, 0) + lane
        if not PREFETCH:
            page_ids = _load_page_ids(page_table, index, end - 1)
        clamped = tl.minimum(tl.maximum(index, min_index), end - 1)
        offsets = page_ids.to(tl.int64) * (PAGE * DIM) + (clamped & (PAGE - 1)) * DIM
        if PREFETCH:
            next_start = offset + BLOCK_N + tl.where(offset + BLOCK_N >= gap_start, gap_length, 0)
            page_ids = _load_page_ids(page_table, next_start + lane, end - 1)
        scores = compute_scores(queries, load_vectors(keys + offsets, DIM, queries.shape[1]), scale, SOFTCAP)
        visible = (index[None, :] >= first_visible[:, None]) & (index[None, :] <= last_visible[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        state = accumulate_block(state, scores, scale, load_vectors(values + offsets, DIM, queries.shape[1]))
    return state


@triton.jit
def _load_compacted(
    pool: tl.tensor,
    slots: tl.tensor,
    magnitudes: tl.tensor,
    PACKING: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    if PACKING > 1:
        levels = load_vectors(pool.to(tl.pointer_type(tl.int8)) + slots * DIM, DIM, BLOCK_D).to(tl.float32)
        step = tl.load(magnitudes + 3 * slots).to(tl.float32) * INT8_STEP
        block = (levels * step[:, None]).to(pool.dtype.element_ty)
    else:
        block = load_vectors(pool + slots * DIM, DIM, BLOCK_D)
    return block


@triton.jit
def attend_compacted(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_params: tl.tensor,
    page_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    HAS_BIAS: tl.constexpr,
    PACKING: tl.constexpr,
    MASKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tuple:
    """Add cells `start` to `end` of a compacted segment, which every row sees. A cell holds PACKING slots.

    `start` begins a page, and without MASKED the range is whole blocks. `slot_params` is the pool's bias, or with
    PACKING > 1 its (key magnitude, value magnitude, bias) triples.
    """
    lane = tl.arange(0, BLOCK_N)
    PAGE_SIZE: tl.constexpr = PAGE * PACKING
    last_page = tl.maximum(end - 1, 0) // PAGE
    if PREFETCH:
        page_ids = tl.load(page_table + tl.minimum(start // PAGE + lane // PAGE_SIZE, last_page))
    for block_start in tl.range(start * PACKING, end * PACKING, BLOCK_N, num_stages=NUM_STAGES):
        page = block_start // PAGE_SIZE + lane // PAGE_SIZE
        if not PREFETCH:
            page_ids = tl.load(page_table + (tl.minimum(page, last_page) if MASKED else page))
        first_slots = page_ids.to(tl.int64) * PAGE_SIZE
        if PREFETCH:
            next_page = (block_start + BLOCK_N) // PAGE_SIZE + lane // PAGE_SIZE
            page_ids = tl.load(page_table + tl.minimum(next_page, last_page))
        slots = first_slots + lane % PAGE_SIZE
        if PAGE_SIZE > BLOCK_N:
            slots += block_start - block_start // PAGE_SIZE * PAGE_SIZE
        valid = block_start + lane < end * PACKING
        # The rest of the last page may belong to another sequence, so its vectors are not read.
        vector_slots = tl.where(valid, slots, first_slots) if MASKED else slots
        key_block = _load_compacted(keys, vector_slots, slot_params, PACKING, DIM, queries.shape[1])
        logits = compute_scores(queries, key_block, scale, SOFTCAP) * scale
        if PACKING > 1:
            logits += tl.load(slot_params + 3 * slots + 2).to(tl.float32)[None, :]
        elif HAS_BIAS:
            logits += tl.load(slot_params + slots)[None, :]
        if MASKED:
            logits = tl.where(valid[None, :], logits, float("-inf"))
        value_block = _load_compacted(values, vector_slots, slot_params + 1, PACKING, DIM, queries.shape[1])
        state = accumulate_block(state, logits, 1.0, value_block)
    return state
