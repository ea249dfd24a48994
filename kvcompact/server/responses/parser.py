"""The bodies of /v1/responses and /v1/responses/compact. An option that is not declared here is rejected."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel, Field

from kvcompact.errors import OptionError
from kvcompact.memory.context_management import ContextManagementRequest
from kvcompact.messages import SYSTEM_ROLES, Json
from kvcompact.parsing.attachments import reject_new_attachment
from kvcompact.parsing.message_parts import MessageListBuilder, read_field
from kvcompact.parsing.responses_items import read_item, read_item_tools
from kvcompact.parsing.responses_tools import (
    DeclaredTool,
    read_qualified_name,
    read_tools,
)
from kvcompact.server.bodies import ClosedModel, OpenAIBody, ReasoningEffort
from kvcompact.server.conversations import ConversationService, ParsedRequest
from kvcompact.server.limits import check_tool_limits
from kvcompact.serving.output_options import resolve_tool_choice
from kvcompact.serving.protocol import ChatInput, GenerationRequest

# Applies if `compact_threshold` is not set. The model's context limit is usually lower, and then applies instead.
DEFAULT_COMPACT_THRESHOLD = 200_000


class _CompactionSettingsParam(ClosedModel):
    type: Literal["compaction"]
    compact_threshold: int | None = Field(None, ge=1)


class _TextFormatParam(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    value: Json | None = Field(None, alias="schema")

    def get_schema(self) -> Json | None:
        if self.type == "json_schema" and self.value is None:
            raise OptionError("text.format", "of type json_schema needs a schema")
        return {"json_schema": self.value, "json_object": {"type": "object"}}.get(self.type)


class _TextParam(BaseModel):
    format: _TextFormatParam | None = None


class _ReasoningParam(BaseModel):
    effort: ReasoningEffort | None = None


class ResponsesBody(OpenAIBody):
    accepts_any_model = True

    input: Any = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    context_management: list[_CompactionSettingsParam] = Field([], max_length=1)
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextParam = _TextParam()
    reasoning: _ReasoningParam = _ReasoningParam()
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] = Field([], fail_fast=True)
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0

    # These labels and hints do not affect the output. A prompt is never truncated, and no hosted tool is called.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: Any = None
    metadata: dict[str, str] | None = None
    client_metadata: Any = None
    stream_options: Any = None
    storage_routing: Any = None

    @cached_property
    def _items(self) -> Sequence[Any]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list | tuple):
            raise OptionError("input", "must be a string or a list of items")
        return items

    @cached_property
    def _listed_tools(self) -> list[DeclaredTool]:
        """The tools that the chat template lists."""
        tools = read_tools(self.tools, "tools")
        names = {tool.function.name for tool in tools}
        return tools + [tool for name, tool in self._read_input_tools("additional_tools").items() if name not in names]

    @cached_property
    def callable_tools(self) -> dict[str, DeclaredTool]:
        """The listed tools and those that a tool search has defined in a message, keyed by function name."""
        return self._read_input_tools("tool_search_output") | {tool.function.name: tool for tool in self._listed_tools}

    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        if "message.output_text.logprobs" in self.include:
            raise OptionError("include", "has message.output_text.logprobs: use /v1/chat/completions for logprobs")
        reject_new_attachment(self._items, "input")
        return ParsedRequest(self._build_generation_request(), self._build_context_request(conversations))

    def _read_input_tools(self, item_type: str) -> dict[str, DeclaredTool]:
        """Return the tools of the input items of `item_type`, keyed by function name. The latest definition applies."""
        return {
            tool.function.name: tool
            for index, item in enumerate(self._items)
            if isinstance(item, dict) and item.get("type") == item_type
            for tool in read_item_tools(item, f"input[{index}]")
        }

    def _build_generation_request(self) -> GenerationRequest:
        tools = [tool.function for tool in self._listed_tools]
        listed_names = {tool.name for tool in tools}
        loaded_tools = [tool.function for name, tool in self.callable_tools.items() if name not in listed_names]
        check_tool_limits(tools + loaded_tools)
        tool_choice = _convert_tool_choice(self.tool_choice)
        allowed_tools, requires_tool_call = resolve_tool_choice(tool_choice, tools + loaded_tools)
        effort = self.reasoning.effort
        chat_input = ChatInput(
            (),
            tools,
            allowed_tools,
            requires_tool_call,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=None if effort == "none" else effort,
            prefers_no_reasoning=effort == "none",
        )
        max_tokens = {"max_tokens": self.max_output_tokens} if self.max_output_tokens else {}
        return GenerationRequest(
            [chat_input],
            sampling=self.get_sampling_options() | max_tokens,
            schema=self.text.format.get_schema() if self.text.format else None,
            cache_salt=self.cache_salt,
            stream=self.stream,
            store=self.store,
        )

    def _build_context_request(self, conversations: ConversationService) -> ContextManagementRequest:
        resume_point = None
        active_item = None
        if self.previous_response_id:
            resume_point = conversations.get_response(self.previous_response_id, "previous_response_id")
            active_item = resume_point.get_active_item()
        items = self._items
        item_types = [read_field(item, "type", str, f"input[{index}]", "message") for index, item in enumerate(items)]
        compaction_indices = [index for index, item_type in enumerate(item_types) if item_type == "compaction"]
        builder = MessageListBuilder()
        system_messages = []
        for index, (item_type, item) in enumerate(zip(item_types, items, strict=True)):
            item_name = f"input[{index}]"
            if item_type == "compaction_trigger":
                if index != len(items) - 1:
                    raise OptionError(item_name, "is a compaction_trigger, which must be the last item")
            elif item_type != "compaction":
                read_item(builder, item_type, item, item_name)
            elif index == compaction_indices[-1]:
                # The latest compaction replaces all earlier items, except the leading system messages.
                reference = read_field(item, "encrypted_content", str, item_name)
                active_item = conversations.get_compaction(reference, item_name)
                resume_point = active_item
                records = builder.build_records()
                system_messages = list(takewhile(lambda record: record["role"] in SYSTEM_ROLES, records))
                builder = MessageListBuilder()
        trigger_tokens = None
        if self.context_management:
            trigger_tokens = self.context_management[0].compact_threshold or DEFAULT_COMPACT_THRESHOLD
        return ContextManagementRequest(
            builder.build_records(),
            self.instructions or "",
            resume_point=resume_point,
            active_item=active_item,
            trigger_tokens=trigger_tokens,
            force_compaction="compaction_trigger" in item_types,
            store_response=self.store,
            system_messages=system_messages,
        )


class CompactionBody(ResponsesBody):
    """The body of /v1/responses/compact. `store` applies to the item; the response is never stored or streamed."""

    always_compacts = True

    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        generation = replace(self._build_generation_request(), stream=False)
        context = replace(self._build_context_request(conversations), force_compaction=True, store_response=False)
        return ParsedRequest(generation, context)


def _convert_tool_reference(record: Any) -> Json:
    return {"type": "function", "function": {"name": read_qualified_name(record, "tool_choice")}}


def _convert_tool_choice(tool_choice: Any) -> Any:
    """Convert `tool_choice` to the Chat Completions format."""
    match tool_choice:
        case {"type": "function" | "custom"}:
            return _convert_tool_reference(tool_choice)
        case {"type": "allowed_tools", "tools": [*records]}:
            allowed_tools = tool_choice | {"tools": [_convert_tool_reference(record) for record in records]}
            return tool_choice | {"allowed_tools": allowed_tools}
    return tool_choice
