"""The start-up check accepts correct decoders, measures their structure, and rejects the others with a reason."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from kvcompact import LLM
from kvcompact.engine.external.vllm.adapter import find_unsupported_reason
from kvcompact.errors import ModelError
from kvcompact.models.hf_config import derive_model_config
from kvcompact.models.transformers_adapter import TransformersModel
from tests.models.assertions import assert_logprobs_match
from tests.support import tiny

DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
SMOLLM3 = "smollm3, a layer without RoPE"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_16_bit_model_is_accepted_with_the_config_derived_from_its_hf_config(family):
    for dtype in (torch.bfloat16, torch.float16):
        model = tiny.wrap_model(tiny.build_hf_model(family).to(dtype))
        assert model.config == derive_model_config(tiny.build_hf_config(family), "tiny")


@pytest.mark.parametrize(
    ("family", "nope_layers", "reorders_channels", "vllm_reason"),
    [
        ("granite 4, attention only", (), False, ""),
        ("phi3, partial rotary", (), False, ""),
        ("granite 4, no RoPE", (0, 1), False, "must have RoPE"),
        (SMOLLM3, (1,), False, "must have RoPE"),
        ("glm4, interleaved partial rotary", (), True, "must pair channel"),
        ("cohere2, interleaved, global layers without RoPE", (0,), True, "whole context"),
        ("phi3, long RoPE", (), False, "longrope"),
    ],
)
def test_detected_rope_layout_determines_vllm_support(family, nope_layers, reorders_channels, vllm_reason):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    assert model.global_attention_spec.nope_layers == nope_layers
    assert model.reorders_channels == reorders_channels
    reason = find_unsupported_reason(model)
    assert vllm_reason in reason if vllm_reason else not reason


def test_sliding_window_comes_from_the_mask_and_ignores_unused_config_keys():
    assert tiny.wrap_model(tiny.build_hf_model("mistral", sliding_window=900)).config.sliding_window == 900
    assert tiny.wrap_model(tiny.build_hf_model("mistral", sliding_window=1024)).config.is_all_global
    assert tiny.wrap_model(tiny.build_hf_model("llama", sliding_window=24)).config.is_all_global
    assert derive_model_config(tiny.build_hf_config("llama", sliding_window=24), "tiny").is_all_global


def test_plugin_rope_skips_layers_without_rope_and_rejects_ambiguous_shapes():
    model = tiny.wrap_model(tiny.build_hf_model(SMOLLM3))
    rope = model.shape.rope
    keys = torch.randn(3, 2, 5, 16, device=model.device)
    distance = torch.arange(5)
    shifted_keys = rope.move(keys, distance)
    assert shifted_keys[1].equal(keys[1])
    torch.testing.assert_close(shifted_keys[::2], model.rope.move(keys[::2], distance))
    for layer in range(3):
        torch.testing.assert_close(rope.get_layer_rope(layer).move(keys[layer], distance), shifted_keys[layer])
    with pytest.raises(ValueError, match="get_layer_rope"):
        rope.move(keys[1], distance)
    with pytest.raises(ValueError, match="get_layer_rope"):
        rope.turn(distance)


@pytest.mark.parametrize(
    ("max_context", "prompt_length", "expected_num_positions"), [(256, 100, 256), (None, 300, 1024)]
)
def test_max_context_selects_the_longrope_table(tmp_path, max_context, prompt_length, expected_num_positions):
    module = tiny.build_hf_model("phi3, long RoPE", original_max_position_embeddings=256)
    tiny.save_model(tmp_path, "phi3, long RoPE", original_max_position_embeddings=256)
    model = LLM(tmp_path, max_context=max_context, kv_memory="1MiB").model
    assert model.config.max_position_embeddings == expected_num_positions
    engine = tiny.create_engine(model, tiny.StridedCompactor(), max_num_batched_tokens=37, ratio=1, squeeze=1)
    assert_logprobs_match(module, tiny.generate_greedy(engine, tiny.create_prompt(prompt_length)))


def test_longrope_tables_share_a_fingerprint_but_not_a_cache_identity():
    short_model, long_model = (
        TransformersModel(tiny.build_hf_model("phi3, long RoPE"), "tiny", max_context) for max_context in (8, 9)
    )
    assert short_model.fingerprint == long_model.fingerprint
    assert short_model.cache_identity != long_model.cache_identity


@pytest.mark.parametrize("family", [SMOLLM3, "phi3, long RoPE", "cohere, interleaved", "granite 4, attention only"])
def test_forward_reads_no_tensor_on_the_host(family):
    operators = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    model = tiny.wrap_model(tiny.build_hf_model(family))
    indices = torch.tensor([2, 0, 1], device=model.device)
    with OperatorRecorder():
        model.forward(indices, indices, lambda layer: layer.queries.transpose(0, 1), indices)
    assert "embedding" in operators
    assert not operators & {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "lift_fresh"}


def mix_adjacent_tokens(module, monkeypatch):
    module.model.layers[1].mlp.register_forward_hook(
        lambda _, __, output: output + torch.nn.functional.pad(output, (0, 0, 1, -1))
    )


def add_absolute_positions(module, monkeypatch):
    def add_positions(_, args, kwargs, output):
        return output + 5 * kwargs["position_ids"][..., None].to(output.dtype).cos()

    module.model.layers[1].register_forward_hook(add_positions, with_kwargs=True)


def ignore_position_ids(module, monkeypatch):
    def replace_positions(_, args, kwargs):
        positions = kwargs["position_ids"]
        return args, {"position_ids": torch.arange(positions.shape[1], device=positions.device).expand_as(positions)}

    module.model.rotary_emb.register_forward_pre_hook(replace_positions, with_kwargs=True)


def rescale_distant_positions(module, monkeypatch):
    def replace_positions(_, args, kwargs):
        positions = kwargs["position_ids"]
        return args, {"position_ids": torch.where(positions > 8192, positions // 2, positions)}

    module.model.rotary_emb.register_forward_pre_hook(replace_positions, with_kwargs=True)


def add_undeclared_softcap(module, monkeypatch):
    from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

    def compute_capped_attention(*args, **kwargs):
        return eager_attention_forward(*args, **kwargs, softcap=30.0)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", compute_capped_attention)


def override_attention_arguments(**overrides):
    def register_hook(module, monkeypatch):
        module.model.layers[1].self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | overrides), with_kwargs=True
        )

    return register_hook


def skip_attention(module, monkeypatch):
    module.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)


def raise_in_forward(module, monkeypatch):
    module.model.norm.forward = lambda hidden_states: hidden_states[9]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("corrupt_model", "reason"),
    [
        (mix_adjacent_tokens, "logits differ"),
        (add_absolute_positions, "logits differ"),
        (ignore_position_ids, "of layer 0 differ"),
        (rescale_distant_positions, "keys of layer 0 depend on the position"),
        (add_undeclared_softcap, "layer 0 is not causal softmax attention"),
        (override_attention_arguments(position_bias=torch.ones(1)), "argument 'position_bias'"),
        (override_attention_arguments(attention_mask=None), "attention mask"),
        (skip_attention, r"called by layers \[0\]"),
        (raise_in_forward, "raised IndexError"),
    ],
)
def test_incompatible_model_is_rejected_with_a_reason_and_an_alternative_backend(
    corrupt_model, reason, dtype, monkeypatch
):
    module = tiny.build_hf_model().to(dtype)
    corrupt_model(module, monkeypatch)
    with pytest.raises(ModelError, match=f"{reason}.*backend='vllm'"):
        tiny.wrap_model(module)


def test_float16_overflow_error_suggests_another_dtype():
    module = tiny.build_hf_model().half()
    module.model.layers[0].post_attention_layernorm.weight.data *= 1e4
    with pytest.raises(ModelError, match=r"not finite.*dtype='bfloat16'"):
        tiny.wrap_model(module)


@pytest.mark.parametrize(
    ("create_config", "reason"),
    [
        (lambda: AutoConfig.for_model("deepseek_v3"), "latent attention"),
        (lambda: AutoConfig.for_model("gpt2"), "no rope_parameters"),
        (lambda: AutoConfig.for_model("bloom"), "AttentionInterface"),
        (lambda: AutoConfig.for_model("t5"), "not a decoder-only"),
        (lambda: AutoConfig.for_model("mamba"), "no attention layer"),
        (lambda: AutoConfig.for_model("llama4_text"), "chunked_attention"),
        (lambda: AutoConfig.for_model("lfm2", num_hidden_layers=2, full_attn_idxs=[1]), "type conv"),
        (
            lambda: tiny.build_hf_config("granite 4, attention only", layer_types=["mamba", "attention"]),
            "Gated DeltaNet",
        ),
        (lambda: tiny.build_hf_config(rope_parameters=DYNAMIC_ROPE), "dynamic.*length"),
        (lambda: tiny.build_hf_config("gemma3", use_bidirectional_attention=True), "bidirectional"),
        (lambda: tiny.build_hf_config(head_dim=1024), "head_dim is 1024"),
    ],
)
def test_unsupported_config_is_rejected_before_weights_load(tmp_path, create_config, reason):
    create_config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"{reason}.*backend='vllm'"):
        LLM(tmp_path)
