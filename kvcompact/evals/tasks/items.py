"""Builds a sweep's items deterministically from a seed."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

from kvcompact.evals.tasks import needles, retrieval, verbatim
from kvcompact.evals.tasks.base import TaskInstance, TaskSpec
from kvcompact.evals.tasks.ruler import RULER_BUILDERS
from kvcompact.evals.tasks.sources import TaskSources
from kvcompact.settings import TASK_NAMES
from kvcompact.tokenization.chat import ChatTokenizer

TASK_BUILDERS: dict[str, Callable[[TaskSpec], TaskInstance]] = {
    **dict.fromkeys(needles.NEEDLE_TEMPLATES, needles.build_similar_needles),
    "mixed": needles.build_mixed_needles,
    "unguarded": needles.build_no_entity_needles,
    "paraphrase": needles.build_paraphrase_needles,
    "rule": needles.build_rule_needles,
    "multivalue": needles.build_multi_value_needles,
    "variable": needles.build_variable_tracking,
    "kv": retrieval.build_key_value_retrieval,
    "multidoc": retrieval.build_multi_document_qa,
    "length": needles.build_length_control,
    "turns": needles.build_conversation,
    "copy": verbatim.build_copy_task,
    **RULER_BUILDERS,
}


@dataclass(frozen=True)
class SweepItem:
    length: int
    sample: int
    depths: Sequence[float]  # One for each example, or none.
    instance: TaskInstance

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.instance).encode()).hexdigest()


def build_sweep_item(
    tokenizer: ChatTokenizer,
    task: str,
    length: int,
    depths: Sequence[float],
    sources: TaskSources,
    seed: int = 0,
    sample: int = 0,
) -> SweepItem:
    """Build one item. Its random generator is independent of the sweep's other lengths and samples."""
    seed_text = f"{seed} {'any' if task == 'length' else length} {sample}"
    rng = random.Random(seed_text if task in TASK_NAMES else f"{seed_text} {task}")
    instance = TASK_BUILDERS[task](TaskSpec(tokenizer, task, length, depths, sources, rng))
    return SweepItem(length, sample, depths if instance.has_depths else (), instance)


def list_samples(tasks: Sequence[str], num_samples: int) -> list[tuple[str, int]]:
    """Return the task and the sample number of each context of one length. The contexts cycle through `tasks`.

    The tasks outside `TASK_NAMES` are numbered separately, so that their contexts do not depend on the other tasks.
    """
    return [
        (task, index if task in TASK_NAMES else index // len(tasks))
        for index, task in zip(range(num_samples), cycle(tasks))
    ]
