"""The conversation log. Messages form a tree, so conversations with a common prefix store it once.

An owner is a request id, a compaction item id, or a session id for callers without ids. Each row of `owners` retains
one message, its ancestors and the request's system messages. A session groups such rows, and ends with its last one.
"""

import json
import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from kvcompact.errors import InputError
from kvcompact.memory.chunks import Chunk
from kvcompact.memory.embedding import EmbeddingKey
from kvcompact.memory.log_location import open_database
from kvcompact.memory.token_usage import QueryCost
from kvcompact.messages import Json

# The fields of a record that its key covers, so every conversation that shares the message has sent them.
SHARED_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "timestamp")
# A scalar subquery makes each step of a recursion an index lookup. For a join, PostgreSQL may scan the table instead.
_PARENT_ID = "(SELECT parent FROM messages WHERE messages.id = path.id)"
# Selects the last ?2 messages of the path that ends at message ?1, or the full path if ?2 is -1.
_WITH_PATH = f"""WITH RECURSIVE path (id, depth) AS (
    SELECT CAST(?1 AS BIGINT), 1 UNION ALL SELECT {_PARENT_ID}, depth + 1 FROM path WHERE id NOTNULL AND depth != ?2
)"""


class MessageNode(NamedTuple):
    id: int
    parent_id: int | None
    key: bytes  # A hash of the message and its ancestors.
    arrival_time: str | None  # Set if the message was the last of its request and has no timestamp.


class Instructions(NamedTuple):
    """The leading system messages of a request."""

    sha256: bytes
    records: Sequence[Json]


@dataclass(frozen=True)
class Session:
    """One branch of the message tree."""

    id: str
    head_id: int
    num_messages: int
    created: str
    updated: str
    settings: str


