"""The settings for budgets."""

from datetime import date
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuledger.model.settings.types import Dated, Match, Name

BudgetUnit = Literal["money", "gpu_hours", "service_units"]
LIMIT_KEYS = ("amount", "gpu_hours", "service_units")


class TopUp(Struct, frozen=True, kw_only=True):
    """An addition to a budget's limit."""

    on: date
    """The day of the top-up. It adds to the limit of the month or the period that this day is in."""
    add: Decimal
    """What is added, in the budget's own unit."""
    to: Name | None = None
    """The one team or department that gets it, if the budget is for a glob of them. Without it, each does."""


class Budget(Dated, frozen=True, kw_only=True):
    """A limit that spending is compared with. A budget has one of `amount`, `gpu_hours`, `service_units` and `csv`."""

    name: Name | None = None
    """What the budget is called in reports and notifications."""
    team: Name | None = None
    """A glob of teams, each of which gets a budget of its own. With no `team`, `department` or `match`, it is the
    fleet's."""
    department: Name | None = None
    """A glob of departments at any level, each of which gets one budget for all the teams under it."""
    match: Match = {}
    """Globs that limit the budget to some usage. The keys are a rate's, and `gpu_model`."""
    amount: Decimal | None = None
    """The limit in money."""
    gpu_hours: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    """The limit in billed GPU-hours."""
    service_units: Annotated[float, Meta(gt=0, le=1e15)] | None = None
    """The limit in service units."""
    csv: Name | None = None
    """The path of a CSV file, from the settings' folder. Each of its rows becomes a budget or a top-up."""
    per: Literal["month", "period"] = "month"
    """Whether the limit is for each month, or for the whole period from `from` to `until`."""
    carry_over: bool = False
    """Whether what is not spent is added to the next month, or to the same holder's budget that starts on `until`."""
    top_up: tuple[TopUp, ...] = ()
    """Additions to the limit."""
    thresholds: tuple[Annotated[float, Meta(gt=0, le=10)], ...] = (0.8, 1.0)
    """The fractions of the limit at which a warning is given."""

    @property
    def unit(self) -> BudgetUnit:
        return "gpu_hours" if self.gpu_hours else "service_units" if self.service_units else "money"

    @property
    def holders(self) -> str | None:
        """The glob of the teams or the departments that each have this budget."""
        return self.team or self.department

    @property
    def conditions(self) -> Match:
        """All that the usage must match, apart from the team."""
        return {**self.match, "department": self.department} if self.department else self.match

    @property
    def scope(self) -> tuple[object, ...]:
        """What the budget is of. A budget carries over only into one with the same scope."""
        return self.team, self.department, self.unit, repr(sorted(self.match.items()))

    def is_for(self, holder: str) -> bool:
        return self.holders is not None and (holder == self.holders or fnmatchcase(holder, self.holders))
