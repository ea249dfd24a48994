"""Reads input files: plain text, JSON values, and evaluation examples in JSON Lines."""

import gzip
import json
import re
import reprlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcompact.errors import InputError

MAX_FILE_CHARACTERS = 2**30
_SPACE = re.compile(r"\s*")
_LONE_SURROGATE_PATTERN = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)


@dataclass(frozen=True)
class EvalExample:
    """One question on one context, with its reference answers."""

    context: str
    question: str
    answers: tuple[str, ...]
    answer_prefix: str = ""
    task: str = ""
    max_new_tokens: int | None = None


def read_text(path: Path) -> str:
    """Read a UTF-8 file, decompressing it if its suffix is `.gz` and converting line endings to line feeds."""
    return check_text(read_unchecked_text(path), path)


def read_unchecked_text(path: Path) -> str:
    """Like `read_text`, but an invalid byte is decoded as a surrogate, whose line number `check_text` reports."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"{path} exceeds the limit of {MAX_FILE_CHARACTERS:,} characters: split it")
    return text


def check_text(text: str, path: Path) -> str:
    """Return `text`, unless it is empty or the file `path` had invalid bytes."""
    if invalid_match := re.search("[\0\udc80-\udcff]", text):
        hint = " (NUL bytes indicate a binary or UTF-16 file)" if "\0" in text else ""
        line_number = text.count("\n", 0, invalid_match.start()) + 1
        raise InputError(f"{path}, line {line_number}: not UTF-8 text{hint}; save it as UTF-8")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


class DuplicateKeyError(ValueError):
    """A JSON object has a duplicate key, for which `json` would keep only the last value."""


def build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict as an `object_pairs_hook`, and raise DuplicateKeyError if one key has different values."""
    record = dict(pairs)
    for key, value in pairs if len(record) < len(pairs) else ():
        if value != record[key]:
            raise DuplicateKeyError(f"the key {key[:50]!r} occurs twice in one object, with different values")
    return record


def replace_lone_surrogates(content: bytes) -> bytes:
    """A JavaScript client that truncates text can split a surrogate pair, and then resends that text in its history."""
    if b"\\ud" not in content and b"\\uD" not in content:
        return content
    # After this replacement, every backslash starts an escape sequence.
    return _LONE_SURROGATE_PATTERN.sub(rb"\\ufffd", content.replace(rb"\\", rb"\u005c"))


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the starting line number and the value of every top-level JSON value in the file `path`."""
    return parse_json_values(read_text(path), path)


def parse_json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Like `read_json_values`, for the `text` of the file `path`."""
    decoder = json.JSONDecoder(object_pairs_hook=build_json_object)
    position = 0
    line = 1
    while (start := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}, column {error.colno})") from None
        except DuplicateKeyError as error:
            raise InputError(f"{path}, in the value at line {line}: {error}") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {line}: nested too deeply, or a number is too long") from None
        yield line, value
        line += text.count("\n", start, position)


def read_examples(path: Path, convert_record: Callable[[Any], Any] = lambda record: record) -> list[EvalExample]:
    """Return the examples in a JSON Lines file, in order. Raise InputError if any line is invalid."""
    examples = []
    # splitlines() would also split at U+2028 and form feeds, which JSON strings may contain unescaped.
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            # Floats are kept as strings, so that the answer 1.50 does not become 1.5.
            record = json.loads(line, parse_float=str, object_pairs_hook=build_json_object)
            examples.append(_parse_example(convert_record(record)))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{location}: not JSON ({error.msg}, column {error.colno}); expected one object per line"
            ) from None
        except RecursionError:
            raise InputError(f"{location}: nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None
    return examples


def get_string_field(record: dict[str, Any], key: str, default: str | None = None) -> str:
    """Return the string `record[key]`, or `default` if it is missing or null. Raise ValueError if there is neither."""
    value = default if record.get(key) is None else record[key]
    if value is None:
        raise ValueError(f'"{key}" is missing or null (keys found: {", ".join(record) or "none"})')
    if not isinstance(value, str):
        raise ValueError(f'"{key}" must be a string, not {reprlib.repr(value)}')
    return _validate_unicode(value, key)


def format_passage(passage: dict[str, Any]) -> str:
    """Return the title and text of an entry of "ctxs", in Lost in the Middle's published format."""
    return f"{get_string_field(passage, 'title', '')}\n{get_string_field(passage, 'text')}"


def _parse_example(record: Any) -> EvalExample:
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object per line, not {reprlib.repr(record)}")
    if "ctxs" in record and "context" not in record:
        record = {**record, "context": _join_passages(record["ctxs"]), "answer": record.get("answers")}
    answer_field = record.get("answer")
    answers = answer_field if isinstance(answer_field, list) else [answer_field]
    if not answers or not all(type(answer) in (str, int) and str(answer).strip() for answer in answers):
        raise ValueError(f'"answer" must be a non-empty string or a list of them, not {reprlib.repr(answer_field)}')
    return EvalExample(
        context=get_string_field(record, "context"),
        question=get_string_field(record, "question"),
        answers=tuple(_validate_unicode(str(answer), "answer").strip() for answer in answers),
        answer_prefix=get_string_field(record, "answer_prefix", ""),
        task=get_string_field(record, "task", ""),
        max_new_tokens=_parse_max_new_tokens(record.get("max_new_tokens")),
    )


def _parse_max_new_tokens(value: Any) -> int | None:
    if value is None:
        return None
    # pandas writes integers as floats, such as 32.0, if the column has a missing value.
    digits = str(value).removesuffix(".0")
    if not digits.isdecimal() or int(digits) < 1:
        raise ValueError(f'"max_new_tokens" must be a positive integer, not {value!r}')
    return int(digits)


def _join_passages(passages: Any) -> str:
    if not isinstance(passages, list) or not all(isinstance(passage, dict) for passage in passages):
        raise ValueError(f'"ctxs" must be a list of objects with "title" and "text", not {reprlib.repr(passages)}')
    return "".join(f"{format_passage(passage)}\n\n" for passage in passages)


def _validate_unicode(text: str, key: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f'"{key}" has an unpaired surrogate at index {error.start}') from None
    return text
