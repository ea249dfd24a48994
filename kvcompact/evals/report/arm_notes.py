"""The caveats that a `sweep` or `eval` report states about its arms."""

from collections.abc import Sequence

from kvcompact.evals.results import Results
from kvcompact.evals.summary import group_records
from kvcompact.settings import DEFAULT_TRAINED_TASK_KINDS, GENERATION_TASK_NAMES, RULER_TASK_NAMES, TASK_NAMES

TRAINED_MARK = "‡"
_NEEDLES, _QUESTIONS, _COPYING = DEFAULT_TRAINED_TASK_KINDS
TASK_KINDS = {
    **dict.fromkeys((*TASK_NAMES, *GENERATION_TASK_NAMES, *RULER_TASK_NAMES), _NEEDLES),
    **dict.fromkeys(("multidoc", "qa_1", "qa_2"), _QUESTIONS),
    **dict.fromkeys(("variable", "vt"), "variable tracking"),
    **dict.fromkeys(("cwe", "fwe"), "aggregation"),
    "copy": _COPYING,
}


def list_trained_kinds(arm: Results) -> Sequence[str]:
    """Earlier releases did not record the kinds, and trained `still` and `latent` on the default ones."""
    kinds: Sequence[str] = DEFAULT_TRAINED_TASK_KINDS if arm["kv"] in ("still", "latent") else ()
    return list(arm.get("trained_task_kinds", kinds))


def format_trained_mark(arm: Results, tasks: Sequence[str]) -> str:
    return TRAINED_MARK if any(TASK_KINDS.get(task) in list_trained_kinds(arm) for task in tasks) else ""


def build_arm_notes(arms: Sequence[Results], rows: Sequence[Results]) -> list[str]:
    notes = []
    tasks = list(group_records(rows, "task"))
    for arm in {arm["kv"]: arm for arm in arms}.values():
        method = arm["kv"]
        kinds = list_trained_kinds(arm)
        if trained_tasks := [task for task in tasks if TASK_KINDS.get(task) in kinds]:
            notes.append(
                f"{TRAINED_MARK} {method} was trained on the kind of task of {', '.join(trained_tasks)} "
                f"({', '.join(dict.fromkeys(TASK_KINDS[task] for task in trained_tasks))}). That can raise its score, "
                "even above the full cache's, so compare its KL too."
            )
        elif kinds and not TASK_KINDS.keys() >= set(tasks):
            notes.append(f"{method} was trained on {', '.join(kinds)}, which favours it on questions of those kinds.")
        if arm.get("calculated_bytes"):
            notes.append(f"The KV size of {method} is calculated, not measured: it is simulated, and frees no memory.")
    if rows and any(row.get("kl") is None for row in rows):
        notes.append(
            "Some rows have no KL. It needs the native engine, --fidelity, and a context that the full cache can hold."
        )
    return notes
