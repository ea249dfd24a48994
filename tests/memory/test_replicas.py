"""Test several servers, and several `Memory` objects, that share one log."""

import itertools
import json
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
from mock_upstream import build_completion_response, run_mock_upstream
from server_process import ServerProcess

from kvcompact.memory.store import ConversationStore
from kvcompact.offload.disk_cache import DiskCache
from tests.support.conversations import create_memory, generate_turns, make_assistant_message, make_user_message
from tests.support.postgres import PASSWORD

NUM_CONVERSATIONS = 20
NUM_TURNS = 8


@pytest.mark.parametrize("policy", ["append", "anchor", "rag", "truncate"])
def test_alternating_memories_build_the_prompts_of_one(policy, log_location):
    single_memory = create_memory(policy=policy)
    replicas = [create_memory(policy=policy, log=log_location) for _ in range(3)]
    history = generate_turns(40)
    history[8] = make_user_message("Never mention the lighthouse.")
    for index in range(0, len(history), 14):
        history[index + 1] = make_assistant_message(history[index + 1]["content"] * 6)
    for turn in range(40):
        messages = [{"role": "system", "content": "Be brief. " * (turn % 5) * 8}, *history[: 2 * turn + 1]]
        prompts = []
        for memory in (single_memory, replicas[turn % 3]):
            memory.record(prepared := memory.prepare(messages), history[2 * turn + 1])
            prompts.append(prepared.messages)
        assert prompts[0] == prompts[1]
    assert prepared.chunks and len(replicas[0].log.list_sessions()) == 1


def echo_prompt_hash(body):
    """The reply depends on the whole prompt, so equal replies imply equal prompts."""
    return build_completion_response({"content": f"The hash is {zlib.crc32(json.dumps(body['messages']).encode())}."})


class Conversation:
    """Even-numbered conversations resend their history, and the others continue a stored response."""

    def __init__(self, number):
        self.number = number
        self.messages = []  # Those that a server has acknowledged.
        self.response_id = None

    def send_turn(self, server):
        text = generate_turns(1, seed=1000 * self.number + len(self.messages))[0]["content"]
        message = make_user_message(f"Conversation {self.number}: {text}")
        if self.number % 2:
            body = {"input": [message], "previous_response_id": self.response_id}
            reply = server.http.post("/v1/responses", json=body).raise_for_status().json()
            reply_text = reply["output"][0]["content"][0]["text"]
        else:
            body = {"messages": [*self.messages, message]}
            reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
            reply_text = reply["choices"][0]["message"]["content"]
        self.messages += [message, make_assistant_message(reply_text)]
        self.response_id = reply["id"]


def run_conversations(servers):
    def run_conversation(number):
        conversation = Conversation(number)
        for turn in range(NUM_TURNS):
            conversation.send_turn(servers[(number // 2 + turn) % len(servers)])
        return conversation

    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(run_conversation, range(NUM_CONVERSATIONS)))


def kill_during_traffic(server, conversations):
    num_messages = itertools.count(1)
    is_busy = threading.Event()

    def send_until_failure(conversation):
        with suppress(httpx.TransportError):
            while True:
                conversation.send_turn(server)
                if next(num_messages) == 2 * len(conversations):
                    is_busy.set()

    with ThreadPoolExecutor(len(conversations)) as executor:
        results = executor.map(send_until_failure, conversations)
        is_busy.wait(120)
        server.process.kill()
    assert list(results) and is_busy.is_set()


def check_outage(postgres, replicas, conversations):
    with postgres.simulate_crash():
        for server, conversation in itertools.product(replicas, conversations):
            with pytest.raises(httpx.HTTPStatusError) as error:
                conversation.send_turn(server)
            assert (error.value.response.status_code, error.value.response.headers["Retry-After"]) == (503, "1")
        http = replicas[0].http
        body = {"messages": [make_user_message("Hello")], "max_tokens": 20}
        response_path = f"/v1/responses/{conversations[1].response_id}"
        assert http.get(response_path).status_code == http.delete(response_path).status_code == 503
        assert http.post("/v1/messages", json=body | {"stream": True}).status_code == 503
        assert http.post("/v1/messages", json=body | {"store": False}).status_code == 200
    for server, conversation in itertools.product(replicas, conversations):
        conversation.send_turn(server)


def check_deletion(replicas, cache_directory):
    response_id = replicas[0].http.post("/v1/responses", json={"input": "Forget this."}).json()["id"]
    cache = DiskCache(cache_directory, 2**20)
    cache.claim_blocks(response_id, time.time(), ["group/variant/block"])
    cache.write_file("group/variant/block", b"kv")
    assert cache.has_file("group/variant/block")
    assert replicas[1].http.delete(f"/v1/responses/{response_id}").status_code == 200
    assert replicas[0].http.get(f"/v1/responses/{response_id}").status_code == 404
    replicas[0].wait_for_metrics(lambda _: not cache.has_file("group/variant/block"))


def test_two_servers_act_as_one_through_outage_and_kills(postgres, postgres_url, model_directory, tmp_path):
    with run_mock_upstream(echo_prompt_hash) as (url, bodies), ExitStack() as stack:
        options = ("--backend", url, "--tokenizer", model_directory, "--embedder", "none")
        options += ("--memory", "append", "--budget", 700)

        def start_server(name):
            store = tmp_path / "log" if name == "single" else postgres_url
            return stack.enter_context(ServerProcess(tmp_path / name, *options, "--store", store))

        with ThreadPoolExecutor() as executor:
            single_server, *replicas = executor.map(start_server, ("single", "first", "second"))
        expected_conversations = run_conversations([single_server])
        conversations = run_conversations(replicas)
        assert [conversation.messages for conversation in conversations] == [
            conversation.messages for conversation in expected_conversations
        ]
        assert len(bodies[-1]["messages"]) < 2 * NUM_TURNS - 1
        log = ConversationStore(postgres_url)
        assert [session.num_messages for session in log.list_sessions()] == [2 * NUM_TURNS] * NUM_CONVERSATIONS

        check_outage(postgres, replicas, conversations[:2])
        check_deletion(replicas, tmp_path / "first/kv-cache")
        for server in replicas:
            kill_during_traffic(server, conversations[:6])
            logged_contents = [
                [record["content"] for record in log.get_records(session.head_id)] for session in log.list_sessions()
            ]
            for conversation in conversations:
                expected = [message["content"] for message in conversation.messages]
                assert expected in [contents[: len(expected)] for contents in logged_contents]
            assert PASSWORD not in server.output and "Traceback" not in server.output
        assert not list(tmp_path.glob("*/conversations.sqlite3"))
