"""Find English and Korean dates, and resolve relative dates against a reference date."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from functools import lru_cache
from typing import NamedTuple

from dateutil.relativedelta import relativedelta

# The names in `calendar` depend on the locale, so they are not used.
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
MAX_RESTATED_WORDS = 9
MAX_CACHED_CHARACTERS = 1000

_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_MONTH = "|".join(f"{month[:3]}(?:{month[3:]})?" for month in MONTHS) + "|Sept"
_WEEKDAY = "|".join(WEEKDAYS) + "|Mon|Tues?|Wed|Thu(?:rs?)?|Fri|(?-i:Sat|Sun)"
_COUNT = rf"\d{{1,3}}|an?|{'|'.join(_NUMBER_WORDS)}|a couple(?: of)?|a few|few|several"
_UNIT = "day|weekend|week|month|year"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"

ABSOLUTE_DATE_PATTERN = (
    rf"\b(?:{_DAY}(?: of)? (?:{_MONTH})\b(?:,? \d{{4}})?|(?:{_MONTH})\.? (?:{_DAY}\b(?:,? \d{{4}})?|\d{{4}}\b))"
    r"|\b\d{4}[-/.]\d\d?[-/.]\d\d?(?:T[\d:]+)?|\b\d\d?[/.]\d\d?[/.]\d{2,4}\b|(?:\d{4}년 ?)?\d\d?월(?: ?\d\d?일)?"
)

_DAY_OFFSETS = {
    "the day before yesterday": -2, "the day after tomorrow": 2, "yesterday": -1, "last night": -1, "today": 0,
    "tonight": 0, "this morning": 0, "this afternoon": 0, "this evening": 0, "tomorrow": 1,
}  # fmt: skip
_MODIFIER_OFFSETS = {"last": -1, "this past": -1, "this": 0, "this coming": 1, "next": 1}
_KOREAN_DAY_OFFSETS = {
    "그끄저께": -3, "그저께": -2, "그제": -2, "어제": -1, "어저께": -1, "어젯밤": -1, "오늘": 0,
    "내일모레": 2, "내일 모레": 2, "내일": 1, "모레": 2, "글피": 3,
}  # fmt: skip
_KOREAN_YEAR_OFFSETS = {"재작년": -2, "작년": -1, "지난해": -1, "올해": 0, "금년": 0, "내후년": 2, "내년": 1}
_KOREAN_MODIFIER_OFFSETS = {"지지난": -2, "지난": -1, "저번": -1, "이번": 0, "다다음": 2, "다음": 1}
_KOREAN_DURATION_DAYS = {"하루": 1, "이틀": 2, "사흘": 3, "나흘": 4, "닷새": 5, "일주일": 7, "열흘": 10, "보름": 15}
_KOREAN_NUMBERS = {"한": 1, "두": 2, "세": 3, "네": 4}
_KOREAN_UNITS = {"일": "day", "주일": "week", "주": "week", "개월": "month", "달": "month", "년": "year"}
_KOREAN_WEEKDAYS = "월화수목금토일"


class RelativeDate(NamedTuple):
    start: int
    phrase: str
    resolved: str | None  # None without a reference date, or if the result is outside the range of `date`.


def format_date(day: date) -> str:
    return f"{day.day} {MONTHS[day.month - 1]} {day.year}"


def _shift_date(today: date, unit: str, offset: int) -> date:
    if unit in ("month", "year"):
        return today + relativedelta(months=offset * (12 if unit == "year" else 1))
    return today + timedelta(offset * (1 if unit == "day" else 7))


def _resolve_english_offset(today: date, unit: str, offset: int) -> str:
    day = _shift_date(today, unit, offset)
    if unit in ("week", "weekend"):  # The first day of a week varies by locale, so a week is named relative to `today`.
        relation = "of" if not offset else "before" if offset < 0 else "after"
        period = f"the {unit}" if abs(offset) < 2 else f"{abs(offset)} {unit}s"
        return f"{period} {relation} {format_date(today)}"
    return {"day": format_date(day), "month": f"{MONTHS[day.month - 1]} {day.year}", "year": str(day.year)}[unit]


def _resolve_english_count(today: date, count: str, unit: str, sign: int) -> str:
    if "few" in count or count == "several":
        return f"{count} {unit}s {'before' if sign < 0 else 'after'} {format_date(today)}"
    if count.isdigit():
        number = int(count)
    elif count in _NUMBER_WORDS:
        number = _NUMBER_WORDS.index(count) + 1
    else:
        number = 2 if "couple" in count else 1
    return _resolve_english_offset(today, unit, sign * number)


def _resolve_english_modifier(today: date, modifier: str, unit: str | None, weekday_name: str) -> str:
    """Resolve a phrase such as "last month" if `unit` is set, and otherwise one such as "last Friday"."""
    if unit:
        return _resolve_english_offset(today, unit, _MODIFIER_OFFSETS[modifier])
    weekday = [name[:3].lower() for name in WEEKDAYS].index(weekday_name[:3])
    days_ahead = (weekday - today.weekday()) % 7
    offset = {-1: days_ahead - 7, 0: weekday - today.weekday(), 1: days_ahead or 7}[_MODIFIER_OFFSETS[modifier]]
    return f"{WEEKDAYS[weekday]} {format_date(today + timedelta(offset))}"


def _resolve_korean_offset(today: date, unit: str, offset: int) -> str:
    return _shift_date(today, unit, offset).isoformat()[: {"month": 7, "year": 4}.get(unit, 10)]


def _resolve_korean_week(today: date, modifier: str, suffix: str | None) -> str:
    """Resolve a week, or its weekend or weekday `suffix`. A Korean week starts on Monday."""
    monday = today + timedelta(7 * _KOREAN_MODIFIER_OFFSETS[modifier] - today.weekday())
    if suffix and suffix != "말":
        return (monday + timedelta(_KOREAN_WEEKDAYS.index(suffix.strip()[0]))).isoformat()
    return f"{monday + timedelta(5 if suffix else 0)}~{monday + timedelta(6)}"


def _resolve_korean_weekday(today: date, modifier: str, weekday_name: str) -> str:
    days_ahead = (_KOREAN_WEEKDAYS.index(weekday_name) - today.weekday()) % 7
    if modifier in ("지난", "저번"):
        return (today + timedelta(days_ahead - 7)).isoformat()
    return _resolve_korean_week(today, modifier, weekday_name)


def _resolve_korean_count(
    today: date, count: str | None, unit: str | None, duration: str | None, direction: str
) -> str:
    number = _KOREAN_DURATION_DAYS[duration] if duration else _KOREAN_NUMBERS.get(count or "") or int(count or 0)
    return _resolve_korean_offset(today, _KOREAN_UNITS[unit or "일"], -number if direction == "전" else number)


def _join_alternatives(words: Iterable[str]) -> str:
    """Return a regular expression that matches one of `words`, longest first."""
    return "|".join(sorted(words, key=len, reverse=True))


_KOREAN_WORD_START = r"(?<![\uac00-\ud7af\d])"
_KOREAN_MODIFIER = f"{_KOREAN_WORD_START}({_join_alternatives(_KOREAN_MODIFIER_OFFSETS)})"
# A resolver receives the reference date and the lower-case groups of its pattern.
_RESOLVERS: tuple[tuple[str, Callable[..., str]], ...] = (
    (
        rf"\b({_join_alternatives(_DAY_OFFSETS)})\b",
        lambda today, word: _resolve_english_offset(today, "day", _DAY_OFFSETS[word]),
    ),
    (
        rf"(?<![\d.,-])\b({_COUNT}) ({_UNIT})s? (ago|from now|from today)\b",
        lambda today, count, unit, suffix: _resolve_english_count(today, count, unit, -1 if suffix == "ago" else 1),
    ),
    (
        rf"(?<!once )(?<!twice )(?<!times )\bin (?!a day)({_COUNT}) ({_UNIT})s?\b",
        lambda today, count, unit: _resolve_english_count(today, count, unit, 1),
    ),
    (
        # "The last week of term" and "the next month" are not relative to the reference date.
        rf"(?<!the )(?<!my )(?<!our )(?<!his )(?<!her )(?<!their )\b({_join_alternatives(_MODIFIER_OFFSETS)}) "
        rf"(?:(weekend|week|month|year)|({_WEEKDAY}))\b(?! of\b)",
        _resolve_english_modifier,
    ),
    (
        rf"{_KOREAN_WORD_START}({_join_alternatives(_KOREAN_DAY_OFFSETS)})(?!서|야\b)",
        lambda today, word: _resolve_korean_offset(today, "day", _KOREAN_DAY_OFFSETS[word]),
    ),
    (
        rf"{_KOREAN_WORD_START}({_join_alternatives(_KOREAN_YEAR_OFFSETS)})",
        lambda today, word: _resolve_korean_offset(today, "year", _KOREAN_YEAR_OFFSETS[word]),
    ),
    (rf"{_KOREAN_MODIFIER} ?주(말| ?[{_KOREAN_WEEKDAYS}]요일)?(?![문소제식차인장의])", _resolve_korean_week),
    (rf"{_KOREAN_MODIFIER} ?([{_KOREAN_WEEKDAYS}])요일", _resolve_korean_weekday),
    (
        rf"{_KOREAN_MODIFIER} ?달(?![리력러])",
        lambda today, modifier: _resolve_korean_offset(today, "month", _KOREAN_MODIFIER_OFFSETS[modifier]),
    ),
    (
        # "5월 3일 전" means "before 3 May", and not "3 days ago".
        rf"{_KOREAN_WORD_START}(?<!월 )(?:(\d{{1,3}}|{_join_alternatives(_KOREAN_NUMBERS)})"
        rf" ?({_join_alternatives(_KOREAN_UNITS)})|({_join_alternatives(_KOREAN_DURATION_DAYS)}))"
        r" ?(전|후|뒤)(?![체화국반부용])",
        _resolve_korean_count,
    ),
)
_COMPILED_RESOLVERS = [(re.compile(pattern, re.IGNORECASE | re.ASCII), resolve) for pattern, resolve in _RESOLVERS]
_CLAUSE_END = re.compile(r"[.!?:;](?:\s|$)| - |\n")
_PREFILTER = re.compile(r"day|night|week|month|year|tomorrow|this |last |next |[\uac00-\ud7af]")


def find_relative_dates(text: str, today: date | None) -> tuple[RelativeDate, ...]:
    """Return the non-overlapping relative dates of `text` in order, resolved against `today`."""
    find_dates = _find_cached_dates if len(text) < MAX_CACHED_CHARACTERS else _find_disjoint_dates
    return find_dates(text, today)


def _find_disjoint_dates(text: str, today: date | None) -> tuple[RelativeDate, ...]:
    dates: list[RelativeDate] = []
    for match in sorted(_iter_date_matches(text, today), key=lambda match: (match.start, -len(match.phrase))):
        if not dates or match.start >= dates[-1].start + len(dates[-1].phrase):
            dates.append(match)
    return tuple(dates)


# Recall processes the same passages on consecutive turns.
_find_cached_dates = lru_cache(4096)(_find_disjoint_dates)


def _iter_date_matches(text: str, today: date | None) -> Iterator[RelativeDate]:
    if not _PREFILTER.search(text.lower()):
        return
    for pattern, resolve in _COMPILED_RESOLVERS:
        for match in pattern.finditer(text):
            try:
                resolved = resolve(today, *(group and group.lower() for group in match.groups())) if today else None
            except (OverflowError, ValueError):  # The result is outside the range of `date`.
                resolved = None
            yield RelativeDate(match.start(), match[0], resolved)


def annotate_relative_dates(text: str, today: date | None, restate: bool = False) -> str:
    """Return `text` followed by the resolved value of every relative date in it.

    With `restate`, an English clause is also repeated with its resolved date. Without that, a small model copies
    "yesterday" from the sentence and ignores the annotation.
    """
    annotations = dict.fromkeys(
        f"{match.phrase} = {match.resolved}"
        + (f": {_restate_clause(text, match)}" if restate and match.phrase.isascii() else "")
        for match in find_relative_dates(text, today)
        if match.resolved
    )
    return f"{text} ({'; '.join(annotations)})" if annotations else text


def _restate_clause(text: str, match: RelativeDate) -> str:
    end = match.start + len(match.phrase)
    words_before = _CLAUSE_END.split(text[max(0, match.start - 200) : match.start])[-1].split()[-MAX_RESTATED_WORDS:]
    words_after = _CLAUSE_END.split(text[end : end + 200])[0].lstrip(",").split()[:MAX_RESTATED_WORDS]
    resolved = str(match.resolved)
    preposition = "" if re.search(" (?:before|after|of) ", resolved) else "on " if len(resolved.split()) > 2 else "in "
    return " ".join([*words_before, preposition + resolved, *(words_after if len(words_before) < 3 else ())])
