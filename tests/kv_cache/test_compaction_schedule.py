"""Tests the spans, the position scale and the length limit of compaction schedules."""

import random
from dataclasses import replace

import pytest

from kvcompact.kv_cache.compaction_schedule import create_schedule
from tests.support.engine_config import AUTO_METHOD, SPAN_METHOD, WINDOW_METHOD, create_config


def create_windowless_schedule(method, **options):
    return create_schedule(create_config(8192, method, window=0, **options).compaction, 24)


@pytest.mark.parametrize("method", [SPAN_METHOD, WINDOW_METHOD], ids=["spans", "sliding_window"])
def test_no_position_distance_exceeds_max_position_embeddings(method):
    rng = random.Random(0)
    for _ in range(400):
        config = create_config(
            512,
            method,
            ratio=rng.choice((1, 2, 16)),
            window=rng.randrange(300),
            max_context=rng.choice((None, rng.randrange(1, 30_000))),
            span_size=rng.randrange(8, 90),
            compaction_interval=rng.choice((None, rng.randrange(1, 250))),
        ).compaction
        num_context_tokens = rng.choice((0, rng.randrange(1, 9000)))
        schedule = create_schedule(config, rng.randrange(100), num_context_tokens)
        max_tokens = min(schedule.max_model_len, 40_000)
        if num_context_tokens > max_tokens:
            continue
        raw_start = schedule.num_prefix_tokens
        position_offset = 0
        for span in schedule.iter_ready_spans(max_tokens):
            assert raw_start == span.start < span.end <= span.trigger_length - config.raw_window_size
            assert span.trigger_length - position_offset <= 512
            raw_start = span.end
            position_offset += span.num_tokens - span.num_positions
        assert max_tokens - position_offset <= 512


@pytest.mark.parametrize(("max_context", "expected"), [(None, 4), (8000, 4), (24_000, 5), (33_000, 7), (64_000, 13.75)])
def test_position_scale_rises_only_as_max_context_requires(max_context, expected):
    assert create_windowless_schedule(SPAN_METHOD, max_context=max_context).position_scale == expected


def test_minimized_position_scale_applies_only_with_max_context():
    method = replace(AUTO_METHOD, minimize_position_scale=True)
    schedules = [create_windowless_schedule(method, max_context=max_context) for max_context in (2500, 8000, None)]
    assert [schedule.position_scale for schedule in schedules] == [1, 1.5, 4]
    assert schedules[2].max_model_len == create_windowless_schedule(SPAN_METHOD, ratio=16).max_model_len
