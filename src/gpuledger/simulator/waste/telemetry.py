"""Simulates what dcgm-exporter and kube-state-metrics say of the scripted cluster."""

from collections.abc import Iterator

import numpy as np

from gpuledger.simulator import noise
from gpuledger.simulator.noise import Floats, Integers
from gpuledger.simulator.scrape import ExposedSeries
from gpuledger.simulator.spec import MINUTE, FleetSpec
from gpuledger.simulator.waste.story import CLOUD_NODES, CORDONED, END, NODES, Job, Story

_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_ALL_NODES = NODES | CLOUD_NODES
_MINUTES_AN_ENDED_POD_STAYS = 10
_COUNTERS = ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_SM_OCCUPANCY")


def card_uuid(clock: FleetSpec, node: str, index: int) -> str:
    return f"GPU-{noise.uid(clock.seed, clock.cluster, node, index)}"


def exporter_series(clock: FleetSpec, story: Story, window: range) -> Iterator[ExposedSeries]:
    for node, (model, cards) in _ALL_NODES.items():
        ticks = _ticks_of_node(clock, story, node, window)
        for index in range(cards):
            labels = {
                "gpu": str(index),
                "UUID": card_uuid(clock, node, index),
                "device": f"nvidia{index}",
                "modelName": model.name,
                "Hostname": node,
                "instance": f"{node}:9400",
                "job": "nvidia-dcgm-exporter",
            }
            jobs = [job for job in story.jobs if job.node == node and index in job.cards]
            holders = [(_pod_labels(job), _running(clock, job, ticks)) for job in jobs if job.name]
            holders.append(({}, ~np.any([np.zeros(len(ticks), bool), *(held for _, held in holders)], axis=0)))
            for metric, values in _reported_readings(clock, story, jobs, node, index, ticks).items():
                for holder, held in holders:
                    if (shown := held & ~np.isnan(values)).any():
                        yield ExposedSeries(node, {"__name__": metric} | labels | holder, ticks[shown], values[shown])


def kube_state_series(clock: FleetSpec, story: Story, window: range) -> Iterator[ExposedSeries]:
    ticks = np.arange(window.start, window.stop, dtype=np.int64)

    def constant_series(metric: str, labels: dict[str, str], value: float, during: Integers) -> ExposedSeries:
        named = {"__name__": metric, "job": "kube-state-metrics"} | labels
        return ExposedSeries("kube-state-metrics", named, during, np.full(len(during), float(value)))

    for node in _ALL_NODES:
        if len(during := _ticks_of_node(clock, story, node, window)):
            yield constant_series("kube_node_spec_unschedulable", {"node": node}, node == CORDONED, during)
    for job in story.jobs:
        end = job.start + job.minutes
        listed_until = end + _MINUTES_AN_ENDED_POD_STAYS if job.last_phase else end
        if job.name and job.replica is None and len(during := ticks[_between(clock, ticks, job.start, listed_until)]):
            namespace, name = job.name.split("/")
            pod = {"namespace": namespace, "pod": name, "uid": noise.uid(clock.seed, job.name)}
            request = {"node": job.node, "container": "main", "resource": "nvidia_com_gpu", "unit": "integer"}
            owner = {"created_by_kind": "Job", "created_by_name": job.owner} if job.owner else {}
            yield constant_series("kube_pod_info", pod | {"node": job.node} | owner, 1, during)
            yield constant_series("kube_pod_container_resource_requests", pod | request, len(job.cards), during)
            for metric in ("kube_pod_created", "kube_pod_status_scheduled_time"):
                yield constant_series(metric, pod, clock.start_seconds + job.start * MINUTE, during)
            if job.last_phase and len(ended := during[~_running(clock, job, during)]):
                yield constant_series("kube_pod_status_phase", pod | {"phase": job.last_phase}, 1, ended)
                yield constant_series("kube_pod_completion_time", pod, clock.start_seconds + end * MINUTE, ended)


