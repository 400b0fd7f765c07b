"""Works out how many GPUs were held at each instant.

The usage says how much each workload held in each hour, with every rule of sharing applied. The catalog says when in
the hour the workload began or ended. Together they give the number of GPUs held at once, whose integral equals the
usage. A *life* is the time from a workload's start to its end.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpuledger.analysis.capacity.groups import GpuGroups
from gpuledger.analysis.capacity.scan import WorkloadTimes
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals, Hours, split
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query.frames import Frame, Text, matches
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import held_intervals, holding_during, uids
from gpuledger.metering.spans import end_of
from gpuledger.model.evidence import Kind, Subject
from gpuledger.model.hardware import slice_share
from gpuledger.model.readings import Floats

_LIVES = pa.schema(
    [(name, pa.string()) for name in ("namespace", "name", "uid")] + [("start_ms", pa.int64()), ("end_ms", pa.int64())]
)
# A holding may be this much shorter or longer than its workload's life, if that is also within `max_gap`.
_SLACK_RATIO = 0.45


class PartialHoldings:
    """The holdings that lasted only part of an hour. All other held time is constant over its hour."""

    def __init__(self, groups: GpuGroups, during: Interval, holdings: Frame) -> None:
        self._groups, self._during = groups, during
        lives = [self._edges(number, table) for number in groups.cluster_names for table in self._lives(number)]
        self.table = _with_lives(holdings, Frame.concat(lives))
        self._exact = self._place_in_time()

    def corrections(self, rows: np.ndarray) -> GpuIntervals:
        """Returns what to add to the hourly means for these rows: each holding's own interval, less its part of the
        mean.
        """
        hours, exact = self._groups.hours, self._exact.take(rows)
        hour = hours.index(self.table["hour_ms"][rows])
        gpu_ms = np.bincount(hour, exact.gpus * (exact.end_ms - exact.start_ms), len(hours))
        return GpuIntervals.concat([exact, hours.intervals(-gpu_ms / hours.lengths_ms)]).merged()

    def _lives(self, cluster_id: int) -> Iterator[pa.Table]:
        snapshot, during, max_gap_ms = self._groups.snapshot, self._during, self._groups.settings.telemetry.max_gap_ms
        runs = JobFiles(snapshot, cluster_id).select(lambda own: holding_during(own, during), during)
        unnamed = pa.repeat("", len(runs))
        yield pa.table([unnamed, unnamed, uids(runs), *held_intervals(runs)], schema=_LIVES)
        if not self._groups.clusters[self._groups.cluster_names[cluster_id]].has_holders_without_runs:
            return
        index, time_range = WorkloadTimes(snapshot.index(cluster_id)), (during[0] - max_gap_ms, during[1])
        lives: list[tuple[Any, ...]] = [*index.of_pods(time_range)]
        # A job that has a record is found by that, so its labels need not be read.
        recorded = {*runs["job"].to_pylist(), *runs["raw_id"].to_pylist()}
        for namespace, name in index.known_by_labels(time_range):
            if namespace or name not in recorded:
                lives += [(namespace, name, None, *named) for named in _named(index, namespace, name, max_gap_ms)]
        yield pa.table(list(zip(*lives, strict=True)) or [()] * len(_LIVES), schema=_LIVES)

    def _edges(self, cluster_id: int, lives: pa.Table) -> Frame:
        """Returns the part of each life that lies in its first hour, and the part in its last."""
        hours = self._groups.hours
        start_ms, end_ms = (np.clip(lives[name].to_numpy(), *self._during) for name in ("start_ms", "end_ms"))
        first, last, lived = hours.index(start_ms), hours.index(end_ms - 1), start_ms < end_ms
        chosen = np.flatnonzero(lived), np.flatnonzero(lived & (last > first))
        life, hour = np.concatenate(chosen), np.concatenate([first[chosen[0]], last[chosen[1]]])
        columns = {name: Text.of(lives[name])[life] for name in ("namespace", "name", "uid")}
        return Frame(
            columns
            | {
                "cluster_id": np.full(len(life), cluster_id),
                "hour_ms": hours.edges_ms[hour],
                "start_ms": np.maximum(start_ms[life], hours.edges_ms[hour]),
                "end_ms": np.minimum(end_ms[life], hours.edges_ms[hour + 1]),
            }
        )

    def _place_in_time(self) -> GpuIntervals:
        """Spreads each holding over its workload's life in that hour.

        A holding that plainly had whole devices keeps their number, and its length is adjusted instead, since its end
        was only inferred from a scrape interval.
        """
        table, hours = self.table, self._groups.hours
        if not len(table):
            return GpuIntervals.concat([])
        start_ms, end_ms, holding = (table[name] for name in ("start_ms", "end_ms", "holding"))
        lived_ms = np.bincount(holding, end_ms - start_ms)[holding]
        gpu_ms, cards = table["held_us"] / 1000, table["cards"]
        gpus, unit = gpu_ms / lived_ms, self._device_shares()
        is_even = np.abs(gpus / unit - np.rint(gpus / unit)) < TRACE_GPUS
        # One row can be of several slices of a card.
        whole = np.maximum(cards, np.where(unit < 1, np.ceil(gpus / unit - 0.25), 1)) * unit
        length_ms = np.rint(gpu_ms / whole).astype(np.int64)
        slack_ms = np.minimum(self._groups.settings.telemetry.max_gap_ms, lived_ms * _SLACK_RATIO)
        snaps = (cards > 0) & ~is_even & (lived_ms == end_ms - start_ms) & (np.abs(length_ms - lived_ms) <= slack_ms)
        snaps &= start_ms + length_ms <= hours.edges_ms[hours.index(start_ms) + 1]
        return GpuIntervals(start_ms, np.where(snaps, start_ms + length_ms, end_ms), np.where(snaps, whole, gpus))

    def _device_shares(self) -> Floats:
        shares = np.ones(len(self.table))
        for (profile, model), rows in split(self.table, ("slice_profile", "gpu_model")):
            shares[rows] = slice_share(profile, model or "") if profile else 1
        return shares


def _with_lives(holdings: Frame, lives: Frame) -> Frame:
    """Returns each holding once for each life of its workload in that hour.

    A life known only from labels has no uid.
    """
    keys = "cluster_id", "hour_ms", "namespace", "name"
    holding, life = matches(holdings, lives, (*keys, "uid"))
    labelled = np.flatnonzero(lives.text("uid").is_in(None))
    unrecorded = np.flatnonzero(np.bincount(holding, minlength=len(holdings)) == 0)
    more = matches(holdings.take(unrecorded, keys), lives.take(labelled, keys), keys)
    holding, life = np.append(holding, unrecorded[more[0]]), np.append(life, labelled[more[1]])
    found = holdings.take(holding)
    found["holding"], found["start_ms"], found["end_ms"] = holding, lives["start_ms"][life], lives["end_ms"][life]
    return found


def _named(index: Index, namespace: str, name: str, max_gap_ms: int) -> list[Interval]:
    subject = Subject(Kind.POD, f"{namespace}/{name}")
    spans = index.spans(subject) or index.spans(Subject(Kind.JOB, name))
    return times.union((span.first_ms, end_of(span, max_gap_ms)) for span in spans if span.fact == "named")


def hourly_means_of(hours: Hours, table: Frame, rows: np.ndarray) -> GpuIntervals:
    """Returns the hourly means of some rows of `PlanningQueries.held_hours`."""
    hour = hours.index(table["hour_ms"][rows])
    return hours.intervals(np.bincount(hour, table["held_us"][rows], len(hours)) / (hours.lengths_ms * 1000))
