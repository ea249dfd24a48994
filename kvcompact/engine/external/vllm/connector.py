"""The KV connector that vLLM loads by name, in its scheduler and in each worker.

In a request's `kv_transfer_params`, `inject` is a file with the KV of its first `slots` tokens, and `export` is a file
for the KV of the rest of its prompt. Both files hold a tensor `kv` in the shape of `InjectedKV.kv`.
"""

from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata

from kvcompact.engine.external.vllm.paged_kv import PagedKV


@dataclass
class KVTransfer:
    path: str
    block_ids: list[int]  # All blocks of the request.
    start: int
    end: int


@dataclass
class KVTransferMetadata(KVConnectorMetadata):  # type: ignore[misc]
    injections: list[KVTransfer] = field(default_factory=list)
    exports: list[KVTransfer] = field(default_factory=list)


def _get_transfer_params(request: Any) -> dict[str, Any]:
    return request.kv_transfer_params or {}


class KVInjectionConnector(KVConnectorBase_V1):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._pending_injections: list[tuple[Any, int]] = []
        self._pending_exports: dict[str, Any] = {}
        self._failed_block_ids: set[int] = set()

    # The methods that vLLM's scheduler calls.

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """Count the slots even if the file is missing, or vLLM would compute the placeholders after a preemption."""
        return max(0, _get_transfer_params(request).get("slots", 0) - num_computed_tokens), False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._pending_injections.append((request, num_external_tokens))
        if "export" in _get_transfer_params(request):
            self._pending_exports[request.request_id] = request

    def build_connector_meta(self, scheduler_output: Any) -> KVTransferMetadata:
        metadata = KVTransferMetadata()
        for request, num_external_tokens in self._pending_injections:
            end = _get_transfer_params(request)["slots"]
            metadata.injections.append(self._create_transfer(request, "inject", end - num_external_tokens, end))
        self._pending_injections.clear()
        for request_id, num_scheduled_tokens in scheduler_output.num_scheduled_tokens.items():
            request = self._pending_exports.get(request_id)
            if request and request.num_computed_tokens + num_scheduled_tokens == request.num_prompt_tokens:
                start = _get_transfer_params(request).get("slots", 0)
                metadata.exports.append(self._create_transfer(request, "export", start, request.num_prompt_tokens))
        return metadata

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any]]:
        self._pending_exports.pop(request.request_id, None)
        return False, {"blocks": len(block_ids), "preemptions": request.num_preemptions}

    def _create_transfer(self, request: Any, path_key: str, start: int, end: int) -> KVTransfer:
        block_ids = self._kv_cache_manager.get_block_ids(request.request_id)[0]
        return KVTransfer(_get_transfer_params(request)[path_key], block_ids, start, end)

    # The methods that a worker calls.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self._paged_kv = PagedKV(self._vllm_config)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        paged_kv = self._paged_kv
        for transfer in self._get_connector_metadata().injections:
            location = paged_kv.locate_slots(transfer.block_ids, transfer.start, transfer.end)
            try:
                with safe_open(transfer.path, "pt") as file:
                    kv = file.get_slice("kv")[:, :, paged_kv.head_slice, transfer.start : transfer.end]
            except (OSError, SafetensorError):
                self._failed_block_ids.update((location.slot_mapping // paged_kv.block_size).tolist())
                continue
            for layer, layer_kv in zip(paged_kv.layers, kv.to(paged_kv.device).permute(1, 0, 3, 2, 4), strict=True):
                paged_kv.write_layer(layer, location, layer_kv)

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed_block_ids = self._failed_block_ids
        self._failed_block_ids = set()
        return failed_block_ids

    def wait_for_save(self) -> None:
        for transfer in self._get_connector_metadata().exports:
            location = self._paged_kv.locate_slots(transfer.block_ids, transfer.start, transfer.end)
            kv = self._paged_kv.read_layers(location)
            save_file({"kv": kv.contiguous().cpu()}, f"{transfer.path}.{get_tensor_model_parallel_rank()}")

    def wait_for_layer_load(self, layer_name: str) -> None:
        """`start_load_kv` loads every layer before the forward pass."""

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """`wait_for_save` saves every layer after the forward pass."""
