"""The usage report, which says what each holder held, used and owes."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cache
from operator import itemgetter
from typing import Any, cast

from gpuledger.analysis.usage.department_costs import cost_of_rows, involves_departments
from gpuledger.analysis.usage.findings import fleet_findings, holder_findings, require_signal
from gpuledger.analysis.usage.places import add_places
from gpuledger.analysis.usage.run_findings import run_findings
from gpuledger.billing.pricing import costs, measures
from gpuledger.billing.pricing.keys import Filter
from gpuledger.billing.pricing.lookup.exported_metadata import find_unseen_keys
from gpuledger.billing.pricing.parts import suits_parts
from gpuledger.billing.pricing.pool_findings import energy_findings, pool_findings
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.pricer import Biller, rounded_totals
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.billing.rules import models
from gpuledger.billing.rules.apportion import as_money, as_rate
from gpuledger.core import times
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.money import minor_digits
from gpuledger.core.source_names import FIRST_INGEST, has_history, ingest_command
from gpuledger.core.times import HOUR_MS, Interval, rfc3339
from gpuledger.ledger.store import Snapshot
from gpuledger.model.keys import ANNOTATION_PREFIX, TIME_KEYS
from gpuledger.model.measures import REPORT_COLUMNS, FleetMeasures, utilization_of_row
from gpuledger.model.object_metadata import is_stored, metadata_names
from gpuledger.model.results.rows import ReportRow, ReportTotals
from gpuledger.model.results.usage import Report
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import Status

# Rows can be sorted by this, though it is worked out from their columns.
_UTILIZATION = "utilization"


@dataclass(frozen=True)
class ReportLayout:
    """How a report is to be grouped, filtered, sorted and cut short."""

    by: Sequence[str]
    where: Filter
    sort: Sequence[str]
    limit: int | None
    checks_runs: bool = True
    """Whether to look for what is wrong with Slurm's records, which no billing model changes."""
    lists_unheld: bool = False
    """Whether hardware that nobody held has a row too. The keys in `by` must then all be of hardware."""


def build_report(biller: Biller, period: Interval, layout: ReportLayout) -> Report:
    """Returns the report on the usage and cost of a period, with its totals and findings."""
    snapshot, pricing = biller.snapshot, biller.pricing
    settings, where = pricing.settings, layout.where
    order = sort_order(layout.by, layout.sort)
    keys = [*layout.by, *where.keys]
    # Only held usage has parts, and the filter goes by whole groups.
    parts = [key for key in layout.by if suits_parts(key) and key not in where.keys and not layout.lists_unheld]
    charges, now_ms = biller.charges(period, [key for key in keys if key not in parts], parts), pricing.now_ms
    everything = charges.fleet
    lines = _apply_filter(everything, where)
    held = measures.with_status(lines, Status.HELD)
    # What one team pays of a pool depends on all the others.
    require_signal(charges.held if charges.divisions else held)
    rows, cost = _price_rows(charges.held, held, layout, settings.currency)
    if layout.lists_unheld:
        rows += _unheld_rows(lines, held, layout.by, settings.currency)
    rows = _sort_rows(rows, order)
    totals: dict[str, Any] = dict.fromkeys(
        (*REPORT_COLUMNS, *FleetMeasures.__annotations__, "unused_cost", "idle_cost")
    )
    findings = list(holder_findings(held))
    if held or (lines and not where.picks_holders):
        totals |= measures.priced_measures(held, cost, settings.currency)
        if not held and (pricing.rate is not None or settings.rate) and measures.with_status(lines, Status.FREE):
            totals["cost"] = as_money(0, minor_digits(settings.currency))
        if not where.picks_holders:
            totals |= measures.fleet_measures(lines, bool(settings.inventory))
            findings += fleet_findings(snapshot, lines, bool(settings.inventory))
        findings += not_ingested(snapshot, pricing, (period[0], min(period[1], now_ms)))
    else:
        findings.append(_no_match(everything, where) if everything else _empty_period(snapshot, pricing, period))
    findings += _unstored_annotations(keys, settings)
    if not where.keys:
        if layout.checks_runs:
            findings = list(add_places(findings, snapshot, period, settings.timezone))
        findings += [
            *(run_findings(snapshot, period) if layout.checks_runs else ()),
            *pool_findings(charges, bool(settings.inventory)),
            *energy_findings(charges.divisions, settings),
            *(find_unseen_keys(snapshot, settings, period) if held else ()),
        ]
        _, unused, idle = (as_money(units, minor_digits(settings.currency)) for units in rounded_totals(charges))
        totals |= {"unused_cost": unused or None, "idle_cost": idle or None}
    first_day = times.local_date(period[0], settings.zone)
    used = {line.terms.model for line in held} or {models.terms_on(settings.billing, first_day, pricing.model).model}
    return Report(
        start=times.to_datetime(period[0]),
        end=times.to_datetime(period[1]),
        model=used.pop() if len(used) == 1 else "mixed",
        currency=settings.currency,
        provisional=any(one.is_running for _, one in charges.divisions),
        rates=_distinct_rates([line for line in held if not line.in_service_units], settings.currency),
        service_unit_rates=_distinct_rates([line for line in held if line.in_service_units], settings.currency),
        by=list(layout.by),
        rows=rows[: layout.limit],
        omitted_rows=len(rows) - len(rows[: layout.limit]),
        totals=cast(ReportTotals, totals),
        findings=findings,
    )


