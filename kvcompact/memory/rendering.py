"""Render a prompt from a conversation and the `CompactedHistory` of its older messages.

With one `CompactedHistory`, the prompt for a conversation is a prefix of the prompt for its continuation.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvcompact.memory import sections
from kvcompact.memory.chunks import ANCHOR_VERSION, Stretch
from kvcompact.memory.embedding import Embedder
from kvcompact.memory.harness import is_request, split_notices
from kvcompact.memory.history import ConversationHistory
from kvcompact.memory.pinned_state import PinnedState
from kvcompact.memory.policies import Policy
from kvcompact.memory.recall import PassageRetriever, RecallQuery
from kvcompact.memory.timeline import Timeline, TimelineLimits
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.memory.turns import find_last_request_index, find_last_step_index, merge_messages
from kvcompact.messages import Json, Message, ToolCall
from kvcompact.text.priority_spans import ANCHOR_LIST
from kvcompact.text.words import extract_keyword_stems, split_sentences

RECALL_HEADING = "# Recalled from earlier in this conversation\n"
NEW_MESSAGE_HEADING = "# New message\n"
# Recall for an ordinary turn gets this share of the available tokens, within the bounds that follow.
TURN_RECALL_SHARE = 0.05
MIN_TURN_RECALL_TOKENS = 160
MAX_TURN_RECALL_TOKENS = 400
MAX_TURN_RECALL_SHARE = 0.2
# A message that is only a question may recall this fraction of the dialogue since the previous such message.
DIALOGUE_RECALL_SHARE = 0.2
# Once recalled passages exceed this fraction of the uncompacted messages, further ones must be more relevant.
MAX_RECALL_RATE = 0.1
QUESTION_MARK = re.compile("[?\uff1f]")


@dataclass(frozen=True)
class RenderConfig:
    policy: Policy
    budget: int
    token_estimator: TokenEstimator
    embedder: Embedder | None
    anchor_position: str


@dataclass(frozen=True)
class CompactedHistory:
    """The digest that replaces the first `num_compacted` messages in a prompt."""

    num_compacted: int
    pinned_text: str
    older_text: str  # The possible rules and the timeline.
    recall_tokens: int  # The limit of recall for the first request from `recall_start`.
    truncated_results: Mapping[int, str] = field(default_factory=dict)  # Replacement texts, by message index.
    anchor_version: int = 1
    truncated_arguments: Mapping[int, Sequence[str]] = field(default_factory=dict)  # One per call, by message index.
    recall_start: int = 0  # Earlier messages get no recalled passages.
    available_tokens: int = 0  # The size from which the limits of recall for later requests are derived.

    def to_record(self) -> Json:
        """Return the digest in the format of the log and of inline compaction items."""
        optional_fields = {
            "clipped_arguments": self.truncated_arguments,
            "recall_start": self.recall_start,
            "available_tokens": self.available_tokens,
        }
        return {
            "cut": self.num_compacted,
            "pinned": self.pinned_text,
            "older": self.older_text,
            "recalled_tokens": self.recall_tokens,
            "clipped": self.truncated_results,
            "anchor_version": self.anchor_version,
        } | {key: value for key, value in optional_fields.items() if value}

    @classmethod
    def from_record(cls, record: Json) -> "CompactedHistory":
        return cls(
            record["cut"],
            record["pinned"],
            record["older"],
            record["recalled_tokens"],
            {int(index): text for index, text in record["clipped"].items()},
            record.get("anchor_version", 1),
            {int(index): texts for index, texts in record.get("clipped_arguments", {}).items()},
            record.get("recall_start", 0),
            record.get("available_tokens", 0),
        )


class HistoryRenderer:
    """Renders one request's prompt."""

    def __init__(self, config: RenderConfig, history: ConversationHistory, system_prompt: str) -> None:
        self._config = config
        self._history = history
        self._system_prompt = system_prompt
        self._retrievers: dict[RecallQuery, PassageRetriever] = {}
        self.last_step_index = find_last_step_index(history.messages)
        self.request_index = find_last_request_index(history.messages)

    def render_prompt(self, digest: CompactedHistory) -> list[Json]:
        digest = self._upgrade_digest(digest)
        history = self._history
        request_index = self.request_index
        position = "first" if request_index is None else self._config.anchor_position
        if position == "last" and (request_index or 0) < digest.num_compacted:
            position = "middle"
        prefixes = {index: RECALL_HEADING + text for index, text in self.get_recalled_texts(digest).items() if text}
        if position == "last" and request_index is not None:
            prefixes[request_index] = join_paragraphs(prefixes.get(request_index, ""), digest.pinned_text)
        system_prompt = join_paragraphs(self._system_prompt, digest.pinned_text if position == "first" else "")
        older_text = join_paragraphs(
            *(prefix for index, prefix in prefixes.items() if index < digest.num_compacted),
            digest.older_text,
            digest.pinned_text if position == "middle" else "",
        )
        contents = dict(digest.truncated_results) | {
            index: join_paragraphs(prefix, NEW_MESSAGE_HEADING + history.messages[index].text)
            for index, prefix in prefixes.items()
            if prefix
        }
        tail = {
            index: (_replace_arguments(history.records[index], digest.truncated_arguments.get(index)), message)
            for index, message in enumerate(history.messages[digest.num_compacted :], digest.num_compacted)
        }
        return merge_messages(system_prompt, older_text, tail, contents)

    def render_recall_call(self, digest: CompactedHistory, call: ToolCall, max_tokens: int) -> list[Json]:
        """Return the model's `call` of the recall tool, and its result of up to `max_tokens`."""
        text = self.recall_passages(RecallQuery.from_tool_arguments(call.arguments), digest, max_tokens)
        return [
            {"role": "assistant", "content": "", "tool_calls": [call.openai_record]},
            {"role": "tool", "tool_call_id": call.id, "content": text or "Nothing more was found."},
        ]

    def get_tail_message(self, digest: CompactedHistory, index: int) -> Message:
        """Return message `index` with the truncations of `digest`."""
        message = self._history.messages[index]
        calls = message.tool_calls
        if arguments := digest.truncated_arguments.get(index):
            calls = tuple(call._replace(arguments=text) for call, text in zip(calls, arguments, strict=False))
        return replace(message, text=digest.truncated_results.get(index, message.text), tool_calls=calls)

    def get_recalled_texts(self, digest: CompactedHistory) -> dict[int, str]:
        """Return the passages for each request from `digest.recall_start`. Each depends only on earlier messages."""
        messages = self._history.messages
        cache = self._history.recalled_texts
        texts: dict[int, str] = {}
        for index in range(digest.recall_start, len(messages)) if self._config.policy.recall_share else ():
            if is_request(messages, index):
                if index not in cache or cache[index][0] != digest:
                    cache[index] = digest, self._recall_for_request(digest, index, list(texts.values()))
                texts[index] = cache[index][1]
        return texts

    def get_recall_limit(self, index: int, available_tokens: float) -> int:
        """Return the tokens of recall for request `index`. Their sum grows in proportion to the conversation."""
        policy = self._config.policy
        messages = self._history.messages
        max_tokens = min(policy.recall_share * available_tokens, policy.most_recalled)
        num_tokens = 0.0
        if _is_only_question(messages[index]):
            for previous_index in reversed(range(index)):
                message = messages[previous_index]
                if num_tokens >= max_tokens or _is_only_question(message):
                    break
                if message.role == "assistant" or is_request(messages, previous_index):
                    num_tokens += DIALOGUE_RECALL_SHARE * self._config.token_estimator.estimate_text(message.text)
        return int(min(max(num_tokens, self.get_turn_recall_limit(available_tokens)), max_tokens))

    def get_turn_recall_limit(self, available_tokens: float) -> int:
        policy = self._config.policy
        num_tokens = min(max(TURN_RECALL_SHARE * available_tokens, MIN_TURN_RECALL_TOKENS), MAX_TURN_RECALL_TOKENS)
        num_tokens = min(num_tokens, MAX_TURN_RECALL_SHARE * available_tokens)
        # A policy that retains its full budget compacts at every turn, so a small limit would save nothing.
        num_tokens = available_tokens if policy.retained_share >= 1 else num_tokens
        return int(min(num_tokens, policy.recall_share * available_tokens, policy.most_recalled))

    def recall_passages(self, query: RecallQuery, digest: CompactedHistory, max_tokens: int) -> str:
        """Return up to `max_tokens` tokens of passages that the prompt for `digest` does not contain."""
        end = len(self._history.messages)
        prompt_text = self._join_prompt_text(digest, end, list(self.get_recalled_texts(digest).values()))
        # A message that is requested by number is returned even if the timeline quotes it.
        return self._retrieve_text(query, digest, end, max_tokens, "" if query.referenced_numbers else prompt_text)

    def create_retriever(self, query: RecallQuery) -> PassageRetriever:
        config = self._config
        return PassageRetriever(self._history, config.embedder, config.token_estimator, query, config.policy.anchor)

    def _recall_for_request(self, digest: CompactedHistory, index: int, earlier_texts: Sequence[str]) -> str:
        max_tokens = self.get_recall_limit(index, digest.available_tokens) if earlier_texts else digest.recall_tokens
        if not earlier_texts and index > digest.recall_start:
            max_tokens = max(max_tokens, self.get_recall_limit(index, digest.available_tokens))
        query = RecallQuery.from_message(split_notices(self._history.messages, index).own_text, index + 1)
        prompt_text = self._join_prompt_text(digest, index, earlier_texts)
        is_large = max_tokens > self.get_turn_recall_limit(digest.available_tokens)
        if is_large or query.referenced_numbers or self._config.policy.retained_share >= 1:
            return self._retrieve_text(query, digest, index, max_tokens, prompt_text)
        offsets = self._history.token_offsets
        recalled_tokens = max_tokens + sum(map(self._config.token_estimator.estimate_text, earlier_texts))
        is_within_rate = recalled_tokens <= MAX_RECALL_RATE * (offsets[index] - offsets[digest.num_compacted])
        is_question = bool(QUESTION_MARK.search(query.text))
        stems = extract_keyword_stems(query.text)
        # The number of the message's keywords that the passages must have and the prompt must lack.
        min_new_stems = max(2, len(stems) / 2)
        if is_question or is_within_rate:
            min_new_stems = 0 if is_question and is_within_rate else 1
        new_stems = stems - extract_keyword_stems(prompt_text)
        if len(new_stems) < min_new_stems:
            return ""
        text = self._retrieve_text(query, digest, index, max_tokens, prompt_text)
        return text if len(new_stems & extract_keyword_stems(text)) >= min_new_stems else ""

    def _join_prompt_text(self, digest: CompactedHistory, end: int, recalled_texts: Sequence[str]) -> str:
        tail_texts = (self.get_tail_message(digest, index).text for index in range(digest.num_compacted, end))
        return "\n".join((digest.older_text, *tail_texts, *recalled_texts))

    def _retrieve_text(
        self, query: RecallQuery, digest: CompactedHistory, end: int, max_tokens: int, prompt_text: str
    ) -> str:
        """Search the compacted and the truncated messages among the first `end`."""
        truncated_indices = {
            *digest.truncated_arguments,
            *filter(digest.truncated_results.get, digest.truncated_results),
        }
        truncated_numbers = sorted(index + 1 for index in truncated_indices if index < end)
        num_compacted = min(digest.num_compacted, end)
        if max_tokens <= 0 or not (num_compacted or truncated_numbers):
            return ""
        if query not in self._retrievers:
            self._retrievers[query] = self.create_retriever(query)
        return self._retrievers[query].retrieve_text(max_tokens, num_compacted, truncated_numbers, prompt_text)

    def _upgrade_digest(self, digest: CompactedHistory) -> CompactedHistory:
        """Recompute the anchor of a stored digest with an older `anchor_version`, and add its timeline."""
        policy = self._config.policy
        if digest.anchor_version >= ANCHOR_VERSION or not policy.anchor:
            return digest
        messages = self._history.messages[: digest.num_compacted]
        state = PinnedState()
        state.apply_updates(Stretch(1, messages).state_updates)
        estimator = self._config.token_estimator
        # Rules that are no longer pinned become quotes, so the lists may also use the size of `digest.pinned_text`.
        max_tokens = estimator.estimate_text("\n".join((digest.pinned_text, *ANCHOR_LIST.findall(digest.older_text))))
        limits = TimelineLimits(max_tokens, max_tokens, max_tokens, self._config.budget)
        older_text = join_paragraphs(
            ANCHOR_LIST.sub("", digest.older_text).strip(),
            sections.format_unpinned(state, estimator, max_tokens),
            Timeline(messages, policy, estimator).format_text(len(messages), (), limits),
        )
        available_tokens = int(max(0, digest.recall_tokens) / (policy.recall_share or 1))
        return replace(
            digest,
            pinned_text=sections.format_pinned(state),
            older_text=older_text,
            recall_tokens=self.get_turn_recall_limit(available_tokens),
            anchor_version=ANCHOR_VERSION,
            recall_start=digest.num_compacted,
            available_tokens=available_tokens,
        )


def _is_only_question(message: Message) -> bool:
    text = message.text.rstrip()
    return message.role == "user" and bool(QUESTION_MARK.match(text[-1:])) and len(split_sentences(text)) == 1


def _replace_arguments(record: Json, arguments: Sequence[str] | None) -> Json:
    if not arguments:
        return record
    pairs = zip(record.get("tool_calls") or (), arguments, strict=False)
    return record | {
        "tool_calls": [call | {"function": call["function"] | {"arguments": text}} for call, text in pairs]
    }


def join_paragraphs(*paragraphs: str) -> str:
    """Join the non-empty `paragraphs` with blank lines."""
    return "\n\n".join(filter(None, paragraphs))
