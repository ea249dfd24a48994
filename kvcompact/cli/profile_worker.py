"""The subprocess of `kvcompact profile`: it creates the engine for one arm and replays the transcript."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from kvcompact.api import LLM
from kvcompact.cli.factory import create_offline_memory
from kvcompact.cli.model_loading import create_engine_args, load_model
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.errors import CapacityError, CompactorError, ConfigError
from kvcompact.evals.arms import Arm
from kvcompact.evals.environment import describe_setup
from kvcompact.evals.plan import resolve_memory_budget
from kvcompact.evals.profile.conversation import ProfileTranscript
from kvcompact.evals.profile.replay import replay_transcript
from kvcompact.evals.results import Results
from kvcompact.kv_cache.page_estimator import PageEstimator
from kvcompact.models.info import ModelInfo
from kvcompact.settings import AUTO, UNCOMPACTED_KV_METHODS
from kvcompact.tokenization.chat import ChatTokenizer

# The pool size as a multiple of one turn's peak KV. The surplus is prefix cache, which under compaction also holds the
# uncompacted tails of earlier turns. `offload` takes the larger factor too, because its sketches get at most half.
UNCOMPACTED_POOL_FACTOR = 1.25
COMPACTED_POOL_FACTOR = 2.0
# The token counts of earlier turns are estimates, so the context limit has this margin.
MAX_CONTEXT_FACTOR = 1.01


def profile_arm(options: Namespace, arm: Arm, transcript: ProfileTranscript) -> Iterator[Results]:
    """Yield updates to the arm's record: its ratio and its model, then one per turn."""
    loaded_model = load_model(options)
    with closing(loaded_model[0]) as model:
        budget = None if arm.memory == "none" else resolve_memory_budget(vars(options), model.config)
        try:
            llm = _create_sized_llm(loaded_model, options, arm, transcript, budget or transcript.num_tokens)
        except CompactorError as error:
            if options.compactor or not options.has_default_kv:
                raise
            raise CapacityError(str(error)) from None  # The default arms that need no compactor still run.
        if arm.kv not in UNCOMPACTED_KV_METHODS:
            yield replace(arm, ratio=llm.engine.config.compaction.ratio).record
        yield {
            "setup": describe_setup(model),
            "budget": budget,
            "weight_bytes": model.weight_bytes,
            "itemsize": model.config.itemsize,
            "full_kv_bytes": model.get_uncompacted_bytes(transcript.num_tokens),
        }
        memory = create_offline_memory(llm, options, arm, budget) if budget else None
        llm.engine.warm_up()
        for turn in replay_transcript(llm, memory, transcript, options.reply_tokens):
            yield {"heads": turn.pop("heads"), "turn": turn}


def _create_sized_llm(
    loaded_model: tuple[ModelInfo, ChatTokenizer],
    options: Namespace,
    arm: Arm,
    transcript: ProfileTranscript,
    max_prompt_tokens: int,
) -> LLM:
    """Size the KV pools for `transcript`.

    A pool of the default size would count in full as used GPU memory, and on a CPU it would fill with cached pages.
    """
    num_tokens = max_prompt_tokens + options.reply_tokens
    default_max_context = None if arm.kv in UNCOMPACTED_KV_METHODS else int(MAX_CONTEXT_FACTOR * num_tokens)
    max_context = options.max_context or default_max_context

    def create_arm_llm(**pool_sizes: int) -> LLM:
        arm_options = Namespace(**vars(options) | {"max_context": max_context} | pool_sizes)
        return LLM.from_args(create_engine_args(arm_options, arm.kv, arm.ratio), loaded_model)

    llm = create_arm_llm()
    if options.backend != "native":
        return llm
    peak_bytes = llm.engine.estimate_peak_bytes(num_tokens, transcript.num_prefix_tokens)
    if llm.engine.config.compaction.ratio == AUTO:  # Dense text retains more slots than prose.
        peak_bytes += llm.model.get_uncompacted_bytes(num_tokens) // 3
    pool_factor = UNCOMPACTED_POOL_FACTOR if arm.kv == "none" else COMPACTED_POOL_FACTOR
    estimated_sizes = {"kv_memory": int(peak_bytes * pool_factor)}
    if llm.engine.config.offload:
        # The host pool is rounded down to whole sketch blocks.
        estimator = PageEstimator(llm.engine.config)
        num_host_pages = estimator.count_host_pages(int(UNCOMPACTED_POOL_FACTOR * num_tokens) + SKETCH_BLOCK_TOKENS)
        estimated_sizes["host_memory"] = num_host_pages * estimator.host_page_bytes
    pool_sizes = {name: size for name, size in estimated_sizes.items() if not getattr(options, name)}
    if not pool_sizes:
        return llm
    del llm
    with suppress(ConfigError):  # A size exceeds the available memory, so the default sizes apply.
        return create_arm_llm(**pool_sizes)
    return create_arm_llm()
