"""Parse a command's options from its flags and its TOML file, and reject incompatible combinations."""

from argparse import Namespace
from collections.abc import Sequence

from kvcompact.cli.commands import build_parser
from kvcompact.cli.vllm_flags import replace_flag_underscores, resolve_served_model_names
from kvcompact.config.offload import DEFAULT_OFFLOAD_WINDOW
from kvcompact.errors import ConfigError
from kvcompact.plugins import read_plugin_source
from kvcompact.settings import (
    ANCHOR_POSITIONS,
    AUTO,
    BACKEND_NAMES,
    COMPACTOR_OPTIONS,
    DEFAULT_PROFILE_TOKENS,
    KVPRESS_PREFIX,
    MAX_DEPTHS,
    NO_RATIO_KV_METHODS,
    OFFLOAD_OPTIONS,
    SERVING_KV_METHODS,
    UNCOMPACTED_KV_METHODS,
    UNTRAINED_KV_METHODS,
    WHOLE_CONTEXT_KV_METHODS,
    is_option_set,
)

LOCAL_ENGINE_OPTIONS = (
    "ratio",
    "window",
    "max_context",
    "compactor",
    "kv_memory",
    "squeeze",
    "compaction_interval",
    "compile",
    "speculation",
    "int8",
    "uniform",
    "backend_option",
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
    *OFFLOAD_OPTIONS,
)
# In these commands --ratio has a default and applies to the compacting arms, if there are any.
ARM_COMMANDS = ("plan", "sweep", "profile", "bench", "eval")


def parse_options(arguments: Sequence[str]) -> Namespace:
    parser, command_parsers = build_parser()
    if arguments and arguments[0] == "serve":
        arguments = replace_flag_underscores(arguments)
    options = parser.parse_args(arguments)
    if getattr(options, "config", None):
        merged_options = command_parsers[options.command].parse_with_config(arguments[1:], options.config)
        options = Namespace(command=options.command, **vars(merged_options))
    if getattr(options, "served_model_name", None):
        resolve_served_model_names(options, arguments)
    if positional_model := vars(options).pop("model_argument", None):
        options.model = positional_model
    if options.command in ("plan", "profile"):
        options.has_default_kv = options.kv is None
        is_native = options.backend == "native"
        options.kv = options.kv or [method for method in SERVING_KV_METHODS if is_native or method != "offload"]
    if "kv" in options and options.kv is None:
        _resolve_kv_method(options)
    _validate_command_options(options)
    _validate_kv_options(options)
    _validate_offload_options(options)
    _validate_baseline_options(options)
    _validate_memory_options(options)
    _resolve_windows(options)
    if options.command in ("bench", "profile"):
        # Replies to generated prose repeat themselves, so speculation would overstate the decoding speed.
        options.speculation = bool(options.speculation)
    if options.command == "serve":
        # The operating system may write a mapped file to the disk, with the KV of requests that have `store: false`.
        options.host_file = bool(options.host_file)
    return options


def _resolve_kv_method(options: Namespace) -> None:
    """With `prefers_offload`, `serve` replaces `none` once it knows that the device suits `offload`."""
    options.kv = "still" if options.ratio or options.compactor else "none"
    if options.command == "serve" and options.kv == "none" and options.backend == "native":
        if any(is_option_set(getattr(options, name)) for name in OFFLOAD_OPTIONS):
            options.kv = "offload"
        elif options.kv_memory is None:  # On a CPU, a host pool would take RAM beyond that limit.
            options.prefers_offload = True


def _resolve_windows(options: Namespace) -> None:
    """Set `window` for the compacting arms, and `offload_window` if an arm is `offload`."""
    default_window = vars(options).pop("default_window", None)
    methods = _get_list_option(options, "kv")
    if "offload" in methods:
        options.offload_window = DEFAULT_OFFLOAD_WINDOW if options.window is None else options.window
        if not _has_compactor(methods):
            default_window = options.offload_window
    if "window" in options and options.window is None:
        options.window = default_window


