"""Adapts a conversation to a chat template, so that the template drops no text, tool definition or tool call.

Probe conversations select the repairs that a template needs, once. Each conversation is then rendered with a sentinel
for each of its parts. That one rendering shows both what the template drops and where the raw prefix ends.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kvcompact.errors import InputError
from kvcompact.messages import Json
from kvcompact.tokenization import repairs

Repair = Callable[[list[Json]], list[Json]]
RenderFunction = Callable[[Sequence[Json], Mapping[str, Any]], str]
# Selects whether the template renders the tools, or they are inlined as text. "auto" inlines them if it drops them.
ToolMode = Literal["template", "text", "auto"]

# The nonce is ASCII, so that no Jinja filter escapes it, and random, so that no message contains it.
_NONCE = f"s{secrets.token_hex(6)}"
_SENTINEL = re.compile(rf"{_NONCE}(\d+)x")
_PROBE_VARIABLES: Json = {"enable_thinking": False}
_PROBE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}},
    },
}
# These are tried in order if a conversation is still not rendered. Some templates render a system message only at
# certain positions or only before a final user turn, and some require that the user and the assistant alternate.
_FALLBACK_REPAIRS: list[list[Repair]] = [
    [repairs.inline_later_instructions],
    [repairs.inline_instructions],
    [repairs.inline_later_instructions, repairs.quote_unmatched_results],
    [repairs.inline_later_instructions, repairs.quote_unmatched_results, repairs.alternate_roles],
    [repairs.inline_instructions, repairs.quote_unmatched_results, repairs.alternate_roles],
]


@dataclass(frozen=True)
class AdaptedConversation:
    messages: list[Json]
    variables: Json
    prefix_text: str | None  # The text before the first non-system message; None if there is no such message.


class TemplateAdapter:
    def __init__(self, render_template: RenderFunction) -> None:
        """`render_template` raises InputError for messages that the template refuses."""
        self._render_template = render_template

    def adapt_conversation(self, messages: list[Json], variables: Json, tool_mode: ToolMode) -> AdaptedConversation:
        if tool_mode == "text":
            messages = repairs.inline_calls(messages)
        elif any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages = _apply_repairs(self._call_repairs, messages)
        tools = variables.get("tools")
        if tools and (tool_mode == "text" or (tool_mode == "auto" and not self._renders_tool_definitions)):
            messages = repairs.inline_tool_definitions(messages, tools)
            variables = {name: value for name, value in variables.items() if name != "tools"}
        messages = _apply_repairs(self._instruction_repairs, messages)
        try:
            return self._verify_rendering(messages, variables)
        except InputError:
            if variables.get("tools") and not self._renders_fully(_build_probe("user"), variables):
                variables = variables | {"tools": list(map(repairs.simplify_tool_schema, variables["tools"]))}
                with suppress(InputError):
                    return self._verify_rendering(messages, variables)
            for fallback_repairs in _FALLBACK_REPAIRS:
                repaired = _apply_repairs(fallback_repairs, messages)
                if repaired != messages and self._renders_fully(repaired, variables):
                    return self._verify_rendering(repaired, variables)
            raise

    def adapt_reasoning(self, messages: list[Json]) -> list[Json]:
        """Move `reasoning_content` to where the template reads it. The result may have content that is not a string."""
        has_reasoning = any(message.get("reasoning_content") for message in messages)
        return _apply_repairs(self._reasoning_repairs, messages) if has_reasoning else messages

    @cached_property
    def _reasoning_repairs(self) -> list[Repair]:
        probe = _build_call_probe(1, "")[:3]
        probe[1]["reasoning_content"] = _NONCE
        candidates: list[Repair] = [list, repairs.copy_to_thinking_field, repairs.build_thinking_parts]
        for repair in candidates:
            with suppress(InputError):
                text = self._render_template(repair(probe), {})
                # A template that prints a list of parts unread would show the key `thinking` as well.
                if _NONCE in text and not re.search(f"""thinking['"]: ['"]{_NONCE}""", text):
                    return [repair]
        return []

    @cached_property
    def _instruction_repairs(self) -> list[Repair]:
        def renders_roles(*roles: str) -> bool:
            return self._renders_fully(_build_probe(*roles), _PROBE_VARIABLES)

        if not renders_roles("system", "user"):
            return [repairs.inline_instructions]
        selected_repairs: list[Repair] = []
        renders_second = renders_roles("system", "system", "user")
        renders_later = renders_roles("system", "user", "assistant", "system", "user")
        if not renders_roles("developer", "user") or (
            renders_second and not renders_roles("system", "developer", "user")
        ):
            selected_repairs.append(repairs.rename_developer_role)
        if not renders_second:
            selected_repairs.append(repairs.merge_leading_instructions)
        if not renders_later:
            selected_repairs.append(repairs.inline_later_instructions)
        return selected_repairs

    @cached_property
    def _call_repairs(self) -> list[Repair]:
        variables = _PROBE_VARIABLES | {"tools": [_PROBE_TOOL]} if self._renders_tool_definitions else _PROBE_VARIABLES
        selected_repairs: list[Repair] = []
        describes_call_list = repairs.CALL_LIST_MARKER in self._render_template(_build_probe("user"), variables)
        list_repairs = [repairs.inline_call_lists] if describes_call_list else []
        # Each entry is a probe conversation and its candidate repairs, in order of preference.
        probes: list[tuple[list[Json], list[Repair]]] = [
            (_build_call_probe(1, ""), [repairs.shorten_call_ids, *list_repairs]),
            (_build_call_probe(2, ""), [repairs.split_parallel_calls]),
            (_build_call_probe(1, "Text."), [repairs.separate_call_text, repairs.quote_call_text]),
        ]
        for probe, candidates in probes:
            for extra_repairs in ([], *([candidate] for candidate in candidates)):
                if self._renders_fully(_apply_repairs(selected_repairs + extra_repairs, probe), variables):
                    selected_repairs += extra_repairs
                    break
            else:
                return [repairs.inline_calls]
        return selected_repairs

    @cached_property
    def _renders_tool_definitions(self) -> bool:
        return self._renders_fully(_build_probe("user"), _PROBE_VARIABLES | {"tools": [_PROBE_TOOL]})

    def _renders_fully(self, messages: list[Json], variables: Json) -> bool:
        try:
            self._verify_rendering(messages, variables)
        except InputError:
            return False
        return True

    def _verify_rendering(self, messages: list[Json], variables: Json) -> AdaptedConversation:
        marker = _SentinelMarker()
        num_prefix_messages = repairs.count_leading_instructions(messages)
        marked_messages = [
            marker.mark_message(message, index < num_prefix_messages) for index, message in enumerate(messages)
        ]
        boundary = f"{_NONCE}end"
        has_body = num_prefix_messages < len(messages)
        if has_body:
            marked_messages[num_prefix_messages]["content"] = boundary + marked_messages[num_prefix_messages]["content"]
        tools = {"tools": list(map(marker.mark_tool, variables["tools"]))} if variables.get("tools") else {}
        text = self._render_template(marked_messages, variables | tools)
        if dropped := marker.find_dropped(text):
            raise InputError(f"the model's chat template would drop {dropped}")
        prefix_text = _SENTINEL.sub("", text.partition(boundary)[0]) if has_body else None
        return AdaptedConversation(messages, variables, prefix_text)


