"""Renders the values for kube-prometheus-stack: all of them, or only what a running release lacks."""

from gpuledger.core.findings import some_of
from gpuledger.monitoring.stack.alerting import alertmanager_config
from gpuledger.monitoring.stack.context import SERVICE_SECRET, RenderContext
from gpuledger.monitoring.stack.documents import Document, given, merge, quantity, to_camel_case
from gpuledger.monitoring.stack.kubernetes import long_term, monitors, tenants
from gpuledger.monitoring.stack.kubernetes.objects import (
    APPLY,
    COMMUNITY_CHARTS,
    SECRETS,
    add_repository,
    ask_for_secret,
    ask_for_token,
    create,
    escape_templates,
    operator_remote_write,
    server_resources,
    volume_claim,
)
from gpuledger.monitoring.stack.rendering import Rendering
from gpuledger.monitoring.stack.server_config import (
    NODE_EXPORTER_FLAGS,
    further_data_sources,
    static_jobs,
    token_secrets,
)

CHART_VERSION = "88.5.3"
_CHART = "prometheus-community/kube-prometheus-stack"
_FULL_NAME = "kube-prom"
_DATABASE_SECRET = "grafana-database"
# `general` has Watchdog and TargetDown. The groups that start with k8s were once the one group `k8s`.
_RULES_ON = """
    general etcd kubeApiserverAvailability kubeApiserverBurnrate kubeApiserverHistogram kubeApiserverSlos kubelet
    kubernetesApps kubernetesResources kubernetesStorage kubernetesSystem kubeStateMetrics network node
    nodeExporterAlerting nodeExporterRecording prometheus prometheusOperator k8sContainerCpuUsageSecondsTotal
    k8sContainerMemoryCache k8sContainerMemoryRss k8sContainerMemorySwap k8sContainerMemoryWorkingSetBytes
    k8sContainerResource k8sPodOwner
"""
_RULES_OFF = ("kubeControllerManager", "kubeProxy", "kubeSchedulerAlerting", "kubeSchedulerRecording")
# Our `extraArgs` replace the chart's own, so we repeat the flags that keep every container's mounts out.
_FILE_SYSTEM_FLAGS = (
    "--collector.filesystem.mount-points-exclude=^/(dev|proc|sys|run/containerd/.+|var/lib/(docker|kubelet)/.+)($|/)",
    "--collector.filesystem.fs-types-exclude=^(autofs|binfmt_misc|bpf|cgroup2?|configfs|debugfs|devpts|devtmpfs|erofs"
    "|fusectl|hugetlbfs|iso9660|mqueue|nsfs|overlay|proc|procfs|pstore|rpc_pipefs|securityfs|selinuxfs|squashfs|sysfs"
    "|tracefs)$",
)


def install(context: RenderContext, out: Rendering) -> None:
    """Adds the files and steps that install a new release of the chart."""
    own, grafana = context.fleet.kubernetes, context.fleet.grafana
    out.add_yaml("values/kube-prometheus-stack.yaml", merge(_values(context), _confinement(context)))
    out.add_yaml("manifests/sample-limit.yaml", *tenants.sample_limit_policy(context))
    out.step("Create the namespace:", create(f"namespace {own.namespace}"))
    login = "Grafana's administrator as `username` and `password`"
    ask_for_secret(out, grafana.admin_secret, own.namespace, login, "username", "password")
    if grafana.postgres:
        ask_for_secret(out, _DATABASE_SECRET, own.namespace, "the `password` of PostgreSQL's user grafana", "password")
    _add_common_parts(context, out)
    out.step(
        "Install Prometheus, Alertmanager and Grafana. Then add the monitors, rules and dashboards:",
        add_repository(*COMMUNITY_CHARTS),
        f"helm upgrade --install {own.release} {_CHART} --version {CHART_VERSION} --namespace {own.namespace} "
        "--values values/kube-prometheus-stack.yaml",
        f"kubectl {APPLY}",
    )


