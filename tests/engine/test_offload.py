"""`kv="offload"` in the native engine: exactness at a threshold of 0, memory accounting, and exhausted pools."""

import errno
import os

import pytest

from kvcompact.core.sampling import SamplingParams
from kvcompact.errors import CapacityError
from kvcompact.offload import host_pool
from kvcompact.offload.disk_cache import DiskCache
from kvcompact.storage import get_data_directory
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny

MAX_RESIDENT_LENGTH = 200
WINDOW = 16


def create_engine(model, **options):
    defaults = {"max_resident_length": MAX_RESIDENT_LENGTH, "window": WINDOW, "host_memory": 2**24}
    defaults["sparse_prefill"] = False
    return tiny.create_engine(model, kv="offload", **defaults | options)


def assert_matches_full_cache(request, model):
    prompt = Prompt(request.token_ids[: request.num_prompt_tokens], 5)
    expected = tiny.generate_greedy(tiny.create_engine(model), prompt, len(request.output_token_ids))
    assert request.output_token_ids == expected.output_token_ids
    assert request.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


def append_turn(request, seed):
    return Prompt(request.token_ids + tiny.create_prompt(40, seed).token_ids, 5)


@pytest.mark.parametrize("family", tiny.COMPACTABLE_FAMILIES)
def test_zero_threshold_matches_full_cache_in_every_family(family):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    engine = create_engine(model, fetch_threshold=0, max_num_batched_tokens=150)
    assert_matches_full_cache(tiny.generate_greedy(engine, tiny.create_prompt(390), 16), model)
    assert engine.count_fetched_tokens() > 0


@pytest.mark.parametrize("sparse_prefill", [False, True])
@pytest.mark.parametrize("batch_tokens", [7, 512])
def test_zero_threshold_matches_full_cache_in_a_batch(model, batch_tokens, sparse_prefill):
    engine = create_engine(model, fetch_threshold=0, max_num_batched_tokens=batch_tokens, sparse_prefill=sparse_prefill)
    # The second request crosses MAX_RESIDENT_LENGTH while it decodes.
    prompts = [tiny.create_prompt(length, length) for length in (600, 190, 30, 393)]
    for request in engine.run_until_finished([engine.add_prompt(p, tiny.create_greedy_params(24)) for p in prompts]):
        assert_matches_full_cache(request, model)
    engine.check_invariants()
    assert (engine.get_stats().num_used_pages, engine.get_stats().used_host_bytes) == (0, 0)


@pytest.mark.parametrize("family", tiny.REPRESENTATIVE_FAMILIES)
def test_zero_threshold_matches_full_cache_across_turns_and_a_restart(family, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)
    model = tiny.wrap_model(tiny.build_hf_model(family))
    engine = create_engine(model, fetch_threshold=0, disk=DiskCache(tmp_path, 2**30))
    request = tiny.generate_greedy(engine, tiny.create_prompt(120))
    for turn in range(5):
        if turn == 3:
            engine.block_store.flush()
            engine = create_engine(model, fetch_threshold=0, disk=DiskCache(tmp_path, 2**30))
        history_length = len(request.token_ids)
        request = tiny.generate_greedy(engine, append_turn(request, turn))
        assert request.num_cached_tokens > history_length - 34
        assert_matches_full_cache(request, model)
        engine.check_invariants()


def test_continuations_share_an_offloaded_context(model):
    engine = create_engine(model, fetch_threshold=0)
    context = tiny.prefill_context(engine, tiny.create_prompt(523))
    questions = [tiny.create_prompt(length, length).token_ids for length in (1, 9, 140)]
    requests = [engine.add_continuation(context, ids, tiny.create_greedy_params(10)) for ids in questions]
    for request in engine.run_until_finished(requests):
        assert_matches_full_cache(request, model)
    assert engine.get_stats().peak_host_bytes < 1.5 * context.host_bytes
    assert engine.get_stats().used_host_bytes == context.host_bytes == model.get_uncompacted_bytes(512)
    engine.check_invariants()


@pytest.mark.parametrize("family", tiny.REPRESENTATIVE_FAMILIES)
def test_short_turns_use_no_host_memory_and_a_long_turn_resumes_from_them(family):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    engine = create_engine(model, fetch_threshold=0)
    reference_engine = tiny.create_engine(model)
    prompt = tiny.create_prompt(100)
    for seed in range(5):
        request = tiny.generate_greedy(engine, prompt, 4)
        assert_matches_full_cache(request, model)
        assert request.num_cached_tokens == tiny.generate_greedy(reference_engine, prompt, 4).num_cached_tokens
        assert (engine.get_stats().peak_host_bytes > 0) == (len(request.token_ids) > MAX_RESIDENT_LENGTH)
        prompt = append_turn(request, seed)
    engine.check_invariants()