class ConversationStore:
    """The queries on the log's tables, for every `Database`.

    A transaction that appends messages passes the key of the conversation's first message as its `lock_key`.
    """

    def __init__(self, location: str | Path | None) -> None:
        """`location` is a SQLite file, a PostgreSQL URL, or None for a log in memory."""
        self.database = open_database(location)
        self.open_transaction = self.database.open_transaction
        self.execute_sql = self.database.execute_sql

    def close(self) -> None:
        self.database.close()

    def has_node(self, node: MessageNode) -> bool:
        # The key is compared too, because a database that was restored from a backup assigns ids again.
        return bool(self.execute_sql("SELECT 1 FROM messages WHERE id = ? AND key = ?", node.id, node.key))

    def find_node(self, key: bytes) -> MessageNode | None:
        """Return the newest node with `key`. There are several if the same messages arrived on different days."""
        sql = "SELECT id, parent, key, arrived FROM messages WHERE key = ? ORDER BY id DESC LIMIT 1"
        rows = self.execute_sql(sql, key)
        return MessageNode(*rows[0]) if rows else None

    def get_path(self, head_id: int, max_length: int = -1) -> list[MessageNode]:
        """Return the nodes from the root to `head_id`, or only the last `max_length` of them."""
        sql = f"{_WITH_PATH} SELECT id, parent, key, arrived FROM messages JOIN path USING (id) ORDER BY id"
        return [MessageNode(*row) for row in self.execute_sql(sql, head_id, max_length)]

    def get_record(self, node_id: int) -> Json:
        return dict(json.loads(self.execute_sql("SELECT record FROM messages WHERE id = ?", node_id)[0][0]))

    def get_records(self, head_id: int, with_timestamps: bool = True) -> list[Json]:
        """Return the verbatim records up to `head_id`. `with_timestamps` adds known arrival times as `timestamp`."""
        sql = f"{_WITH_PATH} SELECT record, arrived FROM messages JOIN path USING (id) ORDER BY id"
        return [
            json.loads(record) | ({"timestamp": arrival_time} if arrival_time and with_timestamps else {})
            for record, arrival_time in self.execute_sql(sql, head_id, -1)
        ]

    def append_messages(
        self,
        parent: MessageNode | None,
        keys: Sequence[bytes],
        records: Sequence[Json],
        arrival_time: datetime | None,
        author: str = "",
    ) -> list[MessageNode]:
        """Log `records` as a path below `parent`. `arrival_time` is that of the last one."""
        if not records:
            return []
        with self.open_transaction():
            node_ids = self.database.reserve_message_ids(len(records))
            parent_ids = [parent.id if parent else None, *node_ids[:-1]]
            timestamps = [*[None] * (len(records) - 1), arrival_time and arrival_time.isoformat(timespec="seconds")]
            nodes = list(map(MessageNode._make, zip(node_ids, parent_ids, keys, timestamps, strict=True)))
            rows = (
                (*node, _serialize_record(record), author if author and record.keys() - SHARED_FIELDS else None)
                for node, record in zip(nodes, records, strict=True)
            )
            sql = "INSERT INTO messages (id, parent, key, arrived, record, author) VALUES (?, ?, ?, ?, ?, ?)"
            self.database.execute_batch(sql, rows)
        return nodes

    def append_message(
        self, parent: MessageNode | None, key: bytes, record: Json, arrival_time: datetime | None, author: str = ""
    ) -> MessageNode:
        return self.append_messages(parent, [key], [record], arrival_time, author)[0]

    def share_record(self, node: MessageNode, owner: str) -> None:
        """Keep all fields of `node` when its author is deleted, because `owner` has them too."""
        self.execute_sql("UPDATE messages SET author = NULL WHERE id = ? AND author != ?", node.id, owner)

    def advance_session(
        self,
        previous_head: MessageNode | None,
        head: MessageNode,
        num_messages: int,
        settings: str,
        instructions: Instructions,
        preferred_session_id: str = "",
        owner: str = "",
    ) -> str:
        """Extend a session that ends at `previous_head` to `head`, or start a new one, and return its id.

        `owner`, or by default the session, becomes an owner of `head`.
        """
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        row = self._choose_session(previous_head, head, instructions.sha256, preferred_session_id, owner)
        session_id, previous_sha256 = row or (secrets.token_hex(6), None)
        sql = """INSERT INTO sessions VALUES (?1, ?2, ?3, ?4, ?4, ?5, ?6) ON CONFLICT (id) DO UPDATE
            SET tip = ?2, length = ?3, updated = ?4, settings = ?5, instructions = ?6"""
        self.execute_sql(sql, session_id, head.id, num_messages, now, settings, instructions.sha256)
        if previous_sha256 != instructions.sha256:
            sql = "INSERT INTO instructions VALUES (?, ?, ?, ?)"
            self.execute_sql(
                sql, session_id, num_messages, _serialize_record(instructions.records), instructions.sha256
            )
        sql = "INSERT INTO owners VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING"
        self.execute_sql(sql, owner or session_id, head.id, session_id, num_messages, instructions.sha256)
        return session_id

    def _choose_session(
        self,
        previous_head: MessageNode | None,
        head: MessageNode,
        instructions_sha256: bytes,
        preferred_session_id: str,
        owner: str,
    ) -> tuple[str, bytes] | None:
        """Return the id and instructions hash of the session to extend, or None if it may be another client's."""
        if not previous_head:
            return None
        sql = """SELECT id, instructions FROM sessions WHERE tip IN (?1, ?2)
            AND (id = ?3 OR id IN (SELECT session FROM owners WHERE owners.id = ?4)) ORDER BY id = ?3 DESC"""
        rows = self.execute_sql(sql, previous_head.id, head.id, preferred_session_id, owner)
        if rows or preferred_session_id:
            return rows[0] if rows else None
        sql = "SELECT id, instructions FROM sessions WHERE tip = ? ORDER BY rowid DESC"
        rows = self.execute_sql(sql, previous_head.id)
        rows = [row for row in rows if row[1] == instructions_sha256] or rows
        if not rows:
            return None
        is_duplicate_request = previous_head.id == head.id and self.get_record(head.id)["role"] != "assistant"
        return None if owner and (len(rows) > 1 or is_duplicate_request) else rows[0]

    def list_sessions(self, id_prefix: str = "") -> list[Session]:
        """Return the sessions whose id starts with `id_prefix`, most recently extended first."""
        sql = """SELECT id, tip, length, created, updated, settings FROM sessions
            WHERE substr(id, 1, length(?1)) = ?1 ORDER BY tip DESC"""
        return [Session(*row) for row in self.execute_sql(sql, id_prefix)]

    def get_session(self, id_prefix: str) -> Session:
        sessions = self.list_sessions(id_prefix) if id_prefix else []
        if len(sessions) != 1:
            raise InputError(
                f"{len(sessions) or 'no'} sessions have an id that starts with {id_prefix!r}: "
                "see `kvcompact session list`"
            )
        return sessions[0]

    def get_instructions(self, session_id: str) -> list[tuple[int, list[Json]]]:
        """Return every version of the leading system messages, with the message count at which it first applied."""
        rows = self.execute_sql("SELECT since, records FROM instructions WHERE session = ? ORDER BY rowid", session_id)
        return [(num_messages, json.loads(records)) for num_messages, records in rows]

    def add_query(self, session_id: str, cost: QueryCost) -> None:
        sql = "INSERT INTO queries SELECT id, ?, ?, ?, ?, ? FROM sessions WHERE id = ? FOR KEY SHARE"
        self.execute_sql(sql, *cost, session_id)

    def get_queries(self, session_id: str) -> list[QueryCost]:
        sql = "SELECT raw, sent, spent, prefilled, full_prefilled FROM queries WHERE session = ? ORDER BY rowid"
        return [QueryCost(*row) for row in self.execute_sql(sql, session_id)]

    def add_chunk(self, last_node: MessageNode, settings: str, chunk: Chunk) -> None:
        sql = "INSERT INTO chunks (message, settings, record) SELECT id, ?, ? FROM messages WHERE id = ? FOR KEY SHARE"
        self.execute_sql(sql, settings, _serialize_record(chunk.to_record()), last_node.id)

    def get_chunks(self, nodes: Sequence[MessageNode], settings: str, first_number: int = 1) -> list[Chunk]:
        """Return consecutive chunks over `nodes`, which start at message `first_number`.

        If several chunks start at the same message, the oldest is used.
        """
        sql = "SELECT record FROM chunks WHERE message = ANY(?1) AND settings = ?2 ORDER BY id DESC"
        records = (json.loads(row[0]) for row in self.execute_sql(sql, [node.id for node in nodes], settings))
        records_by_first_number = {record["first"]: record for record in records}
        chunks = []
        while record := records_by_first_number.get(first_number):
            chunks.append(Chunk.from_record(record))
            first_number = chunks[-1].last + 1
        return chunks

    def put_embeddings(self, embedder_name: str, vectors: Mapping[EmbeddingKey, bytes]) -> None:
        """Implement `EmbeddingCache`. The column `model` holds the embedder's name and the text's hash."""
        rows = [
            (f"{embedder_name} {key.text_hash}", value, key.message_id)
            for key, vector in sorted(vectors.items())  # Concurrent writers must lock rows in the same order.
            if (value := self.database.encode_vector(vector)) is not None
        ]
        sql = "INSERT INTO embeddings SELECT id, ?, ? FROM messages WHERE id = ? ON CONFLICT DO NOTHING"
        with self.open_transaction():
            self.database.execute_batch(sql, rows)

    def get_embeddings(self, embedder_name: str, keys: Collection[EmbeddingKey]) -> dict[EmbeddingKey, bytes]:
        keys_by_row = {(key.message_id, f"{embedder_name} {key.text_hash}"): key for key in keys}
        sql = "SELECT message, model, vectors FROM embeddings WHERE message = ANY(?)"
        return {
            key: self.database.decode_vector(value)
            for message_id, model, value in self.execute_sql(sql, [key.message_id for key in keys])
            if (key := keys_by_row.get((message_id, model)))
        }

    def add_resume_point(self, id: str, node_id: int, session_id: str, record: Json) -> None:
        """Store `record` under `id`, unless the owner `id` has been deleted."""
        sql = """INSERT INTO bookmarks SELECT ?1, ?2, ?3, ?4
            WHERE EXISTS (SELECT 1 FROM owners WHERE id = ?1 AND message = ?2)"""
        self.execute_sql(sql, id, node_id, session_id, _serialize_record(record))

    def get_resume_point(self, id: str) -> tuple[int, str, Json] | None:
        """Return the node id, session id and record that are stored under `id`."""
        rows = self.execute_sql("SELECT message, session, record FROM bookmarks WHERE id = ?", id)
        return (rows[0][0], rows[0][1], json.loads(rows[0][2])) if rows else None

    def get_resume_point_ids(self, session_id: str) -> list[str]:
        """Return the ids of the session's resume points, oldest first."""
        return self._select_column("SELECT id FROM bookmarks WHERE session = ? ORDER BY rowid", session_id)

    def has_owner(self, owner: str) -> bool:
        return bool(self.execute_sql("SELECT 1 FROM owners WHERE id = ? LIMIT 1", owner))

    def get_owner_sessions(self, owner: str | None = None) -> list[str]:
        """Return the ids of the sessions in which `owner`, or by default any owner, retains a message."""
        if owner is None:
            return self._select_column("SELECT session FROM owners UNION SELECT id FROM sessions")
        return self._select_column("SELECT DISTINCT session FROM owners WHERE id = ?1 OR request = ?1", owner)

    def get_owner_ids(self, session_ids: Sequence[str]) -> list[str]:
        return self._select_column("SELECT DISTINCT id FROM owners WHERE session = ANY(?)", list(session_ids))

    def add_item_owner(self, item_id: str, request_id: str, node_id: int) -> None:
        """Make `item_id` an owner of `node_id`. Until `detach_item`, deleting `request_id` deletes the item too."""
        sql = """INSERT INTO owners SELECT ?, message, session, length, instructions, id FROM owners
            WHERE id = ? AND message = ? ON CONFLICT DO NOTHING"""
        self.execute_sql(sql, item_id, request_id, node_id)

    def detach_item(self, item_id: str) -> None:
        self.execute_sql("UPDATE owners SET request = NULL WHERE id = ?", item_id)

    def transfer_to_item(self, request_id: str, item_id: str) -> None:
        """Make `item_id` the only owner of the request's messages. Either id then deletes them."""
        self.execute_sql("UPDATE messages SET author = ? WHERE author = ?", item_id, request_id)
        sql = "DELETE FROM owners WHERE id = ? AND EXISTS (SELECT 1 FROM owners WHERE id = ?)"
        self.execute_sql(sql, request_id, item_id)

    def delete_owner(self, owner: str) -> int:
        """Remove `owner` and the data that has no other owner. Return the number of messages removed."""
        return self._delete_owner_rows("id = ?1 OR request = ?1", owner)

    def delete_sessions(self, session_ids: Sequence[str]) -> int:
        """Remove the sessions' owners and the data that has no other owner. Return the number of messages removed."""
        return self._delete_owner_rows("session = ANY(?1)", list(session_ids))

    def _delete_owner_rows(self, condition: str, parameter: str | list[str]) -> int:
        with self.open_transaction(exclusive=True):
            rows = self.execute_sql(f"DELETE FROM owners WHERE {condition} RETURNING id, session, message", parameter)
            self.database.execute_batch("DELETE FROM bookmarks WHERE id = ? AND session = ?", {row[:2] for row in rows})
            num_deleted_messages = self._delete_unowned_messages(list({row[2] for row in rows}))
            session_ids = {row[1] for row in rows}
            sql = """DELETE FROM sessions WHERE id = ANY(?)
                AND NOT EXISTS (SELECT 1 FROM owners WHERE session = sessions.id) RETURNING id"""
            for session_id in session_ids.difference(self._select_column(sql, list(session_ids))):
                self._truncate_session(session_id)
            self._remove_authored_fields(list({row[0] for row in rows}))
        self.database.purge_deleted_data()
        return num_deleted_messages

    def _delete_unowned_messages(self, node_ids: list[int]) -> int:
        """Delete those of `node_ids` and their ancestors that no owner retains. Return their number."""
        sql = f"""WITH RECURSIVE path (id) AS (
                SELECT id FROM messages WHERE id = ANY(?1) UNION SELECT {_PARENT_ID} FROM path WHERE id NOTNULL
            ) SELECT id, {_PARENT_ID}, (SELECT count(*) FROM messages WHERE parent = path.id) FROM path
            WHERE id NOTNULL AND NOT EXISTS (SELECT 1 FROM owners WHERE message = path.id) ORDER BY id DESC"""
        deleted_child_counts: Counter[int] = Counter()
        deleted_ids = []
        for node_id, parent_id, child_count in self.execute_sql(sql, node_ids):  # A child precedes its parent.
            if child_count == deleted_child_counts[node_id]:
                deleted_ids.append(node_id)
                deleted_child_counts[parent_id] += 1
        self.execute_sql("DELETE FROM messages WHERE id = ANY(?)", deleted_ids)
        return len(deleted_ids)

    def _truncate_session(self, session_id: str) -> None:
        """Reduce the session to the messages and system messages of its remaining owners."""
        sql = """SELECT message, owners.length FROM owners JOIN sessions ON sessions.id = session
            WHERE session = ? ORDER BY message = tip DESC, owners.length DESC LIMIT 1"""
        if not (rows := self.execute_sql(sql, session_id)):
            return
        sql = """DELETE FROM instructions WHERE session = ?1 AND NOT EXISTS (SELECT 1 FROM owners
            WHERE session = ?1 AND length >= since AND (owners.instructions ISNULL OR owners.instructions = digest))"""
        self.execute_sql(sql, session_id)
        sql = """UPDATE sessions SET tip = ?2, length = ?3, instructions = coalesce(
            (SELECT digest FROM instructions WHERE session = ?1 ORDER BY rowid DESC LIMIT 1), ?4) WHERE id = ?1"""
        self.execute_sql(sql, session_id, *rows[0], b"")

    def _remove_authored_fields(self, authors: list[str]) -> None:
        """Remove reasoning and other unshared fields from the retained messages of those `authors` that are deleted."""
        sql = """SELECT id, record FROM messages
            WHERE author = ANY(?) AND NOT EXISTS (SELECT 1 FROM owners WHERE owners.id = author)"""
        rows = []
        for node_id, record in self.execute_sql(sql, authors):
            shared_fields = {key: value for key, value in json.loads(record).items() if key in SHARED_FIELDS}
            rows.append((_serialize_record(shared_fields), node_id))
        self.database.execute_batch("UPDATE messages SET record = ?, author = NULL WHERE id = ?", rows)

    def _select_column(self, sql: str, *parameters: Any) -> list[Any]:
        return [value for (value,) in self.execute_sql(sql, *parameters)]


def _serialize_record(value: Any) -> str:
    # An unpaired surrogate, which is possible in a field that is not validated, is stored as its JSON escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
