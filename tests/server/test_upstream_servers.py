"""`--backend URL` in front of real vLLM and llama.cpp servers, which these tests start on the loopback address."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import httpx
import psutil
import pytest
from server_process import ServerProcess
from versus_peers import VLLM_ENVIRONMENT

from kvcompact.settings import DEFAULT_MODEL
from tests.support.tiny import generate_prose

pytestmark = [pytest.mark.real_model, pytest.mark.external_engine]
GGUF_PATH = os.environ.get("KVCOMPACT_TEST_GGUF")
MAX_MODEL_LEN = 2048
# SmolLM2's chat template does not support tools.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CITY_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Of a city", "parameters": CITY_SCHEMA}}


class UpstreamServer(NamedTuple):
    process: psutil.Process
    url: str


def build_command(server_name, template_path):
    if server_name == "vllm":
        if not find_spec("vllm"):
            pytest.skip("vllm is installed in a separate environment: run scripts/engines.sh test")
        return (
            *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", DEFAULT_MODEL, "--enforce-eager"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--chat-template", template_path),
            *("--max-model-len", MAX_MODEL_LEN, "--kv-cache-memory-bytes", 2**28),
        )
    if not (GGUF_PATH and shutil.which("llama-server")):
        pytest.skip("llama-server or its model is missing: run scripts/engines.sh test, with micromamba installed")
    return (
        *("llama-server", "-m", GGUF_PATH, "-c", MAX_MODEL_LEN, "--parallel", 1, "-t", 1),
        *("--offline", "--chat-template-file", template_path),
    )


@pytest.fixture(scope="module", params=["vllm", "llama-server"])
def upstream_server(request, tmp_path_factory):
    template_path = tmp_path_factory.mktemp("upstream") / "chat.jinja"
    template_path.write_text(CHAT_TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*map(str, build_command(request.param, template_path)), "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, env=os.environ | VLLM_ENVIRONMENT)
    root_process = psutil.Process(process.pid)
    url = f"http://127.0.0.1:{port}"
    try:
        while True:
            assert process.poll() is None
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/health", trust_env=False).is_success:
                    break
            time.sleep(0.2)
        yield UpstreamServer(root_process, f"{url}/v1")
    finally:
        for tree_process in (*root_process.children(recursive=True), root_process):
            tree_process.kill()


@pytest.fixture(scope="module")
def proxy_server(upstream_server, tmp_path_factory):
    backend_options = ("--backend", upstream_server.url, "--backend-timeout", 600)
    memory_options = ("--memory", "append", "--budget", 500, "--embedder", "none")
    with ServerProcess(tmp_path_factory.mktemp("proxy") / "home", *backend_options, *memory_options) as server:
        yield server


def post_chat(server, messages, **options):
    body = {"model": DEFAULT_MODEL, "messages": messages, "temperature": 0, "max_tokens": 60}
    return server.http.post("/v1/chat/completions", json=body | options)


def build_tool_exchange(city, tool_call):
    return [
        {"role": "user", "content": f"What is the weather in {city}?"},
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": tool_call["id"], "content": "Snow"},
    ]


def parse_chunks(response):
    return [
        json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line.startswith("data: {")
    ]


def test_history_longer_than_the_upstream_context_is_compacted(proxy_server):
    turns = [{"role": ("user", "assistant")[index % 2], "content": generate_prose(400, index)} for index in range(40)]
    history = [*turns, {"role": "user", "content": "Name a fruit."}]
    reply = post_chat(proxy_server, history, max_tokens=8).raise_for_status().json()
    stream_options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = parse_chunks(post_chat(proxy_server, history, max_tokens=8, **stream_options))
    texts = [chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks if chunk["choices"]]
    assert len(texts) > 2
    assert "".join(texts)[:5] == reply["choices"][0]["message"]["content"][:5]
    assert 100 < chunks[-1]["usage"]["prompt_tokens"] == reply["usage"]["prompt_tokens"] <= 500


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_and_its_result_round_trip(proxy_server, tool_choice, stream):
    options = {"tools": [TOOL], "tool_choice": tool_choice, "parallel_tool_calls": False}
    # A model this small needs example calls in its history.
    example_call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Lima"}'},
    }
    history = [
        *build_tool_exchange("Lima", example_call),
        *build_tool_exchange("Lima", example_call | {"id": "call_2"}),
        build_tool_exchange("Oslo", example_call)[0],
    ]
    response = post_chat(proxy_server, history, stream=stream, **options).raise_for_status()
    if stream:
        messages = [chunk["choices"][0]["delta"] for chunk in parse_chunks(response)]
    else:
        messages = [response.json()["choices"][0]["message"]]
    fragments = [call for message in messages for call in message.get("tool_calls") or () if not call.get("index")]
    tool_call = fragments[0]
    tool_call["function"]["arguments"] = "".join(fragment["function"]["arguments"] for fragment in fragments)
    assert tool_call["function"]["name"] == "weather"
    assert json.loads(tool_call["function"]["arguments"])["city"] in ("Oslo", "Lima")
    response = post_chat(proxy_server, build_tool_exchange("Oslo", tool_call), tools=[TOOL], max_tokens=4)
    assert response.raise_for_status().json()["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_upstream_400_is_forwarded(proxy_server, stream):
    body = {"model": DEFAULT_MODEL, "prompt": generate_prose(20_000), "stream": stream}
    response = proxy_server.http.post("/v1/completions", json=body)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_suspended_upstream_returns_504_and_recovers(upstream_server, tmp_path):
    body = {"model": DEFAULT_MODEL, "prompt": "One, two,", "max_tokens": 1}
    with ServerProcess(tmp_path / "home", "--backend", upstream_server.url, "--backend-timeout", 4) as server:
        upstream_server.process.suspend()
        try:
            assert server.http.post("/v1/completions", json=body).status_code == 504
        finally:
            upstream_server.process.resume()
        assert server.http.post("/v1/completions", json=body).status_code == 200
