"""Client-requested compaction, as in the OpenAI and Anthropic APIs. The client resends the result as an item.

A compaction item references a log position and a `CompactedHistory`; with `store: false` it contains the conversation
instead. Until the next item, the prompt is that compacted history plus the later messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from kvcompact.errors import CapacityError, InputError
from kvcompact.memory.context_edits import ContextEdit, ContextEditResult
from kvcompact.memory.inline_items import encode_item
from kvcompact.memory.memory import ArrivalTime, LoadedConversation, LogPosition, Memory
from kvcompact.memory.prompt_builder import PromptBuilder
from kvcompact.memory.quoting import Quote, format_transcript, get_full_text
from kvcompact.memory.recall import RecallQuery
from kvcompact.memory.rendering import CompactedHistory, HistoryRenderer, join_paragraphs
from kvcompact.memory.resume_points import ITEM_ID_PREFIX, ResumePoint, generate_id
from kvcompact.memory.token_counting import CountMessages, count_fixed_tokens
from kvcompact.memory.token_usage import QueryCost
from kvcompact.memory.turns import merge_messages
from kvcompact.messages import SYSTEM_ROLES, Json, read_messages

COMPACTION_HEADING = "# Compaction "
FOCUS_HEADING = "# Kept as asked\n"
TAIL_HEADING = "# Latest messages\n"
# A compaction targets this fraction of the conversation tokens that the trigger allows, or `MIN_RETAINED_TOKENS`.
RETAINED_SHARE = 0.5
MIN_RETAINED_TOKENS = 400
# A client may resend the last messages after an item to keep them verbatim. This bounds the search for that overlap.
MAX_OVERLAP_MESSAGES = 64


@dataclass(frozen=True)
class ContextManagementRequest:
    """The history of an API request, and the operations to apply to it."""

    messages: Sequence[Json]  # The messages after `resume_point`.
    instructions: str = ""  # A system prompt for this request only.
    resume_point: ResumePoint | None = None  # A compaction item or a stored response.
    active_item: ResumePoint | None = None
    trigger_tokens: int | None = None  # A prompt with more tokens is compacted.
    force_compaction: bool = False
    focus: str = ""  # A recall query for the content that a compaction must retain.
    edits: Sequence[ContextEdit] = ()
    store_response: bool = False  # Whether later requests can continue from the response.
    system_messages: Sequence[Json] = ()  # Messages sent before an item. They replace the item's system messages.
    may_store: bool = True  # False for `store: false`.
    owner: str = ""  # The request id.


@dataclass(frozen=True)
class ContextManagementResult:
    prompt: Sequence[Json]
    prompt_tokens: int
    system_messages: Sequence[Json]
    edit_results: Sequence[ContextEditResult]  # One per element of the request's `edits`.
    item: ResumePoint | None = None  # The compaction item that applies to the reply.
    compaction_tokens: tuple[int, int] | None = None  # If `item` is new: its input and output token counts.
    saved_tokens: int = 0
    spent_tokens: int = 0
    log_position: LogPosition | None = None  # None if the conversation is not logged.


class ContextManagementService:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def resolve_history(self, request: ContextManagementRequest) -> tuple[list[Json], list[Json], int]:
        """Return the history's system messages, the full conversation, and the message count after `resume_point`."""
        previous_messages: list[Json] = []
        system_messages, messages = _split_system_messages(request.messages)
        if resume_point := request.resume_point:
            previous_messages = list(resume_point.records) or self.memory.log.get_records(
                resume_point.node_id, with_timestamps=False
            )
            if not previous_messages:
                raise InputError(f"the conversation of {resume_point.id} has been deleted")
            inherited_messages = list(request.system_messages or resume_point.system_messages)
            # A system message that the history lacks is appended like any other message.
            messages = [message for message in system_messages if message not in inherited_messages] + messages
            system_messages = inherited_messages
            overlap = _count_overlapping_messages(previous_messages, messages) if resume_point.digest else 0
            messages = previous_messages + messages[overlap:]
        if not messages:
            raise InputError("a conversation needs a message after its system messages")
        instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
        return system_messages, [*instructions, *system_messages, *messages], len(messages) - len(previous_messages)

    def prepare_prompt(
        self,
        request: ContextManagementRequest,
        count_tokens: CountMessages,
        max_prompt_tokens: int | None,
        dry_run: bool = False,
    ) -> ContextManagementResult:
        """Apply the compaction and the edits of `request`. With `dry_run`, nothing is stored or compacted."""
        system_messages, messages, num_new_messages = self.resolve_history(request)
        config = self.memory.render_config
        store = request.may_store and not dry_run
        item = request.active_item
        trigger_tokens = request.trigger_tokens or 0
        if trigger_tokens and max_prompt_tokens:
            trigger_tokens = min(trigger_tokens, max_prompt_tokens)

        def apply_edits(prompt: Sequence[Json]) -> ContextManagementResult:
            prompt = _merge_user_messages(prompt)
            edit_results = []
            for edit in request.edits:
                edit_results.append(edit.apply_edit(prompt, count_tokens))
                prompt = edit_results[-1].messages
            return ContextManagementResult(prompt, count_tokens(prompt), system_messages, edit_results, item)

        def needs_compaction(result: ContextManagementResult) -> bool:
            return not dry_run and (request.force_compaction or 0 < trigger_tokens < result.prompt_tokens)

        if not item:
            result = apply_edits(_render_uncompacted(messages))
            if not needs_compaction(result) and not (store and request.store_response):
                return result
        now: ArrivalTime = False if dry_run else None
        with self.memory.load_conversation(messages, now, store, request.owner, request.resume_point) as conversation:
            renderer = HistoryRenderer(config, conversation.history, conversation.system_prompt)
            if item and item.digest:
                result = apply_edits(renderer.render_prompt(item.digest))
            # Compacting again without a new message would never give a reply to a client that pauses at compactions.
            if needs_compaction(result) and (request.force_compaction or not item or num_new_messages):
                input_tokens = result.prompt_tokens
                threshold_tokens = min(trigger_tokens or input_tokens, input_tokens)
                digest, spent_tokens = self._compact_history(
                    conversation, renderer, request.focus, count_tokens, threshold_tokens, max_prompt_tokens
                )
                item = self._create_item(conversation, renderer, digest, system_messages)
                compaction_tokens = input_tokens, config.token_estimator.estimate_text(item.text)
                result = apply_edits(renderer.render_prompt(digest))
                result = replace(result, compaction_tokens=compaction_tokens, spent_tokens=spent_tokens)
            raw_tokens = result.prompt_tokens
            if item:
                fixed_tokens = count_fixed_tokens(count_tokens, conversation.system_prompt)
                raw_tokens = conversation.history.token_offsets[-1] + fixed_tokens
            conversation.log_query(result.prompt, (), QueryCost(raw_tokens, result.prompt_tokens, result.spent_tokens))
        saved_tokens = max(0, raw_tokens - result.prompt_tokens)
        return replace(result, saved_tokens=saved_tokens, log_position=conversation.log_position)

    def _compact_history(
        self,
        conversation: LoadedConversation,
        renderer: HistoryRenderer,
        focus: str,
        count_tokens: CountMessages,
        threshold_tokens: int,
        max_prompt_tokens: int | None,
    ) -> tuple[CompactedHistory, int]:
        """Compact to `RETAINED_SHARE` of `threshold_tokens`. Return the result and the summariser's token count."""
        policy = self.memory.render_config.policy
        offsets = conversation.history.token_offsets
        fixed_tokens = count_fixed_tokens(count_tokens, conversation.system_prompt)
        retained_tokens = max(MIN_RETAINED_TOKENS, int(RETAINED_SHARE * (threshold_tokens - fixed_tokens)))
        # The model has not read the newest tool results yet, so the budget includes them untruncated.
        last_step_tokens = offsets[-1] - offsets[renderer.last_step_index]
        budget = fixed_tokens + retained_tokens + last_step_tokens
        recall_share = policy.recall_share * retained_tokens / (retained_tokens + last_step_tokens)
        digest, spent_tokens = self._build_digest(conversation, count_tokens, budget, max_prompt_tokens, recall_share)
        recall_tokens = int(min(policy.recall_share * retained_tokens, policy.most_recalled))
        if focus.strip() and (
            passages := renderer.recall_passages(RecallQuery.from_tool_arguments(focus), digest, recall_tokens)
        ):
            digest = replace(digest, older_text=join_paragraphs(digest.older_text, FOCUS_HEADING + passages))
        if max_prompt_tokens:
            recall_tokens = min(recall_tokens, max_prompt_tokens - count_tokens(renderer.render_prompt(digest)) - 32)
        digest = replace(digest, recall_tokens=max(0, recall_tokens), available_tokens=retained_tokens)
        return digest, spent_tokens

    def _build_digest(
        self,
        conversation: LoadedConversation,
        count_tokens: CountMessages,
        budget: int,
        max_budget: int | None,
        recall_share: float,
    ) -> tuple[CompactedHistory, int]:
        """Build within `budget`. If the pinned rules do not fit, retry with larger budgets up to `max_budget`."""
        while True:
            budget = min(budget, max_budget or budget)
            config = replace(self.memory.render_config, budget=budget)
            builder = PromptBuilder(config, conversation.history, conversation.system_prompt, count_tokens, None)
            try:
                digest = builder.build_digest(recall_share)
            except CapacityError:
                if budget == max_budget:
                    raise CapacityError(
                        f"the system prompt, tools, pinned rules and newest message need over {budget:,} tokens"
                    ) from None
                budget += budget // 2
            else:
                return digest, builder.spent_tokens

    def _create_item(
        self,
        conversation: LoadedConversation,
        renderer: HistoryRenderer,
        digest: CompactedHistory,
        system_messages: Sequence[Json],
    ) -> ResumePoint:
        """Create the compaction item for `digest`: in the log if the conversation is logged, and otherwise inline."""
        item_id = generate_id(ITEM_ID_PREFIX)
        tail_indices = range(digest.num_compacted, len(conversation.history.messages))
        tail = (renderer.get_tail_message(digest, index) for index in tail_indices)
        tail_text = format_transcript(Quote(message, text) for message in tail if (text := get_full_text(message)))
        text = join_paragraphs(
            COMPACTION_HEADING + item_id, digest.pinned_text, digest.older_text, TAIL_HEADING + tail_text
        )
        item = ResumePoint(item_id, 0, "", system_messages, digest=digest, text=text)
        if not (position := conversation.log_position):
            return replace(item, token=encode_item(item, conversation.history.records))
        item = replace(item, node_id=position.node.id, session_id=position.session_id)
        with self.memory.log.open_transaction():
            self.memory.log.add_item_owner(item_id, position.owner or position.session_id, item.node_id)
            item.save_to_log(self.memory.log)
        return item


