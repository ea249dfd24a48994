"""Measures the channel magnitudes of a model's queries and keys, from which the sketch's projections are built.

They come from one fixed text, so a block's sketch depends only on its own keys and can be rebuilt at any time.
"""

import torch
from torch import Tensor

from kvcompact.attention.dense import build_causal_mask, compute_grouped_attention
from kvcompact.config.offload import SKETCH_BLOCK_TOKENS
from kvcompact.kv_cache.compaction_schedule import SINK_TOKENS
from kvcompact.models.transformers_adapter import LayerInput, TransformersModel
from kvcompact.tokenization.chat import ChatTokenizer

NUM_CALIBRATION_BLOCKS = 3
CALIBRATION_TEXT = """\
The survey team left the harbour on 14 March, with two boats and supplies for nine days. Nobody had charted the northern
inlet since the flood, so they took a sounding every fifty metres and wrote each one down twice. "If the channel has
moved," said the pilot, "the ferry will need a new route by summer." By the third evening they had found a sandbar that
was on no map, and the wind had turned against them. What should they report, and to whom?

def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged

{"tool": "find_order", "arguments": {"order_id": "7f3a-91c2-40de", "include_items": true}}
{"status": "shipped", "total": 184.25, "items": [{"sku": "BX-20417", "count": 3}], "updated": "2024-11-02T08:15:00Z"}

$ grep -rn "timeout" src/ | head
src/client.py:88: raise TimeoutError(f"no reply after {timeout} s")

Summarise the findings in three points. First, the depth at the entrance fell from 6.2 to 4.8 metres. Second, the old
buoys are in the wrong positions. Third, dredging would cost about 310,000 and take five weeks, if the weather holds.
"""


def measure_channel_magnitudes(model: TransformersModel, tokenizer: ChatTokenizer | None) -> tuple[Tensor, Tensor]:
    """Return the RMS of the queries and of the keys' residuals from their block means, each [heads, head_dim].

    With no `tokenizer`, the bytes of the text serve as token ids.
    """
    config = model.config
    text_ids = tokenizer.encode_raw(CALIBRATION_TEXT).token_ids if tokenizer else list(CALIBRATION_TEXT.encode())
    indices = torch.arange(SINK_TOKENS + NUM_CALIBRATION_BLOCKS * SKETCH_BLOCK_TOKENS, device=model.device)
    token_ids = torch.tensor(text_ids, device=model.device)[indices % len(text_ids)] % model.vocab_size
    # The blocks are spread over the trained window, so that the slow RoPE channels are seen at several angles.
    gap = max(0, config.max_position_embeddings - len(indices)) // NUM_CALIBRATION_BLOCKS
    positions = indices + (indices - SINK_TOKENS).clamp_min(0) // SKETCH_BLOCK_TOKENS * gap
    statistics = torch.zeros(2, len(config.global_layers), config.num_kv_heads, config.head_dim, device=model.device)
    query_power, residual_power = statistics

    def attend_layer(layer: LayerInput) -> Tensor:
        queries = layer.queries.unflatten(0, (len(layer.keys), -1))
        source_layer = config.get_kv_source_layer(layer.layer_index)
        is_global = source_layer in config.global_layers
        if is_global:
            index = config.global_layers.index(source_layer)
            # Layers that share KV add their queries to one total. A head's overall scale does not affect its sketch.
            query_power[index] += queries[:, :, SINK_TOKENS:].float().square().mean((1, 2))
            blocks = layer.keys[:, SINK_TOKENS:].float().unflatten(1, (-1, SKETCH_BLOCK_TOKENS))
            residual_power[index] = blocks.var(2).mean(1)
        mask = build_causal_mask(indices, indices, 0 if is_global else config.sliding_window)
        state = compute_grouped_attention(queries, layer.keys, layer.values, mask, layer.logit_params)
        output = state.add_sinks(layer.logit_params.sinks).output
        return output.flatten(0, 1).transpose(0, 1).to(layer.queries.dtype)

    model.forward(token_ids, positions, attend_layer, indices[:0])
    return query_power.flatten(0, 1).sqrt(), residual_power.flatten(0, 1).sqrt()
