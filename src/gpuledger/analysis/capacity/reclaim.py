"""Sets the work that waited for a GPU group against the group's idle, free and unavailable GPUs at that instant."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gpuledger.analysis.capacity.groups import GpuGroup
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals, Hours, TimeAxis
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core import times
from gpuledger.model.readings import Floats


@dataclass(frozen=True)
class Balance:
    """The waiting and the idle time of one GPU group, in GPU-hours.

    Waiting is matched first with idle GPUs (`reclaimable`), then with free ones, and then with unavailable ones.
    """

    waiting: float
    idle: float
    reclaimable: float
    beside_free: float
    beside_unavailable: float
    stranded: float
    # The costs are in whole units of the currency. They are None if any of the hours has no price.
    idle_cost: Fraction | None
    reclaimable_cost: Fraction | None


def compute_balance(group: GpuGroup, hours: Hours, biller: Biller) -> Balance:
    observed = GpuIntervals.covering(group.cluster.observed)
    waits, idles, within = map(GpuIntervals.concat, (group.waiting, group.idle, group.held_within_hours))
    axis = TimeAxis(hours, observed, waits, idles, within)
    seen = axis.gpus_at(observed)
    waiting, idle = axis.gpus_at(waits) * seen, axis.gpus_at(idles)
    held = axis.gpus_at(GpuIntervals.concat([hours.intervals(group.gpus["held"]), within]))
    usable = (group.gpus["held"] + group.gpus["free"]) / np.maximum(axis.hourly_means(seen), TRACE_GPUS)
    free = np.clip(usable[axis.hour] - held, 0, None) * (group.gpus["free"][axis.hour] > 0)
    reclaimable = np.minimum(waiting, idle)
    beside_free = np.minimum(waiting - reclaimable, free)
    unavailable = group.gpus["time"] - group.gpus["held"] - group.gpus["free"] - group.gpus["unknown"]
    unavailable = np.where(unavailable > TRACE_GPUS, unavailable, 0)[axis.hour]
    return Balance(
        waiting=axis.total(waiting),
        idle=axis.total(idle),
        reclaimable=axis.total(reclaimable),
        beside_free=axis.total(beside_free),
        beside_unavailable=axis.total(np.minimum(waiting - reclaimable - beside_free, unavailable)),
        stranded=_stranded(group, axis, free * seen),
        idle_cost=_cost(group, hours, axis.hourly_means(idle), biller),
        reclaimable_cost=_cost(group, hours, axis.hourly_means(reclaimable), biller),
    )


def _stranded(group: GpuGroup, axis: TimeAxis, free: Floats) -> float:
    """Returns the free GPU-hours on nodes that had too few free GPUs for even the smallest waiting job."""
    smallest = np.zeros(len(free))
    for size, waits in sorted(zip(group.needs, group.waiting, strict=True), key=lambda pair: -pair[0]):
        smallest[axis.gpus_at(waits) > 0] = size
    in_fragments = np.zeros(len(free))
    for most, gpus in group.fragments.items():
        in_fragments += gpus[axis.hour] * (most < smallest)
    return axis.total(np.minimum(in_fragments, free))


def _cost(group: GpuGroup, hours: Hours, gpus: Floats, biller: Biller) -> Fraction | None:
    days = hours.on_the_clock // 24
    firsts = np.flatnonzero(np.diff(days, prepend=-1))
    gpu_ms = np.rint(np.add.reduceat(gpus * hours.lengths_ms, firsts)).astype(np.int64)
    cost = Fraction()
    for at_ms, own_ms in zip(hours.edges_ms[firsts].tolist(), gpu_ms.tolist(), strict=True):
        if own_ms:
            if (price := biller.hardware_price(at_ms, group.cluster.name, group.gpu_model)) is None:
                return None
            cost += price * own_ms / times.HOUR_MS
    return cost