def add_to(context: RenderContext, out: Rendering) -> None:
    """Adds the files and steps that extend a running release of the chart."""
    own = context.fleet.kubernetes
    _add_common_parts(context, out)
    out.step("Add the monitors, rules and dashboards:", f"kubectl {APPLY}")
    remotes = [operator_remote_write(context, remote) for remote in context.fleet.remote_write]
    additions = given(additionalRemoteWrite=remotes) | _additions(context)
    patches = {
        "label-allowlist": {"kube-state-metrics": context.allowlists.as_values() | tenants.UNLIMITED_SUBCHART},
        "node-exporter": {"prometheus-node-exporter": _monitored_node_exporter()},
    }
    if additions:
        patches["prometheus"] = {"prometheus": {"prometheusSpec": additions, **_sidecar_service(context)}}
    for name, patch in patches.items():
        out.add_yaml(f"patches/{name}.yaml", patch)
    where = f"--namespace {own.namespace}"
    upgrade = (
        f"helm upgrade {own.release} {_CHART} {where} --reuse-values "
        f"""--version "$(helm get metadata {own.release} {where} | awk '$1 == "VERSION:" {{print $2}}')" """
    )
    out.step(
        "A list in a patch replaces the release's own, so copy into the patches what the first command shows of "
        "yours. The second keeps the chart's version:",
        f"helm get values {own.release} {where}",
        upgrade + " ".join(f"--values patches/{name}.yaml" for name in patches),
    )
    out.add_yaml("patches/tenants.yaml", _confinement(context))
    out.add_yaml("patches/sample-limit.yaml", *tenants.sample_limit_policy(context))
    out.step(
        "If tenants can make monitors or rules, they can forge the series that the bill is read from, and this step "
        f"stops that. Outside {some_of(tenants.trusted_namespaces(context))}, a rule will then see only the series of "
        "its own namespace's monitors, and the bill leaves those series out. So first name your admins' other "
        "namespaces in `kubernetes.trusted_namespaces`, and render again. In every namespace, a scrape of over "
        f"{own.tenant_sample_limit:,} samples will fail, so give your own large monitors a `sampleLimit`:",
        upgrade + "--values patches/tenants.yaml",
        "kubectl apply --server-side --filename patches/sample-limit.yaml",
    )


def replica_urls(context: RenderContext) -> list[str]:
    """Returns each replica's own address. Their Service would answer from any of them, also from one with a gap."""
    pods = (f"prometheus-{_FULL_NAME}-prometheus-{number}" for number in range(context.fleet.prometheus.replicas))
    return [f"http://{pod}.prometheus-operated.{context.namespace}.svc:9090" for pod in pods]


def ask_to_open_grafana(context: RenderContext, out: Rendering) -> None:
    own = context.fleet.kubernetes
    name = own.release if "grafana" in own.release else f"{own.release}-grafana"
    out.step(
        "While this runs, Grafana is at http://localhost:3000:",
        f"kubectl port-forward --namespace {own.namespace} service/{name} 3000:80",
    )


def _confinement(context: RenderContext) -> Document:
    large = {
        name: {"serviceMonitor": {"sampleLimit": tenants.NO_LIMIT}} for name in ("kubeApiServer", "kubeEtcd", "kubelet")
    }
    return {"prometheus": {"prometheusSpec": tenants.server_values(context)}, **large}


def node_exporter() -> Document:
    # The systemd collector talks to the host's D-Bus, which the chart does not mount.
    bus = {"name": "dbus", "hostPath": "/run/dbus", "mountPath": "/var/run/dbus", "readOnly": True}
    return {
        "hostNetwork": True,
        "extraArgs": [*_FILE_SYSTEM_FLAGS, *NODE_EXPORTER_FLAGS],
        "extraHostVolumeMounts": [bus],
    }


def _monitored_node_exporter(*labels: str) -> Document:
    relabelings = to_camel_case(monitors.node_name_as(*labels, "node"))
    return node_exporter() | merge(
        tenants.UNLIMITED_SUBCHART, {"prometheus": {"monitor": {"relabelings": relabelings}}}
    )


def _add_common_parts(context: RenderContext, out: Rendering) -> None:
    monitors.add_for_operator(context, out)
    for name in token_secrets(context):
        ask_for_token(out, name, context.namespace)
    long_term.add(context, out)


