"""Splits a conversation into turns with token counts, and generates synthetic conversations."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from kvcompact.errors import InputError
from kvcompact.evals.filler import generate_filler_text
from kvcompact.evals.tasks.needle_values import sample_names, sample_values
from kvcompact.evals.tasks.needles import NEEDLE_TEMPLATES
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.messages import SYSTEM_ROLES, Json, read_messages
from kvcompact.serving.prompt_renderer import PromptRenderer

# The range of a generated message's length in characters, by role.
MESSAGE_LENGTH_RANGES = {"user": (100, 700), "assistant": (500, 1700)}
# The probability that a generated user message ends with a needle statement.
FACT_PROBABILITY = 0.3
# An upper bound for generated prose.
MAX_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class ProfileTranscript:
    messages: Sequence[Json]
    tools: Sequence[Json]
    turn_token_counts: dict[int, int]  # Maps the number of messages before each reply to their token count.
    num_prefix_tokens: int  # The tokens of the system messages and the tool definitions.

    @classmethod
    def from_messages(
        cls, messages: Sequence[Json], tools: Sequence[Json], renderer: PromptRenderer, max_tokens: int | None = None
    ) -> "ProfileTranscript":
        """Find the turns whose prompts have at most `max_tokens` tokens.

        Only the last turn is rendered with the chat template. The others are estimated, so the cost is linear.
        """
        parsed_messages = read_messages(messages)
        roles = [*(message.role for message in parsed_messages), "assistant"]
        num_system_messages = next(index for index, role in enumerate(roles) if role not in SYSTEM_ROLES)
        reply_indices = [
            index
            for index in range(num_system_messages + 1, len(roles))
            if roles[index] == "assistant" and roles[index - 1] != "assistant"
        ]
        if not reply_indices:
            raise InputError("the transcript has no message to reply to")
        prefix_messages = [*messages[:num_system_messages], {"role": "user", "content": ""}]
        num_prefix_tokens = renderer.count_prompt(prefix_messages, tools)
        estimator = TokenEstimator(renderer.count_text, lambda prompt: renderer.count_prompt(prompt, ()))
        cumulative_estimates = [0] * (num_system_messages + 1)
        cumulative_estimates += accumulate(map(estimator.estimate_message, parsed_messages[num_system_messages:]))
        last_turn_tokens = renderer.count_prompt(messages[: reply_indices[-1]], tools)
        base_tokens = max(0, num_prefix_tokens - estimator.message_overhead)
        scale = (last_turn_tokens - base_tokens) / cumulative_estimates[reply_indices[-1]]
        token_counts = {index: base_tokens + round(cumulative_estimates[index] * scale) for index in reply_indices}
        if max_tokens:
            first_turn_tokens = token_counts[reply_indices[0]]
            token_counts = {index: count for index, count in token_counts.items() if count <= max_tokens}
            if not token_counts:
                raise InputError(
                    f"the transcript's first turn has {first_turn_tokens:,} tokens, more than --tokens {max_tokens}"
                )
        return cls(messages, tools, token_counts, num_prefix_tokens)

    @property
    def num_tokens(self) -> int:
        return max(self.turn_token_counts.values())


def generate_conversation(renderer: PromptRenderer, num_tokens: int, seed: int, system_tokens: int = 0) -> list[Json]:
    """Return filler messages with occasional facts, ending with the user message that reaches `num_tokens`."""
    rng = random.Random(seed)
    empty_message = {"role": "user", "content": ""}
    template_tokens = renderer.count_prompt([empty_message], ())
    messages = [_generate_system_message(renderer, system_tokens, rng)] if system_tokens else []
    messages.append(_generate_message("user", num_tokens - system_tokens, rng))
    remaining_tokens = num_tokens - renderer.count_prompt(messages, ())
    while remaining_tokens > 0:
        messages.append(_generate_message("assistant", remaining_tokens * 2 // 3, rng))
        messages.append(_generate_message("user", remaining_tokens // 3, rng))
        remaining_tokens -= renderer.count_prompt([empty_message, *messages[-2:]], ()) - template_tokens
    return messages


def _generate_system_message(renderer: PromptRenderer, num_tokens: int, rng: random.Random) -> Json:
    text = generate_filler_text(rng, MAX_CHARACTERS_PER_TOKEN * num_tokens)
    length = bisect_left(range(len(text)), num_tokens, key=lambda end: renderer.count_text(text[:end]))
    return {"role": "system", "content": text[:length]}


def _generate_message(role: str, max_tokens: int, rng: random.Random) -> Json:
    num_characters = min(rng.randint(*MESSAGE_LENGTH_RANGES[role]), max(40, 3 * max_tokens))
    text = generate_filler_text(rng, num_characters)[:num_characters].rpartition(" ")[0] + "."
    if role == "user" and rng.random() < FACT_PROBABILITY:
        kind = rng.choice(list(NEEDLE_TEMPLATES))
        prefix, suffix, _ = rng.choice(NEEDLE_TEMPLATES[kind])
        text += f" {prefix.format(*sample_names(1, rng))} {sample_values(kind, 1, rng)[0]}{suffix}"
    return {"role": role, "content": text}
