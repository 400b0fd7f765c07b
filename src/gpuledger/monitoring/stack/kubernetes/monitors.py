"""Describes what to scrape in a cluster, and renders it as the operator's monitors or as a plain Prometheus's jobs."""

import re
from dataclasses import dataclass

from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import Document, to_camel_case
from gpuledger.monitoring.stack.kubernetes.objects import SECRETS, manifest
from gpuledger.monitoring.stack.kubernetes.tenants import NO_LIMIT
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.rules import rule_groups
from gpuledger.monitoring.stack.server_config import bearer

NAME = "app.kubernetes.io/name"
_COMPONENT = "app.kubernetes.io/component"
_API = "monitoring.coreos.com/v1"


@dataclass(frozen=True)
class Monitor:
    job: str
    namespace: str
    selector: dict[str, str]
    port: str
    """The name of the Service's port if `service` is true, and otherwise of the container's."""
    interval: str
    service: bool = False
    on_each_node: bool = False
    token_secret: str | None = None

    @property
    def node_labels(self) -> tuple[str, ...]:
        """The labels that are set to the name of the target's node."""
        return ("instance", "node") if self.on_each_node else ()


def monitors(context: RenderContext) -> list[Monitor]:
    """Returns what to scrape, apart from the service, whose chart has its own monitor."""
    own, jobs, fast, slow = context.fleet.kubernetes, context.options.jobs, context.gpu_interval, context.other_interval
    exporter = {"app": "nvidia-dcgm-exporter"} if own.dcgm_from == "gpu-operator" else {NAME: "dcgm-exporter"}
    found = []
    if context.fleet.dcgm:
        found.append(Monitor(jobs.dcgm, context.dcgm_namespace, exporter, "metrics", fast, on_each_node=True))
    if namespace := own.kube_state_namespace:
        found.append(Monitor(jobs.kube_state, namespace, {NAME: "kube-state-metrics"}, "http", slow, service=True))
    if namespace := own.slurm_namespace:
        found.append(Monitor(jobs.slurm, namespace, {NAME: "slurm-exporter"}, "metrics", slow, service=True))
    if namespace := context.agent_namespace:
        found.append(Monitor(jobs.agent, namespace, {NAME: "gpuledger-agent"}, "metrics", fast, on_each_node=True))
    return [*found, *_scheduler_monitors(context)]


def _scheduler_monitors(context: RenderContext) -> list[Monitor]:
    """Returns the monitors of the Services that the schedulers' own charts make."""
    own, fast, slow = context.fleet.kubernetes, context.gpu_interval, context.other_interval
    services = (
        ("hami-scheduler", own.hami_namespace, {_COMPONENT: "hami-scheduler"}, "monitor", slow),
        ("hami-device-plugin", own.hami_namespace, {_COMPONENT: "hami-device-plugin"}, "monitorport", fast),
        ("kai-queue-controller", own.kai_namespace, {"app": "queue-controller"}, "metrics", slow),
        ("volcano-scheduler", own.volcano_namespace, {"app": "volcano-scheduler"}, "metrics", slow),
        ("volcano-controller", own.volcano_namespace, {"app": "volcano-controller"}, "metrics", slow),
    )
    return [
        Monitor(job, namespace, selector, port, interval, service=True)
        for job, namespace, selector, port, interval in services
        if namespace
    ]


def node_name_as(*labels: str) -> list[Document]:
    """Returns relabellings that set labels to the node's name, which unlike a pod's address survives a restart."""
    return [{"source_labels": ["__meta_kubernetes_pod_node_name"], "target_label": label} for label in labels]


def add_for_operator(context: RenderContext, out: Rendering) -> None:
    labels, openshift = {"release": context.fleet.kubernetes.release}, context.fleet.kubernetes.flavour == "openshift"
    for monitor in monitors(context):
        home = monitor.namespace if openshift else context.namespace
        out.add_yaml(f"manifests/monitor-{monitor.job}.yaml", _resource(context, monitor, home, labels))
    groups = {"groups": rule_groups(context.options)}
    out.add_yaml(
        "manifests/rules.yaml",
        manifest(_API, "PrometheusRule", "gpuledger", context.namespace, labels) | {"spec": groups},
    )
    out.add_yaml("rules/gpuledger.yml", groups)


def _resource(context: RenderContext, monitor: Monitor, home: str, labels: dict[str, str]) -> Document:
    # The operator would name the job after the monitor, and give a free GPU the exporter's own pod as its holder.
    relabelings = [
        {"target_label": "job", "replacement": monitor.job},
        *node_name_as(*monitor.node_labels),
        {"action": "labeldrop", "regex": "namespace|pod|container"},
    ]
    endpoint = {
        "port": monitor.port,
        "interval": monitor.interval,
        "scrapeTimeout": context.timeout,
        "honorLabels": True,
        "relabelings": to_camel_case(relabelings),
    }
    kind, key = ("ServiceMonitor", "endpoints") if monitor.service else ("PodMonitor", "podMetricsEndpoints")
    spec = {"selector": {"matchLabels": monitor.selector}, "namespaceSelector": {"matchNames": [monitor.namespace]}}
    name = monitor.job if monitor.job.startswith("gpuledger") else f"gpuledger-{monitor.job}"
    return manifest(_API, kind, name, home, labels) | {"spec": spec | {"sampleLimit": NO_LIMIT, key: [endpoint]}}


def scrape_job(monitor: Monitor) -> Document:
    return {
        "job_name": monitor.job,
        "scrape_interval": monitor.interval,
        "honor_labels": True,
        **(bearer(SECRETS, monitor.token_secret) if monitor.token_secret else {}),
        **discovery(monitor),
    }


def discovery(monitor: Monitor) -> Document:
    owner, port = ("service", "endpointslice_port_name") if monitor.service else ("pod", "pod_container_port_name")
    wanted = {f"{owner}_label_{re.sub('[./-]', '_', key)}": value for key, value in monitor.selector.items()}
    kept = [
        {"source_labels": [f"__meta_kubernetes_{name}"], "regex": value, "action": "keep"}
        for name, value in (wanted | {port: monitor.port}).items()
    ]
    role = "endpointslice" if monitor.service else "pod"
    return {
        "kubernetes_sd_configs": [{"role": role, "namespaces": {"names": [monitor.namespace]}}],
        "relabel_configs": [*kept, *node_name_as(*monitor.node_labels)],
    }
