"""Looks up who held some hardware at some time, and how those workloads ended."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, MINUTE_MS, Interval
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.runs.run_records import held_intervals, holding_during, uids
from gpuledger.model.hardware import idle_watts_of
from gpuledger.model.settings.sections.waste import Waste
from gpuledger.model.usage import WorkloadRow

NODE_FAIL = "NODE_FAIL"
_UNDER_WAY = ("RUNNING", "SUSPENDED", "PENDING")
_RUN_COLUMNS = ["table", "job", "raw_id", "submitted_ms", "start_ms", "end_ms", "finished", "time_limit_ms", "state"]


class Holder(NamedTuple):
    """A workload, as usage rows name it."""

    cluster_id: int
    namespace: str
    name: str
    uid: str


class Life(NamedTuple):
    start_ms: int
    end_ms: int
    state: str
    """The scheduler's last word, in capitals, or "" if only labels name the workload."""
    has_ended: bool
    owner: str = ""
    """What the user submitted, such as `PyTorchJob/llama`."""
    nodes: str = ""
    """For a run, its host list."""

    @property
    def kind(self) -> str:
        """The kind of its owner, such as `PyTorchJob`."""
        return self.owner.partition("/")[0]

    @property
    def has_failed(self) -> bool:
        return self.state in ("FAILED", NODE_FAIL)

    @property
    def was_cut_short(self) -> bool:
        return self.has_ended and self.state not in ("COMPLETED", "SUCCEEDED")


class Place(NamedTuple):
    """A card, or with no `gpu` a whole node, during some time."""

    cluster_id: int
    node: str
    gpu: str
    start_ms: int
    end_ms: int


class Stint(NamedTuple):
    """A workload, on all of its GPUs, during some time."""

    cluster_id: int
    namespace: str
    name: str
    uid: str
    start_ms: int
    end_ms: int


