"""Finds the workloads whose work a failure of the hardware made worthless.

Which workloads were hurt does not depend on the period that is asked for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.analysis.reliability.faults import CERTIFICATION, FoundFault
from gpuledger.analysis.reliability.holders import (
    NODE_FAIL,
    CardHour,
    Holder,
    Life,
    Lives,
    Place,
    Stint,
    read_card_hours,
    read_stints,
)
from gpuledger.analysis.reliability.observations import NO_READINGS, new_errors
from gpuledger.analysis.reliability.outages import NOT_READY, times_lost
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import hostlist, times
from gpuledger.core.times import FOREVER_MS, HOUR_MS, MINUTE_MS, Interval
from gpuledger.model.health import Check
from gpuledger.model.xids import XidClass, classify_xid

# A fault shows up a scrape or two after the job has died of it.
_SEEN_WITHIN_MS = 5 * MINUTE_MS
# A job that ends this soon after a fault died of it. A later end takes readings that show a hang.
_ENDS_WITHIN_MS = HOUR_MS
# A program that starts and crashes again keeps a card active for fewer minutes of an hour than this.
_LEAST_WORK_MINUTES = 5
# These make a node slow or untidy, and end no job.
_NOT_FATAL = (Check.SLOWDOWN, Check.TEMPERATURE, Check.PCIE, Check.PROCESSES, Check.SITE)
# A card with one of these needs service, and usually goes on working until then.
_SELDOM_FATAL = (Check.REMAPPED_ROWS, Check.RETIRED_PAGES)
# The tasks of these do not depend on each other.
_SEPARATE_TASKS = ("Job", "CronJob", "Workflow")
# What a server did before it died has been delivered, so none of it is lost.
_SERVERS = ("Deployment", "ReplicaSet", "DaemonSet", "StatefulSet", "LeaderWorkerSet", "InferenceService", "RayService")


@dataclass(frozen=True, eq=False)
class Incident:
    """One time that a fault struck or a Kubernetes node was lost, or one run that ended as NODE_FAIL."""

    cluster_id: int
    node: str | None
    gpu: str | None
    cause: str
    during: Interval
    """The time in which the hardware was bad."""
    fault: FoundFault | None = None
    run: Holder | None = None

    @property
    def check(self) -> str:
        return self.fault.symptom.check if self.fault else ""

    @property
    def is_silence(self) -> bool:
        """Whether the card merely stopped giving readings."""
        return self.fault is not None and self.fault.symptom.code == NO_READINGS


class LostWork(NamedTuple):
    """The part of a workload's life that an incident made worthless, on all of the workload's GPUs."""

    incident: Incident
    life: Life
    during: Interval


class _Sign(Enum):
    """Something that a workload's readings must show, where its end alone does not prove that it was hurt."""

    WAS_AT_WORK = auto()
    """It was working on the hardware when the fault came."""
    STALLED = auto()
    """None of its GPUs worked once the first hour on the bad card was over."""


class _Claim(NamedTuple):
    """A holder that an incident may have ended at some instant."""

    incident: Incident
    holder: Holder
    struck_ms: int
    signs: tuple[_Sign, ...] = ()


