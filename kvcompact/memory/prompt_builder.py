"""Build the prompt of a conversation that exceeds the budget: append to the latest compaction, or make a new one."""

from bisect import bisect_left
from typing import NamedTuple

from kvcompact.errors import CapacityError, ConfigError, format_option
from kvcompact.memory import sections
from kvcompact.memory.chunks import ANCHOR_VERSION, Chunk, Stretch
from kvcompact.memory.harness import is_aside, is_result, split_notices
from kvcompact.memory.history import ConversationHistory
from kvcompact.memory.rendering import (
    NEW_MESSAGE_HEADING,
    QUESTION_MARK,
    RECALL_HEADING,
    CompactedHistory,
    HistoryRenderer,
    RenderConfig,
)
from kvcompact.memory.timeline import MIN_SHARED_TOKENS, Timeline, TimelineLimits
from kvcompact.memory.token_counting import EXACT_COUNT_FACTOR, CountMessages, count_fixed_tokens
from kvcompact.memory.truncation import NO_TRUNCATION, TruncatedStep, truncate_step
from kvcompact.memory.turns import find_step_start, find_stretch_end, skip_asides
from kvcompact.messages import SYSTEM_ROLES, Json, ToolCall
from kvcompact.text.words import extract_keyword_stems

# The maximum size of one stretch, as a fraction of the budget.
MAX_STRETCH_SHARE = 0.3
# If the previous request would have exceeded the budget by this factor, it was never made, so no prompt is cached.
IMPORT_FACTOR = 1.05
# The remaining shares are fractions of the available tokens.
# The exchange before a new request stays verbatim up to this size.
MAX_EXCHANGE_SHARE = 0.15
# The minimum for the newest tool results, unless state-changing calls need the tokens.
MIN_RESULT_SHARE = 0.4
# The maximum that likely but unpinned rules add to `possible_rules_share`.
LIKELY_RULES_SHARE = 0.2
# The recall per keyword of an imported request that has no question mark.
KEYWORD_RECALL_SHARE = 0.1
# If an import's recall leaves more than this unused, the timeline and the tail get those tokens.
MAX_UNUSED_RECALL_SHARE = 0.4
# A call of the recall tool is appended to the prompt if this much is free, and otherwise gets its own compaction.
MIN_RECALL_CALL_SHARE = 0.25
# The maximum for the state-changing calls together with the latest request.
MAX_REQUIRED_SHARE = 0.75
# The maximum for the whole ledger in an import.
MAX_LEDGER_SHARE = 0.6
# The part of recall's unused share that goes to the timeline. The rest goes to the tail.
TIMELINE_SURPLUS_SHARE = 2 / 3
TITLE_TOKENS = 16
MAX_RETRIES = 6


class Allocation(NamedTuple):
    """The token limits of one compaction."""

    available_tokens: float
    recall_tokens: float
    tail_tokens: float  # For the messages before the newest step.
    timeline_limits: TimelineLimits


