"""Sets the plug-in up in vLLM's engine core, after the workers have loaded the model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm.logger import init_logger

from kvcompact.compactors.base import Compactor
from kvcompact.compactors.registry import load_compactor
from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig
from kvcompact.config.model import ModelConfig
from kvcompact.engine.external.vllm.adapter import find_unsupported_reason, load_checkpoint_on_cpu
from kvcompact.engine.factory import get_method_traits
from kvcompact.errors import KvcompactError, ModelError
from kvcompact.storage import expand_home
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.vllm_plugin.layouts import LayoutPlanner
from kvcompact.vllm_plugin.options import check_vllm_config, require_internals
from kvcompact.vllm_plugin.prompt_prefix import UserHeader
from kvcompact.vllm_plugin.scheduler import create_scheduler
from kvcompact.vllm_plugin.startup_check import check_compaction
from kvcompact.vllm_plugin.worker import install_hooks

# vLLM's logging configuration applies only to loggers below "vllm".
logger = init_logger("vllm.kvcompact")


def start_plugin(vllm_config: Any, executor: Any, initialize_kv_caches: Callable[[], Any]) -> Any:
    """Return the result of `initialize_kv_caches`, and select the scheduler that the engine core creates next."""
    args = check_vllm_config(vllm_config)
    model_config, compactor = _load_compactor(args, vllm_config.model_config.model)
    user_header = _load_user_header(vllm_config.model_config.tokenizer)
    with _skip_capacity_check(vllm_config.model_config):
        kv_cache_config = initialize_kv_caches()

    max_model_len = vllm_config.model_config.max_model_len
    num_positions = min(max_model_len, model_config.max_position_embeddings)
    args = replace(args, max_context=max_model_len if max_model_len > num_positions else None)
    config = EngineConfig.from_args(args, model_config, get_method_traits(compactor, compactor.calibrated), "cpu")
    num_pool_slots = (kv_cache_config.num_blocks - 1) * vllm_config.cache_config.block_size  # One block is reserved.
    planner = LayoutPlanner(config, max_model_len, num_pool_slots)
    # A worker in this process would otherwise move the start-up check's compactor to its device.
    executor.collective_rpc(install_hooks, args=(deepcopy(compactor), num_positions))

    scheduler_config = vllm_config.scheduler_config
    base_class = scheduler_config.get_scheduler_cls()

    def create_checked_scheduler(**options: Any) -> Any:
        scheduler_config.scheduler_cls = None  # The configuration must stay picklable.
        scheduler = create_scheduler(
            base_class,
            lambda request: planner.plan_layouts(user_header.find_prefix_length(request.prompt_token_ids)),
            **options,
        )
        check_compaction(scheduler, executor, compactor)
        logger.info("kvcompact passed its start-up check, and compacts with %s: %s", args.kv, config.compaction)
        return scheduler

    scheduler_config.scheduler_cls = create_checked_scheduler
    return kv_cache_config


def _load_compactor(args: EngineArgs, model_name: str) -> tuple[ModelConfig, Compactor]:
    model = load_checkpoint_on_cpu(model_name)
    if reason := find_unsupported_reason(model):
        raise ModelError(f"cannot compact the KV of {model_name}: {reason}")
    model.backend = args.backend
    compactor = load_compactor(args.kv, model, Path(expand_home(args.compactor)) if args.compactor else None, True)
    assert compactor
    return model.config, compactor


def _load_user_header(tokenizer_name: str) -> UserHeader:
    try:
        user_header = UserHeader.from_tokenizer(ChatTokenizer.load(tokenizer_name))
    except KvcompactError:  # vLLM also loads tokenizers that transformers cannot.
        user_header = UserHeader()
    if not user_header.token_ids:
        logger.warning("kvcompact finds no user header in the chat template, so it compacts system prompts too")
    return user_header


@contextmanager
def _skip_capacity_check(vllm_model_config: Any) -> Iterator[None]:
    """vLLM requires space for `max_model_len` uncompacted tokens. `LayoutPlanner` checks the compacted size instead."""
    # The function moved to this module after vLLM 0.32.
    module = sys.modules.get("vllm.v1.core.kv_cache_planning") or sys.modules["vllm.v1.core.kv_cache_utils"]
    require_internals(module, "_check_enough_kv_cache_memory")
    check_original = module._check_enough_kv_cache_memory

    def check_one_token(*args: Any, **kwargs: Any) -> None:
        with patch.object(vllm_model_config, "max_model_len", 1):
            check_original(*args, **kwargs)

    with patch.object(module, "_check_enough_kv_cache_memory", check_one_token):
        yield
