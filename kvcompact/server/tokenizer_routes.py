"""/tokenize and /detokenize, with vLLM's request and response bodies."""

import asyncio
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, StrictInt

from kvcompact.errors import OptionError
from kvcompact.server.bodies import ClosedModel, read_body
from kvcompact.server.errors import ApiError
from kvcompact.server.openai.parser import ChatCompletionBody
from kvcompact.server.served_model import ServedModel
from kvcompact.serving.output_options import read_response_schema

if TYPE_CHECKING:
    from kvcompact.tokenization.chat import ChatTokenizer

# Clients tokenize a text to learn whether it fits, so up to this many tokens may exceed `max_model_len`.
MIN_TOKEN_LIMIT = 2**18


class _TokenizeBody(ChatCompletionBody):
    prompt: str | None = None
    messages: list[Any] = Field([])
    add_special_tokens: bool | None = None  # The default is true for `prompt`, and false for `messages`.
    return_token_strs: bool = False

    def encode_input(self, chat_tokenizer: "ChatTokenizer", token_limit: int) -> list[int]:
        """Return the token ids that /v1/completions uses for `prompt`, or /v1/chat/completions for `messages`."""
        from kvcompact.serving.prompt_renderer import PromptRenderer

        if self.messages and self.prompt is None:
            if self.add_special_tokens:
                raise OptionError("add_special_tokens", "must be false with messages: the chat template adds them")
            schema = read_response_schema(self.response_format or None)
            return PromptRenderer(chat_tokenizer).render_prompt(self.get_chat_input(), schema, token_limit).token_ids
        if self.messages or self.prompt is None:
            raise OptionError("prompt", "or messages is required, but not both")
        text = chat_tokenizer.check_length(self.prompt, token_limit)
        add_special_tokens = self.add_special_tokens is not False
        return list(chat_tokenizer.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


class _DetokenizeBody(ClosedModel):
    model: str | None = None
    tokens: list[StrictInt] = Field(fail_fast=True)


def create_tokenizer_router(
    model: ServedModel, chat_tokenizer: "ChatTokenizer | None", max_model_len: int | None
) -> APIRouter:
    """`chat_tokenizer` is None if the model runs on an upstream server."""
    router = APIRouter()

    async def read_request[Body: (_TokenizeBody, _DetokenizeBody)](
        body_type: type[Body], http_request: Request
    ) -> tuple[Body, "ChatTokenizer"]:
        if not chat_tokenizer:
            raise ApiError(501, "with --backend URL, the upstream server has the tokenizer: send the request there")
        body = await read_body(body_type, http_request, None)
        model.check_name(body.model)
        return body, chat_tokenizer

    @router.post("/tokenize")
    async def tokenize_input(http_request: Request) -> Response:
        body, tokenizer = await read_request(_TokenizeBody, http_request)
        token_ids = await asyncio.to_thread(body.encode_input, tokenizer, max(max_model_len or 0, MIN_TOKEN_LIMIT))
        token_strs = None
        if body.return_token_strs:
            token_strs = await asyncio.to_thread(tokenizer.tokenizer.convert_ids_to_tokens, token_ids)
        return JSONResponse(
            {"count": len(token_ids), "max_model_len": max_model_len, "tokens": token_ids, "token_strs": token_strs}
        )

    @router.post("/detokenize")
    async def detokenize_tokens(http_request: Request) -> Response:
        body, tokenizer = await read_request(_DetokenizeBody, http_request)
        return JSONResponse({"prompt": await asyncio.to_thread(_decode_tokens, tokenizer.tokenizer, body.tokens)})

    return router


def _decode_tokens(hf_tokenizer: Any, token_ids: list[int]) -> str:
    """Special tokens are included in the text, so that decoding inverts encoding."""
    vocab_size = len(hf_tokenizer)
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise OptionError("tokens", f"has token {token_id}, outside the tokenizer's vocabulary of {vocab_size:,}")
    return str(hf_tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
