"""A temporary PostgreSQL server with pgvector, on a free loopback port."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from kvcompact.storage import create_transfer_directory

PASSWORD = "pw" + secrets.token_hex(8)
# PostgreSQL refuses to run as root. These are the ids of `nobody`.
SERVER_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.name == "posix" and os.geteuid() == 0 else {}
START_TIMEOUT_SECONDS = 120


def find_binary_directory():
    """Return `$KVCOMPACT_POSTGRES_BIN`, or the directory of `postgres` on the PATH. Skip the test if that fails."""
    if directory := os.environ.get("KVCOMPACT_POSTGRES_BIN"):
        return Path(directory)
    pytest.importorskip("psycopg")
    if (program := shutil.which("postgres")) and (pg_config := Path(program).resolve().parent / "pg_config").exists():
        share_directory = subprocess.check_output([pg_config, "--sharedir"], text=True).strip()
        if Path(share_directory, "extension/vector.control").exists():
            return pg_config.parent
    pytest.skip("needs PostgreSQL with pgvector, on the PATH or in $KVCOMPACT_POSTGRES_BIN")


class PostgresServer:
    def __init__(self, binary_directory, directory):
        self._binary_directory = binary_directory
        self.directory = directory
        if SERVER_USER:
            shutil.chown(directory, SERVER_USER["user"])
        (directory / "password").write_text(PASSWORD)
        (directory / "password").chmod(0o644)
        options = ["--username=tester", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        assert self._start_program("initdb", "--no-sync", *options).wait() == 0, self.read_output()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.start()

    def read_output(self):
        return (self.directory / "output").read_text(errors="replace")

    def format_url(self, database="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute_sql(self, sql):
        import psycopg

        with psycopg.connect(self.format_url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def read_database_files(self):
        """Return the contents of the database's files, after the `VACUUM FULL` that the documentation prescribes."""
        self.execute_sql("VACUUM FULL messages, instructions, chunks, embeddings, bookmarks")
        self.execute_sql("CHECKPOINT")
        ((oid,),) = self.execute_sql("SELECT oid FROM pg_database WHERE datname = current_database()")
        return b"".join(path.read_bytes() for path in (self.directory / f"data/base/{oid}").iterdir())

    def start(self):
        import psycopg

        settings = f"port={self.port} listen_addresses=127.0.0.1 unix_socket_directories= fsync=off autovacuum=off"
        self._process = self._start_program("postgres", *(f"--{setting}" for setting in settings.split()))
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while True:
            with suppress(psycopg.OperationalError):
                self.execute_sql("SELECT 1")
                return
            assert self._process.poll() is None and time.monotonic() < deadline, self.read_output()
            time.sleep(0.05)

    def stop(self):
        """Stop without a checkpoint, as in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def simulate_crash(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def simulate_hang(self):
        """Suspend the server. The kernel still accepts its connections, and acknowledges their data."""
        processes = [psutil.Process(self._process.pid)]
        processes[0].suspend()
        try:
            processes += processes[0].children()
            _signal_processes(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_processes(processes, signal.SIGCONT)

    def _start_program(self, name, *arguments):
        with (self.directory / "output").open("a") as output:
            command = [self._binary_directory / name, "-D", "data", *arguments]
            return subprocess.Popen(command, cwd=self.directory, stdout=output, stderr=output, **SERVER_USER)


def _signal_processes(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@contextmanager
def run_postgres_server():
    binary_directory = find_binary_directory()
    # `SERVER_USER` cannot enter pytest's temporary directories. This one is in RAM if possible.
    with create_transfer_directory() as directory:
        server = PostgresServer(binary_directory, Path(directory))
        try:
            yield server
        finally:
            server.stop()
