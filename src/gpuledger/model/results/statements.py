"""Statements and their lines. A closed month is stored in these shapes: fields may only be added, with defaults."""

from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from gpuledger.core.findings import Finding
from gpuledger.core.formatting import time_range
from gpuledger.model.results.base import Result, describe_basis
from gpuledger.model.results.changes import Change, add_changes, explain_change
from gpuledger.model.results.mailing import Mailing
from gpuledger.model.results.reconciliation import Break, ReconciledPart
from gpuledger.model.results.workload_costs import Spender

LineKind = Literal["usage", "adjustment", "credit"]
# `gpus` is for GPUs that were held, and `unused` for reserved ones that were not. `shared` is a part of a shared team's
# cost, and `idle` is what no team pays of a pool.
Charge = Literal["gpus", "unused", "shared", "idle"]
Cause = Literal["data", "settings", "rules", "reassignment"]
PLATFORM = "(platform)"


class StatementLine(Struct, frozen=True, kw_only=True):
    id: str
    kind: LineKind
    charge: Charge | None = None
    """A credit has no charge."""
    team: str
    cost_centre: str | None = None
    cluster: str | None = None
    gpu_model: str | None = None
    description: str
    held_gpu_hours: float | None = None
    billed_gpu_hours: float | None = None
    """Held and billed hours are this cost centre's part. In an adjustment they are the change."""
    rate: Decimal | None = None
    """The price of a billed GPU-hour. A price from a pool is given to 12 decimals."""
    list_rate: Decimal | None = None
    """The hardware's rate for a holder that no `match` picks out, if there is such a rate and no pool."""
    amount: Decimal
    corrects: str | None = None
    """The closed month that an adjustment or a credit is for."""
    cause: Cause | None = None
    department_path: str | UnsetType = UNSET
    """The department that the team was in at the time of use, with those above it, such as `science > physics`."""
    rate_name: str | UnsetType = UNSET
    """The name of the rate, and of the asset, pool or cloud nodes that set the price, where they have one."""
    service_units: float | UnsetType = UNSET
    service_unit_rate: Decimal | UnsetType = UNSET
    """A line that is priced in service units has these. Its `rate` is then what a GPU-hour came to, on average."""
    served_model: str | UnsetType = UNSET
    input_tokens: int | UnsetType = UNSET
    output_tokens: int | UnsetType = UNSET
    """A share of a model's cost has these. On the serving team's line, the tokens are negative like the amount."""


class LineDay(Struct, frozen=True, kw_only=True):
    """One day of a `usage` line that has hours. The days of such a line add up to the line."""

    line: str
    day: date
    held_gpu_hours: float
    billed_gpu_hours: float
    effective_gpu_hours: float | None
    coverage: float | None
    amount: Decimal


class TopWorkload(Struct, frozen=True, kw_only=True):
    """One of a team's costliest workloads in the month."""

    workload: str
    namespace: str | None
    cluster: str
    held_gpu_hours: float
    billed_gpu_hours: float
    busy_gpu_hours: float | None
    coverage: float | None
    cost: Decimal | None
    user: str | UnsetType | None = UNSET
    job_name: str | UnsetType | None = UNSET
    """The job's name, or the pod's owner. This and `user` are set where the team's `users` are."""


class TeamSummary(Struct, frozen=True, kw_only=True):
    team: str
    number: str | None
    """The statement's number, once the month is closed."""
    total: Decimal
    held_gpu_hours: float
    busy_gpu_hours: float | None
    effective_gpu_hours: float | None
    billed_gpu_hours: float
    estimated_gpu_hours: float
    unpriced_gpu_hours: float
    coverage: float | None
    previous_total: Decimal | None
    previous_held_gpu_hours: float | None
    """This and `previous_total` are last month's, or None if the team had nothing then."""
    top_workloads: list[TopWorkload]
    reconciliation: ReconciledPart | UnsetType = UNSET
    change: Change | UnsetType = UNSET
    """Why the total differs from last month's. It is unset if no team had anything then."""
    reassignments: list[str] | UnsetType = UNSET
    """A sentence for each workload of the month that was moved to or from the team, or refunded."""
    users: list[Spender] | UnsetType = UNSET
    jobs: list[Spender] | UnsetType = UNSET
    """This and `users` take a reading of every workload, so the whole fleet's open statement lacks them."""


class Statement(Result, frozen=True, kw_only=True):
    month: str
    status: Literal["open", "closed"]
    provisional: bool
    """Whether the month has not ended yet."""
    team: str | None = None
    """The team, if this is one team's part of the statement."""
    department: str | UnsetType = UNSET
    """The department, if this is one department's part of the statement."""
    start: datetime = field(name="from")
    end: datetime = field(name="to")
    timezone: str
    model: str
    currency: str
    issuer: str
    total: Decimal
    previous_total: Decimal | None
    closed_at: datetime | None = None
    closed_by: str | None = None
    forced_reason: str | None = None
    checksum: str | None = None
    lines: list[StatementLine]
    teams: list[TeamSummary]
    days: list[LineDay]
    findings: list[Finding]
    reconciliation: ReconciledPart | UnsetType = UNSET
    breaks: list[Break] | UnsetType = UNSET
    """In a month closed under ledger format 1, this and `reconciliation` are unset, and absent from the JSON."""

    @property
    def basis(self) -> str:
        """What the month was billed by, in words."""
        in_service_units = {line.service_units is not UNSET for line in self.lines if line.rate is not None}
        return describe_basis(self.model, False in in_service_units, True in in_service_units)


