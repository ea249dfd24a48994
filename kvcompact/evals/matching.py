"""Compares a prediction with an answer, by normalized substring match, by word-level F1 or as a copy."""

import re
import unicodedata
from collections import Counter

MINUS_SIGN = "\u2212"
# Thai, Chinese, Japanese and Korean attach words to their neighbours, so their letters are not word characters here.
# Combining accents and Indic vowel signs are, although `\w` excludes them.
_WORD_CHARACTER = (
    r"(?:[^\W\u0e00-\u0e7f\u1100-\u11ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
    r"|[\u0300-\u036f\u0900-\u0963\u0971-\u0dff])"
)
_DASH = r"[-\u2010-\u2013\u2212]"
_SIGN = re.compile(rf"(?<!{_WORD_CHARACTER})(?<![-)%])-([$£¥€₩₹]?)(?=\.?\d)")
_NUMBER = re.compile(r"(?<!\d)(?<!\d[.,])([1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.(\d+))?(?![.,]?\d)")
# These words follow an option label, as in "A is correct", and never the article or the pronoun.
_AFTER_LABEL = r"(?:is|and|or|because|since|as|seems|fits|matches)\b"
# Each pattern matches an answer's letters where they are an English function word.
_FUNCTION_WORDS = {
    "a": re.compile(
        rf"(?:\ba|(?:^|(?<=[.!?\n]))\W*A)(?= +[\"'*$]*(?!{_AFTER_LABEL}|(?:was|would|has)\b)\w)|(?<=\w )a$"
    ),
    "i": re.compile(rf"(?<!War )\b[iI](?= +(?!{_AFTER_LABEL})[a-z])"),
}
# As answers in capitals, these are abbreviations.
_ABBREVIATIONS = ("AS", "AT", "IN", "IS", "IT", "ME", "OR", "US", "WHO")


def contains_answer(prediction: str, answer: str) -> bool:
    """Return whether `prediction` has `answer` as a complete value: 42 matches 42.0, not 425, 42.5, 1,042 or -42."""
    is_numeric = _is_numeric(answer)
    prediction = _normalize_text(_mask_function_words(prediction, answer.strip()), is_numeric)
    answer = _normalize_text(answer, is_numeric)
    lookbehind = f"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, answer) else ""
    lookahead = rf"(?!{_WORD_CHARACTER}|'t\b)" if re.match(_WORD_CHARACTER, answer[-1:]) else ""
    # A slash next to a number denotes a fraction, except that a year still matches in a date such as 5/8/2023.
    separators = "[.,:]" if re.fullmatch(r"\d{4}", answer) else "[.,:/]"
    if answer[:1].isdigit():
        lookbehind += rf"(?<!\d{separators})(?<!{MINUS_SIGN})(?<!\de-)"
    if answer[-1:].isdigit():
        lookahead += rf"(?!{separators}\d)"
    if re.fullmatch("[a-z]", answer):  # Excludes "it's", "e.g.", "X-ray" and "C++".
        lookbehind += r"(?<![a-z]['-])(?<!\b[a-z]\.)"
        lookahead += r"(?!['-][a-z]|\.[a-z]\b|[+#])"
    return re.search(lookbehind + re.escape(answer) + lookahead, prediction) is not None


def compute_word_f1(prediction: str, answer: str) -> float:
    """Return word-level F1, ignoring punctuation and articles. A number keeps its sign and its decimal point."""
    is_numeric = _is_numeric(answer)
    expected_words = _count_words(answer, is_numeric)
    # The "A" of "plan A" is a label, and an answer such as "The" consists only of an article.
    ignored_words = {"an", "the"} if re.search(r"\b[aA]\W*$", answer) else {"a", "an", "the"}
    if expected_words.keys() <= ignored_words:
        ignored_words = set()
    if not expected_words:
        return float(_normalize_text(prediction, is_numeric) == _normalize_text(answer, is_numeric))
    has_label = "a" in expected_words.keys() - ignored_words
    prediction = _mask_function_words(prediction, "a" if has_label else answer.strip())
    predicted_words = _count_words(prediction, is_numeric)
    for word in ignored_words:
        del predicted_words[word], expected_words[word]
    return compute_overlap_f1(predicted_words, expected_words)


def compute_overlap_f1(predicted_words: Counter[str], expected_words: Counter[str]) -> float:
    common_count = (predicted_words & expected_words).total()
    return 2 * common_count / (predicted_words.total() + expected_words.total()) if common_count else 0.0


def compute_copied_fraction(prediction: str, answer: str) -> float:
    """Return the fraction of the characters of `answer` that `prediction` has before its first error."""
    prediction = prediction.lstrip()
    error_indices = (index for index, character in enumerate(answer) if prediction[index : index + 1] != character)
    return next(error_indices, len(answer)) / len(answer)


def find_numbers(text: str) -> set[str]:
    """Return the numbers in `text`, in canonical form."""
    return set(re.findall(rf"{MINUS_SIGN}?\d+(?:\.\d+)?", _normalize_text(text, is_numeric=True)))


def _is_numeric(answer: str) -> bool:
    return not any(character.isalpha() for character in answer)


def _mask_function_words(prediction: str, answer: str) -> str:
    """Remove the function words of `prediction` that would equal `answer` once case is folded."""
    if answer in _ABBREVIATIONS:
        return re.sub(rf"(?<= ){answer.lower()}\b|\b(?:{answer.lower()}|{answer.title()})(?=[ '])", " ", prediction)
    pattern = _FUNCTION_WORDS.get(answer.casefold())
    return pattern.sub(" ", prediction) if pattern else prediction


def _normalize_text(text: str, is_numeric: bool) -> str:
    """Normalize case, whitespace and numbers in `text`. A negative sign becomes `MINUS_SIGN`, and other dashes "-".

    1.50 becomes 1.5 only if `is_numeric`, so that "Python 3.10" differs from "Python 3.1".
    """

    def format_number(match: re.Match[str]) -> str:
        fraction = match[2] or ""
        fraction = fraction.rstrip("0") if is_numeric or not fraction.strip("0") else fraction
        return match[1].replace(",", "") + (f".{fraction}" if fraction else "")

    text = re.sub(r"(?<=\d)[\u2009\u202f](?=\d{3}\b)", ",", text)  # A thin space separates thousands.
    text = re.sub(r"(?<=\d)(?=[²³¹\u2070\u2074-\u2079¼-¾\u2150-\u215e])", "_", text)  # NFKC would make 4² into 42.
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = re.sub(_DASH, "-", text).replace("\u2019", "'").replace("\u2044", "/")
    text = _SIGN.sub(rf"\1{MINUS_SIGN}", text)
    text = re.sub(rf"(?<![^ (=${MINUS_SIGN}])\.(?=\d)", "0.", text)
    return _NUMBER.sub(format_number, text)


def _count_words(text: str, is_numeric: bool) -> Counter[str]:
    def replace_symbol(match: re.Match[str]) -> str:
        symbol = match[0]
        category = unicodedata.category(symbol)
        if symbol == "#" and match.string[: match.start()][-1:].isalpha():  # C# is not C.
            return symbol
        if category == "Sc":
            return f" {symbol} "
        return " " if symbol in "=`" else "" if category.startswith("P") else symbol

    # A separator between two digits belongs to the number: 4.2, 6:40 and 3/4 are not 42, 640 and 34.
    return Counter(re.sub(r"(?<!\d)[\W_]|[\W_](?!\d)", replace_symbol, _normalize_text(text, is_numeric)).split())
