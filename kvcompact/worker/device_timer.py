"""Accumulates the duration of regions of device work, without synchronising inside them."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class DeviceTimer:
    """One thread measures, and any thread may read the total."""

    def __init__(self, device: torch.device) -> None:
        self._uses_events = device.type == "cuda"
        self._seconds = 0.0
        self._pending_events: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def measure_region(self) -> Iterator[None]:
        if self._uses_events:
            start_event = _record_event()
            yield
            self._pending_events.append((start_event, _record_event()))
            self._collect_events(wait=False)
        else:
            start_time = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start_time

    def get_seconds(self) -> float:
        """Return the total, after waiting for the device to finish the regions measured so far."""
        self._collect_events(wait=True)
        return self._seconds

    def _collect_events(self, wait: bool) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            while self._pending_events and (wait or self._pending_events[0][1].query()):
                start_event, end_event = self._pending_events.popleft()
                if wait:
                    end_event.synchronize()
                self._seconds += start_event.elapsed_time(end_event) / 1000
        finally:
            self._lock.release()


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
