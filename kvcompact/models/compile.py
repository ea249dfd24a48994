"""Compiles a model's decoder layers with `torch.compile`, around the attention operator."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from kvcompact.models.module_wrapper import ModuleWrapper

# Every decoder layer of every model in the process shares one code object, and so one limit on compiled graphs.
RECOMPILE_LIMIT = 256
# One graph serves every token count above 1, and is tuned for the first count that it runs with. That count is prime,
# because dimensions that are equal during tracing are assumed to stay equal.
WARM_UP_TOKEN_COUNTS = {"cpu": (67, 1), "cuda": (1021, 1)}

logger = logging.getLogger(__name__)


class CompiledLayer(ModuleWrapper):
    """Runs `original` through `compiled_forward` in inference mode, and eagerly otherwise."""

    def __init__(self, original: nn.Module, compiled_forward: Callable[..., Any]) -> None:
        super().__init__(original)
        self._compiled_forward = compiled_forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Training needs gradients, which the attention operator does not define.
        if not torch.is_inference_mode_enabled():
            return self.original(*args, **kwargs)
        # With `dynamic=True`, float attributes would become graph inputs. `specialize_float` has no public alias.
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, specialize_float=True):
            return self._compiled_forward(self.original, *args, **kwargs)


def compile_layers(
    layers: nn.ModuleList, indices: Iterable[int], run_forward: Callable[[int], object], device: torch.device
) -> bool:
    """Replace the `layers` at `indices` with CompiledLayers, and compile them by calling `run_forward(num_tokens)`.

    If compilation fails, log the cause, restore the original layers and return False.
    """
    compiled_forward = torch.compile(_call_layer, fullgraph=True, dynamic=True)
    original_layers = {index: layers[index] for index in indices}
    for index, layer in original_layers.items():
        layers[index] = CompiledLayer(layer, compiled_forward)
    try:
        with torch.inference_mode():
            for num_tokens in WARM_UP_TOKEN_COUNTS[device.type]:
                run_forward(num_tokens)
    except Exception as error:
        for index, layer in original_layers.items():
            layers[index] = layer
        cause = str(error).strip().partition("\n")[0]
        logger.warning("running decoder layers uncompiled, because torch.compile failed: %s", cause)
        return False
    return True


def _call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
