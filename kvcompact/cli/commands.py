"""The commands and their arguments. This module does not import torch."""

from argparse import SUPPRESS
from typing import Any

from kvcompact.cli import argument_groups as groups
from kvcompact.cli import argument_types as types
from kvcompact.cli.argument_parser import CommandParser
from kvcompact.cli.argument_types import create_list_parser, create_range_parser, parse_path
from kvcompact.cli.vllm_flags import add_vllm_arguments
from kvcompact.settings import (
    BENCH_DEFAULTS,
    BENCH_MAX_ROUNDS,
    BENCH_WORKLOAD_KINDS,
    BENCH_WORKLOAD_SECONDS,
    DEFAULT_CLIENT_TIMEOUT,
    DEFAULT_MAX_REQUESTS,
    DEFAULT_PROFILE_TOKENS,
    DEFAULT_TASKS,
    LOCOMO_BUDGET_FRACTION,
    LOG_LEVELS,
    MAX_DEPTHS,
    SERVING_KV_METHODS,
    TASK_NAMES,
    get_version,
)

MAX_SAMPLES = 10_000
TRANSCRIPT_HELP = "JSON or JSON Lines file of chat messages, a dataset of conversations, or an agent's session log"
STORE_HELP = (
    "conversation log: a SQLite file or a postgresql:// URL "
    "(default: $KVCOMPACT_STORE, or else conversations.sqlite3 in the data directory)"
)


