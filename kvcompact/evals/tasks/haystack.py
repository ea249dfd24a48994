"""Samples haystack text and inserts needles into it."""

import math
import random
import re
from collections.abc import Sequence

from kvcompact.evals.filler import generate_filler_text
from kvcompact.evals.tasks.base import TaskSpec

# In order of preference: after a sentence (but not after "Mr."), then between words.
_BOUNDARY_PATTERNS = (r"(?<![A-Z].\.)(?<=[.!?])\s", r"\s")
# The maximum distance between a needle's target offset and a boundary, as a fraction of the text's length.
MAX_BOUNDARY_DISTANCE = 0.02


def insert_needles(spec: TaskSpec, needles: Sequence[str], depths: Sequence[float]) -> str:
    """Return a context of about `spec.length` tokens with each of `needles` at its entry in `depths`."""
    text, token_ends = sample_haystack(spec, spec.count_haystack_tokens(" ".join(needles)))
    offsets = _find_insertion_offsets(text, token_ends, depths)
    for offset, _, needle in sorted(zip(offsets, depths, needles, strict=True), reverse=True):
        prefix = text[:offset]
        suffix = text[offset:]
        text = f"{prefix}{' ' if prefix else ''}{needle}{' ' if suffix[:1].strip() else ''}{suffix}"
    return text


def sample_haystack(spec: TaskSpec, num_tokens: int) -> tuple[str, list[int]]:
    """Return `num_tokens` tokens of haystack text, and the character offset at which each token ends.

    The text starts at a random word, and wraps around at the end of the haystack.
    """
    haystack = spec.sources.haystack
    start_fraction = spec.rng.random()
    num_characters = 6 * num_tokens
    while True:
        if haystack is None:
            text = generate_filler_text(random.Random(start_fraction), num_characters)
        else:
            start = haystack.rfind(" ", 0, int(start_fraction * len(haystack))) + 1
            text = haystack[start : start + num_characters]
            text += ("\n\n" + haystack) * math.ceil((num_characters - len(text)) / len(haystack))
        text = text[:num_characters].lstrip()
        encoding = spec.tokenizer.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        token_ends = [end for _, end in encoding["offset_mapping"][:num_tokens]]
        if len(token_ends) == num_tokens:
            return text[: token_ends[-1]], token_ends
        num_characters *= 2


def _find_insertion_offsets(text: str, token_ends: list[int], depths: Sequence[float]) -> list[int]:
    """Return a character offset for each of `depths`: a nearby sentence or word boundary, else a token boundary."""
    boundary_lists = [[match.start() for match in re.finditer(pattern, text)] for pattern in _BOUNDARY_PATTERNS]

    def find_offset(depth: float) -> int:
        target = [0, *token_ends][round(depth / 100 * len(token_ends))]
        if 0 < depth < 100:
            for boundaries in filter(None, boundary_lists):
                nearest = min(boundaries, key=lambda boundary: abs(boundary - target))
                if abs(nearest - target) <= MAX_BOUNDARY_DISTANCE * token_ends[-1]:
                    return nearest
        return target

    return [find_offset(depth) for depth in depths]
