"""Checks that the GPU series name who holds each card, in labels that mean what they seem to."""

from collections.abc import Iterator

from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.model.metrics import KUBE_PHASE, KUBE_REQUESTS, Signal
from gpuledger.monitoring.doctor.check import Check, Unchecked
from gpuledger.monitoring.doctor.current_nodes import break_note, nodes_of
from gpuledger.monitoring.doctor.remedies import with_command, with_yaml
from gpuledger.monitoring.doctor.server import Server

BUSY_RATIO = 0.05
_POD = "namespace, pod, exported_namespace, exported_pod"
_OWN_LABELS = {"relabelings": [{"action": "labeldrop", "regex": "namespace|pod|container"}]}


def check_holders_named(server: Server) -> Iterator[Finding]:
    """Finds a server on which no GPU series names a pod or a job."""
    cards = {origin.card for origin in server.origins}
    if server.held:
        return
    has_records = KUBE_REQUESTS[0] in server.kube_names()
    if has_records and not (_gpu_pods_run(server) or _is_busy(server)):
        raise Unchecked("No GPU is held or busy now.", "Run doctor again while a workload has a GPU.")
    in_use = [node for node in nodes_of(server) if node.pods] if has_records else []
    if in_use and all(node.state.is_divided for node in in_use):
        # No exporter can name the pods of HAMi or Volcano. The check `allowlists` looks at what else names their cards.
        return
    message = f"No series of the {counted(len(cards), 'GPU')} names a pod or a job. "
    if has_records or any(source.sacct for source in server.settings.source):
        message += "The scheduler's records give the held hours, but on a shared node whose GPU is whose is estimated."
        yield Finding("no_workload_labels", "warning", server.source.name, message, _remedy(server))
    elif _is_busy(server):
        message += "Some are busy, and this server alone cannot say whom to bill. A Slurm site can ingest sacct too. "
        message += break_note("unowned_work")
        yield Finding("no_workload_labels", "error", server.source.name, message, _remedy(server))
    else:
        message += "None is busy either, so they may all be free."
        yield Finding("no_workload_labels", "warning", server.source.name, message, _remedy(server))


def check_plain_labels(server: Server) -> Iterator[Finding]:
    """Finds `namespace` and `pod` labels that name the exporter's own pod, and so mislead other rules and panels."""
    pods = server.exporter_pods
    if jobs := {one.labels.get("job", "") for one in server.held if "exported_namespace" in one.labels}:
        message = (
            "The holder is in exported_namespace and exported_pod. gpuledger reads those, but a rule or panel that "
            "goes by `namespace` sees only the exporter's own."
        )
        remedy = with_yaml(
            "To have it in `namespace`, set on the monitor's endpoint:", {"honorLabels": True} | _OWN_LABELS
        )
        yield Finding("holder_in_exported_labels", "info", some_of(jobs), message, remedy)
    elif server.held and (own := {one.pod for one in server.origins if one.pod and pods.named_in(one)}):
        message = "Free GPUs carry the exporter's own pod. gpuledger does not bill it, but other rules and panels may."
        remedy = with_yaml("Add to the monitor's endpoint:", _OWN_LABELS)
        yield Finding("exporter_as_holder", "info", some_of(own), message, remedy)


def _gpu_pods_run(server: Server) -> bool:
    running = server.current([KUBE_PHASE], 'phase="Running"')
    requests = server.current(KUBE_REQUESTS[:1], server.gpu_resources)
    return bool(server.query(f"count({requests} and on ({_POD}) ({running} == 1))"))


def _is_busy(server: Server) -> bool:
    metrics, names = server.normaliser.metrics, server.gpu_names(Signal.UTILIZATION, Signal.ENGINE_ACTIVITY)
    # The upper bound leaves out DCGM's codes for no value.
    busy = (f"count({server.current([name])} * {metrics[name].scale} > {BUSY_RATIO} <= 100)" for name in names)
    return any(map(server.query, busy))


def _remedy(server: Server) -> str:
    if server.on_kubernetes:
        return with_yaml(
            "Let the exporter read the kubelet's pod resources, and keep those labels. In the GPU Operator's values:",
            [{"name": "DCGM_EXPORTER_KUBERNETES", "value": "true"}],
            "dcgmExporter.env",
        )
    return with_command(
        "Under Slurm, install these hooks and give dcgm-exporter their folder as --hpc-job-mapping-dir. On Kubernetes, "
        "set DCGM_EXPORTER_KUBERNETES=true.",
        *("gpuledger", "slurm-hooks", "--out", "hooks"),
    )


CHECK = Check("holders", (check_holders_named, check_plain_labels), decides_billing=True)
