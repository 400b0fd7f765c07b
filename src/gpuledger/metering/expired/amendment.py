"""Amends hourly usage whose samples have expired, when scheduler records change afterwards (rule 6, rule 7).

Metering with no samples still says exactly how long each recorded workload held each node. So two such meterings, of
the records as they were and as they are, show whose hours have changed, and only those rows are touched. The result
depends on the two sets of records and not on the steps between them: undoing a change gives the first rows back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import HOUR_MS, Interval, within
from gpuledger.metering.expired.reallocation import WORKLOAD_COLUMNS, Row, measured_us, reallocate
from gpuledger.metering.holdings import History
from gpuledger.metering.readings.minute_masks import minutes_of
from gpuledger.metering.runs.billing_tres import with_billing_of
from gpuledger.model.evidence import NAMELESS_HOST, Kind, Subject
from gpuledger.model.usage import Status, Unsettled, Workload

# Each piece of a row is rounded by itself, and another placement cuts other pieces.
_ROUNDING_US = 1000
# The unheld time of GPUs that are only listed rests on records too.
_IS_CLAIMED = pc.field("status").isin([Status.HELD.value, Status.UNAVAILABLE.value]) | pc.field("gpu").is_null()
# This function returns what the current records say about a pod's or a job's name, in the hour that begins at an
# instant.
HistoryAt = Callable[[Subject, int], History | None]


class Amendment(NamedTuple):
    """A day's amended usage, and the time whose holder cannot be decided without the samples."""

    rows: pa.Table
    unsettled: list[Unsettled]


def records_differ(before: pa.Table, after: pa.Table) -> bool:
    """Returns whether two meterings with no samples differ in any held or unavailable time."""
    return len(_changed_claims(before, after)) > 0


def billed_part(by_records: pa.Table, metered: pa.Table) -> pa.Table:
    """Returns the rows of `by_records`, less the workloads that the `metered` usage does not have.

    The records of such workloads must have come after the samples expired.
    """
    is_billed = pc.is_in(_workloads(by_records), pc.unique(_workloads(metered)))
    return by_records.filter(pc.or_(is_billed, pc.is_null(by_records["workload"])))


def amend(metered: pa.Table, before: pa.Table, after: pa.Table, history_at: HistoryAt) -> Amendment:
    """Amends one day's usage, as it was `metered` with its samples.

    `before` and `after` are that day metered with no samples, under the records of that time and under today's.
    """
    renames = _renamed_nodes(before, after)
    metered, before = _with_node_names(metered, renames), _with_node_names(before, renames)
    metered, is_superseded, unsettled = _judge_labels(metered, before, history_at)
    changed, node_hours = _changed_claims(before, after), _node_hours(metered)
    # Format 1 lost the status of unheld time that was metered together with a certification's job.
    is_open = pc.or_(is_superseded, pc.is_null(metered["status"]))
    touched = pa.chunked_array([*changed["node_hour"].chunks, *node_hours.filter(is_open).chunks], pa.string())
    with_cards = pc.unique(node_hours.filter(pc.is_valid(metered["gpu"])))
    is_touched = pc.is_in(node_hours, touched)
    is_released = pc.or_(is_open, pc.is_in(_claims(metered), changed["claim"]))
    old = metered.append_column("is_released", is_released).filter(
        pc.and_(is_touched, pc.is_in(node_hours, with_cards))
    )
    new = after.filter(pc.is_in(_node_hours(after), touched))
    # Where a node never had samples, metering with none is metering as usual.
    has_cards = pc.is_in(_node_hours(new), with_cards)
    exact, new = new.filter(pc.invert(has_cards)), new.filter(has_cards)
    new = new.append_column("is_changed", pc.is_in(_claims(new), changed["claim"]))
    new_by_node_hour, rows = _by_node_hour(new), list[Row]()
    for node_hour, stored in _by_node_hour(old).items():
        released = [row for row in stored if row["is_released"]]
        kept = [row for row in stored if not row["is_released"]]
        rows += reallocate(kept, released, new_by_node_hour[node_hour])
        unsettled += _left_to_labels(released, history_at)
    parts = metered.filter(pc.invert(is_touched)), exact, pa.Table.from_pylist(rows, metered.schema)
    return Amendment(with_billing_of(pa.concat_tables(parts), after), _sum_unsettled(unsettled))


