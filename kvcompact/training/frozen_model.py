"""Runs the frozen base model on a span or on probes, after a context of raw or compacted KV."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from kvcompact.attention.dense import build_causal_mask
from kvcompact.compactors.base import CompactSpan, SpanKV
from kvcompact.models.linear_attention import SharedInitialState
from kvcompact.models.transformers_adapter import LayerInput, TransformersModel
from kvcompact.training.attention import CandidateSlots, SlotTensors, compute_layer_attention

KVByLayer = dict[int, tuple[Tensor, Tensor]]
"""The keys without RoPE and the values of each layer that stores KV, by layer index."""


@dataclass(frozen=True)
class UncompactedSpan(SpanKV):
    """A span's KV in the global layers, together with the state of the layers that are never compacted."""

    kv_by_layer: KVByLayer = field(default_factory=dict)  # Includes the sliding-window layers.
    recurrent_state: Tensor | None = None  # The state of the recurrent layers after the span's last token.


@dataclass(frozen=True)
class AttentionContext:
    """The KV between the chat header and the new tokens: compacted slots, followed by a raw span."""

    compacted: CompactSpan | None = None  # Its positions are relative to the end of the header.
    compacted_length: float = 0  # The number of positions that `compacted` occupies.
    raw_span: UncompactedSpan | None = None
    # Sliding-window and recurrent layers are never compacted, and use this span instead of `compacted`.
    sliding_span: UncompactedSpan | None = None
    candidates: list[CandidateSlots] | None = None  # One entry per global layer.


class FrozenModelRunner:
    def __init__(self, model: TransformersModel, header_ids: list[int]) -> None:
        self.model = model
        self._global_indices = {layer: index for index, layer in enumerate(model.config.global_layers)}
        self._header: UncompactedSpan | None = None
        self.header_length = 0
        if header_ids:
            self._header = self.prefill_span(header_ids, AttentionContext())
            self.header_length = len(header_ids)

    @torch.no_grad()
    def prefill_span(self, token_ids: list[int], context: AttentionContext) -> UncompactedSpan:
        """Return the KV and the recurrent state of `token_ids` after `context`."""
        kv_by_layer: KVByLayer = {}
        _, states = self._run_model([token_ids], context, kv_by_layer)
        keys = torch.stack([kv_by_layer[layer][0] for layer in self._global_indices])
        values = torch.stack([kv_by_layer[layer][1] for layer in self._global_indices])
        # Views of the stacked tensors replace the originals, so that each layer is stored once.
        kv_by_layer |= {layer: (keys[index], values[index]) for layer, index in self._global_indices.items()}
        recurrent_state = torch.stack(states.final_states) if states else None
        return UncompactedSpan(keys, values, kv_by_layer=kv_by_layer, recurrent_state=recurrent_state)

    def compute_logits(self, probes: list[list[int]], context: AttentionContext) -> Tensor:
        """Return the logits for every token of the concatenated `probes`, which do not attend to one another."""
        return self._run_model(probes, context, None)[0]

    def _run_model(
        self, sequences: list[list[int]], context: AttentionContext, kv_output: KVByLayer | None
    ) -> tuple[Tensor, SharedInitialState | None]:
        """Run `sequences` as one batch. If `kv_output` is not None, store their KV there and compute no logits."""
        model = self.model
        device = model.device
        raw_length = context.raw_span.keys.shape[2] if context.raw_span else 0
        start = self.header_length + round(context.compacted_length) + raw_length
        offsets = torch.cat([torch.arange(len(sequence)) for sequence in sequences]).to(device)
        positions = start + offsets
        sequence_ids = (offsets == 0).cumsum(0)
        compacted_heads = self._split_by_head(context.compacted) if context.compacted else None

        @cache
        def build_raw_context(is_global: bool) -> tuple[list[tuple[UncompactedSpan, Tensor]], Tensor]:
            """Return a layer's raw spans with their positions, and its mask over the new tokens and those spans."""
            last_span = context.raw_span if is_global else context.raw_span or context.sliding_span
            spans = [
                (span, torch.arange(end - span.keys.shape[2], end, device=device))
                for span, end in ((self._header, self.header_length), (last_span, start))
                if span
            ]
            key_positions = torch.cat([positions, *(span_positions for _, span_positions in spans)])
            mask = build_causal_mask(positions, key_positions, 0 if is_global else model.config.sliding_window)
            mask[:, : len(positions)].masked_fill_(sequence_ids[:, None] != sequence_ids, -torch.inf)
            return spans, mask

        def attend_layer(layer: LayerInput) -> Tensor:
            source_layer = model.config.get_kv_source_layer(layer.layer_index)
            index = self._global_indices.get(source_layer)
            if kv_output is not None:
                kv_output[source_layer] = model.shift_positions(source_layer, layer.keys, -positions), layer.values
            spans, mask = build_raw_context(index is not None)
            keys = [layer.keys]
            values = [layer.values]
            for span, span_positions in spans:
                span_keys, span_values = span.kv_by_layer[source_layer]
                keys.append(model.shift_positions(source_layer, span_keys, span_positions))
                values.append(span_values)
            raw_slots = SlotTensors(torch.cat(keys, 1), torch.cat(values, 1), mask)
            if index is None or compacted_heads is None:
                return compute_layer_attention(layer, raw_slots, None, None)
            candidates = context.candidates[index] if context.candidates else None
            return compute_layer_attention(layer, raw_slots, compacted_heads[index], candidates)

        token_ids = torch.tensor([token_id for sequence in sequences for token_id in sequence], device=device)
        logit_rows = torch.arange(len(token_ids) if kv_output is None else 0, device=device)
        states = self._create_recurrent_states(sequences, context)
        return model.forward(token_ids, positions, attend_layer, logit_rows, states), states

    def _create_recurrent_states(
        self, sequences: list[list[int]], context: AttentionContext
    ) -> SharedInitialState | None:
        """Start every sequence from the state at the end of `context`. Return None with no recurrent layers."""
        if not self.model.linear_attention:
            return None
        last_span = context.raw_span or context.sliding_span or self._header
        state = last_span.recurrent_state if last_span else None
        if state is None:
            state = self.model.linear_attention.create_zero_state(self.model.device)
        return SharedInitialState(state, [len(sequence) for sequence in sequences])

    def _split_by_head(self, compacted: CompactSpan) -> list[list[SlotTensors]]:
        """Apply RoPE to the keys of `compacted`, and return its slots indexed by global layer and KV head."""
        num_kv_heads = compacted.counts.shape[1]
        positions = compacted.positions + self.header_length
        if self.model.nope_layers:
            nope_layers = torch.tensor(self.model.nope_layers, device=positions.device)
            positions = positions.masked_fill(torch.isin(compacted.heads // num_kv_heads, nope_layers), 0)
        keys = self.model.rope.move(compacted.keys, positions)
        counts = compacted.counts.flatten().tolist()
        heads = list(map(SlotTensors, keys.split(counts), compacted.values.split(counts), compacted.bias.split(counts)))
        return [heads[first : first + num_kv_heads] for first in range(0, len(heads), num_kv_heads)]