class _SentinelMarker:
    def __init__(self) -> None:
        self._descriptions: list[str] = []

    def mark_message(self, message: Json, keeps_text: bool) -> Json:
        """`keeps_text` is set for prefix messages, because the prefix is tokenized from this rendering."""
        marked = dict(message)
        if text := message["content"].rstrip():
            sentinel = self._create_sentinel(f"the {message['role'][:50]} message {text[:50]!r}")
            marked["content"] = text + sentinel + message["content"][len(text) :] if keeps_text else sentinel
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_call(call) for call in message["tool_calls"]]
        return marked

    def mark_tool(self, tool: Json) -> Json:
        name = tool["function"]["name"]
        sentinel = self._create_sentinel(f"the definition of the tool {name[:50]!r}")
        return tool | {"function": tool["function"] | {"name": name + sentinel}}

    def find_dropped(self, text: str) -> str | None:
        rendered = set(map(int, _SENTINEL.findall(text)))
        return next((part for index, part in enumerate(self._descriptions) if index not in rendered), None)

    def _mark_call(self, call: Json) -> Json:
        function = call["function"]
        description = f"a call of the tool {function['name'][:50]!r}"
        marked = function | {"name": self._create_sentinel(description)}
        if arguments := function.get("arguments"):
            sentinel = self._create_sentinel(f"the arguments of {description}")
            marked["arguments"] = {"key": sentinel} if isinstance(arguments, dict) else sentinel
        return call | {"function": marked}

    def _create_sentinel(self, description: str) -> str:
        self._descriptions.append(description)
        return f"{_NONCE}{len(self._descriptions) - 1}x"


def _apply_repairs(selected_repairs: Sequence[Repair], messages: list[Json]) -> list[Json]:
    for repair in selected_repairs:
        messages = repair(messages)
    return messages


def _build_probe(*roles: str) -> list[Json]:
    return [{"role": role, "content": "Text."} for role in roles]


def _build_call_probe(num_calls: int, text: str) -> list[Json]:
    """Return a conversation with `num_calls` completed calls."""
    call_ids = [f"call_{index}" for index in range(num_calls)]
    function = {"name": "probe", "arguments": {"key": "value"}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "Text."} for call_id in call_ids]
    request = {"role": "assistant", "content": text, "tool_calls": calls}
    return [*_build_probe("user"), request, *results, *_build_probe("assistant", "user")]
