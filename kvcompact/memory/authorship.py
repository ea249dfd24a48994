"""Decide whether a user message is a direct instruction, the only inferred text that may enter the system message.

An undelimited paste has no reliable marker, so the test accepts a few message structures and rejects all others.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvcompact.memory.revocation import parse_revocation
from kvcompact.memory.rules import HIGH_CONFIDENCE, RULE_NOUN, has_anaphora, score_sentence
from kvcompact.text.layout import BULLET, COMMAND, mask_quotations, parse_layout
from kvcompact.text.words import HANGUL, compile_phrase_pattern, is_korean_past, split_sentences

# Limits for a message in which not every sentence is a rule.
MAX_DIRECT_SENTENCES = 3
MAX_DIRECT_CHARACTERS = 400
MAX_SENTENCE_CHARACTERS = 1000
# Limit for a rule with one other sentence that is not conversational.
MAX_PAIR_CHARACTERS = 80

TASK_VERBS = """write|build|create|make|fix|debug|implement|add|plan|draft|design|book|find|migrate|refactor|translate|
    prepare|set up|organi[sz]e|review|analy[sz]e|summari[sz]e|update|change|cancel|work on|start|do|tackle|help"""

# Markup, code, log prefixes, and addresses or account numbers, which redirect data or payments.
_DOCUMENT_SYNTAX = re.compile(
    r"""^[^\w"]|^\d+[-:/.]\d|^[A-Z]{3,} [A-Z]?[a-z]|[{}<>|\t]|\w\(\)?;|;$| = |\w=\S| (?://|#|--) |\*/"""
    r"|\w@\w|://|\bwww\.|\d(?:[ -]?\d){7}"
)
# Reported speech, narration, salutations and sign-offs: the author or the addressee is a third party.
_THIRD_PARTY = compile_phrase_pattern(
    r"""\b(?:said|says|wrote|writes|told|tells|reads|texted|asked|replied|according to|quote:|regards|sincerely)\b|
    \b(?:he|she) (?:\w+ed|was|had|thought|knew|would|could)\b|\bthank you for\b|
    ^(?:dear|attention)\b|^(?:hi|hello|hey|good \w+) (?!there\b)\w+|^"X"(?:$| (?:the|he|she)\b)|
    [라다]고 (?:했|하[더던네셨]|말|적|써|쓰)|[라다]는데|(?:[았었였했]다|래요?|[한된]대요?)(?:[.!]|$)|
    여러분|고객님|드림|올림|안내"""
)
# A sentence with one of these words can introduce, or ask about, an adjacent undelimited text.
_TEXT_REFERENCE = compile_phrase_pattern(
    r"""\b(?:this|these|following|below|above|here|attached|pasted?|cop(?:y|ied)|forward\w*|received?|got|found|sent|
    e?-?mails?|messages?|letters?|notes?|notices?|texts?|signs?|labels?|manual|excerpt|passage|sentences?|mean\w*|
    translat\w+|summar\w+|proofread|rewrite|rephrase|reword|shorten|explain|review|check|edit|reply|thoughts|think)\b|
    \bthat\b.*\?|\bit\b.*\?|(?:^| )(?:이거|이게|이건|이것|이 )|
    아래|다음|번역|요약|교정|다듬|메일|문자|공지|문장|받[았은]|왔|뜻"""
)
_PAST_TENSE = compile_phrase_pattern(r"\b(?:\w{2,}[^e\W]ed|was|were|had|saw|read|heard|came|gave|left|put|took)\b")
_CONVERSATIONAL = compile_phrase_pattern(
    rf"""\b(?:I|I'm|I've|my|me)\b|
    ^(?:(?:please|now|actually|let's|can you|could you),? )*(?:{TASK_VERBS})\b|
    ^please\b|^(?:what|which|how|why|where|when|can|could)\b.*\?$|
    ^(?:ok|okay|yes|no|great|good|thanks|hi|hello|sorry|scratch that|never ?mind|one more thing)\W*$"""
)
_KOREAN_CONVERSATIONAL = compile_phrase_pattern(
    r"(?:^| )(?:나|난|나는|내|내가|저|저는|제|제가) |(?:줘|하자|고마워|좋아)\W*$"
)
# An obligation whose subject is not the addressee, as in contracts, manuals and prose.
_IMPERSONAL_RULE = compile_phrase_pattern(r"(?<!\byou) (?:must|shall|should|may not)\b|(?:니다|한다|된다|시오)\W*$")
_LABEL = compile_phrase_pattern(
    rf"^(?:(?:ok|new|next|one|more|another|my|first|standing),? ){{0,3}}(?:{RULE_NOUN}|goal|task)(?: \S+)?$"
)
_RULE_LIST_HEADING = compile_phrase_pattern(
    rf"""^(?:(?:(?:here|are|my|some|a|few|two|three|ground|new|please|follow|these) )*(?:{RULE_NOUN})
    (?: for (?:you|this (?:chat|conversation|session|project)))?|(?:please )?(?:never|always|do not|don't|avoid)):$"""
)


class PinCommand(NamedTuple):
    name: str  # Either "pin" or "unpin".
    argument: str


class UserText(NamedTuple):
    commands: list[PinCommand]
    lines: list[str]  # The other lines outside quoted blocks.
    is_direct: bool  # Whether `lines` is a direct instruction.


