"""Tests a full pool and an over-long prompt: a request waits or is rejected, and is never truncated silently."""

import pytest

from kvcompact.compactors.window import WindowCompactor
from kvcompact.core.sampling import SamplingParams
from kvcompact.errors import CapacityError, InputError
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny


@pytest.mark.parametrize("is_compacted", [False, True])
def test_preempted_requests_generate_the_same_tokens(model, is_compacted):
    def run_requests(num_pages):
        engine = tiny.create_engine(model, tiny.build_still_compactor(model) if is_compacted else None, num_pages)
        requests = engine.run_until_finished(
            engine.add_prompt(tiny.create_prompt(20 + seed, seed), SamplingParams(90, 0.9, seed=seed, ignore_eos=True))
            for seed in range(5)
        )
        engine.check_invariants()
        return requests

    expected = run_requests(4000)
    preempted = run_requests(56)
    assert not any(request.num_preemptions for request in expected)
    assert any(request.num_preemptions for request in preempted)
    assert [request.output_token_ids for request in preempted] == [request.output_token_ids for request in expected]


def test_request_larger_than_the_pool_is_rejected_immediately(model):
    engine = tiny.create_engine(model, num_pages=40)
    with pytest.raises(CapacityError, match=r"44 pages.*\(40\).*raise kv_memory"):
        engine.add_prompt(tiny.create_prompt(150), SamplingParams(12))
    assert not engine.has_unfinished_requests
    assert len(tiny.generate_greedy(engine, tiny.create_prompt(150), 11).output_token_ids) == 11


def test_compaction_fits_a_prompt_whose_raw_kv_exceeds_the_pool(model):
    engine = tiny.create_engine(model, tiny.build_still_compactor(model), 48, ratio=16)
    assert tiny.generate_greedy(engine, tiny.create_prompt(900)).finish_reason == "length"


def test_pinned_contexts_that_fill_the_pool_raise_instead_of_deadlocking(model):
    engine = tiny.create_engine(model, num_pages=40)
    context = tiny.prefill_context(engine, tiny.create_prompt(128))
    with pytest.raises(CapacityError, match="open contexts"):
        tiny.generate_greedy(engine, tiny.create_prompt(100))
    engine.abort_request(context)
    assert tiny.generate_greedy(engine, tiny.create_prompt(100)).finish_reason == "length"


def test_rejected_request_aborts_the_rest_of_its_batch(model):
    engine = tiny.create_engine(model)
    with pytest.raises(CapacityError):
        engine.run_until_finished(
            engine.add_prompt(tiny.create_prompt(length), SamplingParams()) for length in (10, 5000)
        )
    assert not engine.has_unfinished_requests


def test_error_for_a_prompt_beyond_the_trained_window_names_both_lengths(model):
    with pytest.raises(CapacityError, match=r"1,025 tokens.*trained window of 1,024"):
        tiny.create_engine(model).add_prompt(tiny.create_prompt(1025), SamplingParams())


def test_max_context_rejects_a_prompt_and_ends_a_generation(model):
    engine = tiny.create_engine(model, tiny.build_still_compactor(model), max_context=6000, span_size=128, ratio=16)
    with pytest.raises(CapacityError, match=r"6,001 tokens.*max_context of 6,000"):
        engine.add_prompt(tiny.create_prompt(6001), SamplingParams())
    for num_prompt_tokens, num_output_tokens in ((5990, 10), (6000, 0)):
        request = tiny.generate_greedy(engine, tiny.create_prompt(num_prompt_tokens), 100)
        assert (len(request.output_token_ids), request.finish_reason) == (num_output_tokens, "length")


def test_error_names_a_raw_window_that_leaves_no_positions(model):
    engine = tiny.create_engine(model, tiny.build_still_compactor(model), window=1020, max_context=5000)
    with pytest.raises(CapacityError, match=r"2,000 tokens.*lower window"):
        engine.add_prompt(tiny.create_prompt(2000), SamplingParams())


@pytest.mark.parametrize(
    ("token_ids", "message"), [([], "empty"), ([3, tiny.VOCAB_SIZE], "vocabulary"), ([-1], "vocabulary")]
)
def test_invalid_token_ids_are_rejected(model, token_ids, message):
    with pytest.raises(InputError, match=message):
        tiny.create_engine(model).add_prompt(Prompt(token_ids, 0), SamplingParams())


@pytest.mark.parametrize("prefix_length", [5, 300, 650])
def test_max_sequence_length_holds_with_a_long_system_prompt(model, prefix_length):
    engine = tiny.create_engine(model, tiny.StridedCompactor(4))
    max_length = engine.get_max_sequence_length()
    request = tiny.generate_greedy(engine, tiny.create_prompt(max_length - 3, prefix_length=prefix_length), 3)
    assert len(request.token_ids) == max_length > 3000


def test_rescaled_request_reuses_no_kv_of_the_default_scale(model):
    def generate_logprobs(*lengths):
        engine = tiny.create_engine(model, tiny.StridedCompactor(4), prefix_cache=True)
        token_ids = tiny.create_prompt(3000).token_ids
        requests = [tiny.generate_greedy(engine, Prompt(token_ids[:length], 600), 2) for length in lengths]
        return requests[-1].num_cached_tokens, requests[-1].logprobs

    assert generate_logprobs(1500, 3000) == generate_logprobs(3000)


@pytest.mark.parametrize("prefix_length", [900, 1100])
def test_error_names_a_system_prompt_that_leaves_too_few_positions(model, prefix_length):
    engine = tiny.create_engine(model, tiny.StridedCompactor(4), window=0)
    with pytest.raises(CapacityError, match=rf"system prompt \({prefix_length:,} tokens.*prompt and tools$"):
        engine.add_prompt(tiny.create_prompt(2000, prefix_length=prefix_length), SamplingParams())


def test_max_sequence_length_of_a_sliding_window_is_limited_only_by_a_small_pool(model):
    engines = [tiny.create_engine(model, WindowCompactor(model.shape), num_pages) for num_pages in (4000, 100)]
    assert engines[0].get_max_sequence_length() == 10**9
    assert 400 < engines[1].get_max_sequence_length() < 2000
