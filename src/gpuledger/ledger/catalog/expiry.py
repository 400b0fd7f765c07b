"""The days whose samples retention has dropped. Their usage can never be metered again, and can only be amended."""

from gpuledger.core.times import DAY_MS, HOUR_MS, Interval, union, within, without
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.model.usage import Unsettled

# This is the fingerprint of a file of facts that keeps what the labels of dropped samples said. "sightings" is the
# stored name for label facts.
LABEL_FACTS_FILE = "sightings"
# This is the fingerprint of an empty file of counters, which stands for those that were dropped.
DROPPED_FILE = "dropped"
# Under any settings, metering an hour needs no sample from further away than this.
MARGIN_MS = 2 * HOUR_MS
_EXPIRED = "expired"
# This kind of state holds each cluster's expired days, by the id of the ingest that was the last when they expired.
_EXPIRED_AFTER = "expired-after"
# This kind of state holds the time that an amendment could not decide, by cluster and day.
_UNSETTLED = "expired-unsettled"
# This kind of state holds, by cluster, how many months were closed when the cluster last got samples, and the days that
# have got samples since that close.
_SAMPLED = "sampled-since-close"


def expired(snapshot: Snapshot, cluster_id: int) -> list[Interval]:
    """Returns a cluster's expired time, which consists of whole UTC days."""
    return snapshot.state.get(_EXPIRED, str(cluster_id), list[Interval]) or []


def add_expired(transaction: Snapshot, cluster_id: int, days: list[Interval]) -> None:
    transaction.state.put(_EXPIRED, str(cluster_id), union([*expired(transaction, cluster_id), *days]))
    after, last_id = _expired_after(transaction, cluster_id), transaction.catalog.last_ingest_id()
    transaction.state.put(_EXPIRED_AFTER, str(cluster_id), after | {last_id: union([*after.get(last_id, []), *days])})


def expired_since(snapshot: Snapshot, cluster_id: int, ingest_id: int) -> list[Interval]:
    """Returns the expired days whose usage may rest on this ingest, which are those that expired after it began."""
    earlier = (
        day for last_id, own in _expired_after(snapshot, cluster_id).items() if last_id < ingest_id for day in own
    )
    return without(expired(snapshot, cluster_id), union(earlier))


def unsettled(snapshot: Snapshot, cluster_id: int, during: Interval) -> list[Unsettled]:
    """Returns the undecided time of the UTC days that the interval touches."""
    if not snapshot.state.has_any(_UNSETTLED):
        return []
    days_ms = range(during[0] - during[0] % DAY_MS, during[1] + HOUR_MS, DAY_MS)
    by_day = (snapshot.state.get(_UNSETTLED, f"{cluster_id} {day_ms}", list[Unsettled]) for day_ms in days_ms)
    return [one for own in by_day for one in own or ()]


def set_unsettled(transaction: Snapshot, cluster_id: int, day: Interval, time: list[Unsettled]) -> None:
    if time:
        transaction.state.put(_UNSETTLED, f"{cluster_id} {day[0]}", time)
    else:
        transaction.state.remove(_UNSETTLED, f"{cluster_id} {day[0]}")


def sampled_since_close(snapshot: Snapshot, cluster_id: int) -> list[Interval]:
    """Returns the days that have samples which no close has seen."""
    closes, days = snapshot.state.get(_SAMPLED, str(cluster_id), tuple[int, list[Interval]]) or (0, [])
    return days if days and closes == len(snapshot.records.closed()) else []


def note_sampled(transaction: Snapshot, cluster_id: int, days: list[Interval]) -> None:
    """Notes that days have got samples since the last close.

    The start of an ingest cannot show whether a close has seen its samples, since the schedule adds to one ingest all
    day.
    """
    known = sampled_since_close(transaction, cluster_id)
    if without(days, known) and (closes := len(transaction.records.closed())):
        transaction.state.put(_SAMPLED, str(cluster_id), (closes, union([*known, *days])))


def forget(transaction: Snapshot, cluster_id: int) -> None:
    """Removes what is stored about a cluster that is being removed, since the next new cluster may get its id."""
    for kind in (_EXPIRED, _EXPIRED_AFTER, _SAMPLED):
        transaction.state.remove(kind, str(cluster_id))
    for name in transaction.state.all(_UNSETTLED, object):
        if name.startswith(f"{cluster_id} "):
            transaction.state.remove(_UNSETTLED, name)


def _expired_after(snapshot: Snapshot, cluster_id: int) -> dict[int, list[Interval]]:
    return snapshot.state.get(_EXPIRED_AFTER, str(cluster_id), dict[int, list[Interval]]) or {}


def without_samples(snapshot: Snapshot, cluster_id: int) -> list[Interval]:
    """Returns the time whose samples may go: the expired days, less the margins that the days beside them need."""
    return [(start_ms + MARGIN_MS, end_ms - MARGIN_MS) for start_ms, end_ms in expired(snapshot, cluster_id)]


def unexpired(snapshot: Snapshot, entries: list[FileEntry]) -> list[FileEntry]:
    """Returns the files that do not overlap an expired day."""
    days = {cluster_id: expired(snapshot, cluster_id) for cluster_id in {entry.cluster_id for entry in entries}}
    return [one for one in entries if not (days[one.cluster_id] and within([one.interval], days[one.cluster_id]))]


def is_expired_usage(snapshot: Snapshot, entry: FileEntry) -> bool:
    """Returns whether this is a file of usage or of token sums that cannot be made again from the evidence."""
    return entry.kind in (FileKind.USAGE, FileKind.TOKENS) and not unexpired(snapshot, [entry])


def around(interval: Interval, margin_ms: int = MARGIN_MS) -> Interval:
    """Returns the interval widened by the margin at both ends."""
    return interval[0] - margin_ms, interval[1] + margin_ms