def parse_user_text(text: str) -> UserText:
    """Split a user message into commands and other lines. A command line that may be pasted stays a plain line."""
    layout = parse_layout(text)
    matches = [COMMAND.match(line) for line in layout.lines]
    plain_lines = [line for line, match in zip(layout.lines, matches, strict=True) if not match]
    is_indented = text.lstrip("\r\n").startswith(("    ", "\t"))
    is_direct = layout.is_contiguous and not is_indented and _is_direct_instruction(plain_lines, layout.ends_with_block)
    # Commands that start the message precede any paste, unless they are part of a list of other slash commands.
    starts_with_command = COMMAND.match(text.lstrip()) and not (plain_lines and plain_lines[0].startswith("/"))
    num_leading = (*matches, None).index(None) if starts_with_command else 0
    accepts_all = is_direct and all(
        _is_conversational(sentence) for line in plain_lines for sentence in split_sentences(line)
    )
    commands = []
    lines = []
    for index, (line, match) in enumerate(zip(layout.lines, matches, strict=True)):
        if not match or not (index < num_leading or accepts_all):
            lines.append(line)
        elif argument := line[match.end() :]:
            commands.append(PinCommand((match["name"] or "pin").lower(), argument))
    return UserText(commands, lines, is_direct and len(lines) == len(plain_lines))


def _is_direct_instruction(lines: Sequence[str], precedes_block: bool) -> bool:
    if len(lines) > 1 and _RULE_LIST_HEADING.match(lines[0]) and all(map(BULLET.match, lines[1:])):
        return True
    masked_lines = [mask_quotations(BULLET.sub("", line)) for line in lines]
    sentences = [(index, sentence) for index, line in enumerate(masked_lines) for sentence in split_sentences(line)]
    if any(len(sentence) > MAX_SENTENCE_CHARACTERS for _, sentence in sentences):
        return False
    if precedes_block and sentences and (sentences[-1][1].endswith(":") or _TEXT_REFERENCE.search(sentences[-1][1])):
        # The last sentence introduces the delimited block, and not the sentences before it.
        sentences[-1] = (sentences[-1][0], "OK.") if _CONVERSATIONAL.search(sentences[-1][1]) else sentences[-1]
    if any(_has_foreign_text(sentence) for _, sentence in sentences):
        return False
    if len(lines) > MAX_DIRECT_SENTENCES:
        return False
    if len(sentences) <= 1:
        return True
    is_impersonal = any(_IMPERSONAL_RULE.search(sentence) for _, sentence in sentences)
    if all(score_sentence(sentence) >= HIGH_CONFIDENCE for _, sentence in sentences):
        return not is_impersonal
    if len(sentences) > MAX_DIRECT_SENTENCES or sum(map(len, lines)) > MAX_DIRECT_CHARACTERS:
        return False
    non_rules = [(index, sentence) for index, sentence in sentences if score_sentence(sentence) < HIGH_CONFIDENCE]
    if any(_may_introduce_text(sentence) and not parse_revocation(sentence) for _, sentence in non_rules):
        return False
    if non_rules[0][0] < sentences[-1][0]:  # A title, salutation or request precedes a line break.
        return False
    if any(sentence.endswith("?") for _, sentence in sentences[:-1]):  # The question may be about the text after it.
        return False
    if all(_is_conversational(sentence) for _, sentence in non_rules):
        return True
    # The remaining accepted form is a rule with one sentence of explanation on the same line.
    first_sentence = sentences[0][1]
    last_sentence = sentences[-1][1]
    is_pair = len(sentences) == 2 and len(lines) == 1 and len(lines[0]) <= MAX_PAIR_CHARACTERS and not is_impersonal
    return (
        is_pair
        and not HANGUL.search(first_sentence)
        and (score_sentence(first_sentence) >= HIGH_CONFIDENCE or has_anaphora(last_sentence))
    )


def _has_foreign_text(sentence: str) -> bool:
    """Return whether `sentence` has document syntax, a third party, or a colon that introduces other text."""
    if _DOCUMENT_SYNTAX.search(sentence) or (_THIRD_PARTY.search(sentence) and not parse_revocation(sentence)):
        return True
    label, *remainder = re.split(r"(?<!\d):|:(?!\d)| [-\u2013\u2014] ", sentence, maxsplit=1)
    if not remainder:
        return False
    return not remainder[0] or not (_LABEL.match(label) or (" " in label and score_sentence(label) >= HIGH_CONFIDENCE))


def _may_introduce_text(sentence: str) -> bool:
    """Return whether `sentence` refers to a text, or reports a past event, such as the arrival of a text."""
    return bool(_TEXT_REFERENCE.search(sentence) or _PAST_TENSE.search(sentence)) or is_korean_past(sentence)


def _is_conversational(sentence: str) -> bool:
    """Return whether `sentence` is a first-person statement, a request or a rule that refers to no other text."""
    if parse_revocation(sentence) or score_sentence(sentence) >= HIGH_CONFIDENCE:
        return True
    if _may_introduce_text(sentence):
        return False
    if HANGUL.search(sentence):
        return bool(_KOREAN_CONVERSATIONAL.search(sentence))
    return bool(_CONVERSATIONAL.search(sentence))
