"""The index that maps each saved KV block to the requests that own it. Callers hold the cache directory's lock."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

INDEX_FILE_NAME = "owners.sqlite3"
# The owner name of the tombstone that rejects every request created before it.
ALL_OWNERS = "*"
# Longer than any request runs or any write stays queued.
RETENTION_SECONDS = 7 * 24 * 3600

_SCHEMA = """
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
BEGIN;
CREATE TABLE IF NOT EXISTS blocks (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, created REAL NOT NULL);
CREATE TABLE IF NOT EXISTS owners (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS claims (
    block INTEGER REFERENCES blocks ON DELETE CASCADE,
    owner INTEGER REFERENCES owners ON DELETE CASCADE,
    PRIMARY KEY (block, owner)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS claims_by_owner ON claims (owner);
CREATE TABLE IF NOT EXISTS tombstones (owner TEXT PRIMARY KEY, created REAL NOT NULL);
"""
_IN_LIST = "IN (SELECT value FROM json_each(?))"


class OwnerIndex:
    """One transaction on the index. A block has a row only while it has an owner."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def add_claims(self, owner: str, request_time: float, block_names: Sequence[str]) -> None:
        """Add `owner` to `block_names`, unless it was deleted or the cache was cleared after `request_time`."""
        sql = "SELECT 1 FROM tombstones WHERE owner = ? OR (owner = ? AND created >= ?)"
        if self._execute(sql, (owner, ALL_OWNERS, request_time)).fetchone():
            return
        names = json.dumps(block_names)
        self._execute("INSERT OR IGNORE INTO owners (name) VALUES (?)", (owner,))
        sql = "INSERT OR IGNORE INTO blocks (name, created) SELECT value, ? FROM json_each(?)"
        self._execute(sql, (time.time(), names))
        sql = f"""INSERT OR IGNORE INTO claims SELECT blocks.id, owners.id FROM blocks, owners
            WHERE owners.name = ? AND blocks.name {_IN_LIST}"""
        self._execute(sql, (owner, names))

    def has_owner(self, block_name: str) -> bool:
        return bool(self._execute("SELECT 1 FROM blocks WHERE name = ?", (block_name,)).fetchone())

    def remove_owners(self, owners: Sequence[str]) -> tuple[int, list[str]]:
        """Add tombstones for `owners`. Return how many had claims, and the names of the blocks left with no owner."""
        names = json.dumps(owners)
        self._execute("INSERT OR REPLACE INTO tombstones SELECT value, ? FROM json_each(?)", (time.time(), names))
        sql = f"SELECT DISTINCT block FROM claims WHERE owner IN (SELECT id FROM owners WHERE name {_IN_LIST})"
        block_ids = [block_id for (block_id,) in self._execute(sql, (names,))]
        owner_count = self._execute(f"DELETE FROM owners WHERE name {_IN_LIST}", (names,)).rowcount
        sql = f"""DELETE FROM blocks WHERE id {_IN_LIST}
            AND NOT EXISTS (SELECT 1 FROM claims WHERE block = blocks.id) RETURNING name"""
        return owner_count, [name for (name,) in self._execute(sql, (json.dumps(block_ids),))]

    def prune_rows(self, saved_names: Iterable[str]) -> None:
        """Delete expired tombstones, and the expired rows of blocks that are not in `saved_names`."""
        cutoff = time.time() - RETENTION_SECONDS
        sql = f"DELETE FROM blocks WHERE created < ? AND name NOT {_IN_LIST}"
        self._execute(sql, (cutoff, json.dumps(list(saved_names))))
        self._execute("DELETE FROM tombstones WHERE created < ?", (cutoff,))
        self._execute("DELETE FROM owners WHERE NOT EXISTS (SELECT 1 FROM claims WHERE owner = owners.id)")

    def remove_blocks(self, block_names: Sequence[str]) -> None:
        self._execute(f"DELETE FROM blocks WHERE name {_IN_LIST}", (json.dumps(block_names),))


@contextmanager
def open_owner_index(directory: Path) -> Iterator[OwnerIndex]:
    """Connect for one transaction, because `directory` may be deleted at any time. Failures raise `OSError`."""
    path = directory / INDEX_FILE_NAME
    if not path.exists():
        path.touch(0o600)
    try:
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.executescript(_SCHEMA)
            yield OwnerIndex(connection)
    except sqlite3.Error as error:
        raise OSError(f"cannot use {path}: {error}") from error
