"""What sources hand to the ledger, apart from sample arrays. These shapes are stored, so fields may only be added."""

from collections.abc import Iterable
from enum import StrEnum
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from gpuledger.core.times import MINUTE_MS

# One read of a source may have this many clusters. Each cluster has files of its own.
MOST_CLUSTERS = 1000
DEFAULT_CLUSTER = "default"
# Samples of one fact that are no further apart than this are stored as one span.
SPAN_GAP_MS = 5 * MINUTE_MS
# A card whose host has no usable name is the only card of a host with this prefix.
NAMELESS_HOST = "card:"
# This begins the stream of each span that comes from the Kubernetes API server. Such a span has exact edges.
WATCHED = "api:"

Pairs = tuple[tuple[str, str], ...]
_VALUE = itemgetter(1)


class Origin(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The labels of a GPU series, and what they mean."""

    card: str
    host: str
    """The card's host. It is empty for a scheduler's gauge of one pod's work, which says nothing of the card itself."""
    labels: Pairs
    """All labels as the source gave them, but for the metric name and the cluster."""
    gpu_model: str = ""
    slice_id: str = ""
    slice_profile: str = ""
    namespace: str = ""
    pod: str = ""
    pod_uid: str = ""
    replica: str = ""
    """Which time-slice replica of the device the pod has."""
    claimed: bool = False
    """The pod has the device through a DRA claim, and so with no request."""
    job: str = ""
    user: str = ""
    partition: str = ""
    exporter_namespace: str = ""
    exporter_pod: str = ""
    pod_family: str = ""
    """The namespace, container and scrape job beside the plain `pod` label. All pods of one exporter share them."""
    stream: str = ""
    """An id of the scrape target, as one server sees it."""
    own_labels: Pairs = ()
    """Labels that no exporter sets by itself: the pod's, or those that the site gave to the target."""
    account: str = ""
    qos: str = ""
    account_source: str = ""
    """Where the node agent found the account: `slurm`, or the job's own `environment`."""


class Kind(StrEnum):
    """What a subject is."""

    CARD = "card"
    NODE = "node"
    POD = "pod"
    JOB = "job"
    NAMESPACE = "namespace"
    OWNER = "owner"
    EXPORTER = "exporter"
    ACCOUNT = "account"
    RESERVATION = "reservation"
    QOS = "qos"
    SCHEDULER = "scheduler"
    FAULT = "fault"
    """A hardware fault. The subject has the name of its card."""
    HEALTH = "health"
    """A host's verdicts, repairs and outages. They change no usage, and so are kept apart from the node's own facts."""
    MEMORY = "memory"
    """The total memory of a card. The subject has the card's name."""
    UNCONFIRMED = "unconfirmed"
    """A job whose account the node agent took from the job's environment. The subject has the job's name."""
    QUEUE = "queue"
    """A scheduler's queue, as `kueue/NAME`. What its gauges said on one UTC day is under `kueue/NAME/DAY`."""
    LOCAL_QUEUE = "local_queue"
    FLAVOR = "flavor"
    ADMISSION = "admission"
    """A job that Kueue admits. The subject has the namespace and name of its Workload object."""


class Subject(NamedTuple):
    """Something that facts are about. A pod's name is `namespace/name`, and covers all pods that have had it."""

    kind: str
    name: str


# This subject's spans are the time for which a scheduler has listed every holding.
RECORDS = Subject(Kind.SCHEDULER, "records")
# In the detail of a span of `RECORDS`, this says how many rows could not be read and were left out.
SKIPPED_ROWS = "skipped_rows"
# This subject's spans are the time in which some pod had a DRA claim, or requested a resource that is not understood.
UNSIZED = Subject(Kind.SCHEDULER, "unsized")
# This subject's spans are the time in which some pod had a fraction of a card, or a DRA device that the API named.
FRACTIONS = Subject(Kind.SCHEDULER, "fractions")
# This subject's spans name the jobs that certification ran.
TESTS = Subject(Kind.SCHEDULER, "tests")
# This subject's spans are the time in which a tenant's monitor showed a card. Their fact is the monitor's namespace.
LEFT_OUT_CARDS = Subject(Kind.SCHEDULER, "left_out_cards")
# This subject's spans are the time in which a tenant's kube-state-metrics showed GPUs on a node, with the same fact.
LEFT_OUT_RECORDS = Subject(Kind.SCHEDULER, "left_out_records")
# This subject's spans say for which time a table has listed every outage.
OUTAGE_TABLES = Subject(Kind.HEALTH, "")


class Span(Struct, frozen=True, array_like=True, order=True, gc=False):
    """One fact about a subject, seen without a break from `first_ms` to `last_ms`."""

    fact: str
    detail: Pairs
    stream: str
    first_ms: int
    last_ms: int
    step_ms: int
    """The gap before the last sample, or 0 if there was only one."""

    def get(self, key: str) -> str:
        """Returns one value of the detail, or "" if the span has none."""
        for name, value in self.detail:
            if name == key:
                return value
        return ""


Facts = dict[Subject, list[Span]]


def is_watched(span: Span) -> bool:
    """Tells whether a span comes from the Kubernetes API server, and not from a scrape."""
    return span.stream.startswith(WATCHED)


def pairs(**detail: str) -> Pairs:
    """Returns a span's detail, in order of name and without the empty values."""
    return tuple(sorted(filter(_VALUE, detail.items())))


def join_spans(spans: Iterable[Span], gap_ms: int = SPAN_GAP_MS) -> list[Span]:
    """Joins the spans of one fact that overlap or nearly meet.

    Order, repetition and earlier joins make no difference to the result (rule 6).
    """
    in_order = sorted(spans)
    joined = in_order[:1]
    for span in in_order[1:]:
        known = joined[-1]
        same = known.fact == span.fact and known.detail == span.detail and known.stream == span.stream
        if same and span.first_ms - known.last_ms <= gap_ms:
            joined[-1] = Span(span.fact, span.detail, span.stream, known.first_ms, *_last_and_step(known, span))
        else:
            joined.append(span)
    return joined


def _last_and_step(one: Span, other: Span) -> tuple[int, int]:
    """Returns `last_ms` and `step_ms` of two spans joined, from the last two samples of each."""
    if one.last_ms < other.last_ms:
        one, other = other, one
    steps = one.step_ms, one.last_ms - other.last_ms or other.step_ms
    return one.last_ms, min(steps) or max(steps)
