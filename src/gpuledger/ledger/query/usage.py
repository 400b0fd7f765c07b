"""Queries over the usage files, through in-memory DuckDB. Every sum is of integers, so no order changes it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import pyarrow as pa

from gpuledger.core.times import Interval, overlap_ms
from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.ledger.query import rollups
from gpuledger.ledger.query.planner import BUCKET, QueryPlanner, RowFilter, UsageQuery
from gpuledger.ledger.query.scans import Scan, hours_in, one_of, scanning
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot
from gpuledger.model.usage import KEY_COLUMNS, Weighting

__all__ = ["BUCKET", "UsageFiles", "UsageQuery"]
_ROWS_A_PIECE = 1_000_000


class UsageFiles:
    """Some usage files, and the interval over which a workload's own mean is taken (rule 15).

    With a row filter, queries see only the rows that pass it. The means that fill gaps are still the whole fleet's.
    """

    def __init__(
        self, snapshot: Snapshot, entries: Sequence[FileEntry], interval: Interval, row_filter: RowFilter | None = None
    ) -> None:
        self._snapshot, self._entries, self._interval, self._row_filter = snapshot, entries, interval, row_filter or {}
        assert {*self._row_filter} <= {*KEY_COLUMNS}

    def groups(self, query: UsageQuery) -> list[dict[str, Any]]:
        """Returns the sums by `status`, `on_card`, `shared` and the query's own columns.

        A query with a weighting also gets `billed_us` and `estimated_us`.
        """
        assert {*query.by} <= {"cluster_id", *KEY_COLUMNS, BUCKET, "has_billing"}
        assert {*query.part_by} <= {"cluster_id", *KEY_COLUMNS, "hour_ms"}
        groups: list[dict[str, Any]] = []
        for during in self._cut_into_pieces(query):
            with self._planner(replace(query, during=during), self._row_filter) as planner:
                groups += planner.groups()
        return groups

    def _cut_into_pieces(self, query: UsageQuery) -> Iterable[Interval]:
        """Cuts the time of a query with a part for each hour, since DuckDB needs a kilobyte for each part it sums.

        A group then comes once for each piece.
        """
        (start_ms, end_ms), starts = query.during, query.part_starts
        is_by_hour = bool(starts) and all(hour_ms == part_ms for hour_ms, part_ms in starts.items())
        if not is_by_hour or self._row_filter or query.workloads is not None:
            return [query.during]
        rows = sum(one.entries for one in self._entries if overlap_ms(one.interval, query.during))
        hours_ms = sorted(hour_ms for hour_ms in starts if start_ms < hour_ms < end_ms)
        hours_a_piece = max(1, (len(hours_ms) + 1) * _ROWS_A_PIECE // max(rows, 1))
        return pairwise([start_ms, *hours_ms[hours_a_piece - 1 :: hours_a_piece], end_ms])

    def means(self, weighting: Weighting) -> dict[str | None, float | None]:
        """Returns, for each GPU model that was held, the mean of the signal over its measured held time."""
        value, measured = weighting.column, weighting.measured_column
        with self._planner(UsageQuery(self._interval, ["gpu_model"], [value, measured]), {}) as planner:
            rows = planner.select(
                f"gpu_model, sum({value}) / nullif(sum({measured}), 0) AS mean "
                "FROM summed WHERE status = 'held' GROUP BY ALL"
            )
        return {row["gpu_model"]: row["mean"] for row in rows}

    def leading_workloads(self, query: UsageQuery, count: int) -> list[dict[str, Any]]:
        """Returns each group with its `count` workloads that have the most billed time, and the most held time.

        They are in the column `leaders`, each as its name, its billed time, its held time, and whether it is in other
        groups too. Such a workload is always included, because no one group shows its total.
        """
        groups = ", ".join(query.by)
        billed = "billed_us" if query.weighting else "time_us"
        orders = ["billed DESC, held DESC", "held DESC"] if query.weighting else ["held DESC"]
        leads = (f"row_number() OVER (PARTITION BY {groups} ORDER BY {order}, name) <= {count:d}" for order in orders)
        with self._planner(replace(query, part_by=["workload"], sums=["time_us"]), {}) as planner:
            return planner.select(
                f"""
                {groups}, list(row(name, billed, held, is_split)) AS leaders FROM (
                    SELECT *, count(*) OVER (PARTITION BY cluster_id, namespace, name) > 1 AS is_split FROM (
                        SELECT {groups}, part_workload AS name, sum({billed})::BIGINT AS billed,
                               sum(time_us)::BIGINT AS held
                        FROM summed WHERE status = 'held' GROUP BY ALL
                    )
                    QUALIFY is_split OR {" OR ".join(leads)}
                ) GROUP BY ALL
                """
            )

    def count_of_groups(self, columns: Sequence[str], step_ms: int | None) -> int:
        """Estimates how many groups these columns make in steps of time. It takes little memory, however many there
        are.
        """
        assert {*columns} <= {*KEY_COLUMNS}
        parts = ["cluster_id", *columns, *([f"hour_ms // {step_ms:d}"] if step_ms else [])]
        count = f"approx_count_distinct(hash({', '.join(parts)})) AS groups"
        if step_ms:
            rows = self.rows(f"SELECT {count} FROM usage")
        else:
            with self._planner(UsageQuery(self._interval, parts, []), self._row_filter) as planner:
                rows = planner.select(f"{count} FROM summed")
        return int(rows[0]["groups"]) if rows else 0

    def names_in(self, column: str) -> list[str]:
        """Returns the distinct values of a key column."""
        assert column in KEY_COLUMNS
        with self._planner(UsageQuery(self._interval, [column], []), self._row_filter) as planner:
            return [row["name"] for row in planner.select(f"DISTINCT {column} AS name FROM summed") if row["name"]]

    def buckets_with(self, query: UsageQuery, test: str) -> set[int]:
        """Returns the starts of the query's buckets in which some usage passes a SQL test."""
        with self._planner(replace(query, by=[*query.by, BUCKET]), self._row_filter) as planner:
            return {row[BUCKET] for row in planner.select(f"DISTINCT {BUCKET} FROM summed WHERE {test}")}

    def node_hours(self, cluster_id: int, during: Interval, nodes: Collection[str]) -> list[dict[str, Any]]:
        """Returns a row for each of the nodes and GPU models, in which the hours and each sum are arrays.

        Usage that names no node is always included.
        """
        statement = f"""
            SELECT node, gpu_model, list(struct_pack(hour_ms, time_us, on_cards_us, unknown_us, free_us)) AS hours
            FROM (SELECT node, gpu_model, hour_ms, sum(time_us)::BIGINT AS time_us,
                         sum(if(gpu IS NULL, 0, time_us))::BIGINT AS on_cards_us,
                         sum(if(status = 'unknown', time_us, 0))::BIGINT AS unknown_us,
                         sum(if(status = 'free', time_us, 0))::BIGINT AS free_us
                  FROM usage WHERE cluster_id = {cluster_id:d} AND {hours_in(during)} AND {one_of("node", ["", *nodes])}
                  GROUP BY ALL)
            GROUP BY ALL
        """
        with self._hourly({}) as scan:
            return [row | row.pop("hours") for row in scan.rows_with_arrays(statement, "hours")]

    def job_mapping(self) -> list[dict[str, Any]]:
        """Returns, for each node, the time that Slurm's runs held on cards, and the time in which labels disagreed."""
        sums = ["time_us", "unlabelled_us", "disowned_us", "unrecorded_us"]
        with self._planner(UsageQuery(self._interval, ["node", "scheduler"], sums), self._row_filter) as planner:
            return planner.select(
                """
                node, sum(if(scheduler = 'slurm', time_us, 0))::BIGINT AS recorded_us,
                sum(if(scheduler = 'slurm', unlabelled_us, 0))::BIGINT AS unlabelled_us,
                sum(disowned_us)::BIGINT AS disowned_us, sum(unrecorded_us)::BIGINT AS unrecorded_us
                FROM summed WHERE on_card GROUP BY ALL
                """
            )

    def card_hours(self) -> list[dict[str, Any]]:
        """Returns each card's total time, its fullest hour, and how many of its rows have impossible sums."""
        return self.rows(
            """
            SELECT cluster_id, gpu, sum(time_us)::HUGEINT AS time_us, max(time_us) AS fullest_us,
                   sum(impossible)::BIGINT AS impossible_rows
            FROM (SELECT cluster_id, gpu, hour_ms, sum(time_us)::BIGINT AS time_us,
                         count_if(time_us < 0 OR active_us > activity_measured_us OR time_us < greatest(
                             activity_measured_us, occupancy_measured_us, sm_activity_measured_us, power_measured_us
                         )) AS impossible
                  FROM usage GROUP BY ALL)
            GROUP BY ALL
            """
        )

    def rows(self, statement: str, tables: Mapping[str, pa.Table] | None = None) -> list[dict[str, Any]]:
        """Runs a statement that reads the hourly rows as the view `usage`, and `tables` by their names."""
        if not self._entries:
            return []
        with self._hourly(tables or {}) as scan:
            return scan.rows(statement)

    def table(self, statement: str, tables: Mapping[str, pa.Table] | None = None) -> pa.Table:
        """Runs a statement as `rows` does, and returns the result as an Arrow table."""
        with self._hourly(tables or {}) as scan:
            return pa.table(scan.connection.sql(statement))

    @property
    def has_rollups(self) -> bool:
        return bool(self._rollups)

    @cached_property
    def _rollups(self) -> dict[str, rollups.Rollup]:
        return rollups.rollups_of(self._snapshot, self._entries)

    @contextmanager
    def _planner(self, query: UsageQuery, row_filter: RowFilter) -> Iterator[QueryPlanner]:
        with scanning(self._snapshot) as scan:
            yield QueryPlanner(scan, self._entries, self._rollups, self._interval, row_filter, query)

    @contextmanager
    def _hourly(self, tables: Mapping[str, pa.Table]) -> Iterator[Scan]:
        with scanning(self._snapshot) as scan:
            scan.register(tables)
            if not self._entries:
                scan.register({"no_usage": parquet.no_usage().append_column("cluster_id", pa.array([], pa.int64()))})
            source = scan.usage(self._entries) if self._entries else "no_usage"
            tests = [hours_in(self._interval), *(one_of(*item) for item in self._row_filter.items())]
            scan.connection.execute(f"CREATE TEMP VIEW usage AS SELECT * FROM {source} WHERE {' AND '.join(tests)}")
            yield scan
