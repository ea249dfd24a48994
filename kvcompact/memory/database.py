"""The interface of the log's databases, and its SQLite implementation. Failures are reported as `StorageError`."""

import json
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

from kvcompact.errors import StorageError
from kvcompact.memory.schema import MIGRATIONS, get_pending_migrations
from kvcompact.storage import create_private_directory

BUSY_TIMEOUT_SECONDS = 30


class Database(Protocol):
    """Safe to use from several threads and processes.

    Statements are in the SQL that SQLite and PostgreSQL have in common, with the placeholders `?` or `?1`. Two of
    PostgreSQL's forms are also accepted: `= ANY(?1)` with a list parameter, and `FOR KEY SHARE`.
    """

    name: str  # Has no password.
    is_remote: bool  # Whether processes on other machines may use the database.

    def close(self) -> None: ...

    def open_transaction(self, lock_key: bytes = b"", exclusive: bool = False) -> AbstractContextManager[None]:
        """Run this thread's statements atomically. A nested transaction joins the outer one, and takes no lock.

        Transactions with the same nonempty `lock_key` run one at a time. An `exclusive` one excludes all others.
        """
        ...

    def execute_sql(self, sql: str, *parameters: Any) -> list[Any]:
        """Execute one statement, and return all its rows."""
        ...

    def execute_batch(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Execute `sql` with each of `rows` as its parameters. Call this method in a transaction."""
        ...

    def reserve_message_ids(self, count: int) -> Sequence[int]:
        """Return ascending ids that no message has ever had. Insert the messages in the same transaction."""
        ...

    def encode_vector(self, vector: bytes) -> object | None:
        """Convert little-endian float16 values to a parameter, or to None if the database cannot hold them."""
        ...

    def decode_vector(self, value: bytes) -> bytes: ...

    def purge_deleted_data(self) -> None: ...


class SqliteDatabase:
    """Every transaction is exclusive. If `path` is None, the database is in memory."""

    is_remote = False

    def __init__(self, path: Path | None) -> None:
        self.name = str(path or ":memory:")
        self._lock = threading.RLock()
        with self._translate_errors():
            # Opening and closing an existing file outside SQLite would release this process's POSIX locks on it.
            if path and not path.exists():
                create_private_directory(path.parent)
                path.touch(0o600)
            self._connection = sqlite3.connect(
                self.name, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, self._connection.close)
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            self.execute_sql(f"PRAGMA {pragma}")
        if not path:
            self.execute_sql("PRAGMA temp_store = MEMORY")
        self._apply_migrations()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def open_transaction(self, lock_key: bytes = b"", exclusive: bool = False) -> Iterator[None]:
        with self._lock, self._translate_errors():
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield

    def execute_sql(self, sql: str, *parameters: Any) -> list[Any]:
        values = [json.dumps(value) if isinstance(value, list) else value for value in parameters]
        with self._lock, self._translate_errors():
            return self._connection.execute(_translate_sql(sql), values).fetchall()

    def execute_batch(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._lock, self._translate_errors():
            self._connection.executemany(_translate_sql(sql), rows)

    def reserve_message_ids(self, count: int) -> Sequence[int]:
        ((last_id,),) = self.execute_sql("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'messages'")
        return range(last_id + 1, last_id + 1 + count)

    def encode_vector(self, vector: bytes) -> bytes:
        return vector

    def decode_vector(self, value: bytes) -> bytes:
        return value

    def purge_deleted_data(self) -> None:
        """Remove the stale copies of deleted rows from pages that were split or merged, and from the WAL."""
        self.execute_sql("VACUUM")
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        # SQLite's busy timeout does not apply while another connection runs a checkpoint.
        while self.execute_sql("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() > deadline:
                raise StorageError(
                    f"the rows are deleted, but another program is reading {self.name}, "
                    "so its write-ahead log still contains their text"
                )
            time.sleep(0.01)

    def _apply_migrations(self) -> None:
        with self.open_transaction():
            ((version,),) = self.execute_sql("PRAGMA user_version")
            for new_version, script in get_pending_migrations(MIGRATIONS, version, self.name):
                for statement in (*script.split(";"), f"PRAGMA user_version = {new_version}"):
                    self.execute_sql(statement)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"cannot use the conversation log {self.name}: {error}") from error


def _translate_sql(sql: str) -> str:
    return re.sub(r"= ANY\((\?\d*)\)", r"IN (SELECT value FROM json_each(\1))", sql).replace("FOR KEY SHARE", "")
