"""Chooses the statements that an export holds, and says what its reader should know about them."""

from collections.abc import Iterator, Sequence

from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import number
from gpuledger.core.period import parse_month
from gpuledger.core.times import month_after
from gpuledger.model.results.statements import Statement, split_by_team
from gpuledger.model.results.workload_costs import WorkloadCosts

# How each view that does not add up to the statement's total relates to it.
PARTIAL_VIEWS = {
    "days": "The days add up to the usage lines that have hours. The statement also has any shared cost, idle cost, "
    "adjustments and credits.",
    "workloads": "The workloads add up to the lines for held GPUs. The statement also has any unused reservations, "
    "shared cost, idle cost, adjustments and credits.",
}


class MonthChoice:
    """Months as people write them: 2026-11, or 2026-01..2026-11 with both ends included."""

    def __init__(self, given: Sequence[str]) -> None:
        self._ranges = [_range(text) for text in given]
        self.named = {first for first, last in self._ranges if first == last}
        self.is_everything = not given

    def among(self, known: Sequence[str]) -> list[str]:
        """Returns the chosen months. The month after a known one can be chosen too, as it may hold only adjustments."""
        possible = {*known, *map(month_after, known)}
        within = {month for month in possible for first, last in self._ranges if first <= month <= last}
        return sorted(possible if self.is_everything else within | self.named)


def _range(text: str) -> tuple[str, str]:
    try:
        ends = [parse_month(end) for end in text.split("..", 1)]
    except InputError:
        raise InputError(
            f"--month {text!r} is not a month. Write it as 2026-11, or a range as 2026-01..2026-11."
        ) from None
    if ends[-1] < ends[0]:
        raise InputError(f"--month {text} ends before it starts. Write {ends[-1]}..{ends[0]}.")
    return ends[0], ends[-1]


def select_team(statements: Sequence[Statement], team: str) -> list[Statement]:
    if own := [parts[team] for parts in map(split_by_team, statements) if team in parts]:
        return own
    teams = {summary.team for statement in statements for summary in statement.teams}
    choices = f" Teams that have one: {some_of(teams, 5)}." if teams else " No team has one; check --month."
    raise InputError(f"{team!r} has no statement in these months.{did_you_mean(team, teams) or choices}")


def findings_about(statements: Sequence[Statement]) -> Iterator[Finding]:
    for statement in statements:
        month = statement.month
        if statement.status == "open":
            message = f"{month} is still open, so its figures can change and its statements have no numbers."
            remedy = f"Export it again after: gpuledger close {month}"
            yield Finding("month_open", "warning", month, message, remedy)
        if unpriced := sum(summary.unpriced_gpu_hours for summary in statement.teams):
            message = f"{number(unpriced)} GPU-hours of {month} have no rate, so they are in no line and no day."
            remedy = "Add a [[rate]] or a [[pool]] for them. gpuledger report shows usage with or without a price."
            yield Finding("unpriced_not_exported", "warning", month, message, remedy)
        elif not statement.lines:
            message = f"The statement for {month} has no lines."
            yield Finding("month_empty", "warning", month, message, "Check --month, and that its data was ingested.")


def findings_about_view(view: str | None) -> Iterator[Finding]:
    if view in PARTIAL_VIEWS:
        yield Finding("part_of_statement", "info", view, PARTIAL_VIEWS[view], "The view `lines` has them all.")


def findings_about_workloads(workloads: Sequence[WorkloadCosts]) -> Iterator[Finding]:
    for month in (one.month for one in workloads if not one.as_billed):
        message = (
            f"{month} was closed by a release that stored no workloads. These come from today's data, under the "
            "settings of that close, and may not add up to its lines."
        )
        yield Finding("workloads_not_stored", "warning", month, message, "The lines have what was billed.")
