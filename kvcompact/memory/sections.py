"""Format the prompt sections that replace compacted messages."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from kvcompact.memory.chunks import Chunk
from kvcompact.memory.pinned_state import PinnedState, StateEntry
from kvcompact.memory.rules import CERTAIN, HIGH_CONFIDENCE
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.text.priority_spans import POSSIBLE_GOAL_TITLE, POSSIBLE_RULES_TITLE
from kvcompact.text.words import quote_continuation_lines

PINNED_HEADING = "# Pinned from this conversation"
RULES_TITLE = "Rules, word for word. Later ones take precedence:"
EARLIER_HEADING = "# Earlier in this conversation"


def get_pinned_rules(state: PinnedState) -> list[StateEntry]:
    return [rule for rule in state.get_entries("rule") if rule.confidence >= CERTAIN]


def format_pinned(state: PinnedState, with_goal: bool = True) -> str:
    goals = [goal for goal in state.get_entries("goal") if with_goal and goal.confidence >= CERTAIN]
    lines = [f"Goal, as of message {goal.message_number}: {goal.text}" for goal in goals]
    lines += _format_list(RULES_TITLE, get_pinned_rules(state))
    return "\n".join([PINNED_HEADING, *lines]) if lines else ""


def format_unpinned(state: PinnedState, estimator: TokenEstimator, max_tokens: float, timeline: str = "") -> str:
    """Quote the summariser's goal, and the unpinned rules with the highest confidence, within `max_tokens`.

    An unlikely rule that the text of `timeline` contains is not repeated.
    """
    goals = [goal for goal in state.get_entries("goal") if goal.confidence < CERTAIN]
    rules = [rule for rule in state.get_entries("rule") if rule.confidence < CERTAIN]
    rules.sort(key=lambda rule: (-rule.confidence, -rule.message_number))
    entries = _select_entries([*goals, *rules], estimator, max_tokens)
    lines = _format_list(POSSIBLE_GOAL_TITLE, [entry for entry in entries if entry in goals])
    rules = [entry for entry in entries if entry not in goals]
    rules = [rule for rule in rules if rule.confidence >= HIGH_CONFIDENCE or rule.text not in timeline]
    return "\n".join(lines + _format_list(POSSIBLE_RULES_TITLE, rules))


def count_likely_rule_tokens(state: PinnedState, estimator: TokenEstimator) -> int:
    """Return the token count of the quotes that have the form of a rule or a revocation, but are not pinned."""
    rules = (rule for rule in state.get_entries("rule") if HIGH_CONFIDENCE <= rule.confidence < CERTAIN)
    return sum(estimator.estimate_text(format_entry(rule)) + 1 for rule in rules)


def format_chunk(chunk: Chunk) -> str:
    label = f"message {chunk.first}" if chunk.first == chunk.last else f"messages {chunk.first}-{chunk.last}"
    return f"[{label}]\n{chunk.text}"


def format_chunk_within(chunk: Chunk, estimator: TokenEstimator, max_tokens: float) -> str:
    """Format the lines of `chunk` that fit in `max_tokens`, or return an empty string if none does."""
    heading_tokens = estimator.estimate_text(format_chunk(replace(chunk, text=""))) + 1
    text = _drop_longest_lines(chunk.text, estimator, max_tokens - heading_tokens)
    return format_chunk(replace(chunk, text=text)) if text else ""


def format_code_block(text: str) -> str:
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _drop_longest_lines(text: str, estimator: TokenEstimator, max_tokens: float) -> str:
    """Reduce `text` to `max_tokens`, so that one large chunk, such as a table's, does not evict all others."""
    if estimator.estimate_text(text) <= max_tokens:
        return text
    lines = text.split("\n")
    retained_indices = set()
    remaining_tokens = max_tokens
    for index, line in sorted(enumerate(lines), key=lambda pair: len(pair[1])):
        if (remaining_tokens := remaining_tokens - estimator.estimate_text(line) - 2) < 0:
            break
        retained_indices.add(index)
    masked_lines = (line if index in retained_indices else "…" for index, line in enumerate(lines))
    return "\n".join(line for line, _ in groupby(masked_lines)) if retained_indices else ""


def format_entry(entry: StateEntry) -> str:
    marker = f"[superseded by message {entry.superseded_by}] " if entry.superseded_by else ""
    return f"- {marker}{quote_continuation_lines(entry.text)}"


def _format_list(title: str, entries: Sequence[StateEntry]) -> list[str]:
    return [title, *map(format_entry, entries)] if entries else []


def _select_entries(entries: Iterable[StateEntry], estimator: TokenEstimator, max_tokens: float) -> list[StateEntry]:
    """Return the longest prefix of `entries` that fits in `max_tokens`, sorted by message number."""
    selected_entries = []
    remaining_tokens = max_tokens
    for entry in entries:
        if (remaining_tokens := remaining_tokens - estimator.estimate_text(format_entry(entry)) - 1) < 0:
            break
        selected_entries.append(entry)
    return sorted(selected_entries, key=lambda entry: entry.message_number)
