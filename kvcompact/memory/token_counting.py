"""Estimate the token counts of texts and messages with the model's tokenizer."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from kvcompact.memory.quoting import get_full_text
from kvcompact.messages import SYSTEM_ROLES, Json, Message, read_message

# The count of a longer text is extrapolated from a prefix of this length.
SAMPLE_CHARACTERS = 2**18
# A prompt whose estimate is within this multiple of the budget may fit, so it is counted exactly.
EXACT_COUNT_FACTOR = 1.5
MAX_CACHED_CHARACTERS = 2000
CACHE_SIZE = 2**14
# Returns the token count of a list of messages under the chat template.
CountMessages = Callable[[Sequence[Json]], int]


def join_required_text(messages: Sequence[Json]) -> str:
    """Return the text that compaction never shortens: the leading system messages, and a final user message."""
    texts = []
    for index, record in enumerate(messages):
        message = read_message(record, f"messages[{index}]")
        if message.role not in SYSTEM_ROLES:
            last_message = read_message(messages[-1], f"messages[{len(messages) - 1}]")
            if last_message.role == "user":
                texts.append(last_message.text)
            break
        texts.append(message.text)
    return "\n\n".join(texts)


def count_fixed_tokens(count_messages: CountMessages, system_prompt: str) -> int:
    """Return the token count of a prompt that has only `system_prompt` and an empty user message."""
    return count_messages([{"role": "system", "content": system_prompt}, {"role": "user", "content": ""}])


class TokenEstimator:
    def __init__(self, count_text: Callable[[str], int], count_messages: CountMessages) -> None:
        self._count_text = count_text
        self._count_cached_text = lru_cache(CACHE_SIZE)(count_text)
        user_message = {"role": "user", "content": "a"}
        reply = {"role": "assistant", "content": "a"}
        turn_tokens = count_messages([user_message, reply, user_message]) - count_messages([user_message])
        self.message_overhead = max(1, turn_tokens // 2 - 1)

    def estimate_text(self, text: str) -> int:
        if len(text) > SAMPLE_CHARACTERS:
            return self._count_text(text[:SAMPLE_CHARACTERS]) * len(text) // SAMPLE_CHARACTERS
        return (self._count_cached_text if len(text) < MAX_CACHED_CHARACTERS else self._count_text)(text)

    def estimate_message(self, message: Message) -> int:
        """The result is approximate: templates differ in their tool markup, and in whether they render reasoning."""
        markup_tokens = 16 * len(message.tool_calls) + (8 if message.role == "tool" else 0)
        text_tokens = self.estimate_text(message.name) + self.estimate_text(get_full_text(message))
        return self.message_overhead + markup_tokens + text_tokens

    def truncate_text(self, text: str, max_tokens: int, marker_suffix: str = "") -> str:
        """Reduce `text` to about `max_tokens` by replacing its middle with a marker that ends in `marker_suffix`."""
        retained_length = len(text)
        truncated_text = text
        while retained_length and (num_tokens := self.estimate_text(truncated_text)) > max_tokens:
            retained_length = min(retained_length - 1, int(retained_length * 0.95 * max(max_tokens, 0) / num_tokens))
            head_length = retained_length * 2 // 3
            tail_start = len(text) - (retained_length - head_length)
            marker = f"[… {len(text) - retained_length:,} characters left out{marker_suffix} …]"
            truncated_text = f"{text[:head_length]}\n{marker}\n{text[tail_start:]}"
        return truncated_text if len(truncated_text) < len(text) else text
