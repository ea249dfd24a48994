"""The draft proposer, and the cost model that limits it."""

import random

import pytest

from kvcompact.config.speculation import SpeculationConfig
from kvcompact.core.speculation import MAX_DRAFT_TOKENS, PromptLookup


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([], []),
        ([1, 2, 3, 4, 1], []),
        ([1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3], [4, 5, 9]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),
        ([1, 2, 3, 0, 4, 1, 2], [3]),
        ([8, 9, 8, 9], [8, 9, 8]),
        ([55_300, 262_143, 7, 55_300, 262_143], [7, 55_300, 262_143]),
    ],
    ids=["empty", "short match", "longest", "latest", "stop token", "periodic", "large ids"],
)
def test_draft_continues_the_longest_latest_match(token_ids, expected):
    assert PromptLookup(token_ids, {0}).propose_draft(0.01, 3) == expected


def test_draft_grows_with_the_match_and_follows_a_new_source_after_a_mismatch():
    source = list(range(100, 300))
    token_ids = [*source, 1]
    lookup = PromptLookup(token_ids, ())
    lengths = []
    for index, token_id in enumerate(source[:60]):
        token_ids.append(token_id)
        draft = lookup.propose_draft(0.3, 100)
        assert draft == source[index + 1 : index + 1 + len(draft)]
        lengths.append(len(draft))
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[-1]) == (0, MAX_DRAFT_TOKENS)
    token_ids += source[150:160]
    assert lookup.propose_draft(0.3, 2) == source[160:162]


def test_rejections_suppress_drafts_until_a_long_match():
    rng = random.Random(0)
    token_ids = rng.choices(range(30), k=5000)
    lookup = PromptLookup(token_ids, ())
    num_draft_tokens = 0
    for _ in range(1000):
        draft = lookup.propose_draft(0.3, 100)
        token_ids.append(rng.randrange(30))
        if draft:
            lookup.record_result(len(draft), int(draft[0] == token_ids[-1]))
        num_draft_tokens += len(draft)
    assert 0 < num_draft_tokens < 100
    token_ids += token_ids[100:130]
    assert len(lookup.propose_draft(0.3, 100)) > 5


def test_required_probability_rises_with_the_batch_size_and_the_context():
    config = SpeculationConfig(weight_bytes=10**9, tokens_per_weight_pass=8)
    short, long, batched = (config.compute_min_probabilities(kv_bytes)[0] for kv_bytes in ([0], [10**9], [0] * 32))
    assert short < long < 1 <= batched
