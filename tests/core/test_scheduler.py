"""Tests the scheduler's page accounting, and its independence of the worker."""

import copy
import io
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from kvcompact.core.request import Request, RequestStatus
from kvcompact.errors import CapacityError
from kvcompact.kv_cache.page_pool import PagePool
from kvcompact.kv_cache.segments import count_pages
from tests.core.simulator import SchedulerSimulator

SIMULATED_EVENTS = (
    "compaction",
    "batched_compaction",
    "page_copy",
    "preemption",
    "prefix_hit",
    "block_load",
    "corrupt_block",
    "accepted_token",
    "rejected_token",
    "pending_token",
    "reused_snapshot",
    "lookahead",
)
PENDING_STATUSES = {RequestStatus.WAITING, RequestStatus.RUNNING, RequestStatus.PREEMPTED}


def test_random_workloads_preserve_page_contents_and_reference_counts():
    event_counts = Counter()
    statuses = Counter()
    for seed in range(80):
        simulator = SchedulerSimulator(seed)
        for _ in range(150):
            simulator.run_random_action()
            simulator.check_invariants()
        simulator.run_until_idle()
        simulator.check_invariants()
        simulator.check_outputs()
        event_counts += simulator.event_counts
        for request in simulator.requests.values():
            statuses[request.status] += 1
            event_counts["preemption"] += request.num_preemptions
            event_counts["prefix_hit"] += request.num_cached_tokens > 0
        for context in list(simulator.scheduler.pinned):
            simulator.scheduler.abort_request(context)
        assert simulator.pool.num_used_pages == 0, seed
    assert all(event_counts[event] > 5 for event in SIMULATED_EVENTS), event_counts
    assert set(statuses) == set(RequestStatus) - PENDING_STATUSES
    assert min(statuses.values()) > 5, statuses


@pytest.mark.parametrize("seed", range(40))
def test_peak_pages_never_exceed_the_estimate(seed):
    simulator = SchedulerSimulator(seed)
    pool = simulator.pool
    for _ in range(12):
        initial_pages = pool.num_used_pages
        if request := simulator.add_random_request():
            estimate = simulator.estimate_peak_pages(request)
            pool.reset_peak()
            simulator.run_until_idle()
            assert pool.peak_used_pages - initial_pages <= estimate
            assert not isinstance(request.error, CapacityError) or estimate > pool.num_pages - initial_pages


def list_pickled_types(value):
    pickled_types = set()

    class RecordingPickler(pickle.Pickler):
        def persistent_id(self, pickled_object):
            pickled_types.add(type(pickled_object))

    RecordingPickler(io.BytesIO()).dump(value)
    return pickled_types


def run_with_recorded_results(simulator, record_result):
    """Pass each result of `schedule` and `schedule_compactions` to `record_result`, and use what that returns."""
    scheduler = simulator.scheduler
    schedule = scheduler.schedule
    schedule_compactions = scheduler.schedule_compactions
    scheduler.schedule = lambda: record_result(schedule())
    scheduler.schedule_compactions = lambda: record_result(schedule_compactions())
    for _ in range(100):
        simulator.run_random_action()
        simulator.check_invariants()


def test_scheduler_output_survives_pickling_and_references_no_request():
    pickled_types = set()

    def round_trip_result(result):
        pickled_types.update(list_pickled_types(result))
        return pickle.loads(pickle.dumps(result))

    for seed in range(8):
        run_with_recorded_results(SchedulerSimulator(seed), round_trip_result)
    assert not pickled_types & {Request, PagePool}
    type_names = {pickled_type.__name__ for pickled_type in pickled_types}
    assert {"SchedulerOutput", "ScheduledRequest", "CompactedSegment", "CompactionTask"} <= type_names


def test_page_table_snapshots_are_unchanged_by_later_steps():
    snapshot_pairs = []

    def record_snapshots(result):
        snapshots = [scheduled.page_tables for scheduled in getattr(result, "requests", ())]
        snapshot_pairs.extend(zip(snapshots, copy.deepcopy(snapshots), strict=True))
        return result

    for seed in range(8):
        run_with_recorded_results(SchedulerSimulator(seed), record_snapshots)
    assert any(snapshot.compacted for snapshot, _ in snapshot_pairs)
    for snapshot, original in snapshot_pairs:
        for slots, original_slots in ((snapshot.raw, original.raw), (snapshot.sliding, original.sliding)):
            num_columns = count_pages(original_slots.end)
            assert np.array_equal(slots.table[:, :num_columns], original_slots.table[:, :num_columns])
        if snapshot.compacted:
            assert np.array_equal(snapshot.compacted.table, original.compacted.table)
            assert np.array_equal(snapshot.compacted.lengths, original.compacted.lengths)


def test_scheduler_and_kv_cache_manager_do_not_import_torch():
    program = "import sys, kvcompact.core.scheduler, kvcompact.kv_cache.manager; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
