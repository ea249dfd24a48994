"""Size limits and Host checks, which reject a request before it reaches a tokenizer or a `GenerationClient`."""

import gc
import json
import tracemalloc
from unittest.mock import Mock

import pytest
from oversized_requests import PROMPT_FIELDS
from starlette.testclient import TestClient

from kvcompact.errors import CapacityError
from kvcompact.server import limits
from kvcompact.server.admission import ServerLimits
from kvcompact.server.app import create_app
from kvcompact.server.errors import ApiError
from kvcompact.server.hostnames import HostPolicy
from tests.support import conversations

USER_MESSAGE = {"role": "user", "content": "Hi"}


class UnreachableGenerationClient:
    """Lacks `start_generation`, so a request that passes the limits gets a 500."""

    def __init__(self, settings):
        self.settings = settings

    def get_settings(self):
        return self.settings

    def collect_metrics(self):
        return []


def create_client(settings=None, **options):
    app = create_app(UnreachableGenerationClient(settings or {}), ["m"], ServerLimits(**options), None)
    return TestClient(app, base_url="http://localhost")


def build_body(path, text="Hi"):
    field = PROMPT_FIELDS[path]
    return {field: text if field == "prompt" else [USER_MESSAGE | {"content": text}]}


OVERSIZED_BODIES = {
    "15,000,000 characters": lambda path: build_body(path, "word " * 3_000_000),
    "top-level keys": lambda path: dict.fromkeys(map(str, range(1000)), 0),
    "2,000,000 JSON keys and values": lambda path: {"metadata": [0] * 2_000_001},
    "420,000 JSON objects": lambda path: {"metadata": [{}] * 420_000},
    "220,000 JSON arrays": lambda path: {"metadata": [[]] * 220_000},
    "200,001 items": lambda path: {PROMPT_FIELDS[path]: [""] * 200_001},
    "tools has 1,025 items": lambda path: {"tools": [{}] * 1025},
    "the limit is 4.0 MiB": lambda path: {"tools": [{"description": "x" * 2**22}]},
    "stop has 33 items": lambda path: {"stop": ["x"] * 33},
    "stop_sequences has 33 items": lambda path: {"stop_sequences": ["x"] * 33},
    "all options together": lambda path: {"stream_options": dict.fromkeys(map(str, range(99_000)), "value")},
    "an object with 100,001 keys": lambda path: {"metadata": {str(key): {"a": [{}]} for key in range(100_001)}},
}


@pytest.mark.parametrize("expected", OVERSIZED_BODIES)
@pytest.mark.parametrize("path", PROMPT_FIELDS)
def test_oversized_request_is_rejected_in_the_error_format_of_its_api(path, expected):
    response = create_client().post(path, json=build_body(path) | OVERSIZED_BODIES[expected](path))
    assert response.status_code == 400
    assert expected in response.json()["error"]["message"]
    assert (response.json().get("type") == "error") == path.startswith("/v1/messages")


def test_delimiters_inside_strings_are_not_counted():
    limits.check_json_size(json.dumps({"prompt": '\\", [{:' * 1_000_000 + "\\", "n": 1}).encode())
    with pytest.raises(ApiError, match="keys and values"):
        limits.check_json_size(json.dumps(["\\", '"', *[0] * 2_000_000]).encode())


@pytest.mark.parametrize(
    ("body", "token_limit"),
    [
        ({"messages": [USER_MESSAGE] * 200_000}, None),
        ({"messages": [USER_MESSAGE] * 200, "context_management": {"edits": []}}, 100),
        ({"messages": [*[USER_MESSAGE] * 200, {"role": "assistant", "content": [{"type": "compaction"}]}]}, 100),
        ({"input": [*[USER_MESSAGE] * 200, {"type": "compaction_trigger"}]}, 100),
        ({"messages": [{"role": "tool", "content": "word " * 3_000_000}]}, None),
        ({"prompt": [1] * 1000}, 8192),
    ],
)
def test_long_history_is_accepted_if_it_can_be_compacted(body, token_limit):
    limits.check_json_size(json.dumps(body).encode())
    assert limits.check_request_size(body, token_limit) is None


@pytest.mark.parametrize(("settings", "expected"), [({}, 400), ({"memory": "append"}, 500)])
def test_more_messages_than_context_tokens_are_rejected_only_without_memory(settings, expected):
    client = create_client({"max_model_len": 100} | settings)
    assert client.post("/v1/chat/completions", json={"messages": [USER_MESSAGE] * 101}).status_code == expected


@pytest.mark.parametrize("options", [{"stop": ["x"] * 33}, {"unknown": 1}, {"tool_choice": "required"}])
def test_rejected_body_is_freed_without_the_cycle_collector(options):
    client = create_client()
    content = json.dumps({"messages": [USER_MESSAGE] * 20_000} | options).encode()
    client.post("/v1/chat/completions", content=b"{}")
    gc.disable()
    tracemalloc.start()
    try:
        assert client.post("/v1/chat/completions", content=content).status_code == 400
        retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained_bytes < peak_bytes / 4


@pytest.mark.parametrize("role", ["system", "user"])
def test_memory_rejects_an_oversized_required_message_before_loading_the_history(role):
    memory = conversations.create_memory()
    memory.load_conversation = Mock()
    messages = [{"role": name, "content": "word " * (100_000 if name == role else 1)} for name in ("system", "user")]
    with pytest.raises(CapacityError, match="beyond budget of 600"):
        memory.prepare(messages)
    memory.load_conversation.assert_not_called()


def test_get_request_with_a_large_body_returns_413():
    assert create_client().request("GET", "/health", content=b" " * 2**17).status_code == 413


@pytest.mark.parametrize(
    ("header", "allowed_on_loopback", "allowed_on_network"),
    [
        *[(name, True, True) for name in ("LOCALHOST.:80", "[::1]:8000", "192.0.2.7:1", "host.docker.internal:8000")],
        *[(name, True, True) for name in ("llm.example:443", "a.team.example")],
        *[(name, False, True) for name in ("some-service:8000", "some-box.local", "some-box.home.arpa")],
        *[(name, False, False) for name in ("site.example", "localhost.site.example", "127.0.0.1.site.example")],
        *[(name, False, False) for name in ("", "site.example@localhost", "localhost:80@site.example")],
    ],
)
def test_allowed_host_names_depend_on_the_bound_address(header, allowed_on_loopback, allowed_on_network):
    for address, expected in (("127.0.0.1", allowed_on_loopback), ("0.0.0.0", allowed_on_network)):
        policy = HostPolicy.from_listener(address, address, ["LLM.example:8000", "*.team.example"])
        assert policy.allows_header(header) == expected


def test_unlisted_host_requires_an_api_key():
    headers = {"Host": "site.example", "x-api-key": "secret"}
    response = create_client().get("/v1/models", headers=headers)
    assert response.status_code == 403
    assert "--allowed-hosts" in response.json()["error"]["message"]
    assert create_client(api_key="secret").get("/v1/models", headers=headers).status_code == 200
