"""The pipeline's access to stored conversations, and the compaction that a client requests."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

from kvcompact.errors import OptionError
from kvcompact.memory.context_management import (
    ContextManagementRequest,
    ContextManagementResult,
    ContextManagementService,
)
from kvcompact.memory.deletion import delete_owner, open_existing_log
from kvcompact.memory.inline_items import decode_item
from kvcompact.memory.resume_points import ITEM_ID_PREFIX, RESPONSE_ID_PREFIX, ResumePoint, find_resume_point
from kvcompact.memory.store import ConversationStore
from kvcompact.memory.token_counting import join_required_text
from kvcompact.messages import Json
from kvcompact.server.errors import ApiError
from kvcompact.serving.protocol import ChatInput, ChoiceDelta, GenerationRequest

# The largest fraction of `max_model_len` that is reserved for the output, whatever the request's `max_tokens` is.
MAX_OUTPUT_FRACTION = 0.25


class PromptCounter(Protocol):
    """The methods of `PromptRenderer` that the server uses. Importing that class would load torch."""

    def count_tokens(self, chat_input: ChatInput, schema: Json | None = None, limit: int | None = None) -> int: ...

    def count_text(self, text: str) -> int: ...

    def check_length(self, text: str, limit: int | None) -> None: ...

    def supports_reasoning_effort(self) -> bool: ...


type ContextServiceLoader = Callable[[], tuple[ContextManagementService, PromptCounter]]


@dataclass(frozen=True)
class ParsedRequest:
    """A parser's output. With `context`, `generation` has one `ChatInput`, whose messages are not yet filled in."""

    generation: GenerationRequest
    context: ContextManagementRequest | None = None
    pause_after_compaction: bool = False


@dataclass(frozen=True)
class PreparedRequest:
    """A request whose prompts are final. The other fields are set only if the parsed request had a `context`."""

    generation: GenerationRequest
    context: ContextManagementResult | None = None
    counter: PromptCounter | None = None
    compaction_only: bool = False  # The response ends with the compaction, and nothing is generated.
    store_response: bool = False  # Later requests can retrieve the response and continue from it.


