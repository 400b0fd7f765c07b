"""A Kubernetes cluster with all that gpuledger reads of one, put together from the simulator's parts.

Most of it is copies of one small fleet, with MIG and time-slicing, under other names. Beside those it has nodes of
Kueue and of HAMi, served models behind a gateway, and nodes that fail and are repaired.
"""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.fleets.copies import MARK, copy_name, marked
from gpuledger.core.times import DAY_MS, HOUR_MS
from gpuledger.demo_site.series import METRICS, trimmed
from gpuledger.simulator import (
    Fleet,
    FleetSpec,
    SchedulerCluster,
    SchedulerSpec,
    Series,
    ServingCluster,
    ServingSpec,
    simulate,
    simulate_scheduler,
    simulate_serving,
    write_api_reply,
)
from gpuledger.simulator.hardware import CARDS_PER_NODE, Card

# One day before the month, so that its statement has one before it.
START, MONTH_BEFORE, MONTH = datetime(2026, 8, 31, tzinfo=UTC), "2026-08", "2026-09"
CLUSTER = "k8s"
_SCRAPE_SECONDS = 240
# The exporter is upgraded on the way, so each signal has two names.
_SIGNALS = (
    *("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO"),
    *("DCGM_FI_PROF_SM_OCCUPANCY", "DCGM_FI_PROF_SM_OCCUPANCY_RATIO"),
    *("DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_BOARD_POWER_WATTS"),
)
_RECORDS = ("kube_namespace_labels", "kube_node_labels", "kube_node_spec_unschedulable")
_METRICS_OF_COPIES = (*_SIGNALS, *_RECORDS, *(name for name in METRICS if name.startswith("kube_")))
_ALSO_RENAMED = ("hostname", "namespace", "exported_namespace", "label_team", "label_project", "label_job_name")
_USERS, _NODES_A_RACK = 12, 4
_NODE_DAYS_A_FAULT, _FATAL_XID = 150, 79
_REPLY_START, _REPLY_END = b'{"status":"success","data":{"resultType":"matrix","result":[', b"]}}"


class Fault(NamedTuple):
    """A card has a fatal error, and its node is not ready from soon after that until the repair."""

    node: str
    card: Card
    uuid: str
    start_ms: int
    repaired_ms: int


