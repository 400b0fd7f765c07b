"""An ingest left out rows that it could not read, and no whole source has covered that time since."""

from collections.abc import Iterator
from functools import partial

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.runs import count_gpus
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.metering.runs.run_records import held_intervals, holding_during
from gpuledger.model.evidence import RECORDS, SKIPPED_ROWS

_SKIPPED = Cause(
    "missing_data",
    "rows_skipped",
    "an ingest with --skip-bad-rows left out rows that it could not read, and those are not billed",
    "Fix the rows, and ingest the whole file again without that option. If they are no jobs, accept this break.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id, cluster in scope.clusters.items():
        spans = [span for span in scope.snapshot.index(cluster_id).spans(RECORDS) if not span.stream]
        whole = times.union((span.first_ms, span.last_ms + 1) for span in spans if not span.get(SKIPPED_ROWS))
        for span in spans:
            if not (skipped := int(span.get(SKIPPED_ROWS) or 0)):
                continue
            covered = span.first_ms, span.last_ms + 1
            for part in times.without(times.within([covered], [scope.during]), whole):
                # Nobody knows when those jobs ran, so they are spread over the time that their file covers.
                share = (part[1] - part[0]) / (covered[1] - covered[0])
                if time_us := round(skipped * _mean_run_us(scope, cluster_id, covered) * share):
                    yield Doubt(_SKIPPED, cluster, None, part, time_us)


def _mean_run_us(scope: Scope, cluster_id: int, during: Interval) -> float:
    runs = JobFiles(scope.snapshot, cluster_id).select(partial(holding_during, interval=during), during)
    start, end = held_intervals(runs)
    return float((count_gpus(runs) * (end - start)).mean() * 1000) if len(runs) else 0.0
