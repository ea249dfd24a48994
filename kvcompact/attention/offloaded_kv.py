"""The tensors that attention over an offloaded segment reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from kvcompact.kernels.int8 import dequantize_cells
from kvcompact.retrieval.fetch_cache import FetchCache
from kvcompact.retrieval.sketch import SketchTensors

if TYPE_CHECKING:
    from kvcompact.attention.kv_tensors import KVCacheTensors


@dataclass
class OffloadedKV:
    # The pages in host memory, as tensors that the device can address. Their format is "none", or "int8" with one slot
    # per cell.
    host_tensors: "KVCacheTensors"
    sketches: SketchTensors
    fetch_threshold: float
    # An int64 scalar on the device, to which retrieval adds the tokens that it selects for each query and KV head.
    num_fetched_tokens: Tensor
    fetch_cache: FetchCache | None = None  # Only the Triton backend uses it.

    def read_pages(self, page_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of `page_ids`, [heads, columns], as [heads, columns * PAGE_SLOTS, head_dim]."""
        flat_ids = page_ids.flatten()
        keys, values, *params = (
            pool.index_select(0, flat_ids).view(len(page_ids), -1, *pool.shape[2:])
            for pool in self.host_tensors.get_tensors().values()
        )
        if params:
            keys, values, _ = dequantize_cells(keys, values, params=params[0])
        return keys, values
