"""Seeded random workloads on the scheduler and `OffloadCacheManager`."""

from collections import Counter

import pytest

from kvcompact.core.request import RequestStatus
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.manager import KVCacheManager
from kvcompact.kv_cache.offload_manager import OffloadCacheManager
from tests.core.offload_simulator import OffloadSimulator

NUM_SEEDS = 60
SIMULATED_EVENTS = (
    "uploads",
    "downloads",
    "restored_sketches",
    "new_sketches",
    "retrieval",
    "forked_retrieval",
    "draft_retrieval",
    "pending_token",
    "rejected_token",
    "lookahead",
    "page_copy",
    "preemption",
    "prefix_hit",
    "block_load",
    "corrupt_block",
    "load_error",
    RequestStatus.FINISHED_ABORTED,
    RequestStatus.FINISHED_ERROR,
)


@pytest.fixture(autouse=True)
def save_short_conversations(monkeypatch):
    monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)


def run_workload(seed):
    simulator = OffloadSimulator(seed)
    for _ in range(150):
        simulator.run_random_action()
        simulator.check_invariants()
    simulator.run_until_idle()
    for context in list(simulator.scheduler.pinned):
        simulator.scheduler.abort_request(context)
    simulator.check_invariants()
    simulator.check_outputs()
    event_counts = simulator.event_counts
    for request in simulator.requests.values():
        event_counts[request.status] += 1
        event_counts["preemption"] += request.num_preemptions
        event_counts["prefix_hit"] += request.num_cached_tokens > 0
    return event_counts


def test_random_workloads_preserve_the_contents_and_reference_counts_of_all_pools():
    event_counts = sum(map(run_workload, range(NUM_SEEDS)), Counter())
    assert all(event_counts[event] > 5 for event in SIMULATED_EVENTS), event_counts


@pytest.mark.parametrize("seed", range(20))
def test_peak_device_pages_never_exceed_the_estimate(seed):
    simulator = OffloadSimulator(seed)
    for _ in range(12):
        initial_pages = simulator.pool.num_used_pages
        if request := simulator.add_random_request():
            estimate = simulator.estimate_peak_pages(request)
            simulator.pool.reset_peak()
            simulator.run_until_idle()
            assert simulator.pool.peak_used_pages - initial_pages <= estimate


@pytest.mark.parametrize("operation", ["uploads", "restored_sketches", "downloads", "new_sketches"])
def test_simulator_detects_a_dropped_operation(operation, monkeypatch):
    allocate_slots = OffloadCacheManager.allocate_slots

    def allocate_and_drop(manager, request, num_tokens, num_tentative_tokens, page_ops):
        snapshot = allocate_slots(manager, request, num_tokens, num_tentative_tokens, page_ops)
        getattr(page_ops.offload_ops, operation).clear()
        return snapshot

    monkeypatch.setattr(OffloadCacheManager, "allocate_slots", allocate_and_drop)
    with pytest.raises(AssertionError):
        list(map(run_workload, range(NUM_SEEDS)))


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (BlockHasher, "hash_sketch_block", lambda hasher, index: f"sketch-{index}"),
        (OffloadCacheManager, "free_request", KVCacheManager.free_request),
        (OffloadCacheManager, "limit_chunk_end", KVCacheManager.limit_chunk_end),
        (OffloadCacheManager, "get_layout_end", lambda manager, request, start: start + 100),
        (OffloadCacheManager, "find_exhausted_pool", KVCacheManager.find_exhausted_pool),
    ],
    ids=[
        "sketch of other tokens",
        "leak",
        "chunk across a block",
        "draft across a block",
        "no preemption for host pages",
    ],
)
def test_simulator_detects_a_faulty_method(owner, name, replacement, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError):
        list(map(run_workload, range(NUM_SEEDS)))
