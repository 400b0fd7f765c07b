"""Decides when each fault began, and what ended it. Faults follow from the evidence, and are never stored."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.analysis.reliability.holders import Place
from gpuledger.analysis.reliability.observations import Observations, Symptom, find_observations
from gpuledger.analysis.reliability.work import find_first_work
from gpuledger.core import times
from gpuledger.core.times import FOREVER_MS, HOUR_MS, MINUTE_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.nodes.certification import areas_in, find_failures
from gpuledger.model.evidence import SPAN_GAP_MS
from gpuledger.model.fault_areas import areas_of_fault, covers
from gpuledger.model.health import Action, Check, Status
from gpuledger.model.results.faults import Ending, FaultSource
from gpuledger.model.settings.schema import Settings

CERTIFICATION = "certification"
# A job that starts just before a repair is recorded may show only a while later that the card worked.
_WORK_SHOWS_WITHIN_MS = 2 * HOUR_MS
_NEVER: tuple[int, Ending | None] = FOREVER_MS, None


@dataclass(frozen=True)
class FoundFault:
    node: NodeEvidence
    symptom: Symptom
    cause: str
    action: str
    source: FaultSource
    areas: list[str]
    start_ms: int
    last_seen_ms: int
    end_ms: int
    """FOREVER_MS while the fault is open."""
    ended_by: Ending | None
    bad: list[Interval]
    """For a critical fault, the time from each instant at which it struck until the hardware next worked.

    An interval is empty if the hardware went on working. A fault can stay open although jobs run on its card.
    """


class RepairRecord(NamedTuple):
    at_ms: int
    gpu: str
    by: str
    note: str


def find_faults(snapshot: Snapshot, nodes: Sequence[NodeEvidence], settings: Settings, at_ms: int) -> list[FoundFault]:
    """Returns the faults of some nodes, oldest first. The nodes' evidence must have been read up to `at_ms`."""
    histories = [
        _History(node, symptom, observations, at_ms)
        for node in nodes
        for symptom, observations in find_observations(node).items()
    ]
    worked = find_first_work(snapshot, [place for one in histories for place in one.places()], settings)
    faults = [fault for history in histories for fault in history.faults(worked)]
    faults += (fault for node in nodes for fault in _failed_certifications(node))
    return sorted(faults, key=lambda one: (one.start_ms, one.node.cluster, one.node.name, one.symptom))


def repairs_of(node: NodeEvidence, at_ms: int) -> list[RepairRecord]:
    """Returns the repairs that were recorded, those that the node reported, and the ends of outages in a table."""
    recorded = {
        RepairRecord(one.first_ms, one.get("gpu"), one.get("by"), one.get("note")) for one in node.spans("repair")
    }
    # A recorded repair comes back from the node once it has been told of it.
    reported = {int(one.get("at_ms")) for one in node.spans("repaired")} - {one.at_ms for one in recorded}
    others = {RepairRecord(own_ms, "", "", "Reported by the node") for own_ms in reported}
    others |= {
        RepairRecord(int(one.get("until_ms")), "", "", f"End of an outage: {one.get('cause')}".removesuffix(": "))
        for one in node.spans("outage")
        if one.get("until_ms")
    }
    return sorted(repair for repair in recorded | others if repair.at_ms <= at_ms)


def _failed_certifications(node: NodeEvidence) -> Iterator[FoundFault]:
    for failure in find_failures(node.scheduler):
        start_ms, end_ms = failure.during
        ending: Ending = "repair" if failure.is_repaired else "certification"
        yield FoundFault(
            node=node,
            symptom=Symptom("", CERTIFICATION, "failed", Status.CRITICAL),
            cause="a failed certification",
            action=Action.INSPECT,
            source="certification",
            areas=failure.areas,
            start_ms=start_ms,
            last_seen_ms=failure.last_ms,
            end_ms=end_ms,
            ended_by=None if end_ms == FOREVER_MS else ending,
            bad=[failure.during],
        )


