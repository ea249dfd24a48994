"""Measures the memory of a loaded model's weights, and estimates it from a config."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from kvcompact.errors import ConfigError, ModelError, format_option
from kvcompact.models.module_tree import find_decoder_layers, remove_multimodal_encoders
from kvcompact.settings import format_bytes

# The bits per weight, scales included, by the value of `quantize` or by a checkpoint's quant_method.
BITS_PER_WEIGHT = {"4bit": 4.13, "8bit": 8.05, "mxfp4": 4.25, "nvfp4": 4.5, "fp8": 8.05, "fbgemm_fp8": 8.05}
# The overhead of a format that declares its bit width: a 16-bit scale and a zero point per 128 weights.
SCALE_BITS = 0.16
# The overhead of 4-bit bitsandbytes weights without double quantization.
FLOAT32_SCALE_BITS = 0.37
# The limit in bytes per weight of a quantized model's layers: the midpoint of 8 and 16 bits.
MAX_QUANTIZED_ITEMSIZE = 1.5


class WeightCounts(NamedTuple):
    linear: int  # In the linear layers of the decoder layers.
    expert: int
    other: int


def measure_weight_bytes(module: nn.Module) -> int:
    tensors = (tensor for value in module.state_dict().values() for tensor in _iter_inner_tensors(value))
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def estimate_weight_bytes(hf_config: Any, itemsize: int, quantize: str | None = None) -> int:
    """Estimate the size of the text decoder's weights. `itemsize` is the size of an unquantized weight in bytes."""
    quantization: dict[str, Any] = getattr(hf_config, "quantization_config", None) or {}
    method = "bitsandbytes" if quantize else quantization.get("quant_method")
    full_bits = 8 * itemsize
    bits = BITS_PER_WEIGHT[quantize] if quantize else _read_bits_per_weight(quantization) if method else full_bits
    # MXFP4 quantizes only the experts, and bitsandbytes only the linear layers.
    linear_bits = full_bits if method == "mxfp4" else bits
    expert_bits = full_bits if method == "bitsandbytes" else bits
    counts = _count_weights(hf_config)
    return int((counts.linear * linear_bits + counts.expert * expert_bits + counts.other * full_bits) / 8)


def check_weights_quantized(name: str, hf_config: Any, weight_bytes: int, itemsize: int) -> None:
    """Raise ModelError if `weight_bytes` shows that the weights of the model `name` were dequantized.

    Without its kernels, a format may expand to 16 bits during loading or during the start-up check.
    """
    counts = _count_weights(hf_config)
    if weight_bytes - counts.other * itemsize > MAX_QUANTIZED_ITEMSIZE * (counts.linear + counts.expert):
        cause = "bitsandbytes does not quantize experts, and " if counts.expert else ""
        raise ModelError(
            f"the weights of {name} do not stay quantized on this device, and take {format_bytes(weight_bytes)}: "
            f"{cause}other formats need dedicated kernels. Use another checkpoint or "
            f"{format_option('backend', 'vllm')}, or set {format_option('dtype')} without "
            f"{format_option('quantize')} to run it dequantized"
        )


def _read_bits_per_weight(quantization: dict[str, Any]) -> float:
    method = quantization["quant_method"]
    if method == "bitsandbytes":
        if not quantization.get("load_in_4bit"):
            return BITS_PER_WEIGHT["8bit"]
        return BITS_PER_WEIGHT["4bit"] + (0 if quantization.get("bnb_4bit_use_double_quant") else FLOAT32_SCALE_BITS)
    if method in BITS_PER_WEIGHT:
        return BITS_PER_WEIGHT[method]
    first_group: dict[str, Any] = next(iter(quantization.get("config_groups", {}).values()), {})
    if not (bits := quantization.get("bits") or (first_group.get("weights") or {}).get("num_bits")):
        raise ConfigError(f"the model's quantization_config has quant_method={method!r} but declares no bit width")
    return float(bits) + SCALE_BITS


def _count_weights(hf_config: Any) -> WeightCounts:
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(hf_config)
    remove_multimodal_encoders(module)
    layers = find_decoder_layers(module)
    linear = sum(child.weight.numel() for child in layers.modules() if isinstance(child, nn.Linear))
    expert = sum(
        weight.numel() for name, weight in layers.named_parameters() if ".experts." in name and weight.dim() == 3
    )
    return WeightCounts(linear, expert, sum(weight.numel() for weight in module.parameters()) - linear - expert)


def _iter_inner_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors that hold the data of `value`. A quantized tensor subclass reports its dequantized size."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _iter_inner_tensors(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value
