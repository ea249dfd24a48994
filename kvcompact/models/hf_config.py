"""Derives a ModelConfig from a transformers config, and rejects the models that the config shows to be unsupported."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvcompact.config.model import ModelConfig
from kvcompact.errors import UnsupportedModelError

GLOBAL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class LayerSpec:
    """The attention of one decoder layer."""

    num_query_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0  # The number of tokens that a query attends to, itself included; 0 for no limit.
    kv_source: int | None = None  # The index of an earlier layer whose keys and values this layer reads.


def derive_model_config(hf_config: Any, name: str, itemsize: int = 2, max_context: int | None = None) -> ModelConfig:
    """Derive the configuration from `hf_config` alone. A loaded model measures its layers instead."""
    text_config = hf_config.get_text_config()
    check_text_config(text_config, name)
    return build_model_config(read_layer_specs(text_config), text_config, name, itemsize, max_context)


def build_model_config(
    specs: Mapping[int, LayerSpec], text_config: Any, name: str, itemsize: int, max_context: int | None
) -> ModelConfig:
    """Group the attention layers in `specs`. The other layers of `text_config` are recurrent."""
    max_position_embeddings = get_max_position_embeddings(text_config, max_context)
    if all(spec.window >= max_position_embeddings for spec in specs.values()):
        specs = {index: replace(spec, window=0) for index, spec in specs.items()}
    source_specs = {index: spec for index, spec in specs.items() if spec.kv_source is None}
    global_layers = tuple(index for index, spec in source_specs.items() if not spec.window)
    sliding_layers = tuple(index for index, spec in source_specs.items() if spec.window)
    global_spec = specs[(global_layers or sliding_layers)[0]]
    sliding_spec = specs[(sliding_layers or global_layers)[0]]
    for index, spec in specs.items():
        source = index if spec.kv_source is None else spec.kv_source
        expected = global_spec if source in global_layers else sliding_spec
        if replace(spec, kv_source=None) != expected:
            raise UnsupportedModelError(name, f"layer {index} has {spec}, but its layer group has {expected}")
    if global_spec.head_dim > MAX_HEAD_DIM or global_spec.head_dim % sliding_spec.head_dim:
        raise UnsupportedModelError(
            name,
            f"head_dim is {global_spec.head_dim} in global layers and {sliding_spec.head_dim} in sliding layers; "
            f"the first must be a multiple of the second and at most {MAX_HEAD_DIM}",
        )
    recurrent_layers = tuple(index for index in range(text_config.num_hidden_layers) if index not in specs)
    kv_sharing_layers = tuple((index, spec.kv_source) for index, spec in specs.items() if spec.kv_source is not None)
    return ModelConfig(
        num_query_heads=global_spec.num_query_heads,
        num_kv_heads=global_spec.num_kv_heads,
        head_dim=global_spec.head_dim,
        max_position_embeddings=max_position_embeddings,
        global_layers=global_layers,
        sliding_layers=sliding_layers,
        sliding_window=sliding_spec.window,
        num_sliding_kv_heads=sliding_spec.num_kv_heads,
        sliding_heads_per_page=global_spec.head_dim // sliding_spec.head_dim,
        kv_sharing_layers=kv_sharing_layers,
        recurrent_layers=recurrent_layers,
        state_shapes=read_state_shapes(text_config) if recurrent_layers else (),
        itemsize=itemsize,
    )


def check_text_config(config: Any, name: str) -> None:
    """Raise UnsupportedModelError if the text `config` is unsupported, which a short probe may not reveal."""
    if (
        reason := _find_attention_incompatibility(config)
        or _find_layer_incompatibility(config)
        or _find_position_incompatibility(config)
    ):
        raise UnsupportedModelError(name, reason)


def get_layer_types(config: Any) -> list[str]:
    """Return the type of each decoder layer of the text `config`."""
    if layer_types := _get_declared(config, "layer_types") or _get_declared(config, "layers_block_type"):
        legacy_names = {"attention": GLOBAL, "mamba": RECURRENT}
        return [legacy_names.get(layer_type, layer_type) for layer_type in layer_types[: config.num_hidden_layers]]
    layer_type = SLIDING if _get_declared(config, "sliding_window") else GLOBAL
    return [layer_type] * int(config.num_hidden_layers)


def read_layer_specs(config: Any) -> dict[int, LayerSpec]:
    """Return the attention layers that the text `config` describes, by layer index."""
    layer_types = get_layer_types(config)
    first_shared = len(layer_types) - (getattr(config, "num_kv_shared_layers", None) or 0)
    last_source_by_type = {layer_type: index for index, layer_type in enumerate(layer_types[:first_shared])}
    specs = {}
    for index, layer_type in enumerate(layer_types):
        if layer_type == RECURRENT:
            continue
        layer_config = _get_layer_config(config, index)
        specs[index] = LayerSpec(
            num_query_heads=layer_config.num_attention_heads,
            num_kv_heads=_get_num_kv_heads(layer_config),
            head_dim=_get_head_dim(layer_config),
            window=(layer_config.sliding_window or 0) if layer_type == SLIDING else 0,
            kv_source=last_source_by_type.get(layer_type) if index >= first_shared else None,
        )
    return specs


def read_state_shapes(config: Any) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the convolution state and the recurrent state of one Gated DeltaNet layer."""
    num_heads = config.linear_num_value_heads
    key_dim = config.linear_key_head_dim
    value_dim = config.linear_value_head_dim
    num_channels = 2 * config.linear_num_key_heads * key_dim + num_heads * value_dim
    return (num_channels, config.linear_conv_kernel_dim), (num_heads, key_dim, value_dim)


