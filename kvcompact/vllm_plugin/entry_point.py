"""The `vllm.general_plugins` entry point. Every vLLM process calls it, whether or not the plug-in is enabled."""

from typing import Any
from unittest.mock import patch

from kvcompact.vllm_plugin.options import check_vllm_config, is_plugin_enabled, require_internals


def register_plugin() -> None:
    """Wrap two methods of vLLM. Both wrappers only call the original unless `additional_config` enables the plug-in."""
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCore

    create_original_config = EngineArgs.create_engine_config
    # Under a release that lacks this method, vLLM must still start without the plug-in.
    initialize_original_caches: Any = getattr(EngineCore, "_initialize_kv_caches", None)

    def create_engine_config(engine_args: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_plugin_enabled(engine_args.additional_config):
            return create_original_config(engine_args, *args, **kwargs)
        require_internals(EngineCore, "_initialize_kv_caches")
        # Compaction frees positions, so `LayoutPlanner` checks max_model_len in place of vLLM.
        with patch.object(envs, "VLLM_ALLOW_LONG_MAX_MODEL_LEN", True):
            vllm_config = create_original_config(engine_args, *args, **kwargs)
        check_vllm_config(vllm_config)
        return vllm_config

    def initialize_kv_caches(core: Any, vllm_config: Any) -> Any:
        if not is_plugin_enabled(vllm_config.additional_config):
            return initialize_original_caches(core, vllm_config)
        from kvcompact.vllm_plugin.startup import start_plugin

        return start_plugin(vllm_config, core.model_executor, lambda: initialize_original_caches(core, vllm_config))

    EngineArgs.create_engine_config = create_engine_config
    if initialize_original_caches:
        EngineCore._initialize_kv_caches = initialize_kv_caches
