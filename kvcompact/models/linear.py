"""Replaces a model's linear layers in place: projections of one input are merged, and on a CPU weights are packed.

`nn.Linear` packs its weight for oneDNN at every call, which is half the time of a decode step.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kvcompact.kernels.cpu.capabilities import supports_bf16_dot, supports_numba
from kvcompact.models.loader import supports_bfloat16
from kvcompact.models.module_wrapper import HooklessModule

# Children of one module that decoders call one after another, on the same tensor.
QKV_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
GATE_UP_PROJECTIONS = ("gate_proj", "up_proj")
# The row count that oneDNN chooses its layout for. The layout serves any row count.
TYPICAL_ROW_COUNT = 512
OPERATOR_NAME = "kvcompact::packed_linear"

# A compiled layer refers to its packed weights by id, because a packed tensor cannot be an input of a graph.
_packed_weights: "weakref.WeakValueDictionary[int, _Matmul]" = weakref.WeakValueDictionary()
_weight_ids = itertools.count()


class _Matmul(Protocol):
    def multiply(self, rows: Tensor, swish: bool = False, factor: Tensor | None = None) -> Any:
        """Return the linear layer's output, passed through SiLU if `swish`, or else multiplied by `factor`."""

    def unpack_weight(self) -> Any:
        """Return the weight as [out_features, in_features]."""


class _DenseMatmul:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # torch.compile keeps the shapes of parameters static.
        self._weight = nn.Parameter(weight, requires_grad=False)
        self._bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def multiply(self, rows: Tensor, swish: bool = False, factor: Tensor | None = None) -> Tensor:
        output = nn.functional.linear(rows, self._weight, self._bias)
        return nn.functional.silu(output) if swish else output if factor is None else output * factor

    def unpack_weight(self) -> Tensor:
        return self._weight


class _OneDnnMatmul:
    """Uses the private operators that Inductor emits. No public call prepacks a weight or fuses an activation."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROW_COUNT)
        self._bias = bias
        self._operator = torch.ops.mkldnn._linear_pointwise

    def multiply(self, rows: Tensor, swish: bool = False, factor: Tensor | None = None) -> Any:
        if factor is None:
            return self._operator.default(rows, self._weight, self._bias, "swish" if swish else "none", [], "")
        return self._operator.binary(rows, factor, self._weight, self._bias, "mul")

    def unpack_weight(self) -> Any:
        return self._weight.to_dense()


def _create_matmul(weight: Tensor, bias: Tensor | None) -> _Matmul:
    if not can_pack(weight.device, weight.dtype):
        return _DenseMatmul(weight, bias)
    has_amx = torch.cpu.get_capabilities().get("amx_tile")
    is_avx2_float32 = weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if supports_numba(weight.dtype) and (is_avx2_float32 or (supports_bf16_dot(weight.dtype) and not has_amx)):
        from kvcompact.kernels.cpu import linear

        if linear.can_pack_weight(weight):
            return linear.PackedLinear(weight, bias)
    return _OneDnnMatmul(weight, bias)


torch.library.define(
    OPERATOR_NAME, "(Tensor rows, Tensor weight_id, int out_features, bool swish, Tensor? factor) -> Tensor"
)


@torch.library.impl(OPERATOR_NAME, "cpu")
def _run_packed_linear(
    rows: Tensor, weight_id: Tensor, out_features: int, swish: bool, factor: Tensor | None
) -> Tensor:
    output: Tensor = _packed_weights[int(weight_id)].multiply(rows, swish, factor)
    return output


@torch.library.register_fake(OPERATOR_NAME)  # type: ignore[untyped-decorator]
def _create_fake_output(
    rows: Tensor, weight_id: Tensor, out_features: int, swish: bool, factor: Tensor | None
) -> Tensor:
    return rows.new_empty(*rows.shape[:-1], out_features)


class MergedLinear:
    """The weights of `layers` as one matrix, with the product of the latest input while its shards are being read."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.shard_sizes = [layer.out_features for layer in layers]
        self.cached_input: Tensor | None = None
        self.cached_shards: Sequence[Tensor] = ()
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.matmul = _create_matmul(torch.cat([layer.weight for layer in layers]), self._bias)
        self._weight_id = None
        if not isinstance(self.matmul, _DenseMatmul):
            self._weight_id = torch.tensor(next(_weight_ids))
            _packed_weights[int(self._weight_id)] = self.matmul
        self.multiply_eager = self.matmul.multiply

    def multiply_traced(self, rows: Tensor, swish: bool = False, factor: Tensor | None = None) -> Any:
        """The equivalent of `multiply_eager` that `torch.compile` can trace."""
        if self._weight_id is None:
            return self.matmul.multiply(rows, swish, factor)
        return torch.ops.kvcompact.packed_linear(rows, self._weight_id, sum(self.shard_sizes), swish, factor)

    def multiply_unpacked(self, index: int, rows: Tensor) -> Tensor:
        """Return shard `index` alone. Packed weights propagate no gradient, and accept no empty input."""
        if not rows.numel():
            return rows.new_empty(*rows.shape[:-1], self.shard_sizes[index])
        bias = None if self._bias is None else self._bias.split(self.shard_sizes)[index]
        return nn.functional.linear(rows, self._unpacked_weights[index], bias)

    @cached_property
    def _unpacked_weights(self) -> Any:
        return self.matmul.unpack_weight().split(self.shard_sizes)


class LinearShard(HooklessModule):
    """Replaces `layer`, whose weights are shard `index` of `merged`."""

    def __init__(self, layer: nn.Linear, merged: MergedLinear, index: int) -> None:
        super().__init__()
        self.merged = merged
        self.index = index
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        # Model code reads the dtype and device from `weight`.
        self.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)

    def forward(self, rows: Tensor) -> Any:
        merged = self.merged
        if rows.requires_grad or not rows.numel():
            return merged.multiply_unpacked(self.index, rows)
        multiply = merged.multiply_traced if is_compiling() else merged.multiply_eager
        if len(merged.shard_sizes) == 1:
            return multiply(rows)
        if merged.cached_input is None or rows is not merged.cached_input:
            merged.cached_input = rows
            merged.cached_shards = multiply(rows).split_with_sizes(merged.shard_sizes, -1)
        output = merged.cached_shards[self.index]
        if self.index == len(merged.shard_sizes) - 1:
            merged.cached_input = None
            merged.cached_shards = ()
        return output


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and supports_bfloat16(device))


def replace_linear_layers(module: nn.Module, pack: bool) -> None:
    """Merge the linear children of `module` that share an input, and with `pack`, pack all of them."""
    layers = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
    # Packed gate and up projections are not merged, so that the activation and the product are fused into them.
    candidates = [QKV_PROJECTIONS] if pack else [QKV_PROJECTIONS, GATE_UP_PROJECTIONS]
    groups = [names for names in candidates if _can_merge([layers.get(name) for name in names])]
    if pack:
        groups += [(name,) for name in layers if not any(name in names for names in groups)]
    for names in groups:
        merged = MergedLinear([layers[name] for name in names])
        for index, name in enumerate(names):
            module.set_submodule(name, LinearShard(layers[name], merged, index))


def _can_merge(layers: Sequence[nn.Linear | None]) -> bool:
    return all(layers) and len({(layer.in_features, layer.bias is None) for layer in layers if layer}) == 1
