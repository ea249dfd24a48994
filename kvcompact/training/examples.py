"""Splits documents into training spans, and generates the probes that query them. This module runs no model."""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice

from kvcompact.inputs import EvalExample
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training.corpus import Corpus
from kvcompact.training.documents import DENSE_KINDS, PROSE_KINDS, DocumentGenerator, DocumentSegment
from kvcompact.training.facts import SyntheticFact

PROBE_TOKENS = 140
QUOTE_TOKENS = 28
# The loss weight of each kind of token.
ANSWER_WEIGHT = 1.0
QUOTE_WEIGHT = 0.5
PROMPT_WEIGHT = 0.2
# The first tokens of a value determine which fact is copied, and a small model makes its errors there.
VALUE_START_WEIGHT = 3.0
VALUE_START_TOKENS = 2
QUESTION_TEMPLATES = ("\n\n{}", "\n\n{}", "\n{}", " {}", "\n\nQuestion: {}", "\nQuestion: {}\n")
QUOTE_QUESTIONS = ("Quote the text.", "Repeat a part of it.", "What does it say?")
CONTINUATION_QUESTIONS = (
    "Copy it exactly.",
    "Show me that line again.",
    "How does `{}` go on?",
    "Print the part with {}",
)


@dataclass(frozen=True)
class SpanExample:
    token_ids: list[int]
    dense_mask: list[bool]  # One flag per token.
    facts: list[SyntheticFact]
    qa_examples: list[EvalExample]
    document_id: int  # Examples with the same id are consecutive spans of one document.

    @property
    def is_dense(self) -> bool:
        return 2 * sum(self.dense_mask) > len(self.dense_mask)


@dataclass(frozen=True)
class QuestionProbe:
    """A question and its answer. A probe directly follows the context, and does not attend to other probes."""

    token_ids: list[int]
    loss_weights: list[float]  # The weight of the prediction of each token.
    label_range: range = range(0)  # The indices of the ground-truth tokens, such as the value of a synthetic fact.


