"""The flags of `vllm serve` that `kvcompact serve` accepts, so that an existing command line needs few changes."""

import argparse
import re
from collections.abc import Sequence
from decimal import Decimal

from kvcompact.cli import argument_types as types
from kvcompact.errors import ConfigError
from kvcompact.settings import LOG_LEVELS
from kvcompact.storage import expand_home

_UNIT_SIZES = {
    unit: base**power for base, units in ((1000, "kmgt"), (1024, "KMGT")) for power, unit in enumerate(units, 1)
}
_PARSER_REASON = "the format is detected from the chat template"
# vLLM needs these flags for behavior that is automatic here. Each has its argparse action and the reason to print.
_IGNORED_FLAGS = {
    "--enable-auto-tool-choice": ("store_true", "tool calls are always enabled"),
    "--tool-call-parser": ("store", _PARSER_REASON),
    "--reasoning-parser": ("store", _PARSER_REASON),
    "--trust-remote-code": ("store_true", "a checkpoint's code is never run"),
    "--disable-log-stats": ("store_true", "statistics are reported only by /metrics"),
}


def add_vllm_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parse_count = types.create_argument_type(_parse_quantity)
    add("--gpu-memory-utilization", type=types.create_range_parser(0.01, 1), metavar="F",
        help="fraction of the GPU's memory for the weights and the KV pool; --kv-memory overrides it")  # fmt: skip
    add("--max-num-seqs", type=parse_count, metavar="N",
        help="maximum sequences in a batch (default: 256 with CUDA, 64 on a CPU)")  # fmt: skip
    add("--max-num-batched-tokens", type=parse_count, metavar="N",
        help="maximum tokens in a step (default: 8192 with CUDA, 512 on a CPU)")  # fmt: skip
    add("--enforce-eager", action="store_true", help="use neither torch.compile nor CUDA graphs")
    add("--enable-prefix-caching", dest="prefix_cache", action=argparse.BooleanOptionalAction, default=True,
        help="reuse the KV of earlier requests, in memory and on disk (default: on)")  # fmt: skip
    add("--max-model-len", dest="max_context", type=types.create_argument_type(_parse_max_model_len), metavar="N",
        help="same as --max-context, but 32K is 32,768")  # fmt: skip
    add("--kv-cache-memory-bytes", dest="kv_memory", type=types.create_argument_type(_parse_quantity), metavar="SIZE",
        help="same as --kv-memory")  # fmt: skip
    add("--quantization", "-q", dest="quantize", type=_parse_quantization, metavar="bitsandbytes",
        help="same as --quantize 4bit")  # fmt: skip
    add("--uvicorn-log-level", dest="log_level", choices=LOG_LEVELS, help="same as --log-level")
    add("--disable-uvicorn-access-log", action="store_true", help="log no line for a request")
    add("--tensor-parallel-size", "-tp", type=_parse_parallel_size, help=argparse.SUPPRESS)
    for flag, (action, _) in _IGNORED_FLAGS.items():
        add(flag, action=action, help=argparse.SUPPRESS)


def replace_flag_underscores(arguments: Sequence[str]) -> list[str]:
    return [re.sub(r"^--[\w-]+", lambda match: match[0].replace("_", "-"), argument) for argument in arguments]


def resolve_served_model_names(options: argparse.Namespace, arguments: Sequence[str]) -> None:
    """Flatten the values of --served-model-name. If `arguments` name no other model, the last of several is MODEL."""
    values = options.served_model_name
    has_model = options.model_argument or any(argument.partition("=")[0] == "--model" for argument in arguments)
    if len(values) > 1 and not has_model:
        options.model_argument = expand_home(values.pop())
    options.served_model_name = types.create_list_parser(str)(",".join(values))


def list_ignored_flags(options: argparse.Namespace) -> list[str]:
    """Return a notice for each flag in `options` that has no effect."""
    return [
        f"{flag} has no effect: {reason}"
        for flag, (_, reason) in _IGNORED_FLAGS.items()
        if getattr(options, flag.removeprefix("--").replace("-", "_"))
    ]


def _parse_quantity(text: str) -> int:
    """As in vLLM, a lowercase suffix is a power of 1,000, and an uppercase suffix a power of 1,024."""
    if match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)([kmgtKMGT]?)", text):
        return int(Decimal(match[1]) * _UNIT_SIZES.get(match[2], 1))
    raise ConfigError(f"{text!r} is not a number such as 4096, 4k (4,000) or 4K (4,096)")


def _parse_max_model_len(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else _parse_quantity(text)


def _parse_quantization(text: str) -> str:
    if text != "bitsandbytes":
        raise argparse.ArgumentTypeError(f"{text!r} is not supported: use --quantize, or --backend vllm")
    return "4bit"


def _parse_parallel_size(text: str) -> int:
    if text != "1":
        raise argparse.ArgumentTypeError(f"must be 1, not {text!r}: a server uses one GPU")
    return 1
