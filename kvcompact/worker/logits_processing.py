"""Applies the penalties, biases and token masks of a batch to its logits."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvcompact.attention.upload import copy_to_device
from kvcompact.core.sampling import SamplingInput


class _SparseUpdate:
    """Collects one value for each of some (row, token id) pairs of a logits tensor."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._indices: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def add_entries(self, row: int, token_ids: Collection[int], values: ArrayLike) -> None:
        if len(token_ids):
            id_array = token_ids if isinstance(token_ids, np.ndarray) else np.fromiter(token_ids, np.int64)
            self._indices.append(row * self._logits.shape[1] + id_array)
            self._values.append(np.full(len(token_ids), values, np.float32))

    def upload_entries(self) -> list[Tensor]:
        """Return the flat indices and the values, or an empty list if there are none."""
        device = self._logits.device
        return [copy_to_device(np.concatenate(parts), device) for parts in (self._indices, self._values) if parts]


def apply_logits_processors(logits: Tensor, inputs: list[SamplingInput]) -> None:
    """Modify contiguous `logits`, [inputs, vocab_size], in place."""
    repetition_penalties = _SparseUpdate(logits)
    offsets = _SparseUpdate(logits)
    allowed_masks = {}
    for row, row_input in enumerate(inputs):
        if (adjustments := row_input.adjustments) is None:
            continue
        params = row_input.params
        output_counts = adjustments.output_token_counts
        if params.repetition_penalty != 1:
            repetition_penalties.add_entries(row, adjustments.prompt_token_ids, params.repetition_penalty)
            repetition_penalties.add_entries(row, output_counts, params.repetition_penalty)
        if params.frequency_penalty or params.presence_penalty:
            counts = np.fromiter(output_counts.values(), np.float32)
            offsets.add_entries(row, output_counts, -(params.frequency_penalty * counts + params.presence_penalty))
        offsets.add_entries(row, params.logit_bias, list(params.logit_bias.values()))
        offsets.add_entries(row, adjustments.banned_token_ids, -np.inf)
        if adjustments.allowed_mask is not None:
            allowed_masks[row] = adjustments.allowed_mask

    flat_logits = logits.view(-1)
    if entries := repetition_penalties.upload_entries():
        indices, penalties = entries
        repeated = flat_logits[indices]
        flat_logits[indices] = torch.where(repeated > 0, repeated / penalties, repeated * penalties)
    if entries := offsets.upload_entries():
        flat_logits.index_add_(0, *entries)
    if allowed_masks:
        rows = copy_to_device(np.array(list(allowed_masks)), logits.device)
        is_allowed = copy_to_device(np.stack(list(allowed_masks.values())), logits.device)
        logits[rows] = logits[rows].where(is_allowed, -torch.inf)
