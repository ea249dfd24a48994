"""The `plan` command: estimates GPU capacity from a model's config, using the engine's page estimator."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.compactors.registry import get_compactor_class
from kvcompact.config.args import EngineArgs
from kvcompact.config.compaction import get_default_span_size
from kvcompact.config.engine import EngineConfig, resolve_raw_window_size
from kvcompact.config.model import ModelConfig
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.engine.factory import get_method_traits
from kvcompact.engine.pool_sizes import get_default_gpu_pool_bytes, split_offload_memory
from kvcompact.errors import CapacityError, ConfigError, translate_load_errors
from kvcompact.evals.arms import Arm, get_default_budget
from kvcompact.evals.results import Results
from kvcompact.kv_cache.compaction_schedule import create_schedule
from kvcompact.kv_cache.page_estimator import PageEstimator
from kvcompact.models.hf_config import derive_model_config
from kvcompact.models.loader import get_checkpoint_dtype, load_hf_config
from kvcompact.models.weights import estimate_weight_bytes
from kvcompact.settings import AUTO, UNCOMPACTED_KV_METHODS, WORKSPACE_BYTES, get_serving_budget

# A sweep's accuracy applies to a plan only if they agree on these options. The KV options apply to compacting arms.
MODEL_OPTIONS = ("model", "quantize")
KV_OPTIONS = ("int8", "uniform", "squeeze", "compaction_interval")
RETRIEVAL_OPTIONS = ("int8", "offload_window", "fetch_threshold", "sketch_bits", "sparse_prefill")
# The number of question and answer tokens in one training step.
TRAINING_PROBE_TOKENS = 256
# The uncompacted KV that is resident during one training step, in spans.
TRAINING_RESIDENT_SPANS = 30
# The lowest compression ratio that `auto` selects, which is reached on information-dense text.
MIN_AUTO_RATIO = 3


@dataclass(frozen=True)
class CapacityPlanner:
    """Plans for `serve` on a GPU. `plan` and `profile` both report its results."""

    hf_config: Any
    model_config: ModelConfig
    dtype: torch.dtype
    weight_bytes: int
    num_tokens: int  # The length of each conversation.
    num_prefix_tokens: int
    options: Mapping[str, Any]  # The command's. Each arm overrides `kv` and `ratio`.

    @classmethod
    def from_options(cls, options: Mapping[str, Any], num_tokens: int, num_prefix_tokens: int) -> Self:
        hf_config = load_hf_config(options["model"])
        dtype = get_checkpoint_dtype(options["dtype"], hf_config)
        model_config = derive_model_config(hf_config, options["model"], dtype.itemsize, options["max_context"])
        with translate_load_errors(f"the model {options['model']}"):
            weight_bytes = estimate_weight_bytes(hf_config, dtype.itemsize, options["quantize"])
        return cls(hf_config, model_config, dtype, weight_bytes, num_tokens, num_prefix_tokens, options)

    @property
    def available_kv_bytes(self) -> int:
        return get_default_gpu_pool_bytes(self.options["gpu_memory"] - self.weight_bytes)

    @property
    def memory_budget(self) -> int:
        return resolve_memory_budget(self.options, self.model_config)

    @property
    def raw_window_size(self) -> int:
        return resolve_raw_window_size(self.options["window"], self.model_config.max_position_embeddings)

    def plan_arm(self, arm: Arm) -> Results:
        """Return the peak KV size of one conversation under `arm`, and the number of conversations that fit."""
        num_tokens = self.num_tokens if arm.memory == "none" else min(self.num_tokens, self.memory_budget)
        try:
            if arm.kv not in UNCOMPACTED_KV_METHODS:
                arm = replace(arm, ratio=self._create_config(arm, num_tokens).compaction.ratio)
            if self.num_prefix_tokens >= num_tokens and arm.memory != "none":
                raise CapacityError(f"the system prompt fills the budget of {num_tokens:,} tokens: raise --budget")
            if arm.kv == "offload" and self.model_config.num_global_heads:
                return arm.record | self._plan_offload(arm, num_tokens)
            if arm.kv not in UNCOMPACTED_KV_METHODS and self.model_config.compaction_unsupported_reason:
                raise CapacityError(self.model_config.compaction_unsupported_reason)
            kv_bytes = self._estimate_peak_bytes(arm, num_tokens)
        except (CapacityError, ConfigError) as error:
            # The uncompacted size is still reported for a conversation that exceeds the model's context length.
            is_uncompacted = arm.kv == "none" and num_tokens > self.num_prefix_tokens
            kv_bytes = self.model_config.get_uncompacted_bytes(num_tokens) if is_uncompacted else 0
            return arm.record | {
                "kv_bytes": kv_bytes or None,
                "conversations": self.available_kv_bytes // kv_bytes if kv_bytes else None,
                "refused": str(error),
            }
        dense_kv_bytes = kv_bytes
        if arm.ratio == AUTO:
            dense_kv_bytes = max(kv_bytes, self._estimate_peak_bytes(replace(arm, ratio=MIN_AUTO_RATIO), num_tokens))
        return arm.record | {
            "kv_bytes": kv_bytes,
            "conversations": self.available_kv_bytes // kv_bytes,
            "dense_conversations": self.available_kv_bytes // dense_kv_bytes,
            "refused": None,
        }

    def _plan_offload(self, arm: Arm, num_tokens: int) -> Results:
        """Count the conversations that fit in each pool, if one is prefilled at a time while the others decode."""
        config = self._create_config(arm, num_tokens)
        assert config.offload
        estimator = PageEstimator(config)
        page_bytes = self._get_page_bytes(config)
        peak_pages = decode_pages = self._estimate_peak_pages(config, num_tokens)
        if num_tokens > config.offload.max_resident_length:
            window_only = replace(config.offload, max_resident_length=0)
            decode_config = replace(config, offload=window_only, max_num_batched_tokens=1)
            decode_pages = self._estimate_peak_pages(decode_config, num_tokens)
        pools = split_offload_memory(config, self.available_kv_bytes, config.host_memory or sys.maxsize, page_bytes)
        # The host pool has the pages of one sketch block for each block of the sketch pool.
        num_conversations = min(
            pools.num_sketch_blocks // math.ceil(num_tokens / SKETCH_BLOCK_TOKENS),
            max(0, 1 + (pools.num_pages - peak_pages) // decode_pages),
        )
        return {
            "kv_bytes": (peak_pages + estimator.estimate_peak_sketch_pages(num_tokens)) * page_bytes,
            "host_bytes": estimator.count_host_pages(num_tokens) * estimator.host_page_bytes,
            "conversations": num_conversations,
            "refused": None,
        }

    def _estimate_peak_bytes(self, arm: Arm, num_tokens: int) -> int:
        config = self._create_config(arm, num_tokens)
        return self._estimate_peak_pages(config, num_tokens) * self._get_page_bytes(config)

    def _create_config(self, arm: Arm, num_tokens: int) -> EngineConfig:
        max_context = self.options["max_context"] or num_tokens
        args = EngineArgs.from_arm_options(
            self.options, arm.kv, ratio=arm.ratio, max_context=max_context, host_file=None
        )
        # No weights are loaded, so a method that supports the ratio `auto` is assumed to be calibrated for it.
        compactor_class = None if arm.kv in UNCOMPACTED_KV_METHODS else get_compactor_class(arm.kv)
        traits = get_method_traits(compactor_class, compactor_class.adaptive) if compactor_class else None
        return EngineConfig.from_args(args, self.model_config, traits, "cuda")

    def _estimate_peak_pages(self, config: EngineConfig, num_tokens: int) -> int:
        schedule = create_schedule(config.compaction, self.num_prefix_tokens)
        schedule.check_length(num_tokens)
        return PageEstimator(config).estimate_peak_pages(schedule, num_tokens)

    def _get_page_bytes(self, config: EngineConfig) -> int:
        return KVCacheTensors.get_page_bytes(self.model_config.head_dim, self.dtype, config.compacted_format)


def resolve_memory_budget(options: Mapping[str, Any], model_config: ModelConfig) -> int:
    """Return --budget, or the default that `serve` has without KV compaction."""
    max_model_len = options["max_context"] or model_config.max_position_embeddings
    return int(options["budget"] or get_serving_budget(max_model_len))


def estimate_training_bytes(hf_config: Any, model_config: ModelConfig, weight_bytes: int) -> int:
    """Estimate the memory of `train`: weights, workspace, resident KV and one step's saved activations."""
    text_config = hf_config.get_text_config()
    span_size = get_default_span_size(model_config.max_position_embeddings)
    num_active_experts = getattr(text_config, "num_experts_per_tok", None) or 1
    moe_intermediate_size = num_active_experts * (getattr(text_config, "moe_intermediate_size", None) or 0)
    # Some configs list one `intermediate_size` per layer, and some do not have the attribute.
    intermediate_size = int(np.max(getattr(text_config, "intermediate_size", None) or 4 * text_config.hidden_size))
    # The next three sizes are per token, and the first two are also per layer.
    mlp_bytes = 12 * text_config.hidden_size + 3 * model_config.itemsize * (moe_intermediate_size or intermediate_size)
    attention_bytes = 4 * model_config.num_query_heads * (6 * model_config.head_dim + 2 * span_size)
    logits_bytes = 24 * text_config.vocab_size
    bytes_per_token = text_config.num_hidden_layers * (mlp_bytes + attention_bytes) + logits_bytes
    kv_bytes = TRAINING_RESIDENT_SPANS * model_config.get_uncompacted_bytes(span_size)
    return int(weight_bytes + WORKSPACE_BYTES + kv_bytes + TRAINING_PROBE_TOKENS * bytes_per_token)


