"""Defaults, choices and value parsers that the CLI and the Python API share. This module does not import torch."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import urlsplit

from kvcompact.errors import ConfigError
from kvcompact.plugins import is_plugin

# A page holds this many KV slots of one head.
PAGE_SLOTS = 16
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKEND_NAMES = ("native", "vllm", "llama.cpp")
QUANTIZATION_MODES = ("4bit", "8bit")
KV_METHOD_NAMES = ("none", "offload", "still", "latent", "match", "window", "snapkv", "int8", "int4")
UNTRAINED_KV_METHODS = ("none", "offload", "match", "window", "snapkv", "int8", "int4")
# These methods keep every token, so they have no compactor and no ratio.
UNCOMPACTED_KV_METHODS = ("none", "offload")
NO_RATIO_KV_METHODS = (*UNCOMPACTED_KV_METHODS, "int8", "int4")
# These baselines compact only a complete context that is read ahead of its questions, as in `sweep` and `eval`.
WHOLE_CONTEXT_KV_METHODS = ("snapkv", "int4")
_WHOLE_CONTEXT_TOKENS = 10**6
# The engine options that define each baseline. They override the user's, which are meant for a command's other arms.
KV_METHOD_PRESETS: dict[str, dict[str, Any]] = {
    "snapkv": {"squeeze": 1.0, "span_size": _WHOLE_CONTEXT_TOKENS},
    "int8": {"squeeze": 1.0, "ratio": 1.0, "int8": True},
    "int4": {"squeeze": 1.0, "ratio": 1.0, "int8": False, "compaction_interval": _WHOLE_CONTEXT_TOKENS},
}
KVPRESS_PREFIX = "kvpress:"
# The options that only `offload` reads, and those of the compactors that have no meaning for it.
OFFLOAD_OPTIONS = ("host_memory", "host_file", "fetch_threshold", "sketch_bits", "sparse_prefill")
COMPACTOR_OPTIONS = ("squeeze", "compaction_interval", "uniform")
DEFAULT_RATIO = 16.0
# `--ratio auto` is calibrated to reach this ratio on prose.
AUTO_PROSE_RATIO = 20.0
AUTO: Final = "auto"
Ratio = float | Literal["auto"]
DEFAULT_POSITION_SCALE = 4.0
# GPU memory reserved for activations, logits and compaction.
WORKSPACE_BYTES = 2**30
DEFAULT_MAX_REQUESTS = 2048
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
DEFAULT_CLIENT_TIMEOUT = 60.0
MEMORY_POLICY_NAMES = ("none", "append", "anchor", "summary", "rag", "truncate")
CHUNKER_NAMES = ("extractive", "model")
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MIN_BUDGET = 100
# Without --budget, the budget of `locomo` is this fraction of each conversation's tokens.
LOCOMO_BUDGET_FRACTION = 0.2
# The default --budget of `serve` is this fraction of the context limit, which reserves the remainder for the reply.
SERVING_BUDGET_FRACTION = 0.75
MAX_SERVING_BUDGET = 16_000
ANCHOR_POSITIONS = ("first", "middle", "last")
DEFAULT_TASKS = ("number", "uuid", "prose")
TASK_NAMES = (
    *DEFAULT_TASKS,
    "mixed",
    "unguarded",
    "paraphrase",
    "rule",
    "multivalue",
    "variable",
    "kv",
    "multidoc",
    "length",
)
GENERATION_TASK_NAMES = ("turns", "copy")
RULER_TASK_NAMES = (
    *(f"niah_{family}_{number}" for family in ("single", "multikey") for number in (1, 2, 3)),
    "niah_multivalue",
    "niah_multiquery",
    "vt",
    "cwe",
    "fwe",
    "qa_1",
    "qa_2",
)
# What a compactor was trained on, unless the `task_kinds` of its training metadata say otherwise.
DEFAULT_TRAINED_TASK_KINDS = ("needle retrieval", "question answering", "copying")
DEFAULT_PROFILE_TOKENS = 7000
# The default --kv of `plan` and `profile`: what `serve` runs with CUDA, on a CPU, and with a compactor.
SERVING_KV_METHODS = ("none", "offload", "still")
MAX_DEPTHS = 33
BENCH_WORKLOAD_KINDS = ("single", "batch", "agent")
# Without --rounds, a workload of `bench` is repeated until it reaches either limit.
BENCH_MAX_ROUNDS = 5
BENCH_WORKLOAD_SECONDS = 15


class BenchSizes(NamedTuple):
    lengths: tuple[int, ...]
    batch_tokens: int  # The total length of a batch's contexts.
    max_batch_size: int
    output_tokens: int
    agents: int
    turns: int
    system_tokens: int
    turn_tokens: int


BENCH_DEFAULTS = {
    "cpu": BenchSizes((512, 4000), 8000, 8, output_tokens=24, agents=2, turns=8, system_tokens=2000, turn_tokens=96),
    "cuda": BenchSizes(
        (512, 8000, 32_000), 128_000, 64, output_tokens=64, agents=8, turns=16, system_tokens=4000, turn_tokens=384
    ),
}

ProgressCallback = Callable[[str, float, str], None]
"""Receives the stage name of a long job, the completed fraction of that stage, and a status message."""

_TOKEN_UNITS = {"": 1, "k": 1000, "m": 1000_000}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def get_version() -> str:
    """Return the installed version of kvcompact, or "unknown" when it runs from a checkout."""
    try:
        return version("kvcompact")
    except PackageNotFoundError:
        return "unknown"


def validate_kv_method(method: str) -> str:
    if method not in KV_METHOD_NAMES and not is_plugin(method):
        raise ConfigError(f"unknown KV method {method!r}: choose from {', '.join(KV_METHOD_NAMES)} or file.py:Class")
    return method


def validate_memory_policy(policy: str) -> str:
    if policy not in MEMORY_POLICY_NAMES and not is_plugin(policy):
        raise ConfigError(
            f"unknown memory policy {policy!r}: choose from {', '.join(MEMORY_POLICY_NAMES)} or file.py:Class"
        )
    return policy


def is_option_set(value: object) -> bool:
    """A value of 0 counts as set."""
    return value is not None and value is not False


def parse_token_count(text: str | int) -> int:
    """Parse an integer with an optional decimal suffix: `8k` is 8,000."""
    return _parse_quantity(str(text), _TOKEN_UNITS, "a token count such as 1500 or 8k", require_integer=True)


def parse_bytes(text: str | int) -> int:
    return _parse_quantity(str(text), _BYTE_UNITS, "a size such as 512MiB or 4GB", require_integer=False)


def parse_option_value(text: str) -> Any:
    """Return the value of `text` if it is valid JSON, `True` or `False`, and otherwise `text` itself."""
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def format_bytes(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def get_serving_budget(max_model_len: int) -> int:
    return min(int(SERVING_BUDGET_FRACTION * max_model_len), MAX_SERVING_BUDGET)


def format_ratio(ratio: Ratio) -> str:
    return ratio if ratio == "auto" else f"{ratio:g}x"


def redact_url(url: str) -> str:
    """Return `url` without its credentials and query string, which may contain an API key."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def _parse_quantity(text: str, units: dict[str, int], expected: str, require_integer: bool) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([a-z]*)", text.strip().lower())
    value = Decimal(match[1]) * units[match[2]] if match and match[2] in units else None
    if value is None or (require_integer and value % 1):
        raise ConfigError(f"{text!r} is not {expected}")
    return int(value)
