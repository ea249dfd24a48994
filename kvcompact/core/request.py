"""A request and its progress through the engine."""

import itertools
import math
import random
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvcompact.core.sampling import (
    UNUSED_SAMPLING_INPUT,
    LogitsAdjustments,
    SampledToken,
    SamplingInput,
    SamplingParams,
    TokenConstraint,
)
from kvcompact.core.speculation import PromptLookup
from kvcompact.errors import KvcompactError, ModelError, format_option
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import CompactionSchedule


class RequestStatus(Enum):
    WAITING = auto()
    RUNNING = auto()
    PREEMPTED = auto()
    PINNED = auto()  # A prefilled context, which keeps its KV until it is aborted.
    FINISHED_STOPPED = auto()
    FINISHED_LENGTH = auto()
    FINISHED_ABORTED = auto()
    FINISHED_ERROR = auto()


FinishReason = Literal["stop", "length", "cancelled", "error"]
_FINISH_REASONS: dict[RequestStatus, FinishReason] = {
    RequestStatus.FINISHED_STOPPED: "stop",
    RequestStatus.FINISHED_LENGTH: "length",
    RequestStatus.FINISHED_ABORTED: "cancelled",
    RequestStatus.FINISHED_ERROR: "error",
}
_request_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Request:
    token_ids: list[int]  # The parent's tokens, the prompt, and the output so far.
    schedule: CompactionSchedule
    sampling_params: SamplingParams
    stop_token_ids: frozenset[int] = frozenset()
    num_prompt_logprobs: int = 0  # The number of final prompt tokens that get a log-probability.
    parent: "Request | None" = None  # The pinned context that this request continues.
    prefill_only: bool = False  # Pin the KV after the prefill, and generate nothing.
    constraint: TokenConstraint | None = None
    block_hasher: BlockHasher | None = None  # With None, the request bypasses the prefix cache.

    request_id: int = field(default_factory=_request_ids.__next__)
    status: RequestStatus = RequestStatus.WAITING
    error: Exception | None = None
    sampled_tokens: list[SampledToken] = field(default_factory=list)  # The scored prompt tokens, then the output.
    output_token_counts: Counter[int] = field(default_factory=Counter)  # Counted only if the logits are adjusted.
    num_cached_tokens: int = 0  # Prompt tokens that the prefix cache supplied.
    num_preemptions: int = 0
    isolate_until: int = 0  # After a failed batch, the request runs alone until it has computed this many tokens.
    num_prompt_pages: int = 0  # Device memory at the end of the prefill, in pages.
    host_bytes: int = 0  # The size of the offloaded KV at the end of the prefill.
    page_bytes: int = 0
    draft_token_ids: list[int] = field(default_factory=list)  # They follow `token_ids` in the current step.
    pending_row: int | None = None  # The request's last row in a batch of sampled tokens that is not yet read.

    num_prompt_tokens: int = field(init=False)
    max_num_tokens: int = field(init=False)
    rng: random.Random = field(init=False)
    prompt_lookup: PromptLookup = field(init=False)
    private_cache_salt: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    _adjusts_logits: bool = field(init=False)
    _constant_input: SamplingInput | None = field(init=False)  # Set if all output tokens have the same input.
    _penalized_prompt_ids: NDArray[np.int64] = field(init=False)
    # One draw for each output token. A rejected draft leaves its draws to the tokens that take its positions.
    _quantiles: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.max_num_tokens = min(self.num_prompt_tokens + self.sampling_params.max_tokens, self.schedule.max_model_len)
        params = self.sampling_params
        self.rng = random.Random(params.seed)
        self.prompt_lookup = PromptLookup(self.token_ids, self.stop_token_ids)
        has_penalty = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        self._adjusts_logits = bool(has_penalty or params.logit_bias or params.min_tokens or self.constraint)
        self._constant_input = None if self._adjusts_logits or params.temperature else SamplingInput(params)
        self._penalized_prompt_ids = np.unique(np.array(self.token_ids if params.repetition_penalty != 1 else [], int))

    @property
    def finish_reason(self) -> FinishReason | None:
        return _FINISH_REASONS.get(self.status)

    @property
    def is_pending(self) -> bool:
        """Whether the engine still has work to do for this request."""
        return self.finish_reason is None and self.status is not RequestStatus.PINNED

    @property
    def output_token_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def kv_bytes(self) -> int:
        return self.num_prompt_pages * self.page_bytes

    @property
    def logprobs(self) -> list[float]:
        return [sampled_token.logprob for sampled_token in self.sampled_tokens]

    @property
    def next_sample_index(self) -> int:
        """The index of the first token that still needs a log-probability."""
        return self.num_prompt_tokens - self.num_prompt_logprobs + len(self.sampled_tokens)

    @property
    def max_num_computed_tokens(self) -> int:
        """The final length of the KV cache. The last token of an output is never computed."""
        return self.max_num_tokens - (not self.prefill_only)

    @property
    def num_tokens_to_compute(self) -> int:
        return min(len(self.token_ids), self.max_num_computed_tokens)

    def create_sampling_input(self, index: int) -> SamplingInput:
        """Prepare to sample token number `index`, at most the next one. A constraint that fails sets `error`."""
        if index < len(self.token_ids):
            return SamplingInput(self.sampling_params, self.token_ids[index])
        if self._constant_input:
            return self._constant_input
        allowed_mask = None
        if self.constraint:
            try:
                allowed_mask = self.constraint.get_allowed_mask(self.token_ids)
            except KvcompactError as error:
                self.error = error
        return self._create_output_input(index, self.output_token_counts, allowed_mask)

    def create_draft_inputs(self, first_input: SamplingInput) -> list[SamplingInput]:
        """Return the input of the token after each draft token, as if that draft token were accepted.

        `first_input` samples the next token. The draft is cut at the first token that the constraint does not accept.
        """
        draft = self.draft_token_ids
        inputs = [first_input]
        constraint = self.constraint.clone_for_request(0) if self.constraint and not self.error else None
        token_counts = self.output_token_counts
        for length, token_id in enumerate(draft, 1):
            allowed_mask = None
            if constraint:
                adjustments = inputs[-1].adjustments
                if adjustments and adjustments.allowed_mask is not None and adjustments.allowed_mask[token_id]:
                    # A failure is reported if the request reaches this token in a later step.
                    with suppress(KvcompactError):
                        allowed_mask = constraint.get_allowed_mask(draft[:length])
                if allowed_mask is None:
                    self.draft_token_ids = draft[: length - 1]
                    break
            if self._adjusts_logits:
                token_counts = token_counts.copy()
                token_counts[token_id] += 1
            inputs.append(self._create_output_input(len(self.token_ids) + length, token_counts, allowed_mask))
        return inputs[1:] + [UNUSED_SAMPLING_INPUT] * (len(draft) + 1 - len(inputs))

    def check_logprobs(self, sampled_tokens: Iterable[SampledToken]) -> None:
        """Set `error` if the model produced NaN logits."""
        if any(math.isnan(sampled_token.logprob) for sampled_token in sampled_tokens):
            self.error = ModelError(
                f"the model's output overflowed: use {format_option('dtype', 'bfloat16')} or float32"
            )

    def append_sampled_token(self, sampled_token: SampledToken) -> RequestStatus | None:
        """Record the token at `next_sample_index`. Returns the final status if it is the last one."""
        token_id = sampled_token.token_id
        index = self.num_prompt_tokens - self.num_prompt_logprobs + len(self.sampled_tokens)
        self.sampled_tokens.append(sampled_token)
        if index >= self.num_prompt_tokens:
            self.token_ids.append(token_id)
            if self._adjusts_logits:
                self.output_token_counts[token_id] += 1
            if token_id in self.stop_token_ids:
                return RequestStatus.FINISHED_STOPPED
        return RequestStatus.FINISHED_LENGTH if index + 1 == self.max_num_tokens else None

    def _create_output_input(
        self, index: int, token_counts: Counter[int], allowed_mask: NDArray[np.bool_] | None
    ) -> SamplingInput:
        params = self.sampling_params
        output_index = index - self.num_prompt_tokens
        quantile = 0.0
        if params.temperature:
            while len(self._quantiles) <= output_index:
                self._quantiles.append(self.rng.random())
            quantile = self._quantiles[output_index]
        if not self._adjusts_logits:
            return SamplingInput(params, None, quantile)
        bans_stop_tokens = output_index < params.min_tokens and not self.constraint
        banned_token_ids: Collection[int] = self.stop_token_ids if bans_stop_tokens else ()
        adjustments = LogitsAdjustments(self._penalized_prompt_ids, token_counts, banned_token_ids, allowed_mask)
        return SamplingInput(params, None, quantile, adjustments)


@dataclass(slots=True)
class TokenEvent:
    """A token that `request` generated in a step."""

    request: Request
    sampled_token: SampledToken