class CardHour(NamedTuple):
    """One holder's hour on one card, or on a GPU of the node that no exporter showed."""

    gpu: str | None
    hour_ms: int
    status: str
    holder: Holder
    minutes: int
    working_minutes: int
    still_minutes: int
    gpu_model: str
    activity: float | None
    watts: float | None

    def live_minutes(self, waste: Waste) -> int:
        """Returns the minutes in which the card worked, and its readings were not frozen.

        A card that reads as saturated and draws idle power only waits in a collective, as in the check `hung_job`.
        """
        is_saturated = (self.activity or 0) > waste.saturated_above
        if is_saturated and self.watts and self.watts <= (idle_watts_of(self.gpu_model, waste.idle_watts) or 0):
            return 0
        return self.working_minutes & ~self.still_minutes

    def mask_of(self, start_ms: int, end_ms: int) -> int:
        """Returns the minutes of this hour from the one that has `start_ms` to the one before that with `end_ms`."""
        first, stop = (min(max((at_ms - self.hour_ms) // MINUTE_MS, 0), 60) for at_ms in (start_ms, end_ms))
        return (1 << stop) - (1 << min(first, stop))


def files_at(entries: Sequence[FileEntry], place: Place | Stint) -> list[FileEntry]:
    """Returns the usage files that may have rows of a place."""
    own = (entry for entry in entries if entry.cluster_id == place.cluster_id)
    return [entry for entry in own if entry.start_ms < place.end_ms and place.start_ms < entry.end_ms]


def read_card_hours(snapshot: Snapshot, places: Sequence[Place], condition: str) -> list[list[CardHour]]:
    """Returns the usage rows of each place that meet a SQL condition. All places are read in one query."""
    on_card = "(asked.gpu = '' OR usage.gpu = asked.gpu OR (usage.gpu IS NULL AND asked.node != ''))"
    return _read_hours(snapshot, places, f"coalesce(usage.node, '') = asked.node AND {on_card} AND {condition}")


def read_stints(snapshot: Snapshot, stints: Sequence[Stint]) -> list[list[CardHour]]:
    """Returns the held usage rows of each stint."""
    is_own = "coalesce(usage.namespace, '') = asked.namespace AND coalesce(usage.uid, '') = asked.uid"
    return _read_hours(snapshot, stints, f"workload = asked.name AND {is_own} AND status = 'held'")


def _read_hours(snapshot: Snapshot, asked: Sequence[Place | Stint], condition: str) -> list[list[CardHour]]:
    found: list[list[CardHour]] = [[] for _ in asked]
    if not asked:
        return found
    during = min(one.start_ms for one in asked) - HOUR_MS, max(one.end_ms for one in asked)
    stored = snapshot.catalog.files(FileKind.USAGE, during)
    entries = list(dict.fromkeys(entry for one in asked for entry in files_at(stored, one)))
    table = pa.table([*zip(*asked, strict=True), range(len(asked))], names=[*asked[0]._fields, "number"])
    rows = UsageFiles(snapshot, entries, during).rows(
        f"""
        SELECT number, usage.gpu, hour_ms, status, coalesce(usage.namespace, '') AS namespace,
               coalesce(workload, '') AS workload, coalesce(usage.uid, '') AS uid,
               coalesce(bit_or(minutes), 0) AS minutes, coalesce(bit_or(working_minutes), 0) AS working,
               coalesce(bit_or(still_minutes), 0) AS still, coalesce(min(gpu_model), '') AS gpu_model,
               sum(activity_us) / nullif(sum(activity_measured_us), 0) AS activity,
               sum(energy_joules) * 1e6 / nullif(sum(power_measured_us), 0) AS watts
        FROM usage JOIN asked ON usage.cluster_id = asked.cluster_id
             AND hour_ms + {HOUR_MS:d} > start_ms AND hour_ms < end_ms AND {condition}
        GROUP BY ALL ORDER BY ALL
        """,
        {"asked": table},
    )
    for number, gpu, hour_ms, status, namespace, name, uid, *measures in (row.values() for row in rows):
        holder = Holder(asked[number].cluster_id, namespace, name, uid)
        found[number].append(CardHour(gpu, hour_ms, status, holder, *measures))
    return found


class Lives:
    """Reads the records of some workloads, without reading those of all others."""

    def __init__(self, snapshot: Snapshot, during: Interval, max_gap_ms: int) -> None:
        self._snapshot, self._during, self._max_gap_ms = snapshot, during, max_gap_ms
        self._attributes = Attributes(snapshot, during, max_gap_ms)
        self._read_until_ms: dict[int, int] = {}

    def of(self, holders: Collection[Holder]) -> dict[Holder, Life]:
        """Returns the life of each of the holders that has a record or a label."""
        names, lives = defaultdict(set), dict[Holder, Life]()
        for holder in holders:
            names[holder.cluster_id].add(holder.name)
        for cluster_id, own in names.items():
            lives.update(self._of_pods(cluster_id, self._snapshot.index(cluster_id).workloads_named(own)))
            lives.update(self._of_runs(cluster_id, "job", own))
        return {holder: lives[holder] for holder in holders if holder in lives}

    def with_failed_nodes(self) -> dict[Holder, Life]:
        """Returns the runs that ended as NODE_FAIL, and held GPUs in the period."""
        clusters = self._snapshot.catalog.clusters()
        return dict(run for cluster_id in clusters for run in self._of_runs(cluster_id, "state", [NODE_FAIL]))

    def of_same_owner(self, pod: Holder, owner: str, during: Interval) -> dict[Holder, Life]:
        rows = self._snapshot.index(pod.cluster_id).workloads_in([pod.namespace], during)
        return {holder: life for holder, life in self._of_pods(pod.cluster_id, rows) if life.owner == owner}

    def _of_runs(self, cluster_id: int, column: str, values: Collection[str]) -> Iterator[tuple[Holder, Life]]:
        wanted = pa.array(sorted(values), pa.string())
        for _, runs in JobFiles(self._snapshot, cluster_id).columns([*_RUN_COLUMNS, "nodes", "gres"], self._during):
            runs = holding_during(runs.filter(pc.is_in(runs[column], wanted)), self._during)
            starts_ms, ends_ms = (edges.tolist() for edges in held_intervals(runs))
            for run, uid, *held in zip(runs.to_pylist(), uids(runs).to_pylist(), starts_ms, ends_ms, strict=True):
                if run["gres"]:
                    life = Life(held[0], held[1], run["state"], run["finished"], nodes=run["nodes"])
                    yield Holder(cluster_id, "", run["job"], uid), life

    def _of_pods(self, cluster_id: int, rows: list[WorkloadRow]) -> Iterator[tuple[Holder, Life]]:
        """Yields the lives of pods, and of jobs that only labels name. Of one workload's lives, the best comes last."""
        for row in sorted(rows, key=lambda row: (row.basis, row.from_ms)):
            if row.start_ms is not None and row.end_ms is not None:
                state = (self._attributes.state(cluster_id, row) or "").upper()
                has_ended = state not in _UNDER_WAY if state else self._is_outlived(cluster_id, row.end_ms)
                life = Life(row.start_ms, row.end_ms, state, has_ended, self._attributes.owner(cluster_id, row) or "")
                yield Holder(cluster_id, row.namespace, row.workload, row.uid), life

    def _is_outlived(self, cluster_id: int, end_ms: int) -> bool:
        """Tells whether the cluster's readings go on after a label's end. Otherwise the data ended, and not the job."""
        if cluster_id not in self._read_until_ms:
            entries = self._snapshot.catalog.files(FileKind.READINGS, cluster_id=cluster_id)
            self._read_until_ms[cluster_id] = max((entry.end_ms for entry in entries), default=times.FOREVER_MS)
        return end_ms + self._max_gap_ms < self._read_until_ms[cluster_id]
