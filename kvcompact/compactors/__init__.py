"""Compaction methods, which map a span's KV to fewer slots. A plug-in needs only the names exported here."""

from kvcompact.compactors.base import Compactor, CompactSpan, References, Shape, SpanKV
from kvcompact.compactors.choice import Choice, choose
from kvcompact.core.budget import Budget

__all__ = ["Budget", "Choice", "CompactSpan", "Compactor", "References", "Shape", "SpanKV", "choose"]
