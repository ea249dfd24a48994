"""The size limits of every API. They are checked before a body is validated, tokenised or compiled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic_core import to_json

from kvcompact.messages import MAX_MESSAGES, Json
from kvcompact.parsing.attachments import is_binary_attachment, is_tool_result
from kvcompact.server.errors import ApiError
from kvcompact.serving.protocol import Tool
from kvcompact.settings import format_bytes

MAX_BODY_BYTES = 16 * 2**20
# Applies to the bodies of all running and queued requests together.
MAX_QUEUED_BODY_BYTES = 2**31
# The JSON parser's built-in recursion limit. A test checks that the two agree.
MAX_DEPTH = 200
# Counts keys and values. A parsed value takes up to 60 times the bytes of its JSON.
MAX_JSON_ELEMENTS = 2_000_000
# A message with a list of parts has two objects and one array. The remainder is for tool definitions.
MAX_JSON_OBJECTS = 2 * MAX_MESSAGES + 20_000
MAX_JSON_ARRAYS = MAX_MESSAGES + 20_000
MAX_OBJECT_KEYS = 100_000
MAX_OPTION_COUNT = 256
# Applies to all options together, a response schema included; the conversation and `tools` are not options.
MAX_OPTION_BYTES = 2**20
MAX_TOOL_BYTES = 4 * 2**20
# This is about two million tokens. Tool results are exempt, because a memory policy can truncate them.
MAX_TEXT_CHARACTERS = 8_000_000
MAX_CHOICES = 128
MAX_STOP_LENGTH = 1000
MAX_ITEM_COUNTS = {
    "messages": MAX_MESSAGES,
    "input": MAX_MESSAGES,
    "prompt": MAX_CHOICES,
    "tools": 1024,
    "stop": 32,
    "stop_sequences": 32,
    "logit_bias": 1024,
    "stop_token_ids": 1024,
}

_CONVERSATION_FIELDS = ("messages", "input", "prompt", "system", "instructions", "tokens")
_COMPACTION_FIELDS = ("context_management", "compaction")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'",:[{}'))


def check_json_size(content: bytes) -> None:
    """Bound the cost of parsing `content`, from the delimiters outside its strings."""
    if len(content) <= MAX_OBJECT_KEYS:
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = characters == ord('"')
    delimiters = characters[~(np.logical_xor.accumulate(is_quote) | is_quote)].tobytes()
    # One delimiter other than a closing brace precedes each key and each value.
    closing_count = delimiters.count(b"}")
    if max(len(delimiters) - closing_count, closing_count) > MAX_JSON_ELEMENTS:
        raise ApiError(400, f"the body has more than {MAX_JSON_ELEMENTS:,} JSON keys and values")
    for bracket, name, max_count in ((b"{", "objects", MAX_JSON_OBJECTS), (b"[", "arrays", MAX_JSON_ARRAYS)):
        if delimiters.count(bracket) > max_count:
            raise ApiError(400, f"the body has more than {max_count:,} JSON {name}")
    if (key_count := _count_max_object_keys(delimiters)) > MAX_OBJECT_KEYS:
        raise ApiError(400, f"the body has an object with {key_count:,} keys; the limit is {MAX_OBJECT_KEYS:,}")


def check_request_size(body: Json, token_limit: int | None) -> None:
    """`token_limit` is the context limit, or None if it is unknown or the server shortens conversations."""
    if len(body) > MAX_OPTION_COUNT:
        raise ApiError(400, f"the body has {len(body):,} top-level keys; the limit is {MAX_OPTION_COUNT}")
    for name, max_count in MAX_ITEM_COUNTS.items():
        value = body.get(name)
        if isinstance(value, list | dict) and len(value) > max_count and not _is_token_prompt(name, value):
            raise ApiError(400, f"{name} has {len(value):,} items; the limit is {max_count:,}", name)
    _check_option_bytes(body)
    if token_limit and not any(body.get(name) for name in _COMPACTION_FIELDS):
        _check_message_count(body, token_limit)
    for name in _CONVERSATION_FIELDS:
        if (length := _get_max_text_length(body.get(name))) > MAX_TEXT_CHARACTERS:
            message = f"{name} has a text of {length:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}"
            raise ApiError(400, message, name, "context_length_exceeded")


def check_tool_limits(tools: Sequence[Tool]) -> None:
    """Apply the limits of the `tools` field to `tools`, which includes those in namespaces and in messages."""
    if len(tools) > (max_count := MAX_ITEM_COUNTS["tools"]):
        raise ApiError(400, f"tools has {len(tools):,} functions; the limit is {max_count:,}", "tools")
    _check_tool_bytes(sum(len(to_json(tool.parameters)) for tool in tools))


def _check_tool_bytes(tool_bytes: int) -> None:
    if tool_bytes > MAX_TOOL_BYTES:
        message = f"tools has {tool_bytes:,} bytes of JSON; the limit is {format_bytes(MAX_TOOL_BYTES)}"
        raise ApiError(400, message, "tools")


def _count_max_object_keys(delimiters: bytes) -> int:
    """Sorted stably by depth, each object's colons directly follow its opening brace."""
    characters = np.frombuffer(delimiters.translate(None, b",["), np.uint8)
    depth_changes = (characters == ord("{")).astype(np.int16) - (characters == ord("}"))
    sorted_by_depth = characters[np.argsort(np.cumsum(depth_changes, dtype=np.int16), kind="stable")]
    sorted_by_depth = sorted_by_depth[sorted_by_depth != ord("}")]
    opening_indices = np.flatnonzero(sorted_by_depth == ord("{"))
    return int(np.diff(opening_indices, append=len(sorted_by_depth)).max(initial=1)) - 1


def _is_token_prompt(name: str, value: list[Any] | Json) -> bool:
    return name == "prompt" and isinstance(value, list) and isinstance(value[0], int)


def _check_option_bytes(body: Json) -> None:
    sizes = {name: len(to_json(value)) for name, value in body.items() if name not in _CONVERSATION_FIELDS}
    _check_tool_bytes(sizes.pop("tools", 0))
    if sum(sizes.values()) > MAX_OPTION_BYTES:
        largest_name, size = max(sizes.items(), key=lambda item: item[1])
        limit_text = f"the limit for all options together is {format_bytes(MAX_OPTION_BYTES)}"
        raise ApiError(400, f"{largest_name[:200]} has {size:,} bytes of JSON; {limit_text}", largest_name[:200])


def _check_message_count(body: Json, token_limit: int) -> None:
    """A message takes at least one token, unless a compaction item replaces it."""
    for name in ("messages", "input"):
        messages = body.get(name)
        if isinstance(messages, list) and len(messages) > token_limit and not any(map(_has_compaction, messages)):
            message = f"{name} has {len(messages):,} items, which exceed the limit of {token_limit:,} tokens"
            raise ApiError(400, message, name, "context_length_exceeded")


def _has_compaction(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    blocks = message["content"] if isinstance(message.get("content"), list) else [message]
    return any(isinstance(block, dict) and str(block.get("type")).startswith("compaction") for block in blocks)


def _get_max_text_length(root: Any) -> int:
    """Return the length of the longest string in `root`, outside tool results and attachments."""
    max_length = 0
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            max_length = max(max_length, len(value))
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict) and not is_tool_result(value) and not is_binary_attachment(value):
            pending += value.values()
    return max_length
