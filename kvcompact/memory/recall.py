"""Retrieve verbatim passages of earlier messages for a query."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np

from kvcompact.memory.embedding import Embedder, Vectors, embed_texts
from kvcompact.memory.history import ConversationHistory
from kvcompact.memory.passage_index import PASSAGE_CHARACTERS, Passage
from kvcompact.memory.quoting import (
    DateMode,
    Quote,
    format_date_heading,
    format_quote,
    format_transcript,
    get_full_text,
    get_message_date,
)
from kvcompact.memory.token_counting import TokenEstimator
from kvcompact.messages import Json
from kvcompact.text.words import extract_keyword_stems, split_sentences, split_text

RECALL_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "recall",
        "description": "Read earlier messages of this conversation that were shortened or left out.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "words to search for"},
                "message": {"type": "integer", "description": "the number of the message to read"},
            },
        },
    },
}
# The selection stops after skipping more than this many passages that exceed the remaining tokens.
MAX_OVERSIZED_PASSAGES = 12
# A search embeds this many characters per token to recall, within the bounds, however long the conversation is.
EMBEDDED_CHARACTERS_PER_TOKEN = 32
MIN_EMBEDDED_CHARACTERS = 8000
MAX_EMBEDDED_CHARACTERS = 32_000
# Restating a date takes about 20 tokens, so only this many of the highest-scoring messages get it.
NUM_RESTATED = 4
# The best match is repeated at the end if its score reaches the minimum and it needs at most this share of the tokens.
BEST_MATCH_TITLE = "Closest to the new message:"
MIN_BEST_MATCH_SCORE = 3.0
MAX_BEST_MATCH_SHARE = 0.3
# The candidates for the best match are the newest passages that reach this fraction of the top score.
CANDIDATE_SCORE_RATIO = 0.7
MAX_CANDIDATES = 32
_MESSAGE_REFERENCE = re.compile(r"\bmessages? #?(\d{1,7})\b", re.IGNORECASE)


@dataclass(frozen=True)
class RecallQuery:
    text: str
    referenced_numbers: tuple[int, ...] = ()  # The numbers of the messages that the query requests explicitly.
    message_number: int | None = None  # Set if the query is a message.

    @classmethod
    def from_message(cls, text: str, message_number: int) -> "RecallQuery":
        """Use only the start and the end of a long `text`, which usually contain its question."""
        edge_length = 2 * PASSAGE_CHARACTERS
        if len(text) > 2 * edge_length:
            text = f"{text[:edge_length]} {text[-edge_length:]}"
        return cls(text, tuple(map(int, _MESSAGE_REFERENCE.findall(text))), message_number)

    @classmethod
    def from_tool_arguments(cls, arguments: str) -> "RecallQuery":
        """Parse `arguments` as JSON for `RECALL_TOOL`. If that fails, use them as the query text."""
        with suppress(ValueError, TypeError, AttributeError, OverflowError):
            fields = json.loads(arguments)
            referenced_numbers = (int(fields["message"]),) if fields.get("message") else ()
            return cls(str(fields.get("query") or "")[: 4 * PASSAGE_CHARACTERS], referenced_numbers)
        return cls(arguments[:PASSAGE_CHARACTERS])


class PassageRetriever:
    def __init__(
        self,
        history: ConversationHistory,
        embedder: Embedder | None,
        estimator: TokenEstimator,
        query: RecallQuery,
        use_entities: bool,
    ) -> None:
        """With `use_entities`, passages that state facts score higher and relative dates are resolved."""
        self._history = history
        self._embedder = embedder
        self._estimator = estimator
        self._use_entities = use_entities
        self._date_mode: DateMode = "resolved" if use_entities else "unresolved"
        self._index = history.update_index(embedder)
        self._query = query
        self._cached_scores: dict[tuple[int, int], Vectors] = {}

    def retrieve_text(
        self, max_tokens: int, num_compacted: int, truncated_numbers: Collection[int], prompt_text: str
    ) -> str:
        """Format the highest-scoring passages that fit in `max_tokens` and are not in `prompt_text` already.

        The candidates are the first `num_compacted` messages and the messages in `truncated_numbers`. The result does
        not depend on the messages that follow both the candidates and the query.
        """
        last_number = max([num_compacted, *truncated_numbers])
        if not (num_passages := self._index.get_first_row(last_number + 1)):
            return ""
        end_number = max(last_number + 1, self._query.message_number or 0)
        scores = self._score_passages(end_number, max_tokens)[:num_passages].copy()
        for number in self._query.referenced_numbers:
            message_scores = scores[self._index.get_message_rows(number)]
            message_scores += 1000 - 0.001 * np.arange(len(message_scores))
        best_match = self._format_best_match(max_tokens)
        remaining_tokens = max_tokens - (self._estimator.estimate_text(best_match) + 1 if best_match else 0)
        selected_rows = []
        restated_numbers: set[int] = set()
        days: set[date | None] = {None}
        num_oversized = 0
        for row in map(int, np.argsort(-scores, kind="stable")):
            if scores[row] <= 0 or num_oversized > MAX_OVERSIZED_PASSAGES:
                break
            passage = self._index.passages[row]
            number = passage.message_number
            quote = self._quote_passage(passage, number in restated_numbers or len(restated_numbers) < NUM_RESTATED)
            is_candidate = number <= num_compacted or number in truncated_numbers
            if not is_candidate or quote.text.strip("…") in prompt_text:
                continue
            num_tokens = self._estimator.estimate_text(format_quote(quote, self._date_mode)) + 1
            if (day := get_message_date(quote.message)) not in days:
                num_tokens += self._estimator.estimate_text(format_date_heading(day)) + 1
            if num_tokens > remaining_tokens:
                num_oversized += 1
                continue
            remaining_tokens -= num_tokens
            selected_rows.append(row)
            prompt_text = f"{prompt_text}\n{quote.text}"
            days.add(day)
            if quote.restates_dates:
                restated_numbers.add(number)
        passages = self._merge_passages(selected_rows)
        quotes = (self._quote_passage(passage, passage.message_number in restated_numbers) for passage in passages)
        text = format_transcript(quotes, self._date_mode)
        return f"{text}\n{best_match}" if text and best_match else text

    def _score_passages(self, end_number: int, max_tokens: int) -> Vectors:
        """Return the scores of the passages before message `end_number`, for a recall of `max_tokens`."""
        num_passages = self._index.get_first_row(end_number)
        max_characters = max(EMBEDDED_CHARACTERS_PER_TOKEN * max_tokens, MIN_EMBEDDED_CHARACTERS)
        max_characters = min(max_characters, MAX_EMBEDDED_CHARACTERS) if self._embedder else 0
        if (key := (num_passages, max_characters)) not in self._cached_scores:
            self._cached_scores[key] = self._index.score_passages(
                self._query.text, num_passages, self._use_entities, self._compare_embeddings, max_characters
            )
        return self._cached_scores[key]

    def _compare_embeddings(self, query: str, passages: Sequence[Passage]) -> Vectors:
        """Return the similarity of each of `passages` to the first and the last passage of `query`."""
        assert self._embedder
        ranges = split_text(query, PASSAGE_CHARACTERS)
        query_vector = self._embedder([query[start:end] for start, end in sorted({ranges[0], ranges[-1]})]).sum(0)
        message_ids = [self._history.nodes[passage.message_number - 1].id for passage in passages]
        quotes = map(self._quote_passage, passages)
        texts = [f"{quote.message.name}: {quote.text}" if quote.message.name else quote.text for quote in quotes]
        vectors = embed_texts(self._embedder, self._history.log, message_ids, texts)
        return np.asarray(np.einsum("pd,d->p", vectors, query_vector))

    def _format_best_match(self, max_tokens: int) -> str:
        """Format the best match to go last. A model's recency bias would otherwise prefer a later, partial match."""
        query = self._query
        if query.referenced_numbers or not query.message_number or query.message_number == 1:
            return ""
        scores = self._score_passages(query.message_number, max_tokens)
        if scores.max() < MIN_BEST_MATCH_SCORE:
            return ""
        candidate_rows = np.flatnonzero(scores >= CANDIDATE_SCORE_RATIO * scores.max())[-MAX_CANDIDATES:]
        quotes = [self._quote_passage(self._index.passages[row]) for row in candidate_rows]
        sentences = [quote._replace(text=sentence) for quote in quotes for sentence in split_sentences(quote.text)]
        query_stems = extract_keyword_stems(query.text)

        def count_shared_stems(quote: Quote) -> int:
            return len(query_stems & extract_keyword_stems(quote.text))

        # A tie goes to the newest sentence, which may correct the others.
        best_quote = max(reversed(sentences), key=count_shared_stems, default=None)
        if not best_quote or 2 * count_shared_stems(best_quote) < len(query_stems):
            best_quote = self._quote_passage(self._index.passages[int(scores.argmax())])
        text = f"{BEST_MATCH_TITLE}\n{format_transcript([best_quote], self._date_mode)}"
        return text if self._estimator.estimate_text(text) <= MAX_BEST_MATCH_SHARE * max_tokens else ""

    def _quote_passage(self, passage: Passage, restates_dates: bool = True) -> Quote:
        message = self._history.messages[passage.message_number - 1]
        text = get_full_text(message)
        prefix = "…" if passage.start > 0 else ""
        suffix = "…" if passage.end < len(text) else ""
        return Quote(message, prefix + text[passage.start : passage.end] + suffix, restates_dates)

    def _merge_passages(self, rows: Iterable[int]) -> list[Passage]:
        """Return the passages at `rows` in conversation order, with adjacent passages of one message merged."""
        passages: list[Passage] = []
        for passage in (self._index.passages[row] for row in sorted(rows)):
            if passages and (passages[-1].message_number, passages[-1].end) == (passage.message_number, passage.start):
                passage = passage._replace(start=passages.pop().start)
            passages.append(passage)
        return passages
