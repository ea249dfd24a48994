"""The engine options as a user gives them, with the checks that need no model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from kvcompact.config.compaction import MAX_POSITION_SCALE
from kvcompact.errors import ConfigError, format_option
from kvcompact.settings import (
    AUTO,
    BACKEND_NAMES,
    COMPACTOR_OPTIONS,
    DEFAULT_MODEL,
    OFFLOAD_OPTIONS,
    UNTRAINED_KV_METHODS,
    Ratio,
    is_option_set,
    validate_kv_method,
)

_OPTION_RANGES = {
    "ratio": (1, 10**6),
    "window": (0, 10**9),
    "max_context": (1, 10**9),
    "squeeze": (1, MAX_POSITION_SCALE),
    "fetch_threshold": (0, 1),
    "sketch_bits": (0.125, 1),
    "span_size": (1, 10**6),
    "compaction_interval": (1, 10**6),
    "max_num_seqs": (1, 10**5),
    "max_num_batched_tokens": (1, 10**7),
}


def _list_unsupported_options(kv: str) -> tuple[str, ...]:
    return COMPACTOR_OPTIONS if kv == "offload" else OFFLOAD_OPTIONS


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """Fields have the names of the CLI's flags and of `LLM`'s parameters. `EngineConfig.from_args` resolves None."""

    model: str = DEFAULT_MODEL
    tokenizer: str | None = None
    backend: str = "native"
    backend_options: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    compile: bool | None = None

    kv: str = "none"
    compactor: str | Path | None = None
    ratio: Ratio | None = None
    window: int | None = None
    max_context: int | None = None
    squeeze: float | None = None
    span_size: int | None = None
    compaction_interval: int | None = None
    int8: bool = False
    uniform: bool = False

    fetch_threshold: float | None = None
    sketch_bits: float | None = None  # Per channel of a key.
    sparse_prefill: bool | None = None  # With None, `create_engine_config` enables it where it is faster.
    host_memory: int | None = None
    host_file: bool | None = None
    max_resident_length: int | None = None

    kv_memory: int | None = None
    prefix_cache: bool = True
    disk_cache: int | None = None
    gpu_memory_utilization: float | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    enforce_eager: bool = False
    speculation: bool | None = None
    overlap_scheduling: bool | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], **overrides: Any) -> Self:
        """Take the engine's fields from a command's parsed `options`, and ignore its other entries."""
        field_names = {arg_field.name for arg_field in fields(cls)}
        values = {name: value for name, value in options.items() if name in field_names}
        values["backend_options"] = dict(options.get("backend_option") or ())
        return cls(**values | overrides)

    @classmethod
    def from_arm_options(cls, options: Mapping[str, Any], kv: str, **overrides: Any) -> Self:
        """Like `from_options` for the arm with the method `kv`, but without the options of the command's other arms."""
        excluded_names = _list_unsupported_options(kv) + (("compactor",) if kv in UNTRAINED_KV_METHODS else ())
        arm_options = {name: value for name, value in options.items() if name not in excluded_names}
        if kv == "offload":
            arm_options["window"] = options.get("offload_window")
        return cls.from_options(arm_options, kv=kv, **overrides)

    def __post_init__(self) -> None:
        if validate_kv_method(self.kv) in UNTRAINED_KV_METHODS and self.compactor:
            raise ConfigError(
                f"{self.format_field('compactor')} holds trained weights, but {self.format_field('kv')} has none"
            )
        if self.disk_cache and not self.prefix_cache:
            raise ConfigError(
                f"{format_option('disk_cache')} needs the prefix cache, but {self.format_field('prefix_cache')}"
            )
        for name in _list_unsupported_options(self.kv):
            if is_option_set(getattr(self, name)):
                required_method = format_option("kv", "offload") if name in OFFLOAD_OPTIONS else "a compactor"
                raise ConfigError(f"{format_option(name)} needs {required_method}, not {self.format_field('kv')}")
        if self.enforce_eager and self.compile:
            raise ConfigError(f"{self.format_field('enforce_eager')} conflicts with {self.format_field('compile')}")
        self._check_ranges()
        self._check_backend()

    @property
    def is_external(self) -> bool:
        return self.backend != "native"

    @property
    def is_uniform(self) -> bool:
        """Whether every head holds the same number of slots, which vLLM and llama.cpp require."""
        return self.uniform or self.is_external

    def get_vllm_options(self) -> dict[str, Any]:
        """Return the options that are set and that vLLM has under the same name."""
        names = ("gpu_memory_utilization", "max_num_batched_tokens", "max_num_seqs", "enforce_eager")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def format_field(self, name: str) -> str:
        """Spell the option `name` with its value, for an error message."""
        return format_option(name, getattr(self, name))

    def _check_ranges(self) -> None:
        for name, (minimum, maximum) in _OPTION_RANGES.items():
            value = getattr(self, name)
            if value is None or (name, value) == ("ratio", AUTO):
                continue
            if isinstance(value, str) or not minimum <= value <= maximum:
                raise ConfigError(f"{format_option(name)} must be from {minimum} to {maximum:,}, not {value}")

    def _check_backend(self) -> None:
        if self.backend not in BACKEND_NAMES:
            raise ConfigError(f"unknown backend {self.backend!r}: choose from {', '.join(BACKEND_NAMES)}")
        if not self.is_external:
            if self.backend_options:
                raise ConfigError(
                    f"{format_option('backend_options')} needs {format_option('backend', 'vllm')} or llama.cpp"
                )
            return
        requirement = f"needs {format_option('backend', 'native')}, not {self.backend}"
        if self.kv == "offload":
            raise ConfigError(f"{self.format_field('kv')} {requirement}")
        if self.quantize:
            raise ConfigError(
                f"{self.format_field('quantize')} {requirement}: load a checkpoint that is already quantized"
            )
        if self.backend != "vllm" and (names := list(self.get_vllm_options())):
            raise ConfigError(f"{format_option(names[0])} is not supported with {self.format_field('backend')}")
        if self.compile is not None:
            raise ConfigError(f"{self.format_field('compile')} {requirement}")
        if self.speculation:
            raise ConfigError(f"{self.format_field('speculation')} {requirement}")
        if self.int8 and self.kv != "none":
            raise ConfigError(f"{self.format_field('int8')} {requirement}")
