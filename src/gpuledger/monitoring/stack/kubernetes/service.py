"""Renders the values of gpuledger's own chart, and the steps from its installation to a first bill."""

from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import Document
from gpuledger.monitoring.stack.kubernetes import chart, long_term, plain
from gpuledger.monitoring.stack.kubernetes.tenants import NO_LIMIT
from gpuledger.monitoring.stack.ledger_settings import add_settings, ask_for_first_bill
from gpuledger.monitoring.stack.rendering import Rendering

_VALUES = "values/gpuledger.yaml"
_ON_OPENSHIFT = (
    "Its `url` is `https://thanos-querier.openshift-monitoring.svc:9091`, with the service CA as `ca_file`, and the "
    "token of an account that has the role `cluster-monitoring-view` as `bearer_token_file`. Give it "
    """`selector = 'prometheus="openshift-monitoring/k8s"'`, which leaves out what tenants' monitors make."""
)
_WITH_SHARDS = "Its `url` is that of the query layer which joins the shards."


def install(context: RenderContext, out: Rendering) -> None:
    """Adds the steps that install the service and the agent, as far as the stack brings them."""
    own = context.fleet.kubernetes
    has_agent = context.agent_namespace == context.service_namespace
    if not (context.installs_service or has_agent):
        return
    out.add_yaml(_VALUES, _values(context, has_agent))
    command = (
        f'helm upgrade --install gpuledger "$SOURCE/deploy/helm/gpuledger" --namespace {context.service_namespace} '
        f"--create-namespace --reset-then-reuse-values "
        f'--values {_VALUES} --set image.repository="$REGISTRY/gpuledger"'
    )
    if context.installs_service:
        without_url = _ON_OPENSHIFT if own.flavour == "openshift" else _WITH_SHARDS
        command += f" --set-file settings={add_settings(context, out, _prometheus_urls(context), without_url)}"
    out.step(
        "Build gpuledger's image, push it to your registry, and install its chart. If it already runs, make sure "
        "that the command names the settings file that it bills by:",
        '"$SOURCE/deploy/publish" "$REGISTRY"',
        command,
    )


def finish(context: RenderContext, out: Rendering) -> None:
    """Adds the steps that check the stack and show a first bill."""
    if not context.installs_service:
        out.step("Forward Prometheus's port to this machine, and check it:", "gpuledger doctor http://localhost:9090")
        return
    tool = "oc" if context.fleet.kubernetes.flavour == "openshift" else "kubectl"
    where = f"--namespace {context.service_namespace} deployment/gpuledger"
    out.step("Wait for the service to start:", f"{tool} rollout status {where}")
    ask_for_first_bill(out, f"{tool} exec {where} -- gpuledger", next(iter(_prometheus_urls(context)), None))


def _values(context: RenderContext, has_agent: bool) -> Document:
    own = context.fleet.kubernetes
    monitor = {
        "enabled": own.flavour != "plain",
        "interval": context.other_interval,
        "labels": {"release": own.release},
        "sampleLimit": NO_LIMIT,
    }
    values: Document = {"service": {"enabled": context.installs_service}, "metrics": {"serviceMonitor": monitor}}
    if has_agent:
        # The stack has a monitor of its own for the agent.
        measures = bool(own.agent_namespace) or not context.fleet.dcgm
        scraped = {"sink": "prometheus", "cluster": context.fleet.cluster}
        values["monitoring"] = {"enabled": measures, **scraped}
        values["healthChecks"] = {"enabled": own.health_checks, **scraped}
    return values


def _prometheus_urls(context: RenderContext) -> list[str]:
    """Returns the addresses that the service reads, or none if the stack cannot know them."""
    own = context.fleet.kubernetes
    if own.flavour == "plain":
        return [plain.server_url(context)]
    if own.flavour == "openshift":
        return []
    if own.existing:
        return [f"http://prometheus-operated.{own.namespace}.svc:9090"]
    if context.size.shards > 1:
        return list(filter(None, [context.fleet.grafana.prometheus or long_term.query_url(context)]))
    return chart.replica_urls(context)
