"""Finds the conversation in a JSON or JSON Lines file, and converts it to Chat Completions messages."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kvcompact.errors import InputError, OptionError, format_option
from kvcompact.inputs import check_text, parse_json_values, read_unchecked_text, replace_lone_surrogates
from kvcompact.messages import Json, read_message
from kvcompact.transcripts.api_messages import read_tool_definitions
from kvcompact.transcripts.chat import SYSTEM_PROMPT_KEYS
from kvcompact.transcripts.entries import Entry, Omissions, contains_prose, decode_json_string
from kvcompact.transcripts.formats import FORMAT_NAMES, find_reader, find_session_reader
from kvcompact.transcripts.pi import read_pi_header, read_pi_session

# The keys under which a record holds its conversation, in order of precedence.
CONVERSATION_KEYS = ("messages", "history", "traj", "conversations", "conversation", "input", "items")
TOOL_KEYS = ("tools", "functions")
# Top-level keys whose text is not part of the conversation.
METADATA_KEYS = ("metadata", "title", "name", "description", "tags", "model", "user", "stop", "stop_sequences")
REQUEST_OPTION_KEYS = ("response_format", "prediction", "context_management")
# A record with one of these keys is from SWE-agent or mini-swe-agent.
TRAJECTORY_KEYS = ("trajectory", "trajectory_format")
MAX_LISTED_KEYS = 12


class Transcript(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    notes: list[str]  # What the file has besides `messages` and `tools`.


def read_transcript(path: Path, record_number: int | None = None) -> Transcript:
    """Read the conversation with the 1-based `record_number`, by default the first. A system prompt comes first."""
    text, lines, notes = _read_lines(path)
    records = _find_records(lines)
    if (record_number or 1) > len(records):
        option = format_option("record", record_number)
        raise InputError(f"{option} exceeds the number of conversations in {path}, which is {len(records):,}")
    if len(records) > 1 and not record_number:
        notes.append(f"reading the first of {len(records):,} conversations; {format_option('record')} selects another")
    record = records[(record_number or 1) - 1]
    entries, header = _split_record(record)
    if not entries:
        raise InputError(f"{path} holds no messages")
    is_trajectory = any(key in header for key in TRAJECTORY_KEYS)
    if not (read_entries := find_reader(entries, is_trajectory)):
        shape = _describe_keys([record, *(entry.value for entry in entries)])
        raise InputError(f"{path} has an unknown format: {shape}. It must hold {FORMAT_NAMES}")
    omissions: Omissions = Counter()
    try:
        messages = read_entries(entries, omissions)
        if read_entries is read_pi_session:
            header |= read_pi_header(entries)
        system_messages, tools = _read_header(header, omissions)
        # A benchmark or a dataset keeps its labels beside the conversation, but a lone request has no other text.
        if len(records) == 1 and not is_trajectory and isinstance(record, dict) and "messages" in record:
            _check_unused_keys(header)
    except OptionError as error:
        raise InputError(f"{path}{_format_line(error.option, entries, text)} {error}") from None
    if not messages:
        raise InputError(f"{path} holds no messages")
    if counts := [f"{description}: {count:,}" for description, count in omissions.items() if count]:
        notes.append(f"left out {'; '.join(counts)}")
    return Transcript([*(message for message in system_messages if message != messages[0]), *messages], tools, notes)


def _read_lines(path: Path) -> tuple[str, list[Entry], list[str]]:
    """Return the file's text, its top-level values and any notes.

    A writer that is running or was killed leaves a partial line. It is skipped anywhere in a session log, as the agents
    themselves do, and at the end of a file of records.
    """
    content = read_unchecked_text(path).encode(errors="surrogateescape")
    text = replace_lone_surrogates(content).decode(errors="surrogateescape")
    try:
        return text, _parse_lines(text, path), []
    except InputError:
        lines = text.rstrip().split("\n")
        invalid_numbers = [number for number, line in enumerate(lines, 1) if line.strip() and not _is_object(line)]
        for number in invalid_numbers:
            lines[number - 1] = ""
        if not 0 < len(invalid_numbers) <= sum(map(bool, lines)):
            raise
        entries = _parse_lines("\n".join(lines), path)
        ends_in_partial_record = invalid_numbers == [len(lines)] and _is_record(entries[0].value)
        if not (ends_in_partial_record or find_session_reader(entries)):
            raise
    note = f"skipped lines that are incomplete or not JSON: {len(invalid_numbers):,}, from line {invalid_numbers[0]}"
    return text, entries, [note]


def _parse_lines(text: str, path: Path) -> list[Entry]:
    return [Entry(f"line {line}: message", value) for line, value in parse_json_values(check_text(text, path), path)]


def _is_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _find_conversation_key(value: Any) -> str | None:
    if not isinstance(value, dict) or value.keys() & {"role", "payload"}:
        return None
    return next((key for key in CONVERSATION_KEYS if isinstance(decode_json_string(value.get(key)), list)), None)


def _is_record(value: Any) -> bool:
    return isinstance(value, list) or _find_conversation_key(value) is not None


def _find_records(lines: list[Entry]) -> list[Any]:
    """Return the file's conversations. Each is a list of messages, an object that holds one, or `lines` as a tuple."""
    values = [line.value for line in lines]
    match values:
        case [[first_element, *_] as elements] if _is_record(first_element):
            return list(elements)
        case [first_value, *_] if _is_record(first_value):
            return values
    return [tuple(lines)]