def _join_columns(*columns: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(column.cast(pa.string()).fill_null("") for column in columns), "\0")


def _node_hours(rows: pa.Table) -> pa.ChunkedArray:
    """Returns a key for each row's node and hour."""
    host = pc.coalesce(rows["node"], pc.binary_join_element_wise(NAMELESS_HOST, rows["gpu"], ""))
    return _join_columns(rows["hour_ms"], host)


def _workloads(rows: pa.Table) -> pa.ChunkedArray:
    return _join_columns(*(rows[name] for name in WORKLOAD_COLUMNS))


def _claims(rows: pa.Table) -> pa.ChunkedArray:
    """Returns a key for each row's claim: one workload's holding on a node in an hour, or the node's being down."""
    return _join_columns(_node_hours(rows), rows["status"], _workloads(rows))


def _changed_claims(before: pa.Table, after: pa.Table) -> pa.Table:
    """Returns the claims whose time differs between two meterings by more than rounding."""
    sides = []
    for sign, rows in ((-1, before.filter(_IS_CLAIMED)), (1, after.filter(_IS_CLAIMED))):
        # Which card a holder is put on is arbitrary without samples. Off the cards, the record decides the model.
        hardware = pc.if_else(pc.is_valid(rows["gpu"]), None, _join_columns(rows["gpu_model"], rows["slice_profile"]))
        columns = {"node_hour": _node_hours(rows), "claim": _claims(rows), "hardware": hardware}
        sides.append(pa.table(columns | {"change": pc.multiply(rows["time_us"], sign)}))
    sums = pa.concat_tables(sides).group_by(["node_hour", "claim", "hardware"]).aggregate([("change", "sum")])
    return sums.filter(pc.greater(pc.abs(sums["change_sum"]), _ROUNDING_US))


def _by_node_hour(rows: pa.Table) -> dict[str, list[Row]]:
    by_node_hour: dict[str, list[Row]] = defaultdict(list)
    for node_hour, row in zip(_node_hours(rows).to_pylist(), rows.to_pylist(), strict=True):
        by_node_hour[node_hour].append(row)
    return by_node_hour


def _renamed_nodes(before: pa.Table, after: pa.Table) -> dict[str, str]:
    """Maps old node names to new ones.

    A node's first record can show that an exporter's host is a node that the scheduler knows by another name.
    """

    def nodes_by_card(rows: pa.Table) -> list[tuple[str, str]]:
        pairs = rows.select(["gpu", "node"]).drop_null().group_by(["gpu", "node"]).aggregate([])
        return sorted(zip(pairs["gpu"].to_pylist(), pairs["node"].to_pylist(), strict=True))

    now = nodes_by_card(after)
    node_of, nodes = dict(now), {node for _, node in now}
    return {node: node_of[card] for card, node in nodes_by_card(before) if card in node_of and node not in nodes}


def _with_node_names(rows: pa.Table, renames: dict[str, str]) -> pa.Table:
    if not renames:
        return rows
    new_names = pa.array(list(renames.values())).take(pc.index_in(rows["node"], pa.array(list(renames))))
    return rows.set_column(rows.schema.get_field_index("node"), "node", pc.coalesce(new_names, rows["node"]))


def _judge_labels(
    metered: pa.Table, before: pa.Table, history_at: HistoryAt
) -> tuple[pa.Table, pa.Array, list[Unsettled]]:
    """Applies rule 7 to the rows whose quantity came from labels, which a metering with no samples cannot show.

    Returns the usage with any new owners of those rows, a mask of the rows that a record has superseded, and the time
    that cannot be decided.
    """
    on_a_card = pc.and_(pc.is_valid(metered["gpu"]), pc.is_valid(metered["workload"]))
    by_label = pc.and_not(on_a_card, pc.is_in(_workloads(metered), pc.unique(_workloads(before))))
    columns = ["hour_ms", "node", "gpu_model", "status", "time_us", "minutes", *WORKLOAD_COLUMNS]
    is_superseded, unsettled = np.zeros(len(metered), bool), []
    owners: dict[int, Workload] = {}
    positions = np.flatnonzero(by_label.to_numpy(zero_copy_only=False))
    for position, row in zip(positions.tolist(), metered.select(columns).filter(by_label).to_pylist(), strict=True):
        on_record, holders = _records_of(row, history_at)
        if not on_record and not row["scheduler"]:
            continue
        if on_record and on_record == row["minutes"] and not holders:
            is_superseded[position] = True
        elif list(holders.values()) == [row["minutes"]]:
            owners[position] = next(iter(holders))
        elif row["minutes"] and row["status"] == Status.HELD:
            unsettled.append(_as_unsettled(row, row["time_us"], is_billed=True))
    return _with_owners(metered, owners), pa.array(is_superseded), unsettled


