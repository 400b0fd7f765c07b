"""The forms that close a month, and mail its statements."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuledger.api import Ledger
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, counted
from gpuledger.core.formatting import money
from gpuledger.core.period import Period, parse_month
from gpuledger.model.results.receipts import Effect, Movement, fingerprint
from gpuledger.model.results.statements import Statement, describe_difference
from gpuledger.schedule.statement_mail import addresses_by_team
from gpuledger.web.forms.form import Draft, Field, FieldError, Form, OutsideForm, Values
from gpuledger.web.pages.formatting import month_name
from gpuledger.web.views import Views

_ACCEPT_REPRICING = Field("accept_repricing", "Post the adjustments that reprice closed months", "tick")


class Close(Form):
    name, button = "close", "Close the month"

    def draft(self, views: Views, values: Values) -> Draft:
        month = parse_month(values["month"]) if values["month"] else views.month_to_close()
        if month is None:
            return Draft("Close a month", "Every month that has ended is closed.")
        title, closing = f"Close {month_name(month)}", views.close(month, dry_run=True)
        if closing.outcome == "already_closed":
            return Draft(title, f"{month_name(month)} is closed already.")
        failed = [one for one in closing.findings if one.severity == "error"]
        fields = [Field("month", kind="hidden", default=month)]
        if any(one.code == "repricing" for one in failed):
            fields.append(_ACCEPT_REPRICING)
        if any(one.code != "repricing" for one in failed):
            advice = "It is better to put things right first. This reason stays on the closed statement."
            fields.append(Field("force", "Reason to close although a check fails", help=advice))
        checks = f"It fails {counted(len(failed), 'check')}." if failed else "It passes every check."
        return Draft(title, f"{_describe_total(closing.statement)}. {checks}", fields, failed)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        accepts_repricing = bool(values["accept_repricing"])
        closing = ledger.close(values["month"], force=values["force"] or None, accept_repricing=accepts_repricing)
        statement, name = closing.statement, month_name(closing.statement.month)
        if closing.outcome == "already_closed":
            raise InputError(f"{name} is closed already.")
        if closing.outcome == "refused":
            if all(one.code == "repricing" for one in closing.findings if one.severity == "error"):
                raise FieldError("accept_repricing", "Tick this to post them, or take back what reprices the month.")
            if values["force"]:
                raise InputError(f"{name} has not begun, so no reason can close it.")
            raise FieldError("force", "A check fails. Put it right, or say why the month is to be closed all the same.")
        sentences = [
            "A closed statement never changes. Whatever turns up later is an adjustment on a later one.",
            describe_difference(statement),
            statement.reconciliation.describe(statement.currency) if statement.reconciliation else None,
            f"It is closed although a check fails: {statement.forced_reason}" if statement.forced_reason else None,
        ]
        doubts = [*_refunds_due(ledger, statement), *(one for one in closing.findings if one.severity != "info")]
        return Effect(
            headline=f"Close {name} at {money(statement.total, statement.currency)}",
            terms=fingerprint(statement.lines, statement.forced_reason, [(one.code, one.subject) for one in doubts]),
            sentences=list(filter(None, sentences)),
            titles=("Team", "The month before", name),
            movements=[Movement(one.team, one.previous_total, one.total) for one in statement.teams],
            findings=doubts,
        )


class Mail(OutsideForm):
    name, button = "mail", "Send the mail"

    def draft(self, views: Views, values: Values) -> Draft:
        closed = {one.month: month_name(one.month) for one in reversed(views.months()) if one.status == "closed"}
        if not closed:
            return Draft("Mail the statements", "Only a closed month's statements are mailed, and no month is closed.")
        about = "Each team is mailed its own statement, at those of its addresses that do not have it yet."
        return Draft("Mail the statements", about, [Field("month", "Month", "choice", "", True, closed)])

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        ledger._mail_server()
        statement = ledger.statement(values["month"])
        if statement.status != "closed":
            raise FieldError("month", "Only a closed month's statements are mailed.")
        addresses = addresses_by_team(ledger._settings, statement.month)
        mailed = [
            Movement(f"{one.team}, to {', '.join(addresses[one.team])}", one.previous_total, one.total)
            for one in statement.teams
            if one.team in addresses
        ]
        if not mailed:
            raise InputError("No team on this statement has an address. Give them one in the settings.")
        without = len(statement.teams) - len(mailed)
        return Effect(
            headline=f"Mail {counted(len(mailed), 'statement')} of {month_name(statement.month)}",
            terms=fingerprint(statement.month, mailed),
            sentences=[
                "An address that has its statement already gets no second one.",
                *([f"For lack of an address, no mail goes to {counted(without, 'team')}."] if without else []),
            ],
            titles=("Statement", "The month before", month_name(statement.month)),
            movements=mailed,
        )

    def carry_out(self, ledger: Ledger, values: Values) -> Effect:
        effect, mailing = self.decide(ledger, values), ledger.mail_statements(values["month"])
        if mailing.has_failed:
            causes = " ".join(one.message for one in mailing.findings if one.code != "no_address")
            raise InputError(f"Not all of the mail went out. {causes} Trying again sends only what is missing.")
        return replace(effect, findings=mailing.findings)


def _refunds_due(ledger: Ledger, statement: Statement) -> Iterator[Finding]:
    if due := sum(row.due for row in ledger.proposed_credits(Period(month=statement.month)).rows if row.due):
        message = f"Refunds of {money(due, statement.currency)} for faulty hardware are due, and are not on it."
        remedy = "Accept them first. Once the month is closed, they go on the next statement."
        yield Finding("refunds_due", "warning", statement.month, message, remedy)


def _describe_total(statement: Statement) -> str:
    return f"It bills {counted(len(statement.teams), 'team')} {money(statement.total, statement.currency)}"
