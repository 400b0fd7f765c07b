"""Turns a node into facts (rule 4). All nodes are kept, since one whose GPUs go through DRA advertises none."""

from collections.abc import Iterator

from msgspec import field

from gpuledger.model.evidence import Kind, Subject, pairs
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.kubernetes.objects import (
    Condition,
    Fact,
    Object,
    Part,
    Resource,
    find_condition,
    label_pairs,
    parse_quantity,
    resource_key,
    to_ms,
)
from gpuledger.sources.kubernetes.site_names import names_in


class NodeSpec(Part):
    unschedulable: bool = False


class NodeStatus(Part):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


def node_facts(node: Node, settings: Settings) -> Iterator[Fact]:
    subject, names = Subject(Kind.NODE, node.metadata.name), names_in(settings)
    yield Fact(subject, "labels", label_pairs(node.metadata.labels))
    yield Fact(subject, "cordoned", pairs(value=str(int(node.spec.unschedulable))))
    if (ready := find_condition(node.status.conditions, "Ready")).status:
        yield Fact(subject, "down", pairs(value=str(int(ready.status != "True"))), to_ms(ready.last_transition_time))
    for fact, quantities in (("capacity", node.status.capacity), ("allocatable", node.status.allocatable)):
        for name, quantity in quantities.items():
            if names.is_gpu_resource(resource := resource_key(name)):
                yield Fact(subject, f"{fact} {resource}", pairs(count=str(round(parse_quantity(quantity) or 0))))
                divided = names.fractions.read_capacity(subject.name, name, parse_quantity(quantity) or 0)
                yield from (Fact(*one) for one in divided if fact == "capacity")
    yield from (Fact(*one) for one in names.fractions.read_register(subject.name, node.metadata.annotations))


NODES = Resource("", ("v1",), "nodes", Node, node_facts)
