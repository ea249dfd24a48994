"""The `sweep` command: runs every arm on the same items, at every context length and needle depth."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import kvcompact
from kvcompact.errors import CapacityError
from kvcompact.evals.arms import Arm
from kvcompact.evals.environment import describe_setup
from kvcompact.evals.matching import contains_answer
from kvcompact.evals.results import Results
from kvcompact.evals.runner import ArmRunner, Case, Job
from kvcompact.evals.summary import FIDELITY_KEYS, score_answer, summarize_sweep_arms
from kvcompact.evals.tasks.items import SweepItem
from kvcompact.evals.trial import TrialResult
from kvcompact.memory.policies import get_policy_identity
from kvcompact.settings import ProgressCallback
from kvcompact.storage import write_atomically

# Every arm prefills this many contexts of each length itself, for the timings. The others may share one prefill.
NUM_TIMED_CONTEXTS = 3


def run_sweep(
    runner: ArmRunner,
    arms: Sequence[Arm],
    items: Sequence[SweepItem],
    memory_settings: object,
    progress_directory: Path,
    progress: ProgressCallback,
) -> Results:
    """Run a resumable sweep. Each trial is cached in `progress_directory` under a hash of all of its inputs.

    `memory_settings` are the options that a memory policy depends on besides its arm.
    """
    cases = [Case.from_instance(runner.tokenizer, item.instance, item.length) for item in items]
    setup_key = _build_setup_key(runner)
    arm_records = {}
    arm_keys = {}
    for arm in arms:
        record, identity = runner.describe_arm(arm)
        arm_records[arm] = record | {"refused": _find_capacity_errors(runner, arm, cases)}
        memory_key = None if arm.memory == "none" else (get_policy_identity(arm.memory), memory_settings)
        arm_keys[arm] = repr((setup_key, identity, memory_key))
    capacity_errors = {arm: record["refused"] for arm, record in arm_records.items()}
    _check_lengths_supported(capacity_errors)

    jobs = []
    trial_paths = {}
    trials = {}
    item_counts: Counter[int] = Counter()
    for item, case in zip(items, cases, strict=True):
        item_counts[item.length] += 1
        pending_arms: list[Arm] = []
        job = Job([case], pending_arms, is_timed=item_counts[item.length] <= NUM_TIMED_CONTEXTS)
        jobs.append(job)
        item_key = f"{item.digest} {item.length} {job.is_timed}"
        for arm in (arm for arm in arms if item.length not in capacity_errors[arm]):
            digest = hashlib.sha256((arm_keys[arm] + item_key).encode()).hexdigest()
            trial_paths[job, arm] = progress_directory / f"{digest[:32]}.json"
            if trial := _load_trial(trial_paths[job, arm]):
                trials[job, arm] = trial
            else:
                pending_arms.append(arm)
    results: Results = {"rows": [], "contexts": [], "resumed_contexts": len(trials)}

    for job, arm, result in runner.run_jobs(jobs, False, "sweeping", progress):
        if isinstance(result, CapacityError):
            capacity_errors[arm][job.cases[0].length] = str(result)
        else:
            write_atomically(trial_paths[job, arm], json.dumps(asdict(result)).encode())
            trials[job, arm] = result
    _check_lengths_supported(capacity_errors)

    for arm in arms:
        for item, job in zip(items, jobs, strict=True):
            # A partly completed length is dropped, because its items would differ from those of the other arms.
            if item.length not in capacity_errors[arm]:
                _record_trial(results, arm, item, trials[job, arm], runner.model.get_uncompacted_bytes(job.num_tokens))
    return {"arms": summarize_sweep_arms(list(arm_records.values()), results["rows"], results["contexts"]), **results}


def _find_capacity_errors(runner: ArmRunner, arm: Arm, cases: Sequence[Case]) -> dict[int, str]:
    """Return an error message for each length in `cases` that `arm` cannot run."""
    capacity_errors: dict[int, str] = {}
    for case in cases:
        if case.length not in capacity_errors and (message := runner.find_capacity_error(arm, case)):
            capacity_errors[case.length] = message
    return capacity_errors


def _check_lengths_supported(capacity_errors: dict[Arm, dict[int, str]]) -> None:
    """Raise the last arm's CapacityError for a length that no arm can run."""
    for length, message in list(capacity_errors.values())[-1].items():
        if all(length in arm_errors for arm_errors in capacity_errors.values()):
            raise CapacityError(message)


def _build_setup_key(runner: ArmRunner) -> object:
    """Return every input of a trial other than the arm and the item, including a hash of this package's source code."""
    source_paths = sorted(Path(kvcompact.__file__).parent.rglob("*.py"))
    return (
        describe_setup(runner.model),
        runner.model.config,
        sorted(runner.model.eos_token_ids),
        runner.tokenizer.encode_question("", "?"),
        runner.tokenizer.encode_context(""),
        runner.with_fidelity,
        hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest(),
    )


def _load_trial(path: Path) -> TrialResult | None:
    """Return the cached trial, or None if the file is missing or corrupt and the trial must be run again."""
    try:
        return TrialResult(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _record_trial(results: Results, arm: Arm, item: SweepItem, trial: TrialResult, full_kv_bytes: int) -> None:
    """Append one context record, and one row per question, to `results`."""
    instance = item.instance
    examples = instance.examples
    labels = {"arm": arm.name, "length": item.length, "sample": item.sample, "task": examples[0].task}
    costs = asdict(trial)
    answers = costs.pop("answers")
    del costs["outputs"]
    size_keys = "context_tokens", "kv_slots", "kv_bytes", "host_kv_bytes"
    sizes = {key: round(fmean(answer[key] for answer in answers)) for key in size_keys}
    sizes["peak_kv_bytes"] = max(answer["peak_kv_bytes"] for answer in answers)
    results["contexts"].append(labels | sizes | {"full_kv_bytes": full_kv_bytes} | costs)
    for index, (example, answer) in enumerate(zip(examples, answers, strict=True)):
        distractors = (value for other in examples if other is not example for value in other.answers)
        has_distractor = instance.penalize_distractors and any(
            contains_answer(answer["prediction"], distractor) for distractor in distractors
        )
        position = {"depth": item.depths[index] if item.depths else None}
        if instance.is_conversation:
            position["turn"] = index + 1
        measurements = {key: answer.get(key) for key in ("prediction", *FIDELITY_KEYS)}
        row = labels | position | score_answer(example, measurements, instance.metric)
        row["question"] = example.question.strip()
        row["answer"] = ", ".join(example.answers)
        row["named_distractor"] = has_distractor
        if has_distractor:
            row |= {"correct": False, "score": 0.0}
        results["rows"].append(row)
