"""Checks that no node's running pods hold more GPUs than the node has."""

from collections.abc import Iterator

from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.metering.placement.part_placement import FITS_RATIO
from gpuledger.metering.placement.part_sizes import load_of
from gpuledger.monitoring.doctor.check import Check
from gpuledger.monitoring.doctor.current_nodes import Node, break_note, nodes_of
from gpuledger.monitoring.doctor.remedies import with_command
from gpuledger.monitoring.doctor.server import Server


def check_server(server: Server) -> Iterator[Finding]:
    if not (overbooked := [node for node in nodes_of(server) if 0 < _size_of(node) < _held_on(node)]):
        return
    worst = max(overbooked, key=lambda node: _held_on(node) - _size_of(node))
    message = (
        f"Running pods hold more GPUs than there are on {counted(len(overbooked), 'node')}. On {worst}, "
        f"{some_of(pod.name for pod in worst.pods)} hold {_held_on(worst):g} of {_size_of(worst):g}. "
        f"{break_note('overbooked')}"
    )
    remedy = with_command(
        "Look for pods that Kubernetes still lists and that no longer run. If the cards are shared, export the node's "
        "label nvidia.com/gpu.replicas. If two clusters use this node name, give each a `cluster` label:",
        *("kubectl", "get", "pods", "--all-namespaces", f"--field-selector=spec.nodeName={worst.name}"),
    )
    yield Finding("node_overbooked", "warning", some_of(map(str, overbooked)), message, remedy)


def _size_of(node: Node) -> float:
    """Returns the most cards that any source gives the node, or 0 if none knows."""
    return max(len(node.cards), node.state.whole_gpus(node.cards, node.slice_counts) or 0, node.declared_gpus or 0)


def _held_on(node: Node) -> float:
    """Returns the cards that a node's lasting pods request.

    A replica of unknown size counts as 0; the check `shares` reports it.
    """
    pods = [pod for pod in node.pods if pod.has_lasted and not (pod.is_reservation and node.has_tenants)]
    requests = (request for pod in pods if not node.portions_of(pod) for request in pod.requests)
    sizes = (units * (node.state.unit_size(name, node.cards, node.slice_counts) or 0) for name, units in requests)
    # A load that is only a little too much comes from rounding memory.
    in_fractions = load_of(portion for pod in pods for portion in node.portions_of(pod)) / FITS_RATIO
    return round(sum(sizes) + in_fractions, 6)


CHECK = Check("overbooking", (check_server,))
