"""Decides when a pod finished, and whether it lived through an outage of its node (rule 8)."""

from typing import NamedTuple

from gpuledger.core.times import MINUTE_MS, Interval, without
from gpuledger.metering.spans import end_of
from gpuledger.model.evidence import Span, is_watched

# The kubelet changes a pod's phase a little after its last container has stopped.
_PHASE_LAG_MS = MINUTE_MS
# A node that is Ready again needs a moment to report the pods that it lost, and then a scrape has to see that.
SURVIVAL_MS = 2 * MINUTE_MS


class End(NamedTuple):
    """When a pod finished."""

    alive_until_ms: int
    """The last instant at which the pod is known to have been alive. Any time from here to `at_ms` is inferred."""
    at_ms: int


def end_of_pod(
    facts: dict[str, list[Span]], labels: list[Span], completed_ms: int | None, max_gap_ms: int
) -> End | None:
    """Returns when a pod finished (rule 8), or None if it was not seen to.

    `labels` are the times in which an exporter named the pod.
    """
    if "ended" in facts:
        # The API server's word is exact. If a node's clock was ahead, the span stops at the instant when it was read.
        at_ms = min(min(int(span.get("at_ms")) for span in facts["ended"]), max(s.last_ms + 1 for s in facts["ended"]))
        return End(at_ms, at_ms)
    if "finished" not in facts:
        if completed_ms and _completed_without_phases(facts, labels, completed_ms, max_gap_ms):
            return End(completed_ms, completed_ms)
        return None
    noticed_ms = min(span.first_ms for span in facts["finished"])
    # The API server's `created` reaches back to the creation, through time in which the pod was not seen.
    everything = [
        span for spans in facts.values() for span in spans if not (span.fact == "created" and is_watched(span))
    ]
    if completed_ms:
        # A restart leaves a completion time too, and so does one container of several.
        signs_of_life = facts.get("running") or (facts.get("phases", []) if _has_kept_phases(facts) else everything)
        ran_on = _last_scrape_before(noticed_ms, signs_of_life, max_gap_ms) > completed_ms + _PHASE_LAG_MS
        if not ran_on or _only_the_phase_lagged(facts, labels, completed_ms, noticed_ms, max_gap_ms):
            return End(min(completed_ms, noticed_ms), min(completed_ms, noticed_ms))
    listed_ms = _last_scrape_before(noticed_ms, everything, max_gap_ms)
    running_ms = _last_scrape_before(noticed_ms, facts.get("running", []), max_gap_ms)
    # The phase gives the very scrape, where the pod's other series give only their interval.
    unfinished_ms = running_ms if listed_ms - running_ms <= max_gap_ms else listed_ms
    if not unfinished_ms:
        # It may never have run, unless something had to stop it.
        stopped_ms = min((int(span.get("at_ms") or 0) for span in facts.get("disrupted", ())), default=0)
        return End(min(stopped_ms, noticed_ms), min(stopped_ms, noticed_ms))
    # Through an outage of kube-state-metrics, the labels tell better than the midpoint does.
    named = [span for span in labels if span.first_ms <= unfinished_ms < span.last_ms - max_gap_ms]
    if named and noticed_ms - unfinished_ms > max_gap_ms:
        return End(unfinished_ms, min(noticed_ms, max(end_of(span, max_gap_ms) for span in named)))
    return End(unfinished_ms, (unfinished_ms + noticed_ms) // 2)


def _only_the_phase_lagged(
    facts: dict[str, list[Span]], labels: list[Span], completed_ms: int, noticed_ms: int, max_gap_ms: int
) -> bool:
    """Returns whether the labels stopped with the completion time, and that still stood when the pod had finished.

    A container that had gone on would have left a later time.
    """
    named_ms = max((span.last_ms for span in labels if span.first_ms < noticed_ms), default=None)
    stood = any(span.last_ms >= noticed_ms and span.get("at_ms") == str(completed_ms) for span in facts["completed"])
    return stood and named_ms is not None and -max_gap_ms <= named_ms - completed_ms <= _PHASE_LAG_MS


def _has_kept_phases(facts: dict[str, list[Span]]) -> bool:
    return any(span.get("with_phases") for span in facts["completed"])


def _completed_without_phases(
    facts: dict[str, list[Span]], labels: list[Span], completed_ms: int, max_gap_ms: int
) -> bool:
    """Returns whether a completion time ends a pod with no phases. It does unless the pod was seen going on."""
    if not _has_kept_phases(facts):
        return False
    phases = [*facts.get("phases", ()), *facts.get("running", ())]
    last_seen_ms = max(span.last_ms for spans in facts.values() for span in spans)
    return (
        all(span.last_ms < completed_ms for span in phases)
        and all(span.last_ms <= completed_ms + max_gap_ms for span in labels if span.first_ms <= completed_ms)
        and any(last_seen_ms - span.last_ms <= _PHASE_LAG_MS for span in facts["completed"])
    )


def _last_scrape_before(instant_ms: int, spans: list[Span], max_gap_ms: int) -> int:
    """Returns the last scrape before an instant, or 0 if there was none.

    Within a span it is estimated from the interval.
    """
    scrapes = [0]
    for span in spans:
        if span.last_ms < instant_ms:
            scrapes.append(span.last_ms)
        elif span.first_ms < instant_ms:
            scrapes.append(max(span.first_ms, instant_ms - (end_of(span, max_gap_ms) - span.last_ms)))
    return max(scrapes)


def split_at_restarts(alive: Interval, restarts: list[Span]) -> list[Interval]:
    """Cuts a pod's life wherever a higher count of a container's restarts was first seen."""
    first_seen: dict[tuple[str, str], int] = {}
    for span in sorted(restarts, key=lambda span: span.first_ms):
        first_seen.setdefault((span.get("container"), span.get("count")), span.first_ms)
    return without([alive], [(at_ms - 1, at_ms) for at_ms in first_seen.values()])


def survived(unbroken: list[Interval], since_ms: int, ready_again_ms: int | None) -> bool:
    """Returns whether a pod was still running, without a restart, once its node was Ready again."""
    if ready_again_ms is None or not unbroken:
        return False
    # A restart that the first scrape of the outage shows happened before it.
    since_ms = max(since_ms, unbroken[0][0])
    return any(start <= since_ms and ready_again_ms + SURVIVAL_MS <= end for start, end in unbroken)
