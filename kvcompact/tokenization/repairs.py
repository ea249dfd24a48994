"""Rewrites a conversation into a form that a chat template renders in full. No rewrite loses text."""

import hashlib
import json
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from kvcompact.messages import SYSTEM_ROLES, Json
from kvcompact.text.words import quote_continuation_lines

# Granite 3's template tells the model to write its calls after this token, but does not render earlier calls.
CALL_LIST_MARKER = "<|tool_call|>"
# The text of a turn that is inserted so that the roles alternate. Some templates reject an empty turn.
_EMPTY_TURN_TEXT = "(no message)"
_TOOLS_PROMPT = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


def count_leading_instructions(messages: Sequence[Json]) -> int:
    return sum(1 for _ in takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def rename_developer_role(messages: list[Json]) -> list[Json]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def merge_leading_instructions(messages: list[Json]) -> list[Json]:
    num_instructions = count_leading_instructions(messages)
    if num_instructions < 2:
        return messages
    content = _join_paragraphs(*(message["content"] for message in messages[:num_instructions]))
    return [messages[0] | {"content": content}, *messages[num_instructions:]]


def inline_later_instructions(messages: list[Json]) -> list[Json]:
    num_instructions = count_leading_instructions(messages)
    return messages[:num_instructions] + inline_instructions(messages[num_instructions:])


def inline_instructions(messages: list[Json]) -> list[Json]:
    """Quote system and developer messages in the adjacent user turn, or in a new one after any tool results."""
    result: list[Json] = []
    pending: list[str] = []

    def flush_pending() -> None:
        if pending:
            previous = result.pop() if result and result[-1]["role"] == "user" else {"role": "user", "content": ""}
            result.append(previous | {"content": _join_paragraphs(previous["content"], *pending)})
            pending.clear()

    for message in messages:
        if message["role"] in SYSTEM_ROLES:
            if message["content"].strip():
                pending.append(_quote_message(message))
            continue
        if pending and message["role"] == "user":
            message = message | {"content": _join_paragraphs(*pending, message["content"])}
            pending.clear()
        elif message["role"] != "tool":
            flush_pending()
        result.append(message)
    flush_pending()
    return result


def split_parallel_calls(messages: list[Json]) -> list[Json]:
    """Put each tool call in a separate assistant message, directly before its result."""
    result: list[Json] = []
    pending: list[Json] = []  # In reverse order, so that the usual match is the last element.
    for message in messages:
        calls = message.get("tool_calls") or ()
        if message["role"] == "tool":
            for index in reversed(range(len(pending))):
                if pending[index]["tool_calls"][0].get("id") == message.get("tool_call_id"):
                    result.append(pending.pop(index))
                    break
        else:
            result += reversed(pending)
            pending = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
        result.append(message | {"tool_calls": calls[:1]} if calls else message)
    return result + pending[::-1]


def separate_call_text(messages: list[Json]) -> list[Json]:
    """Put the text that accompanies tool calls in an assistant message before them."""
    result: list[Json] = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            result.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        result.append(message)
    return result


def quote_call_text(messages: list[Json]) -> list[Json]:
    """Quote the text that accompanies tool calls in their first result, for templates with strict alternation."""
    result = list(messages)
    for index, message in enumerate(messages[:-1]):
        next_message = messages[index + 1]
        if message.get("tool_calls") and message["content"].strip() and next_message["role"] == "tool":
            result[index] = message | {"content": ""}
            result[index + 1] = next_message | {
                "content": _join_paragraphs(_quote_message(message), next_message["content"])
            }
    return result


def shorten_call_ids(messages: list[Json]) -> list[Json]:
    """Replace each call id that is not nine letters or digits, as Mistral's templates require, with a hash."""

    def shorten_id(record: Json, key: str) -> Json:
        call_id = str(record.get(key, ""))
        if re.fullmatch("[a-zA-Z0-9]{9}", call_id):
            return record
        return record | {key: hashlib.sha256(call_id.encode()).hexdigest()[:9]}

    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [shorten_id(call, "id") for call in calls]}
        result.append(shorten_id(message, "tool_call_id") if message["role"] == "tool" else message)
    return result


