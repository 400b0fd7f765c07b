"""Reads the minutes of each whole job, as its user submitted it, from the stored usage."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gpuledger.actions.idle_rule import Minutes
from gpuledger.actions.matching import EXEMPT_KEY, KeyValues, says_true
from gpuledger.analysis.waste.freezes import find_freezes
from gpuledger.analysis.waste.minute_runs import merge_masks, reduce_by_group
from gpuledger.analysis.waste.scan import is_notable
from gpuledger.analysis.waste.wrong_cards import may_have_more_devices
from gpuledger.billing.pricing.lookup.attributes import Attributes, WorkloadId
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core.times import MINUTE_MS, Interval
from gpuledger.ledger.query.frames import Frame, examples_of, scan
from gpuledger.model.cases import POD, SLURM_JOB, Member, Subject
from gpuledger.model.keys import ANNOTATION_PREFIX, LABEL_PREFIX, NAMESPACE_LABEL_PREFIX
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.settings.sections.waste import minutes_in
from gpuledger.model.usage import Status

_HOLDER = ("cluster_id", "namespace", "workload", "uid")
_COLUMNS = (
    *(*_HOLDER, "scheduler", "status", "node", "gpu", "slice_profile", "pooled_us", "shared_us", "power_measured_us"),
    *("minutes", "idle_minutes", "doubted_minutes", "working_minutes", "still_minutes"),
)
_STRATEGY_KEYS = ("node_label:nvidia.com/gpu.sharing-strategy", "node_label:cloud.google.com/gke-gpu-sharing-strategy")
_MINUTE_US = MINUTE_MS * 1000
# The last check distrusts readings that have stood still for this long, well before they count as frozen.
STILL_MINUTES = 5


@dataclass
class Holder:
    """A pod or a run, with its minutes and its hardware."""

    id: WorkloadId
    minutes: Minutes
    gpus: float
    still: int = 0
    """The mask of the minutes in which a GPU's readings may have begun to freeze."""
    nodes: set[str] = field(default_factory=set)
    devices: set[tuple[str, str]] = field(default_factory=set)
    """Each card's UUID, with the profile of the slice or else ""."""
    nodes_read_until: int = 0
    """The minute at which the readings of its nodes end, whoever held the cards."""

    @property
    def member(self) -> Member:
        return Member(*self.id[2:])


