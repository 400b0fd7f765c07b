"""Makes and reads rollups. A rollup has one usage file's sums by local day, and gives what the hourly rows give.

Billed time is weighted row by row (rules 14 and 15), so it is summed here under the terms in force. A workload's hour
that cannot be weighted yet is called open, and its rows are stored as they are, for the query to weight. An hour is
open if it has unmeasured time, which the month's means will fill, or if part of it is in another file.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, HOUR_US, Interval
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.query import duckdb as engine
from gpuledger.ledger.query import weighting
from gpuledger.ledger.query.weighting import WORKLOAD
from gpuledger.ledger.store import Snapshot
from gpuledger.model.keys import KEYS, RollupGrain, columns_for
from gpuledger.model.usage import ACTIVE, KEY_COLUMNS, PEAK_COLUMNS, SUM_COLUMNS, Weighting

# Raise this when the content changes, as it does with a new key or sum.
# Queries pass over rollups of another version, and `compact` makes them again.
VERSION = 6
# A month of smaller files is summed in a tenth of a second, which is what making one rollup takes.
FEWEST_ROWS = 20_000
# A shorter file has nearly as many workloads as rows, and gets no sums by workload.
_FEWEST_HOURS_BY_WORKLOAD = 4
_ROWS_A_GROUP = 122_880

FLAGS = "gpu IS NOT NULL AS on_card, shared_us > 0 AS shared, billing_known_us > 0 AS has_billing"
_ALWAYS = ("cluster_id", "status", "on_card", "shared", "gpu_model", "scheduler")
_MODELS = ("active", "effective", "blend")
_WEIGHTED = tuple(f"{what}_{model}_us" for model in _MODELS for what in ("billed", "estimated"))
_NOT_BY_WORKLOAD = ("bandwidth", "memory", "temperature")
# Time under a job's label that no scheduler has a record of.
UNRECORDED = "if(scheduler = '' AND namespace = '', time_us, 0)"
# A holder's last reading lasts into the free time after it, and can touch up to six minutes. So a free card counts as
# working only if it does for seven minutes in a row, for most of the hour, or well inside an hour that had no holder.
# The last test is not for slices: a card's free slices share a row, which one can fill while the others are held.
_SEVEN_IN_A_ROW = " & ".join(f"(working_minutes >> {shift})" for shift in range(7))
_WHOLE_HOUR, _INSIDE_THE_HOUR = 2**60 - 1, 2**58 - 2**6
UNOWNED = f"""if(
    status = 'free' AND active_us > 0 AND shared_us = 0 AND minutes > 0 AND working_minutes > 0 AND (
        ({_SEVEN_IN_A_ROW}) > 0 OR active_us > {HOUR_US // 2}
        OR (slice_profile IS NULL AND minutes = {_WHOLE_HOUR} AND (working_minutes & {_INSIDE_THE_HOUR}) > 0)
    ), active_us, 0)"""
# The sums that usage rows do not store.
DERIVED_SUMS = f"{UNRECORDED} AS unrecorded_us, {UNOWNED} AS unowned_us"


class Grain(NamedTuple):
    """One set of daily sums in a rollup: the columns that it is grouped by, and the sums that it has."""

    name: str
    keys: tuple[str, ...]
    sums: tuple[str, ...]


def _key_columns(grain: RollupGrain, inherited: Sequence[str]) -> tuple[str, ...]:
    """Returns `inherited`, followed by the columns of the keys that the table of keys puts in this grain."""
    wanted = columns_for(key.name for key in KEYS if key.rollup is grain) - {*inherited}
    # This order is stored: it is that of the usage columns, but with a workload's name and uid last.
    in_order = sorted(KEY_COLUMNS, key=lambda column: column in ("workload", "uid"))
    return (*inherited, *(column for column in in_order if column in wanted))


BY_HOLDER = Grain(
    RollupGrain.HOLDERS.value,
    _key_columns(RollupGrain.HOLDERS, (*_ALWAYS, "has_billing")),
    (*SUM_COLUMNS, *PEAK_COLUMNS, *_WEIGHTED),
)
# Most workloads run on one node, so the node adds few rows, and it lets prices by node be read from a rollup.
BY_WORKLOAD = Grain(
    RollupGrain.WORKLOADS.value,
    _key_columns(RollupGrain.WORKLOADS, (*BY_HOLDER.keys, "node")),
    tuple(name for name in BY_HOLDER.sums if not name.startswith(_NOT_BY_WORKLOAD)),
)
BY_NODE = Grain(
    RollupGrain.NODES.value,
    _key_columns(RollupGrain.NODES, _ALWAYS),
    ("time_us", "unlabelled_us", "disowned_us", "unrecorded_us", "unowned_us"),
)
GRAINS = (BY_HOLDER, BY_NODE, BY_WORKLOAD)
"""A query reads the first of these that has its columns, so the smallest comes first."""
_NOT_TEXT = {"cluster_id": pa.int32(), "on_card": pa.bool_(), "shared": pa.bool_(), "has_billing": pa.bool_()}
_SCHEMA = pa.schema(
    {"grain": pa.string(), "hour_ms": pa.int64()}
    | {name: _NOT_TEXT.get(name, pa.string()) for grain in GRAINS for name in grain.keys}
    | {name: pa.int64() for grain in GRAINS for name in grain.sums}
)


class Terms(msgspec.Struct, frozen=True):
    """All that a rollup's content depends on, apart from the usage rows."""

    version: int
    days: tuple[Interval, ...]
    """For each local day in the file, the starts of its first hour and of its last. The day's sums have the first."""
    cut_hours: tuple[int, ...]
    """The hours that are partly in another file, as happens in a zone that is off by half an hour."""
    blend: Weighting

    @property
    def weightings(self) -> list[Weighting]:
        """The weightings of active, effective and blended hours."""
        return [*self.unblended, self.blend]

    @property
    def unblended(self) -> list[Weighting]:
        """The weightings of active and effective hours. A blend has the same gaps and spills as effective hours."""
        return [ACTIVE, replace(self.blend, floor=0.0)]


class Label(msgspec.Struct, frozen=True):
    """A rollup's terms and grains. Its fingerprint in the catalog is its usage file's path, a space and this."""

    terms: Terms
    grains: tuple[str, ...]
    """The names of the grains that the rollup has."""


class Rollup(NamedTuple):
    usage: FileEntry
    entry: FileEntry
    label: Label


def terms_for(usage: FileEntry, zone: ZoneInfo, blend: Weighting) -> Terms:
    hours = times.hour_starts(usage.start_ms, usage.end_ms, zone)
    days = [list(own) for _, own in groupby(hours, lambda hour_ms: times.local_date(hour_ms, zone))]
    cut = {start_ms for edge in (usage.start_ms, usage.end_ms) if (start_ms := times.hour_start_ms(edge, zone)) != edge}
    return Terms(VERSION, tuple((own[0], own[-1]) for own in days), tuple(sorted(cut)), blend)


def fingerprint(usage: FileEntry, label: Label) -> str:
    return f"{usage.path} {msgspec.json.encode(label).decode()}"


def rollups_of(snapshot: Snapshot, usage: Sequence[FileEntry]) -> dict[str, Rollup]:
    """Returns the rollups of some usage files, by the usage file's path. Rollups of another version are left out."""
    if not usage:
        return {}
    found, wanted = {}, {entry.path: entry for entry in usage}
    during = min(entry.start_ms for entry in usage), max(entry.end_ms for entry in usage)
    for entry in snapshot.catalog.files(FileKind.ROLLUPS, during):
        path, _, label = entry.fingerprint.partition(" ")
        if path in wanted and label.startswith(f'{{"terms":{{"version":{VERSION},'):
            found[path] = Rollup(wanted[path], entry, msgspec.json.decode(label, type=Label))
    return found


def model_of(own: Weighting) -> str:
    """Returns the billing model's name in the columns that have this weighting, such as `billed_blend_us`."""
    return "active" if own == ACTIVE else "blend" if own.floor else "effective"


def open_grain(own: Weighting) -> str:
    """Returns the name of the grain with a weighting's open rows. A blend has the same ones as effective hours."""
    return "open_active" if own == ACTIVE else "open_effective"


def roll_up(rows: pa.Table, cluster_id: int, terms: Terms) -> tuple[Label, list[pa.Table]]:
    """Sums the rows of a usage file into a table for each grain. The rows' order and encoding make no difference."""
    days = " ".join(f"WHEN hour_ms <= {last:d} THEN {first:d}" for first, last in terms.days)
    hours = (terms.days[-1][1] - terms.days[0][0]) // HOUR_MS + 1
    grains = [grain for grain in GRAINS if grain is not BY_WORKLOAD or hours >= _FEWEST_HOURS_BY_WORKLOAD]
    finest = BY_WORKLOAD if BY_WORKLOAD in grains else BY_HOLDER
    with engine.private() as connection:
        connection.register("given", rows)
        connection.execute(
            f"CREATE VIEW usage AS SELECT *, {cluster_id:d} AS cluster_id, {FLAGS}, "
            f"{DERIVED_SUMS}, (CASE {days} END)::BIGINT AS day_ms FROM given; "
            f"CREATE TABLE hours AS {_uneven_hours(terms)}; "
            f"CREATE TABLE fine AS {_summed(_weighted(terms), finest.keys, BY_HOLDER.sums)}"
        )

        def count(rest: str) -> int:
            return int(connection.execute(f"SELECT count(*) FROM {rest}").fetchall()[0][0])

        statements = {
            grain.name: "SELECT * RENAME (day_ms AS hour_ms) "
            f"FROM ({_summed('usage' if grain is BY_NODE else 'fine', grain.keys, grain.sums)})"
            for grain in grains
        }
        statements |= {
            open_grain(own): _open_rows(own) for own in terms.unblended if count(f"hours WHERE {open_grain(own)}")
        }
        return Label(terms, tuple(statements)), [
            pa.table(connection.sql(f"SELECT '{name}' AS grain, * FROM ({sql}) ORDER BY ALL"))
            for name, sql in statements.items()
        ]


def concat_grains(grains: Sequence[pa.Table]) -> pa.Table:
    """Joins the grains into one table, in which a column is null for the grains that do not have it."""
    return pa.concat_tables([_SCHEMA.empty_table(), *grains], promote_options="default")


def to_bytes(grains: Sequence[pa.Table]) -> pa.Buffer:
    """Returns a rollup's Parquet file. Each grain has row groups of its own, so a query reads no other grain."""
    whole, sink, offset = concat_grains(grains), pa.BufferOutputStream(), 0
    rising = dict.fromkeys(("workload", "uid", "node"), "DELTA_BYTE_ARRAY")
    noisy = ("activity_us", "occupancy_us", "sm_activity_us", "energy_joules", "billed_effective_us", "billed_blend_us")
    encodings = rising | dict.fromkeys(noisy, "DELTA_BINARY_PACKED")
    with pq.ParquetWriter(
        sink,
        whole.schema,
        compression="zstd",
        use_dictionary=[name for name in whole.column_names if name not in encodings],
        column_encoding=encodings,
        write_statistics=["grain"],
        store_schema=False,
    ) as writer:
        for grain in filter(len, grains):
            writer.write_table(whole.slice(offset, len(grain)), _ROWS_A_GROUP)
            offset += len(grain)
    return sink.getvalue()


def from_bytes(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def grain_from_bytes(content: bytes, grain: Grain) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(content))
    names = (file.metadata.row_group(number).column(0).statistics.min for number in range(file.num_row_groups))
    own = [number for number, name in enumerate(names) if name == grain.name]
    return file.read_row_groups(own, ["hour_ms", *grain.keys, *grain.sums], use_threads=False)


def aggregate(column: str) -> str:
    return f"max({column}) AS {column}" if column in PEAK_COLUMNS else f"sum({column})::BIGINT AS {column}"


def _weighted_us(own: Weighting) -> str:
    return weighting.weighted_us(own, "0::DOUBLE")


def _uneven_hours(terms: Terms) -> str:
    """Returns SQL for the workloads' hours that are open, or in which a card is over its cap. Most are neither."""
    is_cut = " OR ".join(f"hour_ms = {hour_ms:d}" for hour_ms in terms.cut_hours) or "false"
    columns, tests = [], []
    for own in terms.unblended:
        is_open, spill = f"{own.measured_column} != time_us OR {is_cut}", weighting.spill(_weighted_us(own))
        columns += [f"bool_or({is_open}) AS {open_grain(own)}", f"{spill} AS {_spill_column(own)}"]
        tests += [is_open, f"{_weighted_us(own)} > time_us"]
    return f"""
        SELECT {WORKLOAD}, hour_ms, {", ".join(columns)}
        FROM usage SEMI JOIN (SELECT {WORKLOAD}, hour_ms FROM usage WHERE status = 'held' AND ({" OR ".join(tests)}))
        USING ({WORKLOAD}, hour_ms) WHERE status = 'held' GROUP BY ALL
    """


def _spill_column(own: Weighting) -> str:
    return open_grain(own).replace("open", "spill")


def _weighted(terms: Terms) -> str:
    columns = []
    for model, own in zip(_MODELS, terms.weightings, strict=True):
        settled, spilled = f"status = 'held' AND {open_grain(own)} IS NOT TRUE", _spill_column(own)
        amounts = weighting.billed_and_estimated_us(own, _weighted_us(own), "0::DOUBLE", f"coalesce({spilled}, 0)")
        named = zip(("billed", "estimated"), amounts, strict=True)
        columns += [f"if({settled}, {amount}, 0) AS {what}_{model}_us" for what, amount in named]
    return f"(SELECT *, {', '.join(columns)} FROM usage LEFT JOIN hours USING ({WORKLOAD}, hour_ms))"


def _open_rows(own: Weighting) -> str:
    return f"""
        SELECT {", ".join(BY_WORKLOAD.keys)}, hour_ms, time_us, pooled_us, split_us,
               {own.column}, {own.measured_column}
        FROM usage SEMI JOIN (SELECT * FROM hours WHERE {open_grain(own)})
        USING ({WORKLOAD}, hour_ms) WHERE status = 'held'
    """


def _summed(rows: str, keys: Sequence[str], sums: Sequence[str]) -> str:
    return f"SELECT day_ms, {', '.join(keys)}, {', '.join(map(aggregate, sums))} FROM {rows} GROUP BY ALL"
