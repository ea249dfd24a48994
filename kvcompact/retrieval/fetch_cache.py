"""A device cache of recently fetched tokens, which saves the Triton retrieval kernel reads from host memory."""

import itertools

import torch
from torch import Tensor

from kvcompact.config.offload import SKETCH_BLOCKS_PER_CACHE_ENTRY
from kvcompact.settings import PAGE_SLOTS

NO_SLOT = -1
# Stamps start at 0, which must be older than the step before the first.
FIRST_STEP = 2


class FetchCache:
    """Entries belong to sketch blocks, so a request's share is proportional to its offloaded length.

    `kernels.cuda.fetch_cache` defines how tokens map to entries, and the protocol of the stamps.
    """

    def __init__(
        self, num_sketch_blocks: int, num_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = -(-num_sketch_blocks // SKETCH_BLOCKS_PER_CACHE_ENTRY), num_heads
        self.vectors = torch.empty(*shape, 2, head_dim, dtype=dtype, device=device)  # A key and a value.
        self.slots = torch.full(shape, NO_SLOT, device=device)  # The slot of the host pool that each entry copies.
        self.stamps = torch.zeros_like(self.slots)
        self.step_counter = itertools.count(FIRST_STEP)

    def invalidate_pages(self, sorted_page_ids: Tensor) -> None:
        """Drop the tokens of the host pages `sorted_page_ids`, of which there is at least one."""
        cached_page_ids = self.slots // PAGE_SLOTS
        indices = torch.searchsorted(sorted_page_ids, cached_page_ids).clamp_max(len(sorted_page_ids) - 1)
        self.slots.masked_fill_(sorted_page_ids[indices] == cached_page_ids, NO_SLOT)
