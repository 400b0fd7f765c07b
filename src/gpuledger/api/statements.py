"""The calls of `Ledger` for statements, closing, credits, budgets and explanations."""

from decimal import Decimal
from pathlib import Path

from msgspec.structs import replace

from gpuledger.api.arguments import Price, Where, check_limit, parse_rate, parse_team_filter, parse_where
from gpuledger.api.mailing import Mailings
from gpuledger.api.queries.catalog import MonthsQuery
from gpuledger.api.queries.usage import ComparisonQuery
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.core import times
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.period import Period, parse_month
from gpuledger.ledger.settings_history import own_file
from gpuledger.model.departments import Reach
from gpuledger.model.results.changes import Changes
from gpuledger.model.results.statements import Closing, Credit, LogEntry, Statement
from gpuledger.model.results.usage import BudgetReport, Comparison, Explanation
from gpuledger.model.results.workload_costs import WorkloadCosts
from gpuledger.setup.apply import unapplied_own_file


class Books(Mailings):
    def months(self) -> list[str]:
        """Returns the months that have usage, a credit or a closed statement."""
        return [status.month for status in self._ask(MonthsQuery())]

    def statement(self, month: str, *, team: str | None = None, department: str | None = None) -> Statement:
        """Returns a month's statement.

        That of a closed month never changes, and that of an open month is what closing it now would give.
        """
        from gpuledger.api.queries.books import StatementQuery
        from gpuledger.api.queries.departments import MembersQuery, month_and_the_one_before
        from gpuledger.books.departments.statement import department_part, with_last_month
        from gpuledger.books.statement import team_part
        from gpuledger.books.workload_costs import add_spenders

        whole = self._ask(StatementQuery(parse_month(month)))
        if department is not None:
            during = month_and_the_one_before(whole.month, self._settings)
            members = self._ask(MembersQuery(Reach(frozenset([department])), during))
            whole = department_part(whole, department, members.always)
            if team is None:
                whole = with_last_month(whole, self._totals_in(department, times.month_after(whole.month, -1)))
        if team is None:
            return whole
        part = team_part(whole, team)
        return add_spenders(part, self.workload_costs(month, team=team)) if part.status == "open" else part

    def workload_costs(self, month: str, *, team: str | None = None) -> WorkloadCosts:
        """Returns every workload of a month's statement, with its user, its name and its cost."""
        from gpuledger.api.queries.changes import WorkloadCostsQuery

        return self._ask(WorkloadCostsQuery(parse_month(month)), team)

    def changes(self, month: str | None = None, *, team: str | None = None, where: Where = ()) -> Changes:
        """Returns why each team's statement differs from the one before. The default is the last month to end."""
        from gpuledger.api.queries.changes import ChangesQuery
        from gpuledger.books.changes.report import keep_teams

        this_month = times.month_name(times.local_date(self._clock.now_ms(), self._settings.zone))
        teams = parse_team_filter(where)
        changes = self._ask(
            ChangesQuery(times.month_after(this_month, -1) if month is None else parse_month(month, "--month"))
        )
        known = [row.team for row in changes.rows]
        if team is not None and team not in known:
            raise InputError(
                f"Neither {changes.previous_month} nor {changes.month} has a line for {team!r}."
                + did_you_mean(team, known)
            )
        chosen = (one for one in known if team in (None, one) and teams.admits({"team": one}))
        return replace(keep_teams(changes, chosen), findings=changes.findings)

    def close(
        self,
        month: str,
        *,
        dry_run: bool = False,
        force: str | None = None,
        accept_repricing: bool = False,
        mail: bool = False,
    ) -> Closing:
        """Freezes a month, unless one of the close checks fails. `force` is the reason for closing all the same.

        With `mail`, each team is then mailed its statement, unless it has been. That holds for a closed month too.
        """
        from gpuledger.api.queries.books import StatementQuery
        from gpuledger.books import close as closing
        from gpuledger.pipeline.derive.remeter import refresh_in

        if mail:
            # A close cannot be undone, so what is missing for the mail is said before it.
            self._mail_server()
        month, pricing = parse_month(month), self._pricing()
        force = None if force is None else closing.check_reason(force)
        self._require_ledger()
        with self._store.read() as snapshot:
            objections = list(unapplied_own_file(snapshot, pricing.settings))
            origin = self._given.full_path if self._given else own_file(snapshot)
        self._progress(f"Closing {month}", 0)
        # With an objection, applying this call's file would overrule the edits that the objection is about.
        if dry_run or (objections and force is None):
            with self._query_context().open_snapshot(StatementQuery(month)) as snapshot:
                result = closing.close(snapshot, pricing, month, force, accept_repricing, objections)
        else:
            with self._writing() as transaction:
                if not self._given:
                    # Other settings may have been applied while this call waited for the write lock.
                    pricing = Pricing(transaction.records.current_settings(), None, None, pricing.now_ms)
                if month not in (closed := transaction.records.closed()):
                    billed = closing.time_billed(month, closed, pricing.settings.zone)
                    refresh_in(transaction, billed, pricing.settings, self._progress)
                result = closing.close(transaction, pricing, month, force, accept_repricing, objections)
        if result.outcome != "already_closed":
            result = replace(result, settings=self._describe_settings(origin))
        if mail and not dry_run and result.outcome != "refused":
            result = replace(result, mailing=self.mail_statements(month))
        return result

    def credit(
        self,
        team: str,
        amount: Price,
        *,
        reason: str,
        month: str | None = None,
        debit: bool = False,
        reference: str | None = None,
        where: Where = (),
    ) -> Credit:
        """Lowers a team's bill, or with `debit` raises it.

        A repeat with the same `reference` adds nothing, and one with no reference is refused. `where` names the usage
        that the credit refunds, whose budgets and cost centres then get it.
        """
        from gpuledger.books import close as closing
        from gpuledger.books.corrections.credits import add_credit, line_amount

        pricing, reason = self._pricing(), closing.check_reason(reason)
        signed = line_amount(amount, debit, pricing.settings.currency)
        month = None if month is None else parse_month(month, "--month")
        conditions = parse_where(where)
        if conditions.unwanted:
            raise InputError("A credit names the usage that it is for, so its conditions cannot have !=.")
        with self._writing() as transaction:
            usage = dict(conditions.wanted)
            return add_credit(transaction, pricing, team, signed, reason, month, reference or None, usage)

    def budget(self, month: str | None = None, *, team: str | None = None) -> BudgetReport:
        """Returns the budgets in force in a month, by default this one, as they stand at its end or now."""
        from gpuledger.api.queries.books import BudgetQuery

        this_month = times.month_name(times.local_date(self._clock.now_ms(), self._settings.zone))
        return self._ask(BudgetQuery(parse_month(month, "--month") if month else this_month, team))

    def compare(self, period: Period | None = None, *, where: Where = (), rate: Price | None = None) -> Comparison:
        """Returns each team's bill under the four billing models."""
        price, conditions = parse_rate(rate), parse_where(where)
        return self._ask(ComparisonQuery(self._period_or_all(period), conditions, price))

    def explain(
        self,
        line: str | None = None,
        period: Period | None = None,
        *,
        team: str | None = None,
        workload: str | None = None,
        cluster: str | None = None,
        samples: bool = False,
        limit: int | None = None,
    ) -> Explanation:
        """Explains the cost of a statement line, given by its id, of a workload or of a team.

        Beside a line or a workload, `team` limits the answer to what that team owns.
        """
        from gpuledger.api.queries.books import ExplainLineQuery, ExplainTeamQuery
        from gpuledger.api.queries.workloads import ExplainWorkloadQuery, FindWorkloadQuery

        if (line, team, workload) == (None, None, None) or None not in (line, workload):
            raise InputError("Say what to explain: a statement line's id, or --team, or --workload.")
        if line and period:
            raise InputError("A statement line has its own month. Leave the period out.")
        if samples and workload is None:
            raise InputError("--samples needs --workload. The holdings of a line or a team name their workloads.")
        check_limit(limit)
        if line is not None:
            return self._ask(ExplainLineQuery(line, limit), team)
        if workload is None:
            return self._ask(ExplainTeamQuery(self._period_or_all(period), limit), team)
        return self._ask(ExplainWorkloadQuery(FindWorkloadQuery(workload, cluster), period, limit, samples, team))

    def log(self) -> list[LogEntry]:
        """Returns who changed the settings, closed a month or gave a credit, oldest first."""
        with self._store.read() as snapshot:
            return snapshot.records.log()

    def _totals_in(self, department: str, month: str) -> dict[str, Decimal]:
        """Returns each team's total in a department's statement. A month that has none or cannot be priced is empty."""
        from gpuledger.api.queries.books import StatementQuery
        from gpuledger.books.departments.statement import department_part

        try:
            part = department_part(self._ask(StatementQuery(month)), department, stayed=())
        except InputError:
            return {}
        return {one.team: one.total for one in part.teams}

    def _describe_settings(self, origin: Path | None) -> str:
        if self._given:
            return f"the settings in {origin}"
        return f"the ledger's settings, as applied from {origin}" if origin else "the ledger's settings"