def _split_system_messages(messages: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """Return the leading system messages and the remaining messages."""
    system_messages = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return system_messages, list(messages[len(system_messages) :])


def _render_uncompacted(messages: Sequence[Json]) -> list[Json]:
    system_messages, records = _split_system_messages(messages)
    system_prompt = join_paragraphs(*(message["content"] for message in system_messages))
    return merge_messages(system_prompt, "", dict(enumerate(zip(records, read_messages(records), strict=True))), {})


def _merge_user_messages(prompt: Sequence[Json]) -> list[Json]:
    """Merge consecutive user messages, which agents send and many chat templates reject."""
    merged_prompt: list[Json] = []
    for role, group in groupby(prompt, key=lambda message: message["role"]):
        if role == "user":
            merged_prompt.append({"role": role, "content": join_paragraphs(*(message["content"] for message in group))})
        else:
            merged_prompt += group
    return merged_prompt


def _count_overlapping_messages(previous_records: Sequence[Json], new_records: Sequence[Json]) -> int:
    """Return the length of the longest suffix of `previous_records` that is a prefix of `new_records`."""
    suffix = read_messages(previous_records[-MAX_OVERLAP_MESSAGES:])
    prefix = read_messages(new_records[:MAX_OVERLAP_MESSAGES])
    lengths = range(min(len(suffix), len(prefix)), 0, -1)
    return next((length for length in lengths if suffix[-length:] == prefix[:length]), 0)
