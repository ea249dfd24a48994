"""Reads the Chat Completions options for tools, reasoning and the response format, for the HTTP APIs and for `LLM`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvcompact.errors import OptionError
from kvcompact.messages import Json
from kvcompact.serving.protocol import ChatInput, Tool, split_prefill

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
)


def build_chat_input(messages: Sequence[Json], options: Mapping[str, Any]) -> ChatInput:
    """Apply the entries of `options` that are in CHAT_OPTIONS to `messages`."""
    tools = [Tool.from_openai(record, f"tools[{index}]") for index, record in enumerate(options.get("tools", ()))]
    allowed_tools, requires_tool_call = resolve_tool_choice(options.get("tool_choice", "auto"), tools)
    history, prefill = split_prefill(messages) if options.get("continue_final_message") else (messages, None)
    return ChatInput(
        history,
        tools,
        allowed_tools,
        requires_tool_call,
        parallel_tool_calls=options.get("parallel_tool_calls", True),
        reasoning_effort=options.get("reasoning_effort"),
        chat_template_kwargs=options.get("chat_template_kwargs", {}),
        prefill=prefill,
    )


def resolve_tool_choice(tool_choice: Any, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """Return the `tools` that the reply may call, and whether it must call one."""
    match tool_choice:
        case "none":
            return [], False
        case "auto" | "required" as mode:
            names = [tool.name for tool in tools]
        case {"type": "function", "function": {"name": str(name)}}:
            mode = "required"
            names = [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*records]}}:
            names = [_read_function_name(record) for record in records]
        case _:
            raise OptionError("tool_choice", "must be none, auto, required, a function or allowed_tools")
    tools_by_name: dict[str, Tool] = {}
    for tool in tools:
        if tools_by_name.setdefault(tool.name, tool) is not tool:
            raise OptionError("tools", f"has two functions named {tool.name[:200]!r}")
    for name in names:
        if name not in tools_by_name:
            raise OptionError("tool_choice", f"names the function {name[:200]!r}, which is not in tools")
    if mode == "required" and not names:
        raise OptionError("tool_choice", "requires a tool call, but the request allows no tools")
    return [tools_by_name[name] for name in dict.fromkeys(names)], mode == "required"


def read_response_schema(response_format: Any) -> Json | None:
    """Return the JSON schema that the reply must match, or None for plain text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema"}:
            raise OptionError("response_format", "of type json_schema needs json_schema.schema")
    raise OptionError("response_format", "must be an object whose type is text, json_object or json_schema")


def _read_function_name(record: Any) -> str:
    match record:
        case {"function": {"name": str(name)}}:
            return name
    raise OptionError("tool_choice", "must list its allowed tools as functions with a name")
