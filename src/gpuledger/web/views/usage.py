"""The views of what was held, waited for, served and wasted."""

from functools import partial

from msgspec.structs import replace

from gpuledger.analysis.usage.source_health import whole_second
from gpuledger.api import arguments
from gpuledger.api.arguments import Conditions, Names, Where, parse_by, parse_where
from gpuledger.api.inference import make_inference_query
from gpuledger.api.queries.catalog import ClusterHealthQuery, ExtentQuery, SourcesQuery
from gpuledger.api.queries.departments import month_and_the_one_before
from gpuledger.api.queries.planning import CapacityQuery, WastePartsQuery, WasteQuery
from gpuledger.api.queries.search import SearchQuery
from gpuledger.api.queries.timelines import NodeTimelineQuery, TeamTimelineQuery
from gpuledger.api.queries.usage import (
    QueuePartsQuery,
    QueueQuery,
    ReconciledPartQuery,
    ReconciliationQuery,
    ReportQuery,
)
from gpuledger.api.queries.workloads import JobQuery, WorkloadTimelineQuery
from gpuledger.books.changes.report import name_moved_teams
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period
from gpuledger.model.keys import CAPACITY_KEYS, COARSE_KEYS, QUEUE_KEYS, WASTE_KEYS
from gpuledger.model.results.capacity import CapacityReport
from gpuledger.model.results.inference import InferenceReport
from gpuledger.model.results.reconciliation import ReconciledPart, Reconciliation
from gpuledger.model.results.search import SearchResult
from gpuledger.model.results.service import ClusterHealth, DataHealth, Timeline
from gpuledger.model.results.usage import Job, QueueReport, Report
from gpuledger.model.results.waste import WasteReport
from gpuledger.web import limits, redaction
from gpuledger.web.health import coverage_by_day, fleet_health, lag_seconds
from gpuledger.web.views.base import ALL_ROWS, ViewsBase, part_name, take_page

_FIRST_FINDINGS = 300


