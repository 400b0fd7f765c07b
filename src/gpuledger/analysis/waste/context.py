"""The input of the waste checks, and the tally that keeps a GPU-hour from being counted twice.

A *minute mask* is an integer with one bit for each minute of an hour. Multiplying an array of masks by an array of
booleans clears the masks where the boolean is false.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpuledger.analysis.inference.idle import find_idle_pods
from gpuledger.analysis.waste.freezes import find_freezes
from gpuledger.analysis.waste.minute_runs import (
    count,
    find_runs,
    in_batches,
    keep_long_runs,
    merge_masks,
    number_hours,
    reduce_by_group,
    split_by,
)
from gpuledger.analysis.waste.payers import Payers
from gpuledger.analysis.waste.scan import NEVER, Focus, JudgedUsage, MaskedRows, masked_time
from gpuledger.analysis.waste.usage_groups import UsageGroups
from gpuledger.analysis.waste.wrong_cards import beside_unowned_work, beside_work_on_shared_cards
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.core.findings import Finding
from gpuledger.core.times import HOUR_MS, HOUR_US, MINUTE_MS, Interval
from gpuledger.ledger.query.frames import Frame
from gpuledger.model.readings import Ints, Mask
from gpuledger.model.settings.sections.waste import Waste, minutes_in


@dataclass(frozen=True)
class Occurrence:
    """The usage groups that a finding is about, and how much time of each it covers."""

    groups: Ints
    time_us: Ints
    during: Interval
    longest_minutes: int = 0

    @property
    def group(self) -> int:
        """The first of the groups, from which to look up what they all share, such as their workload."""
        return self.groups.item(0)

    @property
    def gpu_hours(self) -> float:
        return int(self.time_us.sum()) / HOUR_US


@dataclass(frozen=True)
class Detection:
    """A finding of a check, before it is priced and divided among teams."""

    finding: Finding
    occurrence: Occurrence
    evidence: dict[str, Any] = field(default_factory=dict)
    is_waste: bool = True
    about: str = "workload"
    """One of `workload`, `team`, `hardware` and `cluster`. Findings about the last two belong to no team."""


def with_margins(during: Interval, waste: Waste) -> Interval:
    """Returns the period, widened enough to tell how long a run of minutes that crosses its edge lasts."""
    start_ms, end_ms = with_short_margins(during, waste)
    return min(start_ms, during[0] - _whole_hours_ms(waste.unheld_for)), end_ms


def with_short_margins(during: Interval, waste: Waste) -> Interval:
    """Returns the period, widened enough for every check but `unheld_card`, which looks back for days."""
    of_cards = waste.idle_for, waste.saturated_for, waste.hot_for, waste.frozen_for, waste.unowned_for
    others = waste.quiet_for, waste.idle_model_for, waste.hung_for, waste.idle_node_for
    margin_ms = max(map(_whole_hours_ms, (*of_cards, *others)))
    return during[0] - margin_ms, during[1] + margin_ms


def _whole_hours_ms(duration: str) -> int:
    return -(-minutes_in(duration) // 60) * HOUR_MS


class CheckContext:
    """The usage that every check looks at, and the minutes of it that earlier checks have counted."""

    def __init__(self, biller: Biller, during: Interval, where: Filter, focus: Focus | None = None) -> None:
        snapshot, settings = biller.snapshot, biller.pricing.settings
        self.biller, self.during, self.settings, self.waste = biller, during, settings, settings.waste
        around = self.around = with_short_margins(during, self.waste) if focus else with_margins(during, self.waste)
        self.focus, payers = focus, Payers(biller, during, where, focus)
        self.node_labels = NodeLabels(snapshot, settings.zone, settings.telemetry.max_gap_ms)
        frozen, self.steady_clusters = find_freezes(snapshot, around, minutes_in(self.waste.frozen_for))
        self.idle_pods = list(find_idle_pods(snapshot, settings, around))
        """The pods of models that served nothing for some hours."""
        kept = {one.pod.id[2] for one in self.idle_pods}
        usage = JudgedUsage(settings, payers.keys, payers.period_starts_ms, frozen, kept, focus)
        groups, rows, hours, self.taken_nodes = usage.read(snapshot, around)
        self.groups, self.rows = UsageGroups(groups, payers, snapshot.catalog.clusters()), MaskedRows(rows)
        hours["minutes"] = count(hours["minutes"])
        names = ("cluster_id", "hour_ms", "minutes", "time_us", "sound_us", "activity_us")
        listed = sorted(zip(*map(hours.to_list, names), strict=True))
        self.cluster_hours: list[dict[str, int]] = [dict(zip(names, hour, strict=True)) for hour in listed]
        self._uncounted = self.rows.minutes.copy()

    def keep_long_runs(self, bits: Ints, duration: str, assignment: Ints | None = None) -> Ints:
        """Returns the rows' masks with only the minutes that are in runs of at least `duration`.

        A run stays within one assignment. To follow runs on something else, such as a card, pass its number for each
        group as `assignment`.
        """
        if not bits.any():
            return np.zeros(len(bits), np.int64)
        assignment = self.groups.assignment if assignment is None else assignment
        return keep_long_runs(bits, self.rows.hour, assignment[self.rows.group], minutes_in(duration))

    @cached_property
    def idle(self) -> Ints:
        """Each row's mask of the minutes in long idle runs that are certainly the holder's own."""
        if not self.maybe_elsewhere.any():
            return self.seemingly_idle
        return self.keep_long_runs(self.seemingly_idle & ~self.maybe_elsewhere, self.waste.idle_for)

    @cached_property
    def seemingly_idle(self) -> Ints:
        """Each row's mask of the minutes in long idle runs of the cards that the holder was given."""
        return self.keep_long_runs(self.idle_minutes, self.waste.idle_for)

    @cached_property
    def maybe_elsewhere(self) -> Ints:
        """Each row's mask of the minutes in which its holder may have been at work on another card of the node."""
        unowned = beside_unowned_work(self.groups, self.rows, self.unowned_work)
        return unowned | beside_work_on_shared_cards(
            self.groups, self.rows, self.idle_minutes, self.node_labels, self.biller.snapshot
        )

    @cached_property
    def unowned_work(self) -> Ints:
        """Each row's mask of the minutes in long runs of work on a device that nobody held."""
        rows = self.rows
        return self.keep_long_runs(rows.working * (self.groups.free[rows.group] & ~rows.shared), self.waste.unowned_for)

    @cached_property
    def idle_minutes(self) -> Ints:
        """Each row's mask of the minutes in which its holder's card was idle, for however short a time."""
        rows = self.rows
        idle: Ints = rows.idle * self.groups.held[rows.group]
        # Holders that no label places are spread over the same cards, so one counts as idle only if all are.
        pooled = np.flatnonzero(rows.pooled)
        node_hour, node_hours = number_hours(self.groups.node[rows.group[pooled]], rows.hour[pooled])
        idle[pooled] &= ~merge_masks((rows.minutes & ~idle)[pooled], node_hour, node_hours)[node_hour]
        return idle

    @cached_property
    def pooled(self) -> Mask:
        """Whether each group's holder is spread over the cards that it may have, because no label places it."""
        return np.bincount(self.rows.group[self.rows.pooled], minlength=len(self.groups)) > 0

    def time_of(self, bits: Ints) -> Ints:
        """Returns the microseconds of each group that the rows' masks cover."""
        time_us, row = np.zeros(len(self.groups), np.int64), np.flatnonzero(bits)
        np.add.at(time_us, self.rows.group[row], self._time_us(bits, row))
        return time_us

    def claim(self, bits: Ints, by: Ints) -> Iterator[Occurrence]:
        """Returns the `occurrences` of the masked minutes that no check has counted yet, and marks them as counted.

        One that the report's filter keeps nothing of is counted too, but is not returned, since it would not be shown.
        """
        if not (bits := bits & self._uncounted).any():
            return iter(())
        self._uncounted &= ~bits
        self.groups.counted_us += self.time_of(bits) * self.groups.in_period
        is_wanted = reduce_by_group(np.logical_or, self.groups.wanted, by)
        return self.occurrences(bits * is_wanted[self.rows.group], by)

    def count(self, occurrence: Occurrence) -> Occurrence:
        """Adds the occurrence's time to what findings have counted, and returns the occurrence."""
        self.groups.counted_us[occurrence.groups] += occurrence.time_us
        return occurrence

    def occurrences(self, bits: Ints, by: Ints, cap_us: Ints | None = None) -> Iterator[Occurrence]:
        """Yields the masked time in the period, as one occurrence for each distinct value of `by`.

        `by` has an element for each group. `cap_us` has one for each row, and limits the time that the row adds.
        """
        if not bits.any():
            return
        rows, size = self.rows, len(self.groups)
        first, stop, longest, time_us = np.full(size, NEVER), *np.zeros((3, size), np.int64)
        assignment = self.groups.assignment[rows.group]
        for row in in_batches(np.flatnonzero(bits), assignment):
            pieces = find_runs(bits[row], rows.hour[row], assignment[row])
            group, row_us = rows.group[row[pieces.row]], self._time_us(bits, row)
            np.minimum.at(first, group, pieces.first_minute)
            np.maximum.at(stop, group, pieces.stop_minute)
            np.maximum.at(longest, group, pieces.run_minutes)
            np.add.at(time_us, rows.group[row], row_us if cap_us is None else np.minimum(row_us, cap_us[row]))
        found = np.flatnonzero((time_us > 0) & self.groups.in_period)
        for how, values, start in (np.minimum, first, NEVER), (np.maximum, stop, 0), (np.maximum, longest, 0):
            values[found] = reduce_by_group(how, values[found], by[found], start)
        for own in split_by(found, by):
            during = first.item(own[0]) * MINUTE_MS, stop.item(own[0]) * MINUTE_MS
            yield Occurrence(own, time_us[own], during, longest.item(own[0]))

    def whole(self, groups: Ints, time_us: Ints) -> Occurrence:
        """Returns an occurrence that lasts from the first minute of the groups to their last."""
        first, stop = self.groups["first_minute"][groups], self.groups["stop_minute"][groups]
        if not stop.any():
            return Occurrence(groups, time_us, self.during)
        return Occurrence(groups, time_us, (int(first[stop > 0].min()) * MINUTE_MS, int(stop.max()) * MINUTE_MS))

    def _time_us(self, bits: Ints, row: Ints) -> Ints:
        return masked_time(bits[row], Frame({"time_us": self.rows.time_us[row], "minutes": self.rows.minutes[row]}))
