"""Describes each model family's markup for reasoning and tool calls, and selects a model's by its chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from transformers.utils.chat_parsing import parse_response

from kvcompact.messages import Json

# Gemma 4 writes this token on both sides of a string, which has no escape sequences.
STRING_DELIMITER = '<|"|>'


@dataclass(frozen=True)
class ReasoningFormat:
    start_marker: str
    end_marker: str
    separator: str = ""  # Follows `end_marker`.
    text_markers: tuple[str, str] = ("", "")  # Enclose the reply's text.
    start_pattern: str = ""  # Replaces the default, which matches `start_marker` at the start of the reply.
    end_pattern: str = ""
    ignored_pattern: str = ""  # Markup that is removed from the text. The default matches `text_markers`.

    def build_template_fields(self) -> Json:
        """Return the `thinking` and `content` fields of a response template."""
        thinking = {"open_pattern": self.start_pattern or rf"\A\s*{re.escape(self.start_marker)}"}
        thinking |= {"close_pattern": self.end_pattern} if self.end_pattern else {"close": self.end_marker}
        ignored_pattern = self.ignored_pattern or "|".join(map(re.escape, filter(None, self.text_markers)))
        return {"thinking": thinking, "content": {"close_pattern": ignored_pattern} if ignored_pattern else {}}


@dataclass(frozen=True)
class ArgumentTags:
    """Each argument is a key and a value between tags. A string value is not quoted or escaped."""

    key_start: str
    key_end: str
    value_start: str
    value_end: str
    padding: str = ""  # Written on both sides of a value.


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is `start_marker`, a header with the tool's name, the arguments, `footer` and `end_marker`."""

    start_marker: str
    end_marker: str
    headers: tuple[str, ...]  # The headers that a grammar allows, with the placeholders {name} and {id}.
    header_pattern: str  # The headers that the parser accepts. No match may be a prefix of another.
    footer: str = ""
    arguments: ArgumentTags | Literal["json", "gemma"] = "json"
    uses_json_list: bool = False  # All calls of a reply are in one JSON list, between one pair of markers.
    start_pattern: str = ""  # Starts a call in a format without `start_marker`.
    stop_marker: str = ""  # The token with which the model ends a reply that has calls, if not its usual one.

    def build_template_field(self) -> Json:
        """Return the `tool_calls` field of a response template. `ToolCallReader` finds the end of its region."""
        return {"open_pattern": self.start_pattern} if self.start_pattern else {"open": self.start_marker}

    def build_example(self, name: str) -> str:
        """Return a call of the tool `name` without arguments."""
        header = self.headers[0].replace("{name}", name).replace("{id}", "0")
        call = header + ("" if isinstance(self.arguments, ArgumentTags) else "{}") + self.footer
        call = f"[{call}]" if self.uses_json_list else call
        return self.start_marker + call + self.end_marker + self.stop_marker


HERMES_FORMAT = ToolCallFormat(
    "<tool_call>",
    "</tool_call>",
    ('{"name": "{name}", "arguments": ',),
    r'\s*\{\s*(?:"(?:type|id|tool_call_id)"\s*:\s*"\w*"\s*,\s*)*"(?:tool_)?name"\s*:\s*"(?P<name>[^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)',
    footer="}",
)
_JSON_LIST_FORMAT = replace(HERMES_FORMAT, end_marker="", uses_json_list=True)
_PARAMETER_TAGS = ArgumentTags("<parameter=", ">", "", "</parameter>")
_QWEN_XML_FORMAT = replace(
    HERMES_FORMAT,
    headers=("<function={name}>",),
    header_pattern=r"\s*<function=(?P<name>[^>\n]+)>",
    footer="</function>",
    arguments=replace(_PARAMETER_TAGS, padding="\n"),
)
_MISTRAL_FORMAT = ToolCallFormat(
    "[TOOL_CALLS]", "", ("{name}[ARGS]",), r"\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]"
)
_LLAMA_HEADER = '{"name": "{name}", "parameters": '
_LLAMA_FORMAT = replace(
    HERMES_FORMAT,
    start_marker="",
    end_marker="",
    headers=(_LLAMA_HEADER, f"<|python_tag|>{_LLAMA_HEADER}"),
    start_pattern=r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{\s*"(?:name|type)")',
)

