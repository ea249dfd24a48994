"""Parses the name of a kvpress arm. Does not import torch."""

from typing import Any

from kvcompact.errors import ConfigError
from kvcompact.settings import KVPRESS_PREFIX, parse_option_value


def parse_press_specs(method: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the presses in `kvpress:Outer:Inner:option=value`, each with the options that follow it."""
    specs: list[tuple[str, dict[str, Any]]] = []
    for part in method.removeprefix(KVPRESS_PREFIX).split(":"):
        name, separator, value = part.partition("=")
        if not name.isidentifier() or (separator and not specs):
            raise ConfigError(f"{method!r} is not kvpress:PRESS[:OPTION=VALUE]..., such as kvpress:AdaKV:SnapKV")
        if not separator:
            specs.append((name, {}))
            continue
        specs[-1][1][name] = parse_option_value(value)
    return specs
