"""Reduce the oversized tool results and tool arguments of the newest step to their start and end."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from kvcompact.memory.harness import is_result
from kvcompact.memory.ledger import Action
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.messages import Message

MIN_TRUNCATED_TOKENS = 40


class TruncatedStep(NamedTuple):
    texts: dict[int, str]  # By message index.
    arguments: dict[int, list[str]]  # By message index, for each call of the message.
    saved_tokens: int


NO_TRUNCATION = TruncatedStep({}, {}, 0)


def format_marker_suffix(index: int) -> str:
    return f"; message {index + 1} has them"


def truncate_step(
    messages: Sequence[Message], start: int, actions: Sequence[Action], estimator: TokenEstimator, excess_tokens: float
) -> TruncatedStep:
    """Truncate the largest results, arguments and call texts of `messages[start:]` to save about `excess_tokens`."""
    indices = range(start, len(messages))
    text_sizes = {
        index: estimator.estimate_text(messages[index].text)
        for index in indices
        if is_result(messages, index) or (messages[index].role == "assistant" and index != indices[-1])
    }
    argument_sizes = [
        estimator.estimate_text(call.arguments) for index in indices for call in messages[index].tool_calls
    ]
    sizes = [*text_sizes.values(), *argument_sizes]
    max_tokens = _find_common_limit(sizes, sum(sizes) - excess_tokens)
    result_ids = {action.number - 1: action.result_id for action in actions if action.number > start}
    texts = {}
    for index in (index for index, size in text_sizes.items() if size > max_tokens):
        suffix = format_marker_suffix(index)
        texts[index] = estimator.truncate_text(messages[index].text, max_tokens, suffix)
        if (result_id := result_ids.get(index, "")) not in texts[index]:
            texts[index] = estimator.truncate_text(messages[index].text, max_tokens, f"{suffix}, with {result_id}")
    saved_tokens = sum(text_sizes[index] - estimator.estimate_text(text) for index, text in texts.items())
    arguments = {}
    for index in indices:
        originals = [call.arguments for call in messages[index].tool_calls]
        truncated = [
            _truncate_arguments(text, max_tokens, format_marker_suffix(index), estimator) for text in originals
        ]
        if truncated != originals:
            arguments[index] = truncated
            saved_tokens += sum(map(estimator.estimate_text, originals)) - sum(map(estimator.estimate_text, truncated))
    return TruncatedStep(texts, arguments, saved_tokens)


def _find_common_limit(sizes: Collection[int], total_tokens: float) -> int:
    """Return the largest limit at which `sizes` sum to at most `total_tokens`, or else `MIN_TRUNCATED_TOKENS`."""
    for rank, size in enumerate(sorted(sizes)):
        if size > (limit := total_tokens / (len(sizes) - rank)):
            return max(MIN_TRUNCATED_TOKENS, int(limit))
        total_tokens -= size
    return max(sizes, default=0)


def _truncate_arguments(arguments: str, max_tokens: int, marker_suffix: str, estimator: TokenEstimator) -> str:
    """Truncate the largest values of `arguments`. The result is a JSON object, because chat templates parse it."""
    if estimator.estimate_text(arguments) <= max_tokens:
        return arguments
    fields = {"arguments": arguments}
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict) and len(parsed) <= max(16, max_tokens // 8):
            json.dumps(parsed, ensure_ascii=False).encode()  # This raises for an unpaired surrogate.
            fields = parsed
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in fields.items()
    }
    sizes = {key: estimator.estimate_text(text) for key, text in texts.items()}
    value_tokens: float = max_tokens
    while True:
        limit = _find_common_limit(sizes.values(), value_tokens)
        replacements = {
            key: estimator.truncate_text(texts[key], limit, marker_suffix)
            for key, size in sizes.items()
            if size > limit
        }
        result = json.dumps(fields | replacements, ensure_ascii=False)
        # Keys and escape sequences add tokens to those of the values.
        if (num_tokens := estimator.estimate_text(result)) <= max_tokens or limit <= MIN_TRUNCATED_TOKENS:
            return result if replacements else arguments
        value_tokens *= 0.98 * max_tokens / num_tokens
