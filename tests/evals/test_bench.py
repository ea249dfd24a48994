"""The `bench` command."""

import csv
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvcompact.cli import bench, bench_worker
from kvcompact.cli.options import parse_options
from kvcompact.errors import ModelError
from kvcompact.evals.bench import runner
from kvcompact.evals.bench.engines import StepOutput
from kvcompact.evals.bench.summary import summarize_rounds
from kvcompact.evals.bench.workloads import Conversation, PromptGenerator, Workload
from kvcompact.settings import BENCH_MAX_ROUNDS, BENCH_WORKLOAD_SECONDS
from kvcompact.tokenization.chat import get_common_prefix_length

GENERATOR = PromptGenerator(list(range(10, 600)), [1, 2], [3], [4], seed=0)
SMALL_SIZES = ("--output-tokens", 4, "--concurrency", 2, "--turns", 3, "--system-tokens", 200, "--turn-tokens", 20)


class FakeEngine:
    """Each step advances a simulated clock by `step_seconds`, and gives every request `tokens_per_step` tokens."""

    max_sequence_tokens = 10_000
    version = "0"

    def __init__(self, step_seconds=1.0, tokens_per_step=1):
        self.step_seconds = step_seconds
        self.tokens_per_step = tokens_per_step
        self.time = 0.0
        self.prompts = []
        self.remaining_tokens = {}

    def add_request(self, request_id, prompt, num_output_tokens):
        self.prompts.append(prompt.token_ids)
        self.remaining_tokens[request_id] = num_output_tokens

    def step(self):
        self.time += self.step_seconds
        outputs = [StepOutput(request_id, [7] * self.tokens_per_step, 0) for request_id in self.remaining_tokens]
        remaining = {key: count - self.tokens_per_step for key, count in self.remaining_tokens.items()}
        self.remaining_tokens = {key: count for key, count in remaining.items() if count}
        return outputs

    def pop_peak_usage(self):
        return {}

    def close(self):
        pass


@pytest.fixture
def run_bench(cli, tmp_path, model_directory, monkeypatch):
    monkeypatch.setattr(bench, "run_in_subprocess", lambda job, *arguments: job(*arguments))
    monkeypatch.setattr(bench, "find_spec", lambda name: None)

    def run_command(*options):
        status, output = cli("bench", model_directory, *SMALL_SIZES, "--rounds", 2, "--out", tmp_path / "out", *options)
        return json.loads((tmp_path / "out/results.json").read_text()) if status == 0 else None, output

    return run_command


def use_simulated_clock(monkeypatch, engine):
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: engine.time))
    return engine


