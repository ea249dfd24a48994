"""Runs the trials of `eval` and `sweep` on several arms, each against the full cache."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import psutil
import torch

from kvcompact.api import LLM
from kvcompact.errors import CapacityError
from kvcompact.evals.arms import FULL_CACHE_ARM, Arm
from kvcompact.evals.encoding import EncodedQuestion, encode_questions, encode_with_memory, split_into_messages
from kvcompact.evals.fidelity import RecordedOutput
from kvcompact.evals.kvpress.client import KvpressClient
from kvcompact.evals.results import Results
from kvcompact.evals.shared_prefill import SharedPrefill, can_share_prefill
from kvcompact.evals.tasks.base import TaskInstance
from kvcompact.evals.trial import TrialResult, batch_by_bytes, check_trial_capacity, run_trial, warm_up
from kvcompact.models.info import ModelInfo
from kvcompact.settings import ProgressCallback
from kvcompact.tokenization.chat import ChatTokenizer

if TYPE_CHECKING:
    from kvcompact.memory.memory import Memory

# The host memory for the full cache's logits and KV, which a group of jobs holds until every arm has run. A larger
# group creates fewer engines, each of which captures its graphs on CUDA.
MAX_GROUP_BYTES = {"cpu": 2**28, "cuda": 2**35}


@dataclass(frozen=True, eq=False)
class Case:
    """One context and its questions."""

    instance: TaskInstance
    questions: list[EncodedQuestion]  # Encoded without a memory policy.
    length: int  # The length from which a memory policy's default budget is derived.

    @classmethod
    def from_instance(cls, tokenizer: ChatTokenizer, instance: TaskInstance, length: int | None = None) -> "Case":
        questions = encode_questions(tokenizer, instance.examples, instance.is_conversation)
        return cls(instance, questions, length or len(questions[0].context.token_ids))

    @property
    def num_tokens(self) -> int:
        return len(self.questions[0].context.token_ids)


@dataclass(frozen=True, eq=False)
class Job:
    """The contexts of one trial, and the arms that have yet to run it."""

    cases: Sequence[Case]
    arms: Sequence[Arm]
    is_timed: bool = True  # If false, the job must have one case, and its arms may share the full cache's prefill.

    @property
    def num_tokens(self) -> int:
        return sum(case.num_tokens for case in self.cases)


@dataclass
class _FullCacheRecord:
    outputs: list[RecordedOutput | None] = field(default_factory=list)  # One for each question of the job.
    prefill: SharedPrefill | None = None


class ArmRunner:
    """Only one engine exists at a time, because each takes most of a GPU's free memory for its page pool."""

    def __init__(
        self,
        loaded_model: tuple[ModelInfo, ChatTokenizer],
        create_llm: Callable[[Arm], LLM],
        create_memory: Callable[[Arm, LLM, int], "Memory"],
        kvpress: KvpressClient,
        with_fidelity: bool,
    ) -> None:
        """The last argument of `create_memory` is `Case.length`."""
        self.model, self.tokenizer = loaded_model
        # An external engine returns no logits.
        self.with_fidelity = with_fidelity and self.model.backend == "native"
        self._create_llm = create_llm
        self._create_memory = create_memory
        self._kvpress = kvpress
        self._llms: dict[Arm, LLM] = {}
        self._warm_arms: set[Arm] = set()

    def describe_arm(self, arm: Arm) -> tuple[Results, object]:
        """Return the arm's record for results.json, and all that its results depend on besides the model and input."""
        if arm.is_kvpress:
            self._release_llm()
            return arm.record | {"calculated_bytes": True}, (arm, self._kvpress.check_press(arm))
        engine = self._get_llm(arm).engine
        compactor = engine.compactor
        record = arm.record | {
            "calculated_bytes": bool(compactor and compactor.simulated_slot_bytes),
            "trained_task_kinds": list(compactor.trained_task_kinds) if compactor else [],
        }
        return record, (arm, engine.config.compaction, engine.config.offload, compactor and compactor.identity)

    def find_capacity_error(self, arm: Arm, case: Case) -> str | None:
        """Return why `arm` cannot run `case`. With a memory policy, that is known only once the prompt is built."""
        try:
            if arm.memory == "none":
                check_trial_capacity(self._get_llm(FULL_CACHE_ARM if arm.is_kvpress else arm), case.questions)
        except CapacityError as error:
            return str(error)
        return None

    def run_jobs(
        self, jobs: Sequence[Job], with_nll: bool, stage: str, progress: ProgressCallback
    ) -> Iterator[tuple[Job, Arm, TrialResult | CapacityError]]:
        """Yield each trial as soon as it is complete. The full cache runs first, even if it is not one of the arms."""
        total_tokens = sum(job.num_tokens * len(self._list_arms(job)) for job in jobs)
        completed_tokens = 0
        for group in self._group_jobs(jobs):
            records = {job: _FullCacheRecord() for job in group}
            for arm in dict.fromkeys((FULL_CACHE_ARM, *(arm for job in group for arm in job.arms))):
                for job in (job for job in group if arm in self._list_arms(job)):
                    progress(stage, completed_tokens / total_tokens, f"{arm.name}, {job.num_tokens:,} tokens")
                    result: TrialResult | CapacityError
                    try:
                        run_arm = self._run_full_cache if arm == FULL_CACHE_ARM else partial(self._run_arm, arm)
                        result = run_arm(job, records[job], with_nll and arm in job.arms)
                    except CapacityError as error:
                        result = error.with_traceback(None)  # The frames refer to the engine.
                    completed_tokens += job.num_tokens
                    if arm in job.arms:
                        yield job, arm, result
        progress(stage, 1, "finished")

    def _needs_reference(self, job: Job) -> bool:
        return self.with_fidelity and any(arm != FULL_CACHE_ARM for arm in job.arms)

    def _list_arms(self, job: Job) -> set[Arm]:
        return {FULL_CACHE_ARM, *job.arms} if self._needs_reference(job) else set(job.arms)

    def _shares_prefill(self, job: Job) -> bool:
        arms = self._list_arms(job)
        has_sharing_arms = (
            FULL_CACHE_ARM in arms and sum(arm.memory == "none" and not arm.is_kvpress for arm in arms) > 1
        )
        return has_sharing_arms and not job.is_timed and can_share_prefill(self.model)

    def _group_jobs(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        max_bytes = min(MAX_GROUP_BYTES[self.model.device.type], psutil.virtual_memory().available // 4)
        return batch_by_bytes(jobs, self._estimate_job_bytes, max_bytes)

    def _estimate_job_bytes(self, job: Job) -> int:
        max_new_tokens = sum(question.max_new_tokens for case in job.cases for question in case.questions)
        job_bytes = max_new_tokens * self.model.vocab_size * torch.float16.itemsize if self._needs_reference(job) else 0
        return job_bytes + (self.model.get_uncompacted_bytes(job.num_tokens) if self._shares_prefill(job) else 0)

    def _run_full_cache(self, job: Job, record: _FullCacheRecord, with_nll: bool) -> TrialResult:
        """Run the cases of `job` that the full cache can hold, and fill `record`."""
        fitting_cases = [case for case in job.cases if not self.find_capacity_error(FULL_CACHE_ARM, case)]
        if not fitting_cases:
            return TrialResult()
        prefill = SharedPrefill(self.model, job.num_tokens) if self._shares_prefill(job) else None
        trial = run_trial(
            self._get_warm_llm(FULL_CACHE_ARM),
            [question for case in fitting_cases for question in case.questions],
            with_nll,
            record_outputs=self._needs_reference(job),
            prefill_hook=prefill.record_step if prefill else None,
        )
        record.prefill = prefill
        for case in job.cases:
            record.outputs += [
                trial.outputs.pop(0) if trial.outputs and case in fitting_cases else None for _ in case.questions
            ]
        for answer in trial.answers:
            answer |= {"kl": 0.0, "top1_agreement": 1.0, "reference_tokens": answer["output_tokens"]}
        return trial

    def _run_arm(self, arm: Arm, job: Job, record: _FullCacheRecord, with_nll: bool) -> TrialResult:
        questions = [question for case in job.cases for question in self._encode_case(arm, case)]
        for index, output in enumerate(record.outputs):
            questions[index] = replace(questions[index], reference=output)
        if arm.is_kvpress:
            self._release_llm()
            return self._kvpress.run_trial(arm, questions, with_nll)
        llm = self._get_warm_llm(arm)
        prefill_hook = record.prefill.replay_step if record.prefill and arm.memory == "none" else None
        # The reference answer is scored as part of a prompt. That is exact, so its NLL would not depend on retrieval.
        return run_trial(llm, questions, with_nll and not llm.engine.config.offload, prefill_hook=prefill_hook)

    def _encode_case(self, arm: Arm, case: Case) -> list[EncodedQuestion]:
        if arm.memory == "none":
            return case.questions
        instance = case.instance
        messages = split_into_messages(instance.examples[0].context, instance.atomic_segments, instance.user_role_only)
        memory = self._create_memory(arm, self._get_warm_llm(arm), case.length)
        return encode_with_memory(memory, self.tokenizer, messages, instance.examples, instance.is_conversation)

    def _get_llm(self, arm: Arm) -> LLM:
        if arm not in self._llms:
            self._release_llm()
            self._llms[arm] = self._create_llm(arm)
        return self._llms[arm]

    def _get_warm_llm(self, arm: Arm) -> LLM:
        llm = self._get_llm(arm)
        if arm not in self._warm_arms:
            warm_up(llm)
            self._warm_arms.add(arm)
        return llm

    def _release_llm(self) -> None:
        if self._llms:
            self._llms.clear()
            gc.collect()
            torch.cuda.empty_cache()
