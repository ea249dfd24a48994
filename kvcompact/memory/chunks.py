"""`Stretch`, a range of messages; `Chunk`, its immutable compacted form; and the extractive chunker."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from kvcompact.memory.harness import NUM_PRECEDING_MESSAGES, split_notices
from kvcompact.memory.ledger import extract_actions
from kvcompact.memory.pinned_state import StateUpdate
from kvcompact.memory.quoting import Quote, format_quote
from kvcompact.memory.rules import LIKELY
from kvcompact.memory.state_extraction import extract_state_updates
from kvcompact.messages import Json, Message
from kvcompact.text.entities import extract_entity_context, find_entity_spans, split_statements
from kvcompact.text.words import extract_keyword_stems

# The extractive chunker adds informative statements until the chunk has this fraction of the stretch's characters.
EXCERPT_SHARE = 0.08
# Increment this when stored state updates must be recomputed. Records without the field have version 1.
ANCHOR_VERSION = 3
_LINE_NUMBER = re.compile(r"^(?=\[(\d{1,7})\] )", re.MULTILINE)


@dataclass(frozen=True)
class Chunk:
    """The compacted form of messages `first` to `last`, numbered from 1 after the leading system messages."""

    first: int
    last: int
    text: str
    state_updates: Sequence[StateUpdate] = ()
    spent_tokens: int = 0  # Input and output tokens of the summariser.
    chunker_name: str = "extractive"
    anchor_version: int = 1

    def to_record(self) -> Json:
        """Return the chunk in the log's format."""
        return {
            "first": self.first,
            "last": self.last,
            "text": self.text,
            "changes": self.state_updates,
            "spent": self.spent_tokens,
            "maker": self.chunker_name,
            "anchor_version": self.anchor_version,
        }

    @classmethod
    def from_record(cls, record: Json) -> "Chunk":
        return cls(
            record["first"],
            record["last"],
            record["text"],
            [StateUpdate(*values) for values in record["changes"]],
            record["spent"],
            record["maker"],
            record.get("anchor_version", 1),
        )


@dataclass(frozen=True)
class Stretch:
    """Consecutive messages, of which the first has the number `first`."""

    first: int
    messages: Sequence[Message]
    preceding_messages: Sequence[Message] = ()

    @classmethod
    def from_range(cls, messages: Sequence[Message], start: int, end: int) -> "Stretch":
        """Return the stretch for `messages[start:end]`, where `messages` is the full conversation."""
        return cls(start + 1, messages[start:end], messages[max(0, start - NUM_PRECEDING_MESSAGES) : start])

    @property
    def last(self) -> int:
        return self.first + len(self.messages) - 1

    @property
    def own_texts(self) -> dict[int, str]:
        """The text of each message by its number, without tool output and notices."""
        messages = [*self.preceding_messages, *self.messages]
        indices = range(len(self.preceding_messages), len(messages))
        return {number: split_notices(messages, index).own_text for number, index in enumerate(indices, self.first)}

    @property
    def ledger_lines(self) -> list[tuple[int, str]]:
        """The message number and the line of each tool call."""
        actions = extract_actions([*self.preceding_messages, *self.messages], self.first - len(self.preceding_messages))
        return [(action.number, action.line) for action in actions if action.number >= self.first]

    @property
    def state_updates(self) -> list[StateUpdate]:
        updates: list[StateUpdate] = []
        for index, (number, text) in enumerate(self.own_texts.items()):
            next_messages = self.messages[index + 1 : index + 2]
            reply = next_messages[0].text if next_messages and next_messages[0].role == "assistant" else ""
            updates += extract_state_updates(self.messages[index].role, text, number, reply)
        return updates

    def chunk(self, text: str) -> Chunk:
        """Return the chunk that replaces these messages with `text` and carries their state updates."""
        return Chunk(self.first, self.last, text, self.state_updates, anchor_version=ANCHOR_VERSION)


