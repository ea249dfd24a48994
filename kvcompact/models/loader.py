"""Loads transformers configs and checkpoints, and resolves the device and dtype. Checkpoint code is never executed."""

import os
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from kvcompact.errors import ConfigError, ModelError, UnsupportedModelError, format_option, translate_load_errors
from kvcompact.heap import raise_malloc_thresholds
from kvcompact.models.hf_config import derive_model_config
from kvcompact.settings import QUANTIZATION_MODES

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# oneDNN and PyTorch cache one kernel per matmul shape, at over half a megabyte per kernel. The engine produces an
# unbounded number of shapes, so it would soon reach their default capacity of 1,024.
KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
KERNEL_CACHE_CAPACITY = 192


def load_hf_config(name: str) -> Any:
    """Load the config of the model `name`, and reject an unsupported model before its weights are downloaded."""
    with translate_load_errors(f"the model {name}"):
        hf_config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        _check_model_class(hf_config, name)
        derive_model_config(hf_config, name)
    return hf_config


def load_hf_model(name: str, hf_config: Any, device: torch.device, dtype: str, quantize: str | None) -> Any:
    """Load the weights of the model `name`, whose config is `hf_config`. Missing weights raise ModelError."""
    torch_dtype = resolve_dtype(dtype, hf_config.dtype, device)
    if quantize and is_quantized(hf_config):
        raise ConfigError(f"{format_option('quantize', quantize)} is invalid, because {name} is already quantized")
    options = {"quantization_config": create_quantization_config(quantize, torch_dtype)} if quantize else {}
    _configure_cpu_runtime()
    module, loading_info = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch_dtype, device_map=device, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ModelError(
            f"cannot load the model {name}: {len(missing_keys)} weights are missing, such as {missing_keys[0]}"
        )
    return module


def is_quantized(hf_config: Any) -> bool:
    return bool(getattr(hf_config, "quantization_config", None))


def create_quantization_config(quantize: str, compute_dtype: torch.dtype) -> Any:
    if quantize not in QUANTIZATION_MODES:
        raise ConfigError(f"{format_option('quantize')} must be {' or '.join(QUANTIZATION_MODES)}, not {quantize!r}")
    if quantize == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def get_checkpoint_dtype(dtype: str, hf_config: Any) -> torch.dtype:
    """Return the dtype named `dtype`. For `auto`, return the checkpoint's dtype regardless of the hardware."""
    return DTYPES.get(dtype) or hf_config.dtype or hf_config.get_text_config().dtype or torch.float32


def resolve_device(device: str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        return torch.device("cpu")
    if device != "cuda":
        raise ConfigError(
            f"{format_option('device')} must be auto, cpu or cuda, not {device!r}; CUDA_VISIBLE_DEVICES selects the GPU"
        )
    if not torch.cuda.is_available():
        raise ConfigError(f"{format_option('device', device)}: PyTorch finds no CUDA device")
    return torch.device("cuda", torch.cuda.current_device())


def resolve_dtype(dtype: str, checkpoint_dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return the dtype named `dtype`. `auto` is `checkpoint_dtype` if `device` supports it natively, else float32."""
    if dtype in DTYPES:
        return DTYPES[dtype]
    if dtype != "auto":
        raise ConfigError(f"{format_option('dtype')} must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    if checkpoint_dtype == torch.float16 and device.type == "cuda":
        return torch.float16
    if checkpoint_dtype == torch.bfloat16 and supports_bfloat16(device):
        return torch.bfloat16
    return torch.float32


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation does not count."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _check_model_class(hf_config: Any, name: str) -> None:
    model_type = hf_config.model_type
    if type(hf_config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(hf_config, "is_encoder_decoder", False):
        raise UnsupportedModelError(name, f"its model_type, {model_type}, is not a decoder-only language model")
    # transformers has no public form of this test that works without an instance of the model.
    if not MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]._can_set_attn_implementation():
        raise UnsupportedModelError(
            name, f"the attention of {model_type} in transformers does not use AttentionInterface"
        )


def _configure_cpu_runtime() -> None:
    """Call this before the process's first matmul, which is when the kernel caches read their capacity."""
    raise_malloc_thresholds()
    for variable in KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(variable, str(KERNEL_CACHE_CAPACITY))
