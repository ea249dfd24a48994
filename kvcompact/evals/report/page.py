"""Writes a report: a self-contained HTML page, PNG and SVG figures, CSV and LaTeX tables, and results.csv."""

import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvcompact.evals.archive import TABLES_DIRECTORY_NAME
from kvcompact.evals.report import benches, evals, locomo, profiles, sweeps
from kvcompact.evals.report.arm_notes import build_arm_notes
from kvcompact.evals.report.blocks import OFFLOAD_NOTE, ReportBlock, ReportFigure, ReportTable
from kvcompact.evals.report.latex import format_latex_table
from kvcompact.evals.report.runs import ReportRun
from kvcompact.evals.results import Results, write_csv
from kvcompact.storage import write_atomically

# Maps a command to the title of its section and the function that builds the section's blocks.
SECTION_BUILDERS: dict[str, tuple[str, Callable[[Sequence[ReportRun]], list[ReportBlock]]]] = {
    "sweep": ("Sweep", sweeps.build_blocks),
    "profile": ("Conversation profile", profiles.build_blocks),
    "bench": ("Speed and memory", benches.build_blocks),
    "eval": ("Question answering", evals.build_blocks),
    "locomo": ("LoCoMo", locomo.build_blocks),
}


@dataclass(frozen=True)
class ReportSection:
    command: str
    title: str
    runs: Sequence[ReportRun]
    blocks: Sequence[ReportBlock]

    @property
    def notes(self) -> list[str]:
        notes: list[str] = []
        for run in self.runs:
            if self.command in ("sweep", "eval"):
                notes += map(run.add_label, build_arm_notes(run.results["arms"], run.results["rows"]))
            notes += map(run.add_label, run.results.get("notes", ()))
        if any("offload" in run.kv_methods for run in self.runs):
            notes.append(OFFLOAD_NOTE)
        if len({run.results["setup"].get("device") for run in self.runs}) > 1:
            notes.append("These runs used different hardware, so their timings are not comparable.")
        return notes


def build_sections(runs: Sequence[ReportRun]) -> list[ReportSection]:
    """Return one section for each command that occurs in `runs`."""
    sections = []
    for command, (title, build_blocks) in SECTION_BUILDERS.items():
        if command_runs := [run for run in runs if run.results["command"] == command]:
            sections.append(ReportSection(command, title, command_runs, build_blocks(command_runs)))
    return sections


def write_report(output_directory: Path, sections: Sequence[ReportSection]) -> Path:
    """Write the report's files, and return the path of the HTML page."""
    environment = Environment(
        loader=PackageLoader("kvcompact.evals.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    environment.tests["table"] = lambda block: isinstance(block, ReportTable)
    html = environment.get_template("page.html").render(sections=sections)
    for section in sections:
        file_prefix = f"{section.command}-" if len(sections) > 1 else ""
        for block in section.blocks:
            if isinstance(block, ReportFigure):
                for suffix, content in block.images._asdict().items():
                    write_atomically(output_directory / f"{file_prefix}{block.file_stem}.{suffix}", content)
            else:
                file_stem = file_prefix + "-".join(re.findall(r"\w+", block.title.partition("(")[0].lower()))
                path = output_directory / TABLES_DIRECTORY_NAME / file_stem
                write_csv(path.with_suffix(".csv"), block.header, block.rows)
                write_atomically(path.with_suffix(".tex"), format_latex_table(block).encode(errors="replace"))
    rows = [row for section in sections for run in section.runs for row in _build_csv_rows(run)]
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(output_directory / "results.csv", header, ([row.get(name) for name in header] for row in rows))
    report_path = output_directory / "report.html"
    write_atomically(report_path, html.encode(errors="replace"))
    return report_path


def _build_csv_rows(run: ReportRun) -> list[Results]:
    """Return one row per answer, per turn of a profile, or per request of a benchmark."""
    results = run.results
    labels = {"run": run.label, "command": results["command"]} if run.label else {}
    if results["command"] in ("profile", "locomo"):
        return [
            labels | {"arm": arm["name"]} | row
            for arm in results["arms"]
            for row in arm.get("turns") or arm.get("rows", ())
        ]
    return [labels | row for row in results["rows"]]
