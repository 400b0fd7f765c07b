"""Each QOS's usage factor over time, from sacctmgr's list of them and its log of transactions.

The list has only today's factors. The log says when each was set, so a period gets the factors that it had, however
much later it is read.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from gpuledger.core.errors import SourceError
from gpuledger.core.times import DAY_MS, HOUR_MS, Interval
from gpuledger.model.evidence import Kind, Span, Subject, pairs
from gpuledger.sources.slurm.commands import lines_of, listing
from gpuledger.sources.slurm.instants import parse_instant

# Slurm makes this QOS by itself, with a factor of 1, and logs no transaction for it.
_BUILT_IN_QOS = "normal"
_NUMBER = r"\d{1,9}(?:\.\d{1,9})?"
# A change of several QOSs has `||` between their names, so the row cannot simply be split at its delimiters.
_TRANSACTION = re.compile(r"([^|]*)\|(Add|Modify) QOS\|(\(.*?'\)|[^|]*)\|(.*)")
_QUOTED = re.compile(r"'[^']*'")
_FACTOR_SET = re.compile(rf"(?:^|, )usage_factor=({_NUMBER})(?:,|$)")
_PURGE_AFTER = re.compile(r"(\d+) (hour|day|month)")
# A month is counted short, so that nothing is assumed of time whose transactions may be gone.
_PURGE_UNITS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "month": timedelta(days=28)}


class Setting(NamedTuple):
    """A factor, and the instant from which it is known to have been in force. That is 0 for a QOS's first factor."""

    since_ms: int
    factor: Decimal


def read_history(database_settings: Mapping[str, str], now_ms: int) -> dict[str, list[Setting]]:
    """Returns the factors that each QOS has had, oldest first. It raises SourceError if sacctmgr fails."""
    history = _logged_factors()
    log_start_ms = _log_start_ms(database_settings.get("PurgeTXNAfter", "NONE"), now_ms)
    for factor, qos in listing("qos", "UsageFactor,Name"):
        if not re.fullmatch(_NUMBER, factor):
            continue
        logged = history.setdefault(qos, [])
        if qos == _BUILT_IN_QOS and not log_start_ms and (not logged or logged[0].since_ms):
            logged.insert(0, Setting(0, Decimal(1)))
        if not logged and log_start_ms:
            logged.append(Setting(log_start_ms, Decimal(factor)))
        elif not logged or logged[-1].factor != Decimal(factor):
            # The log does not lead to today's factor, so it has lost something, and says nothing for certain.
            history[qos] = [Setting(now_ms - now_ms % HOUR_MS, Decimal(factor))]
    return history


def as_facts(history: Mapping[str, list[Setting]], window: Interval) -> Iterator[tuple[Subject, Span]]:
    """Yields the whole history as seen in a window, since a run that the window lists may reach far outside it."""
    for qos, settings in history.items():
        for since_ms, factor in dict(settings).items():
            detail = pairs(factor=f"{factor.normalize():f}", since_ms=str(since_ms))
            yield Subject(Kind.QOS, qos), Span("usage_factor", detail, "", window[0], window[1], 0)


def _logged_factors() -> dict[str, list[Setting]]:
    arguments = "show", "transactions", "Action=Add QOS,Modify QOS", "format=Time,Action,Where,Info"
    history: dict[str, list[Setting]] = {}
    for row in filter(None, map(_TRANSACTION.fullmatch, lines_of("sacctmgr", "--noheader", "--parsable2", *arguments))):
        time, action, where, changes = row.groups()
        # A description may hold anything, and is in quotes.
        if not (found := _FACTOR_SET.search(_QUOTED.sub("", changes))):
            continue
        at_ms, _ = parse_instant(time)
        if at_ms <= 0:
            raise SourceError(f"sacctmgr gave {time[:40]!r} for the time of a change. Check Slurm's installation.")
        for qos in [where] if action == "Add" else re.findall(r"name='([^']*)'", where):
            is_new = action == "Add" and qos not in history
            history.setdefault(qos, []).append(Setting(0 if is_new else at_ms, Decimal(found[1])))
    return history


def _log_start_ms(purge_after: str, now_ms: int) -> int:
    """Returns the day from which slurmdbd still has every transaction, or 0 if it purges none."""
    if not (found := _PURGE_AFTER.match(purge_after.lower())):
        return 0
    start_ms = now_ms - int(found[1]) * _PURGE_UNITS[found[2]] // timedelta(milliseconds=1)
    return max(min(start_ms + -start_ms % DAY_MS, now_ms - now_ms % HOUR_MS), 1)
