"""Decides which requests run in each step, and with how many tokens.

Requests are served in order of arrival. When the pool is exhausted, the newest running request is preempted: its pages
are freed, and its KV is later restored from the prefix cache or recomputed. The result is the same, except that with
`--kv offload` recomputed output tokens get exact attention instead of retrieval.

A step is `schedule`, `create_sampling_inputs` and `commit_step`. `update_from_output` follows either before
`commit_step`, or in the next step after `schedule`, so that the host need not wait for the device. A step with draft
tokens requires the former.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import isnan

import numpy as np

from kvcompact.config.engine import EngineConfig
from kvcompact.config.speculation import MAX_SPECULATING_REQUESTS, SpeculationConfig
from kvcompact.core.compaction_tasks import create_compaction_tasks
from kvcompact.core.request import Request, RequestStatus, TokenEvent
from kvcompact.core.sampling import UNUSED_SAMPLING_INPUT, SampledToken, SamplingInput
from kvcompact.core.scheduler_output import CompactionTask, ScheduledRequest, SchedulerOutput
from kvcompact.errors import CapacityError, format_option
from kvcompact.kv_cache.block_prefetch import BlockPrefetcher
from kvcompact.kv_cache.manager import KVCacheManager
from kvcompact.kv_cache.page_table import PageOps, PageTableSnapshot, RequestPageTables
from kvcompact.kv_cache.segments import Counts, count_pages
from kvcompact.settings import AUTO, PAGE_SLOTS

# Limits the memory of the logits: one row takes 600 KB with a vocabulary of 150,000.
MAX_PROMPT_LOGPROBS_PER_STEP = 256
# A request waits while a running one has yet to compute this many tokens of their common prefix.
MIN_SHARED_PREFIX_TOKENS = 64
# A decoding request allocates one page ahead for this many running requests, so that few of them allocate in one step.
REQUESTS_PER_LOOKAHEAD_PAGE = 32
MAX_LOOKAHEAD_PAGES = 7


@dataclass(slots=True)
class _DecodeState:
    """Lets a request decode up to `end` tokens with no page allocation and no commit."""

    tables: RequestPageTables
    snapshot: PageTableSnapshot
    start: int  # The token for which `snapshot` was created.
    commit_start: int  # The pages before this token have been committed.
    end: int = 0


def _is_decoding(request: Request, start: int) -> bool:
    """Return whether token `start` is the newest output token of `request`, read or not."""
    return start >= request.num_prompt_tokens and start >= len(request.token_ids) - 1


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        kv_cache: KVCacheManager,
        prefetcher: BlockPrefetcher | None = None,
        speculation: SpeculationConfig | None = None,
    ) -> None:
        self._speculation = speculation
        self._prefetcher = prefetcher
        self._config = config
        self._kv_cache = kv_cache
        self._requests: dict[int, Request] = {}
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.pinned: list[Request] = []
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self._decode_states: dict[Request, _DecodeState] = {}  # Of the running requests that have begun to decode.
        self._uncommitted: dict[Request, ScheduledRequest] = {}
        # A waiting request followed by the running ones, and the number of pages that it could share with them.
        self._last_prefix_match: tuple[tuple[Request, ...], Counts] = (), np.zeros(1, np.int64)

    def add_request(self, request: Request) -> None:
        self._requests[request.request_id] = request
        self.waiting.append(request)

    def abort_request(self, request: Request) -> None:
        """Abort `request`. For a pinned context, this also aborts the requests that continue it."""
        for child in [other for other in (*self.waiting, *self.running) if other.parent is request]:
            self._finish_request(child, RequestStatus.FINISHED_ABORTED)
        if request.finish_reason is None:
            self._finish_request(request, RequestStatus.FINISHED_ABORTED)

    def fail_request(self, request_id: int, error: Exception | None) -> None:
        """End a request whose slots may be unwritten, and cache none of them. With no `error`, it is aborted."""
        request = self._requests[request_id]
        request.block_hasher = None
        request.error = error
        self._finish_request(request, RequestStatus.FINISHED_ERROR if error else RequestStatus.FINISHED_ABORTED)

    def abort_step(self) -> None:
        """After an interrupted step, abort the running requests, and forget the sampled tokens that were not read."""
        for request in list(self.running):
            self.fail_request(request.request_id, None)
        for request in self.waiting:
            request.pending_row = None

    def schedule_compactions(self) -> list[CompactionTask]:
        """Return the ready spans of one request, from the first that the prefix cache lacks, or an empty list.

        After compacting them, call `reserve_compaction`, `allocate_compacted_slots` and `complete_compaction` for each.
        """
        for request in list(self.running):
            if (state := self._decode_states.get(request)) and state.tables.raw.end <= state.end:
                continue
            tasks = create_compaction_tasks(request, self._kv_cache, self._config.compaction)
            for index, task in enumerate(tasks):
                if self.reserve_compaction(task):
                    return tasks[index:]
        return []

    def reserve_compaction(self, task: CompactionTask) -> bool:
        """Make pages available for `task`, and return whether its slots must be written.

        They need not be if the request has been preempted or has failed, or if the prefix cache supplies the span.
        """
        request = self._requests.get(task.request_id)
        return (
            request is not None
            and request.status is RequestStatus.RUNNING
            and self._preempt_until_available(request, partial(self._kv_cache.find_exhausted_pool_for_span, task.span))
            and not self._kv_cache.attach_cached_span(request, task.span)
        )

    def allocate_compacted_slots(self, task: CompactionTask, cell_counts: Counts) -> tuple[Counts, PageOps]:
        return self._kv_cache.allocate_compacted_slots(self._requests[task.request_id], task.span, cell_counts)

    def complete_compaction(self, task: CompactionTask) -> None:
        self._kv_cache.commit_compacted_span(self._requests[task.request_id], task.span)

    def propose_drafts(self) -> dict[Request, list[int]]:
        """Return the draft tokens that are worth verifying after the tokens that have been read so far."""
        speculation = self._speculation
        running = self.running
        if not (speculation and 0 < len(running) <= MAX_SPECULATING_REQUESTS):
            return {}
        starts = list(map(self._get_num_computed_tokens, running))
        if not all(map(_is_decoding, running, starts)):
            return {}
        kv_cache = self._kv_cache
        kv_bytes = list(map(kv_cache.estimate_attention_bytes, running))
        token_budget = min(self._config.max_num_batched_tokens, self._config.max_num_seqs) - len(running)
        drafts = {}
        for request, start, min_probability in zip(
            running, starts, speculation.compute_min_probabilities(kv_bytes), strict=True
        ):
            # Draft tokens attend to the same compacted and offloaded tokens as the token before them.
            end = min(kv_cache.get_layout_end(request, start) - 1, request.max_num_computed_tokens)
            if draft := request.prompt_lookup.propose_draft(min_probability, min(end - start - 1, token_budget)):
                drafts[request] = draft
                token_budget -= len(draft)
        return drafts

    def schedule(self) -> SchedulerOutput:
        """Select the tokens of the next forward pass, and allocate their slots. No span may be ready to compact."""
        self._pin_prefilled_contexts()
        self._admit_requests()
        output = SchedulerOutput([], PageOps())
        token_budgets, requests = self._assign_token_budgets()
        drafts = {} if any(request.pending_row is not None for request in requests) else self.propose_drafts()
        logprob_budget = MAX_PROMPT_LOGPROBS_PER_STEP
        for request in requests:
            state = self._decode_states.get(request)
            if state and (start := state.tables.raw.end) < state.end and request not in drafts:
                state.tables.set_length(start + 1)
                token_id = request.token_ids[start] if request.pending_row is None else ~request.pending_row
                num_prefix_tokens = request.schedule.num_prefix_tokens
                scheduled = ScheduledRequest(
                    request.request_id, [token_id], start, 1, num_prefix_tokens, state.snapshot
                )
                output.requests.append(scheduled)
            elif request.status is RequestStatus.RUNNING:  # An earlier request of this step may have preempted it.
                token_budget = token_budgets.get(request, 1)
                draft = drafts.get(request, [])
                logprob_budget -= self._schedule_request(request, token_budget, logprob_budget, draft, output)
        output.is_synchronous = bool(drafts) or not self._decode_states
        return output

    def create_sampling_inputs(self, output: SchedulerOutput) -> list[SamplingInput]:
        """Return one input for each row of logits. The sampled tokens of earlier steps must have been recorded."""
        inputs: list[SamplingInput] = []
        for scheduled in output.requests:
            if not (request := self._requests.get(scheduled.request_id)):
                inputs += [UNUSED_SAMPLING_INPUT] * scheduled.num_logits
                continue
            if scheduled.num_logits == 1:
                inputs.append(request.create_sampling_input(scheduled.start + len(scheduled.token_ids)))
            elif scheduled.num_draft_tokens:
                inputs.append(request.create_sampling_input(scheduled.start + 1))
                inputs += request.create_draft_inputs(inputs[-1])
            elif scheduled.num_logits:
                inputs += map(request.create_sampling_input, scheduled.sample_indices)
            else:
                continue
            request.pending_row = len(inputs) - 1
        return inputs

    def update_from_output(self, output: SchedulerOutput, sampled_tokens: list[SampledToken]) -> list[TokenEvent]:
        """Record `sampled_tokens`, which has one entry for each row of logits, and finish the requests that end."""
        events = []
        end_row = 0
        for scheduled in output.requests:
            first_row = end_row
            end_row += scheduled.num_logits
            if not (request := self._requests.get(scheduled.request_id)):
                continue
            request.pending_row = None
            request_tokens = sampled_tokens[first_row:end_row]
            if scheduled.num_draft_tokens:
                request_tokens = self._verify_draft(request, scheduled, request_tokens)
            for sampled_token in request_tokens:
                if request.error or isnan(sampled_token.logprob):
                    request.check_logprobs(request_tokens)
                    self.fail_request(request.request_id, request.error)
                    break
                final_status = request.append_sampled_token(sampled_token)
                if (num_output_tokens := len(request.token_ids) - request.num_prompt_tokens) > 0:
                    events.append(TokenEvent(request, sampled_token))
                if final_status:
                    self._commit_request(request)
                    self._finish_request(request, final_status)
                elif num_output_tokens == 1:
                    self._commit_request(request)
                    self._kv_cache.cache_resume_points(request)
        return events

    def commit_step(self) -> None:
        """Cache and free the pages that the latest forward pass completes. It need only have been queued."""
        for request in list(self._uncommitted):
            self._commit_request(request)

    def retry_individually(self, output: SchedulerOutput, error: Exception) -> None:
        """After a failed forward pass, requeue its requests to run one at a time. A request that ran alone fails."""
        for scheduled in reversed(output.requests):
            if not (request := self._requests.get(scheduled.request_id)):
                continue
            if len(output.requests) == 1:
                self.fail_request(request.request_id, error)
            else:
                request.pending_row = None
                request.isolate_until = scheduled.end - scheduled.num_draft_tokens
                self._preempt_request(request)

    def _schedule_request(
        self, request: Request, token_budget: int, logprob_budget: int, draft: list[int], output: SchedulerOutput
    ) -> int:
        """Allocate slots for `request` and add it to `output`. Returns how much of `logprob_budget` it uses."""
        kv_cache = self._kv_cache
        start = self._get_num_computed_tokens(request)
        if start == request.max_num_computed_tokens:  # Its last token is not yet read.
            return 0
        logits_start = len(request.token_ids) if request.prefill_only else max(start, request.next_sample_index - 1)
        end = min(start + token_budget, logits_start + 1 + logprob_budget)
        if not self._preempt_until_available(request, partial(kv_cache.find_exhausted_pool, request, end - start)):
            return 0
        if draft and kv_cache.find_exhausted_pool(request, 1 + len(draft)):
            draft = []
        request.draft_token_ids = draft
        token_ids = request.token_ids[start:end] + draft
        if not token_ids:
            assert request.pending_row is not None
            token_ids = [~request.pending_row]
        is_decoding = _is_decoding(request, start)
        num_lookahead_tokens = self._count_lookahead_tokens(request, start) if is_decoding and not draft else 0
        snapshot = kv_cache.allocate_slots(
            request, len(token_ids) + num_lookahead_tokens, len(draft) + num_lookahead_tokens, output.page_ops
        )
        if is_decoding:
            tables = kv_cache.get_page_tables(request)
            tables.set_length(start + len(token_ids))
            previous_state = self._decode_states.get(request)
            commit_start = previous_state.start if previous_state else start
            self._decode_states[request] = _DecodeState(tables, snapshot, start, commit_start)
        num_logits = max(0, end - logits_start)
        self._uncommitted[request] = scheduled = ScheduledRequest(
            request.request_id,
            token_ids,
            start,
            num_logits + len(draft),
            request.schedule.num_prefix_tokens,
            snapshot,
            len(draft),
        )
        output.requests.append(scheduled)
        return max(0, num_logits - 1)

    def _count_lookahead_tokens(self, request: Request, start: int) -> int:
        """Return how many slots after token `start` to allocate now, if every running request could have as many."""
        num_pages = min(len(self.running) // REQUESTS_PER_LOOKAHEAD_PAGE, MAX_LOOKAHEAD_PAGES)
        if not (num_pages and self._config.model.is_all_global):
            return 0
        if self._kv_cache.find_exhausted_pool(request, len(self.running) * (1 + num_pages) * PAGE_SLOTS):
            return 0
        end = min(
            (count_pages(start + 1) + num_pages) * PAGE_SLOTS,
            self._kv_cache.get_layout_end(request, start) - 1,
            request.max_num_computed_tokens,
        )
        return max(0, end - start - 1)

    def _verify_draft(
        self, request: Request, scheduled: ScheduledRequest, sampled_tokens: list[SampledToken]
    ) -> list[SampledToken]:
        """Return `sampled_tokens` up to the first that differs from the draft, and release the slots after it."""
        draft = request.draft_token_ids
        num_accepted_tokens = next(
            (index for index, token_id in enumerate(draft) if token_id != sampled_tokens[index].token_id), len(draft)
        )
        request.prompt_lookup.record_result(scheduled.num_draft_tokens, num_accepted_tokens)
        self.num_draft_tokens += scheduled.num_draft_tokens
        self.num_accepted_tokens += num_accepted_tokens
        self._kv_cache.get_page_tables(request).set_length(scheduled.start + 1 + num_accepted_tokens)
        return sampled_tokens[: num_accepted_tokens + 1]

    def _commit_request(self, request: Request) -> None:
        if not (scheduled := self._uncommitted.pop(request, None)):
            return
        kv_cache = self._kv_cache
        if state := self._decode_states.get(request):
            kv_cache.commit_tokens(request, state.commit_start)
            if not scheduled.num_draft_tokens:
                state.end = min(kv_cache.get_stable_end(request, state.snapshot), request.max_num_computed_tokens)
        else:
            kv_cache.commit_tokens(request, scheduled.start)
            if scheduled.end == request.num_prompt_tokens:
                request.num_prompt_pages, request.host_bytes = kv_cache.measure_footprint(request)

    def _list_prefilling_requests(self) -> list[Request]:
        return [request for request in self.running if request not in self._decode_states]

    def _get_num_computed_tokens(self, request: Request) -> int:
        return self._kv_cache.get_page_tables(request).num_computed_tokens

    def _assign_token_budgets(self) -> tuple[dict[Request, int], list[Request]]:
        """Return the number of tokens of each request that may compute more than one, and the requests of the step."""
        max_batch_tokens = self._config.max_num_batched_tokens
        prefilling = self._list_prefilling_requests()
        remaining_tokens = {}
        chunk_limits = {}
        for request in prefilling:
            start = self._get_num_computed_tokens(request)
            remaining_tokens[request] = request.num_tokens_to_compute - start
            end = self._kv_cache.limit_chunk_end(request, start, request.num_tokens_to_compute)
            chunk_limits[request] = max(1, end - start)
            if start < request.isolate_until:
                return {request: min(end - start, max_batch_tokens)}, [request]
        # Every request gets one token, so that a long prefill never stalls decoding. Half of the rest goes to the
        # prompts with the fewest remaining tokens, so that a long prefill does not delay a short one either.
        budgets = dict.fromkeys(prefilling, 1)
        num_unassigned = max(0, max_batch_tokens - len(self.running))
        shortest_first = sorted(prefilling, key=remaining_tokens.__getitem__)
        for requests, num_withheld in ((shortest_first, num_unassigned // 2), (prefilling, 0)):
            for request in requests:
                num_extra_tokens = min(chunk_limits[request] - budgets[request], num_unassigned - num_withheld)
                budgets[request] += num_extra_tokens
                num_unassigned -= num_extra_tokens
        return budgets, list(self.running)

    def _pin_prefilled_contexts(self) -> None:
        for request in [request for request in self.running if request.prefill_only]:
            if self._get_num_computed_tokens(request) == request.num_tokens_to_compute:
                self._kv_cache.pin_request(request)
                self.running.remove(request)
                self.pinned.append(request)
                request.status = RequestStatus.PINNED
                request.num_prompt_pages, request.host_bytes = self._kv_cache.measure_footprint(request)

    def _admit_requests(self) -> None:
        kv_cache = self._kv_cache
        for request in list(self.waiting):
            # A preempted request is recomputed only after its last sampled token has been read.
            if len(self.running) >= self._config.max_num_seqs or request.pending_row is not None:
                return
            prefilling = [
                other
                for other in self._list_prefilling_requests()
                if self._get_num_computed_tokens(other) + 1 < other.num_tokens_to_compute
            ]
            if any(self._computes_shared_prefix(other, request) for other in prefilling):
                continue
            num_pages = sum(map(kv_cache.count_reserved_pages, prefilling), kv_cache.count_required_pages(request))
            page_deficit = num_pages - kv_cache.count_available_pages()
            has_deficit = (page_deficit > 0).any()
            if has_deficit and self.running and not self._fits_by_sharing(request, page_deficit):
                return
            if self._prefetcher:
                # With nothing running, no request is delayed if the blocks are loaded in this step.
                if self.running and not self._prefetcher.advance_request(request):
                    continue
                self._prefetcher.discard_request(request)
            # With nothing running, a deficit means that pinned contexts leave too few pages to restore a prefix into.
            num_cached_tokens = kv_cache.add_request(request, restore_prefix=bool(self.running) or not has_deficit)
            if request.status is RequestStatus.WAITING:
                request.num_cached_tokens = num_cached_tokens
            request.status = RequestStatus.RUNNING
            self.waiting.remove(request)
            self.running.append(request)

    def _computes_shared_prefix(self, running: Request, waiting: Request) -> bool:
        """Return whether `running` is about to compute tokens that `waiting` could then take from the prefix cache."""
        if not (running.block_hasher and waiting.block_hasher):
            return False
        column = (self._get_num_computed_tokens(running) + MIN_SHARED_PREFIX_TOKENS) // PAGE_SLOTS
        if (column + 1) * PAGE_SLOTS >= min(running.num_tokens_to_compute, waiting.next_sample_index):
            return False
        return running.block_hasher.hash_page_column(column, "raw") == waiting.block_hasher.hash_page_column(
            column, "raw"
        )

    def _fits_by_sharing(self, request: Request, page_deficit: Counts) -> bool:
        """Return whether running requests already use at least `page_deficit` of the pages that `request` needs."""
        if not request.block_hasher:
            return False
        # Prefix matching is linear in the prompt length, so a rejection is reused while the running set is unchanged.
        requests = (request, *self.running)
        last_requests, num_shared_pages = self._last_prefix_match
        if requests != last_requests or (page_deficit <= num_shared_pages).all():
            num_shared_pages = self._kv_cache.count_shared_pages(request)
            self._last_prefix_match = requests, num_shared_pages
        return bool((page_deficit <= num_shared_pages).all())

    def _preempt_until_available(self, request: Request, find_exhausted_pool: Callable[[], str | None]) -> bool:
        """Preempt the newest requests until no pool is exhausted. Returns whether `request` is still running."""
        while pool_option := find_exhausted_pool():
            if self.running == [request]:
                self.fail_request(request.request_id, self._create_capacity_error(request, pool_option))
                return False
            newest = self.running[-1]
            self._kv_cache.cache_resume_points(newest)
            self._preempt_request(newest)
            if newest is request:
                return False
        return True

    def _create_capacity_error(self, request: Request, pool_option: str) -> CapacityError:
        if self.pinned:
            cause = f"open contexts ({len(self.pinned)}) hold its pages: call Context.close(), or"
        else:
            cause = f"the text is too dense to fit with {format_option('ratio', AUTO)}:"
        return CapacityError(
            f"the KV pool is exhausted after {self._get_num_computed_tokens(request):,} tokens of the request; "
            f"{cause} raise {format_option(pool_option)}"
        )

    def _preempt_request(self, request: Request) -> None:
        self.running.remove(request)
        self._free_request(request)
        request.status = RequestStatus.PREEMPTED
        request.num_preemptions += 1
        self.waiting.appendleft(request)

    def _finish_request(self, request: Request, status: RequestStatus) -> None:
        queues = {RequestStatus.RUNNING: self.running, RequestStatus.PINNED: self.pinned}
        queues.get(request.status, self.waiting).remove(request)
        del self._requests[request.request_id]
        if self._prefetcher:
            self._prefetcher.discard_request(request)
        self._kv_cache.cache_resume_points(request)
        self._free_request(request)
        request.status = status

    def _free_request(self, request: Request) -> None:
        self._decode_states.pop(request, None)
        self._uncommitted.pop(request, None)
        self._kv_cache.free_request(request)
