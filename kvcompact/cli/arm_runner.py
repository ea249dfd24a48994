"""Create the `ArmRunner` of `sweep` and `eval` from their options. This module imports torch."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from kvcompact.api import LLM
from kvcompact.cli.model_loading import create_llm, load_model
from kvcompact.evals.arms import Arm, get_default_budget
from kvcompact.evals.kvpress.client import KvpressClient
from kvcompact.evals.runner import ArmRunner

if TYPE_CHECKING:
    from kvcompact.memory.memory import Memory


@contextmanager
def open_arm_runner(options: Namespace) -> Iterator[ArmRunner]:
    loaded_model = load_model(options)

    def create_arm_llm(arm: Arm) -> LLM:
        return create_llm(loaded_model, options, arm.kv, arm.ratio)

    def create_memory(arm: Arm, llm: LLM, num_tokens: int) -> "Memory":
        # The import is deferred, so that arms without a memory policy run without the server's dependencies.
        from kvcompact.cli.factory import create_offline_memory

        return create_offline_memory(llm, options, arm, options.budget or get_default_budget(num_tokens))

    with closing(KvpressClient(*loaded_model, options.kvpress_python)) as kvpress:
        yield ArmRunner(loaded_model, create_arm_llm, create_memory, kvpress, options.fidelity)
