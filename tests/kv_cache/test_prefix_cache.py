"""Tests that a prefix cache hit saves computation and leaves the output unchanged."""

import pytest

from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny
from tests.support.requests import assert_matches_uncached_run, create_next_turn


@pytest.fixture
def compactor(model):
    return tiny.build_still_compactor(model)


@pytest.mark.parametrize("family", [*tiny.REPRESENTATIVE_FAMILIES, "mistral, sliding"])
@pytest.mark.parametrize("is_compacted", [False, True])
def test_prefix_cache_hit_prefills_only_new_tokens(family, is_compacted):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    compactor = tiny.build_still_compactor(model) if is_compacted and family in tiny.COMPACTABLE_FAMILIES else None
    engine = tiny.create_engine(model, compactor, prefix_cache=True)
    max_recomputed_tokens = 34 if model.linear_attention else 18
    previous = tiny.generate_greedy(engine, tiny.create_prompt(150, prefix_length=21))
    for seed in range(3):
        request = tiny.generate_greedy(engine, create_next_turn(previous, seed=seed))
        assert request.num_cached_tokens > len(previous.token_ids) - max_recomputed_tokens
        assert_matches_uncached_run(request, model, compactor)
        previous = request
    engine.check_invariants()
    assert engine.get_stats().num_used_pages == 0


@pytest.mark.parametrize("is_truncated", [False, True])
def test_edited_prompt_reuses_the_common_prefix_and_keeps_the_original_cached(model, compactor, is_truncated):
    engine = tiny.create_engine(model, compactor, prefix_cache=True)
    original = tiny.generate_greedy(engine, tiny.create_prompt(400))
    suffix_ids = [] if is_truncated else original.token_ids[251:]
    edited = tiny.generate_greedy(engine, Prompt([*original.token_ids[:250], 7, *suffix_ids], 5))
    assert edited.num_cached_tokens == 240
    assert_matches_uncached_run(edited, model, compactor)
    assert tiny.generate_greedy(engine, create_next_turn(original)).num_cached_tokens == 400


def test_recurrent_state_resumes_at_a_span_boundary():
    model = tiny.wrap_model(tiny.build_hf_model("qwen3.5, recurrent"))
    compactor = tiny.build_still_compactor(model)
    engine = tiny.create_engine(model, compactor, prefix_cache=True)
    original = tiny.generate_greedy(engine, tiny.create_prompt(400))
    edited = tiny.generate_greedy(engine, Prompt([*original.token_ids[:250], 7], 5))
    assert edited.num_cached_tokens == 224
    assert_matches_uncached_run(edited, model, compactor)


def test_recurrent_state_is_restored_after_preemption():
    model = tiny.wrap_model(tiny.build_hf_model("qwen3.5, recurrent"))
    engine = tiny.create_engine(model, num_pages=48, prefix_cache=True)
    requests = engine.run_until_finished(
        engine.add_prompt(tiny.create_prompt(20, seed), tiny.create_greedy_params(100)) for seed in range(4)
    )
    assert any(request.num_preemptions for request in requests)
    for request in requests:
        assert_matches_uncached_run(request, model, None)
    engine.check_invariants()


def test_concurrent_requests_prefill_their_common_prefix_once(model, compactor):
    engine = tiny.create_engine(model, compactor, prefix_cache=True)
    common_ids = tiny.create_prompt(400).token_ids
    requests = engine.run_until_finished(
        engine.add_prompt(Prompt([*common_ids, 9, token_id], 5), tiny.create_greedy_params(6))
        for token_id in range(2, 6)
    )
    assert sorted(request.num_cached_tokens > 320 for request in requests) == [False, True, True, True]
    for request in requests:
        assert_matches_uncached_run(request, model, compactor)


def test_blocks_are_shared_only_within_a_cache_salt(model, compactor):
    engine = tiny.create_engine(model, compactor, prefix_cache=True)
    for cache_salt, expected in (("a", 0), ("b", 0), ("", 0), ("a", 96)):
        request = engine.create_request(tiny.create_prompt(100), tiny.create_greedy_params(2), cache_salt=cache_salt)
        engine.run_until_finished([engine.add_request(request)])
        assert request.num_cached_tokens == expected


def test_cached_pages_are_evicted_for_new_requests(model, compactor):
    engine = tiny.create_engine(model, compactor, num_pages=70, prefix_cache=True)
    for seed in range(6):
        request = tiny.generate_greedy(engine, tiny.create_prompt(300, seed))
        engine.check_invariants()
    assert_matches_uncached_run(request, model, compactor)
    assert tiny.generate_greedy(engine, create_next_turn(request)).num_cached_tokens > 280
