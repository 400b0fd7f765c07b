"""Finds the billed hours that faults made worthless: work that was lost, and time on hardware that was bad.

No hour is in two losses.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.analysis.reliability.faults import CERTIFICATION, FoundFault
from gpuledger.analysis.reliability.holders import CardHour, Holder, Life
from gpuledger.analysis.reliability.victims import Incident, Victims
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.model.results.faults import Ground

_KEYS = ("team", "month", "hour", "workload")


class Loss(NamedTuple):
    """Some of one hour of one workload."""

    incident: Incident
    ground: Ground
    holder: Holder
    during: Interval
    usage: PricedUsage


class Losses:
    """The losses of one period, which must be whole hours."""

    def __init__(
        self, biller: Biller, nodes: Sequence[NodeEvidence], faults: Sequence[FoundFault], period: Interval
    ) -> None:
        self._biller, self._period, self._settings = biller, period, biller.pricing.settings
        self._victims = Victims(biller, nodes, faults, period)
        self.lost_work = self._victims.lost_work

    def __iter__(self) -> Iterator[Loss]:
        yield from self._price_lost_work()
        yield from self._price_bad_hardware()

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
        incidents = [one for one in self._victims.rows if one.gpu or one.check == CERTIFICATION]
        for incident in incidents:
            for row in self._victims.rows[incident]:
                claims[row.holder, incident.node, row.gpu, row.hour_ms].append((incident, row))
        holders, nodes = {holder for holder, *_ in claims}, {node or "" for _, node, *_ in claims}
        for holder, hour, usage in self._read(holders, [one.during for one in incidents], nodes):
            taken = [self.lost_work[holder].during] if holder in self.lost_work else []
            for incident, row in claims.get((holder, usage.node, usage.gpu, hour[0]), ()):
                held = _time_held(hour, row.minutes, self._victims.life_of.get(holder))
                for part in times.without(times.within([held], [incident.during]), taken):
                    taken.append(part)
                    cut = usage.cut_to(part[1] - part[0], held[1] - held[0])
                    yield Loss(incident, "bad_hardware", holder, part, cut)


def _time_held(hour: Interval, minutes: int, life: Life | None) -> Interval:
    """Returns the part of an hour that a usage row covers. A job's time on a card can end before the job does."""
    start_ms, end_ms = (max(hour[0], life.start_ms), min(hour[1], life.end_ms)) if life else hour
    if minutes:
        first_ms = hour[0] + ((minutes & -minutes).bit_length() - 1) * MINUTE_MS
        last_ms = hour[0] + minutes.bit_length() * MINUTE_MS
        start_ms = first_ms if first_ms - start_ms >= MINUTE_MS else start_ms
        end_ms = last_ms if end_ms - last_ms >= MINUTE_MS else end_ms
    return (start_ms, end_ms) if start_ms < end_ms else hour