class ConversationService:
    """Looks up compactions and responses, builds prompts from them, and stores replies. Every method may block."""

    def __init__(
        self, load_context_service: ContextServiceLoader, settings: Json, log: ConversationStore | None = None
    ) -> None:
        """`settings` comes from `GenerationClient.get_settings`. `load_context_service` is called at first use.

        Ids are deleted from `log`, or without it from the default log.
        """
        self._log = log
        self.max_model_len: int | None = settings.get("max_model_len")
        self.has_memory_policy = "memory" in settings
        self.compacts_history = self.has_memory_policy or bool(settings.get("ratio"))
        self._memory_budget: int = settings.get("budget", 0)
        self._load_context_service = load_context_service
        self._components: tuple[ContextManagementService, PromptCounter] | None = None
        self._load_lock = threading.Lock()

    def get_compaction(self, reference: str, parameter_name: str) -> ResumePoint:
        """Return the compaction for `reference`, which is a stored item's id or an inline item's token."""
        item = decode_item(reference) if "." in reference else self._find_resume_point(ITEM_ID_PREFIX, reference)
        if not item:
            problem = "is a compaction that is damaged, deleted or from another server: send the history"
            raise OptionError(parameter_name, problem)
        return item

    def get_response(self, response_id: str, parameter_name: str | None = None) -> ResumePoint:
        """Return a stored response. An unknown id is a 404 in a URL, and a 400 in the body field `parameter_name`."""
        if response := self._find_resume_point(RESPONSE_ID_PREFIX, response_id):
            return response
        message = f"there is no stored response {response_id[:200]!r}"
        if parameter_name:
            raise ApiError(400, message, parameter_name, "previous_response_not_found")
        raise ApiError(404, message)

    def prepare_request(self, parsed: ParsedRequest, dry_run: bool = False) -> PreparedRequest:
        """Build the prompt from `parsed.context`, compacting it if due. `dry_run` stores and compacts nothing."""
        service, counter = self._get_components()
        generation = parsed.generation
        (chat_input,) = generation.prompts
        assert parsed.context and isinstance(chat_input, ChatInput)
        if not counter.supports_reasoning_effort():
            chat_input = replace(chat_input, reasoning_effort=None)
        context_request = replace(parsed.context, owner=generation.owner_id, may_store=generation.store)
        count_limit = self._check_prompt_length(context_request, counter)

        def count_tokens(messages: Sequence[Json]) -> int:
            return counter.count_tokens(replace(chat_input, messages=messages), generation.schema, count_limit)

        result = service.prepare_prompt(context_request, count_tokens, self._get_max_prompt_tokens(generation), dry_run)
        messages = result.prompt
        # The server's memory policy is bypassed for a client that manages its context. If such a client sets no
        # trigger and exceeds the budget, the policy compacts the original history instead of the client's compaction.
        is_within_budget = result.item is not None and result.prompt_tokens <= self._memory_budget
        bypass_memory = bool(context_request.trigger_tokens) or is_within_budget
        if self.has_memory_policy and result.item and not bypass_memory:
            messages = service.resolve_history(context_request)[1]
        prompts = [replace(chat_input, messages=messages)]
        stops_after_compaction = parsed.pause_after_compaction or context_request.force_compaction
        return PreparedRequest(
            replace(generation, prompts=prompts, clamp_max_tokens=True, bypass_memory=bypass_memory),
            result,
            counter,
            compaction_only=bool(result.compaction_tokens) and stops_after_compaction,
            store_response=context_request.store_response,
        )

    def store_reply(self, context: ContextManagementResult, reply: ChoiceDelta, response: Json | None) -> None:
        """Log `reply` if its conversation is logged, and store `response` for later requests to continue from."""
        memory = self._get_components()[0].memory
        position = context.log_position
        if position and reply.finish:
            position = memory.append_reply(position, reply.openai_message)
        if not position:
            return
        item_id = context.item.id if context.item else ""
        with memory.log.open_transaction():
            if response:
                resume_point = ResumePoint(
                    position.owner,
                    position.node.id,
                    position.session_id,
                    context.system_messages,
                    item_id,
                    response,
                    item_digest=context.item.digest if context.item else None,
                )
                resume_point.save_to_log(memory.log)
            if context.compaction_tokens and (response or reply.finish):
                memory.log.detach_item(item_id)
            elif context.compaction_tokens:
                memory.log.transfer_to_item(position.owner, item_id)

    def delete_stored_data(self, owner_id: str, has_remote_blocks: bool = True) -> bool:
        """Delete `owner_id` and the data that only it owns. Return whether anything was stored under it."""
        with nullcontext(self._log) if self._log else open_existing_log() as log:
            return delete_owner(log, owner_id, has_remote_blocks).found

    def _check_prompt_length(self, request: ContextManagementRequest, counter: PromptCounter) -> int | None:
        """Return the token count at which counting may stop: `max_model_len`, unless the prompt can be shortened.

        In that case, only the text that every compaction keeps is checked against `max_model_len`, here.
        """
        if not (request.trigger_tokens or request.force_compaction or request.edits or self.has_memory_policy):
            return self.max_model_len
        counter.check_length(request.instructions + join_required_text(request.messages), self.max_model_len)
        return None

    def _get_max_prompt_tokens(self, request: GenerationRequest) -> int | None:
        if not self.max_model_len:
            return None
        max_tokens: int = request.sampling.get("max_tokens", self.max_model_len)
        return self.max_model_len - min(max_tokens, int(MAX_OUTPUT_FRACTION * self.max_model_len))

    def _find_resume_point(self, id_prefix: str, resume_point_id: str) -> ResumePoint | None:
        return find_resume_point(self._get_components()[0].memory.log, id_prefix, resume_point_id)

    def _get_components(self) -> tuple[ContextManagementService, PromptCounter]:
        with self._load_lock:
            self._components = self._components or self._load_context_service()
        return self._components
