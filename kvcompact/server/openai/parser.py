"""The bodies of /v1/chat/completions and /v1/completions. An option that is not declared here is rejected."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from kvcompact.core.sampling import MAX_TOP_LOGPROBS
from kvcompact.errors import OptionError
from kvcompact.messages import Json
from kvcompact.parsing.attachments import reject_new_attachment, replace_attachments
from kvcompact.server.bodies import ClosedModel, OpenAIBody, ReasoningEffort
from kvcompact.server.conversations import ConversationService, ParsedRequest
from kvcompact.server.limits import MAX_CHOICES, MAX_STOP_LENGTH
from kvcompact.serving.output_options import build_chat_input, read_response_schema
from kvcompact.serving.protocol import ChatInput, GenerationRequest

_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
# Open WebUI sends its advanced settings under Ollama's names, and lm-evaluation-harness forwards a task's options for
# transformers.
_OPTION_ALIASES = {"repeat_penalty": "repetition_penalty", "max_new_tokens": "max_tokens"}
_IGNORED_OPTIONS = (
    *("keep_alive", "num_batch", "num_ctx", "num_gpu", "num_keep", "num_thread", "use_mlock", "use_mmap"),
    *("mirostat_eta", "mirostat_tau", "repeat_last_n"),
)
# These samplers are not implemented, so each is accepted only with the value that disables it.
_DISABLING_VALUES = {"mirostat": 0, "tfs_z": 1, "num_beams": 1, "use_beam_search": False}


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token_id) is int for token_id in value)


def _read_prompts(value: Any) -> list[str | list[int]]:
    prompts = [value] if _is_token_list(value) else _wrap_in_list(value)
    if not all(isinstance(prompt, str) or _is_token_list(prompt) for prompt in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return list(prompts)


class _StreamOptionsParam(ClosedModel):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None  # Usage is sent only in the last chunk.


class BaseCompletionBody(OpenAIBody):
    stream_options: _StreamOptionsParam = _StreamOptionsParam()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[_StopString], BeforeValidator(_wrap_in_list)] = Field([])
    response_format: Json | None = None
    store: Literal[False] | None = None
    max_tokens: int | None = None
    metadata: Any = None

    @model_validator(mode="before")
    @classmethod
    def convert_foreign_options(cls, record: Json) -> Json:
        options = {
            name: value
            for name, value in record.items()
            if name not in _IGNORED_OPTIONS and (name, value) not in _DISABLING_VALUES.items()
        }
        if record.get("repeat_last_n") == 0:
            options.pop("repeat_penalty", None)
        # An alias takes precedence, because lm-evaluation-harness also sends its default `max_tokens`.
        options |= {name: options.pop(alias) for alias, name in _OPTION_ALIASES.items() if alias in options}
        if "messages" in options and "think" in options:
            think = options.pop("think")
            options.setdefault("reasoning_effort", ("medium" if think else "none") if type(think) is bool else think)
        if output_format := options.pop("format", None):
            schema = {"type": "object"} if output_format == "json" else output_format
            options.setdefault("response_format", {"type": "json_schema", "json_schema": {"schema": schema}})
        return options

    def _build_request(
        self, prompts: list[Any], sampling_overrides: Json, logprobs: bool, echo: bool = False
    ) -> ParsedRequest:
        num_choices = len(prompts) * self.n
        if num_choices > MAX_CHOICES:
            raise OptionError("prompt", f"and n={self.n} request {num_choices:,} choices; the limit is {MAX_CHOICES}")
        generation = GenerationRequest(
            prompts,
            n=self.n,
            sampling=self.get_sampling_options() | sampling_overrides,
            stop=[stop_string for stop_string in self.stop if stop_string],
            schema=read_response_schema(self.response_format or None),
            logprobs=logprobs,
            echo=echo,
            cache_salt=self.cache_salt,
            model=self.model,
            stream=self.stream,
            store=self.store is None,
        )
        return ParsedRequest(generation)


class ChatCompletionBody(BaseCompletionBody):
    messages: list[Any] = Field(min_length=1)  # `read_messages` validates them when the prompt is built.
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Json = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    verbosity: Any = None
    prediction: Any = None

    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs", f"is {self.top_logprobs}, which needs logprobs to be true")
        sampling_overrides = {"max_tokens": self.max_completion_tokens} if self.max_completion_tokens else {}
        return self._build_request([self.get_chat_input()], sampling_overrides, self.logprobs)

    def get_chat_input(self) -> ChatInput:
        reject_new_attachment(self.messages[:-1] if self.continue_final_message else self.messages, "messages")
        if self.add_generation_prompt == self.continue_final_message:
            raise OptionError("add_generation_prompt", "must be false with continue_final_message, and true without it")
        return build_chat_input([replace_attachments(record) for record in self.messages], dict(self))


class CompletionBody(BaseCompletionBody):
    prompt: Annotated[list[Any], BeforeValidator(_read_prompts)]
    max_tokens: int = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        if self.best_of not in (None, self.n):
            raise OptionError("best_of", f"is {self.best_of}, but is supported only when it equals n={self.n}")
        sampling_overrides = {"top_logprobs": self.logprobs or 0}
        return self._build_request(self.prompt, sampling_overrides, self.logprobs is not None, self.echo)
