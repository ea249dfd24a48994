"""`kvcompact profile`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.subprocess_runner import run_in_subprocess
from kvcompact.cli.terminal import show_progress
from kvcompact.cli.transcript import load_transcript
from kvcompact.errors import CapacityError
from kvcompact.evals.results import Results
from kvcompact.settings import DEFAULT_PROFILE_TOKENS, UNCOMPACTED_KV_METHODS
from kvcompact.storage import check_writable

if TYPE_CHECKING:
    from kvcompact.evals.arms import Arm
    from kvcompact.evals.profile.conversation import ProfileTranscript


def run_command(options: Namespace) -> None:
    messages, tools = load_transcript(options.transcript, options.record) if options.transcript else ([], [])
    check_writable(options.out)
    import_libraries()
    from kvcompact.cli.model_loading import configure_library_logging
    from kvcompact.cli.reporting import save_results
    from kvcompact.evals.arms import build_arms
    from kvcompact.evals.plan import CapacityPlanner
    from kvcompact.evals.profile.conversation import ProfileTranscript, generate_conversation
    from kvcompact.evals.profile.summary import summarize_profile_arms
    from kvcompact.serving.prompt_renderer import PromptRenderer
    from kvcompact.tokenization.chat import ChatTokenizer

    arms = build_arms(options.kv, options.ratio or [None], options.memory, options.anchor)
    if options.has_default_kv and "none" in options.memory:  # This limits the default run's duration.
        arms = [arm for arm in arms if "none" in (arm.kv, arm.memory)]
    configure_library_logging()
    renderer = PromptRenderer(ChatTokenizer.load(options.tokenizer or options.model))
    num_tokens = options.tokens or DEFAULT_PROFILE_TOKENS
    messages = messages or generate_conversation(renderer, num_tokens, options.seed, options.system_tokens or 0)
    max_tokens = options.tokens if options.transcript else None
    transcript = ProfileTranscript.from_messages(messages, tools, renderer, max_tokens)
    planner = None
    if options.backend == "native":
        planner = CapacityPlanner.from_options(vars(options), transcript.num_tokens, transcript.num_prefix_tokens)
    # Arms with KV compaction run first, so that a missing compactor fails immediately.
    execution_order = sorted(arms, key=lambda arm: arm.kv in UNCOMPACTED_KV_METHODS)
    records_by_arm = {}
    with show_progress() as report_progress:
        report_progress("profile", 0, f"{len(arms)} arms, {transcript.num_tokens:,} tokens")
        for index, arm in enumerate(execution_order):
            for record in _record_arm(options, arm, transcript):
                records_by_arm[arm] = record
                fraction = 1 if record["stopped"] else len(record["turns"]) / len(transcript.turn_token_counts)
                report_progress(
                    "profile", (index + fraction) / len(arms), f"{record['name']}, turn {len(record['turns'])}"
                )
    records = [records_by_arm[arm] for arm in arms]
    setups = [record["setup"] for record in records if record["turns"]]
    if not setups:
        raise CapacityError(records[-1]["stopped"])
    options.budget = max(record.get("budget") or 0 for record in records) or None
    results = {
        "conversation": {
            "messages": max(transcript.turn_token_counts),
            "turns": len(transcript.turn_token_counts),
            "tokens": transcript.num_tokens,
            "system_tokens": transcript.num_prefix_tokens,
        },
        "notes": _build_notes(records, options.budget),
        "arms": summarize_profile_arms(records, options.gpu_memory, planner),
    }
    save_results(options, setups[0], results)


def _record_arm(options: Namespace, arm: "Arm", transcript: "ProfileTranscript") -> Iterator[Results]:
    """Profile `arm` in a subprocess, and yield its record after each update. A stopped arm keeps its turns."""
    from kvcompact.cli.profile_worker import profile_arm

    record: Results = arm.record | {"turns": [], "heads": None, "stopped": None}
    try:
        for update in run_in_subprocess(profile_arm, options, arm, transcript):
            if turn := update.pop("turn", None):
                record["turns"].append(turn)
            record |= update
            yield record
    except CapacityError as error:
        yield record | {"stopped": str(error)}


def _build_notes(records: list[Results], budget: int | None) -> list[str]:
    notes = [
        f"{record['name']} stopped at turn {len(record['turns']) + 1}: {record['stopped']}"
        for record in records
        if record["stopped"]
    ]
    notes += [
        f"{record['name']} compacted no KV, because its prompts fit in the raw window: lower --window to compact them."
        for record in records
        if record["kv"] not in UNCOMPACTED_KV_METHODS and not (record["heads"] or record["stopped"])
    ]
    notes += [
        f"{record['name']} left every prompt unchanged, because the conversation fits the budget: lower --budget."
        for record in records
        if record["memory"] != "none"
        and not record["stopped"]
        and not any(turn["omitted_tokens"] for turn in record["turns"])
    ]
    if budget:
        notes.append(f"The memory's budget is {budget:,} tokens.")
    return notes