def get_rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Return one set of RoPE parameters, or one for each layer type that has RoPE, the global layers' first."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return [parameters]
    return [parameters[name] for name in sorted(set(get_layer_types(config))) if parameters.get(name)]


def get_longrope_threshold(config: Any) -> int | None:
    """Return the longest sequence for which a long-RoPE model uses its short table; None for other models."""
    for parameters in get_rope_parameters(config):
        if parameters["rope_type"] == "longrope":
            return int(parameters["original_max_position_embeddings"])
    return None


def get_max_position_embeddings(config: Any, max_context: int | None = None) -> int:
    """Return the number of positions that the model can use. `max_context` selects the table of long-RoPE."""
    threshold = get_longrope_threshold(config)
    if threshold and max_context and max_context <= threshold:
        return threshold
    num_positions = int(config.max_position_embeddings)
    parameters = get_rope_parameters(config)[0]
    if parameters["rope_type"] == "yarn" and parameters.get("factor"):
        original_window = parameters.get("original_max_position_embeddings") or num_positions
        return max(num_positions, int(original_window * parameters["factor"]))
    return num_positions


def _get_declared(config: Any, field: str) -> Any:
    """Return `field` if the config class defines it. A model ignores the other keys of its config.json."""
    return getattr(config, field, None) if hasattr(type(config), field) or field in config.attribute_map else None


def _get_layer_config(config: Any, index: int) -> Any:
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


def _get_num_kv_heads(config: Any) -> int:
    """Only `plan` relies on this value. DBRX, JetMoE and Falcon use other config fields than `num_key_value_heads`."""
    if config.model_type == "dbrx":
        return int(config.attn_config.kv_n_heads)
    if config.model_type == "jetmoe":
        return int(config.num_key_value_heads * config.num_experts_per_tok)
    if _get_declared(config, "new_decoder_architecture"):
        return int(config.num_kv_heads)
    if _get_declared(config, "multi_query"):
        return 1
    return int(_get_declared(config, "num_key_value_heads") or config.num_attention_heads)


def _get_head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _find_attention_incompatibility(config: Any) -> str | None:
    if not getattr(config, "num_hidden_layers", None):
        return "its config has no num_hidden_layers"
    config = _get_layer_config(config, 0)
    if not getattr(config, "num_attention_heads", None):
        return "it has no attention layer"
    if getattr(config, "kv_lora_rank", None):
        return "it uses multi-head latent attention (MLA), whose cache is not per-head keys and values"
    if (value_dim := _get_declared(config, "v_head_dim")) not in (None, _get_head_dim(config)):
        return f"its values have {value_dim} channels and its keys {_get_head_dim(config)}; a page needs equal sizes"
    if getattr(config, "use_bidirectional_attention", False) in (True, "all") or not getattr(config, "is_causal", True):
        return "its attention is bidirectional"
    if _get_declared(config, "cross_attention_layers"):
        return "it has cross-attention layers"
    return None


def _find_layer_incompatibility(config: Any) -> str | None:
    layer_types = set(get_layer_types(config))
    if unknown_types := sorted(layer_types - {GLOBAL, SLIDING, RECURRENT}):
        return f"it has layers of type {', '.join(unknown_types)}; expected {GLOBAL}, {SLIDING} or {RECURRENT}"
    if RECURRENT in layer_types and not hasattr(config, "linear_num_value_heads"):
        return "its recurrent layers are not Gated DeltaNet layers, the only type whose state the engine stores"
    if layer_types == {RECURRENT}:
        return "it has no attention layer"
    return None


def _find_position_incompatibility(config: Any) -> str | None:
    rope_parameters = get_rope_parameters(config)
    if not rope_parameters or not getattr(config, "max_position_embeddings", None):
        return "its config has no rope_parameters, and only keys with RoPE can be moved to other positions"
    if _get_declared(config, "alibi"):
        return "it uses ALiBi, and only keys with RoPE can be moved to other positions"
    for parameters in rope_parameters:
        # With `alpha`, "dynamic" is a fixed change of the base frequency.
        is_fixed_ntk = parameters["rope_type"] == "dynamic" and parameters.get("alpha")
        if parameters["rope_type"] not in FIXED_ROPE_TYPES and not is_fixed_ntk:
            return f"its RoPE ({parameters['rope_type']}) depends on the sequence length, which invalidates stored keys"
    if getattr(config, "attn_temperature_tuning", False):
        return "attn_temperature_tuning scales each query by its index in the batch instead of its position"
    return None
