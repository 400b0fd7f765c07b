"""Makes dcgm-exporter read our counters as often as it is scraped, and turns its own monitor off."""

from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.counters import counter_file
from gpuledger.monitoring.stack.kubernetes.objects import add_repository, config_map
from gpuledger.monitoring.stack.rendering import Rendering

_COUNTERS = "gpuledger-dcgm-counters"


def ask_where_it_runs(context: RenderContext, out: Rendering) -> None:
    """Adds a first step for the GPU Operator's exporter, which the stack relies on and does not install."""
    own = context.fleet.kubernetes
    if own.dcgm_from == "gpu-operator":
        tool = "oc" if own.flavour == "openshift" else "kubectl"
        out.step(
            "Check that the GPU Operator's exporter is here. If not, render again: with `kubernetes.dcgm_namespace` "
            'if it is elsewhere, and with `kubernetes.dcgm_from = "chart"` or `--agent-only` if you have no operator:',
            f"{tool} get daemonset/nvidia-dcgm-exporter --namespace {context.dcgm_namespace}",
        )


def add(context: RenderContext, out: Rendering) -> None:
    own, counters = context.fleet.kubernetes, counter_file(context.fleet.counters)
    # Without this, the exporter would collect every 30 s, however often it is scraped.
    interval = {"name": "DCGM_EXPORTER_INTERVAL", "value": str(context.fleet.gpu_interval_seconds * 1000)}
    # A second monitor would scrape every GPU twice.
    unmonitored = {"serviceMonitor": {"enabled": False}}
    out.files["dcgm-exporter/counters.csv"] = counters
    if own.dcgm_from == "chart":
        out.add_yaml("values/dcgm-exporter.yaml", {"customMetrics": counters, "extraEnv": [interval], **unmonitored})
        out.step(
            "Set up the exporter. Add your own values, such as the `nodeSelector` and `tolerations` of the GPU nodes:",
            add_repository("gpu-helm-charts", "https://nvidia.github.io/dcgm-exporter/helm-charts"),
            f"helm upgrade --install dcgm-exporter gpu-helm-charts/dcgm-exporter --namespace {context.dcgm_namespace} "
            "--create-namespace --reset-then-reuse-values --values values/dcgm-exporter.yaml",
            f"kubectl rollout restart daemonset/dcgm-exporter --namespace {context.dcgm_namespace}",
        )
        return
    out.add_yaml(
        "manifests/dcgm-counters.yaml", config_map(_COUNTERS, context.dcgm_namespace, {"dcgm-metrics.csv": counters})
    )
    environment = [interval, {"name": "DCGM_EXPORTER_KUBERNETES", "value": "true"}]
    exporter = {"dcgmExporter": {"config": {"name": _COUNTERS}, "env": environment, **unmonitored}}
    out.add_yaml("values/gpu-operator.yaml", exporter)
    out.add_yaml("patches/cluster-policy.yaml", {"spec": exporter})
    tool = "oc" if own.flavour == "openshift" else "kubectl"
    out.step(
        "Point the GPU Operator's exporter at the counters. The patch replaces its `env`, so add any variables of your "
        "own first. If Helm installed the operator, also add `values/gpu-operator.yaml` to its values:",
        f'{tool} patch "$({tool} get clusterpolicies.nvidia.com --output name)" --type merge '
        "--patch-file patches/cluster-policy.yaml",
        f"{tool} rollout restart daemonset/nvidia-dcgm-exporter --namespace {context.dcgm_namespace}",
    )
