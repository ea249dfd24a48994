"""The request log, CORS, the tokenizer routes, the queue and the start-up progress."""

import asyncio
import json
import logging
import re
import resource
import threading
from importlib.metadata import version
from types import SimpleNamespace

import httpx
import pytest
from server_process import ServerProcess
from starlette.testclient import TestClient

from kvcompact.cli import terminal
from kvcompact.server import admission
from kvcompact.server.admission import ServerLimits
from kvcompact.server.app import create_app
from kvcompact.server.launcher import raise_open_file_limit
from tests.server.test_pipeline import StubGenerationClient

SECRET = "card-4111"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{SECRET} <|end|>"}]
TOOLS = [{"type": "function", "function": {"name": "get_time"}}]
PAGE_ORIGIN = "https://chat.example.com"


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory):
    vllm_flags = ("--served-model-name", "a", "b", "--kv_cache_memory_bytes", "256K", "--max-num-seqs", 100)
    data_directory = tmp_path_factory.mktemp("operations") / "home"
    with ServerProcess(data_directory, model_directory, *vllm_flags, "--trust-remote-code") as server_process:
        yield server_process
        assert server_process.stop() == 0
        assert "page audit clean, 0 in use" in server_process.output


def create_client(generation_client=None, **limit_options):
    app = create_app(generation_client or StubGenerationClient(), ["m"], ServerLimits(**limit_options), None)
    return TestClient(app, base_url="http://localhost")


def test_start_up_prints_its_stages_and_the_ignored_flags(server):
    assert re.findall(r"\d s\] (\w+)", server.output)[0] == "Importing"
    assert re.search(r"s\] Loading .*s\] Creating the engine.*s\] Warming up.*Serving a ", server.output, re.DOTALL)
    assert "--trust-remote-code has no effect" in server.output


@pytest.mark.parametrize("only_if_slow", [False, True])
def test_long_stage_is_printed_repeatedly(monkeypatch, only_if_slow):
    lines = threading.Semaphore(0)
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", 0.001)
    with terminal.show_stages("Loading", SimpleNamespace(write=len, flush=lines.release), only_if_slow):
        assert all(lines.acquire(timeout=60) for _ in range(3))


def test_request_log_has_token_counts_but_no_content_or_id(server):
    body = {"messages": MESSAGES, "max_tokens": 3, "ignore_eos": True}
    reply = server.http.post(f"/v1/chat/completions?key={SECRET}", json=body, headers={"x-api-key": SECRET}).json()
    server.http.delete(f"/v1/chat/completions/{reply['id']}")
    server.http.post("/v1/chat/completions", json=body | {"tool_choice": SECRET})
    server.http.get("/missing%0Aforged")
    server.http.get("/health")
    server.http.get("/health")
    counts = f"prompt_tokens={reply['usage']['prompt_tokens']} cached_tokens=0 completion_tokens=3 finish=length"
    assert re.search(rf"INFO 127.0.0.1 POST /v1/chat/completions 200 [\d.]+s ttft=[\d.]+s {counts}\n", server.output)
    for expected in ("DELETE /v1/chat/completions/chatcmpl-ID", "completions 400", "GET /missing%0Aforged 404"):
        assert expected in server.output
    assert not any(text in server.output for text in (SECRET, reply["id"], "/health"))


def test_request_log_marks_a_stream_that_failed(caplog):
    caplog.set_level(logging.INFO, "kvcompact")
    create_client(StubGenerationClient(RuntimeError())).post("/v1/completions", json={"prompt": "x", "stream": True})
    assert re.search(r"/v1/completions 200 .* finish=error\n", caplog.text)


def test_version_is_reported(server):
    assert server.http.get("/version").json() == {"version": version("kvcompact")}


def test_max_model_len_is_what_the_pool_holds(server):
    card = server.http.get("/v1/models/b").json()
    assert card["max_model_len"] < 1024
    body = {"prompt": [5] * (card["max_model_len"] - 1)}
    statuses = [server.http.post("/v1/completions", json=body | {"max_tokens": count}).status_code for count in (1, 2)]
    assert statuses == [200, 400]


