"""The interface that each API's serializer implements, and the parts that several serializers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from kvcompact.memory.resume_points import ResumePoint
from kvcompact.messages import Json, ToolCall
from kvcompact.server.conversations import PreparedRequest
from kvcompact.server.errors import ApiError
from kvcompact.serving.protocol import ChoiceDelta, GenerationRequest

type ContentType = Literal["reasoning", "text", "tool_call"]


class ResponseSerializer[Body](ABC):
    """Converts one request's deltas to an API's stream events and to its complete `response`. It does no I/O.

    The pipeline calls `start_response`, `add_delta` for each delta, `finish_response` and `build_final_events`. It
    consumes the events that each returns, and sends them only if the request is streamed. It may call
    `build_keepalive_events` and `build_error_event` at any point, even before `start_response`.
    """

    has_named_events: ClassVar[bool] = False  # Each server-sent event has an `event:` line with its type.
    stream_terminator: ClassVar[str | None] = None  # The data of an extra last event, sent after an error too.
    streams_overflow: ClassVar[bool] = False  # A stream reports a context overflow as an event, not as a 400.

    def __init__(self, body: Body, request: GenerationRequest, model_name: str) -> None:
        self._body = body
        self._request = request
        self.choices = [ChoiceDelta(index) for index in range(self._request.num_choices)]
        self.response: Json = {"id": self._request.owner_id, "model": model_name}

    @classmethod
    @abstractmethod
    def generate_response_id(cls) -> str: ...

    def start_response(self, prepared: PreparedRequest) -> Iterable[Json]:
        return ()

    def build_opening_events(self) -> Iterable[Json]:
        """Return the events that must precede an error event, unless they have been sent."""
        return ()

    def build_keepalive_events(self) -> Iterable[Json]:
        return ()

    def add_delta(self, delta: ChoiceDelta) -> Iterable[Json]:
        self.choices[delta.choice_index].extend(delta)
        return self._serialize_delta(delta)

    @abstractmethod
    def finish_response(self) -> Iterable[Json]:
        """Complete `response`, and return the events that close any open content."""

    @abstractmethod
    def build_final_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def build_error_event(self, error: ApiError) -> Json: ...

    @abstractmethod
    def _serialize_delta(self, delta: ChoiceDelta) -> Iterable[Json]: ...


@dataclass(frozen=True)
class ContentDelta:
    """Text that continues the open content block, or with `starts_block`, starts the next block."""

    content_type: ContentType
    starts_block: bool
    text: str
    tool_call: ToolCall | None = None


class ContentBlockSerializer[Body](ResponseSerializer[Body]):
    """The base for an API with context management, whose single reply is a list of content blocks."""

    has_named_events = True

    def __init__(self, body: Body, request: GenerationRequest, model_name: str) -> None:
        super().__init__(body, request, model_name)
        self._reply = self.choices[0]  # Its `finish` stays None if the response ends with a compaction.
        self._open_content_type: ContentType | None = None

    def start_response(self, prepared: PreparedRequest) -> Iterable[Json]:
        assert prepared.context and prepared.counter
        self._context = prepared.context
        self._counter = prepared.counter
        return self._serialize_start(self._context.item if self._context.compaction_tokens else None)

    @abstractmethod
    def _serialize_start(self, new_compaction: ResumePoint | None) -> Iterable[Json]: ...

    @abstractmethod
    def _serialize_content(self, delta: ContentDelta) -> Iterable[Json]: ...

    def _serialize_delta(self, delta: ChoiceDelta) -> Iterator[Json]:
        if delta.arguments:
            yield from self._serialize_content(ContentDelta("tool_call", False, delta.arguments))
        texts: dict[ContentType, str] = {"reasoning": delta.reasoning, "text": delta.text}
        for content_type, text in texts.items():
            if text:
                starts_block = content_type != self._open_content_type
                self._open_content_type = content_type
                yield from self._serialize_content(ContentDelta(content_type, starts_block, text))
        for tool_call in delta.tool_calls:
            self._open_content_type = "tool_call"
            yield from self._serialize_content(ContentDelta("tool_call", True, tool_call.arguments or "{}", tool_call))

    def _build_compaction_usage(self) -> Json:
        """Return the response's `compaction` field: the tokens compacted in the KV cache and in the prompt."""
        finish = self._reply.finish
        return {
            "kv_tokens": finish.kv_compacted_tokens if finish else 0,
            "memory_tokens": self._context.saved_tokens + (finish.memory_saved_tokens if finish else 0),
            "memory_spent_tokens": self._context.spent_tokens + (finish.memory_spent_tokens if finish else 0),
        }
