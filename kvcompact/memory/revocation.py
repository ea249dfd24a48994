"""Match a sentence, or the argument of `/unpin`, to the rule that it revokes. Shared words alone never match."""

import re
import unicodedata
from typing import Literal, NamedTuple

from kvcompact.text.words import compile_phrase_pattern, extract_keyword_stems, iter_terms, split_sentences, stem_word

Polarity = Literal["prohibition", "obligation"]
MAX_REVOCATION_CHARACTERS = 400

_PREFIX = """(?:(?:ok|okay|actually|also|and|please|from now on|on second thoughts?|I changed my mind|scratch that|
    now|이제는?|이제부터는?|앞으로는?|그냥)[,:]? )*"""
_SUFFIX = r"(?:,? (?:now|again|after all|from now on|any ?more|please))*[.!]*"
_ACTION = "(?P<action>.+?)"
_KOREAN_ALLOWED = r"도 ?(?:돼요?|됩니다|된다|괜찮아요?|괜찮습니다|좋아요?)"


def _compile_forms(*forms: str) -> list[re.Pattern[str]]:
    return [compile_phrase_pattern(f"{_PREFIX}(?:{form}){_SUFFIX}") for form in forms]


_RULE_FORMS: dict[Polarity, list[re.Pattern[str]]] = {
    "prohibition": _compile_forms(
        f"(?:never(?: ever)?|do not|don't(?: ever)?|you (?:must|should|may) (?:not|never)) {_ACTION}",
        f"{_ACTION}지 ?(?:마|마라|마세요|마십시오|말아 ?줘|말아 ?주세요|말 ?것)",
    ),
    "obligation": _compile_forms(
        f"(?:always|you must(?: always)?) {_ACTION}", f"{_ACTION} ?(?:줘|주세요)", f"{_ACTION}야 (?:해요?|돼요?|합니다)"
    ),
}
# "obligation" is tested first, because the Korean pattern for "prohibition" also matches its forms.
_REVOCATION_FORMS: dict[Polarity | None, list[re.Pattern[str]]] = {
    "obligation": _compile_forms(
        f"(?:you (?:no longer|don't|do not) (?:need|have) to|(?:there's )?no need to) {_ACTION}",
        f"{_ACTION}지 않아{_KOREAN_ALLOWED}",
    ),
    "prohibition": _compile_forms(
        # Without a marker of change, "you can" may state an ability.
        rf"(?=.*\b(?:now|again|actually|after all)\b)you (?:can|may)(?: now)? {_ACTION}",
        f"(?:you(?:'re| are)(?: now)? (?:allowed|free)|it(?:'s| is)(?: now)? (?:fine|ok|okay)|feel free) to {_ACTION}",
        f"{_ACTION}{_KOREAN_ALLOWED}",
    ),
    None: _compile_forms(
        f"(?:forget|ignore|disregard|drop|lift|cancel) (?:what I said|(?:the|my) rule) (?:about|on|against) {_ACTION}",
        f"(?:forget|disregard|lift) (?:the|my) {_ACTION} rule",
        f"(?:the|my) (?:rule (?:about|on|against) )?{_ACTION}(?: rule)? (?:no longer applies|is (?:lifted|withdrawn))",
        f"{_ACTION} 규칙[은는을]? (?:취소|해제)(?:야|할게요?|해 ?줘|합니다)?",
    ),
}
_NAMES_RULE = compile_phrase_pattern(r"\brule\b|what I said|규칙")
_FILLER = compile_phrase_pattern(
    r"\b(?:in|for) this (?:project|chat|conversation|session)\b|\b(?:a|an|the|any|절대로?|항상|반드시|꼭)\b"
)
_IMPERATIVE_WORD = compile_phrase_pattern(r"\b(?:never|always|not|don't|must|only)\b|지 ?[마말]|절대|항상")
_KOREAN_PARTICLE = re.compile(r"(?<=[\uac00-\ud7af])(?:에는|[은는을를에])$")


class Revocation(NamedTuple):
    polarity: Polarity | None  # The kind of rule that it revokes; None if it names a rule by its topic.
    action: tuple[str, ...]


def parse_revocation(sentence: str) -> Revocation | None:
    """Return the revocation that the whole of `sentence` states, or None."""
    if len(sentence) > MAX_REVOCATION_CHARACTERS or "?" in sentence:
        return None
    for polarity, forms in _REVOCATION_FORMS.items():
        if (action := _match_action(forms, sentence)) and (polarity or _NAMES_RULE.search(sentence)):
            return Revocation(polarity, action)
    return None


def revokes_rule(revocation: Revocation, rule: str) -> bool:
    """Return whether `revocation` negates exactly the action of `rule`, or names the topic of a one-clause rule."""
    if len(rule) > MAX_REVOCATION_CHARACTERS or len(split_sentences(rule)) > 1 or parse_revocation(rule):
        return False
    if revocation.polarity:
        return _match_action(_RULE_FORMS[revocation.polarity], rule) == revocation.action
    is_compound = re.search(r"[,;]|\b(?:and|or)\b|[고와과랑나] ", rule)
    return (
        not is_compound
        and bool(extract_keyword_stems(" ".join(revocation.action)))
        and set(revocation.action) <= set(_split_words(rule))
    )


def find_unpinned_rule(argument: str, rules: list[str]) -> str | None:
    """Return the rule that equals `argument`, or else the only one that contains it as a phrase.

    An `argument` that is an imperative must equal the rule: "Never use X" does not name "Never use X in tests".
    """
    phrase = _normalize_phrase(argument)
    matches = [rule for rule in rules if _normalize_phrase(rule) == phrase]
    if not matches and extract_keyword_stems(argument) and not _IMPERATIVE_WORD.search(argument):
        matches = [rule for rule in rules if phrase in _normalize_phrase(rule)]
    if len(matches) > 1:
        matches = [rule for rule in matches if rule == argument]
    return matches[0] if matches else None


def _normalize_phrase(text: str) -> str:
    return f" {' '.join(iter_terms(text))} "


def _match_action(forms: list[re.Pattern[str]], sentence: str) -> tuple[str, ...]:
    match = next(filter(None, (form.fullmatch(sentence) for form in forms)), None)
    words = _split_words(match["action"]) if match else ()
    if match and words and re.search(r"[\uac00-\ud7af]$", words[-1]) and "규칙" not in sentence:
        return (*words[:-1], _stem_korean_verb(words[-1]))
    return words


def _split_words(text: str) -> tuple[str, ...]:
    words = re.findall(r"[\w+#]+", _FILLER.sub("", text).lower())
    return tuple(stem_word(_KOREAN_PARTICLE.sub("", word)) for word in words)


def _stem_korean_verb(verb: str) -> str:
    """Remove the final vowel, which conjugation changes: 쓰 and 써, or 먹 and 먹어, have the same stem."""
    return re.sub("[\u1161-\u1175]$", "", unicodedata.normalize("NFD", re.sub("(?<=.)[아어]$", "", verb)))
