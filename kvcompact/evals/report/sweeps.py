"""The report section for `sweep` runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from kvcompact.evals.report import plots
from kvcompact.evals.report.arm_notes import format_trained_mark
from kvcompact.evals.report.blocks import (
    FIDELITY_COLUMNS,
    FULL_CACHE_FAILURE_NOTE,
    STATISTICS_CAPTION,
    FigureImages,
    ReportBlock,
    ReportFigure,
    ReportTable,
    format_accuracy,
    format_failure_mark,
    format_fidelity_cells,
    format_host_suffix,
    format_kv_size,
    format_length,
    format_optional,
    format_percentage_points,
)
from kvcompact.evals.report.runs import ReportRun, compare_to_baseline
from kvcompact.evals.results import Results
from kvcompact.evals.summary import group_records
from kvcompact.settings import KVPRESS_PREFIX, RULER_TASK_NAMES, format_bytes

MAX_INCORRECT_ROWS = 200
DEPTH_LABEL = "Needle depth (% of the context)"
CAPACITY_ERROR_LABEL = "does not fit"
ACCURACY_COLUMNS = ["Items", "Contexts", "Score (95% CI)", "Difference (95% CI)", *FIDELITY_COLUMNS, "KV size (ratio)"]
ACCURACY_CAPTION = (
    f"Every arm answers the same items. {STATISTICS_CAPTION} The baseline is the full cache or, at a length where it "
    "did not run, the first arm that did. KV sizes count allocated pages, and the ratio is the uncompacted KV size of "
    f"the complete context divided by the arm's. {FULL_CACHE_FAILURE_NOTE}"
)
RULER_CAPTION = (
    "Scores from 0 to 100. The mean weights the tasks equally, and the share divides it by the full cache's."
)
COST_COLUMNS = ["Timed contexts", "TTFT", "Prefill / full cache's (range)", "KV compaction / prefill", "Peak KV"]
COST_CAPTION = (
    "TTFT is the median time from the start of prefill to the first token of the first answer. It includes KV "
    "compaction and the memory policy, as does the prefill time, which is compared on the same context."
)

# Returns the cells of one arm at one length, given the arm and that length's summary.
CellFormatter = Callable[[Results, Results], list[str]]


def build_blocks(runs: Sequence[ReportRun]) -> list[ReportBlock]:
    arms = [arm | {"name": run.add_label(arm["name"])} for run in runs for arm in run.results["arms"]]
    summaries = [summary for arm in arms for summary in arm["lengths"]]
    skipped_lengths = {length for arm in arms for length in _get_skipped_lengths(arm)}
    lengths = sorted({summary["length"] for summary in summaries} | skipped_lengths)
    depths, tasks, turns = (
        list(dict.fromkeys(group[key] for summary in summaries for group in summary[f"{key}s"]))
        for key in ("depth", "task", "turn")
    )
    depths.sort()
    build_table = partial(_build_table, arms, lengths, tasks)

    def build_group_table(
        title: str, key: str, values: list[Any], format_cell: Callable[[Results], str], collapsed: bool = False
    ) -> ReportTable:
        columns = [f"{value:g}%" if key == "depth" else str(value) for value in values]
        return build_table(
            title, columns, lambda _, summary: _format_groups(summary, key, values, format_cell), "", collapsed
        )

    blocks: list[ReportBlock] = [build_table("Accuracy", ACCURACY_COLUMNS, _format_accuracy_cells, ACCURACY_CAPTION)]
    if ruler_tasks := [task for task in RULER_TASK_NAMES if task in tasks]:
        columns = [*ruler_tasks, "Mean", "Share of full"]
        blocks.append(build_table("RULER", columns, partial(_format_ruler_cells, arms, ruler_tasks), RULER_CAPTION))
    blocks += compare_to_baseline([(run, group_records(run.results["rows"], "arm")) for run in runs])
    blocks.append(ReportFigure("bytes", "Accuracy and KL by device KV size", _plot_accuracy_by_size(arms, lengths)))
    if depths:
        heatmaps = _plot_heatmaps(arms, lengths, depths)
        blocks += [
            ReportFigure("heatmaps", "Accuracy by length and depth", heatmaps, FULL_CACHE_FAILURE_NOTE),
            ReportFigure("positions", "Accuracy by needle position", _plot_position_curves(arms, lengths)),
            build_group_table("Accuracy by depth", "depth", depths, format_accuracy),
        ]
    if turns:
        blocks.append(build_group_table("Accuracy by turn", "turn", turns, format_accuracy))
    if len(tasks) > 1:
        blocks.append(
            build_group_table("Accuracy by task", "task", tasks, format_accuracy, len(ruler_tasks) == len(tasks))
        )
    blocks.append(build_table("Cost per context", COST_COLUMNS, _format_cost_cells, COST_CAPTION))
    if depths:
        blocks.append(
            build_group_table("Paired differences by depth", "depth", depths, _format_paired_difference, True)
        )
    if len(tasks) > 1:
        blocks += [
            build_group_table("Paired differences by task", "task", tasks, _format_paired_difference, True),
            build_group_table("KL by task", "task", tasks, lambda group: format_fidelity_cells(group)[0], True),
        ]
    return [*blocks, _build_incorrect_answers_table(runs)]


def _get_skipped_lengths(arm: Results) -> list[int]:
    """Return the lengths that exceeded the arm's capacity. They are object keys, which JSON stores as strings."""
    return [int(length) for length in arm["refused"]]


