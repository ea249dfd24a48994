"""The server's limits and defaults, and its behavior after a client disconnects or the process is killed."""

import json
import socket
from contextlib import ExitStack

import pytest
from server_process import ServerProcess

from kvcompact.server.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_JSON_ARRAYS
from tests.support import tiny

PATH = "/v1/completions"
API_KEY = "secret"
LONG_OUTPUT_BODY = {"prompt": "Go", "max_tokens": 60_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("admission")
    tiny.save_model(directory / "model", max_position_embeddings=2**16)
    limit_options = ("--api-key", API_KEY, "--max-requests", 3, "--client-timeout", 1)
    cache_options = ("--kv-memory", "40MiB", "--no-disk-cache")
    with ServerProcess(directory / "home", directory / "model", *limit_options, *cache_options) as server_process:
        server_process.http.headers["Authorization"] = f"Bearer {API_KEY}"
        yield server_process
        assert server_process.stop() == 0
        assert not (directory / "home").exists()
        assert "page audit clean, 0 in use" in server_process.output
        assert "Traceback" not in server_process.output


def send_raw_request(server, body, content_length=None):
    """Send a request, and return its open socket without reading the response."""
    content = json.dumps(body).encode()
    headers = f"Host: x\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {content_length or len(content)}"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"POST {PATH} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content)
    return connection


def is_idle(metrics):
    return metrics["kv_pages_used"] == metrics["requests_running"] == metrics["requests_waiting"] == 0


def read_error(response):
    """Check that `response` has OpenAI's error format, and return its status code and message."""
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["message"]


def test_default_kv_method_is_none_and_the_banner_suggests_one(server):
    assert "KV method: none" in server.output
    assert "compact with --kv still" in server.output
    assert server.http.get("/v1/models").json()["data"][0]["kv"] == "none"


@pytest.mark.parametrize("header", ["", "Bearer wrong", f"Basic {API_KEY}", "Bearer é".encode()])
def test_every_route_except_health_requires_the_api_key(server, header):
    status_codes = [
        server.http.request(method, path, headers={"Authorization": header}).status_code
        for method, path in (("POST", PATH), ("GET", "/v1/models"), ("GET", "/metrics"), ("GET", "/health"))
    ]
    assert status_codes == [401, 401, 401, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_aborts_the_request_and_frees_its_pages(server, stream):
    with send_raw_request(server, LONG_OUTPUT_BODY | {"stream": stream, "n": 2}):
        server.wait_for_metrics(lambda metrics: metrics["requests_running"] == 2 and metrics["kv_pages_used"] > 0)
        expected_tokens = server.get_metrics()["completion_tokens_total"]
    server.wait_for_metrics(is_idle, timeout=10)
    assert server.get_metrics()["completion_tokens_total"] == expected_tokens


def test_full_queue_returns_429_and_recovers(server):
    with ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(send_raw_request(server, LONG_OUTPUT_BODY))
        server.wait_for_metrics(lambda metrics: metrics["requests_running"] == 3)
        response = server.http.post(PATH, json={"prompt": "x"})
        assert read_error(response)[0] == 429
        assert response.headers["Retry-After"]
    server.wait_for_metrics(is_idle)
    assert server.http.post(PATH, json={"prompt": "x"}).status_code == 200


def test_health_check_and_short_request_complete_during_a_long_prefill(server):
    initial_count = server.get_metrics()["ttft_seconds_count"]
    with send_raw_request(server, {"prompt": tiny.create_prompt(60_000).token_ids}):
        server.wait_for_metrics(lambda metrics: metrics["requests_running"])
        assert server.http.get("/health").status_code == 200
        assert server.http.post(PATH, json={"prompt": "x", "max_tokens": 1}).status_code == 200
        metrics = server.get_metrics()
        assert (metrics["requests_running"], metrics["ttft_seconds_count"]) == (1, initial_count + 1)
    server.wait_for_metrics(is_idle)


def test_incomplete_body_returns_408(server):
    with send_raw_request(server, {}, content_length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_oversized_body_returns_413_before_it_is_read(server):
    with send_raw_request(server, {}, content_length=MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunks = (b" " * 2**20 for _ in range(17))
    assert read_error(server.http.post(PATH, content=chunks)) == (413, "the body is larger than the limit of 16.0 MiB")


def test_json_nesting_depth_is_limited(server):
    def post_nested_body(depth):
        content = '{"prompt": "x", "max_tokens": 1, "metadata": ' + "[" * (depth - 1) + "0" + "]" * (depth - 1) + "}"
        return server.http.post(PATH, content=content)

    assert post_nested_body(MAX_DEPTH).status_code == 200
    for depth in (MAX_DEPTH + 1, MAX_JSON_ARRAYS):
        assert read_error(post_nested_body(depth)) == (400, f"the body is nested more than {MAX_DEPTH} levels deep")
    assert read_error(post_nested_body(10**6)) == (400, f"the body has more than {MAX_JSON_ARRAYS:,} JSON arrays")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"prompt": ',
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "x", "temperature": NaN}',
        b'{"prompt": "x", "temperature": 1e999}',
        b'{"prompt": ""}',
        b'{"prompt": []}',
        b'{"prompt": [-1]}',
        b'{"prompt": [1' + b"0" * 30 + b"]}",
        b'{"prompt": [true]}',
        '{"prompt": "x"}'.encode("utf-16"),
    ],
)
def test_malformed_body_returns_400_in_openai_format(server, content):
    assert read_error(server.http.post(PATH, content=content))[0] == 400


def test_byte_order_mark_and_null_options_are_accepted(server):
    assert server.http.post(PATH, content='\ufeff{"prompt": "x", "audio": null}\r\n').status_code == 200


def test_unknown_path_and_wrong_method_use_openai_error_format(server):
    assert [read_error(server.http.get(path))[0] for path in ("/v1/embeddings", PATH)] == [404, 405]


def test_port_in_use_is_reported_before_the_model_loads(server, cli):
    exit_status, output = cli("serve", "no-such-model", "--port", server.port)
    assert exit_status == 2
    assert f"port {server.port}: Address already in use" in output


def test_killed_server_restores_kv_from_disk_and_applies_default_limits(tmp_path, model_directory, compactor_file):
    data_directory = tmp_path / "state"
    arguments = (model_directory, "--compactor", compactor_file, "--window", 64, "--kv-memory", "200KiB")
    first_body = {"prompt": tiny.create_prompt(1500).token_ids, "temperature": 0}
    second_body = first_body | {"prompt": first_body["prompt"] + tiny.create_prompt(40, seed=1).token_ids}
    with ServerProcess(data_directory, *arguments) as server:
        server.http.post(PATH, json=first_body).raise_for_status()
        server.wait_for_metrics(lambda metrics: metrics["disk_cache_pending"] == 0)
    with ServerProcess(data_directory, *arguments) as server:
        cached_reply = server.http.post(PATH, json=second_body).json()
        uncached_reply = server.http.post(PATH, json=second_body | {"cache_salt": "other"}).json()
        assert cached_reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 1488
        assert uncached_reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert cached_reply["choices"] == uncached_reply["choices"]
        assert not any(path.stat().st_mode & 0o077 for path in (data_directory, *data_directory.rglob("*")))

        body_without_max_tokens = {"messages": [{"role": "user", "content": "x" * 1400}], "ignore_eos": True}
        reply = server.http.post("/v1/chat/completions", json=body_without_max_tokens).json()
        assert reply["choices"][0]["finish_reason"] == "length"
        for origin, expected in (("https://site.example", 403), ("null", 403), ("http://localhost:3000", 200)):
            assert server.http.post(PATH, json={"prompt": "x"}, headers={"Origin": origin}).status_code == expected