@dataclass(frozen=True)
class KubernetesFleet:
    days: int
    copies: int
    nodes_a_copy: int
    engines: int

    @cached_property
    def copied(self) -> Fleet:
        # The hour after the last day is left for a further ingest.
        clock = {"hours": 24 * self.days + 1, "scrape_seconds": _SCRAPE_SECONDS}
        return simulate(FleetSpec(START, nodes=self.nodes_a_copy, replicas=1, cluster=CLUSTER, job_length=2, **clock))

    @cached_property
    def serving(self) -> ServingCluster:
        spec = ServingSpec(START, 24 * self.days, 1, _SCRAPE_SECONDS, 1, CLUSTER, self.engines, self.engines // 2)
        return simulate_serving(spec)

    @cached_property
    def faults(self) -> list[Fault]:
        chance, nodes = random.Random(0), [node for node in self.copied.world.nodes if node.whole_cards]
        places = [(node, copy_name(number)) for node in nodes for number in range(self.copies)]
        faults = []
        for node, copy in chance.sample(places, 1 + len(places) * self.days // _NODE_DAYS_A_FAULT):
            card, start_ms = (
                chance.choice(node.cards),
                self.day_ms(1) + chance.randrange(24 * (self.days - 2)) * HOUR_MS,
            )
            repaired_ms = start_ms + chance.randint(2, 12) * HOUR_MS
            faults.append(Fault(f"{node.name}-{copy}", card, f"{card.uuid}-{copy}", start_ms, repaired_ms))
        return faults

    def day_ms(self, day: int) -> int:
        return self.copied.start_ms + day * DAY_MS

    def write_day(self, day: int, path: Path) -> None:
        """Saves what Prometheus has of one day, as a reply of its API."""
        during = self.day_ms(day), self.day_ms(day + 1)
        scheduled = (_renamed_for_day(one, day) for cluster in _schedulers(day) for one in cluster.series())
        serving = self.serving.series(*during, (*METRICS, *_RECORDS))
        self.write_copies(*during, path, chain(trimmed(chain(serving, scheduled)), self._fault_series(*during)))

    def write_copies(self, start_ms: int, end_ms: int, path: Path, others: Iterable[Series] = ()) -> None:
        series = map(_with_more_labels, trimmed(self.copied.series(start_ms, end_ms, _METRICS_OF_COPIES)))
        one_copy = _encode((marked(one, _ALSO_RENAMED) for one in series), path)
        parts = [one_copy.replace(MARK.encode(), copy_name(number).encode()) for number in range(self.copies)]
        path.write_bytes(_REPLY_START + b",".join(filter(None, [*parts, _encode(others, path)])) + _REPLY_END)

    def _fault_series(self, start_ms: int, end_ms: int) -> Iterator[Series]:
        times_ms = np.arange(start_ms, end_ms, _SCRAPE_SECONDS * 1000)
        for fault in self.faults:
            is_faulty = (times_ms >= fault.start_ms) & (times_ms < fault.repaired_ms)
            card = {"UUID": fault.uuid, "gpu": str(fault.card.index), "modelName": fault.card.model.name}
            error = {"__name__": "DCGM_FI_DEV_XID_ERRORS", "cluster": CLUSTER, "Hostname": fault.node} | card
            yield Series(error, times_ms, is_faulty * float(_FATAL_XID))
            ready = {"__name__": "kube_node_status_condition", "condition": "Ready", "status": "true"}
            is_down = is_faulty & (times_ms >= fault.start_ms + HOUR_MS)
            yield Series(ready | {"cluster": CLUSTER, "node": fault.node}, times_ms, 1.0 - is_down)

    def __str__(self) -> str:
        nodes = self.copies * self.nodes_a_copy + len(self.serving.story.nodes) + len(_schedulers(0))
        return f"{nodes * CARDS_PER_NODE:,} GPUs, {self.days} days"


def _schedulers(day: int) -> list[SchedulerCluster]:
    """These simulators are slow over long periods, so each day is one of its own."""
    start = START + timedelta(days=day)
    specs = (SchedulerSpec(start, 24, name, 1, 1, _SCRAPE_SECONDS, 1, CLUSTER) for name in ("kueue", "hami"))
    return list(map(simulate_scheduler, specs))


def _renamed_for_day(series: Series, day: int) -> Series:
    names = ("pod", "exported_pod", "uid", "job_name", "owner_name", "created_by_name")
    renamed = {name: f"{series.labels[name]}-{day}" for name in names if name in series.labels}
    return replace(series, labels=series.labels | renamed)


def _with_more_labels(series: Series) -> Series:
    """Gives pods a user and, as controllers do, a label that few pods share. Gives nodes a supply and a rack."""
    labels = series.labels
    if labels["__name__"] == "kube_pod_labels":
        job = labels["pod"].rpartition("-")[0]
        labels = labels | {"label_job_name": job, "label_user": f"user{random.Random(job).randrange(_USERS)}-{MARK}"}
    elif labels["__name__"] == "kube_node_labels":
        number = int(labels["node"].rpartition("-")[2])
        supply = "reserved" if number % 5 else "on-demand"
        labels = labels | {"label_supply": supply, "label_rack": f"r{number // _NODES_A_RACK}-{MARK}"}
    return replace(series, labels=labels)


def _encode(series: Iterable[Series], scratch: Path) -> bytes:
    """Returns the series as the items of a reply's list."""
    write_api_reply(series, scratch)
    return scratch.read_bytes().removeprefix(_REPLY_START).removesuffix(_REPLY_END)
