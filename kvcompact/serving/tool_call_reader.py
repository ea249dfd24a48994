"""Converts tool calls in a model's own format to names and JSON arguments, incrementally."""

import ast
import json
import random
import string
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any

import regex

from kvcompact.messages import Json, ToolCall
from kvcompact.serving.protocol import ChoiceDelta, Tool
from kvcompact.serving.response_format import STRING_DELIMITER, ArgumentTags, ToolCallFormat
from kvcompact.serving.tool_schema import JSON_TYPES, get_object_schema, is_raw_string, list_alternatives

# A parsing step, which yields whenever it needs more text.
type Step[T] = Generator[None, None, T]
type Writer = Callable[[str], None]

# Mistral's chat templates reject a tool call id of any other length or alphabet.
_CALL_ID_LENGTH = 9
_CALL_ID_ALPHABET = string.ascii_letters + string.digits
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_VALUE_TOKEN = (
    rf"""[\s,:]|[{{}}\[\]"]|{regex.escape(STRING_DELIMITER)}"""
    r"""|(?P<word>[^,:{}\[\]"'<]+)(?=(?P<is_key>:)|[,}\]])"""
)
# Some formats end a call's JSON object with further fields, such as its id.
_OBJECT_FOOTER = r'\s*(?:,\s*"\w+"\s*:\s*"[^"]*"\s*)*\}'


class ToolCallReader:
    """Reads from after a start marker through the matching end marker, which it ignores inside a string.

    With `streams_arguments`, a call is output from the start of its arguments, and cannot be retracted if they turn out
    to be invalid. Otherwise only complete, valid calls are output.
    """

    def __init__(self, call_format: ToolCallFormat, tools: Mapping[str, Tool], streams_arguments: bool) -> None:
        self.num_complete_calls = 0
        self.rejected_text = ""  # The text that was consumed, but is not a call.
        self.remaining_text: str | None = None  # The text that was not consumed. None until the reader has finished.
        self._format = call_format
        self._tools = tools
        self._streams_arguments = streams_arguments
        self._buffer = ""
        self._is_final = False
        self._consumed_texts = [call_format.start_marker]  # Since the end of the last complete call.
        self._tool_name = ""
        self._argument_texts: list[str] = []
        self._outputs: list[ChoiceDelta] = []
        self._steps = self._read_calls()

    def read_text(self, text: str, is_final: bool) -> list[ChoiceDelta]:
        self._buffer += text
        self._is_final = is_final
        self._outputs = []
        try:
            next(self._steps)
        except StopIteration:
            self.remaining_text = self._buffer
        except ValueError:
            if not (self._streams_arguments and self._argument_texts):
                self.rejected_text = "".join(self._consumed_texts)
            elif is_final:
                self._write_arguments(self._consume(len(self._buffer)))
            self.remaining_text = self._buffer
        return self._outputs

    def _read_calls(self) -> Step[None]:
        call_format = self._format
        if call_format.uses_json_list:
            yield from self._expect(r"\s*\[")
        yield from self._read_call()
        if call_format.uses_json_list:
            while (yield from self._match(r"\s*,")):
                yield from self._read_call()
            yield from self._match(r"\s*\]")
        if call_format.end_marker:
            yield from self._match(rf"\s*{regex.escape(call_format.end_marker)}")

    def _read_call(self) -> Step[None]:
        call_format = self._format
        is_json_object = call_format.footer == "}"
        if header := (yield from self._match(call_format.header_pattern)):
            self._tool_name = header["name"]
            if self._tool_name not in self._tools:
                raise ValueError("the tool is not allowed")
            if isinstance(call_format.arguments, ArgumentTags):
                yield from self._read_tagged_arguments(call_format.arguments)
            else:
                yield from self._read_object(self._write_arguments)
            if not self._streams_arguments:
                arguments = "".join(self._argument_texts)
                parse_tool_call({"name": self._tool_name, "arguments": arguments}, self._tools)
                self._outputs.append(ChoiceDelta(0, tool_calls=[_create_call(self._tool_name, arguments)]))
        elif is_json_object:  # The keys have another order, or the arguments are missing or quoted.
            texts: list[str] = []
            yield from self._read_object(texts.append)
            self._outputs.append(ChoiceDelta(0, tool_calls=[parse_tool_call("".join(texts), self._tools)]))
        else:
            raise ValueError("the call has no header")
        self.num_complete_calls += 1
        self._argument_texts = []
        if header and call_format.footer:
            yield from self._match(_OBJECT_FOOTER if is_json_object else regex.escape(call_format.footer))
        self._consumed_texts = []

    def _read_object(self, write: Writer) -> Step[None]:
        """Read a JSON object, which may also have unquoted keys, Python's constants and Gemma's strings."""
        yield from self._expect(r"\s*\{")
        write("{")
        depth = 1
        while depth:
            token = yield from self._expect(_VALUE_TOKEN)
            text = token[0]
            if text == '"':
                write('"')
                while (text := (yield from self._expect(r'"|(?:[^"\\]|\\.)+'))[0]) != '"':
                    write(regex.sub(r"[\x00-\x1f]", lambda match: _escape_string(match[0]), text))
                write('"')
            elif text == STRING_DELIMITER:
                yield from self._read_string(regex.escape(STRING_DELIMITER), write)
            elif token["word"]:
                word = text.strip()
                write(f'"{_escape_string(word)}"' if token["is_key"] else _PYTHON_CONSTANTS.get(word, word))
            else:
                depth += (text in "{[") - (text in "}]")
                write(text)

    def _read_tagged_arguments(self, tags: ArgumentTags) -> Step[None]:
        parameters = self._tools[self._tool_name].parameters
        properties = get_object_schema(parameters).get("properties")
        key_start, key_end, value_start, value_end, terminator = map(
            regex.escape,
            (
                tags.key_start,
                tags.key_end,
                tags.value_start,
                tags.value_end,
                self._format.footer or self._format.end_marker,
            ),
        )
        key_pattern = rf"\s*(?:(?={terminator})|{key_start}(?P<key>[^\n]+?){key_end})"
        end_pattern = rf"(?:{tags.padding})?{value_end}(?=\s*(?:{key_start}|{terminator}))"
        write = self._write_arguments
        write("{")
        separator = ""
        while key := (yield from self._expect(key_pattern))["key"]:
            write(f'{separator}"{_escape_string(key)}": ')
            separator = ", "
            if value_start:
                yield from self._expect(rf"\s*{value_start}")
            yield from self._match(tags.padding)
            schemas = list_alternatives(properties.get(key) if isinstance(properties, dict) else None, parameters)
            non_null_schemas = [schema for schema in schemas if schema.get("type") != "null"]
            if schemas != non_null_schemas and (yield from self._match(f"(?:null|None){end_pattern}")):
                write("null")
            elif all(map(is_raw_string, non_null_schemas)):
                yield from self._read_string(end_pattern, write)
            else:
                texts: list[str] = []
                yield from self._read_until(end_pattern, texts.append)
                write(_convert_value("".join(texts), schemas))
        write("}")

    def _read_string(self, end_pattern: str, write: Writer) -> Step[None]:
        write('"')
        yield from self._read_until(end_pattern, lambda text: write(_escape_string(text)))
        write('"')

    def _read_until(self, end_pattern: str, write: Writer) -> Step[None]:
        while True:
            match = regex.search(end_pattern, self._buffer, partial=True)
            write(self._consume(match.start() if match else len(self._buffer)))
            if match and not match.partial:
                self._consume(len(match[0]))
                return
            if self._is_final:
                raise ValueError("the value has no end")
            yield

    def _match(self, pattern: str) -> Step[Any]:
        """Wait until the text determines whether `pattern` matches. Consume and return the match, if any."""
        while match := regex.match(pattern, self._buffer, regex.DOTALL, partial=not self._is_final):
            if not match.partial:
                self._consume(match.end())
                break
            yield
        return match

    def _expect(self, pattern: str) -> Step[Any]:
        if match := (yield from self._match(pattern)):
            return match
        raise ValueError(f"the text does not match {pattern}")

    def _consume(self, length: int) -> str:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        self._consumed_texts.append(text)
        return text

    def _write_arguments(self, text: str) -> None:
        if self._streams_arguments and self._argument_texts:
            self._outputs.append(ChoiceDelta(0, arguments=text))
        elif self._streams_arguments:
            self._outputs.append(ChoiceDelta(0, tool_calls=[_create_call(self._tool_name, text)]))
        self._argument_texts.append(text)


