"""The forms that accept the refunds for faulty hardware, and that record a repair."""

from decimal import Decimal

from gpuledger.api import Ledger
from gpuledger.core.findings import counted, some_of
from gpuledger.core.formatting import moment, money
from gpuledger.core.period import Period, parse_month
from gpuledger.model.results.faults import Fault
from gpuledger.model.results.receipts import Effect, fingerprint
from gpuledger.web.forms.form import MOST_BOXES, Draft, Field, FieldError, Form, Values, movements_of_credits
from gpuledger.web.pages.formatting import month_name
from gpuledger.web.views import Views

_HARDWARE = ("/hardware", "Hardware")


class AcceptRefunds(Form):
    name, button, back = "refunds", "Post the refunds", _HARDWARE

    def draft(self, views: Views, values: Values) -> Draft:
        month = parse_month(values["of"] or values["month"] or views.month_to_close() or views.this_month)
        title, proposed = f"Accept refunds for {month_name(month)}", views.proposed_credits(Period(month=month))
        due = sorted((row for row in proposed.rows if row.due), key=lambda row: row.id not in values.all("id"))
        if not due:
            return Draft(title, "No refund is due for this month.")
        choices = {
            row.id: f"{money(row.due, proposed.currency)} to {row.team}: {row.explanation}" for row in due[:MOST_BOXES]
        }
        fields = [
            Field("of", kind="hidden", is_required=True, default=month),
            Field("id", "Refunds", "boxes", "", True, choices, is_ticked=True),
        ]
        return Draft(title, "Each gives a team back what it paid for work on faulty hardware.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        month = Period(month=values["of"])
        if {*values.all("id")} - {row.id for row in ledger.proposed_credits(month).rows if row.due}:
            raise FieldError("id", "One of those refunds has been posted meanwhile, or has gone. Choose again.")
        credits = ledger.accept_credits(values.all("id"), month)
        total = money(-sum((one.amount for one in credits), Decimal()), credits[0].currency)
        teams = sorted({one.team for one in credits})
        return Effect(
            headline=f"Refund {total} to {counted(len(teams), 'team') if teams[1:] else teams[0]}",
            terms=fingerprint([(one.team, one.month, one.amount, one.reference) for one in credits]),
            sentences=[f"{one.team}, {money(-one.amount, one.currency)}: {one.reason}" for one in credits],
            movements=movements_of_credits(ledger, [(one.month, one.team, one.amount) for one in credits]),
        )


class RecordRepair(Form):
    name, button, back = "repair", "Record the repair", _HARDWARE

    def draft(self, views: Views, values: Values) -> Draft:
        faulty = {one.node: one.node for one in views.faults(open_only=True).nodes}
        when = f"Such as 2027-01-31T14:00, in {views.timezone}. If you give none, it is now."
        fields = [
            Field("nodes", "Node", help="One name, or a list such as gpu[01-04].", is_required=True, choices=faulty),
            Field("in", "Cluster", help="It is needed only if the name is in several clusters."),
            Field("gpu", "Only the card with the UUID"),
            Field("at", "When", help=when),
            Field("reason", "What was done", help="It goes into the log, with your name.", is_required=True),
        ]
        return Draft("Record a repair", "It ends the faults that were seen before it, and their refunds.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        before = _open_faults(ledger)
        repairs = ledger.repair(
            values["nodes"],
            note=values["reason"],
            gpu=values["gpu"] or None,
            cluster=values["in"] or None,
            at=values["at"] or None,
        )
        still_open = _open_faults(ledger)
        ended = [fault for fault in before.values() if fault.id not in still_open]
        repaired = {(one.cluster, one.node) for one in repairs}
        left = [fault for fault in still_open.values() if (fault.cluster, fault.node) in repaired]
        return Effect(
            headline=f"Record the repair of {some_of(one.node for one in repairs)}",
            terms=fingerprint(sorted(repaired), [fault.id for fault in ended]),
            sentences=[
                f"As of {moment(repairs[0].at, ledger.timezone)}, it ends {counted(len(ended), 'open fault')}.",
                *(f"It ends on {fault.node}: {fault.cause}." for fault in ended),
                *(f"It does not end on {fault.node}: {fault.cause}." for fault in left),
                "Work after it is not refunded for the faults that it ends. Refunds that were posted stay.",
            ],
        )


def _open_faults(ledger: Ledger) -> dict[str, Fault]:
    return {fault.id: fault for node in ledger.faults(open_only=True).nodes for fault in node.faults}
