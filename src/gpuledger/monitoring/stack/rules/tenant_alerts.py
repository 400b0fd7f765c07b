"""Alerts when the guard against tenants' series leaves out something that no trusted monitor gives."""

from gpuledger.model.metrics import KUBE_REQUESTS, TENANT_MONITOR_LABEL
from gpuledger.model.settings.schema import Telemetry
from gpuledger.monitoring.stack.bill_inputs import token_patterns
from gpuledger.monitoring.stack.rules.dialects import Dialects
from gpuledger.monitoring.stack.rules.promql import (
    FROM_TENANTS,
    Alert,
    by,
    copy_label,
    first_of,
    quoted,
    select,
    with_label,
)
from gpuledger.monitoring.stack.rules.readings import Readings


def left_out_alert(dialects: Dialects, readings: Readings, telemetry: Telemetry) -> Alert:
    """A copy of what a trusted monitor scrapes too costs the bill nothing, and so raises no alert."""
    cards = dialects.of_gpus("group", (TENANT_MONITOR_LABEL, "UUID"), readings.rows(FROM_TENANTS))
    tokens = f"__name__=~{quoted('|'.join(token_patterns(telemetry)))}"
    lost = {
        "GPU readings": f"{cards} unless on (UUID) gpu:card:info",
        "pods' requests": f"{select(KUBE_REQUESTS[0], FROM_TENANTS)} unless on () {KUBE_REQUESTS[0]}",
        "token counters": f"{select('', tokens, FROM_TENANTS)} unless on (pod) {select('', tokens)}",
    }
    kinds = (with_label(by("group", (TENANT_MONITOR_LABEL,), expr), "series", words) for words, expr in lost.items())
    return Alert(
        "GPUSeriesLeftOut",
        "warning",
        by("group", ("namespace", "series"), copy_label(first_of(*kinds), TENANT_MONITOR_LABEL, "namespace")),
        "10m",
        "The bill leaves out the {{ $labels.series }} from {{ $labels.namespace }}",
        "Only a monitor or rule in that namespace gives them, and it is not trusted. If only admins can write there, "
        "add it to kubernetes.trusted_namespaces. Otherwise, scrape them with a monitor in a trusted namespace.",
    )