class Victims:
    """The incidents that bear on one period, and the workloads that they touched."""

    def __init__(
        self, biller: Biller, nodes: Sequence[NodeEvidence], faults: Sequence[FoundFault], period: Interval
    ) -> None:
        self._biller, self._settings = biller, biller.pricing.settings
        self._limit_ms = self._settings.faults.lost_work_ms
        # A job that ends after the period may have lost work in it.
        self._reach = period[0] - _ENDS_WITHIN_MS - _SEEN_WITHIN_MS, period[1] + self._limit_ms + _ENDS_WITHIN_MS
        self._lives = Lives(biller.snapshot, self._reach, self._settings.telemetry.max_gap_ms)
        incidents = sorted(self._incidents(nodes, faults), key=lambda incident: incident.during[0])
        rows = read_card_hours(biller.snapshot, [self._place(one) for one in incidents], "status = 'held'")
        self.rows = {
            incident: [row for row in own if row.gpu or _is_on_missing_card(incident, row.hour_ms)]
            for incident, own in zip(incidents, rows, strict=True)
        }
        """The hours in which each incident's hardware was held."""
        self._holders = {
            incident: list(dict.fromkeys(row.holder for row in own))
            for incident, own in zip(incidents, rows, strict=True)
        }
        """Those who held the hardware, and those on its node whose cards are not known."""
        self.life_of = self._lives.of({holder for own in self._holders.values() for holder in own})
        self.lost_work = self._find_lost_work()
        """The workloads that an incident ended."""

    def _incidents(self, nodes: Sequence[NodeEvidence], faults: Sequence[FoundFault]) -> Iterator[Incident]:
        for fault in (one for one in faults if one.symptom.check not in _NOT_FATAL):
            node, gpu = fault.node, fault.symptom.gpu or None
            # Silence makes no card bad. It only explains the failure of a job that was working on the card.
            spells = [(fault.start_ms, fault.start_ms)] if fault.symptom.code == NO_READINGS else fault.bad
            for during in self._in_reach(spells):
                yield Incident(node.cluster_id, node.usage_name, gpu, fault.cause, during, fault)
        for node in nodes:
            for during in self._in_reach(times_lost(node, self._settings.telemetry.max_gap_ms)):
                yield Incident(node.cluster_id, node.usage_name, None, NOT_READY, during)

    def _in_reach(self, spells: list[Interval]) -> Iterator[Interval]:
        for start_ms, end_ms in spells:
            if start_ms < self._reach[1] and self._reach[0] <= end_ms:
                yield start_ms, max(start_ms, min(end_ms, self._biller.pricing.now_ms))

    def _place(self, incident: Incident) -> Place:
        start_ms = max(incident.during[0], self._reach[0]) - _SEEN_WITHIN_MS
        end_ms = min(incident.during[1] + 1, self._reach[1])
        return Place(incident.cluster_id, incident.node or "", incident.gpu or "", start_ms, end_ms)

    def _find_lost_work(self) -> dict[Holder, LostWork]:
        jobs = {claim: self._pods_of_job(claim) for claim in self._claims()}
        readings = self._read_doubtful(jobs)
        found: dict[Holder, LostWork] = {}
        for claim, members in jobs.items():
            if claim.holder not in found and all(self._shows(sign, claim, readings[claim]) for sign in claim.signs):
                for member, life in members.items():
                    found.setdefault(member, self._lose(claim.incident, life, claim.struck_ms))
        for run, life in self._lives.with_failed_nodes().items():
            node = hostlist.expand(life.nodes)[0] if hostlist.count(life.nodes) == 1 else None
            incident = Incident(run.cluster_id, node, None, NODE_FAIL, (life.end_ms, life.end_ms), run=run)
            found.setdefault(run, self._lose(incident, life, life.end_ms))
        return found

    def _claims(self) -> Iterator[_Claim]:
        for incident, rows in self.rows.items():
            placed = {row.holder for row in rows}
            for holder in self._holders[incident]:
                life = self.life_of.get(holder)
                if life and (claim := _claim_of(incident, holder, life, holder in placed)):
                    yield claim

    def _lose(self, incident: Incident, life: Life, struck_ms: int) -> LostWork:
        return LostWork(incident, life, (max(life.start_ms, min(struck_ms, life.end_ms) - self._limit_ms), life.end_ms))

    def _pods_of_job(self, claim: _Claim) -> dict[Holder, Life]:
        """Returns the holder and the pods of its job that died with it, since a job of many pods is lost as a whole."""
        life, struck_ms = self.life_of[claim.holder], claim.struck_ms
        if not life.owner or life.kind in _SEPARATE_TASKS:
            return {claim.holder: life}
        window = struck_ms - _SEEN_WITHIN_MS, max(struck_ms + _ENDS_WITHIN_MS, life.end_ms + _SEEN_WITHIN_MS)
        return {claim.holder: life} | {
            other: own
            for other, own in self._lives.of_same_owner(claim.holder, life.owner, window).items()
            if own.was_cut_short and own.start_ms <= struck_ms and window[0] <= own.end_ms <= window[1]
        }

    def _read_doubtful(self, jobs: dict[_Claim, dict[Holder, Life]]) -> dict[_Claim, list[CardHour]]:
        """Returns, for each claim that needs some sign, the hours of all its GPUs from just before the incident."""
        readings: dict[_Claim, list[CardHour]] = {claim: [] for claim in jobs if claim.signs}
        asked = [
            (claim, Stint(*holder, max(life.start_ms, claim.incident.during[0] - _SEEN_WITHIN_MS), life.end_ms))
            for claim in readings
            for holder, life in jobs[claim].items()
        ]
        found = read_stints(self._biller.snapshot, [stint for _, stint in asked])
        for (claim, _), rows in zip(asked, found, strict=True):
            readings[claim] += rows
        return readings

    def _shows(self, sign: _Sign, claim: _Claim, rows: list[CardHour]) -> bool:
        fault_ms = claim.incident.during[0]
        if sign is _Sign.WAS_AT_WORK:
            before = fault_ms - _SEEN_WITHIN_MS, fault_ms + MINUTE_MS
            on_card = (row for row in rows if claim.incident.gpu in (None, row.gpu))
            return any(row.working_minutes & row.mask_of(*before) for row in on_card)
        since_ms = max(fault_ms, self.life_of[claim.holder].start_ms) + _ENDS_WITHIN_MS
        later = [row for row in rows if row.hour_ms + HOUR_MS > since_ms]
        # Readings that are missing, or are yet to be ingested, show no stall.
        hours_read = {row.hour_ms for row in later if row.activity is not None}
        return 2 * len(hours_read) > len({row.hour_ms for row in later}) and all(
            (row.live_minutes(self._settings.waste) & row.mask_of(since_ms, FOREVER_MS)).bit_count()
            < _LEAST_WORK_MINUTES
            for row in later
        )


