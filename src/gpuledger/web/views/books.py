"""The views of statements, budgets and explanations."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.api.arguments import Names, Where, one_of, parse_team_filter, parse_where
from gpuledger.api.costs import make_rates_query
from gpuledger.api.departments import month_of_statement
from gpuledger.api.queries.books import (
    BudgetPartsQuery,
    ExplainLineQuery,
    ExplainTeamQuery,
    MonthToDateQuery,
    StatementPartsQuery,
)
from gpuledger.api.queries.changes import ChangesQuery, WorkloadCostsQuery
from gpuledger.api.queries.departments import DepartmentTreeQuery, MembersQuery, month_and_the_one_before
from gpuledger.api.queries.usage import (
    ComparisonQuery,
)
from gpuledger.api.queries.workloads import ExplainWorkloadQuery
from gpuledger.books.changes.report import keep_teams
from gpuledger.books.departments.statement import with_last_month
from gpuledger.books.departments.tree import tree_of_statement
from gpuledger.books.explain.lookup import month_of_line
from gpuledger.books.exports.views import VIEW_NAMES
from gpuledger.books.workload_costs import add_spenders, teams_on
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period, parse_month
from gpuledger.core.result_cache import CachedResult
from gpuledger.model.departments import Reach
from gpuledger.model.results.changes import Changes
from gpuledger.model.results.costs import BreakEvenRates
from gpuledger.model.results.departments import DepartmentTree
from gpuledger.model.results.service import MonthStatus, MonthToDate, NotFound
from gpuledger.model.results.statements import LogEntry, Statement
from gpuledger.model.results.usage import BudgetReport, Comparison, Explanation
from gpuledger.web import limits, redaction
from gpuledger.web.tables.files import CSV, XLSX, name_file
from gpuledger.web.views.base import ViewsBase, parts_of

DOWNLOADS = {
    "html": ("html", "text/html; charset=utf-8"),
    "csv": ("csv", CSV),
    "xlsx": ("xlsx", XLSX),
    "parquet": ("parquet", "application/vnd.apache.parquet"),
    "focus": ("focus.csv", CSV),
    "journal": ("journal.csv", CSV),
}


class Download(NamedTuple):
    name: str
    media_type: str
    content: bytes


class BookViews(ViewsBase):
    def statement(self, month: str, *, team: str | None = None, department: str | None = None) -> Statement:
        statement: Statement = self._compared_statement(month, team, department).value()
        if statement.status == "closed" or statement.team is None:
            return statement
        return add_spenders(statement, self._answers.ask(WorkloadCostsQuery(statement.month), teams_on(statement)))

    def changes(self, month: str | None = None, *, where: Where = (), team: str | None = None) -> Changes:
        month = parse_month(month, "`month`") if month else times.month_after(self.this_month, -1)
        during = month_and_the_one_before(month, self._served.settings)
        teams, moved = self._scopes.whole_and_moved_teams(team, during)
        wanted = parse_team_filter(where)
        fleet = self._answers.ask(ChangesQuery(month), None, is_large=True)

        def chosen(names: Iterable[str]) -> list[str]:
            return [name for name in names if wanted.admits({"team": name})]

        if teams is not None:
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
        parts = "statement", self.name_teams(team or department), parse_month(month), view
        return Download(name_file(parts, suffix), media_type, file.value())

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
            explained = self._explain_line(line, team, limit)
        elif workload is not None:
            query = ExplainWorkloadQuery(self._find(workload, cluster), period and self._period(period), limit)
            explained = self._answers.ask(query, self._scopes.filtered_teams(team, None))
        elif (teams := self._scope(team, self.interval(period))) is not None and len(teams) == 1:
            explained = self._answers.ask(ExplainTeamQuery(self._period(period), limit), teams)
        else:
            raise InputError("Say what to explain: a statement's `line`, a `team` or a `workload`.")
        return explained if self.caller.sees_fleet else redaction.redact_explanation(explained)

    def departments(
        self, period: Period | None = None, *, where: Where = (), statement: bool = False
    ) -> DepartmentTree:
        if statement:
            return tree_of_statement(self.statement(month_of_statement(period, where)))
        teams, conditions = self._filtered_scope(None, period := self._period(period), parse_where(where))
        tree = self._answers.ask(DepartmentTreeQuery(period, conditions), teams)
        return tree if teams is None else replace(tree, findings=redaction.redact_findings(tree.findings))

    def budget(self, month: str | None = None, *, team: str | None = None) -> BudgetReport:
        month = parse_month(month, "`month`") if month else self.this_month
        teams = self._scope(team, self._month(month))
        each = self._answers.cached(BudgetPartsQuery(month), None)
        if teams is not None and self.caller.reach:
            whole, parts = each.value(), parts_of(each, teams)
            return redaction.redact_budgets(whole, self._scopes.keep_budgets(whole, parts, self._zone, team is None))
        if teams is None:
            fleet: BudgetReport = each.value()
            return fleet
        return self._answers.cut(each, teams, lambda fleet: redaction.redact_budgets(fleet, parts_of(each, teams)))

    def month_to_date(self, team: str, month: str | None = None) -> MonthToDate:
        month = parse_month(month, "`month`") if month else self.this_month
        return self._answers.ask(MonthToDateQuery(month), self._scope(team, self._month(month)))

    def compare(self, period: Period | None = None, *, where: Where = (), team: str | None = None) -> Comparison:
        teams = self._scope(team, self.interval(period))
        fleet = self._answers.ask(ComparisonQuery(self._period(period), parse_where(where)), None, is_large=True)
        return fleet if teams is None else redaction.redact_comparison(fleet, teams)

    def rates(self, period: Period | None, *, by: Names, where: Where, occupancy: float) -> BreakEvenRates:
        self.require_fleet("The hardware's cost")
        return self._answers.ask(make_rates_query(self._period(period), by, where, occupancy), None)

    def log(self) -> list[LogEntry]:
        self.require_fleet("The log")
        return self._served.ledger.log()

    def _statement(self, month: str, team: str | None, department: str | None = None) -> CachedResult:
        month = parse_month(month)
        # A closed month's statement never changes.
        version = "closed" if MonthStatus(month, "closed") in self.months() else None
        teams = None if self.caller.reach else self._scope(team)
        each = self._answers.cached(StatementPartsQuery(month), None, version=version, is_large=not version)
        own = each
        if teams is not None:
            own = self._answers.derive(
                each, teams, lambda: redaction.join_statements(month, parts_of(each, teams), teams)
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

    def _explain_line(self, line_id: str, team: str | None, limit: int) -> Explanation:
        """Explains a line, if it is on a statement that the caller may see."""
        try:
            lines = self._statement(month_of_line(line_id), team).value().lines
        except NotFound:
            lines = []
        if not (line := next((line for line in lines if line.id == line_id), None)):
            raise NotFound("No statement has that line.")
        owner = frozenset([line.team])
        explained = self._answers.ask(ExplainLineQuery(line_id, limit), owner, is_large=True)
        # An adjustment or a refund is explained by what the team used in a month, in whichever department it then was.
        is_of_whole_team = line.kind == "adjustment" or (line.kind == "credit" and explained.holdings)
        during = times.to_ms(explained.start), times.to_ms(explained.end)
        if is_of_whole_team and self._scopes.moved_teams(line.team, during):
            return self._answers.ask(ExplainLineQuery(line_id, limit, is_of_moved_team=True), owner, is_large=True)
        return explained