def _validate_command_options(options: Namespace) -> None:
    if options.command == "sweep" and len(options.depths) > MAX_DEPTHS:
        raise ConfigError(f"--depths lists {len(options.depths)} positions; the maximum is {MAX_DEPTHS}")
    if options.command == "compact" and not options.budget:
        raise ConfigError("compact needs --budget N, the maximum prompt length in tokens")
    if options.command == "profile":
        if options.transcript:
            _reject_options(options, ("system_tokens",), "a generated conversation, not a transcript")
        else:
            _reject_options(options, ("record",), "a transcript")
    if options.command in ("plan", "profile") and not getattr(options, "transcript", None):
        num_tokens = options.tokens or DEFAULT_PROFILE_TOKENS
        if (options.system_tokens or 0) >= num_tokens:
            raise ConfigError(f"--system-tokens {options.system_tokens} must be below --tokens, which is {num_tokens}")
    if options.command == "plan" and options.backend != "native":
        raise ConfigError(f"plan supports --backend native only, not --backend {options.backend}")


def _validate_kv_options(options: Namespace) -> None:
    methods = _get_list_option(options, "kv")
    num_trained_methods = sum(
        method not in UNTRAINED_KV_METHODS and not method.startswith(KVPRESS_PREFIX) for method in methods
    )
    if getattr(options, "compactor", None) and num_trained_methods != 1:
        raise ConfigError(
            "--compactor holds the weights of one trained method, "
            f"but --kv {','.join(methods)} names {num_trained_methods}"
        )
    for method in methods:
        read_plugin_source(method)  # Raises if the plug-in's file is unreadable.
    if getattr(options, "backend", "native") not in BACKEND_NAMES:
        names = LOCAL_ENGINE_OPTIONS if methods == ["none"] else (*LOCAL_ENGINE_OPTIONS, "kv")
        _reject_options(options, names, "--backend native: the KV cache of an upstream server is not accessible")
    if methods == ["none"] and options.command != "train":
        _reject_options(options, ("int8", "uniform"), "a --kv method, such as still")


def _validate_offload_options(options: Namespace) -> None:
    methods = _get_list_option(options, "kv")
    if "offload" not in methods:
        _reject_options(options, OFFLOAD_OPTIONS, "--kv offload")
    elif options.command == "train":
        raise ConfigError("--kv offload needs no training: pass it to serve, eval or sweep as it is")
    elif options.backend != "native":
        raise ConfigError(f"--kv offload needs --backend native, not {options.backend}")
    elif not _has_compactor(methods):
        names = COMPACTOR_OPTIONS if options.command in ARM_COMMANDS else (*COMPACTOR_OPTIONS, "ratio")
        _reject_options(options, names, "a compactor, not --kv offload")


def _validate_baseline_options(options: Namespace) -> None:
    for method in _get_list_option(options, "kv"):
        if method in WHOLE_CONTEXT_KV_METHODS and options.command not in ("sweep", "eval"):
            raise ConfigError(f"--kv {method} compacts a whole context ahead of its questions: use it in sweep or eval")
        if method != "none" and method in NO_RATIO_KV_METHODS and options.command not in ARM_COMMANDS:
            _reject_options(options, ("ratio",), f"a compactor with a ratio, not --kv {method}")
        if method.startswith(KVPRESS_PREFIX) and (
            options.memory != ["none"] or options.backend != "native" or options.quantize or AUTO in options.ratio
        ):
            raise ConfigError(f"--kv {method} supports none of --memory, --backend, --quantize and --ratio auto")


def _has_compactor(methods: Sequence[str]) -> bool:
    return any(method not in UNCOMPACTED_KV_METHODS for method in methods)


def _validate_memory_options(options: Namespace) -> None:
    policies = _get_list_option(options, "memory")
    for policy in policies:
        read_plugin_source(policy)  # Raises if the plug-in's file is unreadable.
    if policies == ["none"]:
        requirement = "a --memory policy, such as append"
        if _get_list_option(options, "anchor") != [ANCHOR_POSITIONS[0]]:
            raise ConfigError(f"--anchor needs {requirement}")
        _reject_options(options, ("budget", "recall_tool"), requirement)


def _get_list_option(options: Namespace, name: str) -> list[str]:
    """Return the option `name` as a list. Depending on the command, it is a list, one string or absent."""
    value = getattr(options, name, [])
    return [value] if isinstance(value, str) else value


def _reject_options(options: Namespace, names: Sequence[str], requirement: str) -> None:
    """Raise `ConfigError` if any option in `names` is set."""
    for name in names:
        if is_option_set(getattr(options, name, None)):
            raise ConfigError(f"--{name.replace('_', '-')} needs {requirement}")
