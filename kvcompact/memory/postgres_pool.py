"""A pool of PostgreSQL connections that fails quickly during an outage, and reconnects on the next request.

`psycopg_pool` does neither: its callers wait while it reconnects in the background, with exponential backoff.
"""

import os
import re
import selectors
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from kvcompact.errors import ConfigError, StorageError, StorageUnavailableError

MAX_CONNECTIONS = 8
DEFAULT_TIMEOUT_SECONDS = 5
MIN_TIMEOUT_SECONDS = 2  # The minimum of `connect_timeout` in psycopg.
# During an outage, one thread reconnects. Others wait for it until this long after it began, and then fail.
RECONNECT_WAIT_SECONDS = 0.5
# A URL with an unescaped delimiter in its password would be parsed with a part of that password as another field.
_UNAMBIGUOUS_URL = re.compile(r"\w+://([^@/?]*@)?[^@]*")


class TimeoutConnection(psycopg.Connection[Any]):
    """Closes itself if a round trip exceeds `timeout`. A server that hangs enforces no `statement_timeout`."""

    timeout: float = DEFAULT_TIMEOUT_SECONDS

    def wait[T](self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        deadline = time.monotonic() + self.timeout
        try:
            return super().wait(gen, interval, self.timeout)
        except psycopg.OperationalError:
            if time.monotonic() < deadline:
                raise
            self.close()
            raise psycopg.OperationalError(f"no response within {self.timeout:g} s") from None

    def is_reusable(self) -> bool:
        """Check an idle connection without a round trip. Its socket is readable only if the server has closed it."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.fileno(), selectors.EVENT_READ)
            return not selector.select(0)


class ConnectionPool:
    """Thread-safe. The URL's `connect_timeout` also limits each round trip, and the wait for a free connection."""

    def __init__(self, url: str) -> None:
        self._parameters = _parse_url(url)
        self.timeout: int = self._parameters["connect_timeout"]
        host, port, database = (self._parameters.get(key, "") for key in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{port and ':'}{port}/{database}"
        self._idle_connections: list[TimeoutConnection] = []
        self._semaphore = threading.Semaphore(MAX_CONNECTIONS)
        self._outage_reason = ""  # Set from a lost or failed connection until the next successful one.
        self._reconnect_lock = threading.Lock()
        self._reconnect_start_time = 0.0

    @contextmanager
    def acquire_connection(self) -> Iterator[TimeoutConnection]:
        """Yield a connection in autocommit mode. A transaction that the block leaves open is rolled back."""
        if not self._semaphore.acquire(timeout=self.timeout):
            raise self._create_unavailable_error(f"all {MAX_CONNECTIONS} connections were busy for {self.timeout} s")
        try:
            connection = self._reconnect() or self._pop_reusable_connection() or self._connect()
            try:
                connection.timeout = self.timeout
                with self.translate_errors(connection):
                    yield connection
            finally:
                self._release_connection(connection)
        finally:
            self._semaphore.release()

    @contextmanager
    def translate_errors(self, connection: TimeoutConnection) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            reason = _describe_error(error)
            # After a failover, an existing connection may lead to a standby.
            if connection.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                connection.close()
                raise self._record_outage(reason) from None
            if isinstance(error, psycopg.OperationalError) and not isinstance(error, psycopg.errors.DiskFull):
                raise self._create_unavailable_error(reason) from None
            raise StorageError(f"cannot use the conversation log {self.name}: {reason}") from None

    def close_idle_connections(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    def _reconnect(self) -> TimeoutConnection | None:
        """Return a new connection if there is an outage. Otherwise each queued request would wait for the timeout."""
        if not self._outage_reason:
            return None
        if not self._reconnect_lock.acquire(blocking=False):
            remaining_seconds = self._reconnect_start_time + RECONNECT_WAIT_SECONDS - time.monotonic()
            if not self._reconnect_lock.acquire(timeout=max(0, remaining_seconds)):
                raise self._create_unavailable_error(self._outage_reason)
        try:
            if not self._outage_reason:
                return None
            self._reconnect_start_time = time.monotonic()
            connection = self._connect()
            self._outage_reason = ""
            return connection
        finally:
            self._reconnect_lock.release()

    def _pop_reusable_connection(self) -> TimeoutConnection | None:
        with suppress(IndexError):
            while not (connection := self._idle_connections.pop()).is_reusable():
                connection.close()
            return connection
        return None

    def _connect(self) -> TimeoutConnection:
        try:
            # A prepared statement would keep the plan that suited the tables while they were small.
            return TimeoutConnection.connect(autocommit=True, prepare_threshold=None, **self._parameters)
        except (psycopg.Error, UnicodeError) as error:
            raise self._record_outage(_describe_error(error)) from None

    def _release_connection(self, connection: TimeoutConnection) -> None:
        if connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            connection.timeout = self.timeout
            with suppress(psycopg.Error):
                connection.rollback()
        if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
            self._idle_connections.append(connection)
        else:
            connection.close()

    def _record_outage(self, reason: str) -> StorageUnavailableError:
        self._outage_reason = reason
        self.close_idle_connections()
        return self._create_unavailable_error(reason)

    def _create_unavailable_error(self, reason: str) -> StorageUnavailableError:
        return StorageUnavailableError(f"the conversation log {self.name} is unavailable: {reason}")


def _parse_url(url: str) -> dict[str, Any]:
    """Return the connection parameters. An error quotes neither `url` nor libpq's message, which contains it."""
    parameters: dict[str, Any] = {"application_name": "kvcompact", "keepalives_idle": 60}
    try:
        parameters |= conninfo_to_dict(url)
        timeout = int(
            parameters.get("connect_timeout") or os.environ.get("PGCONNECT_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS
        )
        is_valid = bool(_UNAMBIGUOUS_URL.fullmatch(url) and re.fullmatch("[0-9,]*", parameters.get("port", "")))
    except (psycopg.Error, ValueError):
        is_valid = False
    if not is_valid:
        raise ConfigError(
            "the URL of the conversation log is invalid: expected postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
            "optional libpq parameters, and with special characters percent-encoded (@ as %40, / as %2F, % as %25)"
        )
    if timeout < MIN_TIMEOUT_SECONDS:
        raise ConfigError(f"connect_timeout must be at least {MIN_TIMEOUT_SECONDS} seconds, not {timeout}")
    return parameters | {"connect_timeout": timeout, "client_encoding": "UTF8"}


def _describe_error(error: Exception) -> str:
    """Return one line without the server's DETAIL field, which may quote a row."""
    primary_message = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return primary_message or str(error).partition("\n")[0]
