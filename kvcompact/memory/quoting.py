"""Format earlier messages for a prompt: one line per quote, prefixed with its speaker, under a date heading."""

from collections.abc import Iterable
from datetime import date
from typing import Literal, NamedTuple

from kvcompact.messages import Message
from kvcompact.text.dates import annotate_relative_dates, format_date
from kvcompact.text.words import quote_continuation_lines, truncate_to_line

DateMode = Literal["unresolved", "resolved"]


class Quote(NamedTuple):
    message: Message
    text: str
    restates_dates: bool = False  # Whether a clause with a resolved date is repeated with that date.


def format_speaker(message: Message) -> str:
    name = truncate_to_line(message.name, 40).lstrip("#[>- ")
    return f"tool {name}".strip() if message.role == "tool" else name or message.role


def get_message_date(message: Message) -> date | None:
    """Return the date of `message` in the time zone of its timestamp."""
    return message.timestamp.date() if message.timestamp else None


def get_full_text(message: Message) -> str:
    """Return the text of `message`, followed by one line per tool call."""
    calls = (f"calls {call.name}({call.arguments})" for call in message.tool_calls)
    return "\n".join(filter(None, (message.text, *calls)))


def format_quote(quote: Quote, date_mode: DateMode = "resolved") -> str:
    # Relative dates in a tool result stay unresolved, because its text was not written on the day of the call.
    today = get_message_date(quote.message) if date_mode != "unresolved" and quote.message.role != "tool" else None
    text = annotate_relative_dates(quote_continuation_lines(quote.text), today, restate=quote.restates_dates)
    return f"{format_speaker(quote.message)}: {text}"


def format_date_heading(day: date | None) -> str:
    return f"[{format_date(day) if day else 'undated'}]"


def format_transcript(quotes: Iterable[Quote], date_mode: DateMode = "resolved") -> str:
    lines = []
    previous_day = None
    for quote in quotes:
        if (day := get_message_date(quote.message)) != previous_day:
            lines.append(format_date_heading(day))
            previous_day = day
        lines.append(format_quote(quote, date_mode))
    return "\n".join(lines)


def format_full_transcript(messages: Iterable[Message]) -> str:
    return format_transcript(Quote(message, get_full_text(message)) for message in messages)
