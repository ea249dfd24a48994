"""Reads the message parts of the Responses and Messages APIs into Chat Completions messages."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvcompact.errors import OptionError
from kvcompact.messages import Json, Message, ToolCall
from kvcompact.parsing.attachments import get_replacement_text
from kvcompact.serving.protocol import Tool

_JSON_TYPE_NAMES: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}


def read_field[T](record: Any, key: str, expected_type: type[T], parameter_name: str, default: T | None = None) -> T:
    """Return `record[key]`, or `default` if it is missing or null. `parameter_name` is the path of `record`."""
    value = record.get(key) if isinstance(record, dict) else None
    if value is None:
        value = default
    if not isinstance(value, expected_type):
        raise OptionError(f"{parameter_name}.{key}", f"must be {_JSON_TYPE_NAMES[expected_type]}")
    return value


def read_text(
    content: Any, part_types: Sequence[str], parameter_name: str, transform: Callable[[str], str] = str
) -> str:
    """Return a string `content`, or join a list of parts of `part_types` with newlines. `transform` maps each text."""
    if isinstance(content, str):
        return transform(content)
    if not isinstance(content, list):
        raise OptionError(parameter_name, "must be a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        part_name = f"{parameter_name}[{index}]"
        part_type = read_field(part, "type", str, part_name)
        if part_type in part_types:
            text = read_field(part, "text" if part_type.endswith("text") else part_type, str, part_name)
        elif (replacement_text := get_replacement_text(part)) is not None:
            text = replacement_text
        else:
            raise OptionError(part_name, f"is of type {part_type[:50]!r}; only text is supported")
        texts.append(transform(text))
    return "\n".join(filter(None, texts))


def format_tool_definitions(tools: Sequence[Tool]) -> str:
    """Return the message text that defines `tools`, which a tool search has loaded."""
    definitions = (json.dumps(tool.openai_definition["function"], ensure_ascii=False) for tool in tools)
    return "\n".join(f"You can now call this tool: {definition}" for definition in definitions)


class _MessageParts(NamedTuple):
    """The parts of one message. They are joined once, because joining at each part takes quadratic time."""

    role: str
    texts: list[str]
    reasoning_texts: list[str]
    tool_calls: list[ToolCall]
    tool_call_id: str

    def build_message(self, separator: str) -> Message:
        return Message(
            self.role,
            separator.join(filter(None, self.texts)),
            tool_calls=tuple(self.tool_calls),
            tool_call_id=self.tool_call_id,
            reasoning=separator.join(filter(None, self.reasoning_texts)),
        )


class MessageListBuilder:
    """Collects messages. Both APIs split an assistant message into parts, which this class merges."""

    def __init__(self, separator: str = "") -> None:
        """`separator` joins the texts of one assistant message."""
        self._separator = separator
        self._messages: list[_MessageParts] = []

    def clear_messages(self) -> None:
        self._messages.clear()

    def reject_part(self, part_type: str, parameter_name: str, location: str = "") -> None:
        """Handle a content block or an item whose type has no equivalent in a chat message."""
        raise OptionError(f"{parameter_name}.type", f"is {part_type[:50]!r}, which is not supported{location}")

    def add_message(self, role: str, text: str, tool_call_id: str = "") -> None:
        self._messages.append(_MessageParts(role, [text], [], [], tool_call_id))

    def add_assistant_part(self, text: str = "", reasoning: str = "", tool_call: ToolCall | None = None) -> None:
        if not self._messages or self._messages[-1].role != "assistant":
            self.add_message("assistant", "")
        parts = self._messages[-1]
        parts.texts.append(text)
        parts.reasoning_texts.append(reasoning)
        if tool_call:
            parts.tool_calls.append(tool_call)

    def build_records(self) -> list[Json]:
        return [parts.build_message(self._separator).openai_record for parts in self._messages]
