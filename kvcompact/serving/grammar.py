"""Constrains decoding to a JSON schema or to valid tool calls, with llguidance."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from kvcompact.errors import OptionError
from kvcompact.messages import Json
from kvcompact.serving.protocol import Tool
from kvcompact.serving.response_format import (
    HERMES_FORMAT,
    STRING_DELIMITER,
    ArgumentTags,
    ReasoningFormat,
    ToolCallFormat,
)
from kvcompact.serving.tool_schema import get_object_schema, has_only_keywords, is_raw_string, list_alternatives

# If the grammar allowed unlimited whitespace, a small model could generate only whitespace until `max_tokens`.
_WHITESPACE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "(?s:.*)"
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")


@dataclass(frozen=True)
class OutputSpec:
    """What a reply may contain."""

    schema: Json | None = None
    tools: Sequence[Tool] = ()
    tool_call_format: ToolCallFormat = HERMES_FORMAT
    requires_tool_call: bool = False
    reasoning_format: ReasoningFormat | None = None
    allows_reasoning: bool = False
    starts_in_reasoning: bool = False  # The prompt has opened the reasoning.
    is_continuation: bool = False  # The prompt ends with text that the reply continues.
    is_constrained: bool = False  # A `Grammar` enforces this specification.


class Grammar:
    """A compiled grammar. Each clone is the `TokenConstraint` of one engine request."""

    def __init__(self, tokenizer: LLTokenizer, vocab_size: int, spec: OutputSpec) -> None:
        self._vocab_size = vocab_size
        self._num_consumed_tokens = 0
        self._parameter_name = "tools" if spec.schema is None else "response_format"
        try:
            self.grammar = LLMatcher.grammar_from_lark(_LarkGrammarBuilder(tokenizer, spec).build_source())
        except (TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise OptionError(self._parameter_name, f"has an invalid schema: {error}") from None
        self._matcher = LLMatcher(tokenizer, self.grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._check_matcher()

    def clone_for_request(self, num_prompt_tokens: int) -> "Grammar":
        """Return a constraint on the tokens after the first `num_prompt_tokens`, without compiling again."""
        clone = copy.copy(self)
        clone._matcher = self._matcher.deep_copy()
        clone._num_consumed_tokens = num_prompt_tokens
        return clone

    def get_allowed_mask(self, token_ids: list[int]) -> NDArray[np.bool_]:
        self._matcher.consume_tokens(token_ids[self._num_consumed_tokens :])
        self._num_consumed_tokens = len(token_ids)
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check_matcher()
        return np.unpackbits(bitmask, count=self._vocab_size, bitorder="little").view(np.bool_)

    def _check_matcher(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0][:300]
            raise OptionError(self._parameter_name, f"has a schema that cannot be enforced: {reason}")


class _LarkGrammarBuilder:
    """Each `_add_*` method appends rules, and returns the Lark expression that refers to them."""

    def __init__(self, tokenizer: LLTokenizer, spec: OutputSpec) -> None:
        self._tokenizer = tokenizer
        self._spec = spec
        self._rules = [r"GAP: /[ \n]{1,2}/", "CALL_ID: /[a-zA-Z0-9]{1,9}/"]
        self._rule_names_by_schema_id: dict[tuple[int, int], str] = {}

    def build_source(self) -> str:
        spec = self._spec
        reasoning_format = spec.reasoning_format
        text_start, text_end = reasoning_format.text_markers if reasoning_format else ("", "")
        start_marker = spec.tool_call_format.start_marker
        alternatives = []
        text = ""
        if spec.tools:
            calls = self._add_tool_call_rules()
            alternatives.append(f"{self._format_literal(start_marker)} {calls}")
            if not spec.requires_tool_call and spec.schema is None:
                text = self._add_text_terminal(start_marker) if start_marker or text_start else r"/\s*[^{\s](?s:.*)/"
                if start_marker and not text_start:
                    alternatives = [f"{self._add_text_rule(start_marker)} {calls}"]
                elif text_start and spec.is_continuation:
                    alternatives = []
        if spec.schema is not None and not spec.requires_tool_call:
            text = self._add_json_rule(spec.schema, is_strict=True)
        if text:
            text_start = "" if spec.is_continuation and not spec.starts_in_reasoning else text_start
            alternatives.append(f"{self._format_literal(text_start)} {text} {self._format_literal(text_end)}")
        reasoning = ""
        if reasoning_format and (spec.starts_in_reasoning or spec.allows_reasoning):
            separator = self._format_literal(reasoning_format.separator) or "GAP?"
            reasoning = f"{self._add_text_rule(reasoning_format.end_marker)} {separator}"
            if not spec.starts_in_reasoning:
                reasoning = f"(GAP? {self._format_literal(reasoning_format.start_marker)} {reasoning})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(alternatives)})", *self._rules])

    def _add_tool_call_rules(self) -> str:
        """Add the rules for one or more calls, from after the first start marker."""
        call_format = self._spec.tool_call_format
        call = self._add_rule(" | ".join(map(self._format_call, self._spec.tools)))
        if not call_format.start_marker:
            return call
        end_marker = self._format_literal(call_format.end_marker)
        end = f"GAP? {end_marker}" if end_marker else ""
        if call_format.uses_json_list:
            return rf'GAP? "[" /\s{{1,8}}/? {call} ("," /\s{{1,8}}/? {call})* GAP? "]" {end} GAP?'
        body = self._add_rule(f"GAP? {call} {end}")
        return f"{body} (GAP? {self._format_literal(call_format.start_marker)} {body})*"

    def _format_call(self, tool: Tool) -> str:
        call_format = self._spec.tool_call_format
        headers = []
        for header in call_format.headers:
            name = json.dumps(tool.name, ensure_ascii=False)[1:-1] if '"{name}"' in header else tool.name
            parts = (self._format_literal(part.replace("{name}", name)) for part in header.split("{id}"))
            headers.append(" CALL_ID ".join(parts))
        if isinstance(call_format.arguments, ArgumentTags):
            arguments = self._add_tagged_arguments(tool, call_format.arguments)
        elif call_format.arguments == "gemma":
            arguments = self._format_gemma_value(get_object_schema(tool.parameters), tool)
        else:
            arguments = self._add_json_rule({"type": "object"} | tool.parameters, tool.strict)
        if call_format.uses_json_list:  # Mistral Nemo writes an id after the arguments.
            arguments += r' (", \"id\": \"" CALL_ID "\"")?'
        return f"({' | '.join(headers)}) {arguments} {self._format_literal(call_format.footer)}"

    def _add_tagged_arguments(self, tool: Tool, tags: ArgumentTags) -> str:
        schema = get_object_schema(tool.parameters)
        if tool.strict and not has_only_keywords(schema, "object", *_OBJECT_KEYWORDS):
            problem = f"has a schema that cannot be enforced: {tool.name[:50]} may only list its parameters"
            raise OptionError("tools", problem)
        start = self._format_literal(tags.value_start + tags.padding)
        start = f"GAP? {start}" if tags.value_start else start
        end_text = tags.padding + tags.value_end
        end = self._format_literal(end_text)
        arguments = []
        for key, value_schema, is_required in _list_properties(schema):
            values = []
            for alternative in list_alternatives(value_schema, tool.parameters):
                if is_raw_string(alternative):
                    values.append(self._add_string_rule(alternative, end_text))
                else:
                    values.append(f"{self._add_subschema_rule(alternative, tool)} {end}")
                    if has_only_keywords(alternative, "boolean"):  # Some templates write Python's constants.
                        values.append(f'("True" | "False") {end}')
            key_tag = self._format_literal(tags.key_start + key + tags.key_end)
            argument = self._add_rule(f"{key_tag} {start} ({' | '.join(values)}) GAP?")
            arguments.append(argument if is_required else f"{argument}?")
        if not arguments and schema.get("additionalProperties", "properties" not in schema):
            key_tag = rf"{self._format_literal(tags.key_start)} /[\w.-]+/ {self._format_literal(tags.key_end)}"
            return f"GAP? ({key_tag} {start} {self._add_string_rule({}, end_text)} GAP?)*"
        return f"GAP? {' '.join(arguments)}"

    def _add_gemma_rule(self, schema: Any, tool: Tool) -> str:
        """Add a rule for a value in Gemma's syntax. The rule is named first, because a schema may be recursive."""
        key = (id(schema), id(tool))
        if key not in self._rule_names_by_schema_id:
            name = self._rule_names_by_schema_id[key] = f"value{len(self._rule_names_by_schema_id)}"
            values = [self._format_gemma_value(member, tool) for member in list_alternatives(schema, tool.parameters)]
            self._rules.append(f"{name}: {' | '.join(values)}")
        return self._rule_names_by_schema_id[key]

    def _format_gemma_value(self, schema: Json, tool: Tool) -> str:
        """The parser also reads JSON, which is required for a value whose schema has other keywords than these."""
        if is_raw_string(schema):
            return f"{self._format_literal(STRING_DELIMITER)} {self._add_string_rule(schema, STRING_DELIMITER)}"
        if has_only_keywords(schema, "array", "items", "minItems", "maxItems") and schema.get("maxItems") != 0:
            item = self._add_gemma_rule(schema.get("items"), tool)
            min_items = int(schema.get("minItems", 0))
            max_repeats = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
            repeats = "" if max_repeats == 0 else f'("," {item}){{{max(min_items - 1, 0)},{max_repeats}}}'
            return f'"[" ({item} {repeats}){"" if min_items else "?"} "]"'
        if not has_only_keywords(schema, "object", *_OBJECT_KEYWORDS) or not (properties := _list_properties(schema)):
            return self._add_subschema_rule(schema, tool)
        # The template sorts the keys. `members` and `later_members` match the properties from the current one on.
        members = later_members = ""
        for key, value_schema, is_required in sorted(properties, key=lambda item: item[0].lower(), reverse=True):
            key_text = key if re.fullmatch(r"[\w.-]+", key) else json.dumps(key)
            member = f"{self._format_literal(key_text + ':')} {self._add_gemma_rule(value_schema, tool)}"
            members = self._add_rule(f"{member} {later_members}" + ("" if is_required else f" | {members}"))
            later_members = self._add_rule(f'("," {member}){"" if is_required else "?"} {later_members}')
        return f'"{{" {members} "}}"'

    def _add_subschema_rule(self, schema: Json, tool: Tool) -> str:
        """Add a JSON rule for `schema`, whose references are relative to the parameters of `tool`."""
        if '"$ref"' in json.dumps(schema):
            root = {key: value for key, value in tool.parameters.items() if key not in ("$id", "$schema")}
            source = json.dumps(schema | {"$defs": {"root": root}})
            schema = json.loads(source.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._add_json_rule(schema, tool.strict)

    def _add_json_rule(self, schema: Json, is_strict: bool) -> str:
        options = _WHITESPACE_OPTIONS | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self._add_rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _add_string_rule(self, schema: Json, end_marker: str) -> str:
        """Add a rule that matches an unquoted string of `schema`, and then `end_marker`."""
        if "enum" in schema:
            return self._add_rule(" | ".join(self._format_literal(value + end_marker) for value in schema["enum"]))
        patterns = []
        if schema.keys() & {"minLength", "maxLength"}:
            max_length = int(schema["maxLength"]) if "maxLength" in schema else ""
            patterns.append(f"(?s:.){{{int(schema.get('minLength', 0))},{max_length}}}")
        if pattern := schema.get("pattern"):
            start = "" if pattern.startswith("^") else _ANY_TEXT
            body, num_end_anchors = re.subn(r"(?<!\\)\$\Z", "", pattern.removeprefix("^"))
            patterns.append(f"{start}(?:{body}){'' if num_end_anchors else _ANY_TEXT}")
        return self._add_text_rule(end_marker, patterns)

    def _add_text_rule(self, end_marker: str, patterns: Sequence[str] = ()) -> str:
        """Add a rule that matches text up to and including `end_marker`. The text matches all of `patterns`."""
        text = self._add_text_terminal(end_marker.strip(), patterns)
        end = self._format_literal(end_marker)
        return self._add_rule(f"{text} {end}", "[lazy]" if end == json.dumps(end_marker) else "")

    def _add_text_terminal(self, marker: str, patterns: Sequence[str] = ()) -> str:
        """Add a terminal for text without `marker`, which the parser recognizes even if ordinary tokens spell it."""
        operands = [_format_regex(pattern) for pattern in patterns or [_ANY_TEXT]]
        if marker:
            operands.append(f"~(/{_ANY_TEXT}/ {json.dumps(marker)} /{_ANY_TEXT}/)")
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {' & '.join(operands)}")
        return name

    def _add_rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def _format_literal(self, text: str) -> str:
        """Return the Lark terminals for `text`: an id for each special token, and a string literal for other text."""
        terminals = []
        for token_id in self._tokenizer.tokenize_str(text, parse_special=True):
            if self._tokenizer.is_special_token(token_id):
                preceding_text, _, text = text.partition(self._tokenizer.decode_str([token_id]))
                terminals += [json.dumps(preceding_text)] if preceding_text else []
                # An end-of-sequence token ends the reply, and a grammar allows it only after its last terminal.
                terminals += [] if token_id in self._tokenizer.eos_tokens else [f"<[{token_id}]>"]
        return " ".join([*terminals, json.dumps(text)] if text else terminals)


def _list_properties(schema: Json) -> list[tuple[str, Any, bool]]:
    """Return the key and schema of each property of an object, and whether the property is required."""
    required_keys = schema.get("required", [])
    properties = schema.get("properties", {})
    unlisted = {key: schema.get("additionalProperties") for key in required_keys if key not in properties}
    return [(key, value, key in required_keys) for key, value in (properties | unlisted).items() if value is not False]


def _format_regex(pattern: str) -> str:
    """Return a Lark regex literal, in which `/` and line breaks are escaped."""
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"
