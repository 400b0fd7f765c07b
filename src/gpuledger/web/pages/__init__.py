"""The pages, one in each module. They are filled from the caller's `Views` and from nothing else."""

from fastapi import APIRouter, Depends

from gpuledger.web.pages import (
    capacity,
    explain,
    fleet,
    health,
    node,
    person,
    search,
    statements,
    team,
    usage,
    waste,
    workload,
)
from gpuledger.web.pages.admin import month_end, records
from gpuledger.web.pages.books import changes, departments, reconciliation
from gpuledger.web.pages.error import error_page
from gpuledger.web.pages.operations import actions, hardware, inference
from gpuledger.web.pages.scope import read_dates

__all__ = ["error_page", "router"]

router = APIRouter(include_in_schema=False, dependencies=[Depends(read_dates)])
for _page in (fleet, team, usage, person, workload, node, capacity, waste, statements, explain, health, search):
    router.include_router(_page.router)
for _page in (changes, departments, reconciliation, actions, hardware, inference, month_end, records):
    router.include_router(_page.router)
