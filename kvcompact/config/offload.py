"""The settings of `--kv offload`, which moves old KV to host memory and keeps a sketch of it on the device."""

from dataclasses import dataclass

from kvcompact.settings import PAGE_SLOTS

# Tokens are offloaded and sketched in blocks of this size.
SKETCH_BLOCK_TOKENS = 128
PAGES_PER_SKETCH_BLOCK = SKETCH_BLOCK_TOKENS // PAGE_SLOTS
# On CUDA, each head caches one fetched token on the device for this many sketch blocks.
SKETCH_BLOCKS_PER_CACHE_ENTRY = 2
DEFAULT_OFFLOAD_WINDOW = 128
# Up to this length, attention over the full cache is about as fast as retrieval, so nothing leaves the device.
MAX_RESIDENT_LENGTH = 2048
DEFAULT_FETCH_THRESHOLD = 1 / 512
# A KV head fetches the union of its query heads' selections. With fewer query heads than this, the default threshold is
# lowered in proportion, so that a KV head fetches about as many tokens.
THRESHOLD_GROUP_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    """Every field changes the KV of generated tokens, so all of them are in the key of saved blocks."""

    raw_window_size: int  # The minimum number of newest tokens that stay on the device.
    max_resident_length: int  # A request of at most this many tokens stays on the device whole.
    fetch_threshold: float  # A token is fetched if the upper bound of its attention weight exceeds this.
    code_bits: int  # The size of one key's code, a multiple of 8.
    int8: bool  # Whether the host copy is quantized.
    sparse_prefill: bool  # Whether prompt tokens use retrieval too, instead of exact attention.

    def is_resident(self, num_computed_tokens: int, num_tokens: int) -> bool:
        """Return whether a request of `num_tokens` tokens stays on the device whole, including its next token."""
        return max(num_tokens, num_computed_tokens + 1) <= self.max_resident_length

    def get_offloaded_length(self, num_computed_tokens: int, num_tokens: int) -> int:
        """Return how many of `num_computed_tokens` are only in host memory, for a request of `num_tokens` tokens."""
        if self.is_resident(num_computed_tokens, num_tokens):
            return 0
        return max(0, num_computed_tokens - self.raw_window_size) // SKETCH_BLOCK_TOKENS * SKETCH_BLOCK_TOKENS

    def get_max_resident_tokens(self, max_chunk_tokens: int) -> int:
        """Return the most tokens that one request holds on the device, with prefill chunks of `max_chunk_tokens`."""
        return max(self.max_resident_length, self.raw_window_size + SKETCH_BLOCK_TOKENS + max_chunk_tokens)

    def get_sketch_block_bytes(self, head_dim: int) -> int:
        """Return one head's bytes for one block: a code and a scale per key, two int8 means, three float32 factors."""
        return SKETCH_BLOCK_TOKENS * (self.code_bits // 8 + 1) + 2 * head_dim + 3 * 4
