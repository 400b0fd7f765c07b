"""Reads a page's scope from its address: the period, the team and the filters.

A page asks for the scope with the keys that its figures can be filtered on. Any other filter is still carried to the
next page, and the heading says that it does not apply here.
"""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Query, Request

from gpuledger.billing.pricing.keys import check_key
from gpuledger.core.period import Period
from gpuledger.model.keys import CAPACITY_KEYS, REPORT_KEYS, WASTE_KEYS, is_prefixed
from gpuledger.web.dependencies import ChosenPeriod
from gpuledger.web.pages.links import Links


@dataclass(frozen=True)
class PageScope:
    """What the reader chose, as the views take it."""

    period: Period | None
    team: str | None
    where: dict[str, str]
    """The filters other than the team."""


def exactly(**names: str | None) -> dict[str, str]:
    """Returns a filter for exactly these names, escaped because a report reads its filter as globs."""
    return {key: glob.escape(name) for key, name in names.items() if name}


def scope_with(keys: Sequence[str], *, labels: bool = False) -> Any:
    """Returns the dependency that gives a `PageScope` with the filters on these keys, and if asked on any label."""

    async def read(request: Request, period: ChosenPeriod, team: str = "") -> PageScope:
        filters = Links(request).filters
        for key in filters:
            check_key(key, "A filter")
        applied = {key: name for key, name in filters.items() if key in keys or (labels and is_prefixed(key))}
        request.state.applied_filters = {*applied}
        return PageScope(period, team or None if "team" in keys else None, exactly(**applied | {"team": None}))

    return Depends(read)


UsageScope = Annotated[PageScope, scope_with(REPORT_KEYS, labels=True)]
WasteScope = Annotated[PageScope, scope_with(WASTE_KEYS, labels=True)]
HardwareScope = Annotated[PageScope, scope_with(CAPACITY_KEYS)]
TeamScope = Annotated[PageScope, scope_with(["team"])]


async def _own_cluster(own: Annotated[str, Query(alias="in")] = "", cluster: str = "") -> str:
    return own or cluster


# The cluster of the node or the workload that a page is about, or "" if the address does not say.
OwnCluster = Annotated[str, Depends(_own_cluster)]


async def read_dates(request: Request) -> None:
    """Turns the two boxes of the form for dates into a period, and redirects to that.

    The boxes are `first_day` and `last_day`, and both days count. If they give no period, the page is shown in the
    period that it had, with a hint in the form. An address whose `from` and `to` give none is treated in the same way.
    """
    links = Links(request)
    first, last = (_day(links.asked.get(key)) for key in ("first_day", "last_day"))
    start, end = (_day(links.period.get(key)) for key in ("from", "to"))
    if first and last and first <= last:
        _redirect(links.during({"from": str(first), "to": str(last + timedelta(days=1))}))
    elif start and end and start >= end:
        _redirect(links.here(**{"from": None, "to": None}, first_day=start, last_day=end))


def _day(text: str | None) -> date | None:
    """Returns the day, or None if the text is not a day in the years that a period can have."""
    try:
        return date.fromisoformat(text) if text and re.match(r"19[7-9]\d-|2[01]\d\d-", text) else None
    except ValueError:
        return None


def _redirect(address: str) -> None:
    raise HTTPException(303, "The page has another address.", {"Location": address})
