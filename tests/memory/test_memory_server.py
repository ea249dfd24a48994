"""Test `serve --memory`, on the native engine and as a proxy for another server."""

import json
import socket
import sqlite3
import time

import openai
import pytest
from mock_upstream import build_completion_response, run_mock_upstream
from server_process import ServerProcess

from kvcompact.memory.store import ConversationStore
from tests.support import tiny
from tests.support.conversations import generate_turns, get_prompt_text, make_assistant_message, make_user_message

RULE = "Never mention the lighthouse."
HISTORY = [make_user_message(f"{RULE} The locker code is 4471.", timestamp="2023-05-08"), *generate_turns(25)[1:]]
RECALL_CALL = {"id": "r", "type": "function", "function": {"name": "recall", "arguments": '{"message": 1}'}}


def create_openai_client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="client-key", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, model_directory):
    """Yield a proxy server. A test sets its `handle_upstream` to the mock upstream's request handler."""
    home = tmp_path_factory.mktemp("proxy") / "home"
    memory_options = ("--memory", "append", "--budget", 1500, "--embedder", "none", "--recall-tool")
    with (
        run_mock_upstream(lambda body: server.handle_upstream(body)) as (url, bodies),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("KVCOMPACT_BACKEND_KEY", "upstream-key")
        backend_options = ("--backend", url, "--tokenizer", model_directory, "--backend-timeout", 1)
        with ServerProcess(home, *backend_options, *memory_options) as server:
            server.bodies = bodies
            server.home = home
            server.chat = create_openai_client(server).chat.completions
            yield server


def read_latest_session(server):
    log = ConversationStore(server.home / "conversations.sqlite3")
    return log.get_records(log.list_sessions()[0].head_id)


def make_stream_chunk(delta, finish_reason=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def test_upstream_receives_compacted_prompt_and_client_options(proxy):
    proxy.handle_upstream = lambda _: build_completion_response(make_assistant_message("It is 4471."))
    reply = proxy.chat.create(
        model="big", messages=[*HISTORY, make_user_message("What is the locker code?")], temperature=0.5, stop="x"
    )
    body = proxy.bodies[-1]
    assert (
        RULE in body["messages"][0]["content"]
        and "4471" in get_prompt_text(body["messages"])
        and len(body["messages"]) < 12
    )
    assert {key: body[key] for key in body.keys() - {"messages", "tools"}} == {
        "model": "big",
        "temperature": 0.5,
        "stop": ["x"],
        "path": "/v1/chat/completions",
        "key": "Bearer upstream-key",
    }
    assert reply.choices[0].message.content == read_latest_session(proxy)[-1]["content"] == "It is 4471."
    assert reply.usage.total_tokens == 10 and reply.compaction["memory_tokens"] > 1000


def test_short_conversation_is_forwarded_unchanged_and_streamed(proxy):
    call = {"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"n"'}}
    deltas = (
        {"content": "a\u2028"},
        {"content": "b", "tool_calls": [call]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
    )
    proxy.handle_upstream = lambda _: (200, [*map(make_stream_chunk, deltas), make_stream_chunk({}, "tool_calls")])
    tools = [{"type": "function", "function": {"name": "add", "description": "", "parameters": {"type": "object"}}}]
    messages = [make_user_message([{"type": "text", "text": "Add."}], timestamp="2023-05-08")]
    with proxy.chat.stream(model="big", messages=messages, tools=tools) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, choice.message.tool_calls[0].function.arguments) == ("a\u2028b", '{"n": 1}')
    assert (proxy.bodies[-1]["messages"], proxy.bodies[-1]["tools"]) == (
        [make_user_message(messages[0]["content"])],
        tools,
    )
    assert choice.finish_reason == "tool_calls" and read_latest_session(proxy)[-1]["tool_calls"][0]["id"] == "c1"


@pytest.mark.parametrize("repeats_recall", [False, True])
def test_server_executes_recall_tool_calls(proxy, repeats_recall):
    def handle_request(body):
        if body["messages"][-1]["role"] == "tool" and (not repeats_recall or body.get("tool_choice") == "none"):
            return build_completion_response(make_assistant_message(body["messages"][-1]["content"]))
        return build_completion_response(make_assistant_message(None, tool_calls=[RECALL_CALL]), "tool_calls")

    proxy.handle_upstream = handle_request
    num_requests = len(proxy.bodies)
    (choice,) = proxy.chat.create(model="big", messages=[*HISTORY, make_user_message("Quote my first words.")]).choices
    assert HISTORY[0]["content"] in choice.message.content and not choice.message.tool_calls
    assert (choice.finish_reason, len(proxy.bodies) - num_requests) == ("stop", 2 + repeats_recall)


def test_streamed_recall_call_is_executed_and_not_forwarded(proxy):
    def handle_request(body):
        if body["messages"][-1]["role"] == "tool":
            return 200, [make_stream_chunk({"content": body["messages"][-1]["content"]}, "stop")]
        functions = [{"name": "recall", "arguments": '{"message"'}, {"arguments": ": 1}"}]
        deltas = [{"tool_calls": [{"index": 0, "id": "r", "function": function}]} for function in functions]
        return 200, [*map(make_stream_chunk, deltas), make_stream_chunk({}, "tool_calls")]

    proxy.handle_upstream = handle_request
    with proxy.chat.stream(model="big", messages=[*HISTORY, make_user_message("Quote my first words.")]) as stream:
        (choice,) = stream.get_final_completion().choices
    assert HISTORY[0]["content"] in choice.message.content and not choice.message.tool_calls


def test_recall_after_deletion_does_not_log_the_conversation_again(proxy):
    def handle_request(body):
        if body["messages"][-1]["role"] == "tool":
            return build_completion_response(make_assistant_message("Done."))
        log = ConversationStore(proxy.home / "conversations.sqlite3")
        log.delete_sessions([log.list_sessions()[0].id])
        return build_completion_response(make_assistant_message(None, tool_calls=[RECALL_CALL]), "tool_calls")

    proxy.handle_upstream = handle_request
    (choice,) = proxy.chat.create(model="big", messages=[*HISTORY, make_user_message("deletedmarker")]).choices
    assert choice.message.content == "Done."
    assert not any(b"deletedmarker" in path.read_bytes() for path in proxy.home.glob("conversations*"))


@pytest.mark.parametrize(
    ("handle_request", "status", "message"),
    [
        (lambda _: (400, {"error": {"message": "too long"}}), 400, "answered 400: too long"),
        (lambda _: (401, {"error": "bad key"}), 502, "answered 401: bad key"),
        (lambda _: (500, "oops"), 502, "answered 500"),
        (lambda _: (200, {"hello": 1}), 502, "cut off or not OpenAI's"),
        (lambda _: (200, [make_stream_chunk({"content": "half"})]), 502, "cut off"),
        (lambda _: time.sleep(1.5) or (200, {}), 504, "did not answer in time"),
    ],
)
def test_upstream_failure_is_reported_and_logged_unless_status_is_400(proxy, handle_request, status, message):
    proxy.handle_upstream = handle_request
    with pytest.raises(openai.APIStatusError, match=message) as failure:
        proxy.chat.create(model="big", messages=[*HISTORY, make_user_message(f"Keep {status} {message}")])
    assert failure.value.status_code == status
    log_bytes = b"".join(path.read_bytes() for path in proxy.home.glob("conversations*"))
    assert (f"Keep {status} {message}".encode() in log_bytes) == (status != 400)


def test_log_write_failure_returns_507_before_streaming(proxy):
    num_requests = len(proxy.bodies)
    with sqlite3.connect(proxy.home / "conversations.sqlite3", isolation_level=None) as connection:
        connection.execute(
            "CREATE TRIGGER fail_inserts BEFORE INSERT ON messages BEGIN SELECT RAISE(FAIL, 'disk full'); END"
        )
        response = proxy.http.post(
            "/v1/chat/completions", json={"messages": [make_user_message("New")], "stream": True}
        )
        connection.execute("DROP TRIGGER fail_inserts")
    assert (response.status_code, len(proxy.bodies)) == (507, num_requests) and "disk" in response.json()["error"][
        "message"
    ]


def test_unreachable_summariser_falls_back_to_extractive_prompt(cli, tmp_path, model_directory):
    (tmp_path / "chat.json").write_text(json.dumps([*HISTORY, make_user_message("Go on.")]))
    with socket.socket() as closed_socket:  # The test binds this port and never listens on it.
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        options = ("--budget", 1500, "--model", model_directory, "--embedder", "none", "--chunker", "model")
        status, output = cli("compact", tmp_path / "chat.json", *options, "--backend", url)
    assert status == 0 and RULE in output and "4471" in output


def test_native_engine_compacts_prompt_and_kv_and_session_delete_removes_blocks(
    model_directory, compactor_file, cli, private_home
):
    options = ("--memory", "append", "--budget", 1200, "--embedder", "none", "--chunker", "model")
    with ServerProcess(
        private_home, model_directory, "--compactor", compactor_file, "--window", 64, *options
    ) as server:
        chat = create_openai_client(server).chat.completions
        replies = [
            chat.create(model=str(model_directory), messages=[*history, make_user_message("Go on.")], max_tokens=4)
            for history in (HISTORY[:18], [make_user_message(tiny.generate_prose(900)), make_assistant_message("So.")])
        ]
    assert replies[0].usage.prompt_tokens <= 1200 and all(count > 0 for count in replies[0].compaction.values())
    second_id, first_id = (
        session.id for session in ConversationStore(private_home / "conversations.sqlite3").list_sessions()
    )
    block_count = len(list(private_home.rglob("*.kv")))
    assert cli("session", "delete", first_id)[0] == 0
    assert 0 < len(list(private_home.rglob("*.kv"))) < block_count
    assert cli("session", "delete", second_id)[0] == 0
    assert not list(private_home.rglob("*.kv"))


def test_regenerated_request_hits_the_disk_cache_after_a_restart(model_directory, compactor_file, private_home):
    options = (
        "--compactor",
        compactor_file,
        "--window",
        64,
        "--memory",
        "append",
        "--budget",
        1500,
        "--embedder",
        "none",
    )
    history = [*HISTORY, make_user_message("What is the locker code?")]

    def get_usage(server, messages):
        chat = create_openai_client(server).chat.completions
        return chat.create(model=str(model_directory), messages=messages, max_tokens=2).usage

    with ServerProcess(private_home, model_directory, *options) as server:
        original = get_usage(server, history)
        get_usage(server, [*history, *generate_turns(3, seed=1)[1:], make_user_message("Go on.")])
    with ServerProcess(private_home, model_directory, *options) as server:
        regenerated = get_usage(server, history)
    assert regenerated.prompt_tokens == original.prompt_tokens
    assert regenerated.prompt_tokens_details.cached_tokens >= original.prompt_tokens - 32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--budget", 500), "--budget needs a --memory policy"),
        (("--backend", "http://127.0.0.1:1", "--ratio", 4), "--ratio needs --backend native"),
        (("--backend", "sglang"), "is not a URL"),
        (("--api-key", ""), "API key must be printable"),
    ],
)
def test_incompatible_serve_options_are_rejected(cli, arguments, message):
    status, output = cli("serve", *arguments)
    assert status == 2 and message in output
