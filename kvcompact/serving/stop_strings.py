"""Truncates streamed text at the first stop string, without emitting any part of that string."""

from collections.abc import Sequence


class StopStringFilter:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self.pending_text = ""  # Withheld because it is a prefix of a stop string.
        self.matched_string: str | None = None

    def filter_text(self, new_text: str) -> str:
        """Append `new_text`, and return the text that is now known to precede every stop string."""
        text = self.pending_text + new_text
        matches = [(index, stop) for stop in self._stop_strings if (index := text.find(stop)) >= 0]
        if matches:
            end, self.matched_string = min(matches)
            self.pending_text = ""
            return text[:end]
        partial_match_starts = (
            index for index in range(len(text)) if any(stop.startswith(text[index:]) for stop in self._stop_strings)
        )
        end = next(partial_match_starts, len(text))
        self.pending_text = text[end:]
        return text[:end]

    def flush_text(self) -> str:
        """Return the withheld text, when no text can directly follow it."""
        text, self.pending_text = self.pending_text, ""
        return text
