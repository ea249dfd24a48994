"""Encodes blocks of keys as sign bits, from which a query estimates its logits without reading the keys.

A key, with RoPE applied, is its block's mean plus a residual r. With P for `query_projection`, the code is the sign of
x = (r * key_scales) @ P, and the estimate of q . r is `scale * ((q @ P) . sign(x))`. The scale |x|^2 / |x|_1 makes that
estimate unbiased (the estimator of RaBitQ, arXiv 2405.12497).
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.kernels.int8 import INT8_MAX
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS


@dataclass(frozen=True)
class SketchTensors:
    """A pool of sketch blocks. Heads are the KV heads of the global layers, numbered layer by layer.

    The first SINK_TOKENS tokens of a request are always fetched. They are outside the means, and their scales are 0.
    """

    codes: Tensor  # [blocks, heads, tokens, code_bits / 8] uint8. Bit j of byte b is 1 if x[8 * b + j] > 0.
    scales: Tensor  # [blocks, heads, tokens] int8, at least 0
    means: Tensor  # [blocks, heads, 2, head_dim] int8: the mean key and the mean value
    factors: Tensor  # [blocks, heads, 3] float32: the multipliers of the two means and of the scales
    key_scales: Tensor  # [heads, 1, head_dim] float32
    query_projection: Tensor  # [heads, head_dim, code_bits] float32

    @classmethod
    def create_empty(cls, num_blocks: int, num_heads: int, head_dim: int, code_bits: int, device: torch.device) -> Self:
        def allocate(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(num_blocks, num_heads, *shape, dtype=dtype, device=device)

        return cls(
            allocate(SKETCH_BLOCK_TOKENS, code_bits // 8, dtype=torch.uint8),
            allocate(SKETCH_BLOCK_TOKENS, dtype=torch.int8),
            allocate(2, head_dim, dtype=torch.int8),
            allocate(3, dtype=torch.float32),
            torch.zeros(num_heads, 1, head_dim, device=device),
            torch.zeros(num_heads, head_dim, code_bits, device=device),
        )

    @property
    def code_bits(self) -> int:
        return self.query_projection.shape[-1]

    def set_projections(self, query_rms: Tensor, residual_rms: Tensor) -> None:
        """Build the projections from per-channel statistics, each [heads, head_dim].

        They keep the `code_bits` channels that contribute most to a logit, scale each so that queries and residuals
        have equal magnitudes in it, and apply one fixed random rotation.
        """
        query_rms = query_rms.clamp_min(1e-6)
        residual_rms = residual_rms.clamp_min(1e-6)
        channels = (query_rms * residual_rms).topk(self.code_bits).indices.sort().values
        noise = torch.randn(self.code_bits, self.code_bits, generator=torch.Generator().manual_seed(0), device="cpu")
        rotation = torch.linalg.qr(noise).Q.to(query_rms.device)
        projection = torch.nn.functional.one_hot(channels, query_rms.shape[1]).float().mT @ rotation
        self.key_scales.copy_((query_rms / residual_rms)[:, None])
        self.query_projection.copy_(projection * self.key_scales.mT.rsqrt())

    def write_blocks(self, block_ids: Tensor, keys: Tensor, values: Tensor, is_first_block: Tensor) -> None:
        """Encode `keys` and `values`, [heads, blocks, tokens, head_dim], into `block_ids`."""
        token_indices = torch.arange(SKETCH_BLOCK_TOKENS, device=keys.device)
        is_sketched = (~is_first_block[:, None] | (token_indices >= SINK_TOKENS)).float()
        mean_weights = (is_sketched / is_sketched.sum(1, keepdim=True))[:, None]
        keys = keys.float()
        means, mean_factors = _quantize_rows(torch.cat((mean_weights @ keys, mean_weights @ values.float()), 2))
        # The residual is relative to the quantized mean, so rounding the mean adds no error.
        residuals = keys - (means * mean_factors)[:, :, :1]
        projected = (residuals.flatten(1, 2) * self.key_scales @ self.query_projection).unflatten(
            1, (-1, SKETCH_BLOCK_TOKENS)
        )
        l1_norms = torch.linalg.vector_norm(projected, 1, -1).clamp_min(1e-20)
        scales, scale_factors = _quantize_rows(
            torch.linalg.vector_norm(projected, 2, -1).square() / l1_norms * is_sketched
        )
        bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=keys.device)
        codes = ((projected > 0).unflatten(-1, (-1, 8)) * bit_values).sum(-1, dtype=torch.uint8)
        factors = torch.cat((mean_factors[..., 0], scale_factors), -1)
        for pool, source in ((self.codes, codes), (self.scales, scales), (self.means, means), (self.factors, factors)):
            pool.index_copy_(0, block_ids, source.transpose(0, 1))


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and, with a last dimension of 1, the factors that scale them back."""
    factors = rows.abs().amax(-1, keepdim=True).clamp_min(1e-20) / INT8_MAX
    return (rows / factors).round().to(torch.int8), factors
