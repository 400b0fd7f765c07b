"""The catalog's record of what happened: clusters, ingests, and the files that they brought."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval, union
from gpuledger.ledger.catalog.protocol import Sql, insert_numbered
from gpuledger.ledger.catalog.state import State
from gpuledger.model.evidence import DEFAULT_CLUSTER

# This is part of the name of each file that `compact` wrote.
COMPACTED = ".compacted"
# This entry of the state holds the id of an ingest, and the time that it and all earlier ones were read for.
_SUMMARY = "summary", "ingested"
# This kind of state holds a cluster's id under each name that the cluster once had.
_ALIASES = "cluster-alias"


class FileKind(StrEnum):
    READINGS = "readings"
    FACTS = "facts"
    RUNS = "runs"
    COUNTERS = "counters"
    # These hold an expired day as it was before late records amended it. Like evidence, they cannot be made again.
    ORIGINALS = "originals"
    # The next five kinds are derived from the evidence.
    JOBS = "jobs"
    USAGE = "usage"
    ROLLUPS = "rollups"
    PARTIALS = "partials"
    TOKENS = "tokens"


SUMMARIES = (FileKind.ROLLUPS, FileKind.PARTIALS)
"""The kinds of file that are made from one usage file and go with it. Queries can do without them."""


class FileEntry(NamedTuple):
    """A file as the catalog lists it."""

    path: str
    """The path relative to the ledger's folder or bucket."""
    kind: str
    cluster_id: int
    start_ms: int
    end_ms: int
    entries: int
    """The number of samples, spans or rows in the file."""
    bytes: int
    sha256: str
    fingerprint: str
    """This is empty for evidence that an ingest brought. For usage it is a hash of the rules and settings that made the
    file, and for a job file it is the name of the range of ids. For the `SUMMARIES`, see each one's `Label`.
    """

    @property
    def is_evidence(self) -> bool:
        return self.kind not in (FileKind.JOBS, FileKind.USAGE, FileKind.TOKENS, *SUMMARIES)

    @property
    def is_compacted(self) -> bool:
        return COMPACTED in self.path

    @property
    def interval(self) -> Interval:
        return self.start_ms, self.end_ms


class IngestEntry(NamedTuple):
    """An ingest, with the sums over its windows."""

    id: int
    source: str
    user_name: str
    started_ms: int
    finished_ms: int | None
    retracted_ms: int | None
    start_ms: int
    end_ms: int
    samples: int
    dropped: int
    records: int


class _WindowRow(NamedTuple):
    start_ms: int
    end_ms: int
    last_sample_ms: int | None
    samples: int
    dropped: int
    records: int

    def join(self, later: "_WindowRow") -> "_WindowRow":
        return _WindowRow(
            self.start_ms,
            max(self.end_ms, later.end_ms),
            max(filter(None, (self.last_sample_ms, later.last_sample_ms)), default=None),
            self.samples + later.samples,
            self.dropped + later.dropped,
            self.records + later.records,
        )


