"""The timeline: the user's messages, the ledger, notices and chunks, selected by priority and listed in order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from kvcompact.memory import sections
from kvcompact.memory.chunks import Chunk, format_numbered_line, split_numbered_lines
from kvcompact.memory.harness import find_current_notices, is_request, split_notices
from kvcompact.memory.ledger import Action, extract_actions
from kvcompact.memory.policies import Policy
from kvcompact.memory.quoting import Quote, format_date_heading, format_quote, format_speaker, get_message_date
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.memory.truncation import MIN_TRUNCATED_TOKENS, format_marker_suffix
from kvcompact.memory.turns import find_last_request_index
from kvcompact.messages import Message

# A pass over entries stops after skipping more than this many that exceed its limit.
MAX_OVERSIZED_ENTRIES = 8
# The entries that follow the required ones get at least this fraction of `TimelineLimits.target_tokens`.
MIN_OPTIONAL_SHARE = 0.5
# Below this many tokens, state-changing calls leave no tokens for the request.
MIN_SHARED_TOKENS = 300


class TimelineLimits(NamedTuple):
    target_tokens: float
    extended_tokens: float  # For the ledger, and for the user's messages if all of them fit.
    change_tokens: float  # For the state-changing calls in their shortest form.
    max_tokens: float


class Entry(NamedTuple):
    """One line or block. It replaces a selected entry with the same `position`."""

    position: tuple[int, float]  # A message number, and the order within that message.
    text: str
    # If set, `text` is a call's identifier, and the calls with equal tool, status and side of the request share a line.
    group: tuple[str, str, bool] | None = None


class _Selection:
    """A set of entries and its token count, in which a date heading or a group's line counts once."""

    def __init__(self, messages: Sequence[Message], estimator: TokenEstimator) -> None:
        self._messages = messages
        self._estimator = estimator
        self._reference_counts: Counter[tuple[object, str]] = Counter()
        self.entries: dict[tuple[int, float], Entry] = {}
        self.num_tokens = 0

    def add_entries(self, entries: Iterable[Entry], max_tokens: float, max_skipped: int = 0) -> bool:
        """Add `entries` while the total is within `max_tokens`. Return whether all were added."""
        num_skipped = 0
        for entry in entries:
            previous_tokens = self.num_tokens
            replaced_entry = self._set_entry(entry.position, entry)
            if self.num_tokens > max(max_tokens, previous_tokens):
                self._set_entry(entry.position, replaced_entry)
                if (num_skipped := num_skipped + 1) > max_skipped:
                    break
        return not num_skipped

    def add_all_or_none(self, entries: Iterable[Entry], max_tokens: float) -> None:
        previous_state = dict(self.entries), self._reference_counts.copy(), self.num_tokens
        if not self.add_entries(entries, max_tokens):
            self.entries, self._reference_counts, self.num_tokens = previous_state

    def format_entries(self) -> str:
        entries = sorted(self.entries.values())
        groups: dict[object, list[Entry]] = {}
        for entry in entries:
            groups.setdefault(entry.group, []).append(entry)
        lines = []
        previous_day = None
        for entry in entries:
            if entry.group and entry is not groups[entry.group][-1]:
                continue
            if (day := get_message_date(self._messages[entry.position[0] - 1])) and day != previous_day:
                lines.append(format_date_heading(day))
                previous_day = day
            lines.append(_format_group(groups[entry.group]) if entry.group else entry.text)
        return "\n".join(lines)

    def _set_entry(self, position: tuple[int, float], entry: Entry | None) -> Entry | None:
        """Put `entry`, or nothing, at `position`, and return the entry that was there."""
        if replaced_entry := self.entries.pop(position, None):
            self._update_token_count(replaced_entry, -1)
        if entry:
            self.entries[position] = entry
            self._update_token_count(entry, 1)
        return replaced_entry

    def _update_token_count(self, entry: Entry, increment: int) -> None:
        parts = [(entry.group or entry.position, entry.text)]
        if entry.group:
            parts.append((entry.group, f"[10-10] {entry.group[0]}() -> {entry.group[1]}"))
        if day := get_message_date(self._messages[entry.position[0] - 1]):
            parts.append(((0, 0), format_date_heading(day)))
        for part in parts:
            self._reference_counts[part] += increment
            if self._reference_counts[part] == max(increment, 0):
                self.num_tokens += increment * (self._estimator.estimate_text(part[1]) + 1)


