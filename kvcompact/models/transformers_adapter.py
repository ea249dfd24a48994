"""Adapts a transformers model to flat batches whose attention the caller computes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from kvcompact.attention.dense import LogitParams
from kvcompact.compactors.weight_signature import HALF_PRECISION_TOLERANCE, SAMPLED_TOKEN_ID, WeightSignature
from kvcompact.errors import translate_load_errors
from kvcompact.heap import trim_heap
from kvcompact.models.attention_hook import install_attention_hook, route_attention
from kvcompact.models.compile import compile_layers
from kvcompact.models.fingerprint import compute_fingerprint
from kvcompact.models.fusion import fuse_eager_layers, fuse_linear_layers
from kvcompact.models.hf_config import check_text_config, get_longrope_threshold
from kvcompact.models.info import ModelInfo
from kvcompact.models.linear import can_pack
from kvcompact.models.linear_attention import LinearAttentionAdapter, RecurrentStates
from kvcompact.models.loader import is_quantized, load_hf_config, load_hf_model, resolve_device
from kvcompact.models.module_tree import find_decoder_layers, find_norm_weights, remove_multimodal_encoders
from kvcompact.models.startup_check import StartupCheck, translate_check_errors
from kvcompact.models.weights import check_weights_quantized, measure_weight_bytes


@dataclass(frozen=True)
class LayerInput:
    """The attention inputs of one layer, after RoPE. Queries and keys have the channel order that `Rope` expects."""

    layer_index: int
    queries: Tensor  # [query_heads, tokens, head_dim]
    keys: Tensor  # [kv_heads, tokens, head_dim]
    values: Tensor  # [kv_heads, tokens, head_dim]
    logit_params: LogitParams


AttentionFunction = Callable[[LayerInput], Tensor]
"""Returns the attention output, [tokens, query_heads, head_dim]."""


class TransformersModel(ModelInfo):
    """Takes ownership of `module` and modifies it in place. Afterwards `module` runs only through `forward`."""

    def __init__(self, module: Any, name: str, max_context: int | None = None) -> None:
        """Raise UnsupportedModelError if `module` fails the start-up check. `max_context` selects a long-RoPE table."""
        self.name = name
        self.module = module.eval().requires_grad_(False)
        self._is_optimized = False
        with translate_check_errors(name):
            check_text_config(module.config.get_text_config(), name)
            self._describe_checkpoint()
            self._adapt_module(max_context)
        self.compaction_unsupported_reason = self.config.compaction_unsupported_reason
        self.weight_bytes = measure_weight_bytes(module)

    @classmethod
    def load(
        cls,
        name: str,
        device: str = "auto",
        dtype: str = "auto",
        quantize: str | None = None,
        max_context: int | None = None,
    ) -> Self:
        """Load the model `name`, which is a hub name or a directory."""
        torch_device = resolve_device(device)
        hf_config = load_hf_config(name)
        with translate_load_errors(f"the model {name}"):
            model = cls(load_hf_model(name, hf_config, torch_device, dtype, quantize), name, max_context)
            if quantize or (is_quantized(hf_config) and dtype == "auto"):
                check_weights_quantized(name, hf_config, model.weight_bytes, model.dtype.itemsize)
        return model

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def cache_identity(self) -> str:
        text_config = self.module.config.get_text_config()
        settings = {
            name: value
            for name, value in text_config.to_dict().items()
            if name not in ("_name_or_path", "transformers_version")
        }
        if get_longrope_threshold(text_config):
            settings["longrope_window"] = self.config.max_position_embeddings
        return json.dumps([self.fingerprint, str(self.dtype), settings], sort_keys=True, default=str)

    @property
    def reorders_channels(self) -> bool:
        """Whether the channel order of the cached keys differs from that of transformers."""
        return any(layout and layout.channel_order is not None for _, layout in self._attention_layers.values())

    def shift_positions(self, layer_index: int, vectors: Tensor, distance: Tensor) -> Tensor:
        """Rotate `vectors`, the queries or keys of decoder layer `layer_index`, forward by `distance` positions."""
        rope_layout = self._attention_layers[layer_index].rope_layout
        return rope_layout.rope.move(vectors, distance) if rope_layout else vectors

    def optimize_layers(self, compile: bool | None = None) -> None:
        """Prepare the layers for generation. Only the first call has an effect, since engines may share the model.

        `compile` defaults to true for unquantized weights on CUDA. Recurrent layers are never compiled.
        """
        if self._is_optimized:
            return
        self._is_optimized = True
        is_cuda = self.device.type == "cuda"
        pack = can_pack(self.device, self.dtype)
        if compile is None:
            compile = is_cuda and not self.quantization_tolerance
        if pack or is_cuda or compile:
            fuse_linear_layers(self.module, pack)
            trim_heap()  # The replaced weights would otherwise stay resident.
        if compile and compile_layers(self.decoder_layers, self._attention_layers, self._run_dummy_batch, self.device):
            return
        if pack:
            fuse_eager_layers(self.module)

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        compute_attention: AttentionFunction,
        logits_indices: Tensor,
        states: RecurrentStates | None = None,
    ) -> Tensor:
        """Run a flat batch, and return the float32 next-token logits of the tokens at `logits_indices`.

        Without `states`, recurrent layers treat the batch as one request with a zero initial state.
        """
        if self.linear_attention:
            self.linear_attention.begin_forward(states, token_ids)
        remaining_layers = iter(self._attention_layers.items())

        def handle_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # A compiled layer passes no layer index, so the call count identifies the layer.
            layer_index, (logit_params, rope_layout) = next(remaining_layers)
            if rope_layout:
                queries = rope_layout.reorder_channels(queries)
                keys = rope_layout.reorder_channels(keys)
            return compute_attention(LayerInput(layer_index, queries, keys, values, logit_params))

        with route_attention(handle_attention):
            output = self.module(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=logits_indices
            )
        logits: Tensor = output.logits[0]
        return logits.float()

    def _describe_checkpoint(self) -> None:
        """Record the properties of the weights as they were saved, before the module is modified."""
        module = self.module
        embedding = module.get_input_embeddings().weight
        self.device = module.device
        self.dtype = embedding.dtype
        self.vocab_size = len(embedding)
        self.decoder_layers = find_decoder_layers(module)
        self.generation_config = module.generation_config.to_diff_dict()
        sampled_embedding = embedding[SAMPLED_TOKEN_ID % self.vocab_size]
        self.lineage = WeightSignature.from_weights(find_norm_weights(self.decoder_layers), sampled_embedding)
        self.quantization_tolerance = HALF_PRECISION_TOLERANCE if is_quantized(module.config) else 0
        self._fingerprint = compute_fingerprint(module)

    def _adapt_module(self, max_context: int | None) -> None:
        """Measure the unmodified module, route its attention to `forward`, and compare the two."""
        remove_multimodal_encoders(self.module)
        for layer in self.module.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                # bitsandbytes would repack its weights for a kernel that silently propagates no gradient.
                layer.support_avx512bf16_for_cpu = False
        check = StartupCheck(self.module, self.decoder_layers, self.name, max_context)
        self.config = check.config
        self.global_attention_spec = check.global_attention_spec
        self.sliding_attention_spec = check.sliding_attention_spec
        self.rope = check.global_attention_spec.rope
        self.nope_layers = check.global_attention_spec.nope_layers
        self._attention_layers = check.attention_layers
        install_attention_hook(self.module)
        self.linear_attention: LinearAttentionAdapter | None = None
        if self.config.recurrent_layers:
            self.linear_attention = LinearAttentionAdapter(self.decoder_layers, self.config)
        check.verify_model(self)

    def _run_dummy_batch(self, num_tokens: int) -> None:
        positions = torch.arange(num_tokens, device=self.device)
        token_ids = torch.zeros_like(positions)
        self.forward(token_ids, positions, lambda layer: layer.queries.transpose(0, 1).clone(), positions[:1])
