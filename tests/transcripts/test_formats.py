"""Test each transcript format on random conversations, and on the entries that only it has."""

import json
import random
from contextlib import suppress

import pytest

from kvcompact.errors import InputError
from kvcompact.messages import read_messages
from kvcompact.transcripts.reader import read_transcript
from tests.support.conversations import make_assistant_message, make_user_message
from tests.transcripts import writers
from tests.transcripts.writers import SESSION_WRITERS, WRITERS, generate_steps, write_chat, write_message_item

SEEDS = range(40)
IMAGE_TEXT = "[image omitted: this model reads only text]"


def serialize_lines(values, ensure_ascii=False):
    return "".join(json.dumps(value, ensure_ascii=ensure_ascii) + "\n" for value in values).encode()


@pytest.fixture
def read_file(tmp_path):
    def write_and_read(content, record_number=None):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else serialize_lines(content, True))
        return read_transcript(tmp_path / "log", record_number)

    return write_and_read


def get_contents(transcript):
    return [message["content"] for message in transcript.messages]


def make_claude_entry(uuid, parent_uuid, role, content, **fields):
    return {
        "type": role,
        "uuid": uuid,
        "parentUuid": parent_uuid,
        "message": {"role": role, "content": content},
    } | fields


@pytest.mark.parametrize("write_values", WRITERS)
def test_every_format_gives_the_original_conversation(read_file, write_values):
    for seed in SEEDS:
        rng = random.Random(seed)
        steps = generate_steps(rng)
        content = serialize_lines(write_values(steps, rng), ensure_ascii=seed % 2)
        if seed % 3 == 0:
            content = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n")
        assert read_file(content).messages == write_chat(steps), seed


@pytest.mark.parametrize("write_values", SESSION_WRITERS)
def test_session_cut_at_any_byte_reads_like_its_complete_lines(read_file, write_values):
    for seed in SEEDS:
        rng = random.Random(seed)
        *complete_lines, last_line = serialize_lines(write_values(generate_steps(rng), rng)).splitlines(keepends=True)
        complete_content = b"".join(complete_lines)
        partial_line = rng.choice(
            [last_line[: rng.randrange(1, len(last_line) - 1)], '{"a": "서'.encode()[:-1], b"\0\0"]
        )
        transcript = read_file(complete_content + partial_line)
        assert transcript.messages == read_file(complete_content).messages, seed
        assert f"from line {len(complete_lines) + 1}" in transcript.notes[0]


@pytest.mark.parametrize("write_values", WRITERS)
def test_corrupt_field_gives_valid_messages_or_an_input_error(read_file, write_values):
    def list_fields(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from list_fields(value[key])

    for seed in range(150):
        rng = random.Random(seed)
        values = write_values(generate_steps(rng)[:2], rng)
        for parent, key in rng.sample(list(list_fields(values)), 2):
            parent[key] = rng.choice([None, 7, True, "", "u3", [], [None], {}, {"type": []}])
        messages = []
        with suppress(InputError):
            messages = read_file(values).messages
        assert len(read_messages(messages)) == len(messages)


def test_claude_code_keeps_queued_prompts_and_quotes_its_own_text(read_file):
    image = {"type": "image", "source": {"type": "base64", "data": "aGk="}}
    call = {"type": "tool_use", "id": "c", "name": "ToolSearch", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "Edit"}]}
    entries = [
        make_claude_entry("a", "in another file", "user", "Earlier work.", isCompactSummary=True),
        make_claude_entry("b", "a", "user", "Do not respond.", isMeta=True),
        make_claude_entry("c", "b", "user", [image, {"type": "text", "text": "Cut \ud83d"}]),
        make_claude_entry("d", "lost", "assistant", [call]),
        make_claude_entry("e", "d", "user", [result | {"is_error": True}]),
        {
            "type": "attachment",
            "uuid": "f",
            "parentUuid": "e",
            "attachment": {"type": "queued_command", "prompt": "Stop."},
        },
    ]
    expected_contents = [
        "<summary>\nEarlier work.\n</summary>",
        "<system-reminder>\nDo not respond.\n</system-reminder>",
        f"{IMAGE_TEXT}\nCut \ufffd",
        "",
        "Error: The tool Edit is available.",
        "Stop.",
    ]
    assert get_contents(read_file(entries)) == expected_contents
    assert get_contents(read_file([entry | {"isSidechain": True} for entry in entries])) == expected_contents


