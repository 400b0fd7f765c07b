"""A fractional scheduler's reservation pod holds a card on behalf of tenants whom the ledger cannot see."""

from collections.abc import Iterator

from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS
from gpuledger.ledger.query.scans import one_of
from gpuledger.model.reservation_pods import SHOW_TENANTS, is_reservation_name

RESERVATION_POD = Cause(
    "unowned_work",
    "reservation_pod",
    "a reservation pod held GPUs for fractional sharing, and hid the tenants who used them",
    f"{SHOW_TENANTS} Until then the hours are billed to the pod's own namespace. Move past ones with "
    "`gpuledger credit`, by the fractional scheduler's records, and then accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    namespaces = {row["namespace"] for row in scope.holder_sums if is_reservation_name(row["namespace"])}
    namespaces.update(name for dialect in scope.settings.telemetry.dialect for name in dialect.reservation_namespaces)
    if not namespaces:
        return
    for row in scope.usage().rows(
        f"""
        SELECT cluster_id, node, gpu_model, {", ".join(WORKLOAD_COLUMNS)}, sum(time_us)::BIGINT AS time_us,
               min(hour_ms) AS first_hour_ms, max(hour_ms) AS last_hour_ms
        FROM usage WHERE status = 'held' AND {one_of("namespace", namespaces)} GROUP BY ALL
        """
    ):
        if during := scope.clip(row["first_hour_ms"], row["last_hour_ms"] + HOUR_MS):
            place = scope.clusters[row["cluster_id"]], row["node"]
            holder, gpu_model = workload_in(row), row["gpu_model"] or ""
            yield Doubt(RESERVATION_POD, *place, during, row["time_us"], holder, gpu_model, is_billed=True)
