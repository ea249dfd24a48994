"""Assertions that the model tests share."""

import pytest

from tests.support import tiny


def assert_logprobs_match(module, request, tolerance=2e-4):
    """Assert that the log-probabilities of `request` are those that transformers computes with `module`."""
    expected = tiny.compute_hf_logprobs(module, request.token_ids)[-len(request.logprobs) :]
    assert request.logprobs == pytest.approx(expected, abs=tolerance)
