"""Compares the engine's forward pass with a trace of the unmodified transformers model, layer by layer.

The probe has shown that the two attention functions are equal. It remains to show that they get equal inputs when
tokens are batched as the engine batches them, and when their positions are shifted, as they are by a compaction.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kvcompact.models.probe import (
    NUM_SEQUENCES,
    SEQUENCE_LENGTH,
    AttentionCall,
    ForwardTrace,
    ProbeError,
    compute_relative_error,
    flatten_tokens,
)
from kvcompact.models.rope_detection import POSITION_SHIFT, RopeLayout

if TYPE_CHECKING:
    from kvcompact.models.transformers_adapter import LayerInput, TransformersModel

# The number of new tokens per step and sequence. The majority of tokens do not follow their predecessor in the flat
# batch, so state that passes between tokens outside attention changes the median error.
STEP_LENGTHS = ((2, 1), (1, 2), (1, 1))


class _ProbeStates:
    """The recurrent states of the probe's sequences, [layers, sequences, size]."""

    def __init__(self, initial_state: Tensor) -> None:
        self.query_lengths: Sequence[int] = ()
        self._states = initial_state[:, None].repeat(1, NUM_SEQUENCES, 1)

    def read_states(self, layer_index: int, request_indices: Tensor) -> Tensor:
        return self._states[layer_index, request_indices]

    def write_states(self, layer_index: int, request_indices: Tensor, states: Tensor) -> None:
        self._states[layer_index, request_indices] = states


@torch.no_grad()
def check_parity(
    model: "TransformersModel",
    trace: ForwardTrace,
    shifted_trace: ForwardTrace,
    rope_layouts: Mapping[int, RopeLayout | None],
    tolerance: float,
) -> None:
    """Raise ProbeError unless chunked prefill and decoding, POSITION_SHIFT positions later, reproduce `trace`."""
    calls = dict(zip(rope_layouts, trace.calls, strict=True))
    layer_inputs, logits = _run_steps(model, trace, calls)
    errors = {}
    for (index, call), shifted_call in zip(calls.items(), shifted_trace.calls, strict=True):
        queries, keys, values = layer_inputs[index]
        # A query's norm may depend on its position, which the engine passes to the model unchanged.
        query_norms = flatten_tokens(shifted_call.queries).norm(dim=-1, keepdim=True)
        expected_queries = query_norms * normalize(_shift_vectors(call.queries, rope_layouts[index]), dim=-1)
        errors[f"queries of layer {index}"] = compute_relative_error(queries, expected_queries)
        errors[f"keys of layer {index}"] = compute_relative_error(keys, _shift_vectors(call.keys, rope_layouts[index]))
        errors[f"values of layer {index}"] = compute_relative_error(values, flatten_tokens(call.values))
    errors["logits"] = compute_relative_error(logits, trace.logits.flatten(0, 1))
    for description, error in errors.items():
        if error > tolerance:
            raise ProbeError(
                f"the {description} differ from those of transformers when two sequences are prefilled in chunks at "
                f"shifted positions (relative error {error:.2g} exceeds {tolerance}), so it has state or "
                "position information outside its attention"
            )


def _shift_vectors(vectors: Tensor, layout: RopeLayout | None) -> Tensor:
    vectors = flatten_tokens(vectors)
    return layout.rope.move(layout.reorder_channels(vectors), torch.tensor(POSITION_SHIFT)) if layout else vectors


def _run_steps(
    model: "TransformersModel", trace: ForwardTrace, calls: Mapping[int, AttentionCall]
) -> tuple[dict[int, list[Tensor]], Tensor]:
    """Return each layer's queries, keys and values, and the logits, with the tokens in the order of `trace`."""
    states = _ProbeStates(model.linear_attention.create_zero_state(model.device)) if model.linear_attention else None
    layer_inputs = {
        index: [torch.zeros_like(flatten_tokens(vectors)) for vectors in (call.queries, call.keys, call.values)]
        for index, call in calls.items()
    }
    logits = torch.zeros_like(trace.logits.flatten(0, 1), dtype=torch.float32)
    token_indices = torch.arange(trace.token_ids.numel(), device=model.device).view_as(trace.token_ids)
    chunks = [row.split(lengths) for row, lengths in zip(token_indices, zip(*STEP_LENGTHS, strict=True), strict=True)]
    steps = list(zip(*chunks, strict=True))
    # Only recurrent layers need one step to finish before the next. A single batch of all the chunks is faster, and
    # holds the same tokens as the traced batch, so that formats which quantize activations choose the same scales.
    for step_chunks in steps if states else [sum(steps, ())]:
        indices = torch.cat(step_chunks)

        def record_layer(layer: "LayerInput", indices: Tensor = indices) -> Tensor:
            for buffer, vectors in zip(
                layer_inputs[layer.layer_index], (layer.queries, layer.keys, layer.values), strict=True
            ):
                buffer[indices] = vectors.transpose(0, 1).float()
            # The traced output keeps 16-bit rounding errors from growing with depth.
            return calls[layer.layer_index].output.flatten(0, 1)[indices]

        if states:
            states.query_lengths = [len(chunk) for chunk in step_chunks]
        positions = POSITION_SHIFT + indices % SEQUENCE_LENGTH
        token_ids = trace.token_ids.flatten()[indices]
        logits_indices = indices.argsort(descending=True)
        logits[indices[logits_indices]] = model.forward(token_ids, positions, record_layer, logits_indices, states)
    return layer_inputs, logits
