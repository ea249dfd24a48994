"""The `plan` command."""

import json

import pytest

from tests.support import tiny


def run_plan(cli, output_directory, *arguments):
    status, output = cli("plan", *arguments, "--out", output_directory)
    assert status == 0, output
    results = json.loads((output_directory / "results.json").read_text())
    return results["summary"], {arm["name"]: arm for arm in results["arms"]}, output


@pytest.mark.parametrize(
    "family", ["llama", "qwen3.5, recurrent", "gemma4, shared KV", "granite 4, attention only", "gpt-neox", "olmo3"]
)
def test_estimates_from_the_config_match_engine_measurements(cli, tmp_path, family):
    tiny.build_hf_config(family).save_pretrained(tmp_path)
    summary, arms, _ = run_plan(cli, tmp_path / "out", tmp_path, "--tokens", 1000, "--ratio", 4, "--gpu-memory", "2GiB")
    model = tiny.wrap_model(tiny.build_hf_model(family))
    assert summary["weight_bytes"] == pytest.approx(model.weight_bytes, rel=0.001)
    for name, compactor in (("full cache", None), ("still 4x", tiny.build_still_compactor(model))):
        engine = tiny.create_engine(model, compactor, span_size=None, window=None, max_num_batched_tokens=4096)
        tiny.generate_greedy(engine, tiny.create_prompt(1000, prefix_length=32), 1)
        assert 1 <= arms[name]["kv_bytes"] / (engine.get_stats().peak_used_pages * engine.page_bytes) < 1.35
        assert arms[name]["conversations"] == summary["kv_bytes"] // arms[name]["kv_bytes"]


def test_unsupported_arms_and_invalid_inputs_are_reported(cli, model_directory, tmp_path):
    _, arms, output = run_plan(cli, tmp_path, model_directory, "--tokens", "5k", "--gpu-memory", "1MiB")
    assert "beyond the model's trained window" in arms["full cache"]["refused"]
    assert arms["still auto"]["conversations"] == 0 and "does not fit" in output
    assert cli("plan", tmp_path / "none")[0] == cli("plan", model_directory, "--sweep", tmp_path)[0] == 2


def test_defaults_are_those_of_serve(cli, tmp_path):
    tiny.build_hf_config("llama", max_position_embeddings=2**17).save_pretrained(tmp_path)
    summary, arms, output = run_plan(cli, tmp_path / "out", tmp_path, "--system-tokens", "12k")
    assert list(arms)[:3] == ["full cache", "offload", "still auto"] and "of host memory" in output
    assert summary["kv_bytes"] == int(0.9 * (24 * 2**30 - summary["weight_bytes"])) - 2**30
    assert arms["append"]["kv_bytes"] == pytest.approx(0.16 * arms["full cache"]["kv_bytes"], rel=0.01)
    assert arms["still auto"]["dense_conversations"] < arms["still auto"]["conversations"]
    _, arms, _ = run_plan(cli, tmp_path / "out", tmp_path, "--system-tokens", "20k", "--kv", "window")
    assert list(arms) == ["window 16x", "append + window 16x"]
    assert "fills the budget" in arms["append + window 16x"]["refused"] and not arms["window 16x"]["refused"]


def test_accuracy_is_reported_only_from_a_sweep_with_matching_options(cli, model_directory, tmp_path):
    arm_options = ("--kv", "window", "--ratio", 4, "--window", 64, "--memory", "none")
    sweep_options = ("--model", model_directory, "--lengths", 600, "--depths", 50, "--samples", 1, "--task", "number")
    assert cli("sweep", *sweep_options, *arm_options, "--out", tmp_path / "sweep")[0] == 0
    plan_options = (model_directory, "--tokens", 600, *arm_options, "--sweep", tmp_path / "sweep")
    for overrides in ((), ("--window", 32), ("--tokens", 700), ("--ratio", 8)):
        _, arms, output = run_plan(cli, tmp_path, *plan_options, *overrides)
        has_accuracy = bool(next(iter(arms.values()))["quality"])
        assert has_accuracy == (not overrides) == ("unmeasured" not in output)
