"""Loads a model and creates its engine from `EngineArgs`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from kvcompact.compactors.base import Compactor
from kvcompact.compactors.registry import load_compactor
from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig, MethodTraits
from kvcompact.engine.base import BaseEngine
from kvcompact.engine.external.adapter import EngineAdapter
from kvcompact.engine.external.engine import ExternalEngine
from kvcompact.engine.native import NativeEngine
from kvcompact.errors import ConfigError, ModelError, format_option
from kvcompact.kernels.cpu.capabilities import has_fast_sparse_prefill
from kvcompact.models.info import ModelInfo
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.offload.disk_cache import DiskCache, get_default_cache_directory
from kvcompact.settings import UNCOMPACTED_KV_METHODS
from kvcompact.storage import expand_home
from kvcompact.tokenization.chat import ChatTokenizer

# The module that each external engine imports, and the extra that installs it.
REQUIRED_PACKAGES = {"vllm": ("vllm", "vllm"), "llama.cpp": ("llama_cpp", "llama-cpp")}


def load_model(args: EngineArgs) -> tuple[ModelInfo, ChatTokenizer]:
    """Load the weights into `args.backend`. Several engines may share the result."""
    name = expand_home(args.model)
    if Path(name).is_file() != (args.backend == "llama.cpp"):
        expected = "a GGUF file" if args.backend == "llama.cpp" else "a hub name or a directory, not a GGUF file"
        raise ConfigError(f"{args.format_field('backend')} takes {expected}, and the model is {name}")
    model: ModelInfo
    if args.is_external:
        model = _create_adapter(name, args)
    else:
        model = TransformersModel.load(name, args.device, args.dtype, args.quantize, args.max_context)
    return model, ChatTokenizer.load(args.tokenizer or name)


def create_engine(
    args: EngineArgs,
    model: ModelInfo,
    tokenizer: ChatTokenizer | None = None,
    compactor_class: type[Compactor] | None = None,
) -> BaseEngine:
    """`compactor_class` is the class that `args.kv` names, if the caller has already imported it."""
    if args.kv not in UNCOMPACTED_KV_METHODS:
        require_compactable(model)
    compactor_path = Path(expand_home(args.compactor)) if args.compactor else None
    compactor = load_compactor(args.kv, model, compactor_path, args.is_uniform, compactor_class)
    config = create_engine_config(args, model, compactor)
    disk_cache = DiskCache(get_default_cache_directory(), args.disk_cache) if args.disk_cache else None
    if isinstance(model, EngineAdapter):
        return ExternalEngine(config, model, compactor, disk_cache)
    assert isinstance(model, TransformersModel)
    return NativeEngine(config, model, compactor, tokenizer, disk_cache)


def create_engine_config(args: EngineArgs, model: ModelInfo, compactor: Compactor | None) -> EngineConfig:
    traits = get_method_traits(compactor, compactor.calibrated) if compactor else None
    if args.kv == "offload" and args.sparse_prefill is None:
        args = replace(args, sparse_prefill=model.device.type == "cpu" and has_fast_sparse_prefill(model.dtype))
    return EngineConfig.from_args(args, model.config, traits, model.device.type)


def get_method_traits(compactor: Compactor | type[Compactor], is_calibrated: bool) -> MethodTraits:
    return MethodTraits(
        drops_old_spans=compactor.drops_old_spans,
        needs_reference_queries=compactor.wants_queries,
        supports_uniform=compactor.takes_uniform,
        supports_auto_ratio=compactor.adaptive,
        is_calibrated=is_calibrated,
        position_scale=compactor.squeeze,
        minimize_position_scale=compactor.minimize_position_scale,
    )


def require_compactable(model: ModelInfo) -> None:
    if reason := model.compaction_unsupported_reason:
        raise ModelError(f"cannot compact the KV of {model.name}: {reason}; use {format_option('kv', 'none')}")


def _create_adapter(name: str, args: EngineArgs) -> EngineAdapter:
    module_name, extra = REQUIRED_PACKAGES[args.backend]
    if find_spec(module_name) is None:
        raise ConfigError(f"{args.format_field('backend')} needs its extra: pip install 'kvcompact[{extra}]'")
    options = {
        key: expand_home(value) if str(value).startswith("~/") else value for key, value in args.backend_options.items()
    }
    if args.backend == "vllm":
        from kvcompact.engine.external.vllm.adapter import VllmAdapter

        return VllmAdapter(name, args.dtype, args.kv_memory, args.get_vllm_options() | options)
    from kvcompact.engine.external.llama_cpp.adapter import LlamaCppAdapter

    return LlamaCppAdapter(name, args.kv_memory, ({"n_gpu_layers": 0} if args.device == "cpu" else {}) | options)