def upgrade_chunk(chunk: Chunk, messages: Sequence[Message]) -> Chunk:
    """Recompute the state updates of a chunk with an older `anchor_version` from `messages`, the full conversation.

    A summariser's proposals cannot be recomputed, so they are kept. Their confidence is too low for pinning.
    """
    if chunk.anchor_version >= ANCHOR_VERSION or not chunk.state_updates:
        return chunk
    stretch = Stretch.from_range(messages, chunk.first - 1, chunk.last)
    proposals = [
        update
        for update in chunk.state_updates
        if chunk.chunker_name == "model"
        and (update.verb, update.kind) in (("adds", "rule"), ("suggests", "goal"))
        and update.confidence <= (LIKELY if update.kind == "rule" else 0)
    ]
    return replace(chunk, state_updates=[*proposals, *stretch.state_updates], anchor_version=ANCHOR_VERSION)


def format_numbered_line(number: int, text: str) -> str:
    return f"[{number}] {text}"


def split_numbered_lines(chunk: Chunk) -> tuple[str, list[tuple[int, str]]]:
    """Return the text of `chunk` before its first numbered line, and each numbered line with its message number."""
    prefix, *parts = _LINE_NUMBER.split(chunk.text)
    lines = [(int(number), line.rstrip("\n")) for number, line in zip(parts[::2], parts[1::2], strict=True)]
    if not all(chunk.first <= number <= chunk.last for number, _ in lines):  # A plug-in's text may have any form.
        return chunk.text, []
    return prefix.rstrip("\n"), lines


def build_extractive_chunk(stretch: Stretch) -> Chunk:
    return stretch.chunk(extract_excerpts(stretch, EXCERPT_SHARE))


def extract_excerpts(stretch: Stretch, share: float) -> str:
    """Quote every statement that has an entity, then the most informative others up to `share` of the characters.

    A tool call and its output become their line of the ledger.
    """
    speakers = frozenset(message.name for message in stretch.messages)
    indexed_statements = [
        (number, statement) for number, text in stretch.own_texts.items() for statement in split_statements(text)
    ]
    statements = [statement for _, statement in indexed_statements]
    excerpts: dict[int, str] = {}  # By index into `statements`.
    selected_statements = set()
    for index, statement in enumerate(statements):
        if statement not in selected_statements and (spans := find_entity_spans(statement, speakers)):
            excerpts[index] = extract_entity_context(statement, spans)
            selected_statements.add(statement)
    remaining_characters = share * sum(map(len, statements)) - sum(map(len, excerpts.values()))
    for index in _rank_statements(statements) if share else ():
        if remaining_characters <= 0 and excerpts:
            break
        if (statement := statements[index]) not in selected_statements:
            excerpts[index] = extract_entity_context(statement, [])
            selected_statements.add(statement)
            remaining_characters -= len(excerpts[index])
    excerpts_by_message: dict[int, list[str]] = {}
    for index in sorted(excerpts):
        excerpts_by_message.setdefault(indexed_statements[index][0], []).append(excerpts[index])
    lines = [
        (number, format_quote(Quote(stretch.messages[number - stretch.first], " ".join(texts))))
        for number, texts in excerpts_by_message.items()
    ]
    return "\n".join(format_numbered_line(*line) for line in sorted(lines + stretch.ledger_lines, key=itemgetter(0)))


def _rank_statements(statements: list[str]) -> list[int]:
    """Return the indices of `statements`, in descending density of words that the other statements lack."""
    stem_sets = [extract_keyword_stems(statement[:400]) for statement in statements]
    document_frequency = Counter(stem for stems in stem_sets for stem in stems)

    def score_statement(index: int) -> float:
        statement = statements[index]
        rarity = sum(min(len(stem), 8) / math.sqrt(document_frequency[stem]) for stem in stem_sets[index])
        return rarity / math.sqrt(min(len(statement), 400) + 40) / (2 if statement.endswith(("?", "!")) else 1)

    return sorted(range(len(statements)), key=score_statement, reverse=True)
