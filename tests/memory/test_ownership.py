"""Test what remains in the data directory after `store: false`, rejected requests and deletion."""

import json
import random
import re
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import httpx
import pytest
import uvicorn

from kvcompact import LLM, Memory
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.memory.context_management import ContextManagementRequest, ContextManagementService
from kvcompact.memory.deletion import open_existing_log
from kvcompact.memory.middleware import MemoryMiddleware
from kvcompact.memory.policies import OnRequest
from kvcompact.memory.resume_points import ResumePoint
from kvcompact.offload.disk_cache import get_default_cache_directory
from kvcompact.server.admission import ServerLimits
from kvcompact.server.app import create_app
from kvcompact.server.launcher import bind_socket
from kvcompact.serving.local_client import LocalClient
from kvcompact.serving.prompt_renderer import PromptRenderer
from tests.support import tiny
from tests.support.conversations import (
    FakeEmbedder,
    create_memory,
    make_assistant_message,
    make_turns,
    make_user_message,
)

MARKER_PATTERN = re.compile(r"marker\d{4}")
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
NUM_STEPS = 45


@contextmanager
def run_server(llm, has_memory):
    """Serve `llm` on threads of this process, which makes a restart fast. Yield an HTTP client."""
    generation_client = LocalClient(llm.engine, llm.template)
    renderer = PromptRenderer(llm.template)
    if has_memory:
        generation_client = MemoryMiddleware(
            generation_client, Memory(700, model=renderer, embedder=FakeEmbedder()), renderer.count_tokens
        )
    service = ContextManagementService(Memory(2000, OnRequest, model=renderer, embedder=FakeEmbedder()))
    app = create_app(generation_client, ["tiny"], ServerLimits(None, 64, 60), lambda: (service, renderer))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="warning"))
    stop_event = threading.Event()
    with bind_socket("127.0.0.1", 0) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server_thread = threading.Thread(target=server.run, args=([listener],))
        engine_thread = threading.Thread(target=generation_client.run_loop, args=(stop_event,))
        server_thread.start()
        engine_thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            server_thread.join()
            stop_event.set()
            engine_thread.join()


@dataclass
class SimulatedClient:
    api: str
    store: bool
    messages: list = field(default_factory=list)  # The full conversation.
    item: dict | None = None
    item_id: str = ""  # Set if `item` is in the log.
    item_length: int = 0
    previous_id: str = ""  # A stored response that ends with the last of `messages`.


