"""Finds the times for which the ledger has no data of a cluster, or has only one of its two kinds of source."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from gpuledger.analysis.capacity.groups import time_with_readings
from gpuledger.analysis.usage.source_health import whole_second
from gpuledger.billing.pricing.capacity.declared_capacity import time_with_records
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.service import ClusterHealth, DataGap, Lacking
from gpuledger.model.settings.schema import Settings

# Data that is younger than this may be waiting for the next ingest, and is not yet missed.
_ON_ITS_WAY_MS = 2 * HOUR_MS


def check_clusters(snapshot: Snapshot, settings: Settings, period: Interval, now_ms: int) -> Iterator[ClusterHealth]:
    """Yields each cluster that should have data in the period, with its gaps. The future has no gaps."""
    max_gap_ms, past = settings.telemetry.max_gap_ms, (period[0], min(period[1], now_ms))
    for cluster_id, name in sorted(snapshot.catalog.clusters().items(), key=lambda item: item[1]):
        index = snapshot.index(cluster_id)
        sources: dict[Lacking, list[Interval]] = {
            "records": times.within(time_with_records(index, max_gap_ms), [(0, now_ms)]),
            "readings": times.within(time_with_readings(index, max_gap_ms), [(0, now_ms)]),
        }
        heard = times.union([*sources["records"], *sources["readings"]])
        if past[0] >= past[1] or not _is_expected(heard, past, settings.zone):
            continue
        missing: list[tuple[Lacking, Interval]] = [("all", gap) for gap in _find_gaps([past], heard, now_ms)]
        for kind, own in sources.items():
            if _is_expected(own, past, settings.zone):
                missing += ((kind, gap) for gap in _find_gaps(times.within(heard, [past]), own, now_ms))
        gaps = [
            DataGap(
                cluster=name,
                lacks=kind,
                start=whole_second(start_ms),
                end=whole_second(end_ms),
                hours=round((end_ms - start_ms) / HOUR_MS, 3),
                is_before_first_data=end_ms <= sources.get(kind, heard)[0][0],
            )
            for kind, (start_ms, end_ms) in sorted(missing, key=lambda gap: gap[1])
            if end_ms - start_ms > max_gap_ms
        ]
        yield ClusterHealth(
            cluster=name,
            data_from=whole_second(heard[0][0]),
            data_until=whole_second(heard[-1][1]),
            period_hours=round((past[1] - past[0]) / HOUR_MS, 3),
            missing_hours=round(sum(gap.hours for gap in gaps if gap.lacks == "all"), 3),
            partial_hours=round(sum(gap.hours for gap in gaps if gap.lacks != "all"), 3),
            gaps=gaps,
        )


def _is_expected(heard: list[Interval], period: Interval, zone: ZoneInfo) -> bool:
    """Tells whether a source's data is near enough to the period for it to be missed there.

    As in reconciliation, a source counts as retired once a whole calendar month has passed without it. In the same
    way, it is missed in the month before its first data, and no earlier.
    """

    def month_near(at_ms: int, months: int) -> Interval:
        month = times.month_after(times.month_name(times.local_date(at_ms, zone)), months)
        return times.month_interval(times.first_day(month), zone)

    return bool(heard) and month_near(heard[0][0], -1)[0] < period[1] and period[0] < month_near(heard[-1][1] - 1, 1)[1]


def _find_gaps(wanted: list[Interval], heard: list[Interval], now_ms: int) -> list[Interval]:
    last_ms = heard[-1][1]
    return [gap for gap in times.without(wanted, heard) if gap[0] < last_ms or now_ms - last_ms > _ON_ITS_WAY_MS]
