"""Checks that on Kubernetes, kube-state-metrics gives the pods' records."""

import re
from collections.abc import Iterator

from gpuledger.core.findings import Finding, some_of
from gpuledger.model.metrics import KUBE_NODE_UNITS, KUBE_PHASE, KUBE_REQUESTS
from gpuledger.monitoring.doctor.check import Check
from gpuledger.monitoring.doctor.current_nodes import break_note, nodes_of
from gpuledger.monitoring.doctor.manifests import Manifests
from gpuledger.monitoring.doctor.relabelling import any_of
from gpuledger.monitoring.doctor.remedies import with_lines, with_yaml
from gpuledger.monitoring.doctor.server import Server

KUBE_STATE = re.compile("kube-state-metrics")
_ESSENTIAL = ("kube_pod_info", KUBE_PHASE, "kube_pod_created", "kube_pod_status_scheduled_time")
_HONOR_LABELS = with_yaml("Set on its monitor's endpoint (in prometheus.yml, honor_labels):", {"honorLabels": True})
_RELABELLED = (
    "Without honorLabels, `namespace` and `pod` are kube-state-metrics' own. gpuledger reads the exported_ labels, "
    "but the chart's rules and most dashboards do not."
)


def check_records(server: Server) -> Iterator[Finding]:
    if not server.on_kubernetes:
        return
    if not (present := server.kube_names()):
        message = (
            "The GPU series name pods, and the server has nothing from kube-state-metrics. Holdings then rest on "
            "labels alone: an exporter's outage is lost time, and there are no waits, owners or pod labels."
        )
        if server.query(f"count(last_over_time({server.select(KUBE_NODE_UNITS[:1], server.gpu_resources)}[1d]))"):
            message += f" It listed GPU nodes in the last day, and has stopped. {break_note('missing_data')}"
        remedy = with_yaml("Run and scrape it. In kube-prometheus-stack's values:", True, "kubeStateMetrics.enabled")
        yield Finding("no_kube_state", "warning", server.source.name, message, remedy)
        return
    lacking = set(_ESSENTIAL) - present
    # Any resource will do: with DRA, or while the fleet is idle, no pod requests a GPU.
    for name in {KUBE_REQUESTS[0], KUBE_NODE_UNITS[0]} - present:
        if not server.query(f"count({server.current([name])})"):
            lacking.add(name)
    if lacking:
        message = f"kube-state-metrics is scraped, but the server lacks {', '.join(sorted(lacking))}."
        remedy = with_lines("Let these through its --metric-allowlist and any filter on the way here:", any_of(lacking))
        yield Finding("kube_state_incomplete", "warning", server.source.name, message, remedy)
    if jobs := {one.get("job", "") for one in server.kube_examples if "exported_namespace" in one}:
        yield Finding("kube_state_relabelled", "warning", some_of(jobs), _RELABELLED, _HONOR_LABELS)


def check_unbilled_nodes(server: Server) -> Iterator[Finding]:
    """Finds the Ready GPU nodes whose pods neither their requests nor an exporter's labels would bill."""
    if not server.kube_examples or server.query(f"count({server.current(KUBE_REQUESTS[:1])})"):
        return
    ready = [node for node in nodes_of(server) if node.state.units and not node.state.unavailable]
    if unbilled := some_of(str(node) for node in ready if not (node.cards and server.held)):
        message = (
            f"Nothing would bill the pods on {unbilled}: the server has no pod's requests, and no GPU series from "
            f"there names a holder. {break_note('missing_data')}"
        )
        remedy = with_lines("Let this through kube-state-metrics' allowlist and any filter:", KUBE_REQUESTS[0])
        yield Finding("node_not_billed", "error", unbilled, message, remedy)


def check_files(files: Manifests) -> Iterator[Finding]:
    for monitor in files.monitors:
        if monitor.is_for(KUBE_STATE) and not any(one["honorLabels"].flag(False) for one in monitor.endpoints):
            yield Finding("kube_state_relabelled", "warning", str(monitor), _RELABELLED, _HONOR_LABELS)


CHECK = Check("kube-state", (check_records, check_unbilled_nodes), (check_files,), decides_billing=True)