class OwnershipSimulator:
    """Runs random clients. Invariant: an id owns the markers of its request, and only owned markers are on disk."""

    def __init__(self, seed, has_memory, create_llm, cli, block_texts):
        self.random = random.Random(seed)
        self.has_memory = has_memory
        self.create_llm = create_llm
        self.cli = cli
        self.block_texts = block_texts
        self.clients = [SimulatedClient(api, store) for api in PATHS for store in (True, False)]
        self.owned_markers = {}  # By owner id.
        self.logged_ids = set()  # All other ids own only KV blocks.
        self.response_ids = set()
        self.marker_count = 0
        self.markers_found_in_kv = set()
        self.server_stack = ExitStack()
        self.restart_server(None)

    def restart_server(self, _):
        self.server_stack.close()
        self.http = self.server_stack.enter_context(run_server(self.create_llm(), self.has_memory))

    def create_text(self):
        self.marker_count += 1
        return f"marker{self.marker_count:04} {tiny.generate_prose(120, seed=self.marker_count)[:120]}"

    def build_body(self, client, new_messages, system):
        body = {"temperature": 0} | ({} if client.store else {"store": False})
        messages = client.messages
        if client.previous_id in self.response_ids and self.random.random() < 0.7:
            body["previous_response_id"] = client.previous_id
            messages = []
        elif client.item and (not client.item_id or client.item_id in self.owned_markers):
            item = client.item if client.api == "responses" else make_assistant_message([client.item])
            messages = [item, *messages[client.item_length :]]
        messages = [*messages, *new_messages]
        if client.api == "responses":
            return body | {"input": messages, "instructions": system, "max_output_tokens": 2}
        if client.api == "messages":
            return body | {"messages": messages, "system": system, "max_tokens": 2}
        return body | {"messages": [{"role": "system", "content": system}, *messages], "max_tokens": 2}

    def post_json(self, path, body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def add_owner(self, client, owner, body, is_logged=False):
        if client.store:
            system = body.get("instructions") or body.get("system") or body.get("messages", [""])[0]
            self.owned_markers[owner] = set(MARKER_PATTERN.findall(json.dumps([client.messages, system])))
            if is_logged or self.has_memory or client.api == "responses":
                self.logged_ids.add(owner)

    def send_turn(self, client, text=None):
        new_message = make_user_message(text or self.create_text())
        system = self.create_text() if not text and self.random.random() < 0.3 else "Be brief."
        body = self.build_body(client, [new_message], system)
        reply = self.post_json(PATHS[client.api], body)
        if client.api == "chat":
            reply_text = reply["choices"][0]["message"]["content"]
        else:
            parts = reply.get("content") or [part for item in reply.get("output", []) for part in item["content"]]
            reply_text = "".join(part["text"] for part in parts)
        client.messages = [*client.messages, new_message, make_assistant_message(reply_text)]
        self.add_owner(client, reply["id"], body)
        client.previous_id = ""
        if client.store and client.api == "responses":
            client.previous_id = reply["id"]
            self.response_ids.add(reply["id"])

    def start_conversation(self, client):
        """Every conversation starts with the same message."""
        self.clients.append(SimulatedClient(client.api, client.store))
        self.send_turn(self.clients[-1], "Hello")

    def send_duplicate_requests(self, client):
        duplicate_client = replace(client, store=self.random.random() < 0.7)
        self.clients.append(duplicate_client)
        text = self.create_text()
        self.send_turn(client, text)
        self.send_turn(duplicate_client, text)

    def compact_conversation(self, client):
        if client.api == "chat":
            return
        new_message = make_user_message(self.create_text())
        body = self.build_body(client, [new_message], "Be brief.")
        if client.api == "responses":
            reply = self.post_json("/v1/responses/compact", body)
            (client.item,) = reply["output"]
        else:
            reply = self.post_json("/v1/messages", body | {"compaction": {"type": "summarize"}})
            (client.item,) = reply["content"]
        client.messages = [*client.messages, new_message]
        client.item_length = len(client.messages)
        client.previous_id = ""
        # The response's id and the item's id are interchangeable for deletion.
        owner = self.random.choice([reply["id"], client.item["encrypted_content"]])
        client.item_id = owner if client.store else ""
        self.add_owner(client, owner, body, is_logged=True)

    def disconnect_stream(self, client):
        new_message = make_user_message(self.create_text())
        body = self.build_body(client, [new_message], "Be brief.") | {"stream": True}
        body["max_output_tokens" if client.api == "responses" else "max_tokens"] = 100
        with self.http.stream("POST", PATHS[client.api], json=body) as response:
            first_event = next(line for line in response.iter_lines() if line.startswith("data:"))
        owner = re.search(r'"id":"([^"]+)"', first_event)[1]
        self.add_owner(replace(client, messages=[*client.messages, new_message]), owner, body)
        if client.store and self.random.random() < 0.5:
            self.delete_id(client, owner)

    def send_invalid_request(self, client):
        body = self.build_body(client, [make_user_message(self.create_text())], self.create_text())
        assert self.http.post(PATHS[client.api], json=body | {"temperature": -1}).status_code == 400

    def delete_id(self, _, owner=None):
        if not self.owned_markers:
            return
        owner = owner or self.random.choice(list(self.owned_markers))
        if self.random.random() < 0.3:
            is_deleted = self.cli("session", "delete", owner)[0] == 0
        else:
            api = {"chat": "chat", "msg_": "messages"}.get(owner[:4], "responses")
            is_deleted = self.http.delete(f"{PATHS[api]}/{owner}").status_code == 200
        assert is_deleted or owner not in self.logged_ids
        del self.owned_markers[owner]
        self.logged_ids.discard(owner)
        self.response_ids.discard(owner)
        assert self.http.get(f"/v1/responses/{owner}").status_code == 404

    def check_state(self):
        kv_markers = set()
        file_markers = set()
        for path in get_default_cache_directory().parent.rglob("*"):
            if path.suffix == ".kv":
                kv_markers.update(MARKER_PATTERN.findall(self.block_texts[path.stem]))
            elif path.is_file() and not path.name.endswith((".partial", "-journal", "-shm")):
                file_markers.update(MARKER_PATTERN.findall(read_if_present(path)))
        assert kv_markers | file_markers <= set().union(*self.owned_markers.values())
        self.markers_found_in_kv |= kv_markers
        with open_existing_log() as log:
            rows = log.execute_sql("SELECT record FROM messages UNION ALL SELECT records FROM instructions")
            for table in ("embeddings", "chunks"):  # They have no text to search for.
                assert not log.execute_sql(f"SELECT 1 FROM {table} WHERE message NOT IN (SELECT id FROM messages)")
            texts = log.execute_sql("SELECT record FROM bookmarks UNION ALL SELECT record FROM chunks") + rows
        assert set(MARKER_PATTERN.findall(str(texts))) <= set().union(*self.owned_markers.values())
        expected_markers = set().union(*(self.owned_markers[owner] for owner in self.logged_ids))
        assert expected_markers <= set(MARKER_PATTERN.findall(str(rows)))
        for response_id in self.response_ids:
            assert self.http.get(f"/v1/responses/{response_id}").status_code == 200

    def run_random_action(self):
        weights = {
            self.send_turn: 8,
            self.start_conversation: 2,
            self.send_duplicate_requests: 2,
            self.compact_conversation: 4,
            self.disconnect_stream: 2,
            self.send_invalid_request: 2,
            self.delete_id: 5,
            self.restart_server: 1,
        }
        (action,) = self.random.choices(list(weights), list(weights.values()))
        action(self.random.choice(self.clients))


def read_if_present(path):
    try:
        return path.read_bytes().decode("latin-1")
    except FileNotFoundError:
        return ""


@pytest.mark.parametrize(
    ("seed", "has_memory", "kv", "log_location"),
    [
        (0, True, "none", "sqlite"),
        (1, False, "still", "sqlite"),
        (2, True, "still", "sqlite"),
        (3, False, "offload", "sqlite"),
        (4, True, "offload", "sqlite"),
        (5, True, "none", "postgres"),
    ],
    indirect=["log_location"],
)
def test_random_clients_leave_only_owned_data(
    seed, has_memory, kv, log_location, tmp_path, compactor_file, cli, monkeypatch
):
    monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)
    monkeypatch.setattr("kvcompact.config.engine.MAX_RESIDENT_LENGTH", 128)
    shared_llm = LLM(tiny.save_model(tmp_path / "model", max_position_embeddings=8192), kv_memory="1MiB", device="cpu")
    # KV cannot be searched for text, so each block's key is mapped to the text that its tensors depend on.
    block_texts = {}
    compute_key = BlockHasher._format_hash

    def record_key(hasher, end, kind):
        key = compute_key(hasher, end, kind)
        if key not in block_texts:
            block_texts[key] = shared_llm.template.tokenizer.decode(hasher._token_ids[:end])
        return key

    def create_llm():
        options = {
            "none": {},
            "still": {"compactor": compactor_file, "ratio": 4, "window": 64},
            "offload": {"window": 16, "host_memory": "32MiB"},
        }[kv]
        return LLM((shared_llm.model, shared_llm.template), kv=kv, kv_memory="32MiB", disk_cache="1GiB", **options)

    monkeypatch.setattr(BlockHasher, "_format_hash", record_key)
    simulator = OwnershipSimulator(seed, has_memory, create_llm, cli, block_texts)
    with simulator.server_stack:
        for _ in range(NUM_STEPS):
            simulator.run_random_action()
            simulator.check_state()
        while simulator.owned_markers:
            simulator.delete_id(None)
            simulator.check_state()
    assert len(simulator.markers_found_in_kv) > 5 and not list(get_default_cache_directory().rglob("*.kv"))
    with open_existing_log() as log:
        for table in ("messages", "sessions", "owners", "bookmarks", "instructions", "chunks", "embeddings"):
            assert not log.execute_sql(f"SELECT * FROM {table}")


