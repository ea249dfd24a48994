"""Drives the scheduler and the KV cache manager with seeded random requests, and no model.

A shadow pool stores in each slot a digest of its token or span, so the contents of every page can be checked.
The sampled token is a function of the preceding tokens, so every output can be checked too.
"""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig
from kvcompact.config.model import ModelConfig
from kvcompact.config.speculation import SpeculationConfig
from kvcompact.core.request import Request
from kvcompact.core.sampling import SampledToken, SamplingParams
from kvcompact.core.scheduler import Scheduler
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import create_schedule
from kvcompact.kv_cache.manager import KVCacheManager
from kvcompact.kv_cache.page_pool import PagePool
from kvcompact.kv_cache.prefix_cache import PrefixCache
from kvcompact.kv_cache.segments import count_pages
from kvcompact.settings import PAGE_SLOTS
from tests.support.engine_config import SPAN_METHOD, WINDOW_METHOD

MAX_POSITION_EMBEDDINGS = 256
STOP_TOKEN_IDS = frozenset({0})
STEP_FAILURE_RATE = 0.01
MAX_STEPS = 20_000


def compute_token_digests(request, start, end, token_ids=None):
    """Like real KV, a digest depends on every earlier token and on the spans that were compacted before its token."""
    digests = []
    digest = 0
    spans = list(request.schedule.iter_ready_spans(end))
    for index, token_id in enumerate((token_ids or request.token_ids)[:end]):
        while spans and spans[0].trigger_length <= index:
            digest = hash((digest, spans.pop(0).end))
        digest = hash((digest, token_id))
        digests.append(digest)
    return digests[start:]


def predict_token(token_ids):
    """Usually repeat the token at a distance that the first token selects, so that drafts are accepted and rejected."""
    rng = random.Random(hash((len(token_ids), *token_ids[-3:])))
    distance = 1 + token_ids[0] % 5
    return token_ids[-distance] if rng.random() < 0.85 and len(token_ids) >= distance else rng.randrange(40)


