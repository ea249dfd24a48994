"""Tests the positions, the page usage and the outputs of an engine that compacts."""

from itertools import pairwise

import pytest

from kvcompact.compactors.window import WindowCompactor
from kvcompact.config.args import EngineArgs
from kvcompact.engine.factory import create_engine
from kvcompact.errors import CompactorError, ModelError
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny
from tests.support.requests import assert_same_output


def create_still_engine(model, **options):
    return tiny.create_engine(model, tiny.build_still_compactor(model), **options)


def continue_context(engine, context, token_ids, max_tokens):
    request = engine.add_continuation(context, token_ids, tiny.create_greedy_params(max_tokens))
    return engine.run_until_finished([request])[0]


def score_tokens(engine, token_ids, num_prompt_logprobs):
    request = engine.add_prompt(Prompt(token_ids, 5), tiny.create_greedy_params(0), num_prompt_logprobs)
    return engine.run_until_finished([request])[0]


@pytest.mark.parametrize("family", tiny.COMPACTABLE_FAMILIES)
def test_identity_compaction_matches_transformers(family):
    hf_model = tiny.build_hf_model(family)
    engine = tiny.create_engine(tiny.wrap_model(hf_model), tiny.StridedCompactor(), ratio=1, squeeze=1)
    request = tiny.generate_greedy(engine, tiny.create_prompt(140), 60)
    assert engine.compaction_seconds > 0
    assert request.logprobs == pytest.approx(tiny.compute_hf_logprobs(hf_model, request.token_ids)[-60:], abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "llama3 rope", "qwen3, yarn", "phi3, partial rotary"])
def test_generation_continues_after_the_scaled_positions(family):
    """With one layer, a token's KV does not depend on its context, so transformers needs only the kept tokens."""
    hf_model = tiny.build_hf_model(family, num_hidden_layers=1)
    engine = tiny.create_engine(tiny.wrap_model(hf_model), tiny.StridedCompactor(2), ratio=2, squeeze=4)
    request = tiny.generate_greedy(engine, tiny.create_prompt(5 + 3 * 32 + 20), 10)
    kept_indices = [*range(5), *range(5, 101, 2), *range(101, 131)]
    positions = [*range(5), *(5 + offset / 4 for offset in range(0, 96, 2)), *range(5 + 24, 5 + 24 + 30)]
    expected = tiny.compute_hf_logprobs(hf_model, [request.token_ids[index] for index in kept_indices], positions)
    assert request.logprobs == pytest.approx(expected[-10:], abs=2e-4)


