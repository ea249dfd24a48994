"""The in-memory state of a conversation. Parsing, hashing and logging apply only to a request's new messages."""

import copy
import hashlib
import json
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from itertools import compress
from operator import ne

from kvcompact.memory.chunks import Chunk, upgrade_chunk
from kvcompact.memory.embedding import Embedder
from kvcompact.memory.passage_index import PassageIndex
from kvcompact.memory.pinned_state import PinnedState
from kvcompact.memory.store import ConversationStore, MessageNode
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.memory.token_usage import PrefillCounter
from kvcompact.messages import Json, Message, read_messages

MAX_CACHED_HISTORIES = 64
MAX_CACHED_MESSAGES = 200_000
# A request that diverges from a cached history more than this many messages before its end gets a new history.
MAX_REWIND_MESSAGES = 8
# A history with an in-memory log is evicted once that log has this many messages on abandoned branches.
MAX_ABANDONED_MESSAGES = 256


def hash_message(parent_key: bytes, message: Message) -> bytes:
    """Return the chained hash of `message`. It excludes reasoning, because many clients do not resend it."""
    fields = message.role, message.text, message.name, message.tool_calls, message.tool_call_id, str(message.timestamp)
    return hashlib.sha256(parent_key + json.dumps(fields).encode()).digest()[:20]


def can_reuse_node(node: MessageNode, message: Message, now: datetime | None) -> bool:
    """Return whether `node` can represent `message`. Relative dates make the same text on another day a new message."""
    return bool(message.timestamp or not now or (node.arrival_time or "").startswith(now.date().isoformat()))


