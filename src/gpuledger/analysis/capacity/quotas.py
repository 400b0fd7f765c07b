"""Sets what each team held at each instant against its quota."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from gpuledger.analysis.capacity.groups import GpuGroup, GpuGroups
from gpuledger.analysis.capacity.holdings import PartialHoldings, hourly_means_of
from gpuledger.analysis.capacity.scan import PlanningQueries
from gpuledger.analysis.capacity.step_functions import TRACE_GPUS, GpuIntervals, TimeAxis, rounded
from gpuledger.analysis.waits.queue import team_keys
from gpuledger.analysis.waste.minute_runs import split_by
from gpuledger.billing.pricing.lookup.alike_workloads import pick_alike
from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
from gpuledger.billing.rules.rules import Rules, classify_values, model_matches
from gpuledger.core import times
from gpuledger.ledger.query.frames import Frame
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.model.readings import Ints
from gpuledger.model.results.capacity import QuotaUse
from gpuledger.model.settings.sections.capacity import Quota
from gpuledger.model.usage import Status


class Quotas:
    def __init__(self, groups: GpuGroups, lookup: KeyLookup) -> None:
        self._groups, settings = groups, groups.settings
        self._rules, self._keys = Rules(settings), team_keys(settings)
        self._lookup = lookup
        self._days = [times.local_date(edge_ms, settings.zone) for edge_ms in groups.hours.edges_ms[:-1].tolist()]
        self._teams = sorted({quota.team for quota in settings.quota})
        self._held: dict[str, list[tuple[GpuGroup, GpuIntervals]]] = {}
        by_rules = sorted(self._lookup.columns(self._keys) - {"cluster_id"}) if settings.quota else []
        columns = ["namespace", "account", "table_team", *by_rules, *(["scheduler"] if "uid" in by_rules else [])]
        dates = (times.midnight_ms(day, settings.zone) for day in self._rules.dates)
        changes_ms = sorted({*dates, *self._lookup.changes_ms(self._keys)}) if settings.quota else []
        edges_ms = groups.hours.edges_ms
        self._starts_ms = edges_ms[np.flatnonzero(np.diff(np.searchsorted(changes_ms, edges_ms, "right"), prepend=-1))]
        """The period's first hour, and each hour from which the same usage may go to another team."""
        self.columns = list(dict.fromkeys(columns)) if settings.quota else []
        """The usage columns that decide the team. There are none if no team has a quota."""

    def add(self, queries: PlanningQueries, partial: PartialHoldings) -> None:
        if not self.columns:
            return
        table, keys = queries.held_hours(self.columns), ("cluster_id", "gpu_model", "hour_ms", *self.columns)
        teams = self._find_teams(Frame.concat([table.only(keys), partial.table.only(keys)]))
        for team, group, rows in self._by_team(table, teams[: len(table)]):
            self._held.setdefault(team, []).append((group, hourly_means_of(self._groups.hours, table, rows)))
        for team, group, rows in self._by_team(partial.table, teams[len(table) :]):
            self._held.setdefault(team, []).append((group, partial.corrections(rows)))

    def uses(self) -> list[QuotaUse]:
        series: dict[tuple[str, str | None, str | None], list[Quota]] = {}
        for quota in self._groups.settings.quota:
            series.setdefault((quota.team, quota.cluster, quota.gpu_model), []).append(quota)
        uses = filter(None, map(self._use, series.values()))
        return sorted(uses, key=lambda use: (-(use.use_ratio or 0), use.team))

    def _by_team(self, table: Frame, team: Ints) -> Iterator[tuple[str, GpuGroup, Ints]]:
        """Yields the rows of each team that has a quota, in each GPU group."""
        for group, rows in self._groups.rows_of(table):
            for own in split_by(rows[team[rows] >= 0], team):
                yield self._teams[team[own[0]]], group, own

    def _find_teams(self, table: Frame) -> Ints:
        """Returns the position of each row's team among those that have a quota, or -1."""
        keys = ["cluster_id", "gpu_model", *self.columns, BUCKET]
        bucket_ms = self._starts_ms[np.searchsorted(self._starts_ms, table["hour_ms"], "right") - 1]
        holders, holder = table.only(keys[:-1], **{BUCKET: bucket_ms}).aggregate(keys, {})
        cases, case = self._with_alike_workloads(holders).aggregate(keys, {})
        numbers = {team: number for number, team in enumerate(self._teams)}
        listed = (dict(zip(keys, values, strict=True)) for values in zip(*map(cases.to_list, keys), strict=True))
        return np.array([numbers.get(self._team_of(one), -1) for one in listed], np.int64)[case][holder]

    def _with_alike_workloads(self, holders: Frame) -> Frame:
        """Gives one name to the workloads that no team rule tells apart, so that the rules are asked only once."""
        keys = {key for key in self._keys if "workload" in self._lookup.columns([key])}
        if not keys or keys & {"workload", "uid"} or not len(holders):
            return holders
        classes = {key: classify_values(self._groups.settings, key) for key in keys}
        columns = {name: holders.text(name).to_arrow() for name in self.columns}
        columns |= {name: holders[name] for name in ("cluster_id", BUCKET)}
        columns["status"] = pa.repeat(Status.HELD.value, len(holders))
        alike = pick_alike(self._lookup, classes, (), {}, pa.table(columns))
        return holders.only(holders.names, **{name: holders.text(name)[alike] for name in ("workload", "uid")})

    def _team_of(self, holder: dict[str, Any]) -> str:
        group = holder | {"status": Status.HELD, "cluster": self._groups.cluster_names[holder["cluster_id"]]}
        day = times.local_date(holder[BUCKET], self._groups.settings.zone)
        return self._rules.team(day, lambda key: self._lookup.getter(key)(group))[0]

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
