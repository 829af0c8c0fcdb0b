"""Dates written as text, which are read only where they can mean one thing."""

import re
from collections.abc import Callable, Iterable
from typing import Literal

#: Whether 01/02/2024 is in February or in January.
Order = Literal["day first", "month first"]

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS, 1) for length in (3, 4, None)
}
_MONTH, _DAY, _GAP = "|".join(_MONTH_NUMBERS), r"\d\d?", r"(?:\.?,?\s+|[-/.])"
_DATE = re.compile(
    rf"""
    \s* (?: (?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun) (?:day)? \.?,?\s+ )?
    (?: (?P<year>\d{{4}}) [-/.年] (?P<month>{_DAY}|{_MONTH}) [-/.月] (?P<day>{_DAY}) 日?
      | (?P<first>{_DAY}|{_MONTH}) (?:st|nd|rd|th)? {_GAP}
        (?P<second>{_DAY}|{_MONTH}) (?:st|nd|rd|th)? {_GAP} (?P<last>\d{{4}})
    )
    (?: (?:T|,?\s+) (?P<hour>\d\d?) (?P<rest>:\d\d (?::\d\d (?:\.\d+)?)?) \s? (?P<half>[ap]m)?
        \s? (?: z | utc | gmt | (?P<offset>[-+]\d\d (?::?\d\d)?) )?
    )? \s*
    """,
    re.VERBOSE | re.IGNORECASE,
)
#: The usual form, which pandas reads as it is.
ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:\d\d)?)?")


def match_date(text: str) -> re.Match[str] | None:
    """The parts of a date that has a day, a month in digits or in English, and a whole year."""
    parts = _DATE.fullmatch(text)
    if parts is None or parts["year"]:
        return parts
    first, second = parts.group("first", "second")
    if first.isdigit() and second.isdigit():  # "1 12 2000" may well be a number
        return None if parts.string[parts.end("first")].isspace() else parts
    return parts if first.isdigit() or second.isdigit() else None


def is_open(parts: re.Match[str]) -> bool:
    """Whether the day and the month are both digits before the year, so that either may lead."""
    return not parts["year"] and parts["first"].isdigit() and parts["second"].isdigit()


def settle_order(
    dates: Iterable[re.Match[str]], fitted: Order | None, cite: Callable[[str], str]
) -> Order | None:
    """The order of a column's day and month: the fitted one, or else the one that a date shows.

    Raises if there are two, or none where it matters. `cite` says where a text stands.
    """
    order, witness, doubtful = fitted, None, None
    for parts in filter(is_open, dates):
        first, second = map(int, parts.group("first", "second"))
        if max(first, second) <= len(_MONTHS):
            doubtful = doubtful or (parts.string if first != second else None)
            continue
        shown: Order = "day first" if first > second else "month first"
        if order is None:
            order, witness = shown, parts.string
        elif shown != order:
            other = f"{cite(witness)} has" if witness else "the fitted dates had"
            raise ValueError(f"{cite(parts.string)} has the {shown}, but {other} the {order}")
    if order is None and doubtful:
        raise ValueError(f"{cite(doubtful)} may have the day or the month first")
    return order


def in_iso_form(parts: re.Match[str], order: Order | None = None) -> str:
    """The date as ISO 8601 writes it, whether or not such a day exists."""
    year, month, day = parts.group("year", "month", "day")
    if not year:
        year, month, day = parts.group("last", "first", "second")
        is_day_first = order == "day first" if is_open(parts) else month.isdigit()
        if is_day_first:
            month, day = day, month
    date = f"{year}-{_MONTH_NUMBERS.get(month.lower()) or int(month):02}-{int(day):02}"
    if not parts["hour"]:
        return date
    hour = int(parts["hour"])
    if parts["half"] and hour <= 12:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    return f"{date}T{hour:02}{parts['rest']}{parts['offset'] or ''}"
