"""The routes about the hardware's faults and repairs, and the credits that they call for."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from gpuledger.model.results.faults import HealthReport, ProposedCredits, Repair
from gpuledger.model.results.reliability import ReliabilityReport
from gpuledger.model.results.statements import Credit
from gpuledger.web import limits
from gpuledger.web.dependencies import ChosenPeriod, Scoped, require_csrf
from gpuledger.web.openapi import describe_list, describe_responses
from gpuledger.web.responses import as_json
from gpuledger.web.routes.parameters import Where
from gpuledger.web.tables.lists import Listed

router = APIRouter(prefix="/api/v1", generate_unique_id_function=lambda route: route.name)
_CHANGES = [Depends(require_csrf)]


class RepairRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    nodes: str = Field(min_length=1, max_length=1000, description="A node or a host list.", examples=["gpu001"])
    note: str = Field(min_length=1)
    gpu: str | None = Field(None, max_length=200, description="The UUID of the one card that was repaired.")
    cluster: str | None = Field(None, max_length=1000)
    at: str | None = Field(None, max_length=40, description="When it was done, if not just now.")


class RepairList(Struct):
    repairs: list[Repair]


class AcceptCreditsRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    ids: list[str] = Field(min_length=1, max_length=limits.PAGE_ROWS, examples=[["all"]])


class CreditList(Struct):
    credits: list[Credit]


@router.get("/faults", responses=describe_list(HealthReport))
def faults(
    views: Scoped,
    listed: Listed,
    period: ChosenPeriod,
    where: Where = None,
    open_only: Annotated[bool, Query(alias="open", description="Leave out the faults that have ended.")] = False,
) -> Response:
    """Each node's health and faults, at the end of the period or else now. Not for tenants."""
    return listed.respond(views.faults(period, where=where or (), open_only=open_only), "nodes")


@router.get("/reliability", responses=describe_list(ReliabilityReport))
def reliability(views: Scoped, listed: Listed, period: ChosenPeriod, where: Where = None) -> Response:
    """Availability, MTBF and MTTR, the causes of failures, the lemon nodes, and what failures cost. Not for tenants."""
    return listed.respond(views.reliability(period, where=where or ()), "nodes")


@router.post("/repairs", dependencies=_CHANGES, responses=describe_responses(RepairList))
def repair(views: Scoped, asked: RepairRequest) -> Response:
    """Records a repair, which ends the earlier faults of some nodes or of one card. For admins."""
    return as_json(RepairList(views.repair(**asked.model_dump())))


@router.get("/faults/credits", responses=describe_list(ProposedCredits))
def proposed_credits(views: Scoped, listed: Listed, period: ChosenPeriod) -> Response:
    """The credits that are proposed for lost work and for hours on bad hardware. Not for tenants."""
    return listed.respond(views.proposed_credits(period or views.whole_period), "rows")


@router.post("/faults/credits/accept", dependencies=_CHANGES, responses=describe_responses(CreditList))
def accept_credits(views: Scoped, period: ChosenPeriod, asked: AcceptCreditsRequest) -> Response:
    """Credits what is due of some proposals, or of `all` in the period. A repeat adds nothing. For admins."""
    return as_json(CreditList(views.accept_credits(asked.ids, period or views.whole_period)))
