"""Converts requests to OpenAI's wire format for an upstream server, and its responses to deltas."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kvcompact.messages import SYSTEM_ROLES, Json, ToolCall, read_messages
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, FinishInfo, GenerationRequest, TokenLogprob
from kvcompact.tokenization.repairs import inline_later_instructions, merge_leading_instructions, rename_developer_role


def build_upstream_request(request: GenerationRequest) -> tuple[str, Json]:
    """Return the path and the body. Unset options are omitted, because servers differ in which ones they accept."""
    body = dict(request.sampling)
    options: Json = {
        "n": request.n if request.n > 1 else None,
        "stop": list(request.stop),
        "cache_salt": request.cache_salt,
    }
    if not request.store:
        body["store"] = False
    if request.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if request.schema == {"type": "object"}:
        body["response_format"] = {"type": "json_object"}
    elif request.schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema}}
    prompt = request.prompts[0]
    if isinstance(prompt, ChatInput):
        path = "chat/completions"
        body["messages"] = _build_messages(prompt.messages)
        if prompt.prefill:
            body["messages"].append(prompt.prefill.openai_record)
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if prompt.tools:
            body |= _build_tool_options(prompt)
        options["reasoning_effort"] = prompt.reasoning_effort
        options["chat_template_kwargs"] = dict(prompt.chat_template_kwargs)
        options["logprobs"] = request.logprobs
    else:
        path = "completions"
        num_top_logprobs = body.pop("top_logprobs", 0)
        body["prompt"] = prompt if len(request.prompts) == 1 else request.prompts
        if request.logprobs:
            body["logprobs"] = num_top_logprobs
        options["echo"] = request.echo
    return path, body | {name: value for name, value in options.items() if value}


def _build_messages(records: Sequence[Json]) -> list[Json]:
    """The upstream chat template is unknown, and many drop every instruction except a first `system` message."""
    parsed_messages = read_messages(records)
    messages = [{key: value for key, value in record.items() if key != "timestamp"} for record in records]
    if any(message.role in SYSTEM_ROLES for message in parsed_messages[1:]):
        for record, message in zip(messages, parsed_messages, strict=True):
            if message.role in (*SYSTEM_ROLES, "user"):
                record["content"] = message.text
        messages = inline_later_instructions(merge_leading_instructions(messages))
    return rename_developer_role(messages)


def _build_tool_options(chat_input: ChatInput) -> Json:
    options: Json = {"tools": [tool.openai_definition for tool in chat_input.allowed_tools or chat_input.tools]}
    # Only the allowed tools are sent, so `tool_choice` names none: llama.cpp's server treats a named choice as `auto`.
    if not chat_input.allowed_tools:
        options["tool_choice"] = "none"
    elif chat_input.requires_tool_call:
        options["tool_choice"] = "required"
    if not chat_input.parallel_tool_calls:
        options["parallel_tool_calls"] = False
    return options


class UpstreamResponseReader:
    """Usage arrives last, so each choice finishes in a final delta."""

    def __init__(self, request: GenerationRequest) -> None:
        self._choices_per_prompt = request.n
        self._is_streamed = request.stream
        self._tool_calls = {index: _ToolCallAssembler() for index in range(request.num_choices)}
        self._finish_reasons: dict[int, str] = {}
        self._usage: Json = {}

    def read_chunk(self, chunk: Json) -> Iterator[ChoiceDelta]:
        """Yield the deltas in `chunk`, which is a stream chunk or a complete response."""
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk.get("choices") or ():
            choice_index = choice.get("index", 0)
            message = choice.get("delta") or choice.get("message") or {}
            assembler = self._tool_calls[choice_index]
            assembler.add_fragments(message.get("tool_calls") or ())
            if choice.get("finish_reason") or "message" in choice:
                self._finish_reasons[choice_index] = choice.get("finish_reason") or "stop"
            text = choice.get("text") or message.get("content") or message.get("refusal") or ""
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
            delta = ChoiceDelta(choice_index, text, reasoning, logprobs=_read_logprobs(choice.get("logprobs") or {}))
            yield assembler.add_calls(delta) if self._is_streamed else delta

    def build_final_deltas(self) -> Iterator[ChoiceDelta]:
        if len(self._finish_reasons) < len(self._tool_calls):
            raise ValueError("a choice has no finish_reason")
        for choice_index, assembler in self._tool_calls.items():
            # The server reports only totals, which are attributed to the first prompt and the first choice.
            prompt_usage = self._usage if choice_index < self._choices_per_prompt else {}
            finish = FinishInfo(
                self._finish_reasons[choice_index],
                prompt_tokens=prompt_usage.get("prompt_tokens", 0),
                cached_tokens=(prompt_usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
                completion_tokens=self._usage.get("completion_tokens", 0) if choice_index == 0 else 0,
            )
            if not all(isinstance(count, int | float) for count in (finish.prompt_tokens, finish.completion_tokens)):
                raise TypeError("usage has a token count that is not a number")
            yield assembler.add_calls(ChoiceDelta(choice_index, finish=finish))


class _ToolCallAssembler:
    """Outputs one choice's calls one after another, although the server may interleave their fragments and text."""

    def __init__(self) -> None:
        self._calls: dict[int, ToolCall] = {}  # Keyed by the server's index.
        self._num_started_calls = 0
        self._sent_arguments = ""  # Of the last started call.
        self._withheld = ChoiceDelta(0)

    def add_fragments(self, fragments: Sequence[Json]) -> None:
        for position, fragment in enumerate(fragments):
            call_index = fragment.get("index", position)
            function = fragment.get("function") or {}
            partial_call = self._calls.get(call_index, ToolCall("", "", ""))
            self._calls[call_index] = ToolCall(
                partial_call.id or fragment.get("id") or "",
                partial_call.name or function.get("name") or "",
                partial_call.arguments + (function.get("arguments") or ""),
            )

    def add_calls(self, delta: ChoiceDelta) -> ChoiceDelta:
        """Add the new arguments and calls to `delta`. Text after the start of a call waits for the last delta."""
        calls = list(self._calls.values())
        if self._num_started_calls:
            arguments = calls[self._num_started_calls - 1].arguments
            delta.arguments, self._sent_arguments = arguments[len(self._sent_arguments) :], arguments
            self._withheld.extend(delta)
            delta.text, delta.reasoning = (self._withheld.text, self._withheld.reasoning) if delta.finish else ("", "")
        for call in calls[self._num_started_calls :]:
            has_header = call.id and call.name and call.arguments.startswith("{")
            if not delta.finish and not (has_header and _is_json(self._sent_arguments or "{}")):
                break
            delta.tool_calls.append(call)
            self._num_started_calls += 1
            self._sent_arguments = call.arguments
        return delta


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return json.loads(text) is not None
    return False


def _read_logprobs(logprobs: Json) -> list[TokenLogprob]:
    """Read a choice's `logprobs`, in the format of either /v1/chat/completions or /v1/completions."""
    if "tokens" not in logprobs:
        return [
            TokenLogprob(*_read_chat_token(entry), list(map(_read_chat_token, entry.get("top_logprobs") or ())))
            for entry in logprobs.get("content") or ()
        ]
    tokens = logprobs["tokens"]
    top_logprobs = logprobs.get("top_logprobs") or [None] * len(tokens)
    text_offsets = logprobs.get("text_offset") or [None] * len(tokens)
    entries = zip(tokens, logprobs["token_logprobs"], top_logprobs, text_offsets, strict=True)
    return [
        TokenLogprob(
            token.encode(), logprob, [(text.encode(), value) for text, value in (alternatives or {}).items()], offset
        )
        for token, logprob, alternatives, offset in entries
    ]


def _read_chat_token(entry: Json) -> tuple[bytes, float]:
    return bytes(entry.get("bytes") or entry["token"].encode()), entry["logprob"]
