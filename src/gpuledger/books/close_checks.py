"""The checks that a month must pass to be closed (rule 18). A finding of severity `error` refuses the close."""

import glob
import json
from collections.abc import Iterable, Iterator
from datetime import date

from msgspec.structs import replace

from gpuledger.analysis.usage import findings
from gpuledger.analysis.usage.findings import hours_text
from gpuledger.billing.pricing.measures import total, with_status
from gpuledger.billing.pricing.pool_findings import energy_findings, pool_findings
from gpuledger.billing.pricing.priced_usage import PricedUsage
from gpuledger.billing.pricing.token_sums import hours_needing_counters
from gpuledger.billing.rules.models import weighting_of
from gpuledger.billing.rules.rules import UNMAPPED
from gpuledger.books.adjustments import check_repricing
from gpuledger.books.bill import Bill
from gpuledger.books.reconciliation.checks import two_clusters
from gpuledger.books.reconciliation.close_checks import check_corrected_month, check_month, sum_unknown_time_at_stake
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.source_coverage import check_sources_ingested
from gpuledger.books.statement import OpenMonth, known_months
from gpuledger.books.unknown_callers import check_callers
from gpuledger.core import times
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.formatting import percent
from gpuledger.ledger.catalog import damaged
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.model.usage import Status

_MOST_UNMAPPED = 50
# These are the keys that a suggested team rule could match on, each with the usage column that has its value. The first
# that has a value is used. A reservation needs no team rule.
_OWNER_KEYS = (
    ("", "reservation"),
    ("namespace", "namespace"),
    ("team", "table_team"),
    ("account", "account"),
    ("cluster", "cluster"),
)


def run_close_checks(month: OpenMonth, accept_repricing: bool) -> Iterator[Finding]:
    bill = month.bill
    if bill.biller.pricing.now_ms < bill.interval[1]:
        ends = times.rfc3339(bill.interval[1], bill.settings.zone)
        yield Finding("month_not_ended", "error", bill.month, f"{bill.month} has not ended.", f"Close it after {ends}.")
    yield from _check_order(month)
    yield from _check_counted_once(bill)
    yield from _check_priced(bill, 0)
    yield from _check_teams(bill, bill.chargeable)
    yield from check_callers(bill)
    yield from check_sources_ingested(bill)
    yield from _check_coverage(bill)
    yield from check_month(bill, month.reconciler)
    yield from _check_files_intact(bill)
    yield from (replace(one, severity="error") for one in pool_findings(bill.charges, bool(bill.settings.inventory)))
    yield from energy_findings(bill.charges.divisions, bill.settings)
    for correction in month.corrections:
        if correction.lines:
            yield from _check_counted_once(correction.bill)
            yield from check_corrected_month(correction.bill)
        yield from _check_priced(correction.bill, correction.accepted_unpriced_us)
        charged = {line.team for line in correction.lines if line.amount > 0}
        yield from _check_teams(
            correction.bill, (usage for usage in correction.bill.chargeable if usage.team in charged)
        )
        yield from check_callers(correction.bill, charged)
        if not accept_repricing:
            yield from check_repricing(correction)


def _check_order(month: OpenMonth) -> Iterator[Finding]:
    bill, snapshot = month.bill, month.bill.biller.snapshot
    closed, books_start = snapshot.records.closed(), times.month_name(bill.settings.books_start or date.min)
    if not bill.charges.fleet and not month.lines and not month.corrections:
        message = f"The ledger has nothing for {bill.month}, and a close cannot be undone."
        yield Finding("empty_period", "error", bill.month, message, "Check the month, or ingest it.")
    earlier = [own for own in known_months(snapshot, bill.settings.zone) if books_start <= own < bill.month]
    if still_open := [own for own in earlier if own not in closed]:
        message = f"Earlier months are still open: {some_of(still_open)}."
        yield Finding("earlier_month_open", "warning", bill.month, message, "Close them too, or set books_start.")


def _check_counted_once(bill: Bill) -> Iterator[Finding]:
    """Refuses what is in two clusters, however small or accepted the break is, since a retraction can put it right."""
    scope = Scope(bill.biller.snapshot, bill.settings, bill.interval, bill.biller.pricing.now_ms, bill.interval[1])
    if doubts := list(two_clusters.check(scope)):
        clusters = some_of(name for doubt in doubts for name in (doubt.cluster, doubt.subject))
        what = some_of(doubt.workload.name if doubt.workload else f"cards of {doubt.node}" for doubt in doubts)
        message = f"In {bill.month}, {what} would be counted twice, in {clusters}."
        yield Finding("card_in_two_clusters", "error", clusters, message, doubts[0].cause.remedy)


