"""Triton kernels that copy slots: new tokens into pages, a span out of pages, and compacted slots into pages."""

import triton
import triton.language as tl

from kvcompact.kernels.cuda.common import (
    FIRST_TOKEN,
    PAGE,
    QUERY_LENGTH,
    RAW_COLUMNS,
    RAW_END,
    RAW_TABLE,
    REQUEST_FIELDS,
    get_channel_mask,
    get_table_row,
    load_field,
    load_rotated,
    load_slot_ids,
    load_vectors,
)

PATCH_FIELDS = tl.constexpr(3)
PATCH_ROWS = tl.constexpr(512)


@triton.jit(
    do_not_specialize=[
        "key_head_stride", "key_token_stride", "value_head_stride", "value_token_stride", "requests", "blocks",
        "first_head",
    ]
)  # fmt: skip
def store_kv(
    keys: tl.tensor,
    values: tl.tensor,
    new_keys: tl.tensor,
    key_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    new_values: tl.tensor,
    value_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    requests: tl.tensor,
    blocks: tl.tensor,
    first_head: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Program (block, head) stores up to PAGE tokens. `blocks` lists (request, first token) pairs.

    The strides are in units of DIM elements.
    """
    request = requests + tl.load(blocks + 2 * tl.program_id(0)) * REQUEST_FIELDS
    token = load_field(blocks + 2 * tl.program_id(0), 1) + tl.arange(0, PAGE)
    kv_head = tl.program_id(1).to(tl.int64)
    query_length = load_field(request, QUERY_LENGTH)
    valid = token < query_length
    channel = tl.arange(0, BLOCK_D)[None, :]
    page_table = get_table_row(request, first_head + kv_head, RAW_TABLE, RAW_COLUMNS)
    slots = load_slot_ids(page_table, load_field(request, RAW_END) - query_length + token, valid)
    row = (tl.load(request + FIRST_TOKEN) + token)[:, None]
    mask = get_channel_mask(valid, DIM, BLOCK_D)
    key = tl.load(new_keys + (kv_head * key_head_stride + row * key_token_stride) * DIM + channel, mask=mask)
    value = tl.load(new_values + (kv_head * value_head_stride + row * value_token_stride) * DIM + channel, mask=mask)
    tl.store(keys + slots[:, None] * DIM + channel, key, mask=mask)
    tl.store(values + slots[:, None] * DIM + channel, value, mask=mask)


@triton.jit(do_not_specialize=["table", "has_rope", "columns", "start", "num_tokens"])
def gather_span(
    span_keys: tl.tensor,
    span_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    has_rope: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    num_tokens: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Program (block, head) copies PAGE tokens out of the pool, and rotates their keys if `has_rope[head]`."""
    token = tl.program_id(0) * PAGE + tl.arange(0, PAGE)
    head = tl.program_id(1).to(tl.int64)
    valid = token < num_tokens
    source = load_slot_ids(table + head * columns, start + token, valid) * DIM
    if tl.load(has_rope + head):
        angles = tl.minimum(token, num_tokens - 1)[:, None] * PAIRS
        key = load_rotated(keys + source, cos + angles, sin + angles, DIM, PAIRS, BLOCK_D)
    else:
        key = load_vectors(keys + source, DIM, BLOCK_D).to(tl.float32)
    target = (head * num_tokens + token)[:, None] * DIM + tl.arange(0, BLOCK_D)[None, :]
    mask = get_channel_mask(valid, DIM, BLOCK_D)
    tl.store(span_keys + target, key, mask=mask)
    tl.store(span_values + target, load_vectors(values + source, DIM, BLOCK_D), mask=mask)


@triton.jit(do_not_specialize=["slots", "new_bias", "count"])
def scatter_span(
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    new_bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Each program writes PAGE compacted slots to the pool, rotating each key by its row of `cos` and `sin`."""
    index = tl.program_id(0).to(tl.int64) * PAGE + tl.arange(0, PAGE)
    valid = index < count
    index = tl.minimum(index, count - 1)
    slot = tl.load(slots + index)
    angles = index[:, None] * PAIRS
    key = load_rotated(new_keys + index * DIM, cos + angles, sin + angles, DIM, PAIRS, BLOCK_D)
    target = slot[:, None] * DIM + tl.arange(0, BLOCK_D)[None, :]
    mask = get_channel_mask(valid, DIM, BLOCK_D)
    tl.store(keys + target, key, mask=mask)
    tl.store(values + target, load_vectors(new_values + index * DIM, DIM, BLOCK_D), mask=mask)
    tl.store(bias + slot, tl.load(new_bias + index), mask=valid)


@triton.jit
def patch_columns(records: tl.tensor) -> None:
    """Program i writes one column of a page table.

    `records` has each column's address, row stride and row count, followed by the page ids of all columns.
    """
    record = records + tl.program_id(0) * PATCH_FIELDS
    column = tl.load(record).to(tl.pointer_type(tl.int32))
    row_stride = tl.load(record + 1)
    num_rows = load_field(record, 2)
    page_ids = records + tl.num_programs(0) * PATCH_FIELDS + tl.program_id(0) * num_rows
    for first_row in range(0, num_rows, PATCH_ROWS):
        rows = first_row + tl.arange(0, PATCH_ROWS)
        valid = rows < num_rows
        tl.store(column + rows * row_stride, tl.load(page_ids + rows, mask=valid).to(tl.int32), mask=valid)
