"""Split English and Korean text into sentences, search terms and ranges."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

HANGUL = re.compile("[\uac00-\ud7af]")
# Kana, Han and Hangul do not delimit every word with spaces, so they are matched as character bigrams.
_BIGRAM_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"([{_BIGRAM_SCRIPTS}]+)|[^\W_{_BIGRAM_SCRIPTS}]+")
_SENTENCE_BOUNDARY = re.compile(
    r"""(?<=[.!?…])(?<!\b[A-Z]\.)(?<!\d\.\d\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)(?<!\b[eiap]\.[gem]\.)(?<!^\d\.)"""
    r"""(?<!^\d\d\.)(?<!^\d\d\d\.) +|(?<=[.!?]["”’)]) +|(?<=[。！？])|\n""",  # noqa: RUF001
    re.MULTILINE,
)
COMMON_WORDS = frozenset(
    """a about after again all also am an and any are as at be been before being both but by can could d did do does
    doing don done down each for from get got had has have having he her here hers him his how i if in into is it its
    just ll m may me might more most much must my no not now of off oh on once one only or other our out over please re
    really s same she should so some such t than that the their them then there these they this those through to too
    up us ve very was we were what when where which while who whom why will with would yeah yes you your""".split()  # noqa: SIM905
)


def compile_phrase_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` case-insensitively, without its line breaks and their indentation.

    An apostrophe in `pattern` also matches a curly apostrophe or none.
    """
    return re.compile(re.sub(r"\n *", "", pattern).replace("'", "['\u2019]?"), re.IGNORECASE)


def split_sentences(text: str) -> list[str]:
    """Return the sentences of `text`. Every sentence is a substring of `text` without a newline."""
    return [sentence for part in _SENTENCE_BOUNDARY.split(text) if (sentence := part.strip())]


def is_korean_past(sentence: str) -> bool:
    """Return whether the last word of `sentence` has the past-tense marker: a final ㅆ, other than in 있 or 겠."""
    last_word = re.sub("[있겠]", "", sentence.rpartition(" ")[2])
    return "\u11bb" in unicodedata.normalize("NFD", last_word)


def iter_terms(text: str) -> Iterator[str]:
    """Yield the lower-case words of `text`, and character bigrams for Kana, Han and Hangul."""
    for match in _WORD.finditer(text.lower()):
        if characters := match[1]:
            yield from (characters[index : index + 2] for index in range(max(1, len(characters) - 1)))
        else:
            yield match[0]


def extract_keyword_stems(text: str) -> frozenset[str]:
    """Return the stems of the terms of `text` that are not in `COMMON_WORDS`."""
    return frozenset(stem_word(term) for term in iter_terms(text) if term not in COMMON_WORDS)


@lru_cache(2**14)
def stem_word(word: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?:ing|ed|es|e|s)$", "", word)


def split_text(text: str, max_length: int) -> list[tuple[int, int]]:
    """Partition `text` into ranges of at most `max_length` characters.

    A range ends at a line, sentence, clause or word boundary if possible, in that order of preference.
    """
    ranges = []
    start = 0
    while len(text) - start > max_length:
        max_end = start + max_length
        offsets = (text.rfind(separator, start + max_length // 3, max_end) for separator in ("\n", ". ", ", ", " "))
        end = next((offset + 1 for offset in offsets if offset >= 0), max_end)
        ranges.append((start, end))
        start = end
    return [*ranges, (start, len(text))]


def quote_continuation_lines(text: str) -> str:
    """Prefix every line of `text` but the first with `> `, so that none can imitate a heading of the prompt."""
    return "\n> ".join(text.strip().splitlines())


def truncate_to_line(text: str, max_length: int) -> str:
    """Collapse the whitespace of `text`, and truncate it to `max_length` characters plus an ellipsis."""
    line = " ".join(text[: 4 * max_length].split())
    if len(line) <= max_length:
        return line
    _, end = split_text(line[: max_length + 1], max_length)[0]
    return line[:end].rstrip() + "…"
