"""Spreads the GPUs of Slurm runs and table rows over their nodes (rule 8), in arrays.

Where a node has telemetry, each run's part becomes a holding, to be placed on the node's cards. Elsewhere there is
nothing to place, and the parts go straight to usage rows, which lets a million runs be metered in seconds.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.hostlist import expand
from gpuledger.core.times import SECOND_MS
from gpuledger.metering.holdings import Holding
from gpuledger.metering.placement.device_allocations import ACTIVE_ABOVE
from gpuledger.metering.readings.minute_masks import minutes_of
from gpuledger.metering.runs.billing_tres import BillingPart, fractions_of_groups, part_between
from gpuledger.metering.runs.run_records import (
    SUSPENSION,
    codes,
    held_intervals,
    ints,
    uids,
    workload_columns,
    workloads_of,
)
from gpuledger.model.hardware import slice_share
from gpuledger.model.metrics import RATIO
from gpuledger.model.readings import Floats, Ints, Mask, offsets_of, spread
from gpuledger.model.runs import gres_in, profile_of, without_profile
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.usage import USAGE_COLUMNS, Status, Workload


def mark_suspensions_unavailable(rows: pa.Table, runs: pa.Table) -> pa.Table:
    """Marks the usage rows of suspensions as unavailable (rule 4).

    A suspended job keeps its GPUs from other jobs and is not billed for them. Each suspension has been metered as a run
    of its own, so that it takes up the right cards.
    """
    suspensions = runs.filter(pc.equal(runs["state"], SUSPENSION))
    if not len(suspensions):
        return rows
    suspended = pc.is_in(rows["uid"], uids(suspensions).combine_chunks())
    status = pc.if_else(suspended, Status.UNAVAILABLE.value, rows["status"])
    return rows.set_column(rows.schema.get_field_index("status"), "status", status)


class _UnitHardware(NamedTuple):
    """The hardware that one of Slurm's units (a GPU, a shard or an MPS unit) stands for."""

    model: str
    profile: str
    share: float
    """The size of the unit, as a part of one card."""


