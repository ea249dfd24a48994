"""Find the character spans of a prompt that KV compaction prioritises, and those that a reply may quote verbatim."""

import re

from kvcompact.text.entities import find_entity_spans

# The titles of the anchor's lists outside the system message. The system message is never compacted.
POSSIBLE_RULES_TITLE = "The user also said:"
POSSIBLE_GOAL_TITLE = "Possible goal:"
# Only the compaction items of release 0.3.0 and earlier have these lists.
_STORED_TITLES = ("Decisions:", "Open questions:", "Next actions:", "Files and links:")
_TITLES = (*_STORED_TITLES, POSSIBLE_RULES_TITLE, POSSIBLE_GOAL_TITLE)
ANCHOR_LIST = re.compile(rf"(?m)^(?:{'|'.join(_TITLES)})(?:\n- .*)+")
# A fenced block, or a tool result in a chat template's delimiters. An unclosed block extends to the end of the text.
_VERBATIM_BLOCK = re.compile(
    r"(?ms)^[ \t]*(`{3,})[^`\n]*$.*?(?:^[ \t]*\1`*[ \t]*$|\Z)"
    r"|<tool_response>.*?(?:</tool_response>|\Z)"
    r"|\[TOOL_RESULTS].*?(?:\[/TOOL_RESULTS]|\Z)"
    r"|\|>(?:tool|ipython|functions\.\w+)[\s<].*?(?:<\|(?:im_end|eot_id|end)\|>|\Z)"
)


def find_priority_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of the entities and of the anchor's lists in `text`."""
    return find_entity_spans(text) + [match.span() for match in ANCHOR_LIST.finditer(text)]


def find_verbatim_spans(text: str) -> list[tuple[int, int]]:
    """Return the spans of the fenced blocks and tool results in `text`."""
    return [match.span() for match in _VERBATIM_BLOCK.finditer(text)]
