"""Joins what the schedulers, the faults and a site's own table say of one node into its outages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.analysis.reliability.faults import FoundFault
from gpuledger.analysis.reliability.members import Member
from gpuledger.core import times
from gpuledger.core.times import FOREVER_MS, HOUR_MS, MINUTE_MS, Interval
from gpuledger.metering.spans import Timeline, by_fact, observed_timeline
from gpuledger.model.evidence import Pairs
from gpuledger.model.health import Check

NOT_READY = "NotReady"
# A node is not Ready for some minutes while it joins the cluster, and while it is taken away.
_JOINS_WITHIN_MS = 15 * MINUTE_MS
# A cordoned node that stays away for longer than this was not merely rebooted.
_REBOOTS_WITHIN_MS = HOUR_MS
_PLANNED_STATES = ("maintenance", "powered down")
# These are planned by themselves, and part of the repair where they follow an outage.
_FOLLOW_UP_STATES = ("rebooting", "certification")
# Of an outage's causes, the one from the source that is first here is reported.
_TABLE, _FAULT, _SCHEDULER, _FOLLOW_UP = range(4)


class _Spell(NamedTuple):
    """Time out of service by one source."""

    start_ms: int
    end_ms: int
    source: int
    cause: str = ""
    gpu: str = ""
    is_open: bool = False
    """The node was not seen to come back, and `end_ms` is only where the source's knowledge ends."""


class Outage(NamedTuple):
    """One unbroken time out of service, cut to the period. It can be an instant."""

    during: Interval
    cause: str
    gpu_ms: int | None
    """The GPU time that was lost, or None if the node's size is not known. A card's fault loses only that card."""
    repair_ms: int | None
    """Its whole length, with any part before the period, or None if it did not end within the period."""


class Downtime(NamedTuple):
    outages: list[Outage]
    up_ms: int
    planned_ms: int


def find_downtime(member: Member, faults: Sequence[FoundFault], period: Interval, max_gap_ms: int) -> Downtime:
    """Returns a node's outages that overlap the period, which must end no later than the ledger's knowledge does."""
    spells = [*_from_table(member), *_from_faults(member, faults), *_from_schedulers(member, max_gap_ms)]
    outages = [outage for group in _join(spells) if (outage := _as_outage(group, member.gpus, period))]
    down = [outage.during for outage in outages]
    events = member.node.spans("out_of_service")
    planned = [(one.first_ms, one.last_ms) for one in events if one.get("state") in _PLANNED_STATES]
    planned += [spell[:2] for spell in spells if spell.source == _FOLLOW_UP]
    planned = times.without(times.within(planned, [period]), down)
    up = times.without(times.within(member.watched, [period]), [*down, *planned])
    return Downtime(outages, _length_ms(up), _length_ms(planned))


def _from_table(member: Member) -> Iterator[_Spell]:
    """Yields the rows of tables. One with no end gives way to a row with the same start that has one."""
    rows = [(int(one.get("since_ms")), one.get("until_ms"), one.get("cause")) for one in member.node.spans("outage")]
    closed = {start_ms for start_ms, until, _ in rows if until}
    for start_ms, until, cause in rows:
        if until or start_ms not in closed:
            yield _Spell(start_ms, int(until or FOREVER_MS), _TABLE, cause)


def _from_faults(member: Member, faults: Sequence[FoundFault]) -> Iterator[_Spell]:
    for fault in (one for one in faults if one.symptom.check != Check.PROCESSES):
        ends_ms = {end_ms for _, end_ms in fault.bad}
        for start_ms, end_ms in times.within(fault.bad, member.existed):
            yield _Spell(start_ms, end_ms, _FAULT, fault.cause, fault.symptom.gpu, is_open=end_ms not in ends_ms)