class SubjectMinutes:
    """The subjects that had any idle minute in some whole hours. Bit 0 of each mask is the first of those minutes."""

    def __init__(
        self,
        biller: Biller,
        during: Interval,
        *,
        finds_still: bool = False,
        least_idle_minutes: int = 1,
        followed: Collection[Subject] = (),
    ) -> None:
        """A subject whose GPUs had fewer than `least_idle_minutes` in all is left out, unless it is `followed`."""
        self._biller, self._during = biller, during
        snapshot, settings = biller.snapshot, biller.pricing.settings
        self._attributes = Attributes(snapshot, during, settings.telemetry.max_gap_ms)
        self._clusters = snapshot.catalog.clusters()
        self.subjects: dict[Subject, list[Holder]] = {}
        """Each subject, with only what names it, and all that held GPUs for it."""
        self.read_until: dict[int, int] = {}
        """By the id of each cluster, the minute at which its readings end."""
        rows = Frame.concat(list(scan(snapshot, during, _COLUMNS, lambda batch: batch)))
        rows = rows.take(rows["minutes"] != 0)
        if not len(rows):
            return
        rows["offset"] = (rows["hour_ms"] - during[0]) // MINUTE_MS
        rows["frozen"] = find_freezes(snapshot, during, minutes_in(settings.waste.frozen_for)).minutes.of(rows)
        held = rows.text("status").is_in(Status.HELD) & ~rows.text("scheduler").is_in("table")
        _judge(rows, held, self._find_mps(rows) | self._find_unplaced_replicas(rows, held))
        ends, _ = rows.only(("cluster_id", "read_until")).aggregate(("cluster_id",), {"read_until": np.maximum})
        self.read_until = dict(zip(ends.to_list("cluster_id"), ends.to_list("read_until"), strict=True))
        if finds_still:
            rows["still"] |= find_freezes(snapshot, during, STILL_MINUTES).minutes.of(rows)
        if (rows := rows.take(held))["idle"].any():
            self._gather(rows, max(1, least_idle_minutes), followed)

    def instant_ms(self, minute: int) -> int:
        return self._during[0] + minute * MINUTE_MS

    def values_of(self, holders: Collection[Holder], keys: Iterable[str]) -> dict[WorkloadId, list[KeyValues]]:
        """Returns each holder's latest values of some keys, once for each kind of hardware that the keys tell apart."""
        keys, latest = list(keys), dict[WorkloadId, tuple[int, list[KeyValues]]]()
        # Usage has a label's value only from the next hour on, and an exemption must count at once.
        labels = [key for key in keys if key.startswith((LABEL_PREFIX, ANNOTATION_PREFIX, NAMESPACE_LABEL_PREFIX))]
        wanted, at_ms = {holder.id for holder in holders}, min(self._biller.pricing.now_ms, self._during[1])
        others = ["workload", *(key for key in keys if key not in labels)]
        for line in self._biller.lines(self._during, others, workloads=sorted(wanted)) if wanted else ():
            own = line.cluster_id, line.namespace or "", line.workload, line.uid or ""
            if line.status != Status.HELD or own not in wanted:
                continue
            look_up = self._attributes.of_run if line.scheduler else self._attributes.of_workload
            if own not in latest or line.bucket_ms > latest[own][0]:
                latest[own] = line.bucket_ms, []
            if line.bucket_ms == latest[own][0]:
                values = line.values | {key: look_up(key, own, at_ms) for key in labels}
                # A pod's own annotation hides its namespace's, and must not undo the namespace's exemption.
                if says_true(inherited := self._attributes.of_namespace(EXEMPT_KEY, *own[:2], at_ms)):
                    values[EXEMPT_KEY] = inherited
                latest[own][1].append(values)
        return {own: parts for own, (_, parts) in latest.items()}

    def lacks_annotation(self, holder: Holder, keys: Iterable[str]) -> bool:
        """Tells whether the holder has an annotation among the keys whose value was not stored."""
        annotations = (key for key in keys if key.startswith(ANNOTATION_PREFIX))
        return any(self._attributes.is_omitted(key, holder.id, self._biller.pricing.now_ms) for key in annotations)

    def _find_mps(self, rows: Frame) -> Mask:
        """Tells which of the idle rows of shared devices are on a node that runs MPS."""
        settings, under_mps = self._biller.pricing.settings, np.zeros(len(rows), bool)
        if len(shared := np.flatnonzero((rows["shared_us"] > 0) & (rows["idle_minutes"] != 0))):
            labels = NodeLabels(self._biller.snapshot, settings.zone, settings.telemetry.max_gap_ms)
            keys = "cluster_id", "node", "hour_ms"
            places, place = rows.take(shared, keys).aggregate(keys, {})
            strategies = (
                {(labels.value(self._clusters[cluster_id], node, key, hour_ms) or "").lower() for key in _STRATEGY_KEYS}
                for cluster_id, node, hour_ms in zip(*map(places.to_list, keys), strict=True)
            )
            under_mps[shared] = np.array(["mps" in own for own in strategies])[place]
        return under_mps

    def _find_unplaced_replicas(self, rows: Frame, held: Mask) -> Mask:
        """Tells which rows of shared devices are of a pod that had more replicas than devices in that hour."""
        unplaced = np.zeros(len(rows), bool)
        if len(shared := np.flatnonzero(held & (rows["shared_us"] > 0))):
            keys = (*_HOLDER, "hour_ms")
            hours, hour = rows.take(shared, keys).aggregate(keys, {})
            records = map(self._attributes.rows_of, _ids_in(hours))
            unplaced[shared] = np.array(list(map(may_have_more_devices, records, np.bincount(hour).tolist())))[hour]
        return unplaced

    def _gather(self, rows: Frame, least_idle_minutes: int, followed: Collection[Subject]) -> None:
        number, count = rows.number_groups(_HOLDER)
        ids = _ids_in(rows.take(examples_of(number, count), _HOLDER))
        names = [self._name_subject(own) for own in ids]
        of_holders, idle_minutes = np.bincount(number, np.bitwise_count(rows["idle"]), count), Counter[Subject]()
        for own in np.flatnonzero(of_holders).tolist():
            idle_minutes[names[own]] += int(of_holders[own])
        with_idle = {name for name, total in idle_minutes.items() if total >= least_idle_minutes or name in followed}
        rows["number"] = number
        for own, holder in _join_rows(rows.take(np.array([name in with_idle for name in names])[number]), ids):
            self.subjects.setdefault(names[own], []).append(holder)

    def _name_subject(self, holder: WorkloadId) -> Subject:
        cluster_id, namespace, name, uid = holder
        cluster = self._clusters[cluster_id]
        if not namespace:
            # The components of a heterogeneous job, such as 12+0 and 12+1, are one job.
            job, is_component, _ = name.partition("+")
            return Subject(kind=SLURM_JOB, cluster=cluster, name=job, uid="" if is_component else uid)
        records = self._attributes.rows_of(holder)
        if owner := next(filter(None, (self._attributes.owner(cluster_id, row) for row in reversed(records))), None):
            kind, _, name = owner.partition("/")
            return Subject(kind=kind, cluster=cluster, namespace=namespace, name=name)
        return Subject(kind=POD, cluster=cluster, namespace=namespace, name=name, uid=uid)


