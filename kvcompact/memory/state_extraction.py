"""Extract the updates of the rules and of a stated goal from a message."""

from collections.abc import Iterator

from kvcompact.memory.authorship import TASK_VERBS, UserText, parse_user_text
from kvcompact.memory.pinned_state import StateUpdate
from kvcompact.memory.revocation import parse_revocation
from kvcompact.memory.rules import CERTAIN, EXPLICIT, HIGH_CONFIDENCE, find_rules
from kvcompact.messages import SYSTEM_ROLES
from kvcompact.text.layout import mask_quotations
from kvcompact.text.words import compile_phrase_pattern, split_sentences, truncate_to_line

MAX_ENTRY_CHARACTERS = 200
# Only this many sentences at both ends of a long message are used, because its middle is usually pasted text.
NUM_EDGE_SENTENCES = 8
# The confidence of a sentence that shares words with a rule and has no phrase that signals a change.
MENTION_CONFIDENCE = 0.3
# The confidence of a sentence that signals a change and shares no words with a rule.
CHANGE_CONFIDENCE = 0.1

_STATED_GOAL = compile_phrase_pattern(
    r"^(?:(?:my|our|the|your|new|next) ){0,2}(?:goal|task|objective)(?: now)?(?::| is to\b)|^(?:새 |다음 )?목표[은는:]"
)
_TASK = compile_phrase_pattern(
    rf"^\W*(?:(?:please|let's|can you|could you) )?(?:{TASK_VERBS})\b(?! not| sure| you)|(?:해 ?줘|주세요)\W*$"
)
_CHANGE = compile_phrase_pattern(
    r"""\b(?:no longer|any ?more|scratch that|never ?mind|(?:forget|ignore|disregard|drop|lift|lifting|remove|cancel|
    revoke) (?:what I said|(?:the|that|my) (?:[\w-]+ ){0,3}(?:rule|restriction|ban|constraint|limit|instruction))|
    (?:is|are) (?:lifted|revoked|withdrawn)|(?:you|we) (?:can|may) (?:now|.{1,80} (?:now|again))|
    (?:is|are|it's) (?:now (?:fine|ok|okay|allowed)|(?:fine|ok|okay|allowed)\b.{0,60}\bnow)|after all|
    changed? (?:my mind|of plans?)|instead(?! of)|(?:let's|we'll|we're|please) switch(?:ing)? (?:\w+ ){0,3}to|
    on second thoughts?|I take (?:that|it) back)\b|^(?:actually|switch)\b|
    이제.*(?:도 (?:돼|됩니|괜찮))|대신|취소"""
)
_CHANGE_MARKER = compile_phrase_pattern(r"\b(?:now|again|stop)\b|이제|앞으로|다시|그만")
_NAMES_EARLIER_RULE = compile_phrase_pattern(
    r"""\b(?:scratch that|never ?mind|take (?:that|it) back|changed my mind|what I (?:said|told)|
    (?:that|my|the|last|earlier) (?:rule|restriction|ban|instruction)s?)\b|규칙|(?:아까|방금) (?:한 )?말"""
)


def extract_state_updates(role: str, text: str, number: int, reply: str) -> Iterator[StateUpdate]:
    """Yield the updates of message `number`. Only system and user text can add or revoke a rule, or set the goal.

    `text` excludes the message's notices. `reply` is the next assistant message.
    """
    if role in SYSTEM_ROLES:
        yield from (StateUpdate("adds", "rule", line, number, EXPLICIT) for line in text.splitlines() if line.strip())
    elif role == "user":
        yield from _extract_instructions(parse_user_text(text), number, reply)


def _extract_instructions(user_text: UserText, number: int, reply: str) -> Iterator[StateUpdate]:
    sentences = [sentence[: 5 * MAX_ENTRY_CHARACTERS] for line in user_text.lines for sentence in split_sentences(line)]
    if len(sentences) > 2 * NUM_EDGE_SENTENCES:
        del sentences[NUM_EDGE_SENTENCES:-NUM_EDGE_SENTENCES]
    for name, argument in user_text.commands:
        yield StateUpdate("adds" if name == "pin" else "settles", "rule", argument, number, EXPLICIT)
    for index, sentence in enumerate(sentences):
        if user_text.is_direct and _STATED_GOAL.match(sentence) and mask_quotations(sentence) == sentence:
            yield StateUpdate("adds", "goal", truncate_to_line(sentence, MAX_ENTRY_CHARACTERS), number, CERTAIN)
        is_revocation = bool(parse_revocation(sentence))
        # Any later sentence other than a new task or another revocation can retract or restrict a revocation.
        if (
            is_revocation
            and user_text.is_direct
            and all(_TASK.search(later) or parse_revocation(later) for later in sentences[index + 1 :])
        ):
            yield StateUpdate("replaces", "rule", sentence, number)
        if len(sentences) <= NUM_EDGE_SENTENCES and len(sentence) <= 2 * MAX_ENTRY_CHARACTERS:
            yield from _quote_possible_revocation(sentences[index:], number, is_revocation)
    for text, confidence in find_rules(user_text.lines, user_text.is_direct, reply):
        yield StateUpdate("adds", "rule", text, number, confidence)


def _quote_possible_revocation(sentences: list[str], number: int, is_revocation: bool) -> Iterator[StateUpdate]:
    """Quote `sentences[0]`. The other sentences can restrict it, so they are included if they are short."""
    sentence = sentences[0]
    full_text = " ".join(sentences)
    text = full_text if len(full_text) <= MAX_ENTRY_CHARACTERS else sentence
    is_statement = not sentence.endswith("?")
    is_change = is_revocation or _CHANGE.search(sentence)
    if _NAMES_EARLIER_RULE.search(sentence):
        yield StateUpdate("adds", "rule", text, number, HIGH_CONFIDENCE)
    elif is_change:
        yield StateUpdate("mentions", "rule", text, number, HIGH_CONFIDENCE)
    elif is_statement:
        yield StateUpdate("mentions", "rule", sentence, number, MENTION_CONFIDENCE)
    if is_statement and (is_change or _CHANGE_MARKER.search(sentence)):
        yield StateUpdate("adds", "rule", text, number, CHANGE_CONFIDENCE)
