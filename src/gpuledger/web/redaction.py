"""Cuts a result down to what some teams may see. Only `web.views` calls this.

Findings pass by a list of codes, so that a new kind stays hidden until someone has checked what it names.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from gpuledger.books.departments.statement import combine_reconciled, part_within
from gpuledger.core.findings import Finding, some_of
from gpuledger.model.departments import Reach
from gpuledger.model.results.inference import InferenceReport
from gpuledger.model.results.reconciliation import Break, BreakCode, Reconciliation
from gpuledger.model.results.service import NotFound
from gpuledger.model.results.statements import Statement, join_findings, split_by_team
from gpuledger.model.results.usage import BudgetReport, Comparison, Explanation, Job, QueueReport, Report
from gpuledger.model.results.waste import WasteFinding, WasteReport
from gpuledger.model.settings.schema import BILLING_MODELS

F = TypeVar("F", bound=Finding)
R = TypeVar("R", Report, QueueReport, Job, Explanation, InferenceReport)
# These findings are made from the teams' own rows alone, or are about nothing but times.
_OWN = {
    *("unpriced_usage", "before_books_start", "low_coverage", "estimated_hours", "estimated_split", "shared_gpus"),
    *("no_occupancy", "no_sm_activity", "no_utilization", "no_memory_used", "reservation_pod", "nothing_held"),
    *("period_not_ingested", "wait_unknown", "queue_not_current", "not_measured", "idle_not_confirmed"),
    *("changed_since_close", "budget_threshold", "budget_at_risk", "samples_expired", "reassigned"),
    *(
        "part_of_owner",
        "annotation_not_stored",
        "counters_missing",
        "idle_model",
        "model_unknown",
        "usage_factor_unknown",
        "billing_unknown",
    ),
}
# These list what else the fleet has, or name the ledger's folder.
_EMPTY = {"no_match", "empty_period", "no_data"}
_ASK_THE_ADMINS = "Whoever runs the fleet can put this right."
_NOTHING_TO_DO = "There is nothing that you need to do."
_TENANT_REMEDIES = {
    "before_books_start": _NOTHING_TO_DO,
    "reassigned": _NOTHING_TO_DO,
    "shared_gpus": _NOTHING_TO_DO,
    "samples_expired": "The hours and the cost are not affected.",
    "estimated_hours": "Gaps are filled with the workload's mean for the month, or else with that of the GPU model.",
    "holders_only": "Choose one whole month, with no filter, to include them.",
    "nothing_held": "It ran at another time, or has not had a node yet.",
    "part_of_owner": "Ask for that name to see all of its pods and restarts.",
    "idle_model": "Scale it to zero, or remove it.",
    "changed_since_close": "The difference is on a later statement, as an adjustment.",
    "budget_threshold": "Use less, or ask for a larger budget.",
    "budget_at_risk": "Use less, or ask for a larger budget.",
}
_BREAK_MESSAGES: dict[BreakCode, str] = {
    "overbooked": "More GPUs were held than there are",
    "unowned_work": "It is not known who held some GPUs",
    "unknown_share": "The part of a GPU that was held is a guess",
    "missing_data": "Some of the data that the bill is made from is missing",
    "counted_twice": "Some usage may be counted twice",
    "doubtful_source": "The records leave some usage in doubt",
}
_RULES = {
    "team": "The rule that makes this usage the team's.",
    "rate": "The rate for this hardware and holder.",
    "pool": "A pool, divided over all who used this hardware.",
    "asset": "The cost of owned hardware, divided over all who used it.",
    "cloud_node": "The price of a cloud node, which is paid for while it exists.",
    "reservation": "A reservation of the team's.",
}


def redact_findings(findings: Iterable[F]) -> list[F]:
    """Returns the findings whose codes are on the allow-list, with remedies that a tenant can act on."""
    return [_address_to_tenant(finding) for finding in findings if finding.code in _OWN | _EMPTY]


def _address_to_tenant(finding: F) -> F:
    """Returns a finding with a remedy that a tenant can follow.

    A tenant can pass no flag and change no setting, so the admins' remedies are of no use to it.
    """
    if finding.code in _EMPTY:
        message, remedy = "Nothing in this period is yours and matches.", "Try another period, or fewer filters."
        return replace(finding, code="no_match", message=message, remedy=remedy)
    return replace(finding, remedy=_TENANT_REMEDIES.get(finding.code, _ASK_THE_ADMINS))


def redact_breaks(result: Reconciliation) -> Reconciliation:
    """Writes each break's text again, since it can name other teams. `result` must be made of the teams' own stakes."""

    def redact(one: Break) -> Break:
        touches = f" This touches {some_of(one.workloads)}." if one.workloads else ""
        message = f"{_BREAK_MESSAGES[one.code]} {'on ' + one.node if one.node else 'in ' + one.cluster}.{touches}"
        return replace(one, message=message, remedy=_ASK_THE_ADMINS, acceptance=None)

    return replace(result, breaks=[redact(one) for one in result.breaks])


def redact_result(result: R) -> R:
    """Returns a result that was made of the teams' own rows, with only the findings that a tenant may see."""
    return replace(result, findings=redact_findings(result.findings))


