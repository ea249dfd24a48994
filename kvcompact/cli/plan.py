"""`kvcompact plan`."""

from argparse import Namespace
from pathlib import Path

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import print_table
from kvcompact.errors import InputError
from kvcompact.evals.archive import replace_run
from kvcompact.evals.report.blocks import format_host_suffix
from kvcompact.evals.results import Results, read_results, serialize_options, write_results
from kvcompact.settings import format_bytes


def run_command(options: Namespace) -> None:
    sweeps = [_read_sweep(path) for path in options.sweep or ()]
    import_libraries()
    from kvcompact.cli.model_loading import configure_library_logging
    from kvcompact.config.args import EngineArgs
    from kvcompact.evals.arms import Arm, build_arms
    from kvcompact.evals.plan import CapacityPlanner, estimate_training_bytes, find_sweep_accuracy

    configure_library_logging()
    planner = CapacityPlanner.from_options(vars(options), options.tokens, options.system_tokens)
    weight_bytes = planner.weight_bytes
    kv_bytes = planner.available_kv_bytes
    workspace_bytes = max(0, options.gpu_memory - weight_bytes - kv_bytes)
    training_bytes = estimate_training_bytes(planner.hf_config, planner.model_config, weight_bytes)
    EngineArgs.from_arm_options(vars(options), "none", ratio=None)  # Raises if an option is out of range.
    arms = build_arms(options.kv, options.ratio or [None], options.memory, [options.anchor[0]])
    records = [
        record | {"quality": find_sweep_accuracy(Arm.from_record(record), planner, sweeps)}
        for record in map(planner.plan_arm, arms)
    ]
    print(
        f"Of {format_bytes(options.gpu_memory)}: {format_bytes(weight_bytes)} of weights, "
        f"{format_bytes(workspace_bytes)} of workspace, and {format_bytes(kv_bytes)} for KV "
        f"in {str(planner.dtype).removeprefix('torch.')}.\n"
        f"Each conversation has a system prompt of {options.system_tokens:,} tokens and a raw window of "
        f"{planner.raw_window_size:,}; a memory policy has a budget of {planner.memory_budget:,}."
    )
    _print_arms(records, options.tokens)
    _print_host_memory(records, options)
    verdict = "fits" if training_bytes <= options.gpu_memory else "does not fit"
    print(f"`train` needs about {format_bytes(training_bytes)}, which {verdict}.")
    if options.out:
        summary = {
            "weight_bytes": weight_bytes,
            "workspace_bytes": workspace_bytes,
            "kv_bytes": kv_bytes,
            "train_bytes": training_bytes,
        }
        results = {"options": serialize_options(vars(options)), "summary": summary, "arms": records}
        with replace_run(options.out):
            print(f"Wrote {write_results(options.out, 'plan', results)}")


def _read_sweep(path: Path) -> Results:
    results = read_results(path / "results.json" if path.is_dir() else path)
    if results["command"] != "sweep":
        raise InputError(f"--sweep takes the --out of `kvcompact sweep`, but {path} is a run of {results['command']}")
    return results


def _print_arms(records: list[Results], num_tokens: int) -> None:
    header = ["Arm", "Peak KV per conversation", "Conversations that fit", "Needles found"]
    rows = [_format_row(record) for record in records]
    print_table(f"Conversations of {num_tokens:,} tokens", header, rows, num_label_columns=1)
    for record in records:
        if record["refused"]:
            print(f"{record['name']} would be refused: {record['refused']}")


def _print_host_memory(records: list[Results], options: Namespace) -> None:
    limit_text = f"of {format_bytes(options.host_memory)}" if options.host_memory else "(--host-memory sets a limit)"
    for record in records:
        if record.get("host_bytes"):
            print(
                f"{record['name']} has a raw window of {options.offload_window:,}, and its conversations take "
                f"{format_bytes(record['conversations'] * record['host_bytes'])} of host memory {limit_text}."
            )


def _format_row(record: Results) -> list[str]:
    num_conversations = record["conversations"]
    capacity_text = "" if num_conversations is None else f"{num_conversations:,}"
    if record.get("dense_conversations", num_conversations) != num_conversations:
        capacity_text += f" of prose, {record['dense_conversations']:,} of dense text"
    quality = record["quality"]
    accuracy_text = f"{quality['accuracy']:.0%} of {quality['count']}" if quality else "unmeasured"
    size_text = format_bytes(record["kv_bytes"]) + format_host_suffix(record) if record["kv_bytes"] else ""
    return [record["name"], size_text, capacity_text, accuracy_text]
