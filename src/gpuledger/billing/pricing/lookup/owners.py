"""Finds what owns a pod, from the nearest owner up to what its user submitted (rule 13)."""

import json
import re
from functools import cache, partial

from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.catalog.packed_facts import unpack
from gpuledger.metering.spans import latest
from gpuledger.model.evidence import Kind, Span
from gpuledger.model.hardware import label_key
from gpuledger.model.pod_attributes import OWNER_LABELS, list_owners

_DEEPEST_OWNER = 4
_label_key = cache(label_key)
_ANY_OWNER_LABEL = re.compile("|".join(f'"{label_key(row.label)}"' for row in OWNER_LABELS))


class Owners:
    """The owners in one cluster. There may be nearly as many as pods, so each is unpacked when it is asked about."""

    def __init__(self, index: Index) -> None:
        self._packed = index.packed_by_name(Kind.OWNER)
        self.referenced = cache(self._follow_references)
        """Returns an owner and those above it: the Deployment of a ReplicaSet, the CronJob of a Job, and so on."""

    def of_pod(self, namespace: str, direct: str | None, labels: str) -> tuple[str, ...]:
        """Returns the known owners of a pod with this owner reference and these labels, from the nearest up."""
        # Most pods have none of the labels that name an owner, and decoding all of theirs would slow every statement.
        if not _ANY_OWNER_LABEL.search(labels):
            return self.referenced(namespace, direct) if direct else ()
        own, referenced = json.loads(labels), partial(self.referenced, namespace)
        return tuple(list_owners(direct, lambda label: own.get(_label_key(label)), referenced))

    def topmost(self, namespace: str, direct: str | None, labels: str) -> str | None:
        """Returns what the user submitted, such as `PyTorchJob/llama`, or None for a pod that nothing owns."""
        return owners[-1] if (owners := self.of_pod(namespace, direct, labels)) else None

    def spans_of(self, namespace: str, owner: str | None) -> list[Span]:
        return unpack(packed) if (packed := self._packed.get(f"{namespace}/{owner}")) else []

    def _follow_references(self, namespace: str, owner: str) -> tuple[str, ...]:
        owners = [owner]
        while len(owners) <= _DEEPEST_OWNER:
            references = [span for span in self.spans_of(namespace, owners[-1]) if span.fact == "owner"]
            if not (references and (span := latest(references)) and (parent := span.get("owner"))):
                break
            owners.append(parent)
        return tuple(owners)


def owners_in(index: Index) -> Owners:
    return index.once("owners", partial(Owners, index))
