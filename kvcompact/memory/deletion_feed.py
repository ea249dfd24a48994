"""Propagate deletions to the disk caches of other replicas, through the `deletions` table of a remote log."""

import hashlib
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from kvcompact.errors import StorageError, StorageUnavailableError
from kvcompact.memory.database import Database
from kvcompact.offload.disk_cache import clear_cache, delete_owners
from kvcompact.offload.owner_index import ALL_OWNERS
from kvcompact.storage import create_private_directory, get_data_directory, write_atomically

POLL_INTERVAL_SECONDS = 2
ROWS_PER_BATCH = 1000

logger = logging.getLogger(__name__)


def publish_deletion(database: Database, owners: Sequence[str], groups: Sequence[str] = ()) -> None:
    """Make every replica call `delete_owners(owners, groups)`, or `clear_cache` if `owners` has `ALL_OWNERS`."""
    if not database.is_remote:
        return
    # The lock makes ids commit in ascending order. The clock keeps them ascending after a backup has been restored.
    sql = """INSERT INTO deletions
        SELECT greatest(max(id) + 1, extract(epoch FROM clock_timestamp()) * 1000000), ?, ? FROM deletions"""
    with database.open_transaction(b"deletions"):
        database.execute_sql(sql, list(owners), list(groups))


def apply_deletions(database: Database) -> None:
    """Apply the deletions that are new to this data directory."""
    cursor_path = get_data_directory() / f"deletions-{hashlib.sha256(database.name.encode()).hexdigest()[:16]}"
    last_id = 0
    with suppress(FileNotFoundError, ValueError):
        last_id = int(cursor_path.read_text())
    sql = f"SELECT id, owners, groups FROM deletions WHERE id > ? ORDER BY id LIMIT {ROWS_PER_BATCH}"
    while rows := database.execute_sql(sql, last_id):
        owners = [owner for row in rows for owner in row[1]]
        if ALL_OWNERS in owners:
            clear_cache(owners)
        else:
            delete_owners(owners, [group for row in rows for group in row[2]])
        last_id = rows[-1][0]
        create_private_directory(cursor_path.parent)
        write_atomically(cursor_path, str(last_id).encode(), private=True)


@contextmanager
def follow_deletions(database: Database) -> Iterator[None]:
    """Apply deletions now, and then from a thread until the block ends."""
    stop_event = threading.Event()

    def poll_deletions() -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            try:
                apply_deletions(database)
            except (StorageError, OSError) as error:
                level = logging.DEBUG if isinstance(error, StorageUnavailableError) else logging.WARNING
                logger.log(level, "cannot apply the deletions of other replicas: %s", error)

    if database.is_remote:
        apply_deletions(database)
        threading.Thread(target=poll_deletions, name="kvcompact-deletions", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
