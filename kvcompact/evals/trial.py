"""Prefills contexts and answers their questions. A trial is the unit of work of both `eval` and `sweep`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from kvcompact.api import DEFAULT_HEADROOM, LLM, CachedPrompt
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.native import NativeEngine
from kvcompact.errors import CapacityError
from kvcompact.evals.encoding import EncodedQuestion, encode_questions, group_by_context
from kvcompact.evals.fidelity import LogitsRecorder, RecordedOutput, measure_fidelity
from kvcompact.evals.results import Results
from kvcompact.inputs import EvalExample


@dataclass
class TrialResult:
    """The measurements of one trial. The field names are keys in results.json."""

    answers: list[Results] = field(default_factory=list)  # Each question's prediction and its context's KV size.
    prefill_s: float = 0
    compact_s: float = 0
    memory_s: float = 0
    spent_tokens: int = 0  # Model input and output tokens used by KV compaction and by the memory policy.
    ttft_s: float = 0  # From the start of prefill to the first token of the first answer.
    timed: bool = True  # False if the prefill was shared, so that the times are not the arm's own.
    outputs: list[RecordedOutput] = field(default_factory=list)  # With `record_outputs`. They are never stored.


def check_trial_capacity(llm: LLM, questions: Sequence[EncodedQuestion]) -> None:
    """Raise the CapacityError that `run_trial` would raise for `questions`, which must have the same context."""
    prompt = questions[0].context
    request = llm.engine.add_context(prompt, len(prompt.token_ids) + _get_reserved_tokens(questions))
    llm.engine.abort_request(request)
    max_suffix_length = max(len(question.question_token_ids + question.answer_token_ids) for question in questions)
    request.schedule.check_length(len(prompt.token_ids) + max_suffix_length)


def run_trial(
    llm: LLM,
    questions: Sequence[EncodedQuestion],
    with_nll: bool,
    record_outputs: bool = False,
    prefill_hook: Callable[..., Tensor] | None = None,
) -> TrialResult:
    """Answer `questions`. Each distinct context is prefilled and compacted once, before any question is read.

    With `with_nll`, each answer also has the negative log-likelihood of the reference answer. `prefill_hook` is a
    method of `SharedPrefill`.
    """
    trial = TrialResult([{} for _ in questions], memory_s=sum(question.memory_s for question in questions))
    trial.timed = prefill_hook is None
    initial_reference_tokens = llm.engine.num_reference_tokens
    for batch in _iter_batches(llm, questions):
        with ExitStack() as stack:
            contexts: dict[int, CachedPrompt] = {}
            for indices in batch:
                reserved_tokens = _get_reserved_tokens([questions[index] for index in indices])
                with _install_forward_hook(llm, partial(prefill_hook, llm.engine) if prefill_hook else None):
                    context = stack.enter_context(CachedPrompt(llm, questions[indices[0]].context, reserved_tokens))
                contexts |= dict.fromkeys(indices, context)
                trial.prefill_s += context.prefill_seconds
                trial.compact_s += context.compact_seconds
            first_token_seconds, answers = _generate_answers(
                llm, [(context, questions[index]) for index, context in contexts.items()], with_nll, record_outputs
            )
            for (index, context), answer in zip(contexts.items(), answers, strict=True):
                trial.answers[index] = answer | _measure_sizes(llm, context)
        if not trial.ttft_s:
            context_seconds = contexts[0].prefill_seconds + contexts[0].compact_seconds
            trial.ttft_s = questions[0].memory_s + context_seconds + first_token_seconds
    trial.outputs = [answer.pop("output") for answer in trial.answers if record_outputs]
    num_reference_tokens = llm.engine.num_reference_tokens - initial_reference_tokens
    trial.spent_tokens = num_reference_tokens + sum(question.spent_tokens for question in questions)
    return trial


def warm_up(llm: LLM) -> None:
    """Run a short trial, so that timings exclude kernel compilation and page faults on the weights."""
    max_length = llm.engine.config.compaction.max_context or llm.model.config.max_position_embeddings
    example = EvalExample("a " * min(200, max_length // 16), "?", ("a",), max_new_tokens=2)
    # The limits were checked against the real inputs only, and the warm-up prompt may exceed them.
    with suppress(CapacityError):
        run_trial(llm, encode_questions(llm.template, [example]), with_nll=False)


def _get_reserved_tokens(questions: Sequence[EncodedQuestion]) -> int:
    """Return the number of tokens to reserve after the context of `questions`.

    It is a constant whenever that suffices, so that a context's position scale does not depend on its questions.
    """
    required_lengths = (
        len(question.question_token_ids) + max(len(question.answer_token_ids), question.max_new_tokens)
        for question in questions
    )
    return max(DEFAULT_HEADROOM, *required_lengths)


def batch_by_bytes[Item](
    items: Iterable[Item], get_bytes: Callable[[Item], int], max_bytes: float
) -> Iterator[list[Item]]:
    """Yield consecutive `items` that total at most `max_bytes`. A larger item forms a batch alone."""
    batch: list[Item] = []
    batch_bytes = 0
    for item in items:
        item_bytes = get_bytes(item)
        if batch and batch_bytes + item_bytes > max_bytes:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(item)
        batch_bytes += item_bytes
    yield batch


def _iter_batches(llm: LLM, questions: Sequence[EncodedQuestion]) -> Iterator[list[list[int]]]:
    """Yield batches of contexts whose uncompacted KV fits in half of the page pool, and of any host pool.

    Each context is represented by the indices of its questions.
    """
    stats = llm.engine.get_stats()
    max_batch_bytes = min(stats.num_pages * llm.engine.page_bytes, stats.host_capacity_bytes or math.inf) / 2

    def get_context_bytes(indices: list[int]) -> int:
        reserved_tokens = _get_reserved_tokens([questions[index] for index in indices])
        return llm.model.get_uncompacted_bytes(len(questions[indices[0]].context.token_ids) + reserved_tokens)

    return batch_by_bytes(group_by_context(questions), get_context_bytes, max_batch_bytes)


@contextmanager
def _install_forward_hook(llm: LLM, hook: Callable[..., Tensor] | None) -> Iterator[None]:
    """An external engine has no hook."""
    engine = llm.engine
    if not isinstance(engine, NativeEngine):
        yield
        return
    engine.forward_hook = hook
    try:
        yield
    finally:
        engine.forward_hook = None


def _measure_sizes(llm: LLM, context: CachedPrompt) -> Results:
    sizes = {
        "context_tokens": context.tokens,
        "kv_slots": context.kv_slots,
        "kv_bytes": context.kv_bytes,
        "host_kv_bytes": context.host_bytes,
        "peak_kv_bytes": context.peak_kv_bytes,
    }
    if llm.engine.compactor and (slot_bytes := llm.engine.compactor.simulated_slot_bytes):
        model = llm.model
        num_compacted_slots = context.count_compacted_slots()
        num_raw_slots = context.kv_slots - num_compacted_slots
        state_bytes = model.get_uncompacted_bytes(0)
        sizes["kv_bytes"] = (
            round(num_compacted_slots * slot_bytes) + num_raw_slots * model.config.slot_bytes + state_bytes
        )
        sizes["peak_kv_bytes"] = model.get_uncompacted_bytes(context.tokens)
    return sizes


def _generate_answers(
    llm: LLM, questions: Sequence[tuple[CachedPrompt, EncodedQuestion]], with_nll: bool, record_outputs: bool
) -> tuple[float, list[Results]]:
    """Return the seconds until the first question's first token, and the answer to each of `questions`."""
    recorder = LogitsRecorder()
    requests = []
    nll_requests = {}
    forced_requests = {}
    first_token_seconds = 0.0
    with _install_forward_hook(llm, recorder):
        for index, (context, question) in enumerate(questions):
            start_time = llm.engine.get_synchronized_time()
            request = context.add_continuation(question.question_token_ids, SamplingParams(question.max_new_tokens))
            requests.append(recorder.watch_request(request) if record_outputs else request)
            # The other requests are added after the first one's first token, so that they do not count towards TTFT.
            if index == 0:
                while not (request.output_token_ids or request.finish_reason):
                    llm.engine.step()
                first_token_seconds = llm.engine.get_synchronized_time() - start_time
            if with_nll:
                token_ids = question.question_token_ids + question.answer_token_ids
                nll_requests[index] = context.add_continuation(
                    token_ids, SamplingParams(0), len(question.answer_token_ids)
                )
            if reference := question.reference:
                params = SamplingParams(len(reference.token_ids), ignore_eos=True)
                forced_request = context.add_continuation(question.question_token_ids, params)
                forced_requests[index] = recorder.watch_request(forced_request, reference.token_ids)
        completions = llm.run_requests([*requests, *nll_requests.values(), *forced_requests.values()])
    answers = []
    for index, (_, question) in enumerate(questions):
        answer: Results = {"prediction": completions[index].text, "output_tokens": len(completions[index].tokens)}
        if with_nll:
            answer["answer_nll"] = -sum(nll_requests[index].logprobs)
        if question.reference:
            answer |= measure_fidelity(question.reference, recorder.pop_output(forced_requests[index]).logits)
        if record_outputs:
            answer["output"] = recorder.pop_output(requests[index])
        answers.append(answer)
    return first_token_seconds, answers
