"""The Kubernetes API server was not being watched, and no other source says which pods there were.

A pod that came and went in such a gap is not billed, and one that went in it is billed only until the gap began. Unlike
a scrape, a watch is exact, so even a gap of seconds counts.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

from gpuledger.books.reconciliation.checks.silent_source import find_nodes_without_labels
from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.books.reconciliation.silences import find_unwatched_time
from gpuledger.core import times
from gpuledger.core.times import DAY_MS, HOUR_MS, SECOND_MS, Interval
from gpuledger.model.usage import Workload

NOT_WATCHED = Cause(
    "missing_data",
    "not_watched",
    "the Kubernetes API server was not being watched, so pods that ended then may be missing or cut short",
    "The API server has no history. Ingest that time from a Prometheus that scrapes kube-state-metrics, or accept "
    "this break. `gpuledger serve` watches without gaps.",
)


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        if gaps := find_unwatched_time(scope, scope.witnesses(cluster_id)):
            with_cards = {row["node"] for row in scope.node_sums if row["cluster_id"] == cluster_id and row["on_card"]}
            labelled = with_cards - find_nodes_without_labels(scope, cluster_id)
            for close_together in _group_gaps(gaps):
                yield from _find_doubts(scope, cluster_id, close_together, labelled)


def _group_gaps(gaps: list[Interval]) -> list[list[Interval]]:
    """Groups gaps that follow each other closely, up to a day of them, since reads from cron leave very many."""
    groups = [[gaps[0]]]
    for gap in gaps[1:]:
        if gap[0] - groups[-1][-1][1] < HOUR_MS and gap[0] - groups[-1][0][0] < DAY_MS:
            groups[-1].append(gap)
        else:
            groups.append([gap])
    return groups


def _find_doubts(scope: Scope, cluster_id: int, gaps: list[Interval], labelled: set[str]) -> Iterator[Doubt]:
    """Yields the time of the pods that vanished in the gaps, and the time of the GPUs that nobody is known to hold."""
    witnesses, during = scope.witnesses(cluster_id), (gaps[0][0], gaps[-1][1])
    around = during[0] - SECOND_MS, during[1] + SECOND_MS
    # Where an exporter names the pods, its labels stand in for the records.
    unlabelled_gaps = times.without(gaps, witnesses.telemetry)
    doubt = Doubt(NOT_WATCHED, scope.clusters[cluster_id], None, during, 0)
    rows = scope.snapshot.index(cluster_id).workloads_during(around)
    accounted_ms: Counter[str] = Counter()
    for row in {(row.namespace, row.workload, row.uid): row for row in rows if row.basis == "scheduler"}.values():
        if not (row.node and row.gpus and row.start_ms and row.end_ms):
            continue
        # A request for a fraction or a slice is in cards already.
        gpus = row.gpus if row.gpus % 1 else row.gpus * witnesses.find_unit_size(row.node, row.start_ms)
        blind = unlabelled_gaps if row.node in labelled else gaps
        missing_ms = 0
        start_ms, end_ms = gaps[max(0, bisect_right(gaps, (row.end_ms + 1,)) - 1)]
        if row.state == "Running" and start_ms <= row.end_ms < end_ms:
            # Labels carry a pod on only through an outage that is longer than `max_gap`.
            is_long = end_ms - start_ms > scope.settings.telemetry.max_gap_ms
            missing_ms = _length_ms(times.within([(row.end_ms, end_ms)], blind if is_long else gaps))
        if missing_ms:
            workload = Workload(row.namespace, row.workload, row.uid)
            yield doubt._replace(time_us=round(gpus * missing_ms * 1000), workload=workload)
        held_ms = _length_ms(times.within([(row.start_ms, row.end_ms)], blind))
        accounted_ms[row.node] += round(gpus * (held_ms + missing_ms))
    unheld_ms = sum(
        max(0, round(gpus * _length_ms(unlabelled_gaps if node in labelled else gaps)) - accounted_ms[node])
        for node, gpus in witnesses.count_listed_cards(around).items()
    )
    if unheld_ms:
        yield doubt._replace(time_us=unheld_ms * 1000)


def _length_ms(intervals: list[Interval]) -> int:
    return sum(end - start for start, end in intervals)