def _iter_length_summaries(arms: Sequence[Results], length: int) -> Iterator[tuple[int, str, Results]]:
    """Yield the index, name and summary of each arm that ran at `length`."""
    for arm_index, arm in enumerate(arms):
        for summary in arm["lengths"]:
            if summary["length"] == length:
                yield arm_index, arm["name"], summary


def _build_table(
    arms: Sequence[Results],
    lengths: Sequence[int],
    tasks: Sequence[str],
    title: str,
    columns: list[str],
    format_cells: CellFormatter,
    caption: str,
    collapsed: bool = False,
) -> ReportTable:
    rows = []
    for length in lengths:
        label = format_length(length)
        for arm_index, name, summary in _iter_length_summaries(arms, length):
            arm = arms[arm_index]
            rows.append([label, name + format_trained_mark(arm, tasks), *format_cells(arm, summary)])
        skipped_cells = [CAPACITY_ERROR_LABEL, *[""] * (len(columns) - 1)]
        rows += [[label, arm["name"], *skipped_cells] for arm in arms if length in _get_skipped_lengths(arm)]
    return ReportTable(title, ["Length", "Arm", *columns], rows, 2, caption, collapsed)


def _format_groups(
    summary: Results, key: str, values: Sequence[object], format_cell: Callable[[Results], str]
) -> list[str]:
    """Return one cell for each of `values` of `key` ("depth", "task" or "turn"), empty if `summary` lacks it."""
    groups = {group[key]: group for group in summary[f"{key}s"]}
    return [format_cell(groups[value]) if value in groups else "" for value in values]


def _format_paired_difference(summary: Results) -> str:
    return format_percentage_points(summary.get("paired"))


def _format_accuracy_cells(arm: Results, summary: Results) -> list[str]:
    return [
        str(summary["count"]),
        str(summary["contexts"]),
        format_accuracy(summary),
        _format_paired_difference(summary),
        *format_fidelity_cells(summary),
        format_kv_size(summary, arm),
    ]


def _format_ruler_cells(arms: Sequence[Results], tasks: Sequence[str], arm: Results, summary: Results) -> list[str]:
    def get_scores(length_summary: Results) -> dict[str, float]:
        return {group["task"]: group["accuracy"] for group in length_summary["tasks"] if group["task"] in tasks}

    scores = get_scores(summary)
    full_cache_scores = (
        get_scores(other_summary)
        for arm_index, _, other_summary in _iter_length_summaries(arms, summary["length"])
        if arms[arm_index]["kv"] == arms[arm_index]["memory"] == "none"
    )
    full_cache_total = next((sum(other.values()) for other in full_cache_scores if other.keys() == scores.keys()), 0)
    return [
        *(f"{100 * scores[task]:.1f}" if task in scores else "" for task in tasks),
        f"{100 * fmean(scores.values()):.1f}" if scores else "",
        f"{sum(scores.values()) / full_cache_total:.0%}" if full_cache_total else "",
    ]


