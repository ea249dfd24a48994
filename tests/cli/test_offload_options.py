"""The options of `--kv offload`, in the CLI, in TOML files and in `LLM`."""

import pytest

from kvcompact import LLM
from kvcompact.cli.model_loading import create_engine_args
from kvcompact.cli.options import parse_options
from kvcompact.errors import ConfigError


def create_arm_args(command_line, kv):
    return create_engine_args(parse_options(command_line.split()), kv, None)


def test_each_arm_gets_only_the_options_of_its_method(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text('host_memory = "1GiB"\nfetch_threshold = 0\nsketch_bits = 0.5\nsparse_prefill = true\nsqueeze = 2')
    offload, still = (create_arm_args(f"sweep --kv offload,still --config {path}", kv) for kv in ("offload", "still"))
    assert (offload.host_memory, offload.fetch_threshold, offload.sketch_bits) == (2**30, 0, 0.5)
    assert (offload.sparse_prefill, offload.squeeze) == (True, None)
    assert (still.host_memory, still.sparse_prefill, still.squeeze) == (None, None, 2)


@pytest.mark.parametrize(
    ("flags", "expected_windows"), [("", [128, 0]), ("--window 0", [0, 0]), ("--window 9", [9, 9])]
)
def test_default_window_of_a_command_does_not_apply_to_offload(flags, expected_windows):
    command_line = f"sweep --kv offload,still {flags}"
    assert [create_arm_args(command_line, kv).window for kv in ("offload", "still")] == expected_windows


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("sweep --host-memory 1GiB", "--host-memory needs --kv offload"),
        ("serve --kv none --fetch-threshold 0", "--fetch-threshold needs --kv offload"),
        ("eval rows.jsonl --sketch-bits 0.5", "--sketch-bits needs --kv offload"),
        ("locomo data.json --sparse-prefill", "--sparse-prefill needs --kv offload"),
        ("serve --kv offload --ratio 8", "--ratio needs a compactor"),
        ("serve --kv offload --compactor file", "--compactor holds"),
        ("profile --kv none,offload --squeeze 2", "--squeeze needs a compactor"),
        ("plan --kv offload --uniform", "--uniform needs a compactor"),
        ("eval rows.jsonl --kv offload --compaction-interval 512", "--compaction-interval needs a compactor"),
        ("sweep --kv none,offload --backend vllm", "--kv offload needs --backend native"),
        ("serve --kv offload --fetch-threshold nan", "--fetch-threshold"),
        ("serve --kv offload --sketch-bits 2", "--sketch-bits"),
        ("train --kv offload", "--kv offload needs no training"),
    ],
)
def test_ignored_or_invalid_flags_are_rejected(command_line, message):
    with pytest.raises(ConfigError, match=message):
        parse_options(command_line.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_memory": "1GiB"}, "host_memory needs kv='offload', not kv='none'"),
        ({"kv": "still", "fetch_threshold": 0}, "fetch_threshold needs kv='offload'"),
        ({"sketch_bits": 1}, "sketch_bits needs kv='offload'"),
        ({"sparse_prefill": True}, "sparse_prefill needs kv='offload'"),
        ({"kv": "offload", "ratio": 16}, "ratio needs a compactor with a ratio, not kv='offload'"),
        ({"kv": "offload", "squeeze": 2}, "squeeze needs a compactor"),
        ({"kv": "offload", "uniform": True}, "uniform needs a compactor"),
        ({"kv": "offload", "compaction_interval": 512}, "compaction_interval needs a compactor"),
    ],
)
def test_ignored_parameters_are_rejected_by_llm(model_directory, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(model_directory, **options)
