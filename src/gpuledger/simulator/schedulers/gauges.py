"""What dcgm-exporter and the schedulers themselves export in such a cluster. All are scraped with honorLabels."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpuledger.simulator import noise
from gpuledger.simulator.kube_state import Fact
from gpuledger.simulator.noise import Floats
from gpuledger.simulator.schedulers.objects import RESERVATION_NAMESPACE
from gpuledger.simulator.schedulers.story import MODEL, Card, Story
from gpuledger.simulator.scrape import ExposedSeries

_MIB = 2**20


def _sum_over_time(story: Story, amounts: Iterable[tuple[int, int, float]]) -> Floats:
    """Returns, for each tick, the sum of the amounts whose seconds [start, end) it lies in."""
    clock = story.spec.clock
    total = np.zeros(clock.ticks)
    for start, end, amount in amounts:
        total[clock.tick_at(start) : clock.tick_at(end)] += amount
    return total


def exporter_series(story: Story) -> Iterator[ExposedSeries]:
    for number, (node, cards) in enumerate(story.cards.items()):
        target = {"Hostname": node, "instance": f"10.128.{number}.5:9400", "job": "nvidia-dcgm-exporter"}
        for card in cards:
            device = {"gpu": str(card.minor), "UUID": card.uuid, "modelName": MODEL.name}
            readings = _read_card(story, card)
            for holder, shown in _holders(story, card):
                ticks = np.flatnonzero(shown).astype(np.int64)
                for name, values in readings.items() if len(ticks) else ():
                    yield ExposedSeries(node, {"__name__": name} | device | target | holder, ticks, values[ticks])


def _read_card(story: Story, card: Card) -> dict[str, Floats]:
    pods = [pod for pod in story.tenants if card in pod.cards]
    activity = _sum_over_time(story, ((pod.scheduled, pod.ended, pod.ask.share * pod.activity_ratio) for pod in pods))
    ticks = np.arange(len(activity), dtype=np.int64)
    activity *= noise.wobble(noise.key(card.uuid, "activity"), ticks, 0.05)
    watts = MODEL.idle_watts + (MODEL.peak_watts - MODEL.idle_watts) * activity
    return {
        "DCGM_FI_DEV_GPU_UTIL": (100 * activity).round(),
        "DCGM_FI_DEV_POWER_USAGE": (watts * noise.wobble(noise.key(card.uuid, "power"), ticks, 0.02)).round(3),
    }


def _holders(story: Story, card: Card) -> Iterator[tuple[dict[str, str], Floats]]:
    """Yields each set of holder labels that a card shows, with the ticks at which it does.

    The exporter asks the kubelet, which knows KAI's reservation pods and not their tenants. The device ids of HAMi and
    Volcano match no card, so there it names nobody.
    """
    named = [
        (pod.namespace, pod.name, pod.scheduled, pod.ended)
        for pod in story.tenants
        if card in pod.cards and pod.ask.is_whole and story.spec.scheduler in ("kai", "kueue")
    ]
    named += [(RESERVATION_NAMESPACE, one.name, one.start, one.end) for one in story.reservations if one.card == card]
    for namespace, pod, start, end in named:
        yield {"exported_namespace": namespace, "exported_pod": pod}, _sum_over_time(story, [(start, end, 1)])
    yield {}, 1 - _sum_over_time(story, ((start, end, 1) for _, _, start, end in named))


def card_gauges(story: Story) -> Iterator[Fact]:
    """Yields what HAMi and Volcano say of each card and of the pods on it."""
    scheduler, end = story.spec.scheduler, story.spec.clock.seconds
    for card in (card for own in story.cards.values() for card in own):
        pods = [pod for pod in story.tenants if card in pod.cards]
        if scheduler == "hami":
            where = {"node": card.node, "device_uuid": card.uuid}
            described = where | {"device_index": str(card.minor), "device_type": f"NVIDIA-{MODEL.name}"}
            yield Fact("hami_gpu_memory_limit_bytes", described, 0, end, MODEL.memory_mib * _MIB)
            for pod in pods:
                who, life = {"namespace": pod.namespace, "pod": pod.name}, (pod.scheduled, pod.ended)
                given = who | where | {"container_index": "0"}
                yield Fact("hami_vgpu_memory_allocated_bytes", given, *life, pod.ask.given_mib * _MIB)
                yield Fact("hami_vgpu_core_allocated_ratio", given, *life, pod.ask.cores_percent)
                used = who | {
                    "container": "main",
                    "vdevice_index": str(pod.cards.index(card)),
                    "device_uuid": card.uuid,
                }
                percent = round(100 * pod.ask.share * pod.activity_ratio)
                yield Fact("hami_container_device_utilization_ratio", used, *life, percent)
        elif scheduler == "volcano":
            where = {"devID": card.uuid, "NodeName": card.node}
            yield Fact("volcano_vgpu_device_memory_limit", where, 0, end, MODEL.memory_mib)
            for pod in pods:
                for noun, amount in (("memory", pod.ask.given_mib), ("core", pod.ask.cores_percent)):
                    name = f"volcano_vgpu_device_{noun}_allocation_for_a_certain_pod"
                    yield Fact(name, where | {"podName": pod.name}, pod.scheduled, pod.ended, amount)


def queue_gauges(story: Story) -> Iterator[tuple[str, dict[str, str], Floats]]:
    """Yields the name, the labels and the value at each tick of the gauges of Kueue's and KAI's queues."""
    for queue, gpus in story.quotas.items():
        pods = [pod for pod in story.tenants if pod.namespace == queue]
        used = _sum_over_time(story, ((pod.scheduled, pod.ended, pod.ask.share * len(pod.cards)) for pod in pods))
        quota = np.full(len(used), float(gpus))
        if story.spec.scheduler == "kai":
            yield "kai_queue_deserved_gpus", {"queue_name": queue}, quota
            yield "kai_queue_allocated_gpus", {"queue_name": queue}, used.round(4)
        elif story.spec.scheduler == "kueue":
            named = {"cluster_queue": queue, "replica_role": "leader"}
            of_gpus = named | {"cohort": "all", "flavor": "a100", "resource": "nvidia.com/gpu"}
            waits = [(*wait, 1) for job in story.jobs if job.namespace == queue for wait in job.waits]
            yield "kueue_cluster_queue_nominal_quota", of_gpus, quota
            yield "kueue_cluster_queue_resource_usage", of_gpus, used
            yield "kueue_pending_workloads", named | {"status": "inadmissible"}, _sum_over_time(story, waits)
