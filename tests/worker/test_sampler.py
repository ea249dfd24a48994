"""The batched sampler against transformers' logits processors."""

import random
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvcompact.core.request import Request
from kvcompact.core.sampling import SamplingParams
from kvcompact.errors import ModelError
from kvcompact.kv_cache.compaction_schedule import create_schedule
from kvcompact.models.loader import resolve_device
from kvcompact.worker.sampler import sample_tokens
from tests.support.engine_config import create_config

VOCAB_SIZE = 40
SCHEDULE = create_schedule(create_config(method=None).compaction, 0)


def create_logits(row_count, seed=0):
    logits = 2 * torch.randn(row_count, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))
    return logits.to(resolve_device("auto"))


def create_request(**options):
    return Request([1, 2, 3], SCHEDULE, SamplingParams(**options), frozenset({4}))


def sample_next_tokens(logits, requests):
    return sample_tokens(logits, [request.create_sampling_input(len(request.token_ids)) for request in requests])


def sample_ids(logits, requests):
    return [sampled_token.token_id for sampled_token in sample_next_tokens(logits, requests)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 0, 0.8, 0), (1.5, 7, 1, 0), (2, 12, 0.7, 0), (1, 0, 1, 0.1), (3, 999, 0.9, 0.3), (1, 1, 1, 0)],
)
def test_token_frequencies_match_the_reference_distribution(temperature, top_k, top_p, min_p):
    logits = create_logits(1)
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    for warper in (TopKLogitsWarper(top_k or VOCAB_SIZE), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].tolist()
    draw_count = 6000
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    requests = [create_request(seed=seed, **options) for seed in range(draw_count)]
    counts = Counter(sample_ids(logits.expand(draw_count, -1), requests))
    assert all(expected[token_id] > 0 for token_id in counts)
    assert [counts[token_id] / draw_count for token_id in range(VOCAB_SIZE)] == pytest.approx(expected, abs=0.025)


def test_seeded_rows_do_not_depend_on_their_batch():
    rng = random.Random(0)
    choices = {
        "temperature": (0, 0.5, 1, 4),
        "top_k": (0, 0, 3, 25),
        "top_p": (1, 1, 0.3, 0.95),
        "min_p": (0, 0, 0.2),
        "repetition_penalty": (1, 5),
        "logit_bias": ({}, {7: 3.0, 2: -1.0}),
        "min_tokens": (0, 2),
    }
    options = [{"seed": row} | {name: rng.choice(values) for name, values in choices.items()} for row in range(300)]
    logits = create_logits(len(options))
    original_logits = logits.clone()
    expected = [sample_ids(logits[[row]], [create_request(**options[row])])[0] for row in range(len(options))]
    assert sample_ids(logits, [create_request(**row_options) for row_options in options]) == expected
    assert logits.equal(original_logits)


@pytest.mark.parametrize("quantile", [0.0, 1 - 2**-53])
def test_extreme_draws_never_select_a_banned_token(quantile):
    logits = create_logits(1)
    logits[0, [0, 1, -2, -1]] = -torch.inf
    request = create_request(temperature=1)
    request.rng.random = lambda: quantile
    assert sample_ids(logits, [request]) == [VOCAB_SIZE - 3 if quantile else 2]


def test_denormal_temperature_is_greedy():
    logits = create_logits(1)
    assert sample_ids(logits, [create_request(temperature=1e-320)]) == [int(logits.argmax())]


def test_nan_row_fails_only_its_request():
    logits = create_logits(2)
    logits[0] = torch.nan
    requests = [create_request(temperature=1, top_p=0.5, seed=1) for _ in range(3)]
    sampled_tokens = sample_next_tokens(logits, requests[:2])
    assert [sampled_tokens[1].token_id] == sample_ids(logits[1:], requests[2:])
    requests[0].check_logprobs(sampled_tokens[:1])
    requests[1].check_logprobs(sampled_tokens[1:])
    assert isinstance(requests[0].error, ModelError)
    assert requests[1].error is None


def test_logprobs_ignore_sampling_options_and_follow_each_top_count():
    logits = create_logits(2)
    requests = [create_request(temperature=3, logit_bias={9: 100}, top_logprobs=count) for count in (3, 0)]
    first, second = sample_next_tokens(logits, requests)
    expected = logits[0].log_softmax(-1)
    assert (first.token_id, first.logprob) == (9, pytest.approx(float(expected[9])))
    assert [token_id for token_id, _ in first.top_logprobs] == expected.topk(3).indices.tolist()
    assert second.top_logprobs == ()
