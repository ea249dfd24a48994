"""Write a command's results and HTML report, and print the report's tables."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvcompact.cli.terminal import print_table, replace_control_characters
from kvcompact.evals.archive import replace_run
from kvcompact.evals.report.blocks import ReportTable
from kvcompact.evals.report.page import ReportSection, build_sections, write_report
from kvcompact.evals.report.runs import ReportRun
from kvcompact.evals.results import Results, serialize_options, write_results


def save_results(options: Namespace, setup: Results, results: Results) -> None:
    """Write results.json first, so that a failure while rendering the report loses no results."""
    content: dict[str, Any] = {"setup": setup, "options": serialize_options(vars(options)), **results}
    with replace_run(options.out):
        results_path = write_results(options.out, options.command, content)
        report_path = render_report(options.out, build_sections([ReportRun(content | {"command": options.command})]))
    print(f"Wrote {results_path} and {report_path}")


def render_report(output_directory: Path, sections: Sequence[ReportSection]) -> Path:
    report_path = write_report(output_directory, sections)
    for section in sections:
        for block in section.blocks:
            if isinstance(block, ReportTable) and not block.collapsed:
                title = f"{section.title}: {block.title}" if len(sections) > 1 else block.title
                print_table(title, block.header, block.rows, block.num_label_columns)
        for note in section.notes:
            print(replace_control_characters(note))
    return report_path