def token_series(clock: FleetSpec, story: Story, window: range) -> Iterator[ExposedSeries]:
    """Yields vLLM's counters for each pod that serves a model, which has the pod's name."""
    ticks = np.arange(window.start, window.stop, dtype=np.int64)
    for job in story.jobs:
        if job.tokens_per_second is not None and len(during := ticks[_running(clock, job, ticks)]):
            seconds = (during - clock.tick_at(job.start * MINUTE)) * float(clock.scrape_seconds)
            labels = _pod_labels(job) | {"model_name": job.name.partition("/")[2], "job": "vllm"}
            for metric in ("vllm:prompt_tokens_total", "vllm:generation_tokens_total"):
                yield ExposedSeries(job.name, {"__name__": metric} | labels, during, seconds * job.tokens_per_second)


def _ticks_of_node(clock: FleetSpec, story: Story, node: str, window: range) -> Integers:
    ticks = np.arange(window.start, window.stop, dtype=np.int64)
    alive: Integers = ticks[_between(clock, ticks, *dict(story.lives).get(node, (0, END)))]
    return alive


def _pod_labels(job: Job) -> dict[str, str]:
    namespace, pod = job.name.split("/")
    shared = {} if job.replica is None else {"vgpu": str(job.replica)}
    return {"namespace": namespace, "pod": pod, "container": "main"} | shared


def _between(clock: FleetSpec, ticks: Integers, start: int, end: int) -> np.ndarray:
    return (ticks >= clock.tick_at(start * MINUTE)) & (ticks < clock.tick_at(end * MINUTE))


def _running(clock: FleetSpec, job: Job, ticks: Integers) -> np.ndarray:
    return _between(clock, ticks, job.start, job.start + job.minutes)


def _reported_readings(
    clock: FleetSpec, story: Story, jobs: list[Job], node: str, index: int, ticks: Integers
) -> dict[str, Floats]:
    """Returns a card's readings with the faults applied. They are NaN where there is no sample."""
    faults = [(f, _between(clock, ticks, *f.during)) for f in story.faults if f.node == node and index in f.cards]
    for fault, during in faults:
        if fault.kind == "frozen":
            ticks = np.where(during, clock.tick_at(fault.during[0] * MINUTE), ticks)
    readings = _true_readings(clock, jobs, node, index, ticks)
    for fault, during in faults:
        affected = {"outage": readings, "no_utilization": (_UTILIZATION,), "stuck_counters": _COUNTERS}
        for metric in affected.get(fault.kind, ()):
            readings[metric][during] = 0 if fault.kind == "stuck_counters" else np.nan
    return readings


def _true_readings(clock: FleetSpec, jobs: list[Job], node: str, index: int, ticks: Integers) -> dict[str, Floats]:
    model, uuid = _ALL_NODES[node][0], card_uuid(clock, node, index)
    asked, occupancy, memory, heat, spinning = np.zeros((5, len(ticks)))
    for job in jobs:
        running = _running(clock, job, ticks) & (job.cards.index(index) < job.working)
        memory += running * job.memory_mib
        for start, end in job.pauses:
            running &= ~_between(clock, ticks, job.start + start, job.start + end)
        effort = running * noise.wobble(noise.key(uuid, job.name), ticks, 0.06)
        asked, occupancy = asked + effort * job.activity, occupancy + effort * job.occupancy
        heat += running * job.extra_celsius
        if index in job.spinning:
            spinning += _running(clock, job, ticks) & ~running
    activity = asked.clip(0, 1)
    watts = model.idle_watts + (model.peak_watts - model.idle_watts) * (0.9 * activity + 0.07 * spinning)
    activity, occupancy = np.maximum(activity, spinning), occupancy + 0.02 * spinning
    watts *= noise.wobble(noise.key(uuid, "power"), ticks, 0.025)
    return {
        _UTILIZATION: (activity * 100).round(),
        _COUNTERS[0]: (activity * 0.97).round(6),
        _COUNTERS[1]: (occupancy / np.maximum(asked, 1)).round(6),
        "DCGM_FI_DEV_FB_USED": memory,
        "DCGM_FI_DEV_POWER_USAGE": watts.round(3),
        "DCGM_FI_DEV_GPU_TEMP": (28 + 50 * watts / model.peak_watts + heat).round(),
    }