def build_parser() -> tuple[CommandParser, dict[str, CommandParser]]:
    """Return the top-level parser, and each command's parser by name."""
    parser = CommandParser(
        prog="kvcompact", description="Prompt and KV-cache compaction for long LLM conversations.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"kvcompact {get_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    _add_serve_command(subparsers)
    _add_plan_command(subparsers)
    _add_sweep_command(subparsers)
    _add_profile_command(subparsers)
    _add_bench_command(subparsers)
    _add_eval_command(subparsers)
    _add_report_command(subparsers)
    _add_train_command(subparsers)
    _add_compact_command(subparsers)
    _add_session_command(subparsers)
    _add_locomo_command(subparsers)
    return parser, subparsers.choices


def _add_model_command(subparsers: Any, name: str, summary: str, example: str) -> CommandParser:
    """Add a command that takes the model arguments and --config."""
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: CommandParser = subparsers.add_parser(
        name, help=summary, description=description, epilog=f"Example: {example}", allow_abbrev=False
    )
    groups.add_model_arguments(parser)
    parser.add_argument("--config", type=parse_path, metavar="FILE", help="TOML file of options; flags override it")
    return parser


def _add_record_argument(parser: CommandParser) -> None:
    parser.add_argument("--record", type=create_range_parser(1, 10**9, int), metavar="N",
                        help="conversation to read from a file that has several (default: 1)")  # fmt: skip


def _add_serving_arm_arguments(parser: CommandParser) -> None:
    default_kv = ",".join(SERVING_KV_METHODS)
    groups.add_arm_arguments(parser, default_kv, "none,append", default_window=None, follows_serve=True)


def _add_serve_command(subparsers: Any) -> None:
    parser = _add_model_command(subparsers, "serve", "serve a model over the OpenAI and Anthropic HTTP APIs",
                                "kvcompact serve HuggingFaceTB/SmolLM2-135M-Instruct")  # fmt: skip
    add = parser.add_argument
    groups.add_positional_model(parser)
    groups.add_backend_arguments(parser)
    add("--memory", type=types.parse_memory_policy, default="none", metavar="POLICY",
        help=f"{groups.MEMORY_HELP} (default: %(default)s)")  # fmt: skip
    groups.add_memory_arguments(parser, groups.SERVING_BUDGET_HELP)
    add("--recall-tool", action="store_true", help="give the model a tool that retrieves earlier messages")
    add("--store", metavar="URL", help=STORE_HELP)
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=create_range_parser(0, 65535, int), default=8000,
        help="port to listen on; 0 selects a free port (default: %(default)s)")  # fmt: skip
    add("--api-key", metavar="K", help="key required on every route except /health (default: $KVCOMPACT_API_KEY)")
    add("--allowed-hosts", type=create_list_parser(str), default=(), metavar="NAME,NAME",
        help="additional Host header values to accept when no API key is set")  # fmt: skip
    add("--allowed-origins", type=types.parse_origins, default=(), metavar="ORIGIN,ORIGIN",
        help="web pages that may call the server (CORS), besides those on localhost; * allows all")  # fmt: skip
    add("--served-model-name", nargs="+", metavar="NAME",
        help="model names that requests may use, separated by commas or spaces (default: MODEL)")  # fmt: skip
    add("--max-requests", type=create_range_parser(1, 10**6, int), default=DEFAULT_MAX_REQUESTS, metavar="N",
        help="maximum running and queued requests; further ones get HTTP 429 (default: %(default)s)")  # fmt: skip
    add("--client-timeout", type=types.parse_timeout, default=DEFAULT_CLIENT_TIMEOUT, metavar="SECONDS",
        help="timeout for a client to send its body or to read more of a response (default: %(default)g)")  # fmt: skip
    add("--disk-cache-size", type=types.parse_size, default="20GiB", metavar="SIZE",
        help="maximum size of the KV disk cache (default: %(default)s)")  # fmt: skip
    add("--no-disk-cache", action="store_true", help="disable the KV disk cache")
    add("--log-level", type=str.lower, default="info", choices=LOG_LEVELS,
        help="info logs one line per request, without its content (default: %(default)s)")  # fmt: skip
    add_vllm_arguments(parser)


def _add_plan_command(subparsers: Any) -> None:
    parser = _add_model_command(
        subparsers, "plan", "estimate from a model's config how many conversations fit on a GPU",
        "kvcompact plan Qwen/Qwen3-8B --gpu-memory 24GiB --tokens 100k --quantize 4bit")  # fmt: skip
    add = parser.add_argument
    groups.add_output_argument(parser, None)
    groups.add_positional_model(parser)
    add("--gpu-memory", type=types.parse_size, default="24GiB", metavar="SIZE",
        help="total memory of the GPU (default: %(default)s)")  # fmt: skip
    add("--tokens", type=types.parse_length, default="100k", metavar="N",
        help="tokens per conversation (default: %(default)s)")  # fmt: skip
    add("--system-tokens", type=types.parse_tokens, default=32, metavar="N",
        help="part of --tokens in the system prompt and tools; an agent has 12k (default: %(default)s)")  # fmt: skip
    add("--sweep", type=parse_path, nargs="+", action="extend", metavar="DIR",
        help="output directories of sweeps; their accuracy is shown for arms with matching settings")  # fmt: skip
    _add_serving_arm_arguments(parser)


def _add_sweep_command(subparsers: Any) -> None:
    parser = _add_model_command(
        subparsers, "sweep", "measure needle retrieval by context length and depth, with and without compaction",
        "kvcompact sweep --lengths 2k,8k --kv none,still --memory none,append")  # fmt: skip
    add = parser.add_argument
    groups.add_output_argument(parser, "results/sweep")
    groups.add_arm_arguments(parser, "none,still", "none", default_window=0, scores_answers=True)
    add("--lengths", type=create_list_parser(types.parse_length, sort=True), default="2k,4k", metavar="N,N",
        help="context lengths in tokens; 8k is 8,000 (default: %(default)s)")  # fmt: skip
    parse_depths = create_list_parser(create_range_parser(0, 100, suffix="%"), sort=True)
    add("--depths", type=parse_depths, default="0,25,50,75,100", metavar="D,D",
        help=f"needle positions in percent of the context, at most {MAX_DEPTHS} (default: %(default)s)")  # fmt: skip
    add("--task", type=types.parse_tasks, default=",".join(DEFAULT_TASKS), metavar="T",
        help=f"{', '.join(TASK_NAMES)}, or all of these; turns; copy; ruler, or one of RULER's 13 tasks by name. "
             "Samples cycle through a list (default: %(default)s)")  # fmt: skip
    add("--samples", type=create_range_parser(1, MAX_SAMPLES, int), metavar="N",
        help="contexts per length, each with one needle per depth (default: one per task, at least 3)")  # fmt: skip
    add("--samples-per-task", type=create_range_parser(1, MAX_SAMPLES, int), metavar="N",
        help="contexts per length and task, unless --samples is set")  # fmt: skip
    add("--seed", type=int, default=0, metavar="S", help="random seed (default: %(default)s)")
    add("--haystack", type=parse_path, metavar="FILE", help="text to insert needles into (default: generated prose)")
    add("--data", type=parse_path, nargs="+", action="extend", metavar="FILE",
        help="files of Lost in the Middle for kv and multidoc (default: generated data), of SQuAD for qa_1, "
             "and of HotpotQA for qa_2")  # fmt: skip


def _add_profile_command(subparsers: Any) -> None:
    parser = _add_model_command(
        subparsers, "profile", "replay a long conversation, and measure memory and speed at each turn",
        "kvcompact profile --tokens 64k --kv none,still --memory none,append")  # fmt: skip
    add = parser.add_argument
    groups.add_output_argument(parser, "results/profile")
    add("transcript", nargs="?", type=parse_path, metavar="TRANSCRIPT",
        help=f"{TRANSCRIPT_HELP} (default: a generated conversation)")  # fmt: skip
    _add_record_argument(parser)
    _add_serving_arm_arguments(parser)
    add("--tokens", type=types.parse_length, metavar="N",
        help=f"tokens to replay (default: the entire transcript, or {DEFAULT_PROFILE_TOKENS} generated)")  # fmt: skip
    add("--system-tokens", type=types.parse_tokens, metavar="N",
        help="part of --tokens in a generated system prompt, about 12k for a coding agent (default: none)")  # fmt: skip
    add("--seed", type=int, default=0, metavar="S", help="seed of the generated conversation (default: %(default)s)")
    add("--reply-tokens", type=create_range_parser(2, 10**4, int), default=8, metavar="N",
        help="tokens decoded per turn (default: %(default)s)")  # fmt: skip
    add("--gpu-memory", type=types.parse_size, default="24GiB", metavar="SIZE",
        help="GPU memory assumed when estimating how many conversations fit (default: %(default)s)")  # fmt: skip


def _add_bench_command(subparsers: Any) -> None:
    parser = _add_model_command(
        subparsers, "bench", "measure latency, throughput and memory against the full cache, and vLLM if installed",
        "kvcompact bench Qwen/Qwen3-4B --lengths 8k,32k --kv offload,still")  # fmt: skip
    add = parser.add_argument

    def describe_default(name: str) -> str:
        return (
            f"(default: {getattr(BENCH_DEFAULTS['cuda'], name)} with CUDA, else {getattr(BENCH_DEFAULTS['cpu'], name)})"
        )

    groups.add_output_argument(parser, "results/bench")
    groups.add_positional_model(parser)
    add("--workload", type=create_list_parser(types.create_choice_parser("workload", BENCH_WORKLOAD_KINDS)),
        default=",".join(BENCH_WORKLOAD_KINDS), metavar="W,W", help="default: %(default)s")  # fmt: skip
    add("--lengths", type=create_list_parser(types.parse_length, sort=True), metavar="N,N",
        help=f"context lengths of single and batch, in tokens {describe_default('lengths')}")  # fmt: skip
    add("--concurrency", type=create_range_parser(1, 4096, int), metavar="N",
        help="number of requests in a batch, and of agents (default: depends on the device and length)")  # fmt: skip
    add("--output-tokens", type=create_range_parser(2, 10**4, int), metavar="N",
        help=f"tokens generated per request {describe_default('output_tokens')}")  # fmt: skip
    add("--turns", type=create_range_parser(1, 10**4, int), metavar="N",
        help=f"turns per agent {describe_default('turns')}")  # fmt: skip
    add("--system-tokens", type=types.parse_length, metavar="N",
        help=f"length of the agents' shared system prompt {describe_default('system_tokens')}")  # fmt: skip
    add("--turn-tokens", type=types.parse_length, metavar="N",
        help=f"mean length of an agent's tool result {describe_default('turn_tokens')}")  # fmt: skip
    add("--rounds", type=create_range_parser(1, MAX_SAMPLES, int), metavar="N",
        help=f"timed rounds per workload (default: {BENCH_MAX_ROUNDS}, or fewer once they have taken "
             f"{BENCH_WORKLOAD_SECONDS} s)")  # fmt: skip
    add("--seed", type=int, default=0, metavar="S", help="seed of the prompts (default: %(default)s)")
    add("--no-vllm", action="store_true", help="do not time vLLM")
    groups.add_arm_arguments(parser, "offload", None, default_window=None)


def _add_eval_command(subparsers: Any) -> None:
    parser = _add_model_command(subparsers, "eval", "score question answering on the contexts in a JSON Lines file",
                                "kvcompact eval questions.jsonl --kv none,still,snapkv --ratio 8,16")  # fmt: skip
    add = parser.add_argument
    groups.add_output_argument(parser, "results/eval")
    add("file", type=parse_path, metavar="FILE", help="JSON Lines with context, question and answer, or RULER's")
    groups.add_arm_arguments(parser, "still", "none", default_window=0, scores_answers=True)
    add("--metric", choices=("any", "all", "f1"),
        help="any: the output contains an answer; all: fraction of answers in it; f1: word F1 "
             "(default: RULER's scoring for its tasks, else any)")  # fmt: skip


def _add_report_command(subparsers: Any) -> None:
    summary = "compare finished sweep, profile, bench, eval and locomo runs in one HTML report"
    parser = subparsers.add_parser("report", help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("runs", type=parse_path, nargs="+", metavar="DIR", help="output directory of a run")
    groups.add_output_argument(parser, "results/report")


def _add_train_command(subparsers: Any) -> None:
    parser = _add_model_command(subparsers, "train", "train and install a compactor for a model",
                                "kvcompact train Qwen/Qwen3-4B --data books/*.txt --minutes 60")  # fmt: skip
    add = parser.add_argument
    groups.add_output_argument(parser, None)
    groups.add_positional_model(parser)
    add("--data", type=parse_path, nargs="+", action="extend", metavar="FILE",
        help="text files, and .jsonl files in eval's format (default: text generated by the model)")  # fmt: skip
    add("--kv", type=types.parse_kv_method, default="still", metavar="METHOD",
        help="method to train: still (default), latent or file.py:Class")  # fmt: skip
    add("--compactor", type=parse_path, metavar="FILE", help="checkpoint to initialize from (default: none)")
    add("--uniform", action="store_true", help="train only the uniform mode of --compactor or the installed compactor")
    # --minutes and --steps share one destination, so that either flag overrides the other's key in a config file.
    parse_minutes = create_range_parser(0.001, 10**6)
    parse_steps = create_range_parser(1, 10**9, int)
    add("--minutes", dest="limit", type=lambda text: {"minutes": parse_minutes(text)}, default={"minutes": 30},
        metavar="N", help="training time in minutes (default: 30)")  # fmt: skip
    add("--steps", dest="limit", type=lambda text: {"steps": parse_steps(text)}, metavar="N",
        help="number of training steps, instead of --minutes")  # fmt: skip
    add("--seed", type=create_range_parser(0, 2**63 - 1, int), default=0, metavar="S",
        help="random seed (default: %(default)s)")  # fmt: skip


def _add_compact_command(subparsers: Any) -> None:
    parser = _add_model_command(subparsers, "compact", "print the prompt that a memory policy builds from a transcript",
                                "kvcompact compact chat.json --budget 4k")  # fmt: skip
    add = parser.add_argument
    add("file", type=parse_path, metavar="TRANSCRIPT", help=TRANSCRIPT_HELP)
    _add_record_argument(parser)
    add("--memory", type=types.parse_memory_policy, default="append", metavar="POLICY",
        help=f"{groups.MEMORY_HELP} (default: %(default)s)")  # fmt: skip
    groups.add_memory_arguments(parser, default_budget_help="")
    groups.add_backend_arguments(parser)


def _add_session_command(subparsers: Any) -> None:
    summary = "list, show, export, copy or delete stored conversations"
    parser = subparsers.add_parser("session", help=summary, description=summary)
    actions = parser.add_subparsers(dest="action", required=True)
    add_action = actions.add_parser
    add_action("list", help="list every branch of every conversation, most recent first")

    add = add_action("show", help="show a session's anchor, chunks, latest messages and token savings").add_argument
    add("id", metavar="ID", help="session id or its prefix, or the id of a compaction item or a response")

    add = add_action("export", help="print all messages as JSON Lines, or a summary as Markdown").add_argument
    add("id", metavar="ID", help="session id or its prefix")
    add("--format", default="jsonl", choices=("jsonl", "markdown"), help="default: %(default)s")

    add = add_action("delete", help="delete a session's messages, embeddings and saved KV").add_argument
    add("ids", nargs="*", metavar="ID", help="session id, or an id that the server returned")
    add("--all", action="store_true", help="delete every session and the entire disk cache")

    add = add_action("copy", help="copy every conversation of another log to the log at --store").add_argument
    add("source", nargs="?", metavar="SOURCE", help="log to read (default: the SQLite file in the data directory)")

    parser.add_argument("--store", metavar="URL", help=STORE_HELP)
    for action_parser in actions.choices.values():
        action_parser.add_argument("--store", default=SUPPRESS, metavar="URL", help=STORE_HELP)


def _add_locomo_command(subparsers: Any) -> None:
    parser = _add_model_command(subparsers, "locomo", "score memory policies on the LoCoMo benchmark",
                                "kvcompact locomo locomo10.json --first-tokens 6500 --memory append,rag")  # fmt: skip
    add = parser.add_argument
    groups.add_output_argument(parser, "results/locomo")
    add("file", type=parse_path, metavar="FILE", help="conversations in LoCoMo's published JSON format")
    add("--memory", type=create_list_parser(types.parse_memory_policy), default="append", metavar="POLICY",
        help=f"{groups.MEMORY_HELP}; comma-separated (default: %(default)s)")  # fmt: skip
    groups.add_memory_arguments(parser, "set by --budget-fraction")
    add("--budget-fraction", type=create_range_parser(0.001, 1), default=LOCOMO_BUDGET_FRACTION, metavar="F",
        help="without --budget, the budget as a fraction of each conversation (default: %(default)s)")  # fmt: skip
    add("--first-tokens", type=types.parse_length, metavar="N", help="use only the first N tokens of each conversation")
    add("--evidence-only", action="store_true", help="generate no answers; check that prompts contain the evidence")
    add("--judge", type=types.parse_url, metavar="URL", help="OpenAI-compatible server that grades the answers")
    groups.add_backend_arguments(parser)
