"""Generates a random conversation, and writes it as each producer does, with the entries that a reader must ignore."""

import json
from itertools import count
from typing import NamedTuple

WORDS = ("ferry", "kiln", "서울", "naïve", '"quoted"', "back\\slash", "line\nbreak", "\u2028", "🙂", "{", "]")
IGNORED = "This text is in no prompt."


class Step(NamedTuple):
    prompt: str  # Empty if the reply follows tool results.
    reasoning: str
    text: str
    calls: list  # Of (id, arguments, result).


def generate_steps(rng):
    numbers = count()

    def generate_text():
        return " ".join([f"Text {next(numbers)}", *rng.choices(WORDS, k=3), "end."])

    steps = []
    for index in range(rng.randint(2, 8)):
        calls = [
            (f"call_{next(numbers)}", {"path": generate_text()}, generate_text())
            for _ in range(rng.randint(0 if index else 1, 3))
        ]
        prompt = "" if steps and steps[-1].calls else generate_text()
        text = "" if calls and rng.random() < 0.5 else generate_text()
        steps.append(Step(prompt, rng.choice(["", generate_text()]), text, calls))
    return steps


def serialize_arguments(arguments):
    return json.dumps(arguments, ensure_ascii=False)


def write_chat(steps, rng=None):
    messages = []
    for step in steps:
        messages += [{"role": "user", "content": step.prompt}] * bool(step.prompt)
        calls = [
            {"id": call_id, "type": "function", "function": {"name": "read", "arguments": serialize_arguments(value)}}
            for call_id, value, _ in step.calls
        ]
        fields = {"tool_calls": calls, "reasoning_content": step.reasoning}
        messages.append(
            {"role": "assistant", "content": step.text} | {key: fields[key] for key in fields if fields[key]}
        )
        messages += [{"role": "tool", "content": result, "tool_call_id": call_id} for call_id, _, result in step.calls]
    return messages


def write_swe_agent(steps, rng):
    history = []
    for message in write_chat(steps):
        entry = {"agent": "main", "thought": IGNORED, "tool_calls": None} | message
        if call_id := entry.pop("tool_call_id", None):
            entry["tool_call_ids"] = [call_id]
        if reasoning := entry.pop("reasoning_content", None):
            entry["thinking_blocks"] = [{"type": "thinking", "thinking": reasoning}]
        history += [entry, *[{"role": "user", "content": IGNORED, "agent": "helper"}] * rng.randint(0, 1)]
    return [{"trajectory": [{"observation": IGNORED}], "history": history, "info": {"submission": IGNORED}}]


def write_tau_bench(steps, rng):
    return [[{"task_id": index, "info": {"task": IGNORED}, "traj": write_chat(steps[index:])} for index in range(2)]]


def write_reply_blocks(step, call_type="tool_use", arguments_key="input"):
    return [
        *[{"type": "thinking", "thinking": step.reasoning, "signature": "c2ln"}] * bool(step.reasoning),
        *[{"type": "text", "text": step.text}] * bool(step.text),
        *({"type": call_type, "id": call_id, "name": "read", arguments_key: value} for call_id, value, _ in step.calls),
    ]


def write_content(text, rng):
    return rng.choice([text, [{"type": "text", "text": text}]])


def write_result_block(call, rng):
    return {"type": "tool_result", "tool_use_id": call[0], "content": write_content(call[2], rng)}


def write_anthropic(steps, rng):
    messages = []
    for step in steps:
        messages += [{"role": "user", "content": write_content(step.prompt, rng)}] * bool(step.prompt)
        extra_blocks = rng.choice([[], [{"type": "compaction", "content": IGNORED}], [{"type": "server_tool_use"}]])
        messages.append({"role": "assistant", "content": extra_blocks + write_reply_blocks(step)})
        if step.calls:
            messages.append({"role": "user", "content": [write_result_block(call, rng) for call in step.calls]})
    return rng.choice([messages, [messages], [{"model": "m", "max_tokens": 9, "messages": messages}]])


def write_message_item(role, text):
    part_type = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": part_type, "text": text}]}


def write_items(step):
    summary = [{"type": "summary_text", "text": step.reasoning}] * bool(step.reasoning)
    return [
        *[write_message_item("user", step.prompt)] * bool(step.prompt),
        {"type": "reasoning", "summary": summary, "content": None, "encrypted_content": "gAAA"},
        *[write_message_item("assistant", step.text)] * bool(step.text),
        *(
            {"type": "function_call", "call_id": call_id, "name": "read", "arguments": serialize_arguments(value)}
            for call_id, value, _ in step.calls
        ),
        *({"type": "function_call_output", "call_id": call_id, "output": result} for call_id, _, result in step.calls),
    ]