class RunAllocations:
    """The GPUs of some runs, with one entry for each run, kind of GPU and node.

    Slurm gives only a run's total, so its nodes get equal parts unless the inventory shows that they differ.
    """

    def __init__(self, runs: pa.Table, inventory: Inventory) -> None:
        self._runs, self._inventory = runs, inventory
        gres_code, texts = codes(runs["gres"])
        self._gres = [entry for text in texts for entry in gres_in(text)]
        run, gres = spread(gres_code, offsets_of([len(gres_in(text)) for text in texts]))
        list_code, lists = codes(runs["nodes"])
        hosts = [expand(hostlist) or ("",) for hostlist in lists]
        node_code, self.nodes = codes(pa.chunked_array([[host for own in hosts for host in own]], pa.string()))
        bounds = offsets_of([len(own) for own in hosts])
        entry, host = spread(list_code[run], bounds)
        run, gres = run[entry], gres[entry]
        total = np.array([count for _, _, count in self._gres])[gres]
        earlier = np.array([n for text in texts for n in np.cumsum([0, *(e[2] for e in gres_in(text))])[:-1]])[gres]
        width, position = np.diff(bounds)[list_code[run]], host - bounds[list_code[run]]
        # Whole GPUs stay whole: the first nodes take the odd ones, each kind starting where the last left off.
        whole = total // width + ((position - earlier) % width < total % width)
        count = np.where(total == np.floor(total), whole, total / width)
        if inventory.entries and (width > 1).any():
            count = self._split_by_inventory(count, total, gres, node_code[host], position == 0)
        used = count > 0
        self._run, self._kind, self._node, self._count = run[used], gres[used], node_code[host][used], count[used]
        self._start_ms, self._end_ms = (edges[self._run] for edges in held_intervals(runs))
        self._billing = ints(runs, "billing", -1)[self._run]
        self._low, self._high = fractions_of_groups(self._run, np.ceil(self._count).astype(np.int64))

    def _split_by_inventory(self, even: Floats, total: Floats, gres: Ints, node: Ints, is_first: Mask) -> Floats:
        """Returns each entry's GPUs, in proportion to what its node has of that type.

        This applies only where all of a run's nodes are declared and they are not alike. Other entries keep their
        `even` part.
        """
        cases, which = np.unique(node * len(self._gres) + gres, return_inverse=True)
        pairs = (divmod(case, len(self._gres)) for case in cases.tolist())
        room = np.array(
            [self._inventory.gpus_on(self.nodes[n], without_profile(self._gres[g][1])) for n, g in pairs], float
        )[which]
        first, group = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        # NaN, for a node that is not declared, compares as false.
        is_uneven = (np.maximum.reduceat(room, first) > np.minimum.reduceat(room, first))[group]
        room = np.where(is_uneven, room, 1)
        before = np.cumsum(room) - room
        before -= before[first][group]
        whole = np.add.reduceat(room, first)[group]
        parts = np.floor(total * (before + room) / whole) - np.floor(total * before / whole)
        return np.where(is_uneven & (total == np.floor(total)), parts, even)

    def holdings(self, watched: Mask) -> Iterator[tuple[int, int, Holding, list[BillingPart]]]:
        """Yields the start, end, holding and billing of each run on each node for which `watched` is true."""
        chosen = np.flatnonzero(watched[self._node])
        runs = np.unique(self._run[chosen])
        workloads = dict(zip(runs.tolist(), workloads_of(self._runs.take(runs)), strict=True))
        requests: dict[tuple[int, int, Workload, str], list[tuple[str, float]]] = {}
        billing: dict[tuple[int, int, Workload, str], list[BillingPart]] = {}
        columns = (self._run, self._kind, self._node, self._count, self._start_ms, self._end_ms)
        entries = zip(*(one[chosen].tolist() for one in columns), strict=True)
        parts = map(BillingPart, *(one[chosen].tolist() for one in (self._billing, self._low, self._high)))
        for (run, gres, node, count, start_ms, end_ms), part in zip(entries, parts, strict=True):
            kind, name, _ = self._gres[gres]
            if units := self._units_per_device(self.nodes[node], kind):
                resource = f"mig_{profile_of(name)}" if profile_of(name) else "gpu"
                key = start_ms, end_ms, workloads[run], self.nodes[node]
                requests.setdefault(key, []).append((resource, count / units))
                if part.billing >= 0:
                    billing.setdefault(key, []).append(part)
        for key, own in requests.items():
            start_ms, end_ms, workload, node = key
            yield start_ms, end_ms, Holding(workload, node, tuple(own), start_ms, False), billing.get(key, [])

    def rows(
        self, watched: Mask, edges_ms: Ints, hours_ms: Ints, hardware_seen: Callable[[str, int], tuple[str, str]]
    ) -> pa.Table | None:
        """Returns the usage rows of the nodes and hours for which `watched` is false, or None if there are none.

        `hardware_seen` gives the model and the slice profile that telemetry last showed on a node, or "".
        """
        start_ms, end_ms = np.maximum(self._start_ms, edges_ms[0]), np.minimum(self._end_ms, edges_ms[-1])
        first = np.searchsorted(edges_ms, start_ms, side="right") - 1
        counts = np.maximum(np.searchsorted(edges_ms, end_ms) - first, 0)
        entry, position = spread(np.arange(len(first)), offsets_of(counts))
        hour = position - offsets_of(counts)[entry] + first[entry]
        unwatched = ~watched[self._node[entry], hour]
        entry, hour = entry[unwatched], hour[unwatched]
        which, hardware = self._hardware_of_units(
            entry, hour, lambda node, at: hardware_seen(node, int(edges_ms[at])), watched.shape[1]
        )
        from_ms, until_ms = np.maximum(start_ms[entry], edges_ms[hour]), np.minimum(end_ms[entry], edges_ms[hour + 1])
        minutes = minutes_of(from_ms, until_ms, hours_ms[hour])
        share = np.array([unit.share for unit in hardware])[which] * self._count[entry]
        time_us = np.rint(share * (until_ms - from_ms) * 1000).astype(np.int64)
        seconds = until_ms // SECOND_MS - from_ms // SECOND_MS
        columns_so_far = entry, hour, which, minutes, time_us, seconds
        entry, hour, which, minutes, time_us, seconds = (one[time_us > 0] for one in columns_so_far)
        if not len(entry):
            return None
        run = self._run[entry]
        keys = [
            pa.array([node or None for node in self.nodes], pa.string()).take(self._node[entry]),
            pa.nulls(len(run), pa.string()),
            pa.array([unit.model or None for unit in hardware], pa.string()).take(which),
            pa.array([unit.profile or None for unit in hardware], pa.string()).take(which),
            pa.repeat(Status.HELD.value, len(run)),
            *(column.take(run) for column in workload_columns(self._runs)),
        ]
        columns = dict(zip(USAGE_COLUMNS, [pa.array(hours_ms[hour]), *keys], strict=False))
        columns |= _measures(time_us, ints(self._runs, "utilization", -1)[run]) | {"minutes": pa.array(minutes)}
        billing = self._billing[entry]
        billing_seconds = part_between(billing.clip(0) * seconds, self._low[entry], self._high[entry])
        columns |= {"billing_seconds": billing_seconds, "billing_known_us": np.where(billing >= 0, time_us, 0)}
        zeros, nulls = pa.array(np.zeros(len(run), np.int64)), pa.nulls(len(run), pa.int64())
        return pa.table({name: columns.get(name, nulls if "peak" in name else zeros) for name in USAGE_COLUMNS})

    def _hardware_of_units(
        self, entry: Ints, hour: Ints, hardware_seen: Callable[[str, int], tuple[str, str]], hours: int
    ) -> tuple[Ints, list[_UnitHardware]]:
        """Returns an index for each pair of entry and hour, and the list of hardware that the indexes point into."""
        seen = [[hardware_seen(node, at) for at in (0, hours - 1)] for node in self.nodes]
        changes = np.array([first != last for first, last in seen], bool)
        # Nothing is known about most nodes, so they all count as one case. Each case is packed into one integer, so
        # that NumPy can find the distinct ones.
        known = np.array([bool(any(map(any, own)) or self._inventory.renames_models) for own in seen], bool)
        node = self._node[entry]
        case = (np.where(known[node], node + 1, 0) * len(self._gres) + self._kind[entry]) * hours + hour * changes[node]
        cases, which = np.unique(case, return_inverse=True)
        hardware = []
        for number in cases.tolist():
            node_number, gres = divmod(number // hours, len(self._gres))
            name = self.nodes[node_number - 1] if node_number else ""
            kind, given, _ = self._gres[gres]
            model_seen, profile_seen = hardware_seen(name, number % hours)
            model = self._inventory.model_of(name, model_seen or without_profile(given))
            # On a node that has only slices, a GPU is a slice even where Slurm's type does not say so.
            profile = profile_of(given) or (profile_seen if kind == "gpu" else "")
            device = slice_share(profile, model, self._inventory.slice_counts) if profile else 1.0
            units = self._units_per_device(name, kind)
            hardware.append(_UnitHardware(model, profile, device / units if units else 0.0))
        return which, hardware

    def _units_per_device(self, node: str, kind: str) -> int | None:
        return 1 if kind == "gpu" else self._inventory.units_a_gpu(node, kind)


def _measures(time_us: Ints, utilization: Ints) -> dict[str, pa.Array]:
    """Returns the measured columns. A table's utilization, which is -1 if unknown, is both activity and occupancy."""
    measured_us = pa.array(time_us * (utilization >= 0))
    used_us = pa.array(np.rint(time_us * (np.maximum(utilization, 0) / RATIO.steps)).astype(np.int64))
    return {
        "time_us": pa.array(time_us),
        "activity_measured_us": measured_us,
        "activity_us": used_us,
        "active_us": pa.array(time_us * (utilization > round(ACTIVE_ABOVE * RATIO.steps))),
        "occupancy_measured_us": measured_us,
        "occupancy_us": used_us,
    }
