"""The ledger: one line per tool call, with its name, identifying arguments and outcome.

Nothing is known about a tool beyond its name, arguments and result, so a call changes state unless it clearly reads.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from kvcompact.memory.harness import find_command, is_result
from kvcompact.messages import Message, ToolCall
from kvcompact.text.words import truncate_to_line

MAX_FIELDS = 2000
MAX_KEY_CHARACTERS = 80
MAX_IDENTIFIER_CHARACTERS = 120
MAX_IDENTIFIER_VALUES = 12
MAX_VALUE_CHARACTERS = 40
# The limits for the arguments and for the outcome of a line. A read-only call gets half of each.
MAX_ARGUMENT_CHARACTERS = 120
MAX_OUTCOME_CHARACTERS = 120

_READ_VERB = re.compile(
    "get|list|read|search|find|grep|glob|ls|cat|view|show|fetch|look|lookup|describe|inspect|retrieve|calculate|think"
)
_TRAILING_READ_VERB = re.compile("search|grep|glob|lookup|fetch")
_WRITE_WORD = re.compile(
    "and|or|then|add|create|delete|edit|insert|patch|post|put|remove|replace|save|send|set|update|write"
)
_READ_COMMAND = re.compile(
    r"(?:ls|cat|head|tail|wc|grep|rg|find|tree|pwd|cd|stat|diff|nl|which|echo|view|sed -n|git (?:status|diff|log|show))"
    r"(?:\s|$)"
)
_WRITE_SYNTAX = re.compile(r">(?!&| ?/dev/null)|`|\$\(|\s-(?:delete|exec|i\b|-output|-in-place)")
# Field names by the rank of their last word. The first two ranks identify the object of a call.
_KEY_RANKS = (
    re.compile("ids?|uuid|path|file|filename|url|command|cmd"),
    re.compile("number|no|ref|reference|code|key|sku|name|title|to|recipient|email|query|pattern"),
    re.compile("status|state|amount|total|price|balance|refund|message|error|output|stdout|result"),
)
_ID_TOKEN = re.compile(r"#\w+|\b(?:(?=[\w-]*\d)[\w-]{4,}|[A-Z]{5,})\b", re.ASCII)
_FAILURE_TEXT = re.compile(
    r"\A\W*(?:tool_use_error|(?:\w*(?:error|exception)|fatal)(?: ?[:>-]| \w+ing\b|$)|failed\b|traceback \()"
    r"|(?:exit code|exited with code|returncode)\W{1,3}[1-9]",
    re.IGNORECASE,
)
_FAILURE_FIELD = re.compile(
    r"(?:success|ok)=false|(?:is_?)?errors?=(?!false|0$).*|status=(?:error|failed|failure)"
    r"|(?:exit_?code|returncode)=-?[1-9]\d*",
    re.IGNORECASE | re.DOTALL,
)


class Field(NamedTuple):
    """A scalar in a JSON document."""

    key: str
    value: str
    depth: int
    is_repeated: bool  # Whether it is inside an array of several elements.

    @property
    def rank(self) -> int:
        return _rank_key(self.key[-MAX_KEY_CHARACTERS:])

    @property
    def short_value(self) -> str:
        return _shorten_text(self.value, MAX_IDENTIFIER_CHARACTERS if self.rank < 2 else MAX_VALUE_CHARACTERS)


@dataclass(frozen=True)
class Action:
    """A tool call and its result."""

    number: int  # The number of the result's message, or of the call's if `result` is None.
    call: ToolCall
    result: str | None

    @cached_property
    def name(self) -> str:
        return _shorten_text(self.call.name, 80)

    @cached_property
    def changes_state(self) -> bool:
        values = {field.key: field.value for field in self._argument_fields}
        words = _split_name(re.split(r"__|[./:]", self.call.name)[-1]) or [""]
        if values.get("method", "get").lower() != "get" or any(map(_WRITE_WORD.fullmatch, words)):
            return True
        if command := values.get("command") or values.get("cmd"):
            parts = re.split(r"&&|\|\|?|[;\n]|(?<!>)&", command.strip())
            return bool(_WRITE_SYNTAX.search(command)) or not all(_READ_COMMAND.match(part.strip()) for part in parts)
        return not (_READ_VERB.fullmatch(words[0]) or _TRAILING_READ_VERB.fullmatch(words[-1]))

    @cached_property
    def has_failed(self) -> bool:
        if self._result_fields:
            fields = (field for field in self._result_fields if field.depth <= 2 and not field.is_repeated)
            return any(_FAILURE_FIELD.fullmatch(f"{field.key}={field.value}") for field in fields)
        return bool(_FAILURE_TEXT.search((self.result or "")[:300]))

    @property
    def has_changed_state(self) -> bool:
        return self.changes_state and not self.has_failed

    @cached_property
    def result_id(self) -> str:
        """The id of the object that a state-changing call returned or created, or an empty string."""
        if not self.has_changed_state:
            return ""
        if self._result_fields:
            best_field = self._result_fields[0]
            is_id = best_field.rank < 2 and not best_field.key.endswith("name")
            return best_field.short_value if is_id else ""
        text = self.result or ""
        tokens = _ID_TOKEN.findall(text) if len(text) <= 4 * MAX_OUTCOME_CHARACTERS else []
        new_tokens = [token for token in tokens if token not in self.call.arguments]
        # A plain number may be an amount or a year, so any other token is preferred.
        return _shorten_text(min(new_tokens, key=str.isdigit, default=""), MAX_IDENTIFIER_CHARACTERS)

    @cached_property
    def identifier(self) -> str:
        """The shortest text that distinguishes this call from other calls of its tool."""
        fields = self._argument_fields
        values = [field.short_value for field in fields[:1]]
        for field in fields[1:]:
            # A generic tool takes its operation as `command`, and several objects of one kind share a key.
            is_peer = field.rank == 0 and ("command" in (fields[0].key, field.key) or fields[0].key == field.key)
            if is_peer or (fields[0].rank >= 2 and len("".join(values) + field.value) <= MAX_VALUE_CHARACTERS):
                values.append(field.short_value)
        return " ".join(dict.fromkeys(filter(None, (*values[:MAX_IDENTIFIER_VALUES], self.result_id))))

    @cached_property
    def status(self) -> str:
        return "no result" if self.result is None else "failed" if self.has_failed else "returned"

    @cached_property
    def line(self) -> str:
        divisor = 1 if self.changes_state else 2
        # The start of a long value, such as a file's content, identifies nothing.
        fields = [
            field for field in self._argument_fields if field.rank < 2 or len(field.value) <= MAX_VALUE_CHARACTERS
        ]
        arguments = _format_fields(fields or self._argument_fields, MAX_ARGUMENT_CHARACTERS // divisor)
        return f"{self.name}({arguments}) -> {self._format_outcome(MAX_OUTCOME_CHARACTERS // divisor)}"

    def _format_outcome(self, max_length: int) -> str:
        text = (self.result or "").strip()
        if not text:
            return self.status
        if len(text) <= max_length:
            summary = _shorten_text(text, max_length)
        elif not (self.changes_state or self.has_failed):
            return f"{len(text):,} characters"
        elif self._result_fields:
            argument_values = {field.value for field in self._argument_fields}
            fields = [
                field
                for field in self._result_fields
                if field.short_value == self.result_id or (field.rank == 2 and not field.is_repeated)
            ]
            new_fields = [field for field in fields if field.value not in argument_values]
            summary = _format_fields(new_fields or fields or self._result_fields, max_length)
        else:
            edge_lines = dict.fromkeys((text.partition("\n")[0], text.rpartition("\n")[2]))
            summary = " … ".join(_shorten_text(line, max_length // len(edge_lines)) for line in edge_lines)
        if self.result_id not in summary:
            summary += f" {self.result_id}"
        return f"failed: {summary}" if self.has_failed else summary

    @cached_property
    def _argument_fields(self) -> list[Field]:
        arguments = self.call.arguments
        fields = self._parse_fields(arguments)
        return fields if fields or arguments.strip() in ("", "{}") else [Field("input", arguments, 1, False)]

    @cached_property
    def _result_fields(self) -> list[Field]:
        return self._parse_fields(self.result or "")

    def _parse_fields(self, text: str) -> list[Field]:
        """Return the scalars of a JSON object or array, the most identifying first. Other text has none."""
        fields: list[Field] = []
        if text.lstrip()[:1] in ("{", "["):
            with suppress(ValueError, RecursionError):
                # Numbers are parsed as strings to preserve their formatting.
                fields = list(islice(_iter_fields(json.loads(text, parse_float=str, parse_int=str)), MAX_FIELDS))
        tool_words = {"id", *(word.removesuffix("s") for word in _split_name(self.call.name))}

        def get_sort_key(field: Field) -> tuple[bool, int, bool, int]:
            rank = field.rank
            # `order_id` identifies a call of `cancel_order` better than `user_id` does.
            names_object = rank < 2 and "".join(_split_name(field.key)[:1]) in tool_words
            return rank >= 2, field.depth, not names_object, rank

        return sorted(fields, key=get_sort_key)


def extract_actions(messages: Sequence[Message], first_number: int = 1) -> list[Action]:
    """Return the calls in `messages`, of which the first has the number `first_number`, in the order of the calls."""
    actions: list[Action] = []
    pending_indices: list[int] = []
    for index, message in enumerate(messages):
        number = first_number + index
        if message.role == "assistant":
            pending_indices = list(range(len(actions), len(actions) + len(message.tool_calls)))
            actions += [Action(number, call, None) for call in message.tool_calls]
        elif message.role == "tool":
            for pending_index in pending_indices:
                if message.tool_call_id in ("", (call := actions[pending_index].call).id):
                    actions[pending_index] = Action(number, call, message.text)
                    pending_indices.remove(pending_index)
                    break
        elif is_result(messages, index):
            previous = messages[index - 1]
            command = find_command(previous) or previous.text.strip().rpartition("\n")[2]
            actions.append(Action(number, ToolCall("", "run", json.dumps({"command": command})), message.text))
    return actions


def _iter_fields(value: Any, key: str = "", depth: int = 0, is_repeated: bool = False) -> Iterator[Field]:
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iter_fields(child, child_key, depth + 1, is_repeated)
    elif key in ("command", "cmd") and isinstance(value, list):  # An argv array, which may wrap a shell script.
        yield Field(key, re.sub(r"^\S*sh -l?c ", "", " ".join(map(str, value))), depth, is_repeated)
    elif isinstance(value, list):
        for element in value:
            yield from _iter_fields(element, key, depth, is_repeated or len(value) > 1)
    elif value not in (None, ""):
        yield Field(key, value if isinstance(value, str) else json.dumps(value), depth, is_repeated)


def _format_fields(fields: Iterable[Field], max_length: int) -> str:
    """Format the first of `fields`, and the following ones while the text has at most `max_length` characters."""
    text = ""
    for field in fields:
        pair = f"{_shorten_text(field.key, MAX_VALUE_CHARACTERS)}={field.short_value}".removeprefix("=")
        if text and len(text) + len(pair) > max_length:
            return f"{text}, …"
        text = f"{text}, {pair}" if text else pair
    return text


@lru_cache(4096)
def _rank_key(key: str) -> int:
    last_word = "".join(_split_name(key)[-1:])
    return next((rank for rank, pattern in enumerate(_KEY_RANKS) if pattern.fullmatch(last_word)), len(_KEY_RANKS))


def _split_name(name: str) -> list[str]:
    """Return the lower-case words of a snake-case or camel-case `name`."""
    return [word.lower() for word in re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name[:200])]


def _shorten_text(text: str, max_length: int) -> str:
    """Return `text` as one line. An unpaired surrogate, which a JSON escape can produce, is replaced."""
    return truncate_to_line(text, max_length).encode(errors="replace").decode()