class ConversationHistory:
    """The messages after the leading system messages. Message number n is at index n - 1."""

    def __init__(self, log: ConversationStore, estimator: TokenEstimator, settings: str) -> None:
        self.log = log
        self._estimator = estimator
        self._settings = settings
        self._compaction_settings = f"{settings}, compactions"
        self.records: list[Json] = []
        self.messages: list[Message] = []
        self.nodes: list[MessageNode] = []
        self.token_offsets = [0]  # Element i is the estimated token count of `messages[:i]`.
        self.chunks: list[Chunk] = []
        self.state = PinnedState()
        self.prefill_counter = PrefillCounter(estimator)
        # By message index: the compacted history for which recall ran, and the text that it returned.
        self.recalled_texts: dict[int, tuple[object, str]] = {}
        self._compactions: list[Chunk] = []
        self._index: PassageIndex | None = None

    @property
    def num_compacted(self) -> int:
        """The number of messages that `chunks` cover."""
        return self.chunks[-1].last if self.chunks else 0

    def get_common_prefix_length(self, records: Sequence[Json]) -> int:
        mismatch_indices = compress(range(len(records)), map(ne, self.records, records))
        return next(mismatch_indices, min(len(self.records), len(records)))

    def sync_messages(
        self,
        records: Sequence[Json],
        num_system_messages: int,
        now: datetime | None,
        owner: str = "",
        base_path: Sequence[MessageNode] = (),
    ) -> MessageNode | None:
        """Set the history to `records` and log the new ones. Return the last node that was already logged.

        `records` must extend the logged path `base_path`, even if the log has other messages with the same keys.
        Call this method in a transaction.
        """
        num_reused = min(self.get_common_prefix_length(records), len(records) - 1)
        if num_reused and not self.log.has_node(self.nodes[num_reused - 1]):
            num_reused = 0
        while True:
            messages = read_messages(records[num_reused:], num_system_messages + num_reused)
            keys = [self.nodes[num_reused - 1].key if num_reused else b""]
            for message in messages:
                keys.append(hash_message(keys[-1], message))
            logged_nodes = self._find_logged_prefix(keys[1:], messages[-1], now)
            if base_path and base_path[-1] not in (*self.nodes[:num_reused], *logged_nodes):
                if num_reused:
                    num_reused = 0
                    continue
                logged_nodes = list(base_path)
            if not num_reused or not logged_nodes or logged_nodes[0].parent_id == self.nodes[num_reused - 1].id:
                break
            num_reused = 0  # The logged branch has the same prefix as this history, but from another day.
        self._truncate_messages(num_reused)
        self.nodes += logged_nodes
        last_logged_node = self.nodes[-1] if self.nodes else None
        start = len(self.nodes)
        arrival_time = None if messages[-1].timestamp else now
        new_keys = keys[start - num_reused + 1 :]
        self.nodes += self.log.append_messages(last_logged_node, new_keys, records[start:], arrival_time, owner)
        for message, node in zip(messages, self.nodes[num_reused:], strict=True):
            if node.arrival_time:
                message = replace(message, timestamp=datetime.fromisoformat(node.arrival_time))
            self.messages.append(message)
        self.records += copy.deepcopy(list(records[num_reused:]))
        return last_logged_node

    def update_token_offsets(self) -> None:
        for message in self.messages[len(self.token_offsets) - 1 :]:
            self.token_offsets.append(self.token_offsets[-1] + self._estimator.estimate_message(message))

    def load_chunks(self, end: int) -> None:
        """Set `chunks` to the stored chunks that lie within `messages[:end]`."""
        self._truncate_chunks(end)
        start = self.num_compacted
        for chunk in self.log.get_chunks(self.nodes[start:end], self._settings, start + 1):
            self._apply_chunk(upgrade_chunk(chunk, self.messages))

    def add_chunk(self, chunk: Chunk) -> None:
        """Append and store `chunk`. Even an empty one tells another replica where the compacted messages end."""
        self.log.add_chunk(self.nodes[chunk.last - 1], self._settings, chunk)
        self._apply_chunk(chunk)

    def load_compaction(self, end: int) -> Json | None:
        """Return the record of the latest compaction that was made for a prefix of `messages[:end]`."""
        self._compactions = [chunk for chunk in self._compactions if chunk.last <= end]
        start = self._compactions[-1].last if self._compactions else 0
        self._compactions += self.log.get_chunks(self.nodes[start:end], self._compaction_settings, start + 1)
        return json.loads(self._compactions[-1].text) if self._compactions else None

    def add_compaction(self, end: int, record: Json) -> None:
        """Store `record` as the compaction for `messages[:end]`, unless there is one. Call `load_compaction` first.

        It is stored as a chunk over the messages since the previous compaction. It is therefore deleted with the last
        of them, and a request for an earlier message never sees it.
        """
        if (start := self._compactions[-1].last if self._compactions else 0) < end:
            chunk = Chunk(start + 1, end, json.dumps(record, ensure_ascii=False), chunker_name="compaction")
            self.log.add_chunk(self.nodes[end - 1], self._compaction_settings, chunk)
            self._compactions.append(chunk)

    def update_index(self, embedder: Embedder | None) -> PassageIndex:
        """Add the new messages to the passage index, and return the index."""
        self._index = self._index or PassageIndex(embedder)
        self._index.add_messages(self.messages[self._index.num_messages :])
        return self._index

    def _find_logged_prefix(self, keys: list[bytes], last_message: Message, now: datetime | None) -> list[MessageNode]:
        """Return the nodes of the longest prefix of `keys` that is in the log."""
        length = bisect_left(keys, True, key=lambda key: self.log.find_node(key) is None)
        if (
            length == len(keys)
            and (node := self.log.find_node(keys[-1]))
            and not can_reuse_node(node, last_message, now)
        ):
            length -= 1
        head = self.log.find_node(keys[length - 1]) if length else None
        return self.log.get_path(head.id, length) if head else []

    def _apply_chunk(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.state.apply_updates(chunk.state_updates)

    def _truncate_chunks(self, end: int) -> None:
        """Remove the chunks that extend beyond `messages[:end]`, and rebuild `state` from the others."""
        if self.num_compacted > end:
            retained_chunks = self.chunks[: bisect_left(self.chunks, end + 1, key=lambda chunk: chunk.last)]
            self.chunks = []
            self.state = PinnedState()
            for chunk in retained_chunks:
                self._apply_chunk(chunk)

    def _truncate_messages(self, length: int) -> None:
        del self.records[length:], self.messages[length:], self.nodes[length:], self.token_offsets[length + 1 :]
        self._truncate_chunks(length)
        self._compactions = [chunk for chunk in self._compactions if chunk.last <= length]
        self.recalled_texts = {index: value for index, value in self.recalled_texts.items() if index < length}
        if self._index:
            self._index.truncate_messages(length)


class HistoryCache:
    """An LRU cache of histories, which serve one request at a time. If `log` is None, each has an in-memory log."""

    def __init__(self, log: ConversationStore | None, estimator: TokenEstimator, settings: str) -> None:
        self._log = log
        self._estimator = estimator
        self._settings = settings
        self._idle_histories: list[ConversationHistory] = []
        self._lock = threading.Lock()

    @contextmanager
    def acquire_history(self, records: Sequence[Json]) -> Iterator[ConversationHistory]:
        """Yield the idle history that shares the longest prefix with `records`, or a new one.

        If the block raises, the history is discarded, because it may contain changes that the log rolled back.
        """
        history = self._pop_closest_history(records)
        history = history or ConversationHistory(self._log or ConversationStore(None), self._estimator, self._settings)
        yield history
        if not self._log and history.nodes[-1].id > len(history.nodes) + MAX_ABANDONED_MESSAGES:
            return
        with self._lock:
            self._idle_histories.append(history)
            while (
                len(self._idle_histories) > MAX_CACHED_HISTORIES
                or sum(len(idle.records) for idle in self._idle_histories[:-1]) > MAX_CACHED_MESSAGES
            ):
                del self._idle_histories[0]

    def _pop_closest_history(self, records: Sequence[Json]) -> ConversationHistory | None:
        with self._lock:
            prefix_lengths = {
                history: length
                for history in reversed(self._idle_histories)
                if (length := history.get_common_prefix_length(records))
                and length >= len(history.records) - MAX_REWIND_MESSAGES
            }
            if closest := max(prefix_lengths, key=prefix_lengths.__getitem__, default=None):
                self._idle_histories.remove(closest)
            return closest