def _price_rows(
    fleet_held: Sequence[PricedUsage], held: Sequence[PricedUsage], layout: ReportLayout, currency: str
) -> tuple[list[Any], int]:
    """Returns the rows for the usage that the filter lets through, and their cost in minor units."""
    if not involves_departments([*layout.by, *layout.where.keys]):
        cost = part_of_fleet_cost(fleet_held, layout.where)
        return measures.priced_rows(held, layout.by, currency, cost), cost
    units = cost_of_rows(fleet_held, layout.where, layout.by)
    rows: list[Any] = measures.priced_rows(held, layout.by, currency)
    for row in rows:
        if row["cost"] is not None:
            row["cost"] = as_money(units[tuple(row[key] for key in layout.by)], minor_digits(currency))
    return rows, units.total()


def _unheld_rows(
    lines: Sequence[PricedUsage], held: Sequence[PricedUsage], by: Sequence[str], currency: str
) -> list[Any]:
    unheld = {line.values_of(by) for line in lines} - {line.values_of(by) for line in held}
    nothing = {**measures.holder_measures([]), "cost": as_money(0, minor_digits(currency))}
    return [dict(zip(by, key, strict=True)) | nothing for key in measures.in_key_order(unheld)]


def _unstored_annotations(keys: Sequence[str], settings: Settings) -> Iterator[Finding]:
    for key in dict.fromkeys(key for key in keys if key.startswith(ANNOTATION_PREFIX)):
        name = key.removeprefix(ANNOTATION_PREFIX)
        if not is_stored(name, metadata_names(settings).pod_annotations):
            yield Finding(
                "annotation_not_stored",
                "warning",
                key,
                f"Ingests do not store the annotation {name} of pods, since no setting names it.",
                "Add it to telemetry.annotations in the settings, and ingest the period again.",
            )


def part_of_fleet_cost(held: Sequence[PricedUsage], where: Filter) -> int:
    """Returns the cost of what the filter lets through, in minor units.

    It is rounded among the whole fleet's costs, so a team that asks for its own rows pays what it pays in the fleet's
    report.
    """
    groups = list(measures.grouped(held, where.keys).values())
    shares = costs.shares_of_cost(groups)
    return sum(share for lines, share in zip(groups, shares, strict=True) if where.admits(lines[0].values))


def _apply_filter(lines: list[PricedUsage], where: Filter) -> list[PricedUsage]:
    if not (keys := where.keys):
        return lines
    admits = cache(lambda key: where.admits(dict(zip(keys, key, strict=True))))
    return [line for line in lines if admits(line.values_of(keys))]


def _distinct_rates(held: Sequence[PricedUsage], currency: str) -> list[Decimal]:
    prices = {id(line.unit_price): line.unit_price for line in held if line.in_books}
    return sorted({as_rate(price, minor_digits(currency)) for price in prices.values() if price is not None})


