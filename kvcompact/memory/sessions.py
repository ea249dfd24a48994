"""Format stored conversations for `kvcompact session`."""

import json
from itertools import takewhile

from kvcompact.errors import InputError
from kvcompact.memory import sections
from kvcompact.memory.chunks import Stretch, upgrade_chunk
from kvcompact.memory.pinned_state import EntryKind, PinnedState
from kvcompact.memory.quoting import format_full_transcript, get_full_text
from kvcompact.memory.resume_points import ITEM_ID_PREFIX, RESPONSE_ID_PREFIX, find_resume_point
from kvcompact.memory.rules import CERTAIN, LIKELY
from kvcompact.memory.store import ConversationStore, Session
from kvcompact.memory.token_usage import TokenUsage
from kvcompact.messages import Json, read_message, read_messages
from kvcompact.text.words import truncate_to_line

_TITLES: dict[EntryKind, str] = {"goal": "Goal", "rule": "Rules"}


def format_preview(log: ConversationStore, session: Session) -> str:
    """Return the start of the session's last message, on one line."""
    return truncate_to_line(get_full_text(read_message(log.get_record(session.head_id), "message")), 50)


def export_jsonl(log: ConversationStore, session: Session) -> str:
    """Return the session's transcript. The first record has previous versions of the system messages as `earlier`."""
    *previous_versions, (_, system_records) = log.get_instructions(session.id)
    records: list[Json] = [*system_records, *log.get_records(session.head_id)]
    if versions := [
        {"since_message": number, "messages": messages} for number, messages in previous_versions if messages
    ]:
        records[0] |= {"earlier": versions}
    return "".join(json.dumps(record) + "\n" for record in records)


def export_markdown(log: ConversationStore, session: Session) -> str:
    """Return a summary from which a person or a model can continue the session. Message text is in code fences."""
    messages = read_messages(log.get_records(session.head_id))
    stored_chunks = log.get_chunks(log.get_path(session.head_id), session.settings)
    nonempty_chunks = takewhile(lambda chunk: chunk.text or chunk.state_updates, stored_chunks)
    chunks = [upgrade_chunk(chunk, messages) for chunk in nonempty_chunks]
    num_compacted = chunks[-1].last if chunks else 0
    tail = Stretch.from_range(messages, num_compacted, len(messages))
    state = PinnedState()
    for chunk in chunks:
        state.apply_updates(chunk.state_updates)
    state.apply_updates(tail.state_updates)
    paragraphs = [
        f"# Session {session.id}",
        f"{len(messages):,} messages, from {session.created} to {session.updated}; {session.settings}.",
        _format_usage(TokenUsage.from_queries(log.get_queries(session.id))),
    ]
    system_messages = read_messages(log.get_instructions(session.id)[-1][1])
    item_ids = [id for id in log.get_resume_point_ids(session.id) if id.startswith(ITEM_ID_PREFIX)]
    blocks = {
        "System prompt": "\n\n".join(message.text for message in system_messages),
        **_format_state_blocks(state),
        "Earlier messages, compacted": "\n".join(sections.format_chunk(chunk) for chunk in chunks if chunk.text),
        "Latest messages": format_full_transcript(tail.messages),
        "Compaction items": "\n".join(item_ids),
    }
    paragraphs += [f"## {title}\n\n{sections.format_code_block(text)}" for title, text in blocks.items() if text]
    return "\n\n".join(paragraphs) + "\n"


def describe_stored_id(log: ConversationStore, id: str) -> str:
    """Describe the session, compaction item or stored response `id`."""
    resume_point = find_resume_point(log, ITEM_ID_PREFIX, id) or find_resume_point(log, RESPONSE_ID_PREFIX, id)
    if not resume_point:
        if id.startswith((f"{ITEM_ID_PREFIX}_", f"{RESPONSE_ID_PREFIX}_")):
            raise InputError(f"nothing is stored as {id!r}")
        return export_markdown(log, log.get_session(id))
    if not resume_point.digest:
        return export_markdown(log, log.get_session(resume_point.session_id))
    num_messages = len(log.get_path(resume_point.node_id))
    return (
        f"{resume_point.text}\n\n"
        f"It stands for {num_messages:,} messages of session {resume_point.session_id}, which recall can reach.\n"
    )


def _format_usage(usage: TokenUsage) -> str:
    sentences = [
        f"Over {usage.queries:,} queries, {usage.omitted_tokens:,} tokens were left out of prompts, and "
        f"{usage.spent_tokens:,} were spent on compaction."
    ]
    if usage.unmeasured_queries:
        sentences.append(
            f"{usage.unmeasured_queries:,} of the queries have no prefill count: an earlier release logged them, or "
            "the previous prompt was no longer in memory."
        )
    if usage.unmeasured_queries < usage.queries:
        outcome = f"a net cost of {-usage.net_tokens:,}" if usage.net_tokens else "no saving"
        if usage.break_even_query:
            outcome = f"a net saving of {usage.net_tokens:,}, with break-even at query {usage.break_even_query:,}"
        sentences.append(
            f"{usage.prefilled_tokens:,} tokens were prefilled, against {usage.full_prefilled_tokens:,} for a cached "
            f"full prompt: {outcome}."
        )
    return " ".join(sentences)


def _format_state_blocks(state: PinnedState) -> dict[str, str]:
    """Return the formatted entries of `state` by title. Goals and rules below `CERTAIN` are listed as quotes."""
    lists = {
        title: [entry for entry in state.get_entries(kind) if entry.confidence >= CERTAIN]
        for kind, title in _TITLES.items()
    }
    instructions = (*state.get_entries("goal"), *state.get_entries("rule"))
    lists["Quoted from user messages"] = [entry for entry in instructions if LIKELY <= entry.confidence < CERTAIN]
    return {title: "\n".join(map(sections.format_entry, entries)) for title, entries in lists.items()}
