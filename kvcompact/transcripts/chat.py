"""Reads Chat Completions messages, and the formats that resemble them: SWE-agent's history and ShareGPT."""

import json
from collections import deque
from collections.abc import Sequence

from kvcompact.errors import OptionError
from kvcompact.messages import Json, Message, ToolCall, read_message
from kvcompact.parsing.attachments import replace_attachments
from kvcompact.parsing.message_parts import read_field
from kvcompact.transcripts.entries import Entry, Omissions, contains_prose, decode_json_string

SYSTEM_PROMPT_KEYS = ("system", "system_prompt", "instructions")
MESSAGE_KEYS = {"content", "name", "tool_calls", "reasoning", "reasoning_content", "refusal", "thinking", "metadata"}
CONTENT_ALIASES = ("text", "output", "result", "value")
# Other APIs' message fields, whose content `read_message` would drop.
UNSUPPORTED_MESSAGE_KEYS = ("images", "attachments", "files", "parts", "thinking_blocks", "toolCalls", "tool_results")
SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
}


def read_chat_messages(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    return [_check_message(entry) for entry in entries]


def read_swe_agent_history(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    """An entry's `thought` and `action` repeat its content. mini-swe-agent's `exit` entry is not a message."""
    messages = []
    main_agent = entries[0].get_string("agent")
    for entry in entries:
        if entry.get_string("agent") not in (main_agent, ""):
            omissions["messages of subagents"] += 1
        elif entry.get_field("role") != "exit":
            record = replace_attachments(entry.value)
            match record:
                case {"tool_call_ids": [call_id, *_]}:
                    record = record | {"tool_call_id": call_id}
                case {"thinking_blocks": [*blocks]} if not record.get("reasoning_content"):
                    thoughts = (read_field(block, "thinking", str, entry.label, "") for block in blocks)
                    record = record | {"reasoning_content": "\n\n".join(filter(None, thoughts))}
            messages.append(read_message(record, entry.label).openai_record)
    return messages


def read_sharegpt_turns(entries: Sequence[Entry], omissions: Omissions) -> list[Json]:
    """ShareGPT has no call ids, so each result answers the oldest unanswered call of the last reply."""
    messages = []
    pending_ids: deque[str] = deque()
    for index, (label, turn) in enumerate(entries):
        speaker = read_field(turn, "from", str, label).lower()
        if not (role := SHAREGPT_ROLES.get(speaker)):
            raise OptionError(f"{label}.from", f"must be one of {', '.join(SHAREGPT_ROLES)}, not {speaker[:50]!r}")
        text = read_field(turn, "value", str, label)
        calls = _read_sharegpt_calls(text, index) if speaker == "function_call" else ()
        call_id = pending_ids.popleft() if role == "tool" and pending_ids else ""
        if role == "assistant":
            pending_ids = deque(call.id for call in calls)
        messages.append(Message(role, "" if calls else text, tool_calls=calls, tool_call_id=call_id).openai_record)
    return messages


def _read_sharegpt_calls(text: str, turn_index: int) -> tuple[ToolCall, ...]:
    """Return no calls unless `text` is a JSON object with `name` and `arguments`, or a list of them."""
    value = decode_json_string(text)
    calls = []
    for index, record in enumerate(value if isinstance(value, list) else [value]):
        match record:
            case {"name": str(name), "arguments": arguments}:
                serialized_arguments = json.dumps(decode_json_string(arguments), ensure_ascii=False)
                calls.append(ToolCall(f"call_{turn_index}_{index}", name, serialized_arguments))
            case _:
                return ()
    return tuple(calls)


def _check_message(entry: Entry) -> Json:
    """Return the record with its `refusal` and `thinking` in the fields that a prompt is built from."""
    label, record = entry.label, replace_attachments(entry.value)
    message = read_message(record, label)
    for key in (*UNSUPPORTED_MESSAGE_KEYS, *SYSTEM_PROMPT_KEYS, "messages", "tools"):
        if record.get(key):
            raise OptionError(f"{label}.{key}", "is not supported: move its text into content, or remove it")
    # An assistant or tool message may lack `content`, so text under another key would leave it empty.
    for key in () if message.text else record.keys() - MESSAGE_KEYS:
        if key in CONTENT_ALIASES or contains_prose(record[key]):
            raise OptionError(f"{label}.{key[:50]}", "holds text, and content is empty: move the text into content")
    if message.tool_calls and message.role != "assistant":
        raise OptionError(f"{label}.tool_calls", f"needs the role assistant, not {message.role}")
    converted_record = dict(record)
    for key, target_key, target_text in (
        ("refusal", "content", message.text),
        ("thinking", "reasoning_content", message.reasoning),
    ):
        if (text := record.get(key)) and text != target_text:
            if not isinstance(text, str):
                raise OptionError(f"{label}.{key}", f"must be a string, not {type(text).__name__}")
            converted_record[target_key] = f"{target_text}\n{text}" if target_text else text
            del converted_record[key]
    return converted_record
