"""Prices each team's usage under the four billing models (rule 14), and says who gains or loses by a switch."""

from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, cast

from msgspec import structs

from gpuledger.analysis.usage.usage import ReportLayout, build_report
from gpuledger.billing.pricing import measures
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.rules import models
from gpuledger.billing.rules.apportion import apportion, as_money
from gpuledger.books.bill import Bill
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.core.money import minor_digits
from gpuledger.core.times import Interval
from gpuledger.model.results.rows import COMPARED, ComparisonRow, ComparisonTotals
from gpuledger.model.results.usage import Comparison, Report
from gpuledger.model.settings.schema import BILLING_MODELS, BillingModel


def compare_models(billers: Mapping[BillingModel, Biller], period: Interval, where: Filter) -> Comparison:
    """Compares the bills that the billers give, of which there is one for each billing model."""
    pricing = billers["held"].pricing
    settings, reports, findings = pricing.settings, dict[str, Report](), dict[str, Finding]()
    first_day = times.local_date(period[0], settings.zone)
    is_a_month = period == times.month_interval(first_day, settings.zone)
    has_other_charges = settings.reservation or any(rule.spread for rule in settings.team)
    if has_other_charges and (where.keys or not is_a_month):
        message = "These are the costs of the teams' own usage, without shared cost and unused reservations."
        findings["holders_only"] = Finding("holders_only", "info", "period", message, "For those, give --month alone.")
    for model in BILLING_MODELS:
        try:
            biller = billers[model]
            reports[model] = build_report(
                biller, period, ReportLayout(["team"], where, (), None, checks_runs=not reports)
            )
            if has_other_charges and is_a_month and not where.keys:
                reports[model] = _add_other_charges(reports[model], Bill(biller, times.month_name(first_day)))
        except InputError as error:
            findings[model] = Finding("model_not_possible", "info", model, str(error), "")
        else:
            findings |= {finding.code: finding for finding in reports[model].findings if finding.code not in findings}
    last_day = times.local_date(min(period[1], max(pricing.now_ms, period[0] + 1)) - 1, settings.zone)
    current = models.terms_on(settings.billing, last_day, None).model
    base = reports.get(current, reports["held"])
    rows: dict[str, dict[str, Any]] = {
        row["team"]: {"team": row["team"], "held_gpu_hours": row["held_gpu_hours"]} for row in base.rows
    }
    totals: dict[str, Any] = {"held_gpu_hours": base.totals["held_gpu_hours"]}
    for model in BILLING_MODELS:
        by_team, total = _compare_reports(reports[model], base) if model in reports else ({}, None)
        totals[model] = total
        for team, row in rows.items():
            row[model] = by_team.get(team)
    return Comparison(
        start=base.start,
        end=base.end,
        model=base.model,
        currency=settings.currency,
        rows=cast(list[ComparisonRow], list(rows.values())),
        totals=cast(ComparisonTotals, totals),
        findings=list(findings.values()),
    )


def _add_other_charges(report: Report, bill: Bill) -> Report:
    """Returns the report with the unused reservations and the shared cost that statements also charge the teams."""
    rows: dict[str, dict[str, Any]] = {row["team"]: dict(row) for row in report.rows}
    totals: dict[str, Any] = dict(report.totals)
    for line in (one for one in bill.lines if one.charge in ("unused", "shared")):
        row = rows.setdefault(line.team, {**measures.holder_measures([]), "team": line.team, "cost": None})
        for own in (row, totals):
            own["cost"] = (own["cost"] or 0) + line.amount
    return structs.replace(report, rows=list(rows.values()), totals=totals)


def _compare_reports(report: Report, base: Report) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Returns each team's figures under another model, and the totals, compared with `base`.

    At fixed rates, billing by use takes in less than billing held hours. `change_at_same_total` is the change with all
    prices scaled so that the total stays the same.
    """
    digits, before = minor_digits(base.currency), {row["team"]: row["cost"] for row in base.rows}
    total, base_total = report.totals["cost"], base.totals["cost"]
    rows = sorted(report.rows, key=lambda row: row["team"])
    scaled: list[Decimal | None] = [None] * len(rows)
    if total and base_total is not None:
        exact = [Fraction(row["cost"] or 0) * Fraction(base_total) / Fraction(total) * 10**digits for row in rows]
        scaled = [as_money(units, digits) for units in apportion(exact)]
    by_team = {
        row["team"]: _compare_row(row, before.get(row["team"]), own) for row, own in zip(rows, scaled, strict=True)
    }
    return by_team, _compare_row(report.totals, base_total, base_total if total else None)


def _compare_row(row: Mapping[str, Any], before: Decimal | None, scaled: Decimal | None) -> dict[str, Any]:
    changes = [
        None if row["cost"] is None or before is None or cost is None else cost - before
        for cost in (row["cost"], scaled)
    ]
    return dict(
        zip(COMPARED, [row["billed_gpu_hours"], row["estimated_gpu_hours"], row["cost"], *changes], strict=True)
    )