def test_detokenize_inverts_tokenize_beyond_max_model_len(server):
    text = "Où est la rivière ? <|end|>" * 200
    result = server.http.post("/tokenize", json={"model": "a", "prompt": text, "return_token_strs": True}).json()
    assert result["count"] == len(result["tokens"]) == len(result["token_strs"]) > result["max_model_len"]
    assert result["token_strs"][-1] == "<|end|>"
    assert server.http.post("/detokenize", json={"tokens": result["tokens"]}).json() == {"prompt": text}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": MESSAGES, "tools": TOOLS},
        {"messages": [*MESSAGES, {"role": "assistant", "content": "It"}], "continue_final_message": True},
    ],
)
def test_tokenize_returns_the_prompt_of_a_chat_completion(server, body):
    result = server.http.post("/tokenize", json=body).json()
    usage = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 1}).json()["usage"]
    assert (result["count"], result["token_strs"]) == (usage["prompt_tokens"], None)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/tokenize", {}, (400, "prompt")),
        ("/tokenize", {"prompt": "x", "messages": MESSAGES}, (400, "prompt")),
        ("/tokenize", {"prompt": "x", "model": "other"}, (404, "model")),
        ("/tokenize", {"messages": MESSAGES, "chat_template": "x"}, (400, "chat_template")),
        ("/tokenize", {"prompt": "~ " * 1_000_000}, (400, None)),
        ("/detokenize", {"tokens": [-1]}, (400, "tokens")),
        ("/detokenize", {"tokens": [2**70]}, (400, "tokens")),
    ],
)
def test_invalid_tokenizer_request_names_its_parameter(server, path, body, expected):
    response = server.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == expected


def test_tokenize_is_refused_if_the_tokenizer_is_upstream():
    assert create_client().post("/tokenize", json={"prompt": "x"}).status_code == 501


def test_default_queue_takes_1000_concurrent_requests(server):
    """Every request is admitted before any body is complete, so all of them are in the queue together."""
    raise_open_file_limit(1000)
    content = json.dumps({"prompt": "x", "max_tokens": 1}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode()

    async def send_requests():
        connections = [await asyncio.open_connection("127.0.0.1", server.port) for _ in range(1000)]
        for _, writer in connections:
            writer.write(head)
        await asyncio.to_thread(server.http.get, "/health")
        for _, writer in connections:
            writer.write(content)
        status_lines = [await reader.readline() for reader, _ in connections]
        for _, writer in connections:
            writer.close()
        return status_lines

    assert set(asyncio.run(send_requests())) == {b"HTTP/1.1 200 OK\r\n"}


@pytest.mark.parametrize(("hard_limit", "expected"), [(10**6, 5024), (4096, 4096), (resource.RLIM_INFINITY, 5024)])
def test_open_file_limit_is_raised_within_the_hard_limit(monkeypatch, hard_limit, expected):
    limits = [(1024, hard_limit)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new_limits: limits.append(new_limits))
    raise_open_file_limit(2000)
    assert limits[-1] == (expected, hard_limit)


def test_queued_bodies_are_limited_in_total_and_released(monkeypatch):
    monkeypatch.setattr(admission, "MAX_QUEUED_BODY_BYTES", 150)
    app = create_app(StubGenerationClient(), ["m"], ServerLimits(), None)

    async def send_requests():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            is_received = asyncio.Event()
            may_finish = asyncio.Event()

            async def iter_slow_body():
                yield b" " * 100
                is_received.set()
                await may_finish.wait()

            slow_request = asyncio.create_task(client.post("/v1/completions", content=iter_slow_body()))
            await is_received.wait()
            responses = [await client.post("/v1/completions", content=b" " * 100)]
            may_finish.set()
            return [*responses, await slow_request, await client.post("/v1/completions", content=b" " * 100)]

    assert [response.status_code for response in asyncio.run(send_requests())] == [429, 400, 400]


@pytest.mark.parametrize("api_key", [None, "secret"])
@pytest.mark.parametrize(
    ("allowed_origins", "origin", "is_allowed"),
    [
        ((), "http://localhost:3000", True),
        ((), PAGE_ORIGIN, False),
        ((), "null", False),
        ((), "http://localhost.example.com", False),
        ((PAGE_ORIGIN,), PAGE_ORIGIN, True),
        ((PAGE_ORIGIN,), f"{PAGE_ORIGIN}.example.org", False),
        (("*",), PAGE_ORIGIN, True),
    ],
)
def test_only_allowed_origins_pass_a_preflight_and_read_responses(api_key, allowed_origins, origin, is_allowed):
    client = create_client(api_key=api_key, allowed_origins=allowed_origins)
    preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = client.options("/v1/chat/completions", headers={"Origin": origin} | preflight_headers)
    assert preflight.status_code == (200 if is_allowed else 400)
    response = client.get("/v1/models", headers={"Origin": origin})
    assert ("access-control-allow-origin" in response.headers) == is_allowed
    assert response.status_code == (401 if api_key else 200 if is_allowed else 403)