def parse_tool_call(record: Any, tools: Mapping[str, Tool]) -> ToolCall:
    """Convert a call that is a JSON object, or its text. Raise ValueError unless it is a valid call of `tools`."""
    try:
        record = json.loads(record) if isinstance(record, str) else record
        function = record["function"] if isinstance(record.get("function"), dict) else record
        arguments = function.get("arguments", function.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return _create_call(tools[function["name"]].name, _serialize_value({**arguments}))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("the tool is not allowed, or its arguments are not a JSON object") from error


def _create_call(name: str, arguments: str) -> ToolCall:
    return ToolCall("".join(random.SystemRandom().choices(_CALL_ID_ALPHABET, k=_CALL_ID_LENGTH)), name, arguments)


def _convert_value(text: str, schemas: list[Json]) -> str:
    """Return the JSON for `text`: the value that it spells if one of `schemas` has that type, or else a string."""
    type_names = [schema.get("type") for schema in schemas if not is_raw_string(schema)]
    source = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    # Some templates write lists and objects as Python literals.
    for parse in (json.loads, ast.literal_eval) if source.startswith(("[", "{")) else (json.loads,):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(source)
            type_name = JSON_TYPES.get(type(value))
            accepted_names = ("integer", "number") if type_name in ("integer", "number") else (type_name,)
            if any(name is None or name in accepted_names for name in type_names):
                return _serialize_value(value)
    return _serialize_value(text)


def _serialize_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # This raises if a JSON escape produced a lone surrogate.
    return text


def _escape_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