def redact_explanation(explained: Explanation) -> Explanation:
    """Hides the text of the rules, which can name other teams, a pool's whole amount, or a file."""
    rules = [rule | {"place": rule["kind"], "rule": _RULES.get(rule["kind"], "")} for rule in explained.rules]
    return replace(redact_result(explained), rules=rules)


def redact_waste(report: WasteReport, teams: frozenset[str]) -> WasteReport:
    """Keeps the teams' own findings and the allowed general ones. `report` must be made of the teams' usage alone."""
    general = redact_findings(finding for finding in report.findings if finding.team is None)
    own = [_without_commands(finding) for finding in report.findings if finding.team in teams]
    accepted = [_without_reason(finding) for finding in report.accepted if finding.team in teams]
    return replace(report, findings=[*own, *general], accepted=accepted)


def redact_job(job: Job) -> Job:
    return replace(redact_result(job), waste=[_without_reason(finding) for finding in job.waste])


def _without_reason(finding: WasteFinding) -> WasteFinding:
    """Hides who accepted a finding and why, since an admin's reason can name other teams."""
    acceptance = finding.acceptance and replace(finding.acceptance, reason="", user="")
    return replace(_without_commands(finding), acceptance=acceptance)


def _without_commands(finding: WasteFinding) -> WasteFinding:
    """Keeps the sentences of a remedy that name none of gpuledger's commands, which a tenant may have no way to run."""
    kept = (sentence for sentence in re.split(r"(?<=\.) ", finding.remedy) if "`gpuledger" not in sentence)
    return replace(finding, remedy=" ".join(kept) or _ASK_THE_ADMINS)


def redact_budgets(fleet: BudgetReport, parts: Sequence[BudgetReport]) -> BudgetReport:
    """Joins the teams' own budget reports, which are `parts`. Only the month and the currency come from `fleet`."""
    none = Finding("no_budget", "info", "budget", f"No budget is in force in {fleet.month}.", "Ask an administrator.")
    findings = redact_findings(dict.fromkeys(finding for part in parts for finding in part.findings))
    return replace(fleet, rows=[row for part in parts for row in part.rows], findings=findings if parts else [none])


def redact_comparison(fleet: Comparison, teams: frozenset[str]) -> Comparison:
    """Keeps the teams' rows. `change_at_same_total` is left out, since it gives away how the fleet's totals compare."""
    own_rows: list[Mapping[str, Any]] = [row for row in fleet.rows if row["team"] in teams]
    rows = [
        {**row, **{model: row[model] and row[model] | {"change_at_same_total": None} for model in BILLING_MODELS}}
        for row in own_rows
    ]
    totals: dict[str, Any] = {"held_gpu_hours": _sum(row["held_gpu_hours"] for row in rows)}
    for model in BILLING_MODELS:
        parts = [row[model] for row in rows if row[model]]
        totals[model] = {name: _sum(part[name] for part in parts) for name in parts[0]} if parts else None
    findings = [
        replace(one, message=f"Cannot bill by {one.subject} hours: the ledger lacks the signal for them.")
        for one in fleet.findings
        if one.code == "model_not_possible"
    ]
    findings += [one for one in fleet.findings if one.code in ("holders_only", "period_not_ingested")]
    findings = [_address_to_tenant(finding) for finding in findings]
    # With no rows of their own, the findings would tell whether the filter matched someone else's.
    return replace(fleet, rows=rows, totals=totals, findings=findings if rows else [])


def join_statements(month: str, parts: Sequence[Statement], teams: frozenset[str]) -> Statement:
    """Joins the statements of a caller's teams into one."""
    if not parts:
        raise NotFound(f"The statement of {month} has nothing for {' or '.join(map(repr, sorted(teams)))}.")
    return replace(
        parts[0],
        team=", ".join(part.team or "" for part in parts),
        total=sum((part.total for part in parts), Decimal()),
        previous_total=_sum(part.previous_total for part in parts),
        lines=[line for part in parts for line in part.lines],
        teams=[summary for part in parts for summary in part.teams],
        days=[day for part in parts for day in part.days],
        findings=join_findings(parts),
        reconciliation=combine_reconciled([part.reconciliation for part in parts if part.reconciliation]) or UNSET,
    )


def cut_statement(statement: Statement, reach: Reach, stayed: frozenset[str], team: str | None) -> Statement:
    """Returns the part of a statement that is within the reach or, with `team`, that team's lines in it."""
    part = part_within(statement, reach, stayed)
    if part and team is not None:
        part = split_by_team(part).get(team)
    if part is None:
        names = [team] if team else sorted(reach.departments)
        raise NotFound(f"The statement of {statement.month} has nothing for {' or '.join(map(repr, names))}.")
    return part


def _sum(values: Iterable[Any]) -> Any:
    known = [value for value in values if value is not None]
    return round(sum(known), 9) if known and isinstance(known[0], float) else sum(known) if known else None
