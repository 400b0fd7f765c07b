"""Leads every form through the same steps: its fields, a preview of its effect, a confirmation, and a receipt.

Each preview has a new key, and the ledger posts a key only once. A mistake leads back to the form, with a hint.
"""

import re
import secrets
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from starlette.responses import RedirectResponse, Response

from gpuledger.api import Ledger
from gpuledger.api.confirmations import Confirmations, OutOfDate
from gpuledger.core.errors import GpuLedgerError, InputError
from gpuledger.model.results.receipts import Effect, Receipt
from gpuledger.model.results.service import NotFound
from gpuledger.web.dependencies import Scoped, is_own_form
from gpuledger.web.forms import acceptances, closing, corrections, hardware, policies, tokens
from gpuledger.web.forms.form import Draft, Field, FieldError, Form, OutsideForm, Values, in_words_of_the_pages
from gpuledger.web.pages.layout import show
from gpuledger.web.pages.links import Links
from gpuledger.web.views import Views

router = APIRouter(include_in_schema=False)

FORMS: dict[str, Form] = {
    form.name: form
    for form in (
        *(closing.Close(), closing.Mail()),
        *(corrections.GiveCredit(), corrections.Reassign(), corrections.UndoReassignment()),
        *(acceptances.AcceptBreaks(), acceptances.WithdrawAcceptance()),
        *(acceptances.AcceptWaste(), acceptances.WithdrawWasteAcceptance()),
        *(hardware.AcceptRefunds(), hardware.RecordRepair()),
        *(policies.Snooze(), policies.UndoAction(), policies.ResetBreaker()),
        *(tokens.MakeToken(), tokens.RevokeToken()),
    )
}
# These are the names that the steps themselves put into a form.
_OF_THE_STEPS = ("csrf_token", "step", "key", "terms")
_KEY = re.compile(r"[0-9a-f]{32}")
_LONGEST_VALUE = 1000
_YEARS = range(1971, 2200)


class _Steps:
    """One request's way through a form."""

    def __init__(self, request: Request, views: Views, name: str, given: Values) -> None:
        if name not in FORMS:
            raise NotFound("There is no such form.")
        self._request, self._views, self._form = request, views, FORMS[name]
        self._values = Values(pair for pair in given.pairs if pair[0] not in _OF_THE_STEPS)
        self._confirmations: Confirmations = self._form.authorize(views, self._values)

    def show_fields(self, mistake: GpuLedgerError | None = None, status: int = 200) -> Response:
        try:
            draft = self._form.draft(self._views, self._values)
        except InputError as error:
            draft, mistake = Draft(self._form.button, ""), error
        message = in_words_of_the_pages(str(mistake)) if mistake else None
        hints = {self._field_at_fault(draft, mistake): message} if mistake else {}
        response = self._show("forms/fields.html", draft=draft, hints=hints)
        response.status_code = status
        return response

    def preview(self) -> Response:
        try:
            self._check_fields()
            return self._show_preview(self._confirmations.preview(self._decide))
        except InputError as error:
            return self.show_fields(error)

    def confirm(self, key: str, terms: str) -> Response:
        if not _KEY.fullmatch(key):
            return self.preview()
        try:
            receipt = self._confirmations.find_receipt(key) or self._post(key, terms)
        except OutOfDate as changed:
            return self._show_preview(changed.effect, is_out_of_date=True)
        except GpuLedgerError as error:
            # The first of two clicks may have posted it while this one was being checked.
            if not (earlier := self._confirmations.find_receipt(key)):
                if not isinstance(error, InputError) and not self._views.caller.sees_fleet:
                    raise
                return self.show_fields(error)
            receipt = earlier
        if receipt.effect.secret:
            # The secret is stored nowhere, so only this one response can show it.
            return _show_receipt(self._request, self._views, receipt)
        return RedirectResponse(Links(self._request).to("/receipt", key=key), 303)

    def _post(self, key: str, terms: str) -> Receipt:
        self._check_fields()
        form, confirmations = self._form, self._confirmations
        if isinstance(form, OutsideForm):
            carry_out = partial(form.carry_out, values=self._values)
            return confirmations.confirm_outside(form.name, key, terms, self._decide, carry_out)
        return confirmations.confirm(form.name, key, terms, self._decide)

    def _decide(self, ledger: Ledger) -> Effect:
        return self._form.decide(ledger, self._values)

    def _check_fields(self) -> None:
        for name, value in self._values.pairs:
            if len(value) > _LONGEST_VALUE or re.search(r"[\x00-\x1f\x7f]", value):
                raise FieldError(name, f"Write one line of up to {_LONGEST_VALUE:,} characters.")
        if not (draft := self._form.draft(self._views, self._values)).fields:
            raise InputError("Nothing was posted.")
        for field in draft.fields:
            _check_field(field, self._values[field.name])

    def _field_at_fault(self, draft: Draft, mistake: GpuLedgerError) -> str | None:
        """Returns the field that a mistake is about, if it names one or quotes what was typed there."""
        for field in (one for one in draft.fields if one.kind != "hidden"):
            if isinstance(mistake, FieldError):
                if field.name == mistake.name:
                    return field.name
            elif (typed := self._values[field.name]) and repr(typed) in str(mistake):
                return field.name
        return None

    def _show_preview(self, effect: Effect, is_out_of_date: bool = False) -> Response:
        return self._show("forms/preview.html", effect=effect, key=secrets.token_hex(16), is_out_of_date=is_out_of_date)

    def _show(self, template: str, **values: Any) -> Response:
        return show(self._request, self._views, template, form=self._form, typed=self._values, **values)


def _check_field(field: Field, value: str) -> None:
    if not value and field.is_required:
        if field.kind == "hidden":
            raise InputError("This form's address is not whole. Go back, and follow its link again.")
        raise FieldError(field.name, "Tick at least one." if field.kind == "boxes" else "Fill this in.")
    if value and field.kind == "date":
        with suppress(ValueError):
            if date.fromisoformat(value).year in _YEARS:
                return
        raise FieldError(field.name, "Write a date such as 2027-01-31.")


def _show_receipt(request: Request, views: Views, receipt: Receipt) -> Response:
    return show(request, views, "forms/receipt.html", form=FORMS[receipt.form], receipt=receipt)


async def _posted_values(request: Request) -> Values:
    return Values((name, value) for name, value in (await request.form()).multi_items() if isinstance(value, str))


@router.get("/forms/{name}")
def open_form(request: Request, views: Scoped, name: str) -> Response:
    return _Steps(request, views, name, Values(request.query_params.multi_items())).show_fields()


@router.post("/forms/{name}")
def submit_form(
    request: Request,
    views: Scoped,
    name: str,
    given: Annotated[Values, Depends(_posted_values)],
    is_own: Annotated[bool, Depends(is_own_form)],
) -> Response:
    steps = _Steps(request, views, name, given)
    if not is_own:
        message = "Nothing was posted, since that page was out of date or not from this service. Check this form."
        return steps.show_fields(InputError(message), 403)
    if given["step"] == "confirm":
        return steps.confirm(given["key"], given["terms"])
    return steps.show_fields() if given["step"] == "edit" else steps.preview()


@router.get("/receipt")
def show_receipt(request: Request, views: Scoped, key: str = "") -> Response:
    return _show_receipt(request, views, views.receipt(key))
