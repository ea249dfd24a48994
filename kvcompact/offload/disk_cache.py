"""A size-limited directory of checksummed files, which processes may share. Any file may be deleted at any time."""

import logging
import os
import shutil
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from kvcompact.errors import StorageError
from kvcompact.offload.owner_index import ALL_OWNERS, open_owner_index
from kvcompact.storage import PARTIAL_SUFFIX, create_private_directory, get_data_directory, write_atomically

FORMAT_VERSION = 2
_HEADER = struct.Struct("<4sII")  # magic, format version, CRC-32 of the file's name and content
_MAGIC = b"KVCB"
_SUFFIX = ".kv"
_LOCK_FILE_NAME = ".lock"
# A client that changes its system prompt at every turn would otherwise leave a copy of its history each time.
MAX_VARIANTS = 3
# Writes stop when the file system has less free space than this.
RESERVE_BYTES = 2**28
PAUSE_SECONDS = 60
# The directory is rescanned after this fraction of its capacity has been written, to count other processes' files.
RESCAN_FRACTION = 1 / 16

log = logging.getLogger(__name__)


def get_default_cache_directory() -> Path:
    return get_data_directory() / "kv-cache"


def delete_owners(owners: Sequence[str], groups: Sequence[str] = ()) -> bool:
    """Delete from the default directory the blocks that only `owners` own, and the whole of `groups`.

    Queued and future writes of `owners` are dropped, in every process. Return whether any of them owned a block.
    """
    directory = get_default_cache_directory()
    if not directory.is_dir():
        return False
    with _lock_for_deletion(directory), open_owner_index(directory) as index:
        owner_count, block_names = index.remove_owners(owners)
        for name in block_names:
            _remove_file(directory / f"{name}{_SUFFIX}")
        for parent in {(directory / name).parent for name in block_names}:
            for partial in parent.glob(f".*{PARTIAL_SUFFIX}"):
                _remove_file(partial)
        for group in groups:
            if (directory / group).is_dir():
                shutil.rmtree(directory / group)
    return owner_count > 0


def clear_cache(owners: Sequence[str] = ()) -> None:
    """Empty the default directory, and drop the future writes of `owners` and of every running request."""
    directory = get_default_cache_directory()
    if not directory.is_dir():
        return
    with _lock_for_deletion(directory):
        for path in directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK_FILE_NAME:
                path.unlink()
        with open_owner_index(directory) as index:
            index.remove_owners([ALL_OWNERS, *owners])


@contextmanager
def _lock_for_deletion(directory: Path) -> Iterator[None]:
    try:
        with _create_lock(directory):
            yield
    except OSError as error:
        raise StorageError(f"cannot delete saved KV from {directory}: {error}") from error


def _create_lock(directory: Path) -> BaseFileLock:
    return FileLock(directory / _LOCK_FILE_NAME, mode=0o600)