def test_short_request_is_bit_for_bit_the_full_cache(model):
    prompt = tiny.create_prompt(MAX_RESIDENT_LENGTH - 20)
    engine = create_engine(model, fetch_threshold=0.5)
    expected = tiny.generate_greedy(tiny.create_engine(model), prompt, 21)
    assert tiny.generate_greedy(engine, prompt, 21).logprobs == expected.logprobs
    assert tiny.generate_greedy(engine, prompt, 22).logprobs[:21] == expected.logprobs
    assert (
        tiny.generate_greedy(engine, prompt, 22).logprobs
        != tiny.generate_greedy(tiny.create_engine(model), prompt, 22).logprobs
    )


@pytest.mark.parametrize("sparse_prefill", [False, True])
def test_retrieval_does_not_depend_on_batching_or_cached_sketches(model, sparse_prefill):
    options = {"fetch_threshold": 0.01, "sparse_prefill": sparse_prefill}
    prompt = tiny.create_prompt(650)
    expected = tiny.generate_greedy(create_engine(model, **options), prompt, 16)
    assert expected.logprobs != pytest.approx(
        tiny.generate_greedy(tiny.create_engine(model), prompt, 16).logprobs, abs=1e-3
    )
    engine = create_engine(model, max_num_batched_tokens=37, prefix_cache=True, **options)
    engine.add_prompt(tiny.create_prompt(400, 1), tiny.create_greedy_params(60))
    for num_cached_tokens in (0, 640):
        request = tiny.generate_greedy(engine, prompt, 16)
        assert request.num_cached_tokens == num_cached_tokens
        assert request.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


def test_sparse_prefill_affects_neither_a_short_prompt_nor_a_scored_one(model):
    engine = create_engine(model, fetch_threshold=1, sparse_prefill=True, prefix_cache=True)
    prompt = tiny.create_prompt(700)
    reference_engine = tiny.create_engine(model)
    for length, is_exact in ((MAX_RESIDENT_LENGTH, True), (700, False)):
        actual, expected = (
            tiny.generate_greedy(arm, Prompt(prompt.token_ids[:length], 5), 1).logprobs
            for arm in (engine, reference_engine)
        )
        assert (actual == pytest.approx(expected, abs=2e-5)) == is_exact
    (scored,) = engine.run_until_finished([engine.add_prompt(prompt, SamplingParams(0), 20)])
    expected = tiny.compute_hf_logprobs(tiny.build_hf_model(), prompt.token_ids)[-20:]
    assert scored.logprobs == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("is_fast", [False, True])
def test_sparse_prefill_is_the_default_only_where_it_is_faster(model, is_fast, monkeypatch):
    monkeypatch.setattr("kvcompact.engine.factory.has_fast_sparse_prefill", lambda _: is_fast)
    is_default = is_fast and model.device.type == "cpu"
    for option, expected in ((None, is_default), (False, False), (True, True)):
        assert create_engine(model, sparse_prefill=option).config.offload.sparse_prefill is expected


def test_lookahead_slots_change_no_output_and_keep_the_reply_cached(model, monkeypatch):
    monkeypatch.setattr("kvcompact.core.scheduler.REQUESTS_PER_LOOKAHEAD_PAGE", 1)
    engine = create_engine(model, fetch_threshold=0, prefix_cache=True, speculation=False, overlap_scheduling=True)
    prompts = [tiny.create_prompt(length, length) for length in (30, 170, 380)]
    for request in engine.run_until_finished([engine.add_prompt(p, tiny.create_greedy_params(100)) for p in prompts]):
        assert_matches_full_cache(request, model)
        next_request = tiny.generate_greedy(engine, append_turn(request, 0), 2)
        assert next_request.num_cached_tokens > len(request.token_ids) - 5 * 16
        assert_matches_full_cache(next_request, model)
    engine.check_invariants()


@pytest.mark.parametrize("sparse_prefill", [False, True])
def test_int8_host_copy_is_smaller_and_close(model, sparse_prefill):
    engine = create_engine(model, fetch_threshold=0, int8=True, prefix_cache=True, sparse_prefill=sparse_prefill)
    request = tiny.generate_greedy(engine, append_turn(tiny.generate_greedy(engine, tiny.create_prompt(700)), 1), 8)
    expected = tiny.compute_hf_logprobs(tiny.build_hf_model(), request.token_ids)[-8:]
    assert request.logprobs == pytest.approx(expected, abs=0.05)
    assert request.host_bytes < 0.35 * model.get_uncompacted_bytes(request.num_prompt_tokens)


