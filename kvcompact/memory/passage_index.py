"""An in-memory hybrid search index, BM25 plus embeddings, over the passages of one conversation."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from kvcompact.memory.embedding import Embedder, StaticEmbedder, Vectors
from kvcompact.memory.keyword_index import KeywordIndex
from kvcompact.memory.quoting import format_speaker, get_full_text, get_message_date
from kvcompact.messages import Message
from kvcompact.text.dates import annotate_relative_dates, format_date
from kvcompact.text.entities import has_non_name_entity
from kvcompact.text.words import COMMON_WORDS, iter_terms, split_text

PASSAGE_CHARACTERS = 500
# A passage counts as at least this long, which bounds the number of embedded passages.
MIN_COUNTED_CHARACTERS = 50
# The newest passages are always embedded, so that a live conversation fills the embedding cache turn by turn.
NUM_NEWEST_EMBEDDED = 6
STATIC_BATCH_SIZE = 1024
# Scores are in standard deviations. BM25 and the embedder's similarity each have a weight of 1.
STATIC_WEIGHT = 0.5
ENTITY_WEIGHT = 0.5
NOVELTY_WEIGHT = 0.5
MAX_NOVEL_TERMS = 8
OTHER_SPEAKER_PENALTY = 3.0
# The fraction of a passage's relevance that is added to the passage at every offset from it.
NEIGHBOR_WEIGHTS = {-2: 0.1, -1: 0.2, 1: 0.2, 2: 0.3}
ANSWER_WEIGHT = 0.2  # Added to the weight at offset 1 if the passage contains a question.

# Returns the similarity of a query text to each of some passages.
CompareEmbeddings = Callable[[str, Sequence["Passage"]], Vectors]


class Passage(NamedTuple):
    message_number: int
    start: int
    end: int


class PassageIndex:
    """A search of the first passages does not depend on the later ones, or on earlier searches."""

    def __init__(self, embedder: Embedder | None) -> None:
        self.passages: list[Passage] = []
        self.num_messages = 0
        self._static_embedder = embedder if isinstance(embedder, StaticEmbedder) else None
        self._keywords = KeywordIndex()
        self._speakers: list[str] = []
        self._priors: list[float] = []
        self._has_question: list[bool] = []
        self._static_vectors: Vectors = np.zeros((0, 0), np.float32)

    def add_messages(self, messages: Sequence[Message]) -> None:
        texts = {}
        for message in messages:
            self.num_messages += 1
            full_text = get_full_text(message)
            day = get_message_date(message)
            for start, end in split_text(full_text, PASSAGE_CHARACTERS):
                text = texts[len(self.passages)] = full_text[start:end]
                dated_text = f"{annotate_relative_dates(text, day)} {format_date(day) if day else ''}"
                num_novel_terms = min(self._keywords.add_document(iter_terms(dated_text)), MAX_NOVEL_TERMS)
                self.passages.append(Passage(self.num_messages, start, end))
                self._speakers.append(
                    format_speaker(message).lower() if message.name and message.role != "tool" else ""
                )
                self._has_question.append("?" in text)
                # A passage that introduces terms or has an entity is more likely to state a fact.
                self._priors.append(
                    NOVELTY_WEIGHT * math.log1p(num_novel_terms) + ENTITY_WEIGHT * has_non_name_entity(text)
                )
        if self._static_embedder:
            for rows in batched(texts, STATIC_BATCH_SIZE):
                vectors = self._static_embedder.embed_static([_join_keywords(texts[row]) for row in rows])
                self._store_static_vectors(rows[0], vectors)

    def truncate_messages(self, num_messages: int) -> None:
        end = self.get_first_row(num_messages + 1)
        del self.passages[end:], self._speakers[end:], self._priors[end:], self._has_question[end:]
        self._keywords.truncate_documents(end)
        self.num_messages = min(self.num_messages, num_messages)

    def get_first_row(self, message_number: int) -> int:
        """Return the index in `passages` at which message `message_number` starts."""
        return bisect_left(self.passages, (message_number,))

    def get_message_rows(self, message_number: int) -> slice:
        return slice(self.get_first_row(message_number), self.get_first_row(message_number + 1))

    def score_passages(
        self,
        query: str,
        num_passages: int,
        use_priors: bool,
        compare_embeddings: CompareEmbeddings,
        max_characters: int,
    ) -> Vectors:
        """Return the scores of the first `num_passages` passages for `query`. A score of 0 or less is irrelevant.

        BM25 and static embeddings score every passage, and select up to `max_characters` for `compare_embeddings`.
        """
        speakers = self._speakers[:num_passages]
        query_speakers = set(speakers).intersection(iter_terms(query))
        biases = np.array(self._priors[:num_passages], np.float32) * use_priors
        if query_speakers:
            biases[[bool(name) and name not in query_speakers for name in speakers]] -= OTHER_SPEAKER_PENALTY
            query = _remove_names(query, query_speakers)
        relevance = _standardize_scores(self._keywords.score_documents(iter_terms(query), num_passages))
        if self._static_embedder and (keywords := _join_keywords(query)):
            vectors = self._static_vectors[:num_passages]
            # Subtracting the mean removes what all passages of the conversation have in common.
            query_vector = self._static_embedder.embed_static([keywords])[0] - vectors.mean(0)
            relevance += STATIC_WEIGHT * _standardize_scores(np.einsum("pd,d->p", vectors, query_vector))
        if max_characters and query:
            rows = self._select_embedded_rows(self._add_neighbor_scores(relevance) + biases, max_characters)
            relevance[rows] += _standardize_scores(compare_embeddings(query, [self.passages[row] for row in rows]))
        return self._add_neighbor_scores(relevance) + biases if relevance.any() else relevance

    def _add_neighbor_scores(self, relevance: Vectors) -> Vectors:
        """An answer often shares no term with the query, while the adjacent question does."""
        scores = _standardize_scores(relevance)
        padded_scores = np.pad(scores.clip(0), 2)
        for offset, weight in NEIGHBOR_WEIGHTS.items():
            scores += weight * padded_scores[2 - offset : 2 - offset + len(scores)]
        scores[1:] += ANSWER_WEIGHT * padded_scores[2:-3] * self._has_question[: len(scores) - 1]
        return scores

    def _select_embedded_rows(self, scores: Vectors, max_characters: int) -> list[int]:
        """Return the newest rows and those with the highest `scores`, up to `max_characters`."""
        priorities = scores.copy()
        priorities[-NUM_NEWEST_EMBEDDED:] = np.inf
        rows = []
        remaining_characters = max_characters
        for row in map(int, np.argsort(-priorities, kind="stable")):
            passage = self.passages[row]
            remaining_characters -= max(passage.end - passage.start, MIN_COUNTED_CHARACTERS)
            if remaining_characters < 0:
                break
            rows.append(row)
        return rows

    def _store_static_vectors(self, first_row: int, vectors: Vectors) -> None:
        if len(self._static_vectors) < len(self.passages):
            resized = np.zeros((len(self.passages) * 3 // 2 + 1, vectors.shape[1]), np.float32)
            resized[: len(self._static_vectors), : self._static_vectors.shape[1]] = self._static_vectors
            self._static_vectors = resized
        self._static_vectors[first_row : first_row + len(vectors)] = vectors


def _remove_names(query: str, names: set[str]) -> str:
    """Remove `names`, which occur mostly in the other speakers' greetings, unless `query` has no other keyword."""
    pattern = rf"(?<![a-z])(?:{'|'.join(map(re.escape, sorted(names)))})(?![a-z])(?:['\u2019]s)? ?"
    remainder = re.sub(pattern, "", query, flags=re.IGNORECASE)
    return remainder if _join_keywords(remainder) else query


def _join_keywords(text: str) -> str:
    return " ".join(term for term in dict.fromkeys(iter_terms(text)) if term not in COMMON_WORDS)


def _standardize_scores(scores: Vectors) -> Vectors:
    """Return z-scores. Scores that differ only by rounding errors become about 0."""
    return np.asarray((scores - scores.mean()) / max(float(scores.std()), 1e-4), np.float32)
