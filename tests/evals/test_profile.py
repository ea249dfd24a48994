"""The `profile` command."""

import json
import random
import shutil
import signal

import pytest

from kvcompact.cli import profile, subprocess_runner
from kvcompact.errors import CapacityError
from kvcompact.evals.profile.conversation import ProfileTranscript, generate_conversation
from kvcompact.evals.profile.summary import find_faster_turn
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.tokenization.chat import ChatTokenizer
from tests.support import tiny


@pytest.fixture
def run_profile(cli, tmp_path, model_directory, compactor_file):
    def run_command(*options):
        common_options = (
            "--model",
            model_directory,
            "--compactor",
            compactor_file,
            "--embedder",
            "none",
            "--reply-tokens",
            3,
        )
        status, output = cli("profile", *common_options, "--out", tmp_path / "out", *options)
        return json.loads((tmp_path / "out/results.json").read_text()) if status == 0 else None, output

    return run_command


@pytest.fixture
def disable_subprocesses(monkeypatch):
    """Run the arms in the test process, because starting a subprocess for each takes seconds."""
    monkeypatch.setattr(profile, "run_in_subprocess", lambda job, *arguments: job(*arguments))


def test_arms_are_measured_beyond_the_trained_window(run_profile, tmp_path, disable_subprocesses):
    results, output = run_profile("--kv", "none,still", "--tokens", 5000, "--budget", 900, "--gpu-memory", "2GiB")
    full_cache_arm, kv_arm, memory_arm, combined_arm = results["arms"]
    assert [arm["name"] for arm in results["arms"]] == ["full cache", "still 16x", "append", "append + still 16x"]
    assert "trained window of 1,024" in full_cache_arm["stopped"] and "full cache stopped at turn" in output
    assert (
        0
        < len(full_cache_arm["turns"])
        < len(kv_arm["turns"])
        == len(combined_arm["turns"])
        == results["conversation"]["turns"]
    )
    assert all(turn["tokens"] == pytest.approx(turn["prompt_tokens"], rel=0.03) for turn in kv_arm["turns"])
    assert (
        all(turn["prompt_tokens"] <= 900 for turn in memory_arm["turns"])
        and kv_arm["turns"][-1]["cached_tokens"] > 4000
    )
    # The measured size of the full cache matches its projected size.
    assert full_cache_arm["turns"][-1]["kv_bytes"] == pytest.approx(
        full_cache_arm["turns"][-1]["projected_full_kv_bytes"], rel=0.06
    )
    assert (
        5 < kv_arm["projected"]["kv_saving"] < combined_arm["projected"]["kv_saving"]
        and full_cache_arm["projected"]["kv_saving"] is None
    )
    assert (
        kv_arm["measured"]["kv_bytes"] <= kv_arm["measured"]["peak_kv_bytes"] < kv_arm["projected"]["full_kv_bytes"] / 4
    )
    concurrency = [arm["projected"]["conversations_that_fit"] for arm in (full_cache_arm, kv_arm)]
    assert (
        concurrency[0]
        == (2**31 - full_cache_arm["weight_bytes"]) // 2 // full_cache_arm["projected"]["full_kv_bytes"]
        < concurrency[1] / 4
    )
    assert kv_arm["measured"]["break_even_turn"] is None and kv_arm["measured"]["saved_tokens"] == 0
    memory_cost = memory_arm["measured"]
    assert memory_cost["full_prefilled_tokens"] == kv_arm["measured"]["prefilled_tokens"] < 2500
    assert memory_cost["saved_tokens"] == memory_cost["full_prefilled_tokens"] - memory_cost["prefilled_tokens"] < 0
    assert memory_cost["break_even_turn"] is None and memory_arm["turns"][-1]["omitted_tokens"] > 3000
    num_slots = sum(map(sum, kv_arm["heads"]["slots"]))
    assert (
        num_slots == pytest.approx(4 * kv_arm["heads"]["compacted_tokens"] / 16, rel=0.02)
        and memory_arm["heads"] is None
    )
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {"memory.png", "ttft.png", "heads.png"}
    assert len((tmp_path / "out/results.csv").read_text().splitlines()) == 1 + sum(
        len(arm["turns"]) for arm in results["arms"]
    )


