"""Tests the defaults that `EngineConfig` resolves, and its checks of a compaction method."""

import re
from dataclasses import replace

import pytest

from kvcompact.config.args import EngineArgs
from kvcompact.config.engine import EngineConfig, MethodTraits
from kvcompact.config.model import ModelConfig
from kvcompact.errors import CompactorError, ConfigError, use_cli_spelling
from tests.support.engine_config import AUTO_METHOD, SPAN_METHOD, WINDOW_METHOD, create_config

UNCALIBRATED_METHOD = replace(AUTO_METHOD, is_calibrated=False)
QUERY_METHOD = MethodTraits(needs_reference_queries=True, supports_uniform=True)
# The method, the options, a part of the error under the Python API, and the same part under the CLI.
UNSUPPORTED_OPTIONS = [
    (AUTO_METHOD, {"uniform": True, "ratio": "auto"}, "uniform=True uses a uniform", "--uniform uses a uniform"),
    (AUTO_METHOD, {"backend": "vllm", "ratio": "auto"}, "numeric ratio, not auto", "numeric --ratio, not auto"),
    (SPAN_METHOD, {"uniform": True}, "kv='latent' has no uniform mode", "--kv latent has no uniform mode"),
    (SPAN_METHOD, {"backend": "llama.cpp"}, "which backend='llama.cpp' needs", "which --backend llama.cpp needs"),
    (QUERY_METHOD, {"backend": "vllm"}, "so it needs backend='native'", "so it needs --backend native"),
    (SPAN_METHOD, {"ratio": "auto"}, "does not support ratio='auto'", "does not support --ratio auto"),
    (UNCALIBRATED_METHOD, {"ratio": "auto"}, "not calibrated for ratio='auto'", "not calibrated for --ratio auto"),
]


@pytest.mark.parametrize(("method", "options", "python_message", "cli_message"), UNSUPPORTED_OPTIONS)
def test_unsupported_options_are_rejected_in_both_spellings(method, options, python_message, cli_message):
    error_type = CompactorError if method is UNCALIBRATED_METHOD else ConfigError
    with pytest.raises(error_type, match=re.escape(python_message)) as python_error:
        create_config(method=method, kv="latent", **options)
    assert "--" not in str(python_error.value)
    with use_cli_spelling(), pytest.raises(error_type, match=re.escape(cli_message)):
        create_config(method=method, kv="latent", **options)


@pytest.mark.parametrize(
    ("max_position_embeddings", "expected"),
    [(1024, (256, 128, 128)), (8192, (2048, 512, 512)), (32_768, (8000, 512, 4096)), (262_144, (8000, 512, 4096))],
)
def test_default_window_span_size_and_interval_follow_the_model(max_position_embeddings, expected):
    compaction = create_config(max_position_embeddings).compaction
    assert (compaction.raw_window_size, compaction.span_size, compaction.interval) == expected


def test_zero_window_is_kept_and_interval_is_rounded_up_to_spans():
    compaction = create_config(window=0, span_size=32, compaction_interval=65).compaction
    assert (compaction.raw_window_size, compaction.interval) == (0, 96)


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (SPAN_METHOD, {}, 16),
        (UNCALIBRATED_METHOD, {}, 16),
        (AUTO_METHOD, {}, "auto"),
        (AUTO_METHOD, {"ratio": 3}, 3),
        (AUTO_METHOD, {"uniform": True}, 8),
        (WINDOW_METHOD, {"backend": "vllm"}, 8),
    ],
)
def test_default_ratio_follows_the_method_and_the_backend(method, options, expected):
    assert create_config(method=method, **options).compaction.ratio == expected


@pytest.mark.parametrize(("device_type", "expected"), [("cpu", (512, 64)), ("cuda", (8192, 256))])
def test_default_batch_limits_follow_the_device(device_type, expected):
    config = create_config(device_type=device_type)
    assert (config.max_num_batched_tokens, config.max_num_seqs) == expected


@pytest.mark.parametrize(
    ("method", "int8", "expected"),
    [
        (None, True, ("none", "none", 1)),
        (WINDOW_METHOD, True, ("sliding_window", "none", 1)),
        (SPAN_METHOD, False, ("spans", "plain", 1)),
        (SPAN_METHOD, True, ("spans", "int8", 2)),
    ],
)
def test_int8_applies_only_to_a_method_that_stores_spans(method, int8, expected):
    config = create_config(method=method, int8=int8)
    assert (config.compaction.schedule_kind, config.compacted_format, config.slots_per_cell) == expected


def test_squeeze_overrides_the_position_scale_of_the_method():
    method = MethodTraits(position_scale=2)
    assert create_config().compaction.position_scale is None
    assert create_config(method=method).compaction.position_scale == 2
    assert create_config(method=method, squeeze=3).compaction.position_scale == 3


def test_position_scale_is_minimized_only_with_the_auto_ratio():
    method = replace(AUTO_METHOD, minimize_position_scale=True)
    assert create_config(method=method).compaction.minimize_position_scale
    assert not create_config(method=method, ratio=16).compaction.minimize_position_scale


@pytest.mark.parametrize(("num_query_heads", "expected"), [(2, 1 / 2048), (4, 1 / 1024), (8, 1 / 512), (32, 1 / 512)])
def test_default_fetch_threshold_is_lower_for_small_query_groups(num_query_heads, expected):
    model_config = ModelConfig(num_query_heads, 2, 8, 1024, global_layers=(0,))
    assert (
        EngineConfig.from_args(EngineArgs(kv="offload"), model_config, None, "cpu").offload.fetch_threshold == expected
    )
