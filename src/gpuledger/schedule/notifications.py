"""Finds what to notify of, and for whom. A team's notification holds nothing of another team or of the fleet."""

import threading
from collections.abc import Callable, Iterator

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.budgets.report import Budgets, BudgetWarning
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import money, number
from gpuledger.core.period import Period
from gpuledger.ledger.catalog.revision import revision_of
from gpuledger.schedule.break_notifications import find_break_notifications
from gpuledger.schedule.context import TaskContext
from gpuledger.schedule.delivery import Notification, key_of


class NotificationFinder:
    """Works out each kind of notification once for all receivers."""

    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._known: dict[str, tuple[object, list[Notification]]] = {}
        self.round = 0
        """The runner raises this number whenever the ledger may have changed."""

    def budgets(self) -> list[Notification]:
        return self._once("budget", self.round, self._budgets) if self._context.settings.budget else []

    def breaks(self) -> list[Notification]:
        return self._once("break", self.round, lambda: find_break_notifications(self._context))

    def waste(self) -> list[Notification]:
        """Returns the waste findings, costliest first. They are found again when the clock or the data enters a new
        hour, and when a finding is accepted.
        """
        with self._context.store.read() as snapshot:
            data, decisions = snapshot.catalog.all_data(), revision_of(snapshot).decisions
        hours = data and (self._context.clock() // times.HOUR_MS, data[1] // times.HOUR_MS)
        return self._once("waste", (hours, decisions), self._waste) if data else []

    def statement(self, month: str) -> list[Notification]:
        return self._once("statement", month, lambda: self._statement(month))

    def _once(self, event: str, basis: object, find: Callable[[], Iterator[Notification]]) -> list[Notification]:
        """Returns the event's cached notifications, or finds them again if `basis` has changed."""
        with self._lock:
            self._context.stop_signal.check()
            if event not in self._known or self._known[event][0] != basis:
                self._known[event] = basis, list(find())
            return self._known[event][1]

    def _budgets(self) -> Iterator[Notification]:
        context, now_ms = self._context, self._context.clock()
        month = times.month_name(times.local_date(now_ms, context.settings.zone))
        # This also meters again whatever other settings had made.
        if any(finding.code.startswith("budget_") for finding in context.questions.budget(month).findings):
            with context.store.read() as snapshot:
                warnings = list(
                    Budgets(Biller(snapshot, Pricing(context.settings, None, None, now_ms)), month).warnings()
                )
            yield from map(_notify_of, warnings)

    def _waste(self) -> Iterator[Notification]:
        report = self._context.questions.waste(Period(last="24h"))
        for found in report.findings:
            # A finding with no start only says what could not be judged.
            if found.start is not None:
                cost = f", worth {money(found.cost, report.currency)}" if found.cost else ""
                amount = f" In the last day: {number(found.gpu_hours)} GPU-hours{cost}." if found.gpu_hours else ""
                is_unbilled = found.code == "busy_without_holder"
                yield Notification(
                    key=key_of(found.code, found.team, found.cluster, found.namespace, found.subject),
                    event="waste",
                    team=found.team,
                    finding=Finding(found.code, found.severity, found.subject, found.message + amount, found.remedy),
                    # Work that nobody pays for wastes nothing, and still matters by its size.
                    gpu_hours=found.evidence["affected_gpu_hours"] if is_unbilled else found.gpu_hours,
                    user=found.user,
                )

    def _statement(self, month: str) -> Iterator[Notification]:
        statement = self._context.questions.statement(month)
        parts = [(None, None, statement.total), *((one.team, one.number, one.total) for one in statement.teams)]
        for team, reference, total in parts:
            title = f"Statement {reference}" if reference else "The statement"
            message = f"{title} for {month} is closed. It comes to {money(total, statement.currency)}."
            finding = Finding("statement_closed", "info", month, message, "")
            yield Notification(key=key_of("statement", month, team), event="statement", team=team, finding=finding)


def _notify_of(warning: BudgetWarning) -> Notification:
    budget, row, finding = warning
    identity = row["team"], row["from"], row["until"], row["unit"], float(row["budget"]), sorted(budget.match.items())
    return Notification(
        key=key_of(finding.code, finding.subject, *identity),
        event="budget",
        team=row["team"],
        finding=finding,
        is_for_all_teams=row["team"] is None and bool(budget.match or budget.department),
    )
