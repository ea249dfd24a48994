"""Triton kernels for exact attention over pages in pinned host memory, one staged tile at a time."""

import triton
import triton.language as tl

from kvcompact.kernels.cuda.common import PAGE, get_channel_mask, load_slot_ids, load_vectors
from kvcompact.kernels.cuda.softmax import INT8_STEP, attend_unmasked


@triton.jit
def load_host_slots(
    host: tl.tuple, slots: tl.tensor, valid: tl.tensor, dtype: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys and values of the `valid` `slots`. `host` is the pool's keys, values and int8 parameters."""
    host_keys, host_values, host_params = host
    offsets = slots[:, None] * DIM + tl.arange(0, BLOCK_D)[None, :]
    mask = get_channel_mask(valid, DIM, BLOCK_D)
    keys = tl.load(host_keys + offsets, mask=mask, other=0)
    values = tl.load(host_values + offsets, mask=mask, other=0)
    if host_keys.dtype.element_ty == tl.int8:
        key_step = tl.load(host_params + 3 * slots, mask=valid, other=0).to(tl.float32) * INT8_STEP
        value_step = tl.load(host_params + 3 * slots + 1, mask=valid, other=0).to(tl.float32) * INT8_STEP
        keys = keys.to(tl.float32) * key_step[:, None]
        values = values.to(tl.float32) * value_step[:, None]
    return keys.to(dtype), values.to(dtype)


@triton.jit(do_not_specialize=["table", "columns", "first_head", "first_slot", "num_slots"])
def stage_tile(
    staged_keys: tl.tensor,
    staged_values: tl.tensor,
    host_keys: tl.tensor,
    host_values: tl.tensor,
    host_params: tl.tensor,
    table: tl.tensor,
    columns: tl.tensor,
    first_head: tl.tensor,
    first_slot: tl.tensor,
    num_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Copy `num_slots` slots of each head, a multiple of BLOCK_N, to [KV_HEADS, num_slots, DIM]. Any grid works."""
    lane = tl.arange(0, BLOCK_N)
    valid = lane < BLOCK_N
    for first_row in range(tl.program_id(0) * BLOCK_N, KV_HEADS * num_slots, tl.num_programs(0) * BLOCK_N):
        page_ids = table + (first_head + first_row // num_slots) * columns
        slots = load_slot_ids(page_ids, first_slot + first_row % num_slots + lane, valid)
        keys, values = load_host_slots(
            (host_keys, host_values, host_params), slots, valid, staged_keys.dtype.element_ty, DIM, BLOCK_D
        )
        offsets = (first_row + lane)[:, None] * DIM + tl.arange(0, BLOCK_D)[None, :]
        tl.store(staged_keys + offsets, keys, mask=get_channel_mask(valid, DIM, BLOCK_D))
        tl.store(staged_values + offsets, values, mask=get_channel_mask(valid, DIM, BLOCK_D))


@triton.jit(do_not_specialize=["output_lse", "head_stride", "token_stride", "num_tokens", "num_slots"])
def attend_staged(
    output: tl.tensor,
    output_lse: tl.tensor,
    queries: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    num_tokens: tl.tensor,
    staged_keys: tl.tensor,
    staged_values: tl.tensor,
    identity_table: tl.tensor,
    num_slots: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """Program (query block, KV head) continues the softmax in `output` and `output_lse` over a staged tile."""
    kv_head = tl.program_id(1)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = row < num_tokens * GROUP
    row = tl.minimum(row, num_tokens * GROUP - 1).to(tl.int64)
    query_head = kv_head * GROUP + row % GROUP
    query_block = load_vectors(queries + (query_head * head_stride + row // GROUP * token_stride) * DIM, DIM, BLOCK_D)
    index = row // GROUP * (KV_HEADS * GROUP) + query_head
    state = (
        load_vectors(output + index * DIM, DIM, BLOCK_D).to(tl.float32),
        tl.load(output_lse + index),
        tl.full((BLOCK_M,), 1.0, tl.float32),
    )
    accumulator, row_max, row_sum = attend_unmasked(
        state, query_block.to(staged_keys.dtype.element_ty), staged_keys, staged_values,
        identity_table + kv_head * (num_slots // PAGE), 0, num_slots, scale, SOFTCAP, DIM, BLOCK_N, PREFETCH,
    )  # fmt: skip
    # Several threads read each element of `output_lse`, and one writes it.
    tl.debug_barrier()
    target = output + index[:, None] * DIM + tl.arange(0, BLOCK_D)[None, :]
    tl.store(target, accumulator * (1 / row_sum)[:, None], mask=get_channel_mask(valid, DIM, BLOCK_D))
    tl.store(output_lse + index, row_max + tl.log2(row_sum), mask=valid)
