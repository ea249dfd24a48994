"""Separate the text that an agent harness sends in user and system messages from the text of the user or developer.

A notice is state, such as a reminder, a countdown or a mode switch: a later notice with the same key replaces it.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvcompact.memory.rules import HIGH_CONFIDENCE, score_sentence
from kvcompact.messages import SYSTEM_ROLES, Message
from kvcompact.text.layout import COMMAND, unwrap_lines
from kvcompact.text.words import split_sentences

# The number of preceding messages on which the classification of a message depends.
NUM_PRECEDING_MESSAGES = 4
MAX_NOTICES = 16
KEY_CHARACTERS = 48

# Users also wrap their own text in elements, so the tag must be a compound name with a word from this list.
_ELEMENT = re.compile(
    r"<(?=[a-z]+[-_])(?P<tag>(?:[a-z]{1,20}[-_]){0,3}(?:reminder|notification|notice|environment|system|command|bash"
    r"|mode|tokens?|budget|permissions?|status|hook|ide|turn)(?:[-_][a-z]{1,20}){0,3})(?: [^<>\n]{0,200})?>"
    r".*?(?:(?P<end></(?P=tag)>)\s*|\Z)",
    re.DOTALL | re.IGNORECASE,
)
_MODE = re.compile(r"(?<![a-z])mode(?![a-z])|모드", re.IGNORECASE)
_SETTING = re.compile(r"(?P<label>[\w ]{1,30}): \S+(?: \S+)?$")
_OUTPUT_TAG = re.compile(r"observation:|<(?:returncode|tool_response|tool_result)>", re.IGNORECASE)
_OUTPUT_LABEL = re.compile(r"\W?(?:\w+ )?(?:output|result|stdout|exit code)\b ?[:>\]\d]|\$ |\[\w+ for ", re.IGNORECASE)
_PROGRAM_SYNTAX = re.compile(r"[/\\=_{}\[\]<>|\t]|\w\.\w|\d:\d|  ")


class MessageParts(NamedTuple):
    own_text: str  # The text that the harness did not write.
    notices: list[str]


def split_notices(messages: Sequence[Message], index: int) -> MessageParts:
    """Split `messages[index]`. A tool result or command output has neither part."""
    message = messages[index]
    if message.role == "assistant":
        return MessageParts(message.text, [])
    if is_result(messages, index):
        return MessageParts("", [])
    text, notices = _split_elements(message.text)
    if message.role == "user" or not text.strip():
        return MessageParts(text, notices)
    previous_index = find_previous_index(messages, index)
    if (previous_index is not None and is_result(messages, previous_index)) or _announces_mode(text):
        return MessageParts("", [*notices, text])
    lines = {line: _is_status_line(line) for line in unwrap_lines(text)}
    notices += [line for line, is_status in lines.items() if is_status]
    return MessageParts("\n".join(line for line, is_status in lines.items() if not is_status), notices)


def find_current_notices(messages: Sequence[Message]) -> list[tuple[int, str]]:
    """Return the message index and the text of the newest notice of each key, newest first."""
    notices: dict[str, tuple[int, str]] = {}
    for index in reversed(range(len(messages))):
        for text in reversed(split_notices(messages, index).notices):
            notices.setdefault(_get_notice_key(text), (index, text))
        if len(notices) >= MAX_NOTICES:
            break
    return list(notices.values())


def is_request(messages: Sequence[Message], index: int) -> bool:
    """Return whether `messages[index]` is a user message that does not consist of notices or command output."""
    return messages[index].role == "user" and not (is_result(messages, index) or is_aside(messages, index))


def is_aside(messages: Sequence[Message], index: int) -> bool:
    """Return whether `messages[index]` is a system message, or a user message that consists of notices."""
    if messages[index].role != "user":
        return messages[index].role in SYSTEM_ROLES
    own_text, notices = split_notices(messages, index)
    return bool(notices) and not own_text


def is_result(messages: Sequence[Message], index: int) -> bool:
    """Return whether `messages[index]` is a tool result, or a user message with the output of a command."""
    message = messages[index]
    if message.role != "user" or not index or messages[index - 1].role != "assistant":
        return message.role == "tool"
    text = message.text.strip()
    if _OUTPUT_TAG.match(text):
        return True
    if not find_command(messages[index - 1]) or text.endswith("?") or COMMAND.match(text):
        return False
    edge_lines = text.partition("\n")[0], text.rpartition("\n")[2]
    return bool(_OUTPUT_LABEL.match(text)) or (text.count("\n") > 1 and all(map(_PROGRAM_SYNTAX.search, edge_lines)))


def find_command(message: Message) -> str:
    """Return the fenced block or the element that ends `message`, which a harness without tool calls executes."""
    text = message.text.rstrip()
    if text.endswith("```"):
        return text[:-3].rpartition("```")[2].partition("\n")[2].strip()
    match = re.search(r"</([\w-]+)>\Z", text[-80:])
    return text[max(0, text.rfind(f"<{match[1]}")) :] if match else ""


def find_previous_index(messages: Sequence[Message], index: int) -> int | None:
    """Return the index of the nearest message before `index` that is not a system message, if it is close."""
    indices = range(index - 1, max(-1, index - NUM_PRECEDING_MESSAGES), -1)
    return next((previous for previous in indices if messages[previous].role not in SYSTEM_ROLES), None)


def _split_elements(text: str) -> MessageParts:
    """Remove the harness's elements from both ends of `text`."""
    matches = [match for match in _ELEMENT.finditer(text) if match["end"]]
    start = len(text) - len(text.lstrip())
    end = len(text)
    for match in matches:
        start = match.end() if match.start() == start else start
    for match in reversed(matches):
        end = match.start() if match.end() == end else end
    notices = [match[0].strip() for match in matches if not start <= match.start() < end]
    return MessageParts(text[start:end].strip() if notices else text, notices)


def _announces_mode(text: str) -> bool:
    sentence = "".join(split_sentences(text[:200])[:1])
    return bool(_MODE.search(sentence)) and score_sentence(sentence) < HIGH_CONFIDENCE


def _is_status_line(line: str) -> bool:
    """Return whether `line` reports a number or a setting, and gives no order."""
    has_value = re.search(r"\d", line) or _SETTING.match(line)
    return bool(has_value) and all(score_sentence(sentence) < HIGH_CONFIDENCE for sentence in split_sentences(line))


def _get_notice_key(text: str) -> str:
    # Unrelated reminders share one tag, so their content identifies them.
    if (element := _ELEMENT.match(text)) and "reminder" not in element["tag"].lower():
        return element["tag"]
    content = text.partition(">")[2].lstrip() if element else text
    if _announces_mode(content):
        return "mode"
    setting = _SETTING.match(content)
    return setting["label"] if setting else re.sub(r"\d[\d.,:]*", "0", content[:200])[:KEY_CHARACTERS]
