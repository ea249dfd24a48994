import atexit
import multiprocessing
import signal

import pytest

from kvcompact.cli.subprocess_runner import run_in_subprocess
from kvcompact.errors import ConfigError, KvcompactError, format_option


def yield_then_raise():
    yield 1
    raise ConfigError(f"{format_option('kv_memory', '1MiB')} is too small")


def test_subprocess_error_reaches_the_parent_with_cli_spelling():
    values = run_in_subprocess(yield_then_raise)
    assert next(values) == 1
    with pytest.raises(KvcompactError, match=r"^--kv-memory 1MiB is too small$"):
        next(values)


def raise_with_exit_handler():
    atexit.register(signal.raise_signal, signal.SIGTERM)
    yield 1
    raise ConfigError("failed")


def test_sigterm_during_exit_prints_no_traceback(capfd):
    with pytest.raises(KvcompactError, match="failed"):
        list(run_in_subprocess(raise_with_exit_handler))
    assert not multiprocessing.active_children()
    assert capfd.readouterr().err == ""
