"""Runs each request on an external engine span by span, so that the engine holds only compacted KV and a raw window."""

import hashlib
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import psutil
import torch
from torch import Tensor

from kvcompact.compactors.base import Compactor, SpanKV
from kvcompact.compactors.validation import compact_and_validate
from kvcompact.config.engine import EngineConfig
from kvcompact.core.budget import Budget
from kvcompact.core.request import Request, RequestStatus, TokenEvent
from kvcompact.engine.base import BaseEngine, EngineStats
from kvcompact.engine.external.adapter import AdapterRequest, EngineAdapter, InjectedKV
from kvcompact.engine.external.kv_state import DenseKVState, restore_kv_state, save_kv_state
from kvcompact.errors import KvcompactError, OptionError
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.kv_cache.page_estimator import PageEstimator
from kvcompact.kv_cache.segments import Counts
from kvcompact.offload.block_store import BlockStore
from kvcompact.offload.disk_cache import DiskCache

# Each scored token takes its own adapter request, because vLLM skips the injected slots if it scores a prompt.
MAX_PROMPT_LOGPROBS = 256
# The block store may use this fraction of the host memory that is available at start-up.
HOST_MEMORY_FRACTION = 1 / 8


@dataclass(eq=False)
class _RequestState:
    request: Request
    kv_state: DenseKVState = field(default_factory=DenseKVState)
    injected_kv: InjectedKV | None = None
    active_call: AdapterRequest | None = None
    remaining_calls: Iterator[AdapterRequest] = field(init=False)

    @property
    def num_slots(self) -> int:
        """The number of slots per head that the request occupies in the external engine."""
        if self.active_call and not self.active_call.request and self.request.is_pending:
            return self.kv_state.num_slots + len(self.active_call.token_ids)
        return self.request.num_tokens_to_compute - self.kv_state.num_removed_slots


