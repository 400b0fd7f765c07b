"""Chooses the nodes that a plan tests. A node that matches the plan but is left out is listed with the reason."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct, field, structs

from gpuledger.certification.launchers.protocol import Node
from gpuledger.certification.plan import Target
from gpuledger.certification.plan_file import names_of
from gpuledger.core.errors import InputError
from gpuledger.core.findings import counted, some_of
from gpuledger.model.settings.inventory import Inventory

MOST_NODES = 20_000


class NoUsableNode(InputError):
    """Every node of a target is left out. `why` is the reason for the first of them."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"Every node that matches the plan's [target] is left out, such as {name}: {why}.")
        self.why = why


class Selection(Struct, frozen=True):
    """The nodes to test, which all have the same GPUs, and the reason for each node that was left out."""

    nodes: list[Node]
    excluded: dict[str, str]
    missed: list[str] = field(default_factory=list)
    """The excluded nodes that the plan asks for by name. The run cannot pass without them."""


def select(target: Target, fleet: Sequence[Node] | None, inventory: Inventory) -> Selection:
    """Chooses the nodes for a target. `fleet` is what the scheduler lists, or None for plain hosts."""
    racks = {node: rack for rack, nodes in target.racks.items() for node in names_of(nodes)}
    by_name = set(racks if target.nodes is None else names_of(target.nodes))
    named = sorted(_candidates(target, fleet, inventory, racks), key=lambda node: node.name)
    described = (_complete_node(node, target, inventory, racks) for node in named)
    matching = [node for node in described if _matches(node, target, node.name in by_name)]
    if not matching:
        raise InputError(
            f"No node matches the plan's [target], of {counted(len(named), 'node')} that it could. "
            "Check nodes, labels and gpu_model there."
        )
    excluded = {node.name: why for node in matching if (why := _why_unusable(node, target))}
    if usable := [node for node in matching if node.name not in excluded]:
        # Ties go to the shape with more GPUs: the others may have lost one.
        shapes = Counter((node.gpu_model, node.gpus) for node in usable)
        model, gpus = max(shapes, key=lambda shape: (shapes[shape], shape[1] or 0))
        for node in usable:
            if (node.gpu_model, node.gpus) != (model, gpus):
                excluded[node.name] = (
                    f"it has {_describe_gpus(node.gpu_model, node.gpus)}, and most have {_describe_gpus(model, gpus)}"
                )
    chosen = [node for node in matching if node.name not in excluded]
    # A plan that asks for only so many nodes misses none if it gets them.
    is_full = target.max_nodes is not None and len(chosen) >= target.max_nodes
    missed = [] if is_full else [name for name in excluded if name in by_name]
    if target.max_nodes:
        excluded |= {node.name: f"over max_nodes = {target.max_nodes}" for node in chosen[target.max_nodes :]}
        del chosen[target.max_nodes :]
    if not chosen:
        raise NoUsableNode(*next(iter(excluded.items())))
    if len(chosen) > MOST_NODES:
        raise InputError(f"The plan has {len(chosen):,} nodes, and the limit is {MOST_NODES:,}. Set target.max_nodes.")
    return Selection([structs.replace(node, labels={}) for node in chosen], excluded, missed)


def _candidates(
    target: Target, fleet: Sequence[Node] | None, inventory: Inventory, racks: dict[str, str]
) -> list[Node]:
    """Returns the nodes that the target names. If it names none, these are all known nodes that may have GPUs."""
    names = None if target.nodes is None else set(names_of(target.nodes))
    if fleet is None:
        if names is None and not (names := set(racks or inventory.by_node)):
            raise InputError("The plan names no node. Set target.nodes, or declare [[inventory]] in the settings.")
        return [Node(name=name) for name in names]
    if names and (unknown := names - {node.name for node in fleet}):
        raise InputError(f"target.nodes has {some_of(unknown)}, which the scheduler does not list. Check the names.")
    if names is None:
        return [node for node in fleet if node.gpus or node.gpu_model or node.name in racks]
    return [node for node in fleet if node.name in names]


def _complete_node(node: Node, target: Target, inventory: Inventory, racks: dict[str, str]) -> Node:
    """Returns the node with its GPUs, model and rack completed from the plan and the inventory."""
    declared = inventory.on(node.name) if inventory.entries else []
    rack = node.labels.get(target.topology_key) if target.topology_key else racks.get(node.name)
    if not target.topology_key and not racks:
        rack = next((entry.rack for entry in declared if entry.rack), None)
    stated = target.gpus_per_node or sum(entry.gpus_per_node for entry in declared) or None
    gpus = stated if node.gpus is None else node.gpus
    model = inventory.model_of(node.name, node.gpu_model or "") or None if inventory.renames_models else node.gpu_model
    if model is None and target.gpu_model and not set("*?[").intersection(target.gpu_model):
        model = target.gpu_model
    return structs.replace(node, gpus=gpus, gpu_model=model, rack=rack)


def _matches(node: Node, target: Target, is_named: bool) -> bool:
    # A node whose GPUs are dead shows no model. If the plan names it, it must be listed as left out.
    is_dead = is_named and node.gpus == 0 and not node.gpu_model
    if target.gpu_model and not is_dead and not fnmatchcase((node.gpu_model or "").lower(), target.gpu_model.lower()):
        return False
    return all(key in node.labels and fnmatchcase(node.labels[key], glob) for key, glob in target.labels.items())


def _why_unusable(node: Node, target: Target) -> str | None:
    """Returns why a node cannot be tested, or None if it can."""
    if problems := [one for one in node.problems if not (target.cordoned and (one == "cordoned" or node.is_set_aside))]:
        return "it is " + ", ".join(problems)
    if node.gpus is not None and node.gpus < (target.gpus_per_node or 1):
        return f"it has only {counted(node.gpus, 'GPU')}"
    return None


def _describe_gpus(model: str | None, gpus: int | None) -> str:
    return f"{'some' if gpus is None else gpus} of {model or 'an unknown model'}"
