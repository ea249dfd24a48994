"""Named positions in the log from which a request can continue: compaction items and stored responses."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvcompact.memory.rendering import CompactedHistory
from kvcompact.memory.store import ConversationStore
from kvcompact.messages import Json

ITEM_ID_PREFIX = "cmp"
RESPONSE_ID_PREFIX = "resp"


def generate_id(prefix: str) -> str:
    """Return an id with 128 random bits. It must be unguessable, because it grants access to the conversation."""
    return f"{prefix}_{secrets.token_hex(16)}"


@dataclass(frozen=True)
class ResumePoint:
    id: str
    node_id: int  # The log's node for the last message.
    session_id: str
    system_messages: Sequence[Json]  # The leading system messages of the history, without per-request instructions.
    item_id: str = ""  # For a response: the compaction item that was active.
    response: Json | None = None
    digest: CompactedHistory | None = None  # For a compaction item.
    text: str = ""  # For a compaction item: all the text that represents its messages in a prompt.
    item_digest: CompactedHistory | None = None  # For a response: a copy of the active item's, which may be deleted.
    records: Sequence[Json] = ()  # For an inline item, which is not in the log: its conversation.
    token: str = ""  # For an inline item: its serialised form.

    def save_to_log(self, log: ConversationStore) -> None:
        record = {
            "system": self.system_messages,
            "item": self.item_id,
            "response": self.response,
            "digest": self.digest and self.digest.to_record(),
            "text": self.text,
            "item_digest": self.item_digest and self.item_digest.to_record(),
        }
        log.add_resume_point(self.id, self.node_id, self.session_id, record)

    def get_active_item(self) -> "ResumePoint | None":
        """Return the compaction item that applies to requests that continue this response."""
        return replace(self, id=self.item_id, digest=self.item_digest) if self.item_digest else None


def find_resume_point(log: ConversationStore, prefix: str, id: str) -> ResumePoint | None:
    """Return the stored resume point `id`, or None if there is none or `id` does not start with `prefix`."""
    if not (re.fullmatch(f"{prefix}_[0-9a-f]{{32}}", id) and (row := log.get_resume_point(id))):
        return None
    node_id, session_id, record = row
    digest, item_digest = (
        CompactedHistory.from_record(record[key]) if record.get(key) else None for key in ("digest", "item_digest")
    )
    return ResumePoint(
        id,
        node_id,
        session_id,
        record["system"],
        item_id=record["item"],
        response=record["response"],
        digest=digest,
        text=record["text"],
        item_digest=item_digest,
    )
