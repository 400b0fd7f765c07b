"""Renders a stack for Kubernetes: with kube-prometheus-stack, beside one, on OpenShift, or with a plain Prometheus."""

from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.dashboards import dashboards
from gpuledger.monitoring.stack.documents import json_text
from gpuledger.monitoring.stack.kubernetes import chart, exporter, openshift, plain, service, shipper
from gpuledger.monitoring.stack.kubernetes.objects import config_map
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.server_config import ask_for_allowlists


def render(context: RenderContext) -> Rendering:
    out, own = Rendering(), context.fleet.kubernetes
    if context.fleet.dcgm:
        exporter.ask_where_it_runs(context, out)
    for name, dashboard in dashboards(context.options).items():
        text = out.files[f"dashboards/{name}.json"] = json_text(dashboard)
        holder = config_map(
            f"gpuledger-{name}", context.namespace, {f"gpuledger-{name}.json": text}, grafana_dashboard="1"
        )
        out.add_yaml(f"manifests/dashboard-{name}.yaml", holder)
    flavours = {
        "chart": chart.add_to if own.existing else chart.install,
        "openshift": openshift.add,
        "plain": plain.add,
    }
    # The service's monitor needs the operator's definitions, and a plain Prometheus needs the service's token.
    parts = [flavours[own.flavour], service.install]
    for add in reversed(parts) if own.flavour == "plain" else parts:
        add(context, out)
    if context.fleet.dcgm:
        exporter.add(context, out)
    if context.fleet.grafana.loki:
        shipper.add(context, out)
    if own.kube_state_namespace:
        ask_for_allowlists(context, out)
    if own.kueue_namespace:
        _ask_for_kueue(context, out)
    service.finish(context, out)
    if own.flavour == "chart" and not own.existing:
        chart.ask_to_open_grafana(context, out)
    return out


def _ask_for_kueue(context: RenderContext, out: Rendering) -> None:
    """Adds a step in place of a monitor, since Kueue's metrics need TLS and a role that only its own release has."""
    own = context.fleet.kubernetes
    scraping = (
        f"scrape its metrics Service in `{own.kueue_namespace}` over HTTPS, with the token of an account that has its "
        "ClusterRole `kueue-metrics-reader`"
        if own.flavour == "plain"
        else f"install its ServiceMonitor in `{own.kueue_namespace}` (the chart's value `enablePrometheus: true`), "
        "with the labels that your Prometheus selects"
    )
    out.step(f"Set `metrics.enableClusterQueueResources: true` in Kueue's configuration, and {scraping}.")