def test_claude_code_reply_that_a_compaction_moved_stays_in_order(read_file):
    transcript = read_file(
        [
            make_claude_entry("a", None, "user", "One"),
            make_claude_entry("b", "a", "assistant", "Two"),
            make_claude_entry("c", "b", "user", "Three"),
            {
                "type": "system",
                "subtype": "compact_boundary",
                "uuid": "d",
                "parentUuid": None,
                "logicalParentUuid": "f",
            },
            make_claude_entry("e", "d", "user", "Counting.", isCompactSummary=True),
            make_claude_entry("f", "e", "assistant", "Four"),
            make_claude_entry("g", "f", "assistant", "API Error: 529", isApiErrorMessage=True),
        ]
    )
    assert get_contents(transcript) == ["One", "Two", "Three", "Four"]
    assert transcript.notes == ["left out failed replies and messages of unknown types: 1; compaction summaries: 1"]


def test_claude_code_results_follow_their_reply_if_ids_repeat(read_file):
    call = {"type": "tool_use", "id": "0", "name": "read", "input": {}}
    entries = []
    for text in ("One", "Two"):
        result = {"type": "tool_result", "tool_use_id": "0", "content": f"{text} result"}
        for role, content in (("user", text), ("assistant", [call]), ("user", [result])):
            entries.append({"type": role, "message": {"id": "same", "role": role, "content": content}})
    assert get_contents(read_file(entries)) == ["One", "", "One result", "Two", "", "Two result"]


def test_codex_instructions_inherited_summary_and_built_in_calls(read_file):
    shell_call = {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}}
    items = [
        shell_call,
        {"type": "function_call_output", "call_id": "a", "output": {"content": "a.py", "success": True}},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_image", "image_url": ""}]},
    ]
    history = [write_message_item("user", "List."), {"type": "compaction", "encrypted_content": "gAAA"}]
    transcript = read_file(
        [
            {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}},
            {"type": "compacted", "payload": {"message": "", "replacement_history": history}},
            *({"type": "response_item", "payload": item} for item in items),
        ]
    )
    assert get_contents(transcript) == ["Be brief.", "List.", "", "a.py", "", IMAGE_TEXT]
    assert [call[1:] for message in read_messages(transcript.messages) for call in message.tool_calls] == [
        ("local_shell", '{"command": ["ls"]}'),
        ("apply_patch", '{"input": "*** Begin"}'),
    ]
    assert transcript.notes == ["left out compaction parts: 1"]
    early_rollout = [{"id": "s", "timestamp": "", "instructions": None}, {"record_type": "state"}, history[0], *items]
    assert read_file(early_rollout).messages == transcript.messages[1:]


def test_pi_shell_commands_and_summaries_become_quoted_user_text(read_file):
    command = {"role": "bashExecution", "command": "ls", "output": "a.py", "exitCode": 2}
    entries = [
        {"type": "compaction", "summary": "Earlier.", "retainedTail": [make_user_message("Go on.")]},
        {"type": "message", "message": command},
        {"type": "message", "message": command | {"excludeFromContext": True}},
        {"type": "branch_summary", "summary": "A failed attempt."},
        {"type": "custom_message", "content": [{"type": "image", "data": "aGk="}]},
    ]
    assert get_contents(read_file(entries)) == [
        "<summary>\nEarlier.\n</summary>",
        "Go on.",
        "<user_shell_command>\n$ ls\na.py\n(exit status 2)\n</user_shell_command>",
        "<summary>\nA failed attempt.\n</summary>",
        f"<extension_message>\n{IMAGE_TEXT}\n</extension_message>",
    ]


