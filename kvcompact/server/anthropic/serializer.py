"""Serializes deltas as the events of Anthropic's Messages API, and assembles the complete message."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress

from kvcompact.memory.context_management import ContextManagementResult
from kvcompact.memory.resume_points import ResumePoint
from kvcompact.messages import Json
from kvcompact.server.anthropic.parser import CountTokensBody
from kvcompact.server.errors import ApiError
from kvcompact.server.serialization import ContentBlockSerializer, ContentDelta
from kvcompact.serving.protocol import GenerationRequest

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
# Reasoning is returned as plain text and is never verified, but clients require a signature.
THINKING_SIGNATURE = "kvcompact"


class MessagesSerializer(ContentBlockSerializer[CountTokensBody]):
    def __init__(self, body: CountTokensBody, request: GenerationRequest, model_name: str) -> None:
        super().__init__(body, request, model_name)
        self._blocks: list[Json] = []
        self._open_block_texts: list[str] = []
        self.response |= {
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    @classmethod
    def generate_response_id(cls) -> str:
        return f"msg_{secrets.token_hex(12)}"

    def build_keepalive_events(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def _serialize_start(self, new_compaction: ResumePoint | None) -> Iterator[Json]:
        self.response["usage"] = _build_token_counts(self._context.prompt_tokens)
        yield {"type": "message_start", "message": self.response}
        if item := new_compaction:
            reference = item.token or item.id
            fields = {"content": item.text, "encrypted_content": reference}
            if self._body.compaction:
                yield self._start_block({"type": "compaction", "content": item.text, "signature": reference})
            else:
                yield self._start_block({"type": "compaction", "content": None})
            yield self._build_block_event("delta", delta={"type": "compaction_delta"} | fields)
            self._update_block(fields)

    def finish_response(self) -> Iterator[Json]:
        yield from self._close_block()
        self.response = self.response | self._build_stop_fields() | self._build_totals() | {"content": self._blocks}

    def build_final_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._build_stop_fields()} | self._build_totals()
        yield {"type": "message_stop"}

    def build_error_event(self, error: ApiError) -> Json:
        return error.anthropic_body

    def _serialize_content(self, delta: ContentDelta) -> Iterator[Json]:
        if delta.starts_block:
            yield from self._close_block()
        if delta.content_type == "tool_call":
            text = delta.text
            if tool_call := delta.tool_call:
                yield self._start_block({"type": "tool_use", "id": tool_call.id, "name": tool_call.name, "input": {}})
                text = text if text.startswith("{") else json.dumps(_parse_arguments(text))
            self._open_block_texts.append(text)
            yield self._build_block_event("delta", delta={"type": "input_json_delta", "partial_json": text})
            return
        block_type = "text" if delta.content_type == "text" else "thinking"
        if delta.starts_block:
            signature_field = {"signature": ""} if block_type == "thinking" else {}
            yield self._start_block({"type": block_type, block_type: ""} | signature_field)
        self._open_block_texts.append(delta.text)
        yield self._build_block_event("delta", delta={"type": f"{block_type}_delta", block_type: delta.text})

    def _start_block(self, block: Json) -> Json:
        self._blocks.append(block)
        self._open_block_texts = []
        return self._build_block_event("start", content_block=block)

    def _update_block(self, fields: Json) -> None:
        self._blocks[-1] = self._blocks[-1] | fields

    def _close_block(self) -> Iterator[Json]:
        if not self._blocks:
            return
        block_type = self._blocks[-1]["type"]
        if block_type == "tool_use":
            self._update_block({"input": _parse_arguments("".join(self._open_block_texts))})
        elif self._open_block_texts:
            self._update_block({block_type: "".join(self._open_block_texts)})
        if block_type == "thinking":
            self._update_block({"signature": THINKING_SIGNATURE})
            yield self._build_block_event("delta", delta={"type": "signature_delta", "signature": THINKING_SIGNATURE})
        yield self._build_block_event("stop")

    def _build_block_event(self, stage: str, **fields: Json) -> Json:
        """Build an event about the last content block."""
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _build_stop_fields(self) -> Json:
        if not (finish := self._reply.finish):
            return {"stop_reason": "compaction", "stop_sequence": None}
        stop_reason = "stop_sequence" if finish.stop_string else _STOP_REASONS.get(finish.reason, "end_turn")
        return {"stop_reason": stop_reason, "stop_sequence": finish.stop_string}

    def _build_totals(self) -> Json:
        totals = {"usage": self._build_usage(), "compaction": self._build_compaction_usage()}
        if self._body.context_management:
            totals["context_management"] = {"applied_edits": self._list_applied_edits()}
        return totals

    def _build_usage(self) -> Json:
        usage = _build_token_counts()
        if finish := self._reply.finish:
            usage = _build_token_counts(finish.prompt_tokens, finish.completion_tokens, finish.cached_tokens)
        if not self._context.compaction_tokens:
            return usage
        iterations = [{"type": "compaction"} | _build_token_counts(*self._context.compaction_tokens)]
        if finish:
            iterations.append({"type": "message"} | usage)
        return usage | {"iterations": iterations}

    def _list_applied_edits(self) -> list[Json]:
        return [
            {
                "type": edit.type,
                "cleared_thinking_turns" if "thinking" in edit.type else "cleared_tool_uses": result.num_cleared,
                "cleared_input_tokens": result.saved_tokens,
            }
            for edit, result in zip(self._body.clearing_edits, self._context.edit_results, strict=True)
            if result.num_cleared
        ]


def serialize_token_count(body: CountTokensBody, context: ContextManagementResult) -> Json:
    response: Json = {"input_tokens": context.prompt_tokens}
    if body.context_management:
        saved_tokens = sum(result.saved_tokens for result in context.edit_results)
        response["context_management"] = {"original_input_tokens": context.prompt_tokens + saved_tokens}
    return response


def _build_token_counts(prompt_tokens: int = 0, output_tokens: int = 0, cached_tokens: int = 0) -> Json:
    """Return a usage object. In this API, `input_tokens` excludes `cached_tokens`."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "output_tokens": output_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
    }


def _parse_arguments(text: str) -> Json:
    """An upstream server may return arguments that are not a JSON object, which this API can only carry wrapped."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    return {"invalid_arguments": text}