def _remove_file(path: Path) -> None:
    """Delete `path`, and its variant and group directories if they become empty."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()
        path.parent.parent.rmdir()


class DiskCache:
    """Names are `group/variant/file`. Only one thread at a time may call `claim_blocks` or `write_file`."""

    def __init__(self, directory: Path, capacity_bytes: int) -> None:
        self.directory = directory
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        self.num_corrupt_files = 0
        self._unscanned_bytes = 0
        self._paused_until = 0.0
        create_private_directory(directory)
        self._lock = _create_lock(directory)
        with self._lock:
            self._evict_files(0)

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def touch_file(self, name: str) -> bool:
        """Mark a file as recently used, and return whether it exists."""
        try:
            os.utime(self._get_path(name))
        except OSError:
            return False
        return True

    def has_file(self, name: str) -> bool:
        return os.access(self._get_path(name), os.R_OK)

    def read_file(self, name: str) -> bytes | None:
        """Return the content, or None if the file is missing or corrupt. A corrupt file is deleted."""
        path = Path(self._get_path(name))
        try:
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
                content = file.read()
            if header == _build_header(name, content):
                return content
            self.num_corrupt_files += 1
            path.unlink()
        except OSError:
            pass
        return None

    def claim_blocks(self, owner: str, request_time: float, names: Sequence[str]) -> None:
        """Record `owner` as an owner of `names`, whether or not they are written yet."""
        with self._pause_on_error(), self._acquire_lock(), open_owner_index(self.directory) as index:
            index.add_claims(owner, request_time, names)

    def write_file(self, name: str, content: bytes) -> None:
        """Store a block that has an owner, evicting the least recently used files if necessary."""
        path = Path(self._get_path(name))
        size = _HEADER.size + len(content)
        if self.is_paused or size > self.capacity_bytes:
            return
        with self._pause_on_error(), self._acquire_lock():
            if shutil.disk_usage(self.directory).free < size + RESERVE_BYTES:
                raise OSError(f"the disk is nearly full: less than {size + RESERVE_BYTES:,} bytes are free")
            if (
                self.size_bytes + size > self.capacity_bytes
                or self._unscanned_bytes > self.capacity_bytes * RESCAN_FRACTION
            ):
                self._evict_files(size)
            with open_owner_index(self.directory) as index:
                if not index.has_owner(name):
                    return
            if not path.parent.exists():
                self._add_variant(path.parent)
            # The file is not synced, because the checksum detects one that a power failure has truncated.
            write_atomically(path, _build_header(name, content) + content, private=True, sync=False)
            self.size_bytes += size
            self._unscanned_bytes += size

    @contextmanager
    def _pause_on_error(self) -> Iterator[None]:
        """Log an `OSError` and pause saving, instead of raising it."""
        try:
            yield
        except OSError as error:
            log.warning("cannot write to %s, so no KV is saved for %d s: %s", self.directory, PAUSE_SECONDS, error)
            self._paused_until = time.monotonic() + PAUSE_SECONDS

    def _acquire_lock(self) -> AbstractContextManager[object]:
        create_private_directory(self.directory)
        return self._lock.acquire()

    def _get_path(self, name: str) -> str:
        return f"{self.directory}/{name}{_SUFFIX}"

    def _add_variant(self, directory: Path) -> None:
        for old_variant in sorted(directory.parent.glob("*/"), key=lambda path: -path.stat().st_mtime_ns)[
            MAX_VARIANTS - 1 :
        ]:
            self.size_bytes -= sum(size for _, size, _ in _scan_files(old_variant))
            shutil.rmtree(old_variant)
        create_private_directory(directory)

    def _evict_files(self, incoming_bytes: int) -> None:
        files = sorted(_scan_files(self.directory))
        self.size_bytes = sum(size for _, size, _ in files)
        self._unscanned_bytes = 0
        # Evicting more than necessary keeps scans infrequent.
        target = (
            self.capacity_bytes * (1 - RESCAN_FRACTION) - incoming_bytes
            if self.size_bytes + incoming_bytes > self.capacity_bytes
            else self.size_bytes
        )
        evicted_count = 0
        for _, size, name in files:
            if self.size_bytes <= target:
                break
            _remove_file(Path(name))
            self.size_bytes -= size
            evicted_count += 1
        names = [self._get_name(path) for _, _, path in files]
        with self._pause_on_error(), open_owner_index(self.directory) as index:
            index.remove_blocks(names[:evicted_count])
            index.prune_rows(names[evicted_count:])

    def _get_name(self, path: str) -> str:
        return path.removeprefix(f"{self.directory}/").removesuffix(_SUFFIX)


def _build_header(name: str, content: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(content, zlib.crc32(name.encode())))


def _scan_files(directory: Path | str) -> list[tuple[int, int, str]]:
    """Return each file's last use, size and path, and delete partial files. The caller holds the lock."""
    files = []
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            if entry.is_dir(follow_symlinks=False):
                files += _scan_files(entry.path)
            elif entry.name.endswith(PARTIAL_SUFFIX):
                Path(entry.path).unlink()
            elif entry.name.endswith(_SUFFIX):
                status = entry.stat()
                files.append((status.st_mtime_ns, status.st_size, entry.path))
    return files
