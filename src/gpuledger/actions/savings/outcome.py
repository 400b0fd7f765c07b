"""What came of one warning or action, and the price of the time that it freed."""

from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction

from gpuledger.billing.pricing.lookup.attributes import WorkloadId
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core.times import Interval
from gpuledger.model.cases import Subject
from gpuledger.model.usage import Status


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one policy did, or would have done, about one subject within the period."""

    policy: str
    subject: Subject
    is_warned: bool
    is_acted_on: bool
    is_undone: bool = False
    came_back: bool = False
    saved_ms: int | None = None
    """For how long the subject's GPUs were freed, or None if the action is of a kind that claims no saving."""
    price: Fraction | None = None
    """The price of one of the subject's held GPU-hours."""


class HeldPrices:
    """What some workloads paid for a held GPU-hour in some whole hours. `biller` must bill held hours."""

    def __init__(self, biller: Biller, during: Interval, workloads: Collection[WorkloadId]) -> None:
        self._parts: dict[WorkloadId, list[tuple[Fraction | None, int]]] = {}
        for line in biller.lines(during, ["workload"], workloads=sorted(workloads)) if workloads else ():
            if line.status == Status.HELD and line.time_us:
                own = line.cluster_id, line.namespace or "", line.workload or "", line.uid or ""
                self._parts.setdefault(own, []).append((line.price, line.time_us))

    def mean_of(self, workloads: Collection[WorkloadId]) -> Fraction | None:
        """Returns the mean price, weighted by time, or None if any of the time has no price."""
        parts = [part for workload in workloads for part in self._parts.get(workload, ())]
        costs = [price * time_us for price, time_us in parts if price is not None]
        if not parts or len(costs) < len(parts):
            return None
        return sum(costs, Fraction()) / sum(time_us for _, time_us in parts)
