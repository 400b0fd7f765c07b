"""Looks up what usage rows do not carry, as it was at the time: a workload's owner, state and labels (rule 13)."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import count, pairwise
from operator import attrgetter
from typing import NamedTuple

import msgspec
import pyarrow.compute as pc

from gpuledger.billing.pricing.lookup.node_labels import LABELLED_WITHIN_MS
from gpuledger.billing.pricing.lookup.own_labels import LabelValues, NameInCluster, group_records, read_label_values
from gpuledger.billing.pricing.lookup.owners import owners_in
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.holdings import dated_labels
from gpuledger.metering.runs.run_records import held_intervals, holding_during, uids
from gpuledger.metering.spans import Timeline, lasting_timeline, value_at
from gpuledger.model.evidence import RECORDS, Kind, Pairs, Span
from gpuledger.model.keys import ANNOTATION_PREFIX, LABEL_PREFIX, NAMESPACE_LABEL_PREFIX, PREFIXES, stored_name
from gpuledger.model.object_metadata import OMITTED_KEY
from gpuledger.model.usage import WorkloadRow

# The cluster's id, and the workload's namespace, name and uid.
WorkloadId = tuple[int, str, str, str]
# These keys are columns of a run's record.
RUN_KEYS = ("state", "job_name", "reservation", "wckey")
# These columns give a run's uid and the time of its holding.
_RUN_IDENTITY = ("table", "raw_id", "submitted_ms", "start_ms", "end_ms", "finished", "time_limit_ms")
# Once this many workloads have been asked about, all of the period's are read together.
_MOST_READ_SINGLY = 2000
_FROM_MS = attrgetter("from_ms")
_stored_name = cache(stored_name)


class _RunTimes(NamedTuple):
    """When each of a cluster's runs held its GPUs. A run's uid gives its position in the lists."""

    position_of: dict[str, int]
    starts_ms: list[int]
    ends_ms: list[int]


class Attributes:
    """The attributes of the workloads of one period. Each part of the catalog is read when it is first needed."""

    def __init__(self, snapshot: Snapshot, during: Interval, max_gap_ms: int) -> None:
        self._snapshot, self._during, self._max_gap_ms = snapshot, during, max_gap_ms
        self._with_margin = during[0] - HOUR_MS, during[1]
        self._labels_in = cache(msgspec.json.decode)
        self._run_values = cache(self._read_run_values)
        self._run_times = cache(self._read_run_times)
        self._may_have = cache(self._search_labels)
        self._owners = cache(lambda cluster_id: owners_in(snapshot.index(cluster_id)))
        self._records, self._records_named = cache(self._read_records), cache(self._read_records_named)
        self.label_values = cache(self._read_label_values)
        """Returns the values that a cluster's workloads have themselves for a label, an annotation or `owner`."""

    def of_workload(self, key: str, workload: WorkloadId, at_ms: int) -> str | None:
        """Returns a key's value at an instant, for a pod or for a job that only labels name."""
        if key.startswith((LABEL_PREFIX, ANNOTATION_PREFIX)):
            own = self.label_values(key, workload[0]).at(workload[1:], at_ms)
            return own or self.of_namespace(key, workload[0], workload[1], at_ms)
        if key == "owner":
            return self.label_values(key, workload[0]).at(workload[1:], at_ms)
        return self.of_row(key, workload, self._row_at(workload, at_ms), at_ms)

    def _read_label_values(self, key: str, cluster_id: int) -> LabelValues:
        return read_label_values(self._snapshot.index(cluster_id), self._with_margin, key)

    def run_values(self, key: str, cluster_id: int) -> Mapping[str, str]:
        """Returns the values of one of `RUN_KEYS` by uid. Runs that have no value are left out."""
        return self._run_values(key)[cluster_id]

    def _row_at(self, workload: WorkloadId, at_ms: int) -> WorkloadRow | None:
        rows = self.rows_of(workload)
        return rows[bisect_right(rows, at_ms, lo=1, key=_FROM_MS) - 1] if rows else None

    def of_run(self, key: str, workload: WorkloadId, at_ms: int) -> str | None:
        """Returns a key's value at an instant, for a run that Slurm or a job table recorded."""
        cluster_id, _, name, uid = workload
        if key in RUN_KEYS:
            return self.run_values(key, cluster_id).get(uid)
        if not self._jobs_have_attributes:
            return None
        # Labels on an exporter's series are kept under the id in `hpc_job`, which may be either of a run's.
        value, raw_id = self.of_workload(key, (cluster_id, "", name, ""), at_ms), uid.partition("@")[0]
        if not value and raw_id != name:
            value = self.of_workload(key, (cluster_id, "", raw_id, ""), at_ms)
        return value or None

    def of_row(self, key: str, workload: WorkloadId, row: WorkloadRow | None, at_ms: int) -> str | None:
        """Returns a key's value from one record of a workload. A label that the record lacks is the namespace's."""
        cluster_id, namespace, _, _ = workload
        if key.startswith(PREFIXES):
            own = self._labels_in(row.labels) if row and not key.startswith(NAMESPACE_LABEL_PREFIX) else {}
            return own.get(_stored_name(key)) or self.of_namespace(key, cluster_id, namespace, at_ms)
        if key == "owner" and row:
            return self.owner(cluster_id, row)
        if key == "state" and row:
            return self.state(cluster_id, row)
        return getattr(row, key, None)

    def of_namespace(self, key: str, cluster_id: int, namespace: str, at_ms: int) -> str | None:
        """Returns a namespace's label or annotation at an instant."""
        labels = value_at(self._namespaces.get((cluster_id, namespace), []), at_ms) or {}
        return labels.get(_stored_name(key)) or None

    def rows_of(self, workload: WorkloadId) -> Sequence[WorkloadRow]:
        """Returns a workload's records in order of time. It has a new one for each change of its labels."""
        cluster_id, name = workload[0], workload[2]
        is_one_of_few = self._records_named.cache_info().currsize < _MOST_READ_SINGLY
        records = self._records_named(cluster_id, name) if is_one_of_few else self._records(cluster_id)
        return records.get(workload[1:], ())

    def own_label(self, key: str, row: WorkloadRow) -> str | None:
        """Returns a label or an annotation of the pod itself, and never its namespace's."""
        return None if key.startswith(NAMESPACE_LABEL_PREFIX) else self._labels_in(row.labels).get(_stored_name(key))

    def namespaces_omitting(self, key: str) -> set[str]:
        """Returns the namespaces that had an annotation whose value was not stored, or whose pods had."""
        rows = (row for index in self._indexes for row in index.workloads_during(self._with_margin))
        of_pods = {row.namespace for row in rows if _omits(self._labels_in(row.labels), key)}
        return of_pods | {
            name for (_, name), dated in self._namespaces.items() if any(_omits(own, key) for _, _, own in dated)
        }

    def is_omitted(self, key: str, workload: WorkloadId, at_ms: int) -> bool:
        """Tells whether a pod's value of an annotation is unknown, because the value was not stored."""
        row = self._row_at(workload, at_ms)
        own = self._labels_in(row.labels) if row else {}
        inherited = value_at(self._namespaces.get(workload[:2], []), at_ms) or {}
        return _omits(own, key) or (stored_name(key) not in own and _omits(inherited, key))

    def creator(self, cluster_id: int, row: WorkloadRow) -> str | None:
        """Returns the user who made the pod's owner, where the owner says."""
        spans = self._owners(cluster_id).spans_of(row.namespace, self.owner(cluster_id, row))
        own = [span for span in spans if span.fact == "creator"]
        dated = lasting_timeline(own, self._max_gap_ms) if own else []
        return dict(value_at(dated, row.start_ms or row.created_ms or 0) or ()).get("user")

    def some_pod_may_have(self, keys: Iterable[str]) -> bool:
        """Tells, without reading the workloads, whether any may have one of these labels or annotations itself."""
        return self._may_have(tuple(map(stored_name, keys)))

    def _search_labels(self, names: Sequence[str]) -> bool:
        return any(index.has_workload_with(names, self._with_margin) for index in self._indexes)

    @cached_property
    def _jobs_have_attributes(self) -> bool:
        """Whether an exporter's labels say more of any job than when it ran."""
        return any(index.has_job_with_attributes(self._with_margin) for index in self._indexes)

    @property
    def _indexes(self) -> Iterator[Index]:
        return map(self._snapshot.index, self._snapshot.catalog.clusters())

    def owner(self, cluster_id: int, row: WorkloadRow) -> str | None:
        """Returns what the user submitted, such as `PyTorchJob/llama`, or None for a pod that nothing owns."""
        return self._owners(cluster_id).topmost(row.namespace, row.owner, row.labels)

    def owners(self, cluster_id: int, row: WorkloadRow) -> Sequence[str]:
        """Returns a pod's known owners, from the nearest to the topmost."""
        return self._owners(cluster_id).of_pod(row.namespace, row.owner, row.labels)

    def holding(self, workload: WorkloadId, scheduler: str) -> tuple[int | None, int | None, str | None]:
        """Returns a holding's start and end, and whether they are known from `scheduler` or `labels`."""
        if scheduler:
            cluster_id, _, _, uid = workload
            runs = self._run_times(cluster_id)
            if (position := runs.position_of.get(uid)) is None:
                return None, None, "scheduler"
            return runs.starts_ms[position], runs.ends_ms[position], "scheduler"
        rows = sorted(self.rows_of(workload), key=lambda row: row.basis)
        return (rows[-1].start_ms, rows[-1].end_ms, rows[-1].basis) if rows else (None, None, None)

    def parent_account(self, cluster_id: int, account: str, at_ms: int) -> str | None:
        return dict(value_at(self._accounts.get((cluster_id, account), []), at_ms) or ()).get("name")

    def state(self, cluster_id: int, row: WorkloadRow) -> str | None:
        """Returns a pod's state. A pod whose series ended while the cluster's other series went on was deleted."""
        records_end_ms = self._records_until_ms[cluster_id] - self._max_gap_ms
        gone = row.known_until_ms is not None and row.known_until_ms < records_end_ms
        return "Deleted" if row.state in ("Running", "Pending") and gone else row.state

    def account_changes_ms(self) -> set[int]:
        """Returns the instants at which the record of any Slurm account changed."""
        return {start for timeline in self._accounts.values() for start, _, _ in timeline[1:]}

    def label_changes_ms(self, keys: Sequence[str]) -> set[int]:
        """Returns the instants at which one of these labels changed.

        Other labels are left out, because a day with a change in it cannot be read from its rollup.
        """
        of_workloads = (self.label_values(key, own) for key in keys for own in self._snapshot.catalog.clusters())
        return self.namespace_changes_ms(keys).union(*(values.changes_ms() for values in of_workloads))

    def namespace_changes_ms(self, keys: Iterable[str]) -> set[int]:
        """Returns the instants at which one of these labels or annotations of a namespace changed."""
        dated = ([(start_ms, labels) for start_ms, _, labels in timeline] for timeline in self._namespaces.values())
        return _changes_ms(dated, keys)

    @cached_property
    def _records_until_ms(self) -> dict[int, int]:
        """For each cluster, the last time seen by kube-state-metrics, whose spans are those with a stream."""
        return {
            cluster_id: max((s.last_ms for s in self._snapshot.index(cluster_id).spans(RECORDS) if s.stream), default=0)
            for cluster_id in self._snapshot.catalog.clusters()
        }

    def _read_run_values(self, column: str) -> dict[int, dict[str, str]]:
        """Returns each cluster's values of one column of its runs, by uid. Runs that have no value are left out."""
        found: dict[int, dict[str, str]] = {}
        for cluster_id in self._snapshot.catalog.clusters():
            values = found[cluster_id] = {}
            for _, runs in JobFiles(self._snapshot, cluster_id).columns([*_RUN_IDENTITY, column], self._during):
                runs = holding_during(runs.filter(pc.not_equal(runs[column], "")), self._during)
                values.update(zip(uids(runs).to_pylist(), runs[column].to_pylist(), strict=True))
        return found

    def _read_run_times(self, cluster_id: int) -> _RunTimes:
        files = JobFiles(self._snapshot, cluster_id).columns(list(_RUN_IDENTITY), self._during)
        found = _RunTimes({}, [], [])
        for runs in (holding_during(own, self._during) for _, own in files):
            found.position_of.update(zip(uids(runs).to_pylist(), count(len(found.starts_ms))))
            starts_ms, ends_ms = held_intervals(runs)
            found.starts_ms.extend(starts_ms.tolist())
            found.ends_ms.extend(ends_ms.tolist())
        return found

    @cached_property
    def _accounts(self) -> dict[tuple[int, str], Timeline[Pairs]]:
        return {
            (cluster_id, subject.name): lasting_timeline(spans, self._max_gap_ms)
            for cluster_id in self._snapshot.catalog.clusters()
            for subject, spans in self._snapshot.index(cluster_id).facts_of_kind(Kind.ACCOUNT).items()
        }

    def _read_records_named(self, cluster_id: int, name: str) -> dict[NameInCluster, list[WorkloadRow]]:
        return group_records(self._snapshot.index(cluster_id).workloads_named_during([name], self._with_margin))

    def _read_records(self, cluster_id: int) -> dict[NameInCluster, list[WorkloadRow]]:
        index, during = self._snapshot.index(cluster_id), self._with_margin
        return index.once(("records", during), lambda: group_records(index.workloads_during(during)))

    @cached_property
    def _namespaces(self) -> dict[tuple[int, str], Timeline[dict[str, str]]]:
        return {
            (cluster_id, subject.name): _backdate_first_labels(dated_labels(spans, self._max_gap_ms), spans)
            for cluster_id in self._snapshot.catalog.clusters()
            for subject, spans in self._snapshot.index(cluster_id).facts_of_kind(Kind.NAMESPACE).items()
        }


def _backdate_first_labels(dated: Timeline[dict[str, str]], spans: list[Span]) -> Timeline[dict[str, str]]:
    """Gives a namespace from its start the labels that it gets just afterwards, or its first hour would lack them."""
    settled_ms = min(span.first_ms for span in spans) + LABELLED_WITHIN_MS
    settled = value_at(dated, settled_ms) or {}
    return [(start, end, settled | labels if end <= settled_ms else labels) for start, end, labels in dated]


def _omits(labels: dict[str, str], key: str) -> bool:
    return stored_name(key).partition(":")[2] in labels.get(OMITTED_KEY, "").split(",")


def _changes_ms(objects: Iterable[list[tuple[int, dict[str, str]]]], keys: Iterable[str]) -> set[int]:
    """Returns when any object's value of one of the keys changed. An object is its sets of labels, with starts."""
    names = [stored_name(key) for key in keys]
    return {
        at_ms
        for dated in objects
        for (_, before), (at_ms, after) in pairwise(dated)
        if any(before.get(name) != after.get(name) for name in names)
    }
