"""Finds the billed hours that faults made worthless: work that was lost, and time on hardware that was bad.

No hour is in two losses. Which workloads were hurt does not depend on the period that is asked for.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.analysis.reliability.faults import CERTIFICATION, FoundFault
from gpuledger.analysis.reliability.holders import NODE_FAIL, CardHour, Holder, Life, Lives, Place, read_card_hours
from gpuledger.analysis.reliability.sightings import NO_READINGS
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import hostlist, times
from gpuledger.core.times import HOUR_MS, MINUTE_MS, Interval
from gpuledger.model.health import Check
from gpuledger.model.results.faults import Ground

# A fault shows up a scrape or two after the job has died of it.
SEEN_WITHIN_MS = 5 * MINUTE_MS
# A job that hangs is ended by a watchdog or by its user.
_ENDS_WITHIN_MS = HOUR_MS
# These make a node slow or untidy, and end no job.
_NOT_FATAL = (Check.SLOWDOWN, Check.TEMPERATURE, Check.PCIE, Check.PROCESSES, Check.SITE)
# What a server did before it died has been delivered, so none of it is lost.
_SERVERS = ("Deployment", "ReplicaSet", "DaemonSet", "StatefulSet", "LeaderWorkerSet", "InferenceService", "RayService")
_KEYS = ("team", "month", "hour", "workload")


@dataclass(frozen=True, eq=False)
class Incident:
    """One time that a fault struck, or one run that ended as NODE_FAIL for no known fault."""

    cluster_id: int
    node: str | None
    gpu: str | None
    cause: str
    during: Interval
    """The time in which the hardware was bad."""
    fault: FoundFault | None = None
    run: Holder | None = None


class LostWork(NamedTuple):
    """The part of a workload's life that an incident made worthless, on all of the workload's GPUs."""

    incident: Incident
    life: Life
    during: Interval


class Loss(NamedTuple):
    """Some of one hour of one workload."""

    incident: Incident
    ground: Ground
    holder: Holder
    during: Interval
    usage: PricedUsage


class Losses:
    """The losses of one period, which must be whole hours."""

    def __init__(self, biller: Biller, faults: Sequence[FoundFault], period: Interval) -> None:
        self._biller, self._period, self._settings = biller, period, biller.pricing.settings
        self._limit_ms = self._settings.faults.lost_work_ms
        # A job that ends after the period may have lost work in it.
        self._reach = period[0] - _ENDS_WITHIN_MS - SEEN_WITHIN_MS, period[1] + self._limit_ms + _ENDS_WITHIN_MS
        self._lives = Lives(biller.snapshot, self._reach, self._settings.telemetry.max_gap_ms)
        incidents = sorted(self._incidents(faults), key=lambda incident: incident.during[0])
        rows = read_card_hours(biller.snapshot, [self._place(one) for one in incidents], "status = 'held'")
        self._rows = {
            incident: [row for row in own if row.gpu or _is_on_missing_card(incident, row.hour_ms)]
            for incident, own in zip(incidents, rows, strict=True)
        }
        self._holders = {
            incident: list(dict.fromkeys(row.holder for row in own))
            for incident, own in zip(incidents, rows, strict=True)
        }
        """Those who held the hardware, and those on its node whose cards are not known."""
        self._life_of = self._lives.of({holder for own in self._holders.values() for holder in own})
        self.lost_work = self._find_lost_work()
        """The workloads that an incident ended."""

    def __iter__(self) -> Iterator[Loss]:
        yield from self._price_lost_work()
        yield from self._price_bad_hardware()

    def _incidents(self, faults: Sequence[FoundFault]) -> Iterator[Incident]:
        for fault in (one for one in faults if one.symptom.check not in _NOT_FATAL):
            node, gpu = fault.node, fault.symptom.gpu or None
            for start_ms, end_ms in fault.bad:
                if start_ms < self._reach[1] and self._reach[0] <= end_ms:
                    during = start_ms, max(start_ms, min(end_ms, self._biller.pricing.now_ms))
                    yield Incident(node.cluster_id, node.usage_name, gpu, fault.cause, during, fault)

    def _place(self, incident: Incident) -> Place:
        start_ms = max(incident.during[0], self._reach[0]) - SEEN_WITHIN_MS
        end_ms = min(incident.during[1] + 1, self._reach[1])
        return Place(incident.cluster_id, incident.node or "", incident.gpu or "", start_ms, end_ms)

    def _find_lost_work(self) -> dict[Holder, LostWork]:
        found: dict[Holder, LostWork] = {}
        for incident, rows in self._rows.items():
            placed = {row.holder for row in rows}
            for holder in self._holders[incident]:
                life = self._life_of.get(holder)
                if holder in found or not life or (struck_ms := _struck_at(incident, life, holder in placed)) is None:
                    continue
                for member, own in {holder: life, **self._fellow_pods(holder, life, struck_ms)}.items():
                    found.setdefault(member, self._lose(incident, own, struck_ms))
        for run, life in self._lives.with_failed_nodes().items():
            node = hostlist.expand(life.nodes)[0] if hostlist.count(life.nodes) == 1 else None
            incident = Incident(run.cluster_id, node, None, NODE_FAIL, (life.end_ms, life.end_ms), run=run)
            found.setdefault(run, self._lose(incident, life, life.end_ms))
        return found

    def _lose(self, incident: Incident, life: Life, struck_ms: int) -> LostWork:
        return LostWork(incident, life, (max(life.start_ms, min(struck_ms, life.end_ms) - self._limit_ms), life.end_ms))

    def _fellow_pods(self, pod: Holder, life: Life, struck_ms: int) -> dict[Holder, Life]:
        """Returns the pods of the same job that died with this one, since a job of many pods is lost as a whole."""
        # The tasks of a plain Job or a Workflow do not depend on each other.
        if not life.owner or life.owner.partition("/")[0] in ("Job", "CronJob", "Workflow"):
            return {}
        window = struck_ms - SEEN_WITHIN_MS, struck_ms + _ENDS_WITHIN_MS
        return {
            other: own
            for other, own in self._lives.of_same_owner(pod, life.owner, window).items()
            if own.was_cut_short and own.start_ms <= struck_ms and window[0] <= own.end_ms <= window[1]
        }

    def _read(
        self, holders: set[Holder], during: Sequence[Interval], nodes: set[str] | None = None
    ) -> Iterator[tuple[Holder, Interval, PricedUsage]]:
        """Yields some holders' billed usage by the hour, each with its hour. With `nodes`, it is by card too."""
        zone, keys = self._settings.zone, _KEYS if nodes is None else (*_KEYS, "node", "gpu")
        if not holders or not (inside := times.within(during, [self._period])):
            return
        hours = times.hour_start_ms(inside[0][0], zone), times.hour_end_ms(inside[-1][1] - 1, zone)
        for usage in self._biller.lines(hours, keys, (), sorted(holders), None if nodes is None else sorted(nodes)):
            if usage.team is not None and usage.in_books:
                holder = Holder(usage.cluster_id, usage.namespace, usage.workload, usage.uid)
                yield holder, (usage.bucket_ms, times.hour_end_ms(usage.bucket_ms, zone)), usage

    def _price_lost_work(self) -> Iterator[Loss]:
        for holder, hour, usage in self._read(set(self.lost_work), [one.during for one in self.lost_work.values()]):
            incident, life, lost = self.lost_work[holder]
            held = max(hour[0], life.start_ms), min(hour[1], life.end_ms)
            for part in times.within([held], [lost]):
                yield Loss(incident, "lost_work", holder, part, usage.cut_to(part[1] - part[0], held[1] - held[0]))

    def _price_bad_hardware(self) -> Iterator[Loss]:
        claims: dict[tuple[Holder, str | None, str | None, int], list[tuple[Incident, CardHour]]] = defaultdict(list)
        # Any other fault of a whole node, such as a port that is down, leaves its cards fit for some work.
        incidents = [one for one in self._rows if one.gpu or _check_of(one) == CERTIFICATION]
        for incident in incidents:
            for row in self._rows[incident]:
                claims[row.holder, incident.node, row.gpu, row.hour_ms].append((incident, row))
        holders, nodes = {holder for holder, *_ in claims}, {node or "" for _, node, *_ in claims}
        for holder, hour, usage in self._read(holders, [one.during for one in incidents], nodes):
            taken = [self.lost_work[holder].during] if holder in self.lost_work else []
            for incident, row in claims.get((holder, usage.node, usage.gpu, hour[0]), ()):
                held = _time_held(hour, row.minutes, self._life_of.get(holder))
                for part in times.without(times.within([held], [incident.during]), taken):
                    taken.append(part)
                    cut = usage.cut_to(part[1] - part[0], held[1] - held[0])
                    yield Loss(incident, "bad_hardware", holder, part, cut)


