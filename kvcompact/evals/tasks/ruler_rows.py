"""RULER's scoring and output limits for each task, and the rows of its data files. Does not import torch."""

from pathlib import Path
from typing import Any

from kvcompact.inputs import get_string_field
from kvcompact.settings import RULER_TASK_NAMES

# The tasks of a RULER row whose file does not name one.
UNNAMED_TASK = "ruler"
UNNAMED_QA_TASK = "ruler_qa"
QA_TASKS = ("qa_1", "qa_2", UNNAMED_QA_TASK)
_MAX_NEW_TOKENS = {"vt": 30, "cwe": 120, "fwe": 50, **dict.fromkeys(QA_TASKS, 32)}


def get_default_metric(task: str) -> str:
    if task in QA_TASKS:
        return "ruler_any"
    return "ruler_all" if task in (*RULER_TASK_NAMES, UNNAMED_TASK) else "any"


def get_max_new_tokens(task: str) -> int:
    return _MAX_NEW_TOKENS.get(task, 128)


def convert_ruler_row(path: Path, record: Any) -> Any:
    """Convert a row that RULER's generator wrote to `path` into `eval`'s format. Other records are unchanged.

    The question is the last line of `input`. RULER writes each task to a directory of that name.
    """
    if not (isinstance(record, dict) and {"input", "outputs"} <= record.keys() and "context" not in record):
        return record
    context, newline, question = get_string_field(record, "input").rstrip().rpartition("\n")
    names = (name for name in (record.get("task"), path.resolve().parent.name, path.stem) if name in RULER_TASK_NAMES)
    task = next(names, UNNAMED_QA_TASK if "\nDocument 1:\n" in context else UNNAMED_TASK)
    return {
        "context": context,
        "question": newline + question,
        "answer": record["outputs"],
        "answer_prefix": get_string_field(record, "answer_prefix", "").strip(),
        "task": task,
        "max_new_tokens": get_max_new_tokens(task),
    }