class UsageViews(ViewsBase):
    def teams(self) -> list[str]:
        """Returns a tenant's teams.

        For a reader of the whole fleet, it returns those that held a GPU in the default period or in the month before
        it.
        """
        if not self.caller.sees_fleet and not self.caller.departments:
            return list(self.caller.teams)
        newest = self.default_period.month or self.this_month
        if self.caller.reach:
            return sorted(self._scopes.members(month_and_the_one_before(newest, self._served.settings)).ever)
        months = [one.month for one in self.months() if one.month in (newest, times.month_after(newest, -1))]
        reports = (self.report(Period(month=month), model="held", with_checks=False) for month in months)
        return sorted({row["team"] for report in reports for row in report.rows})

    def report(
        self,
        period: Period | None = None,
        *,
        by: Names = "team",
        where: Where = (),
        model: str | None = None,
        sort: Names = (),
        limit: int | None = None,
        offset: int = 0,
        team: str | None = None,
        with_checks: bool = True,
        lists_unheld: bool = False,
    ) -> Report:
        """Returns a page of a report. `with_checks` adds the reconciliation, which a page needs only once.

        With `lists_unheld`, a report by hardware alone also lists what nobody held.
        """
        period, keys = self._period(period), parse_by(by)
        teams, conditions = self._filtered_scope(team, period, parse_where(where))
        billing = self._served.settings.billing
        chosen = None if model == billing.model and not billing.change else arguments.parse_model(model)
        order = arguments.parse_sort(sort, keys)
        query = ReportQuery(
            period, keys, conditions, chosen, sort=order, with_checks=with_checks, lists_unheld=lists_unheld
        )
        # Fine keys make a row for each workload, and the other billing models weigh every usage row.
        is_fine = chosen not in (None, "held") or not {*keys} <= COARSE_KEYS
        whole = self._answers.cached(query, teams, is_large=teams is None and is_fine)

        def cut(report: Report) -> Report:
            rows, omitted = take_page(report.rows, limit, offset)
            report = replace(report, rows=rows, omitted_rows=omitted)
            return report if teams is None else redaction.redact_result(report)

        return cut(whole.value()) if limit == ALL_ROWS else self._answers.cut(whole, (limit, offset), cut)

    def reconcile(self, period: Period | None = None, *, where: Where = (), team: str | None = None) -> Reconciliation:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where))
        result = self._answers.ask(ReconciliationQuery(period, conditions), teams)
        return result if self.caller.sees_fleet else redaction.redact_breaks(result)

    def reconciled_part(
        self, period: Period | None = None, *, where: Where = (), team: str | None = None
    ) -> ReconciledPart:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where))
        return self._answers.ask(ReconciledPartQuery(period, conditions), teams)

    def queue(
        self, period: Period | None = None, *, by: Names = "team", where: Where = (), team: str | None = None
    ) -> QueueReport:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where, QUEUE_KEYS))
        query = QueueQuery(period, parse_by(by, QUEUE_KEYS), conditions)
        if teams is not None and len(teams) == 1 and query.by == ("team",) and conditions == Conditions():
            each = self._answers.cached(QueuePartsQuery(period), None)
            report: QueueReport = each.value(part_name(each, teams))
        else:
            # A team that only waited has no usage to be found by, so a department's waits go by the reach alone.
            report = self._answers.ask(query, None if conditions.reach and team is None else teams)
        return report if teams is None else redaction.redact_result(report)

    def capacity(
        self,
        period: Period | None = None,
        *,
        by: Names = CAPACITY_KEYS,
        where: Where = (),
        headroom: float | None = None,
    ) -> CapacityReport:
        self.require_fleet("Capacity")
        period, conditions = self._period(period), parse_where(where)
        keys = arguments.parse_planning_keys(by, conditions)
        query = CapacityQuery(period, keys, conditions, arguments.check_headroom(headroom))
        return self._answers.ask(query, None, is_large=True)

    def inference(
        self,
        period: Period | None = None,
        *,
        by: Names = "model",
        where: Where = (),
        api_price: str | None = None,
        team: str | None = None,
    ) -> InferenceReport:
        teams, moved = self._scopes.whole_and_moved_teams(team, self.interval(period))
        query = make_inference_query(self._period(period), by, where, api_price)
        report = self._answers.ask(query, teams, is_large="hour" in query.layout.keys)
        if teams is None:
            return report
        findings = redaction.redact_findings(report.findings) if teams or not moved else []
        return replace(report, findings=[*name_moved_teams(moved, "this period"), *findings])

    def waste(
        self,
        period: Period | None = None,
        *,
        where: Where = (),
        checks: Names = (),
        limit: int | None = None,
        offset: int = 0,
        team: str | None = None,
    ) -> WasteReport:
        period, codes = self._period(period), arguments.parse_checks(checks)
        teams, conditions = self._filtered_scope(team, period, parse_where(where, WASTE_KEYS))
        query = WasteQuery(period, conditions)

        def cut(report: WasteReport) -> WasteReport:
            report = report if teams is None else redaction.redact_waste(report, teams)
            found = {check["code"] for check in report.checks}
            shown, omitted = take_page([one for one in report.findings if one.code in found], limit, offset)
            general = (one for one in report.findings if one.code not in found)
            return replace(report, findings=[*shown, *general], omitted_findings=omitted + report.omitted_findings)

        if teams is not None and len(teams) != 1:
            result, part = self._answers.cached(query, teams, is_large=True), None
        else:
            result = self._answers.cached(WastePartsQuery(query), None, is_large=True)
            part = None if teams is None else part_name(result, teams)

        # Few readers go past the first pages of the fleet's findings, and all of them are slow to store and to load.
        most = _FIRST_FINDINGS if teams is None and limit and offset + limit <= _FIRST_FINDINGS else None

        def rank() -> object:
            return result.value(part).report(codes, most)

        if teams is None:
            report = self._answers.derive_in_slot(result, (teams, codes, most), rank, may_be_stale=True)
        else:
            report = self._answers.derive(result, (teams, codes), rank)
        return self._answers.cut(report, (limit, offset), cut)

    def job(self, name: str, period: Period | None = None, *, cluster: str | None = None) -> Job:
        query = JobQuery(self._find(name, cluster), period and self._period(period))
        job = self._answers.ask(query, self._scopes.workload_teams())
        return job if self.caller.sees_fleet else redaction.redact_job(job)

    def team_timeline(self, team: str, period: Period | None = None, *, where: Where = ()) -> Timeline:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where))
        return self._answers.ask(TeamTimelineQuery(period, conditions), teams)

    def workload_timeline(self, name: str, period: Period | None = None, *, cluster: str | None = None) -> Timeline:
        query = WorkloadTimelineQuery(self._find(name, cluster), period and self._period(period))
        return self._answers.ask(query, self._scopes.workload_teams())

    def node_timeline(
        self, node: str, period: Period | None = None, *, cluster: str | None = None, all_cards: bool = False
    ) -> Timeline:
        teams, conditions = self._filtered_scope(None, period := self._period(period), Conditions())
        return self._answers.ask(NodeTimelineQuery(period, node, cluster, conditions, all_cards), teams)

    def search(
        self, text: str, period: Period | None = None, *, where: Where = (), team: str | None = None
    ) -> SearchResult:
        if not 1 <= len(text := text.strip()) <= limits.SEARCH_CHARACTERS:
            raise InputError(f"Give a name, or a part of one, of at most {limits.SEARCH_CHARACTERS} characters.")
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where))
        return self._answers.ask(SearchQuery(period, text, conditions), teams)

    def data_health(self, period: Period | None = None, *, where: Where = (), team: str | None = None) -> DataHealth:
        data, period = self._answers.ask_catalog(ExtentQuery()).data, self._period(period)
        report = self.report(period, by="day", model="held", where=where, team=team)
        clusters = self._cluster_health(period, where, team)
        hours = sum(one.period_hours for one in clusters)
        lacking = sum(one.missing_hours + one.partial_hours for one in clusters)
        health = DataHealth(
            start=report.start,
            end=report.end,
            clusters=clusters,
            complete_ratio=round(max(1 - lacking / hours, 0), 6) if hours else None,
            data_from=whole_second(data[0]) if data else None,
            data_until=whole_second(data[1]) if data else None,
            lag_seconds=lag_seconds(whole_second(data[1])) if data else None,
            sources=[],
            days=coverage_by_day(report),
            coverage=report.totals["coverage"],
            findings=report.findings,
        )
        if not self.caller.sees_fleet:
            return health
        sources = self._answers.ask_catalog(SourcesQuery())
        return fleet_health(health, sources, self._app_state.run.status(), self._app_state.settings_error)

    def _cluster_health(self, period: Period, where: Where, team: str | None) -> list[ClusterHealth]:
        """Returns the clusters in the scope.

        Those of a team are the ones that it used in the period or the month before, since in one that has stopped it
        may seem to have used nothing.
        """
        by_cluster = partial(self.report, by="cluster", model="held", where=where, team=team, with_checks=False)
        coverage = {row["cluster"]: row["coverage"] for row in by_cluster(period).rows}
        clusters = self._answers.ask(ClusterHealthQuery(period), None)
        wanted = parse_where(where).to_filter()
        if self.caller.sees_fleet and team is None and {*wanted.keys} <= {"cluster"}:
            clusters = [one for one in clusters if wanted.admits({"cluster": one.cluster})]
        else:
            first = self.month_at(self.interval(period)[0])
            months = times.month_after(first, -1), first
            near = (by_cluster(Period(month=one.month)).rows for one in self.months() if one.month in months)
            used = {*coverage, *(row["cluster"] for rows in near for row in rows)}
            clusters = [one for one in clusters if one.cluster in used]
        return [
            replace(one, coverage=coverage.get(one.cluster), lag_seconds=lag_seconds(one.data_until))
            for one in clusters
        ]

    def metrics(self) -> bytes:
        self.require_fleet("/metrics")
        run = self._app_state.run
        return run.metrics() + self._served.certification_metrics(is_leader=run.status().role != "standby")
