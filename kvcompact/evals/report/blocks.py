"""The tables and figures that make up a report, and the number formats of table cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvcompact.config.offload import MAX_RESIDENT_LENGTH
from kvcompact.evals.results import Results
from kvcompact.evals.scoring import MIN_DIFFERING_CONTEXTS
from kvcompact.evals.summary import FULL_CACHE_FAILURE_THRESHOLD
from kvcompact.settings import format_bytes

FULL_CACHE_FAILURE_MARK = "†"
FULL_CACHE_FAILURE_NOTE = (
    f"{FULL_CACHE_FAILURE_MARK} The full cache scores below {FULL_CACHE_FAILURE_THRESHOLD:.0%} on these items."
)

OFFLOAD_NOTE = (
    "KV sizes and ratios count device memory. Offloading keeps all KV in host memory too, so it saves no total memory. "
    f"A request of at most {MAX_RESIDENT_LENGTH:,} tokens stays on the device whole, and does not test retrieval."
)

FIDELITY_COLUMNS = ["KL", "Greedy agreement"]
STATISTICS_CAPTION = (
    "KL is the mean divergence from the full cache in nats per token, and greedy agreement is the share of equal most "
    "likely tokens, both along the full cache's own output. Differences are paired, in percentage points. Intervals "
    "count contexts, not questions. A difference is within noise if its interval includes 0, or if fewer than "
    f"{MIN_DIFFERING_CONTEXTS} contexts differ."
)

# A `str.format` template or a function.
ValueFormat = str | Callable[[Any], str]


@dataclass(frozen=True)
class ReportTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_label_columns: int  # The leading columns are left-aligned text, and the others are right-aligned numbers.
    caption: str = ""
    collapsed: bool = False  # A collapsed table is closed by default in HTML, and is not printed in the terminal.


class FigureImages(NamedTuple):
    """The field names are the file suffixes."""

    png: bytes
    svg: bytes


@dataclass(frozen=True)
class ReportFigure:
    file_stem: str
    title: str
    images: FigureImages
    caption: str = ""


ReportBlock = ReportTable | ReportFigure


def format_accuracy(summary: Results) -> str:
    """Format an accuracy and its confidence interval, as in "80% (74-85)"."""
    low, high = summary["interval"]
    return f"{summary['accuracy']:.0%} ({100 * low:.0f}-{100 * high:.0f}){format_failure_mark(summary)}"


def format_failure_mark(summary: Results) -> str:
    return FULL_CACHE_FAILURE_MARK if summary.get("full_cache_fails") else ""


def format_percentage_points(paired: Results | None) -> str:
    """Format a paired difference in accuracy and its confidence interval, as in "+7 (+2 to +12)"."""
    if not paired:
        return ""
    low, high = paired["interval"]
    difference = f"{100 * paired['difference']:+.0f}" if paired["significant"] else "within noise"
    return f"{difference} ({100 * low:+.0f} to {100 * high:+.0f})"


def format_score_difference(paired: Results | None) -> str:
    """Format a paired difference in a score and its confidence interval, as in "+0.050 (-0.020 to +0.120)"."""
    if not paired:
        return ""
    low, high = paired["interval"]
    return f"{paired['difference']:+.3f} ({low:+.3f} to {high:+.3f})"


def format_fidelity_cells(summary: Results) -> list[str]:
    return [format_optional(summary["kl"], "{:.4f}"), format_optional(summary["top1_agreement"], "{:.1%}")]


def format_kv_size(summary: Results, arm: Results) -> str:
    """Format the KV size and its compression ratio relative to the full cache, followed by any host bytes."""
    ratio = summary["full_kv_bytes"] / summary["kv_bytes"]
    qualifier = ", calculated" if arm.get("calculated_bytes") else ""
    return f"{format_bytes(summary['kv_bytes'])} ({ratio:.1f}x{qualifier}){format_host_suffix(summary)}"


def format_host_suffix(summary: Results) -> str:
    """Return the text that follows a device size, as in " + 24.0 MiB host"."""
    host_bytes = summary.get("host_kv_bytes") or summary.get("host_bytes")
    return f" + {format_bytes(host_bytes)} host" if host_bytes else ""


def format_length(num_tokens: int) -> str:
    return f"{num_tokens / 1000:g}k" if num_tokens >= 1000 else str(num_tokens)


def format_optional(value: Any, value_format: ValueFormat) -> str:
    """Format `value`, or return an empty string if it is None."""
    if value is None:
        return ""
    return value_format.format(value) if isinstance(value_format, str) else value_format(value)
