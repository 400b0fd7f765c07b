"""Puts together the history of each job that Kueue admits, from the states in which its Workload was seen."""

from typing import NamedTuple

from msgspec import Struct

from gpuledger.core.times import MINUTE_MS, Interval, union, without
from gpuledger.metering.spans import Timeline, latest
from gpuledger.model.evidence import Pairs, Span, Subject

# One controller follows another within seconds: a job has its pods this soon after Kueue admits it.
AT_ONCE_MS = 2 * MINUTE_MS


class Stay(NamedTuple):
    """One stay of a job in the queue. A job that is evicted and queued again has several."""

    queued_ms: int
    """When the stay began, or 0 if that is not known."""
    left_ms: int
    was_admitted: bool
    is_open: bool = False
    """Whether the job was still waiting when it was last seen, which was at `left_ms`."""


class PodSet(NamedTuple):
    """The pods of a job that have one template."""

    pods: int
    gpus: float | None
    """The GPUs of each pod, or None if its template gives no number."""
    gpu_model: str
    priority_class: str
    metadata: Pairs
    """The pods' labels and annotations, under names that begin `label_` and `annotation_`."""


class Admission(Struct, frozen=True):
    """What is known of one Workload."""

    namespace: str
    name: str
    uid: str
    created_ms: int
    owner: str
    """The job, as `Kind/name`. Plain pods have none."""
    members: frozenset[str]
    """The names of the pods that Kueue admits itself, which wait behind a scheduling gate."""
    local_queue: str
    stays: list[tuple[Stay, list[PodSet]]]
    evictions: list[tuple[int, str]]
    """The time and the reason of each eviction."""
    is_held: bool
    """Whether the job, when last seen, could not start for some other reason than a lack of GPUs."""
    in_use: Timeline[tuple[str, str, float]]
    """The ClusterQueue, the flavor and the number of the GPUs that the job was admitted to."""


def admissions_of(subject: Subject, spans: list[Span]) -> list[Admission]:
    """Returns the history of each Workload that has had one name."""
    by_uid: dict[str, dict[str, list[Span]]] = {}
    for span in spans:
        by_uid.setdefault(span.get("uid"), {}).setdefault(span.fact, []).append(span)
    namespace, _, name = subject.name.partition("/")
    return [_build_admission(namespace, name, uid, facts) for uid, facts in sorted(by_uid.items())]


def _build_admission(namespace: str, name: str, uid: str, facts: dict[str, list[Span]]) -> Admission:
    job = latest(facts.get("job", []))
    last_state = latest(span for state in ("waiting", "held", "admitted") for span in facts.get(state, []))
    return Admission(
        namespace=namespace,
        name=name,
        uid=uid,
        created_ms=job.first_ms if job else 0,
        owner=job.get("owner") if job else "",
        members=frozenset(span.get("pod") for span in facts.get("member", [])),
        local_queue=job.get("local_queue") if job else "",
        stays=[(stay, _pod_sets(facts, stay.left_ms)) for stay in _stays(facts, last_state)],
        evictions=sorted({(int(span.get("at_ms")), span.get("reason")) for span in facts.get("evicted", [])}),
        is_held=bool(last_state and last_state.fact == "held"),
        in_use=_in_use(facts.get("using", [])),
    )


def _stays(facts: dict[str, list[Span]], last_state: Span | None) -> list[Stay]:
    admitted_ms = sorted({int(span.get("at_ms")) for span in facts.get("admitted", [])})
    waited: list[Interval] = []
    for span in facts.get("waiting", []):
        queued_ms, seen_until_ms = int(span.get("queued_ms")), span.last_ms + 1
        # The watcher hears of an admission a moment after it happens, and the condition has the exact time.
        next_ms = next((at_ms for at_ms in admitted_ms if at_ms >= queued_ms), 0)
        waited.append((queued_ms, next_ms if 0 < next_ms <= seen_until_ms + AT_ONCE_MS else seen_until_ms))
    told = [span for span in facts.get("admitted", []) if span.get("queued_ms")]
    waited += [(int(span.get("queued_ms")), int(span.get("at_ms"))) for span in told]
    held = [(span.first_ms, span.last_ms + 1) for span in facts.get("held", [])]
    intervals = without(union((start, end) for start, end in waited if start < end), held)
    is_waiting = bool(last_state and last_state.fact == "waiting") and "ended" not in facts
    stays = [
        Stay(start, end, end in admitted_ms, is_waiting and end == intervals[-1][1] and end not in admitted_ms)
        for start, end in intervals
    ]
    # The other admissions came at once, or after a wait that nobody saw begin.
    known_ms = {end for _, end in waited}
    for at_ms in set(admitted_ms) - {end for _, end in intervals}:
        stays.append(Stay(at_ms if at_ms in known_ms else 0, at_ms, was_admitted=True))
    return sorted(stays, key=lambda stay: (stay.left_ms, stay.queued_ms))


def _pod_sets(facts: dict[str, list[Span]], at_ms: int) -> list[PodSet]:
    """Returns the pods that a job still needed at an instant. Those that had finished are not run again."""
    pod_sets = []
    for name in sorted({span.get("name") for span in facts.get("pod_set", [])}):
        versions = [span for span in facts["pod_set"] if span.get("name") == name]
        span = min(versions, key=lambda one: (one.last_ms + 1 < at_ms, abs(one.last_ms - at_ms), one.detail))
        finished = [one for one in facts.get("finished_pods", []) if one.get("name") == name and one.first_ms < at_ms]
        count = int(span.get("count")) - max((int(one.get("count")) for one in finished), default=0)
        gpus = float(span.get("gpus")) if span.get("gpus") else None
        metadata = tuple(pair for pair in span.detail if pair[0].startswith(("label_", "annotation_")))
        pod_sets.append(PodSet(max(0, count), gpus, span.get("gpu_model"), span.get("priority_class"), metadata))
    return pod_sets


def _in_use(spans: list[Span]) -> Timeline[tuple[str, str, float]]:
    """Returns the quota that a job used. Spans of it overlap where two readers saw it, and must not add up."""
    pieces: Timeline[tuple[str, str, float]] = []
    until_ms: dict[str, int] = {}
    for span in sorted(spans, key=lambda span: (span.first_ms, span.last_ms, span.detail)):
        flavor = span.get("flavor")
        start_ms = max(span.first_ms, until_ms.get(flavor, 0))
        if start_ms <= span.last_ms:
            until_ms[flavor] = span.last_ms + 1
            pieces.append((start_ms, until_ms[flavor], (span.get("queue"), flavor, float(span.get("gpus")))))
    return pieces
