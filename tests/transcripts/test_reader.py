"""Test that a transcript's content is either retained or rejected with the cause."""

import json

import pytest

from kvcompact.errors import InputError
from kvcompact.inputs import read_examples
from kvcompact.transcripts.reader import read_transcript

USER_MESSAGE = {"role": "user", "content": "Hi"}
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


@pytest.fixture
def write_json(tmp_path):
    def write_file(content):
        path = tmp_path / "input.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write_file


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "Be brief."},
        {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]},
        {"instructions": "Be brief.", "model": "a/b", "created": "2024-01-01 10:00", "metadata": {"note": "a b"}},
        {"system_prompt": "Be brief.", "messages": [SYSTEM_MESSAGE, USER_MESSAGE]},
    ],
)
def test_top_level_system_prompt_is_the_first_message(write_json, fields):
    assert read_transcript(write_json({"messages": [USER_MESSAGE]} | fields))[:2] == (
        [SYSTEM_MESSAGE, USER_MESSAGE],
        [],
    )


def test_compact_prints_the_top_level_system_prompt(write_json, cli, model_directory):
    path = write_json({"system": "Be brief.", "messages": [USER_MESSAGE]})
    status, output = cli("compact", path, "--budget", "1k", "--model", model_directory, "--embedder", "none")
    assert status == 0 and "Be brief." in output


def test_functions_refusals_and_thinking_are_kept(write_json):
    reply = {"role": "assistant", "content": None, "refusal": "No.", "thinking": "Unsafe."}
    messages, tools, _ = read_transcript(
        write_json({"messages": [USER_MESSAGE, reply], "functions": [{"name": "add"}]})
    )
    assert messages[1] == {"role": "assistant", "content": "No.", "reasoning_content": "Unsafe."}
    assert tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ({"messages": [USER_MESSAGE], "documents": [{"text": "The ferry is late."}]}, "key 'documents' holds text"),
        ({"messages": [USER_MESSAGE], "history": [USER_MESSAGE]}, "key 'history' holds text"),
        ({"messages": [USER_MESSAGE], "system": [{"type": "image"}]}, "system.content has a part of type 'image'"),
        ({"messages": [USER_MESSAGE], "tools": "add"}, "tools must be a list"),
        ([USER_MESSAGE, {"role": "tool", "output": "42"}], "output holds text, and content is empty"),
        ([USER_MESSAGE, {"role": "assistant", "reply": "Good morning."}], "reply holds text"),
        ([USER_MESSAGE | {"images": ["aGk="]}], "images is not supported"),
        (
            [USER_MESSAGE | {"tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{}"}}]}],
            "role assistant",
        ),
        ('{"role": "user", "content": "One", "content": "Two"}', "line 1: the key 'content' occurs twice"),
    ],
)
def test_content_that_would_be_dropped_is_rejected(write_json, content, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_transcript(write_json(content))


def test_eval_row_with_a_repeated_key_is_rejected(write_json):
    with pytest.raises(InputError, match="line 1: the key 'answer' occurs twice"):
        read_examples(write_json('{"context": "c", "question": "q", "answer": "a", "answer": "b"}'))