def _from_schedulers(member: Member, max_gap_ms: int) -> Iterator[_Spell]:
    def spell(start_ms: int, end_ms: int, source: int, cause: str) -> _Spell:
        # A certification's time is stored only once it is over.
        is_over = cause == "certification" or bool(times.within([(end_ms, end_ms + 1)], member.scheduled))
        return _Spell(start_ms, end_ms, source, cause, is_open=not is_over)

    node = member.node
    events = node.spans("out_of_service")
    maintenance = times.union((one.first_ms, one.last_ms) for one in events if one.get("state") == "maintenance")
    for event in events:
        if (state := event.get("state")) not in _PLANNED_STATES:
            source = _FOLLOW_UP if state in _FOLLOW_UP_STATES else _SCHEDULER
            # A node that is taken down for maintenance has failed only if it is still down afterwards.
            start_ms = next((end for start, end in maintenance if start <= event.first_ms < end), event.first_ms)
            if start_ms < event.last_ms:
                yield spell(start_ms, event.last_ms, source, event.get("reason") or state)
    lost = times_lost(node, max_gap_ms)
    yield from (spell(*during, _SCHEDULER, NOT_READY) for during in lost)
    away = [during for fact in ("cordoned", "down") for during in _times_true(_observed(node, fact, max_gap_ms))]
    yield from (spell(*during, _FOLLOW_UP, NOT_READY) for during in times.without(away, lost))


def times_lost(node: NodeEvidence, max_gap_ms: int) -> list[Interval]:
    """Returns when a Kubernetes node was not Ready, other than as it joined or left, or was cordoned and rebooted."""
    timeline = _observed(node, "down", max_gap_ms)
    if not (not_ready := _times_true(timeline)):
        return []
    cordons = _times_true(_observed(node, "cordoned", max_gap_ms))
    return [
        (start_ms, end_ms)
        for start_ms, end_ms in not_ready
        if (timeline[0][0] < start_ms and end_ms < timeline[-1][1]) or end_ms - start_ms > _JOINS_WITHIN_MS
        if end_ms - start_ms > _REBOOTS_WITHIN_MS
        or not any(since_ms < start_ms <= until_ms for since_ms, until_ms in cordons)
    ]


def _observed(node: NodeEvidence, fact: str, max_gap_ms: int) -> Timeline[Pairs]:
    return observed_timeline(by_fact(node.spans(fact), max_gap_ms).get(fact, []), max_gap_ms)


def _times_true(timeline: Timeline[Pairs]) -> list[Interval]:
    return times.union((start, end) for start, end, detail in timeline if dict(detail).get("value") != "0")


def _join(spells: list[_Spell]) -> Iterator[list[_Spell]]:
    """Yields the spells that overlap or touch. A follow-up only prolongs an outage, and never begins one."""
    group: list[_Spell] = []
    end_ms = 0
    follow_ups = times.union(spell[:2] for spell in spells if spell.source == _FOLLOW_UP)
    open_ends_ms = {spell.end_ms for spell in spells if spell.is_open}
    for spell in sorted(one for one in spells if one.source != _FOLLOW_UP):
        if group and spell.start_ms > end_ms:
            yield group
            group = []
        end_ms = max(end_ms, spell.end_ms) if group else spell.end_ms
        group.append(spell)
        for start_ms, until_ms in follow_ups:
            if start_ms <= end_ms and until_ms > spell.start_ms:
                group.append(
                    _Spell(max(start_ms, spell.start_ms), until_ms, _FOLLOW_UP, is_open=until_ms in open_ends_ms)
                )
                end_ms = max(end_ms, until_ms)
    if group:
        yield group


def _as_outage(group: list[_Spell], gpus: int | None, period: Interval) -> Outage | None:
    start_ms, end_ms = group[0].start_ms, max(spell.end_ms for spell in group)
    if not (period[0] <= start_ms < period[1] or start_ms < period[0] < end_ms):
        return None
    whole = times.within([spell[:2] for spell in group if not spell.gpu], [period])
    of_cards = (
        times.without(times.within([spell[:2] for spell in group if spell.gpu == gpu], [period]), whole)
        for gpu in {spell.gpu for spell in group if spell.gpu}
    )
    gpu_ms = None if whole and gpus is None else _length_ms(whole) * (gpus or 0) + sum(map(_length_ms, of_cards))
    named = min((spell for spell in group if spell.cause), key=lambda spell: spell.source, default=None)
    has_ended = end_ms <= period[1] and not any(spell.is_open for spell in group if spell.end_ms == end_ms)
    during = max(start_ms, period[0]), min(end_ms, period[1])
    return Outage(during, named.cause if named else "not given", gpu_ms, end_ms - start_ms if has_ended else None)


def _length_ms(intervals: list[Interval]) -> int:
    return sum(end_ms - start_ms for start_ms, end_ms in intervals)
