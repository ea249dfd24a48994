"""Test the detection and resolution of relative dates."""

from datetime import date

import pytest

from kvcompact.memory.quoting import Quote, format_quote
from kvcompact.messages import read_message
from kvcompact.text.dates import annotate_relative_dates, find_relative_dates

MONDAY = date(2023, 5, 8)


@pytest.mark.parametrize(
    ("phrase", "expected_date"),
    [
        ("Yesterday", "7 May 2023"),
        ("the day before yesterday", "6 May 2023"),
        ("last Friday", "Friday 5 May 2023"),
        ("last Monday", "Monday 1 May 2023"),
        ("next Tues", "Tuesday 9 May 2023"),
        ("last week", "the week before 8 May 2023"),
        ("two weekends ago", "2 weekends before 8 May 2023"),
        ("a few days ago", "a few days before 8 May 2023"),
        ("a couple of days ago", "6 May 2023"),
        ("in 30 days", "7 June 2023"),
        ("five months ago", "December 2022"),
        ("last year", "2022"),
        ("지난주 금요일", "2023-05-05"),
        ("다음 주", "2023-05-15~2023-05-21"),
        ("이번 주말", "2023-05-13~2023-05-14"),
        ("지난 토요일", "2023-05-06"),
        ("3일 전", "2023-05-05"),
        ("이틀 뒤", "2023-05-10"),
        ("두 달 전", "2023-03"),
        ("그저께", "2023-05-06"),
        ("재작년", "2021"),
    ],
)
def test_relative_date_is_annotated_with_resolved_value(phrase, expected_date):
    text = f"So, {phrase}{'에' * (not phrase.isascii())} it happened."
    assert (
        annotate_relative_dates(text, MONDAY) == f"{text} ({phrase} = {expected_date})"
        and annotate_relative_dates(text, None) == text
    )


@pytest.mark.parametrize(
    "text",
    [
        "We may have sat there a second",
        "He last sat down in the last week of term, and the next month left",
        "Rome was not built in a day, so water it once in two weeks",
        "It was 1.5 years ago",
        "다음 주문은 5월 3일 전에, 그제서야 안내일정이 나왔다",
    ],
)
def test_non_date_phrases_do_not_match(text):
    assert find_relative_dates(text, MONDAY) == ()


def test_reference_date_uses_time_zone_of_message():
    message = read_message({"role": "user", "content": "today", "timestamp": "2023-05-08T00:30+09:00"}, "")
    assert format_quote(Quote(message, "today")) == "user: today (today = 8 May 2023)"


def test_out_of_range_date_stays_unresolved():
    assert annotate_relative_dates("999 years ago, yesterday", date(1, 1, 1)) == "999 years ago, yesterday"


@pytest.mark.parametrize(
    ("text", "expected_annotation"),
    [
        ("Hi! We moved house last month. Nice.", "last month = April 2023: We moved house in April 2023"),
        ("Last week, I ran a race.", "Last week = the week before 8 May 2023: the week before 8 May 2023 I ran a race"),
        ("어제 이사했다", "어제 = 2023-05-07"),
    ],
)
def test_restate_repeats_english_clause_with_resolved_date(text, expected_annotation):
    assert annotate_relative_dates(text, MONDAY, restate=True) == f"{text} ({expected_annotation})"
