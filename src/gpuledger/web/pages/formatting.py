"""Formats figures and periods for the pages. They look as on the command line, but unknown is written out."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from markupsafe import Markup, escape

from gpuledger.core import times

UNKNOWN = Markup('<span class="unknown">unknown</span>')


def or_unknown(format_value: Callable[..., str]) -> Callable[..., str]:
    return lambda value, *more: UNKNOWN if value is None else format_value(value, *more)


def share(part: Any, whole: Any) -> float | None:
    return float(part) / float(whole) if part is not None and whole else None


def day_name(day: date) -> str:
    return f"{day.day} {day:%b %Y}"


def day_before(day: str) -> str:
    """Returns the last day of a period that ends at the start of this one, or "" if the text is not a date."""
    try:
        return str(date.fromisoformat(day) - timedelta(days=1))
    except (ValueError, OverflowError):
        return ""


def month_name(month: str) -> str:
    return f"{times.first_day(month):%B %Y}"


def period_name(start: datetime, end: datetime, zone: str) -> str:
    """Returns a period as a page shows it. A range of whole days ends with the last day that is included."""
    start, end = (edge.astimezone(ZoneInfo(zone)) for edge in (start, end))
    if start.time() != time() or end.time() != time():
        return f"{day_name(start)} {start:%H:%M} to {day_name(end)} {end:%H:%M}"
    first, last = start.date(), end.date() - timedelta(days=1)
    if first.day == end.day == 1 and first == last.replace(day=1):
        return f"{first:%B %Y}"
    return day_name(first) if first == last else f"{day_name(first)} to {day_name(last)}"


def with_code(text: str) -> Markup:
    """Escapes a remedy, and marks as code the commands that it has in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
