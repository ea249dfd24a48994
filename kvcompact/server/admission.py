"""ASGI middleware for authorization, the request limit, body limits, timeouts and client disconnects."""

import asyncio
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvcompact.heap import trim_heap
from kvcompact.server.errors import ApiError
from kvcompact.server.hostnames import HostPolicy, is_origin_allowed
from kvcompact.server.limits import MAX_BODY_BYTES, MAX_QUEUED_BODY_BYTES
from kvcompact.server.metrics import ServerMetrics
from kvcompact.settings import DEFAULT_CLIENT_TIMEOUT, DEFAULT_MAX_REQUESTS, format_bytes

# Only POST requests count against --max-requests, so no other request may hold much memory.
_MAX_NON_POST_BODY_BYTES = 2**16
_HEAP_TRIM_BODY_BYTES = 2**20


@dataclass(frozen=True)
class ServerLimits:
    api_key: str | None = None
    max_requests: int = DEFAULT_MAX_REQUESTS  # Counts running and queued requests.
    client_timeout: float = DEFAULT_CLIENT_TIMEOUT  # Seconds to send a body, or to read the next part of a response.
    host_policy: HostPolicy = field(default_factory=HostPolicy)  # Applies only without `api_key`.
    allowed_origins: Sequence[str] = ()  # Web pages that may call the server, besides those on localhost.


class AdmissionMiddleware:
    """Cancels the application when its client disconnects or stops reading, and converts its errors to responses."""

    def __init__(self, app: ASGIApp, limits: ServerLimits, metrics: ServerMetrics) -> None:
        self._app = app
        self._limits = limits
        self._metrics = metrics
        self._num_active_requests = 0
        self._num_body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["method"] == "POST"
        status_code = None
        body = None
        num_received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal num_received_bytes
            message = await receive()
            num_bytes = len(message.get("body", b""))
            if self._num_body_bytes + num_bytes > MAX_QUEUED_BODY_BYTES:
                raise ApiError(429, f"the queue is full ({format_bytes(MAX_QUEUED_BODY_BYTES)}): try again shortly")
            num_received_bytes += num_bytes
            self._num_body_bytes += num_bytes
            return message

        async def send_with_timeout(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            async with asyncio.timeout(self._limits.client_timeout):
                await send(message)

        if is_post:
            self._num_active_requests += 1
        try:
            headers = Headers(scope=scope)
            if scope["path"] != "/health":
                self._check_authorization(headers)
            max_requests = self._limits.max_requests
            if is_post and self._num_active_requests > max_requests:
                raise ApiError(429, f"the queue is full (--max-requests {max_requests}): try again shortly")
            max_bytes = MAX_BODY_BYTES if is_post else _MAX_NON_POST_BODY_BYTES
            body = await self._read_body(headers, receive_within_limit, max_bytes)
            if body is not None:
                await self._run_until_disconnect(scope, body, receive, send_with_timeout)
        except Exception as error:
            if status_code is None:
                response = ApiError.from_exception(error).to_response(scope["path"])
                # The traceback is in a reference cycle, and would keep the parsed body until a full collection.
                error.__traceback__ = None
                error.__context__ = None
                if body and len(body) > _HEAP_TRIM_BODY_BYTES:
                    trim_heap()
                await response(scope, receive, send_with_timeout)
            elif not isinstance(error, TimeoutError):
                raise
        finally:
            self._num_body_bytes -= num_received_bytes
            if is_post:
                self._num_active_requests -= 1
                self._metrics.record_request(status_code)

    def _check_authorization(self, headers: Headers) -> None:
        if api_key := self._limits.api_key:
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            client_keys = (credentials if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in client_keys):
                message = "send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
                raise ApiError(401, message, code="invalid_api_key")
        elif "host" in headers and not self._limits.host_policy.allows_header(headers["host"]):
            hint = "start the server with --allowed-hosts NAME or --api-key"
            raise ApiError(403, f"the Host header {headers['host'][:200]!r} is not allowed: {hint}")
        # Any web page can make a browser send a POST request to this machine.
        elif "origin" in headers and not is_origin_allowed(headers["origin"], self._limits.allowed_origins):
            hint = "start the server with --allowed-origins ORIGIN"
            raise ApiError(403, f"the Origin header {headers['origin'][:200]!r} is not allowed: {hint}")

    async def _read_body(self, headers: Headers, receive: Receive, max_bytes: int) -> bytes | None:
        """Return the request body, or None if the client has disconnected."""
        body = bytearray()
        content_length = int(headers.get("content-length", 0))
        try:
            async with asyncio.timeout(self._limits.client_timeout):
                while max(content_length, len(body)) <= max_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= max_bytes:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {self._limits.client_timeout:g} s") from None
        raise ApiError(413, f"the body is larger than the limit of {format_bytes(max_bytes)}")

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        request_messages: asyncio.Queue[Message] = asyncio.Queue()
        request_messages.put_nowait({"type": "http.request", "body": body})
        is_response_complete = False

        async def send_and_track_completion(message: Message) -> None:
            nonlocal is_response_complete
            is_response_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        app_task = asyncio.ensure_future(self._app(scope, request_messages.get, send_and_track_completion))
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((app_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
            # `receive` also reports a disconnect when the response is complete.
            if is_response_complete or app_task.done():
                await app_task
        finally:
            app_task.cancel()
            disconnect_task.cancel()
