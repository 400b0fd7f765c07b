"""Finds the labels and annotations that decide a bill, and that no source has ever given."""

from collections.abc import Iterator

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.core.findings import Finding
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.evidence import Kind, Span, is_watched
from gpuledger.model.keys import ANNOTATION_PREFIX, NODE_LABEL_PREFIX, stored_name
from gpuledger.model.object_metadata import allowlisted_keys
from gpuledger.model.settings.schema import Settings


def find_unseen_keys(snapshot: Snapshot, settings: Settings, during: Interval) -> Iterator[Finding]:
    """Yields a finding for each such key. Prometheus cannot tell a label that nothing has from one that is left out."""
    for key in allowlisted_keys(settings):
        if _is_known(snapshot, key):
            continue
        prefix, _, name = key.partition(":")
        is_annotation = key.startswith(ANNOTATION_PREFIX)
        # An annotation that was given and not stored is a break of its own.
        if is_annotation and Attributes(snapshot, during, settings.telemetry.max_gap_ms).namespaces_omitting(key):
            continue
        objects = "pod or namespace" if is_annotation else prefix.removesuffix("_label")
        flag = "--metric-annotations-allowlist" if is_annotation else "--metric-labels-allowlist"
        yield Finding(
            "key_never_seen",
            "warning",
            key,
            f"The settings go by {key}, which no source has given for any {objects}. So the next rule applies.",
            f"If some {objects} has it, add {name} to kube-state-metrics' {flag}, or read the API server. "
            "`gpuledger doctor` prints the whole list.",
        )


def _is_known(snapshot: Snapshot, key: str) -> bool:
    """Tells whether some object has had the key, or the API server has shown that none has."""
    is_annotation, name = key.startswith(ANNOTATION_PREFIX), stored_name(key)
    in_detail = name.replace(":", "_") if is_annotation else f"label_{name}"

    def tells(span: Span) -> bool:
        return span.fact in ("labels", "annotations") and (is_watched(span) or bool(span.get(in_detail)))

    for index in map(snapshot.index, snapshot.catalog.clusters()):
        objects = index.facts_of_kind(Kind.NODE if key.startswith(NODE_LABEL_PREFIX) else Kind.NAMESPACE)
        if any(tells(span) for spans in objects.values() for span in spans):
            return True
        if is_annotation and index.has_workload_with([name], (BEGINNING_MS, FOREVER_MS)):
            return True
    return False
