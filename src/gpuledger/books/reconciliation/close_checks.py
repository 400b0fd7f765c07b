"""The close checks that come from reconciliation: a month with too much at stake cannot be closed (rule 19)."""

from collections.abc import Iterator, Sequence

from gpuledger.billing.rules.models import weighting_of
from gpuledger.books.bill import Bill
from gpuledger.books.reconciliation.acceptance import has_grown
from gpuledger.books.reconciliation.reconciler import Reconciler, reconcile_month
from gpuledger.books.reconciliation.witnesses import Witnesses
from gpuledger.core import formatting, times
from gpuledger.core.findings import Finding, counted
from gpuledger.core.times import BEGINNING_MS, Interval
from gpuledger.model.results.reconciliation import Break
from gpuledger.model.usage import Status


def check_month(bill: Bill, reconciler: Reconciler) -> Iterator[Finding]:
    yield from _check_breaks(bill, reconciler, reconciler.breaks, f"{bill.month} does not reconcile")


def check_corrected_month(bill: Bill) -> Iterator[Finding]:
    """Checks the breaks that a closed month has gained since its close, as its late data is billed too."""
    reconciler = reconcile_month(bill.biller, bill.month)
    if reconciler.breaks:
        closed = bill.biller.snapshot.records.statement(bill.month)
        known = {one.id: one.gpu_hours for one in closed.breaks or ()}
        new = [one for one in reconciler.breaks if has_grown(one, known.get(one.id, 0))]
        yield from _check_breaks(
            bill, reconciler, new, f"The closed month {bill.month} would be adjusted, but does not reconcile"
        )


def _check_breaks(bill: Bill, reconciler: Reconciler, breaks: Sequence[Break], verdict: str) -> Iterator[Finding]:
    part = reconciler.weigh(breaks)
    if not part.within_tolerance:
        yield Finding(
            "unreconciled",
            "error",
            bill.month,
            f"{verdict}: {formatting.number(part.at_stake_gpu_hours)} GPU-hours are at stake in "
            f"{counted(part.open_breaks, 'open break')}.",
            f"Run `gpuledger reconcile --month {bill.month}`, and fix or accept what it lists.",
        )


def sum_unknown_time_at_stake(bill: Bill) -> int:
    """Returns the month's unknown time in microseconds, less that which cannot change the bill."""
    if not any(usage.status == Status.UNKNOWN for usage in bill.charges.fleet):
        return 0
    snapshot, zone = bill.biller.snapshot, bill.settings.zone
    harmless: dict[str, list[Interval]] = {}
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        witnesses = Witnesses(snapshot, cluster_id, bill.settings.telemetry.max_gap_ms)
        before_data = [(BEGINNING_MS, start_ms) for start_ms, _ in witnesses.any_data[:1]]
        harmless[cluster] = before_data if weighting_of(bill.terms) else [*before_data, *witnesses.records]
    at_stake_us = 0
    for usage in bill.biller.unknown_time(bill.interval, ["hour"]):
        if usage.in_books:
            hour = usage.bucket_ms, times.hour_end_ms(usage.bucket_ms, zone)
            rest = times.without([hour], harmless.get(usage.cluster, []))
            at_stake_us += usage.time_us * sum(end - start for start, end in rest) // (hour[1] - hour[0])
    return at_stake_us
