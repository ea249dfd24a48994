"""Finds the system prompt and the tools in a prompt that vLLM has already rendered and tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvcompact.tokenization.chat import ChatTokenizer, get_common_prefix_length


@dataclass(frozen=True)
class UserHeader:
    """The tokens that the chat template writes directly before the first user message."""

    token_ids: tuple[int, ...] = ()
    # The header's final whitespace token is optional, because it merges with a message that starts with whitespace.
    whitespace_id: int | None = None

    @classmethod
    def from_tokenizer(cls, tokenizer: ChatTokenizer) -> Self:
        """Take the longest suffix that the prefixes of conversations with different system prompts have in common."""
        user_message = {"role": "user", "content": "Hello"}
        conversations = [[user_message], *([{"role": "system", "content": text}, user_message] for text in "a1")]
        prompts = map(tokenizer.encode_messages, conversations)
        first, *others = (prompt.token_ids[: prompt.prefix_length][::-1] for prompt in prompts)
        token_ids = first[: min(get_common_prefix_length(first, other) for other in others)][::-1]
        if token_ids and tokenizer.tokenizer.decode(token_ids[-1:]).isspace():
            return cls(tuple(token_ids[:-1]), token_ids[-1])
        return cls(tuple(token_ids))

    def find_prefix_length(self, prompt_ids: Sequence[int]) -> int:
        """Return the number of tokens before the first user message, or 0 if `prompt_ids` has none."""
        if not 0 < len(self.token_ids) < len(prompt_ids):
            return 0
        is_match = (sliding_window_view(np.asarray(prompt_ids[:-1]), len(self.token_ids)) == self.token_ids).all(1)
        if not is_match.any():
            return 0
        end = int(is_match.argmax()) + len(self.token_ids)
        return end + int(prompt_ids[end] == self.whitespace_id)