def sort_order(by: Sequence[str], sort: Sequence[str]) -> list[tuple[str, bool]]:
    """Returns the columns to sort by, each with whether it descends.

    Measures descend and keys ascend, unless a suffix says otherwise. The caller puts the name of its own argument
    before the message of an error.
    """
    columns = {name: name for name in (*by, *REPORT_COLUMNS)} | {
        name.partition("_")[0]: name for name in REPORT_COLUMNS
    }
    order = []
    columns[_UTILIZATION] = _UTILIZATION
    for given in sort or [*(key for key in by if key in TIME_KEYS), "cost", "held"]:
        name = given.removeprefix("-").removesuffix(":asc").removesuffix(":desc")
        if name not in columns:
            choices = [*by, *(measure.partition("_")[0] for measure in REPORT_COLUMNS), _UTILIZATION]
            raise InputError(f"has no column {name!r}.{did_you_mean(name, choices)} Use {', '.join(choices)}.")
        descends = given.startswith("-") or given.endswith(":desc") or columns[name] not in by
        order.append((columns[name], descends and not given.endswith(":asc")))
    return order


def _sort_rows(rows: list[Any], order: Sequence[tuple[str, bool]]) -> list[ReportRow]:
    """Sorts the rows. Rows that lack a value come last, whichever way the column is sorted."""
    for column, descending in reversed(order):
        key = _sort_key(column)
        present = sorted([row for row in rows if key(row) is not None], key=key, reverse=descending)
        rows = present + [row for row in rows if key(row) is None] if len(present) < len(rows) else present
    return rows


def _sort_key(column: str) -> Callable[[dict[str, Any]], Any]:
    if column == _UTILIZATION:
        return utilization_of_row
    # When clocks go back, an hour's text no longer sorts as its time does.
    return (lambda row: datetime.fromisoformat(row[column])) if column == "hour" else itemgetter(column)


def not_ingested(snapshot: Snapshot, pricing: Pricing, period: Interval) -> Iterator[Finding]:
    """Yields a warning if the period has gaps of over an hour that were never ingested."""
    gaps = [gap for gap in times.without([period], snapshot.catalog.ingested()) if gap[1] - gap[0] > HOUR_MS]
    if gaps:
        start, end = (rfc3339(edge, pricing.settings.zone) for edge in max(gaps, key=lambda gap: gap[1] - gap[0]))
        yield Finding(
            "period_not_ingested",
            "warning",
            "period",
            f"{sum(end - start for start, end in gaps) / HOUR_MS:,.0f} hours of this period were never ingested, "
            f"{'most of them ' if len(gaps) > 1 else ''}from {start} to {end}. The figures may be too low.",
            f"If the fleet ran then, {_suggest_ingest(snapshot, start, end)}",
        )


def _suggest_ingest(snapshot: Snapshot, start: str, end: str) -> str:
    """Names the source that the site read last, so that a Slurm site is not told to read a server."""
    entries = (entry for entry in reversed(snapshot.catalog.ingests()) if not entry.retracted_ms)
    source = next((entry.source for entry in entries if has_history(entry.source)), None)
    if source is None:
        return "ingest its records or samples for that time."
    command = shlex.join(ingest_command(source, snapshot.catalog.given_cluster(source)))
    return f"run `{command} --from {start} --to {end}`."


def _empty_period(snapshot: Snapshot, pricing: Pricing, period: Interval) -> Finding:
    zone = pricing.settings.zone
    if data := snapshot.catalog.all_data():
        remedy = (
            f"Its data runs from {rfc3339(data[0], zone)} to {rfc3339(data[1], zone)}; ingest more, or ask for that."
        )
    else:
        remedy = f"The ledger in {snapshot.name} is empty. {FIRST_INGEST}"
    message = f"The ledger has no data from {rfc3339(period[0], zone)} to {rfc3339(period[1], zone)}."
    return Finding("empty_period", "warning", "period", message, remedy)


def _no_match(lines: Sequence[PricedUsage], where: Filter) -> Finding:
    values = (
        f"{key}: {some_of(filter(None, (line.values[key] for line in lines)), 6) or 'none'}" for key in where.keys
    )
    return Finding(
        "no_match", "warning", "where", "No usage in this period matches the filter.", f"It has {'; '.join(values)}."
    )