def _records_of(row: Row, history_at: HistoryAt) -> tuple[int, dict[Workload, int]]:
    """Returns masks of the row's minutes: those that a record covers, and those of each holding with no GPU count."""
    if row["namespace"]:
        subjects = [Subject(Kind.POD, f"{row['namespace']}/{row['workload']}")]
    else:
        # A label has either the id that users know or the raw id, with which a run's uid begins.
        subjects = [Subject(Kind.JOB, name) for name in (row["workload"], row["uid"].partition("@")[0])]
    history = next(filter(None, (history_at(subject, row["hour_ms"]) for subject in subjects)), None)
    if history is None:
        return 0, {}
    on_record = _minutes_in(row, history.on_record.get(row["uid"], history.on_record.get("", [])))
    holders: dict[Workload, int] = defaultdict(int)
    for start_ms, end_ms, holding in history.holdings:
        if not holding.requests and (minutes := _minutes_in(row, [(start_ms, end_ms)])):
            holders[holding.workload] |= minutes
    return on_record, holders


def _minutes_in(row: Row, intervals: list[Interval]) -> int:
    """Returns the mask of the row's minutes that lie in the intervals."""
    hour_ms = row["hour_ms"]
    if not (parts := within(intervals, [(hour_ms, hour_ms + HOUR_MS)])):
        return 0
    starts_ms, ends_ms = np.array(parts).T
    return int(row["minutes"] & reduce(or_, minutes_of(starts_ms, ends_ms, np.array(hour_ms)).tolist()))


def _with_owners(rows: pa.Table, owners: dict[int, Workload]) -> pa.Table:
    if not owners:
        return rows
    has_owner = np.zeros(len(rows), bool)
    has_owner[list(owners)] = True
    for name, values in zip(WORKLOAD_COLUMNS, zip(*owners.values(), strict=True), strict=True):
        column = pc.replace_with_mask(rows[name].combine_chunks(), pa.array(has_owner), pa.array(values, pa.string()))
        rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows


def _left_to_labels(released: list[Row], history_at: HistoryAt) -> Iterator[Unsettled]:
    """Yields the released time that labels would bill now that its record is gone (rule 9), had they not expired."""
    for row in released:
        labelled_us = min(measured_us(row), row["time_us"] - row["unlabelled_us"])
        is_labelled = row["status"] == Status.HELD and labelled_us > 0 and row["minutes"]
        if is_labelled and not _has_record(row, history_at):
            yield _as_unsettled(row, labelled_us, is_billed=False)


def _has_record(row: Row, history_at: HistoryAt) -> bool:
    minutes_on_record, _ = _records_of(row, history_at)
    return bool(minutes_on_record)


def _as_unsettled(row: Row, time_us: int, is_billed: bool) -> Unsettled:
    workload, hour = Workload(*(row[name] for name in WORKLOAD_COLUMNS)), (row["hour_ms"], row["hour_ms"] + HOUR_MS)
    return Unsettled(row["node"], row["gpu_model"] or "", workload, hour, time_us, is_billed)


def _sum_unsettled(unsettled: Iterable[Unsettled]) -> list[Unsettled]:
    """Adds up the unsettled time over the cards of each workload, node and hour."""
    totals: dict[Unsettled, int] = defaultdict(int)
    for one in unsettled:
        totals[one._replace(time_us=0)] += one.time_us
    return [one._replace(time_us=time_us) for one, time_us in totals.items()]
