"""Resolves `EngineArgs` against a model and a compaction method."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from kvcompact.config.args import EngineArgs
from kvcompact.config.compaction import CompactionConfig, ScheduleKind, get_default_span_size
from kvcompact.config.model import ModelConfig
from kvcompact.config.offload import (
    DEFAULT_FETCH_THRESHOLD,
    DEFAULT_OFFLOAD_WINDOW,
    MAX_RESIDENT_LENGTH,
    THRESHOLD_GROUP_SIZE,
    OffloadConfig,
)
from kvcompact.errors import CompactorError, ConfigError, format_option
from kvcompact.settings import AUTO, DEFAULT_POSITION_SCALE, DEFAULT_RATIO, KV_METHOD_PRESETS, Ratio

# On CUDA, one compaction interval of a long prompt fits in a step beside the tokens of other requests.
MAX_NUM_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}
MAX_NUM_SEQS = {"cpu": 64, "cuda": 256}
DEFAULT_UNIFORM_RATIO = 8.0
MAX_DEFAULT_WINDOW = 8000
# This interval lets a prefill step saturate a GPU. It is the default only if it takes at most MAX_INTERVAL_FRACTION
# of the positions outside the raw window.
DEFAULT_INTERVAL = 4096
MAX_INTERVAL_FRACTION = 1 / 4

CompactedFormat = Literal["none", "plain", "int8"]
"""How a page pool stores compacted spans: not at all, in the model's dtype with a bias per slot, or quantized."""


@dataclass(frozen=True, kw_only=True)
class MethodTraits:
    """The attributes of a `Compactor` that the configuration depends on."""

    drops_old_spans: bool = False
    needs_reference_queries: bool = False
    supports_uniform: bool = False
    supports_auto_ratio: bool = False
    is_calibrated: bool = False
    position_scale: float = DEFAULT_POSITION_SCALE
    minimize_position_scale: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The validated settings of one engine. `kvcompact plan` builds the same object from a model's config alone."""

    model: ModelConfig
    compaction: CompactionConfig
    offload: OffloadConfig | None
    has_fetch_cache: bool  # Whether the device caches recently fetched offloaded tokens. It changes no result.
    kv: str
    host_memory: int | None  # With None, the engine sizes the host pool from the free space.
    has_host_file: bool  # Whether the host pool is a memory-mapped file, or RAM.
    kv_memory: int | None  # With None, the engine sizes the pool from the device's free memory.
    prefix_cache: bool
    compile: bool | None  # With None, the model compiles on CUDA only.
    max_num_batched_tokens: int
    max_num_seqs: int
    enforce_eager: bool = False  # No CUDA graph is captured.
    gpu_memory_utilization: float | None = None  # Without `kv_memory`, the fraction of a GPU's memory to use.
    speculation: bool
    overlap_scheduling: bool  # Whether a step is queued before the host reads the tokens of the previous one.

    @classmethod
    def from_args(cls, args: EngineArgs, model: ModelConfig, method: MethodTraits | None, device_type: str) -> Self:
        """`method` is None for an uncompacted cache. Raises `ConfigError` if it does not support `args`."""
        args = replace(args, **KV_METHOD_PRESETS.get(args.kv, {}))
        ratio = _resolve_ratio(args, method)
        if method:
            _check_method(args, method, ratio)
        if args.host_file and device_type != "cpu":
            raise ConfigError(f"{args.format_field('host_file')} needs a CPU, because a GPU reads pinned RAM only")
        max_num_batched_tokens = args.max_num_batched_tokens or MAX_NUM_BATCHED_TOKENS[device_type]
        if (args.max_num_seqs or 0) > max_num_batched_tokens:
            batch_option = format_option("max_num_batched_tokens", max_num_batched_tokens)
            raise ConfigError(f"{args.format_field('max_num_seqs')} exceeds {batch_option}: raise the latter")
        return cls(
            model=model,
            compaction=_resolve_compaction(args, model.max_position_embeddings, method, ratio),
            offload=_resolve_offload(args, model) if args.kv == "offload" else None,
            has_fetch_cache=args.kv == "offload" and device_type == "cuda",
            kv=args.kv,
            host_memory=args.host_memory,
            has_host_file=args.kv == "offload" and device_type == "cpu" and args.host_file is not False,
            kv_memory=args.kv_memory,
            prefix_cache=args.prefix_cache,
            compile=False if args.enforce_eager else args.compile,
            enforce_eager=args.enforce_eager,
            gpu_memory_utilization=args.gpu_memory_utilization,
            max_num_batched_tokens=max_num_batched_tokens,
            max_num_seqs=args.max_num_seqs or MAX_NUM_SEQS[device_type],
            # A recurrent state cannot be rolled back after a rejected draft token.
            speculation=args.speculation is not False and not (model.recurrent_layers or args.is_external),
            overlap_scheduling=device_type == "cuda" if args.overlap_scheduling is None else args.overlap_scheduling,
        )

    @property
    def compacted_format(self) -> CompactedFormat:
        if self.compaction.schedule_kind != "spans":
            return "none"
        return "int8" if self.compaction.int8 else "plain"

    @property
    def slots_per_cell(self) -> int:
        """The number of compacted slots that fit in the bytes of one raw slot."""
        return self.model.itemsize if self.compacted_format == "int8" else 1


