"""Samples the next token of every row of a batch of logits, with one device read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvcompact.attention.upload import copy_to_device
from kvcompact.core.sampling import SampledToken, SamplingInput, SamplingParams
from kvcompact.worker.logits_processing import apply_logits_processors

# Probabilities become integers, relative to the most likely token's. Integer prefix sums are exact in any order of
# addition, so a draw does not depend on the batch, and a token with probability 0 is never drawn.
MAX_WEIGHT = 2**40
# Temperatures below this would be 0 in float32.
MIN_TEMPERATURE = 1e-30


class SampledBatch:
    """The token of each row of `logits`: the known one, or else a sampled one. Creating it does not read the device.

    Log-probabilities are those of the unmodified `logits`, before any sampling parameter applies.
    """

    def __init__(self, logits: Tensor, inputs: Sequence[SamplingInput]) -> None:
        self._top_counts = [row_input.params.top_logprobs for row_input in inputs]
        self.token_ids = _select_tokens(logits, inputs)
        token_ids = self.token_ids[:, None]
        logprobs = logits.log_softmax(-1)
        chosen_logprobs = logprobs.gather(1, token_ids)
        if top_count := max(self._top_counts):
            top_logprobs, top_ids = logprobs.topk(top_count)
            token_ids = torch.cat((token_ids, top_ids), 1)
            chosen_logprobs = torch.cat((chosen_logprobs, top_logprobs), 1)
        self._host_results = torch.stack((token_ids.double(), chosen_logprobs.double())).to("cpu", non_blocking=True)
        self._copy_event = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def read_tokens(self) -> list[SampledToken]:
        """Wait for this batch, but not for the work that was queued after it."""
        if self._copy_event:
            self._copy_event.synchronize()
        token_ids, logprobs = self._host_results.numpy()
        token_ids = token_ids.astype(np.int64)
        top_pairs: list[tuple[tuple[int, float], ...]] = [()] * len(token_ids)
        if token_ids.shape[1] > 1:
            rows = zip(token_ids[:, 1:].tolist(), logprobs[:, 1:].tolist(), self._top_counts, strict=True)
            top_pairs = [tuple(zip(ids, values, strict=True))[:count] for ids, values, count in rows]
        return list(map(SampledToken, token_ids[:, 0].tolist(), logprobs[:, 0].tolist(), top_pairs))


def sample_tokens(logits: Tensor, inputs: Sequence[SamplingInput]) -> list[SampledToken]:
    return SampledBatch(logits, inputs).read_tokens() if inputs else []


def _select_tokens(logits: Tensor, inputs: Sequence[SamplingInput]) -> Tensor:
    known_ids_by_row = {}
    inputs_by_row = {}  # The rows for which the argmax of `logits` is not enough.
    for row, row_input in enumerate(inputs):
        if row_input.known_token_id is not None:
            known_ids_by_row[row] = row_input.known_token_id
        elif row_input.params.temperature or row_input.adjustments:
            inputs_by_row[row] = row_input
    token_ids = logits.argmax(-1)
    if known_ids_by_row:
        rows, known_ids = copy_to_device(
            np.array([list(known_ids_by_row), list(known_ids_by_row.values())]), logits.device
        )
        token_ids[rows] = known_ids
    if inputs_by_row:
        rows = copy_to_device(np.array(list(inputs_by_row)), logits.device)
        sampled_inputs = list(inputs_by_row.values())
        processed_logits = logits.index_select(0, rows)
        apply_logits_processors(processed_logits, sampled_inputs)
        token_ids[rows] = _draw_tokens(processed_logits, sampled_inputs)
    return token_ids


def _draw_tokens(logits: Tensor, inputs: list[SamplingInput]) -> Tensor:
    """Invert the cumulative distribution of each row at its `quantile`. Overwrites `logits`."""
    max_logits, greedy_ids = logits.max(-1, keepdim=True)
    params = [row_input.params for row_input in inputs]
    if not any(row_params.temperature for row_params in params):
        return greedy_ids[:, 0]
    rows = [(row_input.params.temperature, row_input.params.min_p, row_input.quantile) for row_input in inputs]
    temperatures, min_ps, quantiles = copy_to_device(np.array(rows, np.float64), logits.device).split(1, 1)
    weights = logits.sub_(max_logits).div_(temperatures.clamp_min(MIN_TEMPERATURE).float()).exp_()
    weights = weights.mul_(MAX_WEIGHT).nan_to_num_(0).long()
    min_weights = (min_ps * MAX_WEIGHT).long()
    if truncated := [row for row, row_params in enumerate(params) if row_params.top_k or row_params.top_p < 1]:
        indices = copy_to_device(np.array(truncated), logits.device)
        cutoffs = _find_cutoff_weights(weights[indices], [params[row] for row in truncated])
        min_weights[indices] = torch.maximum(min_weights[indices], cutoffs)
    cumulative_weights = weights.masked_fill_(weights < min_weights, 0).cumsum_(-1)
    totals = cumulative_weights[:, -1:]
    targets = torch.minimum((quantiles * totals).long(), totals - 1)
    drawn_ids = torch.searchsorted(cumulative_weights, targets, right=True)
    return torch.where(temperatures > 0, drawn_ids, greedy_ids)[:, 0]


def _find_cutoff_weights(weights: Tensor, params: list[SamplingParams]) -> Tensor:
    """Return the smallest weight of each row, [rows, 1], that `top_k` and then `top_p` keep."""
    vocab_size = weights.shape[1]
    rows = np.array([(min(row_params.top_k or vocab_size, vocab_size), row_params.top_p) for row_params in params])
    top_ks, top_ps = copy_to_device(rows, weights.device).split(1, 1)
    totals = weights.sum(-1, keepdim=True)
    candidate_count = int(rows[:, 0].max())
    if weights.is_cpu and candidate_count == vocab_size:
        # Sorting is slow on a CPU, and a token below this bound cannot be in the nucleus.
        nucleus_bounds = (weights >= ((1 - top_ps) * totals / vocab_size).long()).sum(-1, keepdim=True)
        candidate_count = int(torch.where(top_ks < vocab_size, top_ks, nucleus_bounds).max())
    # A weight has the 24 significant bits of a float32, and 32-bit keys sort in half the passes.
    sorted_weights = weights.float().topk(candidate_count).values.long()
    cumulative_weights = sorted_weights.cumsum(-1)
    last_ranks = top_ks.long().clamp_max(candidate_count) - 1
    totals = torch.where(top_ks < vocab_size, cumulative_weights.gather(1, last_ranks), totals)
    nucleus_ends = torch.searchsorted(cumulative_weights, (top_ps * totals).ceil().long())
    return sorted_weights.gather(1, torch.minimum(nucleus_ends, last_ranks))
