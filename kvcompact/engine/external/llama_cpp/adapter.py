"""The adapter for llama.cpp, which runs one call at a time and reuses the previous call's KV for a common prefix."""

import ctypes
import hashlib
import inspect
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from gguf import GGUFReader, dequantize
from torch import Tensor

from kvcompact.compactors.weight_signature import HALF_PRECISION_TOLERANCE, SAMPLED_TOKEN_ID, WeightSignature
from kvcompact.config.model import ModelConfig
from kvcompact.engine.external.adapter import AdapterRequest, EngineAdapter
from kvcompact.engine.external.llama_cpp.state_format import FLOAT16, VERSION_HINT, StateFormat
from kvcompact.errors import ConfigError, KvcompactError, translate_load_errors
from kvcompact.kernels.rope import Rope
from kvcompact.tokenization.chat import get_common_prefix_length
from kvcompact.worker.sampler import sample_tokens

# The architectures whose KV can be compacted, and whether their GGUF files interleave the RoPE channel pairs.
IS_ROPE_INTERLEAVED = {"llama": True, "qwen2": False, "qwen3": False, "qwen3moe": False}
# llama.cpp allocates its whole cache at start-up, and 128k slots would exceed the memory of most GPUs.
DEFAULT_NUM_SLOTS = 32_768
# The relative error of an embedding row for each GGUF tensor type, and for any other type.
QUANTIZATION_TOLERANCES = dict.fromkeys(("F32", "F16", "BF16"), HALF_PRECISION_TOLERANCE) | {"Q8_0": 0.02}
MAX_QUANTIZATION_TOLERANCE = 0.25
NUM_PROBE_TOKENS = 5


