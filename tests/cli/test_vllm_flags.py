import shlex

import pytest
import torch

from kvcompact.cli.model_loading import create_engine_args
from kvcompact.cli.options import parse_options
from kvcompact.engine.pool_sizes import resolve_pool_sizes
from kvcompact.errors import ConfigError
from kvcompact.settings import WORKSPACE_BYTES
from tests.support.engine_config import create_config


def parse_serve_flags(command_line):
    return parse_options(["serve", *shlex.split(command_line)])


@pytest.mark.parametrize(
    ("vllm_flags", "own_flags"),
    [
        ("--max-model-len 32K", "--max-context 32768"),
        ("--max_model_len=25.6k", "--max-context 25600"),
        ("--max-model-len -1", ""),
        ("--kv-cache-memory-bytes 2G", "--kv-memory 2GiB"),
        ("--dtype half -q bitsandbytes", "--dtype float16 --quantize 4bit"),
        ("--uvicorn-log-level warning", "--log-level WARNING"),
        ("my_model --served-model-name a b --port 1", "my_model --served-model-name a,b --port 1"),
        ("--served-model-name a b --model m", "m --served-model-name a,b"),
        ("--served-model-name a m", "m --served-model-name a"),
        (
            """--allowed-origins '["https://A.example:443/", "http://b:81"]'""",
            "--allowed-origins https://a.example,http://b:81",
        ),
    ],
)
def test_vllm_spelling_gives_the_same_options(vllm_flags, own_flags):
    assert parse_serve_flags(vllm_flags) == parse_serve_flags(own_flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-tp 2", "must be 1"),
        ("-q awq", "'awq' is not supported"),
        ("--max-model-len 8kb", "'8kb' is not a number"),
        ("--allowed-origins example.com", "neither . nor an origin"),
        ("--allowed-origins https://*.example.com", "neither . nor an origin"),
        ("--backend http://127.0.0.1:1 --max-num-seqs 4", "needs --backend native"),
        ("--backend llama.cpp --enforce-eager", "enforce_eager is not supported"),
        ("--max-num-seqs 0", "must be from 1"),
        ("--enforce-eager --compile", "conflicts"),
    ],
)
def test_unsupported_value_is_rejected(flags, expected):
    with pytest.raises(ConfigError, match=expected):
        create_engine_args(parse_serve_flags(flags), "none", None)


def test_scheduler_flags_reach_the_engine_config():
    flags = "--max-num-seqs 8 --max-num-batched-tokens 1K --enforce-eager --no-enable-prefix-caching -tp 1"
    config = create_config(method=None, **vars(create_engine_args(parse_serve_flags(flags), "none", None)))
    assert (config.max_num_seqs, config.max_num_batched_tokens) == (8, 1024)
    assert (config.enforce_eager, config.compile, config.prefix_cache) == (True, False, False)
    with pytest.raises(ConfigError, match="exceeds max_num_batched_tokens=512"):
        create_config(max_num_seqs=513)


def test_gpu_memory_utilization_covers_the_weights_the_workspace_and_the_pool(monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * 2**30)

    def get_pool_bytes(utilization):
        return resolve_pool_sizes(create_config(gpu_memory_utilization=utilization), torch.device("cuda"), 1).num_pages

    assert [get_pool_bytes(fraction) + WORKSPACE_BYTES for fraction in (0.5, 1)] == [24 * 2**30, 60 * 2**30]
    with pytest.raises(ConfigError, match="leaves no memory for KV"):
        get_pool_bytes(0.2)
