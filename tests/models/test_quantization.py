"""Models with 4-bit and 8-bit weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvcompact import LLM
from kvcompact.errors import CompactorError, ConfigError, ModelError
from kvcompact.models.loader import create_quantization_config, load_hf_config
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.models.weights import estimate_weight_bytes, measure_weight_bytes
from tests.models.assertions import assert_logprobs_match
from tests.support import tiny

pytest.importorskip("bitsandbytes")
WIDE_CONFIG = {"hidden_size": 128, "intermediate_size": 1024, "head_dim": 32, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), **WIDE_CONFIG)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_quantized_checkpoint_stays_quantized_and_matches_transformers(base_directory, tmp_path, quantize):
    quantization_config = create_quantization_config(quantize, torch.float32)
    module = AutoModelForCausalLM.from_pretrained(base_directory, quantization_config=quantization_config)
    module.save_pretrained(tmp_path)
    model = TransformersModel.load(str(tmp_path))
    request = tiny.generate_greedy(tiny.create_engine(model), tiny.create_prompt(50))
    assert_logprobs_match(module, request, tolerance=0.1)
    estimated_bytes = estimate_weight_bytes(load_hf_config(str(tmp_path)), 4)
    assert measure_weight_bytes(model.module) <= model.weight_bytes == pytest.approx(estimated_bytes, rel=0.05)
    with pytest.raises(ConfigError, match=f"quantize='{quantize}'.*already quantized"):
        TransformersModel.load(str(tmp_path), quantize=quantize)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_quantized_model_uses_only_its_base_models_compactor_and_can_train(cli, base_directory, tmp_path, quantize):
    data_path = tmp_path / "text.txt"
    data_path.write_text(tiny.generate_prose(9000))
    assert cli("train", base_directory, "--data", data_path, "--steps", 2)[0] == 0
    with LLM(base_directory, kv="still", window=0, quantize=quantize).read(tiny.generate_prose(2000)) as context:
        assert context.kv_slots < context.tokens
    with pytest.raises(CompactorError, match="no still compactor"):
        LLM(tiny.save_model(tmp_path / "other", seed=1, **WIDE_CONFIG), kv="still", quantize=quantize)
    status, output = cli("train", base_directory, "--minutes", 0.02, "--quantize", quantize, "--out", tmp_path / "out")
    assert status == 0, output
    llm = LLM(base_directory, kv="still", quantize=quantize, compactor=tmp_path / "out/compactor.safetensors")
    assert llm.engine.compactor.trunk_readout.abs().sum() > 0


def test_model_with_unquantized_experts_is_rejected(tmp_path):
    with pytest.raises(ModelError, match=r"do not stay quantized.*experts"):
        TransformersModel.load(str(tiny.save_model(tmp_path, "qwen3-moe", num_experts=32)), quantize="4bit")