def _format_cost_cells(arm: Results, summary: Results) -> list[str]:
    prefill_ratio = summary["prefill_ratio"]
    return [
        str(summary["timed_contexts"]),
        f"{summary['ttft_s']:.2f} s",
        "{:.2f} ({:.2f}-{:.2f})".format(prefill_ratio, *summary["prefill_ratio_range"]) if prefill_ratio else "",
        # A press compacts during its prefill.
        "" if arm["kv"].startswith(KVPRESS_PREFIX) else f"{summary['compact_s'] / summary['prefill_s']:.2f}",
        format_bytes(summary["peak_kv_bytes"]) + format_host_suffix(summary),
    ]


def _build_incorrect_answers_table(runs: Sequence[ReportRun]) -> ReportTable:
    """List incorrect answers, subsampled at a fixed stride to at most `MAX_INCORRECT_ROWS`."""
    incorrect = [(run.add_label(row["arm"]), row) for run in runs for row in run.results["rows"] if not row["correct"]]
    stride = 1 + len(incorrect) // (MAX_INCORRECT_ROWS + 1)
    rows = [
        [name, format_length(row["length"]), row["task"], format_optional(row["depth"], "{:g}%")]
        + [row[key] for key in ("question", "answer", "prediction")]
        for name, row in incorrect[::stride]
    ]
    header = ["Arm", "Length", "Task", "Depth", "Question", "Answer", "Prediction"]
    return ReportTable(
        f"Incorrect answers ({len(rows)} of {len(incorrect)})", header, rows, len(header), collapsed=True
    )


def _plot_heatmaps(arms: Sequence[Results], lengths: Sequence[int], depths: Sequence[float]) -> FigureImages:
    width = max(4.2, 0.5 * len(depths))
    figure, subplots = plots.create_subplots(len(arms), width, 1.2 + 0.5 * len(lengths), max_columns=2)
    for arm, axes in zip(arms, subplots, strict=True):
        accuracies = np.full((len(lengths), len(depths)), np.nan)
        for summary in arm["lengths"]:
            row = lengths.index(summary["length"])
            for group in summary["depths"]:
                column = depths.index(group["depth"])
                accuracy = 100 * group["accuracy"]
                accuracies[row, column] = accuracy
                text = f"{accuracy:.0f}{format_failure_mark(group)}"
                axes.text(column, row, text, ha="center", va="center", color="white" if accuracy < 55 else "black")
        for length in _get_skipped_lengths(arm):
            axes.text((len(depths) - 1) / 2, lengths.index(length), CAPACITY_ERROR_LABEL, ha="center", va="center")
        image = axes.imshow(accuracies, vmin=0, vmax=100, cmap="viridis", aspect="auto")
        axes.set_xticks(range(len(depths)), [f"{depth:g}" for depth in depths])
        axes.set_yticks(range(len(lengths)), [format_length(length) for length in lengths])
        axes.set(title=plots.escape_label(arm["name"]), xlabel=DEPTH_LABEL, ylabel="Tokens")
    figure.colorbar(image, ax=subplots, label=plots.ACCURACY_LABEL, aspect=12 * math.ceil(len(arms) / 2))
    return plots.render_figure(figure)


def _plot_position_curves(arms: Sequence[Results], lengths: Sequence[int]) -> FigureImages:
    figure, subplots = plots.create_subplots(len(lengths), 4.2, 3.4)
    for length, axes in zip(lengths, subplots, strict=True):
        for arm_index, arm_name, summary in _iter_length_summaries(arms, length):
            if not summary["depths"]:
                continue
            # A horizontal offset per arm keeps points with equal scores from overlapping.
            offset = (arm_index - (len(arms) - 1) / 2) * min(2, 8 / len(arms))
            x_values = [group["depth"] + offset for group in summary["depths"]]
            plots.plot_error_bars(axes, x_values, summary["depths"], arm_index, arm_name)
        title = f"{format_length(length)} tokens"
        axes.set(title=title, xlabel=DEPTH_LABEL, ylabel=plots.ACCURACY_LABEL, ylim=(-4, 104))
        axes.set_xticks(range(0, 101, 25))
        axes.grid(alpha=0.3)
    return plots.render_figure(figure)


def _plot_accuracy_by_size(arms: Sequence[Results], lengths: Sequence[int]) -> FigureImages:
    points_by_title = {
        f"{format_length(length)} tokens": [
            plots.create_method_point(arms[arm_index], arms, summary)
            for arm_index, _, summary in _iter_length_summaries(arms, length)
        ]
        for length in lengths
    }
    return plots.plot_score_by_size(points_by_title)
