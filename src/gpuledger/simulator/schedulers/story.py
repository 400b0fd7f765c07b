"""The options of a cluster with a GPU scheduler of its own, and the records of what happened in it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from gpuledger.simulator import noise
from gpuledger.simulator.hardware import A100, CARDS_PER_NODE
from gpuledger.simulator.spec import FleetSpec

Scheduler = Literal["kai", "hami", "volcano", "kueue"]
MODEL = A100
NAMESPACES = ("vision", "speech", "search")


@dataclass(frozen=True)
class SchedulerSpec:
    """The options of a cluster that one scheduler runs. Equal specs give equal samples."""

    start: datetime
    hours: int
    scheduler: Scheduler
    seed: int = 1
    nodes: int = 1
    scrape_seconds: int = 60
    replicas: int = 1
    cluster: str | None = None
    clock: FleetSpec = field(init=False, repr=False, compare=False)
    """A fleet spec with the same period and scrapes, which converts seconds to ticks."""

    def __post_init__(self) -> None:
        if self.scheduler not in get_args(Scheduler):
            raise ValueError(f"scheduler must be one of {', '.join(get_args(Scheduler))}, not {self.scheduler}")
        clock = FleetSpec(
            self.start, self.hours, self.seed, self.nodes, self.scrape_seconds, self.replicas, self.cluster
        )
        object.__setattr__(self, "clock", clock)

    @property
    def shortest_run_seconds(self) -> int:
        """Every pod is scraped at least twice, since one sample does not say how long a pod stayed."""
        return 2 * self.clock.round_seconds


class Card(NamedTuple):
    node: str
    minor: int
    uuid: str


def build_cards(spec: SchedulerSpec) -> dict[str, list[Card]]:
    """Returns the cards of each node."""
    nodes = [f"gpu-{spec.scheduler}-{number + 1:02d}" for number in range(spec.nodes)]
    return {
        node: [Card(node, minor, f"GPU-{noise.uid(spec.seed, node, minor)}") for minor in range(CARDS_PER_NODE)]
        for node in nodes
    }


class Ask(NamedTuple):
    """What a pod wants of each of its cards. With no amount of memory, it wants all of it."""

    cards: int = 1
    memory_percent: int = 0
    memory_mib: int = 0
    cores_percent: int = 0

    @property
    def is_whole(self) -> bool:
        return not (self.memory_percent or self.memory_mib)

    @property
    def given_mib(self) -> int:
        return self.memory_mib or MODEL.memory_mib * (self.memory_percent or 100) // 100

    @property
    def share(self) -> float:
        return max(self.given_mib / MODEL.memory_mib, self.cores_percent / 100)


@dataclass
class Tenant:
    """A pod that wants GPUs. Its times are seconds since the start, and what never happened is at the period's end."""

    namespace: str
    name: str
    job: str
    ask: Ask
    activity_ratio: float
    """The part of its share that the pod keeps busy."""
    created: int
    scheduled: int
    ended: int
    cards: tuple[Card, ...] = ()
    is_preempted: bool = False

    @property
    def uid(self) -> str:
        return noise.uid(self.namespace, self.name)


@dataclass
class QueuedJob:
    """A Job that Kueue manages. Each admission makes new pods."""

    namespace: str
    name: str
    pods: int
    gpus_per_pod: int
    seconds: int
    created: int
    waits: list[tuple[int, int]] = field(default_factory=list)
    runs: list[list[Tenant]] = field(default_factory=list)

    @property
    def gpus(self) -> int:
        return self.pods * self.gpus_per_pod


class Reservation(NamedTuple):
    """One of KAI's reservation pods, which has a card for as long as any tenant has a fraction of it."""

    name: str
    group: str
    card: Card
    start: int
    end: int


@dataclass(frozen=True)
class Story:
    spec: SchedulerSpec
    cards: dict[str, list[Card]]
    tenants: list[Tenant]
    reservations: list[Reservation] = field(default_factory=list)
    jobs: list[QueuedJob] = field(default_factory=list)
    quotas: dict[str, int] = field(default_factory=dict)
    """The GPUs of each namespace's queue."""
