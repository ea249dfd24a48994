"""The Triton kernel that merges a tile of dense attention into the paged kernel's output, by log-sum-exp."""

import triton
import triton.language as tl

from kvcompact.kernels.cuda.common import get_channel_mask
from kvcompact.kernels.cuda.softmax import LOG2_E


@triton.jit(do_not_specialize=["output_lse", "first_row", "num_rows"])
def merge_tile(
    output: tl.tensor,
    output_lse: tl.tensor,
    tile_output: tl.tensor,
    tile_lse: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Merge rows `first_row` to `num_rows` into `output`. `tile_lse` is [query_heads, tokens], in base e."""
    row = first_row + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = row < num_rows
    old_lse = tl.load(output_lse + row, mask=valid, other=0.0)
    new_index = row % QUERY_HEADS * (num_rows // QUERY_HEADS) + row // QUERY_HEADS
    new_lse = tl.load(tile_lse + new_index, mask=valid, other=0.0) * LOG2_E
    max_lse = tl.maximum(old_lse, new_lse)
    new_weight = tl.exp2(new_lse - max_lse)
    total_weight = tl.exp2(old_lse - max_lse) + new_weight
    offsets = row[:, None] * DIM + tl.arange(0, BLOCK_D)[None, :]
    mask = get_channel_mask(valid, DIM, BLOCK_D)
    old = tl.load(output + offsets, mask=mask).to(tl.float32)
    new = tl.load(tile_output + offsets, mask=mask).to(tl.float32)
    tl.store(output + offsets, old + (new - old) * (new_weight / total_weight)[:, None], mask=mask)
    # Several threads read each element of `output_lse`, and one writes it.
    tl.debug_barrier()
    tl.store(output_lse + row, max_lse + tl.log2(total_weight), mask=valid)
