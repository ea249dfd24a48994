"""Evaluates compactors on held-out text, and calibrates automatic budgets on it."""

import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean

import torch

from kvcompact.compactors.base import Compactor
from kvcompact.core.budget import Budget
from kvcompact.settings import AUTO_PROSE_RATIO, ProgressCallback
from kvcompact.text.priority_spans import find_priority_spans
from kvcompact.tokenization.chat import ChatTokenizer
from kvcompact.training.corpus import Corpus
from kvcompact.training.distillation import DistillationExample
from kvcompact.training.documents import DENSE_KINDS, PROSE_KINDS
from kvcompact.training.examples import ExampleGenerator
from kvcompact.training.frozen_model import AttentionContext, FrozenModelRunner

HELD_OUT_RATIO = 16
# The number of spans in one pass. After the timeout a pass uses fewer, so that a short run ends near its time limit.
HELD_OUT_SPANS = 24
MIN_HELD_OUT_SPANS = 4
# Calibration tries these in order. None is higher, because real files are less regular than synthetic ones.
DENSE_RATIOS = (3, 2, 1.5)
# The student's number of correct answers must be at least this fraction of the teacher's.
MIN_RELATIVE_ACCURACY = 0.97
# With fewer correct answers from the teacher, that comparison is not evidence.
MIN_TEACHER_CORRECT = 15
# One sample of probes covers only a small part of a dense span.
DENSE_PROBE_SAMPLES = 3


class Validator:
    """Every compactor is evaluated on the same spans and probes."""

    def __init__(
        self,
        runner: FrozenModelRunner,
        tokenizer: ChatTokenizer,
        corpus: Corpus,
        span_size: int,
        timeout_seconds: float,
        progress: ProgressCallback,
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._corpus = corpus
        self._span_size = span_size
        self._progress = progress
        self._num_spans = HELD_OUT_SPANS
        self._deadline = time.monotonic() + timeout_seconds

    def measure_kl(self, compactors: Sequence[Compactor]) -> list[float]:
        """Return the mean KL of each of `compactors` at `HELD_OUT_RATIO`."""
        kls: list[list[float]] = [[] for _ in compactors]
        for example in self._iter_examples(PROSE_KINDS | DENSE_KINDS, "held-out KL"):
            for compactor, compactor_kls in zip(compactors, kls, strict=True):
                budget = Budget.at_ratio(example.num_slots, HELD_OUT_RATIO, compactor.uniform)
                compactor_kls.append(example.evaluate_student(compactor, budget).kl)
        return [fmean(compactor_kls) for compactor_kls in kls]

    def calibrate_compactor(self, compactor: Compactor) -> dict[str, object]:
        """Calibrate `compactor` if automatic budgets preserve its accuracy on both prose and dense text.

        Otherwise its calibration is cleared. The result is the `auto` entry of a compactor file's training metadata.
        """
        prose_examples = list(self._iter_examples(PROSE_KINDS, "the threshold"))
        prose_spans = [example.span for example in prose_examples]
        metadata: dict[str, object] = {}
        for dense_ratio in DENSE_RATIOS:
            compactor.calibrate(prose_spans, AUTO_PROSE_RATIO, dense_ratio)
            prose_counts = _count_correct_answers(compactor, prose_examples)
            dense_counts = self._count_dense_answers(compactor, f"dense text at {dense_ratio:g}x")
            metadata = {"dense_ratio": dense_ratio, "prose_answers": prose_counts, "dense_answers": dense_counts}
            num_student_correct, num_teacher_correct = dense_counts
            if _is_accurate(*prose_counts) and _is_accurate(*dense_counts):
                minimize_position_scale = self._count_unscaled_answers(compactor) >= num_student_correct
                return metadata | {"calibrated": True, "sparing": minimize_position_scale}
            if not _is_accurate(*prose_counts) or num_teacher_correct < MIN_TEACHER_CORRECT:
                break
        compactor.calibrate([], AUTO_PROSE_RATIO, 1)
        return metadata | {"calibrated": False}

    def _count_dense_answers(self, compactor: Compactor, description: str) -> tuple[int, int]:
        return _count_correct_answers(compactor, self._iter_examples(DENSE_KINDS, description, DENSE_PROBE_SAMPLES))

    def _count_unscaled_answers(self, compactor: Compactor) -> int:
        """Return the student's number of correct answers on dense text at a position scale of 1."""
        default_position_scale = compactor.squeeze
        compactor.squeeze = 1
        try:
            return self._count_dense_answers(compactor, "dense text, unscaled positions")[0]
        finally:
            compactor.squeeze = default_position_scale

    def _iter_examples(
        self, kind_weights: Mapping[str, int], description: str, num_probe_samples: int = 1
    ) -> Iterator[DistillationExample]:
        """Prefill the spans again on every call, so that only one span's KV needs to be in memory."""
        generator = ExampleGenerator(self._corpus, self._tokenizer, self._span_size, random.Random("held out"))
        for span_count, example in enumerate(islice(generator.generate_examples(kind_weights), self._num_spans), 1):
            priority_mask = self._tokenizer.get_token_mask(find_priority_spans, [], example.token_ids)
            span = self._runner.prefill_span(example.token_ids, AttentionContext())
            span = replace(span, favoured=torch.tensor(priority_mask, device=self._runner.model.device))
            probes = [probe for _ in range(num_probe_samples) for probe in generator.sample_probes(example)]
            yield DistillationExample(self._runner, span, probes)
            if span_count >= MIN_HELD_OUT_SPANS and time.monotonic() > self._deadline:
                self._num_spans = span_count
            self._progress("measuring", span_count / self._num_spans, description)
            if span_count == self._num_spans:
                return


def _count_correct_answers(compactor: Compactor, examples: Iterable[DistillationExample]) -> tuple[int, int]:
    """Return the number of correct answers of the student under automatic budgets, and that of the teacher."""
    results = [example.evaluate_student(compactor, Budget(example.num_slots, automatic=True)) for example in examples]
    return sum(result.num_student_correct for result in results), sum(result.num_teacher_correct for result in results)


def _is_accurate(num_student_correct: int, num_teacher_correct: int) -> bool:
    if num_teacher_correct < MIN_TEACHER_CORRECT:
        return False
    return num_student_correct >= MIN_RELATIVE_ACCURACY * num_teacher_correct