def _check_priced(bill: Bill, accepted_us: int) -> Iterator[Finding]:
    if bill.unpriced_us <= accepted_us:
        return
    if lacking := [usage for usage in bill.held if not usage.has_signal]:
        gpu_models = some_of(usage.gpu_model or "GPUs of unknown model" for usage in lacking)
        message = (
            f"In {bill.month}, {hours_text(total(lacking, 'time_us'))} on {gpu_models} lack the signal that is billed."
        )
        yield Finding("unpriced_usage", "error", gpu_models, message, "Ingest their telemetry, or leave them unbilled.")
    for finding in findings.unpriced_usage(bill.chargeable):
        remedy = "Add a [[rate]] for them; it may be 0." if finding.code == "unpriced_usage" else finding.remedy
        yield replace(finding, severity="error", message=f"In {bill.month}, {finding.message}", remedy=remedy)


def _check_teams(bill: Bill, usages: Iterable[PricedUsage]) -> Iterator[Finding]:
    """Yields an error for each namespace, account or cluster whose usage has no team, with the rule to add."""
    found: dict[tuple[str, str], int] = {}
    for usage in usages:
        by_default = (
            bill.settings.team and not usage.team_rule and not usage.reservation and not _is_given_a_team(usage)
        )
        if usage.team == UNMAPPED or by_default:
            own = next((key, value) for key, column in _OWNER_KEYS if (value := getattr(usage, column, None)))
            found[own] = found.get(own, 0) + (usage.time_us or usage.billed_us)
    largest = sorted(found.items(), key=lambda item: (-item[1], item[0]))
    for (key, value), time_us in largest[:_MOST_UNMAPPED]:
        name = json.dumps("NAME" if key == "cluster" else value, ensure_ascii=False)
        rule = f"[[team]]\nname = {name}\nmatch = {{ {key} = {json.dumps(glob.escape(value), ensure_ascii=False)} }}"
        yield Finding(
            "unmapped_usage",
            "error",
            value,
            f"In {bill.month}, {hours_text(time_us)} of {f'{key} {value}'.strip()} belong to no team.",
            f"Add this after the other team rules:\n{rule}" if key else f"Give {value} a `team`.",
        )
    if rest := largest[_MOST_UNMAPPED:]:
        message = f"In {bill.month}, {len(rest):,} more, with {hours_text(sum(t for _, t in rest))}, have no team."
        remedy = 'One rule can map many: name_from = "namespace", a label, or a CSV file.'
        yield Finding("unmapped_usage", "error", "others", message, remedy)


def _is_given_a_team(usage: PricedUsage) -> bool:
    return usage.reassigned is not None and any(one.team for one in usage.reassigned.by)


def _check_files_intact(bill: Bill) -> Iterator[Finding]:
    for entry in damaged.awaiting_repair(bill.biller.snapshot):
        hours = (
            hours_needing_counters(entry.interval) if entry.kind == FileKind.COUNTERS else damaged.hours_needing(entry)
        )
        if entry.kind in (FileKind.READINGS, FileKind.COUNTERS) and times.overlap_ms(hours, bill.interval):
            message = f"{entry.path} is damaged, so some hours of {bill.month} may lack what was ingested since."
            yield Finding("awaiting_repair", "error", entry.path, message, "Run `gpuledger verify`.")


def _check_coverage(bill: Bill) -> Iterator[Finding]:
    fleet, least = [usage for usage in bill.charges.fleet if usage.in_books], bill.terms.min_coverage
    held, capacity_us = with_status(fleet, Status.HELD), total(fleet, "time_us")
    unknown_us, held_us = total(with_status(fleet, Status.UNKNOWN), "time_us"), total(held, "time_us")
    if capacity_us and (capacity_us - unknown_us) / capacity_us < least:
        # Telling which of that time matters takes a query by hour, so it is only done where it could decide.
        unknown_us = sum_unknown_time_at_stake(bill)
    if capacity_us and (capacity_us - unknown_us) / capacity_us < least:
        yield Finding(
            "unknown_time",
            "error",
            "unknown_gpu_hours",
            f"For {hours_text(unknown_us)}, {percent(unknown_us / capacity_us, 1)} of capacity, nobody knows who "
            f"held the cards. billing.min_coverage allows {percent(1 - least, 1)}.",
            "Ingest the missing time from another source, or correct the inventory's dates.",
        )
    if weighting_of(bill.terms):
        measured = "activity_measured_us" if bill.terms.model == "active" else "effective_measured_us"
        if held_us and (coverage := total(held, measured) / held_us) < least:
            yield Finding(
                "low_coverage",
                "error",
                "coverage",
                f"Billing is by {bill.terms.model} hours, and only {percent(coverage, 1)} of held time has the reading "
                f"for that. billing.min_coverage asks for {percent(least, 1)}.",
                "Ingest the missing telemetry, or bill this month by held hours with a [[billing.change]].",
            )
