"""A logistic regression that detects standing rules in English sentences, from word and word-class n-grams."""

import json
import math
import re
from functools import cache
from itertools import pairwise
from pathlib import Path

from kvcompact.text.words import COMMON_WORDS

WEIGHTS_PATH = Path(__file__).with_name("rule_classifier.json")
_TOKEN = re.compile(r"[^\W\d]+|\d+|[,;:?!\"\u201c\u201d$]")
# The words of a class share features, so that a rare word benefits from the weights of the frequent ones.
_WORD_CLASSES = {
    "EVERY": "all every each any anything everything whenever wherever always throughout anywhere anytime whatever",
    "NONE": "no not never nothing none nobody dont cant cannot wont mustnt shouldnt isnt arent without neither",
    "MUST": "must shall should needs need has have gotta ought required expected supposed mandatory requires",
    "BAN": "forbidden prohibited banned disallowed limits frozen untouched avoid refrain skip omit exclude stop quit",
    "LIMIT": "limit cap capped ceiling max maximum minimum budget tops exceed under least most within only strictly",
    "WHEN": "if when unless until before whenever once while",
    "OUTPUT": "answer answers reply replies response responses suggestions suggest recommend drafts examples write",
    "PAST": "was were had did went came said got been yesterday ago last just already",
    "THIRD": "he she him his her",
}
_CLASS_BY_WORD = {word: name for name, words in reversed(_WORD_CLASSES.items()) for word in words.split()}


def extract_features(sentence: str) -> set[str]:
    """Return the binary features of `sentence`. The empty string is the bias feature."""
    tokens = _TOKEN.findall(re.sub("['\u2019]", "", sentence.lower()))
    words = ["0" if token.isdigit() else token for token in tokens]
    tags = ["^", *map(_tag_word, words), "$"]
    return {
        "",
        f"length {min(len(words) // 4, 10)}",
        *words,
        *(tag for tag in tags if tag.isupper()),
        *map(" ".join, pairwise(["^", *words, "$"])),
        *map(" ".join, pairwise(tags)),
        *map(" ".join, zip(tags, tags[1:], tags[2:], strict=False)),
    }


def predict_rule_probability(sentence: str) -> float:
    weights = _load_weights()
    return 1 / (1 + math.exp(-math.fsum(weights.get(feature, 0) for feature in extract_features(sentence))))


def _tag_word(word: str) -> str:
    """Return the class of `word`; or `word` itself if it is common or not alphabetic; or else its suffix."""
    if word in _CLASS_BY_WORD or word in COMMON_WORDS or not word.isalpha():
        return _CLASS_BY_WORD.get(word, word)
    return next((f"-{suffix}" for suffix in ("ed", "ing", "ly", "s") if word.endswith(suffix)), "-")


@cache
def _load_weights() -> dict[str, float]:
    return dict(json.loads(WEIGHTS_PATH.read_bytes()))