def test_arms_are_compared_with_the_full_cache_and_reported(run_bench, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcompact.config.engine.MAX_RESIDENT_LENGTH", 256)
    results, output = run_bench("--lengths", "800,5k")
    full_cache, offload = ({cell["name"]: cell for cell in arm["workloads"]} for arm in results["arms"])
    single, batch, agent = "single, 800 tokens", "batch, 2 x 800 tokens", "agent, 2 x 3 turns"
    for cells in (full_cache, offload):
        assert [cells[name]["requests"] for name in (single, batch, agent)] == [2, 4, 12]
        assert cells[single]["cached_fraction"] == 0
        assert cells[batch]["cached_fraction"] == pytest.approx(800 / 832)
        assert cells[agent]["cached_fraction"] > 0.8
        assert "5,004 tokens exceeds the 1,024" in cells["single, 5,000 tokens"]["refused"]
    assert offload[batch]["kv_bytes"] < full_cache[batch]["kv_bytes"] / 2 < offload[batch]["host_kv_bytes"]
    assert offload[batch]["speedups"]["full cache"]["rounds"] == 2 and not full_cache[batch]["speedups"]
    assert results["options"]["speculation"] is False
    assert "Speedup over full cache" in output and "vLLM was not timed: it is not installed" in output

    assert cli("report", tmp_path / "out", "--out", tmp_path / "report")[0] == 0
    assert "Agents by turn" in (tmp_path / "report/report.html").read_text()
    rows = list(csv.DictReader((tmp_path / "report/results.csv").read_text().splitlines()))
    assert len(rows) == 2 * (2 + 4 + 12) and {row["output_tokens"] for row in rows} == {"4"}


def test_vllm_is_a_second_baseline_and_its_failure_keeps_the_other_arms(run_bench, monkeypatch):
    received_options = []

    def create_engine(model, device_type, options):
        received_options.append(options)
        if "invalid" in options:
            raise ModelError("unknown option")
        return FakeEngine()

    monkeypatch.setattr(bench, "find_spec", lambda name: True)
    monkeypatch.setattr(bench_worker, "VllmTimedEngine", create_engine)
    options = ("--workload", "agent", "--kv", "none", "--kv-memory", "8MiB", "--backend-option")
    results, output = run_bench(*options, "block_size=32")
    assert received_options == [{"dtype": results["setup"]["dtype"], "kv_cache_memory_bytes": 2**23, "block_size": 32}]
    assert list(results["arms"][0]["workloads"][0]["speedups"]) == ["vLLM"] and "Speedup over vLLM" in output
    results, output = run_bench(*options, "invalid=1")
    assert results["arms"][0]["workloads"][0]["requests"] == 12 and "vLLM stopped: unknown option" in output


@pytest.mark.parametrize("other_cpu_seconds", [0, 10**6])
def test_load_from_other_programs_is_reported(run_bench, monkeypatch, other_cpu_seconds):
    monkeypatch.setattr(runner, "_get_other_cpu_seconds", itertools.count(0, other_cpu_seconds).__next__)
    _, output = run_bench("--workload", "single", "--lengths", 50, "--kv", "none")
    assert ("timings are unreliable" in output) == bool(other_cpu_seconds)


def test_run_in_which_no_workload_fits_is_an_error(run_bench):
    results, output = run_bench("--workload", "single", "--lengths", "5k", "--kv", "none")
    assert results is None and "full cache did not run single, 5,000 tokens" in output


def test_latencies_count_each_token_of_a_step_and_replies_enter_the_next_prompt(monkeypatch):
    engine = use_simulated_clock(monkeypatch, FakeEngine(step_seconds=3, tokens_per_step=2))
    rows = runner.run_conversations(engine, [Conversation([[1, 2], [5]], 0)], output_tokens=4)
    assert engine.prompts == [[1, 2], [1, 2, 7, 7, 7, 7, 5]]
    assert [(row["prompt_tokens"], row["ttft_s"], row["itl_s"], row["max_itl_s"]) for row in rows] == [
        (2, 3, 1, 3),
        (7, 3, 1, 3),
    ]


@pytest.mark.parametrize(
    ("round_seconds", "num_rounds", "expected_count"),
    [(0.1, None, BENCH_MAX_ROUNDS), (0.6 * BENCH_WORKLOAD_SECONDS, None, 2), (BENCH_WORKLOAD_SECONDS, 7, 7)],
)
def test_time_limit_applies_only_to_the_default_round_count(monkeypatch, round_seconds, num_rounds, expected_count):
    engine = use_simulated_clock(monkeypatch, FakeEngine(step_seconds=round_seconds / 2))
    workload = Workload(kind="single", context_tokens=20, output_tokens=2)
    fractions, records = zip(*runner.run_workload(engine, workload, GENERATOR, num_rounds, "cpu"), strict=True)
    assert sum(map(bool, records)) == expected_count and fractions[-1] == 1


def test_agents_share_only_the_system_prompt():
    workload = Workload(kind="agent", context_tokens=100, output_tokens=4, concurrency=2, turns=5, turn_tokens=40)
    first, *others = (*GENERATOR.create_conversations(workload, 1), *GENERATOR.create_conversations(workload, 2))
    for other in others:
        assert get_common_prefix_length(first.turn_inputs[0], other.turn_inputs[0]) == other.num_prefix_tokens == 100
        assert sum(map(len, other.turn_inputs)) + 5 * 4 == workload.sequence_tokens


def test_speedup_is_above_one_for_the_faster_arm_over_the_common_rounds():
    def create_round(seconds):
        times = dict.fromkeys(("ttft_s", "itl_s", "max_itl_s"), seconds)
        return {"seconds": seconds, "rows": [times | {"prompt_tokens": 9, "cached_tokens": 0, "output_tokens": 4}]}

    summary = summarize_rounds(list(map(create_round, (1, 2, 50))), {"baseline": list(map(create_round, (2, 8)))})
    expected = {"ratio": 3, "range": [2, 4]}
    assert summary["speedups"] == {
        "baseline": {"rounds": 2, "ttft_s": expected, "itl_s": expected, "output_tokens_per_s": expected}
    }


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("max_position_embeddings", [1024, 8192, 131_072])
def test_default_workloads_fit_the_context_length(device, max_position_embeddings):
    workloads = bench._build_workloads(parse_options(["bench", "--device", device]), max_position_embeddings)
    assert {workload.kind for workload in workloads} == {"single", "batch", "agent"}
    assert max(workload.sequence_tokens for workload in workloads) <= max_position_embeddings


def test_command_imports_no_server_library():
    code = "import sys; sys.modules['pydantic'] = sys.modules['fastapi'] = None; import kvcompact.cli.bench"
    subprocess.run([sys.executable, "-c", code], check=True)
