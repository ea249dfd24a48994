"""The engine interface, with the request validation that its implementations share."""

import json
import sys
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import torch

from kvcompact.compactors.base import Compactor
from kvcompact.config.engine import EngineConfig
from kvcompact.core.request import Request, RequestStatus, TokenEvent
from kvcompact.core.sampling import SamplingParams, TokenConstraint
from kvcompact.errors import CapacityError, InputError, OptionError, format_option
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import CompactionSchedule, create_prompt_schedule, create_schedule
from kvcompact.kv_cache.page_estimator import PageEstimator
from kvcompact.kv_cache.segments import Counts
from kvcompact.models.info import ModelInfo
from kvcompact.offload.block_store import BlockStore
from kvcompact.offload.disk_cache import FORMAT_VERSION
from kvcompact.settings import PAGE_SLOTS, format_bytes
from kvcompact.tokenization.prompt import Prompt
from kvcompact.worker.device_timer import DeviceTimer

SLIDING_WINDOW_PROBE_TOKENS = 2**20


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """A snapshot of an engine's occupancy. The pages of an external engine are its KV blocks."""

    num_pages: int
    num_used_pages: int
    num_free_pages: int
    peak_used_pages: int
    num_running: int
    num_waiting: int
    # With `--kv offload`. The page counts above then include the sketches.
    host_capacity_bytes: int = 0
    used_host_bytes: int = 0
    peak_host_bytes: int = 0
    # Totals of speculative decoding.
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class BaseEngine(ABC):
    """One thread adds, steps and aborts requests. Any thread may call `create_request` and `get_stats`."""

    page_bytes: int
    num_reference_tokens = 0  # Tokens that the model has computed again to give a compactor reference queries.

    def __init__(
        self, config: EngineConfig, model: ModelInfo, compactor: Compactor | None, block_store: BlockStore
    ) -> None:
        self.config = config
        self.model = model
        self.compactor = compactor
        self.block_store = block_store
        self.pending_aborts: list[Request] = []  # The next step aborts these.
        self._compaction_timer = DeviceTimer(model.device)
        # Blocks that stay in this engine need no key for the model, which takes a pass over the weights to compute.
        self.cache_key = self._compute_cache_key() if block_store.disk_cache else b""

    @abstractmethod
    def step(self) -> list[TokenEvent]:
        """Advance the running requests. A request that fails is finished with its `error` set."""

    @abstractmethod
    def abort_request(self, request: Request) -> None:
        """Finish a request or a pinned context, and free its pages immediately."""

    @abstractmethod
    def get_stats(self) -> EngineStats: ...

    @abstractmethod
    def reset_peak_pages(self) -> None:
        """Start a new measurement of `EngineStats.peak_used_pages`."""

    @abstractmethod
    def count_slots(self, request: Request) -> int:
        """Return the slots of a running or pinned request, over all layers and heads."""

    @abstractmethod
    def get_slots_per_token(self) -> float:
        """Return the slots per head and computed token of the running requests, or 0 if there are none."""

    @abstractmethod
    def get_compacted_counts(self, request: Request) -> tuple[int, Counts] | None:
        """Return the number of compacted tokens of `request` and each head's slots for them, or None if it has none."""

    @abstractmethod
    def estimate_peak_pages(self, request: Request, num_tokens: int) -> int:
        """Return the peak number of pages that `request` uses up to `num_tokens`, including those of its parent."""

    @abstractmethod
    def _enqueue_request(self, request: Request) -> None: ...

    @property
    def compaction_seconds(self) -> float:
        return self._compaction_timer.get_seconds()

    def count_fetched_tokens(self) -> int:
        """Return the tokens that retrieval has fetched, over all queries and KV heads. This waits for the device."""
        return 0

    @property
    def has_unfinished_requests(self) -> bool:
        stats = self.get_stats()
        return bool(stats.num_running or stats.num_waiting)

    def create_request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        num_prompt_logprobs: int = 0,
        constraint: TokenConstraint | None = None,
        cache_salt: str = "",
        owner: str | None = "",
    ) -> Request:
        """Create and validate a request for `add_request`.

        It shares cached KV only with requests of the same `cache_salt`. The id `owner` owns the blocks that it saves to
        disk; with None, it saves none.
        """
        schedule = self._create_prompt_schedule(prompt, params.max_tokens)
        stop_token_ids = self._resolve_stop_token_ids(params)
        request = Request(
            list(prompt.token_ids), schedule, params, stop_token_ids, num_prompt_logprobs, constraint=constraint
        )
        self._validate_request(request, prompt.token_ids)
        if self.config.prefix_cache:
            root = self.cache_key + cache_salt.encode() + schedule.cache_key_suffix
            if num_prompt_logprobs and self.config.offload and self.config.offload.sparse_prefill:
                root += b"exact prefill"
            request.block_hasher = BlockHasher(root, request.token_ids, schedule.num_prefix_tokens, owner)
        return request

    def add_request(self, request: Request) -> Request:
        if request.parent:
            _check_pinned(request.parent)
        request.page_bytes = self.page_bytes
        if request.prefill_only or request.next_sample_index < request.max_num_tokens:
            self._enqueue_request(request)
        else:
            request.status = RequestStatus.FINISHED_LENGTH
        return request

    def add_prompt(self, prompt: Prompt, params: SamplingParams, num_prompt_logprobs: int = 0) -> Request:
        """Queue a request. The last `num_prompt_logprobs` tokens of `prompt` also get log-probabilities."""
        return self.add_request(self.create_request(prompt, params, num_prompt_logprobs))

    def add_context(self, prompt: Prompt, max_context: int | None = None) -> Request:
        """Queue a context, which is prefilled, compacted up to the raw window, and pinned until it is aborted."""
        schedule = self.create_schedule(prompt.prefix_length, len(prompt.token_ids), max_context)
        request = Request(list(prompt.token_ids), schedule, SamplingParams(0), prefill_only=True)
        self._validate_request(request, prompt.token_ids)
        return self.add_request(request)

    def create_continuation(
        self,
        context: Request,
        token_ids: list[int],
        params: SamplingParams,
        num_prompt_logprobs: int = 0,
        constraint: TokenConstraint | None = None,
    ) -> Request:
        """Create a request that appends `token_ids` to a pinned `context`. It shares the context's pages read-only."""
        _check_pinned(context)
        stop_token_ids = self._resolve_stop_token_ids(params)
        request = Request(
            context.token_ids + token_ids,
            context.schedule,
            params,
            stop_token_ids,
            num_prompt_logprobs,
            context,
            constraint=constraint,
        )
        self._validate_request(request, token_ids)
        return request

    def add_continuation(
        self, context: Request, token_ids: list[int], params: SamplingParams, num_prompt_logprobs: int = 0
    ) -> Request:
        return self.add_request(self.create_continuation(context, token_ids, params, num_prompt_logprobs))

    def run_until_finished(self, requests: Iterable[Request]) -> list[Request]:
        """Step until `requests` are finished or pinned. If one fails, or the iterable raises, all are aborted."""
        added_requests: list[Request] = []
        try:
            for request in requests:
                added_requests.append(request)  # noqa: PERF402 (`list` would lose them if the iterable raises)
            for request in added_requests:
                while request.is_pending:
                    self.step()
                if request.error:
                    raise request.error
        except BaseException:
            for request in added_requests:
                self.abort_request(request)
            raise
        return added_requests

    def create_schedule(
        self, num_prefix_tokens: int, num_context_tokens: int = 0, default_max_context: int | None = None
    ) -> CompactionSchedule:
        compaction = self.config.compaction
        if default_max_context and not compaction.max_context:
            compaction = replace(compaction, max_context=default_max_context)
        return create_schedule(compaction, num_prefix_tokens, num_context_tokens)

    def get_max_output_tokens(self, prompt: Prompt, max_tokens: int) -> int:
        """Return how many output tokens fit in the pool after `prompt`, from 1 to `max_tokens`."""
        request = Request(
            prompt.token_ids, self._create_prompt_schedule(prompt, max_tokens), SamplingParams(max_tokens)
        )
        lengths = range(request.num_prompt_tokens, min(request.max_num_tokens, self._get_max_offloaded_tokens() + 1))
        max_pages = self._get_max_request_pages()
        if lengths and self.estimate_peak_pages(request, lengths[-1]) <= max_pages:
            return len(lengths)
        return max(1, bisect_right(lengths, max_pages, key=lambda length: self.estimate_peak_pages(request, length)))

    def get_max_sequence_length(self) -> int:
        """Return the most prompt and output tokens of one request that fit the context limit and the pools."""
        max_model_len = self.create_schedule(0).max_model_len
        # The estimate takes linear time, and a sliding window stops growing long before its limit.
        is_sliding = self.config.compaction.schedule_kind == "sliding_window"
        probe_length = min(max_model_len, SLIDING_WINDOW_PROBE_TOKENS) if is_sliding else max_model_len
        length = 1 + self.get_max_output_tokens(Prompt([0], 0), probe_length - 1)
        return length if length < probe_length else max_model_len

    def estimate_peak_bytes(self, num_tokens: int, num_prefix_tokens: int) -> int:
        """Return the peak KV size of one request up to `num_tokens`, or up to its maximum length if that is less."""
        request = Request([], self.create_schedule(num_prefix_tokens), SamplingParams())
        num_tokens = min(num_tokens, request.schedule.max_model_len)
        num_sketch_pages = PageEstimator(self.config).estimate_peak_sketch_pages(num_tokens)
        return (self.estimate_peak_pages(request, num_tokens) + num_sketch_pages) * self.page_bytes

    def warm_up(self) -> None:
        """Run a short request, so that the first real one does not wait for kernel compilation or page faults."""
        schedule = self.create_schedule(0)
        request = Request([0] * max(1, min(PAGE_SLOTS, schedule.max_model_len) - 2), schedule, SamplingParams(2))
        self._validate_request(request, request.token_ids)
        self.run_until_finished([self.add_request(request)])

    def get_synchronized_time(self) -> float:
        """Return `time.perf_counter()` after the device has finished its queued work."""
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _create_prompt_schedule(self, prompt: Prompt, max_tokens: int) -> CompactionSchedule:
        return create_prompt_schedule(self.config.compaction, prompt.prefix_length, len(prompt.token_ids), max_tokens)

    def _apply_pending_aborts(self) -> None:
        while self.pending_aborts:
            self.abort_request(self.pending_aborts.pop())

    def _get_max_request_pages(self) -> int:
        return self.get_stats().num_pages

    def _get_max_offloaded_tokens(self) -> int:
        """Return the length of the longest request whose KV fits in the host pool."""
        if not self.config.offload:
            return sys.maxsize
        estimator = PageEstimator(self.config)
        column_bytes = estimator.count_host_pages(PAGE_SLOTS) * estimator.host_page_bytes
        return self.get_stats().host_capacity_bytes // column_bytes * PAGE_SLOTS

    def _compute_cache_key(self) -> bytes:
        """Serialize everything, except the tokens, that the contents of saved blocks depend on."""
        method = (self.compactor.identity, asdict(self.config.compaction)) if self.compactor else None
        offload = asdict(self.config.offload) if self.config.offload else None
        return json.dumps([FORMAT_VERSION, self.model.cache_identity, method, offload], sort_keys=True).encode()

    def _resolve_stop_token_ids(self, params: SamplingParams) -> frozenset[int]:
        vocab_size = self.model.vocab_size
        for option, token_ids in (("logit_bias", params.logit_bias), ("stop_token_ids", params.stop_token_ids)):
            for token_id in token_ids:
                if not 0 <= token_id < vocab_size:
                    raise OptionError(option, f"has token {token_id}, outside the model's vocabulary of {vocab_size:,}")
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.model.eos_token_ids)

    def _validate_request(self, request: Request, new_token_ids: list[int]) -> None:
        if not new_token_ids:
            raise InputError("the prompt is empty")
        if not 0 <= request.num_prompt_logprobs < len(new_token_ids):
            raise InputError(
                f"num_prompt_logprobs={request.num_prompt_logprobs} must be from 0 to {len(new_token_ids) - 1}: "
                "a prompt's first token cannot be scored"
            )
        vocab_size = self.model.vocab_size
        for token_id in (min(new_token_ids), max(new_token_ids)):
            if not 0 <= token_id < vocab_size:
                raise InputError(f"the prompt has token {token_id}, outside the model's vocabulary of {vocab_size:,}")
        request.schedule.check_length(request.num_prompt_tokens)
        # A client that scores a prompt may discard the last log-probability, assuming that it is a generated token's.
        fills_context = request.num_prompt_tokens == request.schedule.max_model_len
        if fills_context and request.num_prompt_logprobs and request.sampling_params.max_tokens:
            raise CapacityError(
                f"the prompt's {request.num_prompt_tokens:,} tokens fill the context limit, so no token can be "
                f"generated: compact with {format_option('kv', 'still')} and a larger {format_option('max_context')}"
            )
        self._check_capacity(request)

    def _check_capacity(self, request: Request) -> None:
        if request.max_num_computed_tokens > (max_tokens := self._get_max_offloaded_tokens()):
            raise CapacityError(
                f"a sequence of {request.max_num_tokens:,} tokens exceeds the {max_tokens:,} that fit in "
                f"{format_bytes(self.get_stats().host_capacity_bytes)} of host memory: "
                f"raise {format_option('host_memory')}, and {format_option('kv_memory')} for its sketches"
            )
        num_pages = self.estimate_peak_pages(request, request.max_num_computed_tokens)
        max_pages = self._get_max_request_pages()
        if num_pages > max_pages:
            hint = "more" if self.compactor else f"with {format_option('kv', 'still')}"
            raise CapacityError(
                f"a sequence of {request.max_num_tokens:,} tokens needs {format_bytes(num_pages * self.page_bytes)} of "
                f"KV ({num_pages:,} pages), and the pool has {format_bytes(max_pages * self.page_bytes)} "
                f"({max_pages:,}): raise {format_option('kv_memory')}, or compact {hint}"
            )


def _check_pinned(context: Request) -> None:
    if context.status is not RequestStatus.PINNED:
        raise InputError("the context is not open")
