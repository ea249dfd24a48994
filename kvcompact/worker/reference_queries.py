"""Computes reference queries for compactors that need them, by prompting the model to repeat a span."""

import torch
from torch import Tensor

from kvcompact.attention.dense import AttentionState, build_causal_mask, compute_grouped_attention
from kvcompact.compactors.base import References, SpanKV
from kvcompact.models.transformers_adapter import LayerInput, TransformersModel
from kvcompact.tokenization.chat import ChatTokenizer

REPEAT_INSTRUCTION = "\n\nRepeat the text above exactly."


def compute_reference_queries(
    model: TransformersModel, tokenizer: ChatTokenizer, span: SpanKV, token_ids: list[int], query_window: int = 0
) -> References:
    """Return the queries with which the model repeats `token_ids`, the tokens of `span`.

    The input is a chat header, the repeat instruction and `token_ids`. In the global layers, the KV of `span` is
    inserted between the header and the instruction. With `query_window`, the input after the header is that many final
    tokens of the span instead, and the KV of the tokens before them is inserted.
    """
    config = model.config
    header_ids = tokenizer.encode_context("").token_ids
    header_length = len(header_ids)
    query_ids = (
        token_ids[-query_window:] if query_window else tokenizer.encode_question(".", REPEAT_INSTRUCTION) + token_ids
    )
    input_ids = header_ids + query_ids
    num_inserted_tokens = max(1, len(token_ids) - query_window)
    positions = torch.arange(len(input_ids), device=model.device)
    positions[header_length:] += num_inserted_tokens
    span_keys = model.shape.rope.move(
        span.keys[:, :, :num_inserted_tokens], header_length + torch.arange(num_inserted_tokens)
    )
    span_values = span.values[:, :, :num_inserted_tokens]
    reference_queries = []
    outside_lse = []

    def attend_layer(layer: LayerInput) -> Tensor:
        logit_params = layer.logit_params
        queries = layer.queries.unflatten(0, (len(layer.keys), -1))
        source_layer = config.get_kv_source_layer(layer.layer_index)
        is_sliding = source_layer in config.sliding_layers
        mask = build_causal_mask(positions, positions, config.sliding_window) if is_sliding else None
        state = compute_grouped_attention(queries, layer.keys, layer.values, mask, logit_params, causal=not is_sliding)
        output, lse = state.add_sinks(logit_params.sinks)
        if not is_sliding:
            # Only the tokens after the header attend to the span.
            queries = queries[:, :, header_length:]
            outside_state = AttentionState(output[:, :, header_length:], lse[:, :, header_length:])
            if layer.layer_index == source_layer:
                scaled_queries = queries.float() * logit_params.scale
                shifted_queries = model.shift_positions(source_layer, scaled_queries, torch.tensor(-header_length))
                reference_queries.append(shifted_queries.flatten(1, 2))
                outside_lse.append(outside_state.lse.flatten(1))
            index = config.global_layers.index(source_layer)
            span_state = compute_grouped_attention(queries, span_keys[index], span_values[index], None, logit_params)
            output[:, :, header_length:] = outside_state.merge_state(span_state).output
        return output.flatten(0, 1).transpose(0, 1).to(layer.queries.dtype)

    model.forward(torch.tensor(input_ids, device=model.device), positions, attend_layer, positions[:0])
    return References(torch.stack(reference_queries), torch.stack(outside_lse), len(input_ids))
