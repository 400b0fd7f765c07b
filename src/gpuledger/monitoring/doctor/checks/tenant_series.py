"""Checks that no tenant's monitor makes series with the names that a bill is read from."""

from collections.abc import Iterator

from gpuledger.core.findings import Finding
from gpuledger.model.metrics import HOW_TO_TRUST, KUBE_METRICS, TENANT_MONITOR_LABEL
from gpuledger.monitoring.doctor.check import Check
from gpuledger.monitoring.doctor.remedies import advice
from gpuledger.monitoring.doctor.server import Server
from gpuledger.sources.exporters.tenant_monitors import describe_tenants_series


def check_server(server: Server) -> Iterator[Finding]:
    selectors = (server.select(names, from_tenants=True) for names in (server.normaliser.metrics, sorted(KUBE_METRICS)))
    rows = [row for selector in selectors for row in server.query(f"count by ({TENANT_MONITOR_LABEL}) ({selector})")]
    if rows:
        message = describe_tenants_series({row.labels.get(TENANT_MONITOR_LABEL, "") for row in rows})
        yield Finding("series_from_tenant", "warning", server.source.name, message, advice(HOW_TO_TRUST))


CHECK = Check("tenant-series", (check_server,))
