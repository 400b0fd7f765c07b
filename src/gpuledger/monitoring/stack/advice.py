"""Warns of a stack that will work, but may not be what its operator wants."""

from collections.abc import Iterator

from gpuledger.core.findings import Finding
from gpuledger.model.keys import ANNOTATION_PREFIX
from gpuledger.model.object_metadata import allowlisted_keys
from gpuledger.monitoring.stack import sizing
from gpuledger.monitoring.stack.context import RenderContext
from gpuledger.monitoring.stack.documents import duration, quantity
from gpuledger.monitoring.stack.fleet import ASSUMED_NODES, seconds


def on_size(context: RenderContext) -> Iterator[Finding]:
    fleet, size = context.fleet, context.size
    if not (context.known_nodes or context.measured or fleet.load.series or fleet.load.samples_per_second):
        message = f"The number of nodes is not given, so this is sized for {ASSUMED_NODES}."
        yield Finding("stack_nodes_assumed", "info", "nodes", message, "Give --nodes.")
    if fleet.gpu_interval_seconds < sizing.SHORTEST_GPU_INTERVAL_SECONDS:
        message = f"Reading the GPUs every {context.gpu_interval} can get in the way of workloads."
        yield Finding("stack_interval_short", "warning", "scrape_interval", message, "Use 15s, and never under 10s.")
    if 2 * fleet.other_interval_seconds * 1000 > context.settings.telemetry.max_gap_ms:
        message = "One missed scrape is longer than telemetry.max_gap, and would count as unknown time."
        remedy = "Set telemetry.max_gap to at least twice the interval."
        yield Finding("stack_interval_long", "warning", "scrape_interval", message, remedy)
    kept = max(size.retention_seconds, seconds(fleet.thanos.raw) if fleet.thanos else 0)
    if kept < sizing.RETENTION_TO_CLOSE_SECONDS and not fleet.remote_write:
        message = f"With {duration(kept)} of retention, a 31-day month cannot be read whole on the days after it ends."
        remedy = f"Keep {duration(sizing.RETENTION_TO_CLOSE_SECONDS)} or more, or ingest on a schedule."
        yield Finding("stack_retention_short", "warning", "retention", message, remedy)
    if size.retention_size_bytes < size.disk_bytes:
        message = (
            f"The limit of {quantity(size.retention_size_bytes)}B would delete data before {context.retention} pass."
        )
        remedy = f"Give it a volume of {quantity(sizing.volume_bytes(sizing.retention_size_bytes(size.disk_bytes)))}B."
        yield Finding("stack_volume_small", "warning", "prometheus.volume", message, remedy)
    elif size.retention_size_bytes > size.volume_bytes * (sizing.MOST_OF_A_VOLUME + 0.05):
        message = "The retention size leaves too little of the volume for compaction."
        yield Finding("stack_volume_small", "warning", "prometheus.volume", message, "Make it 80% of the volume.")
    if size.shards > 1:
        message = f"Each of the {size.shards} shards has only its own targets, and its rules see no others."
        remedy = "Ingest from the query layer, point grafana.prometheus at it, and give its ruler the rule file."
        yield Finding("stack_sharded", "warning", "prometheus.shards", message, remedy)
    elif size.series > sizing.SERIES_A_SHARD:
        message = f"{size.series:,} series are more than one server should hold."
        yield Finding("stack_sharded", "warning", "prometheus.shards", message, "Leave prometheus.shards out.")


def on_rendering(context: RenderContext) -> Iterator[Finding]:
    fleet, kubernetes = context.fleet, context.fleet.kubernetes
    on_kubernetes = context.target == "kubernetes"
    adding = on_kubernetes and kubernetes.existing
    openshift = on_kubernetes and kubernetes.flavour == "openshift"
    if not adding:
        yield from on_size(context)
    if not (adding or openshift or fleet.alerts.webhook):
        message = f"No receiver is set for {'warnings' if fleet.alerts.critical_webhook else 'alerts'}."
        yield Finding("stack_no_receiver", "warning", "alerts.webhook", message, "Set alerts.webhook.")
    if not on_kubernetes and not context.hosts:
        message = "No nodes are named, so only this machine is scraped."
        yield Finding("stack_no_hosts", "warning", "hosts", message, "Add [[hosts]], or [[inventory]] in the settings.")
    if on_kubernetes and not adding and not kubernetes.storage_class:
        message = "The volumes take the cluster's default storage class, which must not be NFS."
        yield Finding("stack_storage_class", "info", "kubernetes.storage_class", message, "Name one of local NVMe.")
    if fleet.federation and fleet.federation.aggregates_only:
        message = "Federation carries the fleet's aggregates only, and no bill can be made from them."
        yield Finding("stack_aggregates_only", "info", "federation", message, "Ingest from this cluster's own server.")
    if on_kubernetes and fleet.thanos and not fleet.thanos.image:
        message = "Only the Thanos sidecar is rendered. Nothing is downsampled or deleted until a compactor runs."
        remedy = "Set thanos.image, or give your own Thanos the flags in thanos/arguments.yaml."
        yield Finding("stack_sidecar_only", "warning", "thanos.image", message, remedy)
    if openshift:
        message = "OpenShift drops kube_pod_created and kube_pod_completion_time, so waits in the queue are unknown."
        yield Finding("stack_openshift_queue", "info", "openshift", message, "Held hours do not need them.")
        goes_by_annotations = any(key.startswith(ANNOTATION_PREFIX) for key in allowlisted_keys(context.settings))
        if kubernetes.kai_namespace or goes_by_annotations:
            message = "OpenShift's kube-state-metrics exports no annotations, which KAI's fractions or your rules need."
            remedy = "Add a [[source]] with kubernetes = true, which reads them from the API server."
            yield Finding("stack_openshift_annotations", "warning", "openshift", message, remedy)
