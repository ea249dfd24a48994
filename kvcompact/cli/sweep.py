"""`kvcompact sweep`."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import show_progress
from kvcompact.errors import ConfigError
from kvcompact.evals.results import Results
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.settings import RULER_TASK_NAMES
from kvcompact.storage import lock_directory

if TYPE_CHECKING:
    from kvcompact.evals.tasks.items import SweepItem

MIN_DEFAULT_SAMPLES = 3
QA_SOURCES = {"qa_1": "SQuAD or of Lost in the Middle", "qa_2": "HotpotQA"}


def run_command(options: Namespace) -> None:
    sources = TaskSources.from_files(options.haystack, options.data or ())
    tasks, skipped_notes = _select_tasks(options.task, sources)
    import_libraries()
    from kvcompact.cli.arm_runner import open_arm_runner
    from kvcompact.cli.reporting import save_results
    from kvcompact.evals.arms import build_arms
    from kvcompact.evals.environment import describe_setup
    from kvcompact.evals.sweep import run_sweep
    from kvcompact.evals.tasks.items import build_sweep_item, list_samples

    arms = build_arms(options.kv, options.ratio, options.memory, options.anchor)
    num_samples = options.samples or len(tasks) * (options.samples_per_task or 0)
    options.samples = num_samples or max(MIN_DEFAULT_SAMPLES, len(tasks))
    progress_directory = options.out / ".progress"
    with lock_directory(progress_directory), open_arm_runner(options) as runner:
        items = [
            build_sweep_item(runner.tokenizer, task, length, options.depths, sources, options.seed, sample)
            for length in options.lengths
            for task, sample in list_samples(tasks, options.samples)
        ]
        memory_settings = options.budget, options.chunker, options.embedder
        with show_progress() as report_progress:
            results = run_sweep(runner, arms, items, memory_settings, progress_directory, report_progress)
        notes = skipped_notes + _build_notes(options, sources, items[-1], results)
        save_results(options, describe_setup(runner.model), {"notes": notes, **results})


def _select_tasks(requested_tasks: list[str], sources: TaskSources) -> tuple[list[str], list[str]]:
    """Return the tasks that have the data they need, and a note for each of the others."""
    for task_data, consumers in (
        (sources.key_value_pairs, ["kv"]),
        (sources.retrieval_examples, ["multidoc", "qa_1"]),
        (sources.squad_examples, ["qa_1"]),
        (sources.hotpot_examples, ["qa_2"]),
    ):
        if task_data and not set(consumers) & set(requested_tasks):
            raise ConfigError(
                f"--data contains items for --task {consumers[0]}, but --task is {','.join(requested_tasks)}"
            )
    skipped_tasks = [task for task in requested_tasks if task in QA_SOURCES and not sources.get_qa_examples(task)]
    notes = [f"{task} is skipped: it needs --data with a file of {QA_SOURCES[task]}." for task in skipped_tasks]
    if skipped_tasks == requested_tasks:
        raise ConfigError(" ".join(notes))
    for note in notes:
        print(note, file=sys.stderr)
    return [task for task in requested_tasks if task not in skipped_tasks], notes


def _build_notes(options: Namespace, sources: TaskSources, longest_item: "SweepItem", results: Results) -> list[str]:
    from kvcompact.evals.arms import get_default_budget
    from kvcompact.evals.report.blocks import format_length

    notes = [
        f"{arm['name']} was not run at {format_length(length)}: {reason}"
        for arm in results["arms"]
        for length, reason in arm["refused"].items()
    ]
    if options.memory != ["none"]:
        budgets = (
            f"{options.budget or get_default_budget(length):,} at {format_length(length)}" for length in options.lengths
        )
        notes.append(f"The memory's budget in tokens is {', '.join(budgets)}.")
    if sources.haystack and len(sources.haystack) < len(longest_item.instance.examples[0].context):
        notes.append(f"The haystack is shorter than {format_length(longest_item.length)} tokens, so it repeats.")
    if "multidoc" in options.task and not all(example.distractors for example in sources.retrieval_examples):
        notes.append("The distractors are other questions' passages, which are easier than Lost in the Middle's.")
    if any(task in RULER_TASK_NAMES for task in options.task):
        notes.append("These RULER tasks have its structure and scoring, but other wording, words and essays.")
    if "qa_1" in options.task and sources.retrieval_examples and not sources.squad_examples:
        notes.append("qa_1 uses the questions of Lost in the Middle, not those of SQuAD.")
    if num_resumed := results["resumed_contexts"]:
        notes.append(f"{num_resumed} of {len(results['contexts'])} contexts come from an earlier run.")
    return notes
