"""Long LLM conversations made cheap: a paged engine whose KV cache is compacted as it grows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvcompact.errors import KvcompactError
from kvcompact.heap import pause_garbage_collection

if TYPE_CHECKING:
    from kvcompact.api import LLM, Completion, Context
    from kvcompact.memory.memory import Memory, Prepared
    from kvcompact.memory.summaries import Written

__all__ = ["LLM", "Completion", "Context", "KvcompactError", "Memory", "Prepared", "Written"]
_MODULES = {"Memory": "memory.memory", "Prepared": "memory.memory", "Written": "memory.summaries"}


def __getattr__(name: str) -> Any:
    """The API loads on first use, so that `kvcompact --help` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'kvcompact' has no attribute {name!r}")
    with pause_garbage_collection(freeze=False):
        return getattr(import_module(f"kvcompact.{_MODULES.get(name, 'api')}"), name)
