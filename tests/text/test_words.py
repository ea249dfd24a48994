"""Test the splitting of text into sentences and ranges."""

import random

from kvcompact.text.words import split_sentences, split_text


def test_splitting_preserves_all_text():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "Dr.", ". ", "\n", " ", "가", '." ', "3.5", "?"], k=rng.randrange(60)))
        assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())
        ranges = split_text(text, 12)
        assert "".join(text[start:end] for start, end in ranges) == text
        assert all(end - start <= 12 for start, end in ranges)
