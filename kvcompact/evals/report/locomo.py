"""The report section for `locomo` runs."""

from collections.abc import Sequence

from kvcompact.evals.report import plots
from kvcompact.evals.report.blocks import (
    ReportBlock,
    ReportFigure,
    ReportTable,
    format_accuracy,
    format_host_suffix,
    format_optional,
    format_score_difference,
)
from kvcompact.evals.report.runs import ReportRun, compare_to_baseline
from kvcompact.evals.results import Results
from kvcompact.settings import format_bytes

PROMPT_COLUMNS = ["Memory", "Category", "Questions", "Prompt tokens", "Evidence recall"]
ANSWER_COLUMNS = ["KV size", "F1", "F1 minus raw (95% CI)", "Accuracy", "Retained (95% CI)"]
PROMPT_CAPTION = "Evidence recall is the fraction of questions whose evidence turns all appear verbatim in the prompt."
ANSWER_CAPTION = (
    "Raw is the arm `none`: the complete transcript, with the same KV method. Differences are paired. "
    "Retained is the accuracy on the questions that the raw arm answered correctly. "
    "The arm `none, reworded` changes only the instruction, so its losses are the model's own variation."
)


def build_blocks(runs: Sequence[ReportRun]) -> list[ReportBlock]:
    arms = [(run.add_label(arm["name"]), arm["summary"]) for run in runs for arm in run.results["arms"]]
    table_rows = [
        [arm_name, category, *_format_cells(category_summary)]
        for arm_name, summary in arms
        for category, category_summary in (("all", summary), *summary["categories"].items())
    ]
    answered_arms = [(index, name, summary) for index, (name, summary) in enumerate(arms) if summary["f1"] is not None]
    if not answered_arms:
        prompt_rows = [row[: len(PROMPT_COLUMNS)] for row in table_rows]
        return [ReportTable("Scores", PROMPT_COLUMNS, prompt_rows, 2, PROMPT_CAPTION)]

    has_kv_sizes = all(summary.get("kv_bytes") for _, _, summary in answered_arms)
    points = [
        plots.ScorePoint(
            index,
            name,
            summary["kv_bytes"] / plots.MIB if has_kv_sizes else summary["prompt_tokens"],
            {"accuracy": summary["f1"], "interval": summary["f1_interval"], "host_bytes": summary.get("host_bytes")},
        )
        for index, name, summary in answered_arms
    ]
    images = plots.plot_score_by_size({"": points}, plots.KV_SIZE_LABEL if has_kv_sizes else "Prompt tokens", "F1 (%)")
    answered_runs = [
        (run, {arm["name"]: arm["rows"] for arm in run.results["arms"]})
        for run in runs
        if run.results["summary"]["f1"] is not None
    ]
    return [
        ReportTable("Scores", PROMPT_COLUMNS + ANSWER_COLUMNS, table_rows, 2, f"{PROMPT_CAPTION} {ANSWER_CAPTION}"),
        *compare_to_baseline(answered_runs, "f1"),
        ReportFigure("bytes", "F1 by KV size" if has_kv_sizes else "F1 by prompt length", images),
    ]


def _format_cells(summary: Results) -> list[str]:
    return [
        str(summary["questions"]),
        f"{summary['prompt_tokens']:,.0f}",
        format_optional(summary["evidence_recall"], "{:.1%}"),
        format_optional(summary.get("kv_bytes"), format_bytes) + format_host_suffix(summary),
        format_optional(summary["f1"], "{:.3f}"),
        format_score_difference(summary.get("f1_over_raw")),
        format_optional(summary.get("right"), "{:.0%}"),
        format_optional(summary.get("retained"), format_accuracy),
    ]
