"""Finds the parts of a transformers model by their structure, since attribute names differ between families."""

from typing import Any

import torch
from torch import Tensor, nn


def find_decoder_layers(module: Any) -> nn.ModuleList:
    """Return the list of decoder layers: the text decoder's ModuleList with the largest parameter count."""
    module_lists = [child for child in find_text_decoder(module).modules() if isinstance(child, nn.ModuleList)]
    return max(module_lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def find_text_decoder(module: Any) -> Any:
    decoder = module.get_decoder()
    # Some models name their output projection `decoder`.
    return module.base_model if isinstance(decoder, nn.Linear) else decoder


def remove_multimodal_encoders(module: Any) -> None:
    """Remove the vision and audio encoders from `module` in place, leaving the text decoder."""
    base_model = module.base_model
    decoder = find_text_decoder(module)
    if decoder in base_model.children():
        for name in [name for name, child in base_model.named_children() if child is not decoder]:
            setattr(base_model, name, None)


def find_norm_weights(layers: nn.ModuleList) -> list[Tensor]:
    """Return the weight of one norm per layer that has a norm: `input_layernorm`, else the first registered."""
    weights = []
    for layer in layers:
        norms = (child for child in layer.modules() if "Norm" in type(child).__name__)
        candidates = (getattr(norm, "weight", None) for norm in (getattr(layer, "input_layernorm", None), *norms))
        weights += [weight for weight in candidates if weight is not None][:1]
    return weights


def find_frequency_tables(module: Any) -> list[Tensor]:
    """Return float64 copies of the text decoder's distinct RoPE frequency tables, the global layers' first."""
    buffers = [(name, buffer) for name, buffer in find_text_decoder(module).named_buffers() if "inv_freq" in name]
    tables: list[Tensor] = []
    for _, buffer in sorted(buffers, key=lambda item: not item[0].endswith("full_attention_inv_freq")):
        table = buffer.to(torch.float64, copy=True)
        if table.dim() == 1 and not any(table.equal(other) for other in tables):
            tables.append(table)
    return tables


def freeze_frequency_tables(module: Any, num_positions: int) -> None:
    """Make each rotary embedding whose table depends on the sequence length keep the table for `num_positions`."""
    for rotary in find_text_decoder(module).modules():
        rope_type = getattr(rotary, "rope_type", None)
        rope_types = rope_type if isinstance(rope_type, dict) else {None: rope_type}
        for layer_type in [name for name, value in rope_types.items() if value in ("longrope", "dynamic")]:
            # transformers selects the table in the forward pass, and updates it only for these two values of rope_type.
            last_position = torch.tensor([[num_positions - 1]], device=module.device)
            rotary(last_position.float(), last_position, **({"layer_type": layer_type} if layer_type else {}))
            rotary.rope_type = rotary.rope_type | {layer_type: "default"} if layer_type else "default"
