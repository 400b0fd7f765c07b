"""Tells in which letter case a cluster's objects have the values of their labels and annotations."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from gpuledger.billing.pricing.lookup.own_labels import read_label_values
from gpuledger.books.reconciliation.scope import Scope
from gpuledger.core.times import HOUR_MS
from gpuledger.metering.pods.object_labels import by_key
from gpuledger.model.evidence import Facts, Kind, Subject
from gpuledger.model.keys import ANNOTATION_PREFIX, NAMESPACE_LABEL_PREFIX, NODE_LABEL_PREFIX, stored_name

# An object's name and uid. A pod's name has its namespace and a slash before it.
ObjectId = tuple[str, str]


class Spellings:
    """The values in one cluster. Each part of the catalog is read when it is first needed."""

    def __init__(self, scope: Scope, cluster_id: int) -> None:
        self._index = scope.snapshot.index(cluster_id)
        self._during = scope.during[0] - HOUR_MS, scope.during[1]
        self.values_of = cache(self._read_values)
        """Returns a key's values on the pods of the period, and on all namespaces or nodes."""

    def differs_on_purpose(self, key: str, value: str) -> bool:
        """Tells whether other objects have the value in another letter case.

        If one object has had two spellings, they are two sources' accounts of one value, or one corrects the other.
        """
        seen = list(self._of_namespaces_or_nodes(key))
        if _pods_may_have(key):
            rows = self._index.workloads_labelled_in_any_case(stored_name(key), value)
            for row in rows:
                own = json.loads(row.labels).get(stored_name(key), "")
                seen.append(((f"{row.namespace}/{row.workload}", row.uid), own))
            # A row has only the spelling that won, where two sources gave a pod's labels at once.
            current = (row for row in rows if (row.end_ms or 0) >= self._during[0])
            pods = {Subject(Kind.POD, f"{row.namespace}/{row.workload}") for row in current}
            seen += _values_in(self._index.facts_about(pods), key)
        by_object = defaultdict(set)
        for owner, spelling in seen:
            if spelling.lower() == value.lower():
                by_object[owner].add(spelling)
        return len(set().union(*by_object.values())) > 1 and all(len(own) == 1 for own in by_object.values())

    def _read_values(self, key: str) -> set[str]:
        values = {value for _, value in self._of_namespaces_or_nodes(key)}
        if _pods_may_have(key) and self._index.has_workload_with([stored_name(key)], self._during):
            values |= read_label_values(self._index, self._during, key).distinct()
        return values

    def _of_namespaces_or_nodes(self, key: str) -> Iterator[tuple[ObjectId, str]]:
        return _values_in(
            self._index.facts_of_kind(Kind.NODE if key.startswith(NODE_LABEL_PREFIX) else Kind.NAMESPACE), key
        )


def _pods_may_have(key: str) -> bool:
    return not key.startswith((NODE_LABEL_PREFIX, NAMESPACE_LABEL_PREFIX))


def _values_in(facts: Facts, key: str) -> Iterator[tuple[ObjectId, str]]:
    fact, prefix = ("annotations", "annotation_") if key.startswith(ANNOTATION_PREFIX) else ("labels", "label_")
    name = stored_name(key).removeprefix(ANNOTATION_PREFIX)
    for subject, spans in facts.items():
        for span in spans:
            if span.fact == fact and (value := by_key(span.detail, prefix).get(name)):
                yield (subject.name, span.get("uid")), value
