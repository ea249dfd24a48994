"""Restoring a request from the disk cache while other requests run."""

import errno
import threading

import pytest

from kvcompact.core.request import RequestStatus
from kvcompact.errors import CapacityError
from kvcompact.offload import host_pool
from kvcompact.offload.disk_cache import DiskCache
from tests.support import tiny

OPTIONS_BY_METHOD = {"none": {}, "offload": {"max_resident_length": 200, "host_memory": 2**24}}
PROMPT = tiny.create_prompt(700)


@pytest.fixture(params=OPTIONS_BY_METHOD)
def restarted(request, model, tmp_path, monkeypatch):
    """An engine whose disk cache holds PROMPT, and the request that saved it."""
    monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)
    options = {"kv": request.param, **OPTIONS_BY_METHOD[request.param]}
    engine = tiny.create_engine(model, disk=DiskCache(tmp_path, 2**30), **options)
    saved_request = tiny.generate_greedy(engine, PROMPT)
    engine.block_store.flush()
    return tiny.create_engine(model, disk=DiskCache(tmp_path, 2**30), **options), saved_request


def start_decoding(engine):
    request = engine.add_prompt(tiny.create_prompt(10, seed=1), tiny.create_greedy_params(1000))
    engine.step()
    return request


def test_steps_continue_while_the_disk_is_blocked(restarted, monkeypatch):
    engine, expected = restarted
    disk_cache = engine.block_store.disk_cache
    read_file = disk_cache.read_file
    is_readable = threading.Event()

    def read_when_allowed(name):
        assert threading.current_thread() is not threading.main_thread()
        assert is_readable.wait(60)
        return read_file(name)

    monkeypatch.setattr(disk_cache, "read_file", read_when_allowed)
    running = start_decoding(engine)
    restored = engine.add_prompt(PROMPT, tiny.create_greedy_params(12))
    tiny.generate_greedy(engine, tiny.create_prompt(10, seed=2), 5)
    assert (len(running.output_token_ids), restored.status) == (6, RequestStatus.WAITING)
    is_readable.set()
    engine.run_until_finished([restored])
    assert restored.num_cached_tokens == 688
    assert restored.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
    engine.check_invariants()


def test_corrupt_block_and_aborted_prefetch_leak_nothing(restarted, tmp_path):
    engine, expected = restarted
    aborted = engine.create_request(PROMPT, tiny.create_greedy_params(12))
    hasher = aborted.block_hasher
    (tmp_path / f"{hasher.get_file_name(hasher.hash_page_column(20, 'raw'))}.kv").write_bytes(b"corrupt")
    running = start_decoding(engine)
    engine.add_request(aborted)
    engine.step()
    engine.abort_request(aborted)
    restored = tiny.generate_greedy(engine, PROMPT)
    assert restored.num_cached_tokens == 20 * 16
    assert restored.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
    engine.abort_request(running)
    engine.check_invariants()
    assert engine.get_stats().num_used_pages == 0


@pytest.mark.parametrize("restarted", ["offload"], indirect=True)
def test_full_disk_during_a_restore_fails_only_that_request(restarted, model, monkeypatch):
    if model.device.type != "cpu":
        pytest.skip("the host pool is a file only on a CPU")

    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine, _ = restarted
    monkeypatch.setattr(host_pool.os, "lseek", raise_no_space)
    request = engine.add_prompt(PROMPT, tiny.create_greedy_params(1))
    engine.step()
    assert isinstance(request.error, CapacityError)
    engine.check_invariants()
