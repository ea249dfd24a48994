"""Parses the plug-in's options, and rejects the vLLM releases and settings that it does not support."""

import reprlib
from importlib import import_module
from operator import attrgetter
from typing import Any

from kvcompact.config.args import EngineArgs
from kvcompact.errors import ConfigError

CONFIG_KEY = "kvcompact"
SUPPORTED_RELEASES = ("0.32", "0.36")
# The scheduler allocates blocks before a span is compacted, so a method must fill its budget exactly.
SUPPORTED_METHODS = ("still", "window")
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "kv": (str,),
    "compactor": (str,),
    "ratio": (int, float),
    "window": (int,),
    "squeeze": (int, float),
    "span_size": (int,),
    "compaction_interval": (int,),
}
# The supported values of attributes of `VllmConfig`.
SUPPORTED_SETTINGS: dict[str, tuple[Any, ...]] = {
    # These features assume that a token's index is also the index of its slot.
    "speculative_config": (None,),
    "kv_transfer_config": (None,),
    "kv_events_config": (None,),
    "aux_output_config.enabled": (False,),
    "attention_config.hisparse_config": (None,),
    "parallel_config.decode_context_parallel_size": (1,),
    "parallel_config.prefill_context_parallel_size": (1,),
    "parallel_config.use_ubatching": (False,),
    # A compactor reads all layers of a span, unquantized.
    "parallel_config.pipeline_parallel_size": (1,),
    "cache_config.cache_dtype": ("auto",),
    # The start-up check runs steps on one engine core, through its own executor.
    "parallel_config.data_parallel_size": (1,),
    "parallel_config.distributed_executor_backend": ("uni", "mp"),
    # The plug-in extends the default scheduler, and ends a prefill chunk at each compaction.
    "scheduler_config.scheduler_cls": (None,),
    "scheduler_config.enable_chunked_prefill": (True,),
    # The compactor and the RoPE are those of the checkpoint's default revision, and blocks are hashed by token ids.
    "lora_config": (None,),
    "model_config.hf_overrides": (None, {}),
    "model_config.hf_config_path": (None,),
    "model_config.revision": (None, "main"),
    "model_config.runner_type": ("generate",),
    "model_config.is_multimodal_model": (False,),
    "model_config.enable_prompt_embeds": (False,),
}


def is_plugin_enabled(additional_config: Any) -> bool:
    return isinstance(additional_config, dict) and CONFIG_KEY in additional_config


def parse_options(options: Any) -> EngineArgs:
    """Parse the value of `CONFIG_KEY` in vLLM's `additional_config`."""
    if not isinstance(options, dict):
        raise ConfigError(f'additional_config.{CONFIG_KEY} must be an object such as {{"ratio": 8}}, not {options!r}')
    for name, value in options.items():
        if name not in _OPTION_TYPES:
            raise ConfigError(f"unknown option {CONFIG_KEY}.{name}: choose from {', '.join(_OPTION_TYPES)}")
        if type(value) not in _OPTION_TYPES[name]:
            expected = " or ".join(option_type.__name__ for option_type in _OPTION_TYPES[name])
            raise ConfigError(f"{CONFIG_KEY}.{name} must have the type {expected}, not the value {value!r}")
    options = {"kv": "still"} | options
    if options["kv"] not in SUPPORTED_METHODS:
        raise ConfigError(f"{CONFIG_KEY}.kv must be {' or '.join(SUPPORTED_METHODS)}, not {options['kv']!r}")
    return EngineArgs(backend="vllm", **options)


def check_vllm_config(vllm_config: Any) -> EngineArgs:
    """Return the plug-in's options, or raise `ConfigError` if it cannot run under `vllm_config`."""
    check_release(import_module("vllm").__version__)
    check_settings(vllm_config)
    return parse_options(vllm_config.additional_config[CONFIG_KEY])


def check_release(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in SUPPORTED_RELEASES:
        raise ConfigError(f"the kvcompact plug-in supports vLLM {' and '.join(SUPPORTED_RELEASES)}, not {version}")


def check_settings(vllm_config: Any) -> None:
    require_internals(vllm_config, *SUPPORTED_SETTINGS)
    for name, supported_values in SUPPORTED_SETTINGS.items():
        if (value := attrgetter(name)(vllm_config)) not in supported_values:
            expected = " or ".join(map(repr, supported_values))
            raise ConfigError(f"the kvcompact plug-in needs vLLM's {name} to be {expected}, not {reprlib.repr(value)}")


def require_internals(owner: Any, *names: str) -> None:
    """Raise `ConfigError` unless `owner`, an object of vLLM, has each of the dotted attribute `names`."""
    try:
        attrgetter(*names)(owner)
    except AttributeError as error:
        raise ConfigError(f"this build of vLLM lacks an internal that the kvcompact plug-in uses: {error}") from None
