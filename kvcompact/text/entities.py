"""Find the entities that compaction must preserve exactly: dates, amounts, ids, names, statuses, paths and URLs."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kvcompact.text.dates import ABSOLUTE_DATE_PATTERN, MONTHS, WEEKDAYS, find_relative_dates
from kvcompact.text.words import COMMON_WORDS, split_sentences

# A sentence over `MAX_UNTRUNCATED_CHARACTERS` is reduced to `CONTEXT_CHARACTERS` on both sides of its entities.
MAX_UNTRUNCATED_CHARACTERS = 240
CONTEXT_CHARACTERS = 70

# A URL or a file path.
ARTIFACT = re.compile(
    r"""\b[a-z]{2,10}://[^\s"'<>]*[^\s"'<>.,;:!?)\]]"""
    r"|(?<![\w/.~-])(?:(?:~|\.\.?)?/[\w.-]+(?:/[\w.-]+)+|[A-Z]:(?:\\[\w.-]+)+"
    r"|(?:[\w.-]+/)+[\w.-]+\.[a-zA-Z]\w{0,7}"
    r"|[\w-]+\.(?:py|js|ts|tsx|rs|go|java|cpp|sh|sql|md|txt|csv|json|ya?ml|toml|ini|log|pdf|docx|xlsx|html))(?<!\.)\b",
    re.ASCII,
)
_STATUS = (
    "approved|rejected|denied|declined|pending|cancell?ed|confirmed|completed|failed|passed|shipped|delivered|refunded|"
    "delayed|overdue|expired|blocked|resolved|closed|merged|deployed|suspended|unpaid|paid|in progress|on hold|status"
)
_NUMBER_WORD = "two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|(?:twen|thir|for|fif)ty|hundred"
_ENTITY = re.compile(
    rf"{ARTIFACT.pattern}|{ABSOLUTE_DATE_PATTERN}"
    r"|(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
    r"|(?<![\w-])(?=[\w-]*\d)[\w-]+(?:[.,:/]\d+)*"  # Amounts, ids, codes and versions.
    r"|\b(?:[A-Za-z]+(?:_[A-Za-z]+)+|[A-Z]{4,}|[a-z]+[A-Z][a-z]+)\b|`[^`\n]{1,80}`"
    rf"|\b(?i:{_STATUS}|{_NUMBER_WORD})\b"
    r"|승인|거절|반려|보류|취소|완료|실패|배송|환불|대기"
    r"|[\uac00-\ud7af]{2,4} ?(?:님|씨|팀장|과장|대리|부장)",
    re.ASCII,
)
_NAME = re.compile(r"\b[A-ZÀ-Þ][a-zß-ÿ]+(?:[ -][A-ZÀ-Þ][a-zß-ÿ]+)*")
# The first word of a sentence is always capitalised, so it counts as a name only if this pattern follows the match.
_NAME_PREDICATE = re.compile(r"(?:'s)? (?:is|was|has|will|from|owns|runs|leads|said|says|[a-z]+ed)\b")
_NON_NAME_WORDS = COMMON_WORDS | {name.lower() for name in (*MONTHS, *WEEKDAYS)}


def find_entity_spans(sentence: str, speakers: frozenset[str] = frozenset()) -> list[tuple[int, int]]:
    """Return the sorted spans of the entities in `sentence`, without the names in `speakers` and their prefixes."""
    spans = [match.span() for match in _ENTITY.finditer(sentence)]
    spans += [(date.start, date.start + len(date.phrase)) for date in find_relative_dates(sentence, None)]
    for match in _NAME.finditer(sentence):
        words = match[0].split()
        starts_sentence = not re.search(r"[\w,] \Z", sentence[max(0, match.start() - 2) : match.start()])
        if starts_sentence and not _NAME_PREDICATE.match(sentence, match.end()):
            words = words[1:]
        if any(
            word.lower() not in _NON_NAME_WORDS and not any(speaker.startswith(word) for speaker in speakers)
            for word in words
        ):
            spans.append(match.span())
    return sorted(spans)


def has_non_name_entity(text: str) -> bool:
    return bool(_ENTITY.search(text) or find_relative_dates(text, None))


def split_statements(text: str) -> list[str]:
    """Return the sentences of `text`, or if it is JSON, one line for the scalar values of every object and array."""
    if text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            # Numbers are parsed as strings to preserve their formatting.
            return list(_flatten_json(json.loads(text, parse_float=str, parse_int=str), ""))
    return split_sentences(text)


def _flatten_json(container: Any, label: str) -> Iterator[str]:
    items = container.items() if isinstance(container, dict) else ((label, element) for element in container)
    scalars = []
    children = []
    for key, value in items:
        if isinstance(value, dict | list):
            children.append((key, value))
        elif value not in (None, ""):
            scalars.append(f"{key}={value}" if isinstance(container, dict) else str(value))
    if scalars:
        line = (f"{label}: " if label else "") + ", ".join(scalars)
        yield " ".join(line.encode(errors="replace").decode().split())
    for key, child in children:
        yield from _flatten_json(child, key)


def extract_entity_context(sentence: str, spans: list[tuple[int, int]]) -> str:
    """Return a short `sentence` unchanged. Reduce a long one to the words around `spans`, or else to its start."""
    if len(sentence) <= MAX_UNTRUNCATED_CHARACTERS:
        return sentence
    windows: list[list[int]] = []
    for span_start, span_end in spans or [(0, MAX_UNTRUNCATED_CHARACTERS - CONTEXT_CHARACTERS)]:
        start = max(0, span_start - CONTEXT_CHARACTERS)
        start = max(start, sentence.find(" ", start, span_start) + 1) if start else 0
        end = span_end + CONTEXT_CHARACTERS
        end = len(sentence) if end >= len(sentence) else max(span_end, sentence.rfind(" ", span_end, end))
        if windows and start <= windows[-1][1] + 1:
            windows[-1][1] = max(windows[-1][1], end)
        else:
            windows.append([start, end])
    prefix = "…" if windows[0][0] > 0 else ""
    suffix = "…" if windows[-1][1] < len(sentence) else ""
    return prefix + " … ".join(sentence[start:end] for start, end in windows) + suffix
