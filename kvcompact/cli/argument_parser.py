"""An `ArgumentParser` that raises `ConfigError` and can take its defaults from a TOML file."""

import argparse
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from kvcompact.errors import ConfigError
from kvcompact.inputs import read_text


class CommandParser(argparse.ArgumentParser):
    """A TOML key is converted to the flag of the same name, so that files and flags share one set of validators."""

    def __init__(self, **kwargs: Any) -> None:
        self._actions_by_flag: dict[str, argparse.Action] = {}
        self._action_names_by_dest: dict[str, object] = {}
        super().__init__(**kwargs)

    def add_argument(self, *names: str, **kwargs: Any) -> argparse.Action:
        action = super().add_argument(*names, **kwargs)
        self._actions_by_flag |= dict.fromkeys(action.option_strings, action)
        self._action_names_by_dest[action.dest] = kwargs.get("action")
        return action

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(?<=://).*@|(?<=password=)\S+", "…", message)  # argparse quotes misplaced arguments.
        raise ConfigError(f"{message} (see `{self.prog} --help`)")

    def parse_with_config(self, arguments: Sequence[str], config_path: Path) -> argparse.Namespace:
        """Parse `arguments`, with the values in the TOML file `config_path` as the defaults."""
        flag_options = self.parse_args(arguments)
        config_flags = self._read_config_flags(config_path)
        # The required positional argument gets a placeholder, which `arguments` overwrites.
        placeholder = ["--", "FILE"] if "file" in flag_options else []
        try:
            config_options = self.parse_args([*config_flags, *placeholder])
        except ConfigError as error:
            raise ConfigError(f"{config_path}: {error}") from None
        for dest, action_name in self._action_names_by_dest.items():
            if action_name == "extend" and getattr(flag_options, dest):
                # Paths in `arguments` replace the file's list instead of extending it.
                setattr(config_options, dest, None)
        # argparse applies a default only to an attribute that the namespace lacks.
        return self.parse_args(arguments, config_options)

    def _read_config_flags(self, config_path: Path) -> list[str]:
        try:
            table = tomllib.loads(read_text(config_path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"{config_path} is not valid TOML: {error}") from None
        try:
            return [flag for key, value in table.items() for flag in self._convert_to_flags(key, value)]
        except ConfigError as error:
            raise ConfigError(f"{config_path}: {error}") from None

    def _convert_to_flags(self, key: str, value: object) -> list[str]:
        flag = "--" + key.replace("_", "-")
        action = self._actions_by_flag.get(flag)
        if action is None or key in ("config", "help"):
            self.error(f"unknown key {key!r}")
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise ConfigError(f"{key} must be true or false, not {value!r}")
            # `false` selects the opposite flag, such as --no-compile, if there is one.
            return [flag] if value else [name for name in action.option_strings if name != flag]
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int, float) for item in items):
            raise ConfigError(f"{key} must be a string, a number or a list of them, not {value!r}")
        if self._action_names_by_dest[action.dest] in ("append", "extend"):
            return [f"{flag}={item}" for item in items]
        return [f"{flag}={','.join(map(str, items))}"]
