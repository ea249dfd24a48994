"""Splits a streamed reply into reasoning, text and tool calls."""

from collections.abc import Iterator
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from kvcompact.messages import Json
from kvcompact.serving.grammar import OutputSpec
from kvcompact.serving.protocol import ChoiceDelta
from kvcompact.serving.response_format import STRING_DELIMITER, build_response_template
from kvcompact.serving.tool_call_reader import ToolCallReader, parse_tool_call

# As a parser's prefix, this text disables the patterns that match only at the start of a reply.
_TEXT_PREFIX = "."


class OutputParser:
    """A call that names no allowed tool is returned as text. So is a malformed one, unless it was already streamed."""

    def __init__(self, spec: OutputSpec, checkpoint_template: Json | None, prompt_tail: str, is_streamed: bool) -> None:
        """`checkpoint_template` replaces the formats of `spec`. It reads `prompt_tail`, which may start the reply."""
        self.num_complete_calls = 0
        self._spec = spec
        self._is_streamed = is_streamed
        self._tools = {tool.name: tool for tool in spec.tools}
        self._has_checkpoint_template = checkpoint_template is not None
        call_format = spec.tool_call_format if spec.tools else None
        self._template = checkpoint_template or build_response_template(spec.reasoning_format, call_format)
        # The markers that the parser needs to see, among other text.
        markup = checkpoint_template or (spec.reasoning_format, call_format, call_format and STRING_DELIMITER)
        self.markup = repr(markup).replace("\\", "")
        if checkpoint_template:
            prefix = prompt_tail
        elif spec.reasoning_format and spec.starts_in_reasoning:
            prefix = spec.reasoning_format.start_marker + _TEXT_PREFIX
        else:
            prefix = _TEXT_PREFIX if spec.is_continuation else ""
        self._parser = self._create_parser(prefix)
        self._call_reader: ToolCallReader | None = None
        self._call_text = ""
        self._pending_whitespace = ""
        self._follows_marker = bool(self._parser and self._parser.initial_events) and not spec.is_continuation

    def parse_text(self, text: str, is_final: bool = False) -> Iterator[ChoiceDelta]:
        """Consume `text`, and yield the output that later text can no longer change, one kind of content at a time."""
        if not self._parser:
            yield ChoiceDelta(0, text)
            return
        remaining_text: str | None = text
        while remaining_text is not None:
            if reader := self._call_reader:
                yield from self._read_calls(reader, remaining_text, is_final)
                remaining_text = reader.remaining_text
            else:
                yield from self._read_regions(remaining_text, is_final)
                remaining_text = self._take_call_text() if self._call_reader else None
        if is_final:
            yield ChoiceDelta(0, self._pending_whitespace)

    def _create_parser(self, prefix: str) -> Any:
        definitions = [{"name": tool.name, "parameters": tool.parameters} for tool in self._spec.tools]
        return ResponseParser(self._template, prefix=prefix, tools=definitions) if self._template else None

    def _read_regions(self, text: str, is_final: bool) -> Iterator[ChoiceDelta]:
        try:
            events = self._parser.feed(text)
            events += self._parser.finalize()[1] if is_final else []
        except (ValueError, KeyError, RecursionError):  # The checkpoint's response template cannot parse this reply.
            self._parser = None
            yield ChoiceDelta(0, self._take_call_text() + text)
            return
        for event in events:
            match event["field"], event["type"]:
                case "content", "region_chunk":
                    yield ChoiceDelta(0, self._trim_whitespace(event["text"]))
                case "tool_calls", "region_chunk":
                    self._call_text += event["text"]
                case "tool_calls", "region_open" if not self._has_checkpoint_template:
                    self._call_reader = ToolCallReader(self._spec.tool_call_format, self._tools, self._is_streamed)
                case "tool_calls", "region_close" if self._has_checkpoint_template:
                    yield from self._convert_parsed_calls(event["value"])
                case "content" | "tool_calls", _:
                    pass
                case _, "region_chunk":
                    yield ChoiceDelta(0, reasoning=self._trim_whitespace(event["text"]))
                case _:
                    self._record_marker()

    def _read_calls(self, reader: ToolCallReader, text: str, is_final: bool) -> Iterator[ChoiceDelta]:
        num_earlier_calls = self.num_complete_calls - reader.num_complete_calls
        for output in reader.read_text(text, is_final):
            self._record_marker()
            yield output
        self.num_complete_calls = num_earlier_calls + reader.num_complete_calls
        if reader.remaining_text is not None:
            self._call_reader = None
            self._parser = self._create_parser(_TEXT_PREFIX)
            yield ChoiceDelta(0, self._trim_whitespace(reader.rejected_text))

    def _convert_parsed_calls(self, value: Any) -> Iterator[ChoiceDelta]:
        call_text = self._take_call_text()
        try:
            calls = [parse_tool_call(record, self._tools) for record in (value if isinstance(value, list) else [value])]
        except ValueError:
            yield ChoiceDelta(0, self._trim_whitespace(call_text))
            return
        self._record_marker()
        yield from (ChoiceDelta(0, tool_calls=[call]) for call in calls)
        self.num_complete_calls += len(calls)

    def _take_call_text(self) -> str:
        text, self._call_text = self._call_text, ""
        return text

    def _record_marker(self) -> None:
        self._pending_whitespace = ""
        self._follows_marker = True

    def _trim_whitespace(self, text: str) -> str:
        """Whitespace next to a marker is markup, so trailing whitespace is withheld until more text follows."""
        text = text.lstrip() if self._follows_marker else self._pending_whitespace + text
        trimmed_text = text.rstrip()
        self._pending_whitespace = text[len(trimmed_text) :]
        self._follows_marker = self._follows_marker and not text
        return trimmed_text
