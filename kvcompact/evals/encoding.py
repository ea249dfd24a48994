"""Tokenizes a context and its questions, as one user message or as a conversation compacted by a memory policy."""

import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING

from kvcompact.evals.fidelity import RecordedOutput
from kvcompact.inputs import EvalExample
from kvcompact.memory.turns import ACKNOWLEDGEMENT
from kvcompact.messages import Json
from kvcompact.text.words import split_text
from kvcompact.tokenization.chat import ChatTokenizer, get_common_prefix_length
from kvcompact.tokenization.prompt import Prompt

if TYPE_CHECKING:
    from kvcompact.memory.memory import Memory

DEFAULT_MAX_NEW_TOKENS = 64
TARGET_MESSAGE_CHARACTERS = 500


@dataclass(frozen=True)
class EncodedQuestion:
    context: Prompt  # The tokens before the question.
    question_token_ids: list[int]  # Includes the generation prompt and the answer prefix.
    answer_token_ids: list[int]
    max_new_tokens: int
    memory_s: float = 0  # Seconds that the memory policy took to build the prompt.
    spent_tokens: int = 0  # Model input and output tokens that the memory policy used.
    reference: RecordedOutput | None = None  # The full cache's output, along which fidelity is measured.


def encode_questions(
    tokenizer: ChatTokenizer, examples: Sequence[EvalExample], is_conversation: bool = False
) -> list[EncodedQuestion]:
    """Encode `examples`, which must all have the same context.

    With `is_conversation`, each question follows the earlier ones and their reference answers, as a new turn.
    """
    context = tokenizer.encode_context(examples[0].context)
    encoded_questions = []
    history_ids: list[int] = []
    for example in examples:
        preceding_text, question = (
            ("", example.question.strip()) if history_ids else (example.context, example.question)
        )
        question_ids = history_ids + tokenizer.encode_question(preceding_text, question, example.answer_prefix)
        answer_ids = _encode_answer(tokenizer, example)
        encoded_questions.append(
            EncodedQuestion(context, question_ids, answer_ids, example.max_new_tokens or DEFAULT_MAX_NEW_TOKENS)
        )
        if is_conversation:
            history_ids = question_ids + answer_ids + tokenizer.turn_separators[1]
    return encoded_questions


def group_by_context(questions: Sequence[EncodedQuestion]) -> list[list[int]]:
    """Return the indices in `questions` for each distinct context."""
    indices_by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        indices_by_context[tuple(question.context.token_ids)].append(index)
    return list(indices_by_context.values())


def encode_with_memory(
    memory: "Memory",
    tokenizer: ChatTokenizer,
    messages: Sequence[Json],
    examples: Sequence[EvalExample],
    is_conversation: bool = False,
) -> list[EncodedQuestion]:
    """Encode each of `examples` as the user message that follows `messages`. Recalled text is part of the context."""
    encoded_questions = []
    for example in examples:
        question = example.question.strip()
        start_time = time.perf_counter()
        prepared = memory.prepare([*messages, {"role": "user", "content": question}], now=False)
        memory_seconds = time.perf_counter() - start_time
        *history, last_message = prepared.messages
        prompt = tokenizer.encode_messages(prepared.messages)
        prompt_without_question = tokenizer.encode_messages(
            [*history, last_message | {"content": last_message["content"].removesuffix(question)}]
        )
        context_length = min(
            get_common_prefix_length(prompt.token_ids, prompt_without_question.token_ids), len(prompt.token_ids) - 1
        )
        encoded_questions.append(
            EncodedQuestion(
                Prompt(prompt.token_ids[:context_length], min(prompt.prefix_length, context_length)),
                prompt.token_ids[context_length:] + tokenizer.encode_answer("", example.answer_prefix),
                _encode_answer(tokenizer, example),
                example.max_new_tokens or DEFAULT_MAX_NEW_TOKENS,
                memory_seconds,
                prepared.spent_tokens,
            )
        )
        if is_conversation:
            reply = f"{example.answer_prefix} {example.answers[0]}"
            messages = [*messages, {"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return encoded_questions


def split_into_messages(text: str, atomic_segments: Sequence[str] = (), user_role_only: bool = False) -> list[Json]:
    """Split `text` into alternating user and assistant messages, without splitting a string in `atomic_segments`.

    With `user_role_only`, each atomic segment is a separate user message, because a rule inside prose is not pinned.
    """
    pattern = "|".join(map(re.escape, atomic_segments)) or "(?!)"
    contents: list[str] = []

    def complete_turn() -> None:
        if len(contents) % 2:
            contents.append(ACKNOWLEDGEMENT)

    for index, segment in enumerate(re.split(f"({pattern})", text) if user_role_only else [text]):
        if index % 2:
            complete_turn()
            contents.append(segment)
        else:
            contents += _split_outside_matches(segment, pattern)
    complete_turn()
    return [{"role": role, "content": content} for role, content in zip(cycle(("user", "assistant")), contents)]


def _split_outside_matches(text: str, pattern: str) -> list[str]:
    """Split `text` into non-empty parts of about `TARGET_MESSAGE_CHARACTERS`, never inside a match of `pattern`."""
    spans = [match.span() for match in re.finditer(pattern, text)]
    starts = [start for start, _ in spans]
    parts = []
    offset = 0
    for _, end in split_text(text, TARGET_MESSAGE_CHARACTERS):
        if num_started := bisect_right(starts, end - 1):
            end = max(end, spans[num_started - 1][1])
        if part := text[offset:end].strip():
            parts.append(part)
        offset = max(offset, end)
    return parts


def _encode_answer(tokenizer: ChatTokenizer, example: EvalExample) -> list[int]:
    return tokenizer.encode_answer(example.answer_prefix, " " + example.answers[0])