def test_delete_all_removes_kv_that_no_session_owns(cli, log_location):
    block = get_default_cache_directory() / "0123456789abcdef/variant/raw-0.kv"
    block.parent.mkdir(parents=True)
    block.touch()
    assert cli("session", "delete", "--all")[0] == 0 and not block.exists()


def test_clients_with_identical_first_message_keep_separate_sessions_and_reasoning(log_location):
    memory = create_memory(log=True)
    positions = {}
    for owner in ("a", "b"):
        prepared = memory.prepare([make_user_message("Hello")], owner=owner)
        reply = make_assistant_message("Hi", reasoning_content=f"reasoning of {owner}")
        positions[owner] = memory.append_reply(prepared.log_position, reply)
    resume_point = ResumePoint("a", positions["a"].node.id, positions["a"].session_id, ())
    request = ContextManagementRequest(
        [make_user_message("Next")], resume_point=resume_point, store_response=True, owner="a2"
    )
    position = ContextManagementService(memory).prepare_prompt(request, len, None).log_position
    assert position.session_id == positions["a"].session_id != positions["b"].session_id
    assert memory.log.get_records(position.node.id)[1]["reasoning_content"] == "reasoning of a"
    resent = memory.prepare([*make_turns("Hello", reply="Hi"), make_user_message("Other")], owner="c")
    memory.log.delete_owner("b")
    contents = [record["content"] for record in memory.log.get_records(resent.log_position.node.id)]
    assert contents == ["Hello", "Hi", "Other"]
    assert "reasoning of b" not in str(memory.log.execute_sql("SELECT record FROM messages"))
