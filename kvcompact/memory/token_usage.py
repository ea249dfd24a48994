"""Token accounting for a memory policy. Its cost is the tokens that a server with a prefix cache prefills."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count
from operator import attrgetter, is_not, ne
from typing import NamedTuple

from kvcompact.memory.quoting import get_full_text
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.messages import Json, Message

_get_rendered_fields = attrgetter("role", "text", "name", "tool_calls", "tool_call_id")


class QueryCost(NamedTuple):
    """The prefill counts are None if the previous prompt was unknown, or if the log predates them."""

    raw_tokens: int
    sent_tokens: int
    spent_tokens: int
    prefilled_tokens: int | None = None
    full_prefilled_tokens: int | None = None  # What the uncompacted conversation would have prefilled.


@dataclass(frozen=True)
class TokenUsage:
    queries: int
    unmeasured_queries: int  # These have no prefill counts, and save nothing.
    prefilled_tokens: int
    full_prefilled_tokens: int
    omitted_tokens: int  # Tokens left out of the prompts, whether or not they would have been cached.
    spent_tokens: int  # Input and output tokens of the summariser.
    break_even_query: int | None  # The first query from which the cumulative saving stays above the cumulative cost.

    @property
    def saved_tokens(self) -> int:
        """Negative if the policy prefilled more than the uncompacted conversation would have."""
        return self.full_prefilled_tokens - self.prefilled_tokens

    @property
    def net_tokens(self) -> int:
        return self.saved_tokens - self.spent_tokens

    @classmethod
    def from_queries(cls, queries: Sequence[QueryCost]) -> "TokenUsage":
        return cls(
            len(queries),
            sum(query.prefilled_tokens is None for query in queries),
            sum(query.prefilled_tokens or 0 for query in queries),
            sum(query.full_prefilled_tokens or 0 for query in queries),
            sum(query.raw_tokens - query.sent_tokens for query in queries),
            sum(query.spent_tokens for query in queries),
            find_break_even_step(
                (query.full_prefilled_tokens or 0) - (query.prefilled_tokens or 0) - query.spent_tokens
                for query in queries
            ),
        )


class CountedPrompt(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Json]
    num_tokens: int


class PrefillCounter:
    """Counts the tokens of a conversation's prompts that are not a prefix of the previous prompt and its reply."""

    def __init__(self, estimator: TokenEstimator) -> None:
        self._estimator = estimator
        self.previous_prompts: tuple[CountedPrompt, CountedPrompt] | None = None

    def count_prefill(self, sent_prompt: CountedPrompt, full_prompt: CountedPrompt) -> tuple[int, int]:
        """Return the tokens to prefill for `sent_prompt`, and for the uncompacted conversation `full_prompt`."""
        previous_prompts = self.previous_prompts
        self.previous_prompts = sent_prompt, full_prompt
        if not previous_prompts:
            return sent_prompt.num_tokens, full_prompt.num_tokens
        previous_sent, previous_full = previous_prompts
        reply_index = len(previous_full.messages)
        reply = [
            message for message in full_prompt.messages[reply_index : reply_index + 1] if message.role == "assistant"
        ]
        return (
            self._count_uncached_tokens(sent_prompt, previous_sent, reply),
            self._count_uncached_tokens(full_prompt, previous_full, reply),
        )

    def _count_uncached_tokens(self, prompt: CountedPrompt, previous: CountedPrompt, reply: list[Message]) -> int:
        """Only the messages from the first changed one are tokenised, so the result is an estimate."""
        if prompt.tools != previous.tools:
            return prompt.num_tokens
        messages = prompt.messages
        cached_messages = [*previous.messages, *reply]
        changed_indices = (
            index
            for index in compress(count(), map(is_not, messages, cached_messages))
            if _get_rendered_fields(messages[index]) != _get_rendered_fields(cached_messages[index])
        )
        start = next(changed_indices, min(len(messages), len(cached_messages)))
        if start == len(messages):
            return 0
        num_tokens = prompt.num_tokens
        if start:
            num_tokens = self._estimator.message_overhead + sum(map(self._estimator.estimate_message, messages[start:]))
        if start < len(cached_messages) and messages[start].role == cached_messages[start].role:
            text, cached_text = get_full_text(messages[start]), get_full_text(cached_messages[start])
            common_length = next(compress(count(), map(ne, text, cached_text)), len(cached_text))
            num_tokens -= self._estimator.estimate_text(text[:common_length])
        return max(0, min(num_tokens, prompt.num_tokens))


def find_break_even_step(gains: Iterable[float]) -> int | None:
    """Return the 1-based step from which the cumulative sum of `gains` stays positive, or None."""
    totals = list(accumulate(gains))
    last_deficit_step = max((step for step, total in enumerate(totals, 1) if total <= 0), default=0)
    return last_deficit_step + 1 if last_deficit_step < len(totals) else None
