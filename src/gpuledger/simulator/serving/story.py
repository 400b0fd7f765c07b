"""The served models, and the lives of their pods and processes. Times are seconds since the start."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal, NamedTuple

from gpuledger.simulator import noise
from gpuledger.simulator.demand import Owner
from gpuledger.simulator.hardware import CARDS_PER_NODE, Card, Node, build_nodes
from gpuledger.simulator.spec import DAY, MINUTE, FleetSpec

NAMESPACE = "serving"
LOADING_SECONDS = 4 * MINUTE
_SHORT_RUN_SECONDS = 4 * MINUTE
_FEWEST_ENGINES = 9
_REPLICAS_OF_A_FURTHER_MODEL = 10
_TEAMS = ("search", "recsys", "speech", "data-science", "vision")

Role = Literal["both", "prefill", "decode", "worker"]


@dataclass(frozen=True)
class ServingSpec:
    """The options of a cluster that serves models. The seed changes the traffic and the ids, never the events."""

    start: datetime
    hours: int
    seed: int = 1
    scrape_seconds: int = 30
    scrapers: int = 2
    cluster: str = "inference"
    engines: int = _FEWEST_ENGINES
    callers: int = len(_TEAMS)

    def __post_init__(self) -> None:
        if self.clock.hours < 3 or self.scrapers > 2 or self.engines < _FEWEST_ENGINES or self.callers < 3:
            raise ValueError(f"serving needs 3 hours, {_FEWEST_ENGINES} engines, 3 callers, and one or two scrapers")

    @cached_property
    def clock(self) -> FleetSpec:
        # With a seed of its own, the cluster has other cards than a fleet with the same seed.
        seed = noise.key(self.seed, NAMESPACE)
        return FleetSpec(self.start, self.hours, seed, 1, self.scrape_seconds, self.scrapers, self.cluster)

    @property
    def teams(self) -> list[str]:
        """The teams that call the models."""
        return [*_TEAMS, *(f"team-{number + 1:03d}" for number in range(len(_TEAMS), self.callers))][: self.callers]

    def each_day(self, part: float, later_seconds: int = 0) -> list[int]:
        """Returns the round at which this part of each day has passed. A shorter period counts as one day."""
        length = min(self.clock.seconds, DAY)
        days = range(0, self.clock.seconds - length + 1, length)
        return [self.clock.next_round(day + part * length) + later_seconds for day in days]


class Process(NamedTuple):
    """One run of a server, with counters of its own. It answers scrapes over [up, end), and calls from `ready` on."""

    pod: str
    role: Role
    started: int
    up: int
    ready: int
    end: int
    unscraped_seconds: int = 0
    """Its first scrapes fail for this long."""


class Pod(NamedTuple):
    """A pod that holds its cards over [start, end). `owners` runs from the nearest to the topmost."""

    name: str
    role: Role
    owners: tuple[Owner, ...]
    labels: dict[str, str]
    start: int
    end: int
    restarts: tuple[int, ...] = ()


class Seat(NamedTuple):
    """Some cards of one node, and the pods that hold them in turn."""

    gpus: int
    pods: list[Pod]
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Model:
    """A served model. `alias` is the name that callers give the gateway."""

    name: str
    alias: str
    engine: Literal["vllm", "sglang"]
    seats: tuple[Seat, ...]
    is_called: bool = True

    @cached_property
    def processes(self) -> list[Process]:
        """The runs of the model's engines. The workers of a LeaderWorkerSet have none."""
        # SGLang shows no start of its own, and is scraped before its readiness probe has passed.
        probe_seconds = 2 * MINUTE if self.engine == "sglang" else 0
        processes = []
        for pod in (pod for seat in self.seats for pod in seat.pods if pod.role != "worker"):
            unscraped_seconds = 0
            for start, end in itertools.pairwise((pod.start, *pod.restarts, pod.end)):
                up = start + LOADING_SECONDS
                processes.append(Process(pod.name, pod.role, start, up, up + probe_seconds, end, unscraped_seconds))
                # After a short run, the next is first scraped when its counters have passed the old ones.
                unscraped_seconds = 2 * _SHORT_RUN_SECONDS if end - up <= _SHORT_RUN_SECONDS else 0
        return processes


@dataclass(frozen=True)
class Story:
    spec: ServingSpec
    nodes: tuple[Node, ...]
    models: tuple[Model, ...]
    gateways: tuple[Process, ...]


def build_story(spec: ServingSpec) -> Story:
    models = [*_usual_models(spec), *_further_models(spec)]
    nodes, models = _place(spec, models)
    first, second = (f"litellm-{noise.suffix(10, 'litellm')}-{noise.suffix(5, spec.seed, number)}" for number in (0, 1))
    lives = [(first, 0, spec.clock.seconds)]
    lives += [(second, *life) for life in itertools.pairwise((0, *spec.each_day(0.6), spec.clock.seconds))]
    gateways = tuple(Process(pod, "both", start, start + MINUTE, start + MINUTE, end) for pod, start, end in lives)
    return Story(spec, nodes, tuple(models), gateways)