def find_sweep_accuracy(arm: Arm, planner: CapacityPlanner, sweeps: Sequence[Results]) -> Results | None:
    """Return the first accuracy in `sweeps` that was measured for `arm` at the plan's length and options."""
    summaries = (
        summary
        for sweep in sweeps
        if _has_matching_options(sweep["options"], arm, planner)
        for sweep_arm in sweep["arms"]
        if sweep_arm["name"] == arm.name
        for summary in sweep_arm["lengths"]
    )
    for summary in summaries:
        if summary["length"] == planner.num_tokens:
            return {key: summary[key] for key in ("accuracy", "interval", "count")}
    return None


def _has_matching_options(sweep_options: dict[str, Any], arm: Arm, planner: CapacityPlanner) -> bool:
    plan_options = planner.options
    has_compactor = arm.kv not in UNCOMPACTED_KV_METHODS
    option_names = MODEL_OPTIONS + KV_OPTIONS if has_compactor else MODEL_OPTIONS
    # These are compared exactly, because a value of 0 differs from the default.
    if arm.kv == "offload" and any(sweep_options.get(name) != plan_options[name] for name in RETRIEVAL_OPTIONS):
        return False
    if any((sweep_options.get(name) or None) != (plan_options[name] or None) for name in option_names):
        return False
    if sweep_options.get("backend", "native") != "native":
        return False
    if has_compactor and (sweep_options.get("compactor") or sweep_options["window"] != planner.raw_window_size):
        return False
    sweep_budget = sweep_options.get("budget") or get_default_budget(planner.num_tokens)
    return arm.memory == "none" or sweep_budget == planner.memory_budget