def write_responses(steps, rng):
    items = [item for step in steps for item in write_items(step)]
    return rng.choice([items, [items], [{"input": items[:1], "output": items[1:]}]])


def write_codex(steps, rng):
    lines = [("session_meta", {"id": "s", "instructions": None})]
    for index, step in enumerate(steps):
        if step.prompt and rng.random() < 0.5:
            texts = (IGNORED, "<turn_aborted>\nStopped.\n</turn_aborted>")
            lines += [("response_item", write_message_item("user", text)) for text in texts]
            lines.append(("event_msg", {"type": "thread_rolled_back", "num_turns": 1}))
        if index and rng.random() < 0.3:
            lines.append(("compacted", {"message": IGNORED, "replacement_history": []}))
        lines += [("turn_context", {"cwd": "/"}), ("event_msg", {"type": "agent_message", "message": IGNORED})]
        lines += [("response_item", item) for item in write_items(step)]
        lines += [("response_item", {"type": "ghost_snapshot"})] * rng.randint(0, 1)
    return [{"timestamp": "2026-01-02T03:04:05Z", "type": line_type, "payload": value} for line_type, value in lines]


def write_claude_code(steps, rng):
    lines = [{"type": "summary", "summary": IGNORED, "leafUuid": "elsewhere"}]

    def add_entry(parent, role, content, message_id="", **fields):
        message = {"id": message_id, "role": role, "content": content}
        lines.append({"type": role, "uuid": f"u{len(lines)}", "parentUuid": parent, "message": message} | fields)
        return lines[-1]["uuid"]

    head = None
    for index, step in enumerate(steps):
        if index and rng.random() < 0.3:
            boundary = add_entry(None, "system", IGNORED, logicalParentUuid=head)
            head = add_entry(boundary, "user", IGNORED, isCompactSummary=True)
        if step.prompt:
            if rng.random() < 0.5:
                add_entry(add_entry(head, "user", IGNORED), "assistant", IGNORED, f"rewound{index}")
            head = add_entry(head, "user", write_content(step.prompt, rng))
        if rng.random() < 0.3:
            head = add_entry(head, "assistant", IGNORED, f"error{index}", isApiErrorMessage=True)
        call_uuids = {}
        for block in write_reply_blocks(step):
            head = call_uuids[block.get("id")] = add_entry(head, "assistant", [block], f"m{index}")
            lines += [lines[-1]] * rng.randint(0, 1)
        add_entry(add_entry(None, "user", IGNORED, isSidechain=True), "assistant", IGNORED, isSidechain=True)
        for call in step.calls:
            head = add_entry(rng.choice([head, call_uuids[call[0]]]), "user", [write_result_block(call, rng)])
        head = add_entry(head, "progress", IGNORED)
        lines.append({"type": "file-history-snapshot", "snapshot": {}})
    return lines


def write_pi(steps, rng):
    lines = [{"type": "session", "id": "s", "cwd": "/"}]
    is_tree = rng.random() < 0.7

    def add_entry(parent, entry_type="message", **fields):
        lines.append({"type": entry_type} | ({"id": f"e{len(lines)}", "parentId": parent} if is_tree else {}) | fields)
        return lines[-1].get("id")

    head = add_entry(None, "model_change")
    for index, step in enumerate(steps):
        if is_tree and rng.random() < 0.5:
            add_entry(head, message={"role": "user", "content": IGNORED})
        if index and rng.random() < 0.3:
            head = add_entry(head, "compaction", summary=IGNORED)
        if step.prompt:
            head = add_entry(head, message={"role": "user", "content": write_content(step.prompt, rng), "timestamp": 1})
        if rng.random() < 0.3:
            head = add_entry(head, message={"role": "assistant", "content": IGNORED, "stopReason": "aborted"})
        blocks = write_reply_blocks(step, "toolCall", "arguments")
        head = add_entry(head, message={"role": "assistant", "content": blocks})
        for call_id, _, result in step.calls:
            content = [{"type": "text", "text": result}]
            head = add_entry(head, message={"role": "toolResult", "toolCallId": call_id, "content": content})
    return lines


SESSION_WRITERS = (write_claude_code, write_codex, write_pi)
# Each returns the top-level JSON values of a file.
WRITERS = (write_chat, write_anthropic, write_responses, write_swe_agent, write_tau_bench, *SESSION_WRITERS)