def _split_record(record: Any) -> tuple[Sequence[Entry], Json]:
    """Return the entries of `record`, and its other fields."""
    if isinstance(record, tuple):
        return record, {}
    if isinstance(record, list):
        key, elements, header = "messages", record, {}
    elif key := _find_conversation_key(record) or "":
        header = dict(record)
        elements = decode_json_string(header.pop(key))
        if key == "input" and isinstance(header.get("output"), list):  # A request that is logged with its response.
            elements = elements + header["output"]
    else:
        return [Entry("record", record)], {}
    return [Entry(f"{key}[{index}]", element) for index, element in enumerate(elements)], header


def _read_header(header: Json, omissions: Omissions) -> tuple[list[Json], list[Json]]:
    """Return the system messages and the tools of a record."""
    system_messages = [
        read_message({"role": "system", "content": header[key]}, key).openai_record
        for key in SYSTEM_PROMPT_KEYS
        if header.get(key)
    ]
    tools = []
    for key in TOOL_KEYS:
        definitions = decode_json_string(header.get(key) or [])
        if not (isinstance(definitions, list) and all(isinstance(definition, dict) for definition in definitions)):
            raise OptionError(key, "must be a list of objects")
        tools += read_tool_definitions(definitions, key, omissions)
    return system_messages, tools


def _check_unused_keys(header: Json) -> None:
    known_keys = (*TOOL_KEYS, *SYSTEM_PROMPT_KEYS, *METADATA_KEYS, *REQUEST_OPTION_KEYS)
    for key, value in header.items():
        if key not in known_keys and contains_prose(value):
            raise OptionError(
                f"the top-level key {key[:50]!r}",
                'holds text that no prompt would include: move it into "messages" or "metadata"',
            )


def _describe_keys(values: Sequence[Any]) -> str:
    keys = list(dict.fromkeys(key for value in values if isinstance(value, dict) for key in value))
    if not keys:
        return "it has no JSON objects with keys"
    suffix = ", ..." if len(keys) > MAX_LISTED_KEYS else ""
    return f"the keys found are {', '.join(repr(key[:50]) for key in keys[:MAX_LISTED_KEYS])}{suffix}"


def _format_line(parameter_name: str, entries: Sequence[Entry], text: str) -> str:
    """Return the text between the file's name and an error about `parameter_name`."""
    if parameter_name.startswith("line "):
        return ","
    decoder = json.JSONDecoder()
    for element in (entry.value for entry in entries if parameter_name.startswith(entry.label)):
        for match in re.finditer(r'"(?:[^"\\]|\\.)*"|([\[,]\s*)(?![\s\]])', text):
            with suppress(ValueError):
                if match[1] and decoder.raw_decode(text, match.end())[0] == element:
                    line = text.count("\n", 0, match.end()) + 1
                    return f", line {line}:"
    return ":"
