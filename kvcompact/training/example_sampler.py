"""Samples the span, the compaction ratio, the position scale and the distractors of each training step."""

import math
import random
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kvcompact.compactors.base import Compactor, CompactSpan, SpanKV
from kvcompact.core.budget import Budget
from kvcompact.kv_cache.compaction_schedule import MAX_TRAINED_POSITION_SCALE
from kvcompact.training.distillation import ContextConfig, DistillationExample, DistractorSpan, build_compacted_context
from kvcompact.training.examples import ExampleGenerator, QuestionProbe, SpanExample
from kvcompact.training.frozen_model import FrozenModelRunner, UncompactedSpan

# The range of compaction ratios, indexed by (uniform budget, dense text).
RATIO_RANGES = {(False, False): (12, 48), (False, True): (3, 24), (True, False): (7, 16), (True, True): (3, 8)}
# This bounds the number of slots of a distractor, and so the cost of a step.
MIN_DISTRACTOR_RATIO = 8
# Prefilling a span costs about half a step, so each span is used twice, with new probes.
USES_PER_SPAN = 2
SPAN_BUFFER_SIZE = 6
DISTRACTOR_BUFFER_SIZE = 32
MAX_DISTRACTOR_PROBES = 2
GAP_PROBABILITY = 0.3
# The sampling weight of each range of the number of distractor spans.
DISTRACTOR_COUNT_WEIGHTS = {(0, 0): 5, (2, 4): 30, (5, 16): 15, (17, 63): 15, (64, 160): 35}
# A training step, and a span's prefill, attend to this many distractors at most. Their weights simulate the others.
MAX_STEP_DISTRACTORS = 10
MAX_PREFILL_DISTRACTORS = 4


@dataclass
class _PrefilledExample:
    example: SpanExample
    kv: UncompactedSpan
    num_uses: int = 0


class _CompactedExample(NamedTuple):
    example: SpanExample
    slots: CompactSpan


