"""Replaces images, audio and files in a conversation with text, because the served models read only text.

Clients resend their history, so rejecting an attachment there would fail every later request of the conversation.
"""

from collections.abc import Sequence
from typing import Any

from kvcompact.errors import OptionError
from kvcompact.messages import SYSTEM_ROLES

# Keyed by the content part's type, in any of the three APIs.
_ATTACHMENT_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("file", "input_file"), "file"),
    "document": "PDF",
    **dict.fromkeys(("audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video_url", "input_video"), "video"),
}


def get_replacement_text(part: Any) -> str | None:
    """Return the text that replaces the content part `part`, or None if it is not an attachment."""
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": str(part_type)} if part_type in _ATTACHMENT_KINDS:
            return f"[{_ATTACHMENT_KINDS[part_type]} omitted: this model reads only text]"
    return None


def replace_attachments(record: Any) -> Any:
    """Return the Chat Completions message `record` with a text part in place of each attachment."""
    match record:
        case {"content": [*parts]}:
            pairs = ((part, get_replacement_text(part)) for part in parts)
            content = [part if text is None else {"type": "text", "text": text} for part, text in pairs]
            return record | {"content": content}
    return record


def reject_new_attachment(records: Sequence[Any], parameter_name: str) -> None:
    """Reject an attachment in the user message that the reply must answer. `records` are any API's messages.

    A user message that contains or follows a tool result is exempt: agents put a tool's images there.
    """
    indices = (
        index for index in reversed(range(len(records))) if _get_field(records[index], "role") not in SYSTEM_ROLES
    )
    index = next(indices, None)
    if index is None or _get_field(records[index], "role") != "user":
        return
    last_records = records[max(index - 1, 0) : index + 1]
    if any(is_tool_result(value) for record in last_records for value in (record, *_get_parts(record))):
        return
    for part_index, part in enumerate(_get_parts(records[index])):
        if is_binary_attachment(part):
            kind = _ATTACHMENT_KINDS[part["type"]]
            # Claude Code matches "could not process image" and "could not process PDF", and
            # then removes the attachment from its history.
            problem = f"is not supported: could not process {kind} input, because this model reads only text"
            raise OptionError(f"{parameter_name}[{index}].content[{part_index}]", problem)


def is_binary_attachment(part: Any) -> bool:
    return _get_field(part, "type") in _ATTACHMENT_KINDS and _get_field(part.get("source"), "type") != "text"


def is_tool_result(record: Any) -> bool:
    return _get_field(record, "role") == "tool" or _get_field(record, "type").endswith(("tool_result", "call_output"))


def _get_parts(record: Any) -> list[Any]:
    content = record.get("content") if isinstance(record, dict) else None
    return content if isinstance(content, list) else []


def _get_field(record: Any, key: str) -> str:
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, str) else ""
