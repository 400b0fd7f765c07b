"""Reads what the hardware, the scheduler and the telemetry say of each node right now, as an ingest would read it.

The checks that foresee breaks (rule 19) compare these sources. They ask whether a disagreement has lasted, since the
series of a pod that has just ended stay visible for some minutes beside those of the next.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuledger.core.times import MINUTE_MS, local_date
from gpuledger.metering.holdings import Holding
from gpuledger.metering.label_facts import label_facts_in
from gpuledger.metering.nodes.fleet import build_fleet
from gpuledger.metering.nodes.node_state import Card, NodeState
from gpuledger.metering.placement.part_sizes import PartSizer, Portion, holds_parts
from gpuledger.metering.pods.parts import Parts, find_parts
from gpuledger.metering.pods.records import records_of
from gpuledger.metering.spans import DEFAULT_STEP_MS, value_at
from gpuledger.model.evidence import DEFAULT_CLUSTER, Facts, Kind, Origin
from gpuledger.model.fractions import ALLOCATION_GAUGES, CARD_MEMORY_GAUGES, RUNAI_GAUGE, SIDE_FACTS
from gpuledger.model.hardware import SliceCounts
from gpuledger.model.metrics import (
    KUBE_CLAIMS,
    KUBE_NODE_CONDITION,
    KUBE_NODE_UNITS,
    KUBE_PHASE,
    KUBE_POD_ANNOTATIONS,
    KUBE_REQUESTS,
)
from gpuledger.model.readings import Batch
from gpuledger.model.reservation_pods import is_reservation_name
from gpuledger.model.results.reconciliation import BreakCode
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.usage import Demand, Workload
from gpuledger.monitoring.doctor.server import Row, Server
from gpuledger.sources.exporters.kube_state import own, request_pattern
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.prometheus.selectors import quoted
from gpuledger.sources.samples import Samples

LASTING_MS = 10 * MINUTE_MS


class Pod(NamedTuple):
    """A running pod that asks for GPUs in some way."""

    name: str
    """The name has the form `namespace/name`."""
    requests: tuple[tuple[str, float], ...]
    unknown_resources: frozenset[str]
    has_claim: bool
    has_lasted: bool
    """The pod was already running `LASTING_MS` ago."""
    parts: Parts = ()

    @property
    def is_reservation(self) -> bool:
        return is_reservation_name(self.name.partition("/")[0])


@dataclass
class Node:
    """One node with its cards, its state and its pods, as of now."""

    cluster: str
    name: str
    state: NodeState
    cards: list[Card]
    origins: list[Origin]
    declared_gpus: int | None
    slice_counts: SliceCounts
    pods: list[Pod] = field(default_factory=list)

    @property
    def has_tenants(self) -> bool:
        """Whether the pods are known for which the node's reservation pods hold cards."""
        return any(part.is_tenant for pod in self.pods for part in pod.parts)

    def portions_of(self, pod: Pod) -> list[Portion]:
        """Returns a pod's fractions with their sizes, or none if its requests say what it holds."""
        holding = Holding(Workload("", pod.name, ""), self.name, pod.requests, 0, fading=False, parts=pod.parts)
        sizer = PartSizer(self.state, self.cards, self.slice_counts)
        return sizer.portions([holding]) if holds_parts(holding, self.state) else []

    def __str__(self) -> str:
        return self.name if self.cluster == DEFAULT_CLUSTER else f"{self.name} in {self.cluster}"


def break_note(code: BreakCode) -> str:
    """Returns the sentence that ends a finding which foresees a break."""
    return f"After an ingest, this is a break with the code `{code}`."


def nodes_of(server: Server) -> list[Node]:
    return server.ask_once("the nodes", partial(_read_nodes, server))


def _read_nodes(server: Server) -> list[Node]:
    # Each set of labels stands for all of its device's metrics, so any of their names will do.
    rows = [Row(device.labels | {"__name__": server.gpu_names()[0]}, 0) for device in server.devices]
    earlier: set[str] = set()
    if server.kube_examples:
        rows += [*_node_rows(server), *_pod_rows(server, 0)]
        rows += server.query(server.current([*ALLOCATION_GAUGES, *CARD_MEMORY_GAUGES]))
        earlier = {f"{own(row.labels, 'namespace')}/{own(row.labels, 'pod')}" for row in _pod_rows(server, LASTING_MS)}
    batches = _batches(server, rows, None)
    named = {batch.cluster for batch in batches} - {DEFAULT_CLUSTER}
    if len(named) == 1 and len(batches) > 1:
        # An ingest would ask for --cluster, to put the series without a cluster name into the only named cluster.
        batches = _batches(server, rows, named.pop())
    return [node for batch in batches for node in _nodes_in(server, batch, earlier)]


