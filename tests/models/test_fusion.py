"""Fused modules replace their originals, and give the same outputs and gradients."""

import copy
import weakref

import pytest
import torch

from kvcompact.kernels.cpu.capabilities import supports_bf16_dot, supports_numba
from kvcompact.models import fusion
from kvcompact.models.linear import can_pack
from kvcompact.models.transformers_adapter import TransformersModel
from tests.support import tiny

requires_packing = pytest.mark.skipif(
    not can_pack(torch.device("cpu"), torch.float32), reason="weights are packed on x86 only"
)
requires_avx2_kernels = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2" or not supports_numba(torch.float32),
    reason="float32 layers use the Numba kernels on AVX2 only",
)


def build_perturbed_model(family, dtype):
    """Return a model with random norm weights and biases, whose initial values would hide a fusion error."""
    module = tiny.build_hf_model(family, intermediate_size=128, attention_bias=True).to(dtype)
    for name, weight in module.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name or "bias" in name)
    return module


def compute_logits(model, gain=1.0):
    def combine_inputs(layer):
        return gain * (layer.queries + (layer.keys + layer.values).repeat_interleave(2, 0)).transpose(0, 1)

    indices = torch.arange(9)
    return model.forward(indices + 20, 7 * indices, combine_inputs, indices)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3, yarn", "gemma3"])
def test_optimized_bfloat16_model_approximates_transformers(family):
    module = build_perturbed_model(family, torch.bfloat16)
    request = tiny.generate_greedy(tiny.create_engine(tiny.wrap_model(module)), tiny.create_prompt(131), 30)
    expected = torch.tensor(tiny.compute_hf_logprobs(module, request.token_ids)[-30:])
    assert (torch.tensor(request.logprobs) - expected).abs().mean() < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3-moe", "granite", "gemma"])
def test_eager_fusion_replaces_norms_and_attention_and_preserves_logits(family, dtype):
    model = TransformersModel(build_perturbed_model(family, dtype), "tiny")
    expected = compute_logits(model)
    fusion.fuse_eager_layers(model.module)
    for layer in model.decoder_layers:
        assert isinstance(layer.self_attn, fusion.FusedRopeAttention)
        assert isinstance(layer.input_layernorm, fusion.NumbaRMSNorm | fusion.Float32RMSNorm)
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert (compute_logits(model) - expected).norm() <= tolerance * expected.norm()


def test_eager_fusion_skips_modules_whose_output_differs():
    model = TransformersModel(tiny.build_hf_model(), "tiny")
    first_layer, second_layer = model.decoder_layers
    first_layer.input_layernorm.register_forward_hook(lambda _, __, output: 2 * output)
    first_layer.self_attn.register_forward_hook(lambda _, __, output: (2 * output[0], None))
    fusion.fuse_eager_layers(model.module)
    for name in ("input_layernorm", "self_attn"):
        assert not isinstance(first_layer.get_submodule(name), fusion.FusedModule)
        assert isinstance(second_layer.get_submodule(name), fusion.FusedModule)


@requires_packing
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_packed_model_fuses_gated_mlps_and_preserves_gradients(family):
    def compute_gradient(model):
        gain = torch.ones((), requires_grad=True)
        compute_logits(model, gain).square().sum().backward()
        return gain.grad

    module = build_perturbed_model(family, torch.float32)
    expected = compute_gradient(TransformersModel(copy.deepcopy(module), "tiny"))
    model = TransformersModel(module, "tiny")
    model.optimize_layers()
    assert {type(layer.mlp) for layer in model.decoder_layers} == {fusion.FusedGatedMLP}
    torch.testing.assert_close(compute_gradient(model), expected, rtol=1e-3, atol=0)


@requires_avx2_kernels
@pytest.mark.parametrize(
    ("family", "is_lossless", "is_fused"),
    [
        ("llama", True, True),
        ("qwen2", True, True),
        ("granite", True, True),
        ("granite 4, attention only", True, True),
        ("granite 4, no RoPE", True, True),
        ("qwen3", True, False),
        ("mixtral", True, False),
        ("llama", False, False),
    ],
)
def test_float32_layers_with_bfloat16_weights_are_fused_and_preserve_logits(family, is_lossless, is_fused):
    module = build_perturbed_model(family, torch.bfloat16 if is_lossless else torch.float32).float()
    model = TransformersModel(module, "tiny")
    gain = torch.ones((), requires_grad=True)
    expected = compute_logits(model, gain)
    [expected_gradient] = torch.autograd.grad(expected.square().sum(), gain)
    model.optimize_layers()
    assert {isinstance(layer, fusion.FusedDecoderLayer) for layer in model.decoder_layers} == {is_fused}
    with torch.inference_mode():
        assert (compute_logits(model) - expected).norm() <= 1e-5 * expected.norm()
    [gradient] = torch.autograd.grad(compute_logits(model, gain).square().sum(), gain)
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_linear_layer_matches_pytorch_for_every_block_size(dtype):
    if not supports_numba(dtype) or (dtype == torch.bfloat16 and not supports_bf16_dot(dtype)):
        pytest.skip("the Numba kernel does not support this dtype on this CPU")
    from kvcompact.kernels.cpu.linear import PackedLinear, can_pack_weight

    weight = torch.randn(512, 2050).bfloat16().to(dtype)
    bias = torch.randn(512).to(dtype)
    assert can_pack_weight(weight)
    assert not can_pack_weight(weight.float().nextafter(torch.tensor(9.0)))
    layer = PackedLinear(weight, bias)
    assert torch.equal(layer.unpack_weight(), weight)
    for row_count in (*range(1, 9), 95, 301):
        rows = torch.randn(row_count, 2050).to(dtype)
        expected = torch.nn.functional.linear(rows.float(), weight.float(), bias.float())
        assert (layer.multiply(rows) - expected).norm() <= fusion.TOLERANCES[dtype] * expected.norm()


def test_fusion_frees_original_weights_layer_by_layer(monkeypatch):
    module = tiny.build_hf_model().requires_grad_(False)
    first_weight = weakref.ref(module.model.layers[0].self_attn.q_proj.weight)
    is_alive = {}
    replace_linear_layers = fusion.replace_linear_layers

    def record_and_replace(parent, pack):
        is_alive[parent] = first_weight() is not None
        replace_linear_layers(parent, pack)

    monkeypatch.setattr(fusion, "replace_linear_layers", record_and_replace)
    fusion.fuse_linear_layers(module, pack=False)
    assert [is_alive[layer] for layer in module.model.layers] == [True, False]
