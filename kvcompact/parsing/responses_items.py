"""Converts an input item of the Responses API to chat messages."""

import json
from typing import Any

from kvcompact.errors import OptionError
from kvcompact.messages import SYSTEM_ROLES, Json, ToolCall
from kvcompact.parsing.message_parts import MessageListBuilder, format_tool_definitions, read_field, read_text
from kvcompact.parsing.responses_tools import (
    TOOL_SEARCH_NAME,
    DeclaredTool,
    read_qualified_name,
    read_tools,
    wrap_custom_input,
)

_MESSAGE_ROLES = (*SYSTEM_ROLES, "user", "assistant")
_TEXT_PART_TYPES = ("input_text", "output_text", "refusal")


def read_item(builder: MessageListBuilder, item_type: str, item: Any, item_name: str) -> None:
    match item_type:
        case "message":
            role = read_field(item, "role", str, item_name)
            if role not in _MESSAGE_ROLES:
                raise OptionError(f"{item_name}.role", f"is {role[:50]!r}; must be one of {', '.join(_MESSAGE_ROLES)}")
            text = read_text(item.get("content"), _TEXT_PART_TYPES, f"{item_name}.content")
            if role == "assistant":
                builder.add_assistant_part(text)
            else:
                builder.add_message(role, text)
        case "agent_message":
            # `encrypted_content` is an argument of another agent's tool call, which this server does not encrypt.
            part_types = (*_TEXT_PART_TYPES, "encrypted_content")
            builder.add_message("user", read_text(item.get("content"), part_types, f"{item_name}.content"))
        case "function_call" | "custom_tool_call" | "tool_search_call":
            builder.add_assistant_part(tool_call=_read_tool_call(item_type, item, item_name))
        case "tool_search_output":
            text = format_tool_definitions([tool.function for tool in read_item_tools(item, item_name)])
            builder.add_message("tool", text or "No tools found.", read_field(item, "call_id", str, item_name, ""))
        case "additional_tools" | "web_search_call":
            pass
        case "configuration_update" if not item.get("text"):
            pass  # It changes only the reasoning effort, which is a hint.
        case "function_call_output" | "custom_tool_call_output":
            text = read_text(item.get("output"), _TEXT_PART_TYPES, f"{item_name}.output")
            builder.add_message("tool", text, read_field(item, "call_id", str, item_name, ""))
        case "reasoning":
            text = read_text(item.get("content") or "", ("reasoning_text", "text"), f"{item_name}.content")
            builder.add_assistant_part(reasoning=text)
        case _:
            builder.reject_part(item_type, item_name)


def _read_tool_call(item_type: str, item: Json, item_name: str) -> ToolCall:
    call_id = read_field(item, "call_id", str, item_name)
    if item_type == "tool_search_call":
        return ToolCall(call_id, TOOL_SEARCH_NAME, json.dumps(item.get("arguments") or {}, ensure_ascii=False))
    if item_type == "custom_tool_call":
        arguments = wrap_custom_input(read_field(item, "input", str, item_name))
    else:
        arguments = read_field(item, "arguments", str, item_name)
    return ToolCall(call_id, read_qualified_name(item, item_name), arguments)


def read_item_tools(item: Json, item_name: str) -> list[DeclaredTool]:
    return read_tools(read_field(item, "tools", list, item_name), f"{item_name}.tools")
