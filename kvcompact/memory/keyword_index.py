"""BM25 over a growing list of documents. A search of the first documents does not depend on the later ones."""

import math
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import snowballstemmer

from kvcompact.memory.embedding import Vectors
from kvcompact.text.words import COMMON_WORDS

# The standard parameters of BM25, k1 and b.
TERM_SATURATION = 1.2
LENGTH_NORMALIZATION = 0.75
# A search uses this many of the rarest query terms.
MAX_QUERY_TERMS = 48
MAX_STEMMED_CHARACTERS = 30
_DIACRITICS = re.compile("[\u0300-\u036f]")


class KeywordIndex:
    def __init__(self) -> None:
        # For each stem, the row of every occurrence, in ascending order.
        self._postings: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
        self._lengths: list[int] = []

    def add_document(self, terms: Iterable[str]) -> int:
        """Append a document, and return the number of its stems that no earlier document has."""
        stems = _stem_keywords(terms)
        num_known_stems = len(self._postings)
        for stem in stems:
            self._postings[stem].append(len(self._lengths))
        self._lengths.append(len(stems))
        return len(self._postings) - num_known_stems

    def truncate_documents(self, num_documents: int) -> None:
        if num_documents >= len(self._lengths):
            return
        del self._lengths[num_documents:]
        for stem in [stem for stem, rows in self._postings.items() if rows[-1] >= num_documents]:
            del self._postings[stem][self._count_occurrences(stem, num_documents) :]
            if not self._postings[stem]:
                del self._postings[stem]

    def score_documents(self, terms: Iterable[str], num_documents: int) -> Vectors:
        """Return the BM25 scores of the first `num_documents` documents, with the statistics of only those."""
        scores = np.zeros(num_documents, np.float32)
        lengths = np.array(self._lengths[:num_documents]) + 1
        saturations = TERM_SATURATION * (1 - LENGTH_NORMALIZATION + LENGTH_NORMALIZATION * lengths / lengths.mean())
        counts = {stem: self._count_occurrences(stem, num_documents) for stem in _stem_keywords(terms)}
        for stem in sorted(filter(counts.get, counts), key=counts.__getitem__)[:MAX_QUERY_TERMS]:
            rows, frequencies = np.unique(self._postings[stem][: counts[stem]], return_counts=True)
            idf = math.log((num_documents + 1) / (len(rows) + 0.5))
            scores[rows] += idf * frequencies / (frequencies + saturations[rows])
        return scores

    def _count_occurrences(self, stem: str, num_documents: int) -> int:
        return bisect_left(self._postings.get(stem, ()), num_documents)


def _stem_keywords(terms: Iterable[str]) -> list[str]:
    return [
        _stem_word(term) if term.isalpha() and len(term) <= MAX_STEMMED_CHARACTERS else term
        for term in terms
        if term not in COMMON_WORDS
    ]


@lru_cache(2**16)
def _stem_word(word: str) -> str:
    """Return the Porter stem of `word` without diacritics. A stemmer is not thread-safe, so each call creates one."""
    return str(snowballstemmer.stemmer("porter").stemWord(_DIACRITICS.sub("", unicodedata.normalize("NFD", word))))
