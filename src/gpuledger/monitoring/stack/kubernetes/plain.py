"""Renders a Prometheus with no operator: its configuration in a ConfigMap, and values for the chart that runs it."""

from gpuledger.monitoring.stack.alerting import alertmanager_config, general_rules
from gpuledger.monitoring.stack.context import SERVICE_SECRET, RenderContext
from gpuledger.monitoring.stack.documents import Document, given, quantity, yaml_text
from gpuledger.monitoring.stack.kubernetes.chart import node_exporter
from gpuledger.monitoring.stack.kubernetes.monitors import NAME, Monitor, discovery, monitors, scrape_job
from gpuledger.monitoring.stack.kubernetes.objects import (
    APPLY,
    COMMUNITY_CHARTS,
    SECRETS,
    add_repository,
    ask_for_token,
    config_map,
    create,
    server_resources,
)
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.rules import rule_groups
from gpuledger.monitoring.stack.server_config import (
    data_sources,
    prometheus_config,
    static_job,
    static_jobs,
    token_secrets,
)

CHART_VERSION = "29.27.0"
_RELEASE = "prometheus"
_CONFIG = "gpuledger-config"
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def add(context: RenderContext, out: Rendering) -> None:
    files = {
        "prometheus.yml": yaml_text(_config(context)),
        "gpuledger.rules.yml": yaml_text({"groups": [*rule_groups(context.options), general_rules()]}),
    }
    out.files |= {f"prometheus/{name}": text for name, text in files.items()}
    out.add_yaml("manifests/prometheus-config.yaml", config_map(f"{_RELEASE}-{_CONFIG}", context.namespace, files))
    out.add_yaml("values/prometheus.yaml", _values(context))
    out.add_yaml("grafana/datasources.yaml", data_sources(context, server_url(context)))
    out.step("Create the namespace:", create(f"namespace {context.namespace}"))
    for name in token_secrets(context):
        ask_for_token(out, name, context.namespace)
    if context.installs_service and context.service_namespace != context.namespace:
        read = f"kubectl get secret {SERVICE_SECRET} --namespace {context.service_namespace}"
        secret = f"secret generic {SERVICE_SECRET} --namespace {context.namespace} --from-file=token=/dev/stdin"
        out.step(
            "Give Prometheus the token that reads the service's metrics:",
            f"{read} --output go-template='{{{{.data.token | base64decode}}}}' | {create(secret)}",
        )
    out.step(
        "Add the configuration, and install the chart. A Deployment of your own can mount the ConfigMap in its place:",
        f"kubectl {APPLY}",
        add_repository(*COMMUNITY_CHARTS),
        f"helm upgrade --install {_RELEASE} prometheus-community/prometheus --version {CHART_VERSION} "
        f"--namespace {context.namespace} --values values/prometheus.yaml",
    )
    out.step("This chart has no Grafana. Give your own `grafana/datasources.yaml` and `dashboards/`.")


def server_url(context: RenderContext) -> str:
    return f"http://{_RELEASE}-server.{context.namespace}.svc"


def _config(context: RenderContext) -> Document:
    jobs, slow = context.options.jobs, context.other_interval

    def of_release(job: str, name: str, port: str, on_each_node: bool = False) -> Monitor:
        selector = {NAME: name, "app.kubernetes.io/instance": _RELEASE}
        return Monitor(job, context.namespace, selector, port, slow, on_each_node=on_each_node)

    alertmanager = of_release("alertmanager", "alertmanager", "http")
    watched = [*monitors(context), of_release(jobs.node, "prometheus-node-exporter", "metrics", True), alertmanager]
    if not context.fleet.kubernetes.kube_state_namespace:
        watched.append(of_release(jobs.kube_state, "kube-state-metrics", "http"))
    if context.installs_service:
        service = {NAME: "gpuledger", "app.kubernetes.io/component": "service"}
        watched.append(
            Monitor(jobs.service, context.service_namespace, service, "http", slow, token_secret=SERVICE_SECRET)
        )
    cadvisor = {
        "job_name": "cadvisor",
        "scheme": "https",
        "metrics_path": "/metrics/cadvisor",
        "honor_labels": True,
        "authorization": {"credentials_file": f"{_ACCOUNT}/token"},
        # Most kubelets sign their own certificates.
        "tls_config": {"insecure_skip_verify": True},
        "kubernetes_sd_configs": [{"role": "node"}],
        "relabel_configs": [{"source_labels": ["__meta_kubernetes_node_name"], "target_label": "node"}],
    }
    every = [
        *map(scrape_job, watched),
        cadvisor,
        *static_jobs(context, SECRETS),
        static_job("prometheus", ["localhost:9090"], {}),
    ]
    return prometheus_config(context, every, "*.rules.yml", discovery(alertmanager), SECRETS)


def _values(context: RenderContext) -> Document:
    size, storage_class = context.size, given(storageClass=context.fleet.kubernetes.storage_class)
    mounts = [
        {"name": name, "secretName": name, "mountPath": f"{SECRETS}/{name}", "readOnly": True}
        for name in [*token_secrets(context), *([SERVICE_SECRET] if context.installs_service else [])]
    ]
    server = given(
        configMapOverrideName=_CONFIG,
        retention=context.retention,
        retentionSize=f"{quantity(size.retention_size_bytes)}B",
        resources=server_resources(context),
        persistentVolume={"size": quantity(size.volume_bytes), **storage_class},
        extraSecretMounts=mounts,
    )
    return {
        "server": server,
        "alertmanager": given(config=alertmanager_config(context.fleet.alerts), persistence=storage_class),
        "kube-state-metrics": {
            "enabled": not context.fleet.kubernetes.kube_state_namespace,
            **context.allowlists.as_values(),
        },
        "prometheus-node-exporter": node_exporter(),
        "prometheus-pushgateway": {"enabled": False},
    }