def quote_unmatched_results(messages: list[Json]) -> list[Json]:
    """Quote in a user turn each tool result that does not follow a call with its id."""
    result: list[Json] = []
    call_ids: set[str | None] = set()
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") not in call_ids:
            message = {"role": "user", "content": _quote_message(message)}
        if message["role"] != "tool":
            call_ids = {call.get("id") for call in message.get("tool_calls") or ()}
        result.append(message)
    return result


def alternate_roles(messages: list[Json]) -> list[Json]:
    """Join or insert turns, so that the user and the assistant alternate. Tool calls and results do not count."""
    result: list[Json] = []
    previous_role = "assistant"
    for message in messages:
        role = message["role"]
        if role in ("user", "assistant") and not message.get("tool_calls"):
            if result and result[-1]["role"] == role and not result[-1].get("tool_calls"):
                message = message | {"content": _join_paragraphs(result.pop()["content"], message["content"])}
            elif role == previous_role:
                result.append({"role": "user" if role == "assistant" else "assistant", "content": _EMPTY_TURN_TEXT})
            previous_role = role
        result.append(message)
    return [
        message
        if message["content"] or message.get("tool_calls") or (message is result[-1] and message["role"] == "assistant")
        else message | {"content": _EMPTY_TURN_TEXT}
        for message in result
    ]


def copy_to_thinking_field(messages: list[Json]) -> list[Json]:
    return [
        message | {"thinking": message["reasoning_content"]} if message.get("reasoning_content") else message
        for message in messages
    ]


def build_thinking_parts(messages: list[Json]) -> list[Json]:
    """Put reasoning in a content part before the text, as Mistral's templates expect."""
    result = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
            message = message | {"content": parts}
        result.append(message)
    return result


def inline_call_lists(messages: list[Json]) -> list[Json]:
    """Write each message's tool calls into its text, as a JSON list after `CALL_LIST_MARKER`."""
    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            call_list = json.dumps([call["function"] for call in calls], ensure_ascii=False)
            message = {"role": "assistant", "content": message["content"] + CALL_LIST_MARKER + call_list}
        result.append(message)
    return result


def inline_calls(messages: list[Json]) -> list[Json]:
    """Write tool calls into the assistant's text, and their results into user turns."""
    turns: list[tuple[Json, list[str]]] = []
    follows_tool_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ())
        parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        if is_result:
            parts = [f"<tool_response>\n{message['content']}\n</tool_response>"]
            message = {"role": "user"}
        # Many templates require that the user and the assistant alternate.
        if (
            message["role"] == "user"
            and turns
            and turns[-1][0]["role"] == "user"
            and (is_result or follows_tool_result)
        ):
            turns[-1][1].extend(parts)
        else:
            turns.append(({key: value for key, value in message.items() if key != "tool_calls"}, parts))
        follows_tool_result = is_result
    return [message | {"content": "\n".join(filter(None, parts))} for message, parts in turns]


def inline_tool_definitions(messages: list[Json], tools: Sequence[Json]) -> list[Json]:
    """Describe `tools` at the end of the first system message."""
    if messages[0]["role"] not in SYSTEM_ROLES:
        messages = [{"role": "system", "content": ""}, *messages]
    tools_prompt = _TOOLS_PROMPT.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    )
    return [messages[0] | {"content": "\n".join(filter(None, (messages[0]["content"], tools_prompt)))}, *messages[1:]]


def simplify_tool_schema(tool: Json) -> Json:
    """Give the parameters a `properties` key, and quote the defaults that some templates concatenate with text."""

    def quote_defaults(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(quote_defaults, value))
        if not isinstance(value, dict):
            return value
        schema = {key: quote_defaults(item) for key, item in value.items()}
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(value["default"], ensure_ascii=False)
        return schema

    parameters = {"properties": {}} | quote_defaults(tool["function"].get("parameters", {}))
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _quote_message(message: Json) -> str:
    return f"{message['role']}: {quote_continuation_lines(message['content'])}"


def _join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