class PromptBuilder:
    """Builds one request's prompt. It allocates from estimates, and checks the result with `count_tokens`."""

    def __init__(
        self,
        config: RenderConfig,
        history: ConversationHistory,
        system_prompt: str,
        count_tokens: CountMessages,
        recall_call: ToolCall | None,
    ) -> None:
        self._policy = config.policy
        self._estimator = config.token_estimator
        self._budget = config.budget
        self._history = history
        self._count_tokens = count_tokens
        self._recall_call = recall_call if config.policy.recall_share else None
        self._renderer = HistoryRenderer(config, history, system_prompt)
        self._timeline = Timeline(history.messages, config.policy, config.token_estimator)
        self._fixed_tokens = count_fixed_tokens(count_tokens, system_prompt)
        self._last_step_index = self._renderer.last_step_index
        # A harness may remove a final notice from its next request, so a compaction ends before such notices.
        self._end = skip_asides(history.messages, len(history.messages) - 1) + 1
        self._ends_with_request = self._renderer.request_index == self._end - 1
        self._ends_with_result = is_result(history.messages, self._end - 1)
        self._max_recall_tokens: float = config.policy.most_recalled
        self.spent_tokens = 0

    def build_prompt(self, raw_tokens: int) -> tuple[list[Json], int]:
        """Return the prompt and its token count. `raw_tokens` is the size of the uncompacted prompt."""
        history = self._history
        record = history.load_compaction(self._end)
        num_compacted = 0
        num_tokens = raw_tokens
        recalled_text = ""
        if record:
            digest = CompactedHistory.from_record(record)
            num_compacted = digest.num_compacted
            num_tokens = self._estimate_prompt_tokens(digest)
            if num_tokens <= EXACT_COUNT_FACTOR * self._budget:
                prompt = self._renderer.render_prompt(digest)
                num_tokens = self._count_tokens(prompt)
                if num_tokens <= self._budget:
                    history.load_chunks(num_compacted)
                    self._extend_chunks(num_compacted)
                    return self._append_recall_call(digest, prompt, num_tokens)
                recalled_text = self._renderer.get_recalled_texts(digest).get(self._end - 1, "")
        self._check_minimum_size()
        history.load_chunks(num_compacted)
        new_tokens = self._estimate_new_tokens() + self._estimator.estimate_text(recalled_text)
        is_import = num_tokens - new_tokens > IMPORT_FACTOR * self._budget
        digest, prompt, num_tokens = self._compact_history(is_import, 0)
        used_tokens = sum(map(self._estimator.estimate_text, self._renderer.get_recalled_texts(digest).values()))
        if is_import and digest.recall_tokens - used_tokens > MAX_UNUSED_RECALL_SHARE * digest.available_tokens:
            self._max_recall_tokens = 1.5 * used_tokens
            history.load_chunks(num_compacted)
            digest, prompt, num_tokens = self._compact_history(True, 0)
        history.add_compaction(self._end, digest.to_record())
        return self._append_recall_call(digest, prompt, num_tokens)

    def build_digest(self, recall_share: float) -> CompactedHistory:
        """Return a compaction that fills the budget, except for `recall_share` of the available tokens."""
        self._check_minimum_size()
        self._history.load_chunks(0)
        return self._compact_history(True, recall_share)[0]

    def _append_recall_call(
        self, digest: CompactedHistory, prompt: list[Json], num_tokens: int
    ) -> tuple[list[Json], int]:
        """Extend `prompt` by the recall call, if there is one. A compaction that makes room for it is not stored."""
        if not (call := self._recall_call):
            return prompt, num_tokens
        if self._budget - num_tokens < MIN_RECALL_CALL_SHARE * digest.available_tokens:
            digest, prompt, num_tokens = self._compact_history(True, min(self._policy.recall_share, 0.5))
        max_tokens = min(self._budget - num_tokens, self._policy.most_recalled)
        while True:
            extended_prompt = prompt + self._renderer.render_recall_call(digest, call, max_tokens)
            if (num_tokens := self._count_tokens(extended_prompt)) <= self._budget:
                return extended_prompt, num_tokens
            if max_tokens <= 0:
                raise self._create_capacity_error(num_tokens)
            max_tokens -= num_tokens - self._budget + 8

    def _compact_history(self, fills_budget: bool, reserved_share: float) -> tuple[CompactedHistory, list[Json], int]:
        """Return a new compaction, its prompt and the prompt's token count.

        Unless `fills_budget`, the earlier messages shrink to the policy's `retained_share`. A positive `reserved_share`
        of the available tokens stays free for the caller's recall, in place of recall for the latest request.
        """
        margin = (self._budget - self._fixed_tokens) // 200  # This margin usually makes the first attempt fit.
        for attempt in range(MAX_RETRIES + 1):
            if attempt == MAX_RETRIES:
                margin = self._budget
            digest = self._build_digest(fills_budget, reserved_share, margin)
            prompt = self._renderer.render_prompt(digest)
            num_tokens = self._count_tokens(prompt)
            if digest.num_compacted == self._end and not digest.older_text:  # Not even a ledger line fits.
                raise self._create_capacity_error(num_tokens + self._estimate_new_tokens())
            if num_tokens <= self._budget:
                return digest, prompt, num_tokens
            estimation_error = num_tokens - self._estimate_prompt_tokens(digest) - max(0, digest.recall_tokens)
            margin = max(margin + (num_tokens - self._budget) * (attempt + 1), estimation_error) + 1
        raise self._create_capacity_error(num_tokens)

    def _check_minimum_size(self) -> None:
        """Raise `CapacityError` before any compaction if the text that cannot be compacted exceeds the budget."""
        text = "" if self._ends_with_result else self._history.messages[self._end - 1].text
        if (num_tokens := self._fixed_tokens + self._estimator.estimate_text(text)) > self._budget + 2:
            raise self._create_capacity_error(num_tokens)

    def _create_capacity_error(self, num_tokens: int) -> CapacityError:
        num_rules = len(sections.get_pinned_rules(self._history.state))
        rules = f", {num_rules:,} pinned rule{'s' * (num_rules != 1)}" if num_rules else ""
        return CapacityError(
            f"the system prompt, the tools{rules} and the newest message need {num_tokens:,} tokens, "
            f"beyond {format_option('budget')} of {self._budget:,}: raise it"
        )

    def _estimate_prompt_tokens(self, digest: CompactedHistory) -> int:
        """Return the size of the prompt for `digest`, without recalled passages."""
        estimator = self._estimator
        offsets = self._history.token_offsets
        num_tokens = self._fixed_tokens + estimator.estimate_text(digest.pinned_text) - estimator.message_overhead
        num_tokens += self._estimate_older_tokens(digest.older_text) + offsets[-1] - offsets[digest.num_compacted]
        for index in {*digest.truncated_results, *digest.truncated_arguments}:
            num_tokens += estimator.estimate_message(self._renderer.get_tail_message(digest, index))
            num_tokens -= offsets[index + 1] - offsets[index]
        return num_tokens

    def _estimate_new_tokens(self) -> int:
        """Return the size of the messages that follow the previous request: the last reply, and all after it."""
        messages = self._history.messages
        start = next(
            (index for index in reversed(range(self._end)) if messages[index].role == "assistant"), self._end - 1
        )
        offsets = self._history.token_offsets
        return offsets[-1] - offsets[start] + self._estimator.estimate_text(messages[start].reasoning)

    def _estimate_older_tokens(self, text: str) -> int:
        """Include the acknowledgement that separates `text` from a user message."""
        messages = self._history.messages
        start = self._history.num_compacted
        overhead = self._estimator.message_overhead
        if start < len(messages) and messages[start].role == "user":
            overhead += overhead + 3
        return self._estimator.estimate_text(text) + overhead if text else 0

    def _allocate_tokens(self, fills_budget: bool, reserved_share: float, margin: int) -> Allocation:
        policy = self._policy
        offsets = self._history.token_offsets
        pinned_tokens = self._estimator.estimate_text(sections.format_pinned(self._history.state))
        available_tokens = self._budget - self._fixed_tokens - pinned_tokens + self._estimator.message_overhead - margin
        available_tokens = max(0, available_tokens)
        recall_tokens = reserved_share * available_tokens or self._get_recall_budget(fills_budget, available_tokens)
        retained_tokens = available_tokens - recall_tokens
        step_tokens = offsets[-1] - offsets[self._last_step_index]
        if not fills_budget:
            retained_tokens = min(retained_tokens, policy.retained_share * available_tokens)
        older_tokens = policy.older_share * available_tokens
        surplus_tokens = max(0, retained_tokens - (1 - policy.recall_share) * available_tokens)
        older_tokens += TIMELINE_SURPLUS_SHARE * surplus_tokens if older_tokens else 0
        tail_tokens = min(retained_tokens, available_tokens - recall_tokens - step_tokens) - older_tokens
        # The ledger may exceed its share, but a ledger that filled the budget would cause a compaction at every step.
        min_tokens = min(available_tokens, MIN_SHARED_TOKENS)
        max_tokens = max(MAX_REQUIRED_SHARE * available_tokens, min_tokens, older_tokens)
        extended_tokens = (MAX_LEDGER_SHARE if fills_budget else policy.retained_share) * available_tokens
        change_tokens = max_tokens if fills_budget else max(available_tokens / 2, min_tokens)
        limits = TimelineLimits(older_tokens, extended_tokens, change_tokens, max_tokens)
        return Allocation(available_tokens, recall_tokens, tail_tokens, limits)

    def _get_recall_budget(self, fills_budget: bool, available_tokens: float) -> float:
        """Return the tokens of recall for the latest request. An import may use the policy's whole share."""
        index = self._get_active_request_index()
        if index is None or not self._ends_with_request:
            return 0 if index == 0 else self._renderer.get_turn_recall_limit(available_tokens)
        num_tokens: float = self._renderer.get_recall_limit(index, available_tokens)
        if fills_budget:
            text = split_notices(self._history.messages, index).own_text
            share = 1 if QUESTION_MARK.search(text) else KEYWORD_RECALL_SHARE * len(extract_keyword_stems(text))
            num_tokens = max(num_tokens, min(share, self._policy.recall_share) * available_tokens)
        return min(num_tokens, self._max_recall_tokens)

    def _get_active_request_index(self) -> int | None:
        """Return the index of the request that the model is working on, or None if the model has answered it."""
        last_message = self._history.messages[self._end - 1]
        is_answered = last_message.role == "assistant" and not last_message.tool_calls
        return None if is_answered else self._renderer.request_index

    def _build_digest(self, fills_budget: bool, reserved_share: float, margin: int) -> CompactedHistory:
        """A deficit shrinks recall and the tail first, then the timeline and the newest results, then the ledger."""
        history = self._history
        offsets = history.token_offsets
        while True:  # New chunks may pin rules, which leaves fewer tokens.
            allocation = self._allocate_tokens(fills_budget, reserved_share, margin)
            if (tail_start := self._find_tail_start(allocation)) <= history.num_compacted:
                break
            self._extend_chunks(tail_start)
        usable_tokens = allocation.available_tokens - (allocation.recall_tokens if reserved_share else 0)
        step = self._fit_last_step(allocation, usable_tokens)
        free_tokens = usable_tokens - (offsets[-1] - offsets[history.num_compacted] - step.saved_tokens)
        older_text = self._format_older_section(allocation, free_tokens)
        free_tokens -= self._estimate_older_tokens(older_text)
        request_index = self._get_active_request_index()
        recall_tokens = free_tokens - self._estimator.estimate_text(f"{RECALL_HEADING}\n\n{NEW_MESSAGE_HEADING}") - 8
        # The request of an import also gets the tokens that the timeline and the tail did not use.
        is_large = allocation.recall_tokens > self._renderer.get_turn_recall_limit(allocation.available_tokens)
        recall_tokens = min(
            recall_tokens, self._policy.most_recalled if fills_budget and is_large else allocation.recall_tokens
        )
        return CompactedHistory(
            history.num_compacted,
            sections.format_pinned(history.state, with_goal=margin < self._budget),
            older_text,
            0 if reserved_share else max(0, int(recall_tokens)),
            dict.fromkeys(self._find_stale_notices(), "") | step.texts,
            ANCHOR_VERSION,
            step.arguments,
            self._end if request_index is None else request_index,
            int(allocation.available_tokens),
        )

    def _find_tail_start(self, allocation: Allocation) -> int:
        """Return the first message that stays verbatim."""
        messages = self._history.messages
        offsets = self._history.token_offsets
        step_index = self._last_step_index
        _, required_tokens = self._timeline.count_required_tokens(step_index, allocation.timeline_limits)
        max_tokens = allocation.available_tokens - (offsets[-1] - offsets[step_index])
        max_tokens -= required_tokens + self._estimate_older_tokens(sections.EARLIER_HEADING)
        # The tail gives up the tokens by which the ledger exceeds the timeline's share.
        limits = allocation.timeline_limits
        timeline_tokens = self._estimator.estimate_text(self._timeline.format_text(step_index, (), limits))
        tail_tokens = allocation.tail_tokens - max(0, timeline_tokens - limits.target_tokens)
        start = bisect_left(offsets, offsets[step_index] - min(tail_tokens, max_tokens), hi=step_index)
        while start < step_index and (is_result(messages, start) or is_aside(messages, start)):
            start += 1
        if self._ends_with_request:
            max_tokens = min(max_tokens, MAX_EXCHANGE_SHARE * allocation.available_tokens)
            reply_index = find_step_start(messages, skip_asides(messages, step_index - 1))
            for index in (reply_index, find_step_start(messages, reply_index - 1)):
                start = min(start, index) if offsets[step_index] - offsets[index] <= max_tokens else start
        return start

    def _fit_last_step(self, allocation: Allocation, usable_tokens: float) -> TruncatedStep:
        """Truncate the newest step if it would displace the ledger. If that is not enough, compact it too."""
        history = self._history
        start = history.num_compacted
        limits = allocation.timeline_limits
        tail_tokens = history.token_offsets[-1] - history.token_offsets[start]
        change_tokens, required_tokens = self._timeline.count_required_tokens(start, limits)
        if start:
            usable_tokens -= self._estimate_older_tokens(sections.EARLIER_HEADING)
        if tail_tokens + required_tokens <= usable_tokens or start >= self._end:
            return NO_TRUNCATION
        older_tokens = self._estimator.estimate_text(self._format_older_section(allocation, usable_tokens))
        max_tokens = max(
            usable_tokens - older_tokens, min(MIN_RESULT_SHARE * usable_tokens, usable_tokens - change_tokens)
        )
        messages = history.messages[: self._end]
        step = truncate_step(messages, start, self._timeline.actions, self._estimator, tail_tokens - max_tokens)
        if tail_tokens - step.saved_tokens + change_tokens <= usable_tokens:
            return step
        if self._ends_with_result and not self._policy.ledger:  # Nothing would represent the compacted step.
            return step
        self._extend_chunks(self._end if self._ends_with_result else max(start, self._end - 1))
        return step if history.num_compacted == start else NO_TRUNCATION

    def _find_stale_notices(self) -> list[int]:
        """Return the indices of the tail's system messages that consist of notices that later ones replace."""
        messages = self._history.messages
        current_indices = {index for index, _ in self._timeline.notices}
        return [
            index
            for index in range(self._history.num_compacted, self._end)
            if current_indices and index not in current_indices and messages[index].role in SYSTEM_ROLES
            if not split_notices(messages, index).own_text
        ]

    def _extend_chunks(self, end: int) -> None:
        """Make the chunks cover `messages[:end]`, with stored ones where possible."""
        history = self._history
        history.load_chunks(end)
        while (start := history.num_compacted) < end:
            chunk = Chunk(start + 1, end, "")
            if self._policy.anchor or self._policy.chunks != "none":
                max_tokens = MAX_STRETCH_SHARE * self._budget
                chunk = self._create_chunk(
                    start, find_stretch_end(history.messages, history.token_offsets, start, end, max_tokens)
                )
            self.spent_tokens += chunk.spent_tokens
            history.add_chunk(chunk)

    def _create_chunk(self, start: int, end: int) -> Chunk:
        stretch = Stretch.from_range(self._history.messages, start, end)
        chunk = self._policy.chunk(stretch, self._history.chunks[-1] if self._history.chunks else None)
        if not isinstance(chunk, Chunk) or (chunk.first, chunk.last) != (stretch.first, stretch.last):
            raise ConfigError(
                f"{type(self._policy).__name__}.chunk must return `stretch.chunk(text)`, not {chunk!r:.80}"
            )
        return chunk

    def _format_older_section(self, allocation: Allocation, max_tokens: float) -> str:
        """Format the possible rules and the timeline within `max_tokens`."""
        history = self._history
        estimator = self._estimator
        end = history.num_compacted
        max_tokens -= self._estimate_older_tokens(sections.EARLIER_HEADING) + 1
        limits = allocation.timeline_limits
        limits = limits._replace(max_tokens=min(limits.max_tokens, max_tokens))
        optional_tokens = max_tokens - self._timeline.count_required_tokens(end, limits)[1]
        summary = ""
        if self._policy.chunks == "rolling" and end and (num_tokens := min(limits.target_tokens, optional_tokens)) > 50:
            summary = estimator.truncate_text(history.chunks[-1].text, int(num_tokens))
        used_tokens = estimator.estimate_text(summary)
        rule_budget = min(
            self._get_rule_budget(allocation.available_tokens), optional_tokens - used_tokens - TITLE_TOKENS
        )
        used_tokens += estimator.estimate_text(sections.format_unpinned(history.state, estimator, rule_budget))
        limits = limits._replace(
            target_tokens=max(limits.target_tokens - used_tokens, limits.target_tokens / 2),
            max_tokens=min(limits.max_tokens, max_tokens - used_tokens),
        )
        timeline = self._timeline.format_text(end, history.chunks if self._policy.chunks == "append" else (), limits)
        parts = [summary, sections.format_unpinned(history.state, estimator, rule_budget, timeline), timeline]
        return "\n".join(filter(None, (sections.EARLIER_HEADING, *parts))) if any(parts) else ""

    def _get_rule_budget(self, available_tokens: float) -> float:
        if not self._policy.anchor:
            return 0
        state = self._history.state
        num_tokens = self._policy.possible_rules_share * available_tokens
        # A conversation with many pinned rules is likely to have more undetected ones.
        num_tokens += self._estimator.estimate_text(sections.format_pinned(state, with_goal=False))
        likely_rule_tokens = sections.count_likely_rule_tokens(state, self._estimator)
        return min(num_tokens + min(likely_rule_tokens, LIKELY_RULES_SHARE * available_tokens), available_tokens / 2)
