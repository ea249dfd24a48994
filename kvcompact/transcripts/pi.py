"""Reads a pi session: a tree of entries linked by `id` and `parentId`, or in version 1 a list."""

from collections.abc import Sequence
from typing import Any

from kvcompact.messages import Json
from kvcompact.parsing.anthropic_messages import read_blocks
from kvcompact.parsing.message_parts import read_field, read_text
from kvcompact.transcripts.api_messages import read_anthropic_messages
from kvcompact.transcripts.entries import Entry, Omissions, trace_branch, wrap_harness_text, wrap_summary


def is_pi_message(entry: Entry) -> bool:
    return entry.get_field("type") == "message" and isinstance(entry.get_field("message"), dict)


def read_pi_header(entries: Sequence[Entry]) -> Json:
    """Return the latest `system` prompt and `tools`. Each system message patches those of the earlier ones."""
    texts: list[str] = []
    sections: Json = {}
    tools: Json = {}
    for entry in _find_branch(entries):
        if entry.get_field("message", "role") == "system":
            label, message = entry.label, entry.value["message"]
            texts.append(read_text(message.get("content") or "", ("text",), f"{label}.content"))
            sections |= read_field(message, "sections", dict, label, {})
            for tool in read_field(message, "toolsRemoved", list, label, []):
                tools.pop(read_field(tool, "name", str, f"{label}.toolsRemoved"), None)
            for tool in read_field(message, "toolsAdded", list, label, []):
                tools[read_field(tool, "name", str, f"{label}.toolsAdded")] = tool
    texts += [text for text in sections.values() if isinstance(text, str)]  # A null removes a section.
    return {"system": "\n\n".join(filter(None, texts)), "tools": list(tools.values())}


def read_pi_session(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    branch = _find_branch(entries)
    omissions["messages on other branches"] += sum(map(is_pi_message, entries)) - sum(map(is_pi_message, branch))
    messages: list[Entry] = []
    for label, value in branch:
        records: list[Any] = []
        match value:
            case {"type": "message", "message": message}:
                records = [message]
            case {"type": "custom_message"}:
                records = [value | {"role": "custom"}]
            case {"type": "branch_summary"}:
                records = [value | {"role": "branchSummary"}]
            case {"type": "compaction"} if messages:
                omissions["compaction summaries"] += 1
            case {"type": "compaction"}:
                tail = value.get("retainedTail")
                records = [value | {"role": "compactionSummary"}, *(tail if isinstance(tail, list) else ())]
        messages += [
            Entry(label, message) for record in records if (message := _convert_message(record, label, omissions))
        ]
    return read_anthropic_messages(messages, omissions)


def _find_branch(entries: Sequence[Entry]) -> list[Entry]:
    indices = {entry_id: index for index, entry in enumerate(entries) if (entry_id := entry.get_string("id"))}
    parent_indices = [
        None if _is_root(entry) else indices.get(entry.get_string("parentId"), index - 1)
        for index, entry in enumerate(entries)
    ]
    return [entries[index] for index in trace_branch(parent_indices, len(entries) - 1)]


def _is_root(entry: Entry) -> bool:
    return isinstance(entry.value, dict) and entry.value.get("parentId", "") is None


def _convert_message(record: Any, label: str, omissions: Omissions) -> Any:
    """Return `record` as an Anthropic message, or None if it is not part of the conversation."""
    match record:
        case {"role": "assistant", "stopReason": "error" | "aborted"}:
            omissions["failed or aborted replies"] += 1
            return None
        case {"role": "assistant"}:
            return {"role": "assistant", "content": list(map(_convert_block, read_blocks(record, label)))}
        case {"role": "toolResult"}:
            result = {"tool_use_id": record.get("toolCallId"), "is_error": record.get("isError")}
            return {"role": "user", "content": [result | {"type": "tool_result", "content": record.get("content")}]}
        case {"role": "system"} | {"role": "bashExecution", "excludeFromContext": True}:
            return None
        case {"role": "bashExecution"}:
            exit_status = f"\n(exit status {record['exitCode']})" if record.get("exitCode") else ""
            text = f"$ {record.get('command', '')}\n{record.get('output', '')}{exit_status}"
            return wrap_harness_text("user_shell_command", [{"type": "text", "text": text}])
        case {"role": "custom" | "hookMessage"}:
            return wrap_harness_text("extension_message", read_blocks(record, label))
        case {"role": "branchSummary" | "compactionSummary", "summary": str(summary)}:
            return wrap_summary(summary)
        case {"role": str(role)} if role != "user":
            omissions[f"{role[:50]} messages"] += 1
            return None
    return record


def _convert_block(block: Any) -> Any:
    match block:
        case {"type": "toolCall"}:
            return block | {"type": "tool_use", "input": block.get("arguments") or {}}
    return block