def resolve_raw_window_size(window: int | None, max_position_embeddings: int) -> int:
    return min(max_position_embeddings // 4, MAX_DEFAULT_WINDOW) if window is None else window


def _resolve_offload(args: EngineArgs, model: ModelConfig) -> OffloadConfig | None:
    """Return None for a model with no global attention layer, whose KV does not grow with the context."""
    if not model.num_global_heads:
        return None
    if model.head_dim < 8:
        raise ConfigError(f"{args.format_field('kv')} needs head_dim of at least 8, not {model.head_dim}")
    group_size = model.num_query_heads // model.num_kv_heads
    default_threshold = DEFAULT_FETCH_THRESHOLD * min(1, group_size / THRESHOLD_GROUP_SIZE)
    return OffloadConfig(
        raw_window_size=DEFAULT_OFFLOAD_WINDOW if args.window is None else args.window,
        max_resident_length=args.max_resident_length or MAX_RESIDENT_LENGTH,
        fetch_threshold=default_threshold if args.fetch_threshold is None else args.fetch_threshold,
        code_bits=max(1, int(model.head_dim * (args.sketch_bits or 1)) // 8) * 8,
        int8=args.int8,
        sparse_prefill=bool(args.sparse_prefill),
    )


def _resolve_ratio(args: EngineArgs, method: MethodTraits | None) -> Ratio:
    if args.ratio is not None:
        return args.ratio
    if args.is_uniform:
        return DEFAULT_UNIFORM_RATIO
    return AUTO if method and method.is_calibrated else DEFAULT_RATIO


def _check_method(args: EngineArgs, method: MethodTraits, ratio: Ratio) -> None:
    kv_option = args.format_field("kv")
    auto_option = format_option("ratio", AUTO)
    if args.is_uniform:
        cause = args.format_field("backend" if args.is_external else "uniform")
        if ratio == AUTO:
            raise ConfigError(f"{cause} uses a uniform cache, which takes a numeric {format_option('ratio')}, not auto")
        if not (method.supports_uniform or method.drops_old_spans):
            raise ConfigError(
                f"{kv_option} has no uniform mode, which {cause} needs: use {format_option('kv', 'still')}"
            )
    if args.is_external and method.needs_reference_queries:
        raise ConfigError(f"{kv_option} uses reference queries, so it needs {format_option('backend', 'native')}")
    if ratio == AUTO and not method.supports_auto_ratio:
        raise ConfigError(f"{kv_option} does not support {auto_option}: set {format_option('ratio')} to a number")
    if ratio == AUTO and not method.is_calibrated:
        raise CompactorError(f"the compactor of {kv_option} is not calibrated for {auto_option}: train it for longer")


def _resolve_compaction(
    args: EngineArgs, max_position_embeddings: int, method: MethodTraits | None, ratio: Ratio
) -> CompactionConfig:
    schedule_kind: ScheduleKind = "none"
    position_scale = args.squeeze
    if method:
        schedule_kind = "sliding_window" if method.drops_old_spans else "spans"
        if position_scale is None and method.position_scale != DEFAULT_POSITION_SCALE:
            position_scale = method.position_scale
    raw_window_size = resolve_raw_window_size(args.window, max_position_embeddings)
    span_size = args.span_size or get_default_span_size(max_position_embeddings)
    fits_default_interval = (max_position_embeddings - raw_window_size) * MAX_INTERVAL_FRACTION >= DEFAULT_INTERVAL
    interval = args.compaction_interval or (DEFAULT_INTERVAL if fits_default_interval else span_size)
    return CompactionConfig(
        schedule_kind=schedule_kind,
        max_position_embeddings=max_position_embeddings,
        ratio=ratio,
        raw_window_size=raw_window_size,
        span_size=span_size,
        interval=math.ceil(interval / span_size) * span_size,
        max_context=args.max_context,
        position_scale=position_scale,
        minimize_position_scale=bool(method and method.minimize_position_scale and ratio == AUTO),
        int8=args.int8,
        uniform=args.is_uniform,
    )
