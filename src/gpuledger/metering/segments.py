"""Cuts each node's time wherever something changes, and lists who had what in each interval.

The part of a card that nobody holds becomes free, unavailable or unknown here (rule 4).
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import Struct

from gpuledger.core.times import BEGINNING_MS, Interval
from gpuledger.metering.nodes.fleet import DECLARED
from gpuledger.metering.nodes.node_state import NodeState
from gpuledger.metering.placement.device_allocations import NEGLIGIBLE_SHARE, DeviceAllocation, NodeSnapshot, Placement
from gpuledger.metering.placement.placer import place
from gpuledger.metering.readings.timelines import Device
from gpuledger.model.evidence import NAMELESS_HOST
from gpuledger.model.hardware import SliceCounts
from gpuledger.model.usage import Status, Workload

_NOBODY = (None,) * len(Workload._fields)
_PARTS = (
    "state",
    "cards",
    "seen",
    "slices",
    "named",
    "holdings",
    "mislabelled",
    "vacated",
    "expected",
    "inside",
    "lost",
    "tenants",
    "cards_of_names",
    "listed",
)
_HELD, _FREE, _UNAVAILABLE, _UNKNOWN = (
    one.value for one in (Status.HELD, Status.FREE, Status.UNAVAILABLE, Status.UNKNOWN)
)
_UNKNOWN_STATE = NodeState()
_INSTANT, _CARD = itemgetter(0), attrgetter("card")
# This function returns the mean activity of each device, from one instant to another.
Busy = Callable[[list[Device], int, int], list[float]]


class Segment(Struct, gc=False):
    """A part of a card, in one status, for an interval of time."""

    start_ms: int
    end_ms: int
    key: tuple[str | None, ...]
    """The values of KEY_COLUMNS."""
    below: float
    """The part of the card that the segments before this one cover."""
    share: float
    workload: Workload | None
    allocation: DeviceAllocation | None = None
    """The device's allocation, if the device was seen."""
    card: str | None = None
    """The card's UUID, if the card was seen."""
    pooled: bool = False
    mislabelled: bool = False
    """Whether a label on the device names a workload that the records do not let hold it.

    It is stored as `disowned_us`.
    """
    unlabelled: bool = False
    unmeasured: bool = False
    """Whether the device's reading is another workload's."""
    since_ms: int = BEGINNING_MS
    """The instant at which the holding began, if a record says."""
    listed: float = 0.0
    """The part of the segment that is on GPUs which only Kubernetes' list of nodes shows."""


