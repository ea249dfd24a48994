"""Generates training documents as infinite streams of tokenised segments. This module runs no model."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from kvcompact.inputs import EvalExample
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training.corpus import Corpus
from kvcompact.training.facts import FactGenerator, SyntheticFact
from kvcompact.training.records import generate_records

# The sampling weight of each document kind.
PROSE_KINDS = {"prose": 42, "passages": 13, "chat": 15}
DENSE_KINDS = {"records": 17, "files": 13}
# Pairs of the text before and the text after a block of dense text.
DELIMITERS = (("\n", "\n"), ("\n\n", "\n\n"), ("\n```\n", "```\n"), ("<tool_response>\n", "\n</tool_response>\n"))


@dataclass(frozen=True)
class DocumentSegment:
    """A probe may ask for the `facts` and `qa_examples` of a segment only if one span contains all of its tokens."""

    token_ids: list[int]
    facts: Sequence[SyntheticFact] = ()
    qa_examples: Sequence[EvalExample] = ()
    is_dense: bool = False


class DocumentGenerator:
    def __init__(self, corpus: Corpus, tokenizer: ChatTokenizer, span_size: int, rng: random.Random) -> None:
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._span_size = span_size
        self._rng = rng
        self._fact_generator = FactGenerator(corpus, rng)

    def generate_document(self, kind: str) -> Iterator[DocumentSegment]:
        generators: dict[str, Callable[[], Iterator[DocumentSegment]]] = {
            "prose": self._generate_prose,
            "passages": self._generate_passages if self._corpus.qa_examples else self._generate_prose,
            "chat": self._generate_turns,
            "records": lambda: self._interleave_with_prose(self._generate_records()),
            "files": lambda: self._interleave_with_prose(self._generate_file_lines()),
        }
        return generators[kind]()

    def _encode_segment(
        self, text: str, facts: Sequence[SyntheticFact] = (), is_dense: bool = False
    ) -> DocumentSegment:
        return DocumentSegment(self._tokenizer.encode_text(text), facts, is_dense=is_dense)

    def _generate_prose(self) -> Iterator[DocumentSegment]:
        """Yield sentences and about two synthetic facts per span, 80% of which share one template."""
        rng = self._rng
        sample_fact = self._fact_generator.create_fact_sampler()
        offset = rng.randrange(2**40)
        collapse_whitespace = rng.random() < 0.6
        characters_per_fact = rng.uniform(1.2, 3) * self._span_size
        while True:
            text = self._corpus.get_excerpt(offset, 400)
            end_match = re.search(r"[.!?](?=\s)" if rng.random() < 0.9 else r"\S(?=\s)", text)
            sentence = text[: end_match.end() if end_match else None]
            offset += len(sentence)
            yield self._encode_segment(re.sub(r"\s+", " ", sentence) if collapse_whitespace else sentence)
            if rng.random() < len(sentence) / characters_per_fact:
                yield self._sample_fact_segment(sample_fact)

    def _sample_fact_segment(self, sample_fact: Callable[[], SyntheticFact]) -> DocumentSegment:
        fact = sample_fact() if self._rng.random() < 0.8 else self._fact_generator.create_fact_sampler()()
        return self._encode_segment(self._rng.choice((" ", " ", " ", "\n", "\n\n")) + fact.statement, [fact])

    def _generate_passages(self) -> Iterator[DocumentSegment]:
        rng = self._rng
        sample_fact = self._fact_generator.create_fact_sampler()
        heading = rng.choice(("", "", "Document [{}] ", "Passage {}: ", "Title: "))
        passage_number = rng.randint(0, 12)
        while True:
            example = self._truncate_context(rng.choice(self._corpus.qa_examples))
            passage_number += 1
            segment = self._encode_segment(f"\n\n{heading.format(passage_number)}{example.context.strip()}")
            yield replace(segment, qa_examples=[example])
            if rng.random() < 0.25:
                yield self._sample_fact_segment(sample_fact)

    def _truncate_context(self, example: EvalExample) -> EvalExample:
        """Reduce a context that is too long for a span to the text around its answer."""
        if len(example.context) <= 2 * self._span_size:
            return example
        answer_offset = example.context.find(example.answers[0])
        start = max(0, answer_offset - self._rng.randrange(self._span_size // 2)) if answer_offset >= 0 else 0
        return replace(example, context=example.context[start : start + self._span_size])

    def _generate_turns(self) -> Iterator[DocumentSegment]:
        """Yield prose that is split into chat turns or into the lines of a transcript."""
        rng = self._rng
        separator_probability = rng.uniform(0.15, 0.6)
        names = (self._fact_generator.sample_value("name"), self._fact_generator.sample_value("name"))
        speakers = rng.choice((("assistant", "user"), names))
        speaker_labels = [self._tokenizer.encode_text(f"\n{speaker}:") for speaker in speakers]
        separators = cycle(self._tokenizer.turn_separators if rng.random() < 0.7 else speaker_labels)
        for segment in self._generate_prose():
            yield segment
            if rng.random() < separator_probability:
                yield DocumentSegment(next(separators))

    def _generate_records(self) -> Iterator[DocumentSegment]:
        for text, facts in generate_records(self._fact_generator, self._rng):
            yield self._encode_segment(text, facts, is_dense=True)

    def _generate_file_lines(self) -> Iterator[DocumentSegment]:
        rng = self._rng
        number_format = rng.choice(("", "", "", "", "{}: ", "{:4}\t", "{}| "))
        first_line_number = rng.randint(1, 400)
        while True:
            lines = self._corpus.sample_dense_lines(rng, 16 * self._span_size)
            for line_number, line in enumerate(lines, first_line_number):
                # The line feed comes first, because it is tokenised together with the indentation after it.
                yield self._encode_segment(f"\n{number_format.format(line_number)}{line}", is_dense=True)

    def _interleave_with_prose(self, dense_segments: Iterator[DocumentSegment]) -> Iterator[DocumentSegment]:
        """Yield long blocks of `dense_segments`, separated by a few sentences of prose or by a turn separator."""
        rng = self._rng
        prose_segments = self._generate_turns()
        separators = cycle(self._tokenizer.turn_separators)
        while True:
            start_delimiter, end_delimiter = rng.choice(DELIMITERS)
            yield from (next(prose_segments) for _ in range(rng.choice((0, 0, 1, 2, 6))))
            yield self._encode_segment(start_delimiter, is_dense=True)
            num_remaining_tokens = rng.uniform(0.2, 4) * self._span_size
            while num_remaining_tokens > 0:
                segment = next(dense_segments)
                yield segment
                num_remaining_tokens -= len(segment.token_ids)
            yield self._encode_segment(end_delimiter, is_dense=True)
            if rng.random() < 0.5:
                yield DocumentSegment(next(separators))
