"""Simulates the serving cluster's dcgm-exporter and kube-state-metrics."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpuledger.simulator import noise
from gpuledger.simulator.hardware import Card, Node
from gpuledger.simulator.incidents import Incidents
from gpuledger.simulator.kube_state import TARGET_LABELS, Fact, KubeState, PodObject, pod_facts
from gpuledger.simulator.noise import Floats, Integers
from gpuledger.simulator.schedule import Schedule
from gpuledger.simulator.scrape import ExposedSeries
from gpuledger.simulator.serving.story import LOADING_SECONDS, NAMESPACE, Pod, Story
from gpuledger.simulator.serving.traffic import demand_at
from gpuledger.simulator.world import World


def kube_state_series(story: Story, window: range, wanted: Callable[[str], bool]) -> Iterator[ExposedSeries]:
    clock = story.spec.clock
    # A fleet with no pods gives the series of the nodes.
    empty = World(clock, story.nodes, Schedule((), {}), Incidents())
    yield from KubeState(empty).expose(window, wanted)
    for fact in _list_facts(story):
        if wanted(fact.metric) and (seen := clock.clip(fact.start, fact.end, window)):
            values = np.zeros(len(seen))
            values[empty.positions(*fact.during, seen) if fact.during else slice(None)] = fact.value
            labels = {"__name__": fact.metric} | TARGET_LABELS | fact.labels
            yield ExposedSeries(TARGET_LABELS["job"], labels, np.arange(seen.start, seen.stop), values)


def _list_facts(story: Story) -> Iterator[Fact]:
    clock = story.spec.clock
    yield Fact("kube_namespace_labels", {"namespace": NAMESPACE, "label_team": NAMESPACE}, 0, clock.seconds)
    deployments: dict[str, tuple[str, int]] = {}
    for seat in (seat for model in story.models for seat in model.seats):
        for pod in seat.pods:
            if len(pod.owners) > 1:
                deployments.setdefault(pod.owners[0].name, (pod.owners[1].name, pod.start))
            described = PodObject(
                identity={"namespace": NAMESPACE, "pod": pod.name, "uid": noise.uid(clock.seed, pod.name)},
                labels=pod.labels,
                owner=pod.owners[0],
                priority_class="production",
                container="server",
                requests=(("nvidia_com_gpu", "integer", seat.gpus),),
                node=story.nodes[seat.cards[0].node],
                created=pod.start,
                scheduled=pod.start,
                ended=pod.end,
                removed=pod.end,
                outcome="Deleted",
            )
            yield from pod_facts(described, clock.start_seconds)
    # A Deployment keeps its old ReplicaSets.
    for replica_set, (deployment, start) in deployments.items():
        owner = {"owner_kind": "Deployment", "owner_name": deployment, "owner_is_controller": "true"}
        labels = {"namespace": NAMESPACE, "replicaset": replica_set} | owner
        yield Fact("kube_replicaset_owner", labels, start, clock.seconds)


def exporter_series(story: Story, window: range, wanted: Callable[[str], bool]) -> Iterator[ExposedSeries]:
    seats = {card.uuid: (model, seat) for model in story.models for seat in model.seats for card in seat.cards}
    for node in story.nodes:
        for card in node.cards:
            model, seat = seats.get(card.uuid, (None, None))
            for pod, ticks in _divide_window(story, seat.pods if seat else (), window):
                labels = _card_labels(story, node, card, pod)
                for name, values in _read_card(story, card, pod, bool(model and model.is_called), ticks).items():
                    if wanted(name):
                        yield ExposedSeries(node.name, {"__name__": name} | labels, ticks, values)


def _divide_window(story: Story, pods: Sequence[Pod], window: range) -> Iterator[tuple[Pod | None, Integers]]:
    """Yields each holder of a card with its ticks, and then the ticks at which the card is free."""
    is_free = np.ones(len(window), np.bool_)
    for pod in pods:
        if held := story.spec.clock.clip(pod.start, pod.end, window):
            is_free[held.start - window.start : held.stop - window.start] = False
            yield pod, np.arange(held.start, held.stop)
    if is_free.any():
        yield None, np.flatnonzero(is_free) + window.start


def _card_labels(story: Story, node: Node, card: Card, pod: Pod | None) -> dict[str, str]:
    labels = {
        "gpu": str(card.index),
        "UUID": card.uuid,
        "modelName": card.model.name,
        "Hostname": node.name,
        "instance": f"10.129.{node.index}.5:9400",
        "job": "nvidia-dcgm-exporter",
        "namespace": "gpu-operator",
        "pod": f"nvidia-dcgm-exporter-{noise.suffix(5, story.spec.seed, node.name)}",
    }
    if pod:
        labels |= {"exported_namespace": NAMESPACE, "exported_pod": pod.name, "exported_container": "server"}
    return labels


def _read_card(story: Story, card: Card, pod: Pod | None, is_called: bool, ticks: Integers) -> dict[str, Floats]:
    """Returns a card's readings. An engine takes most of the memory at once, and works as hard as it is called."""
    seconds, activity = ticks * story.spec.scrape_seconds, np.zeros(len(ticks))
    if pod and is_called:
        activity = 0.8 * demand_at(story.spec, seconds) * noise.wobble(noise.key(card.uuid), ticks, 0.2)
        for start in (pod.start, *pod.restarts):
            activity[(seconds >= start) & (seconds < start + LOADING_SECONDS)] = 0
    watts = card.model.idle_watts + (card.model.peak_watts - card.model.idle_watts) * 0.8 * activity
    return {
        "DCGM_FI_DEV_GPU_UTIL": (100 * activity).round(),
        "DCGM_FI_PROF_SM_ACTIVE": (0.85 * activity).round(6),
        "DCGM_FI_PROF_SM_OCCUPANCY": (0.45 * activity).round(6),
        "DCGM_FI_DEV_FB_USED": np.full(len(ticks), round(0.9 * card.model.memory_mib) if pod else 0, np.float64),
        "DCGM_FI_DEV_POWER_USAGE": (watts * noise.wobble(noise.key(card.uuid, "power"), ticks, 0.025)).round(3),
    }
