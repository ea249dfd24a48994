"""`kvcompact session`."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from kvcompact.cli.terminal import print_table, replace_control_characters
from kvcompact.errors import ConfigError, InputError
from kvcompact.memory import sessions
from kvcompact.memory.deletion import OWNER_ID_PATTERN, delete_all, delete_owner, delete_sessions, open_existing_log
from kvcompact.memory.log_copy import copy_log
from kvcompact.memory.log_location import get_default_log_path, open_database, resolve_location
from kvcompact.memory.store import ConversationStore, Session


def run_command(options: Namespace) -> None:
    if options.action == "copy":
        _copy_sessions(resolve_location(options.source or get_default_log_path()), resolve_location(options.store))
        return
    with open_existing_log(options.store) as store:
        match options.action:
            case "list":
                _list_sessions(store)
            case "show":
                for line in sessions.describe_stored_id(store, options.id).splitlines():
                    print(replace_control_characters(line))
            case "export":
                export_session = sessions.export_jsonl if options.format == "jsonl" else sessions.export_markdown
                print(export_session(store, store.get_session(options.id)), end="")
            case "delete" if options.all == bool(options.ids):
                raise ConfigError("session delete needs either the ids to delete or --all")
            case "delete" if options.all:
                num_sessions = len(store.list_sessions())
                print(f"Deleted {_format_counts(num_sessions, delete_all(store))}.")
                print("The disk cache is empty.")
            case "delete":
                _delete_ids(store, options.ids)


def _copy_sessions(source_location: str | Path, target_location: str | Path) -> None:
    if isinstance(source_location, Path) and not source_location.is_file():
        raise InputError(f"there is no conversation log at {source_location}")
    with closing(open_database(source_location)) as source, closing(open_database(target_location)) as target:
        counts = _format_counts(*copy_log(source, target))
        print(f"Copied {counts} from {source.name} to {target.name}.")


def _list_sessions(store: ConversationStore) -> None:
    rows = [
        [session.id, session.updated, sessions.format_preview(store, session), f"{session.num_messages:,}"]
        for session in store.list_sessions()
    ]
    if rows:
        print_table("", ["Session", "Last used", "Last message", "Messages"], rows, num_label_columns=3)
    else:
        print("No conversations are stored. `kvcompact serve --memory append` stores those that it serves.")


def _delete_ids(store: ConversationStore, stored_ids: list[str]) -> None:
    """Delete `stored_ids`, which may mix session ids with the ids of responses and compaction items."""
    owner_ids = [stored_id for stored_id in dict.fromkeys(stored_ids) if OWNER_ID_PATTERN.fullmatch(stored_id)]
    session_ids = [stored_id for stored_id in stored_ids if stored_id not in owner_ids]
    if session_ids:
        _delete_sessions(store, list(dict.fromkeys(map(store.get_session, session_ids))))
    missing_ids = []
    for owner_id in owner_ids:
        result = delete_owner(store, owner_id)
        if result.found:
            print(f"Deleted {owner_id} and {result.message_count:,} messages.")
        else:
            missing_ids.append(owner_id)
    if missing_ids:
        raise InputError(f"nothing is stored under {', '.join(missing_ids)}")


def _delete_sessions(store: ConversationStore, target_sessions: list[Session]) -> None:
    message_ids = {node.id for session in target_sessions for node in store.get_path(session.head_id)}
    num_deleted = delete_sessions(store, target_sessions)
    print(f"Deleted {_format_counts(len(target_sessions), num_deleted)}.")
    if len(message_ids) > num_deleted:
        sharing_ids = [
            session.id
            for session in store.list_sessions()
            if any(node.id in message_ids for node in store.get_path(session.head_id))
        ]
        num_shared = len(message_ids) - num_deleted
        print(f"{num_shared:,} messages stay, because these sessions have them too: {' '.join(sharing_ids)}")


def _format_counts(num_sessions: int, num_messages: int) -> str:
    noun = "session" if num_sessions == 1 else "sessions"
    return f"{num_sessions:,} {noun} and {num_messages:,} messages"
