"""Delete owners from both stores: the conversation log and the disk cache."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from kvcompact.memory.deletion_feed import publish_deletion
from kvcompact.memory.log_location import resolve_location
from kvcompact.memory.store import ConversationStore, Session
from kvcompact.offload.disk_cache import clear_cache, delete_owners
from kvcompact.offload.owner_index import ALL_OWNERS

# The ids that the APIs return: responses, compaction items, messages, chat completions and completions.
OWNER_ID_PATTERN = re.compile(r"(resp_|cmp_|msg_|chatcmpl-|cmpl-)[0-9a-f]{24,32}")


class DeletionResult(NamedTuple):
    found: bool
    message_count: int


def open_existing_log(location: str | Path | None = None) -> closing[ConversationStore]:
    """Open the log at `location` or the default one. A SQLite file that does not exist is opened as an empty log."""
    location = resolve_location(location)
    return closing(ConversationStore(None if isinstance(location, Path) and not location.exists() else location))


def delete_owner(log: ConversationStore, owner: str, has_remote_blocks: bool = True) -> DeletionResult:
    """Delete the id `owner`, and the messages and KV blocks that have no other owner.

    `has_remote_blocks` is False if no other replica can have saved KV for `owner`.
    """
    if not OWNER_ID_PATTERN.fullmatch(owner):
        return DeletionResult(False, 0)
    # KV is deleted first, so that a failed call can be repeated.
    had_blocks = delete_owners([owner])
    if session_ids := log.get_owner_sessions(owner):
        delete_owners([], session_ids)  # Release 0.3.0 saved KV under the session id.
    if has_remote_blocks:
        publish_deletion(log.database, [owner], session_ids)
    return DeletionResult(had_blocks or bool(session_ids), log.delete_owner(owner) if session_ids else 0)


def delete_sessions(log: ConversationStore, sessions: Sequence[Session]) -> int:
    """Delete `sessions` with the requests and items in them. Return the number of messages deleted."""
    session_ids = [session.id for session in sessions]
    owners = log.get_owner_ids(session_ids)
    delete_owners(owners, session_ids)
    publish_deletion(log.database, owners, session_ids)
    return log.delete_sessions(session_ids)


def delete_all(log: ConversationStore) -> int:
    """Empty the log and the disk caches. Return the number of messages deleted."""
    session_ids = log.get_owner_sessions()
    clear_cache(log.get_owner_ids(session_ids))
    publish_deletion(log.database, [ALL_OWNERS])
    return log.delete_sessions(session_ids)
