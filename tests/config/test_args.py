"""Tests the checks of `EngineArgs`, whose errors spell options as the caller does."""

import re

import pytest

from kvcompact.config.args import EngineArgs
from kvcompact.errors import ConfigError, use_cli_spelling

# The options, a part of the error under the Python API, and the same part under the CLI.
INVALID_OPTIONS = [
    ({"kv": "window", "compactor": "weights"}, "compactor='weights' holds", "--compactor weights holds"),
    ({"compactor": "weights"}, "but kv='none' has none", "but --kv none has none"),
    (
        {"disk_cache": 1, "prefix_cache": False},
        "disk_cache needs the prefix cache, but prefix_cache=False",
        "--disk-cache needs the prefix cache, but --no-prefix-cache",
    ),
    ({"ratio": 0.5}, "ratio must be from 1 to 1,000,000, not 0.5", "--ratio must be"),
    ({"ratio": float("nan")}, "ratio must be from 1 to 1,000,000, not nan", "--ratio must be"),
    ({"ratio": "high"}, "ratio must be from 1 to 1,000,000, not high", "--ratio must be"),
    ({"window": -1}, "window must be from 0 to 1,000,000,000, not -1", "--window must be"),
    ({"max_context": 0}, "max_context must be from 1", "--max-context must be"),
    ({"squeeze": 0}, "squeeze must be from 1 to 64, not 0", "--squeeze must be"),
    ({"squeeze": 65}, "squeeze must be from 1 to 64, not 65", "--squeeze must be"),
    ({"compaction_interval": 0}, "compaction_interval must be from 1", "--compaction-interval must be"),
    ({"backend": "other"}, "unknown backend 'other'", "unknown backend 'other'"),
    (
        {"backend_options": {"n_ctx": 8}},
        "backend_options needs backend='vllm'",
        "--backend-option needs --backend vllm",
    ),
    (
        {"backend": "vllm", "quantize": "int8"},
        "quantize='int8' needs backend='native', not vllm",
        "--quantize int8 needs --backend native, not vllm",
    ),
    ({"backend": "vllm", "compile": False}, "compile=False needs backend='native'", "--no-compile needs --backend"),
    ({"backend": "llama.cpp", "kv": "still", "int8": True}, "int8=True needs backend=", "--int8 needs --backend"),
]


@pytest.mark.parametrize(("options", "python_message", "cli_message"), INVALID_OPTIONS)
def test_invalid_options_are_rejected_in_both_spellings(options, python_message, cli_message):
    with pytest.raises(ConfigError, match=re.escape(python_message)) as python_error:
        EngineArgs(**options)
    assert "--" not in str(python_error.value)
    with use_cli_spelling(), pytest.raises(ConfigError, match=re.escape(cli_message)):
        EngineArgs(**options)


def test_unknown_kv_method_is_rejected():
    with pytest.raises(ConfigError, match="stil"):
        EngineArgs(kv="stil")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, False), ({"uniform": True}, True), ({"backend": "vllm"}, True), ({"backend": "llama.cpp"}, True)],
)
def test_external_backends_imply_a_uniform_cache(options, expected):
    assert EngineArgs(**options).is_uniform == expected


def test_from_options_ignores_other_entries_and_applies_overrides():
    options = {"backend": "vllm", "backend_option": [("block_size", 32)], "kv": "still", "ratio": 4, "port": 8000}
    expected = EngineArgs(backend="vllm", backend_options={"block_size": 32}, kv="still", ratio=8)
    assert EngineArgs.from_options(options, ratio=8) == expected
