"""`kvcompact locomo`."""

import os
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import show_progress
from kvcompact.errors import CapacityError, InputError, UpstreamError
from kvcompact.evals.locomo.data import LocomoDialogue, read_dialogues
from kvcompact.evals.results import Results
from kvcompact.serving.blocking import run_with_engine_loop
from kvcompact.storage import check_writable

if TYPE_CHECKING:
    from kvcompact.cli.factory import ServingComponents
    from kvcompact.evals.locomo.runner import TranscriptFormatter


def run_command(options: Namespace) -> None:
    dialogues = read_dialogues(options.file)
    check_writable(options.out)
    import_libraries()
    from kvcompact.cli.factory import create_prompt_renderer, create_serving_components
    from kvcompact.cli.reporting import save_results
    from kvcompact.evals.environment import describe_machine, describe_setup
    from kvcompact.evals.locomo.runner import TranscriptFormatter
    from kvcompact.memory.policies import find_policy

    needs_summaries = options.chunker == "model" or any(find_policy(name).needs_model for name in options.memory)
    components = create_serving_components(options) if needs_summaries or not options.evidence_only else None
    formatter = TranscriptFormatter(create_prompt_renderer(options, components))
    if options.first_tokens:
        dialogues = [formatter.truncate_dialogue(dialogue, options.first_tokens) for dialogue in dialogues]
    dialogues = [dialogue for dialogue in dialogues if dialogue.questions]
    if not dialogues:
        raise InputError(f"{options.file} has no question whose evidence is in the evaluated text")
    evaluate_arms = partial(_evaluate_arms, options, dialogues, formatter, components)
    results = run_with_engine_loop(components.client, evaluate_arms) if components else evaluate_arms()
    llm = components.llm if components else None
    setup = describe_setup(llm.model) if llm else {"model": options.model} | describe_machine()
    save_results(options, setup, results)


def _evaluate_arms(
    options: Namespace,
    dialogues: list[LocomoDialogue],
    formatter: "TranscriptFormatter",
    components: "ServingComponents | None",
) -> Results:
    from kvcompact.cli.factory import create_memory
    from kvcompact.evals.locomo.runner import (
        BASELINE_ARM_NAMES,
        RAW_ARM_NAME,
        REWORDED_ARM_NAME,
        answer_rows,
        build_prompt_rows,
    )
    from kvcompact.memory.middleware import create_summariser
    from kvcompact.serving.remote_client import RemoteClient

    client = components.client if components else None
    judge_key = os.environ.get("KVCOMPACT_JUDGE_KEY")
    judge = RemoteClient(options.judge, None, judge_key, options.backend_timeout) if options.judge else None
    summariser = create_summariser(client) if client else None
    create_arm_memory = partial(create_memory, options, token_counter=formatter, summariser=summariser, log=False)
    baseline_names = () if options.evidence_only else BASELINE_ARM_NAMES
    rows_by_arm: dict[str, list[Results]] = {}
    notes = [f"The KV method is {components.format_kv_method()}."] if components and components.llm else []
    with show_progress() as report_progress:
        for arm_name in dict.fromkeys([*options.memory, *baseline_names]):
            if arm_name == REWORDED_ARM_NAME and RAW_ARM_NAME not in rows_by_arm:
                continue
            rows = build_prompt_rows(
                arm_name,
                dialogues,
                formatter,
                create_arm_memory,
                options.budget,
                options.budget_fraction,
                report_progress,
            )
            try:
                if client and not options.evidence_only:
                    answer_rows(arm_name, rows, client, judge, report_progress)
                rows_by_arm[arm_name] = rows
            except (CapacityError, UpstreamError) as error:
                if arm_name not in (RAW_ARM_NAME, REWORDED_ARM_NAME) or not rows_by_arm:
                    raise
                notes.append(f"The raw transcript was not answered in the arm `{arm_name}`: {error}")
    raw_rows = None if options.evidence_only else rows_by_arm.get(RAW_ARM_NAME)
    first_arm_rows = rows_by_arm[options.memory[0]]
    comparison_rows = None if options.evidence_only else first_arm_rows
    arms = [_build_arm_record(name, rows, raw_rows, comparison_rows) for name, rows in rows_by_arm.items()]
    return {"summary": arms[0]["summary"], "notes": notes, "arms": arms, "rows": first_arm_rows}


def _build_arm_record(
    name: str, rows: list[Results], raw_rows: list[Results] | None, first_arm_rows: list[Results] | None
) -> Results:
    from kvcompact.evals.locomo.runner import summarize_locomo_arm
    from kvcompact.evals.summary import compare_paired_rows

    record: Results = {
        "name": name,
        "summary": summarize_locomo_arm(rows, raw_rows),
        # Prompts are omitted, because the raw arm repeats the entire transcript for each question.
        "rows": [{key: value for key, value in row.items() if key != "prompt"} for row in rows],
    }
    if first_arm_rows is not None:
        record["f1_over_first_arm"] = compare_paired_rows(rows, first_arm_rows, "f1")
    return record