@dataclass(eq=False)
class NodeEvents:
    """Everything that is true of one node for some of the time from `start_ms` to `end_ms`."""

    node: str
    start_ms: int
    end_ms: int
    slice_counts: SliceCounts
    _events: list[tuple[int, int, str, Any]] = field(default_factory=list)

    def add(self, part: str, start_ms: int, end_ms: int, value: Any) -> None:
        """Notes that one part of the node's snapshot, as named in `_PARTS`, has a value for some time."""
        if start_ms < self.end_ms and self.start_ms < end_ms and start_ms < end_ms:
            self._events.append((max(start_ms, self.start_ms), 1, part, value))
            self._events.append((min(end_ms, self.end_ms), -1, part, value))

    def segments(self, edges_ms: list[int], busy: Busy) -> Iterator[Segment]:
        """Yields the node's segments. Those of an hour are the same whatever other hours are metered with it."""
        # Most changes on a node leave most of its cards as they were.
        going_on: dict[tuple[object, ...], Segment] = {}
        for placed in self._placements(edges_ms, busy):
            for new in self._segments_of(*placed):
                # The parts of a card are rounded together, and so must be cut together.
                if new.share != 1:
                    yield new
                    continue
                flags = new.pooled, new.mislabelled, new.unlabelled, new.unmeasured, new.since_ms, new.listed
                same = new.key, new.allocation and new.allocation.device, new.card, flags
                known = going_on.setdefault(same, new)
                if known.end_ms == new.start_ms:
                    known.end_ms = new.end_ms
                elif known is not new:
                    yield known
                    going_on[same] = new
        yield from going_on.values()

    def _placements(self, edges_ms: list[int], busy: Busy) -> Iterator[tuple[Placement, NodeSnapshot, int, int]]:
        """Yields a placement for each snapshot, or for each hour of it where the placement depends on the readings."""
        for start_ms, end_ms, snapshot in self._snapshots():
            while start_ms < end_ms:
                activity = _LazyActivity(
                    busy, snapshot, start_ms, min(end_ms, edges_ms[bisect_right(edges_ms, start_ms)])
                )
                placement = place(snapshot, activity)
                until_ms = activity.end_ms if activity.answers else end_ms
                yield placement, snapshot, start_ms, until_ms
                start_ms = until_ms

    def _snapshots(self) -> Iterator[tuple[int, int, NodeSnapshot]]:
        """Yields each interval in which nothing changes and the node has GPUs or holdings, with its snapshot."""
        now: dict[str, dict[Any, int]] = {part: {} for part in _PARTS}
        in_order: dict[str, list[Any]] = {part: [] for part in _PARTS}
        for at_ms, next_ms, events in self._changes():
            for _, change, part, value in events:
                if count := now[part].get(value, 0) + change:
                    now[part][value] = count
                else:
                    del now[part][value]
            for part in {event[2] for event in events}:
                in_order[part] = sorted(now[part])
            if now["cards"] or now["holdings"] or now["listed"]:
                yield at_ms, next_ms, self._build_snapshot(in_order)

    def _build_snapshot(self, parts: Mapping[str, list[Any]]) -> NodeSnapshot:
        holdings = parts["holdings"]
        # A pod that was lost with its node holds nothing, unless the cards still answer (rule 8).
        if parts["lost"] and not parts["seen"]:
            holdings = [holding for holding in holdings if holding.workload not in parts["lost"]]
        holders = {holding.workload for holding in holdings}
        elsewhere = {one.device for one in parts["named"] if one.by_request and one.workload not in holders}
        return NodeSnapshot(
            state=parts["state"][0] if parts["state"] else _UNKNOWN_STATE,
            cards=parts["cards"],
            seen=frozenset(parts["seen"]),
            slices=parts["slices"],
            named=parts["named"],
            holdings=holdings,
            slice_counts=self.slice_counts,
            expected=parts["expected"],
            inside=parts["inside"],
            mislabelled=frozenset([*parts["mislabelled"], *elsewhere]),
            vacated=frozenset(parts["vacated"]),
            tenants=parts["tenants"],
            cards_of_names=parts["cards_of_names"],
            listed=parts["listed"][0] if parts["listed"] else None,
        )

    def _changes(self) -> Iterator[tuple[int, int, list[tuple[int, int, str, Any]]]]:
        """Returns each instant with the next one and its own events.

        The last instant only ends things, and is left out.
        """
        instants = [list(events) for _, events in groupby(sorted(self._events, key=_INSTANT), _INSTANT)]
        return ((events[0][0], following[0][0], events) for events, following in pairwise(instants))

    def _segments_of(
        self, placement: Placement, snapshot: NodeSnapshot, start_ms: int, end_ms: int
    ) -> Iterator[Segment]:
        """Yields the parts of each card of a placement, and then the holdings that fit on no card."""
        node = None if self.node.startswith(NAMELESS_HOST) else self.node
        since = {holding.workload: holding.since_ms for holding in snapshot.holdings}
        for card, allocations in groupby(placement.allocations, _CARD):
            parts: list[tuple[DeviceAllocation | None, Workload | None, float, str | None]] = []
            covered = 0.0
            for allocation in allocations:
                for workload, amount in allocation.claims.items():
                    parts.append((allocation, workload, amount, _HELD))
                if allocation.unhealthy:
                    parts.append((allocation, None, allocation.unhealthy, _UNAVAILABLE))
                parts.append((allocation, None, allocation.room - allocation.unhealthy, None))
                covered, seen = covered + allocation.share, allocation.seen
            parts.append((None, None, 1.0 - covered, None))
            uuid = None if card.uuid.startswith(DECLARED) else card.uuid
            idle = _UNAVAILABLE if snapshot.state.unavailable else _FREE if seen else _UNKNOWN
            below = 0.0
            for part_of, holder, share, status in parts:
                if share <= NEGLIGIBLE_SHARE:
                    continue
                profile = (part_of and part_of.device.profile) or None
                key = (node, uuid, card.gpu_model or None, profile, status or idle) + (holder or _NOBODY)
                segment = Segment(start_ms, end_ms, key, below, share, holder)
                if seen:
                    segment.allocation, segment.card = part_of, card.uuid
                if holder:
                    segment.since_ms = since.get(holder, BEGINNING_MS)
                if part_of and not holder:
                    segment.mislabelled = part_of.device in snapshot.mislabelled
                elif part_of and seen and part_of.unlabelled:
                    segment.pooled, segment.unlabelled = holder in part_of.pooled, holder in part_of.unlabelled
                    segment.unmeasured = holder in part_of.unmeasured
                    segment.mislabelled = part_of.overruled and segment.unlabelled and bool(holder and holder.namespace)
                yield segment
                below += share
        yield from _segments_without_card(node, placement, snapshot, (start_ms, end_ms))


def _segments_without_card(
    node: str | None, placement: Placement, snapshot: NodeSnapshot, during: Interval
) -> Iterator[Segment]:
    """Yields the holdings that fit on no card, and what they leave of the GPUs that are only listed."""
    listed, held = snapshot.listed, sum(placement.without_card.values())
    fitting = min(1.0, listed.gpus / held) if listed and held else 0.0
    for workload, share in placement.without_card.items():
        key = (node, None, placement.gpu_model or None, None, _HELD, *workload)
        yield Segment(*during, key, 0.0, share, workload, listed=fitting)
    if not listed:
        return
    unheld = listed.gpus - held
    unavailable = unheld if snapshot.state.unavailable else min(unheld, listed.unhealthy)
    for status, below, share in (
        (_UNAVAILABLE, held, unavailable),
        (_FREE if listed.is_recorded else _UNKNOWN, held + unavailable, unheld - unavailable),
    ):
        if share > NEGLIGIBLE_SHARE:
            unheld_key = (node, None, listed.gpu_model or None, None, status, *_NOBODY)
            yield Segment(*during, unheld_key, below, share, None, listed=1.0)


@dataclass(slots=True)
class _LazyActivity:
    """Tells how busy a snapshot's devices were, which is worked out only if a placement asks."""

    busy: Busy
    snapshot: NodeSnapshot
    start_ms: int
    end_ms: int
    answers: dict[Device, float] | None = None

    def __call__(self, device: Device) -> float:
        if self.answers is None:
            devices = [*self.snapshot.slices, *(Device(card.uuid, "", "") for card in self.snapshot.cards)]
            self.answers = dict(zip(devices, self.busy(devices, self.start_ms, self.end_ms), strict=True))
        return self.answers[device]
