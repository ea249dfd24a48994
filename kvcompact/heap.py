"""Control garbage collection during imports, and when freed memory returns to the system.

The allocator's settings apply to glibc. Other C libraries are unaffected.
"""

import atexit
import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


@contextmanager
def pause_garbage_collection(freeze: bool) -> Iterator[None]:
    """Use this around the first import of torch, which creates a million objects that each collection would traverse.

    With `freeze`, no later collection traverses the objects that exist afterwards, so a library must not set it.
    """
    if "torch" in sys.modules or not gc.isenabled() or (not freeze and gc.get_freeze_count()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if freeze:
            atexit.register(gc.unfreeze)  # Triton's bindings print a warning for each object that outlives them.
        else:
            gc.unfreeze()  # This moves the objects to the oldest generation.
        gc.enable()


def raise_malloc_thresholds() -> None:
    """Keep freed activations in the heap. By default glibc returns them to the system after every layer."""
    _call_libc("mallopt", _M_TRIM_THRESHOLD, 2**26)
    _call_libc("mallopt", _M_MMAP_THRESHOLD, 2**25)


def limit_malloc_arenas() -> None:
    """Use one arena, because `trim_heap` cannot shrink a per-thread arena. Call this before any thread starts."""
    _call_libc("mallopt", _M_ARENA_MAX, 1)


def trim_heap() -> None:
    _call_libc("malloc_trim", 0)


def release_startup_memory() -> None:
    gc.collect()
    trim_heap()


def _call_libc(name: str, *arguments: object) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
