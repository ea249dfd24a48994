"""Sends a response's events as server-sent events, with keep-alives while there are none."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event

from kvcompact.messages import Json
from kvcompact.server.errors import ApiError
from kvcompact.server.serialization import ResponseSerializer

KEEPALIVE_INTERVAL_SECONDS = 10.0
# For an API with no keep-alive event. A comment is unsuitable: `vllm bench serve` loses every event after one.
_EMPTY_LINE = b"\n"


async def open_event_stream(
    batches: AsyncIterator[list[Json]], serializer: ResponseSerializer[Any], exit_stack: ExitStack
) -> EventSourceResponse:
    """Wait for the first batch for one keep-alive interval. An error in that time is raised, and sets the status."""
    stream = _EventStream(batches, serializer)
    exit_stack.callback(stream.close)
    await stream.check_first_batch()
    return EventSourceResponse(stream, headers={"Cache-Control": "no-cache"})


class _EventStream:
    """Reads each batch in a task, because a timeout on `anext` itself would cancel the generator."""

    def __init__(self, batches: AsyncIterator[list[Json]], serializer: ResponseSerializer[Any]) -> None:
        self._batches = batches
        self._serializer = serializer
        self._last_send_time = time.monotonic()
        self._next_batch = asyncio.create_task(self._read_batch())

    def close(self) -> None:
        self._next_batch.cancel()

    async def check_first_batch(self) -> None:
        result = self._next_batch.result() if await self._wait_for_batch() else None
        if isinstance(result, ApiError) and not (result.is_overflow and self._serializer.streams_overflow):
            raise result

    async def __aiter__(self) -> AsyncIterator[bytes]:
        serializer = self._serializer
        is_finished = False
        while not is_finished:
            if not await self._wait_for_batch():
                chunks = self._encode_events(serializer.build_keepalive_events()) or [_EMPTY_LINE]
            elif isinstance(batch := self._next_batch.result(), list):
                chunks = self._encode_events(batch)
                self._next_batch = asyncio.create_task(self._read_batch())
            else:
                is_finished = True
                events = [*serializer.build_opening_events(), serializer.build_error_event(batch)] if batch else []
                chunks = self._encode_events(events)
            for chunk in chunks:
                yield chunk
                self._last_send_time = time.monotonic()
        if serializer.stream_terminator:
            yield format_sse_event(data_str=serializer.stream_terminator)

    async def _read_batch(self) -> list[Json] | ApiError | None:
        """Return the next batch, the error that ended the response, or None after the last batch."""
        try:
            return await anext(self._batches, None)
        except Exception as error:
            return ApiError.from_exception(error)

    async def _wait_for_batch(self) -> bool:
        """Return True when the next batch is ready, or False when a keep-alive is due."""
        timeout = self._last_send_time + KEEPALIVE_INTERVAL_SECONDS - time.monotonic()
        if timeout > 0:
            await asyncio.wait([self._next_batch], timeout=timeout)
        return self._next_batch.done()

    def _encode_events(self, events: Iterable[Json]) -> list[bytes]:
        # The JSON is ASCII, because some clients, and `format_sse_event` in FastAPI 0.136, split lines at U+2028.
        return [
            format_sse_event(
                data_str=json.dumps(event, separators=(",", ":"), ensure_ascii=True),
                event=event["type"] if self._serializer.has_named_events else None,
            )
            for event in events
        ]