def test_reported_device_bytes_are_the_window_and_the_sketches(model):
    engine = create_engine(model)
    context = tiny.prefill_context(engine, tiny.create_prompt(7 * 128 + WINDOW))
    sketches = engine.offload_runner.storage.sketches
    sketch_bytes = sum(pool[:7].nbytes for pool in (sketches.codes, sketches.scales, sketches.means, sketches.factors))
    if cache := engine.offload_runner.storage.fetch_cache:
        sketch_bytes += 7 * sum(pool[0].nbytes for pool in (cache.vectors, cache.slots, cache.stamps)) // 2
    assert 0 <= context.kv_bytes - model.get_uncompacted_bytes(WINDOW) - sketch_bytes < engine.page_bytes
    assert engine.get_stats().num_used_pages * engine.page_bytes == context.kv_bytes


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_requests_queue_and_are_preempted_when_host_memory_is_exhausted(model, prefix_cache):
    host_memory = model.get_uncompacted_bytes(768)
    engine = create_engine(model, fetch_threshold=0, host_memory=host_memory, prefix_cache=prefix_cache)
    prompts = [tiny.create_prompt(370, seed) for seed in range(3)]
    requests = engine.run_until_finished([engine.add_prompt(p, tiny.create_greedy_params(50)) for p in prompts])
    assert any(request.num_preemptions for request in requests)
    assert engine.get_stats().peak_host_bytes <= host_memory
    for request in requests:
        assert_matches_full_cache(request, model)
    engine.check_invariants()


def test_default_host_pool_leaves_most_device_memory_to_short_requests(model):
    if model.device.type != "cpu":
        pytest.skip("the limit applies to a CPU")
    engine = create_engine(model, num_pages=4000, host_memory=None)
    assert engine.kv_cache.pool.num_pages >= 4000 * 15 // 16
    assert engine.get_max_sequence_length() == model.config.max_position_embeddings
    small_engine = create_engine(model, num_pages=240, host_memory=None)
    assert small_engine.get_max_sequence_length() == model.config.max_position_embeddings


def test_request_beyond_host_memory_is_refused(model):
    engine = create_engine(model, host_memory=model.get_uncompacted_bytes(512))
    with pytest.raises(CapacityError, match=r"514 tokens exceeds the 512 .* raise host_memory"):
        engine.add_prompt(tiny.create_prompt(500), SamplingParams(14))
    assert engine.get_max_output_tokens(tiny.create_prompt(500), 100) == 13
    tiny.prefill_context(engine, tiny.create_prompt(400))
    with pytest.raises(CapacityError, match=r"open contexts.* raise host_memory"):
        tiny.generate_greedy(engine, tiny.create_prompt(300))
    engine.check_invariants()


def test_full_disk_fails_the_request_and_leaves_no_file(model, monkeypatch):
    if model.device.type != "cpu":
        pytest.skip("the host pool is a file only on a CPU")

    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = create_engine(model, fetch_threshold=0, prefix_cache=True)
    with monkeypatch.context() as patch:
        patch.setattr(host_pool.os, "lseek", raise_no_space)
        with pytest.raises(CapacityError, match="No space left"):
            tiny.generate_greedy(engine, tiny.create_prompt(300))
    assert_matches_full_cache(tiny.generate_greedy(engine, tiny.create_prompt(300)), model)
    assert not list(get_data_directory().iterdir())


def test_full_disk_during_a_restore_fails_only_that_request(model, tmp_path, monkeypatch):
    def raise_no_space(*_):
        raise CapacityError("No space left")

    monkeypatch.setattr("kvcompact.kv_cache.manager.MIN_OFFLOAD_TOKENS", 0)
    engine = create_engine(model, disk=DiskCache(tmp_path, 2**30))
    tiny.generate_greedy(engine, tiny.create_prompt(300))
    engine.block_store.flush()
    monkeypatch.setattr(host_pool.HostPool, "commit_pages", raise_no_space)
    engine = create_engine(model, disk=DiskCache(tmp_path, 2**30))
    restored, short = (engine.add_prompt(tiny.create_prompt(n), tiny.create_greedy_params(4)) for n in (300, 8))
    while engine.has_unfinished_requests:
        engine.step()
    assert isinstance(restored.error, CapacityError)
    assert_matches_full_cache(short, model)
    engine.check_invariants()


def test_sketches_of_a_context_do_not_count_against_the_page_pool(model):
    engine = create_engine(model, num_pages=90, host_memory=2**19, max_num_batched_tokens=16)
    context = tiny.prefill_context(engine, tiny.create_prompt(7 * 128 + WINDOW))
    (request,) = engine.run_until_finished([engine.add_continuation(context, [2] * 100, tiny.create_greedy_params(12))])
    assert request.finish_reason == "length"
    assert engine.estimate_peak_pages(request, 1023) == 4 * (1 + 7)