def _ids_in(rows: Frame) -> list[WorkloadId]:
    return [
        (cluster_id, namespace or "", name or "", uid or "")
        for cluster_id, namespace, name, uid in zip(*map(rows.to_list, _HOLDER), strict=True)
    ]


def _judge(rows: Frame, held: Mask, may_roam: Mask) -> None:
    """Adds the masks `idle`, `not_idle` and `still` to the rows, and the minute at which each node's readings end."""
    node_hour, node_hours = rows.number_groups(("cluster_id", "node", "hour_ms"))

    def on_node(bits: Ints, chosen: Mask) -> Ints:
        return merge_masks(bits[chosen], node_hour[chosen], node_hours)[node_hour]

    minutes, working, pooled = rows["minutes"], rows["working_minutes"], is_notable(rows["pooled_us"], rows)
    read = rows["idle_minutes"] | rows["doubted_minutes"] | working
    not_idle = working | rows["doubted_minutes"] | rows["frozen"]
    # Work that nobody holds may be that of a neighbour whose label is on the wrong card.
    card_hour, card_hours = rows.number_groups(("cluster_id", "gpu", "hour_ms"))
    by_holders = merge_masks(working[held], card_hour[held], card_hours)[card_hour]
    not_idle |= on_node(working & ~by_holders, ~held)
    # A client of MPS can run on any card of its node, and a replica that no label places can be on any.
    not_idle |= np.where(may_roam, on_node(working, held), 0)
    # A pod may be running the Slurm jobs of its node, whose cards then do not count as its own.
    is_pod = held & ~rows.text("namespace").is_in(None, "")
    not_idle |= np.where(is_pod, on_node(minutes, held & ~is_pod), 0)
    # Holders that no label places are spread over the same cards, so one counts as idle only if all are.
    not_idle |= np.where(pooled, on_node(not_idle, pooled), 0)
    unread = minutes & ~read
    unread |= np.where(pooled, on_node(unread, pooled), 0)
    rows["not_idle"], rows["idle"] = not_idle & minutes, rows["idle_minutes"] & ~not_idle & ~unread
    rows["still"] = rows["still_minutes"] & ~on_node(read & ~rows["still_minutes"], rows["power_measured_us"] > 0)
    read_until = np.where(read != 0, rows["offset"] + np.frexp(read & ~(read >> 1))[1], 0)
    rows["read_until"] = reduce_by_group(np.maximum, read_until, rows.number_groups(("cluster_id", "node"))[0])


def _count_gpus(time_us: int, held: int) -> float:
    """Returns a holder's mean number of cards. Its mask of held minutes can be half a minute off at each end."""
    minutes = held.bit_count()
    mean = time_us / minutes / _MINUTE_US
    whole = round(mean)
    return float(whole) if abs(mean - whole) <= whole / minutes else mean


def _join_rows(rows: Frame, ids: list[WorkloadId]) -> Iterator[tuple[int, Holder]]:
    """Yields the number of each holder in the rows, and the holder with the masks of all its devices and hours."""
    devices, _ = rows.only(("number", "node", "gpu", "slice_profile", "read_until")).aggregate(
        ("number", "node", "gpu", "slice_profile"), {"read_until": np.maximum}
    )
    rows["short"] = rows["minutes"] & ~rows["idle"]
    masks = ("minutes", "short", "not_idle", "still")
    hours, _ = rows.aggregate(("number", "offset"), {"time_us": np.add} | dict.fromkeys(masks, np.bitwise_or))
    joined: dict[int, list[int]] = {}
    for own, offset, time_us, *of_hour in zip(
        *map(hours.to_list, ("number", "offset", "time_us", *masks)), strict=True
    ):
        total_us, *so_far = joined.get(own, (0, 0, 0, 0, 0))
        joined[own] = [total_us + time_us, *(mask | bits << offset for mask, bits in zip(so_far, of_hour, strict=True))]
    holders = {
        own: Holder(ids[own], Minutes(held, held & ~short, not_idle), _count_gpus(time_us, held), still)
        for own, (time_us, held, short, not_idle, still) in joined.items()
    }
    columns = ("number", "node", "gpu", "slice_profile", "read_until")
    for own, node, gpu, profile, read_until in zip(*map(devices.to_list, columns), strict=True):
        holder = holders[own]
        holder.nodes_read_until = max(holder.nodes_read_until, read_until)
        if node:
            holder.nodes.add(node)
        if gpu:
            holder.devices.add((gpu, profile or ""))
    return iter(holders.items())
