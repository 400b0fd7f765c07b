"""Adds up the outcomes of policies by policy and team."""

from collections.abc import Sequence
from fractions import Fraction

from gpuledger.actions.savings.outcome import Outcome
from gpuledger.billing.rules.apportion import apportion, as_money
from gpuledger.core.findings import Finding
from gpuledger.core.money import minor_digits
from gpuledger.core.times import HOUR_MS, Interval, to_datetime
from gpuledger.model.results.savings import SavingRow, Savings, SavingSums, SavingTable
from gpuledger.model.settings.schema import Settings


def build_savings(
    settings: Settings, during: Interval, applied: Sequence[Outcome], replayed: Sequence[Outcome]
) -> Savings:
    method = (
        f"These are estimates. A stop saves its GPUs until the workload is back, and for at most "
        f"{settings.actions.saving_cap}, at the price of a held GPU-hour. What was undone, and a hold on new work, "
        "save nothing. For a policy that is not enforced, only time that was measured as idle counts."
    )
    findings = []
    if any(one.saved_ms and one.price is None for one in (*applied, *replayed)):
        message = "Some of the GPUs have no rate, so their hours have no cost."
        findings.append(Finding("unpriced_usage", "info", "rate", message, "Add a [[rate]] to the settings."))
    digits = minor_digits(settings.currency)
    return Savings(
        start=to_datetime(during[0]),
        end=to_datetime(during[1]),
        currency=settings.currency,
        method=method,
        saved=_tabulate(applied, digits),
        would_save=_tabulate(replayed, digits),
        findings=findings,
    )


def _tabulate(outcomes: Sequence[Outcome], digits: int) -> SavingTable:
    groups: dict[tuple[str, str | None], list[Outcome]] = {}
    for one in sorted(outcomes, key=lambda one: (one.policy, one.subject.team or "")):
        groups.setdefault((one.policy, one.subject.team), []).append(one)
    exact = {key: cost * 10**digits for key, own in groups.items() if (cost := _exact_cost(own)) is not None}
    costs = dict(zip(exact, apportion(list(exact.values())), strict=True))
    rows: list[SavingRow] = [
        {"policy": policy, "team": team, **_add_up(own, costs.get((policy, team)), digits)}
        for (policy, team), own in groups.items()
    ]
    rows.sort(key=lambda row: (row["policy"], -(row["cost"] or 0), -(row["gpu_hours"] or 0)))
    return {"rows": rows, "totals": _add_up(outcomes, sum(costs.values()) if costs else None, digits)}


def _gpu_hours(outcome: Outcome) -> Fraction:
    return Fraction(repr(outcome.subject.gpus)) * (outcome.saved_ms or 0) / HOUR_MS


def _exact_cost(outcomes: Sequence[Outcome]) -> Fraction | None:
    costs = [one.price * _gpu_hours(one) for one in outcomes if one.price is not None]
    return sum(costs, Fraction()) if costs else None


def _add_up(outcomes: Sequence[Outcome], cost: int | None, digits: int) -> SavingSums:
    are_holds = bool(outcomes) and all(one.saved_ms is None for one in outcomes)
    return {
        "warnings": sum(one.is_warned for one in outcomes),
        "actions": sum(one.is_acted_on for one in outcomes),
        "undone": sum(one.is_undone for one in outcomes),
        "came_back": sum(one.came_back for one in outcomes),
        "gpu_hours": None if are_holds else round(float(sum(map(_gpu_hours, outcomes))), 6),
        "cost": None if cost is None else as_money(cost, digits),
    }
