"""Says how many GPUs one pod can ask for and still be given a node."""

from math import inf

from gpuledger.core.times import HOUR_MS
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.nodes.node_state import NodeState, is_listing
from gpuledger.model.evidence import Facts, Kind
from gpuledger.model.hardware import resource_share
from gpuledger.model.settings.inventory import Inventory

# The largest machines that the large clouds rent out have this many GPUs.
_MOST_GPUS_OF_A_CLOUD_NODE = 16
# The labels that Karpenter and the clouds' own pools of nodes give to a node begin like this.
_POOL_LABELS = (
    "label_karpenter_sh_",
    "label_cloud_google_com_gke_",
    "label_eks_amazonaws_com_",
    "label_kubernetes_azure_com_",
)


def largest_node_gpus(fleet: Fleet, hardware: Facts, inventory: Inventory) -> float:
    """Returns the GPUs or replicas of the largest node that the cluster can have, or infinity if none is known.

    Every node that was ever seen or is declared counts, since its pool may only be at zero. An autoscaled cluster may
    also have a pool that has never had a node.
    """
    advertised = [
        max(state.devices, _count_advertised(state, len(fleet.cards.get(node, ()))))
        for node, states in fleet.states.items()
        for _, _, state in states
    ]
    # Cards alone do not say how many replicas a node offers.
    if not any(advertised):
        return inf
    declared = [entry.gpus_per_node for entry in inventory.entries]
    # A node whose cards are claimed through DRA advertises none.
    seen = [len(cards) for cards in fleet.cards.values()]
    return max(*advertised, *declared, *seen, _MOST_GPUS_OF_A_CLOUD_NODE if is_autoscaled(hardware) else 0)


def _count_advertised(state: NodeState, cards_seen: int) -> float:
    """Returns the GPUs or replicas that a node advertises. A divided node's units only bound its cards."""
    if state.is_divided and (cards := state.devices or cards_seen):
        return cards
    return sum(units.total * resource_share(units.resource) for units in state.units)


def is_autoscaled(hardware: Facts) -> bool:
    """Tells whether some node is labelled as part of a pool, or joined or left the cluster while it was read."""
    nodes = [[span for span in spans if is_listing(span)] for one, spans in hardware.items() if one.kind == Kind.NODE]
    labels = (name for spans in nodes for span in spans if span.fact == "labels" for name, _ in span.detail)
    if any(name.startswith(_POOL_LABELS) for name in labels):
        return True
    firsts_ms = [min(span.first_ms for span in spans) for spans in nodes if spans]
    lasts_ms = [max(span.last_ms for span in spans) for spans in nodes if spans]
    return any(max(edges_ms) - min(edges_ms) > HOUR_MS for edges_ms in (firsts_ms, lasts_ms) if edges_ms)
