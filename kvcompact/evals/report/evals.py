"""The report section for `eval` runs."""

from collections import defaultdict
from collections.abc import Sequence

from kvcompact.evals.report import plots
from kvcompact.evals.report.arm_notes import format_trained_mark
from kvcompact.evals.report.blocks import (
    FIDELITY_COLUMNS,
    FULL_CACHE_FAILURE_NOTE,
    STATISTICS_CAPTION,
    ReportBlock,
    ReportFigure,
    ReportTable,
    format_accuracy,
    format_fidelity_cells,
    format_kv_size,
    format_optional,
    format_percentage_points,
)
from kvcompact.evals.report.runs import ReportRun
from kvcompact.evals.results import Results
from kvcompact.evals.summary import FULL_CACHE_FAILURE_THRESHOLD, compare_paired_rows, group_records

HEADER = ["Task", "Arm", "Rows", "Contexts", "Score (95% CI)", "Difference (95% CI)", *FIDELITY_COLUMNS]
HEADER += ["Answer NLL", "KV slots", "KV size (ratio)"]
MISSING_NLL_NOTE = "Offloading has no answer NLL: scored tokens use exact attention, not retrieval."
# With more tasks than this, the figure shows only the total over all tasks.
MAX_PLOTTED_TASKS = 4


def build_blocks(runs: Sequence[ReportRun]) -> list[ReportBlock]:
    arms = _list_arms(runs)
    full_cache_arm = next((arm for arm in arms if arm["kv"] == arm["memory"] == "none"), None)
    baseline_arm = full_cache_arm or arms[0]
    tasks = list(dict.fromkeys(task for arm in arms for task in arm["summary"]["tasks"]))
    table_rows = []
    points_by_title: dict[str, list[plots.ScorePoint]] = defaultdict(list)
    for task in (*tasks, None):
        full_cache_summary = _get_task_summary(full_cache_arm, task) if full_cache_arm else None
        full_cache_fails = bool(full_cache_summary and full_cache_summary["accuracy"] < FULL_CACHE_FAILURE_THRESHOLD)
        for arm in arms:
            if not (summary := _get_task_summary(arm, task)):
                continue
            task_rows = [row for row in arm["rows"] if task in (None, row["task"])]
            paired = None if arm is baseline_arm else compare_paired_rows(task_rows, baseline_arm["rows"])
            table_rows.append(
                [
                    task or "all",
                    arm["name"] + format_trained_mark(arm, [task] if task else tasks),
                    str(summary["count"]),
                    str(summary["contexts"]),
                    format_accuracy(summary | {"full_cache_fails": full_cache_fails}),
                    format_percentage_points(paired),
                    *format_fidelity_cells(summary),
                    format_optional(summary.get("answer_nll"), "{:.2f}"),
                    f"{summary['kv_slots']:,.0f}",
                    format_kv_size(summary, arm),
                ]
            )
            if task is None or 1 < len(tasks) <= MAX_PLOTTED_TASKS:
                title = "all" if task is None else plots.escape_label(task)
                points_by_title[title].append(plots.create_method_point(arm, arms, summary))
    caption = (
        f"The baseline is {baseline_arm['name']}. {STATISTICS_CAPTION} The ratio is the uncompacted KV size divided by "
        f"the arm's. {FULL_CACHE_FAILURE_NOTE}"
    )
    if any("answer_nll" not in arm["summary"] for arm in arms):
        caption += f" {MISSING_NLL_NOTE}"
    return [
        ReportTable("Scores", HEADER, table_rows, 2, caption),
        ReportFigure("bytes", "Accuracy and KL by device KV size", plots.plot_score_by_size(points_by_title)),
    ]


def _list_arms(runs: Sequence[ReportRun]) -> list[Results]:
    """Return the arms of all runs, each with its `rows`. If a name occurs twice, every name gets its run's label."""
    names = [arm["name"] for run in runs for arm in run.results["arms"]]
    needs_labels = len(set(names)) < len(names)
    arms = []
    for run in runs:
        rows_by_arm = group_records(run.results["rows"], "arm")
        for arm in run.results["arms"]:
            name = run.add_label(arm["name"]) if needs_labels else arm["name"]
            arms.append(arm | {"name": name, "rows": rows_by_arm[arm["name"]]})
    return arms


def _get_task_summary(arm: Results, task: str | None) -> Results | None:
    """Return the summary of `task` in `arm`, or the overall summary if `task` is None."""
    summary: Results = arm["summary"]
    return summary if task is None else summary["tasks"].get(task)
