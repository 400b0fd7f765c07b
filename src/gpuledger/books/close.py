"""Closes a month (rule 18). A close is one transaction, so a killed process leaves it either done or not done."""

from collections.abc import Mapping, Sequence
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from gpuledger.billing.pricing.pricer import Biller
from gpuledger.billing.pricing.reader import Pricing
from gpuledger.books.adjustments import REPRICING_CAUSES
from gpuledger.books.close_checks import run_close_checks
from gpuledger.books.statement import OpenMonth, add_numbers
from gpuledger.books.workload_costs import add_spenders, store_workload_costs, workload_costs_of
from gpuledger.core import times
from gpuledger.core.actor import user_name
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, counted
from gpuledger.core.formatting import money
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.books import ClosedMonth, months_corrected_in
from gpuledger.ledger.settings_history import record, require_same_books
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.metering import RULES_VERSION
from gpuledger.model.results.statements import Closing

_LONGEST_REASON = 1000


def time_billed(month: str, closed: Mapping[str, ClosedMonth], zone: ZoneInfo) -> Interval:
    """Returns the time whose usage an open month's statement depends on.

    The statement shows the month before for comparison, and both months correct the closed months before them.
    """
    previous = times.month_after(month, -1)
    first = min([previous, *months_corrected_in(previous, closed)])
    earliest, own = (times.month_interval(times.first_day(one), zone) for one in (first, month))
    return earliest[0], own[1]


def close(
    snapshot: Snapshot,
    pricing: Pricing,
    month: str,
    force: str | None,
    accept_repricing: bool,
    objections: Sequence[Finding] = (),
) -> Closing:
    """Closes the month, unless a close check fails and no `force` reason is given.

    If the snapshot is not a transaction, this is a dry run. `objections` are failed checks that the caller has found.
    """
    require_same_books(snapshot.records, pricing.settings)
    if month in snapshot.records.closed():
        return Closing(outcome="already_closed", statement=snapshot.records.statement(month), findings=[])
    draft = OpenMonth(Biller(snapshot, pricing), month)
    found, statement = [*objections, *run_close_checks(draft, accept_repricing)], draft.statement
    errors = [one for one in found if one.severity == "error"]
    others = [one for one in found if one.severity != "error"]
    others += [one for one in statement.findings if one.code not in {error.code for error in errors}]
    # No reason can stand for a month of which nothing has happened yet.
    if errors and (force is None or pricing.now_ms < draft.bill.interval[0]):
        return Closing(outcome="refused", statement=statement, findings=[*errors, *others])
    findings = [*(replace(error, severity="warning") for error in errors), *others]
    if not isinstance(snapshot, Transaction):
        return Closing(outcome="would_close", statement=statement, findings=findings)
    records, user, now_ms = snapshot.records, user_name(), pricing.now_ms
    workloads = workload_costs_of(draft.bill.biller, month)
    statement = replace(
        add_numbers(add_spenders(statement, workloads), pricing.settings.export.statement_prefix),
        status="closed",
        provisional=False,
        closed_at=times.to_datetime(now_ms - now_ms % times.SECOND_MS),
        closed_by=user,
        forced_reason=force if errors else None,
        findings=findings,
    )
    settled = {bill.month: bill.unpriced_us for bill in (*(one.bill for one in draft.corrections), draft.bill)}
    settings_id = record(records, pricing.settings, "close", now_ms)
    records.add_closing(ClosedMonth(month, settings_id, settled, RULES_VERSION), statement)
    store_workload_costs(snapshot, workloads)
    log_parts = [f"{money(statement.total, statement.currency)} in {counted(len(statement.lines), 'line')}"]
    if accept_repricing and any(line.cause in REPRICING_CAUSES for line in statement.lines):
        log_parts.append("repricing accepted")
    if errors:
        log_parts.append(f"forced past {', '.join(dict.fromkeys(one.code for one in errors))}: {force}")
    records.add_to_log(now_ms, user, "close", month, "; ".join(log_parts))
    return Closing(outcome="closed", statement=records.statement(month), findings=findings)


def check_reason(reason: str) -> str:
    if not 0 < len(reason := reason.strip()) <= _LONGEST_REASON:
        raise InputError(f"The reason goes on record. Give one with --reason, of up to {_LONGEST_REASON:,} characters.")
    return reason.encode(errors="replace").decode()