class Closing(Result, frozen=True, kw_only=True):
    """The outcome of an attempt to close a month."""

    outcome: Literal["closed", "already_closed", "refused", "would_close"]
    statement: Statement
    findings: list[Finding]
    """The findings of severity `error` are the reasons for a refusal."""
    settings: str | None = None
    """A text that says which settings were used, or None if the month was closed already."""
    mailing: Mailing | None = None
    """What became of the teams' statements, if they were to be mailed."""


class Credit(Result, frozen=True, kw_only=True):
    id: int
    month: str
    team: str
    amount: Decimal
    """The amount as it is on the statement: negative if it lowers the bill."""
    currency: str
    reason: str
    corrects: str | None
    reference: str | None
    usage: dict[str, list[str]] = field(default_factory=dict)
    """For each key, the globs of the usage that the credit refunds. If it is empty, the credit is for the team."""


class LogEntry(Result, frozen=True, kw_only=True):
    """One entry of the log of who changed the books."""

    at: datetime
    user: str
    action: Literal[
        "settings",
        "accept",
        "withdraw",
        "close",
        "credit",
        "reassign",
        "mail",
        "retract",
        "expire",
        "rename",
        "repair",
        "discard",
        "restore",
        "move",
        "token",
        "undo",
        "trip",
        "reset",
    ]
    subject: str
    detail: str


def has_moved_team(lines: Iterable[StatementLine]) -> bool:
    """Tells whether some team has lines in two departments, which only their department then tells apart."""
    places = {(line.team, line.department_path) for line in lines}
    return len(places) > len({team for team, _ in places})


def part_of_statement(line: StatementLine) -> str:
    """Returns what a line is summed under: its charge, `adjustments` or `credits`."""
    return {"adjustment": "adjustments", "credit": "credits"}.get(line.kind) or line.charge or "gpus"


def describe_difference(statement: Statement) -> str | None:
    """Returns the sentence that says why the total differs from last month's, if there is one to compare with."""
    changes = [summary.change for summary in statement.teams if summary.change]
    whole = add_changes(changes)
    is_departments = statement.department and not statement.team
    has_last_month = statement.previous_total is not None if is_departments else bool(changes)
    if not has_last_month:
        return None
    before = whole.total_before if statement.previous_total is None else statement.previous_total
    rest = (statement.total - whole.total_after) - (before - whole.total_before)
    other_teams = {"joined_or_left" if is_departments else "left": rest}
    return explain_change(whole, statement.month, statement.currency, statement.provisional, **other_teams)


def findings_for_team(statement: Statement, team: str) -> list[Finding]:
    """Returns the warning that data is missing, which names only times, for a team's statement.

    The statement is the fleet's, which has the breaks, or one that was joined from those of several teams.
    """
    remedy = "Usage that is ingested after the month is closed is billed as an adjustment."
    if of_fleet := [one for one in statement.findings if one.code == "period_not_ingested"]:
        return [replace(one, remedy=remedy) for one in of_fleet]
    still_open = (one for one in statement.breaks or () if not one.accepted)
    if gaps := [one for one in still_open if one.code == "missing_data" and team in one.teams]:
        during = time_range(min(one.start for one in gaps), max(one.end for one in gaps), statement.timezone)
        message = f"The bill of {team} may be incomplete, since a source has gaps within {during}."
        return [Finding("source_has_gaps", "warning", team, message, remedy)]
    return [one for one in statement.findings if (one.code, one.subject) == ("source_has_gaps", team)]


def join_findings(parts: Iterable[Statement]) -> list[Finding]:
    """Returns the findings of several teams' statements, each of them once."""
    return list(dict.fromkeys(finding for part in parts for finding in part.findings))


def split_by_team(statement: Statement) -> dict[str, Statement]:
    """Returns each team's own statement, which holds nothing of another team or of the fleet."""
    lines: dict[str, list[StatementLine]] = {summary.team: [] for summary in statement.teams}
    days: dict[str, list[LineDay]] = {team: [] for team in lines}
    team_of = {line.id: line.team for line in statement.lines}
    for line in statement.lines:
        lines[line.team].append(line)
    for day in statement.days:
        days[team_of[day.line]].append(day)
    return {
        summary.team: replace(
            statement,
            team=summary.team,
            total=summary.total,
            previous_total=summary.previous_total,
            forced_reason=None,
            lines=lines[summary.team],
            teams=[summary],
            days=days[summary.team],
            findings=findings_for_team(statement, summary.team),
            reconciliation=summary.reconciliation,
            breaks=UNSET,
        )
        for summary in statement.teams
    }
