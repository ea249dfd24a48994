"""The FastAPI application and its routes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from kvcompact.memory.store import ConversationStore
from kvcompact.messages import Json
from kvcompact.server.admission import AdmissionMiddleware, ServerLimits
from kvcompact.server.anthropic.parser import CountTokensBody, MessagesBody
from kvcompact.server.anthropic.serializer import MessagesSerializer, serialize_token_count
from kvcompact.server.conversations import ContextServiceLoader, ConversationService
from kvcompact.server.errors import ApiError
from kvcompact.server.hostnames import LOCAL_ORIGIN_REGEX
from kvcompact.server.metrics import ServerMetrics
from kvcompact.server.openai.parser import ChatCompletionBody, CompletionBody
from kvcompact.server.openai.serializer import ChatCompletionSerializer, CompletionSerializer
from kvcompact.server.pipeline import RequestPipeline
from kvcompact.server.request_log import RequestLogMiddleware
from kvcompact.server.responses.parser import CompactionBody, ResponsesBody
from kvcompact.server.responses.serializer import CompactionSerializer, ResponsesSerializer
from kvcompact.server.served_model import ServedModel
from kvcompact.server.tokenizer_routes import create_tokenizer_router
from kvcompact.serving.protocol import GenerationClient

if TYPE_CHECKING:
    from kvcompact.tokenization.chat import ChatTokenizer


async def _open_exit_stack() -> AsyncIterator[ExitStack]:
    with ExitStack() as exit_stack:
        yield exit_stack


# FastAPI closes this stack when the response has been sent or cancelled, even if its stream never started.
RequestExitStack = Annotated[ExitStack, Depends(_open_exit_stack)]


def create_app(
    client: GenerationClient,
    model_names: Sequence[str],
    limits: ServerLimits,
    load_context_service: ContextServiceLoader,
    forward_unknown_models: bool = False,
    chat_tokenizer: "ChatTokenizer | None" = None,
    log: ConversationStore | None = None,
) -> FastAPI:
    """Create the application that serves `client` under `model_names`.

    `load_context_service` is called once, at the first Responses or Messages request. With `forward_unknown_models`,
    any other model name is passed to `client`, which accepts or rejects it. /tokenize needs `chat_tokenizer`.
    `log` is the conversation log that `client` and the context service use, if it is not the default one.
    """
    settings = client.get_settings()
    model = ServedModel(model_names, settings, forward_unknown_models)
    metrics = ServerMetrics(client)
    conversations = ConversationService(load_context_service, settings, log)

    app = FastAPI(openapi_url=None)
    app.add_middleware(AdmissionMiddleware, limits=limits, metrics=metrics)
    # A later middleware wraps the earlier ones. A preflight request has no API key, so CORS precedes admission.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=limits.allowed_origins,
        allow_origin_regex=LOCAL_ORIGIN_REGEX,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    app.add_middleware(RequestLogMiddleware)
    app.add_exception_handler(
        HTTPException, lambda http_request, error: ApiError.from_exception(error).to_response(http_request.url.path)
    )
    app.include_router(_create_status_router(model, metrics))
    app.include_router(_create_generation_router(RequestPipeline(client, model, conversations, metrics)))
    app.include_router(_create_storage_router(conversations))
    app.include_router(create_tokenizer_router(model, chat_tokenizer, conversations.max_model_len))
    return app


def _create_generation_router(pipeline: RequestPipeline) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions")
    async def create_chat_completion(http_request: Request, exit_stack: RequestExitStack) -> Response:
        return await pipeline.handle_request(http_request, exit_stack, ChatCompletionBody, ChatCompletionSerializer)

    @router.post("/completions")
    async def create_completion(http_request: Request, exit_stack: RequestExitStack) -> Response:
        return await pipeline.handle_request(http_request, exit_stack, CompletionBody, CompletionSerializer)

    @router.post("/responses")
    async def create_response(http_request: Request, exit_stack: RequestExitStack) -> Response:
        return await pipeline.handle_request(http_request, exit_stack, ResponsesBody, ResponsesSerializer)

    @router.post("/responses/compact")
    async def create_compaction(http_request: Request, exit_stack: RequestExitStack) -> Response:
        return await pipeline.handle_request(http_request, exit_stack, CompactionBody, CompactionSerializer)

    @router.post("/messages")
    async def create_message(http_request: Request, exit_stack: RequestExitStack) -> Response:
        return await pipeline.handle_request(http_request, exit_stack, MessagesBody, MessagesSerializer)

    @router.post("/responses/input_tokens")
    async def count_response_tokens(http_request: Request) -> Json:
        _, context = await pipeline.count_tokens(http_request, ResponsesBody)
        return {"object": "response.input_tokens", "input_tokens": context.prompt_tokens}

    @router.post("/messages/count_tokens")
    async def count_message_tokens(http_request: Request) -> Json:
        body, context = await pipeline.count_tokens(http_request, CountTokensBody)
        return serialize_token_count(body, context)

    return router


def _create_storage_router(conversations: ConversationService) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def delete_object(response_id: str, object_type: str) -> Json:
        if not conversations.delete_stored_data(response_id):
            raise ApiError(404, f"nothing is stored under the id {response_id[:200]!r}")
        return {"id": response_id, "object": object_type, "deleted": True}

    @router.get("/responses/{response_id}")
    def get_response(response_id: str) -> Response:
        return JSONResponse(conversations.get_response(response_id).response)

    @router.delete("/responses/{response_id}")
    def delete_response(response_id: str) -> Json:
        return delete_object(response_id, "response")

    @router.delete("/chat/completions/{response_id}")
    @router.delete("/completions/{response_id}")
    def delete_completion(response_id: str) -> Json:
        return delete_object(response_id, "chat.completion.deleted")

    @router.delete("/messages/{response_id}")
    def delete_message(response_id: str) -> Json:
        return delete_object(response_id, "message")

    return router


def _create_status_router(model: ServedModel, metrics: ServerMetrics) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model.build_card(name) for name in model.names], "has_more": False}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        model.check_name(name)
        return model.build_card(name or model.default_name)

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def get_health() -> Json:
        return {"status": "ok"}

    @router.get("/version")
    def get_version() -> Json:
        return {"version": version("kvcompact")}

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