class ExampleSampler:
    def __init__(
        self,
        compactor: Compactor,
        runner: FrozenModelRunner,
        generator: ExampleGenerator,
        span_size: int,
        rng: random.Random,
    ) -> None:
        self._compactor = compactor
        self._runner = runner
        self._generator = generator
        self._span_size = span_size
        self._rng = rng
        self._examples = generator.generate_examples()
        self._span_buffer: list[_PrefilledExample] = []
        self._distractor_buffer: deque[_CompactedExample] = deque(maxlen=DISTRACTOR_BUFFER_SIZE)
        self._newest_span: _PrefilledExample | None = None
        self._num_history_spans = 0
        max_positions = runner.model.config.max_position_embeddings
        self._num_available_positions = max(1, max_positions - runner.header_length - 2 * span_size)

    def fill_span_buffer(self) -> list[SpanKV]:
        """Prefill spans until the buffer is full, and return them. The next steps sample from these spans."""
        while len(self._span_buffer) < SPAN_BUFFER_SIZE:
            self._span_buffer.append(self._prefill_next_span())
        return [span.kv for span in self._span_buffer]

    def compute_step_gradients(self) -> float:
        """Sample one example, accumulate its gradients in the compactor's parameters, and return its KL."""
        self.fill_span_buffer()
        compactor = self._compactor
        span = self._span_buffer.pop(self._rng.randrange(len(self._span_buffer)))
        example = span.example
        num_simulated = self._sample_distractor_count()
        distractors = self._select_distractors(example, min(num_simulated, MAX_STEP_DISTRACTORS))
        distillation = DistillationExample(self._runner, span.kv, *self._sample_probes(example, distractors))
        min_ratio, max_ratio = RATIO_RANGES[compactor.uniform, example.is_dense]
        ratio = math.exp(self._rng.uniform(math.log(min_ratio), math.log(max_ratio)))
        budget = Budget.at_ratio(distillation.num_slots, ratio, compactor.uniform)
        dense_mask = torch.tensor(example.dense_mask, device=span.kv.keys.device)
        context_config = self._sample_context_config(example, distractors, num_simulated)
        kl = distillation.compute_gradients(compactor, budget, context_config, dense_mask)
        span.num_uses += 1
        if span.num_uses == 1:
            budget = Budget.at_ratio(distillation.num_slots, max(ratio, MIN_DISTRACTOR_RATIO), compactor.uniform)
            with torch.no_grad():
                self._distractor_buffer.append(_CompactedExample(example, compactor.eval().compact(span.kv, budget)))
        if span.num_uses < USES_PER_SPAN:
            self._span_buffer.append(span)
        return kl

    def _select_distractors(self, example: SpanExample, max_count: int) -> list[_CompactedExample]:
        """Return recent spans, preferring those of the document of `example`, whose facts use the same templates."""
        distractors = [entry for entry in reversed(self._distractor_buffer) if entry.example is not example]
        return sorted(distractors, key=lambda entry: entry.example.document_id != example.document_id)[:max_count]

    def _sample_probes(
        self, example: SpanExample, distractors: list[_CompactedExample]
    ) -> tuple[list[QuestionProbe], list[QuestionProbe]]:
        """Return probes for `example`, and probes for facts of those `distractors` that are in the same document."""
        facts = [fact for other, _ in distractors if other.document_id == example.document_id for fact in other.facts]
        queried_facts = self._rng.sample(facts, min(len(facts), len(example.facts), MAX_DISTRACTOR_PROBES))
        probes = self._generator.sample_probes(example)
        return probes, [self._generator.build_distractor_probe(fact) for fact in queried_facts]

    def _sample_context_config(
        self, example: SpanExample, distractors: list[_CompactedExample], num_simulated: int
    ) -> ContextConfig:
        """Arrange `distractors` around `example`. Those of other documents are weighted to total `num_simulated`."""
        rng = self._rng
        num_unrelated = sum(other.document_id != example.document_id for other, _ in distractors)
        weight = 1 + (num_simulated - len(distractors)) / max(1, num_unrelated)
        spans = [
            DistractorSpan(slots, 1 if other.document_id == example.document_id else weight)
            for other, slots in distractors
        ]
        rng.shuffle(spans)
        span_index = rng.randint(0, len(spans))
        position_scale = self._sample_position_scale(num_simulated + 1)
        num_positions = (num_simulated + 1) * self._span_size / position_scale
        if rng.random() < GAP_PROBABILITY:
            num_positions = rng.uniform(num_positions, self._num_available_positions)
        num_unused_positions = max(0, num_positions - (len(spans) + 1) * self._span_size / position_scale)
        return ContextConfig(
            position_scale=position_scale,
            position_gap=num_unused_positions / len(spans) if spans else 0,
            spans_before=spans[:span_index],
            spans_after=spans[span_index:],
            newest_span=self._newest_span.kv if self._newest_span else None,
        )

    @torch.no_grad()
    def _prefill_next_span(self) -> _PrefilledExample:
        """Compute the next span's KV as the engine does: after the compacted history and the preceding raw span."""
        example = next(self._examples)
        previous_kv = None
        if self._newest_span and self._newest_span.example.document_id == example.document_id:
            previous_kv = self._newest_span.kv
        else:
            self._num_history_spans = self._sample_distractor_count() if self._rng.random() < 0.5 else 0
        distractors = list(reversed(self._distractor_buffer))[: min(self._num_history_spans, MAX_PREFILL_DISTRACTORS)]
        position_scale = self._sample_position_scale(self._num_history_spans)
        weight = self._num_history_spans / max(1, len(distractors))
        history = [DistractorSpan(distractor.slots, weight) for distractor in distractors]
        position_gap = (weight - 1) * self._span_size / position_scale
        context = build_compacted_context(self._compactor, history, self._span_size, position_scale, position_gap)
        kv = self._runner.prefill_span(example.token_ids, replace(context, raw_span=previous_kv))
        self._newest_span = _PrefilledExample(example, kv)
        return self._newest_span

    def _sample_distractor_count(self) -> int:
        (count_range,) = self._rng.choices(list(DISTRACTOR_COUNT_WEIGHTS), list(DISTRACTOR_COUNT_WEIGHTS.values()))
        return self._rng.randint(*count_range)

    def _sample_position_scale(self, num_spans: int) -> float:
        """Return a position scale at which `num_spans` spans fit in the available positions."""
        position_scale = self._compactor.squeeze
        if self._rng.random() >= 0.55:
            position_scale = self._rng.uniform(position_scale, MAX_TRAINED_POSITION_SCALE)
        required_scale = num_spans * self._span_size / self._num_available_positions
        return max(position_scale, required_scale / self._rng.uniform(0.5, 1))
