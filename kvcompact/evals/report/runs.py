"""Loads the runs of a report, and compares each with the first run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvcompact.errors import InputError
from kvcompact.evals.report.blocks import ReportTable, format_percentage_points, format_score_difference
from kvcompact.evals.results import Results, read_results
from kvcompact.evals.summary import compare_paired_rows, summarize_eval_rows, summarize_sweep_arms

SUPPORTED_COMMANDS = ("sweep", "profile", "bench", "eval", "locomo")


@dataclass(frozen=True)
class ReportRun:
    results: Results
    label: str = ""  # Empty if the report has only one run.

    @property
    def kv_methods(self) -> list[str]:
        methods = self.results.get("options", {}).get("kv") or []
        return [methods] if isinstance(methods, str) else methods

    def add_label(self, text: str) -> str:
        return f"{self.label}: {text}" if self.label else text


def read_runs(paths: Sequence[Path]) -> list[ReportRun]:
    """Read each distinct run in `paths`, which are output directories or results.json files."""
    results_paths = [path / "results.json" if path.is_dir() else path for path in paths]
    results_paths = list({path.resolve(): path for path in results_paths}.values())
    labels = [path.resolve().parent.name for path in results_paths]
    if len(set(labels)) < len(labels):
        labels = [str(path).removesuffix("/results.json") for path in results_paths]
    runs = []
    for path, label in zip(results_paths, labels, strict=True):
        results = read_results(path)
        if results["command"] not in SUPPORTED_COMMANDS:
            raise InputError(f"{path} is from `{results['command']}`; expected one of {', '.join(SUPPORTED_COMMANDS)}")
        _upgrade_results(results)
        runs.append(ReportRun(results, label if len(results_paths) > 1 else ""))
    return runs


def _upgrade_results(results: Results) -> None:
    """Recompute the statistics of an earlier release's `sweep` or `eval`, which counted questions, not contexts."""
    if results["command"] not in ("sweep", "eval") or all("context_id" in row for row in results["rows"]):
        return
    rows = results["rows"]
    if results["command"] == "sweep":
        for row in rows:
            row["context_id"] = f"{row['length']}-{row['sample']}"
        results["arms"] = summarize_sweep_arms(results["arms"], rows, results["contexts"])
        return
    for row in rows:
        # Contexts of equal length are merged, which can only widen an interval.
        row |= {"arm": results["arm"]["name"], "context_id": row["context_tokens"]}
    results["arms"] = [results["arm"] | {"summary": summarize_eval_rows(rows)}]


def compare_to_baseline(
    runs: Sequence[tuple[ReportRun, dict[str, list[Results]]]], score_key: str = "score"
) -> list[ReportTable]:
    """Return a table of paired differences from the first of `runs`, or no table if there is only one run.

    Each run is accompanied by its rows, keyed by arm name. An arm's baseline is the first run's arm of the same name
    or, if there is none, that run's first arm.
    """
    baseline_run, baseline_rows_by_arm = runs[0]
    format_difference = format_percentage_points if score_key == "score" else format_score_difference
    table_rows = []
    for run, rows_by_arm in runs[1:]:
        for arm_name, rows in rows_by_arm.items():
            baseline_name = arm_name if arm_name in baseline_rows_by_arm else next(iter(baseline_rows_by_arm))
            paired = compare_paired_rows(rows, baseline_rows_by_arm[baseline_name], score_key)
            labels = [run.add_label(arm_name), baseline_run.add_label(baseline_name)]
            table_rows.append([*labels, str(paired["count"] if paired else 0), format_difference(paired)])
    header = ["Arm", "Baseline", "Common items", "Difference (95% CI)"]
    caption = (
        "Differences are paired over the items that both runs answered. "
        "Runs with different seeds or inputs have no common items."
    )
    return [ReportTable("Comparison with the first run", header, table_rows, 2, caption)] if table_rows else []