def test_pi_system_messages_are_replayed_into_one_prompt(read_file):
    messages = [
        {"role": "system", "content": "", "sections": {"a": "Be brief.", "b": "In /."}, "toolsAdded": [{"name": "ls"}]},
        make_user_message("Hi"),
        {"role": "system", "sections": {"b": None}, "toolsRemoved": [{"name": "ls"}], "toolsAdded": [{"name": "cat"}]},
    ]
    transcript = read_file([{"type": "message", "message": message} for message in messages])
    assert transcript.messages == [{"role": "system", "content": "Be brief."}, messages[1]]
    assert transcript.tools == [{"type": "function", "function": {"name": "cat"}}]


def test_sharegpt_results_are_paired_with_their_calls(read_file):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": '{"a": 2}'}]
    turns = [("human", "Add."), ("function_call", json.dumps(calls)), ("observation", "1"), ("tool", "2"), ("gpt", "3")]
    conversation = [{"from": speaker, "value": text} for speaker, text in turns]
    record = {"conversations": conversation, "system": "Be brief.", "tools": json.dumps([{"name": "add"}])}
    transcript = read_file([[record]])
    messages = read_messages(transcript.messages)
    assert [message.role for message in messages] == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert [call.arguments for call in messages[2].tool_calls] == ['{"a": 1}', '{"a": 2}']
    assert [call.id for call in messages[2].tool_calls] == [message.tool_call_id for message in messages[3:5]]
    assert transcript.tools == [{"type": "function", "function": {"name": "add"}}]


def test_tools_of_every_api_become_functions(read_file):
    function = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
    tools = [
        {"type": "function", "function": function},
        {"type": "function"} | function,
        {"name": "add", "description": "Adds.", "input_schema": {"type": "object"}},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    transcript = read_file([{"messages": [make_user_message("Hi")], "tools": tools}])
    assert transcript.tools == [tools[0]] * 3 and transcript.notes == ["left out tools that have no schema: 1"]


@pytest.mark.parametrize("is_json_lines", [False, True])
def test_record_number_selects_a_conversation(read_file, is_json_lines):
    conversations = [[make_user_message(text), make_assistant_message("Yes.")] for text in ("One", "Two")]
    records = [{"messages": json.dumps(messages), "patch": "A label."} for messages in conversations]
    content = serialize_lines(records) + b'{"messages": [{"ro' if is_json_lines else [records]
    assert read_file(content).messages == conversations[0] and "first of 2" in read_file(content).notes[-1]
    assert read_file(content, 2).messages == conversations[1]
    with pytest.raises(InputError, match=r"exceeds the number of conversations in .*, which is 2"):
        read_file(content, 3)


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ([{"session": 1, "turns": [{"speaker": "a"}]}], "the keys found are 'session', 'turns'"),
        ([{"id": 1, "messages": [{"speaker": "a", "text": "b"}]}], "are 'id', 'messages', 'speaker', 'text'"),
        ([[1, 2]], "no JSON objects with keys"),
        ([{"conversations": [{"from": "narrator", "value": "a"}]}], r"line 1: conversations\[0\].from must be one of"),
        ([{"type": "summary"}, make_claude_entry("a", None, "user", 7)], "line 2: message.content must be a list"),
    ],
)
def test_unknown_shape_is_reported_with_its_keys_or_line(read_file, values, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_file(values)


def test_compact_reads_a_session_and_reports_omissions(cli, model_directory, tmp_path):
    rng = random.Random(0)
    steps = generate_steps(rng)
    (tmp_path / "log").write_bytes(serialize_lines(writers.write_claude_code(steps, rng)))
    status, output = cli(
        "compact", tmp_path / "log", "--budget", "9k", "--model", model_directory, "--embedder", "none"
    )
    assert status == 0 and json.JSONDecoder().raw_decode(output)[0] == write_chat(steps)
    assert "left out entries of subagents" in output
