"""Validates a JSON request body into a pydantic model, with errors that name the invalid parameter."""

import asyncio
import codecs
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from kvcompact.core.sampling import SamplingParams
from kvcompact.inputs import replace_lone_surrogates
from kvcompact.messages import Json
from kvcompact.server.conversations import ConversationService, ParsedRequest
from kvcompact.server.errors import ApiError
from kvcompact.server.limits import MAX_DEPTH, check_json_size, check_request_size

CacheSalt = Annotated[str, Field(max_length=1024)]
ReasoningEffort = Annotated[str, Field(pattern="^[a-z]{1,20}$")]

# Parsing holds the GIL, so more threads add no speed, and would hold several parsed bodies at once.
_PARSER_EXECUTOR = ThreadPoolExecutor(1, "kvcompact-parser")


class ClosedModel(BaseModel):
    """A JSON object in which an undeclared field is an error."""

    model_config = ConfigDict(extra="forbid")


class RequestBody(ClosedModel):
    """The interface that each API's parser implements."""

    # Agents name their provider's models, so their APIs accept any name for the served model.
    accepts_any_model: ClassVar[bool] = False
    # The endpoint compacts its input, which may therefore exceed the context limit.
    always_compacts: ClassVar[bool] = False

    model: str | None = None

    @abstractmethod
    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        """Convert the body to the API-independent form. `conversations` resolves ids of stored data, and may block."""


class OpenAIBody(RequestBody):
    """The options that OpenAI's three APIs share, with vLLM's additional sampling options."""

    stream: bool = False
    cache_salt: CacheSalt = ""

    # `SamplingParams` checks the ranges of these fields.
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, BeforeValidator(lambda top_k: 0 if top_k == -1 else top_k)] | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop_token_ids: tuple[StrictInt, ...] | None = None
    ignore_eos: bool | None = None

    # These labels and hints do not affect the output, and are ignored.
    user: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    def get_sampling_options(self) -> Json:
        """Return the fields of `SamplingParams` that the request sets."""
        return self.model_dump(include={field.name for field in fields(SamplingParams)}, exclude_none=True)


async def read_body[Body: BaseModel](body_type: type[Body], http_request: Request, token_limit: int | None) -> Body:
    """Check the size limits and validate the body. `token_limit` is passed to `check_request_size`."""
    content = await http_request.body()
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_PARSER_EXECUTOR, _parse_body, body_type, content, token_limit)


def _parse_body[Body: BaseModel](body_type: type[Body], content: bytes, token_limit: int | None) -> Body:
    check_json_size(content)
    try:
        record = from_json(replace_lone_surrogates(content.removeprefix(codecs.BOM_UTF8)), allow_inf_nan=False)
    except ValueError as error:
        is_too_deep = "recursion limit" in str(error)
        problem = f"is nested more than {MAX_DEPTH} levels deep" if is_too_deep else f"is not JSON in UTF-8: {error}"
        raise ApiError(400, f"the body {problem}") from None
    if not isinstance(record, dict):
        raise ApiError(400, "the body must be a JSON object")
    check_request_size(record, token_limit)
    try:
        # Clients send null for the options that they do not set.
        return body_type.model_validate({name: value for name, value in record.items() if value is not None})
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)[0]
        parameter_name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in details["loc"])[1:200]
        problem = "this option is not supported" if details["type"] == "extra_forbidden" else details["msg"]
        raise ApiError(400, f"{parameter_name}: {problem.removeprefix('Value error, ')}", parameter_name) from None
