"""Gives Slurm's usage its service units: `billing` x hours x the usage factor of the job's QOS (rule 16).

Usage rows have billing x seconds. Factors are dated, and are applied when a report is made, as prices are.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.query.usage import UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot
from gpuledger.model.evidence import Kind, Span
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.service_units import FACTOR_DECIMALS
from gpuledger.model.usage_group import UsageGroup

SERVICE_UNIT_SUMS = ("service_unit_us", "service_unit_known_us")
_BILLING_SUM = "billing_seconds"
_FACTOR = "usage_factor"
_RUN_COLUMNS = ("workload", "uid")


class _History(NamedTuple):
    """The factors that Slurm gave for one QOS. They are in millionths, which turns seconds into microseconds."""

    starts_ms: list[int]
    factors: list[int]
    read_until_ms: int


class ServiceUnits:
    """The usage factors of one ledger. What Slurm said of a time wins over the settings."""

    def __init__(self, snapshot: Snapshot, settings: Settings) -> None:
        self._snapshot, self._settings = snapshot, settings
        self._clusters = snapshot.catalog.clusters()
        self._histories = {
            (cluster, subject.name): _history_in(spans)
            for cluster_id, cluster in self._clusters.items()
            for subject, spans in snapshot.index(cluster_id).facts_of_kind(Kind.QOS).items()
        }
        self.are_wanted = bool(self._histories) or _uses_service_units(settings)
        """If this is false, no service units can be known or are asked for, and queries leave them out."""
        self._factor = cache(self._find_factor)
        self._attributes = cache(lambda hour: Attributes(snapshot, hour, settings.telemetry.max_gap_ms))

    def groups(self, files: UsageFiles, query: UsageQuery) -> Iterator[dict[str, Any]]:
        """Yields the groups of a query, each with its service units. They are cut wherever a factor changes."""
        if not self.are_wanted:
            for group in files.groups(query):
                group["service_unit_us"] = group["service_unit_known_us"] = 0
                yield group
            return
        by, sums = [*dict.fromkeys([*query.by, "qos", "has_billing"])], [*query.sums, _BILLING_SUM]
        for during, has_change in self._periods(query.during):
            own = replace(query, during=during, by=by, sums=sums, part_sums=[*query.part_sums, _BILLING_SUM])
            if has_change:
                own = replace(own, by=[*dict.fromkeys([*by, *_RUN_COLUMNS])], named=(), pick_alike=None)
            for group in files.groups(own):
                factor = self._of_group(group, during, has_change) if group["has_billing"] else None
                group[_FACTOR] = factor or 0
                group["service_unit_us"] = group[_FACTOR] * group[_BILLING_SUM]
                group["service_unit_known_us"] = 0 if factor is None else group["time_us"]
                if has_change:
                    _forget_run(group, query)
                yield group

    def of_parts(self, usage: UsageGroup, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the sums of service units for each of a group's parts, given what the query summed for them."""
        none = np.zeros_like(stored["time_us"])
        return {
            # The product can be too large for an int64.
            "service_unit_us": stored[_BILLING_SUM].astype(object) * usage.column(_FACTOR) if self.are_wanted else none,
            "service_unit_known_us": stored["time_us"] if usage.service_unit_known_us else none,
        }

    def _periods(self, during: Interval) -> Iterator[tuple[Interval, bool]]:
        """Cuts an interval into whole hours in which no factor changes, and single hours in which one does."""
        zone, edges, mixed = self._settings.zone, {*during}, set[int]()
        for at_ms in self._changes_ms:
            if during[0] < at_ms < during[1]:
                edges.add(hour_ms := times.hour_start_ms(at_ms, zone))
                if hour_ms != at_ms:
                    mixed.add(hour_ms)
                    edges.add(times.hour_end_ms(at_ms, zone))
        inside = sorted(edge for edge in edges if during[0] <= edge <= during[1])
        return ((piece, piece[0] in mixed) for piece in pairwise(inside))

    def _of_group(self, group: dict[str, Any], during: Interval, has_change: bool) -> int | None:
        if has_change:
            return self._of_run(group, during)
        return self._factor(self._clusters[group["cluster_id"]], group["qos"] or "", during[0])

    def _of_run(self, group: dict[str, Any], hour: Interval) -> int | None:
        """Returns the mean factor over the part of an hour in which a run held its GPUs."""
        workload = group["cluster_id"], group["namespace"], group["workload"], group["uid"]
        start_ms, end_ms, _ = self._attributes(hour).holding(workload, group["scheduler"])
        (held,) = times.within([hour], [(start_ms or hour[0], end_ms or hour[1])]) or [hour]
        edges = [held[0], *(at_ms for at_ms in self._changes_ms if held[0] < at_ms < held[1]), held[1]]
        total = 0
        for from_ms, until_ms in pairwise(edges):
            if (factor := self._factor(self._clusters[group["cluster_id"]], group["qos"] or "", from_ms)) is None:
                return None
            total += factor * (until_ms - from_ms)
        return round(total / (held[1] - held[0]))

    def _find_factor(self, cluster: str, qos: str, at_ms: int) -> int | None:
        history, from_slurm = self._histories.get((cluster, qos)), None
        if history and (position := bisect_right(history.starts_ms, at_ms)):
            from_slurm = history.factors[position - 1]
            if at_ms < history.read_until_ms:
                return from_slurm
        day = times.local_date(at_ms, self._settings.zone)
        for entry in self._settings.usage_factor:
            if entry.in_force(day) and fnmatchcase(qos, entry.qos) and fnmatchcase(cluster, entry.cluster or "*"):
                return _in_millionths(entry.factor)
        # A run may go on after the last period that was read.
        return from_slurm

    @cached_property
    def _changes_ms(self) -> list[int]:
        days = (day for entry in self._settings.usage_factor for day in (entry.start, entry.until) if day)
        changes = {times.midnight_ms(day, self._settings.zone) for day in days}
        for (cluster, qos), history in self._histories.items():
            for at_ms in (*history.starts_ms, history.read_until_ms):
                if at_ms > 0 and self._factor(cluster, qos, at_ms - 1) != self._factor(cluster, qos, at_ms):
                    changes.add(at_ms)
        return sorted(changes)


def _forget_run(group: dict[str, Any], query: UsageQuery) -> None:
    """Leaves a group of one run with the columns that the query asked for, as all its other groups have."""
    if "workload" not in query.by:
        del group["workload"], group["uid"]
    elif query.named and group["workload"] not in query.named:
        group["workload"] = group["uid"] = ""


def _uses_service_units(settings: Settings) -> bool:
    return bool(
        settings.usage_factor
        or any(rate.per_service_unit is not None for rate in settings.rate)
        or any(budget.service_units is not None for budget in settings.budget)
    )


def _history_in(spans: list[Span]) -> _History:
    # Of two factors from one instant, that which was read later counts.
    in_order = sorted(spans, key=lambda span: (int(span.get("since_ms")), span.last_ms))
    factors = {int(span.get("since_ms")): _in_millionths(Decimal(span.get("factor"))) for span in in_order}
    last_ms = max(span.last_ms for span in spans)
    return _History(list(factors), list(factors.values()), last_ms + -last_ms % HOUR_MS)


def _in_millionths(factor: Decimal) -> int:
    return int(factor.scaleb(FACTOR_DECIMALS))
