"""Reads a tied input embedding from the packed output layer, so that packing does not duplicate that matrix."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from kvcompact.models.linear import LinearShard
from kvcompact.models.module_wrapper import HooklessModule


class PackedEmbedding(HooklessModule):
    def __init__(self, embedding: nn.Embedding, select_rows: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._select_rows = select_rows
        # Model code reads the dtype and device from `weight`.
        self.weight = nn.Parameter(embedding.weight.new_empty(0), requires_grad=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._select_rows(token_ids)


def has_tied_embedding(model: Any) -> bool:
    """Call this before packing. A subclass of `nn.Embedding`, which may scale its output, does not count."""
    embedding = model.get_input_embeddings()
    return type(embedding) is nn.Embedding and embedding.weight is getattr(
        model.get_output_embeddings(), "weight", None
    )


def share_packed_embedding(model: Any) -> None:
    """Replace the tied embedding of `model`, unless its output layer is unpacked or in oneDNN's opaque layout."""
    head = model.get_output_embeddings()
    if isinstance(head, LinearShard) and (select_rows := getattr(head.merged.matmul, "select_rows", None)):
        model.set_input_embeddings(PackedEmbedding(model.get_input_embeddings(), select_rows))
