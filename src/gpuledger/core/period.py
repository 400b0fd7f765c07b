"""The period that a command works on, as people write it."""

import re
from dataclasses import dataclass
from datetime import date, datetime
from zoneinfo import ZoneInfo

from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.times import Interval


@dataclass(frozen=True, kw_only=True)
class Period:
    """A period, given as `month="2026-11"`, as `last="7d"`, or as `start` with an optional, exclusive `end`."""

    month: str | None = None
    last: str | None = None
    start: str | date | datetime | None = None
    end: str | date | datetime | None = None


class AllData(Period):
    """The extent of a ledger's data, standing in for a period that nobody named."""


def resolve(period: Period, zone: ZoneInfo, now_ms: int) -> Interval:
    """Returns the interval that a period means. An open end is the end of the hour that is now running."""
    given = [period.month, period.last, period.start if period.start is not None else period.end]
    if sum(form is not None for form in given) != 1:
        raise InputError("Give the period in one way: --month 2026-11, or --last 7d, or --from and --to.")
    running_hour_end = times.hour_end_ms(now_ms, zone)
    if period.month is not None:
        return times.month_interval(times.first_day(parse_month(period.month, "--month")), zone)
    if period.last is not None:
        try:
            length_ms = times.parse_duration_ms(period.last)
        except InputError as error:
            raise InputError(f"--last {error}") from None
        if not length_ms:
            raise InputError(f"--last {period.last} is empty. Give a length such as 24h or 7d.")
        return times.hour_start_ms(max(running_hour_end - length_ms, times.EARLIEST_MS), zone), running_hour_end
    if period.start is None:
        raise InputError("--to needs --from. Give both, or --from alone for everything since.")
    start = instant_ms(period.start, zone, "--from")
    end = running_hour_end if period.end is None else instant_ms(period.end, zone, "--to")
    if end <= start:
        raise InputError(
            f"The period is empty: it ends at {times.rfc3339(end, zone)} and starts at {times.rfc3339(start, zone)}. "
            "--to is exclusive, so for one day give the day after."
        )
    return start, end


def require_whole_hours(interval: Interval, zone: ZoneInfo) -> None:
    for edge in interval:
        if (before := times.hour_start_ms(edge, zone)) != edge:
            raise InputError(
                f"Usage is kept by the hour, and {times.rfc3339(edge, zone)} is not a whole hour in {zone.key}. "
                f"Use {times.rfc3339(before, zone)} or {times.rfc3339(times.hour_end_ms(edge, zone), zone)}."
            )


def parse_month(text: str, place: str = "The month") -> str:
    """Returns a month as YYYY-MM. `place` names the option or value in the error message."""
    match = re.fullmatch(r"(20\d\d)-(0?[1-9]|1[0-2])", text.strip())
    if not match:
        raise InputError(f"{place} {text!r} cannot be read. Write it as 2026-11.")
    return f"{match[1]}-{int(match[2]):02}"


def instant_ms(value: str | date | datetime, zone: ZoneInfo, flag: str) -> int:
    try:
        moment = datetime.fromisoformat(value.strip().upper() if isinstance(value, str) else value.isoformat())
    except ValueError:
        raise InputError(
            f"{flag} {value!r} is not a time. Write a date such as 2026-11-01, or 2026-11-01T08:00:00Z."
        ) from None
    if not 1970 <= moment.year <= 2200:
        raise InputError(f"{flag} {value!r} is out of range. Give a year from 1970 to 2200.")
    return times.to_ms(moment if moment.tzinfo else moment.replace(tzinfo=zone))
