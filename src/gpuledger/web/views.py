"""The one place where a caller's scope is enforced. Routes and pages get their data from `Views` and nowhere else."""

from collections.abc import Callable, Iterable
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from gpuledger.analysis.usage.source_health import whole_second
from gpuledger.analysis.usage.team_scope import Teams
from gpuledger.api import arguments
from gpuledger.api.arguments import Conditions, Names, Where, one_of, parse_by, parse_team_filter, parse_where
from gpuledger.api.costs import make_rates_query
from gpuledger.api.departments import month_of_statement
from gpuledger.api.inference import make_inference_query
from gpuledger.api.queries.actions import ActionLogQuery, ActionsQuery
from gpuledger.api.queries.books import (
    BudgetPartsQuery,
    ExplainLineQuery,
    ExplainTeamQuery,
    MonthToDateQuery,
    StatementPartsQuery,
)
from gpuledger.api.queries.catalog import ExtentQuery, MonthsQuery, SourcesQuery
from gpuledger.api.queries.changes import ChangesQuery, WorkloadCostsQuery
from gpuledger.api.queries.departments import DepartmentTreeQuery, MembersQuery, month_and_the_one_before
from gpuledger.api.queries.planning import CapacityQuery, WastePartsQuery, WasteQuery
from gpuledger.api.queries.savings import DEFAULT_PERIOD, SavingsQuery
from gpuledger.api.queries.timelines import NodeTimelineQuery, TeamTimelineQuery
from gpuledger.api.queries.usage import (
    NO_TEAM,
    ComparisonQuery,
    QueuePartsQuery,
    QueueQuery,
    ReconciledPartQuery,
    ReconciliationQuery,
    ReportQuery,
)
from gpuledger.api.queries.workloads import ExplainWorkloadQuery, FindWorkloadQuery, JobQuery, WorkloadTimelineQuery
from gpuledger.api.served_ledger import RequestState
from gpuledger.books.changes.report import keep_teams
from gpuledger.books.department_statement import with_last_month
from gpuledger.books.department_tree import tree_of_statement
from gpuledger.books.explanation_lookup import month_of_line
from gpuledger.books.exports.views import VIEW_NAMES
from gpuledger.books.workload_costs import add_spenders, teams_on
from gpuledger.core import times
from gpuledger.core.actor import acting_as
from gpuledger.core.errors import InputError
from gpuledger.core.period import AllData, Period, parse_month
from gpuledger.core.result_cache import CachedResult
from gpuledger.core.times import Interval
from gpuledger.model.departments import Reach
from gpuledger.model.keys import CAPACITY_KEYS, COARSE_KEYS, QUEUE_KEYS, WASTE_KEYS
from gpuledger.model.results.actions import ACTION_KEYS, ActionLog, ActionRound, CaseRecord
from gpuledger.model.results.capacity import CapacityReport
from gpuledger.model.results.changes import Changes
from gpuledger.model.results.costs import BreakEvenRates
from gpuledger.model.results.departments import DepartmentTree
from gpuledger.model.results.inference import InferenceReport
from gpuledger.model.results.reassignments import ReassignResult
from gpuledger.model.results.reconciliation import Acceptance, ReconciledPart, Reconciliation
from gpuledger.model.results.savings import Savings
from gpuledger.model.results.service import DataHealth, DayCoverage, MonthStatus, MonthToDate, NotFound, Timeline
from gpuledger.model.results.statements import Closing, Credit, LogEntry, Statement
from gpuledger.model.results.usage import BudgetReport, Comparison, Explanation, Job, QueueReport, Report
from gpuledger.model.results.waste import WasteAcceptance, WasteReport
from gpuledger.web import limits, redaction
from gpuledger.web.access import Caller
from gpuledger.web.answers import Answers
from gpuledger.web.errors import Forbidden
from gpuledger.web.health import fleet_health, lag_seconds
from gpuledger.web.scope import Scope
from gpuledger.web.state import AppState

