"""The data directory, atomic file writes and directory locks."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kvcompact.errors import ConfigError

PARTIAL_SUFFIX = ".partial"
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# Containers often limit /dev/shm to 64 MiB.
MIN_SHARED_MEMORY_BYTES = 4 * 2**30


def expand_home(path: str | Path) -> str:
    """Expand a leading `~` or `~user` as a shell does: a hub name, or a file such as `~notes.txt`, is unchanged."""
    return os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown user.)


def get_data_directory() -> Path:
    """Return `$KVCOMPACT_HOME` or the platform's user data directory. It may not exist yet."""
    if configured_path := os.environ.get("KVCOMPACT_HOME"):
        return Path(configured_path).expanduser()
    # The import is deferred, so that the engine and its benchmarks run with torch and transformers alone.
    from platformdirs import user_data_path

    return user_data_path("kvcompact")


def create_private_directory(directory: Path) -> None:
    """Create `directory` and its missing parents with mode 0700."""
    if not directory.is_dir():
        create_private_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)


def create_transfer_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a private directory for passing KV between processes: in RAM if possible, so that no KV reaches a disk."""
    directory = SHARED_MEMORY_DIRECTORY
    is_usable = os.access(directory, os.W_OK) and shutil.disk_usage(directory).free >= MIN_SHARED_MEMORY_BYTES
    return tempfile.TemporaryDirectory(prefix="kvcompact-", dir=directory if is_usable else None)


def write_atomically(path: Path, content: bytes, *, private: bool = False, sync: bool = True) -> None:
    """Replace `path` with `content`. If the process is killed, `path` has either its old or its new content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        partial_path.touch(0o600 if private else 0o666)
        with partial_path.open("wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def create_archive_directory(path: Path) -> Path:
    """Create a new directory for the file `path` under `previous/` beside it, named by its modification time."""
    timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(path.stat().st_mtime))
    parent_directory = path.parent / "previous"
    parent_directory.mkdir(exist_ok=True)
    archive_directory = parent_directory / timestamp
    suffix_number = 1
    while archive_directory.exists():
        suffix_number += 1
        archive_directory = parent_directory / f"{timestamp}-{suffix_number}"
    archive_directory.mkdir()
    return archive_directory


def check_writable(directory: Path) -> None:
    """Create `directory` and raise `OSError` if it is not writable, so that a long job fails before it starts."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, and delete the partial files that a killed writer left in it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise ConfigError(f"another kvcompact process is writing to {directory}") from None
    with lock:
        for partial_path in directory.glob(f".*{PARTIAL_SUFFIX}"):
            partial_path.unlink()
        yield
