"""Finds the intervals in which the source that bills a cluster said nothing."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.witnesses import Witnesses
from gpuledger.core import times
from gpuledger.core.times import FOREVER_MS, HOUR_MS, MINUTE_MS, Interval

# In a period that is still running, the newest data may be waiting for a daily ingest.
_NOT_YET_INGESTED_MS = 26 * HOUR_MS
# A server that was read a moment ago may not have received its newest samples yet.
_SERVER_LAG_MS = 15 * MINUTE_MS


class Source(Enum):
    KUBE_STATE_METRICS = auto()
    SACCT = auto()
    EXPORTERS = auto()


class Silence(NamedTuple):
    source: Source
    stopped_ms: int
    """When the source was last heard, which may be before the scope."""
    during: Interval
    """The part of the silence that counts, within the scope."""


def find_silences(scope: Scope, witnesses: Witnesses) -> Iterator[Silence]:
    """Yields the silences of each source. The exporters' silence counts only where no scheduler's records bill."""
    for silence in _silences_of(scope, witnesses, Source.KUBE_STATE_METRICS, witnesses.scraped_records):
        if silence.stopped_ms not in witnesses.watch_ends:
            yield silence
    yield from _silences_of(scope, witnesses, Source.SACCT, witnesses.saved_records)
    if times.without([(scope.during[0], min(scope.during[1], scope.now_ms))], witnesses.records):
        for silence in _silences_of(scope, witnesses, Source.EXPORTERS, witnesses.telemetry):
            if not times.within([(silence.stopped_ms - MINUTE_MS, silence.stopped_ms + 1)], witnesses.records):
                yield from (
                    silence._replace(during=part) for part in times.without([silence.during], witnesses.records)
                )


def find_unwatched_time(scope: Scope, witnesses: Witnesses) -> list[Interval]:
    """Returns the silences of Kubernetes that began when a watch of its API server broke off."""
    if not witnesses.watch_ends:
        return []
    heard = witnesses.scraped_records
    between = [scope.clip(end, start) for (_, end), (start, _) in pairwise(heard) if end in witnesses.watch_ends]
    # The newest changes are always on their way to the ledger, so the last silence counts only once it is long.
    last = _silences_of(scope, witnesses, Source.KUBE_STATE_METRICS, heard[-1:])
    return [*filter(None, between), *(one.during for one in last if one.stopped_ms in witnesses.watch_ends)]


def find_telemetry_awaited_ms(scope: Scope, witnesses: Witnesses) -> int:
    """Returns from when telemetry is merely on its way, as a watch of the API server runs ahead of a server's reads."""
    is_running = scope.period_end_ms is None or scope.period_end_ms > scope.now_ms
    if not (is_running and witnesses.watch_ends and witnesses.telemetry):
        return FOREVER_MS
    newest_ms = witnesses.telemetry[-1][1]
    return newest_ms if scope.now_ms - newest_ms < _NOT_YET_INGESTED_MS else FOREVER_MS


def find_servers_read(witnesses: Witnesses, during: Interval) -> list[str]:
    """Returns the servers that were asked about some of the interval, and so answered with nothing."""
    return [
        server
        for server, windows in sorted(witnesses.servers_read.items())
        if sum(times.overlap_ms(window, during) for window in windows) > _SERVER_LAG_MS
    ]


def _silences_of(scope: Scope, witnesses: Witnesses, source: Source, heard: list[Interval]) -> Iterator[Silence]:
    for stopped_ms, resumed_ms in times.without([(heard[0][0], FOREVER_MS)], heard) if heard else ():
        if not scope.clip(stopped_ms, resumed_ms):
            continue
        if resumed_ms == FOREVER_MS:
            resumed_ms = _find_end_of_doubt(scope, witnesses, source, stopped_ms)
        during = scope.clip(stopped_ms, resumed_ms)
        if during and during[1] - stopped_ms > scope.settings.telemetry.max_gap_ms:
            yield Silence(source, stopped_ms, during)


def _find_end_of_doubt(scope: Scope, witnesses: Witnesses, source: Source, stopped_ms: int) -> int:
    """Returns until when the silence counts, for a source that has not been heard again."""
    if scope.period_end_ms is None:
        # Saved records end with their last job, and say nothing of a stop.
        return stopped_ms if source is Source.SACCT else witnesses.any_data[-1][1]
    if scope.period_end_ms > scope.now_ms and scope.now_ms - stopped_ms < _NOT_YET_INGESTED_MS:
        servers = [] if source is Source.SACCT else find_servers_read(witnesses, (stopped_ms, scope.now_ms))
        return max((witnesses.servers_read[server][-1][1] for server in servers), default=stopped_ms)
    # A cluster that was retired would otherwise be a break in every month to come.
    month = times.month_name(times.local_date(stopped_ms - 1, scope.settings.zone))
    _, retired_ms = times.month_interval(times.first_day(times.month_after(month)), scope.settings.zone)
    return min(retired_ms, times.hour_start_ms(scope.now_ms, scope.settings.zone))
