"""Test that deleting an owner removes its KV blocks from the disk cache."""

from dataclasses import replace

import pytest
import torch

from kvcompact.engine.external.kv_state import DenseKVState, save_kv_state
from kvcompact.kv_cache.block_hash import BlockHasher
from kvcompact.kv_cache.compaction_schedule import SpanRange
from kvcompact.offload.block_store import BlockStore
from kvcompact.offload.disk_cache import DiskCache, clear_cache, delete_owners, get_default_cache_directory
from tests.support import tiny


def list_blocks():
    return set(get_default_cache_directory().rglob("*.kv"))


@pytest.fixture(params=["still", "offload"])
def engine(model, request, monkeypatch):
    disk_cache = DiskCache(get_default_cache_directory(), 2**30)
    if request.param == "offload":
        monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)
        return tiny.create_engine(model, disk=disk_cache, kv="offload", max_resident_length=200, host_memory=2**24)
    return tiny.create_engine(model, tiny.build_still_compactor(model), disk=disk_cache)


def add_owned_request(engine, owner, prompt):
    return engine.add_request(engine.create_request(prompt, tiny.create_greedy_params(2), owner=owner))


def generate_for_owner(engine, owner, prompt):
    engine.run_until_finished([add_owned_request(engine, owner, prompt)])


def test_deleting_owner_retains_only_blocks_of_other_owners(engine):
    prompt = tiny.create_prompt(300, prefix_length=40)
    generate_for_owner(engine, "first", prompt)
    engine.block_store.flush()
    first_blocks = list_blocks()
    generate_for_owner(engine, "duplicate", prompt)
    longer_prompt = replace(prompt, token_ids=prompt.token_ids + tiny.create_prompt(200, seed=1).token_ids)
    generate_for_owner(engine, "longer", longer_prompt)
    engine.block_store.flush()
    assert first_blocks < list_blocks()
    assert delete_owners(["first"]) and delete_owners(["longer"]) and list_blocks() == first_blocks
    assert delete_owners(["duplicate"]) and not list_blocks() and not delete_owners(["duplicate"])


@pytest.mark.parametrize("request_state", ["running", "queued"])
@pytest.mark.parametrize("delete_blocks", [lambda: delete_owners(["owner"]), clear_cache], ids=["one owner", "all"])
def test_deletion_drops_pending_writes(engine, request_state, delete_blocks):
    request = add_owned_request(engine, "owner", tiny.create_prompt(300))
    if request_state == "queued":
        engine.run_until_finished([request])
        engine.block_store._writer.submit(int).result()
    delete_blocks()
    engine.run_until_finished([request])
    engine.block_store.flush()
    assert engine.block_store.num_queued_blocks and not list_blocks()
    generate_for_owner(engine, "later", tiny.create_prompt(300))
    engine.block_store.flush()
    assert list_blocks()


def test_request_without_an_owner_saves_no_block(engine):
    generate_for_owner(engine, None, tiny.create_prompt(300))
    engine.block_store.flush()
    assert not list_blocks()


def test_external_engine_saves_only_blocks_with_an_owner():
    store = BlockStore(DiskCache(get_default_cache_directory(), 2**30), host_capacity_bytes=2**20)
    kv = torch.zeros(2, 1, 1, 16, 4)
    kv_state = DenseKVState(64, (SpanRange(start=0, end=48, trigger_length=64, num_positions=16),), (kv,), kv)

    def save_and_flush(hasher):
        save_kv_state(store, hasher, kv_state)
        store.flush()

    save_and_flush(BlockHasher(b"", list(range(64)), 0, None))
    assert not list_blocks()
    hasher = BlockHasher(b"", list(range(64)), 0, "owner")
    save_and_flush(hasher)
    assert len(list_blocks()) == 2 and delete_owners(["owner"])
    save_and_flush(hasher)
    assert not list_blocks()