class ShadowPool:
    """The digests in the slots of one page pool. It is also the `OffloadTier` of the pool's blocks."""

    def __init__(self, simulator, num_pages, load_error=None):
        """With `load_error`, some loads raise it instead of writing their slots."""
        self._simulator = simulator
        self._load_error = load_error
        self.prefix_cache = PrefixCache(PagePool(num_pages))
        self.digests = np.full((num_pages, PAGE_SLOTS), -1, np.int64)
        self.saved_blocks = {}

    def has_block(self, hasher, block_hash):
        return block_hash in self.saved_blocks

    def save_blocks(self, hasher, block_hashes):
        for block_hash in block_hashes:
            if block := self.prefix_cache.get_block(block_hash):
                digests = self.digests.ravel()[block.get_slot_mapping()]
                self.saved_blocks.setdefault(block_hash, (block.end_lengths - block.start_lengths, digests))

    def load_block(self, hasher, block_hash):
        event_counts = self._simulator.event_counts
        # The manager verifies blocks in set order, which varies between processes, so `rng` is not used here.
        draw = random.Random(f"{len(self._simulator.requests)} {block_hash}").random()
        if draw < self._simulator.load_failure_rate:
            event_counts["corrupt_block"] += 1
            return None
        slot_counts, digests = self.saved_blocks[block_hash]

        def write_slots(slot_mapping, page_ops):
            if self._load_error and 1 - draw < self._simulator.load_failure_rate:
                event_counts["load_error"] += 1
                raise self._load_error
            self.apply_page_ops(page_ops)
            self.digests.reshape(-1)[slot_mapping] = digests
            event_counts["block_load"] += 1

        return SimpleNamespace(slot_counts=slot_counts, write_slots=write_slots)

    def evict_saved_blocks(self):
        rng = self._simulator.rng
        block_hashes = list(self.saved_blocks)
        for block_hash in rng.sample(block_hashes, len(block_hashes) // rng.choice((1, 3))):
            self.prefix_cache.evict_block(block_hash)

    def apply_page_ops(self, page_ops):
        pages_to_zero, copy_sources, copy_destinations = page_ops.to_arrays()
        self.digests[copy_destinations] = self.digests[copy_sources]
        self.digests[pages_to_zero] = -1
        self._simulator.event_counts["page_copy"] += len(copy_destinations)

    def read_pages(self, table):
        """Return the digests of `table`, [heads, columns], as [heads, columns * PAGE_SLOTS]."""
        return self.digests[table].reshape(len(table), table.shape[1] * PAGE_SLOTS)

    def read_slots(self, slot_range):
        columns, offsets = np.divmod(np.arange(slot_range.start, slot_range.end), PAGE_SLOTS)
        return self.digests[slot_range.table[:, columns], offsets]


class SchedulerSimulator:
    """Acts as the worker. `seed` determines the configuration and every later choice."""

    max_prompt_tokens = 300
    load_failure_rate = 0.15

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.requests = {}
        self.event_counts = Counter()
        self._create_kv_cache()
        self.pool = self.kv_cache.pool
        self.overlaps = seed % 2 == 1
        speculation = SpeculationConfig(10**9, 64) if seed % 3 else None
        self.scheduler = Scheduler(self.config, self.kv_cache, speculation=speculation)
        self._pending_step = None  # The output of a step, and its sampled tokens, which the scheduler has not seen.
        self._step_tokens = {}  # By request id: all tokens up to the end of the current step.

    def _create_kv_cache(self):
        rng = self.rng
        method = rng.choice((None, SPAN_METHOD, SPAN_METHOD, WINDOW_METHOD))
        global_layers = rng.choice(((0,), (0, 1), (0, 1), (0,) if method else ()))
        sliding_layers = rng.choice(((), (2,))) if global_layers else (2,)
        sliding_window = rng.choice((1, 20)) * bool(sliding_layers)
        model_config = ModelConfig(2, 2, 8, MAX_POSITION_EMBEDDINGS, global_layers, sliding_layers, sliding_window, 2)
        args = EngineArgs(
            ratio=rng.choice((1, 3, 16)),
            window=rng.choice((0, 5, 40)),
            max_context=rng.choice((None, 900)),
            span_size=rng.choice((16, 27)),
            compaction_interval=rng.choice((None, 30, 64)),
        )
        self.device = ShadowPool(self, rng.choice((50, 90, 400)))
        args = replace(args, max_num_batched_tokens=rng.choice((5, 64)), prefix_cache=rng.random() < 0.7)
        offload_tier = self.device if rng.random() < 0.6 else None
        config = EngineConfig.from_args(args, model_config, method, "cpu")
        self.config = replace(config, max_num_seqs=rng.choice((2, 8)))
        self.kv_cache = KVCacheManager(self.config, self.device.prefix_cache, offload_tier)

    def run_random_action(self):
        rng = self.rng
        draw = rng.random()
        if draw < 0.15:
            self.add_random_request()
        elif draw < 0.18 and self.requests:
            self.scheduler.abort_request(rng.choice(list(self.requests.values())))
        elif draw < 0.25:
            self._evict_saved_blocks()
        else:
            self.run_step()

    def add_random_request(self):
        """Return the new request, or None if the engine would have rejected it or finished it at once."""
        request = self._create_random_request()
        has_work = request.prefill_only or request.next_sample_index < request.max_num_tokens
        if not (has_work and self._fits_pools(request) and request.num_prompt_tokens <= request.schedule.max_model_len):
            return None
        self.scheduler.add_request(request)
        self.requests[request.request_id] = request
        return request

    def estimate_peak_pages(self, request):
        return self.kv_cache.estimate_peak_pages(request, request.max_num_computed_tokens)

    def run_step(self):
        scheduler = self.scheduler
        if self._pending_step and scheduler.propose_drafts():
            self._read_pending_step()
        while tasks := scheduler.schedule_compactions():
            self._run_compactions(tasks)
        output = scheduler.schedule()
        if output.requests and self.rng.random() < STEP_FAILURE_RATE:
            scheduler.retry_individually(output, ValueError())
            self._read_pending_step()
            return
        self._step_tokens = {scheduled.request_id: self._resolve_tokens(scheduled) for scheduled in output.requests}
        self._execute_model(output)
        self._read_pending_step()
        sampled_tokens = [
            SampledToken(predict_token(self._step_tokens[scheduled.request_id][:index]), 0.0)
            for scheduled in output.requests
            for index in scheduled.sample_indices
        ]
        assert len(scheduler.create_sampling_inputs(output)) == len(sampled_tokens)
        self._pending_step = (output, sampled_tokens) if sampled_tokens else None
        if output.is_synchronous or not self.overlaps:
            self._read_pending_step()
        scheduler.commit_step()

    def check_outputs(self):
        for request in self.requests.values():
            token_ids = request.token_ids
            indices = range(request.num_prompt_tokens, len(token_ids))
            assert request.output_token_ids == [predict_token(token_ids[:index]) for index in indices]
            assert not STOP_TOKEN_IDS & set(request.output_token_ids[:-1])
            assert (len(token_ids) == request.max_num_tokens) >= (request.finish_reason == "length")
            assert len(token_ids) <= request.max_num_tokens
        self.event_counts["accepted_token"] = self.scheduler.num_accepted_tokens
        self.event_counts["rejected_token"] = self.scheduler.num_draft_tokens - self.scheduler.num_accepted_tokens

    def run_until_idle(self):
        for _ in range(MAX_STEPS):
            if not (self.scheduler.waiting or self.scheduler.running):
                return
            self.run_step()
        raise AssertionError(f"the scheduler has unfinished requests after {MAX_STEPS} steps")

    def check_invariants(self):
        live_requests = [*self.scheduler.running, *self.scheduler.pinned]
        self.kv_cache.check_invariants(live_requests)
        for request in live_requests:
            tables = self.kv_cache.get_page_tables(request)
            for table in (tables.raw, tables.sliding):
                expected = compute_token_digests(request, table.start, table.end)
                assert not table.num_heads or (self.device.read_slots(table.get_full_range()) == expected).all()
            if tables.compacted:
                self._check_compacted_segment(request, tables)
        assert not any(map(self.kv_cache.find_page_tables, self.scheduler.waiting))

    def _read_pending_step(self):
        if self._pending_step:
            self.scheduler.update_from_output(*self._pending_step)
            self._pending_step = None

    def _resolve_tokens(self, scheduled):
        token_ids = scheduled.token_ids
        if token_ids[0] < 0:
            token_ids = [self._pending_step[1][~token_ids[0]].token_id]
            self.event_counts["pending_token"] += 1
        self.event_counts["reused_snapshot"] += scheduled.snapshot.num_tokens < scheduled.end
        self.event_counts["lookahead"] += scheduled.snapshot.num_tokens > scheduled.end + PAGE_SLOTS
        return self.requests[scheduled.request_id].token_ids[: scheduled.start] + token_ids

    def _compute_step_digests(self, scheduled, start):
        token_ids = self._step_tokens[scheduled.request_id]
        return compute_token_digests(self.requests[scheduled.request_id], start, scheduled.end, token_ids)

    def _fits_pools(self, request):
        num_parent_pages = self.kv_cache.get_page_tables(request.parent).count_distinct_pages() if request.parent else 0
        return self.estimate_peak_pages(request) + num_parent_pages <= self.pool.num_pages

    def _evict_saved_blocks(self):
        self.device.evict_saved_blocks()

    def _execute_model(self, output):
        self.device.apply_page_ops(output.page_ops)
        for scheduled in output.requests:
            self._write_tokens(scheduled)

    def _create_random_request(self):
        rng = self.rng
        pinned = self.scheduler.pinned
        num_tokens = rng.choice((rng.randint(1, 30), rng.randint(1, self.max_prompt_tokens)))
        token_ids = [rng.randrange(2, 10**6) for _ in range(num_tokens)]
        prefill_only = rng.random() < 0.25 and len(pinned) < 2
        num_prefix_tokens = rng.randint(0, 35)
        parent = None
        if pinned and not prefill_only and rng.random() < 0.4:
            parent = rng.choice(pinned)
            schedule = parent.schedule
            token_ids = parent.token_ids + token_ids[:40]
        else:
            if self.requests and rng.random() < 0.7:  # The next turn of a conversation, or an edit of an earlier turn.
                previous = rng.choice(list(self.requests.values())[-4:])
                history = previous.token_ids[: rng.choice((None, rng.randrange(self.max_prompt_tokens)))]
                token_ids = history + token_ids[: rng.randint(1, 60)]
                if rng.random() < 0.9:
                    num_prefix_tokens = previous.schedule.num_prefix_tokens
            schedule = create_schedule(self.config.compaction, num_prefix_tokens, len(token_ids) * prefill_only)
        params = SamplingParams(0 if prefill_only else rng.randint(0, 60))
        request = Request(token_ids, schedule, params, STOP_TOKEN_IDS, parent=parent, prefill_only=prefill_only)
        if self.config.prefix_cache and not (prefill_only or parent):
            request.block_hasher = BlockHasher(b"", token_ids, schedule.num_prefix_tokens)
        return request

    def _run_compactions(self, tasks):
        scheduler = self.scheduler
        request = self.requests[tasks[0].request_id]
        for task in tasks:
            expected = compute_token_digests(request, task.span.start, task.span.end)
            assert (self.device.read_slots(task.slot_range) == expected).all()
        if self.rng.random() < STEP_FAILURE_RATE:
            scheduler.fail_request(request.request_id, ValueError())
            return
        self.event_counts["batched_compaction"] += len(tasks) > 1
        for task in filter(scheduler.reserve_compaction, tasks):
            assert task.start_position == task.span.start - self.kv_cache.get_page_tables(request).position_offset
            digests_by_head = self._compute_span_digests(request, task.span)
            slot_mapping, page_ops = scheduler.allocate_compacted_slots(task, np.array(list(map(len, digests_by_head))))
            self.device.apply_page_ops(page_ops)
            self.device.digests.reshape(-1)[slot_mapping] = [
                digest for digests in digests_by_head for digest in digests
            ]
            scheduler.complete_compaction(task)
            self.event_counts["compaction"] += 1

    def _write_tokens(self, scheduled):
        tables = scheduled.page_tables
        num_tokens = len(scheduled.token_ids)
        assert num_tokens > 0
        assert scheduled.end - 1 - tables.position_offset < self.config.model.max_position_embeddings
        if self.config.model.num_sliding_heads:
            window_start = max(0, scheduled.start + 1 - self.config.model.sliding_window)
            assert tables.sliding.end - tables.sliding.start >= scheduled.end - window_start
        digests = self._compute_step_digests(scheduled, 0)
        for slot_range in (tables.raw, tables.sliding):
            if not len(slot_range.table):
                continue
            columns, offsets = np.divmod(np.arange(slot_range.end - num_tokens, slot_range.end), PAGE_SLOTS)
            self.device.digests[slot_range.table[:, columns], offsets] = digests[scheduled.start :]
            # A reused snapshot must not refer to a page that has been freed since.
            page_ids = slot_range.table[:, slot_range.start // PAGE_SLOTS : count_pages(slot_range.end)].ravel()
            assert self.pool.count_used(page_ids) == len(page_ids)
            assert (self.device.read_slots(slot_range) == digests[slot_range.start - slot_range.end :]).all()

    def _compute_span_digests(self, request, span):
        """Return the compacted slots of each head. The heads get very different shares of the budget."""
        heads = range(self.config.model.num_global_heads)
        seed = hash((span.start, *compute_token_digests(request, span.end - 1, span.end)))
        num_slots = self.kv_cache.estimator.get_slot_budget(span)
        slot_heads = random.Random(seed).choices(heads, [9**head for head in heads], k=num_slots)
        return [[hash((seed, head, slot)) for slot in range(slot_heads.count(head))] for head in heads]

    def _check_compacted_segment(self, request, tables):
        ready_spans = request.schedule.iter_ready_spans(tables.num_computed_tokens)
        spans = [self._compute_span_digests(request, span) for span in ready_spans if span.end <= tables.raw.start]
        prefix_end = request.schedule.num_prefix_tokens if spans else tables.raw.start
        prefix_digests = compute_token_digests(request, 0, prefix_end)
        for head in range(self.config.model.num_global_heads):
            expected = prefix_digests + [digest for digests_by_head in spans for digest in digests_by_head[head]]
            row = tables.compacted.table[head]
            page_ids = row[row >= 0]
            assert len(page_ids) == count_pages(len(expected))
            assert self.device.digests[page_ids].ravel()[: tables.compacted.lengths[head]].tolist() == expected