def test_default_arms_project_the_capacity_of_plan(cli, model_directory, tmp_path, disable_subprocesses):
    """The checkpoint is in float16, which a CPU runs in float32. It has no compactor."""
    directory = shutil.copytree(model_directory, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))

    def run_command(command, *options):
        status, output = cli(command, "--model", directory, "--embedder", "none", "--out", tmp_path / command, *options)
        assert status == 0, output
        return json.loads((tmp_path / command / "results.json").read_text()), output

    results, output = run_command("profile", "--tokens", 900, "--system-tokens", 400, "--reply-tokens", 2)
    conversation = results["conversation"]
    plan, _ = run_command("plan", "--tokens", conversation["tokens"], "--system-tokens", conversation["system_tokens"])
    assert 400 <= conversation["system_tokens"] < 440 and results["options"]["budget"] == 768
    assert "still stopped at turn 1: no still compactor" in output and "profile 100%" in output
    planned_arms = {arm["name"]: arm for arm in plan["arms"]}
    measured_arms = [arm for arm in results["arms"] if arm["turns"]]
    assert [arm["name"] for arm in measured_arms] == ["full cache", "offload", "append"]
    for arm in measured_arms:
        planned_arm = planned_arms[arm["name"]]
        assert arm["projected"]["conversations_that_fit"] == planned_arm["conversations"]
        assert arm["projected"]["total_host_bytes"] == planned_arm["conversations"] * planned_arm.get("host_bytes", 0)
    assert measured_arms[0]["measured"]["peak_kv_bytes"] == pytest.approx(2 * plan["arms"][0]["kv_bytes"], rel=0.05)


def test_faster_turn_is_reported_for_a_speedup_and_not_for_noise():
    def generate_turns(rng, process_factor, compacted_factor):
        factors = [process_factor * (compacted_factor if index >= 6 else 1) for index in range(25)]
        return [
            {"ttft_s": factor * rng.lognormvariate(0, 0.15) + 5 * (rng.random() < 0.02), "is_compacted": index >= 6}
            for index, factor in enumerate(factors)
        ]

    def list_faster_turns(compacted_factor):
        generators = map(random.Random, range(200))
        return [
            find_faster_turn(generate_turns(rng, rng.uniform(0.7, 1.3), compacted_factor), generate_turns(rng, 1, 1))
            for rng in generators
        ]

    assert sum(map(bool, list_faster_turns(1))) <= 4
    faster_turns = list(filter(None, list_faster_turns(0.3)))
    assert len(faster_turns) > 100 and min(faster_turns) == 7


def test_arm_runs_in_a_subprocess(run_profile):
    (arm,) = run_profile("--tokens", 600, "--kv", "still", "--memory", "none")[0]["arms"]
    assert arm["measured"]["process_bytes"] > 2**26 and arm["measured"]["decode_tokens_per_s"] > 0


def test_killed_subprocess_raises_a_capacity_error():
    updates = subprocess_runner.run_in_subprocess(map, signal.raise_signal, [signal.SIGURG, signal.SIGKILL])
    assert next(updates) is None
    with pytest.raises(CapacityError, match="killed"):
        next(updates)


def test_transcript_encoding_and_content_format_do_not_change_the_turns(run_profile, tmp_path, disable_subprocesses):
    tool_call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "서울의 날씨는 어때요?"},
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "1", "content": tiny.generate_prose(1200)},
        {"role": "assistant", "content": "맑아요."},
        {"role": "user", "content": "Thanks."},
    ]
    multipart_messages = [
        message | {"content": message["content"] and [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]
    windows_json_lines = "\ufeff" + "\r\n\r\n".join(
        json.dumps(message, ensure_ascii=False) for message in multipart_messages
    )
    measurements = []
    for content in (json.dumps(messages), windows_json_lines):
        (tmp_path / "chat.json").write_bytes(content.encode())
        (arm,) = run_profile(tmp_path / "chat.json", "--kv", "still", "--memory", "append", "--budget", 400)[0]["arms"]
        measurements.append([(turn["tokens"], turn["prompt_tokens"], turn["kv_bytes"]) for turn in arm["turns"]])
    assert measurements[0] == measurements[1] and len(measurements[0]) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"role": "user", "content": "a"}\n\n{"role": "user", "content": }', "line 3"),
        ('[\n {"role": "user", "content": "a, [1"},\n {\n  "role": "robot"\n }\n]', "line 3: messages[1].role"),
        ('{"messages": [\n{"role": "user", "content": "7"},\n\n7]}', "line 4: messages[1]"),
        ('[{"role": "system", "content": "a"}]', "no message to reply to"),
    ],
)
def test_invalid_transcript_reports_its_line(run_profile, tmp_path, content, message):
    (tmp_path / "chat.json").write_text(content)
    results, output = run_profile(tmp_path / "chat.json")
    assert results is None and message in output


@pytest.mark.parametrize("num_tokens", [1, 700, 30_000])
def test_generated_conversation_has_the_requested_length(num_tokens):
    renderer = PromptRenderer(ChatTokenizer(tiny.build_tokenizer()))
    messages = generate_conversation(renderer, num_tokens, seed=1)
    assert (
        ProfileTranscript.from_messages(messages, (), renderer).num_tokens == pytest.approx(num_tokens, abs=150)
        and messages[-1]["role"] == "user"
    )
