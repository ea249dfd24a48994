"""Plotting functions shared by the reports' figures."""

import io
import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from kvcompact.evals.report.blocks import FigureImages, format_host_suffix
from kvcompact.evals.results import Results
from kvcompact.settings import format_ratio

MARKERS = "osD^vPX"
MIB = 2**20
KV_SIZE_LABEL = "Device KV (MiB)"
KL_LABEL = "KL from the full cache (nats per token)"
# The KL axis is linear below this value, so that it can show the full cache's 0.
MIN_LOG_KL = 1e-4
ACCURACY_LABEL = "Accuracy (%)"


class ScorePoint(NamedTuple):
    """One arm's point in a plot of score against size. Points with the same `arm_index` form a line."""

    arm_index: int
    arm_name: str
    size: float
    summary: Results  # Has the keys "accuracy" and "interval", and optionally "kl" and the host bytes.
    annotation: str = ""


def create_subplots(count: int, width: float, height: float, max_columns: int = 3) -> tuple[Figure, list[Any]]:
    """Return a figure and a grid of `count` axes, each about `width` by `height` inches."""
    num_columns = min(count, max_columns)
    num_rows = math.ceil(count / num_columns)
    figure = Figure(figsize=(max(width * num_columns + 0.8, 6.4), height * num_rows + 0.4), layout="constrained")
    return figure, [figure.add_subplot(num_rows, num_columns, index + 1) for index in range(count)]


def get_arm_style(arm_index: int) -> dict[str, str]:
    """Return the color and marker that identify an arm in every figure."""
    return {"color": f"C{arm_index}", "marker": MARKERS[arm_index % len(MARKERS)]}


def escape_label(label: str) -> str:
    """Escape `label`: matplotlib parses text between dollar signs, and hides a label with a leading underscore."""
    return f" {label}".replace("$", r"\$")


def plot_error_bars(
    axes: Any, x_values: Iterable[float], summaries: Sequence[Results], arm_index: int, arm_name: str
) -> None:
    accuracies = 100 * np.array([summary["accuracy"] for summary in summaries])
    lows, highs = 100 * np.array([summary["interval"] for summary in summaries]).T
    errors = np.maximum(0, [accuracies - lows, highs - accuracies])
    style = get_arm_style(arm_index)
    axes.errorbar(list(x_values), accuracies, errors, elinewidth=0.7, capsize=2, label=escape_label(arm_name), **style)


def set_log_scale(axis: Any) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def create_method_point(arm: Results, arms: Sequence[Results], summary: Results) -> ScorePoint:
    """Return the point of `arm`, on one line with those of `arms` that differ from it only in their ratio."""

    def get_method_name(record: Results) -> str:
        name: str = record["name"].removesuffix(f" {format_ratio(record['ratio'])}" if record.get("ratio") else "")
        return f"{name} (calculated size)" if record.get("calculated_bytes") else name

    method_index = list(dict.fromkeys(map(get_method_name, arms))).index(get_method_name(arm))
    annotation = f" {format_ratio(arm['ratio'])}" if arm.get("ratio") else ""
    return ScorePoint(method_index, get_method_name(arm), summary["kv_bytes"] / MIB, summary, annotation)


def plot_score_by_size(
    points_by_title: dict[str, list[ScorePoint]], x_label: str = KV_SIZE_LABEL, y_label: str = ACCURACY_LABEL
) -> FigureImages:
    """Plot the score for each entry of `points_by_title`, with its KL beside it if any point has one."""
    has_kl = any(point.summary.get("kl") for points in points_by_title.values() for point in points)
    figure, subplots = create_subplots(len(points_by_title) * (1 + has_kl), 4.6, 3.6, max_columns=2 if has_kl else 3)
    remaining_axes = iter(subplots)
    for title, points in points_by_title.items():
        title_axes = [next(remaining_axes) for _ in range(1 + has_kl)]
        _plot_scores(title_axes[0], points, y_label)
        if has_kl:
            _plot_kl(title_axes[1], [point for point in points if point.summary.get("kl") is not None])
        sizes = [point.size for point in points]
        for axes in title_axes:
            set_log_scale(axes.xaxis)
            axes.set(title=title, xlabel=x_label, xlim=(min(sizes) / 1.7, max(sizes) * 1.7))
            axes.grid(alpha=0.3)
    return render_figure(figure)


def _group_lines(points: Sequence[ScorePoint]) -> list[list[ScorePoint]]:
    ordered_points = sorted(points, key=lambda point: (point.arm_index, point.size))
    return [list(line) for _, line in groupby(ordered_points, key=lambda point: point.arm_index)]


def _plot_scores(axes: Any, points: Sequence[ScorePoint], y_label: str) -> None:
    for line in _group_lines(points):
        summaries = [point.summary for point in line]
        plot_error_bars(axes, [point.size for point in line], summaries, line[0].arm_index, line[0].arm_name)
    for point in points:
        text = point.annotation + format_host_suffix(point.summary)
        axes.annotate(text, (point.size, 100 * point.summary["accuracy"]), fontsize="small", va="bottom")
    max_score = max(point.summary["interval"][1] for point in points)
    axes.set(ylabel=y_label, ylim=(-2, 1.06 * min(100, 125 * max_score) + 1))


def _plot_kl(axes: Any, points: Sequence[ScorePoint]) -> None:
    for line in _group_lines(points):
        axes.plot(
            [point.size for point in line], [point.summary["kl"] for point in line], **get_arm_style(line[0].arm_index)
        )
    axes.set_yscale("symlog", linthresh=MIN_LOG_KL, linscale=0.5)
    max_kl = max((point.summary["kl"] for point in points), default=0)
    axes.set(ylabel=KL_LABEL, ylim=(-MIN_LOG_KL / 3, 3 * max(max_kl, MIN_LOG_KL)))


def render_figure(figure: Figure) -> FigureImages:
    """Render `figure` with one legend for all of its subplots."""
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        max_columns = int(figure.get_figwidth() * 11 / (max(map(len, handles)) + 7))
        num_columns = max(1, min(len(handles), max_columns))
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=num_columns, frameon=False)
        figure.set_figheight(figure.get_figheight() + 0.22 * (len(handles) // num_columns))
    png = io.BytesIO()
    svg = io.BytesIO()
    # A fixed salt makes the ids in the SVG reproducible.
    with warnings.catch_warnings(), rc_context({"svg.hashsalt": "kvcompact"}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
        figure.set_layout_engine(None)  # The layout is already computed.
        figure.savefig(svg, format="svg", metadata={"Creator": None, "Date": None})
    return FigureImages(png.getvalue(), svg.getvalue())