def test_window_method_keeps_the_sinks_and_the_newest_tokens():
    hf_model = tiny.build_hf_model(num_hidden_layers=1)
    engine = tiny.create_engine(tiny.wrap_model(hf_model), WindowCompactor(None), ratio=8, window=0)
    context = tiny.prefill_context(engine, tiny.create_prompt(4 + 4000, prefix_length=0))
    assert engine.count_slots(context) == 2 * (4 + 500)
    request = continue_context(engine, context, [7, 8], 5)
    expected = tiny.compute_hf_logprobs(hf_model, request.token_ids[:4] + request.token_ids[3504:])
    assert request.logprobs == pytest.approx(expected[-5:], abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("window", [0, 21])
def test_continuations_of_one_context_match_separate_runs(family, window):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    all_questions = [tiny.create_prompt(length, seed=length).token_ids for length in (6, 50, 11)]

    def answer_questions(questions, is_batched):
        engine = create_still_engine(model, window=window)
        context = tiny.prefill_context(engine, tiny.create_prompt(203))
        # With 70 output tokens, every request compacts private spans after the shared ones.
        if is_batched:
            params = tiny.create_greedy_params(70)
            requests = engine.run_until_finished(
                engine.add_continuation(context, question, params) for question in questions
            )
        else:
            requests = [continue_context(engine, context, question, 70) for question in questions]
        assert engine.get_stats().num_used_pages == context.num_prompt_pages
        return requests

    separate_runs = [answer_questions([question], is_batched=False)[0] for question in all_questions]
    for is_batched in (False, True):
        for actual, expected in zip(answer_questions(all_questions, is_batched), separate_runs, strict=True):
            assert_same_output(actual, expected)


def test_decode_and_chunked_prefill_compact_to_the_same_slots(model):
    decoded = tiny.generate_greedy(create_still_engine(model), tiny.create_prompt(20), 150)
    for chunk_size in (7, 512):
        scored = score_tokens(create_still_engine(model, max_num_batched_tokens=chunk_size), decoded.token_ids, 150)
        assert scored.logprobs == pytest.approx(decoded.logprobs, abs=1e-4)


@pytest.mark.parametrize("interval", [64, 96])
def test_batched_compaction_does_not_depend_on_chunk_size_or_prefix_cache(model, interval):
    caching_engine = create_still_engine(model, compaction_interval=interval, prefix_cache=True)
    decoded = tiny.generate_greedy(caching_engine, tiny.create_prompt(20), 230)
    chunking_engines = [
        create_still_engine(model, compaction_interval=interval, max_num_batched_tokens=chunk_size)
        for chunk_size in (7, 512)
    ]
    for engine in (*chunking_engines, caching_engine):
        scored = score_tokens(engine, decoded.token_ids, 60)
        assert scored.logprobs == pytest.approx(decoded.logprobs[-60:], abs=1e-4)
    assert scored.num_cached_tokens > 150
    unbatched = tiny.generate_greedy(create_still_engine(model), tiny.create_prompt(20), 230)
    assert unbatched.logprobs != pytest.approx(decoded.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("num_prompt_tokens", "max_tokens", "window", "prefix_cache"), [(100, 20, 120, False), (200, 40, 256, True)]
)
def test_request_within_the_raw_window_is_bitwise_uncompacted(
    model, num_prompt_tokens, max_tokens, window, prefix_cache
):
    prompt = tiny.create_prompt(num_prompt_tokens)
    expected = tiny.generate_greedy(tiny.create_engine(model, prefix_cache=prefix_cache), prompt, max_tokens)
    engine = create_still_engine(model, window=window, prefix_cache=prefix_cache)
    actual = tiny.generate_greedy(engine, prompt, max_tokens)
    assert (actual.token_ids, actual.logprobs) == (expected.token_ids, expected.logprobs)


def test_compacted_slots_depend_on_the_ratio_and_the_checkpoint(model):
    def run_context(seed, ratio):
        compactor = tiny.build_still_compactor(model, seed)
        engine = tiny.create_engine(model, compactor, ratio=ratio, window=0, span_size=128)
        context = tiny.prefill_context(engine, tiny.create_prompt(900))
        assert engine.count_slots(context) == pytest.approx(4 * (5 + 895 / ratio), abs=7)
        return context.num_prompt_pages, continue_context(engine, context, [5], 4).logprobs

    num_pages, logprobs = run_context(seed=0, ratio=4)
    high_ratio_pages, high_ratio_logprobs = run_context(seed=0, ratio=32)
    _, other_checkpoint_logprobs = run_context(seed=1, ratio=4)
    assert num_pages > 4 * high_ratio_pages
    assert high_ratio_logprobs != logprobs != other_checkpoint_logprobs
    assert run_context(seed=0, ratio=4) == (num_pages, logprobs)


def test_peak_pages_are_bounded_by_the_compacted_segment_and_the_raw_window(model):
    num_tokens = 8 * 112
    engine = create_still_engine(model, ratio=16, window=112)
    tiny.generate_greedy(engine, tiny.create_prompt(num_tokens), 1)
    num_compacted_slots = num_tokens / 16
    num_raw_slots = 112 + 32
    num_padding_slots = 3 * 16
    max_pages = 4 * (num_compacted_slots + num_raw_slots + num_padding_slots) / 16
    num_uncompacted_pages = 4 * num_tokens / 16
    assert engine.get_stats().peak_used_pages <= max_pages < num_uncompacted_pages / 3


def test_compaction_frees_pages_during_decode(model):
    engine = create_still_engine(model, ratio=16)
    request = engine.add_prompt(tiny.create_prompt(8), tiny.create_greedy_params(300))
    page_counts = []
    while request.is_pending:
        page_counts.append(engine.get_stats().num_used_pages)
        engine.step()
    assert any(current < previous for previous, current in pairwise(page_counts))
    assert max(page_counts) < 4 * 300 / 16 / 2


def test_only_global_layers_are_compacted():
    engine = create_still_engine(tiny.wrap_model(tiny.build_hf_model("gemma3")), window=0)
    tables = engine.kv_cache.get_page_tables(tiny.prefill_context(engine, tiny.create_prompt(325)))
    assert tables.compacted.lengths.shape == (2,)
    assert tables.compacted.lengths.sum() == 2 * (5 + 320 // 4)
    assert (tables.sliding.start, tables.sliding.end) == (325 - 23, 325)


@pytest.mark.parametrize("family", tiny.ALL_SLIDING_FAMILIES)
def test_model_without_global_layers_cannot_be_compacted(family):
    with pytest.raises(ModelError, match="nothing to compact"):
        create_engine(EngineArgs(kv="window"), tiny.wrap_model(tiny.build_hf_model(family)))


def test_compactor_that_exceeds_its_budget_fails_without_leaking_pages(model):
    engine = tiny.create_engine(model, tiny.StridedCompactor(1), ratio=4)
    with pytest.raises(CompactorError, match=r"128 slots.*budget of 32"):
        tiny.generate_greedy(engine, tiny.create_prompt(100))
    assert engine.get_stats().num_used_pages == 0
