"""The adapter for vLLM. A prompt consists of one placeholder token for each injected slot, then the new tokens."""

import json
import os
import secrets
import weakref
from collections.abc import Mapping
from importlib.metadata import packages_distributions, version
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from kvcompact.config.model import ModelConfig
from kvcompact.core.request import Request
from kvcompact.core.sampling import SampledToken
from kvcompact.engine.external.adapter import AdapterRequest, EngineAdapter, InjectedKV
from kvcompact.errors import (
    ConfigError,
    KvcompactError,
    ModelError,
    OptionError,
    StorageError,
    UnsupportedModelError,
    format_option,
    translate_load_errors,
)
from kvcompact.models.hf_config import get_longrope_threshold
from kvcompact.models.loader import get_checkpoint_dtype, load_hf_config
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.storage import create_transfer_directory

VERSION_HINT = "vLLM 0.32 is known to work."
# With other values, KV could not be exported or injected, or the log-probabilities would be wrong.
FIXED_OPTIONS = {
    "kv_transfer_config": None,
    "speculative_config": None,
    "logprobs_mode": "raw_logprobs",
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "kv_cache_dtype": "auto",
}
_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class VllmAdapter(EngineAdapter):
    backend = "vllm"
    shares_prefixes = True
    max_num_seqs = 64

    def __init__(self, name: str, dtype: str, kv_memory: int | None, options: Mapping[str, Any]) -> None:
        for option, value in FIXED_OPTIONS.items():
            if options.get(option, value) != value:
                raise ConfigError(
                    f"{format_option('backend', 'vllm')} cannot take the option {option}={options[option]}"
                )
        self.name = name
        self.max_num_seqs = options.get("max_num_seqs") or self.max_num_seqs
        self._calls: dict[str, AdapterRequest] = {}  # Keyed by vLLM's request id.
        self._read_model_info(name)
        self._transfer_directory = create_transfer_directory()
        self._injection_paths: weakref.WeakKeyDictionary[InjectedKV, str] = weakref.WeakKeyDictionary()
        defaults = {"dtype": dtype, "kv_cache_memory_bytes": kv_memory, "generation_config": "vllm"}
        with translate_load_errors(f"{name} into vLLM"):
            self._engine = create_vllm_engine(name, defaults | dict(options), not self.compaction_unsupported_reason)
        self._read_vllm_config(self._engine.vllm_config)
        self._settings = [version(packages_distributions()["vllm"][0]), str(self.dtype), dict(options)]
        if not self.compaction_unsupported_reason:
            self.check_kv_round_trip(VERSION_HINT)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def cache_identity(self) -> str:
        return json.dumps([self.backend, self._model_identity, self._settings], sort_keys=True, default=str)

    def close(self) -> None:
        self._engine.engine_core.shutdown()
        self._transfer_directory.cleanup()

    def can_resume(self, request: Request) -> bool:
        """vLLM does not carry a grammar's state, or the counts of output tokens, from one request to the next."""
        params = request.sampling_params
        return not (request.constraint or params.presence_penalty or params.frequency_penalty)

    def add_request(self, call: AdapterRequest) -> None:
        request_id = secrets.token_hex(8)
        transfer_params: dict[str, Any] = {}
        token_ids = call.token_ids
        cache_salt = call.cache_salt or request_id
        if call.injected_kv:
            transfer_params = {"inject": self._get_injection_path(call.injected_kv), "slots": call.num_injected_slots}
            token_ids = [*islice(cycle(_get_placeholder_ids(call)), call.num_injected_slots), *token_ids]
            # vLLM's prefix cache compares token ids, which are the same placeholders for any injected KV.
            cache_salt = call.injected_kv.content_id
        if call.export_kv:
            transfer_params["export"] = f"{self._transfer_directory.name}/{request_id}"
        prompt = {"prompt_token_ids": token_ids, "cache_salt": cache_salt}
        try:
            self._engine.add_request(request_id, prompt, _build_sampling_params(call, transfer_params))
        except Exception as error:  # vLLM's validation errors share no base class.
            raise OptionError("the request", f"is rejected by vLLM: {error}") from error
        self._calls[request_id] = call

    def abort_request(self, call: AdapterRequest) -> None:
        for request_id in [request_id for request_id, other_call in self._calls.items() if other_call is call]:
            self._engine.abort_request([request_id])
            del self._calls[request_id]

    def step(self) -> None:
        for output in self._engine.step() if self._engine.has_unfinished_requests() else ():
            if not (call := self._calls.get(output.request_id)):
                continue
            (completion,) = output.outputs
            num_top_logprobs = call.request.sampling_params.top_logprobs if call.request else 0
            call.num_cached_tokens = max(0, (output.num_cached_tokens or 0) - call.num_injected_slots)
            if completion.finish_reason in ("error", "abort"):
                call.error = KvcompactError("vLLM failed the request, as it does when the file to inject is missing")
            for token_id, entries in zip(completion.token_ids, completion.logprobs or (), strict=False):
                logprobs = {entry_id: entry.logprob for entry_id, entry in entries.items()}
                top_logprobs = sorted(logprobs.items(), key=lambda pair: -pair[1])[:num_top_logprobs]
                call.sampled_tokens.append(SampledToken(token_id, logprobs[token_id], tuple(top_logprobs)))
            if output.finished:
                call.is_finished = True
                call.num_blocks = (output.kv_transfer_params or {}).get("blocks", 0)
                del self._calls[output.request_id]
                if call.export_kv and not call.error:
                    call.exported_kv = self._load_exported_kv(output.request_id)
                self._delete_stale_exports()

    def _read_model_info(self, name: str) -> None:
        try:
            model = load_checkpoint_on_cpu(name)
        except ModelError as error:
            self.compaction_unsupported_reason = (
                error.reason if isinstance(error, UnsupportedModelError) else str(error)
            )
            self._fingerprint = name
            self._model_identity = name
            self.weight_bytes = 0
            return
        self.rope = model.rope
        self.lineage = model.lineage
        self.quantization_tolerance = model.quantization_tolerance
        self._fingerprint = model.fingerprint
        self._model_identity = model.cache_identity
        self.weight_bytes = model.weight_bytes
        self.compaction_unsupported_reason = find_unsupported_reason(model)

    def _read_vllm_config(self, vllm_config: Any) -> None:
        model_config = vllm_config.model_config
        self.dtype = model_config.dtype
        self.vocab_size = model_config.get_vocab_size()
        self.max_model_len = model_config.max_model_len
        self.block_size = vllm_config.cache_config.block_size
        self.num_blocks = vllm_config.cache_config.num_gpu_blocks - 1  # vLLM reserves one block.
        self.generation_config = model_config.try_get_generation_config()
        self._num_workers = vllm_config.parallel_config.tensor_parallel_size
        self.config = ModelConfig(
            num_query_heads=model_config.hf_text_config.num_attention_heads,
            num_kv_heads=model_config.get_total_num_kv_heads(),
            head_dim=model_config.get_head_size(),
            max_position_embeddings=self.max_model_len,
            global_layers=tuple(range(model_config.get_total_num_hidden_layers())),
            itemsize=self.dtype.itemsize,
        )

    def _load_exported_kv(self, request_id: str) -> torch.Tensor:
        """Concatenate the heads of all workers, and keep one copy of a head that several of them hold."""
        paths = (f"{self._transfer_directory.name}/{request_id}.{rank}" for rank in range(self._num_workers))
        kv = torch.cat([load_file(path)["kv"] for path in paths], 2)
        return kv[:, :, :: kv.shape[2] // self.config.num_kv_heads]

    def _delete_stale_exports(self) -> None:
        """Delete the exported files of the calls that have finished, failed or been aborted."""
        for path in Path(self._transfer_directory.name).glob("[!.]*.[0-9]*"):
            if path.stem not in self._calls:
                path.unlink()

    def _get_injection_path(self, injected_kv: InjectedKV) -> str:
        """Write the file on first use. It lives as long as `injected_kv`, because a preempted request reloads it."""
        if injected_kv not in self._injection_paths:
            path = Path(self._transfer_directory.name, secrets.token_hex(8))
            weakref.finalize(injected_kv, path.unlink, missing_ok=True)
            try:
                save_file({"kv": injected_kv.kv}, path)
            except Exception as error:
                raise StorageError(f"cannot write to {self._transfer_directory.name}: {error}") from error
            self._injection_paths[injected_kv] = str(path)
        return self._injection_paths[injected_kv]


def load_checkpoint_on_cpu(name: str) -> TransformersModel:
    """Map and read the weights once, for their RoPE and for the fingerprint that selects their compactor."""
    dtype = get_checkpoint_dtype("auto", load_hf_config(name))
    return TransformersModel.load(name, "cpu", str(dtype).removeprefix("torch."))


def find_unsupported_reason(model: TransformersModel) -> str:
    """Return why the KV of `model` cannot be compacted on vLLM, or an empty string if it can."""
    if not model.config.is_all_global:
        requirement = "every layer must attend to the whole context"
    elif model.nope_layers:
        requirement = f"every layer must have RoPE, and layers {list(model.nope_layers)} have none"
    elif model.reorders_channels:
        requirement = "RoPE must pair channel i with channel i + rotary_dim / 2"
    elif get_longrope_threshold(model.module.config.get_text_config()):
        requirement = "RoPE must not be longrope, whose table vLLM selects"
    else:
        return ""
    return f"on vLLM {requirement}; {format_option('backend', 'native')} has no such limit"


def _build_sampling_params(call: AdapterRequest, transfer_params: dict[str, Any]) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    options: dict[str, Any] = {"temperature": 0, "max_tokens": call.max_tokens, "ignore_eos": True, "detokenize": False}
    if call.forced_token_id is not None:
        options["allowed_token_ids"] = [call.forced_token_id]
    elif request := call.request:
        params = request.sampling_params
        options |= {name: getattr(params, name) for name in _SAMPLING_OPTIONS}
        options["stop_token_ids"] = list(request.stop_token_ids)
        options["logit_bias"] = dict(params.logit_bias) or None
        options["min_tokens"] = min(max(0, params.min_tokens - len(request.output_token_ids)), call.max_tokens)
        options["seed"] = None if params.seed is None else request.rng.getrandbits(62)
        if request.constraint:
            options["structured_outputs"] = StructuredOutputsParams(grammar=request.constraint.grammar)
    if call.request:
        options["logprobs"] = call.request.sampling_params.top_logprobs
    extra_args = {"kv_transfer_params": transfer_params}
    return SamplingParams(**options, extra_args=extra_args, output_kind=RequestOutputKind.DELTA)


def _get_placeholder_ids(call: AdapterRequest) -> list[int]:
    """A repetition penalty applies to placeholders, so with one they are the distinct replaced tokens, newest first."""
    request = call.request
    if request and request.sampling_params.repetition_penalty != 1:
        replaced_ids = request.token_ids[: request.next_sample_index - len(call.token_ids)]
        return list(dict.fromkeys(reversed(replaced_ids)))
    return [0]


def create_vllm_engine(name: str, options: dict[str, Any], use_connector: bool) -> Any:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if options.get("nnodes", 1) == 1 and options.get("distributed_executor_backend") != "ray":
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    from vllm import LLM

    transfer_config = {
        "kv_connector": "KVInjectionConnector",
        "kv_connector_module_path": "kvcompact.engine.external.vllm.connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "fail",
    }
    defaults = {
        "structured_outputs_config": {"backend": "guidance"},
        "kv_transfer_config": transfer_config if use_connector else None,
    }
    return LLM(name, **defaults | options).llm_engine
