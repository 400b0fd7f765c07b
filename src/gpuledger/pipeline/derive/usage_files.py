"""Decides where a day's usage is cut into files, and writes those files.

A small fleet's day is one file. A large fleet's day is cut by hours, so that a window rewrites only what it changed.
"""

from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import DAY_MS, Interval, hour_starts, within
from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.folder import Files
from gpuledger.metering.setting_changes import Renaming
from gpuledger.model.evidence import NAMELESS_HOST
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.rollups import put_usage

# Writing a file takes about 2 kB of memory for each of its card-hours.
_CARD_HOURS_A_FILE = 150_000
_HOURS_A_FILE = (12, 6, 3, 2)
_ROWS_AT_ONCE = 20_000


@dataclass(frozen=True)
class ChangedHours:
    """The whole hours of one day that are metered again: some on every node, and others only on `nodes`."""

    everywhere: list[Interval]
    on_nodes: list[Interval]
    nodes: set[str]
    renamings: list[Renaming]
    """These apply to the rows that are not metered again."""


@dataclass(frozen=True)
class UsageFileTask:
    """The task of writing one usage file from new rows and from the rows of the files that it replaces."""

    files: Files
    settings: Settings
    cluster_id: int
    interval: Interval
    fingerprint: str
    changed_hours: ChangedHours
    stored: list[FileEntry]
    """The files that are replaced. Their rows are kept, except in the changed hours."""
    is_kept_empty: bool
    """The file is written even if it has no rows."""
    rows: list[bytes]
    """The new rows, from `to_ipc`. They may include hours that belong to other files."""


def file_intervals(day: Interval, cards: int, settings: Settings) -> list[Interval]:
    """Returns the interval of each usage file of a day, for a fleet of this many cards."""
    if cards * 24 <= _CARD_HOURS_A_FILE:
        return [day]
    hours = next((hours for hours in _HOURS_A_FILE if cards * hours <= _CARD_HOURS_A_FILE), 1)
    return list(pairwise([day[0], *hour_starts(*day, settings.zone)[hours::hours], day[1]]))


def to_ipc(rows: pa.Table) -> bytes:
    """Compresses usage rows, since a whole hour's rows wait in memory between their metering and their writing."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    ) as writer:
        writer.write_table(rows)
    return bytes(sink.getvalue())


def from_ipc(rows: bytes) -> pa.Table:
    return pa.ipc.open_stream(rows, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def write_usage(file_task: UsageFileTask) -> list[FileEntry]:
    """Writes a usage file and its rollup, if it needs them, and returns their entries for the caller to list."""
    changed_hours, day_ms = file_task.changed_hours, file_task.interval[0] - file_task.interval[0] % DAY_MS
    tables = [_during(from_ipc(rows), file_task.interval) for rows in file_task.rows]
    for entry in file_task.stored:
        kept = _during(parquet.usage_from_bytes(file_task.files.content(entry)), file_task.interval)
        on_nodes = pc.and_(_in_hours(kept, changed_hours.on_nodes, day_ms), _on(kept, changed_hours.nodes))
        kept = kept.filter(pc.invert(pc.or_(_in_hours(kept, changed_hours.everywhere, day_ms), on_nodes)))
        for renaming in changed_hours.renamings:
            kept = _rename_models(kept, renaming, day_ms)
        tables.append(kept)
    rows = pa.concat_tables(tables or [parquet.no_usage()])
    if not len(rows) and not file_task.is_kept_empty:
        return []
    return put_usage(
        file_task.files.put, rows, file_task.cluster_id, file_task.interval, file_task.fingerprint, file_task.settings
    )


def has_rows_to_rename(files: Files, entry: FileEntry, renaming: Renaming) -> bool:
    """Returns whether a usage file has one of a renaming's nodes and models. A damaged file is taken to have one."""
    if files.damage(entry):
        return True
    batches = parquet.usage_batches(files.content(entry), ["node", "gpu", "gpu_model", "time_us"], _ROWS_AT_ONCE)
    return any(_find_in(renaming, rows).null_count < len(rows) for rows in batches)


def _rename_models(usage: pa.Table, renaming: Renaming, day_ms: int) -> pa.Table:
    which = _find_in(renaming, usage)
    new_names = pa.array([name or None for name in renaming.names.values()], pa.string()).take(which)
    is_renamed = pc.and_(which.is_valid(), _in_hours(usage, [renaming.during], day_ms))
    models = pc.if_else(is_renamed, new_names, usage["gpu_model"])
    return usage.set_column(usage.schema.get_field_index("gpu_model"), "gpu_model", models)


def _find_in(renaming: Renaming, usage: pa.Table) -> pa.ChunkedArray:
    """Returns the position of each row's node and model among a renaming's names, or null if they are not there."""
    parts = (column.fill_null("") for column in (_hosts(usage), usage["gpu_model"].cast(pa.string())))
    return pc.index_in(pc.binary_join_element_wise(*parts, "\0"), pa.array(map("\0".join, renaming.names), pa.string()))


def _during(usage: pa.Table, interval: Interval) -> pa.Table:
    """Returns the rows of the interval's hours. All rows must be of the interval's UTC day."""
    wanted = _in_hours(usage, [interval], interval[0] - interval[0] % DAY_MS)
    return usage if pc.all(wanted).as_py() else usage.filter(wanted)


def _in_hours(usage: pa.Table, intervals: list[Interval], day_ms: int) -> pa.Array:
    # Where the zone is off by half an hour, a day's first rows belong to an hour that began the day before.
    start_ms = pc.max_element_wise(usage["hour_ms"], day_ms)
    hours = [hour for hour in pc.unique(start_ms).to_pylist() if within([(hour, hour + 1)], intervals)]
    return pc.is_in(start_ms, pa.array(hours, pa.int64()))


def _on(usage: pa.Table, nodes: set[str]) -> pa.Array:
    return pc.is_in(_hosts(usage), pa.array(list(nodes), pa.string()))


def _hosts(usage: pa.Table) -> pa.ChunkedArray:
    """Returns the name that metering has for each row's node."""
    node, card = (usage[name].cast(pa.string()) for name in ("node", "gpu"))
    return pc.coalesce(node, pc.binary_join_element_wise(NAMELESS_HOST, card, ""))
