"""Billing is by use, and some held time lacks the reading that is billed, so its bill is an estimate (rule 15)."""

from collections.abc import Iterator

from gpuledger.billing.rules.models import weighting_of
from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.silences import find_telemetry_awaited_ms
from gpuledger.core.times import HOUR_MS, HOUR_US
from gpuledger.model.usage import Status

UNMEASURED_USAGE = Cause(
    "missing_data",
    "unmeasured_usage",
    "held GPUs lacked the reading that is billed, so their use is an estimate",
    "Ingest the telemetry of that time, or bill the month by held hours with a [[billing.change]]. If the estimate "
    "will do, accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    weighting = weighting_of(scope.terms)
    if not weighting:
        return
    measured = weighting.measured_column
    if not any(row["status"] == Status.HELD and row[measured] < row["time_us"] for row in scope.holder_sums):
        return
    # A workload begins a moment before its first scrape, which leaves nothing in doubt.
    least_us = min(scope.settings.telemetry.max_gap_ms * 1000, HOUR_US // 2)
    awaited_ms = {own: find_telemetry_awaited_ms(scope, scope.witnesses(own)) for own in scope.clusters}
    is_due = " OR ".join(f"(cluster_id = {own:d} AND hour_ms <= {ms - HOUR_MS:d})" for own, ms in awaited_ms.items())
    for row in scope.usage().rows(
        f"""
        SELECT cluster_id, node, gpu_model, {", ".join(WORKLOAD_COLUMNS)}, sum(time_us - {measured})::BIGINT AS time_us,
               min(hour_ms) AS first_hour_ms, max(hour_ms) AS last_hour_ms
        FROM usage
        WHERE status = 'held' AND (time_us - {measured}) / time_us * bit_count(minutes) * 60e6 > {least_us:d}
              AND ({is_due})
        GROUP BY ALL
        """
    ):
        if during := scope.clip(row["first_hour_ms"], row["last_hour_ms"] + HOUR_MS):
            place = scope.clusters[row["cluster_id"]], row["node"]
            holder, gpu_model = workload_in(row), row["gpu_model"] or ""
            yield Doubt(UNMEASURED_USAGE, *place, during, row["time_us"], holder, gpu_model, is_billed=True)
