"""Find the valid split points of a conversation, and assemble messages that every chat template accepts."""

from collections.abc import Mapping, Sequence

from kvcompact.memory.harness import is_aside, is_request, is_result
from kvcompact.messages import SYSTEM_ROLES, Json, Message
from kvcompact.text.words import quote_continuation_lines

ACKNOWLEDGEMENT = "Noted."
# A stretch may exceed its target size by this factor in order to end before a user message.
MAX_OVERSHOOT = 1.5


def find_step_start(messages: Sequence[Message], index: int) -> int:
    """Return the first index of the step that contains `index`. A step is a message and the tool results after it."""
    while index > 0 and is_result(messages, index):
        index -= 1
    return max(index, 0)


def find_last_request_index(messages: Sequence[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if is_request(messages, index)), None)


def skip_asides(messages: Sequence[Message], index: int) -> int:
    """Return the last index up to `index` that is not a system message or a notice, or else 0."""
    while index > 0 and is_aside(messages, index):
        index -= 1
    return max(index, 0)


def find_last_step_index(messages: Sequence[Message]) -> int:
    """Return the start of the newest message's step, or of the tool results before it that the model has not read."""
    index = skip_asides(messages, len(messages) - 1)
    if messages[index].role == "user" and is_result(messages, previous_index := skip_asides(messages, index - 1)):
        index = previous_index
    return find_step_start(messages, index)


def find_stretch_end(
    messages: Sequence[Message], token_offsets: Sequence[int], start: int, max_end: int, target_tokens: float
) -> int:
    """Return the end index of a stretch of about `target_tokens` from `start`, preferably before a user message."""
    max_tokens = MAX_OVERSHOOT * target_tokens
    fallback_end = None
    for end in range(start + 1, max_end):
        num_tokens = token_offsets[end] - token_offsets[start]
        if num_tokens > max_tokens and fallback_end:
            return fallback_end
        if not is_result(messages, end):
            if num_tokens >= target_tokens and (messages[end].role == "user" or num_tokens > max_tokens):
                return end
            fallback_end = end
    return fallback_end if fallback_end and token_offsets[max_end] - token_offsets[start] > max_tokens else max_end


def merge_messages(
    system_prompt: str, older_text: str, tail: Mapping[int, tuple[Json, Message]], contents: Mapping[int, str]
) -> list[Json]:
    """Return a prompt with at most one system message, followed by a user message.

    `tail` and `contents` are keyed by message index. A value in `contents` replaces the text of its message,
    and an empty one removes a system message.
    """
    prompt: list[Json] = [{"role": "system", "content": system_prompt}] if system_prompt else []
    first_role = next((message.role for index, (_, message) in tail.items() if contents.get(index) != ""), "assistant")
    if older_text or first_role in ("assistant", "tool"):
        prompt.append({"role": "user", "content": older_text or "(Earlier messages are left out.)"})
        if first_role == "user":
            prompt.append({"role": "assistant", "content": ACKNOWLEDGEMENT})
    call_ids: set[str] = set()
    # Templates reject later system messages and tool results without a call, so these move into a user message.
    pending_texts: list[str] = []
    for index, (record, message) in tail.items():
        text = contents.get(index, message.text)
        is_orphan_result = message.role == "tool" and not (call_ids and message.tool_call_id in {"", *call_ids})
        if message.role in SYSTEM_ROLES and contents.get(index) == "":
            continue
        if message.role in SYSTEM_ROLES or is_orphan_result:
            pending_texts.append(f"{message.role}: {quote_continuation_lines(text)}")
            continue
        if pending_texts and message.role == "user":
            record = record | {"content": "\n\n".join((*pending_texts, text))}
            pending_texts.clear()
        elif index in contents:
            record = record | {"content": text}
        if message.role == "assistant":
            _flush_pending_texts(prompt, pending_texts)
        call_ids.update(call.id for call in message.tool_calls)
        prompt.append(record)
    _flush_pending_texts(prompt, pending_texts)
    return prompt


def _flush_pending_texts(prompt: list[Json], pending_texts: list[str]) -> None:
    """Move `pending_texts` into the last message of `prompt` if that is user text, or else into a new user message."""
    if not pending_texts:
        return
    last_content = prompt[-1]["content"] if prompt and prompt[-1]["role"] == "user" else None
    if isinstance(last_content, str):
        prompt[-1] = prompt[-1] | {"content": "\n\n".join((last_content, *pending_texts))}
    else:
        prompt.append({"role": "user", "content": "\n\n".join(pending_texts)})
    pending_texts.clear()
