"""`--kv offload` in `eval`, `sweep`, `profile`, `plan` and their reports."""

import json
import re
from dataclasses import replace

import pytest

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.cli import profile
from kvcompact.engine.native import NativeEngine
from tests.support import tiny

MAX_POSITIONS = 8192
HOST_SUFFIX = re.compile(r"\+ [\d.]+ MiB host")
# `plan` assumes these defaults of a GPU.
CUDA_OPTIONS = {"max_num_batched_tokens": 8192, "sparse_prefill": False}


@pytest.fixture(scope="module")
def long_model_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=MAX_POSITIONS)


@pytest.fixture
def run_command(cli, tmp_path, long_model_directory):
    """Return a function that runs a command, and returns its results and its report, or else its output."""

    def run_and_read(command, *options):
        directory = tmp_path / command
        status, output = cli(command, "--model", long_model_directory, "--out", directory, *options)
        assert status == 0, output
        report = output if command == "plan" else (directory / "report.html").read_text()
        return json.loads((directory / "results.json").read_text()), report

    return run_and_read


def test_eval_reports_host_bytes_and_no_answer_nll(run_command, tmp_path):
    record = {"context": tiny.generate_prose(9000), "question": " Where?", "answer": "the weir", "max_new_tokens": 5}
    (tmp_path / "rows.jsonl").write_text(json.dumps(record))
    results, report = run_command("eval", tmp_path / "rows.jsonl", "--kv", "offload")
    summary = results["summary"]
    assert (results["arm"]["name"], results["options"]["window"]) == ("offload", 128)
    assert summary["host_kv_bytes"] == pytest.approx(summary["full_kv_bytes"], rel=0.01)
    assert summary["kv_bytes"] < summary["full_kv_bytes"] / 5
    assert "answer_nll" not in summary | results["rows"][0]
    assert HOST_SUFFIX.search(report) and "has no answer NLL" in report and "saves no total memory" in report
    results, _ = run_command("eval", tmp_path / "rows.jsonl", "--kv", "offload", "--int8")
    assert results["summary"]["host_kv_bytes"] < summary["host_kv_bytes"] / 3


def test_eval_batches_contexts_within_the_host_pool(run_command, tmp_path):
    records = [{"context": tiny.generate_prose(8000, seed), "question": "?", "answer": "a"} for seed in range(5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(record | {"max_new_tokens": 2}) for record in records))
    results, _ = run_command("eval", tmp_path / "rows.jsonl", "--kv", "offload", "--host-memory", "4MiB")
    assert sum(row["host_kv_bytes"] for row in results["rows"]) > 2**22


def test_sweep_has_one_offload_arm_whose_options_key_its_trials_and_its_use_in_a_plan(run_command, tmp_path):
    options = ("--lengths", 2500, "--depths", 50, "--samples", 1, "--task", "number", "--kv", "none,offload")
    results, report = run_command("sweep", *options, "--ratio", "4,8")
    full_cache, offload = (arm["lengths"][0] for arm in results["arms"])
    assert [arm["name"] for arm in results["arms"]] == ["full cache", "offload"]
    assert full_cache["host_kv_bytes"] == 0
    assert offload["host_kv_bytes"] == pytest.approx(full_cache["kv_bytes"], rel=0.01)
    assert len(HOST_SUFFIX.findall(report)) == 2
    results, _ = run_command("sweep", *options, "--fetch-threshold", 0)
    assert (results["resumed_contexts"], results["options"]["fetch_threshold"]) == (1, 0)
    plan_options = ("--kv", "offload", "--memory", "none", "--tokens", 2500, "--sweep", tmp_path / "sweep")
    assert run_command("plan", *plan_options, "--fetch-threshold", 0)[0]["arms"][0]["quality"]
    assert not run_command("plan", *plan_options)[0]["arms"][0]["quality"]


def test_profile_sizes_both_pools_for_the_whole_conversation(run_command, monkeypatch):
    monkeypatch.setattr(profile, "run_in_subprocess", lambda job, *arguments: job(*arguments))
    options = ("--kv", "offload", "--tokens", 5000, "--budget", 900, "--embedder", "none", "--reply-tokens", 3)
    results, report = run_command("profile", *options)
    offload, combined = results["arms"]
    assert (offload["name"], combined["name"]) == ("offload", "append + offload")
    assert not offload["stopped"] and not combined["stopped"]
    assert offload["turns"][-1]["cached_tokens"] > 4000
    assert offload["measured"]["host_bytes"] == pytest.approx(offload["projected"]["full_kv_bytes"], rel=0.03)
    assert offload["projected"]["kv_saving"] > 8
    assert "Final host KV" in report and "Their host KV" in report and "compacted no KV" not in report


@pytest.mark.parametrize("family", ["llama", "qwen3.5, recurrent", "gemma4, shared KV"])
@pytest.mark.parametrize("int8", [False, True])
def test_plan_matches_the_peak_of_the_engine(run_command, tmp_path, family, int8):
    tiny.build_hf_config(family, max_position_embeddings=MAX_POSITIONS).save_pretrained(tmp_path / "config")
    options = ("--kv", "offload", "--memory", "none", "--tokens", 2500, *(["--int8"] if int8 else []))
    results, output = run_command("plan", tmp_path / "config", *options)
    (arm,) = results["arms"]
    model = tiny.wrap_model(tiny.build_hf_model(family, max_position_embeddings=MAX_POSITIONS))
    engine = tiny.create_engine(model, kv="offload", window=None, int8=int8, host_memory=2**23, **CUDA_OPTIONS)
    tiny.generate_greedy(engine, tiny.create_prompt(2500), 1)
    stats = engine.get_stats()
    assert 1 <= arm["kv_bytes"] / (stats.peak_used_pages * engine.page_bytes) < 1.1
    assert arm["host_bytes"] == stats.peak_host_bytes
    assert HOST_SUFFIX.search(output)


@pytest.mark.parametrize(("num_pages", "host_memory"), [(2000, 5 * 2**20), (920, 2**23)], ids=["host", "device"])
def test_planned_conversations_decode_together_in_the_engine(run_command, num_pages, host_memory):
    model = tiny.wrap_model(tiny.build_hf_model(max_position_embeddings=MAX_POSITIONS))
    options = ("--kv", "offload", "--memory", "none", "--tokens", 2400, "--host-memory", host_memory)
    weight_bytes = run_command("plan", *options)[0]["summary"]["weight_bytes"]
    kv_bytes = num_pages * KVCacheTensors.get_page_bytes(model.config.head_dim, model.dtype, "none")
    results, _ = run_command("plan", *options, "--gpu-memory", weight_bytes + 2 * kv_bytes)
    expected_count = results["arms"][0]["conversations"]
    engine = tiny.create_engine(
        model, num_pages=num_pages, kv="offload", window=None, host_memory=host_memory, **CUDA_OPTIONS
    )
    # The plan is for CUDA, where the cache of fetched tokens takes part of the pool.
    engine = NativeEngine(replace(engine.config, has_fetch_cache=True), model)
    for seed in range(2 * expected_count):
        engine.add_prompt(tiny.create_prompt(2380, seed), tiny.create_greedy_params(20))
    for _ in range(15):
        engine.step()
    # The plan assumes that every raw window is at its largest.
    assert 1 < expected_count <= engine.get_stats().num_running <= expected_count + 1
