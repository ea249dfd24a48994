"""Tests an engine that saves KV blocks to the disk cache and restores them after a restart."""

import errno
import stat

import pytest

from kvcompact.offload import disk_cache
from kvcompact.offload.disk_cache import FORMAT_VERSION, DiskCache
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny
from tests.support.requests import assert_matches_uncached_run, create_next_turn

CORRUPTIONS = {
    "truncated": lambda content: content[:-9],
    "empty": lambda content: b"",
    "bit flip": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "older format": lambda content: content[:4] + bytes([FORMAT_VERSION - 1]) + content[5:],
    "newer format": lambda content: content[:4] + bytes([FORMAT_VERSION + 1]) + content[5:],
}


@pytest.fixture
def compactor(model):
    return tiny.build_still_compactor(model)


def start_engine(model, compactor, directory, capacity_bytes=2**30, **options):
    return tiny.create_engine(model, compactor, disk=DiskCache(directory, capacity_bytes), **options)


def generate_and_flush(engine, prompt):
    request = tiny.generate_greedy(engine, prompt)
    engine.block_store.flush()
    return request


def count_cached_tokens(engine, prompt):
    return tiny.generate_greedy(engine, prompt).num_cached_tokens


def count_saved_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.kv"))


@pytest.mark.parametrize("family", tiny.REPRESENTATIVE_FAMILIES)
def test_restarted_engine_restores_blocks_from_disk(family, tmp_path):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    compactor = tiny.build_still_compactor(model)
    directory = tmp_path / "kv"
    original = generate_and_flush(start_engine(model, compactor, directory), tiny.create_prompt(900, prefix_length=37))
    engine = start_engine(model, compactor, directory)
    next_turn = tiny.generate_greedy(engine, create_next_turn(original))
    assert next_turn.num_cached_tokens == 896
    assert_matches_uncached_run(next_turn, model, compactor)
    edited = tiny.generate_greedy(engine, Prompt([*original.token_ids[:600], 7], 37))
    assert edited.num_cached_tokens >= 384
    assert_matches_uncached_run(edited, model, compactor)
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.rglob("*")} == {0o600, 0o700}


def test_different_settings_weights_or_compactor_get_no_cache_hit(model, compactor, tmp_path):
    prompt = create_next_turn(generate_and_flush(start_engine(model, compactor, tmp_path), tiny.create_prompt(300)))
    for engine in (
        start_engine(model, compactor, tmp_path, ratio=32),
        start_engine(model, compactor, tmp_path, window=32),
        start_engine(model, tiny.build_still_compactor(model, seed=1), tmp_path),
        start_engine(model, None, tmp_path),
        start_engine(tiny.wrap_model(tiny.build_hf_model(seed=1)), compactor, tmp_path),
        start_engine(tiny.wrap_model(tiny.build_hf_model(rms_norm_eps=0.1)), compactor, tmp_path),
    ):
        assert count_cached_tokens(engine, prompt) == 0
    assert count_cached_tokens(start_engine(model, compactor, tmp_path), prompt) > 0


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("block_kind", ["compacted", "raw"])
def test_corrupt_file_is_deleted_and_recomputed(model, compactor, tmp_path, corruption, block_kind):
    prompt = create_next_turn(generate_and_flush(start_engine(model, compactor, tmp_path), tiny.create_prompt(300)))
    for path in tmp_path.rglob(f"{block_kind}-*.kv"):
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    engine = start_engine(model, compactor, tmp_path)
    assert_matches_uncached_run(generate_and_flush(engine, prompt), model, compactor)
    assert engine.block_store.disk_cache.num_corrupt_files > 0
    engine.check_invariants()
    assert count_cached_tokens(start_engine(model, compactor, tmp_path), prompt) == 320


def test_capacity_evicts_the_least_recently_used_files(model, compactor, tmp_path):
    generate_and_flush(start_engine(model, compactor, tmp_path / "single"), tiny.create_prompt(300))
    capacity_bytes = int(2.6 * count_saved_bytes(tmp_path / "single"))
    directory = tmp_path / "limited"
    for seed in (0, 1, 0, 2):
        generate_and_flush(start_engine(model, compactor, directory, capacity_bytes), tiny.create_prompt(300, seed))
        assert count_saved_bytes(directory) <= capacity_bytes
    cached_counts = [
        count_cached_tokens(start_engine(model, compactor, directory), tiny.create_prompt(300, seed))
        for seed in range(3)
    ]
    assert cached_counts[0] == cached_counts[2] == 288 > cached_counts[1]


def test_full_disk_pauses_offloading_but_not_generation(model, compactor, tmp_path, monkeypatch, caplog):
    engine = start_engine(model, compactor, tmp_path)
    original = generate_and_flush(engine, tiny.create_prompt(300))
    initial_bytes = count_saved_bytes(tmp_path)

    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_cache, "write_atomically", raise_disk_full)
    assert_matches_uncached_run(generate_and_flush(engine, tiny.create_prompt(300, seed=1)), model, compactor)
    assert caplog.text.count("No space left") == 1
    assert count_saved_bytes(tmp_path) == initial_bytes
    assert count_cached_tokens(start_engine(model, compactor, tmp_path), create_next_turn(original)) > 280


def test_disk_usage_is_linear_when_the_system_prompt_changes_every_turn(model, compactor, tmp_path):
    history_ids = tiny.create_prompt(1500).token_ids
    last_prompt = Prompt(tiny.create_prompt(20).token_ids + history_ids[:870], 20)
    generate_and_flush(start_engine(model, compactor, tmp_path / "last_turn"), last_prompt)
    max_bytes = 4 * count_saved_bytes(tmp_path / "last_turn")
    engine = start_engine(model, compactor, tmp_path / "all_turns")
    for turn in range(20):
        system_ids = tiny.create_prompt(20, seed=100 + turn).token_ids
        generate_and_flush(engine, Prompt(system_ids + history_ids[: 300 + 30 * turn], 20))
        assert count_saved_bytes(tmp_path / "all_turns") < max_bytes
