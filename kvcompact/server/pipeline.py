"""The request pipeline of every HTTP API: parse, prepare, generate, serialize."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from kvcompact.errors import StorageError, StorageUnavailableError
from kvcompact.memory.context_management import ContextManagementResult
from kvcompact.messages import Json
from kvcompact.server.bodies import RequestBody, read_body
from kvcompact.server.conversations import ConversationService, ParsedRequest, PreparedRequest
from kvcompact.server.errors import is_client_error
from kvcompact.server.event_stream import open_event_stream
from kvcompact.server.metrics import ServerMetrics
from kvcompact.server.serialization import ResponseSerializer
from kvcompact.server.served_model import ServedModel
from kvcompact.serving.protocol import ChoiceDelta, GenerationClient, GenerationRequest

logger = logging.getLogger(__name__)


class RequestPipeline:
    """Handles the requests that `AdmissionMiddleware` admits. An API supplies a body type and a serializer type."""

    def __init__(
        self, client: GenerationClient, model: ServedModel, conversations: ConversationService, metrics: ServerMetrics
    ) -> None:
        self._client = client
        self._model = model
        self._conversations = conversations
        self._metrics = metrics
        self._executor = ThreadPoolExecutor(thread_name_prefix="kvcompact-prepare")
        self._prepare_jobs: dict[str, Future[PreparedRequest]] = {}  # Keyed by response id.

    async def handle_request[Body: RequestBody](
        self,
        http_request: Request,
        exit_stack: ExitStack,
        body_type: type[Body],
        serializer_type: type[ResponseSerializer[Body]],
    ) -> Response:
        """Answer `http_request` with JSON or an event stream. Closing `exit_stack` aborts the generation."""
        start_time = time.monotonic()
        body, parsed = await self._parse_request(http_request, body_type)
        upstream_name = self._model.get_upstream_name(parsed.generation.model)
        generation = replace(parsed.generation, model=upstream_name, owner_id=serializer_type.generate_response_id())
        serializer = serializer_type(body, generation, body.model or self._model.default_name)
        batches = self._iter_event_batches(replace(parsed, generation=generation), serializer, exit_stack, start_time)
        if generation.stream:
            return await open_event_stream(batches, serializer, exit_stack)
        async for _ in batches:
            pass
        return JSONResponse(serializer.response)

    async def count_tokens[Body: RequestBody](
        self, http_request: Request, body_type: type[Body]
    ) -> tuple[Body, ContextManagementResult]:
        """Parse and prepare a request with context management, without storing, compacting or generating."""
        body, parsed = await self._parse_request(http_request, body_type)
        prepared = await asyncio.to_thread(self._conversations.prepare_request, parsed, dry_run=True)
        assert prepared.context
        return body, prepared.context

    async def _parse_request[Body: RequestBody](
        self, http_request: Request, body_type: type[Body]
    ) -> tuple[Body, ParsedRequest]:
        can_compact = self._conversations.has_memory_policy or body_type.always_compacts
        body = await read_body(body_type, http_request, None if can_compact else self._conversations.max_model_len)
        if not body.accepts_any_model:
            self._model.check_name(body.model)
        return body, await asyncio.to_thread(body.parse_request, self._conversations)

    async def _prepare_request(self, parsed: ParsedRequest) -> PreparedRequest:
        if not parsed.context:
            return PreparedRequest(parsed.generation)
        job = self._executor.submit(self._conversations.prepare_request, parsed)
        self._prepare_jobs[parsed.generation.owner_id] = job
        return await asyncio.wrap_future(job)

    async def _start_generation(
        self, prepared: PreparedRequest, exit_stack: ExitStack, start_time: float
    ) -> AsyncIterator[ChoiceDelta] | None:
        if prepared.compaction_only:
            return None
        stream = await self._client.start_generation(prepared.generation)
        exit_stack.callback(stream.close)
        return self._metrics.record_stream(stream, start_time)

    async def _iter_event_batches[Body: RequestBody](
        self, parsed: ParsedRequest, serializer: ResponseSerializer[Body], exit_stack: ExitStack, start_time: float
    ) -> AsyncIterator[list[Json]]:
        """Run the request, and yield its events. The first batch is yielded when the request has been accepted.

        The response is stored before the final event tells the client that it ended.
        """
        async with AsyncExitStack() as discard_scope:
            await discard_scope.enter_async_context(self._discard_on_error(parsed.generation))
            prepared = await self._prepare_request(parsed)
            deltas = await self._start_generation(prepared, exit_stack, start_time)
            if parsed.generation.stream:  # The client receives the response's id with the first event.
                await discard_scope.aclose()
            yield list(serializer.start_response(prepared))
            if deltas:
                async for delta in deltas:
                    yield list(serializer.add_delta(delta))
            yield list(serializer.finish_response())
            if prepared.context:
                response = serializer.response if prepared.store_response else None
                reply = serializer.choices[0]
                await asyncio.to_thread(self._conversations.store_reply, prepared.context, reply, response)
        yield list(serializer.build_final_events())

    @asynccontextmanager
    async def _discard_on_error(self, request: GenerationRequest) -> AsyncIterator[None]:
        """Delete the data of `request` if the block raises, because the client then receives no id to delete.

        A server with a memory policy keeps the messages of a request that failed with a server error or a disconnect.
        """
        try:
            yield
        except BaseException as error:
            if request.store and (is_client_error(error) or not self._conversations.has_memory_policy):
                job = self._executor.submit(
                    self._discard_request, request.owner_id, self._prepare_jobs.get(request.owner_id)
                )
                # A 503 does not wait for the database a second time.
                if isinstance(error, Exception) and not isinstance(error, StorageUnavailableError):
                    await asyncio.shield(asyncio.wrap_future(job))
            raise
        finally:
            self._prepare_jobs.pop(request.owner_id, None)

    def _discard_request(self, response_id: str, prepare_job: Future[PreparedRequest] | None) -> None:
        if prepare_job and not prepare_job.cancelled():
            wait([prepare_job])  # A disconnect does not stop a running job, which may still write to the log.
        try:
            self._conversations.delete_stored_data(response_id, has_remote_blocks=False)
        except StorageError as error:
            logger.warning("cannot delete the data of the failed request %s: %s", response_id, error)
