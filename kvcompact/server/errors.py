"""Maps exceptions to HTTP status codes, and to OpenAI's and Anthropic's error bodies."""

import logging

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from kvcompact.errors import (
    CapacityError,
    ConfigError,
    InputError,
    KvcompactError,
    OptionError,
    StorageError,
    StorageUnavailableError,
    UpstreamError,
)
from kvcompact.messages import Json

OVERFLOW_CODE = "context_length_exceeded"
_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = _OPENAI_ERROR_TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

logger = logging.getLogger(__name__)


def is_client_error(error: BaseException) -> bool:
    """Return whether `ApiError.from_exception` gives `error` a 4xx status. Unlike that method, this logs nothing."""
    if isinstance(error, ApiError | UpstreamError):
        return error.status_code < 500
    return isinstance(error, CapacityError | InputError | ConfigError)


class ApiError(KvcompactError):
    def __init__(
        self, status_code: int, message: str, parameter_name: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.parameter_name = parameter_name
        self.code = code
        self.token_counts: tuple[int, int] | None = None  # As in `CapacityError`.

    @property
    def is_overflow(self) -> bool:
        return self.code == OVERFLOW_CODE

    @classmethod
    def from_exception(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail)
            case UpstreamError():
                return cls(error.status_code, str(error))
            case StorageUnavailableError():
                logger.error("%s", error)
                return cls(503, "the conversation database is unavailable: try again shortly")
            case StorageError():
                logger.error("%s", error)
                return cls(507, "the conversation cannot be stored, perhaps because the server's disk is full")
            case OptionError():
                return cls(400, str(error), error.option)
            case CapacityError():
                api_error = cls(400, str(error), code=OVERFLOW_CODE)
                api_error.token_counts = error.token_counts
                return api_error
            case InputError() | ConfigError():
                return cls(400, str(error))
        logger.error("a request failed", exc_info=error)
        return cls(500, str(error) if isinstance(error, KvcompactError) else "the request failed: see the server's log")

    @property
    def openai_body(self) -> Json:
        default_type = "invalid_request_error" if self.status_code < 500 else "server_error"
        error_type = _OPENAI_ERROR_TYPES.get(self.status_code, default_type)
        return {"error": {"message": str(self), "type": error_type, "param": self.parameter_name, "code": self.code}}

    @property
    def anthropic_body(self) -> Json:
        default_type = "invalid_request_error" if self.status_code < 500 else "api_error"
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status_code, default_type)
        # Agents match this prefix, and then compact their history. Claude Code reads the excess from the two counts.
        prefix = "prompt is too long: " if self.is_overflow else ""
        if self.token_counts:
            prefix += "{} tokens > {} maximum: ".format(*self.token_counts)
        return {"type": "error", "error": {"type": error_type, "message": f"{prefix}{self}"}, "request_id": None}

    def to_response(self, path: str) -> JSONResponse:
        """Return the error in the format of the API that serves `path`."""
        body = self.anthropic_body if path.startswith("/v1/messages") else self.openai_body
        return JSONResponse(body, self.status_code, _ERROR_HEADERS.get(self.status_code))