class Timeline:
    """Formats the compacted part of `messages`."""

    def __init__(self, messages: Sequence[Message], policy: Policy, estimator: TokenEstimator) -> None:
        self._messages = messages
        self._policy = policy
        self._estimator = estimator
        self._request_index = find_last_request_index(messages)

    @cached_property
    def actions(self) -> list[Action]:
        return extract_actions(self._messages) if self._policy.ledger else []

    @cached_property
    def notices(self) -> list[tuple[int, str]]:
        return find_current_notices(self._messages) if self._policy.anchor else []

    def count_required_tokens(self, end: int, limits: TimelineLimits) -> tuple[int, int]:
        """Return the tokens of the state-changing calls in `messages[:end]`, without and with the latest request."""
        selection, _ = self._select_required(end, limits)
        request = selection.entries.get(((self._request_index or 0) + 1, 0))
        request_tokens = self._estimator.estimate_text(request.text) + 1 if request and not request.group else 0
        return selection.num_tokens - request_tokens, selection.num_tokens

    def format_text(self, end: int, chunks: Sequence[Chunk], limits: TimelineLimits) -> str:
        """Return the timeline of `messages[:end]`, which `chunks` cover."""
        selection, num_omitted = self._select_required(end, limits)
        optional_tokens = max(limits.target_tokens - selection.num_tokens, MIN_OPTIONAL_SHARE * limits.target_tokens)
        target_tokens = min(selection.num_tokens + optional_tokens, limits.max_tokens)
        extended_tokens = min(max(target_tokens, limits.extended_tokens), limits.max_tokens)
        required_positions = {position for position, entry in selection.entries.items() if not entry.group}

        def add_entries(entries: Iterable[Entry], share: float = 1, max_skipped: int = 0) -> None:
            """Add `entries` within `share` of the remaining tokens."""
            max_tokens = selection.num_tokens + share * (target_tokens - selection.num_tokens)
            selection.add_entries(entries, max_tokens, max_skipped)

        def iter_user_quotes(max_tokens: float) -> Iterator[Entry]:
            quotes = self._iter_user_quotes(end, max_tokens)
            return (entry for entry in quotes if entry.position not in required_positions)

        def iter_absent(entries: Iterable[Entry]) -> Iterator[Entry]:
            return (entry for entry in entries if entry.position not in selection.entries)

        add_entries(self._iter_notices(end, optional_tokens / 3), 0.5, MAX_OVERSIZED_ENTRIES)
        if self._policy.ledger:
            actions = sorted(self._get_actions(end), key=lambda pair: not pair[1].changes_state)
            changes = [pair for pair in actions if pair[1].has_changed_state]
            add_entries(self._iter_chunk_blocks(chunks, optional_tokens / 2), 0.5)
            add_entries(iter_user_quotes(optional_tokens / 2), 0.6 if actions else 0.8, MAX_OVERSIZED_ENTRIES)
            if not num_omitted:
                selection.add_all_or_none(_iter_ledger_lines(changes), extended_tokens)
                selection.add_entries(iter_absent(self._iter_grouped_calls(actions)), extended_tokens)
                selection.add_all_or_none(iter_user_quotes(float("inf")), extended_tokens)
                selection.add_entries(_iter_ledger_lines(chain(changes, actions)), extended_tokens)
                add_entries(iter_absent(iter_user_quotes(optional_tokens / 2)), 1, MAX_OVERSIZED_ENTRIES)
        if not num_omitted:
            add_entries(iter_absent(self._iter_chunk_blocks(chunks, target_tokens - selection.num_tokens)))
            add_entries(iter_absent(self._iter_excerpts(chunks)), 1, MAX_OVERSIZED_ENTRIES)
            add_entries(self._iter_replies(chunks) if self._policy.ledger else ())
        omission = f"({num_omitted:,} earlier calls are left out.)\n" if num_omitted and selection.entries else ""
        return omission + selection.format_entries()

    def _select_required(self, end: int, limits: TimelineLimits) -> tuple[_Selection, int]:
        """Select the state-changing calls and then the latest request. Also return the number of omitted calls."""
        selection = _Selection(self._messages, self._estimator)
        index = self._request_index if self._request_index is not None and self._request_index < end else None
        request_tokens = 0 if index is None else self._estimator.estimate_text(self._messages[index].text) + 16
        reserved_tokens = min(request_tokens, max(0, limits.max_tokens - MIN_SHARED_TOKENS), limits.max_tokens / 2)
        changes = [pair for pair in self._get_actions(end) if pair[1].has_changed_state]
        max_change_tokens = min(limits.change_tokens, limits.max_tokens - reserved_tokens)
        selection.add_entries(self._iter_grouped_calls(changes), max_change_tokens)
        num_omitted = len(changes) - len(selection.entries)
        if index is not None:
            for overhead in (0, 16, 48):
                entry = self._quote_request(index, limits.max_tokens - selection.num_tokens - overhead)
                if selection.add_entries([entry], limits.max_tokens):
                    break
        return selection, num_omitted

    def _get_actions(self, end: int) -> list[tuple[tuple[int, float], Action]]:
        """Return the actions in `messages[:end]` with their positions, newest first."""
        return [
            ((action.number, index + 1 if action.result is None else 0), action)
            for index, action in reversed(list(enumerate(self.actions)))
            if action.number <= end
        ]

    def _iter_grouped_calls(self, actions: Iterable[tuple[tuple[int, float], Action]]) -> Iterator[Entry]:
        for position, action in actions:
            follows_request = action.number > (self._request_index or 0)
            yield Entry(position, action.identifier, (action.name, action.status, follows_request))

    def _truncate_text(self, index: int, text: str, max_tokens: float) -> str:
        if max_tokens < len(text.encode()):
            limit = max(int(max_tokens), MIN_TRUNCATED_TOKENS)
            text = self._estimator.truncate_text(text, limit, format_marker_suffix(index))
        return text

    def _quote_message(self, index: int, text: str, max_tokens: float = float("inf"), order: float = 0) -> Entry:
        quote = Quote(self._messages[index], self._truncate_text(index, text, max_tokens))
        return Entry((index + 1, order), format_numbered_line(index + 1, format_quote(quote)))

    def _quote_request(self, index: int, max_tokens: float) -> Entry:
        """Several lines go into a code block, so that code in the request keeps its exact form."""
        text = self._truncate_text(index, split_notices(self._messages, index).own_text, max_tokens)
        if len(text.splitlines()) <= 1:
            return self._quote_message(index, text)
        block = f"{format_speaker(self._messages[index])}:\n{sections.format_code_block(text)}"
        return Entry((index + 1, 0), format_numbered_line(index + 1, block))

    def _iter_user_quotes(self, end: int, max_tokens: float) -> Iterator[Entry]:
        """Yield the first request, which usually states the task, and then the others from the newest."""
        messages = self._messages
        first_index = next((index for index in range(end) if is_request(messages, index)), end)
        for index in chain(range(first_index, end)[:1], range(end - 1, first_index, -1)):
            if is_request(messages, index):
                yield self._quote_message(index, split_notices(messages, index).own_text, max_tokens)

    def _iter_notices(self, end: int, max_tokens: float) -> Iterator[Entry]:
        for rank, (index, text) in enumerate(self.notices):
            if index < end:
                yield self._quote_message(index, text, max_tokens, -1 - rank)

    def _iter_chunk_blocks(self, chunks: Sequence[Chunk], max_tokens: float) -> Iterator[Entry]:
        """Yield the chunk text that belongs to no single message, such as a model's notes or a plug-in's text."""
        for chunk in reversed(chunks):
            if text := split_numbered_lines(chunk)[0]:
                block = sections.format_chunk_within(Chunk(chunk.first, chunk.last, text), self._estimator, max_tokens)
                if block:
                    yield Entry((chunk.last, float("inf")), block)

    def _iter_excerpts(self, chunks: Sequence[Chunk]) -> Iterator[Entry]:
        for chunk in reversed(chunks):
            for number, line in reversed(split_numbered_lines(chunk)[1]):
                yield Entry((number, 0), line)

    def _iter_replies(self, chunks: Sequence[Chunk]) -> Iterator[Entry]:
        """Yield the full assistant messages that extractive chunks cover, newest first."""
        for chunk in reversed(chunks):
            if not split_numbered_lines(chunk)[0]:
                for index in reversed(range(chunk.first - 1, chunk.last)):
                    if (message := self._messages[index]).role == "assistant" and message.text.strip():
                        yield self._quote_message(index, message.text)


def _iter_ledger_lines(actions: Iterable[tuple[tuple[int, float], Action]]) -> Iterator[Entry]:
    return (Entry(position, format_numbered_line(action.number, action.line)) for position, action in actions)


def _format_group(entries: Sequence[Entry]) -> str:
    assert entries[0].group
    name, status, _ = entries[0].group
    numbers = "-".join(dict.fromkeys(str(entry.position[0]) for entry in (entries[0], entries[-1])))
    return f"[{numbers}] {name}({'; '.join(dict.fromkeys(entry.text for entry in entries))}) -> {status}"
