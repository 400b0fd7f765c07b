"""Looks up a node's labels as they were in the hour of use (rule 13)."""

from collections import Counter
from functools import cache, cached_property
from itertools import pairwise
from zoneinfo import ZoneInfo

from gpuledger.core import times
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, MINUTE_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.holdings import dated_labels
from gpuledger.metering.spans import Timeline, by_fact, end_of, extend, value_at
from gpuledger.model.evidence import Kind, Span
from gpuledger.model.keys import stored_name

# A new node or namespace gets some labels a little later, such as from the daemon that finds the node's GPUs.
LABELLED_WITHIN_MS = 15 * MINUTE_MS
_NEVER_LABELLED: Timeline[str | None] = [(BEGINNING_MS, FOREVER_MS, None)]


class NodeLabels:
    """The labels of all nodes. They are read from the catalog when they are first needed."""

    def __init__(self, snapshot: Snapshot, zone: ZoneInfo, max_gap_ms: int) -> None:
        self._snapshot, self._zone, self._max_gap_ms = snapshot, zone, max_gap_ms
        self._timelines = cache(self._timelines_of)

    def timeline(self, cluster: str, node: str | None, key: str) -> Timeline[str | None]:
        """Returns a node's value of a key such as `node_label:pool` over all time. It changes only between hours."""
        return self._timelines(key).get((cluster, node or ""), _NEVER_LABELLED)

    def value(self, cluster: str, node: str | None, key: str, at_ms: int) -> str | None:
        return value_at(self.timeline(cluster, node, key), at_ms)

    def changes_ms(self, key: str) -> set[int]:
        """Returns the instants at which any node's value of the key changes."""
        return {start_ms for timeline in self._timelines(key).values() for start_ms, _, _ in timeline[1:]}

    def names(self) -> set[str]:
        """Returns the name of every label that some node has had, as kube-state-metrics spells it."""
        return {name for dated, _ in self._labels.values() for _, _, labels in dated for name in labels}

    def _timelines_of(self, key: str) -> dict[tuple[str, str], Timeline[str | None]]:
        found, name = {}, stored_name(key)
        for node, (dated, spans) in self._labels.items():
            exact: Timeline[str | None] = []
            for start_ms, end_ms, labels in dated:
                extend(exact, start_ms, end_ms, labels.get(name) or None)
            found[node] = exact if len(exact) == 1 else _by_the_hour(exact, self._time_seen(spans), self._zone)
        return found

    def _time_seen(self, spans: list[Span]) -> list[Interval]:
        joined = by_fact(spans, self._max_gap_ms)["labels"]
        # A change of labels leaves a gap of one scrape, in which the node was there all the same.
        runs = times.union((span.first_ms, end_of(span, self._max_gap_ms) + MINUTE_MS) for span in joined)
        return [(start_ms, end_ms - MINUTE_MS) for start_ms, end_ms in runs]

    @cached_property
    def _labels(self) -> dict[tuple[str, str], tuple[Timeline[dict[str, str]], list[Span]]]:
        """By cluster and node, the labels over time and the spans that they come from."""
        return {
            (cluster, subject.name): (dated_labels(own, self._max_gap_ms), own)
            for cluster_id, cluster in self._snapshot.catalog.clusters().items()
            for subject, spans in self._snapshot.index(cluster_id).facts_of_kind(Kind.NODE).items()
            if (own := [span for span in spans if span.fact == "labels"])
        }


def _by_the_hour(exact: Timeline[str | None], seen: list[Interval], zone: ZoneInfo) -> Timeline[str | None]:
    """Gives each hour the value that the node was seen with for the longest part of it, since usage is hourly.

    Only the time in which the node was seen counts. So a node that takes the name of an earlier one has its own labels
    from its first hour on.
    """
    pieces = _backdate_first_labels(exact, seen)
    hours = {times.hour_start_ms(start_ms, zone) for start_ms, _, _ in pieces[1:]}
    edges = sorted({BEGINNING_MS, FOREVER_MS, *hours, *(times.hour_end_ms(hour_ms, zone) for hour_ms in hours)})
    hourly: Timeline[str | None] = []
    for start_ms, end_ms in pairwise(edges):
        seen_ms = Counter({value_at(pieces, start_ms): 0})
        if start_ms in hours:
            for first_ms, last_ms, value in pieces:
                if first_ms < end_ms and start_ms < last_ms:
                    part = max(first_ms, start_ms), min(last_ms, end_ms)
                    seen_ms[value] += sum(times.overlap_ms(part, run) for run in seen)
        extend(hourly, start_ms, end_ms, seen_ms.most_common(1)[0][0])
    return hourly


def _backdate_first_labels(exact: Timeline[str | None], seen: list[Interval]) -> Timeline[str | None]:
    """Counts a label that a node gets just after it appears from when it appeared."""
    pieces: Timeline[str | None] = []
    for start_ms, end_ms, value in exact:
        first_seen_ms = min((first for first, last in seen if first < end_ms and start_ms < last), default=start_ms)
        is_late = value is None and end_ms - first_seen_ms <= LABELLED_WITHIN_MS
        extend(pieces, start_ms, end_ms, value_at(exact, end_ms) if is_late else value)
    return pieces
