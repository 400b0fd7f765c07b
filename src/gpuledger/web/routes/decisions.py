"""The routes by which an admin changes the books."""

from fastapi import APIRouter, Depends
from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from gpuledger.model.results.reassignments import ReassignResult
from gpuledger.model.results.reconciliation import Acceptance
from gpuledger.model.results.statements import Closing, Credit
from gpuledger.model.results.waste import WasteAcceptance
from gpuledger.web import limits
from gpuledger.web.dependencies import ChosenPeriod, Scoped, require_csrf
from gpuledger.web.openapi import describe_responses
from gpuledger.web.responses import as_json
from gpuledger.web.routes.parameters import Month

router = APIRouter(prefix="/api/v1", generate_unique_id_function=lambda route: route.name)


class AcceptanceList(Struct):
    acceptances: list[Acceptance]


class AcceptRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    ids: list[str] = Field(min_length=1, max_length=limits.PAGE_ROWS, examples=[["2026-11-9c478eac12"]])
    reason: str = Field(min_length=1)


class WithdrawRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    id: str = Field(description="The id that accepting gave.", examples=["2026-11-9c478eac12"])
    reason: str = Field(min_length=1)


class WasteAcceptanceList(Struct):
    acceptances: list[WasteAcceptance]


class AcceptWasteRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    ids: list[str] = Field(min_length=1, max_length=limits.PAGE_ROWS, examples=[["9c478eac12"]])
    until: str = Field(max_length=20, description="The first day that is not accepted.", examples=["2027-01-01"])
    reason: str = Field(min_length=1)


class CloseRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    dry_run: bool = False
    force: str | None = Field(None, description="The reason for closing although a close check fails.")
    accept_repricing: bool = False
    mail: bool = Field(False, description="Then mail each team its statement, unless it has been.")


class CreditRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    team: str = Field(min_length=1, max_length=1000)
    amount: str = Field(max_length=40, examples=["250.00"])
    reason: str = Field(min_length=1)
    month: str | None = Field(None, max_length=20)
    debit: bool = False
    reference: str | None = Field(None, max_length=200, description="A repeat with the same one adds nothing.")
    where: list[str] = Field([], description="KEY=GLOB for the usage that is refunded.", examples=[["user=ana"]])


class ReassignRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    workload: str = Field(min_length=1, max_length=1000, examples=["vision/PyTorchJob/resnet"])
    reason: str = Field(min_length=1)
    team: str | None = Field(None, max_length=1000)
    grant: str | None = Field(None, max_length=1000)
    refund: bool = False
    cluster: str | None = Field(None, max_length=1000)
    dry_run: bool = False


class UndoRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    id: int = Field(description="The number that reassigning gave.")
    reason: str = Field(min_length=1)
    dry_run: bool = False


@router.post(
    "/statements/{month}/close",
    dependencies=[Depends(require_csrf)],
    responses=describe_responses(Closing, refused=Closing),
)
def close(views: Scoped, month: Month, asked: CloseRequest | None = None) -> Response:
    """Freezes a month, or answers 409 with the close checks that fail. For admins."""
    closing = views.close(month, **(asked or CloseRequest(force=None, mail=False)).model_dump())
    return as_json(closing, 409 if closing.outcome == "refused" else 200)


@router.post("/reconcile/accept", dependencies=[Depends(require_csrf)], responses=describe_responses(AcceptanceList))
def accept_breaks(views: Scoped, asked: AcceptRequest) -> Response:
    """Accepts breaks, so that they no longer stand in the way of a close. For admins."""
    return as_json(AcceptanceList(views.accept_breaks(asked.ids, reason=asked.reason)))


@router.post("/reconcile/withdraw", dependencies=[Depends(require_csrf)], responses=describe_responses(Acceptance))
def withdraw_acceptance(views: Scoped, asked: WithdrawRequest) -> Response:
    """Takes an acceptance back, so that its breaks are open again. For admins."""
    return as_json(views.withdraw_acceptance(asked.id, reason=asked.reason))


@router.post("/waste/accept", dependencies=[Depends(require_csrf)], responses=describe_responses(WasteAcceptanceList))
def accept_waste(views: Scoped, period: ChosenPeriod, asked: AcceptWasteRequest) -> Response:
    """Takes findings out of the totals and the notifications. They are looked for in the period, by default the last
    30 days of the ledger. For admins.
    """
    return as_json(WasteAcceptanceList(views.accept_waste(period=period or views.last_days(30), **asked.model_dump())))


@router.post("/waste/withdraw", dependencies=[Depends(require_csrf)], responses=describe_responses(WasteAcceptance))
def withdraw_waste_acceptance(views: Scoped, asked: WithdrawRequest) -> Response:
    """Counts an accepted finding again. For admins."""
    return as_json(views.withdraw_waste_acceptance(asked.id, reason=asked.reason))


@router.post("/credits", dependencies=[Depends(require_csrf)], responses=describe_responses(Credit))
def credit(views: Scoped, asked: CreditRequest) -> Response:
    """Lowers a team's bill, or with `debit` raises it. For admins."""
    return as_json(views.credit(**asked.model_dump()))


@router.post("/reassign", dependencies=[Depends(require_csrf)], responses=describe_responses(ReassignResult))
def reassign(views: Scoped, period: ChosenPeriod, asked: ReassignRequest) -> Response:
    """Moves one workload's cost to another team or grant, or refunds it. For admins."""
    return as_json(views.reassign(period=period, **asked.model_dump()))


@router.post("/reassign/undo", dependencies=[Depends(require_csrf)], responses=describe_responses(ReassignResult))
def undo_reassignment(views: Scoped, asked: UndoRequest) -> Response:
    """Takes a reassignment back. For admins."""
    return as_json(views.undo_reassignment(asked.id, reason=asked.reason, dry_run=asked.dry_run))
