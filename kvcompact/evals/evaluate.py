"""The `eval` command: answers questions on contexts with each arm, and scores each answer."""

from collections import defaultdict
from collections.abc import Sequence

from kvcompact.errors import CapacityError
from kvcompact.evals.arms import Arm
from kvcompact.evals.results import Results
from kvcompact.evals.runner import ArmRunner, Case, Job
from kvcompact.evals.summary import TRIAL_COST_KEYS, score_answer, summarize_eval_rows
from kvcompact.evals.tasks.base import TaskInstance
from kvcompact.evals.tasks.ruler_rows import get_default_metric
from kvcompact.evals.trial import TrialResult
from kvcompact.inputs import EvalExample
from kvcompact.settings import ProgressCallback

# Contexts are accumulated until a trial has this many questions, because a larger decode batch adds little latency.
MIN_QUESTIONS_PER_TRIAL = 40


def evaluate_examples(
    runner: ArmRunner,
    arms: Sequence[Arm],
    examples: Sequence[EvalExample],
    metric: str | None,
    progress: ProgressCallback,
) -> Results:
    """Return `arms`, each with its `summary`, and `rows`: for each arm in turn, one row for each of `examples`.

    Without `metric`, each example's task determines it.
    """
    indices_by_context: dict[str, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_context[example.context].append(index)
    index_groups = list(indices_by_context.values())
    cases = [
        Case.from_instance(runner.tokenizer, TaskInstance([examples[index] for index in indices]))
        for indices in index_groups
    ]
    arm_records = []
    for arm in arms:
        arm_records.append(runner.describe_arm(arm)[0])
        for case, indices in zip(cases, index_groups, strict=True):
            if message := runner.find_capacity_error(arm, case):
                raise CapacityError(f"{arm.name} cannot run the context of row {indices[0] + 1}: {message}")

    trials: dict[Arm, list[TrialResult]] = defaultdict(list)
    for _, arm, trial in runner.run_jobs(_build_jobs(cases, arms), True, "answering", progress):
        if isinstance(trial, CapacityError):
            raise CapacityError(f"{arm.name}: {trial}")
        trials[arm].append(trial)

    model = runner.model
    metrics = [metric or get_default_metric(example.task) for example in examples]
    rows: list[Results] = []
    for arm, record in zip(arms, arm_records, strict=True):
        answers = (answer for trial in trials[arm] for answer in trial.answers)
        arm_rows: list[Results] = [{} for _ in examples]
        for case, indices in zip(cases, index_groups, strict=True):
            for index in indices:
                arm_rows[index] = score_answer(examples[index], next(answers), metrics[index]) | {
                    "arm": arm.name,
                    "full_kv_slots": model.config.get_uncompacted_slots(case.num_tokens),
                    "full_kv_bytes": model.get_uncompacted_bytes(case.num_tokens),
                }
        costs = {key: sum(getattr(trial, key) for trial in trials[arm]) for key in TRIAL_COST_KEYS}
        record["summary"] = summarize_eval_rows(arm_rows) | {"metric": ",".join(dict.fromkeys(metrics))} | costs
        rows += arm_rows
    return {"arms": arm_records, "rows": rows}


def _build_jobs(cases: Sequence[Case], arms: Sequence[Arm]) -> list[Job]:
    batches: list[list[Case]] = [[]]
    for case in cases:
        if sum(len(batched_case.questions) for batched_case in batches[-1]) >= MIN_QUESTIONS_PER_TRIAL:
            batches.append([])
        batches[-1].append(case)
    return [Job(batch, arms) for batch in batches]
