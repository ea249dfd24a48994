"""Fixes the date that a chat template prints for a conversation, so that its cached KV stays valid after midnight."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from datetime import datetime
from threading import Lock

from kvcompact.messages import Message
from kvcompact.offload.block_store import BlockStore

MAX_CACHED_DATES = 65_536
# A request is compared with this many of its latest turns, so that an edit of one of them keeps the date.
MAX_EARLIER_TURNS = 256
# A file takes one block of the file system, so it is padded for the disk cache's size limit to count that.
_FILE_BYTES = 4000


class ConversationDates:
    """A request has the date of the earlier request whose messages it extends. All methods are thread-safe."""

    def __init__(self, block_store: BlockStore) -> None:
        self._block_store = block_store
        self._dates: OrderedDict[str, datetime] = OrderedDict()  # Keyed by file name.
        self._lock = Lock()

    def find_date(self, messages: Sequence[Message], cache_salt: str) -> tuple[str, datetime]:
        """Return the key of `messages` for `save_date`, and their conversation's date, or else the current one."""
        digest = hashlib.sha256(repr(cache_salt).encode())
        earlier_keys = []
        for message in messages:
            if message.role == "assistant":
                earlier_keys.append(_format_key(digest.hexdigest()))
            digest.update(repr((message.role, message.text, message.tool_calls)).encode())
        dates = map(self._load_date, reversed(earlier_keys[-MAX_EARLIER_TURNS:]))
        return _format_key(digest.hexdigest()), next(filter(None, dates), datetime.now())

    def save_date(self, key: str, date: datetime, owner: str | None) -> None:
        """Remember `date`. Unless `owner` is None, also save it in the disk cache, for after a restart."""
        with self._lock:
            self._dates.pop(key, None)
            self._dates[key] = date
            if len(self._dates) > MAX_CACHED_DATES:
                self._dates.popitem(last=False)
        if owner is not None:
            self._block_store.queue_file(key, date.isoformat().encode().ljust(_FILE_BYTES), owner)

    def _load_date(self, key: str) -> datetime | None:
        if date := self._dates.get(key):
            return date
        disk_cache = self._block_store.disk_cache
        content = disk_cache.read_file(key) if disk_cache else None
        return datetime.fromisoformat(content.decode().rstrip()) if content else None


def _format_key(digest: str) -> str:
    return f"dates/0/{digest[:32]}"
