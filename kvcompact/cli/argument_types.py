"""Converters for argparse's `type=`. argparse prefixes their errors with the name of the flag."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kvcompact.errors import ConfigError
from kvcompact.evals.kvpress.names import parse_press_specs
from kvcompact.settings import (
    ANCHOR_POSITIONS,
    AUTO,
    BACKEND_NAMES,
    GENERATION_TASK_NAMES,
    KVPRESS_PREFIX,
    RULER_TASK_NAMES,
    TASK_NAMES,
    Ratio,
    parse_bytes,
    parse_option_value,
    parse_token_count,
    validate_kv_method,
    validate_memory_policy,
)
from kvcompact.storage import expand_home

MAX_LENGTH = 10_000_000


def create_argument_type[T](parse_value: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap `parse_value` so that it raises `ArgumentTypeError` instead of `ConfigError`."""

    def parse_argument(text: str) -> T:
        try:
            return parse_value(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument


def create_range_parser(
    minimum: float, maximum: float, parse_value: Callable[[str], Any] = float, suffix: str = ""
) -> Callable[[str], Any]:
    """Accept a number in [`minimum`, `maximum`], optionally followed by `suffix`."""

    def parse_number(text: str) -> Any:
        try:
            value = parse_value(text.lower().removesuffix(suffix))
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            expected = "a number" if parse_value is float else "an integer"
            raise ConfigError(f"{text!r} is not {expected} from {minimum:,} to {maximum:,}")
        return value

    return create_argument_type(parse_number)


def create_list_parser[T](parse_item: Callable[[str], T], sort: bool = False) -> Callable[[str], list[T]]:
    """Accept comma-separated items, and drop duplicates."""

    def parse_list(text: str) -> list[T]:
        values: list[Any] = list(dict.fromkeys(parse_item(item.strip()) for item in text.split(",")))
        return sorted(values) if sort else values

    return create_argument_type(parse_list)


def create_choice_parser(description: str, choices: Sequence[str]) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"unknown {description} {text!r}: choose from {', '.join(choices)}")
        return text

    return parse_choice


parse_kv_method = create_argument_type(validate_kv_method)
parse_memory_policy = create_argument_type(validate_memory_policy)
parse_size = create_argument_type(parse_bytes)
parse_tokens = create_argument_type(parse_token_count)
parse_length = create_range_parser(1, MAX_LENGTH, parse_token_count)
parse_timeout = create_range_parser(0.1, 10**6)
parse_anchor_position = create_choice_parser("anchor position", ANCHOR_POSITIONS)


def parse_ratio(text: str) -> Ratio:
    return AUTO if text == AUTO else float(create_range_parser(1, 10**6, suffix="x")(text))


def parse_tasks(text: str) -> list[str]:
    groups = {"all": TASK_NAMES, "ruler": RULER_TASK_NAMES}
    choices = (*TASK_NAMES, *GENERATION_TASK_NAMES, *RULER_TASK_NAMES, *groups)
    names = create_list_parser(create_choice_parser("task", choices))(text)
    return list(dict.fromkeys(task for name in names for task in groups.get(name, [name])))


def parse_scored_kv_method(text: str) -> str:
    """Accept any method of `sweep` and `eval`, which include the presses of kvpress."""
    if not text.startswith(KVPRESS_PREFIX):
        return parse_kv_method(text)
    parse_press_specs(text)
    return text


def parse_path(text: str) -> Path:
    """Expand `~`, which no shell expands in `--flag=~/x` or in a TOML file."""
    return Path(expand_home(text))


def parse_url(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and text.isprintable():
            return text
    raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000/v1")


def parse_origins(text: str) -> list[str]:
    """Parse a comma-separated list or, as in vLLM, a JSON list. Each origin is returned as a browser sends it."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return [_parse_origin(str(item)) for item in items]
    return create_list_parser(_parse_origin)(text)


def _parse_origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", origin, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is neither * nor an origin such as https://chat.example.com")
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def parse_dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def parse_backend(text: str) -> str:
    return text if text in BACKEND_NAMES else parse_url(text)


def parse_key_value(text: str) -> tuple[str, Any]:
    key, separator, value_text = text.partition("=")
    if not (key and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.lstrip("-").replace("-", "_"), parse_option_value(value_text)
