"""Plans the SQL that sums usage: from rollups where they give what the hourly rows would, else from those rows."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.ledger.query import rollups, weighting
from gpuledger.ledger.query.rollups import DERIVED_SUMS, FLAGS, Grain, Rollup
from gpuledger.ledger.query.scans import Scan, hours_in, literal, one_of
from gpuledger.ledger.query.weighting import WORKLOAD
from gpuledger.model.readings import Ints
from gpuledger.model.usage import Weighting

# A query may also group by this column: the start of the interval in `UsageQuery.buckets` that the hour is in.
BUCKET = "bucket_ms"
# A query that has `part_by` gives each group this column: for each of those columns and of `part_sums`, an array.
PARTS = "parts"
# For each column, the values that a row may have. "" stands for none.
RowFilter = Mapping[str, Collection[str]]
# These never change while a workload runs, so filtering by them leaves its hours whole.
HOLDER_COLUMNS = ("namespace", "account", "table_team")
_WORKLOAD_COLUMNS = WORKLOAD.split(", ")
_MOST_CONSTANTS = 100


@dataclass(frozen=True)
class UsageQuery:
    """The columns to group usage by, and the sums to take of each group."""

    during: Interval
    by: Sequence[str]
    sums: Sequence[str]
    buckets: Mapping[int, int] = field(default_factory=dict)
    """A map from the start of each hour to the start of its bucket."""
    weighting: Weighting | None = None
    fleet_means: Mapping[str | None, float] = field(default_factory=dict)
    """For each GPU model, the mean at which unmeasured time counts if its workload was never measured."""
    workloads: Sequence[tuple[int, str, str, str]] | None = None
    """If given, only the rows of these workloads are read."""
    named: Sequence[str] = ()
    """If given, only workloads with these names are told apart. All others have "" as their `workload` and `uid`."""
    nodes: Sequence[str] | None = None
    """If given, only the rows on these nodes, or on no named node, are read."""
    stand_ins: Mapping[tuple[int, str], str] = field(default_factory=dict)
    """By cluster id and node, another node whose name the rows are grouped under."""
    pick_alike: Callable[[pa.Table], Ints] | None = None
    """If given, some workloads are grouped under the name and uid of another.

    It gets the sums by workload, and returns for each row the row that stands in for it.
    """
    part_by: Sequence[str] = ()
    """The columns by which each group is split into its `PARTS`. Very many parts cost far less than as many groups."""
    part_starts: Mapping[int, int] = field(default_factory=dict)
    """For parts by `hour_ms`, a map from the start of each hour to the start of its part, such as its day."""
    part_sums: Sequence[str] = ()


class _Sources(NamedTuple):
    """Where a query reads from. Each usage file is read either through its rollup or as hourly rows."""

    grain: Grain
    rolled: list[Rollup]
    hourly: list[FileEntry]


class QueryPlanner:
    """Builds and runs the SQL of one query. `interval` is the time over which a workload's own mean is taken."""

    def __init__(
        self,
        scan: Scan,
        entries: Sequence[FileEntry],
        rollups_by_usage: Mapping[str, Rollup],
        interval: Interval,
        row_filter: RowFilter,
        query: UsageQuery,
    ) -> None:
        self._scan, self._entries, self._rollups, self._interval = scan, entries, rollups_by_usage, interval
        self._query, self._row_filter = query, row_filter
        self._during = max(interval[0], query.during[0]), min(interval[1], query.during[1])
        self._keys = list(dict.fromkeys(("status", *query.by, "on_card", "shared")))
        self._part_columns = [name for name in query.part_by if name != "hour_ms"]
        self._tests = [one_of(column, values) for column, values in row_filter.items()]
        self._tested = {*row_filter}
        self._node_column = [] if query.nodes is None else ["node"]
        if (workloads := query.workloads) is not None:
            self._tested |= {*_WORKLOAD_COLUMNS}
            scan.register({"chosen": pa.table(list(zip(*workloads, strict=True)), names=_WORKLOAD_COLUMNS)})
            if len(names := {name for _, _, name, _ in workloads}) <= _MOST_CONSTANTS:
                self._tests.append(one_of("workload", names))

    def groups(self) -> list[dict[str, Any]]:
        query, totals = self._query, f"{', '.join(self._keys)}, {self._sums}"
        if not query.part_by:
            return self.select(f"{totals} FROM summed GROUP BY ALL")
        if not (rows := self._summed()):
            return []
        fields = [*(f"{name} := part_{name}" for name in query.part_by), *query.part_sums]
        listed = f"list(struct_pack({', '.join(fields)})) AS {PARTS}"
        return self._scan.rows_with_arrays(f"SELECT {totals}, {listed} FROM {self._by_part(rows)} GROUP BY ALL", PARTS)

    def select(self, rest: str) -> list[dict[str, Any]]:
        """Runs `SELECT` followed by `rest`, which reads from `summed`: rows of any grain with the query's columns.

        The columns of `part_by` have the prefix `part_`.
        """
        rows = self._summed()
        return self._scan.rows(f"WITH summed AS (SELECT * FROM {rows}) SELECT {rest}") if rows else []

    @property
    def _sums(self) -> str:
        weighted = ("billed_us", "estimated_us") if self._query.weighting else ()
        return ", ".join(map(rollups.aggregate, (*self._query.sums, *weighted)))

    def _by_part(self, rows: str) -> str:
        keys = [*self._keys, *(f"part_{name}" for name in self._query.part_by)]
        return f"(SELECT {', '.join(keys)}, {self._sums} FROM {rows} GROUP BY ALL)"

    def _summed(self) -> str:
        """Returns the SQL to write after FROM to read the query's rows, or "" if no file has any."""
        query, sources = self._query, self._choose_sources()
        if not sources.rolled and not sources.hourly:
            return ""
        keys = [key for key in self._keys if key != BUCKET]
        columns = list(dict.fromkeys([*keys, *self._part_columns, "hour_ms", *query.sums, *self._node_column]))
        parts = (
            self._weighted_rows(sources, columns)
            if query.weighting
            else self._unweighted_rows(sources, columns, self._during)
        )
        rows = _union(parts)
        if query.part_by:
            copies = {name: name for name in self._part_columns}
            copies |= {"hour_ms": _bucket_of_hour(query.part_starts)} if query.part_starts else {}
            rows = f"(SELECT *, {', '.join(f'{value} AS part_{name}' for name, value in copies.items())} FROM {rows})"
        if query.named:
            kept = (f"if({one_of('workload', query.named)}, {name}, '') AS {name}" for name in ("workload", "uid"))
            rows = f"(SELECT * REPLACE ({', '.join(kept)}) FROM {rows})"
        if BUCKET in query.by:
            rows = f"(SELECT *, {_bucket_of_hour(query.buckets)} AS {BUCKET} FROM {rows})"
        if query.nodes is not None:
            rows += f" WHERE {one_of('node', ['', *query.nodes])}"
        if query.stand_ins:
            listed = ", ".join(
                f"({own:d}, {literal(node)}, {literal(to)})" for (own, node), to in query.stand_ins.items()
            )
            rows = (
                f"(SELECT * EXCLUDE (stand_in) REPLACE (coalesce(stand_in, node) AS node) FROM (SELECT * FROM {rows}) "
                f"LEFT JOIN (VALUES {listed}) AS alike (cluster_id, node, stand_in) USING (cluster_id, node))"
            )
        return self._with_alike_workloads(rows, query.pick_alike) if query.pick_alike else rows

    def _with_alike_workloads(self, rows: str, pick_alike: Callable[[pa.Table], Ints]) -> str:
        sums = pa.table(self._scan.connection.sql(f"FROM {self._by_part(rows)}"))
        stand_ins = pa.array(pick_alike(sums), pa.int64())
        for name in ("workload", "uid"):
            sums = sums.set_column(sums.column_names.index(name), name, sums[name].take(stand_ins))
        self._scan.register({"alike_workloads": sums})
        return "alike_workloads"

    def _choose_sources(self) -> _Sources:
        query, during = self._query, self._during
        # Where the zone is off by half an hour, a file's first rows are of an hour that began before it.
        entries = [one for one in self._entries if one.start_ms - HOUR_MS < during[1] and during[0] < one.end_ms]
        buckets = query.buckets if BUCKET in query.by else {}
        cuts = [*during, *_bucket_edges(buckets), *_bucket_edges(query.part_starts)]
        columns = {*self._keys, *self._part_columns, *query.sums, *self._tested, *self._node_column} - {BUCKET}
        if not query.weighting:
            return self._split(entries, columns, cuts)
        # A card over its cap spills into the workload's other cards, so a rollup has to have seen them all.
        among = {path for path, one in self._rollups.items() if query.weighting in one.label.terms.weightings}
        among = among - _overlapping_paths(entries) if {*self._row_filter} <= {*HOLDER_COLUMNS, "workload"} else set()
        return self._split(entries, {*columns, "billed_active_us"}, cuts, among)

    def _split(
        self, entries: Sequence[FileEntry], columns: set[str], cuts: Iterable[int], among: Collection[str] | None = None
    ) -> _Sources:
        """Chooses each file's source. A rollup serves if it has the columns and `cuts` splits none of its days."""
        grain = next((one for one in rollups.GRAINS if columns <= {*one.keys, *one.sums}), None)
        sources, ordered = _Sources(grain or rollups.BY_HOLDER, [], []), sorted(cuts)
        for entry in entries:
            rollup = self._rollups.get(entry.path) if grain and (among is None or entry.path in among) else None
            if (
                rollup
                and sources.grain.name in rollup.label.grains
                and all(bisect_right(ordered, a) == bisect_right(ordered, b) for a, b in rollup.label.terms.days)
            ):
                sources.rolled.append(rollup)
            else:
                sources.hourly.append(entry)
        return sources

    def _unweighted_rows(self, sources: _Sources, columns: Sequence[str], during: Interval) -> list[str]:
        parts = [self._rollup_rows(sources.rolled, sources.grain.name, during)] if sources.rolled else []
        parts += [self._hourly_rows(sources.hourly, during)] if sources.hourly else []
        return [f"SELECT {', '.join(columns)} FROM {part}" for part in parts]

    def _rollup_rows(self, found: Sequence[Rollup], grain: str, during: Interval) -> str:
        return self._filtered(self._scan.rollups([one.entry for one in found], grain), during)

    def _hourly_rows(self, entries: Sequence[FileEntry], during: Interval) -> str:
        source = self._scan.usage(entries)
        return self._filtered(f"(SELECT *, {FLAGS}, {DERIVED_SUMS} FROM {source})", during)

    def _filtered(self, rows: str, during: Interval) -> str:
        chosen = "" if self._query.workloads is None else f"SEMI JOIN chosen USING ({WORKLOAD})"
        return f"(SELECT * FROM {rows} {chosen} WHERE {' AND '.join([hours_in(during), *self._tests])})"

    def _weighted_rows(self, sources: _Sources, columns: Sequence[str]) -> list[str]:
        """Returns SQL for the billed time: what the rollups have weighted already, and the rest, weighted now."""
        query, own = self._query, self._query.weighting
        assert own
        model = rollups.model_of(own)
        parts = []
        if sources.rolled:
            stored = [f"billed_{model}_us AS billed_us", f"estimated_{model}_us AS estimated_us"]
            parts += self._unweighted_rows(sources._replace(hourly=[]), [*columns, *stored], self._during)
        if rows := self._open_rows(sources, columns, own):
            self._find_means(rows, own)
            has_spills = self._scan.rows(f"SELECT 1 FROM {weighting.over_cap(rows, own)} LIMIT 1")
            # An open row's time is in its rollup's sums already.
            once = [f"if(is_open, 0, {name}) AS {name}" if name in query.sums else name for name in columns]
            billed = weighting.billed(rows, own, bool(has_spills))
            parts.append(f"SELECT {', '.join(once)}, billed_us, estimated_us FROM {billed}")
        return parts

    def _open_rows(self, sources: _Sources, columns: Sequence[str], own: Weighting) -> str:
        """Returns SQL for the rows that are not weighted yet, or "" if there are none.

        Those are the rollups' open rows, and all rows of the files that are read without a rollup.
        """
        grain = rollups.open_grain(own)
        needed = [*_WORKLOAD_COLUMNS, "gpu_model", "time_us", "pooled_us", "split_us"]
        needed += [own.column, own.measured_column]
        listed, parts = ", ".join(dict.fromkeys([*columns, *needed])), []
        if found := [one for one in sources.rolled if grain in one.label.grains]:
            parts.append(f"SELECT {listed}, true AS is_open FROM {self._rollup_rows(found, grain, self._during)}")
        if sources.hourly:
            parts.append(f"SELECT {listed}, false AS is_open FROM {self._hourly_rows(sources.hourly, self._during)}")
        return _union(parts) if parts else ""

    def _find_means(self, rows: str, own: Weighting) -> None:
        """Makes the tables `fleet_means`, and `own_means` of the workloads that have unmeasured time in these rows."""
        means = [f"({'NULL' if k is None else literal(k)}, '{v!r}')" for k, v in self._query.fleet_means.items()]
        self._scan.connection.execute(
            "CREATE OR REPLACE TEMP TABLE fleet_means (model VARCHAR, fleet_mean DOUBLE); "
            + (f"INSERT INTO fleet_means VALUES {', '.join(means)}; " if means else "")
            + f"CREATE OR REPLACE TEMP TABLE with_gaps AS SELECT DISTINCT {WORKLOAD} FROM {rows} "
            f"WHERE status = 'held' AND {own.measured_column} != time_us"
        )
        statement = "SELECT *, NULL::DOUBLE AS own_mean FROM with_gaps"
        if self._scan.rows("SELECT 1 FROM with_gaps LIMIT 1"):
            columns = [*_WORKLOAD_COLUMNS, "status", own.column, own.measured_column]
            sources = self._split(self._entries, {*columns, *self._tested}, self._interval)
            all_rows = _union(self._unweighted_rows(sources, columns, self._interval))
            statement = (
                f"SELECT {WORKLOAD}, sum({own.column}) / nullif(sum({own.measured_column}), 0) AS own_mean "
                f"FROM {all_rows} SEMI JOIN with_gaps USING ({WORKLOAD}) "
                "WHERE status = 'held' GROUP BY ALL"
            )
        self._scan.connection.execute(f"CREATE OR REPLACE TEMP TABLE own_means AS {statement}")


