"""Serializes deltas as the events of OpenAI's Responses API. The final event contains the complete response."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from kvcompact.memory.resume_points import RESPONSE_ID_PREFIX, ResumePoint, generate_id
from kvcompact.messages import Json
from kvcompact.parsing.responses_tools import build_argument_fields
from kvcompact.server.errors import OVERFLOW_CODE, ApiError
from kvcompact.server.responses.parser import ResponsesBody
from kvcompact.server.serialization import ContentBlockSerializer, ContentDelta, ContentType
from kvcompact.serving.protocol import GenerationRequest

_ECHOED_FIELDS = (
    "instructions",
    "previous_response_id",
    "store",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
    "truncation",
)
_ITEM_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "tool_call": "fc"}
_TEXT_ITEM_FIELDS: dict[str, Json] = {
    "text": {"type": "message", "role": "assistant"},
    "reasoning": {"type": "reasoning", "summary": []},
}
_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


class ResponsesSerializer(ContentBlockSerializer[ResponsesBody]):
    streams_overflow = True

    def __init__(self, body: ResponsesBody, request: GenerationRequest, model_name: str) -> None:
        super().__init__(body, request, model_name)
        self._output_items: list[Json] = []
        self._open_item: ContentDelta | None = None  # The delta that started the last of `_output_items`.
        self._open_item_texts: list[str] = []
        self._sequence_numbers = count()
        self._is_created = False
        self.response |= {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: getattr(body, name) for name in _ECHOED_FIELDS},
        }

    @classmethod
    def generate_response_id(cls) -> str:
        return generate_id(RESPONSE_ID_PREFIX)

    def build_opening_events(self) -> Iterator[Json]:
        if not self._is_created:
            self._is_created = True
            yield self._build_event("created", response=self.response)

    def build_keepalive_events(self) -> Iterator[Json]:
        """Codex's idle timeout is reset only by an event that has data."""
        yield from self.build_opening_events()
        yield self._build_event("in_progress", response=self.response)

    def _serialize_start(self, new_compaction: ResumePoint | None) -> Iterator[Json]:
        yield from self.build_keepalive_events()
        if item := new_compaction:
            yield self._add_item({"id": item.id, "type": "compaction", "encrypted_content": item.token or item.id})
            yield self._build_item_event("output_item.done", item=self._output_items[-1])

    def finish_response(self) -> Iterator[Json]:
        is_truncated = bool(self._reply.finish and self._reply.finish.reason == "length")
        status = "incomplete" if is_truncated else "completed"
        yield from self._close_item(status)
        self.response = self.response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": self._output_items,
            "usage": self._build_usage(),
            "compaction": self._build_compaction_usage(),
        }

    def build_final_events(self) -> Iterator[Json]:
        yield self._build_event(self.response["status"], response=self.response)

    def build_error_event(self, error: ApiError) -> Json:
        default_code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        details = {"code": OVERFLOW_CODE if error.is_overflow else default_code, "message": str(error)}
        return self._build_event("failed", response=self.response | {"status": "failed", "error": details})

    def _serialize_content(self, delta: ContentDelta) -> Iterator[Json]:
        if delta.starts_block:
            yield from self._close_item("completed")
            yield from self._start_item(delta)
        self._open_item_texts.append(delta.text)
        if self._output_items[-1]["type"] == "function_call":
            yield self._build_item_event("function_call_arguments.delta", delta=delta.text)
        elif delta.content_type != "tool_call":
            event_type = f"{_PART_TYPES[delta.content_type]}.delta"
            yield self._build_item_event(event_type, content_index=0, delta=delta.text, logprobs=[])

    def _start_item(self, delta: ContentDelta) -> Iterator[Json]:
        self._open_item = delta
        self._open_item_texts = []
        item = {"id": f"{_ITEM_ID_PREFIXES[delta.content_type]}_{secrets.token_hex(12)}", "status": "in_progress"}
        if call := delta.tool_call:
            tool = self._body.callable_tools.get(call.name)  # An upstream server may call an unknown tool.
            item |= tool.item_fields if tool else {"type": "function_call", "name": call.name}
            yield self._add_item(item | {"call_id": call.id} | build_argument_fields(item["type"], ""))
        else:
            yield self._add_item(item | _TEXT_ITEM_FIELDS[delta.content_type] | {"content": []})
            yield self._build_item_event(
                "content_part.added", content_index=0, part=_build_part(delta.content_type, "")
            )

    def _close_item(self, status: str) -> Iterator[Json]:
        if not (first_delta := self._open_item):
            return
        self._open_item = None
        text = "".join(self._open_item_texts)
        if first_delta.tool_call:
            item = self._output_items[-1]
            argument_fields = build_argument_fields(item["type"], text)
            if item["type"] == "function_call":
                yield self._build_item_event("function_call_arguments.done", name=item["name"], **argument_fields)
            elif item["type"] == "custom_tool_call":
                yield self._build_item_event("custom_tool_call_input.delta", delta=argument_fields["input"])
                yield self._build_item_event("custom_tool_call_input.done", **argument_fields)
            final_fields = argument_fields | {"status": status}
        else:
            part = _build_part(first_delta.content_type, text)
            yield self._build_item_event(f"{part['type']}.done", content_index=0, text=text, logprobs=[])
            yield self._build_item_event("content_part.done", content_index=0, part=part)
            final_fields = {"content": [part], "status": status}
        self._output_items[-1] = self._output_items[-1] | final_fields
        yield self._build_item_event("output_item.done", item=self._output_items[-1])

    def _add_item(self, item: Json) -> Json:
        self._output_items.append(item)
        return self._build_item_event("output_item.added", item=item)

    def _build_item_event(self, event_type: str, **fields: object) -> Json:
        """Build an event about the last output item."""
        id_field = {} if "item" in fields else {"item_id": self._output_items[-1]["id"]}
        return self._build_event(event_type, output_index=len(self._output_items) - 1, **id_field, **fields)

    def _build_event(self, event_type: str, **fields: object) -> Json:
        return {"type": f"response.{event_type}", "sequence_number": next(self._sequence_numbers), **fields}

    def _build_usage(self) -> Json:
        if finish := self._reply.finish:
            input_tokens = finish.prompt_tokens
            output_tokens = finish.completion_tokens
        else:
            input_tokens, output_tokens = self._context.compaction_tokens or (0, 0)
        reasoning_tokens = min(self._counter.count_text(self._reply.reasoning), output_tokens) if finish else 0
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": finish.cached_tokens if finish else 0, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        }


class CompactionSerializer(ResponsesSerializer):
    """Serializes the response of /v1/responses/compact, which is never streamed."""

    def finish_response(self) -> Iterator[Json]:
        yield from super().finish_response()
        fields = {name: self.response[name] for name in ("id", "created_at", "output", "usage", "compaction")}
        self.response = fields | {"object": "response.compaction"}

    def build_final_events(self) -> Iterator[Json]:
        return iter(())


def _build_part(content_type: ContentType, text: str) -> Json:
    part: Json = {"type": _PART_TYPES[content_type], "text": text}
    return part | {"annotations": [], "logprobs": []} if content_type == "text" else part
