"""Loading of checkpoints, and resolution of the dtype."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kvcompact.errors import ConfigError, ModelError
from kvcompact.models.loader import resolve_dtype
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.models.weights import estimate_weight_bytes
from tests.models.assertions import assert_logprobs_match
from tests.support import tiny

VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def save_multimodal_model(directory, model_type, family, **config_options):
    hf_config = AutoConfig.for_model(model_type, text_config=tiny.build_hf_config(family).to_dict(), **config_options)
    module = AutoModelForImageTextToText.from_config(hf_config, attn_implementation="eager").eval()
    module.save_pretrained(directory)
    return module


@pytest.mark.parametrize(("model_type", "family"), [("gemma4", "gemma4, shared KV"), ("qwen3_5", "qwen3.5, recurrent")])
def test_multimodal_checkpoint_retains_only_the_text_decoder(tmp_path, model_type, family):
    vision_config = VISION_CONFIG | {"depth": 1, "num_heads": 2}
    module = save_multimodal_model(tmp_path, model_type, family, vision_config=vision_config)
    model = TransformersModel.load(str(tmp_path))
    assert model.weight_bytes == pytest.approx(estimate_weight_bytes(tiny.build_hf_config(family), 4), rel=0.001)
    assert_logprobs_match(module, tiny.generate_greedy(tiny.create_engine(model), tiny.create_prompt(60)))


def test_gemma3_with_a_vision_encoder_generates_text(tmp_path):
    vision_config = VISION_CONFIG | {"num_attention_heads": 2}
    module = save_multimodal_model(tmp_path, "gemma3", "gemma3", vision_config=vision_config, mm_tokens_per_image=4)
    engine = tiny.create_engine(TransformersModel.load(str(tmp_path)))
    assert_logprobs_match(module, tiny.generate_greedy(engine, tiny.create_prompt(60)))


def test_checkpoint_with_missing_weights_is_rejected(tmp_path):
    tiny.build_hf_model().save_pretrained(tmp_path)
    tiny.build_hf_config(num_hidden_layers=3).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="weights are missing"):
        TransformersModel.load(str(tmp_path))


@pytest.mark.parametrize("option", ["device", "dtype", "quantize"])
def test_invalid_option_error_names_the_parameter_and_its_value(model_directory, option):
    with pytest.raises(ConfigError, match=f"^{option} must be .* not 'invalid'"):
        TransformersModel.load(str(model_directory), **{option: "invalid"})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("is_supported", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_dtype_is_bfloat16_only_with_hardware_support(monkeypatch, device, is_supported, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_supported)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_supported})
    assert resolve_dtype("auto", torch.bfloat16, torch.device(device)) == expected
