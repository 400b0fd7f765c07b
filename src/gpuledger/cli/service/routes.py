"""Says which route of the service answers each call of `Ledger`. A call that is not listed needs the ledger itself."""

from collections.abc import Mapping
from typing import NamedTuple


class Route(NamedTuple):
    """A call's keyword arguments become the parameters of the same names, and the service refuses any that it lacks."""

    path: str
    """The path under /api/v1. An argument that it names in braces goes there."""
    result: str
    """The public name of the result's type."""
    positional: tuple[str, ...] = ("period",)
    """The names of the arguments that commands give by position."""
    paged: str | None = None
    """The result's list, if the route gives it a page at a time."""
    renamed: Mapping[str, str] = {}
    """The parameter for each argument that has another name."""
    is_list: bool = False
    """Whether the call returns the list in `paged` alone, in which case `result` is the type of its items."""


ROUTES = {
    "report": Route("report", "Report", paged="rows"),
    "departments": Route("departments", "DepartmentTree"),
    "job": Route("job", "Job", ("name", "period")),
    "queue": Route("queue", "QueueReport", paged="rows"),
    "inference": Route("inference", "InferenceReport"),
    "waste": Route("waste", "WasteReport", paged="findings", renamed={"checks": "check"}),
    "capacity": Route("capacity", "CapacityReport"),
    "compare": Route("compare", "Comparison"),
    "rates": Route("rates", "BreakEvenRates"),
    "reconcile": Route("reconcile", "Reconciliation", paged="breaks"),
    "statement": Route("statements/{month}", "Statement", ("month",)),
    "changes": Route("changes", "Changes", ("month",)),
    "explain": Route("explain", "Explanation", ("line", "period")),
    "budget": Route("budget", "BudgetReport", ("month",)),
    "log": Route("log", "LogEntry", (), paged="entries", is_list=True),
    "act": Route("actions", "ActionRound", ()),
    "action_log": Route("actions/log", "ActionLog", paged="actions", renamed={"case_id": "id"}),
    "savings": Route("actions/saved", "Savings"),
    "faults": Route("faults", "HealthReport", renamed={"open_only": "open"}),
    "reliability": Route("reliability", "ReliabilityReport"),
    "proposed_credits": Route("faults/credits", "ProposedCredits"),
}
