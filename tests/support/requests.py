"""Builds follow-up prompts, and compares finished requests."""

import pytest

from kvcompact.tokenization.prompt import Prompt
from tests.support import tiny


def create_next_turn(request, num_new_tokens=20, seed=99):
    """Return a prompt that extends the prompt and the output of `request`."""
    new_token_ids = tiny.create_prompt(num_new_tokens, seed).token_ids
    return Prompt(request.token_ids + new_token_ids, request.schedule.num_prefix_tokens)


def assert_same_output(actual, expected, tolerance=1e-4):
    assert actual.output_token_ids == expected.output_token_ids
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=tolerance)


def assert_matches_uncached_run(request, model, compactor):
    prompt = Prompt(request.token_ids[: request.num_prompt_tokens], request.schedule.num_prefix_tokens)
    expected = tiny.generate_greedy(tiny.create_engine(model, compactor), prompt, len(request.output_token_ids))
    assert_same_output(request, expected, tolerance=1e-3)