def _overlapping_paths(entries: Iterable[FileEntry]) -> set[str]:
    """Returns the paths of the files that overlap another file of their cluster in time."""
    paths, longest = set[str](), None
    for entry in sorted(entries, key=lambda one: (one.cluster_id, one.start_ms)):
        if longest and longest.cluster_id == entry.cluster_id and entry.start_ms < longest.end_ms:
            paths |= {entry.path, longest.path}
        if not longest or (entry.cluster_id, entry.end_ms) > (longest.cluster_id, longest.end_ms):
            longest = entry
    return paths


def _bucket_edges(buckets: Mapping[int, int]) -> list[int]:
    return [hour for (_, before), (hour, bucket) in pairwise(sorted(buckets.items())) if bucket != before]


def _union(parts: Sequence[str]) -> str:
    return f"({' UNION ALL '.join(parts)})"


def _bucket_of_hour(buckets: Mapping[int, int]) -> str:
    """Returns SQL that looks an hour's bucket up in a constant list, which has an entry for each quarter of an hour.

    Handing DuckDB a table to join would load half of Arrow.
    """
    if all(hour_ms == bucket_ms for hour_ms, bucket_ms in buckets.items()):
        return "hour_ms"
    step_ms, hours = HOUR_MS // 4, sorted(buckets)
    starts = range(hours[0], hours[-1] + 1, step_ms)
    listed = ",".join(str(buckets[hours[bisect_right(hours, start_ms) - 1]]) for start_ms in starts)
    return f"('[{listed}]'::BIGINT[])[(hour_ms - ({hours[0]:d})) // {step_ms:d} + 1]"
