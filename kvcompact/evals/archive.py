"""Archives the previous run in an output directory before a new run is written. Does not import torch."""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from kvcompact.storage import create_archive_directory

RUN_FILE_NAMES = ("results.json", "results.csv", "report.html")
TABLES_DIRECTORY_NAME = "tables"


@contextmanager
def replace_run(output_directory: Path, *extra_file_names: str) -> Iterator[None]:
    """Archive the run in `output_directory`, and exclude other writers while the block writes the new one.

    `extra_file_names` are the files that the block writes besides `RUN_FILE_NAMES` and the report's figures and tables.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(output_directory / ".results.lock"):
        paths = [output_directory / name for name in (*RUN_FILE_NAMES, *extra_file_names)]
        if paths := [path for path in paths if path.is_file()]:
            archive_directory = create_archive_directory(paths[0])
            for path in (*_find_report_files(output_directory), *paths):
                path.rename(archive_directory / path.name)
            print(f"Moved the earlier results to {archive_directory}")
        yield


def _find_report_files(output_directory: Path) -> list[Path]:
    """Return the tables of the directory's report, and the figures that it embeds. Other images belong to the user."""
    report_path = output_directory / "report.html"
    if not report_path.is_file():
        return []
    report = report_path.read_bytes()
    paths = [path for path in output_directory.glob("*.png") if path.is_file()]
    paths = [path for path in paths if b"base64," + b64encode(path.read_bytes()) + b'"' in report]
    paths += [*(path.with_suffix(".svg") for path in paths), output_directory / TABLES_DIRECTORY_NAME]
    return [path for path in paths if path.exists()]
