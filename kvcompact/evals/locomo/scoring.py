"""LoCoMo's F1 metric, and a binary correctness criterion."""

import re
import string
from collections import Counter
from datetime import date, timedelta
from statistics import fmean

import snowballstemmer
from dateutil.relativedelta import relativedelta

from kvcompact.evals.locomo.data import MULTI_HOP_CATEGORY, OPEN_DOMAIN_CATEGORY, TEMPORAL_CATEGORY, LocomoQuestion
from kvcompact.evals.matching import compute_overlap_f1, contains_answer, find_numbers
from kvcompact.text.dates import MONTHS, WEEKDAYS

MIN_CORRECT_F1 = 0.5
_STOP_WORDS = ("a", "an", "the", "and")
_MONTH_PATTERN = "|".join(MONTHS)
_DATE_PATTERN = re.compile(
    rf"(?:(?P<period>week|weekend|{'|'.join(WEEKDAYS)}) (?P<direction>before|after) )?"
    rf"(?:(?P<iso>\d{{4}}-\d\d-\d\d)|(?:(?:(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?)?(?P<month>{_MONTH_PATTERN})"
    r"(?: (?P<day_after_month>\d\d?)(?:st|nd|rd|th)?)?,? ?)?\b(?P<year>(?:19|20)\d\d)\b)",
    re.IGNORECASE,
)


def compute_locomo_f1(prediction: str, question: LocomoQuestion) -> float:
    """Return F1 over word stems. A multi-hop answer is a comma-separated list, whose parts are scored separately."""
    if question.category == MULTI_HOP_CATEGORY:
        predicted_parts = [_count_stems(part) for part in prediction.split(",")]
        expected_parts = [_count_stems(part) for part in question.answer.split(",")]
        return fmean(
            max(compute_overlap_f1(predicted, expected) for predicted in predicted_parts) for expected in expected_parts
        )
    return compute_overlap_f1(_count_stems(prediction), _count_stems(_get_reference_answer(question)))


def is_correct(prediction: str, question: LocomoQuestion) -> bool:
    """Return whether `prediction` answers `question`.

    A date must lie within the answer's date range. Other predictions must contain the answer or reach `MIN_CORRECT_F1`.
    """
    if question.category == TEMPORAL_CATEGORY and (expected_range := _parse_date_range(question.answer)):
        predicted_range = _parse_date_range(prediction)
        if predicted_range is None:
            return False
        return expected_range[0] <= predicted_range[0] and predicted_range[1] <= expected_range[1]
    reference_answer = _get_reference_answer(question)
    predicted_numbers = find_numbers(prediction)
    expected_numbers = find_numbers(reference_answer)
    if predicted_numbers and expected_numbers and predicted_numbers.isdisjoint(expected_numbers):
        return False  # The benchmark's F1 gives "2 dogs" 0.5 against "3 dogs", and "-42" 1 against "42".
    return compute_locomo_f1(prediction, question) >= MIN_CORRECT_F1 or contains_answer(prediction, reference_answer)


def _count_stems(text: str) -> Counter[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return Counter(snowballstemmer.stemmer("porter").stemWords([word for word in words if word not in _STOP_WORDS]))


def _get_reference_answer(question: LocomoQuestion) -> str:
    """Return the answer without the rationale that follows a semicolon in the open-domain category."""
    return question.answer.split(";")[0] if question.category == OPEN_DOMAIN_CATEGORY else question.answer


def _parse_date_range(text: str) -> tuple[date, date] | None:
    """Return the first and last day of the first date expression in `text`."""
    if not (match := _DATE_PATTERN.search(text)):
        return None
    day = match["day"] or match["day_after_month"]
    month = MONTHS.index(match["month"].title()) + 1 if match["month"] else None
    try:
        start = (
            date.fromisoformat(match["iso"]) if match["iso"] else date(int(match["year"]), month or 1, int(day or 1))
        )
    except ValueError:
        return None
    if not (day or match["iso"]):
        return start, start + relativedelta(months=1 if month else 12, days=-1)
    if not match["period"]:
        return start, start
    sign = 1 if match["direction"].lower() == "after" else -1
    adjacent_days = [start + timedelta(sign * offset) for offset in range(1, 8)]
    period = match["period"].title()
    weekday_names = {"Week": WEEKDAYS, "Weekend": WEEKDAYS[5:]}.get(period, [period])
    matching_days = [candidate for candidate in adjacent_days if WEEKDAYS[candidate.weekday()] in weekday_names]
    return min(matching_days), max(matching_days)
