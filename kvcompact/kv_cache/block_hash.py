"""Hashes each KV block of a request together with everything that its contents depend on."""

import hashlib
import time
from array import array
from functools import cached_property
from typing import Literal

from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.settings import PAGE_SLOTS

# Two requests with different system prompts belong to one conversation if this many tokens after the prefix are equal.
CONVERSATION_ID_TOKENS = 256

PageKind = Literal["raw", "sliding", "state"]


def is_raw_page_hash(block_hash: str) -> bool:
    return block_hash.removeprefix("prefix-").startswith("raw-")


class BlockHasher:
    """A hash chain over `token_ids`, which may grow. `root` identifies the model, the settings and the cache salt."""

    def __init__(self, root: bytes, token_ids: list[int], num_prefix_tokens: int, owner: str | None = "") -> None:
        self.owner = owner  # The id that owns the saved blocks. With None, no block is saved.
        self.request_time = time.time()
        self._token_ids = token_ids
        self._num_prefix_tokens = num_prefix_tokens
        self._num_prompt_tokens = len(token_ids)
        self._page_digests = [hashlib.sha256(root).digest()]  # Entry i covers the first i pages.

    def hash_page_column(self, column: int, kind: PageKind) -> str:
        """Return the hash of the block that holds page number `column` of every head of one page table."""
        return self._format_hash((column + 1) * PAGE_SLOTS, kind)

    def hash_compacted_block(self, end: int) -> str:
        """Return the hash of the block of the compacted segment that ends at token `end`."""
        return self._format_hash(end, "compacted")

    def hash_sketch_block(self, index: int) -> str:
        return self._format_hash((index + 1) * SKETCH_BLOCK_TOKENS, "sketch")

    def hash_raw_tail(self, num_tokens: int) -> str:
        """Return the hash of the whole raw segment of a dense cache of `num_tokens` tokens."""
        return self._format_hash(num_tokens, "tail")

    def get_file_name(self, block_hash: str) -> str:
        """Return the block's name in the disk cache. Prefix blocks share a directory, as conversations share them."""
        return f"{'prefixes/all' if block_hash.startswith('prefix') else self._directory_name}/{block_hash}"

    @cached_property
    def _directory_name(self) -> str:
        """The hash of the conversation's first tokens, and below it the hash of the prefix."""
        id_end = min(self._num_prefix_tokens + CONVERSATION_ID_TOKENS, self._num_prompt_tokens)
        conversation_id = self._hash_tokens(self._page_digests[0], self._num_prefix_tokens, id_end, 0)
        prefix_id = self._get_digest(min(self._num_prefix_tokens, self._num_prompt_tokens))
        return f"{conversation_id[:8].hex()}/{prefix_id[:8].hex()}"

    def _format_hash(self, end: int, kind: str) -> str:
        return f"{'prefix-' * (end <= self._num_prefix_tokens)}{kind}-{self._get_digest(end)[:20].hex()}"

    def _get_digest(self, end: int) -> bytes:
        num_full_pages = end // PAGE_SLOTS
        for page_index in range(len(self._page_digests) - 1, num_full_pages):
            self._page_digests.append(self._hash_page(page_index, (page_index + 1) * PAGE_SLOTS))
        return self._hash_page(num_full_pages, end) if end % PAGE_SLOTS else self._page_digests[num_full_pages]

    def _hash_page(self, page_index: int, end: int) -> bytes:
        # The prefix length determines where spans start, which affects only the tokens after the prefix.
        prefix_end = min(self._num_prefix_tokens, end)
        return self._hash_tokens(self._page_digests[page_index], page_index * PAGE_SLOTS, end, prefix_end)

    def _hash_tokens(self, parent_digest: bytes, start: int, end: int, prefix_end: int) -> bytes:
        return hashlib.sha256(parent_digest + array("q", [prefix_end, *self._token_ids[start:end]]).tobytes()).digest()
