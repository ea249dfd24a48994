"""Read the transcript of `compact` or `profile`."""

import sys
from pathlib import Path

from kvcompact.cli.terminal import replace_control_characters
from kvcompact.messages import Json
from kvcompact.transcripts.reader import read_transcript


def load_transcript(path: Path, record_number: int | None) -> tuple[list[Json], list[Json]]:
    """Return the messages and the tools, and list on standard error what the file has besides them."""
    messages, tools, notes = read_transcript(path, record_number)
    for note in notes:
        print(replace_control_characters(f"{path}: {note}"), file=sys.stderr)
    return messages, tools
