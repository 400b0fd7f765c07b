"""Finds the nodes that fail again and again, too often for it to be the bad luck that some node in a fleet has."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuledger.analysis.reliability.evidence import NodeEvidence
from gpuledger.analysis.reliability.faults import repairs_of
from gpuledger.analysis.reliability.observations import new_errors
from gpuledger.core import times
from gpuledger.core.findings import counted, some_of
from gpuledger.core.formatting import number
from gpuledger.core.times import Interval
from gpuledger.model.results.reliability import Lemon, NodeFailure
from gpuledger.model.xids import XidClass, classify_xid

_FEWEST_FAILURES = 3
# If all nodes are alike, this is at most the chance that any one of them is called a lemon.
_FALSE_ALARM_RATIO = 0.05


class TrackRecord(NamedTuple):
    node: NodeEvidence
    up_ms: int
    failures: list[tuple[Interval, str]]
    """The time and cause of each."""
    failed_jobs: list[str]


def find_lemons(records: Sequence[TrackRecord], period: Interval) -> Iterator[Lemon]:
    """Yields the lemons, with the most failures first. Each node is compared with all the others."""
    all_up_ms, all_failures = sum(one.up_ms for one in records), sum(len(one.failures) for one in records)
    for record in sorted(records, key=lambda one: -len(one.failures)):
        count, others_up_ms = len(record.failures), all_up_ms - record.up_ms
        if count >= _FEWEST_FAILURES and others_up_ms:
            expected = (all_failures - count) * record.up_ms / others_up_ms
            if _chance_of_at_least(count, expected) < _FALSE_ALARM_RATIO / len(records):
                yield _describe(record, expected, period)


def _chance_of_at_least(count: int, mean: float) -> float:
    """Returns the upper tail of a Poisson distribution."""
    if not mean:
        return 0.0
    return 1 - sum(math.exp(fewer * math.log(mean) - mean - math.lgamma(fewer + 1)) for fewer in range(count))


def _describe(record: TrackRecord, expected: float, period: Interval) -> Lemon:
    node, causes = record.node, Counter(cause for _, cause in record.failures)
    errors = (
        span for card in node.cards.values() for span in new_errors(card) if period[0] <= span.first_ms < period[1]
    )
    codes = {int(span.get("code")) for span in errors}
    xids = sorted(code for code in codes if classify_xid(code).kind in (XidClass.FATAL, XidClass.SUSPECT))
    repairs = sum(one.at_ms >= period[0] for one in repairs_of(node, period[1]))
    cause, most = causes.most_common(1)[0]
    parts = [f"{counted(len(record.failures), 'failure')} where the other nodes' rate gives {number(expected)}"]
    parts.append(f"{most:,} of them from {cause}" if most > 1 else "each of another cause")
    if xids:
        parts.append(f"XID {', '.join(map(str, xids))}")
    if repairs:
        parts.append(counted(repairs, "repair"))
    if record.failed_jobs:
        parts.append(f"{counted(len(record.failed_jobs), 'job')} ended ({some_of(record.failed_jobs)})")
    return Lemon(
        cluster=node.cluster,
        node=node.name,
        expected_failures=round(expected, 3),
        failures=[
            NodeFailure(start=times.to_datetime(start_ms), end=times.to_datetime(end_ms), cause=own)
            for (start_ms, end_ms), own in sorted(record.failures)
        ],
        failed_jobs=sorted(record.failed_jobs),
        xids=xids,
        repairs=repairs,
        evidence="; ".join(parts) + ".",
    )
