"""Sizes the waits of pods that ask for an amount of a card's memory, by the cards that the cluster has."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from gpuledger.analysis.waits.node_sizes import is_autoscaled
from gpuledger.analysis.waits.pod_waits import Wait
from gpuledger.ledger.catalog.index import Index
from gpuledger.metering.nodes.fleet import Fleet
from gpuledger.metering.nodes.node_state import NodeState
from gpuledger.metering.placement.part_sizes import PartSizer
from gpuledger.metering.pods.parts import Parts, estimate_gpus
from gpuledger.metering.pods.records import records_of
from gpuledger.model.evidence import Facts, Kind, Subject
from gpuledger.model.fractions import ANNOTATED_AMOUNT, DIVIDED, REQUESTED_AMOUNT
from gpuledger.model.hardware import memory_mib_of
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.usage import WorkloadRow

# No card that the large clouds rent out has more memory than this.
_MOST_MIB_OF_A_CLOUD_CARD = 288 * 1024


def find_memory_requests(index: Index, waits: Sequence[Wait], max_gap_ms: int) -> list[tuple[Wait, Parts]]:
    """Returns the waits of those pods that ask for MiB, each with what its pod asks for."""
    nodes = index.facts_about(Subject(Kind.NODE, node) for node in {wait.row.node for wait in waits} if node)
    divided = {node.name for node, spans in nodes.items() if any(span.fact == DIVIDED for span in spans)}
    waits = [wait for wait in waits if _may_ask_for_memory(wait.row, divided)]
    own = [(wait, Subject(Kind.POD, f"{wait.row.namespace}/{wait.row.workload}")) for wait in waits]
    asked = {
        (pod, record.uid): record.asked.parts
        for pod, spans in index.facts_mentioning({pod for _, pod in own}, (REQUESTED_AMOUNT, ANNOTATED_AMOUNT)).items()
        for record in records_of(spans, max_gap_ms)
    }
    pairs = ((wait, asked.get((pod, wait.row.uid), ())) for wait, pod in own)
    return [(wait, parts) for wait, parts in pairs if _most_mib(parts)]


def _may_ask_for_memory(row: WorkloadRow, divided_nodes: set[str]) -> bool:
    """Tells whether a pod's facts are worth reading, which those of a pod that got whole cards are not."""
    return bool(row.gpus and (not row.node or row.node in divided_nodes or row.gpus % 1 or "gpu_memory" in row.labels))


def size_by_cards(requests: Sequence[tuple[Wait, Parts]], fleet: Fleet, hardware: Facts, inventory: Inventory) -> None:
    """Gives each wait its pod's share of its node's cards, or of the commonest card that is large enough."""
    of_nodes = {node: _sizes_on(fleet, node) for node in {*fleet.states, *fleet.cards}}
    sizes = sum(of_nodes.values(), Counter[float]())
    # The inventory only adds the models that were never seen, since a scheduler may divide more than a card has.
    sizes.update({memory_mib_of(entry.gpu_model or "") or inf: 0 for entry in inventory.entries})
    # A pod that was given a node shows that much to fit, as on a site that oversubscribes memory.
    placed = [_most_mib(parts) for wait, parts in requests if wait.row.node]
    in_cloud = _MOST_MIB_OF_A_CLOUD_CARD if is_autoscaled(hardware) else 0
    largest_mib = max(max(sizes, default=inf), in_cloud, *placed)
    for wait, parts in requests:
        own = of_nodes.get(wait.row.node or "") or sizes
        known = [mib for mib in own if mib != inf]
        fitting = [(own[mib], mib) for mib in known if mib >= _most_mib(parts)]
        if known:
            wait.row = wait.row._replace(gpus=estimate_gpus(parts, max(fitting)[1] if fitting else max(known)))
        wait.fits_no_card = _most_mib(parts) > largest_mib and not wait.start_ms


def _sizes_on(fleet: Fleet, node: str) -> Counter[float]:
    """Counts a node's cards by each size in MiB that they have had. A size that is not known is infinite."""
    cards = list({card.uuid: card for own in fleet.cards.get(node, {}).values() for _, _, card in own}.values())
    states = {state for _, _, state in fleet.states.get(node, ()) if state.units}
    found: set[tuple[str, float]] = set()
    for state in states or ([NodeState()] if cards else []):
        sizer = PartSizer(state, cards, ())
        uuids = [card.uuid for card in cards] or [uuid for uuid, _ in state.offer.offered_memory] or [""]
        found |= {(uuid, sizer.memory_mib(uuid) or inf) for uuid in uuids}
    return Counter(mib for _, mib in found)


def _most_mib(parts: Parts) -> float:
    return max((part.memory_mib for part in parts), default=0.0)
