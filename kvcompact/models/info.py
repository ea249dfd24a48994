"""The description of a model that the native engine and the external engines have in common."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from kvcompact.compactors.base import Shape
from kvcompact.compactors.weight_signature import WeightSignature
from kvcompact.config.model import ModelConfig
from kvcompact.kernels.rope import LayeredRope, Rope

SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class ModelInfo:
    backend = "native"
    name: str
    config: ModelConfig
    rope: Rope  # The RoPE of the global layers.
    nope_layers: tuple[int, ...] = ()  # The indices within `config.global_layers` of the layers without RoPE.
    device: torch.device  # The device on which spans are compacted.
    dtype: torch.dtype  # The dtype of the keys and values.
    vocab_size: int
    weight_bytes: int
    lineage: WeightSignature
    # Above 0 for quantized or converted weights, which use the compactor of the base model that `lineage` matches.
    quantization_tolerance = 0.0
    compaction_unsupported_reason = ""  # Empty if the KV can be compacted.
    generation_config: Mapping[str, Any] = {}  # The content of the checkpoint's generation_config.json.

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, by which a stored compactor identifies its model."""
        raise NotImplementedError

    @property
    def cache_identity(self) -> str:
        """A serialization of every property of the model that its keys and values depend on."""
        raise NotImplementedError

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        token_ids = self.generation_config.get("eos_token_id")
        return frozenset([token_ids] if isinstance(token_ids, int) else token_ids or ())

    @property
    def default_sampling_params(self) -> dict[str, Any]:
        return {name: value for name in SAMPLING_OPTIONS if (value := self.generation_config.get(name)) is not None}

    @property
    def shape(self) -> Shape:
        """The sizes and the RoPE of the global layers, from which a compactor is constructed."""
        num_layers = len(self.config.global_layers)
        rope = LayeredRope(self.rope.frequencies, num_layers, self.nope_layers) if self.nope_layers else self.rope
        return Shape(num_layers, self.config.num_kv_heads, self.config.head_dim, rope)

    def close(self) -> None:
        """Terminate any subprocesses of the backend now, instead of at interpreter exit."""

    def get_uncompacted_bytes(self, num_tokens: int) -> int:
        return self.config.get_uncompacted_bytes(num_tokens)