class Catalog:
    """Reads and changes the tables of clusters, ingests and files within one transaction."""

    def __init__(self, connection: Sql) -> None:
        self._sql = connection.execute
        self._state = State(connection)

    def clusters(self) -> dict[int, str]:
        return dict(self._sql("SELECT id, name FROM clusters ORDER BY id").fetchall())

    def cluster_id(self, name: str) -> int:
        """Finds the cluster that has or had this name, or else adds one."""
        known = self._sql("SELECT id FROM clusters WHERE name = ?", [name]).fetchone()
        if known:
            return int(known[0])
        return self._state.get(_ALIASES, name, int) or insert_numbered(self._sql, "clusters", name=name)

    def cluster_ids(self) -> dict[str, int]:
        """Returns the clusters' ids by their names, the former ones included."""
        return self._state.all(_ALIASES, int) | {name: cluster_id for cluster_id, name in self.clusters().items()}

    def rename_cluster(self, cluster_id: int, name: str) -> None:
        """Renames a cluster. The old name stays as an alias, since the cluster's sources go on using it."""
        old = self.clusters()[cluster_id]
        # The default name stands for no name at all, so the next source that gives none may be of another cluster.
        if old != DEFAULT_CLUSTER:
            self._state.put(_ALIASES, old, cluster_id)
        self._state.remove(_ALIASES, name)
        self._sql("UPDATE clusters SET name = ? WHERE id = ?", [name, cluster_id])

    def remove_cluster(self, cluster_id: int) -> None:
        for alias, own_id in self._state.all(_ALIASES, int).items():
            if own_id == cluster_id:
                self._state.remove(_ALIASES, alias)
        self._sql("DELETE FROM clusters WHERE id = ?", [cluster_id])

    def files(
        self, kind: FileKind | None = None, during: Interval = (BEGINNING_MS, FOREVER_MS), cluster_id: int | None = None
    ) -> list[FileEntry]:
        """Returns the files that overlap the interval, in the order of their starts."""
        kinds = [kind] if kind else list(FileKind)
        rows = self._sql(
            f"SELECT {', '.join(FileEntry._fields)} FROM files WHERE kind IN ({', '.join('?' * len(kinds))}) "
            "AND end_ms > ? AND start_ms < ? AND cluster_id = coalesce(?, cluster_id) ORDER BY start_ms, path",
            [*kinds, *during, cluster_id],
        )
        return [FileEntry(*row) for row in rows]

    def all_data(self) -> Interval | None:
        """Returns the time from the first instant that was ingested to the last, or None for an empty ledger."""
        statement = "SELECT min(start_ms), max(end_ms) FROM files WHERE kind IN (?, ?, ?, ?)"
        kinds = [FileKind.READINGS, FileKind.FACTS, FileKind.RUNS, FileKind.COUNTERS]
        start_ms, end_ms = self._sql(statement, kinds).fetchone()
        return None if start_ms is None else (start_ms, end_ms)

    def same_evidence(self, entry: FileEntry) -> FileEntry | None:
        """Returns the listed evidence file that has the same content, whatever its name."""
        row = self._sql(
            f"SELECT {', '.join(FileEntry._fields)} FROM files "
            "WHERE kind = ? AND end_ms = ? AND start_ms = ? AND cluster_id = ? AND sha256 = ? AND fingerprint = ''",
            [entry.kind, entry.end_ms, entry.start_ms, entry.cluster_id, entry.sha256],
        ).fetchone()
        return FileEntry(*row) if row else None

    def add_file(self, entry: FileEntry) -> bool:
        """Lists a file, and returns False if it was listed already."""
        placeholders = ", ".join("?" * len(entry))
        statement = f"INSERT INTO files ({', '.join(FileEntry._fields)}) VALUES ({placeholders}) ON CONFLICT DO NOTHING"
        return self._sql(statement, entry).rowcount > 0

    def remove_files(self, entries: Iterable[FileEntry]) -> None:
        """Takes files off the list. A usage file takes its summaries with it."""
        for entry in entries:
            self._sql("DELETE FROM files WHERE path = ?", [entry.path])
            if entry.kind == FileKind.USAGE:
                self.remove_summaries(entry)

    def set_fingerprint(self, usage: FileEntry, fingerprint: str) -> None:
        self._sql("UPDATE files SET fingerprint = ? WHERE path = ?", [fingerprint, usage.path])

    def remove_summaries(self, usage: FileEntry) -> None:
        statement = "DELETE FROM files WHERE kind IN (?, ?) AND end_ms = ? AND fingerprint LIKE ?"
        self._sql(statement, [*SUMMARIES, usage.end_ms, f"{usage.path} %"])

    def add_ingest(self, source: str, given_cluster: str, user_name: str, version: str, started_ms: int) -> int:
        who = {"user_name": user_name, "version": version}
        return insert_numbered(
            self._sql, "ingests", source=source, given_cluster=given_cluster, started_ms=started_ms, **who
        )

    def add_window(
        self, ingest_id: int, window: Interval, last_sample_ms: int | None, samples: int, dropped: int, records: int
    ) -> None:
        self._forget_summary_with(ingest_id)
        values = [ingest_id, *window, last_sample_ms, samples, dropped, records]
        self._sql("INSERT INTO windows VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def join_windows(self) -> None:
        """Joins the windows of each ingest that meet or overlap, and adds up their counts."""
        several = "SELECT ingest_id FROM windows GROUP BY ingest_id HAVING count(*) > 1 ORDER BY 1"
        for (ingest_id,) in self._sql(several).fetchall():
            statement = f"SELECT {', '.join(_WindowRow._fields)} FROM windows WHERE ingest_id = ? ORDER BY 1, 2"
            windows = [_WindowRow(*row) for row in self._sql(statement, [ingest_id]).fetchall()]
            joined = windows[:1]
            for window in windows[1:]:
                if window.start_ms > joined[-1].end_ms:
                    joined.append(window)
                else:
                    joined[-1] = joined[-1].join(window)
            if len(joined) < len(windows):
                self._sql("DELETE FROM windows WHERE ingest_id = ?", [ingest_id])
                for start_ms, end_ms, last_sample_ms, samples, dropped, records in joined:
                    self.add_window(ingest_id, (start_ms, end_ms), last_sample_ms, samples, dropped, records)

    def claim(self, ingest_id: int, entry: FileEntry) -> None:
        """Records that an ingest brought a file, so that a retraction can find the file."""
        self._sql("INSERT INTO claims VALUES (?, ?) ON CONFLICT DO NOTHING", [entry.path, ingest_id])

    def finish_ingest(self, ingest_id: int, now_ms: int) -> None:
        self._sql("UPDATE ingests SET finished_ms = ? WHERE id = ?", [now_ms, ingest_id])

    def is_retracted(self, ingest_id: int) -> bool:
        return bool(self._sql("SELECT 1 FROM ingests WHERE id = ? AND retracted_ms > 0", [ingest_id]).fetchone())

    def retracted_ids(self) -> set[int]:
        return {ingest_id for (ingest_id,) in self._sql("SELECT id FROM ingests WHERE retracted_ms > 0")}

    def retract_ingest(self, ingest_id: int, now_ms: int) -> None:
        """Marks an ingest as retracted. The caller must remove the ingest's claims."""
        self._forget_summary_with(ingest_id)
        self._sql("UPDATE ingests SET retracted_ms = ? WHERE id = ?", [now_ms, ingest_id])

    def unclaim(self, entry: FileEntry, ingest_id: int | None = None) -> None:
        """Removes one ingest's claim on a file, or with no `ingest_id` every claim."""
        statement = "DELETE FROM claims WHERE path = ? AND ingest_id = coalesce(?, ingest_id)"
        self._sql(statement, [entry.path, ingest_id])

    def files_of(self, ingest_id: int) -> list[FileEntry]:
        statement = f"SELECT {', '.join(FileEntry._fields)} FROM files JOIN claims USING (path) WHERE ingest_id = ?"
        return [FileEntry(*row) for row in self._sql(f"{statement} ORDER BY start_ms, path", [ingest_id])]

    def file(self, path: str) -> FileEntry | None:
        row = self._sql(f"SELECT {', '.join(FileEntry._fields)} FROM files WHERE path = ?", [path]).fetchone()
        return FileEntry(*row) if row else None

    def last_ingest_id(self) -> int:
        return int(self._sql("SELECT coalesce(max(id), 0) FROM ingests").fetchone()[0])

    def source_of(self, ingest_id: int) -> tuple[str, str]:
        """Returns an ingest's source, and the cluster name that the ingest was given, or ""."""
        source, cluster = self._sql("SELECT source, given_cluster FROM ingests WHERE id = ?", [ingest_id]).fetchone()
        return source, cluster

    def is_listed(self, entry: FileEntry) -> bool:
        return self.file(entry.path) is not None

    def ingests(self, only_id: int | None = None) -> list[IngestEntry]:
        rows = self._sql(
            "SELECT id, source, user_name, started_ms, finished_ms, retracted_ms, min(start_ms), max(end_ms), "
            "sum(samples), sum(dropped), sum(records) "
            "FROM ingests JOIN windows ON ingest_id = id WHERE id BETWEEN ? AND ? GROUP BY id ORDER BY id",
            [0, 2**62] if only_id is None else [only_id, only_id],
        )
        return [IngestEntry(*row) for row in rows]

    def windows_of(self, ingest_id: int) -> list[Interval]:
        return union(self._sql("SELECT start_ms, end_ms FROM windows WHERE ingest_id = ?", [ingest_id]).fetchall())

    def ingests_of(self, entry: FileEntry) -> list[int]:
        return [row[0] for row in self._sql("SELECT ingest_id FROM claims WHERE path = ? ORDER BY 1", [entry.path])]

    def last_sample_ms(self, source: str, given_cluster: str, now_ms: int) -> int | None:
        """Returns the time of the source's newest sample, from which a read can resume without leaving a gap.

        An ingest whose newest sample is later than now, or than the start of a later ingest, does not count. One of the
        two clocks was wrong, and the earlier time is the safe one.
        """
        rows = self._sql(
            "SELECT started_ms, max(last_sample_ms) FROM windows JOIN ingests ON ingest_id = id "
            "WHERE source = ? AND given_cluster = ? AND retracted_ms IS NULL GROUP BY id ORDER BY id DESC",
            [source, given_cluster],
        )
        believed, latest_possible_ms = [], now_ms
        for started_ms, last_ms in rows:
            if last_ms is not None and last_ms <= latest_possible_ms:
                believed.append(int(last_ms))
            latest_possible_ms = min(latest_possible_ms, started_ms)
        return max(believed, default=None)

    def sources(self, now_ms: int = FOREVER_MS) -> dict[str, tuple[set[tuple[int, str]], list[Interval]]]:
        """Returns, for each source, the clusters and kinds of file that it brought and the time that it was read for.

        An ingest that claims to have read past `now_ms` ran under a wrong clock, and only its first instant counts.
        """
        live = "JOIN ingests ON ingest_id = ingests.id WHERE retracted_ms IS NULL"
        found: dict[str, tuple[set[tuple[int, str]], list[Interval]]] = {}
        read = self._sql(f"SELECT id, source, start_ms, end_ms FROM windows {live} ORDER BY id, start_ms").fetchall()
        first_ms = {ingest_id: start_ms for ingest_id, _, start_ms, _ in reversed(read)}
        ahead = {ingest_id for ingest_id, _, _, end_ms in read if end_ms > now_ms}
        for ingest_id, source, start_ms, end_ms in read:
            window = (first_ms[ingest_id], first_ms[ingest_id] + 1) if ingest_id in ahead else (start_ms, end_ms)
            found.setdefault(source, (set(), []))[1].append(window)
        brought = f"SELECT DISTINCT source, cluster_id, kind FROM files JOIN claims USING (path) {live}"
        for source, cluster_id, kind in self._sql(brought):
            found[source][0].add((cluster_id, kind))
        return {source: (kinds, union(windows)) for source, (kinds, windows) in found.items()}

    def given_cluster(self, source: str) -> str:
        """Returns the cluster name that the source's last ingest was given, or ""."""
        statement = (
            "SELECT given_cluster FROM ingests WHERE source = ? AND retracted_ms IS NULL ORDER BY id DESC LIMIT 1"
        )
        return str((self._sql(statement, [source]).fetchone() or [""])[0])

    def ingested(self, through_id: int = 2**62) -> list[Interval]:
        """Returns the time that any source has been read for."""
        summed_id, summed = self._summary()
        later = self._sql(
            "SELECT start_ms, end_ms FROM windows JOIN ingests ON ingest_id = id "
            "WHERE ingest_id > ? AND ingest_id <= ? AND retracted_ms IS NULL",
            [summed_id, through_id],
        )
        return union([*summed, *later])

    def summarise_ingests(self, before_ms: int) -> None:
        """Stores the time that was read by ingests older than `before_ms`, so reports can skip their windows."""
        row = self._sql("SELECT id FROM ingests WHERE started_ms < ? ORDER BY id DESC LIMIT 1", [before_ms]).fetchone()
        if row and row[0] > self._summary()[0]:
            self._state.put(*_SUMMARY, (row[0], self.ingested(row[0])))

    def _summary(self) -> tuple[int, list[Interval]]:
        return self._state.get(*_SUMMARY, tuple[int, list[Interval]]) or (0, [])

    def _forget_summary_with(self, ingest_id: int) -> None:
        if ingest_id <= self._summary()[0]:
            self._state.remove(*_SUMMARY)
