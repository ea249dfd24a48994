"""Groups of arguments that several commands share."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable
from typing import Any

from kvcompact.cli import argument_types as types
from kvcompact.config.offload import DEFAULT_FETCH_THRESHOLD, DEFAULT_OFFLOAD_WINDOW
from kvcompact.settings import (
    ANCHOR_POSITIONS,
    BACKEND_NAMES,
    CHUNKER_NAMES,
    DEFAULT_EMBEDDER,
    DEFAULT_MODEL,
    DEFAULT_RATIO,
    KV_METHOD_NAMES,
    MEMORY_POLICY_NAMES,
    MIN_BUDGET,
    QUANTIZATION_MODES,
    parse_token_count,
)
from kvcompact.storage import expand_home

KV_HELP = f"KV compaction method: {', '.join(KV_METHOD_NAMES)} or file.py:Class"
MEMORY_HELP = f"prompt compaction policy: {', '.join(MEMORY_POLICY_NAMES)} or file.py:Class"
RATIO_HELP = "compression ratio of compacted spans, in tokens per slot, or auto"
ANCHOR_HELP = f"position of the pinned goal and rules in the prompt: {', '.join(ANCHOR_POSITIONS)}"
SERVING_RATIO_HELP = f"auto if the compactor is calibrated, else {DEFAULT_RATIO:g}"
SERVING_BUDGET_HELP = "3/4 of the model's context limit, at most 16k"
DEFAULT_WINDOW_HELP = "a quarter of the model's trained context length, at most 8k"


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=expand_home, default=DEFAULT_MODEL, metavar="M",
        help="Hugging Face model name or local directory (default: %(default)s)")  # fmt: skip
    add("--device", default="auto", choices=("auto", "cpu", "cuda"), help="default: cuda if available, else cpu")
    add("--dtype", type=types.parse_dtype, default="auto", choices=("auto", "float32", "bfloat16", "float16"),
        help="default: the checkpoint's dtype, if the hardware supports it")  # fmt: skip
    add("--quantize", choices=QUANTIZATION_MODES, help="quantize the weights with bitsandbytes while loading")


def add_positional_model(parser: ArgumentParser) -> None:
    parser.add_argument("model_argument", type=expand_home, nargs="?", metavar="MODEL", help="same as --model")


def add_output_argument(parser: ArgumentParser, default: str | None) -> None:
    help_text = "output directory (default: %(default)s)" if default else "output directory"
    parser.add_argument("--out", type=types.parse_path, default=default, metavar="DIR", help=help_text)


def add_arm_arguments(
    parser: ArgumentParser,
    default_kv: str,
    default_memory: str | None,
    default_window: int | None,
    scores_answers: bool = False,
    follows_serve: bool = False,
) -> None:
    """Add the KV and prompt compaction settings of an evaluation on a local engine.

    --kv, --ratio, --memory and --anchor take lists, and every combination is one arm.
    Without `default_memory`, the command has no prompt memory, and runs its arms on the native engine.
    With `follows_serve`, --ratio and --budget have the defaults of `serve`, and `parse_options` sets that of --kv.
    """

    def add_arm_flag(
        flag: str, parse_value: Callable[[str], Any], default: str | None, metavar: str, help_text: str
    ) -> None:
        parse_value = types.create_list_parser(parse_value)
        help_text += f"; comma-separated (default: {default or SERVING_RATIO_HELP})"
        parser.add_argument(flag, type=parse_value, default=default, metavar=metavar, help=help_text)

    if scores_answers:
        add_arm_flag("--kv", types.parse_scored_kv_method, default_kv, "METHOD", f"{KV_HELP}, or kvpress:PRESS")
        parser.add_argument("--fidelity", action=BooleanOptionalAction, default=True,
                            help="run the full cache too, and report each arm's KL from it (default: on)")  # fmt: skip
        parser.add_argument("--kvpress-python", type=types.parse_path, metavar="FILE",
                            help="interpreter that has kvpress (default: installed on first use)")  # fmt: skip
    else:
        add_arm_flag("--kv", types.parse_kv_method, default_kv, "METHOD", KV_HELP)
    if follows_serve:
        parser.set_defaults(kv=None)
    add_arm_flag("--ratio", types.parse_ratio, None if follows_serve else f"{DEFAULT_RATIO:g}", "R", RATIO_HELP)
    _add_engine_arguments(parser, default_window, "derived from the input")
    if not default_memory:
        parser.set_defaults(backend="native")
        return
    add_arm_flag("--memory", types.parse_memory_policy, default_memory, "POLICY", MEMORY_HELP)
    add_arm_flag("--anchor", types.parse_anchor_position, ANCHOR_POSITIONS[0], "POSITION", ANCHOR_HELP)
    _add_memory_settings(
        parser, SERVING_BUDGET_HELP if follows_serve else "a quarter of the context length, from 500 to 4k"
    )
    parser.add_argument("--backend", default="native", choices=BACKEND_NAMES, help="engine (default: %(default)s)")


def add_backend_arguments(parser: ArgumentParser) -> None:
    """Add the settings of one local engine or upstream server."""
    add = parser.add_argument
    add("--kv", type=types.parse_kv_method, metavar="METHOD",
        help=f"{KV_HELP} (default: none; offload for serve on a CPU; --ratio and --compactor imply still)")  # fmt: skip
    add("--ratio", type=types.parse_ratio, metavar="R",
        help=f"{RATIO_HELP} (default: {SERVING_RATIO_HELP})")  # fmt: skip
    _add_engine_arguments(parser, None, "the maximum that --squeeze allows")
    add("--backend", type=types.parse_backend, default="native", metavar="B",
        help="native (default), vllm, llama.cpp, or the URL of an OpenAI-compatible server")  # fmt: skip
    add("--backend-timeout", type=types.parse_timeout, default=600.0, metavar="SECONDS",
        help="read timeout for the server at --backend URL (default: %(default)g)")  # fmt: skip


def add_memory_arguments(parser: ArgumentParser, default_budget_help: str) -> None:
    _add_memory_settings(parser, default_budget_help)
    parser.add_argument("--anchor", type=types.parse_anchor_position, default=ANCHOR_POSITIONS[0], metavar="POSITION",
                        help=f"{ANCHOR_HELP} (default: %(default)s)")  # fmt: skip


def _add_engine_arguments(parser: ArgumentParser, default_window: int | None, default_max_context_help: str) -> None:
    add = parser.add_argument
    window_help = DEFAULT_WINDOW_HELP if default_window is None else default_window
    # `parse_options` applies this default, because it must not reach an `offload` arm.
    parser.set_defaults(default_window=default_window)
    add("--window", type=types.parse_tokens, metavar="N",
        help=f"number of most recent tokens left uncompacted (default: {window_help}; "
             f"{DEFAULT_OFFLOAD_WINDOW} for --kv offload)")  # fmt: skip
    add("--max-context", type=types.parse_tokens, metavar="N",
        help=f"maximum conversation length in tokens (default: {default_max_context_help})")  # fmt: skip
    add("--squeeze", type=float, metavar="S",
        help="minimum tokens per RoPE position in a compacted span (default: 4; 1 for --kv match)")  # fmt: skip
    add("--compaction-interval", type=types.parse_tokens, metavar="N",
        help="tokens between compactions (default: 4,096 for a long-context model, else one span)")  # fmt: skip
    add("--int8", action="store_true", help="store compacted spans, or the host copy of --kv offload, in int8")
    add("--uniform", action="store_true", help="use the same slot count in every head, and no attention bias")
    add("--compactor", type=types.parse_path, metavar="FILE", help="compactor checkpoint (default: the installed one)")
    add("--kv-memory", type=types.parse_size, metavar="SIZE",
        help="KV pool size, such as 4GiB (default: most of the free GPU memory, or 1/4 of the free RAM)")  # fmt: skip
    _add_offload_arguments(parser)
    add("--compile", action=BooleanOptionalAction,
        help="run the decoder layers under torch.compile (default: on with CUDA, off on a CPU)")  # fmt: skip
    add("--speculation", action=BooleanOptionalAction,
        help="verify several tokens per step by prompt lookup; the output is the same "
             "(default: on, except in bench and profile)")  # fmt: skip
    add("--backend-option", type=types.parse_key_value, action="append", metavar="KEY=VALUE",
        help="option passed to vLLM or llama-cpp-python; may be repeated")  # fmt: skip
    add("--tokenizer", type=expand_home, metavar="M",
        help="Hugging Face name or local directory of the tokenizer (default: --model)")  # fmt: skip


def _add_offload_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host-memory", type=types.parse_size, metavar="SIZE",
        help="host pool size for --kv offload (default: half of the free RAM with CUDA; on a CPU, a quarter of it, or "
             "with --host-file half of the free disk space and at most 64GiB; no limit in plan)")  # fmt: skip
    add("--host-file", action=BooleanOptionalAction,
        help="on a CPU, keep the host pool in a memory-mapped file (default: on, except in serve)")  # fmt: skip
    add("--fetch-threshold", type=types.create_range_parser(0, 1), metavar="W",
        help="--kv offload fetches a token if its attention weight may exceed this; 0 fetches all "
             f"(default: {DEFAULT_FETCH_THRESHOLD:.3g}, or less with under 4 query heads per KV head)")  # fmt: skip
    add("--sketch-bits", type=types.create_range_parser(0.125, 1), metavar="B",
        help="bits per key channel in the sketches of --kv offload, from 0.125 to 1 (default: 1)")  # fmt: skip
    add("--sparse-prefill", action=BooleanOptionalAction,
        help="with --kv offload, prompt tokens use retrieval too, instead of exact attention "
             "(default: on for float32 on an x86 CPU)")  # fmt: skip


def _add_memory_settings(parser: ArgumentParser, default_budget_help: str) -> None:
    add = parser.add_argument
    default_help = f"default: {default_budget_help}" if default_budget_help else "required"
    add("--budget", type=types.create_range_parser(MIN_BUDGET, types.MAX_LENGTH, parse_token_count), metavar="N",
        help=f"maximum prompt length in tokens after prompt compaction ({default_help})")  # fmt: skip
    add("--chunker", default=CHUNKER_NAMES[0], choices=CHUNKER_NAMES,
        help="method that summarizes old messages into chunks (default: %(default)s)")  # fmt: skip
    add("--embedder", type=expand_home, default=DEFAULT_EMBEDDER, metavar="M",
        help="embedding model for recall, or none (default: %(default)s)")  # fmt: skip
