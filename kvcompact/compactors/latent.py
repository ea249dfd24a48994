"""The `latent` method: the Perceiver of the Still paper (arXiv 2606.07878), with synthetic slots and uniform heads."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvcompact.compactors.base import Compactor, CompactSpan, Shape, SpanKV
from kvcompact.core.budget import Budget
from kvcompact.kernels.rope import Rope

# The learned latents of each head are resampled to the number of slots in the budget.
NUM_LATENTS = 32
ROPE_BASE = 10.0


class LatentCompactor(Compactor):
    """At initialisation, each latent attends by position alone, so it approximately copies the token at its position.

    The attribute names of the parameters are tensor names in compactor files.
    """

    takes_uniform = True
    learning_rate = 1e-3

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = 2 * shape.head_dim

        def create_layer_parameter(initial_value: Tensor) -> nn.Parameter:
            return nn.Parameter(initial_value.expand(shape.layers, 1, *initial_value.shape).clone())

        zeros = torch.zeros(width, width)
        identity = torch.eye(width)
        self.latents = nn.Parameter(0.02 * torch.randn(shape.layers, shape.kv_heads, NUM_LATENTS, width))
        self.cross_query = create_layer_parameter(zeros)
        self.cross_key = create_layer_parameter(zeros)
        self.cross_value = create_layer_parameter(identity)
        self.query_offset = create_layer_parameter(torch.ones(1, width))
        self.key_offset = create_layer_parameter(torch.ones(1, width))
        self.sharpness = create_layer_parameter(torch.tensor([[math.log(width)]]))
        self.self_inputs = nn.Parameter(torch.randn(shape.layers, 1, width, 3 * width) / width**0.5)
        self.self_output = create_layer_parameter(zeros)
        self.key_head = create_layer_parameter(identity[:, : shape.head_dim])
        self.value_head = create_layer_parameter(identity[:, shape.head_dim :])

    def compact(self, span: SpanKV, budget: Budget) -> CompactSpan:
        num_layers, num_kv_heads, num_tokens, head_dim = span.keys.shape
        device = span.keys.device
        slots_per_head = min(num_tokens, budget.slots // (num_layers * num_kv_heads))
        midpoints = (torch.arange(slots_per_head, device=device) + 0.5) / max(1, slots_per_head)
        positions = (midpoints * num_tokens).floor()
        rope = Rope(ROPE_BASE ** -(torch.arange(head_dim, device=device, dtype=torch.float64) / head_dim))
        span_kv = torch.cat((span.keys, span.values), -1).float()
        latents = self.latents.index_select(2, (midpoints * NUM_LATENTS).long())

        queries = functional.normalize(_apply_rms_norm(latents) @ self.cross_query + self.query_offset, dim=-1)
        keys = functional.normalize(_apply_rms_norm(span_kv) @ self.cross_key + self.key_offset, dim=-1)
        logits = rope.move(queries * self.sharpness.exp(), positions) @ rope.move(keys, torch.arange(num_tokens)).mT
        # The clamp prevents denormal weights, which make matrix products on a CPU many times slower.
        weights = (logits - logits.detach().amax(-1, keepdim=True)).clamp_min(-40).softmax(-1)
        latents = latents + weights @ span_kv @ self.cross_value
        queries, keys, values = (_apply_rms_norm(latents) @ self.self_inputs).chunk(3, -1)
        latents = latents + functional.scaled_dot_product_attention(queries, keys, values) @ self.self_output

        positions = positions.repeat(num_layers * num_kv_heads)
        return CompactSpan(
            counts=torch.full((num_layers, num_kv_heads), slots_per_head, device=device),
            keys=(latents @ self.key_head).flatten(0, 2),
            values=(latents @ self.value_head).flatten(0, 2),
            bias=torch.zeros_like(positions),
            positions=positions,
        )


def _apply_rms_norm(vectors: Tensor) -> Tensor:
    return functional.rms_norm(vectors, vectors.shape[-1:])
