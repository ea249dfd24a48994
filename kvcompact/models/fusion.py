"""Replaces submodules of a transformers model with fused modules that give the same results in less time."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kvcompact.kernels.cpu.capabilities import supports_numba
from kvcompact.models.attention_hook import dispatch_attention, get_active_handler, route_attention
from kvcompact.models.linear import QKV_PROJECTIONS, LinearShard, replace_linear_layers
from kvcompact.models.module_wrapper import HooklessModule, ModuleWrapper
from kvcompact.models.tied_embedding import has_tied_embedding, share_packed_embedding

if TYPE_CHECKING:
    from kvcompact.kernels.cpu.decoder_layer import PackedDecoderLayer

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# These classes consist of projections, optional query and key norms, and RoPE over all channels.
FUSABLE_ATTENTION_CLASSES = tuple(
    f"{family}Attention"
    for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoeHybrid", "Gemma")
)
# The relative error allowed between a fused module and its original, which is a few roundings.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
NUM_PROBE_TOKENS = 2


def fuse_linear_layers(model: nn.Module, pack: bool) -> None:
    """Merge projections that share an input. With `pack`, for a CPU, also pack the weights and fuse gated MLPs."""
    # A list that held the linear layers would keep their original weights in memory beside the merged copies.
    parents = [(name, module) for name, module in model.named_modules() if not isinstance(module, nn.Linear)]
    is_tied = has_tied_embedding(model)
    for name, module in parents:
        replace_linear_layers(module, pack)
        if pack and FusedGatedMLP.can_fuse(module):
            _replace_if_equivalent(model, name, FusedGatedMLP(module))
    if is_tied:
        share_packed_embedding(model)
    # A checkpoint file stays memory-mapped for as long as any tensor points into it.
    for tensor in (*model.parameters(), *model.buffers()) if pack else ():
        if type(tensor) in (Tensor, nn.Parameter):
            tensor.data = tensor.data.clone()


def fuse_eager_layers(model: nn.Module) -> None:
    """Replace the norms, attention, dropout and decoder layers of `model`, for a CPU on which they are not compiled."""
    # Children come before their parents, so that a fused attention module calls the fused query and key norms.
    for name, module in reversed(list(model.named_modules())):
        if type(module) is nn.Dropout and not module.training:
            model.set_submodule(name, DisabledDropout())
        for fused_class in (NumbaRMSNorm, Float32RMSNorm, FusedRopeAttention, FusedDecoderLayer):
            if fused_class.can_fuse(module):
                _replace_if_equivalent(model, name, fused_class(module))
                break


class DisabledDropout(HooklessModule):
    p = 0.0  # Some attention modules read the probability from their dropout module.

    def forward(self, rows: Tensor) -> Tensor:
        return rows


class FusedModule(ModuleWrapper, HooklessModule):
    """Delegates to `original` when the input needs gradients or is empty, because the fused kernels support neither."""

    tolerance: float | None = None  # Overrides TOLERANCES.

    def __init__(self, original: nn.Module, in_features: int) -> None:
        super().__init__(original)
        self.in_features = in_features

    def run_probe(self, module: nn.Module, hidden_states: Tensor) -> Any:
        """Return the output on `hidden_states` of `module`, which is either `self` or `self.original`."""
        return module(hidden_states)


class FusedGatedMLP(FusedModule):
    """Applies SiLU and the gating product inside the packed matrix products of `original`."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.gate_proj.in_features)
        self._projections = [getattr(original, name).merged for name in MLP_PROJECTIONS]

    @staticmethod
    def can_fuse(module: nn.Module) -> bool:
        is_gated = all(isinstance(getattr(module, name, None), LinearShard) for name in MLP_PROJECTIONS)
        return is_gated and "SiLU" in type(getattr(module, "act_fn", None)).__name__ and _has_one_input(module)

    def forward(self, rows: Tensor) -> Any:
        if rows.requires_grad or not rows.numel():
            return self.original(rows)
        gate, up, down = self._projections
        if is_compiling():
            return down.multiply_traced(up.multiply_traced(rows, factor=gate.multiply_traced(rows, swish=True)))
        return down.multiply_eager(up.multiply_eager(rows, factor=gate.multiply_eager(rows, swish=True)))


