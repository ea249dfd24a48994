"""Copy one conversation log into another, which may already have conversations."""

from collections.abc import Iterator
from typing import Any

from kvcompact.errors import InputError
from kvcompact.memory.database import Database

ROWS_PER_BATCH = 1000
# The columns that are copied, by table. A table follows those that it references.
COPIED_COLUMNS = {
    "messages": ("id", "parent", "key", "record", "arrived", "author"),
    "sessions": ("id", "tip", "length", "created", "updated", "settings", "instructions"),
    "instructions": ("session", "since", "records", "digest"),
    "queries": ("session", "raw", "sent", "spent", "prefilled", "full_prefilled"),
    "chunks": ("message", "settings", "record"),
    "embeddings": ("message", "model", "vectors"),
    "bookmarks": ("id", "message", "session", "record"),
    "owners": ("id", "message", "session", "length", "instructions", "request"),
}
_MESSAGE_ID_COLUMNS = ("parent", "tip", "message")


def copy_log(source: Database, target: Database) -> tuple[int, int]:
    """Copy every row in one transaction. Return the number of sessions and of messages.

    Messages get new row ids. The ids of sessions, responses and compaction items stay the same.
    """
    if source.name == target.name:
        raise InputError(f"{source.name} is both the source and the target: name the target with --store")
    with source.open_transaction(exclusive=True), target.open_transaction(exclusive=True):
        session_ids = [session_id for (session_id,) in source.execute_sql("SELECT id FROM sessions")]
        if rows := target.execute_sql("SELECT id FROM sessions WHERE id = ANY(?) LIMIT 1", session_ids):
            raise InputError(f"nothing was copied, because {target.name} already has the session {rows[0][0]}")
        old_ids = [node_id for (node_id,) in source.execute_sql("SELECT id FROM messages ORDER BY id")]
        new_ids = dict(zip(old_ids, target.reserve_message_ids(len(old_ids)), strict=True))

        def convert_value(table: str, column: str, value: Any) -> Any:
            if column == "vectors":
                return target.encode_vector(source.decode_vector(value))
            is_message_id = column in _MESSAGE_ID_COLUMNS or (table, column) == ("messages", "id")
            return new_ids[value] if is_message_id and value is not None else value

        for table, columns in COPIED_COLUMNS.items():
            sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            for batch in _iter_row_batches(source, table):
                rows = [[convert_value(table, *cell) for cell in zip(columns, row, strict=True)] for row in batch]
                # A vector that the target cannot hold is computed again when it is needed.
                target.execute_batch(sql, [row for row in rows if table != "embeddings" or row[-1] is not None])
    return len(session_ids), len(old_ids)


def _iter_row_batches(database: Database, table: str) -> Iterator[list[Any]]:
    """Yield the copied columns of the rows of `table`, in the order of insertion."""
    order_column = "id" if table in ("messages", "chunks") else "rowid"
    sql = f"""SELECT {order_column}, {", ".join(COPIED_COLUMNS[table])} FROM {table}
        WHERE {order_column} > ? ORDER BY 1 LIMIT {ROWS_PER_BATCH}"""
    last_row_id = 0
    while rows := database.execute_sql(sql, last_row_id):
        last_row_id = rows[-1][0]
        yield [row[1:] for row in rows]
