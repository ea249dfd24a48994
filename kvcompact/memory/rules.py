"""Detect standing rules in a user message with patterns and a classifier, independently of the chat model."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcompact.memory.rule_classifier import predict_rule_probability
from kvcompact.text.layout import BULLET, COMMAND, mask_quotations
from kvcompact.text.words import HANGUL, compile_phrase_pattern, is_korean_past, split_sentences

# A rule's confidence is the probability that it is a rule. A `CERTAIN` rule is pinned and never dropped. A rule with at
# least `POSSIBLE` is quoted if the budget allows.
CERTAIN = 1.0
LIKELY = 0.5
POSSIBLE = 0.02
# The confidence of a `/pin` or a later system message. No inferred revocation applies to it.
EXPLICIT = 2.0
# The maximum probability of a sentence that may be pasted text.
MAX_INDIRECT = 0.95
# A sentence with this confidence becomes `CERTAIN` if the majority of its message's sentences are likely rules.
HIGH_CONFIDENCE = 0.85
SHORT_CHARACTERS = 110
MAX_RULE_CHARACTERS = 400

RULE_NOUN = r"\b(?:rule|constraint|requirement|guideline|restriction)s?\b|규칙"
_RULE_LIST_KEYWORD = compile_phrase_pattern(rf"{RULE_NOUN}|\b(?:never|always|do not|don't|avoid|must)\b")
_UNAMBIGUOUS_RULE = compile_phrase_pattern(
    rf"""^(?:\w+\s){{0,2}}(?:{RULE_NOUN})(?:\s\#?\d+)?:|^from now on\b|^under no circumstances\b|
    지\s?(?:마(?:\b|[라세십요])|말[아고]|말\s?것|않도록)|금지|절대로?\s|반드시|[으하기]면\s안\s?[돼되됩]|[어아해]야\s(?:한다|합니다|돼요?)\W*$|
    (?:앞으로|항상|매번|꼭).*(?:줘|세요|봐|부탁)"""
)
_IMPERATIVE = compile_phrase_pattern(
    r"""(?:^\W*|[,;:] )(?:(?:and|but|also|please|pls),? )*(?:never|do not|don't|always|avoid)\s
    (?!(?:worry|mind|hesitate|know|give up|be afraid|thought|been|seen|heard|had|an?|the|so|here|there|good|great|
    they|you|we|feel|saw|(?!bring|[a-z]*eed)[a-z]+(?:ed|ing))\b)"""
)
_MODAL = compile_phrase_pattern(
    r"""(?<!\bI)(?<!\bhe)(?<!\bshe)(?<!\bit)(?<!\bthat)(?<!\bthere)(?<!\ba)(?<!,)\s
    (?:must(?!-|'ve| have \w+(?:ed|en|lt)\b| be (?:so|such|really|tired)\b)|mustn't|shall not|may not|
    should (?:never|always))\b(?!.*\?$)"""
)
_KOREAN_REQUEST = compile_phrase_pattern(
    r"항상|언제나|무조건|계속|안\s?[돼됩]|못\s?[먹해]|알레르기|만\s(?:써|사용)|빼\s?[줘주]"
)
_ANAPHORA = compile_phrase_pattern(r"^(?:\S+\s){0,5}(?:it|them|those|there|him|her|exceptions?)\b")
_ACKNOWLEDGEMENT = compile_phrase_pattern(
    r"""^\W*(?:(?:ok|okay|sure|all right|of course)\W+)?(?:understood|noted|will do|
    I'll (?:remember|stick to|make sure)|I (?:won't|will not)|I(?:'ll| will) (?:never|always|only|avoid|keep))\b|
    \bin mind\b|\bfrom now on\b|명심"""
)


class RuleMatch(NamedTuple):
    text: str
    confidence: float


def find_rules(lines: Sequence[str], is_direct: bool, reply: str = "") -> Iterator[RuleMatch]:
    """Yield the rules in `lines`, verbatim. No confidence reaches `CERTAIN` unless `is_direct` is true."""
    matches: list[RuleMatch] = []
    heading = ""
    num_sentences = 0
    for line in lines:
        text = BULLET.sub("", line)
        if heading and text != line:
            matches.append(
                RuleMatch(text if re.search(RULE_NOUN, heading, re.IGNORECASE) else f"{heading} {text}", CERTAIN)
            )
            num_sentences += 1
        elif COMMAND.match(line):
            matches.append(RuleMatch(line, MAX_INDIRECT))
            num_sentences += 1
        else:
            sentences = split_sentences(text)
            heading = sentences[-1] if sentences and _is_list_heading(sentences[-1]) else ""
            matches += _score_line(text, sentences)
            num_sentences += len(sentences)
    rule_fraction = sum(match.confidence >= LIKELY for match in matches) / max(1, num_sentences)
    # The odds increase if `reply` acknowledges a rule, and decrease in a long message with few likely rules.
    is_acknowledged = num_sentences <= 3 and _ACKNOWLEDGEMENT.search(reply[:120])
    odds_ratio = 4 if is_acknowledged else 1 if num_sentences <= 2 else min(1, 0.1 + rule_fraction)
    for rule, score in matches:
        probability = score if is_direct else min(score, MAX_INDIRECT)
        confidence = probability * odds_ratio / (probability * odds_ratio + 1 - probability)
        if is_direct and (probability == CERTAIN or (confidence >= HIGH_CONFIDENCE and rule_fraction > 0.6)):
            yield RuleMatch(rule, CERTAIN)
        elif confidence >= POSSIBLE and not rule.endswith(":"):
            yield RuleMatch(rule, min(0.999, round(confidence, 3)))


def _is_list_heading(sentence: str) -> bool:
    return sentence.endswith(":") and len(sentence) < 80 and bool(_RULE_LIST_KEYWORD.search(sentence))


def has_anaphora(sentence: str) -> bool:
    """Return whether `sentence` has an early pronoun whose antecedent is in the previous sentence."""
    return bool(_ANAPHORA.match(sentence))


def _score_line(line: str, sentences: list[str]) -> list[RuleMatch]:
    """Score the `sentences` of `line`. A short pair, or a rule and its pronoun's antecedent, becomes one match."""
    matches: list[RuleMatch] = []
    start = 0
    end = 0
    for sentence in sentences:
        previous_start = start
        start = line.index(sentence, end)
        end = start + len(sentence)
        probability = _score_in_line(sentence, line[: min(start, MAX_RULE_CHARACTERS + 1)])
        if matches and end - previous_start <= MAX_RULE_CHARACTERS:
            is_short_pair = len(sentences) == 2 and len(line) < SHORT_CHARACTERS and not sentence.endswith(":")
            if (is_short_pair and probability < HIGH_CONFIDENCE) or (probability >= LIKELY and has_anaphora(sentence)):
                start = previous_start
                probability = max(probability, matches.pop().confidence)
        matches.append(RuleMatch(line[start:end], probability))
    return matches


def _score_in_line(sentence: str, prefix: str) -> float:
    """Score `sentence`, unless a quotation that starts in a short `prefix` contains it."""
    is_quoted = len(prefix) <= MAX_RULE_CHARACTERS and not mask_quotations(f"{prefix}\0").endswith("\0")
    return 0 if is_quoted else score_sentence(sentence)


def score_sentence(sentence: str) -> float:
    """Return the probability that `sentence` states a rule. Words in inline quotations do not count."""
    sentence = mask_quotations(sentence)
    if len(sentence) > MAX_RULE_CHARACTERS:
        return CERTAIN if _UNAMBIGUOUS_RULE.match(sentence) or _IMPERATIVE.match(sentence) else 0
    if _UNAMBIGUOUS_RULE.search(sentence) and not sentence.endswith(":"):
        return LIKELY if sentence.endswith("?") or is_korean_past(sentence) else CERTAIN
    if HANGUL.search(sentence):
        return LIKELY if _KOREAN_REQUEST.search(sentence) else 0
    probability = min(0.999, predict_rule_probability(sentence))
    # The classifier's negative examples include imperatives from books, so the imperative form is tested separately.
    if _IMPERATIVE.search(sentence) and probability >= POSSIBLE * (1 if len(sentence) < SHORT_CHARACTERS else 10):
        return CERTAIN if not sentence.endswith(":") else probability
    is_modal_rule = _MODAL.search(sentence) and (probability >= LIKELY or len(sentence) < SHORT_CHARACTERS)
    return CERTAIN if is_modal_rule else probability
