"""The series that a tenant's own monitor or rule made. They can say anything, so no bill uses them.

An honest exporter's series look the same if its monitor is in a namespace that nobody named as trusted. So the cards
and nodes that they show are noted, and reconciliation asks whether any other source has those.
"""

from collections.abc import Callable, Collection, Iterable

from gpuledger.core.findings import some_of
from gpuledger.model.evidence import LEFT_OUT_CARDS, LEFT_OUT_RECORDS, Facts, Kind, Origin, Span, join_spans, pairs
from gpuledger.model.metrics import KUBE_NODE_UNITS, KUBE_REQUESTS, TENANT_MONITOR_LABEL
from gpuledger.model.readings import unbroken_runs
from gpuledger.model.settings.schema import Telemetry
from gpuledger.sources.exporters import kube_state
from gpuledger.sources.samples import Labels, Samples


def describe_tenants_series(namespaces: Iterable[str]) -> str:
    return (
        f"Monitors or rules in {some_of(namespaces)} make series with names that gpuledger reads. They are left out, "
        "since a tenant could forge its bill with them."
    )


def split_off_tenants_series(samples: Samples, trusted: Collection[str]) -> tuple[Samples, Samples]:
    """Returns the series that are believed, and those that are not. A trusted namespace's series lose their mark."""
    if not any(TENANT_MONITOR_LABEL in labels for labels in samples.labels):
        return samples, Samples.concatenate([])
    labels = [_unmarked(one) if one.get(TENANT_MONITOR_LABEL) in trusted else one for one in samples.labels]
    samples = Samples(labels, samples.offsets, samples.times_ms, samples.values)
    is_marked = [TENANT_MONITOR_LABEL in one for one in labels]
    return samples.only_series([not marked for marked in is_marked]), samples.only_series(is_marked)


def _unmarked(labels: Labels) -> Labels:
    return {name: value for name, value in labels.items() if name != TENANT_MONITOR_LABEL}


def facts_of(gpu_series: Samples, origin_of: Callable[[Labels], Origin | None]) -> Facts:
    """Returns when the GPU series that were left out showed each card."""
    spans = []
    for series, _, first_ms, last_ms, step_ms in unbroken_runs(gpu_series.offsets, gpu_series.times_ms):
        labels = gpu_series.labels[series]
        if origin := origin_of(labels):
            detail = pairs(card=origin.card, host=origin.host, gpu_model=origin.gpu_model)
            spans.append(Span(labels[TENANT_MONITOR_LABEL], detail, "", first_ms, last_ms, step_ms))
    return {LEFT_OUT_CARDS: join_spans(spans)} if spans else {}


def facts_of_records(theirs: Samples, telemetry: Telemetry) -> Facts:
    """Returns when the series of kube-state-metrics that were left out showed GPUs on each node, and how many.

    Pods are not told apart, so that a tenant's own copy of kube-state-metrics adds little to the index.
    """
    of_gpus = theirs.only_series([one["__name__"] in (*KUBE_REQUESTS, *KUBE_NODE_UNITS) for one in theirs.labels])
    spans = []
    for namespace in {labels[TENANT_MONITOR_LABEL] for labels in of_gpus.labels}:
        own = of_gpus.only_series([labels[TENANT_MONITOR_LABEL] == namespace for labels in of_gpus.labels])
        for subject, stated in kube_state.facts_of(own, telemetry)[0].items():
            for span in stated:
                node = subject.name if subject.kind == Kind.NODE else span.get("node")
                if node and float(span.get("count") or 0):
                    detail = pairs(host=node, gpus=span.get("count"))
                    spans.append(Span(namespace, detail, "", span.first_ms, span.last_ms, span.step_ms))
    return {LEFT_OUT_RECORDS: join_spans(spans)} if spans else {}
