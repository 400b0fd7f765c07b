"""The forms that give a credit, and that move or refund one workload's cost."""

import glob
import re
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from decimal import Decimal

from gpuledger.api import Ledger
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, counted
from gpuledger.core.formatting import money
from gpuledger.core.period import Period
from gpuledger.model.results.reassignments import ReassignResult, describe_change
from gpuledger.model.results.receipts import Effect, Movement, fingerprint
from gpuledger.model.results.statements import Credit
from gpuledger.web.forms.form import (
    Draft,
    Field,
    FieldError,
    Form,
    Values,
    as_choices,
    movements_of_credits,
    reason_field,
)
from gpuledger.web.pages.formatting import month_name
from gpuledger.web.views import Views

_ON_THE_STATEMENT = "The team reads it on its statement. It also goes into the log, with your name."


class GiveCredit(Form):
    name, button = "credit", "Post it"

    def draft(self, views: Views, values: Values) -> Draft:
        statuses = {one.month: one.status for one in views.months()}
        months = {
            month: month_name(month) + (" (closed)" if statuses.get(month) == "closed" else "")
            for month in sorted({*statuses, views.this_month}, reverse=True)
        }
        kinds = {"credit": "A credit, which lowers the bill", "debit": "A debit, which raises the bill"}
        of_month = "What is for a closed month goes on the next open statement."
        fields = [
            Field("team", "Team", is_required=True, choices=as_choices(views.teams())),
            Field("kind", "Kind", "choice", "", True, kinds),
            Field("amount", f"Amount in {views.currency}", is_required=True),
            Field("month", "For the month", "choice", of_month, True, months, views.month_to_close() or ""),
            reason_field(_ON_THE_STATEMENT),
            Field("user", "For the usage of the user", help="The credit then reaches that user's budgets and grants."),
            Field("reference", "Reference", help="Such as a ticket's number. Each reference is posted only once."),
        ]
        return Draft("Give a credit", "It becomes a line of its own on the team's statement.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        logged, is_debit = len(ledger.log()), values["kind"] == "debit"
        credit = ledger.credit(
            values["team"],
            values["amount"],
            reason=values["reason"],
            month=values["month"],
            debit=is_debit,
            reference=values["reference"] or None,
            where={"user": glob.escape(values["user"])} if values["user"] else (),
        )
        if len(ledger.log()) == logged:
            raise FieldError("reference", f"This was posted already, as credit {credit.id}.")
        amount = money(abs(credit.amount), credit.currency)
        corrects = f", since {month_name(credit.corrects)} is closed" if credit.corrects else ""
        with ledger._store.read() as snapshot:
            of_team = (one for one in snapshot.records.credits() if one.team == credit.team and one.id != credit.id)
            earlier = [one for one in of_team if (credit.corrects or credit.month) in (one.month, one.corrects)]
        (movement,) = movements_of_credits(ledger, [(credit.month, credit.team, credit.amount)])
        posted = credit.team, credit.amount, credit.currency, credit.month, credit.corrects, credit.usage
        return Effect(
            headline=f"{'Debit' if is_debit else 'Credit'} {credit.team} {amount}",
            terms=fingerprint(*posted, [one.id for one in earlier]),
            sentences=[f"It is on the statement of {month_name(credit.month)}{corrects}, as “{credit.reason}”."],
            movements=[movement],
            findings=list(_doubts_about_credit(credit, earlier, movement.after)),
        )


class Reassign(Form):
    name, button = "reassign", "Post it"

    def draft(self, views: Views, values: Values) -> Draft:
        names = "A job's id, or a pod or its owner, such as vision/Job/resnet."
        # The fields are not called `team` and `cluster`, which the scope in the form's address would fill in.
        fields = [
            Field("workload", "Workload", help=names, is_required=True),
            Field("in", "Cluster", help="It is needed only if the name is in several clusters."),
            Field("payer", "The team that pays instead", choices=as_choices(views.teams())),
            Field("grant", "The grant or cost centre that pays instead"),
            Field("refund", "Refund it, so that nobody pays", "tick"),
            Field("since", "Only from the day", "date"),
            Field("through", "Only up to and including the day", "date"),
            reason_field(),
        ]
        return Draft("Reassign or refund a workload", "Another team or grant pays for it, or nobody does.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        if bool(values["refund"]) == bool(values["payer"] or values["grant"]):
            raise FieldError("payer", "Either name a team or a grant, or tick the refund.")
        result = ledger.reassign(
            values["workload"],
            _chosen_days(values),
            reason=values["reason"],
            team=values["payer"] or None,
            grant=values["grant"] or None,
            refund=bool(values["refund"]),
            cluster=values["in"] or None,
        )
        change = describe_change(result.team, result.grant, result.refund)
        if result.outcome == "unchanged":
            raise InputError(f"{result.workload} has been {change} already.")
        return _describe_reassignment(result, f"Have {result.workload} {change}")


class UndoReassignment(Form):
    name, button = "undo-reassignment", "Take it back"

    def draft(self, views: Views, values: Values) -> Draft:
        title = "Take a reassignment back"
        choices = {str(one.id): f"{one.full_name}, {one.change}" for one in reversed(views.reassignments())}
        if not choices:
            return Draft(title, "No reassignment is in force.")
        fields = [Field("id", "Reassignment", "choice", "", True, choices), reason_field()]
        return Draft(title, "The workload is billed as if it had never been reassigned.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        if not re.fullmatch(r"[0-9]{1,9}", values["id"]):
            raise FieldError("id", "Choose one from the list.")
        result = ledger.undo_reassignment(int(values["id"]), reason=values["reason"])
        if result.outcome == "unchanged":
            raise InputError(f"The reassignment of {result.workload} has been taken back already.")
        return _describe_reassignment(result, f"Take back the reassignment of {result.workload}")


def _doubts_about_credit(credit: Credit, earlier: Sequence[Credit], total: Decimal | None) -> Iterator[Finding]:
    """Warns of what the team was given already, since two admins may answer one complaint in different words."""
    for one in earlier:
        given = f"{'debit' if one.amount > 0 else 'credit'} of {money(abs(one.amount), one.currency)}"
        message = f"{one.team} has a {given} for that month already: {one.reason}"
        yield Finding("credited_already", "warning" if one.amount == credit.amount else "info", one.team, message, "")
    if credit.amount < 0 and total is not None and total < 0:
        message = f"The statement of {credit.team} falls below zero, so the team is owed money."
        yield Finding("negative_statement", "warning", credit.team, message, "")


def _chosen_days(values: Values) -> Period | None:
    if not values["since"] and not values["through"]:
        return None
    for name in ("since", "through"):
        if not values[name]:
            raise FieldError(name, "Give both days, or neither.")
    first, last = date.fromisoformat(values["since"]), date.fromisoformat(values["through"])
    if last < first:
        raise FieldError("through", "This day is before the first.")
    return Period(start=str(first), end=str(last + timedelta(days=1)))


def _describe_reassignment(result: ReassignResult, headline: str) -> Effect:
    adjusted = dict.fromkeys((row.month, row.statement) for row in result.rows if row.statement != row.month)
    place = " of ".join(filter(None, (result.namespace, result.cluster)))
    return Effect(
        headline=headline,
        terms=fingerprint(result.cluster, result.namespace, result.workload, result.runs, result.rows),
        sentences=[
            f"This covers {counted(result.runs, 'run')} in {place}.",
            *(
                f"{month_name(closed)} is closed, so its part is an adjustment on the statement of {month_name(later)}."
                for closed, later in adjusted
            ),
        ],
        titles=("Who pays for it", "Before", "After"),
        movements=[
            Movement(", ".join(filter(None, (row.team, row.cost_centre, month_name(row.month)))), row.before, row.after)
            for row in result.rows
        ],
        findings=result.findings,
    )
