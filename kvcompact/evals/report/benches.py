"""The report section for `bench` runs."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from kvcompact.evals.report import plots
from kvcompact.evals.report.blocks import FigureImages, ReportBlock, ReportFigure, ReportTable, format_optional
from kvcompact.evals.report.profiles import ColumnSpecs
from kvcompact.evals.report.runs import ReportRun
from kvcompact.evals.results import Results
from kvcompact.evals.summary import group_records
from kvcompact.settings import format_bytes


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1}f} ms"


def _format_speedup(speedup: Results) -> str:
    low, high = speedup["range"]
    return f"{speedup['ratio']:.2f}x" + (f" ({low:.2f}-{high:.2f})" if low < high else "")


SPEEDUP_COLUMNS: ColumnSpecs = {
    "rounds": ("Rounds", "{}"),
    "ttft_s": ("TTFT", _format_speedup),
    "itl_s": ("ITL", _format_speedup),
    "output_tokens_per_s": ("Throughput", _format_speedup),
}
SPEEDUP_CAPTION = (
    "Above 1, the arm is faster than the baseline. Each cell is the median over the rounds that both ran, with the "
    "range. The arms run one after another, so other load on the machine affects them unequally."
)
SPEED_COLUMNS: ColumnSpecs = {
    "requests": ("Requests", "{:,}"),
    "ttft_s": ("TTFT", _format_milliseconds),
    "p95_ttft_s": ("p95 TTFT", _format_milliseconds),
    "itl_s": ("ITL", _format_milliseconds),
    "max_itl_s": ("Max ITL", _format_milliseconds),
    "output_tokens_per_s": ("Tokens/s", "{:,.1f}"),
    "cached_fraction": ("Cached", "{:.0%}"),
}
SPEED_CAPTION = (
    "A single workload sends one uncached prompt at a time. A batch sends a question after each of several cached "
    "contexts at once. Agents share a cached system prompt, and send a tool result after each reply. Time to first "
    "token (TTFT) and inter-token latency (ITL) are medians over the requests. Tokens/s is the output over the whole "
    "round, including its prefill. Cached is the fraction of prompt tokens from the prefix cache."
)
MEMORY_COLUMNS: ColumnSpecs = {
    "kv_bytes": ("Device KV", format_bytes),
    "host_kv_bytes": ("Host KV", format_bytes),
    "device_bytes": ("GPU memory", format_bytes),
    "process_bytes": ("Process RSS", format_bytes),
}
MEMORY_CAPTION = (
    "KV sizes are the peak of the running requests. vLLM, which keeps a full cache, does not report them. "
    "The other sizes include the weights, and the whole KV pool whether or not it is used."
)
# Maps a key to its axis label and the factor for that label's unit.
PLOTTED_METRICS = {"ttft_s": ("TTFT (ms)", 1000), "itl_s": ("ITL (ms)", 1000), "output_tokens_per_s": ("Tokens/s", 1)}


def build_blocks(runs: Sequence[ReportRun]) -> list[ReportBlock]:
    cells = [
        summary | {"arm": run.add_label(arm["name"])}
        for run in runs
        for index in range(len(run.results["workloads"]))
        for arm in run.results["arms"]
        if (summary := arm["workloads"][index])["rounds"]
    ]
    speedups = [
        speedup | {"name": cell["name"], "arm": cell["arm"], "baseline": baseline}
        for cell in cells
        for baseline, speedup in cell["speedups"].items()
    ]
    arm_names = [run.add_label(arm["name"]) for run in runs for arm in run.results["arms"]]
    blocks: list[ReportBlock] = [
        _build_table(f"Speedup over {baseline}", group, SPEEDUP_COLUMNS, SPEEDUP_CAPTION)
        for baseline, group in sorted(group_records(speedups, "baseline").items())
    ]
    blocks += [
        ReportFigure("speed", "Speed by workload", _plot_speed(cells, arm_names)),
        _build_table("Speed", cells, SPEED_COLUMNS, SPEED_CAPTION),
        _build_table("Memory", cells, MEMORY_COLUMNS, MEMORY_CAPTION),
    ]
    agent_rows = [
        row | {"arm": run.add_label(row["arm"])}
        for run in runs
        for workload in run.results["workloads"]
        for row in run.results["rows"]
        if workload["kind"] == "agent" and row["workload"] == workload["name"]
    ]
    if agent_rows:
        images = _plot_agent_turns(agent_rows, arm_names)
        blocks.append(ReportFigure("agent", "Agents by turn", images, "Medians over the agents and rounds."))
    return blocks


def _build_table(title: str, cells: Sequence[Results], columns: ColumnSpecs, caption: str) -> ReportTable:
    columns = {key: column for key, column in columns.items() if any(cell.get(key) for cell in cells)}
    rows = [
        [cell["name"], cell["arm"], *(format_optional(cell.get(key), column[1]) for key, column in columns.items())]
        for cell in cells
    ]
    return ReportTable(title, ["Workload", "Arm", *(heading for heading, _ in columns.values())], rows, 2, caption)


def _plot_speed(cells: Sequence[Results], arm_names: list[str]) -> FigureImages:
    workload_names = list(group_records(cells, "name"))
    figure, subplots = plots.create_subplots(len(PLOTTED_METRICS), 3.3, 1.2 + 0.4 * len(workload_names))
    offsets = np.linspace(-0.15, 0.15, len(arm_names))
    for (key, (label, factor)), axes in zip(PLOTTED_METRICS.items(), subplots, strict=True):
        for arm_name, arm_cells in group_records(cells, "arm").items():
            arm_index = arm_names.index(arm_name)
            values = [factor * cell[key] for cell in arm_cells]
            positions = [workload_names.index(cell["name"]) + offsets[arm_index] for cell in arm_cells]
            axes.scatter(values, positions, label=plots.escape_label(arm_name), **plots.get_arm_style(arm_index))
        axes.set_yticks(range(len(workload_names)), workload_names if axes is subplots[0] else [])
        plots.set_log_scale(axes.xaxis)
        axes.tick_params("x", labelrotation=90)
        axes.set(xlabel=label, ylim=(len(workload_names) - 0.5, -0.5))
        axes.grid(alpha=0.3)
    return plots.render_figure(figure)


def _plot_agent_turns(rows: Sequence[Results], arm_names: list[str]) -> FigureImages:
    figure, subplots = plots.create_subplots(2, 4.6, 3.2)
    for key, axes in zip(("ttft_s", "itl_s"), subplots, strict=True):
        label, factor = PLOTTED_METRICS[key]
        for arm_name, arm_rows in group_records(rows, "arm").items():
            rows_by_turn = group_records(arm_rows, "turn")
            medians = [factor * median(row[key] for row in turn_rows) for turn_rows in rows_by_turn.values()]
            style = plots.get_arm_style(arm_names.index(arm_name))
            axes.plot(list(rows_by_turn), medians, label=plots.escape_label(arm_name), markersize=4, **style)
        axes.set(xlabel="Turn", ylabel=label, ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    return plots.render_figure(figure)
