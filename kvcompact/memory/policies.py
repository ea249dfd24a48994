"""The memory policies: `append`, and the baselines that omit parts of it. A plug-in may subclass any of them."""

import hashlib
from typing import Literal

from kvcompact.memory.chunks import Chunk, Stretch, build_extractive_chunk
from kvcompact.memory.summaries import ModelChunker
from kvcompact.plugins import get_plugin_path, get_short_name, is_plugin, load_plugin, read_source_with_imports
from kvcompact.settings import validate_memory_policy


class Policy:
    """A share is a fraction of the budget minus the system message and the tools. The raw tail gets the remainder."""

    anchor = False
    ledger = False  # Whether the prompt lists the compacted tool calls, and quotes the compacted user messages.
    # Which chunks are rendered: none, the newest ones that fit ("append"), or only the newest ("rolling").
    chunks: Literal["none", "append", "rolling"] = "none"
    older_share = 0.0  # For the timeline, which contains the chunks.
    recall_share = 0.0
    most_recalled = 0  # The maximum tokens of recall for one message.
    possible_rules_share = 0.07
    # The size of the earlier messages after a compaction. The prompt then grows into the remainder.
    retained_share = 0.7
    needs_model = False  # If True, `model` is set for any `chunker` option.

    def __init__(self, model: ModelChunker | None) -> None:
        """`model` is None unless `needs_model` is True or the `chunker` option is "model"."""
        self.model = model

    def chunk(self, stretch: Stretch, previous: Chunk | None) -> Chunk:
        """Return the chunk that replaces `stretch`.

        It is called once per stretch, and never if `anchor` is False and `chunks` is "none".
        """
        return self.model.build_notes_chunk(stretch) if self.model else build_extractive_chunk(stretch)


class Append(Policy):
    anchor = True
    ledger = True
    chunks = "append"
    older_share = 0.12
    recall_share = 0.8
    most_recalled = 5000
    retained_share = 0.25


class OnRequest(Append):
    """The policy for compaction items. An item is small, and its tail grows with later requests."""

    older_share = 0.5
    recall_share = 0.35
    most_recalled = 3500
    possible_rules_share = 0.2


class Anchor(Policy):
    anchor = True
    older_share = 0.15


class Summary(Policy):
    chunks = "rolling"
    older_share = 0.4
    needs_model = True

    def chunk(self, stretch: Stretch, previous: Chunk | None) -> Chunk:
        assert self.model
        return self.model.build_rolling_summary(stretch, previous)


class Rag(Policy):
    recall_share = 0.8
    most_recalled = 5000
    retained_share = 1.0


class Truncate(Policy):
    retained_share = 1.0


_BUILT_IN = {"append": Append, "anchor": Anchor, "summary": Summary, "rag": Rag, "truncate": Truncate, "none": Policy}


def find_policy(name: str) -> type[Policy]:
    return load_plugin(name, Policy) if is_plugin(validate_memory_policy(name)) else _BUILT_IN[name]


def get_policy_identity(name: str) -> str:
    """Return the key for the policy's chunks. A plug-in's includes a source hash, so an edit invalidates them."""
    if not is_plugin(name):
        return name
    find_policy(name)  # Running the file may extend `sys.path`, on which its imports are then found.
    return f"{get_short_name(name)} {hashlib.sha256(read_source_with_imports(get_plugin_path(name))).hexdigest()[:12]}"
