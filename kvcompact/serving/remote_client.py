"""The `GenerationClient` for an upstream server with OpenAI's API."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event

import httpx

from kvcompact.errors import CapacityError, UpstreamError
from kvcompact.messages import Json
from kvcompact.serving.protocol import ChoiceDelta, GenerationRequest, MetricSample
from kvcompact.serving.upstream_format import UpstreamResponseReader, build_upstream_request
from kvcompact.settings import redact_url

CONNECT_TIMEOUT_SECONDS = 10
# Servers agree on no error code for a context overflow, so their messages are matched too.
_OVERFLOW_PATTERN = re.compile(
    r"context.(length|size|window)\D{0,12}exceeded|(exceed|longer than|greater than).{0,40}context.(length|size|window)"
    r"|maximum (context|model) length|prompt is too long",
    re.IGNORECASE,
)

type _DeltaQueue = asyncio.Queue[ChoiceDelta | None]


class RemoteClient:
    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float) -> None:
        """If neither `model` nor a request names a model, the first that the upstream server lists is used."""
        parsed_url = httpx.URL(url)
        self.name = redact_url(url)
        self._base_url = parsed_url.copy_with(path=(parsed_url.path.rstrip("/") or "/v1") + "/")
        self._model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = httpx.Timeout(timeout, connect=CONNECT_TIMEOUT_SECONDS)
        self._ssl_context = httpx.create_ssl_context()

    def get_settings(self) -> Json:
        return {"backend": "remote"}

    def collect_metrics(self) -> list[MetricSample]:
        return []

    def run_loop(self, stop_event: Event) -> None:
        stop_event.wait()

    async def start_generation(self, request: GenerationRequest) -> "_RemoteStream":
        stream = _RemoteStream(partial(self._fetch_deltas, request))
        try:
            await stream.wait_until_accepted()
        except BaseException:
            stream.close()
            raise
        return stream

    async def _fetch_deltas(self, request: GenerationRequest, deltas: _DeltaQueue, accepted: asyncio.Event) -> None:
        # An `AsyncClient` is bound to one event loop, and callers use several, so each request creates one.
        async with httpx.AsyncClient(
            base_url=self._base_url, headers=self._headers, timeout=self._timeout, verify=self._ssl_context
        ) as http_client:
            with self._translate_errors():
                path, body = build_upstream_request(request)
                body["model"] = request.model or self._model or await self._fetch_default_model(http_client)
                async with http_client.stream("POST", path, json=body) as response:
                    await self._check_status(response)
                    accepted.set()
                    reader = UpstreamResponseReader(request)
                    async for chunk in _iter_chunks(response):
                        if "error" in chunk:
                            self._check_overflow(json.dumps(chunk["error"]), _get_error_message(chunk))
                            raise UpstreamError(502, f"{self.name} failed: {_get_error_message(chunk)}")
                        for delta in reader.read_chunk(chunk):
                            deltas.put_nowait(delta)
                    for delta in reader.build_final_deltas():
                        deltas.put_nowait(delta)

    async def _fetch_default_model(self, http_client: httpx.AsyncClient) -> str:
        response = await http_client.get("models")
        await self._check_status(response)
        self._model = str(response.json()["data"][0]["id"])
        return self._model

    async def _check_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        message = content = (await response.aread()).decode(errors="replace")
        with suppress(ValueError, AttributeError):
            message = _get_error_message(json.loads(message))
        if response.status_code in (400, 413, 422, 500):
            self._check_overflow(content, message)
        # An upstream 401 or 403 refers to this server's credentials, so the client cannot correct it.
        is_forwarded = response.is_client_error and response.status_code not in (401, 403)
        status_code = response.status_code if is_forwarded else 502
        raise UpstreamError(status_code, f"{self.name} answered {response.status_code}: {message[:500]}")

    def _check_overflow(self, error_body: str, message: str) -> None:
        if _OVERFLOW_PATTERN.search(error_body[:2000]):
            raise CapacityError(f"the request exceeds the context limit of {self.name}: {message[:500]}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            raise UpstreamError(504, f"{self.name} did not answer in time") from None
        except httpx.HTTPError as error:
            raise UpstreamError(502, f"cannot reach {self.name}: {error or type(error).__name__}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UpstreamError(502, f"{self.name} sent a reply that is cut off or not OpenAI's: {error!r}") from None


class _RemoteStream:
    """Runs `fetch_deltas` as a task, so that `close` can cancel the upstream request at any point."""

    def __init__(self, fetch_deltas: Callable[[_DeltaQueue, asyncio.Event], Coroutine[None, None, None]]) -> None:
        self._deltas: _DeltaQueue = asyncio.Queue()
        self._accepted = asyncio.Event()
        self._task = asyncio.create_task(fetch_deltas(self._deltas, self._accepted))
        self._task.add_done_callback(self._wake_waiters)

    async def wait_until_accepted(self) -> None:
        """Wait for a success status from the upstream server, or raise the request's error."""
        await self._accepted.wait()
        if self._task.done():
            await self._task

    async def __aiter__(self) -> AsyncIterator[ChoiceDelta]:
        while delta := await self._deltas.get():
            yield delta
        await self._task

    def close(self) -> None:
        self._task.cancel()

    def _wake_waiters(self, _: object) -> None:
        self._accepted.set()
        self._deltas.put_nowait(None)


def _get_error_message(body: Json) -> str:
    error = body.get("error") or body
    return str(error.get("message", error) if isinstance(error, dict) else error)


async def _iter_chunks(response: httpx.Response) -> AsyncIterator[Json]:
    """Yield the JSON of each server-sent event in `response`, or its entire body if it is not a stream."""
    if "text/event-stream" not in response.headers.get("content-type", ""):
        yield json.loads(await response.aread())
        return
    partial_line = b""
    # `aiter_lines` is unsuitable, because it also splits at a U+2028 inside a JSON string.
    async for received_bytes in response.aiter_bytes():
        *lines, partial_line = (partial_line + received_bytes).split(b"\n")
        for data in (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            yield json.loads(data)