class _History:
    """The observations of one symptom on one node, which make one fault for each time that it came back."""

    def __init__(self, node: NodeEvidence, symptom: Symptom, observations: Observations, at_ms: int) -> None:
        self._node, self._symptom, self._observations, self._at_ms = node, symptom, observations, at_ms
        self._areas = areas_of_fault(symptom.check, symptom.code)
        self._shown = times.union((first_ms, last_ms + 1) for first_ms, last_ms in observations.shown)
        endings = sorted(self._endings(), reverse=True)
        self._bursts: list[tuple[int, int, tuple[int, Ending | None]]] = []
        """Each unbroken run of observations, with the first thing after it that ends a fault, other than work."""
        for first_ms, last_ms in sorted(observations.seen):
            # Two sources see one event at slightly different times. A state lasts through any silence.
            slack_ms = SPAN_GAP_MS if symptom.is_event else FOREVER_MS
            if self._bursts and first_ms <= min(self._bursts[-1][1] + slack_ms, self._bursts[-1][2][0]):
                earlier = self._bursts.pop()
                first_ms, last_ms = earlier[0], max(earlier[1], last_ms)
            while endings and endings[-1][1] < last_ms:
                endings.pop()
            ending = (endings[-1][0], endings[-1][2]) if endings else _NEVER
            self._bursts.append((first_ms, last_ms, ending))

    def _endings(self) -> Iterator[tuple[int, int, Ending]]:
        """Yields each event that ends the fault: its time, the latest observation that it overrules, and its kind."""
        node, gpu = self._node, self._symptom.gpu
        yield from ((at_ms, at_ms - 1, why) for at_ms, why in self._observations.endings)
        yield from ((one.at_ms, one.at_ms, "repair") for one in repairs_of(node, self._at_ms) if one.gpu in ("", gpu))
        for verdict in node.spans("verdict"):
            if verdict.get("passed") == "1" and covers(areas_in(verdict), self._areas):
                # A fault that shows up while the tests run is not one that they have cleared.
                yield verdict.first_ms, int(verdict.get("since_ms") or verdict.first_ms) - 1, "certification"
        if self._symptom.check in (Check.XID, Check.SXID):
            boots_ms = (int(one.get("at_ms")) for one in node.spans("booted"))
            yield from ((at_ms, at_ms, "restarted") for at_ms in boots_ms)
        if (replaced_ms := node.replaced_ms(gpu)) is not None:
            yield replaced_ms, replaced_ms, "replaced"

    def places(self) -> list[Place]:
        """Returns where and when to look for work."""
        is_needed = self._symptom.severity == Status.CRITICAL
        return [self._place(*burst) for burst in self._bursts] if is_needed else []

    def _place(self, first_ms: int, last_ms: int, ending: tuple[int, Ending | None]) -> Place:
        start_ms = last_ms if self._symptom.is_event else first_ms
        end_ms = min(ending[0] + _WORK_SHOWS_WITHIN_MS, self._at_ms)
        return Place(self._node.cluster_id, self._node.usage_name or "", self._symptom.gpu, start_ms, end_ms)

    def faults(self, worked: dict[Place, int]) -> Iterator[FoundFault]:
        start_ms, bad = None, list[Interval]()
        for number, (first_ms, last_ms, ending) in enumerate(self._bursts):
            next_ms = self._bursts[number + 1][0] if number + 1 < len(self._bursts) else FOREVER_MS
            place = self._place(first_ms, last_ms, ending)
            worked_ms = worked.get(place, FOREVER_MS)
            if self._symptom.severity == Status.CRITICAL:
                bad.append((first_ms, min(worked_ms, ending[0], next_ms)))
            # Work is known to the minute, so an exact ending at about the same time is the better answer.
            is_sooner = worked_ms + MINUTE_MS < ending[0]
            if self._symptom.is_event and is_sooner and not self._is_published(worked_ms, next_ms):
                ending = worked_ms, "worked"
            start_ms = first_ms if start_ms is None else start_ms
            if ending[0] < next_ms or next_ms == FOREVER_MS:
                yield self._fault(start_ms, last_ms, ending, bad)
                start_ms, bad = None, []

    def _is_published(self, start_ms: int, end_ms: int) -> bool:
        """Tells whether the agent still gave the fault as its verdict, which work on the card does not overrule."""
        return bool(
            times.within([(first, last + 1) for first, last in self._observations.published], [(start_ms, end_ms)])
        )

    def _fault(self, start_ms: int, seen_ms: int, ending: tuple[int, Ending | None], bad: list[Interval]) -> FoundFault:
        end_ms, ended_by = ending
        begun = bisect_right(self._shown, (end_ms, FOREVER_MS))
        shown_ms = min(self._shown[begun - 1][1] - 1, end_ms) if begun else seen_ms
        return FoundFault(
            node=self._node,
            symptom=self._symptom,
            cause=self._symptom.cause,
            action=self._observations.action,
            source=self._observations.source,
            areas=self._areas,
            start_ms=start_ms,
            last_seen_ms=max(seen_ms, shown_ms),
            end_ms=end_ms,
            ended_by=ended_by,
            bad=bad,
        )
