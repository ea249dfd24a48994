"""Steps the engine on one thread, for requests that other threads submit."""

import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import NamedTuple

from kvcompact.core.request import Request, RequestStatus
from kvcompact.core.sampling import SampledToken
from kvcompact.engine.base import BaseEngine
from kvcompact.heap import trim_heap
from kvcompact.serving.protocol import MetricSample

IDLE_POLL_SECONDS = 0.1
# The memory of freed activations returns to the system when no step has run for this time.
HEAP_TRIM_DELAY_SECONDS = 1.0
WRITE_POLL_SECONDS = 0.001
# A request's final output waits until its KV is on disk, so that killing the process right after it loses nothing.
# The timeout is this fraction of the request's duration, and at least this many seconds.
WRITE_TIMEOUT_FRACTION = 0.1
MIN_WRITE_TIMEOUT_SECONDS = 0.05


class RequestOutput(NamedTuple):
    request: Request
    sampled_tokens: list[SampledToken]  # Only the tokens that earlier outputs did not include.
    is_final: bool


@dataclass
class _OutputSubscription:
    callback: Callable[[RequestOutput], object]
    start_time: float = field(default_factory=time.monotonic)
    num_delivered_tokens: int = 0
    # When the request finishes, these are set to the timeout and to the `num_completed_blocks` to wait for.
    write_deadline: float | None = None
    num_required_blocks: int = 0


class EngineLoop:
    """Only `run_until_stopped` modifies the engine. The other public methods may be called from any thread."""

    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self._command_queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._subscriptions: dict[Request, _OutputSubscription] = {}
        self._slots_per_token = 0.0
        self._num_preemptions = 0
        self._num_fetched_tokens = 0

    def submit_requests(self, requests: list[Request], callback: Callable[[RequestOutput], object]) -> None:
        """Add `requests` to the engine before its next step. `callback` is called on the engine's thread."""

        def add_requests() -> None:
            for request in requests:
                self._subscriptions[self._engine.add_request(request)] = _OutputSubscription(callback)

        self._command_queue.put(add_requests)

    def abort_request(self, request: Request) -> None:
        self._command_queue.put(partial(self._engine.abort_request, request))

    def run_until_stopped(self, stop_event: Event) -> None:
        engine = self._engine
        block_store = engine.block_store
        timeout = 0.0
        trim_time = math.inf
        while not stop_event.is_set():
            self._run_commands(timeout)
            if engine.has_unfinished_requests:
                engine.step()
                self._slots_per_token = engine.get_slots_per_token() or self._slots_per_token
                trim_time = time.monotonic() + HEAP_TRIM_DELAY_SECONDS
            elif time.monotonic() > trim_time:
                trim_heap()
                trim_time = math.inf
            self._deliver_outputs()
            has_unsubmitted_writes = block_store.submit_pending_writes()
            if engine.has_unfinished_requests or has_unsubmitted_writes:
                timeout = 0.0
            elif self._subscriptions or block_store.num_pending_blocks:
                timeout = WRITE_POLL_SECONDS
            else:
                timeout = IDLE_POLL_SECONDS
        for request in self._subscriptions:
            engine.abort_request(request)
        block_store.flush()

    def collect_metrics(self) -> list[MetricSample]:
        engine = self._engine
        stats = engine.get_stats()
        num_cached_pages = max(0, stats.num_pages - stats.num_used_pages - stats.num_free_pages)
        samples = [
            MetricSample("kv_pages_capacity", "Pages in the pool", stats.num_pages),
            MetricSample("kv_pages_used", "Pages that running requests hold", stats.num_used_pages),
            MetricSample("kv_pages_peak", "Peak number of pages in use", stats.peak_used_pages),
            MetricSample("kv_pages_cached", "Pages that only the prefix cache holds", num_cached_pages),
            MetricSample("kv_page_bytes", "Size of a page", engine.page_bytes),
            MetricSample("kv_slots_per_token", "Slots per token and head in the latest batch", self._slots_per_token),
            MetricSample("requests_running", "Choices in the batch", stats.num_running),
            MetricSample("requests_waiting", "Choices queued for admission to the batch", stats.num_waiting),
            MetricSample("preemptions_total", "Preemptions of finished choices", self._num_preemptions),
            MetricSample("compaction_seconds_total", "Time spent compacting KV", engine.compaction_seconds),
        ]
        if engine.config.speculation:
            samples += [
                MetricSample("draft_tokens_total", "Tokens that prompt lookup proposed", stats.num_draft_tokens),
                MetricSample("draft_tokens_accepted_total", "Draft tokens that were output", stats.num_accepted_tokens),
            ]
        if engine.config.offload:
            samples += [
                MetricSample("kv_host_bytes_capacity", "Size of the host pool", stats.host_capacity_bytes),
                MetricSample("kv_host_bytes_used", "Host bytes that running requests hold", stats.used_host_bytes),
                MetricSample("kv_host_bytes_peak", "Peak number of host bytes in use", stats.peak_host_bytes),
                MetricSample(
                    "kv_fetched_tokens_total",
                    "Tokens that retrieval fetched over all queries and KV heads, as of the last finished choice",
                    self._num_fetched_tokens,
                ),
            ]
        if disk_cache := engine.block_store.disk_cache:
            samples += [
                MetricSample("disk_cache_bytes", "Size of the disk cache", disk_cache.size_bytes),
                MetricSample("disk_cache_pending", "Blocks queued for writing", engine.block_store.num_pending_blocks),
                MetricSample(
                    "disk_cache_damaged_total", "Corrupt files that were deleted", disk_cache.num_corrupt_files
                ),
            ]
        return samples

    def _run_commands(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a command, and then run all queued commands."""
        with suppress(queue.Empty):
            self._command_queue.get(timeout=timeout)()
        while not self._command_queue.empty():
            self._command_queue.get()()

    def _deliver_outputs(self) -> None:
        for request, subscription in list(self._subscriptions.items()):
            if request.status is RequestStatus.WAITING:  # A long queue must add little to each step.
                continue
            is_final = request.finish_reason is not None and self._poll_disk_writes(subscription)
            new_tokens = request.sampled_tokens[subscription.num_delivered_tokens :]
            if is_final:
                # Reading the counter waits for the device, so neither each step nor the metrics thread reads it.
                self._num_fetched_tokens = self._engine.count_fetched_tokens()
            if is_final or new_tokens:
                subscription.num_delivered_tokens += len(new_tokens)
                subscription.callback(RequestOutput(request, new_tokens, is_final))
            if is_final:
                del self._subscriptions[request]
                self._num_preemptions += request.num_preemptions

    def _poll_disk_writes(self, subscription: _OutputSubscription) -> bool:
        """Return whether the blocks that were queued at the first call are written, or the wait has timed out."""
        block_store = self._engine.block_store
        if not block_store.disk_cache:
            return True
        now = time.monotonic()
        if subscription.write_deadline is None:
            timeout = max(MIN_WRITE_TIMEOUT_SECONDS, WRITE_TIMEOUT_FRACTION * (now - subscription.start_time))
            subscription.write_deadline = now + timeout
            subscription.num_required_blocks = block_store.num_queued_blocks
        return block_store.num_completed_blocks >= subscription.num_required_blocks or now > subscription.write_deadline