class NumbaRMSNorm(FusedModule):
    """Computes an RMS norm with one kernel."""

    def __init__(self, original: Any) -> None:
        from kvcompact.kernels.cpu.elementwise import rms_norm

        super().__init__(original, len(original.weight))
        self._dtype = original.weight.dtype
        self._normalize = partial(rms_norm, weight=original.weight, epsilon=float(original.variance_epsilon))

    @staticmethod
    def can_fuse(module: nn.Module) -> bool:
        has_epsilon = bool(getattr(module, "variance_epsilon", None))
        return has_epsilon and _is_rms_norm(module) and supports_numba(module.get_parameter("weight").dtype)

    def forward(self, rows: Tensor) -> Any:
        if rows.requires_grad or rows.dtype != self._dtype or not rows.numel():
            return self.original(rows)
        return self._normalize(rows)


class Float32RMSNorm(FusedModule):
    """Computes an RMS norm in float32 with in-place operations, and with constants that are converted only once."""

    # A norm that rounds at other points than this class does is not replaced.
    tolerance = 0.0

    def __init__(self, original: Any) -> None:
        super().__init__(original, len(original.weight))
        # The classes that name their epsilon `eps`, such as Gemma's, scale by `1 + weight`.
        is_zero_centered = not hasattr(original, "variance_epsilon")
        self._dtype = original.weight.dtype
        self._weight: Tensor = original.weight.detach().float() + is_zero_centered
        self._epsilon = torch.tensor(float(original.eps if is_zero_centered else original.variance_epsilon))
        self._size = torch.tensor(float(self.in_features))

    @staticmethod
    def can_fuse(module: nn.Module) -> bool:
        return _is_rms_norm(module) and bool(getattr(module, "variance_epsilon", getattr(module, "eps", None)))

    def forward(self, rows: Tensor) -> Any:
        if rows.requires_grad or rows.dtype != self._dtype or not rows.numel():
            return self.original(rows)
        float_rows = rows.float()
        scale = (float_rows * float_rows).sum(-1, keepdim=True).div_(self._size).add_(self._epsilon).rsqrt_()
        return (float_rows * scale).mul_(self._weight).type_as(rows)


class FusedRopeAttention(FusedModule):
    """Calls the submodules of `original` directly, and applies RoPE in place with one kernel."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.q_proj.in_features)
        self._head_dim: int = original.head_dim
        self._projections = [getattr(original, name) for name in (*QKV_PROJECTIONS, "o_proj")]
        self._norms = [original.q_norm, original.k_norm] if hasattr(original, "q_norm") else None
        self._hf_rope_function = inspect.getmodule(original).apply_rotary_pos_emb  # type: ignore[union-attr]
        self._rope_kernel = None
        if supports_numba(torch.bfloat16):
            from kvcompact.kernels.cpu.elementwise import apply_rope_in_place

            self._rope_kernel = apply_rope_in_place

    @staticmethod
    def can_fuse(module: nn.Module) -> bool:
        return type(module).__name__ in FUSABLE_ATTENTION_CLASSES

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor] | None, **kwargs: Any) -> Any:
        if hidden_states.requires_grad or not hidden_states.numel() or position_embeddings is None:
            return self.original(hidden_states, position_embeddings=position_embeddings, **kwargs)
        q_proj, k_proj, v_proj, o_proj = self._projections
        shape = (1, hidden_states.shape[1], -1, self._head_dim)
        queries = q_proj(hidden_states).view(shape)
        keys = k_proj(hidden_states).view(shape)
        values = v_proj(hidden_states).view(shape)
        if self._norms:
            queries = self._norms[0](queries)
            keys = self._norms[1](keys)
        queries, keys = self._apply_rope(queries.transpose(1, 2), keys.transpose(1, 2), *position_embeddings)
        output, _ = dispatch_attention(self, queries, keys, values.transpose(1, 2))
        return o_proj(output.reshape(shape[:3]).contiguous()), None

    def run_probe(self, module: Callable[..., Any], hidden_states: Tensor) -> Any:
        def combine_inputs(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            group_size = len(queries) // len(keys)
            return (queries + (keys + values).repeat_interleave(group_size, 0)).transpose(0, 1)

        num_pairs = self._head_dim // 2
        angles = torch.arange(1.0, NUM_PROBE_TOKENS * num_pairs + 1).view(1, -1, num_pairs).repeat(1, 1, 2)
        position_embeddings = (angles.cos().to(hidden_states), angles.sin().to(hidden_states))
        with route_attention(combine_inputs):
            return module(hidden_states, position_embeddings=position_embeddings, attention_mask=None)[0]

    def _apply_rope(self, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> Any:
        # The in-place kernel reads raw memory, so it needs exactly these dtypes and layouts.
        if (
            self._rope_kernel
            and queries.dtype == keys.dtype == cos.dtype == sin.dtype
            and queries.dtype in (torch.float32, torch.bfloat16)
            and queries.stride(3) == keys.stride(3) == 1
            and cos.is_contiguous()
            and sin.is_contiguous()
            and cos.shape == (1, *queries.shape[2:])
        ):
            return self._rope_kernel(queries, keys, cos, sin)
        return self._hf_rope_function(queries, keys, cos, sin)


class FusedDecoderLayer(FusedModule):
    """Runs a float32 layer of two RMS norms, RoPE attention and a gated MLP as a `PackedDecoderLayer`."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.input_layernorm.in_features)
        packed_layer = _pack_decoder_layer(original)
        assert packed_layer
        self._run_layer = packed_layer.run_layer

    @staticmethod
    def can_fuse(module: nn.Module) -> bool:
        return isinstance(getattr(module, "self_attn", None), FusedRopeAttention) and bool(_pack_decoder_layer(module))

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        position_embeddings = kwargs.get("position_embeddings")
        # The attention handler's output can require gradients although `hidden_states` does not.
        if torch.is_grad_enabled() or not position_embeddings or not hidden_states.numel():
            return self.original(hidden_states, *args, **kwargs)
        cos, sin = position_embeddings
        return self._run_layer(hidden_states.contiguous(), cos.contiguous(), sin.contiguous(), get_active_handler())

    @torch.no_grad()
    def run_probe(self, module: nn.Module, hidden_states: Tensor) -> Any:
        attention: Any = self.original.self_attn
        return attention.run_probe(lambda *args, **kwargs: [module(*args, **kwargs)], hidden_states)


