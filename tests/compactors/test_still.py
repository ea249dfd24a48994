"""Tests the slots that `StillCompactor` returns for a fixed budget."""

import pytest
import torch

from kvcompact.compactors.base import SpanKV
from kvcompact.core.budget import Budget
from tests.support import tiny


@pytest.mark.parametrize("num_tokens", [1, 3, 40, 512, 900])
@pytest.mark.parametrize("ratio", [1, 1.01, 4, 16, 5000])
def test_still_meets_its_budget_and_does_not_modify_the_span(model, num_tokens, ratio):
    keys, values = torch.randn(2, 2, 2, num_tokens, 16, device=model.device)
    span = SpanKV(keys.clone(), values.clone())
    budget = Budget.at_ratio(4 * num_tokens, ratio)
    slots = tiny.build_still_compactor(model).compact(span, budget)
    assert budget.slots - 16 <= slots.counts.sum() == len(slots.keys) <= budget.slots
    assert all(tensor.isfinite().all() for tensor in (slots.keys, slots.values, slots.bias))
    assert ((slots.positions >= 0) & (slots.positions < num_tokens)).all()
    assert span.keys.equal(keys)
    assert span.values.equal(values)


def test_head_that_keeps_every_slot_gets_a_masked_latent(model):
    compactor = tiny.build_still_compactor(model)
    compactor.head_score[0] = 100
    keys, values = torch.randn(2, 2, 2, 32, 16, device=model.device)
    slots = compactor.finish(compactor.compact(SpanKV(keys, values), Budget(64)))
    assert slots.counts[0, 0] == 33
    assert slots.bias[32].exp() == 0 < slots.bias[:32].exp().min()
