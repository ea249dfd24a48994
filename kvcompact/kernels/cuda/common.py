"""Device code that the Triton kernels share: the metadata layout, slot addressing and rotation."""

import triton
import triton.language as tl

from kvcompact.settings import PAGE_SLOTS

PAGE = tl.constexpr(PAGE_SLOTS)
# The softmax loops rely on fused multiply-add, which Triton 3.10 no longer enables by default.
COMPILER_OPTIONS = {"enable_fp_fusion": True}

# A batch has one row of int64 fields per request. Page tables are referenced by device address, so that a table is
# uploaded once for as long as it is unchanged.
FIRST_TOKEN = tl.constexpr(0)  # index in the batch of the request's first new token
QUERY_LENGTH = tl.constexpr(1)
RAW_TABLE = tl.constexpr(2)
RAW_COLUMNS = tl.constexpr(3)
RAW_START = tl.constexpr(4)
RAW_END = tl.constexpr(5)
PREFIX_LENGTH = tl.constexpr(6)
COMPACTED_TABLE = tl.constexpr(7)
COMPACTED_COLUMNS = tl.constexpr(8)  # 0 with no compacted segment
COMPACTED_LENGTHS = tl.constexpr(9)  # address of int32 [heads]
QUERY_ROTATION = tl.constexpr(10)  # address of float32 [2, pairs]: the cosines and sines applied to queries
REQUEST_FIELDS = tl.constexpr(11)

# An attention launch has one row of int64 fields per program. See `attention.cuda.launch_schedule`.
REQUEST_INDEX = tl.constexpr(0)
FIRST_ROW = tl.constexpr(1)  # first row of the query block; row r is token r // GROUP, query head r % GROUP
EXTRA_PROGRAMS = tl.constexpr(2)  # programs that the query block has beyond one per KV head
FIRST_PARTIAL = tl.constexpr(3)  # index of the query block's first partial result
PROGRAM_RANK = tl.constexpr(4)  # index among the query block's programs
PROGRAM_FIELDS = tl.constexpr(5)


@triton.jit
def load_field(row: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(row + field).to(tl.int32)


@triton.jit
def get_table_row(request: tl.tensor, head: tl.tensor, table: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    return tl.load(request + table).to(tl.pointer_type(tl.int32)) + head * tl.load(request + columns)


@triton.jit
def load_slot_ids(page_ids: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Return the pool slots at `index` along the page table row `page_ids`."""
    # At 128 channels, slot 2**24 already overflows an int32 offset.
    return tl.load(page_ids + index // PAGE, mask=valid, other=0).to(tl.int64) * PAGE + index % PAGE


@triton.jit
def get_channel_mask(valid: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """Return a [rows, BLOCK_D] mask of the first DIM channels of the `valid` rows."""
    return valid[:, None] & (tl.arange(0, BLOCK_D) < DIM)[None, :]


@triton.jit
def load_vectors(vectors: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """Load DIM channels at each pointer of `vectors`, zero-padded to BLOCK_D. Every pointer must be valid."""
    channel = tl.arange(0, BLOCK_D)[None, :]
    if DIM == BLOCK_D:
        block = tl.load(vectors[:, None] + channel)
    else:
        block = tl.load(vectors[:, None] + channel, mask=channel < DIM, other=0)
    return block


@triton.jit
def load_rotated(
    vectors: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Load `vectors` and rotate them in float32. `cos` and `sin` are one pointer, or a [rows, 1] block of them."""
    block = load_vectors(vectors, DIM, BLOCK_D).to(tl.float32)
    if PAIRS > 0:
        channel = tl.arange(0, BLOCK_D)[None, :]
        is_rotary = channel < 2 * PAIRS
        partner = tl.load(vectors[:, None] + (channel + PAIRS) % (2 * PAIRS), mask=is_rotary, other=0.0)
        signed_sin = tl.load(sin + channel % PAIRS, mask=is_rotary, other=0.0) * tl.where(channel < PAIRS, -1.0, 1.0)
        block = block * tl.load(cos + channel % PAIRS, mask=is_rotary, other=1.0) + partner.to(tl.float32) * signed_sin
    return block
