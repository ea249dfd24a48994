"""Validate OpenAI-style message records and convert them to `Message`. This module does not import torch."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from kvcompact.errors import OptionError

Json = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
MAX_MESSAGES = 200_000


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # Serialised JSON.

    @property
    def openai_record(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    def extend_arguments(self, text: str) -> "ToolCall":
        return self._replace(arguments=self.arguments + text)


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    text: str
    name: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # For a tool result, the id of the corresponding call.
    reasoning: str = ""
    timestamp: datetime | None = None

    @property
    def openai_record(self) -> Json:
        """The message in OpenAI's format, with `content` as one string and without empty optional fields."""
        optional_fields = {
            "name": self.name,
            "tool_calls": [call.openai_record for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning,
        }
        record = {"role": self.role, "content": self.text}
        return record | {key: value for key, value in optional_fields.items() if value}


def read_messages(records: Sequence[Any], start_index: int = 0) -> list[Message]:
    """Validate and convert `records`. Error messages index the first record as `start_index`."""
    return [read_message(record, f"messages[{index}]") for index, record in enumerate(records, start_index)]


def read_message(record: Any, parameter_name: str) -> Message:
    """Validate and convert `record`. Unknown keys are ignored, because clients resend every field of a reply."""
    if not isinstance(record, dict):
        raise OptionError(parameter_name, f"must be an object with a role and content, not {type(record).__name__}")
    role = record.get("role")
    if role not in ROLES:
        raise OptionError(f"{parameter_name}.role", f"must be one of {', '.join(ROLES)}, not {reprlib.repr(role)}")
    if record.get("content") is None and role not in ("assistant", "tool"):
        raise OptionError(f"{parameter_name}.content", "is missing")
    for key in ("function_call", "audio"):
        if record.get(key) is not None:
            raise OptionError(f"{parameter_name}.{key}", "is not supported")
    return Message(
        role,
        _read_content(record.get("content"), f"{parameter_name}.content"),
        _read_string(record.get("name"), f"{parameter_name}.name"),
        _read_tool_calls(record.get("tool_calls") or [], f"{parameter_name}.tool_calls"),
        _read_string(record.get("tool_call_id"), f"{parameter_name}.tool_call_id"),
        _read_string(record.get("reasoning_content") or record.get("reasoning"), f"{parameter_name}.reasoning"),
        _read_timestamp(record.get("timestamp"), f"{parameter_name}.timestamp"),
    )


def _read_string(value: Any, parameter_name: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise OptionError(parameter_name, f"must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise OptionError(parameter_name, f"contains half of a surrogate pair at index {error.start}") from None
    return value


def _read_content(content: Any, parameter_name: str) -> str:
    if not isinstance(content, list):
        return _read_string(content, parameter_name)
    for part in content:
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type not in ("text", "refusal"):
            raise OptionError(parameter_name, f"has a part of type {str(part_type)[:50]!r}; only text is supported")
    return "\n".join(
        _read_string(part.get(part["type"], 0), f"{parameter_name}[{index}].{part['type']}")
        for index, part in enumerate(content)
    )


def _read_tool_calls(records: Any, parameter_name: str) -> tuple[ToolCall, ...]:
    calls = []
    for record in records if isinstance(records, list) else [None]:
        match record:
            case {"id": call_id, "function": {"name": name, "arguments": arguments}}:
                field_name = f"each field of {parameter_name}"
                calls.append(ToolCall(*(_read_string(value, field_name) for value in (call_id, name, arguments))))
            case _:
                raise OptionError(
                    parameter_name, "must be a list of calls, each with id, function.name and function.arguments"
                )
    return tuple(calls)


def _read_timestamp(value: Any, parameter_name: str) -> datetime | None:
    try:
        return datetime.fromisoformat(value) if value not in (None, "") else None
    except (TypeError, ValueError):
        raise OptionError(
            parameter_name, f"must be an ISO 8601 time, such as 2023-05-08T13:56:00+09:00, not {reprlib.repr(value)}"
        ) from None
