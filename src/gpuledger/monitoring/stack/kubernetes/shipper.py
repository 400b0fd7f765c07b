"""Renders the values of Grafana Alloy's chart, which ships the ingress's access log to Loki."""

from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.haproxy_logs import config_for_pods
from gpuledger.monitoring.stack.kubernetes.objects import add_repository, escape_templates
from gpuledger.monitoring.stack.rendering import Rendering

CHART_VERSION = "1.11.1"


def add(context: RenderContext, out: Rendering) -> None:
    fleet = context.fleet
    assert fleet.grafana.loki
    is_openshift = fleet.kubernetes.flavour == "openshift"
    namespace = fleet.logs.haproxy_namespace or ("openshift-ingress" if is_openshift else "haproxy-controller")
    config = config_for_pods(namespace, fleet.cluster, fleet.grafana.loki)
    reading = {"apiGroups": [""], "resources": ["pods", "pods/log"], "verbs": ["get", "list", "watch"]}
    values = {
        "alloy": {"configMap": {"content": escape_templates(config)}, "enableReporting": False},
        # One pod reads every log through the API server. A DaemonSet would ship each line once from every node.
        "controller": {"type": "deployment", "replicas": 1},
        "crds": {"create": False},
        "rbac": {"namespaces": [namespace], "rules": [reading]},
    }
    out.add_yaml("values/alloy.yaml", values)
    how = (
        "set the IngressController's `spec.logging.access.destination.type` to `Container`"
        if is_openshift
        else "have HAProxy write its access log to its standard output, in its HTTP log format"
    )
    out.step(
        f"For the tenants' requests, {how}. Then ship the logs of the pods in `{namespace}` to Loki:",
        add_repository("grafana", "https://grafana.github.io/helm-charts"),
        f"helm upgrade --install haproxy-logs grafana/alloy --version {CHART_VERSION} --namespace {context.namespace} "
        "--values values/alloy.yaml",
    )
