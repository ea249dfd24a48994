"""Reads logged Anthropic messages, Responses items and tool definitions with the server's parsers."""

import json
from collections.abc import Sequence
from typing import Any

from kvcompact.messages import Json
from kvcompact.parsing.anthropic_messages import read_anthropic_message, read_blocks
from kvcompact.parsing.anthropic_tools import ToolRegistry
from kvcompact.parsing.message_parts import MessageListBuilder, read_field
from kvcompact.parsing.responses_items import read_item
from kvcompact.parsing.responses_tools import read_tools
from kvcompact.transcripts.entries import Entry, Omissions, wrap_summary

# The client-side tools of the Responses API that are not functions, and the field with each one's arguments.
BUILT_IN_CALL_FIELDS = {
    "local_shell_call": "action",
    "shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}


class _LogBuilder(MessageListBuilder):
    """A log records what another provider did, so a part with no chat equivalent is counted instead of rejected."""

    def __init__(self, omissions: Omissions) -> None:
        super().__init__(separator="\n\n")
        self._omissions = omissions

    def reject_part(self, part_type: str, parameter_name: str, location: str = "") -> None:
        self._omissions[f"{part_type[:50]} parts"] += 1

    def build_records(self) -> list[Json]:
        """Encrypted reasoning that no reply follows leaves an empty assistant message, which is dropped."""
        return [record for record in super().build_records() if record != {"role": "assistant", "content": ""}]


class _LogToolRegistry(ToolRegistry):
    """A log may lack the definitions of the tools that it loaded."""

    def load_tool(self, name: str) -> str:
        return f"The tool {name} is available."


def read_anthropic_messages(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    """A compaction block is used only in the first message. A later one summarises messages that the log has."""
    builder = _LogBuilder(omissions)
    tools = _LogToolRegistry([])
    for index, (label, record) in enumerate(entries):
        blocks = []
        for block in read_blocks(record, label):
            match block:
                case {"type": "compaction", "content": str(summary)} if index == 0:
                    read_anthropic_message(builder, tools, wrap_summary(summary), label)
                case {"type": "compaction"}:
                    omissions["compaction summaries"] += 1
                case _:
                    blocks.append(block)
        read_anthropic_message(builder, tools, record | {"content": blocks}, label)
    return builder.build_records()


def read_responses_items(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    builder = _LogBuilder(omissions)
    for label, item in entries:
        item = _normalize_item(item)
        read_item(builder, read_field(item, "type", str, label, "message"), item, label)
    return builder.build_records()


def _normalize_item(item: Any) -> Any:
    """Convert the items that only OpenAI's own models and older clients produce."""
    match item:
        case {"type": str(item_type)} if item_type in BUILT_IN_CALL_FIELDS:
            return {
                "type": "function_call",
                "call_id": item.get("call_id") or item.get("id"),
                "name": item_type.removesuffix("_call"),
                "arguments": json.dumps(item.get(BUILT_IN_CALL_FIELDS[item_type]) or {}, ensure_ascii=False),
            }
        case {"type": str(item_type)} if item_type.removesuffix("_output") in BUILT_IN_CALL_FIELDS:
            output = item.get("output") or ""
            if item_type == "computer_call_output":
                output = [{"type": "input_image"}]
            elif not isinstance(output, str):
                output = json.dumps(output, ensure_ascii=False)
            return {"type": "function_call_output", "call_id": item.get("call_id") or item.get("id"), "output": output}
        case {"type": "function_call_output", "output": {"content": content}}:
            return item | {"output": content}
        case {"type": "reasoning", "summary": [*parts]} if not item.get("content"):
            return item | {"content": [part | {"type": "text"} for part in parts if isinstance(part, dict)]}
    return item


def read_tool_definitions(records: list[Any], label: str, omissions: Omissions) -> list[Json]:
    """Return Chat Completions definitions for `records`, which may be in the format of any of the three APIs."""
    definitions = []
    for index, record in enumerate(records):
        tool_type = read_field(record, "type", str, f"{label}[{index}]", "")
        if "function" in record:
            definitions.append(record)
        elif "input_schema" in record:
            definitions.append(ToolRegistry([record]).listed_tools[0].openai_definition)
        elif not tool_type:
            definitions.append({"type": "function", "function": record})
        elif tool_type in ("function", "custom", "namespace"):
            definitions += [tool.function.openai_definition for tool in read_tools([record], label)]
        else:
            omissions["tools that have no schema"] += 1
    return definitions
