"""Builds the plan of some GPU groups together. Means are over the time that was observed, since the rest is unknown."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from gpuledger.analysis.capacity.demand_outlook import DemandOutlook
from gpuledger.analysis.capacity.forecast import DAY, WEEK
from gpuledger.analysis.capacity.groups import GpuGroup, GpuGroups
from gpuledger.analysis.capacity.reclaim import Balance
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals, TimeAxis, rounded, where_known
from gpuledger.billing.rules.apportion import round_to_money
from gpuledger.core import times
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_MS
from gpuledger.model.readings import Floats, Mask
from gpuledger.model.results.capacity import WHOLE_HOUR_RATIO, CapacityHour, Plan, Reclaim, Verdict

# 1970 began on a Thursday.
_HOURS_SINCE_MONDAY_AT_EPOCH = 3 * DAY
_LEAST_TREND_DAYS = 7
# Data that only reaches a moment into an hour of the week says nothing of that hour.
_LEAST_HOURS_OF_A_MEAN = 1 / 6
_STEADY_GPUS = 0.001


class PlanBuilder:
    def __init__(self, groups: GpuGroups, members: Sequence[GpuGroup], balances: Mapping[GpuGroup, Balance]) -> None:
        self._groups, self._members, self._balances, self._hours = groups, members, balances, groups.hours
        self._clusters = list({group.cluster.name: group.cluster for group in members}.values())
        observed = GpuIntervals.covering(times.union(one for own in self._clusters for one in own.observed))
        within, waits, idles = (
            GpuIntervals.concat(part for group in members for part in getattr(group, name))
            for name in ("held_within_hours", "waiting", "idle")
        )
        self._axis = axis = TimeAxis(self._hours, observed, within, waits)
        self._seen = axis.gpus_at(observed) > 0
        self._length, self._observed = axis.total(self._seen), axis.hourly_means(self._seen)
        self._held = axis.gpus_at(GpuIntervals.concat([self._hours.intervals(self._sum("held")), within]))
        self._waiting, self._idle = axis.gpus_at(waits) * self._seen, self._hours.means(idles)
        self._at_peaks = self._held - sum(map(self._handovers, members))
        self._peaks = axis.hourly_peaks(self._at_peaks)
        self._waits_known = any(cluster.waits_known for cluster in self._clusters)
        self._unavailable = self._sum("time") - self._sum("held") - self._sum("free") - self._sum("unknown")
        self._sized = self._is_sized() & (self._observed > 0)
        self._capacity = (self._sum("time") - self._unobserved()) * self._sized
        current = [group for group in members if times.within(group.cluster.observed, [self._hours.interval])]
        self.demand_outlook = DemandOutlook(groups, current)

    def build(self, headroom: float) -> Plan:
        """Returns the plan, with an empty verdict that the caller fills in."""
        axis, held, length = self._axis, self._held, self._length
        has_peak, capacity, reclaim = bool(length or held.any()), self._last_capacity(), self._reclaim()
        idle_gpus = None if reclaim.idle_gpu_hours is None or not length else reclaim.idle_gpu_hours / length
        sized_length = self._total(self._observed * self._sized)
        peak_ms = int(axis.cuts_ms[(self._at_peaks > self._at_peaks.max() - TRACE_GPUS).argmax()])
        placed = self._sized.any() and not any(cluster.has_work_without_node for cluster in self._clusters)
        return Plan(
            verdict=Verdict("unknown", "", []),
            observed_hours=rounded(length),
            capacity_gpus=capacity,
            peak_held_gpus=round(float(self._at_peaks.max()), 6) if has_peak else None,
            peak_at=times.to_datetime(peak_ms) if held.any() else None,
            p95_held_gpus=round(axis.quantile(held, self._seen, 0.95), 6) if length else None,
            mean_held_gpus=_ratio(axis.total(held * self._seen), length),
            mean_capacity_gpus=_ratio(self._total(self._capacity), sized_length),
            mean_busy_gpus=self._measured_mean("busy"),
            mean_effective_gpus=self._measured_mean("effective"),
            mean_waiting_gpus=_ratio(axis.total(self._waiting), length if self._waits_known else 0),
            peak_waiting_gpus=rounded(self._waiting.max()) if length and self._waits_known else None,
            allocation_ratio=_ratio(
                axis.total(held * self._seen * self._sized[axis.hour]), self._total(self._capacity)
            ),
            coverage=_ratio(self._total(self._sum("busy_measured")), self._total(self._sum("held"))),
            hours_at_ceiling=rounded(axis.total(self._is_full())) if sized_length else None,
            peak_trend_gpus_per_week=self._peak_trend(),
            stranded_gpu_hours=self._of_balances("stranded") if placed and self._waits_known else None,
            unsized_waiting_hours=self._unsized_waiting_hours(),
            reclaim=reclaim,
            forecast=self.demand_outlook.forecast(capacity, idle_gpus, headroom),
            hour_of_week=self._hour_of_week(),
            hours=self._hourly(),
        )

    def _handovers(self, group: GpuGroup) -> Floats:
        """Returns the GPUs that seem to be held beyond the group's cards, for less than `max_gap`.

        A deleted pod's end is known only to a scrape interval, so the pod can overlap the one that took its place.
        """
        axis = self._axis
        if not group.cluster.has_holders_without_runs:
            return np.zeros(len(axis.lengths))
        cards = group.gpus["on_cards"] / np.maximum(
            self._hours.means(GpuIntervals.covering(group.cluster.observed)), TRACE_GPUS
        )
        # An hour in which cards came or went does not say how many there were at once.
        cards = np.where(np.abs(cards - np.rint(cards)) < _STEADY_GPUS, np.rint(cards), 0)[axis.hour]
        over = (
            axis.gpus_at(GpuIntervals.concat([self._hours.intervals(group.gpus["held"]), *group.held_within_hours]))
            - cards
        )
        is_over = (over > TRACE_GPUS) & (cards > 0)
        run = np.cumsum(~is_over)
        is_brief = np.bincount(run, axis.lengths * is_over)[run] * HOUR_MS < self._groups.settings.telemetry.max_gap_ms
        return np.where(is_over & is_brief, over, 0.0)

    def _unsized_waiting_hours(self) -> float:
        waited = [one for own in self._clusters for one in times.within(own.unsized_waiting, own.observed)]
        return rounded(sum(end - start for start, end in times.within(waited, [self._hours.interval])) / HOUR_MS)

    def _sum(self, measure: str) -> Floats:
        return sum((group.gpus[measure] for group in self._members), np.zeros(len(self._hours)))

    def _total(self, by_hour: Floats) -> float:
        return float((by_hour * self._hours.lengths_ms).sum()) / HOUR_MS

    def _of_balances(self, name: str) -> float:
        return rounded(sum(getattr(self._balances[group], name) for group in self._members))

    def _is_sized(self) -> Mask:
        """Says for each hour whether the size of every cluster that had work is known. Records alone do not give it."""
        sized = self._sum("on_cards") + self._sum("declared") > 0
        for cluster in self._clusters:
            own = [group.gpus for group in self._members if group.cluster is cluster]
            sized &= (sum(one["on_cards"] + one["declared"] for one in own) > 0) | (
                sum(one["held"] for one in own) == 0
            )
        return sized

    def _unobserved(self) -> Floats:
        """Returns each hour's GPUs that are unknown only because their cluster was not observed.

        No mean includes them.
        """
        gpus = np.zeros(len(self._hours))
        for group in self._members:
            missed = 1 - self._hours.means(GpuIntervals.covering(group.cluster.observed))
            gpus += np.minimum(group.gpus["unknown"], group.gpus["time"] * missed)
        return gpus

    def _at_once(self, by_hour: Floats) -> Floats:
        """Turns means over whole hours into means over the observed part of each hour."""
        return by_hour / np.maximum(self._observed, TRACE_GPUS)

    def _last_capacity(self) -> int | None:
        # The cards' last readings can fall anywhere in an hour.
        last = np.flatnonzero(self._sized)[-2:]
        return round(float(self._at_once(self._capacity)[last].max())) if len(last) else None

    def _is_full(self) -> Mask:
        available = self._at_once(self._capacity - self._unavailable)[self._axis.hour]
        full = self._held > available * self._groups.settings.planning.ceiling - TRACE_GPUS
        return full & (self._held > 0) & self._seen & self._sized[self._axis.hour]

    def _measured_mean(self, measure: str) -> float | None:
        measured = self._sum(f"{measure}_measured").any()
        return _ratio(self._total(self._sum(measure) * (self._observed > 0)), self._length if measured else 0)

    def _peak_trend(self) -> float | None:
        """Returns the median weekly change of the daily peak, over pairs of the same weekday if there are enough of
        those.
        """
        day = self._hours.on_the_clock // DAY
        firsts = np.flatnonzero(np.diff(day, prepend=-1))
        whole = np.add.reduceat(self._observed, firsts) >= DAY * WHOLE_HOUR_RATIO
        days, peaks = day[firsts][whole], np.maximum.reduceat(self._peaks, firsts)[whole]
        if len(days) < _LEAST_TREND_DAYS:
            return None
        earlier, later = np.triu_indices(len(days), 1)
        apart = days[later] - days[earlier]
        pairs = apart % 7 == 0 if (apart % 7 == 0).sum() >= _LEAST_TREND_DAYS else apart > 0
        return round(float(np.median(((peaks[later] - peaks[earlier]) / apart)[pairs])) * 7, 2) + 0.0

    def _hour_of_week(self) -> list[list[float | None]]:
        slot = (self._hours.on_the_clock + _HOURS_SINCE_MONDAY_AT_EPOCH) % WEEK
        demand = self._axis.hourly_means((self._held + self._waiting) * self._seen)
        sums, lengths = (np.bincount(slot, one, WEEK).reshape(7, DAY) for one in (demand, self._observed))
        is_known = (lengths > 0) & (lengths >= min(_LEAST_HOURS_OF_A_MEAN, lengths.max()))
        return where_known(np.round(sums / np.maximum(lengths, TRACE_GPUS), 2), is_known)

    def _hourly(self) -> list[CapacityHour]:
        known = (self._observed > 0) | (self._sum("held") > 0)
        counted = self._sum("on_cards") + self._sum("declared") > 0
        columns: list[list[Any]] = [
            [times.to_datetime(edge_ms) for edge_ms in self._hours.edges_ms[:-1].tolist()],
            np.round(self._observed, 7).tolist(),
            where_known(self._sum("time"), counted),
            where_known(self._sum("held"), known),
            where_known(self._sum("free"), counted & known),
            where_known(self._unavailable, counted),
            where_known(self._sum("unknown"), counted),
            where_known(self._sum("busy"), self._sum("busy_measured") > 0),
            where_known(self._sum("effective"), self._sum("effective_measured") > 0),
            where_known(self._idle, self._sum("measured") > 0),
            where_known(self._axis.hourly_means(self._waiting), (self._observed > 0) & self._waits_known),
            where_known(np.round(self._peaks, 6), known),
        ]
        return list(map(CapacityHour, *columns))

    def _reclaim(self) -> Reclaim:
        waits, measured = self._waits_known and self._length > 0, bool(self._sum("measured").any())
        waiting, reclaimable, beside_free = map(self._of_balances, ("waiting", "reclaimable", "beside_free"))
        beside_unavailable = self._of_balances("beside_unavailable")
        sized = [group for group in self._members if group.gpus["on_cards"].any() or group.gpus["declared"].any()]
        unmatched = sum(self._balances[group].waiting for group in self._members if group not in sized)
        waited_hours = self._axis.total(self._waiting > 0)
        return Reclaim(
            waiting_gpu_hours=waiting if waits else None,
            idle_gpu_hours=self._of_balances("idle") if measured else None,
            reclaimable_gpu_hours=reclaimable if waits and measured else None,
            reclaimable_gpus=rounded(reclaimable / (waited_hours or 1)) if waits and measured else None,
            reclaimable_cost=self._money("reclaimable_cost") if waits and measured else None,
            beside_free_gpu_hours=beside_free if waits and sized else None,
            beside_unavailable_gpu_hours=beside_unavailable if waits and sized else None,
            short_gpu_hours=rounded(max(waiting - reclaimable - beside_free - beside_unavailable - unmatched, 0))
            if waits and sized
            else None,
            unmatched_gpu_hours=rounded(unmatched) if waits else None,
            idle_cost=self._money("idle_cost") if measured else None,
        )

    def _money(self, name: str) -> Decimal | None:
        """Returns the sum of the groups' known costs, or None if that is 0, as unpriced time is never worth 0."""
        costs: list[Fraction | None] = [getattr(self._balances[group], name) for group in self._members]
        if not any(costs):
            return None
        digits = minor_digits(self._groups.settings.currency)
        return round_to_money(sum(filter(None, costs), Fraction()) * 10**digits, digits)


def _ratio(part: float, whole: float) -> float | None:
    return rounded(part / whole) if whole else None
