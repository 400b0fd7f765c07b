"""The forms that put a policy's action off or undo it, and that reset the breaker."""

from msgspec.structs import replace

from gpuledger.api import Ledger
from gpuledger.api.confirmations import Confirmations
from gpuledger.core.errors import InputError
from gpuledger.core.formatting import moment
from gpuledger.model.results.actions import CaseRecord
from gpuledger.model.results.receipts import Effect, fingerprint
from gpuledger.web.forms.form import Draft, Field, Form, OutsideForm, Values, reason_field
from gpuledger.web.views import Views

_ACTIONS = ("/actions", "Actions")
_CASE = Field("id", kind="hidden", is_required=True)


class Snooze(Form):
    name, button, back = "snooze", "Put it off", _ACTIONS

    def authorize(self, views: Views, values: Values) -> Confirmations:
        return views.confirmations_of_snooze(values["id"])

    def draft(self, views: Views, values: Values) -> Draft:
        length = Field("length", "By how long", help="Such as 4h or 1d. If you give none, the policy's usual time.")
        return _draft_about_case(views, values, "Put an action off", length)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        case = ledger.snooze(values["id"], values["length"] or None)
        due = f"{moment(case.due_at, ledger.timezone)} {ledger.timezone}"
        return Effect(
            headline=f"Put off the action on {case.subject} until {due}",
            # An action that is overdue is put off from now, so the time itself moves while the page is read.
            terms=fingerprint(case.id, len(case.steps)),
            sentences=[case.reason, f"If that still holds then, gpuledger will {case.action}."],
        )


class UndoAction(OutsideForm):
    name, button, back = "undo-action", "Undo it", _ACTIONS

    def draft(self, views: Views, values: Values) -> Draft:
        return _draft_about_case(views, values, "Undo an action", reason_field())

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        (case,) = ledger.action_log(case_id=values["id"]).actions
        if not case.applied or not case.undo:
            raise InputError(f"Nothing that can be undone is in force on {case.subject}.")
        return _describe_undoing(case, f"This will {case.undo}. What others have changed since is left alone.")

    def carry_out(self, ledger: Ledger, values: Values) -> Effect:
        case = ledger.undo_action(values["id"], reason=values["reason"])
        return _describe_undoing(case, case.steps[-1].detail)


class ResetBreaker(Form):
    name, button, back = "reset-breaker", "Reset the breaker", _ACTIONS

    def draft(self, views: Views, values: Values) -> Draft:
        title, now = "Reset the breaker", views.actions(())
        if not now.breaker_tripped_at:
            return Draft(title, "The breaker has not tripped.")
        trips = [replace(one, remedy="") for one in now.findings if one.code == "breaker_tripped"]
        return Draft(title, "The policies warn and act again.", [reason_field()], trips)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        tripped_at = ledger.act().breaker_tripped_at
        if not ledger.reset_breaker(reason=values["reason"]):
            raise InputError("The breaker has been reset already.")
        due = [one for one in ledger.act().actions if one.step == "act" and one.enforced]
        return Effect(
            headline="Reset the breaker",
            terms=fingerprint(tripped_at, [one.id for one in due]),
            sentences=[
                "These actions go ahead in the next round, if they are still due:" if due else "No action is due now.",
                *(f"{one.subject}: {one.detail}" for one in due),
            ],
        )


def _draft_about_case(views: Views, values: Values, title: str, asked: Field) -> Draft:
    if not values["id"]:
        return Draft(title, "Choose a case on the Actions page.")
    (case,) = views.action_log(None, (), values["id"]).actions
    return Draft(title, case.reason, [_CASE, asked])


def _describe_undoing(case: CaseRecord, sentence: str) -> Effect:
    return Effect(headline=f"Undo the action on {case.subject}", terms=fingerprint(case.id), sentences=[sentence])
