"""Divides Slurm's `billing` count of a run over the run's usage rows, from which service units are worked out.

The count is for the whole run. Each node takes a part by its GPUs, and each row of that node a part by its held time.
The parts are differences of rounded running sums, so they are whole numbers that add up to billing x elapsed.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.times import SECOND_MS
from gpuledger.metering.runs.run_records import ints
from gpuledger.model.readings import Floats, Ints
from gpuledger.model.runs import with_values

_KEY = ("uid", "node", "hour_ms")


class BillingPart(NamedTuple):
    """One node's part of a run's `billing` count: that from the fraction `low` of the run to the fraction `high`."""

    billing: int
    low: float
    high: float


def fractions_of_groups(group: Ints, weights: Ints) -> tuple[Floats, Floats]:
    """Returns the fraction of its group's weight that comes before each member, and the fraction up to its end.

    The members of a group must be next to each other.
    """
    if not len(group):
        return np.zeros(0), np.zeros(0)
    is_first = np.append(True, group[1:] != group[:-1])
    first, number = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    before = np.cumsum(weights) - weights
    before -= before[first][number]
    whole = np.maximum(np.add.reduceat(weights, first), 1)[number]
    return before / whole, (before + weights) / whole


def part_between(total: Ints, low: Floats, high: Floats) -> Ints:
    part: Ints = (np.floor(total * high) - np.floor(total * low)).astype(np.int64)
    return part


class BillingOnCards:
    """Gathers the billing-seconds of runs on nodes with telemetry, whose rows are only known after placement."""

    def __init__(self, edges_ms: Sequence[int], hours_ms: Sequence[int]) -> None:
        self._edges_ms, self._hours_ms = edges_ms, hours_ms
        self._seconds = Counter[tuple[str, str, int]]()

    def add(self, uid: str, node: str, start_ms: int, end_ms: int, parts: Sequence[BillingPart]) -> None:
        edges_ms = self._edges_ms
        for hour in range(max(bisect_right(edges_ms, start_ms) - 1, 0), len(self._hours_ms)) if parts else ():
            if edges_ms[hour] >= end_ms:
                break
            seconds = min(end_ms, edges_ms[hour + 1]) // SECOND_MS - max(start_ms, edges_ms[hour]) // SECOND_MS
            for billing, low, high in parts:
                total = billing * seconds
                self._seconds[uid, node, self._hours_ms[hour]] += int(total * high) - int(total * low)

    def add_to(self, rows: pa.Table) -> pa.Table:
        if not self._seconds:
            return rows
        columns = dict(zip(_KEY, zip(*self._seconds, strict=True), strict=True))
        return _spread(rows, pa.table(columns | {"billing_seconds": list(self._seconds.values())}))


def with_billing_of(rows: pa.Table, others: pa.Table) -> pa.Table:
    """Returns the rows with the billing-seconds that another metering of their hours gives to each run and node."""
    known = others.filter(pc.greater(others["billing_known_us"], 0))
    totals = known.group_by(_KEY).aggregate([("billing_seconds", "sum")])
    return _spread(rows, totals.rename_columns({"billing_seconds_sum": "billing_seconds"}))


def _spread(rows: pa.Table, totals: pa.Table) -> pa.Table:
    """Divides each total over the rows of its run, node and hour. The billing of any other row is not known."""
    which = pc.index_in(_keys(rows), _keys(totals).combine_chunks())
    ranked = rows.select(["gpu", "slice_profile", "gpu_model", "time_us"]).append_column("which", which)
    # Rows with no total come last, and the other columns make the result the same in any order of rows.
    order = pc.sort_indices(ranked, [(name, "ascending") for name in ("which", *ranked.column_names[:-1])]).to_numpy()
    order = order[: len(rows) - which.null_count]
    group, time_us = ints(ranked, "which")[order], ints(rows, "time_us")[order]
    seconds, known_us = np.zeros((2, len(rows)), np.int64)
    seconds[order] = part_between(ints(totals, "billing_seconds")[group], *fractions_of_groups(group, time_us))
    known_us[order] = time_us
    return with_values(rows, billing_seconds=seconds, billing_known_us=known_us)


def _keys(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(rows[name].cast(pa.string()).fill_null("") for name in _KEY), "\0")
