"""A pod asks for something that may be GPUs, and nothing says how many: a DRA claim, or an unknown resource."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpuledger.books.reconciliation.doubts import Cause, Doubt
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core import times
from gpuledger.core.times import HOUR_MS, Interval
from gpuledger.ledger.query.scans import one_of
from gpuledger.metering.nodes.node_state import states_of
from gpuledger.metering.pods.records import same_pod
from gpuledger.metering.spans import value_at
from gpuledger.model.evidence import UNSIZED, Kind, Span, Subject
from gpuledger.model.fractions import CLAIMED_DEVICE, REQUESTED_AMOUNT
from gpuledger.model.usage import Workload

UNKNOWN_RESOURCE = Cause(
    "unowned_work",
    "unknown_gpu_resource",
    "pods requested a resource that looks like a GPU and is not understood, so it is not billed",
    "If one unit of it is a whole GPU, add it to `gpu_resources` under [telemetry]. If it counts a part of one, "
    "describe it under [[telemetry.dialect]]. Then ingest that time again. Otherwise accept this break.",
)
CLAIM_NOT_SIZED = Cause(
    "unknown_share",
    "claim_not_sized",
    "pods had DRA claims, and no label says which GPUs those were, so they are not billed",
    "Read the claims from the API server, or run dcgm-exporter with --kubernetes-enable-dra. "
    "If the claims are not for GPUs, accept this break.",
)
# These count a part of a card, such as its MiB or its percent.
_PART_OF_A_CARD = re.compile(r"mem|core|percent|ratio|milli|fraction", re.IGNORECASE)


class _Pod(NamedTuple):
    workload: Workload
    node: str
    during: Interval
    spans: list[Span]


def check(scope: Scope) -> Iterator[Doubt]:
    for cluster_id in scope.clusters:
        spans = scope.snapshot.index(cluster_id).spans(UNSIZED)
        # A pod holds from its scheduled time, which can be long before the first sample.
        facts = {span.fact for span in spans if span.last_ms + HOUR_MS > scope.during[0]}
        if not facts:
            continue
        pods = _find_pods(scope, cluster_id, without_requests="unknown_request" not in facts)
        for pod in pods:
            yield from _check_resources(scope, cluster_id, pod)
        if claiming := [pod for pod in pods if _has_only_a_claim(pod)]:
            yield from _check_claims(scope, cluster_id, claiming)


def _find_pods(scope: Scope, cluster_id: int, without_requests: bool) -> list[_Pod]:
    index = scope.snapshot.index(cluster_id)
    rows = index.workloads_without_gpus(scope.during) if without_requests else index.workloads_during(scope.during)
    subjects = {row: Subject(Kind.POD, f"{row.namespace}/{row.workload}") for row in rows}
    facts = index.facts_about(set(subjects.values()))
    pods = {}
    for row, subject in subjects.items():
        if row.node and row.start_ms and row.end_ms and (during := scope.clip(row.start_ms, row.end_ms)):
            spans = [span for span in facts[subject] if same_pod(span.get("uid"), row.uid)]
            own = [span for span in spans if row.start_ms <= span.last_ms]
            workload = Workload(row.namespace, row.workload, row.uid)
            pods[workload, during] = _Pod(workload, row.node, during, own)
    return list(pods.values())


def _check_resources(scope: Scope, cluster_id: int, pod: _Pod) -> Iterator[Doubt]:
    # An ingest after the resource was added to the settings has read the same series as a request.
    understood = {span.get("resource") for span in pod.spans if span.fact in ("request", "init_request")}
    amounts = {span.get("name") for span in pod.spans if span.fact == REQUESTED_AMOUNT}
    unknown = [span for span in pod.spans if span.fact == "unknown_request" and span.get("resource") not in understood]
    unknown = [span for span in unknown if span.get("resource").lower() not in amounts]
    if unknown:
        # A device, its memory and its cores are one request, so the pod has one doubt.
        gpus, resource = max((_count_gpus(span), span.get("resource")) for span in unknown)
        time_us = round(gpus * (pod.during[1] - pod.during[0]) * 1000)
        place = scope.clusters[cluster_id], pod.node, pod.during
        yield Doubt(UNKNOWN_RESOURCE, *place, time_us, pod.workload, subject=resource)


def _count_gpus(request: Span) -> float:
    return 1.0 if _PART_OF_A_CARD.search(request.get("resource")) else float(request.get("count"))


def _has_only_a_claim(pod: _Pod) -> bool:
    """Returns whether the pod has a resource claim, but no request for GPUs and no label that names it.

    Beside a request for GPUs, a claim is for something else, such as a network device.
    """
    facts = {span.fact for span in pod.spans}
    return "claim" in facts and facts.isdisjoint(("named", "request", "init_request", CLAIMED_DEVICE))


def _check_claims(scope: Scope, cluster_id: int, pods: list[_Pod]) -> Iterator[Doubt]:
    """Yields doubts for pods whose resource claims may have held GPUs.

    A claim may be for any card of its node that nobody else held. Pods with claims at once divide those cards.
    """
    nodes = {pod.node for pod in pods}
    rows = scope.usage(cluster_id).rows(
        f"""
        SELECT node, hour_ms, min(gpu_model) AS gpu_model, sum(if(status = 'held', 0, time_us))::BIGINT AS unheld_us
        FROM usage WHERE {one_of("node", nodes)} AND gpu IS NOT NULL GROUP BY ALL
        """
    )
    unheld_us = {(row["node"], row["hour_ms"]): row["unheld_us"] for row in rows}
    models = {row["node"]: row["gpu_model"] or "" for row in rows}
    hours = [list(_time_by_hour(scope, pod)) for pod in pods]
    claimed_ms: Counter[tuple[str, int]] = Counter()
    for own in hours:
        claimed_ms.update(dict(own))
    for pod, own in zip(pods, hours, strict=True):
        if pod.node in models:
            time_us = sum(unheld_us.get(hour, 0) * ms // max(HOUR_MS, claimed_ms[hour]) for hour, ms in own)
        else:
            time_us = (pod.during[1] - pod.during[0]) * 1000 if _is_gpu_node(scope, cluster_id, pod) else 0
        if time_us:
            place = scope.clusters[cluster_id], pod.node, pod.during
            yield Doubt(CLAIM_NOT_SIZED, *place, time_us, pod.workload, models.get(pod.node, ""))


def _time_by_hour(scope: Scope, pod: _Pod) -> Iterator[tuple[tuple[str, int], int]]:
    starts_ms = times.hour_starts(*pod.during, scope.settings.zone)
    for hour_ms, end_ms in zip(starts_ms, [*starts_ms[1:], pod.during[1]], strict=True):
        yield (pod.node, hour_ms), end_ms - max(hour_ms, pod.during[0])


def _is_gpu_node(scope: Scope, cluster_id: int, pod: _Pod) -> bool:
    spans = scope.snapshot.index(cluster_id).spans(Subject(Kind.NODE, pod.node))
    state = value_at(states_of(spans, scope.settings.telemetry.max_gap_ms), pod.during[0])
    is_labelled = bool(state and (state.product or state.devices or state.units or state.offer.devices))
    return is_labelled or bool(scope.inventory(cluster_id, pod.during[0]).on(pod.node))
