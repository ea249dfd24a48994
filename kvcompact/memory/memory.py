"""`Memory`, which converts a conversation to a prompt within a token budget."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Literal, Protocol

from kvcompact.errors import CapacityError, ConfigError, InputError, format_option
from kvcompact.memory.chunks import Chunk
from kvcompact.memory.embedding import Embedder, SentenceEncoder
from kvcompact.memory.history import ConversationHistory, HistoryCache, can_reuse_node, hash_message
from kvcompact.memory.log_location import resolve_location
from kvcompact.memory.policies import Policy, find_policy, get_policy_identity
from kvcompact.memory.prompt_builder import PromptBuilder
from kvcompact.memory.recall import RECALL_TOOL
from kvcompact.memory.rendering import RenderConfig
from kvcompact.memory.resume_points import ResumePoint
from kvcompact.memory.store import ConversationStore, Instructions, MessageNode
from kvcompact.memory.summaries import ModelChunker, Summariser
from kvcompact.memory.token_counting import EXACT_COUNT_FACTOR, SAMPLE_CHARACTERS, TokenEstimator, join_required_text
from kvcompact.memory.token_usage import CountedPrompt, QueryCost, TokenUsage
from kvcompact.messages import MAX_MESSAGES, SYSTEM_ROLES, Json, Message, ToolCall, read_message, read_messages
from kvcompact.settings import (
    ANCHOR_POSITIONS,
    CHUNKER_NAMES,
    DEFAULT_EMBEDDER,
    DEFAULT_MODEL,
    MIN_BUDGET,
    parse_token_count,
)
from kvcompact.storage import expand_home

# None means the current time, and False means no time.
ArrivalTime = datetime | Literal[False] | None
# Returns the token count of a prompt, from its messages and tools.
CountPrompt = Callable[[Sequence[Json], Sequence[Json]], int]


class TokenCounter(Protocol):
    """Counts tokens with the tokenizer of the model that generates the replies."""

    def count_text(self, text: str) -> int: ...

    def count_prompt(self, messages: Sequence[Json], tools: Sequence[Json]) -> int: ...


@dataclass(frozen=True)
class LogPosition:
    """The position in the log at which a reply is appended."""

    node: MessageNode
    num_messages: int
    instructions: Instructions
    session_id: str
    owner: str = ""  # The request id, if there is one.
    root_key: bytes = b""  # The key of the conversation's first message, which writers lock.


@dataclass(frozen=True)
class LoadedConversation:
    """A conversation that one request has exclusive use of."""

    history: ConversationHistory
    system_prompt: str
    log_position: LogPosition | None  # None if the conversation is not stored.
    continues_log: bool = False  # The log had more than its first message before this request.

    def log_query(self, prompt: Sequence[Json], tools: Sequence[Json], cost: QueryCost) -> None:
        """Log `cost` with the prefill counts of `prompt`, if the conversation is stored."""
        if not self.log_position:
            return
        counter = self.history.prefill_counter
        is_previous_prompt_lost = self.continues_log and not counter.previous_prompts
        system_messages = [Message("system", self.system_prompt)] if self.system_prompt else []
        prefilled_tokens, full_prefilled_tokens = counter.count_prefill(
            CountedPrompt(read_messages(prompt), tools, cost.sent_tokens),
            CountedPrompt([*system_messages, *self.history.messages], tools, cost.raw_tokens),
        )
        if not is_previous_prompt_lost:
            cost = cost._replace(prefilled_tokens=prefilled_tokens, full_prefilled_tokens=full_prefilled_tokens)
        self.history.log.add_query(self.log_position.session_id, cost)


@dataclass(frozen=True)
class Prepared:
    messages: list[Json]
    tools: list[Json]
    prompt_tokens: int
    raw_tokens: int  # The size of the uncompacted conversation. It is an estimate if that is far over the budget.
    spent_tokens: int = 0  # Input and output tokens of the summariser for this prompt.
    chunks: Sequence[Chunk] = ()  # The messages after the last chunk are in the prompt uncompacted.
    session: str = ""
    log_position: LogPosition | None = field(default=None, repr=False)

    @property
    def saved_tokens(self) -> int:
        return self.raw_tokens - self.prompt_tokens


class Memory:
    """One instance serves any number of conversations, and is thread-safe."""

    def __init__(
        self,
        budget: int | str,
        policy: str | type[Policy] = "append",
        *,
        model: str | Path | TokenCounter = DEFAULT_MODEL,
        embedder: str | Embedder | None = DEFAULT_EMBEDDER,
        chunker: str = CHUNKER_NAMES[0],
        summariser: Summariser | None = None,
        recall_tool: bool = False,
        anchor: str = ANCHOR_POSITIONS[0],
        log: str | Path | bool | ConversationStore = True,
    ) -> None:
        """`model` names the tokenizer. `log` is a path or a PostgreSQL URL, True for the default, or False for none."""
        self.budget = parse_token_count(budget)
        self.policy = policy if isinstance(policy, str) else policy.__name__
        policy_class = _resolve_policy(policy, self.budget, chunker, summariser, recall_tool)
        if anchor not in ANCHOR_POSITIONS:
            raise ConfigError(f"unknown {format_option('anchor', anchor)}: choose from {', '.join(ANCHOR_POSITIONS)}")
        self._counter = _load_token_counter(expand_home(model)) if isinstance(model, str | Path) else model
        self._estimator = TokenEstimator(
            self._counter.count_text, lambda messages: self._counter.count_prompt(messages, ())
        )
        model_chunker = None
        if summariser and (policy_class.needs_model or chunker == "model"):
            model_chunker = ModelChunker(summariser, self._estimator, self.budget)
        policy_instance = policy_class(model_chunker)
        if not policy_class.recall_share:
            embedder = None
        elif isinstance(embedder, str):
            embedder = SentenceEncoder(expand_home(embedder))
        self.render_config = RenderConfig(policy_instance, self.budget, self._estimator, embedder, anchor)
        self._recall_tool = recall_tool
        # Stored chunks are looked up by this string.
        self._settings = f"{get_policy_identity(self.policy)}, {chunker}, budget {self.budget}"
        if not isinstance(log, ConversationStore):
            log = ConversationStore(resolve_location() if log is True else None if log is False else log)
        self.log = log
        self._histories = HistoryCache(self.log, self._estimator, self._settings)
        self._unstored_histories = HistoryCache(None, self._estimator, self._settings)

    def prepare(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        *,
        now: ArrivalTime = None,
        lookup: ToolCall | None = None,
        count: CountPrompt | None = None,
        store: bool = True,
        owner: str = "",
    ) -> Prepared:
        """Log the conversation `messages`, and return the prompt for its next reply.

        `now` is the time of the newest message if it has no timestamp: by default the current time; False for none.
        `lookup` is the model's call of the `recall` tool in its previous attempt at this reply.
        With `store=False` nothing is logged. `owner` is the id that owns the logged messages, by default the session's.
        """
        self._check_required_text(messages)
        with self.load_conversation(messages, now, store, owner) as conversation:
            count_prompt = count or self._counter.count_prompt
            prepared = self._build_prompt(conversation, messages, list(tools), lookup, count_prompt)
            cost = QueryCost(prepared.raw_tokens, prepared.prompt_tokens, prepared.spent_tokens)
            conversation.log_query(prepared.messages, list(tools), cost)
        if not (position := conversation.log_position):
            return prepared
        return replace(prepared, session=position.session_id, log_position=position)

    @contextmanager
    def load_conversation(
        self,
        messages: Sequence[Json],
        now: ArrivalTime,
        store: bool = True,
        owner: str = "",
        resume_point: ResumePoint | None = None,
    ) -> Iterator[LoadedConversation]:
        """Yield the conversation `messages`. If `store`, log it first, as a continuation of any `resume_point`."""
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise InputError(f"a conversation must have from 1 to {MAX_MESSAGES:,} messages, not {len(messages):,}")
        system_records = list(
            takewhile(lambda record: isinstance(record, dict) and record.get("role") in SYSTEM_ROLES, messages)
        )
        system_prompt = "\n\n".join(message.text for message in read_messages(system_records))
        if not (records := messages[len(system_records) :]):
            raise InputError("a conversation needs a message after its system messages")
        instructions = Instructions(hashlib.sha256(json.dumps(system_records).encode()).digest(), system_records)
        histories = self._histories if store else self._unstored_histories
        root_key = hash_message(b"", read_message(records[0], f"messages[{len(system_records)}]"))
        with histories.acquire_history(records) as history:
            position = None
            with history.log.open_transaction(root_key):
                base_path = self.log.get_path(resume_point.node_id) if store and resume_point else []
                previous_head = history.sync_messages(
                    records, len(system_records), _resolve_time(now), owner, base_path
                )
                if base_path:
                    self.log.share_record(base_path[-1], owner)
                if store:
                    head = history.nodes[-1]
                    preferred_session_id = resume_point.session_id if resume_point else ""
                    session_id = self.log.advance_session(
                        previous_head, head, len(records), self._settings, instructions, preferred_session_id, owner
                    )
                    position = LogPosition(head, len(records), instructions, session_id, owner, root_key)
            history.update_token_offsets()
            yield LoadedConversation(history, system_prompt, position, bool(previous_head and previous_head.parent_id))

    def record(self, prepared: Prepared, reply: Json | str) -> None:
        """Log `reply` if `prepared` was logged. Otherwise a reply is logged only when a later `prepare` includes it."""
        if prepared.log_position:
            record = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
            self.append_reply(prepared.log_position, record)

    def append_reply(self, position: LogPosition, record: Json) -> LogPosition | None:
        """Log `record` after `position`, and return the new position. Return None if the owner has been deleted."""
        message = read_message(record, "reply")
        now = _resolve_time(None)
        parent = position.node
        key = hash_message(parent.key, message)
        with self.log.open_transaction(position.root_key):
            if not (self.log.has_node(parent) and self.log.has_owner(position.owner or position.session_id)):
                return None
            node = self.log.find_node(key)
            if (
                node
                and node.parent_id == parent.id
                and can_reuse_node(node, message, now)
                and read_message(self.log.get_record(node.id), "reply").reasoning == message.reasoning
            ):
                self.log.share_record(node, position.owner)
            else:
                node = self.log.append_message(parent, key, record, None if message.timestamp else now, position.owner)
            num_messages = position.num_messages + 1
            session_id = self.log.advance_session(
                parent, node, num_messages, self._settings, position.instructions, position.session_id, position.owner
            )
        return replace(position, node=node, num_messages=num_messages, session_id=session_id)

    def account(self, session: str) -> TokenUsage:
        return TokenUsage.from_queries(self.log.get_queries(session))

    def _check_required_text(self, messages: Sequence[Json]) -> None:
        """Reject a very long system prompt or newest user message before the history is logged and tokenised."""
        text = join_required_text(messages)
        if len(text) <= SAMPLE_CHARACTERS:
            return
        if (num_tokens := self._estimator.estimate_text(text)) > EXACT_COUNT_FACTOR * self.budget:
            raise CapacityError(
                f"the system prompt and the newest message need about {num_tokens:,} tokens, "
                f"beyond {format_option('budget')} of {self.budget:,}: raise it"
            )

    def _build_prompt(
        self,
        conversation: LoadedConversation,
        messages: Sequence[Json],
        tools: list[Json],
        recall_call: ToolCall | None,
        count_prompt: CountPrompt,
    ) -> Prepared:
        history = conversation.history
        raw_tokens = history.token_offsets[-1] + self._estimator.estimate_text(conversation.system_prompt)
        if tools:
            raw_tokens += self._estimator.estimate_text(json.dumps(tools))
        if raw_tokens <= EXACT_COUNT_FACTOR * self.budget + 200:
            raw_tokens = count_prompt(messages, tools)
            if raw_tokens <= self.budget:
                return Prepared(list(messages), tools, raw_tokens, raw_tokens)
        if self._recall_tool and not any(tool.get("function", {}).get("name") == "recall" for tool in tools):
            tools = [*tools, RECALL_TOOL]
        builder = PromptBuilder(
            self.render_config,
            history,
            conversation.system_prompt,
            lambda prompt: count_prompt(prompt, tools),
            recall_call,
        )
        prompt, prompt_tokens = builder.build_prompt(raw_tokens)
        prompt = json.loads(json.dumps(prompt))  # The caller must not be able to mutate the history's records.
        return Prepared(prompt, tools, prompt_tokens, raw_tokens, builder.spent_tokens, tuple(history.chunks))


def _resolve_time(now: ArrivalTime) -> datetime | None:
    return datetime.now().astimezone() if now is None else now or None


def _resolve_policy(
    policy: str | type[Policy], budget: int, chunker: str, summariser: Summariser | None, recall_tool: bool
) -> type[Policy]:
    """Return the class for `policy`, after validating the other options against it."""
    if policy == "none":
        raise ConfigError("the memory policy `none` needs no Memory: send the messages unchanged")
    if chunker not in CHUNKER_NAMES:
        raise ConfigError(f"unknown {format_option('chunker', chunker)}: choose from {', '.join(CHUNKER_NAMES)}")
    if budget < MIN_BUDGET:
        raise ConfigError(f"{format_option('budget')} must be at least {MIN_BUDGET} tokens, not {budget}")
    policy_class = find_policy(policy) if isinstance(policy, str) else policy
    if not summariser and (policy_class.needs_model or chunker == "model"):
        raise ConfigError("the `summary` policy and the `model` chunker need a summariser")
    if recall_tool and not policy_class.recall_share:
        raise ConfigError(f"{format_option('recall_tool')} needs a policy with recall, and {policy} has none")
    return policy_class


def _load_token_counter(model_name: str) -> TokenCounter:
    # These imports are deferred, because transformers loads torch.
    from kvcompact.serving.prompt_renderer import PromptRenderer
    from kvcompact.tokenization.chat import ChatTokenizer

    return PromptRenderer(ChatTokenizer.load(model_name))
