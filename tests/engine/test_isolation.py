"""Tests that a request's output does not depend on other requests, or on their failures."""

import torch

from kvcompact.core.sampling import SamplingParams
from kvcompact.errors import InputError
from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny
from tests.support.requests import assert_matches_uncached_run, assert_same_output


def test_output_does_not_depend_on_the_batch(model):
    engine = tiny.create_engine(model, tiny.build_still_compactor(model))
    prompts = [tiny.create_prompt(300, seed=1), tiny.create_prompt(12, seed=2)]
    unbatched = [tiny.generate_greedy(engine, prompt, 25) for prompt in prompts]
    aborted = engine.add_prompt(tiny.create_prompt(100, seed=3), tiny.create_greedy_params(200))
    batched = [engine.add_prompt(prompt, tiny.create_greedy_params(25)) for prompt in prompts]
    while len(aborted.output_token_ids) < 3:
        engine.step()
    engine.abort_request(aborted)
    for actual, expected in zip(engine.run_until_finished(batched), unbatched, strict=True):
        assert_same_output(actual, expected)
    assert aborted.finish_reason == "cancelled"
    assert engine.get_stats().num_used_pages == 0


def test_stale_page_contents_do_not_affect_the_next_request(model):
    engine = tiny.create_engine(model, tiny.build_still_compactor(model))
    expected = tiny.generate_greedy(engine, tiny.create_prompt(90))
    for tensor in engine.kv_tensors.get_slot_views().values():
        tensor.fill_(torch.nan)
    assert_same_output(tiny.generate_greedy(engine, tiny.create_prompt(90)), expected)


def test_failed_forward_pass_or_constraint_fails_only_its_request(model, monkeypatch):
    compactor = tiny.build_still_compactor(model)
    engine = tiny.create_engine(model, compactor, prefix_cache=True)
    original_forward = model.forward

    def fail_on_token_zero(token_ids, *args):
        if (token_ids == 0).any():
            raise RuntimeError("forward failed")
        return original_forward(token_ids, *args)

    class FailingConstraint:
        def get_allowed_mask(self, token_ids):
            raise InputError("constraint failed")

    monkeypatch.setattr(model, "forward", fail_on_token_zero)
    params = tiny.create_greedy_params(8)
    valid_requests = [engine.add_prompt(tiny.create_prompt(90, seed), params) for seed in range(2)]
    failing = engine.add_prompt(Prompt([*tiny.create_prompt(60, 3).token_ids, 0, 5], 5), params)
    constrained = engine.create_request(tiny.create_prompt(30, 4), SamplingParams(8), constraint=FailingConstraint())
    engine.add_request(constrained)
    for request in engine.run_until_finished(valid_requests):
        assert_matches_uncached_run(request, model, compactor)
    assert str(failing.error) == "forward failed"
    assert str(constrained.error) == "constraint failed"
    assert engine.get_stats().num_used_pages == 0
