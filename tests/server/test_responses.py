"""OpenAI's Responses API, called with the official SDK."""

import sqlite3
from contextlib import closing

import anthropic
import openai
import pytest

from kvcompact.memory.schema import MIGRATIONS
from kvcompact.memory.store import ConversationStore
from tests.support.agents import (
    FIRST_MESSAGE,
    RULE,
    SCHEMA,
    create_response,
    generate_page,
    get_last_prompt,
    get_types,
    serve_scripted_model,
)
from tests.support.conversations import generate_turns, make_user_message

TOOLS = [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}]
CONTEXT_MANAGEMENT = [{"type": "compaction", "compact_threshold": 2000}]
LONG_HISTORY = [
    {"role": "developer", "content": "Be terse."},
    make_user_message(FIRST_MESSAGE),
    *generate_turns(30)[1:],
]
SHORT_MESSAGE = make_user_message("a")
FOLLOW_UP = make_user_message("Go on.")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory):
    with serve_scripted_model(tmp_path_factory.mktemp("responses") / "home", model_directory) as server_process:
        yield server_process


def count_stored_messages(server):
    with closing(sqlite3.connect(server.home / "conversations.sqlite3")) as connection:
        return connection.execute("SELECT count(*) FROM messages").fetchone()[0]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client_state", ["full history", "latest compaction", "response id"])
def test_tool_loop_keeps_rule_and_facts_across_three_compactions(server, streamed, client_state):
    history = [make_user_message(f"{FIRST_MESSAGE} {streamed} {client_state}")]
    agent_options = {"tools": TOOLS, "instructions": "Be terse.", "context_management": CONTEXT_MANAGEMENT}
    resume_options = {}
    num_compactions = 0
    step = 0
    while num_compactions < 3:
        previous_messages = server.bodies[-1]["messages"] if step else []
        reply = create_response(server, streamed, input=history, **agent_options, **resume_options)
        is_compacted = reply.output[0].type == "compaction"
        messages = server.bodies[-1]["messages"]
        prompt = get_last_prompt(server)
        assert get_types(reply.output)[1 if is_compacted else 0 :] == ["reasoning", "message", "function_call"]
        assert reply.output_text == "Reading."
        assert RULE in prompt
        assert messages[0]["content"].startswith("Be terse.")
        assert step == 0 or generate_page(step - 1) in prompt
        assert len(prompt) < 4500
        assert is_compacted or step % 4 == 0 or messages[: len(previous_messages)] == previous_messages

        call_id = reply.output[-1].call_id
        new_items = [{"type": "function_call_output", "call_id": call_id, "output": generate_page(step)}]
        step += 1
        if step % 4 == 0:
            new_items.append(make_user_message("Carry on."))
        if is_compacted:
            num_compactions += 1
        if client_state == "response id":
            history = new_items
            resume_options = {"previous_response_id": reply.id}
        elif client_state == "latest compaction" and is_compacted:
            history = [*reply.output, *new_items]
        else:
            history = [*history, *reply.output, *new_items]
    assert step > 6
    create_response(server, input=[*history, make_user_message("Which code opens my locker?")], **resume_options)
    assert "4471-QX" in get_last_prompt(server)
    assert generate_page(0) not in get_last_prompt(server)


def test_on_demand_compaction_returns_one_item_that_restores_the_conversation(server, cli, monkeypatch):
    num_upstream_requests = len(server.bodies)
    trigger_input = [*LONG_HISTORY, {"type": "compaction_trigger"}]
    trigger_responses = [create_response(server, streamed, input=trigger_input) for streamed in (False, True)]
    compaction = server.openai.responses.compact(model="gpt-x", input=LONG_HISTORY)
    assert len(server.bodies) == num_upstream_requests
    assert compaction.usage.output_tokens < compaction.usage.input_tokens / 2
    for response in (*trigger_responses, compaction):
        (item,) = response.output
        create_response(server, input=[item, FOLLOW_UP])
        messages = server.bodies[-1]["messages"]
        assert messages[0]["content"].startswith("Be terse.")
        assert RULE in messages[0]["content"]
        assert len(messages) < 15

    # An instruction before the item replaces the item's instructions; one after the item is added to them.
    instruction = {"role": "developer", "content": "Be kind."}
    cases = (([instruction, make_user_message("Old."), item], False), ([item, instruction], True))
    for leading_items, keeps_old_instruction in cases:
        create_response(server, input=[*leading_items, FOLLOW_UP, make_user_message("Please.")])
        prompt = get_last_prompt(server)
        assert "Be kind." in prompt
        assert ("Be terse." in prompt) is keeps_old_instruction
        assert "Old." not in prompt
        last_content = server.bodies[-1]["messages"][-1]["content"]
        assert "Go on." in last_content
        assert last_content.endswith("Please.")

    create_response(server, input="Go on.", previous_response_id=trigger_responses[0].id)
    assert RULE in server.bodies[-1]["messages"][0]["content"]

    monkeypatch.setenv("KVCOMPACT_HOME", str(server.home))
    exit_status, output = cli("session", "show", item.id)
    assert exit_status == 0
    assert all(text in output for text in (RULE, "4471-QX", "stands for 60 messages"))
    session_id = output.split("of session ")[1][:12]
    assert item.id in cli("session", "show", session_id)[1]


