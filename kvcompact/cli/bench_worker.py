"""The subprocess of `kvcompact bench`: it creates the engine for one arm and runs the workloads."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing

from kvcompact.cli.model_loading import create_llm, load_model
from kvcompact.errors import CapacityError
from kvcompact.evals.arms import Arm
from kvcompact.evals.bench.engines import NativeTimedEngine, TimedEngine, VllmTimedEngine
from kvcompact.evals.bench.runner import run_workload
from kvcompact.evals.bench.workloads import PromptGenerator, Workload
from kvcompact.evals.environment import describe_setup
from kvcompact.evals.results import Results


def time_native_arm(
    options: Namespace, arm: Arm, workloads: Sequence[Workload], generator: PromptGenerator
) -> Iterator[Results]:
    """Yield updates to the arm's record: one that describes the engine, then one per round."""
    options = Namespace(**vars(options) | {"backend_option": None})  # These are for vLLM.
    llm = create_llm(load_model(options), options, arm.kv, arm.ratio)
    pool_bytes = llm.engine.get_stats().num_pages * llm.engine.page_bytes
    yield {"setup": describe_setup(llm.model), "weight_bytes": llm.model.weight_bytes, "pool_bytes": pool_bytes}
    yield from _run_workloads(NativeTimedEngine(llm.engine), options, workloads, generator)


def time_vllm_arm(
    options: Namespace, dtype: str, workloads: Sequence[Workload], generator: PromptGenerator
) -> Iterator[Results]:
    vllm_options = {"dtype": dtype, "kv_cache_memory_bytes": options.kv_memory} | dict(options.backend_option or ())
    with closing(VllmTimedEngine(options.model, options.device, vllm_options)) as engine:
        yield {"version": engine.version}
        yield from _run_workloads(engine, options, workloads, generator)


def _run_workloads(
    engine: TimedEngine, options: Namespace, workloads: Sequence[Workload], generator: PromptGenerator
) -> Iterator[Results]:
    for index, workload in enumerate(workloads):
        try:
            for fraction, record in run_workload(engine, workload, generator, options.rounds, options.device):
                yield {"workload": index, "fraction": fraction, "round": record}
        except CapacityError as error:
            if workload.sequence_tokens <= engine.max_sequence_tokens:
                raise  # A step failed, so the engine may still hold the workload's other requests.
            yield {"workload": index, "fraction": 1, "refused": str(error)}
