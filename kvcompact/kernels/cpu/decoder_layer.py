"""A float32 Llama-style decoder layer as a sequence of kernel launches on addresses.

Reading the weights evicts the CPU's caches, so in a decode step each PyTorch operation takes about 10 microseconds.
Separate modules need enough of them to double the time of the step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvcompact.kernels.cpu.elementwise import compile_rms_norm, compile_rope
from kvcompact.kernels.cpu.linear import PackedLinear

ITEMSIZE = 4


class NormParams(NamedTuple):
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class PackedDecoderLayer:
    attention_norm: NormParams
    mlp_norm: NormParams
    qkv: PackedLinear
    attention_output: PackedLinear
    gate: PackedLinear
    up: PackedLinear
    down: PackedLinear
    head_counts: list[int]  # Of the queries, the keys and the values.
    residual_scale: float  # The multiplier of each branch's output, before it is added to the residual stream.

    def run_layer(
        self, hidden_states: Tensor, cos: Tensor, sin: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return the output for `hidden_states`, [1, tokens, hidden_size]. All tensors are contiguous float32.

        `attend` maps queries, keys and values, each [heads, tokens, head_dim], to [tokens, query_heads, head_dim].
        """
        _, num_tokens, hidden_size = hidden_states.shape
        qkv_size = self.qkv.out_features
        num_heads = sum(self.head_counts)
        head_dim = qkv_size // num_heads
        assert hidden_size == self.qkv.in_features and cos.shape == sin.shape == (1, num_tokens, head_dim)
        assert hidden_states.dtype == cos.dtype == sin.dtype == torch.float32
        normalize_rows = compile_rms_norm(ITEMSIZE)
        output = torch.empty_like(hidden_states)
        heads = output.new_empty_strided((num_heads, num_tokens, head_dim), (head_dim, qkv_size, 1))
        scratch = output.new_empty(num_tokens * (hidden_size + self.gate.out_features))
        inputs = hidden_states.data_ptr()
        outputs = output.data_ptr()
        projected = heads.data_ptr()
        normalized = scratch.data_ptr()
        activations = normalized + ITEMSIZE * num_tokens * hidden_size

        weight, epsilon = self.attention_norm
        normalize_rows(inputs, weight.data_ptr(), normalized, num_tokens, hidden_size, epsilon)
        self.qkv.launch_kernel(normalized, projected, num_tokens)
        rotated_shape = num_heads - self.head_counts[2], num_tokens, head_dim
        compile_rope(ITEMSIZE)(projected, *rotated_shape, head_dim, qkv_size, cos.data_ptr(), sin.data_ptr())
        attended = attend(*heads.split_with_sizes(self.head_counts)).contiguous()
        assert attended.dtype == torch.float32 and attended.numel() == num_tokens * self.attention_output.in_features
        self.attention_output.launch_kernel(
            attended.data_ptr(), outputs, num_tokens, residual=inputs, scale=self.residual_scale
        )
        weight, epsilon = self.mlp_norm
        normalize_rows(outputs, weight.data_ptr(), normalized, num_tokens, hidden_size, epsilon)
        self.gate.launch_kernel(normalized, activations, num_tokens, swish=True)
        self.up.launch_kernel(normalized, activations, num_tokens, factor=activations)
        self.down.launch_kernel(activations, outputs, num_tokens, residual=outputs, scale=self.residual_scale)
        return output