__all__ = ["Download", "Forbidden", "NotFound", "Views"]
T = TypeVar("T")
DOWNLOADS = {
    "html": ("html", "text/html; charset=utf-8"),
    "csv": ("csv", "text/csv; charset=utf-8"),
    "xlsx": ("xlsx", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"),
    "parquet": ("parquet", "application/vnd.apache.parquet"),
    "focus": ("focus.csv", "text/csv; charset=utf-8"),
    "journal": ("journal.csv", "text/csv; charset=utf-8"),
}


class Download(NamedTuple):
    name: str
    media_type: str
    content: bytes


class Views:
    """The ledger as one request's caller may see it.

    Where a method takes `team`, it gives only what that team may see. That argument is a name, never a glob.
    """

    def __init__(self, app_state: AppState, state: RequestState, caller: Caller, *, fresh: bool = False) -> None:
        """With `fresh`, no answer from before the newest ingest will do."""
        self.caller, self._app_state, self._served = caller, app_state, app_state.served
        self._answers = Answers(self._served, app_state.cache, state, caller.name, fresh)
        self._scopes = Scope(caller, self._answers)
        settings = self._served.settings
        self._zone, self.timezone, self.currency = settings.zone, settings.timezone, settings.currency
        self.this_month = times.month_name(times.local_date(self._served.now_ms(), self._zone))

    @property
    def is_stale(self) -> bool:
        """Whether any answer so far was from before the newest ingest or the newest settings."""
        return self._answers.is_stale

    def if_ready(self, ask: Callable[[], T]) -> T | None:
        """Returns a section of a page, or None if a large ledger cannot give it in good time."""
        return self._answers.if_ready(ask)

    @property
    def default_period(self) -> Period:
        """The newest month with an hour of data. The last reading of a month can reach a little into the next."""
        data, last_ms = self._answers.ask_catalog(ExtentQuery()).data, self._served.now_ms()
        if data:
            last_ms = min(max(data[1] - times.HOUR_MS, data[0]), last_ms)
        return Period(month=times.month_name(times.local_date(last_ms, self._zone)))

    @property
    def whole_period(self) -> Period:
        """The period of all that was ingested, which a command takes when it is given none."""
        days = self.last_days(None)
        return AllData(start=days.start, end=days.end)

    def last_days(self, days: int | None) -> Period:
        """Returns the last days of the ledger's data, or with None all of it."""
        start_ms, end_ms = self._answers.ask_catalog(ExtentQuery()).whole_hours
        start_ms = max(start_ms, times.hour_start_ms(end_ms - days * times.DAY_MS, self._zone)) if days else start_ms
        return Period(start=times.to_datetime(start_ms), end=times.to_datetime(end_ms))

    def interval(self, period: Period | None) -> Interval:
        return self._served.interval(self._period(period))

    def teams(self) -> list[str]:
        """Returns a tenant's teams.

        For a reader of the whole fleet, it returns those that held a GPU in the default period or in the month before
        it.
        """
        if not self.caller.sees_fleet and not self.caller.reach:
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
    ) -> Report:
        """Returns a page of a report. `with_checks` adds the reconciliation, which a page needs only once."""
        period, keys = self._period(period), parse_by(by)
        teams, conditions = self._filtered_scope(team, period, parse_where(where))
        billing = self._served.settings.billing
        chosen = None if model == billing.model and not billing.change else arguments.parse_model(model)
        order = arguments.parse_sort(sort, keys)
        query = ReportQuery(period, keys, conditions, chosen, sort=order, with_checks=with_checks)
        # Fine keys make a row for each workload, and the other billing models weigh every usage row.
        is_fine = chosen not in (None, "held") or not {*keys} <= COARSE_KEYS
        whole = self._answers.cached(query, teams, is_large=teams is None and is_fine)

        def cut(report: Report) -> Report:
            rows, omitted = take_page(report.rows, limit, offset)
            report = replace(report, rows=rows, omitted_rows=omitted)
            return report if teams is None else redaction.redact_result(report)

        return self._answers.cut(whole, (limit, offset), cut)

    def departments(
        self, period: Period | None = None, *, where: Where = (), statement: bool = False
    ) -> DepartmentTree:
        if statement:
            return tree_of_statement(self.statement(month_of_statement(period, where)))
        teams, conditions = self._filtered_scope(None, period := self._period(period), parse_where(where))
        tree = self._answers.ask(DepartmentTreeQuery(period, conditions), teams)
        return tree if teams is None else replace(tree, findings=redaction.redact_findings(tree.findings))

    def reconcile(self, period: Period | None = None, *, where: Where = (), team: str | None = None) -> Reconciliation:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where))
        result = self._answers.ask(ReconciliationQuery(period, conditions), teams)
        return result if self.caller.sees_fleet else redaction.redact_breaks(result)

    def reconciled_part(
        self, period: Period | None = None, *, where: Where = (), team: str | None = None
    ) -> ReconciledPart:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where))
        return self._answers.ask(ReconciledPartQuery(period, conditions), teams)

    def accept_breaks(self, ids: list[str], *, reason: str) -> list[Acceptance]:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.accept_breaks(ids, reason=reason)

    def withdraw_acceptance(self, acceptance_id: str, *, reason: str) -> Acceptance:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.withdraw_acceptance(acceptance_id, reason=reason)

    def compare(self, period: Period | None = None, *, where: Where = (), team: str | None = None) -> Comparison:
        teams = self._scope(team, self.interval(period))
        fleet = self._answers.ask(ComparisonQuery(self._period(period), parse_where(where)), None, is_large=True)
        return fleet if teams is None else redaction.redact_comparison(fleet, teams)

    def budget(self, month: str | None = None, *, team: str | None = None) -> BudgetReport:
        month = parse_month(month, "`month`") if month else self.this_month
        teams = self._scope(team, self._month(month))
        each = self._answers.cached(BudgetPartsQuery(month), None)
        if teams is not None and self.caller.reach:
            whole, parts = each.value(), _parts_of(each, teams)
            return redaction.redact_budgets(whole, self._scopes.keep_budgets(whole, parts, self._zone, team is None))
        if teams is None:
            fleet: BudgetReport = each.value()
            return fleet
        return self._answers.cut(each, teams, lambda fleet: redaction.redact_budgets(fleet, _parts_of(each, teams)))

    def month_to_date(self, team: str, month: str | None = None) -> MonthToDate:
        month = parse_month(month, "`month`") if month else self.this_month
        return self._answers.ask(MonthToDateQuery(month), self._scope(team, self._month(month)))

    def queue(
        self, period: Period | None = None, *, by: Names = "team", where: Where = (), team: str | None = None
    ) -> QueueReport:
        teams, conditions = self._filtered_scope(team, period := self._period(period), parse_where(where, QUEUE_KEYS))
        query = QueueQuery(period, parse_by(by, QUEUE_KEYS), conditions)
        if teams is not None and len(teams) == 1 and query.by == ("team",) and conditions == Conditions():
            each = self._answers.cached(QueuePartsQuery(period), None)
            report: QueueReport = each.value(_part_name(each, teams))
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

    def rates(self, period: Period | None, *, by: Names, where: Where, occupancy: float) -> BreakEvenRates:
        self.require_fleet("The hardware's cost")
        return self._answers.ask(make_rates_query(self._period(period), by, where, occupancy), None)

    def inference(
        self,
        period: Period | None = None,
        *,
        by: Names = "model",
        where: Where = (),
        api_price: str | None = None,
        team: str | None = None,
    ) -> InferenceReport:
        teams, query = (
            self._scope(team, self.interval(period)),
            make_inference_query(self._period(period), by, where, api_price),
        )
        report = self._answers.ask(query, teams, is_large="hour" in query.layout.keys)
        return report if teams is None else redaction.redact_result(report)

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
            return replace(report, findings=[*shown, *general], omitted_findings=omitted)

        if teams is not None and len(teams) != 1:
            result, part = self._answers.cached(query, teams, is_large=True), None
        else:
            result = self._answers.cached(WastePartsQuery(query), None, is_large=True)
            part = None if teams is None else _part_name(result, teams)

        def rank() -> object:
            return result.value(part).report(codes)

        if teams is None:
            report = self._answers.derive_in_slot(result, (teams, codes), rank, may_be_stale=True)
        else:
            report = self._answers.derive(result, (teams, codes), rank)
        return self._answers.cut(report, (limit, offset), cut)

    def accept_waste(self, ids: list[str], period: Period, *, until: str, reason: str) -> list[WasteAcceptance]:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.accept_waste(ids, self._period(period), until=until, reason=reason)

    def withdraw_waste_acceptance(self, finding_id: str, *, reason: str) -> WasteAcceptance:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.withdraw_waste_acceptance(finding_id, reason=reason)

    def months(self) -> list[MonthStatus]:
        return self._answers.ask_catalog(MonthsQuery())

    def statement(self, month: str, *, team: str | None = None, department: str | None = None) -> Statement:
        statement: Statement = self._compared_statement(month, team, department).value()
        if statement.status == "closed" or statement.team is None:
            return statement
        return add_spenders(statement, self._answers.ask(WorkloadCostsQuery(statement.month), teams_on(statement)))

    def changes(self, month: str | None = None, *, where: Where = (), team: str | None = None) -> Changes:
        month = parse_month(month, "`month`") if month else times.month_after(self.this_month, -1)
        during = month_and_the_one_before(month, self._served.settings)
        teams = self._scope(team, during)
        wanted = parse_team_filter(where)
        fleet = self._answers.ask(ChangesQuery(month), None, is_large=True)

        def chosen(names: Iterable[str]) -> list[str]:
            return [name for name in names if wanted.admits({"team": name})]

        if teams is not None:
            moved = (self._scopes.filtered_teams(team, during) or teams) - teams
            return keep_teams(fleet, chosen(teams), moved=chosen(moved))
        if not wanted.keys:
            return fleet
        return replace(keep_teams(fleet, chosen(row.team for row in fleet.rows)), findings=fleet.findings)

    def download(
        self, month: str, kind: str, *, team: str | None = None, department: str | None = None, view: str | None = None
    ) -> Download:
        suffix, media_type = DOWNLOADS[one_of(list(DOWNLOADS), kind, "`kind`") or kind]
        if one_of(VIEW_NAMES, view, "`view`") and kind not in ("csv", "parquet"):
            raise InputError(f"`view` is for csv and parquet. Leave it out for {kind}.")
        if kind == "journal":
            self.require_fleet("The journal")
        statement = self._compared_statement(month, team, department)
        file = self._answers.derive_in_slot(
            statement,
            (kind, view),
            lambda: self._served.render_statement(statement.value(), kind, view),
            may_be_stale=False,
        )
        stem = "-".join(filter(None, ("statement", parse_month(month), view)))
        return Download(f"{stem}.{suffix}", media_type, file.value())

    def explain(
        self,
        line: str | None = None,
        period: Period | None = None,
        *,
        team: str | None = None,
        workload: str | None = None,
        cluster: str | None = None,
        limit: int | None = None,
    ) -> Explanation:
        limit = limit or limits.PAGE_ROWS
        if line is not None:
            if period or workload is not None:
                raise InputError("A statement line has its own month and workloads. Give `line` without them.")
            owner = frozenset([self._team_of_line(line, team)])
            explained = self._answers.ask(ExplainLineQuery(line, limit), owner, is_large=True)
        elif workload is not None:
            query = ExplainWorkloadQuery(self._find(workload, cluster), period and self._period(period), limit)
            explained = self._answers.ask(query, self._scopes.filtered_teams(team, None))
        elif (teams := self._scope(team, self.interval(period))) is not None and len(teams) == 1:
            explained = self._answers.ask(ExplainTeamQuery(self._period(period), limit), teams)
        else:
            raise InputError("Say what to explain: a statement's `line`, a `team` or a `workload`.")
        return explained if self.caller.sees_fleet else redaction.redact_explanation(explained)

    def job(self, name: str, period: Period | None = None, *, cluster: str | None = None) -> Job:
        teams = self._scopes.filtered_teams(None, None)
        job = self._answers.ask(JobQuery(self._find(name, cluster), period and self._period(period)), teams)
        return job if teams is None else redaction.redact_job(job)

    def team_timeline(self, team: str, period: Period | None = None) -> Timeline:
        teams = self._scope(team, self.interval(period))
        return self._answers.ask(TeamTimelineQuery(self._period(period)), teams)

    def workload_timeline(self, name: str, period: Period | None = None, *, cluster: str | None = None) -> Timeline:
        query = WorkloadTimelineQuery(self._find(name, cluster), period and self._period(period))
        return self._answers.ask(query, self._scopes.filtered_teams(None, None))

    def node_timeline(self, node: str, period: Period | None = None, *, cluster: str | None = None) -> Timeline:
        teams = self._scope(None, self.interval(period))
        return self._answers.ask(NodeTimelineQuery(self._period(period), node, cluster), teams)

    def data_health(self) -> DataHealth:
        data = self._answers.ask_catalog(ExtentQuery()).data
        report = self.report(by="day", model="held")
        health = DataHealth(
            data_from=whole_second(data[0]) if data else None,
            data_until=whole_second(data[1]) if data else None,
            lag_seconds=lag_seconds(whole_second(data[1])) if data else None,
            sources=[],
            days=[DayCoverage(date.fromisoformat(r["day"]), r["held_gpu_hours"], r["coverage"]) for r in report.rows],
            coverage=report.totals["coverage"],
            findings=report.findings,
        )
        if not self.caller.sees_fleet:
            return health
        sources = self._answers.ask_catalog(SourcesQuery())
        return fleet_health(health, sources, self._app_state.run.status(), self._app_state.settings_error)

    def log(self) -> list[LogEntry]:
        self.require_fleet("The log")
        return self._served.ledger.log()

    def metrics(self) -> bytes:
        self.require_fleet("/metrics")
        run = self._app_state.run
        return run.metrics() + self._served.certification_metrics(is_leader=run.status().role != "standby")

    def close(
        self,
        month: str,
        *,
        dry_run: bool = False,
        force: str | None = None,
        accept_repricing: bool = False,
        mail: bool = False,
    ) -> Closing:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.close(
                month, dry_run=dry_run, force=force, accept_repricing=accept_repricing, mail=mail
            )

    def credit(
        self,
        team: str,
        amount: str | Decimal,
        *,
        reason: str,
        month: str | None = None,
        debit: bool = False,
        reference: str | None = None,
        where: Where = (),
    ) -> Credit:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.credit(
                team, amount, reason=reason, month=month, debit=debit, reference=reference, where=where
            )

    def reassign(self, workload: str, period: Period | None, **asked: Any) -> ReassignResult:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.reassign(workload, period, **asked)

    def undo_reassignment(self, reassignment_id: int, *, reason: str, dry_run: bool = False) -> ReassignResult:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.undo_reassignment(reassignment_id, reason=reason, dry_run=dry_run)

    def actions(self, where: Where) -> ActionRound:
        """Neither this answer nor the log is cached, since cases change while the usage stays the same."""
        return self._served.ask(ActionsQuery(parse_where(where, ACTION_KEYS)), self._scope(None))

    def action_log(self, period: Period | None, where: Where, case_id: str | None) -> ActionLog:
        return self._served.ask(ActionLogQuery(period, parse_where(where, ACTION_KEYS), case_id), self._scope(None))

    def savings(self, period: Period | None, where: Where) -> Savings:
        steps = sum(len(case.steps) for case in self.action_log(None, (), None).actions)
        query = SavingsQuery(self._period(period or DEFAULT_PERIOD), parse_where(where, ACTION_KEYS), steps=steps)
        savings = self._answers.ask(query, teams := self._scope(None), is_large=True)
        return savings if teams is None else replace(savings, findings=redaction.redact_findings(savings.findings))

    def snooze(self, case_id: str, length: str | None) -> CaseRecord:
        if self.caller.sees_fleet:
            self._require_admin()
        elif not (case_id and self.action_log(None, (), case_id).actions):
            raise NotFound("No case has that id.")
        with acting_as(self.caller.name):
            return self._served.ledger.snooze(case_id, length)

    def undo_action(self, case_id: str, reason: str) -> CaseRecord:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.undo_action(case_id, reason=reason)

    def reset_breaker(self, reason: str) -> bool:
        self._require_admin()
        with acting_as(self.caller.name):
            return self._served.ledger.reset_breaker(reason=reason)

    def require_fleet(self, what: str) -> None:
        if not self.caller.sees_fleet:
            raise Forbidden(f"{what} is about the whole fleet, and needs an admin's or finance's sign-in.")

    def _require_admin(self) -> None:
        if not self.caller.may_change:
            raise Forbidden("Only a signed-in admin can change the books. `gpuledger token create --admin` makes one.")
        if self._app_state.settings_error:
            raise InputError("The settings file has mistakes, so the books cannot be changed. Data health lists them.")

    def _scope(self, team: str | None, during: Interval | None = None) -> Teams:
        """Returns the teams of which all in an interval may be shown, or None for the whole fleet."""
        return self._scopes.whole_teams(team, during)

    def _filtered_scope(self, team: str | None, period: Period, where: Conditions) -> tuple[Teams, Conditions]:
        """Returns the teams and the conditions that together hold a query to what the caller may see."""
        return self._scopes.filtered_teams(team, self._served.interval(period)), self._scopes.limit(where)

    def _find(self, name: str, cluster: str | None) -> FindWorkloadQuery:
        return FindWorkloadQuery(name, cluster, self.caller.reach)

    def _month(self, month: str) -> Interval:
        return times.month_interval(times.first_day(month), self._zone)

    def _period(self, period: Period | None) -> Period:
        """Returns the period, or the default one, after checking its length."""
        start_ms, end_ms = self._served.interval(period := period or self.default_period)
        if (days := (end_ms - start_ms) // times.DAY_MS) > limits.PERIOD_DAYS:
            raise InputError(f"The period has {days:,} days. Give one of at most {limits.PERIOD_DAYS:,}.")
        return period

    def _statement(self, month: str, team: str | None, department: str | None = None) -> CachedResult:
        month = parse_month(month)
        # A closed month's statement never changes.
        version = "closed" if MonthStatus(month, "closed") in self.months() else None
        teams = None if self.caller.reach else self._scope(team)
        each = self._answers.cached(StatementPartsQuery(month), None, version=version, is_large=not version)
        own = each
        if teams is not None:
            own = self._answers.derive(
                each, teams, lambda: redaction.join_statements(month, _parts_of(each, teams), teams)
            )
        if reach := self.caller.reach:
            own = self._cut_statement(own, month, reach, team)
        if department is not None:
            own = self._cut_statement(own, month, Reach(frozenset([department])), team)
        return own

    def _compared_statement(self, month: str, team: str | None, department: str | None) -> CachedResult:
        """Returns a statement. A department's gets its last month from what the caller may see of that month."""
        own = self._statement(month, team, department)
        if team is not None or (department is None and not self.caller.reach):
            return own
        try:
            before = self._statement(times.month_after(parse_month(month), -1), None, department).value().teams
        except InputError:
            before = []
        totals = {one.team: one.total for one in before}
        return self._answers.derive(own, ("last month", *totals.items()), lambda: with_last_month(own.value(), totals))

    def _cut_statement(self, whole: CachedResult, month: str, reach: Reach, team: str | None) -> CachedResult:
        during = month_and_the_one_before(month, self._served.settings)
        stayed = self._answers.ask_afresh(MembersQuery(reach, during)).always
        return self._answers.derive(
            whole, (reach, stayed, team), lambda: redaction.cut_statement(whole.value(), reach, stayed, team)
        )

    def _team_of_line(self, line_id: str, team: str | None) -> str:
        """Returns the team of a statement line, if the line is on a statement that the caller may see."""
        try:
            lines = self._statement(month_of_line(line_id), team).value().lines
        except NotFound:
            lines = []
        if not (line := next((line for line in lines if line.id == line_id), None)):
            raise NotFound("No statement has that line.")
        if line.kind == "adjustment":
            # An adjustment is explained by all that the team used in the month that it corrects.
            self._scope(line.team, self._month(line.corrects))
        return str(line.team)


def take_page(rows: list[T], limit: int | None, offset: int) -> tuple[list[T], int]:
    """Returns one page of the rows, and how many rows come after it."""
    limit = limits.PAGE_ROWS if limit is None else limit
    if offset < 0 or not 1 <= limit <= limits.PAGE_ROWS:
        raise InputError(f"`limit` is from 1 to {limits.PAGE_ROWS:,}, and `offset` from 0.")
    return rows[offset : offset + limit], max(len(rows) - offset - limit, 0)


def _part_name(each: CachedResult, teams: frozenset[str]) -> str:
    """Returns the name of the part that holds the answer for the one team in `teams`."""
    return min(teams) if min(teams) in each.parts else NO_TEAM


def _parts_of(each: CachedResult, teams: frozenset[str]) -> list[Any]:
    return [each.value(team) for team in sorted(teams) if team in each.parts]
