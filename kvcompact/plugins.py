"""Loads a plug-in class that is named as `file.py:Class`. This module imports no torch."""

import ast
import hashlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

from kvcompact.errors import ConfigError

MODULE_PREFIX = "kvcompact_plugin_"


def is_plugin(name: str) -> bool:
    file_name, _, class_name = name.rpartition(":")
    return file_name.endswith(".py") and class_name.isidentifier()


def get_short_name(name: str) -> str:
    """Return `file.Class` for a plug-in, which is valid in a file name. A built-in `name` is returned unchanged."""
    file_name, _, class_name = name.rpartition(":")
    return f"{Path(file_name).stem}.{class_name}" if is_plugin(name) else name


def get_plugin_path(name: str) -> Path:
    return Path(os.path.expanduser(name.rpartition(":")[0]))  # noqa: PTH111 (Path.expanduser raises for `~file.py`.)


def find_source_file(plugin_class: type) -> str | None:
    """Return the path of the module that defines `plugin_class`, or None for a notebook or an interactive session."""
    path = getattr(sys.modules.get(plugin_class.__module__), "__file__", None) or ""
    return path if path.endswith(".py") and Path(path).is_file() else None


def read_plugin_source(name: str) -> bytes:
    """Return the content of the plug-in's file, or empty bytes if `name` is a built-in."""
    if not is_plugin(name):
        return b""
    try:
        return get_plugin_path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the plug-in {name}: {error.strerror}") from None


def read_source_with_imports(path: Path) -> bytes:
    """Return the source at `path`, followed by that of the user's modules that it imports, directly or indirectly."""
    sources: dict[Path, bytes] = {}
    pending_modules = [(path, "")]
    while pending_modules:
        module_path, package = pending_modules.pop()
        if module_path not in sources:
            sources[module_path] = module_path.read_bytes()
            for module_name in _list_imports(sources[module_path], package):
                pending_modules += _find_user_modules(module_name)
    return b"".join(sources.values())


def _list_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield the absolute name of everything that `source` imports. `package` resolves its relative imports."""
    with suppress(SyntaxError, ImportError):  # Importing such a module reports the error.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent_name = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent_name}.{alias.name}" for alias in node.names)


def _find_user_modules(module_name: str) -> Iterator[tuple[Path, str]]:
    """Yield the path and package of `module_name` and its parents, unless it is installed or part of kvcompact."""
    parts = module_name.split(".")
    if parts[0] == "kvcompact" or parts[0] in sys.stdlib_module_names:
        return
    with suppress(ImportError, ValueError):  # The last part may name an attribute, and an optional module be absent.
        for part_count in range(1, len(parts) + 1):
            spec = find_spec(".".join(parts[:part_count]))
            if spec and spec.origin:
                module_path = Path(spec.origin)
                if module_path.suffix != ".py" or {"site-packages", "dist-packages"} & set(module_path.parts):
                    return
                yield module_path, spec.parent or ""


def format_plugin_traceback(error: BaseException) -> str:
    """Return the traceback of `error` or of its cause from the first frame in a plug-in, or "" if there is none."""
    for exception in filter(None, (error.__cause__, error)):
        entry = exception.__traceback__
        while entry and not entry.tb_frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX):
            entry = entry.tb_next
        # A plug-in with a syntax error has no frame, but the exception holds the location.
        if entry or (isinstance(exception, SyntaxError) and exception.filename):
            return "".join(traceback.format_exception(type(exception), exception, entry))
    return ""


def load_plugin[T](name: str, base_class: type[T]) -> type[T]:
    """Return the subclass of `base_class` that `name` refers to. The file is executed once per distinct content."""
    file_name, _, class_name = name.rpartition(":")
    path = str(get_plugin_path(name).resolve())
    source = read_plugin_source(name)
    module_name = f"{MODULE_PREFIX}{hashlib.sha256(path.encode() + source).hexdigest()[:16]}"
    if module_name not in sys.modules:
        module = ModuleType(module_name)
        module.__file__ = path
        # `dataclasses` and `inspect` look up a class's module in `sys.modules`.
        sys.modules[module_name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[module_name]
            raise ConfigError(f"cannot load the plug-in {file_name}: {type(error).__name__}: {error}") from error
    plugin_class = getattr(sys.modules[module_name], class_name, None)
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, base_class)):
        base_name = f"{base_class.__module__}.{base_class.__name__}"
        raise ConfigError(f"{file_name} has no class {class_name} that derives from {base_name}")
    return plugin_class
