"""Create the generation client and the memory from a command's options."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from kvcompact.api import LLM
from kvcompact.cli.model_loading import configure_library_logging, create_engine_args
from kvcompact.config.args import EngineArgs
from kvcompact.engine.factory import load_model
from kvcompact.errors import ModelError
from kvcompact.evals.arms import MAX_DEFAULT_BUDGET, Arm
from kvcompact.kernels.cpu.capabilities import supports_numba
from kvcompact.memory.context_management import ContextManagementService
from kvcompact.memory.embedding import LazyEmbedder, SentenceEncoder
from kvcompact.memory.memory import Memory, TokenCounter
from kvcompact.memory.middleware import create_summariser
from kvcompact.memory.policies import OnRequest, find_policy
from kvcompact.memory.store import ConversationStore
from kvcompact.memory.summaries import Summariser, Written
from kvcompact.messages import Json
from kvcompact.serving.blocking import run_with_engine_loop
from kvcompact.serving.local_client import LocalClient
from kvcompact.serving.prompt_renderer import PromptRenderer
from kvcompact.serving.protocol import GenerationClient
from kvcompact.serving.remote_client import RemoteClient
from kvcompact.settings import BACKEND_NAMES, DEFAULT_MODEL, format_ratio
from kvcompact.tokenization.chat import ChatTokenizer

_load_encoder = cache(SentenceEncoder)


@dataclass(frozen=True)
class ServingComponents:
    client: GenerationClient
    llm: LLM | None = None  # None if --backend is the URL of an upstream server.

    def format_kv_method(self) -> str:
        settings = self.client.get_settings()
        return f"{settings['kv']} at {format_ratio(settings['ratio'])}" if settings["ratio"] else str(settings["kv"])


def create_serving_components(
    options: Namespace, disk_cache_bytes: int | None = None, report_stage: Callable[[str], None] = lambda stage: None
) -> ServingComponents:
    if options.backend not in BACKEND_NAMES:
        api_key = os.environ.get("KVCOMPACT_BACKEND_KEY")
        model = None if options.model == DEFAULT_MODEL else options.model
        return ServingComponents(RemoteClient(options.backend, model, api_key, options.backend_timeout))
    configure_library_logging()
    args = create_engine_args(options, options.kv, options.ratio, disk_cache_bytes)
    report_stage(f"Loading {args.model}")
    loaded_model = load_model(args)
    model, _ = loaded_model
    if "prefers_offload" in options and model.device.type == "cpu" and supports_numba(model.dtype):
        args = EngineArgs.from_arm_options(vars(options), "offload", window=options.window, disk_cache=disk_cache_bytes)
    report_stage("Creating the engine")
    llm = LLM.from_args(args, loaded_model)
    report_stage("Warming up")
    llm.engine.warm_up()
    return ServingComponents(LocalClient(llm.engine, llm.template), llm)


def create_prompt_renderer(options: Namespace, components: ServingComponents | None) -> PromptRenderer:
    if components and components.llm:
        return PromptRenderer(components.llm.template)
    configure_library_logging()
    try:
        return PromptRenderer(ChatTokenizer.load(options.tokenizer or options.model))
    except ModelError as error:
        raise ModelError(f"{error}; --tokenizer names the hub model or directory to count tokens with") from None


def create_memory(
    options: Namespace,
    policy: str,
    budget: int,
    token_counter: TokenCounter,
    summariser: Summariser | None,
    log: ConversationStore | bool,
    anchor: str | None = None,
) -> Memory:
    needs_embedder = find_policy(policy).recall_share and options.embedder != "none"
    return Memory(
        budget,
        policy,
        model=token_counter,
        embedder=_load_encoder(options.embedder) if needs_embedder else None,
        chunker=options.chunker,
        summariser=summariser,
        recall_tool=getattr(options, "recall_tool", False),
        anchor=anchor or options.anchor,
        log=log,
    )


def create_context_management(
    options: Namespace, components: ServingComponents, log: ConversationStore | None
) -> tuple[ContextManagementService, PromptRenderer]:
    """Create the service for compaction items and stored responses. Each request supplies its own budget."""
    renderer = create_prompt_renderer(options, components)
    memory = Memory(
        min(components.client.get_settings().get("max_model_len", MAX_DEFAULT_BUDGET), MAX_DEFAULT_BUDGET),
        OnRequest,
        model=renderer,
        embedder=None if options.embedder == "none" else LazyEmbedder(options.embedder, _load_encoder),
        chunker=options.chunker,
        summariser=create_summariser(components.client),
        log=log or True,
    )
    return ContextManagementService(memory), renderer


def create_offline_memory(llm: LLM, options: Namespace, arm: Arm, budget: int) -> Memory:
    """Create a memory for a caller that steps the engine itself. An engine loop runs only during a summary request."""

    def generate_summary(messages: list[Json], schema: Json | None, max_tokens: int) -> Written:
        client = LocalClient(llm.engine, llm.template)
        return run_with_engine_loop(client, lambda: create_summariser(client)(messages, schema, max_tokens))

    renderer = PromptRenderer(llm.template)
    return create_memory(options, arm.memory, budget, renderer, generate_summary, log=False, anchor=arm.anchor)
