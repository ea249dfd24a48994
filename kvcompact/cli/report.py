"""`kvcompact report`."""

from argparse import Namespace

from jinja2 import UndefinedError

from kvcompact.cli.reporting import render_report
from kvcompact.errors import ConfigError, InputError
from kvcompact.evals.archive import replace_run
from kvcompact.evals.report.page import build_sections
from kvcompact.evals.report.runs import read_runs


def run_command(options: Namespace) -> None:
    if (options.out / "results.json").exists():
        raise ConfigError(f"--out {options.out} holds a run of its own (results.json), whose report would be replaced")
    try:
        sections = build_sections(read_runs(options.runs))
        with replace_run(options.out):
            report_path = render_report(options.out, sections)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, UndefinedError) as error:
        directories = ", ".join(map(str, options.runs))
        raise InputError(
            f"the results in {directories} are incomplete or edited ({type(error).__name__}: {error})"
        ) from None
    print(f"Wrote {report_path}")
