"""The bodies of /v1/messages and /v1/messages/count_tokens. An option that is not declared here is rejected."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kvcompact.errors import OptionError
from kvcompact.memory.context_edits import ClearThinkingEdit, ClearToolUsesEdit, ContextEdit
from kvcompact.memory.context_management import COMPACTION_HEADING, ContextManagementRequest
from kvcompact.memory.resume_points import ResumePoint
from kvcompact.messages import MAX_MESSAGES, Json, Message
from kvcompact.parsing.anthropic_messages import COMPACTION_BLOCK_FIELDS, read_anthropic_message
from kvcompact.parsing.anthropic_tools import ToolRegistry
from kvcompact.parsing.attachments import reject_new_attachment
from kvcompact.parsing.message_parts import MessageListBuilder, read_field, read_text
from kvcompact.server.bodies import CacheSalt, ClosedModel, ReasoningEffort, RequestBody
from kvcompact.server.conversations import ConversationService, ParsedRequest
from kvcompact.server.limits import MAX_STOP_LENGTH, check_tool_limits
from kvcompact.serving.output_options import resolve_tool_choice
from kvcompact.serving.protocol import ChatInput, GenerationRequest, split_prefill

DEFAULT_TRIGGER_TOKENS = 150_000
# A coding agent's system prompt has this line, which changes at every request and would prevent prefix cache hits.
_BILLING_HEADER_PATTERN = re.compile(r"(?im)^x-anthropic-billing-header:.*\n?")


class _InputTokensParam(ClosedModel):
    type: Literal["input_tokens"] = "input_tokens"
    value: int = Field(ge=1)


class _ToolUsesParam(ClosedModel):
    type: Literal["tool_uses"] = "tool_uses"
    value: int = Field(ge=0)


class _ThinkingTurnsParam(ClosedModel):
    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: int = Field(1, ge=1)


class _CompactEditParam(ClosedModel):
    type: Literal["compact_20260112"]
    trigger: _InputTokensParam | None = None
    instructions: str | None = None
    pause_after_compaction: bool = False

    @property
    def trigger_tokens(self) -> int:
        return self.trigger.value if self.trigger else DEFAULT_TRIGGER_TOKENS


class _ClearToolUsesParam(ClosedModel):
    type: Literal["clear_tool_uses_20250919"]
    trigger: _InputTokensParam | _ToolUsesParam = _InputTokensParam(value=100_000)
    keep: _ToolUsesParam = _ToolUsesParam(value=3)
    clear_at_least: _InputTokensParam | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None

    def build_edit(self) -> ContextEdit:
        return ClearToolUsesEdit(
            self.trigger.value,
            isinstance(self.trigger, _ToolUsesParam),
            num_kept_calls=self.keep.value,
            min_saved_tokens=self.clear_at_least.value if self.clear_at_least else 0,
            excluded_tools=frozenset(self.exclude_tools or ()),
            clear_arguments=self.clear_tool_inputs is True or frozenset(self.clear_tool_inputs or ()),
        )


class _ClearThinkingParam(ClosedModel):
    type: Literal["clear_thinking_20251015"]
    keep: _ThinkingTurnsParam | Literal["all"] = _ThinkingTurnsParam(value=1)

    def build_edit(self) -> ContextEdit:
        return ClearThinkingEdit(MAX_MESSAGES if self.keep == "all" or self.keep.type == "all" else self.keep.value)


_EditParam = Annotated[_CompactEditParam | _ClearToolUsesParam | _ClearThinkingParam, Field(discriminator="type")]


class _ContextManagementParam(ClosedModel):
    edits: list[_EditParam] = Field([], max_length=8)


class _OnDemandCompactionParam(ClosedModel):
    type: Literal["summarize"]
    instructions: str | None = None


class _ToolChoiceParam(ClosedModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_openai(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name or ""}}
        return "required" if self.type == "any" else self.type


class _ThinkingParam(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class _OutputFormatParam(ClosedModel):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class _OutputConfigParam(BaseModel):
    effort: ReasoningEffort | None = None
    format: _OutputFormatParam | None = None


class CountTokensBody(RequestBody):
    accepts_any_model = True

    messages: list[Any] = Field(min_length=1)
    system: Any = ""
    tools: list[Any] = Field([])
    tool_choice: _ToolChoiceParam = _ToolChoiceParam()
    thinking: _ThinkingParam = _ThinkingParam()
    output_config: _OutputConfigParam = _OutputConfigParam()
    context_management: _ContextManagementParam | None = None
    compaction: _OnDemandCompactionParam | None = None
    max_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stop_sequences: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field([])
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: CacheSalt = ""
    store: Literal[False] | None = None

    # These labels and hints do not affect the output, and are ignored.
    metadata: Any = None
    cache_control: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    billing_policy: Any = None
    diagnostics: Any = None
    server_timeout_minutes: Any = None

    @property
    def clearing_edits(self) -> list[_ClearToolUsesParam | _ClearThinkingParam]:
        edits = self.context_management.edits if self.context_management else ()
        return [edit for edit in edits if not isinstance(edit, _CompactEditParam)]

    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        if self.compaction and self.context_management:
            raise OptionError("compaction", "cannot be combined with context_management")
        edits = self.context_management.edits if self.context_management else ()
        compact_edit = next((edit for edit in edits if isinstance(edit, _CompactEditParam)), None)
        compaction_options = self.compaction or compact_edit
        tools = ToolRegistry(self.tools)
        messages, active_item = _read_history(self.messages, tools, conversations)
        messages, prefill = split_prefill(messages) if self._has_prefill(messages) else (messages, None)
        if conversations.compacts_history and not active_item:
            messages = _move_initial_system_messages(messages)
        context = ContextManagementRequest(
            messages,
            read_text(self.system, ("text",), "system", lambda text: _BILLING_HEADER_PATTERN.sub("", text)),
            resume_point=active_item,
            active_item=active_item,
            trigger_tokens=compact_edit.trigger_tokens if compact_edit else None,
            force_compaction=bool(self.compaction),
            focus=(compaction_options.instructions or "") if compaction_options else "",
            edits=[edit.build_edit() for edit in self.clearing_edits],
        )
        pause_after_compaction = bool(compact_edit and compact_edit.pause_after_compaction)
        return ParsedRequest(self._build_generation_request(tools, prefill), context, pause_after_compaction)

    def _has_prefill(self, messages: list[Json]) -> bool:
        """A history that is only counted may also end with tool calls."""
        return _ends_with_assistant(messages) and not self.compaction and "tool_calls" not in messages[-1]

    def _build_generation_request(self, tools: ToolRegistry, prefill: Message | None) -> GenerationRequest:
        callable_tools = tools.get_callable_tools()
        check_tool_limits(callable_tools)
        allowed_tools, requires_tool_call = resolve_tool_choice(self.tool_choice.to_openai(), callable_tools)
        chat_input = ChatInput(
            (),
            tools.listed_tools,
            allowed_tools,
            requires_tool_call,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            prefers_no_reasoning=self.thinking.type == "disabled",
            prefill=prefill,
        )
        return GenerationRequest(
            [chat_input],
            sampling=self.model_dump(
                include={"max_tokens", "temperature", "top_p", "top_k", "seed"}, exclude_none=True
            ),
            stop=self.stop_sequences,
            schema=self.output_config.format.value if self.output_config.format else None,
            cache_salt=self.cache_salt,
            stream=self.stream,
            store=self.store is None,
        )


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)

    def parse_request(self, conversations: ConversationService) -> ParsedRequest:
        if not self.compaction:
            records = self.messages
            reject_new_attachment(records[:-1] if _ends_with_assistant(records) else records, "messages")
        return super().parse_request(conversations)

    def _has_prefill(self, messages: list[Json]) -> bool:
        return _ends_with_assistant(messages) and not self.compaction


def _ends_with_assistant(records: list[Any]) -> bool:
    return bool(records) and isinstance(records[-1], dict) and records[-1].get("role") == "assistant"


def _move_initial_system_messages(messages: list[Json]) -> list[Json]:
    """Move the system messages that precede the first reply to the start, where no compaction removes them.

    Claude Code sends its working directory and its list of skills in a system message after the first user message.
    """
    end = next((index for index, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
    return sorted(messages[:end], key=lambda message: message["role"] != "system") + messages[end:]


def _read_history(
    records: list[Any], tools: ToolRegistry, conversations: ConversationService
) -> tuple[list[Json], ResumePoint | None]:
    """Return the messages after the latest compaction block in `records`, and that compaction."""
    builder = MessageListBuilder()
    latest_compaction: tuple[Json, str] | None = None
    for message_index, record in enumerate(records):
        compaction = read_anthropic_message(builder, tools, record, f"messages[{message_index}]")
        latest_compaction = compaction or latest_compaction
    active_item = _resolve_compaction(*latest_compaction, conversations) if latest_compaction else None
    return builder.build_records(), active_item


def _resolve_compaction(block: Json, block_name: str, conversations: ConversationService) -> ResumePoint:
    """Clients differ in which fields of `block` they send back, so any one identifies it, and all must agree."""
    content, *field_values = (read_field(block, key, str, block_name, "").strip() for key in COMPACTION_BLOCK_FIELDS)
    references = {*field_values, content.partition("\n")[0].removeprefix(COMPACTION_HEADING)} - {""}
    # The token of an inline item starts with the item's id, and `content` has only that id.
    references -= {reference.partition(".")[0] for reference in references if "." in reference}
    item = conversations.get_compaction(references.pop() if len(references) == 1 else "", block_name)
    if content and content != item.text.strip():
        raise OptionError(f"{block_name}.content", "has been changed: send a compaction block back unmodified")
    return item
