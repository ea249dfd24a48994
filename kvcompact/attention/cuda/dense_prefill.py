"""Attention of a long prefill chunk over its past raw tokens, by PyTorch's fastest kernel on copies of their pages.

cuDNN builds a plan for every new shape, so all calls use one tile shape. The paged kernel covers the remaining slots,
and each tile's result is merged into its output by log-sum-exp. The workspace is one tile, whatever the context length.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from kvcompact.attention.backend import AttentionSpec, RequestAttentionInput
from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.kernels.cuda.common import COMPILER_OPTIONS
from kvcompact.kernels.cuda.merge import merge_tile
from kvcompact.settings import PAGE_SLOTS

QUERY_TILE_TOKENS = 2048
KV_TILE_SLOTS = 16384
# The last query tile overlaps the previous one. With less useful work than this, the paged kernel is faster.
MIN_TILE_UTILIZATION = 0.85
MERGE_ROWS = 16

DenseAttention = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
"""Maps queries, keys and values, each [1, heads, tokens, head_dim], and a scale to the output and its log-sum-exp."""


def run_cudnn_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    # scaled_dot_product_attention calls this operator, but drops the log-sum-exp.
    output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(queries, keys, values, None, True, scale=scale)
    return output, lse


def run_flash_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values, scale=scale)
    return output, lse


@dataclass(frozen=True)
class DensePrefill:
    attention: DenseAttention
    query_tile_tokens: int = QUERY_TILE_TOKENS
    kv_tile_slots: int = KV_TILE_SLOTS

    def supports_length(self, query_length: int) -> bool:
        """Return whether `query_length` tokens fill the query tiles well enough."""
        padded_length = -(-query_length // self.query_tile_tokens) * self.query_tile_tokens
        return query_length >= max(self.query_tile_tokens, MIN_TILE_UTILIZATION * padded_length)

    def count_slots(self, request: RequestAttentionInput) -> int:
        """Return the number of leading raw slots of `request` for `accumulate_slots` instead of the paged kernel."""
        if not self.supports_length(request.query_length):
            return 0
        raw_slots = request.raw_slots
        return (raw_slots.end - raw_slots.start - request.query_length) // self.kv_tile_slots * self.kv_tile_slots

    def accumulate_slots(
        self,
        output: Tensor,
        lse: Tensor,
        queries: Tensor,
        kv_tensors: KVCacheTensors,
        table: Tensor,
        slots: range,
        scale: float,
    ) -> None:
        """Merge the attention of `queries` over `slots` of `table`, [kv_heads, columns], into `output` and `lse`.

        `queries` and `output` are [tokens, query_heads, head_dim]; `lse` is [tokens, query_heads], in base 2.
        """
        head_dim = queries.shape[2]
        queries = queries.contiguous()  # Otherwise every tile would copy them.
        for first_slot in slots[:: self.kv_tile_slots]:
            first_column, offset = divmod(first_slot, PAGE_SLOTS)
            page_ids = table[:, first_column : first_column + self.kv_tile_slots // PAGE_SLOTS + 1].flatten()
            keys, values = (
                pool.index_select(0, page_ids).view(1, len(table), -1, head_dim).narrow(2, offset, self.kv_tile_slots)
                for pool in (kv_tensors.keys, kv_tensors.values)
            )
            self.accumulate_tile(output, lse, queries, keys, values, scale)

    def accumulate_tile(
        self, output: Tensor, lse: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> None:
        """Do the same for `keys` and `values`, [1, kv_heads, slots, head_dim], whose shape should rarely change."""
        num_tokens, query_heads, head_dim = queries.shape
        # Strides are part of a cuDNN plan's key, so they must not vary either.
        queries = queries.contiguous()
        for first_token in range(0, num_tokens, self.query_tile_tokens):
            tile_start = min(first_token, num_tokens - self.query_tile_tokens)
            tile = queries[tile_start : tile_start + self.query_tile_tokens].transpose(0, 1)[None]
            tile_output, tile_lse = self.attention(tile, keys, values, scale)
            first_row = (first_token - tile_start) * query_heads
            num_rows = self.query_tile_tokens * query_heads
            merge_tile[(-((first_row - num_rows) // MERGE_ROWS),)](
                output[tile_start:], lse[tile_start:], tile_output.transpose(1, 2).contiguous(),
                tile_lse.contiguous(), first_row, num_rows, QUERY_HEADS=query_heads, DIM=head_dim,
                BLOCK_D=1 << (head_dim - 1).bit_length(), BLOCK_M=MERGE_ROWS, **COMPILER_OPTIONS,
            )  # fmt: skip


def select_dense_prefill(kv_tensors: KVCacheTensors, spec: AttentionSpec, capability: int) -> DensePrefill | None:
    """Choose cuDNN from sm_90 on, and PyTorch's FlashAttention-2 on older GPUs. Return None if that cannot run."""
    # Both operators take heads of a multiple of 8 channels; scaled_dot_product_attention pads the others itself.
    if spec.sliding_window or not kv_tensors.keys.is_cuda or kv_tensors.head_dim % 8:
        return None
    queries, keys = (
        kv_tensors.keys.new_empty(1, heads, 64, kv_tensors.head_dim)
        for heads in (spec.num_query_heads, spec.num_kv_heads)
    )
    params = SDPAParams(queries, keys, keys, None, 0.0, False, True)
    if capability >= 90:
        return DensePrefill(run_cudnn_attention) if can_use_cudnn_attention(params) else None
    return DensePrefill(run_flash_attention) if can_use_flash_attention(params) else None
