"""The forms that accept breaks and findings of waste, and that take an acceptance back."""

from collections.abc import Iterable

from gpuledger.api import Ledger
from gpuledger.billing.rules.apportion import as_money
from gpuledger.core.errors import InputError
from gpuledger.core.findings import counted
from gpuledger.core.formatting import money, number
from gpuledger.core.money import minor_digits
from gpuledger.core.period import Period, parse_month
from gpuledger.model.results.receipts import Effect, Movement, fingerprint
from gpuledger.model.results.reconciliation import Break, Reconciliation
from gpuledger.model.results.waste import WasteFinding, WasteReport
from gpuledger.web.forms.form import MOST_BOXES, Draft, Field, FieldError, Form, Values, reason_field
from gpuledger.web.pages.formatting import day_name, month_name
from gpuledger.web.views import Views

_AT_STAKE = ("At stake in open breaks", "Before", "After")
_PERIOD = ("month", "last", "from", "to")


class AcceptBreaks(Form):
    name, button, back = "accept-breaks", "Accept", ("/reconciliation", "Reconciliation")

    def draft(self, views: Views, values: Values) -> Draft:
        month = _month_of_breaks(views, values)
        title, result = f"Accept breaks of {month_name(month)}", views.reconcile(Period(month=month))
        still_open = [one for one in result.breaks if not one.accepted]
        if not still_open:
            return Draft(title, "This month has no open break.")
        chosen_first = sorted(still_open, key=lambda one: one.id not in values.all("id"))
        choices = {one.id: f"{_worth(one, result.currency)}: {one.message}" for one in chosen_first[:MOST_BOXES]}
        fields = [
            Field("of", kind="hidden", is_required=True, default=month),
            Field("id", "Breaks", "boxes", "", True, choices),
            reason_field("It goes into the log and on the closed statement, with your name."),
        ]
        return Draft(title, "The month is then billed as it is, and these breaks do not hold up its close.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        month = Period(month=values["of"])
        before = ledger.reconcile(month)
        chosen = [one for one in before.breaks if one.id in values.all("id") and not one.accepted]
        if len(chosen) != len(values.all("id")):
            raise FieldError("id", "One of those breaks has been accepted meanwhile, or has gone. Choose again.")
        ledger.accept_breaks([one.id for one in chosen], reason=values["reason"])
        after, hours = ledger.reconcile(month), number(sum(one.gpu_hours for one in chosen))
        return Effect(
            headline=f"Accept {counted(len(chosen), 'break')}, with {hours} GPU-hours at stake",
            terms=fingerprint([(one.id, one.gpu_hours, one.cost) for one in chosen]),
            sentences=[*(one.message for one in chosen), "No bill changes. A break that grows is open again."],
            titles=_AT_STAKE,
            movements=[_move_stake(values["of"], before, after)],
        )


class WithdrawAcceptance(Form):
    name, button, back = "reopen-break", "Open it again", ("/reconciliation", "Reconciliation")

    def draft(self, views: Views, values: Values) -> Draft:
        month = _month_of_breaks(views, values)
        title, breaks = "Take an acceptance back", views.reconcile(Period(month=month)).breaks
        accepted = (one.acceptance for one in breaks if one.acceptance)
        choices = {
            one.id: f"{one.code.replace('_', ' ')} on {one.nodes or one.cluster}: {one.reason}" for one in accepted
        }
        if not choices:
            return Draft(title, f"No break of {month_name(month)} is accepted.")
        fields = [
            Field("of", kind="hidden", is_required=True, default=month),
            Field("id", "Acceptance", "choice", "", True, choices),
        ]
        return Draft(title, "Its breaks are open again. A closed statement stays as it is.", [*fields, reason_field()])

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        month = Period(month=values["of"])
        before = ledger.reconcile(month)
        withdrawn = ledger.withdraw_acceptance(values["id"], reason=values["reason"])
        return Effect(
            headline=f"Take back the acceptance of {withdrawn.code.replace('_', ' ')}",
            terms=fingerprint(withdrawn),
            sentences=[f"{withdrawn.user} accepted it on {withdrawn.nodes or withdrawn.cluster}: {withdrawn.reason}"],
            titles=_AT_STAKE,
            movements=[_move_stake(values["of"], before, ledger.reconcile(month))],
        )


class AcceptWaste(Form):
    name, button, back = "accept-waste", "Accept", ("/waste", "Waste")

    def draft(self, views: Views, values: Values) -> Draft:
        fields = [
            Field("id", kind="hidden", is_required=True),
            *_period_fields(views, values),
            Field("until", "Until, not including", "date", "Waste from that day on is reported again.", True),
            reason_field(),
        ]
        about = "It leaves the totals of waste, and nobody is notified of it. No bill changes."
        return Draft("Accept a finding of waste", about, fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        before = ledger.waste(period := _period_in(values))
        finding = _find(before.findings, values["id"], "That finding has been accepted meanwhile, or has gone.")
        (accepted,) = ledger.accept_waste(values["id"], period, until=values["until"], reason=values["reason"])
        headline = f"Accept the waste of {finding.subject} until {day_name(accepted.until)}"
        return _describe_waste(headline, finding, before, ledger.waste(period))


class WithdrawWasteAcceptance(Form):
    name, button, back = "reopen-waste", "Count it again", ("/waste", "Waste")

    def draft(self, views: Views, values: Values) -> Draft:
        fields = [Field("id", kind="hidden", is_required=True), *_period_fields(views, values), reason_field()]
        return Draft("Count a finding of waste again", "It returns to the totals and the notifications.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        before = ledger.waste(period := _period_in(values))
        finding = _find(before.accepted, values["id"], "That finding is not accepted.")
        ledger.withdraw_waste_acceptance(values["id"], reason=values["reason"])
        return _describe_waste(f"Count the waste of {finding.subject} again", finding, before, ledger.waste(period))


def _month_of_breaks(views: Views, values: Values) -> str:
    return parse_month(values["of"] or values["month"] or views.month_to_close() or views.this_month)


def _worth(one: Break, currency: str) -> str:
    return f"{number(one.gpu_hours)} GPU-hours" if one.cost is None else money(one.cost, currency)


def _move_stake(month: str, before: Reconciliation, after: Reconciliation) -> Movement:
    # With no open break there is no cost to report, and what is at stake is nothing, not unknown.
    zero = as_money(0, minor_digits(before.currency))
    return Movement(
        month_name(parse_month(month)), *(one.at_stake_cost if one.open_breaks else zero for one in (before, after))
    )


def _period_fields(views: Views, values: Values) -> list[Field]:
    """Returns hidden fields that carry the period of the page on which the finding was seen."""
    given = [Field(name, kind="hidden") for name in _PERIOD if values[name]]
    return given or [Field("month", kind="hidden", default=views.default_period.month or "")]


def _period_in(values: Values) -> Period:
    month, last, start, end = (values[name] or None for name in _PERIOD)
    return Period(month=month, last=last, start=start, end=end)


def _find(findings: Iterable[WasteFinding], finding_id: str, otherwise: str) -> WasteFinding:
    if not (finding := next((one for one in findings if one.id == finding_id), None)):
        raise InputError(otherwise)
    return finding


def _describe_waste(headline: str, finding: WasteFinding, before: WasteReport, after: WasteReport) -> Effect:
    return Effect(
        headline=headline,
        terms=fingerprint(finding.id),
        sentences=[finding.message, "No bill changes."],
        titles=("Waste", "Before", "After"),
        movements=[Movement("The whole fleet, in this period", before.totals["cost"], after.totals["cost"])],
    )
