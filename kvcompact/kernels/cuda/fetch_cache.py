"""Device code that reads host slots through `retrieval.fetch_cache.FetchCache`.

An entry's stamp is `2 * step` for the last step that read it, or `2 * step + 1` if that step may have written it. Each
access raises the stamp with one atomic maximum, whose old value decides what the access may do:

- A hit reads the entry unless the stamp was this step's write stamp.
- A miss writes the entry only if no access of this step or the previous one had stamped it.

So no entry is both read and written in one launch, at most one access writes it, and tokens in use are not evicted.
"""

import triton
import triton.language as tl

from kvcompact.config.offload import SKETCH_BLOCKS_PER_CACHE_ENTRY
from kvcompact.kernels.cuda.common import get_channel_mask
from kvcompact.kernels.cuda.host_pages import load_host_slots

BLOCKS_PER_ENTRY = tl.constexpr(SKETCH_BLOCKS_PER_CACHE_ENTRY)


@triton.jit
def get_entry_rows(tokens: tl.tensor, sketch_ids: tl.tensor, num_blocks: tl.tensor) -> tl.tensor:
    """Map `tokens` to the cache rows of a segment. Adjacent tokens, often fetched together, get different rows."""
    blocks = tokens % tl.cdiv(num_blocks, BLOCKS_PER_ENTRY) * BLOCKS_PER_ENTRY
    return tl.load(sketch_ids + blocks).to(tl.int64) // BLOCKS_PER_ENTRY


@triton.jit
def load_cached_slots(
    cache: tl.tuple,
    entries: tl.tensor,
    step: tl.tensor,
    host: tl.tuple,
    slots: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys and values of the `valid` host `slots`. `cache` is the vectors, the slots and the stamps."""
    vectors, cached_slots, stamps = cache
    is_match = tl.load(cached_slots + entries) == slots
    write_stamp = 2 * step + 1
    is_stale = tl.load(stamps + entries) < 2 * (step - 1)
    new_stamps = tl.where(is_match, 2 * step, tl.where(is_stale, write_stamp, 0))
    old_stamps = tl.atomic_max(stamps + entries, new_stamps, mask=valid, sem="relaxed")
    is_hit = valid & is_match & (old_stamps != write_stamp)
    is_writer = valid & ~is_match & (old_stamps < 2 * (step - 1))

    keys, values = load_host_slots(host, slots, valid & ~is_hit, vectors.dtype.element_ty, DIM, BLOCK_D)
    key_pointers = vectors + entries[:, None] * (2 * DIM) + tl.arange(0, BLOCK_D)[None, :]
    hit_mask = get_channel_mask(is_hit, DIM, BLOCK_D)
    keys = tl.where(hit_mask, tl.load(key_pointers, mask=hit_mask), keys)
    values = tl.where(hit_mask, tl.load(key_pointers + DIM, mask=hit_mask), values)
    # Several threads read each element of `cached_slots`, and one writes it.
    tl.debug_barrier()
    tl.store(key_pointers, keys, mask=get_channel_mask(is_writer, DIM, BLOCK_D))
    tl.store(key_pointers + DIM, values, mask=get_channel_mask(is_writer, DIM, BLOCK_D))
    tl.store(cached_slots + entries, slots, mask=is_writer)
    return keys, values
