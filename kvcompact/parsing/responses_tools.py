"""Converts the tool types of the Responses API to functions, which is the only type that chat templates accept."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kvcompact.errors import OptionError
from kvcompact.messages import Json
from kvcompact.parsing.message_parts import read_field
from kvcompact.serving.protocol import Tool

TOOL_SEARCH_NAME = "tool_search"
# The name of a namespace is repeated in each of its tools.
MAX_NAMESPACE_LENGTH = 128
_DEFAULT_NAMESPACE = "functions"
_CUSTOM_TOOL_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# Codex offers these hosted tools by default. They are omitted from the prompt, so the model never calls them.
_OMITTED_TYPE_PREFIXES = ("web_search", "image_generation")


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the model sees it, and the fields that identify it in an output item."""

    function: Tool
    item_fields: Json


def read_tools(records: list[Any], parameter_name: str, namespace: str = "") -> list[DeclaredTool]:
    """Return the tools in `records`, with namespaces flattened."""
    tools = []
    for index, record in enumerate(records):
        record_name = f"{parameter_name}[{index}]"
        tool_type = read_field(record, "type", str, record_name)
        if tool_type == "namespace" and not namespace:
            tools += _read_namespace(record, record_name)
        elif tool_type in ("function", "custom"):
            tools.append(_read_named_tool(record, record_name, namespace))
        elif tool_type == "tool_search" and record.get("execution") == "client":
            function = _read_function(record | {"name": TOOL_SEARCH_NAME}, record_name)
            tools.append(DeclaredTool(function, {"type": "tool_search_call", "execution": "client"}))
        elif not tool_type.startswith(_OMITTED_TYPE_PREFIXES):
            problem = f"is {tool_type[:50]!r}; only function, custom and namespace tools are supported"
            raise OptionError(f"{record_name}.type", problem)
    return tools


def read_qualified_name(record: Any, parameter_name: str) -> str:
    """Return the function name of the tool that a call or a `tool_choice` refers to."""
    namespace = read_field(record, "namespace", str, parameter_name, "")
    return _qualify_name(namespace, read_field(record, "name", str, parameter_name))


def wrap_custom_input(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def build_argument_fields(item_type: str, arguments: str) -> Json:
    """Return the field of a call item of `item_type` that holds the function call's `arguments`."""
    if item_type == "function_call":
        return {"arguments": arguments}
    value: Any = None
    with suppress(ValueError, RecursionError):
        value = json.loads(arguments)
    if item_type == "tool_search_call":
        return {"arguments": value if isinstance(value, dict) else {}}
    match value:
        case {"input": str(text)}:
            return {"input": text}
    return {"input": arguments}  # The tool reports the malformed input to the model.


def _read_namespace(record: Json, parameter_name: str) -> list[DeclaredTool]:
    name = read_field(record, "name", str, parameter_name) or _DEFAULT_NAMESPACE
    if len(name) > MAX_NAMESPACE_LENGTH:
        raise OptionError(
            f"{parameter_name}.name", f"has {len(name):,} characters; the limit is {MAX_NAMESPACE_LENGTH}"
        )
    tools = read_tools(read_field(record, "tools", list, parameter_name), f"{parameter_name}.tools", name)
    # The namespace's description can be long, so only its first tool includes it.
    if tools and (description := read_field(record, "description", str, parameter_name, "")):
        function = tools[0].function
        description = f"{function.description}\n\nAbout all {name} tools: {description}".lstrip()
        tools[0] = replace(tools[0], function=replace(function, description=description))
    return tools


def _read_named_tool(record: Json, parameter_name: str, namespace: str) -> DeclaredTool:
    function = _read_function(record, parameter_name)
    item_fields = {"type": "function_call", "name": function.name} | ({"namespace": namespace} if namespace else {})
    if record["type"] == "custom":
        item_fields["type"] = "custom_tool_call"
        description = f"{function.description}\n\nPass the raw text as the `input` argument.".lstrip()
        match record.get("format"):
            case {"syntax": str(syntax), "definition": str(definition)}:
                description += f" It must match this {syntax} grammar:\n{definition}"
        function = Tool(function.name, description, _CUSTOM_TOOL_PARAMETERS)
    return DeclaredTool(replace(function, name=_qualify_name(namespace, function.name)), item_fields)


def _read_function(record: Json, parameter_name: str) -> Tool:
    return Tool.from_openai({"type": "function", "function": record}, parameter_name)


def _qualify_name(namespace: str, name: str) -> str:
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace.rstrip('_')}__{name}"