def test_compaction_survives_restart_in_a_migrated_log(model_directory, cli, private_home):
    log_path = private_home / "conversations.sqlite3"
    private_home.mkdir()
    with closing(sqlite3.connect(log_path)) as connection, connection:
        connection.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        connection.execute(
            """INSERT INTO messages VALUES (1, NULL, x'00', '{"role": "user", "content": "old"}', NULL)"""
        )
        connection.execute("INSERT INTO sessions VALUES ('0123456789ab', 1, 1, '', '', '', x'')")
    with serve_scripted_model(private_home, model_directory) as first_server:
        (item,) = first_server.openai.responses.compact(model="gpt-x", input=LONG_HISTORY).output
        create_response(first_server, input=[item, FOLLOW_UP])
    with serve_scripted_model(private_home, model_directory, "--memory", "append", "--budget", 9000) as second_server:
        create_response(second_server, input=[item, FOLLOW_UP])
        assert second_server.bodies[-1] == first_server.bodies[-1]
        num_sessions = len(ConversationStore(log_path).list_sessions())
        first_response = create_response(second_server, input="One.")
        create_response(second_server, input="Two.", previous_response_id=first_response.id)
        assert len(ConversationStore(log_path).list_sessions()) == num_sessions + 1
        assert ConversationStore(log_path).get_records(1) == [make_user_message("old")]
        assert cli("session", "delete", "--all")[0] == 0
        with pytest.raises(openai.BadRequestError, match="deleted"):
            create_response(second_server, input=[item, FOLLOW_UP])
    assert b"lighthouse" not in log_path.read_bytes()


def test_response_chain_stores_each_message_once_and_honors_store_false(server):
    responses = server.openai.responses
    first_response = create_response(server, input="A new subject.", instructions="Only now.", metadata={"a": "b"})
    expected_count = count_stored_messages(server) + 6
    last_response = first_response
    for _ in range(3):
        last_response = create_response(server, input="More.", previous_response_id=last_response.id)
    contents = [message["content"] for message in server.bodies[-1]["messages"]]
    assert contents == ["A new subject.", *["Done.", "More."] * 3]
    assert responses.retrieve(first_response.id) == first_response
    assert count_stored_messages(server) == expected_count

    unstored_response = create_response(server, input="A secret.", store=False, context_management=CONTEXT_MANAGEMENT)
    token_count = responses.input_tokens.count(model="gpt-x", input="More.", previous_response_id=last_response.id)
    assert count_stored_messages(server) == expected_count
    assert token_count.input_tokens > 50
    with pytest.raises(openai.BadRequestError) as error:
        create_response(server, input="And?", previous_response_id=unstored_response.id)
    assert error.value.code == "previous_response_not_found"

    deleted_id = create_response(server, input="Forget this.").id
    responses.delete(deleted_id)
    assert count_stored_messages(server) == expected_count
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(deleted_id)


@pytest.mark.parametrize(
    ("options", "expected_param"),
    [
        ({"input": [{"type": "compaction", "encrypted_content": "gAAAAABforeign"}, SHORT_MESSAGE]}, "input[0]"),
        ({"input": [{"type": "compaction", "encrypted_content": "cmp_" + "0" * 32}, SHORT_MESSAGE]}, "input[0]"),
        ({"input": [{"type": "compaction"}, SHORT_MESSAGE]}, "input[0].encrypted_content"),
        ({"input": [{"type": "compaction_trigger"}, SHORT_MESSAGE]}, "input[0]"),
        ({"input": [make_user_message([{"type": "input_image", "image_url": "x"}])]}, "input[0].content[0]"),
        ({"input": [7]}, "input[0].role"),
        ({"input": []}, None),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "function", "name": "other"}, "tools": TOOLS}, "tool_choice"),
        ({"context_management": [{"type": "other"}]}, "context_management[0].type"),
        ({"background": True}, "background"),
    ],
)
def test_invalid_request_returns_400_without_an_upstream_request(server, options, expected_param):
    num_upstream_requests = len(server.bodies)
    with pytest.raises(openai.BadRequestError) as error:
        create_response(server, **{"input": "a"} | options)
    assert (error.value.type, error.value.param) == ("invalid_request_error", expected_param)
    assert len(server.bodies) == num_upstream_requests


def test_truncated_upstream_stream_ends_with_an_error_event(tmp_path, model_directory):
    def send_truncated_stream(_):
        return 200, [{"choices": [{"index": 0, "delta": {"content": "Half"}}]}]

    with serve_scripted_model(tmp_path / "other", model_directory, script=send_truncated_stream) as server:
        *_, last_event = server.openai.responses.create(model="gpt-x", input="a", stream=True)
        assert (last_event.type, last_event.response.error.code) == ("response.failed", "server_error")
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(server.anthropic.messages.create(model="x", max_tokens=5, messages=[SHORT_MESSAGE], stream=True))
