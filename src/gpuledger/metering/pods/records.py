"""Turns the facts about one pod name into a record of each pod that had it: its node, time and GPUs (rule 8)."""

from bisect import bisect_right
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.core.times import Interval, union
from gpuledger.metering.pods.ends import SURVIVAL_MS, end_of_pod, split_at_restarts
from gpuledger.metering.pods.object_labels import merge_labels
from gpuledger.metering.pods.parts import Asked, read_asked
from gpuledger.metering.pods.requests import Requests, requests_in
from gpuledger.metering.spans import Nearby, Timeline, by_fact, end_of, latest
from gpuledger.model.evidence import Pairs, Span
from gpuledger.model.fractions import GPU_GROUP, SIDE_FACTS

# These facts come from a GPU exporter's labels. All others come from kube-state-metrics.
LABEL_FACTS = ("named", "claimed", "exports", "confirmed")


class PodRecord(Struct, frozen=True):
    """What kube-state-metrics said of one pod."""

    uid: str
    node: str
    requests: Requests
    asked: Asked
    """What the pod says about fractions of cards."""
    created_ms: int | None
    start_ms: int
    last_seen_ms: int
    end_ms: int
    """The end of its holding. Any time from `last_seen_ms` to here is inferred from the scrape interval."""
    has_start: bool
    """Whether the scheduler gave the pod's start. Otherwise `start_ms` is only when the pod was first seen."""
    has_ended: bool
    """Whether the pod was seen to have finished. Otherwise its series just end."""
    unbroken: list[Interval]
    """The time in which the pod was alive, cut at each restart."""
    unsized: bool
    """Whether the pod has a DRA claim or a shared card's label, or requests what may be a GPU and is not understood."""
    known: Interval
    """All the time that the record covers, including the pod's wait and its being listed after it finished."""
    state: str
    owner: str | None
    priority_class: str | None
    labels: Timeline[Pairs]
    annotations: Timeline[Pairs]
    """The annotations that are stored, under names such as `annotation_gpu_fraction`."""


def records_of(spans: list[Span], max_gap_ms: int) -> list[PodRecord]:
    """Returns the record of each pod that has had one name, in the order of their starts (rule 8)."""
    by_uid: dict[str, list[Span]] = {}
    for span in spans:
        if span.fact not in LABEL_FACTS and span.fact not in SIDE_FACTS:
            by_uid.setdefault(span.get("uid"), []).append(span)
    nameless = by_uid.pop("", [])
    pods = list(by_uid.items())
    if nameless:
        near = Nearby([(span.first_ms, span.last_ms, span) for span in nameless])
        for own in by_uid.values():
            first_ms, last_ms = min(span.first_ms for span in own), max(span.last_ms for span in own)
            own.extend(span for span in near(first_ms, last_ms) if first_ms <= span.last_ms)
        adopted = {span for own in by_uid.values() for span in own}
        # A relabelling can drop the uid in the middle of a pod's life.
        by_birth = {birth: own for _, own in sorted(by_uid.items()) for birth in _births(own)}
        for own in _split_pods_without_uid(set(nameless) - adopted, max_gap_ms):
            if same := sorted(_births(own) & by_birth.keys()):
                by_birth[same[0]].extend(own)
            else:
                pods.append(("", own))
    named = Nearby([(span.first_ms, span.last_ms, span) for span in spans if span.fact == "named"])
    records = [_build_record(uid, own, named, max_gap_ms) for uid, own in pods]
    return sorted(records, key=lambda pod: (pod.start_ms, pod.uid))


def same_pod(label_uid: str, record_uid: str) -> bool:
    """Returns whether two uids can be one pod's. A missing uid matches any."""
    return not label_uid or not record_uid or label_uid == record_uid


def _birth_spans(spans: Collection[Span]) -> list[Span]:
    """Returns the spans that say when a pod was created, or else when it was scheduled."""
    created = [span for span in spans if span.fact == "created"]
    return created or [span for span in spans if span.fact == "scheduled"]


def _births(spans: list[Span]) -> set[tuple[str, str]]:
    """Returns a pod's time of birth, which no two pods of one name have in common."""
    return {(span.fact, span.get("at_ms")) for span in _birth_spans(spans)}


