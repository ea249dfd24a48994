"""The types and helpers that every transcript format shares."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from kvcompact.messages import Json

# Matches two words, or a non-ASCII letter. An id, a model name or a timestamp has neither.
_PROSE = re.compile(r"[a-zA-Z]\S*\s+\S*[a-zA-Z]|[^\W\x00-\x7f]")

# Counts the parts of a file that are not in its messages, by description.
type Omissions = Counter[str]


class Entry(NamedTuple):
    """One line of a JSON Lines file, or one element of a list of messages."""

    label: str  # The parameter name in error messages.
    value: Any

    def get_field(self, *keys: str) -> Any:
        """Return the nested field at `keys`, or None if there is none."""
        value = self.value
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get_string(self, *keys: str) -> str:
        return value if isinstance(value := self.get_field(*keys), str) else ""


def trace_branch(parent_indices: Sequence[int | None], leaf_index: int) -> list[int]:
    """Return the indices from a root, whose parent is None or -1, to `leaf_index`. A cycle ends the branch."""
    branch: dict[int, None] = {}
    index: int | None = leaf_index
    while index is not None and index >= 0 and index not in branch:
        branch[index] = None
        index = parent_indices[index]
    return list(reversed(branch))


def wrap_harness_text(tag: str, blocks: Iterable[Any]) -> Json:
    """Return a user message with `blocks` in an XML element, which prompt memory does not take for the user's words."""
    opening, closing = ({"type": "text", "text": text} for text in (f"<{tag}>", f"</{tag}>"))
    return {"role": "user", "content": [opening, *blocks, closing]}


def wrap_summary(text: str) -> Json:
    return {"role": "user", "content": f"<summary>\n{text}\n</summary>"}


def decode_json_string(value: Any) -> Any:
    """Datasets often store a nested value as a string of JSON. Any other `value` is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def contains_prose(value: Any) -> bool:
    pending_values = [value]
    while pending_values:
        match pending_values.pop():
            case str(text) if _PROSE.search(text[:1000]):
                return True
            case {"role": _, "content": _}:
                return True
            case dict(record):
                pending_values += record.values()
            case list(elements):
                pending_values += elements
    return False
