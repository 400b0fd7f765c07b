"""Keeps a cluster from being billed twice because its API server and its Prometheus were given two names (rule 6)."""

from collections.abc import Mapping

from gpuledger.core.errors import InputError
from gpuledger.ledger.catalog.index import Index
from gpuledger.metering.pods.records import LABEL_FACTS, same_pod
from gpuledger.model.evidence import RECORDS, Kind, Span, Subject, is_watched


def refuse_second_name(
    name: str, own: Index, other_name: str, other: Index, facts: Mapping[Subject, list[Span]]
) -> None:
    """Raises if the new facts of one cluster are about a pod that the other has, and an API server showed that pod."""
    if not any(is_watched(span) for index in (own, other) for span in index.spans(RECORDS)):
        return
    for subject, theirs in other.facts_about(subject for subject in facts if subject.kind == Kind.POD).items():
        if _is_same_pod(facts[subject], theirs) or _is_same_pod(theirs, facts[subject]):
            raise InputError(
                f"This source puts the pod {subject.name} in the cluster {name!r}, and the ledger has the same pod in "
                f"{other_name!r}. So that nothing is billed twice, pass --cluster {other_name}. If the source names "
                f"its cluster itself, first run `gpuledger rename-cluster {other_name} {name}`."
            )


def _is_same_pod(watched: list[Span], others: list[Span]) -> bool:
    """Tells whether other spans have a watched pod's uid, or are only labels that name it on its node as it lived."""
    watched = [span for span in watched if is_watched(span)]
    if {span.get("uid") for span in watched} & {span.get("uid") for span in others} - {""}:
        return True
    if not all(span.fact in LABEL_FACTS for span in others):
        return False
    nodes = {span.get("uid"): span.get("node") for span in watched if span.get("node")}
    return any(
        label.get("host") == nodes.get(life.get("uid"))
        and same_pod(label.get("uid"), life.get("uid"))
        and max(label.first_ms, life.first_ms) <= min(label.last_ms, life.last_ms)
        for life in watched
        if life.fact == "created"
        for label in others
    )