def _replica(name: str, role: Role, start: int, end: int, number: int = 0, release: int = 0) -> Pod:
    """Returns a pod of a Deployment."""
    replica_set = f"{name}-{noise.suffix(10, name, release)}"
    owners = Owner("ReplicaSet", replica_set), Owner("Deployment", name)
    labels = {"label_app": name} | ({} if role == "both" else {"label_llm_d_ai_role": role})
    return Pod(f"{replica_set}-{noise.suffix(5, name, number, start)}", role, owners, labels, start, end)


def _by_day(spec: ServingSpec, name: str, number: int) -> Seat:
    """Returns a replica that an autoscaler adds for the busy part of each day."""
    lives = zip(spec.each_day(0.35), spec.each_day(0.8), strict=True)
    return Seat(1, [_replica(name, "both", start, end, number) for start, end in lives])


def _usual_models(spec: ServingSpec) -> Iterator[Model]:
    end = spec.clock.seconds
    crashes = sorted([*spec.each_day(0.2), *spec.each_day(0.2, LOADING_SECONDS + _SHORT_RUN_SECONDS)])
    steady, crashing = (_replica("chat", "both", 0, end, number) for number in (0, 1))
    seats = Seat(1, [steady]), Seat(1, [crashing._replace(restarts=tuple(crashes))]), _by_day(spec, "chat", 2)
    yield Model("meta-llama/Llama-3.1-8B-Instruct", "chat", "vllm", seats)

    # The workers' StatefulSet has the name of their leader, which owns it.
    group = {"label_leaderworkerset_sigs_k8s_io_name": "large", "label_leaderworkerset_sigs_k8s_io_group_index": "0"}
    index = "label_leaderworkerset_sigs_k8s_io_worker_index"
    leader = Pod("large-0", "both", (Owner("StatefulSet", "large"),), group | {index: "0"}, 0, end)
    worker = Pod("large-0-1", "worker", (Owner("StatefulSet", "large-0"),), group | {index: "1"}, 0, end)
    yield Model("Qwen/Qwen3-235B-A22B", "large", "vllm", (Seat(4, [leader]), Seat(4, [worker])))

    # A release starts its pod on the other seat, and the old pod goes once the new one is ready.
    starts, ends = [0, *spec.each_day(0.5)], [*spec.each_day(0.5, 2 * LOADING_SECONDS), end]
    releases = [_replica("coder", "both", *life, release=life[0]) for life in zip(starts, ends, strict=True)]
    releases[0] = releases[0]._replace(restarts=(spec.each_day(0.25)[0],))
    yield Model(
        "Qwen/Qwen3-Coder-30B-A3B-Instruct", "coder", "sglang", (Seat(1, releases[::2]), Seat(1, releases[1::2]))
    )

    prefill = _replica("reasoner-prefill", "prefill", 0, end)._replace(restarts=tuple(spec.each_day(0.4)))
    decode = _replica("reasoner-decode", "decode", 0, end)._replace(restarts=tuple(spec.each_day(0.7)))
    yield Model("openai/gpt-oss-120b", "reasoner", "vllm", (Seat(1, [prefill]), Seat(1, [decode])))

    forgotten = Seat(1, [_replica("legacy", "both", 0, end)])
    yield Model("mistralai/Mistral-7B-Instruct-v0.3", "legacy", "vllm", (forgotten,), is_called=False)


def _further_models(spec: ServingSpec) -> Iterator[Model]:
    for number, first in enumerate(range(_FEWEST_ENGINES, spec.engines, _REPLICAS_OF_A_FURTHER_MODEL), start=1):
        name, replicas = f"tuned-{number}", min(_REPLICAS_OF_A_FURTHER_MODEL, spec.engines - first)
        steady = range(max(1, replicas - 1))
        seats = [Seat(1, [_replica(name, "both", 0, spec.clock.seconds, replica)]) for replica in steady]
        seats += [_by_day(spec, name, replica) for replica in range(len(steady), replicas)]
        yield Model(f"research/{name}", name, "vllm", tuple(seats))


def _place(spec: ServingSpec, models: list[Model]) -> tuple[tuple[Node, ...], list[Model]]:
    """Returns just enough nodes, and the models with the cards of their seats."""
    count = math.ceil(sum(seat.gpus for model in models for seat in model.seats) / CARDS_PER_NODE)
    built = build_nodes(replace(spec.clock, nodes=count, node_kinds=("h100",)))
    nodes = tuple(replace(node, name=f"gpu-serving-{node.index + 1:02d}") for node in built)
    free = [list(node.cards) for node in nodes]

    def give_cards(seat: Seat) -> Seat:
        emptiest = max(free, key=len)
        return seat._replace(cards=tuple(emptiest.pop(0) for _ in range(seat.gpus)))

    return nodes, [replace(model, seats=tuple(map(give_cards, model.seats))) for model in models]
