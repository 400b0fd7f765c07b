"""Renders for OpenShift's platform Prometheus.

The one for user workloads would confine each rule to its own namespace.
"""

from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import Document, given, quantity
from gpuledger.monitoring.stack.kubernetes import monitors
from gpuledger.monitoring.stack.kubernetes.objects import (
    APPLY,
    ask_for_token,
    create,
    manifest,
    operator_remote_write,
    server_resources,
    volume_claim,
)
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.server_config import UNITS, token_secrets

_PLATFORM = "openshift-monitoring"
_RBAC = "rbac.authorization.k8s.io"
_READER = "gpuledger-prometheus"


def add(context: RenderContext, out: Rendering) -> None:
    monitors.add_for_operator(context, out)
    watched = {context.namespace, *(monitor.namespace for monitor in monitors.monitors(context))}
    if context.installs_service or context.agent_namespace == context.service_namespace:
        watched.add(context.service_namespace)
        out.step("Create gpuledger's namespace:", create(f"namespace {context.service_namespace}", "oc"))
    namespaces = sorted(watched)
    out.add_yaml("manifests/discovery.yaml", *(one for namespace in namespaces for one in _discovery(namespace)))
    out.add_yaml("patches/cluster-monitoring-config.yaml", _monitoring_config(context))
    for name in token_secrets(context):
        ask_for_token(out, name, _PLATFORM, "oc")
    out.step(
        "Have the platform's Prometheus watch these namespaces, and add the monitors and rules:",
        f"oc label namespace {' '.join(namespaces)} openshift.io/cluster-monitoring=true --overwrite",
        f"oc {APPLY}",
    )
    out.step(
        "Merge `patches/cluster-monitoring-config.yaml` into the `config.yaml` that the cluster has:",
        f"oc edit configmap cluster-monitoring-config --namespace {_PLATFORM}",
    )
    out.step("OpenShift has no Grafana. Import `dashboards/` into your own, with `thanos-querier` as its data source.")


def _discovery(namespace: str) -> list[Document]:
    verbs = ["get", "list", "watch"]
    rules = [
        {"apiGroups": [""], "resources": ["services", "endpoints", "pods"], "verbs": verbs},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": verbs},
    ]
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": _READER},
        "subjects": [{"kind": "ServiceAccount", "name": "prometheus-k8s", "namespace": _PLATFORM}],
    }
    return [
        manifest(f"{_RBAC}/v1", "Role", _READER, namespace) | {"rules": rules},
        manifest(f"{_RBAC}/v1", "RoleBinding", _READER, namespace) | binding,
    ]


def _monitoring_config(context: RenderContext) -> Document:
    # OpenShift refuses `cluster` as an external label, so it is added on the way out. $ is not in any cluster's name.
    labels = {name: value for name, value in context.external_labels.items() if name != "cluster"}
    remotes = [operator_remote_write(context, remote) for remote in context.fleet.remote_write]
    for remote in remotes:
        remote["writeRelabelConfigs"].append({"targetLabel": "cluster", "replacement": context.fleet.cluster})
    server = given(
        retention=context.retention,
        retentionSize=f"{quantity(context.size.retention_size_bytes)}B",
        resources=server_resources(context),
        volumeClaimTemplate=volume_claim(context, quantity(context.size.volume_bytes)),
        externalLabels=labels,
        remoteWrite=remotes,
    )
    systemd = {"enabled": True, "units": [f"{unit}[.]service" for unit in UNITS]}
    return {
        "prometheusK8s": server,
        "nodeExporter": {"collectors": {"systemd": systemd, "processes": {"enabled": True}}},
    }
