"""Reads and writes results.json, and writes CSV files. Does not import torch."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from kvcompact.errors import InputError
from kvcompact.inputs import read_json_values
from kvcompact.settings import redact_url
from kvcompact.storage import write_atomically

FORMAT_VERSION = 2
Results = dict[str, Any]


def serialize_options(options: Mapping[str, Any]) -> Results:
    """Return a command's `options` as stored in results.json, without credentials."""
    stored = {name: value for name, value in options.items() if name not in ("command", "config", "out")}
    if stored.get("backend_option"):
        stored["backend_option"] = [
            option for option in stored["backend_option"] if not option[0].endswith(("_token", "_key"))
        ]
    return stored | {name: redact_url(stored[name]) for name in ("backend", "judge") if stored.get(name)}


def write_results(output_directory: Path, command: str, results: Results) -> Path:
    path = output_directory / "results.json"
    content = {"format_version": FORMAT_VERSION, "command": command, **results}
    write_atomically(path, json.dumps(content, indent=1, default=str).encode())
    return path


def read_results(path: Path) -> Results:
    match [value for _, value in read_json_values(path)]:
        case [{"format_version": int(version), "command": str()} as results] if version <= FORMAT_VERSION:
            return _migrate_version_1(path, dict(results)) if version == 1 else dict(results)
        case [{"format_version": int(version)}] if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version}, but this release reads up to {FORMAT_VERSION}: upgrade kvcompact"
            )
    raise InputError(f"{path} is not the results.json of a kvcompact command")


def _migrate_version_1(path: Path, results: Results) -> Results:
    """Add the fields that format version 1 lacks: item ids, scores, and an `eval` run's arm and mean slot counts."""
    try:
        for arm in results.get("arms", ()):
            arm.setdefault("memory", "none")
            for row in (*arm.get("rows", ()), *results["rows"]):
                row.setdefault("score", float(row.get("correct", 0)))
                row["item"] = repr([row.get(key) for key in ("length", "sample", "conversation", "question", "answer")])
        if results["command"] == "eval":
            kv = results["options"]["kv"]
            ratio = results["options"]["ratio"]
            results["arm"] = {"name": "full cache" if kv == "none" else f"{kv} {ratio:g}x", "kv": kv, "memory": "none"}
            for task, summary in (*results["summary"]["tasks"].items(), (None, results["summary"])):
                summary["kv_slots"] = fmean(row["kv_slots"] for row in results["rows"] if task in (None, row["task"]))
            for row in results["rows"]:
                row["item"] = repr([row["context_tokens"], row["question"], row["answer"]])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is incomplete or edited ({type(error).__name__}: {error})") from None
    return results


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    content = io.StringIO()
    csv.writer(content).writerows(map(_format_csv_cell, row) for row in (header, *rows))
    write_atomically(path, content.getvalue().encode(errors="replace"))


def _format_csv_cell(value: Any) -> Any:
    """Join a list into one cell, and escape text that a spreadsheet would evaluate as a formula."""
    value = " | ".join(map(str, value)) if isinstance(value, list | tuple) else value
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