def _node_rows(server: Server) -> list[Row]:
    units = server.current(KUBE_NODE_UNITS, server.gpu_resources)
    ready = server.current([KUBE_NODE_CONDITION], 'condition="Ready"', 'status="true"')
    details = (ready, server.current(["kube_node_labels"]))
    expressions = [units, *(f"{one} and on (node, exported_node) {units}" for one in details)]
    return [row for expression in expressions for row in server.query(expression)]


def _pod_rows(server: Server, ago_ms: int) -> list[Row]:
    """Returns the requests, the claims and the nodes of the running pods that ask for anything like a GPU."""
    telemetry = server.settings.telemetry
    cluster_labels = filter(str.isidentifier, ("cluster", *telemetry.labels_for("cluster")))
    same_pod = f"on ({', '.join(cluster_labels)}, namespace, pod, exported_namespace, exported_pod)"
    asking = [name for name in server.normaliser.fractions.vocabulary.asking_names if name.isidentifier()]
    gpu_requests = [
        server.current(KUBE_REQUESTS[:1], f"resource=~{quoted(request_pattern(telemetry))}"),
        server.current([KUBE_CLAIMS]),
        *(server.current([KUBE_POD_ANNOTATIONS], f'{name}!=""') for name in asking if name.startswith("annotation_")),
    ]
    running = server.current([KUBE_PHASE], 'phase="Running"')
    info = f"{server.current(['kube_pod_info'])} and {same_pod} ({' or '.join(gpu_requests)})"
    # Run:ai's gauge is all that shows a tenant whose annotations are not exported.
    gauged = server.current([RUNAI_GAUGE])
    for label, given in (("namespace", "pod_namespace"), ("pod", "pod_name")):
        gauged = f'label_replace({gauged}, "{label}", "$1", "{given}", "(.*)")'
    info = f"(({info}) or ({server.current(['kube_pod_info'])} and on (namespace, pod) {gauged}))"
    wanted = [info] if ago_ms else [info, *gpu_requests]
    return [row for one in wanted for row in server.query(f"{one} and {same_pod} ({running} == 1)", ago_ms)]


def _batches(server: Server, rows: list[Row], cluster: str | None) -> list[Batch]:
    times_ms, values = np.full(len(rows), server.now_ms), np.array([row.value for row in rows], np.float64)
    samples = Samples([row.labels for row in rows], np.arange(len(rows) + 1), times_ms, values)
    return Normaliser(server.settings.telemetry, cluster).batches(samples, server.source.name) if rows else []


def _nodes_in(server: Server, batch: Batch, earlier: set[str]) -> Iterator[Node]:
    settings, now_ms = server.settings, server.now_ms
    pods = _pods_by_node(batch.facts, earlier, settings.telemetry.max_gap_ms)
    origins_of_cards: dict[str, list[Origin]] = defaultdict(list)
    for series in batch.readings.series:
        origins_of_cards[series.origin.card].append(series.origin)
    node_of_pod = {pod.name: node for node, own_pods in pods.items() for pod in own_pods}
    host_votes = {
        (origin.host, node): 1
        for origins in origins_of_cards.values()
        for origin in origins
        if (node := node_of_pod.get(f"{origin.namespace}/{origin.pod}"))
    }

    def demand_on(node: str, _: int) -> Demand:
        requests = [sum(units for _, units in pod.requests) for pod in pods.get(node, []) if pod.requests]
        return Demand(len(requests), max(requests, default=0))

    facts = label_facts_in(batch.readings) | batch.facts
    fleet = build_fleet(facts, host_votes, demand_on, settings.telemetry.max_gap_ms)
    inventory = Inventory(settings, batch.cluster, local_date(now_ms, settings.zone))
    for name in sorted(fleet.states):
        declared, cards = inventory.gpus_on(name, ""), fleet.cards_at(name, now_ms)
        state = (value_at(fleet.states[name], now_ms) or NodeState()).given(declared)
        origins = [origin for card in cards for origin in origins_of_cards[card.uuid]]
        yield Node(batch.cluster, name, state, cards, origins, declared, inventory.slice_counts, pods.get(name, []))


def _pods_by_node(facts: Facts, earlier: set[str], max_gap_ms: int) -> dict[str, list[Pod]]:
    pods: dict[str, list[Pod]] = defaultdict(list)
    for (kind, name), spans in facts.items():
        if kind == Kind.POD:
            unknown = frozenset(span.get("resource") for span in spans if span.fact == "unknown_request")
            has_claim = any(span.fact == "claim" for span in spans)
            # Where a pod has just taken another's name, one of the two is enough.
            for record in records_of(spans, max_gap_ms)[:1]:
                beside = [span for span in spans if span.fact in SIDE_FACTS]
                now = record.start_ms, record.start_ms + DEFAULT_STEP_MS
                parts = find_parts(record.asked, record.requests, beside, now, max_gap_ms)
                if record.node and (record.requests or parts or unknown or has_claim):
                    pods[record.node].append(Pod(name, record.requests, unknown, has_claim, name in earlier, parts))
    return pods
