"""The chunkers that call a model. Notes are validated against the source; the extractive chunker is the fallback."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

from kvcompact.memory.chunks import ANCHOR_VERSION, Chunk, Stretch, build_extractive_chunk, extract_excerpts
from kvcompact.memory.pinned_state import StateUpdate
from kvcompact.memory.quoting import Quote, format_full_transcript, format_transcript
from kvcompact.memory.rules import LIKELY
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.messages import SYSTEM_ROLES, Json
from kvcompact.text.entities import find_entity_spans
from kvcompact.text.layout import parse_layout
from kvcompact.text.words import extract_keyword_stems, quote_continuation_lines, truncate_to_line

MAX_ATTEMPTS = 2
MIN_REPLY_TOKENS = 160
MAX_NOTE_CHARACTERS = 200
# The minimum fraction of a note's keywords that must occur in its source.
MIN_SUPPORTED_SHARE = 0.7
_LINE_SCHEMA = {"type": "string", "maxLength": MAX_NOTE_CHARACTERS}
NOTES_SCHEMA = {
    "type": "object",
    "properties": {
        "notes": {"type": "array", "items": _LINE_SCHEMA, "minItems": 1, "maxItems": 5},
        "goal": _LINE_SCHEMA,
        "rules": {"type": "array", "items": _LINE_SCHEMA, "maxItems": 2},
    },
    "required": ["notes", "goal", "rules"],
    "additionalProperties": False,
}
NOTES_PROMPT = (
    "{transcript}\n\nTake notes on the conversation above, in its own language, as JSON. `notes`: short sentences on "
    "who did or said what, and when. `goal`: the task that the user begins here, if any. `rules`: instructions of the "
    "user that keep applying, word for word. Leave empty what the conversation does not have."
)
SUMMARY_PROMPT = (
    "Summary so far:\n{summary}\n\nNew messages:\n{transcript}\n\nRewrite the summary so that it also covers the new "
    "messages, in at most {words} words. Keep the user's goal and rules, names, dates and numbers."
)

logger = logging.getLogger(__name__)


class Written(NamedTuple):
    text: str
    tokens: int  # Input plus output tokens.
    cut_off: bool = False  # Whether the reply reached its token limit.


Summariser = Callable[[list[Json], Json | None, int], Written]
"""Generates a reply from the messages, an optional JSON schema, and the maximum number of output tokens."""


@dataclass(frozen=True)
class ModelChunker:
    """A summariser call uses at most `budget` tokens including its reply, unless `budget` is very small."""

    summariser: Summariser
    estimator: TokenEstimator
    budget: int

    def build_notes_chunk(self, stretch: Stretch) -> Chunk:
        source = self._truncate_source(_format_masked_transcript(stretch), self.budget // 2)

        def parse_reply(reply: str) -> tuple[list[str], list[StateUpdate]] | None:
            record = json.loads(reply)
            notes = [_truncate_note(note) for note in dict.fromkeys(record["notes"]) if _is_supported(note, source)]
            return (notes, list(_iter_proposed_updates(record, stretch))) if notes else None

        prompt = NOTES_PROMPT.format(transcript=source)
        result, spent_tokens = self._call_summariser(prompt, NOTES_SCHEMA, min(self.budget // 3, 500), parse_reply)
        if not result:
            return replace(build_extractive_chunk(stretch), spent_tokens=spent_tokens)
        notes, proposals = result
        # Statements with an entity are also quoted verbatim, because a note may paraphrase them.
        text = "\n".join(filter(None, (*(f"note: {note}" for note in notes), extract_excerpts(stretch, 0))))
        updates = [*proposals, *stretch.state_updates]
        return Chunk(stretch.first, stretch.last, text, updates, spent_tokens, "model", ANCHOR_VERSION)

    def build_rolling_summary(self, stretch: Stretch, previous: Chunk | None) -> Chunk:
        """Rewrite the summary in `previous` to cover `stretch` too. This is the `summary` baseline."""
        max_tokens = self.budget // 4
        prompt = SUMMARY_PROMPT.format(
            summary=previous.text if previous else "(none)",
            transcript=self._truncate_source(format_full_transcript(stretch.messages), self.budget // 2 - 60),
            words=max_tokens // 2,
        )
        summary, spent_tokens = self._call_summariser(prompt, None, max_tokens, quote_continuation_lines)
        if summary:
            return Chunk(stretch.first, stretch.last, summary, (), spent_tokens, "model")
        text = f"{previous.text if previous else ''}\n{build_extractive_chunk(stretch).text}".strip()
        return Chunk(stretch.first, stretch.last, self.estimator.truncate_text(text, max_tokens), (), spent_tokens)

    def _truncate_source(self, transcript: str, max_tokens: int) -> str:
        return self.estimator.truncate_text(transcript, max(max_tokens, 50))

    def _call_summariser[T](
        self, prompt: str, schema: Json | None, max_tokens: int, parse_reply: Callable[[str], T | None]
    ) -> tuple[T | None, int]:
        """Return the first truthy result of `parse_reply` in `MAX_ATTEMPTS` calls, or None, and the tokens spent."""
        max_tokens = max(max_tokens, MIN_REPLY_TOKENS)
        spent_tokens = 0
        for _ in range(MAX_ATTEMPTS):
            try:
                reply = self.summariser([{"role": "user", "content": prompt}], schema, max_tokens)
                spent_tokens += reply.tokens
                text = re.sub(r"(?s)\A\s*<think>.*?(?:</think>|\Z)", "", reply.text)
                if reply.cut_off:  # The complete sentences of a truncated reply are usable.
                    text = text[: text.rfind(". ") + 1]
                text.encode()  # This raises for an unpaired surrogate.
                if result := parse_reply(text):
                    return result, spent_tokens
            except Exception as error:  # No summariser failure may fail the request.
                logger.warning("the summariser returned no usable reply (%s)", type(error).__name__)
            prompt += "\nBe brief."
        return None, spent_tokens


def _format_masked_transcript(stretch: Stretch) -> str:
    """Format `stretch` without its notices, and with a line of the ledger in place of each tool call and result."""
    texts = sorted([*stretch.own_texts.items(), *stretch.ledger_lines], key=itemgetter(0))
    return format_transcript(Quote(stretch.messages[number - stretch.first], text) for number, text in texts if text)


def _truncate_note(note: str) -> str:
    return truncate_to_line(note, MAX_NOTE_CHARACTERS)


def _is_supported(note: str, source: str) -> bool:
    """Return whether `source` contains every entity of `note`, and `MIN_SUPPORTED_SHARE` of its keywords."""
    stems = extract_keyword_stems(note)
    return (
        bool(stems)
        and all(note[start:end] in source for start, end in find_entity_spans(note))
        and len(stems & extract_keyword_stems(source)) >= MIN_SUPPORTED_SHARE * len(stems)
        and bool(note.encode())  # This raises for an unpaired surrogate, which a JSON escape can produce.
    )


def _iter_proposed_updates(record: Json, stretch: Stretch) -> Iterator[StateUpdate]:
    """Yield the goal and rules in the summariser's `record` that instructions support. A rule must be verbatim."""
    instructions = {
        number: "\n".join(parse_layout(text).lines)
        for number, text in stretch.own_texts.items()
        if stretch.messages[number - stretch.first].role in ("user", *SYSTEM_ROLES)
    }
    if _is_supported(record["goal"], "\n".join(instructions.values())):
        yield StateUpdate("suggests", "goal", _truncate_note(record["goal"]), stretch.last)
    for text in map(_truncate_note, record["rules"]):
        numbers = [number for number, instruction in instructions.items() if text in instruction]
        if numbers and len(extract_keyword_stems(text)) > 1:
            yield StateUpdate("adds", "rule", text, numbers[0], LIKELY)