def _split_pods_without_uid(spans: set[Span], max_gap_ms: int) -> list[list[Span]]:
    """Tells apart the pods of one name by their creation or scheduled time, or else by gaps."""
    seen: dict[str, Interval] = {}
    for birth in _birth_spans(spans):
        first_ms, last_ms = seen.get(birth.get("at_ms"), (birth.first_ms, birth.last_ms))
        seen[birth.get("at_ms")] = min(first_ms, birth.first_ms), max(last_ms, birth.last_ms)
    lives = sorted(seen.values()) or [
        (start, end - max_gap_ms) for start, end in union((s.first_ms, s.last_ms + max_gap_ms) for s in spans)
    ]
    starts = [start for start, _ in lives]
    pods: list[list[Span]] = [[] for _ in lives]
    for span in sorted(spans):
        first, last = (max(0, bisect_right(starts, edge) - 1) for edge in (span.first_ms, span.last_ms))
        for index in range(first, last + 1):
            first_ms = span.first_ms if index == first else lives[index][0]
            last_ms = span.last_ms if index == last else max(first_ms, lives[index][1])
            pods[index].append(replace(span, first_ms=first_ms, last_ms=last_ms))
    return [pod for pod in pods if pod]


def _build_record(uid: str, spans: list[Span], named: Nearby[Span], max_gap_ms: int) -> PodRecord:
    facts = by_fact(spans, max_gap_ms)
    spans = [span for same_fact in facts.values() for span in same_fact]

    def detail(fact: str, key: str) -> str | None:
        own = facts.get(fact, ())
        span = own[0] if len(own) == 1 else latest([span for span in own if span.get(key)])
        return (span and span.get(key)) or None

    def instant(fact: str) -> int | None:
        text = detail(fact, "at_ms")
        return int(text) if text else None

    # A waiting pod's empty `node` label can be filled in with the scrape target's.
    scheduled_ms = instant("scheduled") or instant("started")
    not_its_own = "" if scheduled_ms else detail("created", "scraper_node") or detail("phases", "scraper_node")
    if "running" in facts:
        not_its_own = ""
    bound = [span for span in spans if span.get("node") not in ("", not_its_own)]
    last_bound = latest(bound)
    first_seen_ms = min([span.first_ms for span in spans])
    last_seen_ms = max([span.last_ms for span in spans])
    gone_ms = max([end_of(span, max_gap_ms) for span in spans if span.last_ms == last_seen_ms])
    start_ms = scheduled_ms or min((s.first_ms for s in bound), default=first_seen_ms)
    labels = [span for span in named(first_seen_ms, last_seen_ms) if same_pod(span.get("uid"), uid)]
    end = end_of_pod(facts, labels, instant("completed"), max_gap_ms)
    alive_until_ms, end_ms = (end.alive_until_ms, end.at_ms) if end else (last_seen_ms, gone_ms)
    state = detail("finished", "phase") or ("Completed" if end else "Running" if bound else "Pending")
    if end and "ended" in facts and "finished" not in facts:
        # A scrape may have gone on showing a pod that the API server saw deleted.
        state, gone_ms = "Deleted" if bound else "Pending", end.at_ms
    if bound and state != "Succeeded" and (detail("disrupted", "reason") or "").lower() == "preemptionbyscheduler":
        state = "Preempted"
    # A pod that succeeded did its work to the end, however soon after an outage that was reported.
    alive = start_ms, (last_seen_ms + SURVIVAL_MS if state == "Succeeded" else alive_until_ms)
    node = last_bound.get("node") if last_bound else ""
    if not node and scheduled_ms and (last_label := latest([span for span in labels if span.fact == "named"])):
        # The pod was scheduled, so its series have lost their `node` label, and the exporter says where it is.
        node = last_label.get("host")
    requests = requests_in(facts)
    return PodRecord(
        uid=uid,
        node=node,
        requests=requests,
        asked=read_asked(facts, requests, start_ms),
        # A wait cannot be told from when the pod happened to be first seen on its node.
        created_ms=instant("created") if scheduled_ms or not bound or start_ms > first_seen_ms else None,
        start_ms=start_ms,
        last_seen_ms=max(start_ms, min(last_seen_ms, alive_until_ms)),
        end_ms=max(start_ms, end_ms),
        has_start=bool(scheduled_ms),
        has_ended=bool(end),
        unbroken=split_at_restarts(alive, facts.get("restarts", [])),
        unsized="claim" in facts or "unknown_request" in facts or GPU_GROUP in facts,
        known=(min(first_seen_ms, start_ms), gone_ms),
        state=state,
        owner=detail("owner", "owner"),
        priority_class=detail("info", "priority_class"),
        labels=merge_labels(facts.get("labels", []), max_gap_ms),
        annotations=merge_labels(facts.get("annotations", []), max_gap_ms),
    )