def _values(context: RenderContext) -> Document:
    rules = dict.fromkeys(_RULES_ON.split(), True) | dict.fromkeys(_RULES_OFF, False)
    small = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}}
    storage = {"volumeClaimTemplate": volume_claim(context, "20Gi")}
    return {
        "fullnameOverride": _FULL_NAME,
        "defaultRules": {"create": True, "rules": rules},
        "alertmanager": {
            "enabled": True,
            "config": alertmanager_config(context.fleet.alerts),
            "alertmanagerSpec": {"replicas": 3, "storage": storage, "resources": small},
        },
        "grafana": _grafana(context),
        "prometheus": {"prometheusSpec": _server(context), **_sidecar_service(context)},
        "kubelet": {"serviceMonitor": {"cAdvisor": True, "cAdvisorInterval": context.other_interval}},
        "prometheus-node-exporter": _monitored_node_exporter("instance"),
        "kubeStateMetrics": {"enabled": not context.fleet.kubernetes.kube_state_namespace},
        "kube-state-metrics": context.allowlists.as_values()
        | merge(tenants.UNLIMITED_SUBCHART, {"prometheus": {"monitor": {"http": {"honorLabels": True}}}}),
    }


def _server(context: RenderContext) -> Document:
    size = context.size
    spec = {
        "replicas": context.fleet.prometheus.replicas,
        "shards": size.shards,
        "retention": context.retention,
        "retentionSize": f"{quantity(size.retention_size_bytes)}B",
        "walCompression": True,
        "enableRemoteWriteReceiver": False,
        "scrapeInterval": context.other_interval,
        "scrapeTimeout": context.timeout,
        "evaluationInterval": context.other_interval,
        "tsdb": {"outOfOrderTimeWindow": context.out_of_order_window},
        "resources": server_resources(context),
        "storageSpec": {"volumeClaimTemplate": volume_claim(context, quantity(size.volume_bytes))},
        "externalLabels": escape_templates(context.external_labels),
    }
    # Any team's monitors and rules are picked up, with or without the release's label.
    for kind in ("serviceMonitor", "podMonitor", "rule"):
        spec |= {f"{kind}SelectorNilUsesHelmValues": False, f"{kind}Selector": {}, f"{kind}NamespaceSelector": {}}
    remotes = [operator_remote_write(context, remote) for remote in context.fleet.remote_write]
    return spec | given(remoteWrite=escape_templates(remotes)) | _additions(context)


def _additions(context: RenderContext) -> Document:
    jobs = [job | {"sample_limit": tenants.NO_LIMIT} for job in static_jobs(context, SECRETS)]
    return given(
        additionalScrapeConfigs=escape_templates(jobs),
        secrets=[SERVICE_SECRET] if context.fleet.scrape.gpuledger else None,
        thanos=context.fleet.thanos and long_term.sidecar(context.fleet.thanos),
    )


def _sidecar_service(context: RenderContext) -> Document:
    return {"thanosService": {"enabled": True}} if context.fleet.thanos else {}


def _grafana(context: RenderContext) -> Document:
    own = context.fleet.grafana
    dashboards = {"enabled": True, "label": "grafana_dashboard", "labelValue": "1", "searchNamespace": "ALL"}
    values = given(
        enabled=True,
        admin={"existingSecret": own.admin_secret, "userKey": "username", "passwordKey": "password"},
        persistence=given(enabled=True, storageClassName=context.fleet.kubernetes.storage_class, size="20Gi"),
        # A second pod could not mount the volume, and a rolling update would wait for it for ever.
        deploymentStrategy={"type": "Recreate"},
        defaultDashboardsTimezone=context.settings.timezone,
        sidecar={
            "dashboards": dashboards,
            "datasources": given(enabled=True, url=own.prometheus or long_term.query_url(context)),
        },
        additionalDataSources=further_data_sources(context),
    )
    if own.postgres:
        database = {
            "type": "postgres",
            "host": own.postgres,
            "name": "grafana",
            "user": "grafana",
            "ssl_mode": "require",
        }
        password = {"secretKeyRef": {"name": _DATABASE_SECRET, "key": "password"}}
        values |= {"grafana.ini": {"database": database}, "envValueFrom": {"GF_DATABASE_PASSWORD": password}}
    return values
