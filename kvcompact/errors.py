"""User-facing exceptions, and the spelling of option names in their messages."""

from collections.abc import Iterator
from contextlib import contextmanager

_NO_VALUE = object()
_FLAG_NAMES = {"backend_options": "backend-option"}
# A module variable and not a context variable, because the engine and the server raise errors on other threads.
_uses_cli_spelling = False


@contextmanager
def use_cli_spelling() -> Iterator[None]:
    """Make `format_option` return command-line flags, in every thread."""
    global _uses_cli_spelling
    previous_value = _uses_cli_spelling
    _uses_cli_spelling = True
    try:
        yield
    finally:
        _uses_cli_spelling = previous_value


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Spell the option `name` as the user does: `kv_memory='2GiB'` in Python, `--kv-memory 2GiB` in the CLI."""
    if not _uses_cli_spelling:
        return name if value is _NO_VALUE else f"{name}={value!r}"
    flag = _FLAG_NAMES.get(name, name.replace("_", "-"))
    if value is _NO_VALUE or value is True:
        return f"--{flag}"
    return f"--no-{flag}" if value is False else f"--{flag} {value}"


class KvcompactError(Exception):
    """Base class. The message names the cause and any fix; the CLI prints it without a traceback."""


class ConfigError(KvcompactError):
    """An option is invalid, or two options are incompatible."""


class OptionError(ConfigError):
    """The request parameter `option` is invalid or unsupported. The server reports `option` as the error's `param`.

    `option` is printed verbatim: a request parameter has no command-line flag, even under `kvcompact serve`. For an
    option that has a flag, pass the result of `format_option`.
    """

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option} {problem}")
        self.option = option


class InputError(KvcompactError):
    """An input file or a prompt is unreadable or malformed."""


class ModelError(KvcompactError):
    """A model cannot be loaded, or the engine would not run it correctly."""


class UnsupportedModelError(ModelError):
    """The native engine rejects the model `name` because of its config or a failed start-up check."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        backends = [format_option("backend", name) for name in ("vllm", "llama.cpp")]
        if _uses_cli_spelling:
            backends.append(format_option("backend", "URL"))
        return (
            f"cannot run {self.args[0]}: {self.reason}. Choose another model, or run this one without KV compaction "
            f"with {format_option('kv', 'none')} and {' or '.join(backends)}"
        )


class CompactorError(KvcompactError):
    """A compactor file is missing, corrupt, of a newer format version or trained for another model."""


class CapacityError(KvcompactError):
    """A request exceeds the context limit or the page pool."""

    def __init__(self, message: str, token_counts: tuple[int, int] | None = None) -> None:
        super().__init__(message)
        self.token_counts = token_counts  # The prompt's length and the limit that it exceeds, if known.


class StorageError(KvcompactError):
    """The conversation log cannot be read or written."""


class StorageUnavailableError(StorageError):
    """The log's database is unreachable, unresponsive or busy. A retry may succeed."""


class UpstreamError(KvcompactError):
    """The server at `--backend URL` is unreachable or rejected a request. `status_code` is returned to the client."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


@contextmanager
def translate_load_errors(description: str) -> Iterator[None]:
    """Raise `ModelError` for any exception, as the hub client, transformers and safetensors share no base class."""
    try:
        yield
    except KvcompactError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load {description}: {' '.join(str(error).split())[:400]}") from error
