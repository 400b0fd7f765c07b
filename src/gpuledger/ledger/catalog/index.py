"""The catalog's index of the evidence: all facts about each subject, joined, and what follows for each workload."""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from cachetools import LRUCache

from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.packed_facts import Packed, pack, unpack, unpack_facts
from gpuledger.ledger.catalog.protocol import Sql
from gpuledger.model.evidence import Facts, Kind, Span, Subject
from gpuledger.model.usage import Demand, WorkloadRow

T = TypeVar("T")
_WORKLOAD_COLUMNS = ", ".join(f'"{name}"' for name in WorkloadRow._fields)
# The || keeps the database on the index by time: the one by kind would read every pod that there ever was.
_OF_KIND_DURING = "end_ms > ? AND start_ms < ? AND kind || '' = ?"
# Old builds of SQLite take 999 values a statement.
_NAMES_A_STATEMENT = 900
# A query that goes through a long time in steps must not keep what it read for each of them.
_MOST_KNOWN, _MOST_PERIODS = 32, 3


class Index:
    """The index of one cluster. A subject is something that facts are about, such as a card, node, pod or job."""

    def __init__(self, connection: Sql, cluster_id: int) -> None:
        self._connection = connection
        self.cluster_id = cluster_id
        self._known: LRUCache[Hashable, Any] = LRUCache(_MOST_KNOWN)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Returns a value that depends only on the key and this index. Callers share it, and must not change it.

        The parts of one query need much the same from the index. Any write to it drops all such values.
        """
        if key not in self._known:
            self._known[key] = compute()
        value: T = self._known[key]
        return value

    def spans(self, subject: Subject) -> list[Span]:
        return unpack_facts(self._packed("kind = ? AND name = ?", *subject)).get(subject, [])

    def facts_about(self, subjects: Iterable[Subject]) -> Facts:
        return unpack_facts(self.packed_about(subjects))

    def packed_about(self, subjects: Iterable[Subject]) -> Packed:
        """Returns the packed spans of those subjects that the index has."""
        by_kind: dict[str, list[str]] = {}
        for kind, name in subjects:
            by_kind.setdefault(kind, []).append(name)
        facts: Packed = {}
        for kind, names in by_kind.items():
            for placeholders, some in _in_lists(names):
                facts |= self._packed(f"kind = ? AND name IN ({placeholders})", kind, *some)
        return facts

    def facts_of_kind(self, *kinds: Kind) -> Facts:
        """Returns the facts of all subjects of these kinds. Callers share the lists of spans."""
        facts: Facts = {}
        for kind in sorted(kinds):
            facts |= self.once(("facts", kind), partial(self._read_facts, kind))
        return facts

    def _read_facts(self, kind: Kind) -> Facts:
        # The cards of one node mostly have the very same spans.
        spans_of = cache(unpack)
        return {subject: spans_of(packed) for subject, packed in self.packed_of_kind(kind).items()}

    def packed_of_kind(self, *kinds: Kind) -> Packed:
        return self._packed(f"kind IN ({', '.join('?' * len(kinds))})", *kinds)

    def packed_by_name(self, kind: Kind) -> Mapping[str, bytes]:
        """Returns the packed spans of a kind that has very many subjects, of which a caller unpacks only some."""
        statement = "SELECT name, spans FROM subjects WHERE cluster_id = ? AND kind = ?"
        return self.once(("packed", kind), lambda: dict(self._connection.execute(statement, [self.cluster_id, kind])))

    def facts_mentioning(self, subjects: Iterable[Subject], facts: Iterable[str]) -> Facts:
        """Returns the facts of those subjects that may have one of these facts. The others are not unpacked."""
        # A fact's name is packed as any text is, so the same text elsewhere is only a false alarm.
        mention = re.compile(b"|".join(re.escape(pack(fact)) for fact in facts))
        return {one: unpack(spans) for one, spans in self.packed_about(subjects).items() if mention.search(spans)}

    def has_any(self, kind: Kind) -> bool:
        statement = "SELECT 1 FROM subjects WHERE cluster_id = ? AND kind = ? LIMIT 1"
        return bool(self._connection.execute(statement, [self.cluster_id, kind]).fetchone())

    def time_ranges(self, kind: Kind, names: Iterable[str]) -> list[Interval]:
        """Returns the time in which each of the named subjects can cause usage, sorted."""
        return sorted(
            time_range
            for placeholders, some in _in_lists(list(names))
            for time_range in self._connection.execute(
                "SELECT start_ms, end_ms FROM subjects WHERE cluster_id = ? AND kind = ? "
                f"AND name IN ({placeholders}) AND start_ms + 0 IS NOT NULL",
                [self.cluster_id, kind, *some],
            )
        )

    def names_during(self, kind: Kind, interval: Interval) -> list[str]:
        """Returns the subjects of a kind that can cause usage in the interval. It suits kinds that have few."""
        statement = "SELECT name FROM subjects WHERE cluster_id = ? AND kind = ? AND end_ms + 0 > ? AND start_ms < ?"
        return [name for (name,) in self._connection.execute(statement, [self.cluster_id, kind, *interval])]

    def packed_during(self, kind: Kind, interval: Interval) -> Packed:
        """Returns the packed spans of the subjects of a kind that can cause usage in the interval."""
        return self._packed(_OF_KIND_DURING, *interval, kind)

    def subjects_during(self, kind: Kind, interval: Interval) -> list[Subject]:
        """Returns the subjects that `packed_during` gives, without their spans."""
        statement = f"SELECT name FROM subjects WHERE cluster_id = ? AND {_OF_KIND_DURING}"
        rows = self._connection.execute(statement, [self.cluster_id, *interval, kind])
        return sorted(Subject(kind.value, name) for (name,) in rows)

    def save(self, entries: Iterable[tuple[Subject, bytes, Interval | None]]) -> None:
        """Stores subjects. Each comes with all of its spans, packed, and the time in which it can cause usage."""
        self._write(
            "INSERT INTO subjects VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (cluster_id, kind, name) DO UPDATE "
            "SET start_ms = excluded.start_ms, end_ms = excluded.end_ms, spans = excluded.spans",
            (
                (self.cluster_id, str(kind), name, *(time_range or (None, None)), spans)
                for (kind, name), spans, time_range in entries
            ),
        )

    def remove(self, subjects: list[Subject]) -> None:
        if subjects:
            keys = ((self.cluster_id, str(kind), name) for kind, name in subjects)
            self._write("DELETE FROM subjects WHERE cluster_id = ? AND kind = ? AND name = ?", keys)

    def time_range(self) -> list[Interval]:
        """Returns the interval from the first instant that can have usage to the last, or an empty list."""
        statement = "SELECT min(start_ms), max(end_ms) FROM subjects WHERE cluster_id = ?"
        start_ms, end_ms = self._connection.execute(statement, [self.cluster_id]).fetchone()
        return [] if start_ms is None else [(start_ms, end_ms)]

    def time_held(self, nodes: Iterable[str]) -> dict[str, Interval]:
        """Returns, for each node, the time from its first holding to its last."""
        return {
            node: (start_ms, end_ms)
            for placeholders, some in _in_lists(list(nodes))
            for node, start_ms, end_ms in self._connection.execute(
                "SELECT node, min(start_ms), max(end_ms) FROM workloads "
                f"WHERE cluster_id = ? AND node IN ({placeholders}) GROUP BY node",
                [self.cluster_id, *some],
            )
        }

    def demand_on(self, node: str, overlap_ms: int) -> Demand:
        """Returns the most pods with whole GPUs that ran on a node at once, and the largest request on it.

        Two pods count as running at once only if they overlap for longer than `overlap_ms`, which a handover may take.
        """
        row = self._connection.execute(
            """
            WITH pods AS (SELECT DISTINCT namespace, workload, uid, start_ms, end_ms - ? AS end_ms FROM workloads
                          WHERE cluster_id = ? AND node = ? AND gpus >= 1 AND end_ms - start_ms > ?),
                 events AS (SELECT start_ms AS at_ms, 1 AS change FROM pods UNION ALL SELECT end_ms, -1 FROM pods)
            SELECT max(running) FROM (SELECT sum(change) OVER (ORDER BY at_ms) AS running FROM events) AS sums
            """,
            [overlap_ms, self.cluster_id, node, overlap_ms],
        ).fetchone()
        statement = "SELECT max(gpus) FROM workloads WHERE cluster_id = ? AND node = ?"
        (largest,) = self._connection.execute(statement, [self.cluster_id, node]).fetchone()
        return Demand(int(row[0] or 0), largest or 0.0)

    def host_votes(self) -> dict[tuple[str, str], int]:
        """Returns the weight of the evidence that an exporter's host name and a node's name mean one machine."""
        rows = self._connection.execute(
            "SELECT host, node, sum(weight_ms) FROM host_votes WHERE cluster_id = ? GROUP BY 1, 2 ORDER BY 1, 2",
            [self.cluster_id],
        )
        return {(host, node): weight_ms for host, node, weight_ms in rows}

    def save_host_votes(self, votes: Mapping[Subject, Mapping[tuple[str, str], int]]) -> None:
        keys = ((self.cluster_id, subject.name) for subject in votes)
        self._write("DELETE FROM host_votes WHERE cluster_id = ? AND subject = ?", keys)
        self._write(
            "INSERT INTO host_votes VALUES (?, ?, ?, ?, ?)",
            ((self.cluster_id, subject.name, *link, own[link]) for subject, own in votes.items() for link in own),
        )

    def save_workloads(self, replaced: Iterable[tuple[str, str]], rows: Iterable[WorkloadRow]) -> None:
        """Removes the rows of each namespace and name in `replaced`, and then adds the new rows."""
        self._write(
            "DELETE FROM workloads WHERE workload = ? AND namespace = ? AND +cluster_id = ?",
            ((name, namespace, self.cluster_id) for namespace, name in replaced),
        )
        placeholders = ", ".join("?" * len(WorkloadRow._fields))
        self._write(
            f"INSERT INTO workloads (cluster_id, {_WORKLOAD_COLUMNS}) VALUES (?, {placeholders})",
            ((self.cluster_id, *row) for row in rows),
        )

    def workloads_during(self, interval: Interval) -> list[WorkloadRow]:
        start_ms, end_ms = interval
        read = self.once("workloads by period", lambda: LRUCache[Interval, list[WorkloadRow]](_MOST_PERIODS))
        for (first_ms, after_ms), rows in read.items():
            if first_ms <= start_ms and end_ms <= after_ms:
                return [row for row in rows if (row.end_ms or 0) >= start_ms and (row.start_ms or 0) < end_ms]
        read[interval] = self._workloads("end_ms >= ? AND start_ms < ?", *interval)
        return list(read[interval])

    def workloads_in(self, namespaces: Iterable[str], interval: Interval) -> list[WorkloadRow]:
        test = "namespace IN ({}) AND end_ms >= ? AND start_ms < ?"
        lists = _in_lists(sorted(namespaces))
        return [row for marks, some in lists for row in self._workloads(test.format(marks), *some, *interval)]

    def holdings_on(self, nodes: Iterable[str], interval: Interval) -> list[tuple[str, str, int, int]]:
        """Returns the node, the `namespace/name`, the start and the end of each workload on these nodes."""
        return [
            row
            for placeholders, some in _in_lists(sorted(nodes))
            for row in self._connection.execute(
                "SELECT node, namespace || '/' || workload, start_ms, end_ms FROM workloads "
                f"WHERE cluster_id = ? AND node IN ({placeholders}) AND end_ms + 0 >= ? AND start_ms < ?",
                [self.cluster_id, *some, *interval],
            )
        ]

    def workloads_named_during(self, names: Iterable[str], interval: Interval) -> list[WorkloadRow]:
        # The + 0 keeps the database on the index by name.
        test = "workload IN ({}) AND end_ms + 0 >= ? AND start_ms < ?"
        lists = _in_lists(sorted(names))
        return [row for marks, some in lists for row in self._workloads(test.format(marks), *some, *interval)]

    def workloads_without_gpus(self, interval: Interval) -> list[WorkloadRow]:
        """Returns the pods that ran on a node, and whose number of GPUs is not known."""
        return self._workloads("gpus IS NULL AND node IS NOT NULL AND end_ms >= ? AND start_ms < ?", *interval)

    def workloads_not_started_by(self, instant_ms: int) -> list[WorkloadRow]:
        return self._workloads(
            "gpus IS NOT NULL AND (end_ms IS NULL OR (end_ms >= ? AND start_ms >= ?))", instant_ms, instant_ms
        )

    def waiting_pods_without_gpus(self, instant_ms: int) -> list[WorkloadRow]:
        """Returns the pods that never had a node, were still there at an instant, and ask for GPUs of unknown size."""
        return self._workloads("end_ms IS NULL AND gpus IS NULL AND known_until_ms >= ?", instant_ms)

    def workloads_called(self, name: str) -> list[WorkloadRow]:
        """Returns the workloads that have this name or uid."""
        return self._workloads("(workload = ? OR uid = ?)", name, name)

    def workloads_named(self, names: Iterable[str]) -> list[WorkloadRow]:
        lists = _in_lists(sorted(names))
        return [row for placeholders, some in lists for row in self._workloads(f"workload IN ({placeholders})", *some)]

    def workloads_owned_by(self, namespace: str, owner: str) -> list[WorkloadRow]:
        return self._workloads("owner = ? AND namespace = ?", owner, namespace)

    def workloads_labelled(self, value: str) -> list[WorkloadRow]:
        """Returns the workloads that have a label with this value, and perhaps some others."""
        return self._workloads("labels LIKE ?", f'%: "{value}"%')

    def workloads_labelled_in_any_case(self, name: str, value: str) -> list[WorkloadRow]:
        """Returns the workloads that have a label with this value in any letter case, and perhaps some others."""
        # The databases differ on what a backslash means in a pattern.
        pair = json.dumps({name: value})[1:-1].lower().replace("\\", "_")
        return self._workloads("lower(labels) LIKE ?", f"%{pair}%")

    def labels_during(self, interval: Interval) -> list[tuple[str, str, str, str | None, str]]:
        """Returns only the namespace, name, uid, owner and labels of what `workloads_during` gives, in no order."""
        statement = (
            "SELECT namespace, workload, uid, owner, labels FROM workloads "
            "WHERE +cluster_id = ? AND end_ms >= ? AND start_ms < ?"
        )
        return list(self._connection.execute(statement, [self.cluster_id, *interval]))

    def namespaces(self) -> list[str]:
        """Returns the namespaces that have ever had a workload."""
        statement = "SELECT DISTINCT namespace FROM workloads WHERE +cluster_id = ?"
        return self.once(
            "namespaces", lambda: [own for (own,) in self._connection.execute(statement, [self.cluster_id])]
        )

    def has_workload_with(self, labels: Collection[str], interval: Interval) -> bool:
        """Tells whether a workload in the interval may have one of these labels. A false alarm is possible."""
        tests = " OR ".join(["labels LIKE ?"] * len(labels))
        statement = (
            f"SELECT 1 FROM workloads WHERE +cluster_id = ? AND end_ms >= ? AND start_ms < ? AND ({tests}) LIMIT 1"
        )
        values = self.cluster_id, *interval, *(f'%"{name}":%' for name in labels)
        return self.once(("labelled", values), lambda: bool(self._connection.execute(statement, values).fetchone()))

    def has_job_with_attributes(self, interval: Interval) -> bool:
        """Tells whether a workload in the interval has no namespace, and has labels, an owner or a priority class."""
        statement = (
            "SELECT 1 FROM workloads WHERE +cluster_id = ? AND end_ms >= ? AND start_ms < ? AND namespace = '' "
            "AND (labels != '{}' OR owner IS NOT NULL OR priority_class IS NOT NULL) LIMIT 1"
        )
        return bool(self._connection.execute(statement, [self.cluster_id, *interval]).fetchone())

    def owners(self) -> list[tuple[str, str]]:
        """Returns the namespace and direct owner of every workload that has an owner."""
        statement = "SELECT DISTINCT namespace, owner FROM workloads WHERE cluster_id = ? AND owner IS NOT NULL"
        return self.once("direct owners", lambda: sorted(self._connection.execute(statement, [self.cluster_id])))

    def workload_names(self) -> list[str]:
        statement = (
            "SELECT workload FROM workloads WHERE +cluster_id = ? ORDER BY end_ms DESC NULLS LAST, workload LIMIT 10000"
        )
        return list(dict.fromkeys(name for (name,) in self._connection.execute(statement, [self.cluster_id])))

    def clear(self) -> None:
        self._known.clear()
        for table in ("subjects", "host_votes", "workloads"):
            self._connection.execute(f"DELETE FROM {table} WHERE cluster_id = ?", [self.cluster_id])

    def _write(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(statement, rows)
        self._known.clear()

    def _workloads(self, condition: str, *values: object) -> list[WorkloadRow]:
        statement = f"SELECT {_WORKLOAD_COLUMNS} FROM workloads WHERE +cluster_id = ? AND {condition}"
        statement += " ORDER BY namespace, workload, from_ms, uid, until_ms"
        return [WorkloadRow(*row) for row in self._connection.execute(statement, [self.cluster_id, *values])]

    def _packed(self, condition: str, *values: object) -> Packed:
        statement = f"SELECT kind, name, spans FROM subjects WHERE cluster_id = ? AND {condition}"
        rows = self._connection.execute(statement, [self.cluster_id, *values])
        return {Subject(kind, name): spans for kind, name, spans in sorted(rows)}


def _in_lists(names: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields the placeholders and the values for IN lists that are short enough for one statement."""
    for start in range(0, len(names), _NAMES_A_STATEMENT):
        some = names[start : start + _NAMES_A_STATEMENT]
        yield ", ".join("?" * len(some)), some
