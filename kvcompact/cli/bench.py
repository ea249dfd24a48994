"""`kvcompact bench`."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec

import psutil
import torch

from kvcompact.cli.bench_worker import time_native_arm, time_vllm_arm
from kvcompact.cli.model_loading import configure_library_logging
from kvcompact.cli.reporting import save_results
from kvcompact.cli.subprocess_runner import run_in_subprocess
from kvcompact.cli.terminal import show_progress
from kvcompact.config.model import ModelConfig
from kvcompact.errors import CapacityError, KvcompactError
from kvcompact.evals.arms import FULL_CACHE_ARM_NAME, Arm, build_arms
from kvcompact.evals.bench.summary import summarize_rounds
from kvcompact.evals.bench.workloads import QUESTION_TOKENS, PromptGenerator, Workload
from kvcompact.evals.results import Results
from kvcompact.models.hf_config import derive_model_config
from kvcompact.models.loader import load_hf_config, resolve_device, resolve_dtype
from kvcompact.settings import ANCHOR_POSITIONS, BENCH_DEFAULTS, UNCOMPACTED_KV_METHODS
from kvcompact.storage import check_writable
from kvcompact.tokenization.chat import ChatTokenizer

VLLM_ARM_NAME = "vLLM"
# The CPU pool as a multiple of the largest workload's full cache. The sketches of `offload` may take half of a pool.
CPU_POOL_FACTOR = 2.2
MIN_CPU_POOL_BYTES = 2**27
MIN_BATCH_SIZE = 2
# The report has a warning if other programs use more than this fraction of the CPUs during an arm's rounds.
MAX_OTHER_CPU_FRACTION = 0.2


@dataclass
class _ArmRun:
    name: str
    arm: Arm
    stopped: str | None = None
    setup: Results = field(default_factory=dict)
    engine_properties: Results = field(default_factory=dict)
    rounds: dict[int, list[Results]] = field(default_factory=dict)  # Keyed by the index of the workload.
    refusals: dict[int, str] = field(default_factory=dict)

    def apply_update(self, update: Results) -> None:
        if "workload" not in update:
            self.setup = update.pop("setup", {})
            self.engine_properties = update
        elif "refused" in update:
            self.refusals[update["workload"]] = update["refused"]
        elif update["round"]:
            self.rounds.setdefault(update["workload"], []).append(update["round"])

    def get_other_cpu_fraction(self) -> float:
        records = [record for rounds in self.rounds.values() for record in rounds]
        cpu_seconds = (os.cpu_count() or 1) * sum(record["seconds"] for record in records)
        return sum(record["other_cpu_seconds"] for record in records) / cpu_seconds if records else 0.0


def run_command(options: Namespace) -> None:
    check_writable(options.out)
    configure_library_logging()
    options.device = resolve_device(options.device).type
    hf_config = load_hf_config(options.model)
    itemsize = resolve_dtype(options.dtype, hf_config.dtype, torch.device("cpu")).itemsize
    config = derive_model_config(hf_config, options.model, itemsize, options.max_context)
    workloads = _build_workloads(options, config.max_position_embeddings)
    if options.device == "cpu" and not options.kv_memory:
        options.kv_memory = _estimate_cpu_pool_bytes(config, workloads)
    tokenizer = ChatTokenizer.load(options.tokenizer or options.model)
    runs = _run_arms(options, workloads, PromptGenerator.from_tokenizer(tokenizer, workloads, options.seed))
    notes = _build_notes(runs, workloads)
    if not any(run.rounds and run.setup for run in runs):
        raise CapacityError(notes[0])
    if not options.no_vllm and (reason := _get_vllm_skip_reason(options)):
        notes.append(f"vLLM was not timed: {reason}")
    results = {
        "notes": notes,
        "workloads": [{"name": workload.name} | asdict(workload) for workload in workloads],
        "arms": [_summarize_arm(run, runs, workloads) for run in runs],
        "rows": [
            {"arm": run.name, "workload": workloads[index].name, "round": round_index} | row
            for run in runs
            for index, rounds in run.rounds.items()
            for round_index, record in enumerate(rounds, 1)
            for row in record["rows"]
        ],
    }
    save_results(options, next(run.setup for run in runs if run.setup), results)


def _build_workloads(options: Namespace, max_position_embeddings: int) -> list[Workload]:
    """Fill the unset sizes in `options` with the device's defaults, reduced to the model's context length."""
    defaults = BENCH_DEFAULTS[options.device]
    output_tokens = options.output_tokens = options.output_tokens or defaults.output_tokens
    max_length = max(1, max_position_embeddings - QUESTION_TOKENS - output_tokens)
    options.lengths = options.lengths or sorted({min(length, max_length) for length in defaults.lengths})
    options.system_tokens = options.system_tokens or min(defaults.system_tokens, max_position_embeddings // 2)
    options.turn_tokens = options.turn_tokens or defaults.turn_tokens
    max_turns = (max_position_embeddings - options.system_tokens) // (options.turn_tokens + output_tokens)
    options.turns = options.turns or max(1, min(defaults.turns, max_turns))
    workloads = []
    for length in options.lengths:
        batch_size = min(max(defaults.batch_tokens // length, MIN_BATCH_SIZE), defaults.max_batch_size)
        sizes = {"context_tokens": length, "output_tokens": output_tokens}
        workloads += [
            Workload(kind="single", **sizes),
            Workload(kind="batch", concurrency=options.concurrency or batch_size, turn_tokens=QUESTION_TOKENS, **sizes),
        ]
    workloads.append(
        Workload(
            kind="agent",
            context_tokens=options.system_tokens,
            output_tokens=output_tokens,
            concurrency=options.concurrency or defaults.agents,
            turns=options.turns,
            turn_tokens=options.turn_tokens,
        )
    )
    return [workload for workload in workloads if workload.kind in options.workload]


def _estimate_cpu_pool_bytes(config: ModelConfig, workloads: Sequence[Workload]) -> int:
    """vLLM commits its whole pool, and the default of either engine would make the RSS depend on the free memory."""
    full_bytes = max(item.concurrency * config.get_uncompacted_bytes(item.sequence_tokens) for item in workloads)
    return min(max(int(CPU_POOL_FACTOR * full_bytes), MIN_CPU_POOL_BYTES), psutil.virtual_memory().available // 2)


def _get_vllm_skip_reason(options: Namespace) -> str:
    if find_spec("vllm") is None:
        return "it is not installed in this environment."
    return "--quantize does not apply to it. Use a checkpoint that is already quantized." if options.quantize else ""


def _run_arms(options: Namespace, workloads: Sequence[Workload], generator: PromptGenerator) -> list[_ArmRun]:
    """Run each arm in a subprocess, one at a time. An arm that stops early keeps the rounds that it completed."""
    arms = build_arms(list(dict.fromkeys(["none", *options.kv])), options.ratio, ["none"], ANCHOR_POSITIONS)
    runs = [_ArmRun(arm.name, arm) for arm in arms]
    if not (options.no_vllm or _get_vllm_skip_reason(options)):
        runs.append(_ArmRun(VLLM_ARM_NAME, Arm()))
    # The baselines run last, so that a missing compactor or an invalid option of another arm fails early.
    execution_order = sorted(runs, key=lambda run: (run.arm.kv == "none", run.arm.kv in UNCOMPACTED_KV_METHODS))
    with show_progress() as report_progress:
        for arm_index, run in enumerate(execution_order):
            report_progress("bench", arm_index / len(runs), f"{run.name}: loading")
            is_vllm = run.name == VLLM_ARM_NAME
            if is_vllm:
                dtype = next((other.setup["dtype"] for other in runs if other.setup), options.dtype)
                updates = run_in_subprocess(time_vllm_arm, options, dtype, workloads, generator)
            else:
                updates = run_in_subprocess(time_native_arm, options, run.arm, workloads, generator)
            try:
                for update in updates:
                    run.apply_update(update)
                    if (index := update.get("workload")) is not None:
                        fraction = (arm_index + (index + update["fraction"]) / len(workloads)) / len(runs)
                        report_progress("bench", fraction, f"{run.name}: {workloads[index].name}")
            except KvcompactError as error:
                if not (is_vllm or isinstance(error, CapacityError)):
                    raise
                run.stopped = str(error)
    return runs


def _summarize_arm(run: _ArmRun, runs: Sequence[_ArmRun], workloads: Sequence[Workload]) -> Results:
    baseline_names = () if run.name == VLLM_ARM_NAME else (FULL_CACHE_ARM_NAME, VLLM_ARM_NAME)
    baselines = [other for other in runs if other is not run and other.name in baseline_names]
    summaries = [
        {"name": workload.name, "refused": run.refusals.get(index)}
        | summarize_rounds(run.rounds.get(index, []), {other.name: other.rounds.get(index, []) for other in baselines})
        for index, workload in enumerate(workloads)
    ]
    record = {"name": run.name, "kv": run.arm.kv, "ratio": run.arm.ratio, "stopped": run.stopped}
    return record | run.engine_properties | {"workloads": summaries}


def _build_notes(runs: Sequence[_ArmRun], workloads: Sequence[Workload]) -> list[str]:
    notes = [f"{run.name} stopped: {run.stopped}" for run in runs if run.stopped]
    notes += [
        f"{run.name} did not run {workloads[index].name}: {reason}"
        for run in runs
        for index, reason in run.refusals.items()
    ]
    other_cpu_fraction = max(run.get_other_cpu_fraction() for run in runs)
    if other_cpu_fraction > MAX_OTHER_CPU_FRACTION:
        notes.append(f"Other programs used up to {other_cpu_fraction:.0%} of the CPUs, so the timings are unreliable.")
    return notes