class LlamaCppAdapter(EngineAdapter):
    backend = "llama.cpp"
    shares_prefixes = False
    max_num_seqs = 1
    block_size = 1
    dtype = torch.float16

    def __init__(self, name: str, kv_memory: int | None, options: Mapping[str, Any]) -> None:
        if unknown_options := set(options) - set(inspect.signature(llama_cpp.Llama).parameters):
            raise ConfigError(f"llama-cpp-python has no option {min(unknown_options)}")
        self.name = name
        self.weight_bytes = Path(name).stat().st_size
        self._options = dict(options)
        with translate_load_errors(f"the GGUF file {name}"):
            self._read_model_info(GGUFReader(name))
            max_slots = kv_memory // self.get_uncompacted_bytes(1) if kv_memory else DEFAULT_NUM_SLOTS
            defaults = {
                "n_gpu_layers": -1,
                "flash_attn": True,
                "verbose": False,
                "n_ctx": min(max_slots, self.config.max_position_embeddings),
                "n_threads": torch.get_num_threads(),
                "n_threads_batch": torch.get_num_threads(),
            }
            self._llama = llama_cpp.Llama(name, **defaults | self._options)
        self.vocab_size = self._llama.n_vocab()
        self.max_model_len = self._llama.n_ctx()
        self.num_blocks = self.max_model_len
        vocab = llama_cpp.llama_model_get_vocab(self._llama.model)
        eos_ids = [token_id for token_id in range(self.vocab_size) if llama_cpp.llama_vocab_is_eog(vocab, token_id)]
        self.generation_config = {"eos_token_id": eos_ids}
        self._active_call: AdapterRequest | None = None
        self._num_remaining_tokens = 0
        self._cache_id = ""  # The content id of the injected KV in llama.cpp's cache, or else the cache salt.
        self._cached_token_ids: list[int] = []  # The tokens in llama.cpp's cache after the injected KV.
        cache_types = {options.get(option) or FLOAT16 for option in ("type_k", "type_v")}
        if cache_types != {FLOAT16} or options.get("lora_path"):
            self.compaction_unsupported_reason = "it runs with a LoRA adapter, or with a cache that is not float16"
        if not self.compaction_unsupported_reason:
            self.run_request(AdapterRequest(None, list(range(NUM_PROBE_TOKENS))))
            self._state_format = StateFormat.infer_format(
                self._get_state(), NUM_PROBE_TOKENS, self.shape.layers, self.shape.kv_heads, self.shape.head_dim
            )
            self.check_kv_round_trip(VERSION_HINT)

    def _read_model_info(self, reader: GGUFReader) -> None:
        architecture = reader.fields["general.architecture"].contents()
        tensors = {tensor.name: tensor for tensor in reader.tensors}

        def read_field(key: str, default: Any = None) -> Any:
            """Return the maximum of a field that has one value for each layer."""
            field_name = f"{architecture}.{key}"
            value = reader.fields[field_name].contents() if field_name in reader.fields else default
            return max(value) if isinstance(value, list) else value

        num_heads = read_field("attention.head_count", 1) or 1
        layers = tuple(range(read_field("block_count")))
        head_dim = read_field("attention.key_length", read_field("embedding_length") // num_heads)
        num_kv_heads = read_field("attention.head_count_kv", num_heads) or 1
        self.config = ModelConfig(num_heads, num_kv_heads, head_dim, read_field("context_length"), layers)
        if architecture not in IS_ROPE_INTERLEAVED or read_field("rope.scaling.type", "none") != "none":
            self.compaction_unsupported_reason = (
                f"on llama.cpp only {', '.join(IS_ROPE_INTERLEAVED)} with no YaRN or linear RoPE can be compacted"
            )
            return
        num_pairs = read_field("rope.dimension_count", head_dim) // 2
        frequencies = read_field("rope.freq_base", 1e4) ** -(torch.arange(num_pairs, dtype=torch.float64) / num_pairs)
        factors = tensors.get("rope_freqs.weight")
        self.rope = Rope(frequencies if factors is None else frequencies / torch.tensor(factors.data))
        # Maps each key channel, in the order of transformers, to its index in llama.cpp.
        self._channel_order = torch.arange(head_dim)
        if IS_ROPE_INTERLEAVED[architecture]:
            self._channel_order = self._channel_order.view(-1, 2).T.flatten()
        embeddings = tensors["token_embd.weight"]
        embedding_row = dequantize(embeddings.data[SAMPLED_TOKEN_ID % len(embeddings.data)], embeddings.tensor_type)
        norm_weights = (torch.tensor(tensors[f"blk.{layer}.attn_norm.weight"].data) for layer in layers)
        self.lineage = WeightSignature.from_weights(norm_weights, torch.tensor(embedding_row))
        self.quantization_tolerance = QUANTIZATION_TOLERANCES.get(
            embeddings.tensor_type.name, MAX_QUANTIZATION_TOLERANCE
        )

    @cached_property
    def fingerprint(self) -> str:
        with Path(self.name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @property
    def cache_identity(self) -> str:
        return json.dumps([self.backend, self.fingerprint, self._options], sort_keys=True, default=str)

    def add_request(self, call: AdapterRequest) -> None:
        memory = llama_cpp.llama_get_memory(self._llama.ctx)
        cache_id = call.injected_kv.content_id if call.injected_kv else call.cache_salt
        # The last token is always computed, because its logits are needed.
        call.num_cached_tokens = get_common_prefix_length(self._cached_token_ids, call.token_ids[:-1])
        num_reused_slots = call.num_injected_slots + call.num_cached_tokens
        # A recurrent layer cannot be truncated, nor can a sliding layer that has dropped its oldest tokens.
        is_reusable = cache_id and cache_id == self._cache_id and llama_cpp.llama_memory_seq_pos_min(memory, 0) == 0
        if not (is_reusable and llama_cpp.llama_memory_seq_rm(memory, 0, num_reused_slots, -1)):
            call.num_cached_tokens = 0
            self._cache_id = ""
            llama_cpp.llama_memory_clear(memory, False)
            if call.injected_kv:
                self._inject_kv(call.injected_kv.kv)
        self._active_call = call
        self._num_remaining_tokens = call.max_tokens
        self._cache_id = cache_id
        self._cached_token_ids = call.token_ids[: call.num_cached_tokens]

    def abort_request(self, call: AdapterRequest) -> None:
        self._active_call = None

    def step(self) -> None:
        if not (call := self._active_call):
            return
        request = call.request
        context = self._llama.ctx
        start = len(self._cached_token_ids)
        end = start + self._llama.n_batch
        if request and start < len(call.token_ids) - 1:
            # llama.cpp rounds differently for one token and for a batch. The last token is decoded alone, as it is
            # after a cache hit, so that a seeded request samples from the same logits with or without the hit.
            end = min(end, len(call.token_ids) - 1)
        token_ids = call.token_ids[start:end] or (request.token_ids[-1:] if request else [])
        token_array = (llama_cpp.llama_token * len(token_ids))(*token_ids)
        if status := llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(token_array, len(token_ids))):
            call.error = KvcompactError(f"llama.cpp failed to decode {len(token_ids)} tokens, with status {status}")
            self._cache_id = ""
            self._finish_call(call)
            return
        self._cached_token_ids += token_ids
        call.num_blocks = llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(context), 0) + 1
        if len(self._cached_token_ids) < len(call.token_ids):
            return
        if request:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (1, self.vocab_size))
            sampling_input = request.create_sampling_input(request.next_sample_index)
            call.sampled_tokens += sample_tokens(torch.tensor(logits), [sampling_input])
        if call.export_kv:
            keys, values = self._state_format.parse_state(self._get_state())[:, :, :, call.num_injected_slots :]
            call.exported_kv = torch.stack((keys[..., self._channel_order], values))
        self._num_remaining_tokens -= 1
        if not self._num_remaining_tokens:
            self._finish_call(call)

    def _finish_call(self, call: AdapterRequest) -> None:
        call.is_finished = True
        self._active_call = None

    def _get_state(self) -> bytes:
        buffer = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._llama.ctx, 0))()
        num_bytes = llama_cpp.llama_state_seq_get_data(self._llama.ctx, buffer, len(buffer), 0)
        return bytes(memoryview(buffer)[:num_bytes])

    def _inject_kv(self, kv: Tensor) -> None:
        state = self._state_format.serialize_kv(torch.stack((kv[0][..., self._channel_order.argsort()], kv[1])))
        buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        if llama_cpp.llama_state_seq_set_data(self._llama.ctx, buffer, len(state), 0) != len(state):
            raise KvcompactError(f"llama.cpp rejected the {kv.shape[3]:,} injected slots")
