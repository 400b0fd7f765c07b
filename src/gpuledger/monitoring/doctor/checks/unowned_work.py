"""Checks that every busy card has a holder whom the ledger can bill."""

import json
from collections import Counter
from collections.abc import Iterator
from math import ceil

from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.times import MINUTE_MS, SECOND_MS
from gpuledger.metering.labels import holder_named
from gpuledger.model.metrics import KUBE_PHASE, KUBE_REQUESTS, PER_HOLDER_METRICS, Signal
from gpuledger.model.reservation_pods import SHOW_TENANTS, is_reservation_name
from gpuledger.monitoring.doctor.check import Check
from gpuledger.monitoring.doctor.checks.holders import BUSY_RATIO
from gpuledger.monitoring.doctor.current_nodes import LASTING_MS, Node, break_note, nodes_of
from gpuledger.monitoring.doctor.remedies import advice, with_lines
from gpuledger.monitoring.doctor.server import Server

# A device is a card's id, and the id of its slice or "".
_Device = tuple[str, str]


def check_busy_cards(server: Server) -> Iterator[Finding]:
    has_records = {KUBE_REQUESTS[0], KUBE_PHASE} <= server.kube_names()
    # Without pods' records, only labels can name a holder. The check `holders` reports a server that has neither.
    if not has_records and (server.kube_examples or not server.held):
        return
    busy = _busy_devices(server)
    has_sacct = any(source.sacct for source in server.settings.source)
    nodes = [node for node in nodes_of(server) if node.state.units or not has_sacct]
    if not (unowned := {str(node): count for node in nodes if (count := _count_unowned(server, node, busy))}):
        return
    message = (
        f"{counted(sum(unowned.values()), 'GPU')} on {some_of(unowned)} worked throughout the last "
        f"{LASTING_MS // MINUTE_MS} minutes, with no holder in the labels or in the pods' requests. "
        f"{break_note('unowned_work')}"
    )
    if server.on_kubernetes:
        cause = "A pod can take cards with no request, through NVIDIA_VISIBLE_DEVICES, and so can a host's process."
    else:
        cause = "If Slurm's records have the job, ingest sacct too. If not, it runs outside the scheduler."
    remedy = with_lines(f"{cause} To see the processes, on the node:", "nvidia-smi")
    yield Finding("busy_without_holder", "warning", some_of(unowned), message, remedy)


def check_unknown_resources(server: Server) -> Iterator[Finding]:
    pods = [pod for node in nodes_of(server) for pod in node.pods if pod.unknown_resources]
    if resources := sorted({resource for pod in pods for resource in pod.unknown_resources}):
        message = (
            f"{some_of(resources)} looks like a GPU, and is not billed. It is requested by "
            f"{some_of(pod.name for pod in pods)}. {break_note('unowned_work')}"
        )
        remedy = with_lines(
            "If one unit of such a resource is a whole GPU, name it in the settings:",
            "[telemetry]",
            f"gpu_resources = {json.dumps(resources)}",
        )
        yield Finding("unknown_gpu_resource", "warning", some_of(resources), message, remedy)


def check_reservation_pods(server: Server) -> Iterator[Finding]:
    names = {pod.name for node in nodes_of(server) for pod in node.pods}
    names.update(f"{device.origin.namespace}/{device.origin.pod}" for device in server.held if device.origin)
    for node in nodes_of(server):
        if node.has_tenants:
            names -= {*(pod.name for pod in node.pods), *(f"{one.namespace}/{one.pod}" for one in node.origins)}
    if hiding := [name for name in names if is_reservation_name(name.partition("/")[0])]:
        message = (
            f"{some_of(hiding)} holds GPUs for fractional sharing, and hides the tenants who use them. "
            f"{break_note('unowned_work')}"
        )
        remedy = advice(f"Its hours are billed to its own namespace. {SHOW_TENANTS}")
        yield Finding("reservation_pod", "warning", some_of(hiding), message, remedy)


def _busy_devices(server: Server) -> set[_Device]:
    """Returns the devices that had no idle reading in the last minutes, under the labels that they have now."""
    busy = set()
    for name in set(server.gpu_names(Signal.UTILIZATION, Signal.ENGINE_ACTIVITY)) - PER_HOLDER_METRICS:
        series, scale = server.select([name]), server.normaliser.metrics[name].scale
        seconds = LASTING_MS // SECOND_MS
        # The upper bound leaves out DCGM's codes for no value.
        working = f"min_over_time({series}[{seconds}s]) * {scale} > {BUSY_RATIO} <= 100"
        for row in server.query(f"{working} and {series} and {series} offset {seconds}s"):
            if origin := server.normaliser.origin(row.labels):
                busy.add((origin.card, origin.slice_id))
    return busy


def _count_unowned(server: Server, node: Node, busy: set[_Device]) -> int:
    """Returns how many of a node's busy devices neither a label nor a pod's request accounts for."""
    if any(pod.has_claim or pod.unknown_resources for pod in node.pods):
        # Such a pod may have any number of the cards.
        return 0
    named = [origin for origin in node.origins if holder_named(origin, server.exporter_pods)]
    unnamed = {(origin.card, origin.slice_id) for origin in node.origins}
    # A partitioned card can have a series of its own beside those of its slices.
    unnamed -= {(origin.card, "") for origin in node.origins if origin.slice_id}
    unnamed -= {(origin.card, origin.slice_id) for origin in named}
    placed = Counter(pod for pod, *_ in {(f"{one.namespace}/{one.pod}", one.card, one.slice_id) for one in named})
    unplaced = sum(max(0, sum(units for _, units in pod.requests) - placed[pod.name]) for pod in node.pods)
    if not any(pod.is_reservation for pod in node.pods):
        unplaced += sum(len(pod.parts) for pod in node.pods if not pod.requests)
    return max(0, len(unnamed & busy) - ceil(unplaced))


CHECK = Check("unowned-work", (check_busy_cards, check_unknown_resources, check_reservation_pods))
