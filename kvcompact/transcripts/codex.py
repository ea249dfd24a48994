"""Reads a Codex rollout: Responses items, among events that repeat them for the user interface."""

import re
from collections.abc import Sequence

from kvcompact.messages import Json
from kvcompact.transcripts.api_messages import read_responses_items
from kvcompact.transcripts.entries import Entry, Omissions, wrap_summary

# Matches the user messages that Codex writes itself, such as <environment_context>. They do not start a turn.
_CONTEXT_TEXT = re.compile(r"\s*(?:# AGENTS\.md instructions.*|<(\w+)[^>]*>.*</\1>\s*)", re.DOTALL)


def is_codex_entry(entry: Entry) -> bool:
    """Early releases wrote bare items, between lines with a `record_type`."""
    has_payload = entry.get_field("type") in ("session_meta", "response_item") and entry.get_field("payload")
    return bool(has_payload) or entry.get_field("record_type") == "state"


def read_codex_rollout(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    instructions = ""
    items: list[Entry] = []
    for entry in entries:
        match entry.value:
            case {"type": "session_meta", "payload": dict(metadata)}:
                instructions = instructions or entry.get_string("payload", "base_instructions", "text")
                omissions["histories inherited from another file"] += bool(metadata.get("history_base"))
            case {"type": "response_item", "payload": item}:
                items.append(Entry(entry.label, item))
            case {"type": "inter_agent_communication", "payload": {"content": str(text)}}:
                items.append(Entry(entry.label, {"role": "user", "content": text}))
            case {"type": "compacted"} if any(map(_starts_turn, items)):
                omissions["compaction summaries"] += 1
            case {"type": "compacted", "payload": {"replacement_history": [*history]}}:
                items = [Entry(entry.label, item) for item in history]
            case {"type": "compacted", "payload": {"message": str(summary)}}:
                items.append(Entry(entry.label, wrap_summary(summary)))
            case {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": int(num_turns)}}:
                turn_starts = [index for index, item in enumerate(items) if _starts_turn(item)]
                if removed_starts := turn_starts[max(0, len(turn_starts) - num_turns) :]:
                    omissions["turns that were rolled back"] += len(removed_starts)
                    del items[removed_starts[0] :]
            case {"type": str()} if "payload" not in entry.value:
                items.append(entry)
    system_messages = [{"role": "system", "content": instructions}] if instructions else []
    return system_messages + read_responses_items(items, omissions)


def _starts_turn(item: Entry) -> bool:
    content = item.get_field("content")
    texts = [Entry("", part).get_string("text") for part in content] if isinstance(content, list) else []
    return item.get_field("role") == "user" and not any(map(_CONTEXT_TEXT.fullmatch, texts))
