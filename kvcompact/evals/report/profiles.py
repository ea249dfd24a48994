"""The report section for `profile` runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kvcompact.evals.report import plots
from kvcompact.evals.report.blocks import (
    FigureImages,
    ReportBlock,
    ReportFigure,
    ReportTable,
    ValueFormat,
    format_optional,
)
from kvcompact.evals.report.runs import ReportRun
from kvcompact.evals.results import Results
from kvcompact.settings import format_bytes

# Maps a key in results.json to its column's heading and format.
ColumnSpecs = dict[str, tuple[str, ValueFormat]]

SECONDS_FORMAT = "{:.2f} s"
MEMORY_COLUMNS: ColumnSpecs = {
    "turns": ("Turns", "{:,}"),
    "tokens": ("Tokens", "{:,}"),
    "kv_bytes": ("Final KV", format_bytes),
    "peak_kv_bytes": ("Peak KV", format_bytes),
    "process_bytes": ("Process RSS", format_bytes),
}
GPU_MEMORY_COLUMNS: ColumnSpecs = {"device_bytes": ("GPU memory", format_bytes)}
HOST_MEMORY_COLUMNS: ColumnSpecs = {"host_bytes": ("Final host KV", format_bytes)}
MEMORY_CAPTION = (
    "KV sizes count the pages allocated to this conversation. Each arm runs in a separate process, whose memory "
    "includes the weights and the prefix cache."
)
SPEED_COLUMNS: ColumnSpecs = {
    "median_ttft_s": ("Median TTFT", SECONDS_FORMAT),
    "worst_ttft_s": ("Max TTFT", SECONDS_FORMAT),
    "ttft_at_8k_s": ("TTFT at 8k", SECONDS_FORMAT),
    "ttft_at_end_s": ("Final TTFT", SECONDS_FORMAT),
    "decode_tokens_per_s": ("Decode tokens/s", "{:.1f}"),
}
SPEED_CAPTION = (
    "Time to first token (TTFT) includes the memory policy and KV compaction. TTFT at 8k tokens and final TTFT are "
    "means over the nearest 10% of the turns. Decode throughput is the median over the last 10%."
)
COST_COLUMNS: ColumnSpecs = {
    "compact_s": ("KV compaction", SECONDS_FORMAT),
    "memory_s": ("Memory policy", SECONDS_FORMAT),
    "prefilled_tokens": ("Tokens prefilled", "{:,}"),
    "full_prefilled_tokens": ("Cached full prompt", "{:,}"),
    "spent_tokens": ("Tokens spent", "{:,}"),
    "break_even_turn": ("Token break-even turn", "{}"),
    "faster_from_turn": ("TTFT break-even turn", "{}"),
}
COST_CAPTION = (
    "Tokens prefilled are those that do not extend the previous prompt and its reply; the next column counts them for "
    "the uncompacted conversation. From the token break-even turn onwards, the difference exceeds the model tokens "
    "spent on compaction. From the TTFT break-even turn onwards, cumulative TTFT since the first compaction is below "
    "the full cache's by more than the timing noise. An empty break-even cell means that no saving was shown."
)
EARLIER_RELEASE_CAPTION = (
    " An arm without prefill counts was recorded by an earlier release. Its break-even turns compare prompt lengths "
    "and raw timings, and its projected capacity uses the measured dtype, so they may overstate a saving."
)
PROJECTION_COLUMNS: ColumnSpecs = {
    "full_kv_bytes": ("Uncompacted KV", format_bytes),
    "kv_saving": ("Compression ratio", "{:.1f}x"),
    "memory_bytes": ("GPU memory", format_bytes),
    "gpu_kv_bytes": ("Peak KV on the GPU", format_bytes),
    "conversations_that_fit": ("Concurrent conversations", "{:,}"),
}
HOST_PROJECTION_COLUMNS: ColumnSpecs = {"total_host_bytes": ("Their host KV", format_bytes)}
PROJECTION_CAPTION = (
    "These values are computed, not measured. The uncompacted KV size and the ratio are in the measured dtype. "
    "The other columns are what the plan command reports for this conversation's length and system prompt, on a GPU "
    "and in the checkpoint's dtype. Each conversation is at its peak KV size, except with offloading, where one is "
    "prefilled while the others decode."
)


def build_blocks(runs: Sequence[ReportRun]) -> list[ReportBlock]:
    arms = [arm | {"name": run.add_label(arm["name"])} for run in runs for arm in run.results["arms"]]
    memory_columns = dict(MEMORY_COLUMNS)
    projection_columns = dict(PROJECTION_COLUMNS)
    if _has_measurement(arms, "host_bytes"):
        memory_columns |= HOST_MEMORY_COLUMNS
        projection_columns |= HOST_PROJECTION_COLUMNS
    if _has_measurement(arms, "device_bytes"):
        memory_columns |= GPU_MEMORY_COLUMNS
    speed_columns = {key: spec for key, spec in SPEED_COLUMNS.items() if _has_measurement(arms, key)}
    cost_caption = COST_CAPTION
    if any(arm["measured"] and "prefilled_tokens" not in arm["measured"] for arm in arms):
        cost_caption += EARLIER_RELEASE_CAPTION
    blocks: list[ReportBlock] = [
        _build_table("Measured memory", arms, "measured", memory_columns, MEMORY_CAPTION),
        ReportFigure(
            "memory", "Memory by turn", _plot_memory(arms), "The dashed line is projected; the others are measured."
        ),
        _build_table("Measured speed", arms, "measured", speed_columns, SPEED_CAPTION),
        ReportFigure("ttft", "Speed by turn", _plot_speed(arms)),
        _build_table("Measured compaction cost", arms, "measured", COST_COLUMNS, cost_caption),
        _build_table("Projected capacity", arms, "projected", projection_columns, PROJECTION_CAPTION),
    ]
    if compacted_arms := [arm for arm in arms if arm["heads"]]:
        images = _plot_head_slots(compacted_arms)
        blocks.append(
            ReportFigure("heads", "Retained KV slots by layer and head", images, "Measured at the last turn.")
        )
    return blocks


def _build_table(
    title: str, arms: Sequence[Results], summary_key: str, columns: ColumnSpecs, caption: str
) -> ReportTable:
    rows = []
    for arm in arms:
        label = f"{arm['name']} (stopped)" if arm["stopped"] else arm["name"]
        summary = arm[summary_key]
        cells = [format_optional(summary.get(key), value_format) for key, (_, value_format) in columns.items()]
        rows.append([label, *cells])
    return ReportTable(title, ["Arm", *(heading for heading, _ in columns.values())], rows, 1, caption)


def _has_measurement(arms: Sequence[Results], key: str) -> bool:
    return any(arm["measured"].get(key) for arm in arms)


def _plot_by_turn(arms: Sequence[Results], y_labels: dict[str, str], unit: int = 1) -> tuple[Figure, list[Any]]:
    """Create one subplot for each turn key in `y_labels`, with the values divided by `unit`."""
    if len(y_labels) == 3:
        figure, subplots = plots.create_subplots(3, 3.2, 3.2)
    else:
        figure, subplots = plots.create_subplots(len(y_labels), 4.6, 3.4, max_columns=2)
    for (key, y_label), axes in zip(y_labels.items(), subplots, strict=True):
        for arm_index, arm in enumerate(arms):
            if points := [(turn["turn"], turn[key] / unit) for turn in arm["turns"] if turn.get(key)]:
                axes.plot(
                    *zip(*points, strict=True),
                    label=plots.escape_label(arm["name"]),
                    markevery=1 + len(points) // 12,
                    markersize=4,
                    linewidth=1,
                    **plots.get_arm_style(arm_index),
                )
        axes.set(xlabel="Turn", ylabel=y_label)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    return figure, subplots


def _plot_memory(arms: Sequence[Results]) -> FigureImages:
    y_labels = {"kv_bytes": plots.KV_SIZE_LABEL, "peak_kv_bytes": "Peak KV (MiB)", "process_bytes": "Process RSS (MiB)"}
    if _has_measurement(arms, "host_bytes"):
        y_labels["host_bytes"] = "Host KV (MiB)"
    if _has_measurement(arms, "device_bytes"):
        y_labels["device_bytes"] = "GPU memory (MiB)"
    figure, subplots = _plot_by_turn(arms, y_labels, plots.MIB)
    turns = max((arm["turns"] for arm in arms), key=len)
    uncompacted_sizes = [turn["projected_full_kv_bytes"] / plots.MIB for turn in turns]
    for axes in subplots[:2]:
        axes.plot(range(1, len(turns) + 1), uncompacted_sizes, "--", color="grey", label="uncompacted, projected")
        plots.set_log_scale(axes.yaxis)
    for axes in subplots[2:]:
        axes.set_ylim(bottom=0)
    return plots.render_figure(figure)


def _plot_speed(arms: Sequence[Results]) -> FigureImages:
    figure, subplots = _plot_by_turn(arms, {"ttft_s": "TTFT (s)", "decode_tokens_per_s": "Decode tokens/s"})
    for axes in subplots:
        axes.set_ylim(bottom=0)
    return plots.render_figure(figure)


def _plot_head_slots(arms: Sequence[Results]) -> FigureImages:
    max_kv_heads = max(len(arm["heads"]["slots"][0]) for arm in arms)
    figure, subplots = plots.create_subplots(len(arms), 8.4, 1.2 + min(0.25 * max_kv_heads, 4), max_columns=1)
    for arm, axes in zip(arms, subplots, strict=True):
        layers = arm["heads"]["layers"]
        num_compacted_tokens = arm["heads"]["compacted_tokens"]
        percentages = 100 * np.array(arm["heads"]["slots"]).T / num_compacted_tokens
        image = axes.imshow(np.maximum(percentages, 0.1), norm="log", vmin=0.1, vmax=100, cmap="magma", aspect="auto")
        tick_step = 1 + len(layers) // 20
        axes.set_xticks(range(0, len(layers), tick_step), layers[::tick_step])
        axes.set_yticks(range(0, len(percentages), 1 + len(percentages) // 10))
        title = f"{plots.escape_label(arm['name'])}, {num_compacted_tokens:,} tokens compacted"
        axes.set(title=title, xlabel="Layer", ylabel="KV head")
    figure.colorbar(image, ax=subplots, label="Retained slots (%)", format="{x:g}", aspect=10 * len(arms))
    return plots.render_figure(figure)
