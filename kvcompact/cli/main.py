"""The entry point. It runs a command, and prints a user-facing error as one line, after any plug-in's traceback."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

from kvcompact.cli.options import parse_options
from kvcompact.errors import KvcompactError, use_cli_spelling
from kvcompact.heap import pause_garbage_collection
from kvcompact.plugins import format_plugin_traceback


@use_cli_spelling()
def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The output may be JSON and may contain any character, regardless of the locale's encoding.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        options = parse_options(sys.argv[1:] if arguments is None else arguments)
        with pause_garbage_collection(freeze=True):
            command = import_module(f"kvcompact.cli.{options.command}")
        command.run_command(options)
    except (KvcompactError, OSError) as error:
        print(f"{format_plugin_traceback(error)}kvcompact: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("kvcompact: interrupted; sweep and train resume from this point when run again", file=sys.stderr)
        return 130
    return 0
