"""Splits a line of the kernel's log into its message and what /dev/kmsg, dmesg, journalctl or syslog put before it."""

import re
import time
from datetime import datetime
from typing import NamedTuple

from gpuledger.core.times import DAY_MS

# A priority above 7 marks a message that a program wrote, and not the kernel.
_HIGHEST_KERNEL_PRIORITY = 7
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

_RECORD = re.compile(r"(?P<priority>\d+),\d+,(?P<microseconds>\d+),[^;]*;")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_ISO_TIME = rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?"
# journalctl writes the month in the user's language, and with -o short-full a weekday and a zone.
_DATE = rf"{_ISO_TIME}|\S{{2,6}} +\d\d? {_CLOCK}|\S{{2,4}} {_ISO_TIME} [A-Z]{{3,5}}"
# Each part is optional.
_PREFIX = re.compile(
    r"(?:<(?P<priority>\d+)>|(?P<facility>[a-z]{3,8}\d?) *:[a-z]{3,6} *: )?"
    rf"(?:(?P<date>{_DATE}) )?(?P<tag>(?:(?P<host>[^\s:\[]+) )?kernel: )?"
    r"(?:\[(?P<stamp>[^\]]{1,40})\](?: ?\[ *[TC]\d+\])? (?P<late_tag>(?:(?P<late_host>[^\s:]+) )?kernel: )?)?"
)
# rsyslog puts this around a message that came several times. The first of them may be in an earlier file.
_REPEATED = re.compile(r"message repeated \d+ times?: \[ ?(?:\[ *\d+\.\d+\] )?")
_CALENDAR_TIME = re.compile(rf"(?:\w{{3}} )?({'|'.join(_MONTHS)}) +(\d+) (\d\d):(\d\d):(\d\d)(?:\.\d+)?(?: (\d{{4}}))?")


class Message(NamedTuple):
    text: str
    stamp: str
    """The time as the log writes it, or "" if it has none."""
    host: str | None = None
    """The host that syslog or journalctl names, or "" if they name none. It is None in any other form."""


def parse_line(line: str) -> Message | None:
    """Returns the message on a line, or None if the line shows that a program wrote it."""
    if record := _RECORD.match(line):
        message = Message(line[record.end() :], f"{record['microseconds'][:20]}e-6")
        return message if _is_kernels(record["priority"]) else None
    prefix = _PREFIX.match(line)
    assert prefix is not None
    date, is_tagged = prefix["date"] or "", prefix["tag"] or prefix["late_tag"]
    # Only dmesg writes a date and no tag, and it puts a comma before the microseconds.
    is_programs = date and "," not in date and not is_tagged
    if is_programs or prefix["facility"] not in (None, "kern") or not _is_kernels(prefix["priority"] or "0"):
        return None
    host = prefix["host"] or prefix["late_host"] or "" if is_tagged else None
    text = line[prefix.end() :]
    if is_tagged and (repeated := _REPEATED.match(text)):
        text = text[repeated.end() :].removesuffix("]")
    return Message(text, date or (prefix["stamp"] or "").strip(), host)


def _is_kernels(priority: str) -> bool:
    return int(priority[:9]) <= _HIGHEST_KERNEL_PRIORITY


def time_of(stamp: str, zero_ms: int, latest_ms: int) -> int:
    """Returns the time of a stamp. One that is missing, unreadable or in the future counts as `latest_ms`."""
    try:
        if re.fullmatch(r"[\d.]+(e-6)?", stamp):
            at_ms = zero_ms + round(float(stamp) * 1000)
        elif calendar := _CALENDAR_TIME.fullmatch(stamp):
            month, *numbers, year = calendar.groups()
            day, hour, minute, second = map(int, numbers)
            # Syslog leaves the year out, so it is the latest one that does not put the message in the future.
            this_year = time.localtime(latest_ms / 1000).tm_year
            years = [int(year)] if year else [this_year, this_year - 1]
            fields = ((one, _MONTHS.index(month) + 1, day, hour, minute, second, 0, 0, -1) for one in years)
            times_ms = [round(time.mktime(one) * 1000) for one in fields]
            at_ms = times_ms[0] if times_ms[0] <= latest_ms + DAY_MS else times_ms[-1]
        else:
            at_ms = round(datetime.fromisoformat(stamp).timestamp() * 1000)
    except (ValueError, OverflowError):
        return latest_ms
    return min(at_ms, latest_ms) if at_ms > 0 else latest_ms
