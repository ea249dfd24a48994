"""Builds an `EngineConfig` without loading a model."""

from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig, MethodTraits
from kvcompact.config.model import ModelConfig

SPAN_METHOD = MethodTraits()
WINDOW_METHOD = MethodTraits(drops_old_spans=True)
AUTO_METHOD = MethodTraits(supports_uniform=True, supports_auto_ratio=True, is_calibrated=True)


def create_config(max_position_embeddings=1024, method=SPAN_METHOD, device_type="cpu", **options):
    """`options` are fields of `EngineArgs`. With `method=None`, the cache is uncompacted."""
    model_config = ModelConfig(2, 2, 8, max_position_embeddings, global_layers=(0,))
    return EngineConfig.from_args(EngineArgs(**options), model_config, method, device_type)
