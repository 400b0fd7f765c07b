"""Queries about the books: statements, budgets, and how a line or a team's cost comes about."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuledger.api.arguments import Conditions
from gpuledger.api.queries.context import PeriodQuery, Query, QueryContext
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.books.budgets.periods import BudgetPeriods
from gpuledger.books.budgets.report import Budgets
from gpuledger.books.close import time_billed
from gpuledger.books.explain import lookup as explanation_lookup
from gpuledger.books.explain.explanation import build_explanation
from gpuledger.books.month_to_date import month_to_date
from gpuledger.books.statement import statement_of
from gpuledger.core.period import Period
from gpuledger.core.result_cache import Parts
from gpuledger.core.times import Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.service import MonthToDate, NotFound
from gpuledger.model.results.statements import Statement, split_by_team
from gpuledger.model.results.usage import BudgetReport, Explanation


@dataclass(frozen=True)
class StatementQuery(Query[Statement]):
    """A month's statement."""

    month: str

    def usage_needed(self, context: QueryContext) -> Sequence[Interval] | None:
        with context.snapshots.open_as_stored() as snapshot:
            closed = snapshot.records.closed()
        # A closed month's statement is stored, and needs no usage.
        return None if self.month in closed else [time_billed(self.month, closed, context.settings.zone)]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Statement:
        return statement_of(context.fleet_biller(snapshot, context.pricing()), self.month)


@dataclass(frozen=True)
class StatementPartsQuery(Query[Parts]):
    """The fleet's `Statement` under None, and each team's under its name."""

    month: str

    def usage_needed(self, context: QueryContext) -> Sequence[Interval] | None:
        return StatementQuery(self.month).usage_needed(context)

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Parts:
        fleet = StatementQuery(self.month).answer(snapshot, context)
        return Parts({None: fleet, **split_by_team(fleet)})


@dataclass(frozen=True)
class BudgetQuery(Query[BudgetReport]):
    """The budgets that are in force in a month: all of them, or one team's."""

    month: str
    team: str | None = None

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        in_force = BudgetPeriods(context.settings).in_force(self.month)
        return sorted({period.interval(context.settings) for _, periods in in_force for period in periods})

    def answer(self, snapshot: Snapshot, context: QueryContext) -> BudgetReport:
        return Budgets(Biller(snapshot, context.pricing()), self.month).report(self.team)


@dataclass(frozen=True)
class BudgetPartsQuery(Query[Parts]):
    """The fleet's `BudgetReport` under None, and under its name that of each team that has a budget."""

    month: str

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return BudgetQuery(self.month).usage_needed(context)

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Parts:
        budgets = Budgets(Biller(snapshot, context.pricing()), self.month)
        fleet = budgets.report()
        teams = {row["team"] for row in fleet.rows if row["team"]}
        return Parts({None: fleet, **{team: budgets.report(team) for team in teams}})


@dataclass(frozen=True)
class MonthToDateQuery(Query[MonthToDate]):
    """The month so far of the one team in the caller's scope, with a forecast."""

    honours_teams = True
    month: str

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        return [context.interval(Period(month=self.month))]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> MonthToDate:
        biller = context.scoped_biller(snapshot, context.pricing())
        return month_to_date(biller, context.only_team, context.scoped_filter(Conditions()), self.month)


@dataclass(frozen=True)
class ExplainLineQuery(Query[Explanation]):
    """How a statement line comes about. With a team in the caller's scope, the line must be that team's."""

    honours_teams = True
    line_id: str
    limit: int | None = None
    is_of_moved_team: bool = False
    """The usage behind the line may be another department's, and is left out."""

    def usage_needed(self, context: QueryContext) -> Sequence[Interval]:
        month = explanation_lookup.month_of_line(self.line_id)
        with context.snapshots.open_as_stored() as snapshot:
            return [time_billed(month, snapshot.records.closed(), context.settings.zone)]

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Explanation:
        team = None if context.teams is None else context.only_team
        # A closed month is priced under its own settings, so nothing here is shared with other queries.
        biller, subject = explanation_lookup.of_line(Biller(snapshot, context.pricing()), self.line_id, team)
        if self.is_of_moved_team:
            subject = explanation_lookup.without_usage(subject)
        if team is not None:
            biller = Biller(snapshot, biller.pricing, teams=context.teams)
        return build_explanation(biller, subject, self.limit)


@dataclass(frozen=True)
class ExplainTeamQuery(PeriodQuery[Explanation]):
    """How the cost of the one team in the caller's scope comes about."""

    honours_teams = True
    limit: int | None = None

    def answer(self, snapshot: Snapshot, context: QueryContext) -> Explanation:
        during, team = context.interval(self.period), context.only_team
        biller = context.scoped_biller(snapshot, context.pricing())
        # A command's own error suggests other teams' names, which the service must not.
        holds_gpus = not context.service or any(line.team == team for line in biller.charges(during, ["team"]).held)
        if not holds_gpus and not explanation_lookup.describe_token_lines(biller, team, during):
            raise NotFound(f"{team!r} held no GPU in this period.")
        return build_explanation(biller, explanation_lookup.of_team(biller, team, during), self.limit)
