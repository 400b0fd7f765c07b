"""Finds the times in which one shard of kube-state-metrics was silent while the others went on (rule 7).

Each shard lists some of the nodes and some of the pods, so its silence looks as if those had been deleted. It gives
itself away by a node that vanishes with the shard's last scrape, although the node's cards go on giving readings.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from gpuledger.core.times import FOREVER_MS, Interval, union, within, without
from gpuledger.metering.nodes.node_state import is_listing, time_scraped
from gpuledger.metering.spans import by_fact
from gpuledger.model.evidence import Span


def find_last_scrapes(records: Iterable[Span], max_gap_ms: int) -> set[int]:
    """Returns each instant after which one scrape target fell silent while another went on."""
    runs = _join_spans((span for span in records if span.stream), max_gap_ms)
    scraped = time_scraped(runs, max_gap_ms)
    return {
        span.last_ms
        for span in runs
        if any(start <= span.last_ms and span.last_ms + max_gap_ms < end for start, end in scraped)
    }


def find_vanishings(spans: Iterable[Span], last_scrapes: set[int], max_gap_ms: int) -> list[Interval]:
    """Returns the times in which no target listed a node, if they began with some target's last scrape."""
    listed = time_scraped(_join_spans(filter(is_listing, spans), max_gap_ms), max_gap_ms)
    unlisted = without([(listed[0][0], FOREVER_MS)], listed) if listed else []
    return [(start, end) for start, end in unlisted if start - 1 in last_scrapes]


def find_shard_outages(
    records: Iterable[Span], nodes: Mapping[str, list[Span]], seen: Callable[[str], list[Interval]], max_gap_ms: int
) -> list[Interval]:
    """Returns the times in which a shard was silent. `seen` gives the time in which a node's cards gave readings."""
    if not (last_scrapes := find_last_scrapes(records, max_gap_ms)):
        return []
    return union(
        outage
        for node, spans in nodes.items()
        if (vanishings := find_vanishings(spans, last_scrapes, max_gap_ms))
        for outage in _limit_to_time_seen(vanishings, seen(node), max_gap_ms)
    )


def _limit_to_time_seen(vanishings: list[Interval], readings: list[Interval], max_gap_ms: int) -> Iterator[Interval]:
    for start, end in vanishings:
        # A node that was really deleted falls silent too, even if a node of its name comes back later.
        if any(first_ms <= start + max_gap_ms < min(after_ms, end) for first_ms, after_ms in readings):
            last_ms = within(readings, [(start, end)])[-1][1]
            yield start, end if end - last_ms <= max_gap_ms else last_ms


def _join_spans(spans: Iterable[Span], max_gap_ms: int) -> list[Span]:
    return [span for same_fact in by_fact(spans, max_gap_ms).values() for span in same_fact]
