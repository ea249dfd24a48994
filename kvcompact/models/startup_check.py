"""The start-up check: measures the structure of a decoder, and verifies that the engine reproduces its outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from kvcompact.attention.backend import AttentionSpec
from kvcompact.attention.dense import LogitParams
from kvcompact.errors import KvcompactError, ModelError, UnsupportedModelError, format_option
from kvcompact.kernels.rope import Rope
from kvcompact.models.hf_config import build_model_config, get_max_position_embeddings, read_layer_specs
from kvcompact.models.loader import is_quantized
from kvcompact.models.module_tree import find_frequency_tables, freeze_frequency_tables
from kvcompact.models.parity import check_parity
from kvcompact.models.probe import ProbeError, index_calls, measure_layer_specs, trace_hf_model
from kvcompact.models.rope_detection import POSITION_SHIFT, RopeLayout, detect_rope_layouts, get_group_rope

if TYPE_CHECKING:
    from kvcompact.models.transformers_adapter import TransformersModel

# The relative errors allowed in float32, and with 16-bit or quantized weights.
FLOAT32_TOLERANCE = 5e-3
LOW_PRECISION_TOLERANCE = 0.1
# Recurrent layers run in several steps and with another kernel than in the traced pass, so rounding errors accumulate.
LOW_PRECISION_RECURRENT_TOLERANCE = 0.5


class AttentionLayer(NamedTuple):
    logit_params: LogitParams
    rope_layout: RopeLayout | None  # None for a layer with no RoPE.


class StartupCheck:
    """The constructor measures the unmodified `module`. `verify_model` then tests the resulting adapter."""

    def __init__(self, module: Any, decoder_layers: nn.ModuleList, name: str, max_context: int | None) -> None:
        text_config = module.config.get_text_config()
        dtype = module.get_input_embeddings().weight.dtype
        self._is_float32 = dtype == torch.float32 and not is_quantized(module.config)
        self._device = module.device
        freeze_frequency_tables(module, get_max_position_embeddings(text_config, max_context))

        self._trace = trace_hf_model(module)
        if not self._trace.logits.isfinite().all():
            hint = "check its weights for NaN"
            if dtype == torch.float16:
                hint = f"pass {format_option('dtype', 'bfloat16')} or {format_option('dtype', 'float32')}"
            raise ModelError(f"cannot run {name}: transformers gives logits that are not finite in {dtype}; {hint}")
        calls = index_calls(self._trace, decoder_layers, list(read_layer_specs(text_config)))
        self._specs = measure_layer_specs(calls)
        self.config = build_model_config(self._specs, text_config, name, dtype.itemsize, max_context)

        self._shifted_trace = trace_hf_model(module, POSITION_SHIFT, self._trace)
        tolerance = FLOAT32_TOLERANCE if self._is_float32 else LOW_PRECISION_TOLERANCE
        self._rope_layouts = detect_rope_layouts(
            calls, self._shifted_trace.calls, find_frequency_tables(module), tolerance
        )
        self.attention_layers = {
            index: AttentionLayer(call.logit_params, self._rope_layouts[index]) for index, call in calls.items()
        }

        # An empty layer group takes the other group's sizes.
        global_layers = self.config.global_layers
        sliding_layers = self.config.sliding_layers
        self.global_attention_spec = self._create_attention_spec(global_layers or sliding_layers, 0)
        self.sliding_attention_spec = self._create_attention_spec(
            sliding_layers or global_layers, self.config.sliding_window
        )

    def verify_model(self, model: "TransformersModel") -> None:
        low_precision_tolerance = (
            LOW_PRECISION_RECURRENT_TOLERANCE if model.linear_attention else LOW_PRECISION_TOLERANCE
        )
        tolerance = FLOAT32_TOLERANCE if self._is_float32 else low_precision_tolerance
        check_parity(model, self._trace, self._shifted_trace, self._rope_layouts, tolerance)

    def _create_attention_spec(self, layers: tuple[int, ...], window: int) -> AttentionSpec:
        spec = self._specs[layers[0]]
        rope, nope_layers = get_group_rope(self._rope_layouts, layers)
        rope = rope or Rope(torch.zeros(spec.head_dim // 2, dtype=torch.float64, device=self._device))
        return AttentionSpec(spec.num_query_heads, spec.num_kv_heads, rope, window, nope_layers)


@contextmanager
def translate_check_errors(name: str) -> Iterator[None]:
    """Raise UnsupportedModelError if the block fails, because an unknown architecture can raise any exception."""
    try:
        yield
    except ProbeError as error:
        raise UnsupportedModelError(name, str(error)) from None
    except (KvcompactError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:300]
        raise UnsupportedModelError(name, f"its start-up check raised {type(error).__name__}: {detail}") from error
