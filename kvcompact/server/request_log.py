"""Logs one line per HTTP request. The line has no header, query string, message text or response id."""

import logging
import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvcompact.serving.protocol import FinishInfo

# Monitoring systems poll these paths, so successful requests for them are logged at the debug level.
_POLLED_PATHS = ("/health", "/metrics")
# Whoever knows a response id can read or delete that response.
_ID_PATTERN = re.compile(r"[0-9a-f]{16,}")
_MAX_PATH_LENGTH = 200

logger = logging.getLogger(__name__)


@dataclass
class GenerationRecord:
    """What the request has generated so far."""

    ttft_seconds: float | None = None
    finish_infos: list[FinishInfo] = field(default_factory=list)  # One per finished choice.
    has_failed: bool = False

    def format_fields(self) -> list[str]:
        fields = [] if self.ttft_seconds is None else [f"ttft={self.ttft_seconds:.3f}s"]
        finish_infos = self.finish_infos
        if finish_infos:
            fields += [
                f"{name}={sum(getattr(finish_info, name) for finish_info in finish_infos)}"
                for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
            ]
        reasons = {"error"} if self.has_failed else {finish_info.reason for finish_info in finish_infos}
        return [*fields, f"finish={','.join(sorted(reasons))}"] if reasons else fields


current_generation_record: ContextVar[GenerationRecord] = ContextVar("current_generation_record")


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        record = GenerationRecord()
        current_generation_record.set(record)
        status_code = None
        is_response_complete = False

        async def send_and_record(message: Message) -> None:
            nonlocal status_code, is_response_complete
            status_code = message.get("status", status_code)
            is_response_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            fields = [
                quote(scope["client"][0], safe=":") if scope.get("client") else "-",
                scope["method"],
                quote(_ID_PATTERN.sub("ID", scope["path"][:_MAX_PATH_LENGTH])),
                str(status_code or "-"),
                f"{time.monotonic() - start_time:.3f}s",
                *record.format_fields(),
                *(() if is_response_complete else ("disconnected",)),
            ]
            is_poll = status_code == 200 and scope["path"] in _POLLED_PATHS
            logger.log(logging.DEBUG if is_poll else logging.INFO, "%s", " ".join(fields))
