"""Serializes deltas as the responses and stream chunks of /v1/chat/completions and /v1/completions."""

import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import ClassVar

from kvcompact.messages import Json
from kvcompact.server.errors import ApiError
from kvcompact.server.openai.parser import BaseCompletionBody
from kvcompact.server.serialization import ResponseSerializer
from kvcompact.serving.protocol import ChoiceDelta, GenerationRequest, TokenLogprob

# JSON cannot represent negative infinity.
MIN_LOGPROB = -9999.0


class BaseCompletionSerializer(ResponseSerializer[BaseCompletionBody]):
    id_prefix: ClassVar[str]
    response_object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]
    stream_terminator = "[DONE]"

    def __init__(self, body: BaseCompletionBody, request: GenerationRequest, model_name: str) -> None:
        super().__init__(body, request, model_name)
        self.response["created"] = int(time.time())
        self._chunk_fields = self.response | {"object": self.chunk_object_type}
        if body.stream_options.include_usage:
            self._chunk_fields["usage"] = None
        # For each started choice: the number of tool calls (chat) or characters (completions) serialized so far.
        self._choice_offsets: dict[int, int] = {}

    @classmethod
    def generate_response_id(cls) -> str:
        return f"{cls.id_prefix}-{secrets.token_hex(12)}"

    def finish_response(self) -> Iterable[Json]:
        if not self._request.stream:
            choices = [self._serialize_choice(choice) for choice in self.choices]
            self.response |= {"object": self.response_object_type, "choices": choices, **self._build_totals()}
        return ()

    def build_final_events(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._chunk_fields | {"choices": [], **self._build_totals()}

    def build_error_event(self, error: ApiError) -> Json:
        return error.openai_body

    @abstractmethod
    def _build_choice_content(self, delta: ChoiceDelta) -> Json: ...

    def _serialize_delta(self, delta: ChoiceDelta) -> Iterator[Json]:
        # An empty delta is sent only if it starts its choice.
        is_redundant = delta == ChoiceDelta(delta.choice_index) and delta.choice_index in self._choice_offsets
        if self._request.stream and not is_redundant:
            chunk = self._chunk_fields | {"choices": [self._serialize_choice(delta)]}
            if delta.finish:
                chunk["compaction"] = self._build_compaction_usage()
            yield chunk

    def _serialize_choice(self, delta: ChoiceDelta) -> Json:
        finish_reason = delta.finish.reason if delta.finish else None
        return {"index": delta.choice_index, **self._build_choice_content(delta), "finish_reason": finish_reason}

    def _sum_over_prompts(self, field_name: str) -> int:
        """Sum a field of `FinishInfo` over the prompts. Each prompt counts once, with the minimum of its choices."""
        values_by_prompt = defaultdict(list)
        for choice in self.choices:
            if choice.finish:
                values_by_prompt[choice.choice_index // self._request.n].append(getattr(choice.finish, field_name))
        return sum(map(min, values_by_prompt.values()))

    def _build_totals(self) -> Json:
        prompt_tokens = self._sum_over_prompts("prompt_tokens")
        completion_tokens = sum(choice.finish.completion_tokens for choice in self.choices if choice.finish)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._sum_over_prompts("cached_tokens")},
        }
        return {"usage": usage, "compaction": self._build_compaction_usage()}

    def _build_compaction_usage(self) -> Json:
        return {
            "kv_tokens": self._sum_over_prompts("kv_compacted_tokens"),
            "memory_tokens": self._sum_over_prompts("memory_saved_tokens"),
            "memory_spent_tokens": self._sum_over_prompts("memory_spent_tokens"),
        }


class ChatCompletionSerializer(BaseCompletionSerializer):
    id_prefix = "chatcmpl"
    response_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def _build_choice_content(self, delta: ChoiceDelta) -> Json:
        message: Json = {} if delta.choice_index in self._choice_offsets else {"role": "assistant", "content": ""}
        first_call_index = self._choice_offsets.get(delta.choice_index, 0)
        self._choice_offsets[delta.choice_index] = first_call_index + len(delta.tool_calls)
        if delta.text or delta.tool_calls:
            message["content"] = delta.text or None
        if delta.reasoning:  # Clients differ in which of the two fields they read.
            message["reasoning"] = delta.reasoning
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [
                tool_call.openai_record | ({"index": index} if self._request.stream else {})
                for index, tool_call in enumerate(delta.tool_calls, first_call_index)
            ]
        if delta.arguments:
            fragment = {"index": first_call_index - 1, "function": {"arguments": delta.arguments}}
            message["tool_calls"] = [fragment, *message.get("tool_calls", ())]
        entries = [
            _serialize_token(entry.token, entry.logprob)
            | {"top_logprobs": [_serialize_token(token, logprob) for token, logprob in entry.alternatives]}
            for entry in delta.logprobs
        ]
        logprobs = {"content": entries, "refusal": None} if self._request.logprobs else None
        return {"delta" if self._request.stream else "message": message, "logprobs": logprobs}


class CompletionSerializer(BaseCompletionSerializer):
    id_prefix = "cmpl"
    response_object_type = "text_completion"
    chunk_object_type = "text_completion"

    def _build_choice_content(self, delta: ChoiceDelta) -> Json:
        text_offsets = []
        offset = self._choice_offsets.get(delta.choice_index, 0)
        for entry in delta.logprobs:
            if entry.text_offset is not None:
                offset = entry.text_offset
            text_offsets.append(offset)
            # Each UTF-8 character has exactly one byte that is not a continuation byte.
            offset += sum(byte & 0xC0 != 0x80 for byte in entry.token)
        self._choice_offsets[delta.choice_index] = offset
        logprobs = {
            "tokens": [_format_token(entry.token) for entry in delta.logprobs],
            "token_logprobs": [_clamp_logprob(entry.logprob) for entry in delta.logprobs],
            "top_logprobs": [_build_top_logprobs(entry) for entry in delta.logprobs],
            "text_offset": text_offsets,
        }
        return {"text": delta.text, "logprobs": logprobs if self._request.logprobs else None}


def _build_top_logprobs(entry: TokenLogprob) -> Json | None:
    if entry.logprob is None:
        return None
    candidates = (*entry.alternatives, (entry.token, entry.logprob))
    return {_format_token(token): _clamp_logprob(logprob) for token, logprob in candidates}


def _serialize_token(token: bytes, logprob: float | None) -> Json:
    return {"token": _format_token(token), "logprob": _clamp_logprob(logprob), "bytes": list(token)}


def _format_token(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def _clamp_logprob(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, MIN_LOGPROB)
