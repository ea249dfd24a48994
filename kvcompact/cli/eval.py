"""`kvcompact eval`."""

from argparse import Namespace
from functools import partial

from kvcompact.cli.libraries import import_libraries
from kvcompact.cli.terminal import show_progress
from kvcompact.evals.tasks.ruler_rows import convert_ruler_row
from kvcompact.inputs import read_examples
from kvcompact.storage import check_writable


def run_command(options: Namespace) -> None:
    examples = read_examples(options.file, partial(convert_ruler_row, options.file))
    check_writable(options.out)
    import_libraries()
    from kvcompact.cli.arm_runner import open_arm_runner
    from kvcompact.cli.reporting import save_results
    from kvcompact.evals.arms import build_arms
    from kvcompact.evals.environment import describe_setup
    from kvcompact.evals.evaluate import evaluate_examples

    arms = build_arms(options.kv, options.ratio, options.memory, options.anchor)
    with open_arm_runner(options) as runner, show_progress() as report_progress:
        results = evaluate_examples(runner, arms, examples, options.metric, report_progress)
    note = "{name}: {summary[prefill_s]:.1f} s of prefill, {summary[compact_s]:.1f} s of KV compaction."
    results["notes"] = [note.format(**record) for record in results["arms"]]
    options.metric = options.metric or results["arms"][0]["summary"]["metric"]
    if len(arms) == 1:
        results = {"arm": arms[0].record, "summary": results["arms"][0]["summary"], **results}
        for name in ("kv", "ratio", "memory", "anchor"):
            setattr(options, name, getattr(options, name)[0])
    save_results(options, describe_setup(runner.model), results)
