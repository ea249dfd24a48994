"""The PostgreSQL implementation of `Database`. It needs the extra `postgres`, and pgvector in the server."""

import hashlib
import re
import struct
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import batched, count
from typing import Any

import numpy as np
import psycopg
from psycopg.adapt import Dumper

from kvcompact.errors import StorageError
from kvcompact.memory.postgres_pool import ConnectionPool, TimeoutConnection
from kvcompact.memory.schema import POSTGRES_MIGRATIONS, get_pending_migrations

# Every transaction takes this advisory lock, in shared mode unless it is exclusive. A pair of integers never
# conflicts with the single integer that is derived from a `lock_key`.
LOG_LOCK = "1802920816, 1"
# The server ends a transaction after this idle time, so a frozen replica does not keep its locks.
IDLE_TRANSACTION_SECONDS = 30
# The timeout of a statement in a deletion, a copy or a migration, whose duration depends on the size of the log.
BULK_TIMEOUT_SECONDS = 300
ROWS_PER_ROUND_TRIP = 1000
MAX_VECTOR_DIMENSIONS = 16_000
_HALFVEC_HEADER = struct.Struct(">Hxx")  # The number of dimensions. Big-endian float16 values follow.


class _Halfvec(bytes):
    """A vector in the binary wire format of pgvector's `halfvec`."""


class _HalfvecDumper(Dumper):
    """Declares no type, because an extension's types have no fixed oid. The server infers it from the column."""

    format = psycopg.pq.Format.BINARY

    def dump(self, obj: _Halfvec) -> bytes:
        return obj


psycopg.adapters.register_dumper(_Halfvec, _HalfvecDumper)


class _ThreadState(threading.local):
    connection: TimeoutConnection | None = None  # Set during a transaction.


class PostgresDatabase:
    """Transactions are READ COMMITTED, and are ordered by advisory locks. Connections hold no session state."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._pool = ConnectionPool(url)
        self._thread_state = _ThreadState()
        self.name = self._pool.name
        weakref.finalize(self, self._pool.close_idle_connections)
        self._apply_migrations()

    def close(self) -> None:
        self._pool.close_idle_connections()

    @contextmanager
    def open_transaction(self, lock_key: bytes = b"", exclusive: bool = False) -> Iterator[None]:
        if self._thread_state.connection:
            yield
            return
        statements = [
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            # This expires before the client's timeout, so that a busy lock is not taken for an outage.
            f"SET LOCAL lock_timeout = {800 * self._pool.timeout}",
            f"SET LOCAL idle_in_transaction_session_timeout = {1000 * IDLE_TRANSACTION_SECONDS}",
            f"SELECT pg_advisory_xact_lock{'' if exclusive else '_shared'}({LOG_LOCK})",
        ]
        if lock_key:
            statements.append(f"SELECT pg_advisory_xact_lock({int.from_bytes(hashlib.sha256(lock_key).digest()[:7])})")
        # If the block raises, the pool rolls the transaction back.
        with self._pool.acquire_connection() as connection:
            connection.execute("; ".join(statements))
            if exclusive:
                connection.timeout = BULK_TIMEOUT_SECONDS
            self._thread_state.connection = connection
            try:
                yield
            finally:
                self._thread_state.connection = None
            connection.commit()

    def execute_sql(self, sql: str, *parameters: Any) -> list[Any]:
        with self._open_cursor() as cursor:
            cursor.execute(_translate_sql(sql), parameters, binary=True)
            return cursor.fetchall() if cursor.description else []

    def execute_batch(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._open_cursor() as cursor:
            for batch in batched(rows, ROWS_PER_ROUND_TRIP):
                cursor.executemany(_translate_sql(sql), batch)

    def reserve_message_ids(self, count: int) -> Sequence[int]:
        sql = "SELECT nextval('messages_id_seq') FROM generate_series(1, CAST(? AS INTEGER)) ORDER BY 1"
        return [node_id for (node_id,) in self.execute_sql(sql, count)]

    def encode_vector(self, vector: bytes) -> _Halfvec | None:
        values = np.frombuffer(vector, "<f2")
        if not (0 < len(values) <= MAX_VECTOR_DIMENSIONS and np.isfinite(values).all()):
            return None
        return _Halfvec(_HALFVEC_HEADER.pack(len(values)) + values.byteswap().tobytes())

    def decode_vector(self, value: bytes) -> bytes:
        return np.frombuffer(value, ">f2", offset=_HALFVEC_HEADER.size).byteswap().tobytes()

    def purge_deleted_data(self) -> None:
        """Autovacuum reclaims deleted rows. `VACUUM FULL` would block every replica while it rewrites the tables."""

    @contextmanager
    def _open_cursor(self) -> Iterator[psycopg.RawCursor[Any]]:
        if connection := self._thread_state.connection:
            with self._pool.translate_errors(connection):
                yield psycopg.RawCursor(connection)
        else:
            with self._pool.acquire_connection() as connection:
                yield psycopg.RawCursor(connection)

    def _apply_migrations(self) -> None:
        with self._pool.acquire_connection() as connection:
            if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
                raise StorageError(f"{self.name} has the encoding {encoding}: create it with ENCODING 'UTF8'")
            if not self._find_pending_migrations(connection):
                return
            connection.timeout = BULK_TIMEOUT_SECONDS
            connection.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({LOG_LOCK})")
            connection.execute("CREATE TABLE IF NOT EXISTS log_versions (version INTEGER PRIMARY KEY)")
            # Another replica may have applied them while this one waited for the lock.
            for new_version, script in self._find_pending_migrations(connection):
                connection.execute(f"{script}; INSERT INTO log_versions VALUES ({new_version})")
            connection.commit()

    def _find_pending_migrations(self, connection: TimeoutConnection) -> list[tuple[int, str]]:
        version = 0
        if connection.execute("SELECT 1 WHERE to_regclass('log_versions') NOTNULL").fetchall():
            ((version,),) = connection.execute("SELECT coalesce(max(version), 0) FROM log_versions").fetchall()
        return get_pending_migrations(POSTGRES_MIGRATIONS, version, self.name)


@cache
def _translate_sql(sql: str) -> str:
    numbers = count(1)
    return re.sub(r"\?(\d*)", lambda match: f"${match[1] or next(numbers)}", sql)
