"""Compares the student, which is the model with a compacted span, with the teacher, which has the uncompacted span."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvcompact.compactors.base import Compactor, CompactSpan
from kvcompact.core.budget import Budget
from kvcompact.training.attention import CandidateSlots, SlotTensors
from kvcompact.training.examples import QuestionProbe
from kvcompact.training.frozen_model import AttentionContext, FrozenModelRunner, UncompactedSpan

# The weight of a ground-truth token in its target distribution. The remainder goes to the teacher, which in a small
# model often confuses facts with similar wording.
LABEL_WEIGHT = 0.7


@dataclass(frozen=True)
class DistractorSpan:
    """A result of `Compactor.compact`. It receives the attention of `weight` such spans, at the compute cost of one."""

    slots: CompactSpan
    weight: float = 1


@dataclass(frozen=True)
class ContextConfig:
    """The position scale of a training span, and the compacted distractor spans around it."""

    position_scale: float
    position_gap: float = 0  # Unused positions between spans, which simulate long distances at no compute cost.
    spans_before: Sequence[DistractorSpan] = ()
    spans_after: Sequence[DistractorSpan] = ()
    newest_span: UncompactedSpan | None = None  # Sliding-window layers attend to it if `spans_after` is not empty.


def build_compacted_context(
    compactor: Compactor,
    spans: Sequence[DistractorSpan],
    span_size: int,
    position_scale: float,
    position_gap: float = 0,
) -> AttentionContext:
    """Concatenate `spans` at positions that are divided by `position_scale`, as the engine stores them."""
    if not spans:
        return AttentionContext()
    stride = span_size / position_scale + position_gap
    groups = []
    for weight in {span.weight for span in spans}:
        parts = [
            replace(span.slots, positions=span.slots.map_positions(index * stride, position_scale, 1, torch.float32))
            for index, span in enumerate(spans)
            if span.weight == weight
        ]
        slots = compactor.finish(CompactSpan.join(parts))
        groups.append(replace(slots, bias=slots.bias + math.log(weight)))
    compacted = CompactSpan.join(groups) if len(groups) > 1 else groups[0]
    return AttentionContext(compacted, len(spans) * stride - position_gap)


@dataclass(frozen=True)
class DistillationMetrics:
    """The numbers of correct answers count the probes whose ground-truth tokens are all predicted."""

    kl: float  # The student's KL divergence from the teacher, per token.
    num_teacher_correct: int
    num_student_correct: int


class DistillationExample:
    def __init__(
        self,
        runner: FrozenModelRunner,
        span: UncompactedSpan,
        probes: Sequence[QuestionProbe],
        distractor_probes: Sequence[QuestionProbe] = (),
    ) -> None:
        """`distractor_probes` query spans that the teacher does not see, so their targets are the labels alone."""
        self._runner = runner
        self.span = span
        self.num_slots = span.keys.shape[:3].numel()
        device = runner.model.device
        all_probes = [*probes, *distractor_probes]
        self._input_ids = [probe.token_ids[:-1] for probe in all_probes]
        target_ids = [token_id for probe in all_probes for token_id in probe.token_ids[1:]]
        self._target_ids = torch.tensor(target_ids, device=device)
        weights = torch.tensor([weight for probe in all_probes for weight in probe.loss_weights[1:]], device=device)
        self._loss_weights = weights / weights.sum()
        label_mask = [index in probe.label_range for probe in all_probes for index in range(1, len(probe.token_ids))]
        self._label_mask = torch.tensor(label_mask, device=device)
        with torch.no_grad():
            teacher_logits = runner.compute_logits(self._input_ids[: len(probes)], AttentionContext(raw_span=span))
            self._teacher_logprobs = teacher_logits.log_softmax(-1)

    @torch.no_grad()
    def evaluate_student(self, compactor: Compactor, budget: Budget) -> DistillationMetrics:
        """Evaluate with the compacted span as the only context, without distractors."""
        spans = [DistractorSpan(compactor.eval().compact(self.span, budget))]
        context = build_compacted_context(compactor, spans, self.span.keys.shape[2], compactor.squeeze)
        context = replace(context, sliding_span=self.span)
        student_logprobs = self._runner.compute_logits(self._input_ids, context).log_softmax(-1)
        return DistillationMetrics(
            kl=self._compute_kl(student_logprobs),
            num_teacher_correct=self._count_correct_answers(self._teacher_logprobs),
            num_student_correct=self._count_correct_answers(student_logprobs),
        )

    def compute_gradients(
        self, compactor: Compactor, budget: Budget, config: ContextConfig, dense_mask: Tensor
    ) -> float:
        """Accumulate the gradients of the loss in the parameters of `compactor`, and return the KL per token."""
        slots = compactor.train().compact(self.span, budget)
        spans = [*config.spans_before, DistractorSpan(slots), *config.spans_after]
        span_size = self.span.keys.shape[2]
        context = replace(
            build_compacted_context(compactor, spans, span_size, config.position_scale, config.position_gap),
            sliding_span=config.newest_span if config.spans_after else self.span,
            candidates=self._build_candidates(compactor, slots, config),
        )
        student_logprobs = self._runner.compute_logits(self._input_ids, context).log_softmax(-1)
        num_teacher_tokens = len(self._teacher_logprobs)
        label_weights = torch.ones_like(self._loss_weights)
        label_weights[:num_teacher_tokens] = LABEL_WEIGHT * self._label_mask[:num_teacher_tokens]
        target_probs = torch.zeros_like(student_logprobs)
        teacher_weights = 1 - label_weights[:num_teacher_tokens, None]
        target_probs[:num_teacher_tokens] = self._teacher_logprobs.exp() * teacher_weights
        target_probs[torch.arange(len(label_weights)), self._target_ids] += label_weights
        extra_loss = 0.0 if compactor.uniform else compactor.extra_loss(self.span, dense_mask)
        (extra_loss - torch.linalg.vecdot(target_probs, student_logprobs) @ self._loss_weights).backward()
        return self._compute_kl(student_logprobs.detach())

    def _count_correct_answers(self, logprobs: Tensor) -> int:
        probe_lengths = list(map(len, self._input_ids))
        correct_masks = (logprobs.argmax(-1) == self._target_ids).split(probe_lengths)
        return sum(
            bool(correct_mask[label_mask].all())
            for correct_mask, label_mask in zip(correct_masks, self._label_mask.split(probe_lengths), strict=True)
            if label_mask.any()
        )

    def _compute_kl(self, student_logprobs: Tensor) -> float:
        num_tokens = len(self._teacher_logprobs)
        kl = functional.kl_div(student_logprobs[:num_tokens], self._teacher_logprobs, reduction="none", log_target=True)
        return float(kl.sum(-1) @ self._loss_weights[:num_tokens])

    def _build_candidates(
        self, compactor: Compactor, slots: CompactSpan, config: ContextConfig
    ) -> list[CandidateSlots] | None:
        """Return the candidates of each global layer, or None if the selection in `slots` has no gradient."""
        choice = slots.choice
        if not choice or choice.gate is None:
            return None
        shape = self.span.keys.shape
        stride = shape[2] / config.position_scale + config.position_gap
        start = self._runner.header_length + len(config.spans_before) * stride
        with torch.no_grad():
            all_slots = compactor.finish(CompactSpan.keeping(self.span, torch.ones_like(choice.kept)))
            positions = start + torch.arange(shape[2]) / config.position_scale
            keys = self._runner.model.shape.rope.move(all_slots.keys.view(shape), positions)
        values = all_slots.values.view(shape)
        bias, kept, gate = (tensor.view(shape[:3]) for tensor in (all_slots.bias, choice.kept, choice.gate))
        return [
            CandidateSlots(SlotTensors(*tensors), layer_kept, layer_gate)
            for *tensors, layer_kept, layer_gate in zip(keys, values, bias, kept, gate, strict=True)
        ]
