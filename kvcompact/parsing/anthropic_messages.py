"""Converts a message of Anthropic's Messages API to chat messages."""

import json
from typing import Any

from kvcompact.errors import OptionError
from kvcompact.messages import Json, ToolCall
from kvcompact.parsing.anthropic_tools import ToolRegistry
from kvcompact.parsing.attachments import get_replacement_text
from kvcompact.parsing.message_parts import MessageListBuilder, read_field, read_text

COMPACTION_BLOCK_FIELDS = ("content", "encrypted_content", "signature")


def read_blocks(record: Any, message_name: str) -> list[Any]:
    """Return the content of the message `record` as a list of blocks."""
    match record:
        case {"content": str(text)}:
            return [{"type": "text", "text": text}]
    return read_field(record, "content", list, message_name)


def read_anthropic_message(
    builder: MessageListBuilder, tools: ToolRegistry, record: Any, message_name: str
) -> tuple[Json, str] | None:
    """Add `record` to `builder`. Return its last compaction block, which clears `builder`, and that block's name."""
    role = read_field(record, "role", str, message_name)
    if role not in ("user", "assistant", "system"):
        raise OptionError(f"{message_name}.role", f"is {role[:50]!r}; must be user, assistant or system")
    latest_compaction = None
    texts: list[str] = []
    for block_index, block in enumerate(read_blocks(record, message_name)):
        block_name = f"{message_name}.content[{block_index}]"
        block_type = read_field(block, "type", str, block_name)
        if block_type == "compaction":
            # A block whose fields are all null marks a failed compaction, and is skipped.
            if any(block.get(key) is not None for key in COMPACTION_BLOCK_FIELDS):
                latest_compaction = (block, block_name)
                builder.clear_messages()
                texts = []
                tools.forget_loaded_tools()
        elif block_type == "text" and role != "assistant":
            texts.append(read_field(block, "text", str, block_name))
        elif role == "user" and (replacement_text := get_replacement_text(block)) is not None:
            texts.append(replacement_text)
        elif role == "system" and block_type in ("tool_addition", "tool_removal"):
            texts.append(tools.apply_change(block, block_name))
        else:
            _read_block(builder, tools, role, block, block_name)
    if texts:
        builder.add_message(role, "\n".join(texts))
    return latest_compaction


def _read_block(builder: MessageListBuilder, tools: ToolRegistry, role: str, block: Json, block_name: str) -> None:
    match role, block["type"]:
        case "assistant", "text":
            builder.add_assistant_part(read_field(block, "text", str, block_name))
        case "assistant", "thinking" | "redacted_thinking":
            builder.add_assistant_part(reasoning=read_field(block, "thinking", str, block_name, ""))
        case "assistant", "tool_use":
            arguments = json.dumps(read_field(block, "input", dict, block_name), ensure_ascii=False)
            call_id = read_field(block, "id", str, block_name)
            tool_name = read_field(block, "name", str, block_name)
            builder.add_assistant_part(tool_call=ToolCall(call_id, tool_name, arguments))
        case "user", "tool_result":
            prefix = "Error: " if block.get("is_error") else ""
            if isinstance(content := block.get("content") or "", list):
                content = [tools.expand_reference(part, f"{block_name}.content") for part in content]
            text = read_text(content, ("text",), f"{block_name}.content")
            builder.add_message("tool", prefix + text, read_field(block, "tool_use_id", str, block_name))
        case _:
            builder.reject_part(block["type"], block_name, f" in a message with the role {role}")