def _is_on_missing_card(incident: Incident, hour_ms: int) -> bool:
    """Tells whether a GPU that was held on the node, and that no exporter showed, is the faulty card.

    It is if that card had fallen silent while others had not.
    """
    if not incident.gpu or not incident.fault:
        return True
    node, hour = incident.fault.node, [(hour_ms, hour_ms + HOUR_MS)]
    own = node.cards[incident.gpu].seen if incident.gpu in node.cards else []
    return bool(times.without(times.within(hour, node.cards_seen()), own))


def _claim_of(incident: Incident, holder: Holder, life: Life, is_placed: bool) -> _Claim | None:
    """Returns the claim of a workload that ended as if the incident had hurt it.

    A workload that is not placed ran on the node, and nothing says whether it had the faulty card.
    """
    start_ms, end_ms = incident.during
    if not life.was_cut_short or life.kind in _SERVERS:
        return None
    ends_while_bad = life.end_ms <= end_ms + _SEEN_WITHIN_MS
    ran_at_start = life.start_ms <= start_ms <= life.end_ms
    if not incident.fault:
        # Kubernetes deletes the pods of a lost node, and seldom calls them failed.
        return _Claim(incident, holder, start_ms) if life.state and ran_at_start and ends_while_bad else None
    ends_soon = life.end_ms <= start_ms + _ENDS_WITHIN_MS
    if incident.is_silence:
        is_hurt = life.has_failed and ran_at_start and ends_soon
        return _Claim(incident, holder, start_ms, (_Sign.WAS_AT_WORK,)) if is_hurt else None
    if incident.check == Check.INFINIBAND and not _may_span_nodes(life):
        return None
    is_exposed = is_placed and incident.check not in _SELDOM_FATAL
    # Without a card, or with a fault that jobs outlive, it takes the scheduler's word that the job failed.
    has_died = life.has_failed or (is_exposed and incident.gpu)
    if life.start_ms > start_ms:
        # A job that was cancelled or ran out of time may have done all its work on its other cards.
        signs = () if life.has_failed or life.end_ms <= life.start_ms + _ENDS_WITHIN_MS else (_Sign.STALLED,)
        was_given_it = is_placed and life.start_ms < end_ms
        return _Claim(incident, holder, life.end_ms, signs) if has_died and was_given_it and ends_while_bad else None
    if incident.check == CERTIFICATION or not _was_seen_to_begin(incident.fault):
        return None
    if not ends_soon:
        may_hang = is_exposed and ends_while_bad
        return _Claim(incident, holder, start_ms, (_Sign.WAS_AT_WORK, _Sign.STALLED)) if may_hang else None
    if life.has_failed or not life.state:
        is_hurt = life.end_ms >= start_ms - _SEEN_WITHIN_MS and not _died_of_own_error(incident.fault, life, start_ms)
    else:
        is_hurt = ran_at_start and ends_while_bad
    return _Claim(incident, holder, start_ms) if has_died and is_hurt else None


def _may_span_nodes(life: Life) -> bool:
    """Tells whether a workload is a run on several nodes, or a pod that may have fellows on others."""
    return hostlist.count(life.nodes) > 1 if life.nodes else bool(life.owner) and life.kind not in _SEPARATE_TASKS


def _was_seen_to_begin(fault: FoundFault) -> bool:
    """Tells whether a fault's start is when it struck. A state that the very first check found may be of any age."""
    node, symptom = fault.node, fault.symptom
    checks = [one for one in node.spans("checked") if one.get("check") == symptom.check]
    checks += (one for one in node.spans("gauge") if (one.get("gpu"), one.get("code")) == (symptom.gpu, symptom.code))
    return symptom.is_event or any(one.first_ms < fault.start_ms for one in checks)


def _died_of_own_error(fault: FoundFault, life: Life, fault_ms: int) -> bool:
    """Tells whether a workload was over before the fault came, and had ended with an application's XID on the card."""
    card = fault.node.cards.get(fault.symptom.gpu)
    if card is None or life.end_ms + MINUTE_MS >= fault_ms:
        return False
    last = (one for one in new_errors(card) if -_SEEN_WITHIN_MS <= one.first_ms - life.end_ms <= MINUTE_MS)
    return any(classify_xid(int(one.get("code"))).kind == XidClass.APPLICATION for one in last)
