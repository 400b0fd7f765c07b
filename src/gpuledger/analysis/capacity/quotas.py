"""Sets what each team held at each instant against its quota."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from typing import Any

import numpy as np

from gpuledger.analysis.capacity.groups import GpuGroup, GpuGroups
from gpuledger.analysis.capacity.holdings import PartialHoldings, hourly_means_of
from gpuledger.analysis.capacity.scan import PlanningQueries
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals, TimeAxis, rounded, split
from gpuledger.analysis.waits.queue import team_keys
from gpuledger.billing.pricing.key_lookup import KeyLookup
from gpuledger.billing.rules.rules import Rules, model_matches
from gpuledger.core import times
from gpuledger.ledger.query.frames import Frame
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.model.readings import Ints, concatenate
from gpuledger.model.results.capacity import QuotaUse
from gpuledger.model.settings.sections.capacity import Quota
from gpuledger.model.usage import Status


class Quotas:
    def __init__(self, groups: GpuGroups) -> None:
        self._groups, settings = groups, groups.settings
        self._rules, keys = Rules(settings), team_keys(settings)
        self._lookup = KeyLookup(groups.snapshot, settings, groups.hours.interval)
        self._days = [times.local_date(edge_ms, settings.zone) for edge_ms in groups.hours.edges_ms[:-1].tolist()]
        self._teams = {quota.team for quota in settings.quota}
        self._held: dict[str, list[tuple[GpuGroup, GpuIntervals]]] = {}
        by_rules = sorted(self._lookup.columns(keys) - {"cluster_id"}) if settings.quota else []
        columns = ["namespace", "account", "table_team", *by_rules, *(["scheduler"] if "uid" in by_rules else [])]
        dates = (times.midnight_ms(day, settings.zone) for day in self._rules.dates)
        self._changes_ms = sorted({*dates, *self._lookup.changes_ms(keys)}) if settings.quota else []
        """The instants at which the same usage may go to another team."""
        self.columns = list(dict.fromkeys(columns)) if settings.quota else []
        """The usage columns that decide the team. There are none if no team has a quota."""

    def add(self, queries: PlanningQueries, partial: PartialHoldings) -> None:
        if not self.columns:
            return
        table = queries.held_hours(self.columns)
        for team, group, rows in self._by_team(table):
            self._held.setdefault(team, []).append((group, hourly_means_of(self._groups.hours, table, rows)))
        for team, group, rows in self._by_team(partial.table):
            self._held.setdefault(team, []).append((group, partial.corrections(rows)))

    def uses(self) -> list[QuotaUse]:
        series: dict[tuple[str, str | None, str | None], list[Quota]] = {}
        for quota in self._groups.settings.quota:
            series.setdefault((quota.team, quota.cluster, quota.gpu_model), []).append(quota)
        uses = filter(None, map(self._use, series.values()))
        return sorted(uses, key=lambda use: (-(use.use_ratio or 0), use.team))

    def _by_team(self, table: Frame) -> Iterator[tuple[str, GpuGroup, Ints]]:
        groups, keys = self._groups, ["cluster_id", "gpu_model", *self.columns]
        hour = groups.hours.index(table["hour_ms"])
        period = np.searchsorted(self._changes_ms, groups.hours.edges_ms[hour], "right")
        found: dict[tuple[str, GpuGroup], list[Ints]] = {}
        for values, rows in split(table.only(keys, period=period), [*keys, "period"]):
            holder = dict(zip(keys, values, strict=False))
            if (team := self._team_of(holder, int(hour[rows].min()))) in self._teams:
                group = groups.get(groups.cluster_names[holder["cluster_id"]], holder["gpu_model"])
                found.setdefault((team, group), []).append(rows)
        return ((team, group, concatenate(parts)) for (team, group), parts in found.items())

    def _team_of(self, holder: dict[str, Any], hour: int) -> str:
        cluster, at_ms = self._groups.cluster_names[holder["cluster_id"]], int(self._groups.hours.edges_ms[hour])
        group = holder | {"status": Status.HELD, "cluster": cluster, BUCKET: at_ms}
        return self._rules.team(self._days[hour], lambda key: self._lookup.getter(key)(group))[0]

    def _use(self, series: Sequence[Quota]) -> QuotaUse | None:
        """Returns the use of one quota, given as its dated versions, or None if it covers none of the chosen GPUs or
        days.
        """
        first, hours = series[0], self._groups.hours
        scope = [
            group
            for group in self._groups.chosen()
            if first.cluster in (None, group.cluster.name) and model_matches(first.gpu_model, group.gpu_model)
        ]
        newest_first = sorted(series, key=lambda quota: quota.start or date.min, reverse=True)
        on_day = cache(lambda day: next((quota.gpus for quota in newest_first if quota.in_force(day)), np.nan))
        by_hour = np.array([on_day(day) for day in self._days])
        if not scope or np.isnan(by_hour).all():
            return None
        holdings = GpuIntervals.concat(own for group, own in self._held.get(first.team, ()) if group in scope)
        observed = GpuIntervals.covering(times.union(one for group in scope for one in group.cluster.observed))
        axis = TimeAxis(hours, holdings, observed)
        counts = (axis.gpus_at(observed) > 0) & np.isfinite(by_hour[axis.hour])
        held, quota, length = (
            axis.gpus_at(holdings) * counts,
            np.where(counts, by_hour[axis.hour], 0),
            axis.total(counts),
        )
        over = np.where(held > quota + TRACE_GPUS, held - quota, 0)

        def if_observed(value: float) -> float | None:
            return rounded(value) if length else None

        return QuotaUse(
            team=first.team,
            cluster=first.cluster,
            gpu_model=first.gpu_model,
            quota_gpus=float(by_hour[np.isfinite(by_hour)][-1]),
            mean_held_gpus=if_observed(axis.total(held) / (length or 1)),
            peak_held_gpus=if_observed(held.max()),
            use_ratio=rounded(axis.total(held) / axis.total(quota)) if axis.total(quota) else None,
            hours_at_quota=if_observed(axis.total((held > 0) & (held > quota - TRACE_GPUS))),
            hours_over_quota=if_observed(axis.total(over > 0)),
            over_quota_gpu_hours=if_observed(axis.total(over)),
        )
