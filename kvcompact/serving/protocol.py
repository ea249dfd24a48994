"""API-independent request and output types, and the `GenerationClient` protocol. This module imports no torch."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple, Protocol

from kvcompact.errors import OptionError
from kvcompact.messages import Json, Message, ToolCall, read_message

_FUNCTION_FIELD_TYPES = {"name": str, "description": str, "parameters": dict, "strict": bool}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    @classmethod
    def from_openai(cls, record: Any, parameter_name: str = "tool") -> "Tool":
        """Validate a Chat Completions tool definition. `parameter_name` is the path of `record`, for errors."""
        if not isinstance(record, dict) or record.get("type") != "function":
            raise OptionError(f"{parameter_name}.type", "must be function")
        function = record["function"] if isinstance(record.get("function"), dict) else {}
        values = {key: function[key] for key in _FUNCTION_FIELD_TYPES if function.get(key) is not None}
        if not values.get("name") or not all(isinstance(values[key], _FUNCTION_FIELD_TYPES[key]) for key in values):
            raise OptionError(f"{parameter_name}.function", "needs a name, and its parameters as a JSON schema")
        return cls(**values)

    @property
    def openai_definition(self) -> Json:
        function: Json = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


@dataclass(frozen=True)
class ChatInput:
    messages: Sequence[Json]  # Chat Completions messages, as the client sent them.
    tools: Sequence[Tool] = ()
    allowed_tools: Sequence[Tool] = ()  # The subset of `tools` that the reply may call.
    requires_tool_call: bool = False
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prefers_no_reasoning: bool = False  # Disables reasoning if the chat template supports that.
    prefill: Message | None = None  # The start of the reply, which follows `messages`.

    def is_constrained(self, schema: Json | None) -> bool:
        """Return whether the reply needs grammar-constrained decoding, given the request's `schema`."""
        return schema is not None or self.requires_tool_call or any(tool.strict for tool in self.allowed_tools)


def split_prefill(messages: Sequence[Json]) -> tuple[list[Json], Message]:
    """Return `messages` without the last one, and that one as the `prefill` of a `ChatInput`."""
    prefill = read_message(messages[-1], f"messages[{len(messages) - 1}]") if messages else None
    if not prefill or prefill.role != "assistant" or prefill.tool_calls:
        raise OptionError("messages", "can be continued only if the last is an assistant message without tool calls")
    return list(messages[:-1]), prefill


@dataclass(frozen=True)
class GenerationRequest:
    """A request for `n` choices per prompt. A prompt that is text or token ids gets no chat template."""

    prompts: Sequence[ChatInput | str | list[int]]
    n: int = 1
    sampling: Mapping[str, Any] = field(default_factory=dict)  # The fields of `SamplingParams` that the caller set.
    stop: Sequence[str] = ()
    schema: Json | None = None  # The JSON schema that the reply's text must match.
    logprobs: bool = False
    echo: bool = False  # The output starts with the prompt.
    cache_salt: str = ""
    model: str | None = None  # The model name to send to an upstream server.
    stream: bool = False
    owner_id: str = ""  # The response's id, which owns the messages and KV blocks that this request stores.
    store: bool = True  # If False, neither text nor KV may be written to disk.
    clamp_max_tokens: bool = False  # A `max_tokens` that does not fit is reduced instead of rejected.
    bypass_memory: bool = False  # `MemoryMiddleware` forwards the request unchanged, and does not log it.

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n


class TokenLogprob(NamedTuple):
    token: bytes
    logprob: float | None  # None for a prompt's first token.
    alternatives: Sequence[tuple[bytes, float]] = ()  # The most probable tokens, with their logprobs.
    text_offset: int | None = None  # Index of the token's first character in the choice's text, if known.


@dataclass(frozen=True)
class FinishInfo:
    reason: str  # OpenAI's `finish_reason`: stop, length or tool_calls.
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    kv_compacted_tokens: int = 0
    kv_bytes: int | None = None  # The size of the prompt's KV on the device, if known.
    host_bytes: int = 0  # The size of the prompt's offloaded KV.
    stop_string: str | None = None  # The stop string that ended the choice, if known.
    memory_saved_tokens: int = 0
    memory_spent_tokens: int = 0


@dataclass
class ChoiceDelta:
    """New output of one choice. The last delta of a choice has `finish`."""

    choice_index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish: FinishInfo | None = None
    arguments: str = ""  # In a stream, continues the arguments of the last call before this delta.

    @property
    def openai_message(self) -> Json:
        """The output as a Chat Completions assistant message."""
        message = Message("assistant", self.text, tool_calls=tuple(self.tool_calls), reasoning=self.reasoning)
        return message.openai_record

    def extend(self, next_delta: "ChoiceDelta") -> None:
        if next_delta.arguments and self.tool_calls:
            self.tool_calls[-1] = self.tool_calls[-1].extend_arguments(next_delta.arguments)
        else:
            self.arguments += next_delta.arguments
        self.text += next_delta.text
        self.reasoning += next_delta.reasoning
        self.tool_calls += next_delta.tool_calls
        self.logprobs += next_delta.logprobs
        self.finish = next_delta.finish


class MetricSample(NamedTuple):
    """A value for /metrics. It is a counter if `name` ends in `_total`, and a gauge otherwise."""

    name: str
    description: str
    value: float


class GenerationStream(Protocol):
    def __aiter__(self) -> AsyncIterator[ChoiceDelta]: ...

    def close(self) -> None:
        """Abort the choices that have not finished."""
        ...


class GenerationClient(Protocol):
    def get_settings(self) -> Json:
        """Return the settings that /v1/models reports. They do not change during the client's lifetime."""
        ...

    def collect_metrics(self) -> list[MetricSample]: ...

    async def start_generation(self, request: GenerationRequest) -> GenerationStream:
        """Validate and submit `request`. An invalid request raises here, before anything is generated."""
        ...

    def run_loop(self, stop_event: Event) -> None:
        """Run the client's engine loop, if it has one, on the calling thread. Return when `stop_event` is set."""
        ...
