"""Detects the format of a list of entries."""

from collections.abc import Callable, Sequence

from kvcompact.messages import Json
from kvcompact.transcripts.api_messages import read_anthropic_messages, read_responses_items
from kvcompact.transcripts.chat import read_chat_messages, read_sharegpt_turns, read_swe_agent_history
from kvcompact.transcripts.claude_code import is_claude_code_message, read_claude_code_session
from kvcompact.transcripts.codex import is_codex_entry, read_codex_rollout
from kvcompact.transcripts.entries import Entry, Omissions
from kvcompact.transcripts.pi import is_pi_message, read_pi_session

type FormatReader = Callable[[Sequence[Entry], Omissions], list[Json]]

FORMAT_NAMES = (
    "OpenAI or Anthropic messages, Responses items, ShareGPT, a tau-bench record, or a session of Claude Code, Codex, "
    "pi or SWE-agent"
)
# The types of blocks and items that Chat Completions lacks.
_ANTHROPIC_BLOCK_SUFFIXES = ("tool_use", "tool_result", "thinking", "compaction")
_RESPONSES_ITEM_SUFFIXES = ("_call", "_call_output", "reasoning", "compaction")


def find_session_reader(entries: Sequence[Entry]) -> FormatReader | None:
    """Return the reader for `entries` if they are an agent's append-only session log."""
    for is_format_entry, reader in (
        (is_claude_code_message, read_claude_code_session),
        (is_pi_message, read_pi_session),
        (is_codex_entry, read_codex_rollout),
    ):
        if any(map(is_format_entry, entries)):
            return reader
    return None


def find_reader(entries: Sequence[Entry], is_trajectory: bool) -> FormatReader | None:
    """`is_trajectory` is true if `entries` are in a SWE-agent file, whose older releases wrote no `message_type`."""
    if reader := find_session_reader(entries):
        return reader
    if not any(entry.get_field("role") for entry in entries):
        return read_sharegpt_turns if any(entry.get_field("from") for entry in entries) else None
    # The two other APIs' readers would ignore `tool_calls`.
    if not any(entry.get_field("tool_calls") for entry in entries):
        parts = _get_parts(entries)
        items = [entry for entry in entries if not entry.get_field("role")]
        if _has_type(items, _RESPONSES_ITEM_SUFFIXES) or _has_type(parts, ("input_text", "output_text")):
            return read_responses_items
        if _has_type(parts, _ANTHROPIC_BLOCK_SUFFIXES):
            return read_anthropic_messages
    if is_trajectory or any(entry.get_field("message_type") and entry.get_field("agent") for entry in entries):
        return read_swe_agent_history
    return read_chat_messages


def _get_parts(entries: Sequence[Entry]) -> list[Entry]:
    contents = (entry.get_field("content") for entry in entries)
    return [Entry("", part) for content in contents if isinstance(content, list) for part in content]


def _has_type(entries: Sequence[Entry], suffixes: tuple[str, ...]) -> bool:
    return any(entry.get_string("type").endswith(suffixes) for entry in entries)
