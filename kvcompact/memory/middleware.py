"""A `GenerationClient` that compacts chat prompts with a `Memory` before it forwards them to another client."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event

from kvcompact.memory.memory import Memory, Prepared
from kvcompact.memory.recall import RECALL_TOOL
from kvcompact.memory.summaries import Summariser, Written
from kvcompact.messages import Json, ToolCall
from kvcompact.serving.blocking import generate_blocking
from kvcompact.serving.protocol import (
    ChatInput,
    ChoiceDelta,
    GenerationClient,
    GenerationRequest,
    GenerationStream,
    MetricSample,
    Tool,
)

MAX_RECALL_CALLS = 2
# Importing a long history occupies one thread for its duration, so the pool is large.
MAX_WORKER_THREADS = 32


def create_summariser(client: GenerationClient) -> Summariser:
    def generate_summary(messages: list[Json], schema: Json | None, max_tokens: int) -> Written:
        chat_input = ChatInput(messages, prefers_no_reasoning=True)
        sampling = {"temperature": 0, "max_tokens": max_tokens}
        request = GenerationRequest([chat_input], sampling=sampling, schema=schema, store=False)
        (reply,) = generate_blocking(client, [request])
        assert reply.finish
        spent_tokens = reply.finish.prompt_tokens + reply.finish.completion_tokens
        return Written(reply.text, spent_tokens, reply.finish.reason == "length")

    return generate_summary


class MemoryMiddleware:
    def __init__(
        self, client: GenerationClient, memory: Memory, count_tokens: Callable[[ChatInput, Json | None], int]
    ) -> None:
        """`count_tokens` returns the prompt length of a chat input, given the schema that its reply must match."""
        self.memory = memory
        self._client = client
        self._count_tokens = count_tokens
        self._executor = ThreadPoolExecutor(MAX_WORKER_THREADS, "kvcompact-memory")

    def get_settings(self) -> Json:
        return self._client.get_settings() | {"memory": self.memory.policy, "budget": self.memory.budget}

    def collect_metrics(self) -> list[MetricSample]:
        return self._client.collect_metrics()

    def run_loop(self, stop_event: Event) -> None:
        self._client.run_loop(stop_event)

    async def start_generation(self, request: GenerationRequest) -> GenerationStream:
        if request.bypass_memory or not isinstance(request.prompts[0], ChatInput):
            return await self._client.start_generation(request)
        prepared, stream = await self.start_attempt(request, None, MAX_RECALL_CALLS)
        return _MemoryStream(self, request, prepared, stream)

    async def start_attempt(
        self, request: GenerationRequest, recall_call: ToolCall | None, num_remaining_recalls: int
    ) -> tuple[Prepared, GenerationStream]:
        """Compact the prompt, with the results of `recall_call` if there is one, and start generating.

        The reply may call the `recall` tool only if `num_remaining_recalls` is positive.
        """
        (chat_input,) = request.prompts
        assert isinstance(chat_input, ChatInput)
        is_unconstrained = not chat_input.requires_tool_call and request.schema is None
        can_recall = num_remaining_recalls > 0 and request.n == 1 and is_unconstrained

        def build_chat_input(messages: Sequence[Json], tools: Sequence[Json]) -> ChatInput:
            memory_tools = [Tool.from_openai(record) for record in tools[len(chat_input.tools) :]]
            return replace(
                chat_input,
                messages=messages,
                tools=[*chat_input.tools, *memory_tools],
                allowed_tools=[*chat_input.allowed_tools, *(memory_tools if can_recall else ())],
            )

        def count_tokens(messages: Sequence[Json], tools: Sequence[Json]) -> int:
            return self._count_tokens(build_chat_input(messages, tools), request.schema)

        store = request.store
        if store and recall_call and request.owner_id:  # The id may have been deleted since the first attempt.
            store = await self._run_in_executor(partial(self.memory.log.has_owner, request.owner_id))
        prepared = await self._run_in_executor(
            partial(
                self.memory.prepare,
                chat_input.messages,
                [tool.openai_definition for tool in chat_input.tools],
                lookup=recall_call,
                count=count_tokens,
                store=store,
                owner=request.owner_id,
            )
        )
        compacted_input = build_chat_input(prepared.messages, prepared.tools)
        return prepared, await self._client.start_generation(replace(request, prompts=[compacted_input]))

    async def record_reply(self, prepared: Prepared, reply: ChoiceDelta) -> None:
        await self._run_in_executor(partial(self.memory.record, prepared, reply.openai_message))

    async def _run_in_executor[T](self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, job)


class _MemoryStream:
    """Logs each choice before it yields that choice's last delta. Calls of `recall` are executed, and never yielded."""

    def __init__(
        self, middleware: MemoryMiddleware, request: GenerationRequest, prepared: Prepared, stream: GenerationStream
    ) -> None:
        self._middleware = middleware
        self._request = request
        self._prepared = prepared
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[ChoiceDelta]:
        replies = [ChoiceDelta(index) for index in range(self._request.n)]
        spent_tokens = self._prepared.spent_tokens
        for num_remaining_recalls in reversed(range(MAX_RECALL_CALLS + 1)):
            has_recall_tool = any(tool is RECALL_TOOL for tool in self._prepared.tools)
            recall_calls: list[ToolCall] = []
            is_recall_open = False  # The last call so far is one of `recall_calls`.
            async for delta in self._stream:
                if has_recall_tool:
                    if is_recall_open:
                        recall_calls[-1] = recall_calls[-1].extend_arguments(delta.arguments)
                        delta.arguments = ""
                    if delta.tool_calls:
                        is_recall_open = delta.tool_calls[-1].name == "recall"
                    recall_calls += [call for call in delta.tool_calls if call.name == "recall"]
                    delta.tool_calls = [call for call in delta.tool_calls if call.name != "recall"]
                reply = replies[delta.choice_index]
                reply.extend(delta)
                finish = delta.finish
                if finish and recall_calls and num_remaining_recalls and not reply.tool_calls:
                    # The reply continues in the next attempt.
                    spent_tokens += finish.prompt_tokens + finish.completion_tokens
                    delta.finish = None
                elif finish:
                    delta.finish = replace(
                        finish,
                        reason="stop" if finish.reason == "tool_calls" and not reply.tool_calls else finish.reason,
                        memory_saved_tokens=self._prepared.saved_tokens,
                        memory_spent_tokens=spent_tokens,
                    )
                    await self._middleware.record_reply(self._prepared, reply)
                    recall_calls = []
                yield delta
            if not recall_calls:
                return
            self._stream.close()
            self._prepared, self._stream = await self._middleware.start_attempt(
                self._request, recall_calls[0], num_remaining_recalls - 1
            )

    def close(self) -> None:
        self._stream.close()
