"""A team rule or a rate names an annotation whose value was not stored, because no setting named it at the ingest."""

from collections import defaultdict
from collections.abc import Iterator

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.books.reconciliation.doubts import WORKLOAD_COLUMNS, Cause, Doubt, workload_in
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS
from gpuledger.ledger.query.scans import one_of
from gpuledger.model.keys import ANNOTATION_PREFIX
from gpuledger.model.object_metadata import keys_named_in

ANNOTATION_OMITTED = Cause(
    "doubtful_source",
    "annotation_omitted",
    "pods were billed without an annotation that a rule names, because they were ingested before any setting named it",
    "Ingest that time again, with the settings that have the rule. If no source still has it, accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    settings = scope.settings
    named = set(keys_named_in((*settings.team, *settings.rate, *settings.cost_centre)))
    named |= set(settings.telemetry.user_from) if "user" in named else set()
    attributes = Attributes(scope.snapshot, scope.during, settings.telemetry.max_gap_ms)
    for key in sorted(key for key in named if key.startswith(ANNOTATION_PREFIX)):
        if namespaces := attributes.namespaces_omitting(key):
            yield from _find_doubts(scope, attributes, key, namespaces)


def _find_doubts(scope: Scope, attributes: Attributes, key: str, namespaces: set[str]) -> Iterator[Doubt]:
    for row in scope.usage().rows(
        f"""
        SELECT cluster_id, gpu_model, {", ".join(WORKLOAD_COLUMNS)},
               list(hour_ms) AS hours_ms, list(time_us) AS times_us
        FROM usage WHERE status = 'held' AND {one_of("namespace", namespaces)} GROUP BY ALL
        """
    ):
        workload = row["cluster_id"], row["namespace"], row["workload"], row["uid"]
        by_hour: defaultdict[int, int] = defaultdict(int)
        for hour_ms, time_us in zip(row["hours_ms"], row["times_us"], strict=True):
            if attributes.is_omitted(key, workload, hour_ms):
                by_hour[hour_ms] += time_us
        if by_hour and (during := scope.clip(min(by_hour), max(by_hour) + HOUR_MS)):
            cluster, time_us, model = scope.clusters[row["cluster_id"]], sum(by_hour.values()), row["gpu_model"] or ""
            yield Doubt(ANNOTATION_OMITTED, cluster, None, during, time_us, workload_in(row), model, True, key)