def _check_of(incident: Incident) -> str:
    return incident.fault.symptom.check if incident.fault else ""


def _is_on_missing_card(incident: Incident, hour_ms: int) -> bool:
    """Tells whether a GPU that was held on the node, and that no exporter showed, is the faulty card.

    It is if that card had fallen silent while others had not.
    """
    if not incident.gpu or not incident.fault:
        return True
    node, hour = incident.fault.node, [(hour_ms, hour_ms + HOUR_MS)]
    own = node.cards[incident.gpu].seen if incident.gpu in node.cards else []
    return bool(times.without(times.within(hour, node.cards_seen()), own))


def _struck_at(incident: Incident, life: Life, is_placed: bool) -> int | None:
    """Returns when the incident made a workload's work worthless, or None if it did not.

    A workload that is not placed ran on the node, and nothing says whether it had the faulty card.
    """
    start_ms, end_ms = incident.during
    # Without a card, or without an error from the card, it takes the scheduler's word that the job failed.
    is_certain = is_placed and incident.gpu and incident.fault and incident.fault.symptom.code != NO_READINGS
    if not (life.has_failed or (is_certain and life.was_cut_short)) or life.owner.partition("/")[0] in _SERVERS:
        return None
    ends_while_bad = life.end_ms <= end_ms + SEEN_WITHIN_MS
    if life.start_ms > start_ms:
        return life.end_ms if is_placed and life.start_ms < end_ms and ends_while_bad else None
    if _check_of(incident) == CERTIFICATION or life.end_ms > start_ms + _ENDS_WITHIN_MS:
        return None
    if life.has_failed or not life.state:
        return start_ms if life.end_ms >= start_ms - SEEN_WITHIN_MS else None
    return start_ms if life.end_ms >= start_ms and ends_while_bad else None


def _time_held(hour: Interval, minutes: int, life: Life | None) -> Interval:
    """Returns the part of an hour that a usage row covers. A job's time on a card can end before the job does."""
    start_ms, end_ms = (max(hour[0], life.start_ms), min(hour[1], life.end_ms)) if life else hour
    if minutes:
        first_ms = hour[0] + ((minutes & -minutes).bit_length() - 1) * MINUTE_MS
        last_ms = hour[0] + minutes.bit_length() * MINUTE_MS
        start_ms = first_ms if first_ms - start_ms >= MINUTE_MS else start_ms
        end_ms = last_ms if end_ms - last_ms >= MINUTE_MS else end_ms
    return (start_ms, end_ms) if start_ms < end_ms else hour