class ExampleGenerator:
    def __init__(self, corpus: Corpus, tokenizer: ChatTokenizer, span_size: int, rng: random.Random) -> None:
        self._tokenizer = tokenizer
        self._span_size = span_size
        self._rng = rng
        self._document_generator = DocumentGenerator(corpus, tokenizer, span_size, rng)

    def generate_examples(self, kind_weights: Mapping[str, int] = PROSE_KINDS | DENSE_KINDS) -> Iterator[SpanExample]:
        """Yield 2 to 4 consecutive spans of each document. A document's kind is sampled with `kind_weights`."""
        for document_id in count():
            (kind,) = self._rng.choices(list(kind_weights), list(kind_weights.values()))
            segments = self._document_generator.generate_document(kind)
            yield from islice(self._split_into_spans(segments, document_id), self._rng.randint(2, 4))

    def _split_into_spans(self, segments: Iterator[DocumentSegment], document_id: int) -> Iterator[SpanExample]:
        size = self._span_size
        example = SpanExample([], [], [], [], document_id)
        for segment in segments:
            example.token_ids.extend(segment.token_ids)
            example.dense_mask.extend([segment.is_dense] * len(segment.token_ids))
            if len(example.token_ids) <= size:
                example.facts.extend(segment.facts)
                example.qa_examples.extend(segment.qa_examples)
            while len(example.token_ids) >= size:
                yield replace(example, token_ids=example.token_ids[:size], dense_mask=example.dense_mask[:size])
                example = SpanExample(example.token_ids[size:], example.dense_mask[size:], [], [], document_id)

    def sample_probes(self, example: SpanExample) -> list[QuestionProbe]:
        """Return a new sample of questions and quotations for `example`, of about `PROBE_TOKENS` tokens in total."""
        targets: list[SyntheticFact | EvalExample] = [*example.facts, *example.qa_examples]
        self._rng.shuffle(targets)
        build_copy_probe = self._build_continuation_probe if example.is_dense else self._build_quote_probe
        probes = [build_copy_probe(example.token_ids)] if self._rng.random() < 0.6 else []
        for target in targets:
            if _count_tokens(probes) >= PROBE_TOKENS - 30:
                break
            probes.append(
                self._build_fact_probe(target) if isinstance(target, SyntheticFact) else self._build_qa_probe(target)
            )
        while _count_tokens(probes) < PROBE_TOKENS * (0.75 if example.is_dense else 0.5):
            probes.append(build_copy_probe(example.token_ids))
        return probes

    def build_distractor_probe(self, fact: SyntheticFact) -> QuestionProbe:
        """Return a probe for a `fact` of another span, which ends after the first `VALUE_START_TOKENS` of the value."""
        probe = self._build_fact_probe(fact)
        label_range = probe.label_range[:VALUE_START_TOKENS]
        loss_weights = [0.0] * label_range.start + [VALUE_START_WEIGHT] * len(label_range)
        return QuestionProbe(probe.token_ids[: label_range.stop], loss_weights, label_range)

    def _encode_question(self, question: str, answer_prefix: str = "") -> list[int]:
        template = self._rng.choice(QUESTION_TEMPLATES)
        return self._tokenizer.encode_question(".", template.format(question), answer_prefix)

    def _build_fact_probe(self, fact: SyntheticFact) -> QuestionProbe:
        answer_prefix = self._rng.choice(fact.answer_prefixes)
        prompt_ids = self._encode_question(self._rng.choice(fact.questions), answer_prefix)
        value_ids = self._tokenizer.encode_answer(answer_prefix, " " + fact.value)
        # The token after the value trains the prediction of where the value ends.
        answer_ids = value_ids + self._tokenizer.encode_answer(fact.value, ".")[:1]
        num_start_tokens = min(VALUE_START_TOKENS, len(value_ids))
        answer_weights = [VALUE_START_WEIGHT] * num_start_tokens + [ANSWER_WEIGHT] * len(answer_ids[num_start_tokens:])
        return _create_probe(prompt_ids, answer_ids, answer_weights, num_labels=len(value_ids))

    def _build_qa_probe(self, example: EvalExample) -> QuestionProbe:
        answer = example.answers[0]
        answer_prefix = example.answer_prefix or self._rng.choice(("", "Answer:", "The answer is"))
        if not answer_prefix:  # A chat model tends to answer by restating the sentence that contains the answer.
            sentence_match = re.search(rf"[^.\n]{{0,90}}{re.escape(answer)}[^.\n]{{0,20}}", example.context)
            answer = sentence_match[0].strip() if sentence_match else answer
        question = example.question.strip()
        if not question.endswith(("?", ".")):
            question += "?"
        prompt_ids = self._encode_question(question, answer_prefix)[-PROBE_TOKENS:]
        answer_ids = self._tokenizer.encode_answer(answer_prefix, (" " if answer_prefix else "") + answer)[:40]
        return _create_probe(prompt_ids, answer_ids, [ANSWER_WEIGHT] * len(answer_ids))

    def _build_quote_probe(self, token_ids: list[int]) -> QuestionProbe:
        prompt_ids = self._encode_question(self._rng.choice(QUOTE_QUESTIONS))
        start = self._rng.randint(0, max(0, len(token_ids) - QUOTE_TOKENS))
        quote_ids = token_ids[start : start + QUOTE_TOKENS]
        # The prompt does not say where the quotation starts, so its first tokens are unpredictable.
        quote_weights = [PROMPT_WEIGHT if index < 3 else QUOTE_WEIGHT for index in range(len(quote_ids))]
        return _create_probe(prompt_ids, quote_ids, quote_weights)

    def _build_continuation_probe(self, token_ids: list[int]) -> QuestionProbe:
        """Return a probe whose prompt ends with an n-gram that occurs once in `token_ids`, usually at a line start."""
        rng = self._rng
        max_start = max(0, len(token_ids) - QUOTE_TOKENS)
        line_starts = [index + 1 for index in range(max_start) if "\n" in self._tokenizer.decode([token_ids[index]])]
        start = rng.choice(line_starts) if line_starts and rng.random() < 0.8 else rng.randint(0, max_start)
        ngram_size = rng.randint(2, 6)
        while any(
            token_ids[offset : offset + ngram_size] == token_ids[start : start + ngram_size]
            for offset in range(len(token_ids))
            if offset != start
        ):
            ngram_size += 1
        ngram_ids = token_ids[start : start + ngram_size]
        answer_ids = token_ids[start + ngram_size :][: QUOTE_TOKENS * 2 // 3]
        question = rng.choice(CONTINUATION_QUESTIONS).format(self._tokenizer.decode(ngram_ids).strip())
        prompt_ids = (self._encode_question(question) + ngram_ids)[-PROBE_TOKENS:]
        return _create_probe(prompt_ids, answer_ids, [ANSWER_WEIGHT] * len(answer_ids), num_labels=len(answer_ids))


def _create_probe(
    prompt_ids: list[int], answer_ids: list[int], answer_weights: list[float], num_labels: int = 0
) -> QuestionProbe:
    """The first `num_labels` tokens of `answer_ids` are ground truth."""
    label_range = range(len(prompt_ids), len(prompt_ids) + num_labels)
    return QuestionProbe(prompt_ids + answer_ids, [PROMPT_WEIGHT] * len(prompt_ids) + answer_weights, label_range)


def _count_tokens(probes: list[QuestionProbe]) -> int:
    return sum(len(probe.token_ids) for probe in probes)
