"""Figures as people read them, in the terminal and on pages."""

import re
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from math import floor
from zoneinfo import ZoneInfo

UNKNOWN = "-"
_SYMBOLS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}


def number(value: float | None, decimals: int = 1) -> str:
    """Formats a number. A positive one that would round to zero is shown as "<0.1"."""
    if value is None:
        return UNKNOWN
    text = f"{value:,.1f}" if decimals == 1 else f"{value:,.{decimals}f}"
    return f"<{10**-decimals:.{decimals}f}" if 0 < value < 1 and not text.strip("0.") else text


def percent(ratio: float | None, decimals: int = 0) -> str:
    """Formats a ratio. A shortfall is not rounded up to 100%, unless it is as small as the offset of two scrapes."""
    if ratio is None:
        return UNKNOWN
    steps = 100 * 10**decimals
    return f"{(floor(ratio * steps) / steps if 0.99 < ratio < 0.9999 else ratio):.{decimals}%}"


def percent_short_of_all(ratio: float) -> str:
    """Formats a part that is known to be less than the whole, so that it never reads as 100%."""
    return f"{min(floor(ratio * 1000 + 1e-6), 999) / 1000:.1%}"


def duration(seconds: float | None) -> str:
    """Formats a length of time in its two largest units, such as "2h 05m". Days are used from 48 hours on."""
    if seconds is None:
        return UNKNOWN
    minutes, rest = divmod(round(seconds), 60)
    hours, days = minutes // 60, minutes // 1440
    if not minutes:
        return f"{rest}s"
    if not hours:
        return f"{minutes}m {rest:02}s" if rest else f"{minutes}m"
    return f"{days}d {hours % 24:02}h" if days > 1 else f"{hours}h {minutes % 60:02}m"


def money(amount: Decimal | None, currency: str) -> str:
    if amount is None:
        return UNKNOWN
    if currency not in _SYMBOLS:
        return f"{amount:,f} {currency}"
    sign = "-" if amount < 0 else ""
    return f"{sign}{_SYMBOLS[currency]}{amount.copy_abs():,f}"


def rate(price: Decimal | None, currency: str) -> str:
    """Formats a price with at most four decimals, since the price that a pool gives can have many more."""
    shown = None if price is None else round(price, 4)
    return money(price if shown == price else shown, currency)


def moment(value: datetime | str | None, zone: str) -> str:
    if value is None:
        return UNKNOWN
    instant = datetime.fromisoformat(value) if isinstance(value, str) else value
    return f"{instant.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M}"


def time_range(start: datetime, end: datetime, zone: str) -> str:
    """Returns a period as a heading gives it, with the name of its zone."""
    return f"{moment(start, zone)} to {moment(end, zone)} {zone}"


def listed(items: Sequence[str]) -> str:
    """Joins some items as a sentence does: "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def spreadsheet_text(value: object) -> object:
    """Escapes text that starts like a formula, which a spreadsheet would otherwise run."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return value


def printable(text: str) -> str:
    """Escapes control characters, which could move a cursor or start a row, and which PostgreSQL may refuse."""
    if text.isprintable():
        return text
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: f"\\x{ord(match[0]):02x}", text)