def _pack_decoder_layer(layer: Any) -> "PackedDecoderLayer | None":
    """Return `layer` as a `PackedDecoderLayer` that shares its weights, or None if its submodules do not allow that."""
    attention = layer.self_attn
    norms: list[Any] = [getattr(layer, name, None) for name in ("input_layernorm", "post_attention_layernorm")]
    has_norms = all(isinstance(norm, NumbaRMSNorm) and norm.weight.dtype == torch.float32 for norm in norms)
    if not has_norms or len(list(layer.children())) != 4 or hasattr(attention, "q_norm"):
        return None
    from kvcompact.kernels.cpu.decoder_layer import NormParams, PackedDecoderLayer
    from kvcompact.kernels.cpu.linear import PackedLinear

    mlp = getattr(layer, "mlp", getattr(layer, "shared_mlp", None))
    # Granite 4 stores the gate and up projections as one matrix.
    names = ("input_linear", "output_linear") if hasattr(mlp, "input_linear") else MLP_PROJECTIONS
    shards: list[Any] = [attention.q_proj, attention.o_proj, *(getattr(mlp, name, None) for name in names)]
    matmuls: list[Any] = [shard.merged.matmul if isinstance(shard, LinearShard) else None for shard in shards]
    if not all(isinstance(matmul, PackedLinear) for matmul in matmuls):
        return None
    qkv, attention_output, *gate_and_up, down = matmuls
    gate_and_up = gate_and_up if len(gate_and_up) == 2 else gate_and_up[0].split_in_halves()
    head_counts = [size // attention.head_dim for size in attention.q_proj.merged.shard_sizes]
    if not gate_and_up or len(head_counts) != len(QKV_PROJECTIONS):
        return None
    attention_norm, mlp_norm = (NormParams(norm.weight, float(norm.variance_epsilon)) for norm in norms)
    gate, up = gate_and_up
    residual_scale = getattr(layer, "residual_multiplier", 1.0)
    return PackedDecoderLayer(
        attention_norm, mlp_norm, qkv, attention_output, gate, up, down, head_counts, residual_scale
    )


def _replace_if_equivalent(model: Any, name: str, fused: FusedModule) -> None:
    """Replace the submodule `name` of `model` with `fused`, if both give the same output on random input."""
    # A norm has a `weight` in its input dtype. Projections may have quantized weights, so they use the model's dtype.
    dtype = getattr(fused.original, "weight", model.get_input_embeddings().weight).dtype
    generator = torch.Generator().manual_seed(0)
    hidden_states = torch.randn(1, NUM_PROBE_TOKENS, fused.in_features, generator=generator).to(dtype)
    expected = fused.run_probe(fused.original, hidden_states).float()
    tolerance = TOLERANCES[dtype] if fused.tolerance is None else fused.tolerance
    if (fused.run_probe(fused, hidden_states) - expected).norm() <= tolerance * expected.norm():
        model.set_submodule(name, fused)


def _has_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _is_rms_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    has_weight = isinstance(weight, Tensor) and weight.dim() == 1
    return type(module).__name__.endswith("RMSNorm") and has_weight and _has_one_input(module)
