"""Reads a Claude Code session: a tree of entries linked by `uuid` and `parentUuid`.

Each content block of a reply has its own entry. Parallel calls and their results branch off the main chain, so they
are joined by message id and call id instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcompact.messages import Json
from kvcompact.parsing.anthropic_messages import read_blocks
from kvcompact.transcripts.api_messages import read_anthropic_messages
from kvcompact.transcripts.entries import Entry, Omissions, trace_branch, wrap_harness_text


@dataclass(eq=False)
class _Step:
    """A user message, or a reply with the results of its calls."""

    label: str
    message: Json
    results: dict[str, Any] = field(default_factory=dict)  # By call id.
    is_summary: bool = False


def read_claude_code_session(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    entries = _select_main_agent(entries, omissions)
    steps_by_index = _collect_steps(entries, omissions)
    branch = trace_branch(_find_parent_indices(entries), max(steps_by_index, default=-1))
    steps = dict.fromkeys(steps_by_index[index] for index in branch if index in steps_by_index)
    omissions["messages on other branches"] += len(set(steps_by_index.values())) - len(steps)
    messages: list[Entry] = []
    for step in steps:
        if step.is_summary and any(message.value["role"] == "assistant" for message in messages):
            omissions["compaction summaries"] += 1
        else:
            results = {"role": "user", "content": list(step.results.values())}
            messages += [Entry(step.label, step.message), Entry(step.label, results)]
    return read_anthropic_messages(messages, omissions)


def _select_main_agent(entries: Sequence[Entry], omissions: Omissions) -> list[Entry]:
    """Drop repeated entries, and those of subagents unless the file is a subagent's own."""
    unique_entries: dict[str, Entry] = {}
    for entry in entries:
        unique_entries.setdefault(entry.get_string("uuid") or entry.label, entry)
    main_entries = [
        entry
        for entry in unique_entries.values()
        if not (entry.get_field("isSidechain") or entry.get_field("parent_tool_use_id"))
    ]
    if not (num_main_messages := sum(map(is_claude_code_message, main_entries))):
        return list(unique_entries.values())
    omissions["entries of subagents"] += sum(map(is_claude_code_message, unique_entries.values())) - num_main_messages
    return main_entries


def is_claude_code_message(entry: Entry) -> bool:
    return entry.get_field("type") in ("user", "assistant") and isinstance(entry.get_field("message"), dict)


def _is_typed_prompt(entry: Entry) -> bool:
    content = entry.get_field("message", "content")
    return (
        entry.get_field("type") == "user"
        and not (entry.get_field("isMeta") or entry.get_field("isCompactSummary"))
        and not (isinstance(content, list) and any(_get_block_id(block, "tool_result") for block in content))
    )


def _get_block_id(block: Any, block_type: str) -> str:
    """Return the call id of `block` if it has the type `block_type`, which is `tool_use` or `tool_result`."""
    entry = Entry("", block)
    id_key = "id" if block_type == "tool_use" else "tool_use_id"
    return entry.get_string(id_key) if entry.get_field("type") == block_type else ""


def _find_parent_indices(entries: Sequence[Entry]) -> list[int | None]:
    """An entry whose parent is missing follows the previous entry, unless it is a prompt that starts a new root."""
    indices = {uuid: index for index, entry in enumerate(entries) if (uuid := entry.get_string("uuid"))}
    has_links = any(entry.get_string("parentUuid") in indices for entry in entries)
    parent_indices: list[int | None] = []
    for index, entry in enumerate(entries):
        if parent_uuid := entry.get_string("parentUuid"):
            parent_indices.append(indices.get(parent_uuid, index - 1))
        elif has_links and _is_typed_prompt(entry):
            parent_indices.append(None)
        else:
            # A compaction boundary names its predecessor, but may also move that entry after its summary.
            parent_indices.append(min(indices.get(entry.get_string("logicalParentUuid"), index), index - 1))
    return parent_indices


def _collect_steps(entries: Sequence[Entry], omissions: Omissions) -> dict[int, _Step]:
    """Return the step of each entry that the model saw, by the entry's index."""
    steps: dict[int, _Step] = {}
    replies_by_message_id: dict[str, _Step] = {}
    replies_by_call_id: dict[str, _Step] = {}
    for index, entry in enumerate(entries):
        if entry.get_field("attachment", "type") == "queued_command":  # The user typed it while a tool was running.
            steps[index] = _Step(entry.label, {"role": "user", "content": entry.get_field("attachment", "prompt")})
        if not is_claude_code_message(entry) or entry.get_field("isApiErrorMessage"):
            omissions["failed replies and messages of unknown types"] += bool(entry.get_field("message", "role"))
            continue
        blocks = read_blocks(entry.get_field("message"), entry.label)
        if entry.get_field("type") == "assistant":
            message_id = entry.get_string("message", "id") or entry.label
            reply = replies_by_message_id.setdefault(
                message_id, _Step(entry.label, {"role": "assistant", "content": []})
            )
            reply.message["content"] += [block for block in blocks if block not in reply.message["content"]]
            replies_by_call_id |= {call_id: reply for block in blocks if (call_id := _get_block_id(block, "tool_use"))}
            steps[index] = reply
            continue
        if _is_typed_prompt(entry):
            replies_by_message_id.clear()  # Some proxies reuse message ids.
        other_blocks = []
        for block in blocks:
            if (call_id := _get_block_id(block, "tool_result")) in replies_by_call_id:
                steps[index] = replies_by_call_id[call_id]
                steps[index].results[call_id] = block
            else:
                other_blocks.append(block)
        if other_blocks:
            steps[index] = _create_user_step(entry, other_blocks)
    return steps


def _create_user_step(entry: Entry, blocks: list[Any]) -> _Step:
    if entry.get_field("isCompactSummary"):
        return _Step(entry.label, wrap_harness_text("summary", blocks), is_summary=True)
    if entry.get_field("isMeta") and not Entry("", blocks[0]).get_string("text").startswith("<"):
        return _Step(entry.label, wrap_harness_text("system-reminder", blocks))
    return _Step(entry.label, {"role": "user", "content": blocks})
