"""The series that a tenant's own monitor or rule made. They can say anything, so no bill uses them.

An honest exporter's series look the same if its monitor is in a namespace that nobody named as trusted. So the cards
that they show are noted, and reconciliation asks whether any other source has those.
"""

from collections.abc import Callable, Collection, Iterable

from gpuledger.core.findings import some_of
from gpuledger.model.evidence import LEFT_OUT_CARDS, Facts, Origin, Span, join_spans, pairs
from gpuledger.model.metrics import TENANT_MONITOR_LABEL
from gpuledger.model.readings import unbroken_runs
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
