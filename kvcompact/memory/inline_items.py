"""Serialise a compaction item with its conversation, so that the client holds the state of a `store: false` request.

A token is the item's id, a period, and URL-safe Base64 of zlib-compressed JSON. It is not signed: it holds only text
that the client could also send as messages.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any

from kvcompact.errors import CapacityError, KvcompactError
from kvcompact.memory.rendering import CompactedHistory
from kvcompact.memory.resume_points import ResumePoint
from kvcompact.messages import MAX_MESSAGES, SYSTEM_ROLES, Json, read_messages

FORMAT_VERSION = 1
MAX_STATE_BYTES = 4 * 2**20
OMITTED_TEXT = "[omitted]"


def encode_item(item: ResumePoint, records: Sequence[Json]) -> str:
    """Return the token. Over `MAX_STATE_BYTES`, the oldest compacted tool results and replies lose their text."""
    assert item.digest
    messages = list(records)
    state = {
        "version": FORMAT_VERSION,
        "id": item.id,
        "system": item.system_messages,
        "digest": item.digest.to_record(),
        "text": item.text,
        "messages": messages,
    }
    excess_bytes = len(_serialize_json(state)) - MAX_STATE_BYTES
    for index, record in enumerate(messages[: item.digest.num_compacted]):
        if excess_bytes > 0 and record["role"] in ("tool", "assistant"):
            reduced_record = _omit_text(record)
            if (saved_bytes := len(_serialize_json(record)) - len(_serialize_json(reduced_record))) > 0:
                messages[index] = reduced_record
                excess_bytes -= saved_bytes
    if excess_bytes > 0:
        raise CapacityError(
            f"with store=false a compaction item holds at most {MAX_STATE_BYTES:,} bytes, and this conversation needs "
            f"{MAX_STATE_BYTES + excess_bytes:,}: allow storage, or start a new conversation"
        )
    return f"{item.id}.{base64.urlsafe_b64encode(zlib.compress(_serialize_json(state))).decode()}"


def decode_item(token: str) -> ResumePoint | None:
    """Return the item in `token`, or None if it is corrupt, malformed or larger than `MAX_STATE_BYTES`."""
    item_id, _, payload = token.partition(".")
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(base64.b64decode(payload, b"-_", validate=True), MAX_STATE_BYTES + 1)
        if not decompressor.eof or decompressor.unused_data or len(content) > MAX_STATE_BYTES:
            return None
        state = json.loads(content)
        item = ResumePoint(
            item_id,
            0,
            "",
            state["system"],
            digest=CompactedHistory.from_record(state["digest"]),
            text=state["text"],
            records=state["messages"],
            token=token,
        )
        return item if (state["version"], state["id"]) == (FORMAT_VERSION, item_id) and _is_valid(item) else None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error, KvcompactError):
        return None


def _is_valid(item: ResumePoint) -> bool:
    digest = item.digest
    message_count = len(item.records)
    if not digest or not 0 < message_count <= MAX_MESSAGES:
        return False
    # This raises unless every value is a string without unpaired surrogates.
    "".join((item.text, digest.pinned_text, digest.older_text, *digest.truncated_results.values())).encode()
    "".join(text for texts in digest.truncated_arguments.values() for text in texts).encode()
    sizes = digest.recall_tokens, digest.available_tokens
    return (
        isinstance(item.records, list)
        and isinstance(item.system_messages, list)
        and read_messages(item.records)[0].role not in SYSTEM_ROLES
        and all(message.role in SYSTEM_ROLES for message in read_messages(item.system_messages))
        and all(isinstance(record["content"], str) for record in item.system_messages)
        and all(type(value) is int and abs(value) <= MAX_STATE_BYTES for value in sizes)
        and all(type(end) is int and 0 <= end <= message_count for end in (digest.num_compacted, digest.recall_start))
        and all(0 <= index < message_count for index in (*digest.truncated_results, *digest.truncated_arguments))
    )


def _omit_text(record: Json) -> Json:
    reduced_record = {key: record[key] for key in ("role", "tool_call_id") if key in record} | {"content": OMITTED_TEXT}
    if calls := record.get("tool_calls"):
        reduced_record["tool_calls"] = [call | {"function": call["function"] | {"arguments": "{}"}} for call in calls]
    return reduced_record


def _serialize_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
