"""Copies the full cache's KV for a context into other arms, for as long as they would compute the same KV."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvcompact.core.scheduler_output import ScheduledRequest, SchedulerOutput
from kvcompact.engine.native import NativeEngine
from kvcompact.models.info import ModelInfo
from kvcompact.settings import PAGE_SLOTS


def can_share_prefill(model: ModelInfo) -> bool:
    return model.backend == "native" and model.config.is_all_global


class SharedPrefill:
    """The KV of one context, in host memory. Its methods are forward hooks for steps that prefill only that context."""

    def __init__(self, model: ModelInfo, num_tokens: int) -> None:
        config = model.config
        self._keys_and_values = torch.empty(2, config.num_global_heads, num_tokens, config.head_dim, dtype=model.dtype)

    def record_step(self, engine: NativeEngine, output: SchedulerOutput, run_forward: Callable[[], Tensor]) -> Tensor:
        logits = run_forward()
        (request,) = output.requests
        slot_indices = _locate_new_slots(request).to(engine.model.device)
        for pool, stored in zip(_get_pools(engine), self._keys_and_values, strict=True):
            stored[:, request.start : request.end] = pool[slot_indices]
        return logits

    def replay_step(self, engine: NativeEngine, output: SchedulerOutput, run_forward: Callable[[], Tensor]) -> Tensor:
        """Write the recorded KV instead of running the model, unless the step attends to approximated KV."""
        (request,) = output.requests
        snapshot = request.snapshot
        has_int8_host_copy = engine.config.offload and engine.config.offload.int8
        if snapshot.compacted or snapshot.uses_retrieval or has_int8_host_copy:
            return run_forward()
        device = engine.model.device
        engine.kv_tensors.apply_page_ops(*output.page_ops.to_arrays())
        slot_indices = _locate_new_slots(request).to(device)
        for pool, stored in zip(_get_pools(engine), self._keys_and_values, strict=True):
            pool[slot_indices] = stored[:, request.start : request.end].to(device)
        return torch.empty(0, engine.model.vocab_size, device=device)


def _get_pools(engine: NativeEngine) -> tuple[Tensor, Tensor]:
    slot_views = engine.kv_tensors.get_slot_views()
    return slot_views["keys"], slot_views["values"]


def _locate_new_slots(request: ScheduledRequest) -> Tensor:
    """Return the pool index, [heads, tokens], of each token that the step computes."""
    raw_slots = request.page_tables.raw
    columns, offsets = np.divmod(np.arange(raw_slots.end - len(request.token_ids), raw_slots.end), PAGE_SLOTS)
    return torch.from_numpy(raw_slots.table[:, columns].astype(np.int64) * PAGE_SLOTS + offsets)
