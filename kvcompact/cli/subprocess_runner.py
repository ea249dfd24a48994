"""Run a generator in a subprocess, so that its memory is measured separately and an OOM kill spares the parent."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from kvcompact.errors import CapacityError, KvcompactError, use_cli_spelling
from kvcompact.plugins import format_plugin_traceback

EXIT_TIMEOUT_SECONDS = 30


def run_in_subprocess[T](generator_function: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
    """Yield the values of `generator_function(*arguments)`, and re-raise any `KvcompactError` that it raises."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_values, args=(sender, generator_function, arguments))
    process.start()
    sender.close()
    try:
        while True:
            if isinstance(value := receiver.recv(), Exception):
                raise value
            yield value
    except EOFError:
        process.join()
    finally:
        process.terminate()
        process.join(EXIT_TIMEOUT_SECONDS)
        process.kill()
    if process.exitcode and process.exitcode < 0:
        raise CapacityError(f"the worker process was killed by signal {-process.exitcode}, probably for lack of memory")
    if process.exitcode:
        raise KvcompactError(f"a worker process exited with status {process.exitcode} after the error above")


@use_cli_spelling()
def _send_values(
    sender: Connection, generator_function: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]
) -> None:
    # The parent reports an interrupt.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A normal exit lets an external engine terminate its own subprocesses.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        try:
            for value in generator_function(*arguments):
                sender.send(value)
        finally:
            # The process now exits by itself. In an exit handler or a finalizer, SystemExit would print a traceback.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except KvcompactError as error:
        print(format_plugin_traceback(error), end="", file=sys.stderr, flush=True)
        # Subclasses with other constructor arguments cannot be unpickled.
        sender.send(error if isinstance(error, CapacityError) else KvcompactError(str(error)))
