"""The tools of a Messages request, including those that are loaded or removed during the conversation."""

from typing import Any

from kvcompact.errors import OptionError
from kvcompact.messages import Json
from kvcompact.parsing.message_parts import format_tool_definitions, read_field
from kvcompact.serving.protocol import Tool


class ToolRegistry:
    """A deferred tool is defined in the message that loads it, so loading it does not change the prompt's prefix."""

    def __init__(self, records: list[Any]) -> None:
        self._tools = [_read_tool(record, f"tools[{index}]") for index, record in enumerate(records)]
        self._tools_by_name = {tool.name: tool for tool in self._tools}
        self._removed_names: set[str] = set()
        pairs = zip(self._tools, records, strict=True)
        # The tools that the chat template lists. Without any, it would not describe the call format.
        self.listed_tools = [tool for tool, record in pairs if not record.get("defer_loading")] or list(self._tools)
        self._defined_names = {tool.name for tool in self.listed_tools}

    def get_callable_tools(self) -> list[Tool]:
        return [tool for tool in self._tools if tool.name not in self._removed_names]

    def forget_loaded_tools(self) -> None:
        """Call this when a compaction replaces the messages that have the loaded tools' definitions."""
        self._defined_names = {tool.name for tool in self.listed_tools}

    def expand_reference(self, block: Any, block_name: str) -> Any:
        """Return a text block in place of a tool result's `tool_reference`. Any other `block` is returned as it is."""
        if not isinstance(block, dict) or block.get("type") != "tool_reference":
            return block
        return {"type": "text", "text": self.load_tool(read_field(block, "tool_name", str, block_name))}

    def apply_change(self, block: Json, block_name: str) -> str:
        """Apply a `tool_addition` or `tool_removal` block, and return the text that describes it to the model."""
        reference = read_field(block, "tool", dict, block_name)
        if "definition" in reference:
            tool = _read_tool(reference["definition"], f"{block_name}.tool.definition")
            if tool.name not in self._tools_by_name:
                self._tools.append(self._tools_by_name.setdefault(tool.name, tool))
            name = tool.name
        else:
            name = read_field(reference, "name", str, f"{block_name}.tool")
        if block["type"] == "tool_addition":
            self._removed_names.discard(name)
            return self.load_tool(name)
        self._removed_names.add(name)
        return f"The tool {name} is no longer available."

    def load_tool(self, name: str) -> str:
        if name not in self._tools_by_name:
            return f"The tool {name} is not available."
        # Each definition is written once, so that repeated references cannot multiply the request's size.
        if name in self._defined_names:
            return f"The tool {name} is available."
        self._defined_names.add(name)
        return format_tool_definitions([self._tools_by_name[name]])


def _read_tool(record: Any, parameter_name: str) -> Tool:
    tool_type = read_field(record, "type", str, parameter_name, "custom")
    if tool_type != "custom":
        problem = f"is {tool_type[:50]!r}; only tools with an input_schema are supported"
        raise OptionError(f"{parameter_name}.type", problem)
    return Tool(
        name=read_field(record, "name", str, parameter_name),
        description=read_field(record, "description", str, parameter_name, ""),
        parameters=read_field(record, "input_schema", dict, parameter_name),
        strict=record.get("strict") is True,
    )
