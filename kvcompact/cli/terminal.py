"""Terminal output: progress on standard error, and tables on standard output."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvcompact.settings import ProgressCallback

LOG_INTERVAL_SECONDS = 10


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Draw progress bars on a terminal. Otherwise log each stage's start and end, and a line per log interval."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description:11}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[message]}", markup=False),
    )
    progress_bars = progress.Progress(*columns, console=console, speed_estimate_period=600)
    task_ids: dict[str, progress.TaskID] = {}
    last_log_time = 0.0

    def report_progress(stage: str, completed_fraction: float, message: str) -> None:
        nonlocal last_log_time
        is_new_stage = stage not in task_ids
        if is_new_stage:
            task_ids[stage] = progress_bars.add_task(stage, total=1, message=message)
        progress_bars.update(task_ids[stage], completed=completed_fraction, message=message)
        interval_elapsed = time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS
        if not console.is_terminal and (is_new_stage or completed_fraction >= 1 or interval_elapsed):
            seconds_left = progress_bars.tasks[task_ids[stage]].time_remaining
            eta = f" (ETA {timedelta(seconds=seconds_left)})" if seconds_left else ""
            print(f"{stage} {completed_fraction:.0%}: {message}{eta}", file=sys.stderr, flush=True)
            last_log_time = time.monotonic()

    with progress_bars if console.is_terminal else nullcontext():
        yield report_progress


@contextmanager
def show_stages(stage: str, stream: TextIO, only_if_slow: bool = False) -> Iterator[Callable[[str], None]]:
    """Print the current stage once per log interval. Unless `only_if_slow`, also print each stage when it begins."""
    start_time = time.monotonic()
    finished = threading.Event()

    def report_stage(new_stage: str) -> None:
        nonlocal stage
        stage = new_stage
        if not only_if_slow:
            print_stage()

    def print_stage() -> None:
        print(f"[{time.monotonic() - start_time:3.0f} s] {stage}\n", end="", file=stream, flush=True)

    def repeat_stage() -> None:
        while not finished.wait(LOG_INTERVAL_SECONDS):
            print_stage()

    report_stage(stage)
    thread = threading.Thread(target=repeat_stage, name="kvcompact-progress")
    thread.start()
    try:
        yield report_stage
    finally:
        finished.set()
        thread.join()


def replace_control_characters(text: str) -> str:
    """Replace non-printable characters with spaces, so that `text` cannot send escape sequences to a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], num_label_columns: int) -> None:
    """Print a table whose first `num_label_columns` columns are left-aligned, and whose others are right-aligned."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < num_label_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
