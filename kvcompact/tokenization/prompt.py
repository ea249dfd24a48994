"""A tokenized prompt. This module imports neither torch nor transformers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    prefix_length: int  # The number of leading tokens that are never compacted.
