"""Works out how many GPUs a pod requests, from the requests of its containers (rule 8)."""

from typing import NamedTuple

from gpuledger.model.evidence import Span

# Each pair is the name of a resource and a number of its units.
Requests = tuple[tuple[str, float], ...]


class _Container(NamedTuple):
    name: str
    units: float
    first_ms: int
    last_ms: int


def requests_in(facts: dict[str, list[Span]]) -> Requests:
    """Returns the most units of each resource that a pod needs at once (rule 8).

    Containers and sidecars run together, and the other init containers run one at a time before them.
    """
    sidecars = {span.get("container") for span in facts.get("sidecar", ())}
    containers, init_containers = _by_resource(facts.get("request", [])), _by_resource(facts.get("init_request", []))
    requests = []
    for resource in sorted({*containers, *init_containers}):
        before = init_containers.get(resource, [])
        together = containers.get(resource, []) + [one for one in before if one.name in sidecars]
        if units := max([_most_at_once(together), *(one.units for one in before)]):
            requests.append((resource, units))
    return tuple(requests)


def containers_at_once(spans: list[Span]) -> list[list[Span]]:
    """Returns the spans of each container that a pod had at last, so that a renamed one does not count twice."""
    by_name: dict[str, list[Span]] = {}
    for span in spans:
        by_name.setdefault(span.get("container"), []).append(span)
    named = [own for name, own in sorted(by_name.items()) if name] or list(by_name.values())
    at_ms = max(min(span.first_ms for span in own) for own in named)
    return [own for own in named if max(span.last_ms for span in own) >= at_ms]


def _by_resource(spans: list[Span]) -> dict[str, list[_Container]]:
    found: dict[str, dict[str, _Container]] = {}
    for span in sorted(spans, key=lambda span: (span.last_ms, span.detail)):
        own, name = found.setdefault(span.get("resource").lower(), {}), span.get("container")
        first_ms = min(span.first_ms, own[name].first_ms) if name in own else span.first_ms
        own[name] = _Container(name, float(span.get("count")), first_ms, span.last_ms)
    return {resource: sorted(own.values()) for resource, own in found.items()}


def _most_at_once(containers: list[_Container]) -> float:
    """Returns the most units that containers requested at one time.

    A relabelling can rename a container or drop its name, which must not make it count twice.
    """
    named = [one for one in containers if one.name]
    sums = [sum(other.units for other in named if other.first_ms <= one.first_ms <= other.last_ms) for one in named]
    return max([0.0, *sums, *(one.units for one in containers)])
