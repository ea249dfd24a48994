"""A server process with `--kv offload`."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from server_process import ServerProcess

from tests.support import tiny

HOST_TOKENS = 4096
TOKEN_BYTES = 512
OPTIONS = ("--kv", "offload", "--device", "cpu", "--kv-memory", "16MiB", "--host-memory", HOST_TOKENS * TOKEN_BYTES)
MESSAGES = [{"role": "user", "content": tiny.generate_prose(8000)}]


@pytest.fixture(scope="module")
def long_model_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model_directory):
    with ServerProcess(tmp_path_factory.mktemp("server") / "home", long_model_directory, *OPTIONS) as process:
        yield process
        assert process.stop() == 0
        assert "page audit clean, 0 in use" in process.output


def post_chat(server, messages, **options):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | options
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file() and path.stat().st_size]


def test_both_pools_and_the_settings_are_reported(server):
    assert "KV method: offload, newest 128 tokens raw" in server.output
    assert "KV pool: 16.0 MiB" in server.output and "Host pool: 2.0 MiB in RAM" in server.output
    (card,) = server.http.get("/v1/models").json()["data"]
    assert (card["kv"], card["ratio"], card["window"], card["max_model_len"]) == ("offload", None, 128, HOST_TOKENS + 1)


def test_reported_maximum_length_is_exact_and_a_longer_request_gets_a_context_length_error(server):
    body = {"prompt": tiny.create_prompt(HOST_TOKENS - 1).token_ids, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body | {"max_tokens": 2}).json()
    assert reply["usage"]["total_tokens"] == HOST_TOKENS + 1
    response = server.http.post("/v1/completions", json=body | {"max_tokens": 3})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "raise --host-memory" in error["message"]


@pytest.mark.parametrize("has_file", [False, True])
def test_kv_is_mapped_to_a_file_only_on_request(server, tmp_path, long_model_directory, has_file):
    context = ServerProcess(tmp_path / "home", long_model_directory, *OPTIONS, "--host-file") if has_file else None
    with context or nullcontext(server) as process:
        post_chat(process, MESSAGES, store=False)
        mappings = Path(f"/proc/{process.process.pid}/maps").read_text().splitlines()
        assert any("/home/" in line and "(deleted)" in line for line in mappings) == has_file


def test_metrics_count_host_bytes_and_fetched_tokens(server):
    initial_count = server.get_metrics()["kv_fetched_tokens_total"]
    num_tokens = post_chat(server, MESSAGES)["usage"]["prompt_tokens"]
    metrics = server.get_metrics()
    assert metrics["kv_fetched_tokens_total"] > initial_count
    assert (metrics["kv_host_bytes_capacity"], metrics["kv_host_bytes_used"]) == (HOST_TOKENS * TOKEN_BYTES, 0)
    assert metrics["kv_host_bytes_peak"] >= (num_tokens - 16) * TOKEN_BYTES


def test_killed_server_leaves_only_stored_blocks_and_a_restart_resumes_from_them(tmp_path, long_model_directory):
    home = tmp_path / "home"
    with ServerProcess(home, long_model_directory, *OPTIONS) as server:
        post_chat(server, MESSAGES, store=False)
    assert not [path for path in list_files(home) if ".sqlite" not in path.name]  # The empty owner index remains.

    with ServerProcess(home, long_model_directory, *OPTIONS) as server:
        expected = post_chat(server, MESSAGES)
        assert expected["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        server.wait_for_metrics(lambda metrics: metrics["disk_cache_pending"] == 0)

    with ServerProcess(home, long_model_directory, *OPTIONS, "--memory", "append", "--embedder", "none") as server:
        assert "Memory: append within 3,072 tokens" in server.output
        reply = post_chat(server, MESSAGES)
        assert reply["choices"][0]["message"] == expected["choices"][0]["message"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= reply["usage"]["prompt_tokens"] - 16 > 2048
        for owner in (expected, reply):
            server.http.delete(f"/v1/chat/completions/{owner['id']}").raise_for_status()
        assert not list(home.rglob("*.kv"))
