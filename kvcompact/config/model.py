"""The layer groups and sizes of a model's KV cache."""

from dataclasses import dataclass
from math import ceil, prod

from kvcompact.settings import PAGE_SLOTS

# Recurrent states are stored in float32, whatever the dtype of the keys and values.
STATE_ITEMSIZE = 4


@dataclass(frozen=True)
class ModelConfig:
    """`global_layers` and `sliding_layers` list only the layers that store keys and values.

    `num_kv_heads` and `head_dim` are those of the global layers.
    """

    num_query_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    global_layers: tuple[int, ...]
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int = 0
    num_sliding_kv_heads: int = 0
    sliding_heads_per_page: int = 1  # Above 1 if the sliding layers have a smaller head_dim.
    kv_sharing_layers: tuple[tuple[int, int], ...] = ()  # Pairs of a layer and the layer whose KV it reads.
    recurrent_layers: tuple[int, ...] = ()
    state_shapes: tuple[tuple[int, ...], ...] = ()  # The convolution state and the recurrent state of one layer.
    itemsize: int = 2  # The size in bytes of one element of a key or a value.

    def get_kv_source_layer(self, layer_index: int) -> int:
        """Return the index of the layer whose keys and values layer `layer_index` attends to."""
        return dict(self.kv_sharing_layers).get(layer_index, layer_index)

    @property
    def num_global_heads(self) -> int:
        return len(self.global_layers) * self.num_kv_heads

    @property
    def num_sliding_heads(self) -> int:
        """The number of rows in the sliding layers' page table. Heads that share a page count as one row."""
        return ceil(len(self.sliding_layers) * self.num_sliding_kv_heads / self.sliding_heads_per_page)

    @property
    def num_cache_heads(self) -> int:
        return self.num_global_heads + self.num_sliding_heads

    @property
    def state_sizes(self) -> list[int]:
        return [prod(shape) for shape in self.state_shapes]

    @property
    def num_state_pages(self) -> int:
        """The number of pages that store one request's recurrent state."""
        layer_bytes = STATE_ITEMSIZE * sum(self.state_sizes)
        return len(self.recurrent_layers) * ceil(layer_bytes / (PAGE_SLOTS * self.slot_bytes))

    @property
    def slot_bytes(self) -> int:
        return 2 * self.head_dim * self.itemsize

    def get_window_start(self, position: int) -> int:
        """Return the first position that the token at `position` attends to in a sliding layer."""
        return max(0, position - max(0, self.sliding_window - 1))

    def get_uncompacted_slots(self, num_tokens: int) -> int:
        """Return the number of slots, over all heads, in an uncompacted cache of `num_tokens` tokens."""
        return self.num_global_heads * num_tokens + self.num_sliding_heads * min(num_tokens, self.sliding_window)

    def get_uncompacted_bytes(self, num_tokens: int) -> int:
        """Return the size of an uncompacted cache and any recurrent state. `num_tokens` is not rounded to pages."""
        return (self.get_uncompacted_slots(num_tokens) + self.num_state_pages * PAGE_SLOTS) * self.slot_bytes

    @property
    def is_all_global(self) -> bool:
        return not (self.sliding_layers or self.recurrent_layers or self.kv_sharing_layers)

    @property
    def compaction_unsupported_reason(self) -> str:
        """The reason why this model's KV cannot be compacted, or an empty string if it can be."""
        if self.global_layers:
            return ""
        return (
            f"every layer has a sliding window of {self.sliding_window} tokens, so its cache is already bounded "
            "and there is nothing to compact"
        )
