"""Parse the layout of a message: delimited quotations, hard-wrapped lines and inline quotations."""

import re
from typing import NamedTuple

from kvcompact.text.words import COMMON_WORDS, HANGUL

BULLET = re.compile(r"^(?:[-*•]|\d{1,4}[.)]) +")
# `Pin:` is also a field label, so it is case-sensitive and requires a first word without digits and a second word.
COMMAND = re.compile(r"/(?P<name>(?i:pin|unpin))(?::?\s+|$)|[Pp]in(?: this)?: +(?=[^\s\d]+ +\S)")
MIN_WRAP_COLUMNS = 24

# A fence, a markup element or a `>` line. An unclosed block extends to the end of the text.
_QUOTED_BLOCK = re.compile(
    r"""(?:^[ \t]*|(?=`{3}\w*$|"{3}|'{3}))(`{3,}|~{3,}|"{3}|'{3}).*?(?:\1|\Z)"""
    r"|^[ \t]*<([A-Za-z][\w-]*)(?: [^<>\n]*)?>.*?(?:</\2>|\Z)"
    r"|^[ \t]*>[^\n]*",
    re.MULTILINE | re.DOTALL,
)
_INLINE_QUOTATION = re.compile(
    r'"[^"]*"?|“[^”]*”?|«[^»]*»?|「[^」]*」?|『[^』]*』?|`[^`]*`?'
    r"|(?<!\w)['\u2018](?:[^'\u2018\u2019]|(?<=\w)['\u2019](?=[a-z]))+['\u2019]"
)
_SENTENCE_END = re.compile(r"""(?:[.!?:…。]["”')]?|(?<!마)다|[요마줘까])$""")
_NEW_LINE_START = re.compile(r"""[^\w"“'(`$]""")
_CONTINUING_WORDS = frozenset(
    {"a", "an", "the", "to", "of", "and", "or", "in", "for", "with", "without", "unless", "from", "my", "our", "than"}
)


class MessageLayout(NamedTuple):
    lines: list[str]  # Non-empty lines outside quoted blocks, with hard wraps joined.
    is_contiguous: bool  # Whether `lines` all precede the first block, or all follow the last one.
    ends_with_block: bool


def parse_layout(text: str) -> MessageLayout:
    """Remove the quoted blocks from `text` and join the hard-wrapped lines of the remainder."""
    segments = _QUOTED_BLOCK.split(text)[:: _QUOTED_BLOCK.groups + 1]
    segment_lines = [unwrap_lines(segment) for segment in segments]
    lines = [line for group in segment_lines for line in group]
    is_contiguous = len(lines) in (len(segment_lines[0]), len(segment_lines[-1]))
    return MessageLayout(lines, is_contiguous, len(segments) > 1 and not segment_lines[-1])


def unwrap_lines(text: str) -> list[str]:
    """Return the stripped, non-empty lines of `text`, with each line break inside a sentence replaced by a space."""
    groups: list[list[str]] = []
    previous_line = ""
    for line in map(str.strip, text.splitlines()):
        if line and previous_line and _is_continuation(previous_line, line):
            groups[-1].append(line)
        elif line:
            groups.append([line])
        previous_line = line
    return [" ".join(group) for group in groups]


def mask_quotations(text: str) -> str:
    """Replace each inline quotation or code span in `text` with the placeholder `"X"`."""
    return _INLINE_QUOTATION.sub('"X"', text)


def _is_continuation(line: str, next_line: str) -> bool:
    if _SENTENCE_END.search(line[-3:]) or any(
        pattern.match(next_line) for pattern in (BULLET, COMMAND, _NEW_LINE_START)
    ):
        return False
    words = line.split()
    if words[-1] in _CONTINUING_WORDS:
        return True
    if COMMAND.match(line) and (len(words) < 3 or next_line.endswith("?")):
        return False
    if next_line[0].islower():
        return len(words) > 1
    first_word = next_line.split()[0]
    starts_sentence = first_word != "I" and first_word.lower() in COMMON_WORDS | {"never", "always", "don't"}
    # A title or salutation is much shorter than the line below it; a wrapped line is not.
    return not starts_sentence and _count_columns(line) >= max(MIN_WRAP_COLUMNS, 0.6 * _count_columns(next_line))


def _count_columns(line: str) -> int:
    return len(line) + len(HANGUL.findall(line))
