"""Adds to a warning about the whole fleet the node, the workload and the time where a reader should look first."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from gpuledger.analysis.usage.findings import find_watched_clusters
from gpuledger.core import formatting, times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.usage import BUCKET, UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot
from gpuledger.model.usage import Status

# For each code, this is the SQL for the time in a usage row that the finding is about.
_TIME_CONCERNED = {
    "unknown_time": "if(status = 'unknown', time_us, 0)",
    "label_outside_record": "if(status != 'held', disowned_us, 0)",
    "held_without_card": "if(status = 'held' AND gpu IS NULL AND scheduler = '', time_us - described_us, 0)",
}


def add_places(findings: Iterable[Finding], snapshot: Snapshot, period: Interval, zone: str) -> Iterator[Finding]:
    """Yields the findings, and adds to some warnings where and when the time that they concern was.

    The place is looked for in the whole fleet, so this is not for the findings of a filtered report.
    """
    for finding in findings:
        place = ""
        if finding.severity == "warning" and finding.code == "low_coverage":
            place = _describe_least_measured(snapshot, period, ZoneInfo(zone))
        elif finding.severity == "warning" and finding.code in _TIME_CONCERNED:
            place = _describe_place(snapshot, period, finding.code, zone)
        yield replace(finding, message=finding.message + place)


def _usage_during(snapshot: Snapshot, during: Interval) -> UsageFiles:
    return UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE, during), during)


def _describe_least_measured(snapshot: Snapshot, period: Interval, zone: ZoneInfo) -> str:
    """Names the day with the most unmeasured time, and the workload that had most of it on that day.

    Low coverage can last for months, so this asks only what rollups can answer, and reads no hourly rows.
    """
    days = {at_ms: times.midnight_ms(times.local_date(at_ms, zone), zone) for at_ms in times.hour_starts(*period, zone)}
    if not (worst_day := _find_least_measured(snapshot, period, [BUCKET], days)):
        return ""
    hours_ms = [at_ms for at_ms, day_ms in days.items() if day_ms == worst_day[BUCKET]]
    during = hours_ms[0], times.hour_end_ms(hours_ms[-1], zone)
    if not (row := _find_least_measured(snapshot, during, ["cluster_id", "namespace", "workload"], {})):
        return ""
    records = snapshot.index(row["cluster_id"]).workloads_called(row["workload"])
    nodes = some_of(one.node for one in records if one.node and one.namespace == row["namespace"])
    workload = f"{row['namespace']}/{row['workload']}" if row["namespace"] else f"job {row['workload']}"
    where = f"on {nodes} for {workload}" if nodes else f"for {workload}"
    return f" The largest part is {where}, on {times.local_date(hours_ms[0], zone)}."


def _find_least_measured(
    snapshot: Snapshot, during: Interval, by: list[str], buckets: dict[int, int]
) -> dict[str, Any] | None:
    """Returns the values of the group that has the most held time without an activity reading."""
    unmeasured_us: Counter[tuple[Any, ...]] = Counter()
    query = UsageQuery(during, by, ["time_us", "activity_measured_us"], buckets)
    for row in _usage_during(snapshot, during).groups(query):
        if row["status"] == Status.HELD:
            unmeasured_us[tuple(row[key] for key in by)] += row["time_us"] - row["activity_measured_us"]
    worst = min(unmeasured_us, key=lambda values: (-unmeasured_us[values], values), default=None)
    return None if worst is None else dict(zip(by, worst, strict=True))


def _describe_place(snapshot: Snapshot, period: Interval, code: str, zone: str) -> str:
    watched = ", ".join(map(str, find_watched_clusters(snapshot))) or "NULL"
    rows = _usage_during(snapshot, period).rows(
        f"""
        SELECT node, namespace, workload, min(hour_ms) AS first_hour_ms, max(hour_ms) AS last_hour_ms
        FROM (
            SELECT *, if(cluster_id IN ({watched}), listed_us, 0) AS described_us, {_TIME_CONCERNED[code]} AS own_us
            FROM usage
        ) WHERE own_us > 0 AND node IS NOT NULL
        GROUP BY node, namespace, workload ORDER BY sum(own_us) DESC, node, namespace, workload LIMIT 1
        """
    )
    if not rows:
        return ""
    row = rows[0]
    edges_ms = row["first_hour_ms"], row["last_hour_ms"] + HOUR_MS
    first, last = (formatting.moment(times.to_datetime(edge_ms), zone) for edge_ms in edges_ms)
    workload = "/".join(filter(None, (row["namespace"], row["workload"])))
    whose = f" for {workload}" if workload else ""
    return f" The largest part is on {row['node']}{whose}, between {first} and {last}."
