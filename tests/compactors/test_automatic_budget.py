"""The `still` method with `ratio="auto"`."""

from itertools import compress

import pytest
import torch

from kvcompact.compactors import Budget, SpanKV
from kvcompact.errors import CapacityError
from kvcompact.text.priority_spans import find_priority_spans
from kvcompact.training.frozen_model import AttentionContext, FrozenModelRunner
from tests.support import tiny
from tests.support.conversations import make_user_message

TEXT = tiny.generate_prose(2400)
PROSE_RATIO = 8
DENSE_RATIO = 2


def prefill_random_span(model, seed=0):
    return FrozenModelRunner(model, []).prefill_span(tiny.create_prompt(128, seed).token_ids, AttentionContext())


@pytest.fixture
def calibrated_compactor(model):
    """It classifies every token as prose, or as dense text once `density_readout` is filled with 1."""
    compactor = tiny.build_still_compactor(model)
    compactor.density_readout.fill_(-1)
    compactor.calibrate([prefill_random_span(model, seed) for seed in range(8)], PROSE_RATIO, DENSE_RATIO)
    return compactor


def test_auto_ratio_follows_calibration_on_prose_and_dense_text(model, calibrated_compactor):
    def measure_ratio(density_weight):
        calibrated_compactor.density_readout.fill_(density_weight)
        engine = tiny.create_engine(model, calibrated_compactor, ratio="auto", window=0, span_size=128)
        return 4 * 900 / engine.count_slots(tiny.prefill_context(engine, tiny.create_prompt(900)))

    assert 5 < measure_ratio(-1) < 12
    assert measure_ratio(1) == pytest.approx(DENSE_RATIO, rel=0.05)


def test_dense_text_that_exceeds_pool_fails_and_frees_its_pages(model, calibrated_compactor):
    calibrated_compactor.density_readout.fill_(1)
    engine = tiny.create_engine(model, calibrated_compactor, num_pages=90, ratio="auto")
    with pytest.raises(CapacityError, match="too dense"):
        tiny.generate_greedy(engine, tiny.create_prompt(900))
    assert engine.get_stats().num_used_pages == 0
    assert tiny.generate_greedy(engine, tiny.create_prompt(100)).finish_reason == "length"


def test_priority_mask_marks_exact_fields_and_anchor_lists(tokenizer):
    text = "we spoke of order AB-1234 all day.\nDecisions:\n- use the north door\nand so on"
    token_ids = tokenizer.encode_text(text)
    priority_mask = tokenizer.get_token_mask(find_priority_spans, [], token_ids)
    priority_text = tokenizer.decode(list(compress(token_ids, priority_mask)))
    assert priority_text.split() == ["AB-1234Decisions:", "-", "use", "the", "north", "door"]
    list_start = len(tokenizer.encode_text(text[: text.index("\n- use")]))
    list_mask = tokenizer.get_token_mask(find_priority_spans, token_ids[:list_start], token_ids[list_start:])
    assert list_mask == priority_mask[list_start:]


def test_priority_tokens_keep_more_slots(model, calibrated_compactor):
    span = prefill_random_span(model)
    priority_mask = torch.arange(128, device=model.device) < 30
    slots = calibrated_compactor.compact(SpanKV(span.keys, span.values, priority_mask), Budget(512, automatic=True))
    assert (slots.positions < 30).sum() > (slots.positions >= 30).sum()


@pytest.mark.parametrize(
    ("message", "expected_ratio"),
    [
        (make_user_message(TEXT), PROSE_RATIO),
        (make_user_message(f"See:\n```md\n{TEXT}\n```"), DENSE_RATIO),
        (make_user_message(f"<tool_response>\n{TEXT}\n</tool_response>"), DENSE_RATIO),
        ({"role": "tool", "content": TEXT}, DENSE_RATIO),
        (make_user_message(f"```\na\n```\n{TEXT}"), PROSE_RATIO),
    ],
    ids=["prose", "fenced", "tagged", "tool", "after a fence"],
)
def test_prose_in_fenced_block_or_tool_result_counts_as_dense(
    model, tokenizer, calibrated_compactor, message, expected_ratio
):
    engine = tiny.create_engine(
        model, calibrated_compactor, tokenizer=tokenizer, ratio="auto", window=0, span_size=None
    )
    prompt = tokenizer.encode_messages([make_user_message("```\nAn open fence."), message])
    ratio = 4 * len(prompt.token_ids) / engine.count_slots(tiny.prefill_context(engine, prompt))
    assert ratio == pytest.approx(expected_ratio, rel=0.45)