class ExternalEngine(BaseEngine):
    def __init__(
        self, config: EngineConfig, adapter: EngineAdapter, compactor: Compactor | None, disk_cache: DiskCache | None
    ) -> None:
        host_capacity_bytes = int(psutil.virtual_memory().available * HOST_MEMORY_FRACTION)
        super().__init__(config, adapter, compactor, BlockStore(disk_cache, host_capacity_bytes))
        self.page_bytes = adapter.get_uncompacted_bytes(adapter.block_size)
        self._adapter = adapter
        self._estimator = PageEstimator(config)
        self._waiting: deque[Request] = deque()
        self._states: dict[Request, _RequestState] = {}  # Of the running and the pinned requests.
        self._num_used_blocks = 0
        self._peak_used_blocks = 0
        self._content_id_salt = secrets.token_bytes(16)

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        self._apply_pending_aborts()
        for _ in range(min(len(self._waiting), self._adapter.max_num_seqs - len(self._list_running_states()))):
            state = _RequestState(self._waiting.popleft())
            state.request.status = RequestStatus.RUNNING
            state.remaining_calls = self._iter_calls(state)
            self._states[state.request] = state
        running_states = self._list_running_states()
        for state in running_states:
            if state.active_call is None or state.active_call.is_finished:
                self._start_next_call(state)
        self._adapter.step()
        events: list[TokenEvent] = []
        for state in running_states:
            if state.active_call:
                events += self._collect_tokens(state.request, state.active_call)
        self._num_used_blocks = sum(
            self._count_blocks(state.num_slots) for state in running_states if state.active_call
        )
        return events

    def abort_request(self, request: Request) -> None:
        for other in (*self._waiting, *self._states):
            if request in (other, other.parent):
                self._finish_request(other, RequestStatus.FINISHED_ABORTED)

    def get_stats(self) -> EngineStats:
        return EngineStats(
            num_pages=self._adapter.num_blocks,
            num_used_pages=self._num_used_blocks,
            num_free_pages=max(0, self._adapter.num_blocks - self._num_used_blocks),
            peak_used_pages=self._peak_used_blocks,
            num_running=len(self._list_running_states()),
            num_waiting=len(self._waiting),
        )

    def reset_peak_pages(self) -> None:
        self._peak_used_blocks = self._num_used_blocks

    def count_slots(self, request: Request) -> int:
        state = self._states.get(request)
        return self.model.config.get_uncompacted_slots(state.num_slots) if state else 0

    def get_slots_per_token(self) -> float:
        num_slots = sum(state.num_slots for state in self._states.values())
        num_removed_slots = sum(state.kv_state.num_removed_slots for state in self._states.values())
        return num_slots / max(1, num_slots + num_removed_slots)

    def get_compacted_counts(self, request: Request) -> tuple[int, Counts] | None:
        if not (state := self._states.get(request)) or not state.kv_state.spans:
            return None
        prefix_end = request.schedule.num_prefix_tokens
        slot_counts = np.full(self.model.config.num_global_heads, state.kv_state.num_compacted_slots - prefix_end)
        return state.kv_state.raw_start - prefix_end, slot_counts

    def estimate_peak_pages(self, request: Request, num_tokens: int) -> int:
        return self._count_blocks(self._estimator.estimate_peak_uniform_slots(request.schedule, num_tokens))

    def _get_max_request_pages(self) -> int:
        return min(self._adapter.num_blocks, self._count_blocks(self._adapter.max_model_len))

    def _validate_request(self, request: Request, new_token_ids: list[int]) -> None:
        if request.num_prompt_logprobs > MAX_PROMPT_LOGPROBS:
            raise OptionError(
                "echo",
                f"can score at most {MAX_PROMPT_LOGPROBS} tokens of a prompt on {self.model.backend}, "
                f"not {request.num_prompt_logprobs:,}",
            )
        super()._validate_request(request, new_token_ids)

    def _enqueue_request(self, request: Request) -> None:
        self._waiting.append(request)

    def _list_running_states(self) -> list[_RequestState]:
        # The copy lets `get_stats` run on another thread.
        return [state for state in list(self._states.values()) if state.request.status is RequestStatus.RUNNING]

    def _count_blocks(self, num_slots: int) -> int:
        return -(-num_slots // self._adapter.block_size)

    def _start_next_call(self, state: _RequestState) -> None:
        request = state.request
        state.active_call = None
        try:
            if call := next(state.remaining_calls, None):
                self._adapter.add_request(call)
                state.active_call = call
            elif request.prefill_only:
                request.status = RequestStatus.PINNED
                request.num_prompt_pages = self._count_blocks(state.num_slots)
            else:
                self._finish_request(request, RequestStatus.FINISHED_LENGTH)
        except KvcompactError as error:
            request.error = error
            self._finish_request(request, RequestStatus.FINISHED_ERROR)

    def _collect_tokens(self, request: Request, call: AdapterRequest) -> list[TokenEvent]:
        sampled_tokens = call.sampled_tokens if call.request else []
        call.sampled_tokens = []
        request.check_logprobs(sampled_tokens)
        request.error = request.error or call.error
        final_status = RequestStatus.FINISHED_ERROR if request.error else None
        events = []
        for sampled_token in sampled_tokens:
            if final_status:
                break
            if request.next_sample_index == request.num_prompt_tokens:
                request.num_prompt_pages = self._count_blocks(call.num_injected_slots + len(call.token_ids))
                # The external engine's cache hits extend the restored prefix only if no earlier call computed tokens.
                if request.num_cached_tokens + len(call.token_ids) == request.num_prompt_tokens:
                    request.num_cached_tokens += call.num_cached_tokens
            if request.next_sample_index == len(request.token_ids):
                events.append(TokenEvent(request, sampled_token))
            final_status = request.append_sampled_token(sampled_token)
        self._peak_used_blocks = max(self._peak_used_blocks, call.num_blocks)
        if final_status:
            self._finish_request(request, final_status)
        return events

    def _finish_request(self, request: Request, status: RequestStatus) -> None:
        if state := self._states.pop(request, None):
            if state.active_call and not state.active_call.is_finished:
                self._adapter.abort_request(state.active_call)
            state.active_call = None
        else:
            self._waiting.remove(request)
        request.status = status

    def _iter_calls(self, state: _RequestState) -> Iterator[AdapterRequest]:
        """Yield the adapter requests that carry out `state.request`. Each one finishes before the next is created."""
        request = state.request
        if request.prefill_only:
            yield from self._compact_ready_spans(state, len(request.token_ids))
            if state.kv_state.num_computed_tokens < len(request.token_ids):
                export_kv = not (self._adapter.shares_prefixes or self.model.compaction_unsupported_reason)
                yield from self._prefill_tokens(state, len(request.token_ids), export_kv)
                self._set_kv_state(state, state.kv_state)
            return
        if request.parent:
            state.kv_state = self._states[request.parent].kv_state
            state.injected_kv = self._states[request.parent].injected_kv
        elif request.block_hasher:
            max_tokens = request.next_sample_index - 1
            spans = list(request.schedule.iter_ready_spans(max_tokens))
            self._set_kv_state(state, restore_kv_state(self.block_store, request.block_hasher, spans, max_tokens))
            request.num_cached_tokens = state.kv_state.num_computed_tokens
        yield from self._iter_generation_calls(state)

    def _iter_generation_calls(self, state: _RequestState) -> Iterator[AdapterRequest]:
        request = state.request
        is_resumable = self._adapter.can_resume(request)
        while True:
            index = request.next_sample_index
            yield from self._compact_ready_spans(state, index - 1)
            kv_state = state.kv_state
            end = min(
                request.max_num_tokens,
                self.model.config.max_position_embeddings + kv_state.position_offset,
                self._adapter.max_model_len + kv_state.num_removed_slots,
            )
            if is_resumable and (span := request.schedule.get_next_span(kv_state.raw_start)):
                end = min(end, span.trigger_length + 1)
            forced_token_id = request.token_ids[index] if index < len(request.token_ids) else None
            max_tokens = end - index if forced_token_id is None else 1
            if max_tokens < 1:
                return
            token_ids = request.token_ids[kv_state.num_computed_tokens : index]
            yield AdapterRequest(
                state.injected_kv, token_ids, request, max_tokens, forced_token_id, cache_salt=_get_cache_salt(request)
            )
            if forced_token_id is None and not is_resumable:
                return

    def _compact_ready_spans(self, state: _RequestState, num_tokens: int) -> Iterator[AdapterRequest]:
        """Prefill and compact the spans whose trigger length is at most `num_tokens`."""
        request = state.request
        spans = list(request.schedule.iter_ready_spans(num_tokens, state.kv_state.raw_start))
        for trigger_length, triggered_spans in groupby(spans, key=lambda span: span.trigger_length):
            if state.kv_state.num_computed_tokens < trigger_length:
                yield from self._prefill_tokens(state, trigger_length, export_kv=True)
            kv_state = state.kv_state
            with self._compaction_timer.measure_region():
                for span in triggered_spans:
                    kv_state = kv_state.replace_span(span, self._compact_span(kv_state, span))
            self._set_kv_state(state, kv_state)
        if spans and request.block_hasher:
            save_kv_state(self.block_store, request.block_hasher, state.kv_state)

    def _prefill_tokens(self, state: _RequestState, end: int, export_kv: bool) -> Iterator[AdapterRequest]:
        token_ids = state.request.token_ids[state.kv_state.num_computed_tokens : end]
        call = AdapterRequest(
            state.injected_kv, token_ids, export_kv=export_kv, cache_salt=_get_cache_salt(state.request)
        )
        yield call
        if call.exported_kv is not None:
            state.kv_state = state.kv_state.append_tokens(call.exported_kv, self.model.rope)

    def _set_kv_state(self, state: _RequestState, kv_state: DenseKVState) -> None:
        state.kv_state = kv_state
        state.injected_kv = kv_state.to_injected_kv(self.model.rope) if kv_state.raw_kv is not None else None
        if state.injected_kv and (hasher := state.request.block_hasher):
            # The tokens do not determine the content: another engine may share the adapter with other settings, and a
            # second compaction may keep other slots.
            digest = hashlib.sha256(self._content_id_salt + hasher.hash_raw_tail(kv_state.num_computed_tokens).encode())
            for block in kv_state.compacted_blocks:
                digest.update(block[0, ..., 0].float().numpy().tobytes())
            state.injected_kv.content_id = digest.hexdigest()

    def _compact_span(self, kv_state: DenseKVState, span: SpanRange) -> Tensor:
        assert self.compactor
        rope = self.model.rope
        keys, values = kv_state.get_raw_kv(span.start, span.end).float()
        span_kv = SpanKV(rope.move(keys, -torch.arange(span.start, span.end)), values)
        num_heads = self.model.config.num_global_heads
        budget = Budget(self._estimator.get_slot_budget(span) // num_heads * num_heads, uniform=True)
        (result,) = compact_and_validate(self.compactor, [(span_kv, budget)])
        slots = result.slots
        positions = slots.map_positions(span.start - kv_state.position_offset, span.num_tokens, span.num_positions)
        compacted_kv = torch.stack((rope.move(slots.keys.float(), positions), slots.values.float())).to(
            self.model.dtype
        )
        return compacted_kv.view(2, *keys.shape[:2], int(result.counts[0]), keys.shape[-1])


def _get_cache_salt(request: Request) -> str:
    """With the prefix cache off, only the continuations of a context may match it in the external engine's cache."""
    if request.block_hasher:
        return request.block_hasher.hash_raw_tail(0)
    return (request.parent or request).private_cache_salt