# A chat template has the first format whose key strings all occur in it.
_TOOL_CALL_FORMATS: dict[tuple[str, ...], ToolCallFormat] = {
    ("<|channel|>", "<|call|>"): ToolCallFormat(
        "",
        "",
        (
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
            " to=functions.{name}<|channel|>commentary json<|message|>",
        ),
        r"(?P<name>[^\s<]+)(?=[\s<]).{0,64}?<\|message\|>",
        start_pattern=r"(?:(?:<\|start\|>assistant)?<\|channel\|>\w+|<\|start\|>assistant|\A) to=functions\.",
        stop_marker="<|call|>",
    ),
    ("<|tool_call>",): ToolCallFormat(
        "<|tool_call>",
        "<tool_call|>",
        ("call:{name}",),
        r"\s*call:(?P<name>[^\s{]+)\s*(?=\{)",
        arguments="gemma",
        stop_marker="<|tool_response>",
    ),
    ("<seed:tool_call>",): replace(
        _QWEN_XML_FORMAT, start_marker="<seed:tool_call>", end_marker="</seed:tool_call>", arguments=_PARAMETER_TAGS
    ),
    ("<tool_call>", "<function="): _QWEN_XML_FORMAT,
    ("<tool_call>", "<arg_key>"): ToolCallFormat(
        "<tool_call>",
        "</tool_call>",
        ("{name}",),
        r"\s*(?P<name>[^\s<]+)(?=[\s<])",
        arguments=ArgumentTags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    ("<tool_call>",): HERMES_FORMAT,
    ("[TOOL_CALLS]", "[CALL_ID]"): replace(_MISTRAL_FORMAT, headers=("{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]")),
    ("[TOOL_CALLS]", "[ARGS]"): _MISTRAL_FORMAT,
    ("[TOOL_CALLS]",): replace(_JSON_LIST_FORMAT, start_marker="[TOOL_CALLS]"),
    ("<|tool_call|>", "available_tools"): replace(_JSON_LIST_FORMAT, start_marker="<|tool_call|>"),
    ("<TOOLCALL>",): replace(_JSON_LIST_FORMAT, start_marker="<TOOLCALL>", end_marker="</TOOLCALL>"),
    ("<|START_ACTION|>",): replace(
        _JSON_LIST_FORMAT,
        start_marker="<|START_ACTION|>",
        end_marker="<|END_ACTION|>",
        headers=('{"tool_call_id": "{id}", "tool_name": "{name}", "parameters": ',),
    ),
    ("<|tools_prefix|>",): replace(
        _JSON_LIST_FORMAT,
        start_marker="<|tools_prefix|>",
        end_marker="<|tools_suffix|>",
        headers=('{"{name}": ',),
        header_pattern=r'\s*\{\s*"(?P<name>[^"\\]+)"\s*:\s*(?=\{)',
    ),
    ("<|python_tag|>",): _LLAMA_FORMAT,
    ("Environment: ipython",): _LLAMA_FORMAT,
}
_COHERE_REASONING = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>")
_REASONING_FORMATS: dict[tuple[str, ...], ReasoningFormat] = {
    ("<|channel|>", "<|message|>"): ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        separator="<|start|>assistant",
        text_markers=("<|channel|>final<|message|>", ""),
        start_pattern=r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>",
        ignored_pattern=r"<\|end\|>|<\|(?:start|channel)\|>(?:(?! to=functions).){0,80}?(?:<\|message\|>|\Z)",
    ),
    ("<|channel>thought",): ReasoningFormat("<|channel>thought", "<channel|>"),
    ("</seed:think>",): ReasoningFormat("<seed:think>", "</seed:think>"),
    ("[/THINK]",): ReasoningFormat("[THINK]", "[/THINK]"),
    ("<|END_THINKING|>", "<|START_RESPONSE|>"): replace(
        _COHERE_REASONING, text_markers=("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    ),
    ("<|END_THINKING|>", "<|START_TEXT|>"): replace(_COHERE_REASONING, text_markers=("<|START_TEXT|>", "<|END_TEXT|>")),
    # Apertus calls tools without ending its reasoning.
    ("<|inner_suffix|>",): ReasoningFormat(
        "<|inner_prefix|>",
        "<|inner_suffix|>",
        end_pattern=r"<\|inner_suffix\|>|(?=<\|tools_prefix\|>)",
        ignored_pattern=r"<\|inner_suffix\|>",
    ),
    ("</think>",): ReasoningFormat("<think>", "</think>"),
}


class ResponseFormat:
    def __init__(self, tokenizer: Any) -> None:
        templates = tokenizer.chat_template or ""
        chat_template = "".join(templates.values()) if isinstance(templates, dict) else templates
        declared_template: Json | None = getattr(tokenizer, "response_template", None)
        self.tool_call_format = _select_format(_TOOL_CALL_FORMATS, chat_template)
        self.reasoning_format = _select_format(_REASONING_FORMATS, chat_template)
        if declared_template and not self.reasoning_format:
            self.reasoning_format = _read_reasoning_format(declared_template)
        # A checkpoint's response template can neither stream arguments nor be compiled to a grammar, so it is used
        # only if it describes another format than `tool_call_format`.
        self.checkpoint_template = (
            None if _is_same_format(declared_template, self.tool_call_format) else declared_template
        )
        self._identifiers = set(re.findall(r"\w+", chat_template))

    def uses_identifier(self, identifier: str) -> bool:
        """Return whether `identifier`, a variable or role name, occurs in the chat template."""
        return identifier in self._identifiers


def build_response_template(reasoning: ReasoningFormat | None, tool_calls: ToolCallFormat | None) -> Json | None:
    """Return a template for transformers' `ResponseParser`, or None if every reply is plain text."""
    fields = reasoning.build_template_fields() if reasoning else {}
    if tool_calls:
        fields["tool_calls"] = tool_calls.build_template_field()
    return {"start_anchor_pattern": r"\A", "fields": {"content": {}} | fields} if fields else None


def _select_format[T](formats: dict[tuple[str, ...], T], chat_template: str) -> T | None:
    return next((value for keys, value in formats.items() if all(key in chat_template for key in keys)), None)


def _read_reasoning_format(response_template: Json) -> ReasoningFormat | None:
    fields = response_template.get("fields", {})
    match fields.get("reasoning_content") or fields.get("thinking"):
        case {"open": str(start_marker), "close": str(end_marker)}:
            return ReasoningFormat(start_marker, end_marker)
    return None


def _is_same_format(response_template: Json | None, call_format: ToolCallFormat | None) -> bool:
    if response_template and call_format:
        with suppress(ValueError, KeyError):
            message = parse_response(call_format.build_example("probe"), response_template, prefix="")
            return "'name': 'probe'" in repr(message["tool_calls"])
    return False
