"""Reads the labels, annotations and owners that workloads have themselves, and not through namespaces (rule 13).

A rule on a label needs it for each of a month's workloads. Few of them ever change it, so it is kept as one value for
each, and whole records are read only for those that do.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import msgspec

from gpuledger.billing.pricing.lookup.owners import owners_in
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.index import Index
from gpuledger.model.keys import stored_name
from gpuledger.model.usage import WorkloadRow

# A workload's namespace, name and uid.
NameInCluster = tuple[str, str, str]
_FROM_MS = itemgetter(0)


class LabelValues(NamedTuple):
    """The values of one label. Each workload is in one of the two fields."""

    constant: dict[NameInCluster, str | None]
    changing: dict[NameInCluster, list[tuple[int, str | None]]]
    """For each record of the workload, in order of time, its start and its value."""

    def at(self, workload: NameInCluster, at_ms: int) -> str | None:
        if dated := self.changing.get(workload):
            return dated[bisect_right(dated, at_ms, lo=1, key=_FROM_MS) - 1][1]
        return self.constant.get(workload)

    def distinct(self) -> set[str]:
        dated = (value for own in self.changing.values() for _, value in own)
        return set(filter(None, {*self.constant.values(), *dated}))

    def changes_ms(self) -> set[int]:
        pairs = (pair for dated in self.changing.values() for pair in pairwise(dated))
        return {at_ms for (_, before), (at_ms, after) in pairs if before != after}


class _OwnLabels:
    """The labels and owners of one cluster's workloads in one interval."""

    def __init__(self, index: Index, during: Interval) -> None:
        self._index, self._during = index, during
        rows = index.labels_during(during)
        self._workloads: list[NameInCluster] = list(map(itemgetter(0, 1, 2), rows))
        self._direct_owners: list[str | None] = list(map(itemgetter(3), rows))
        self._texts: list[str] = list(map(itemgetter(4), rows))

    def read_owners(self) -> LabelValues:
        topmost, namespaces = owners_in(self._index).topmost, map(itemgetter(0), self._workloads)
        values = list(map(topmost, namespaces, self._direct_owners, self._texts))
        return self._tabulate(values, lambda row: topmost(row.namespace, row.owner, row.labels))

    def read_values(self, name: str) -> LabelValues:
        """Returns the values of the label that is stored under a name."""
        # Only text that has the name is decoded, since each pod may have labels that are like no other's.
        quoted = json.dumps(name)
        value_in = {text: msgspec.json.decode(text).get(name) for text in set(self._texts) if quoted in text}
        return self._tabulate(list(map(value_in.get, self._texts)), lambda row: value_in.get(row.labels))

    def _tabulate(self, values: list[str | None], value_of: Callable[[WorkloadRow], str | None]) -> LabelValues:
        """`values` has what `value_of` gives for each record that was read."""
        last = dict(zip(self._workloads, values, strict=True))
        differing = set[NameInCluster]()
        if len(last) < len(values):
            differing = {one for one, value in zip(self._workloads, values, strict=True) if last[one] != value}
        records = group_records(self._index.workloads_named_during({one[1] for one in differing}, self._during))
        changing = {one: [(row.from_ms, value_of(row)) for row in records[one]] for one in differing}
        for one in differing:
            del last[one]
        return LabelValues(last, changing)


def read_label_values(index: Index, during: Interval, key: str) -> LabelValues:
    """Returns the values that a cluster's workloads have themselves for a label, an annotation or `owner`."""

    def read() -> LabelValues:
        labels = index.once(("labels", during), partial(_OwnLabels, index, during))
        return labels.read_owners() if key == "owner" else labels.read_values(stored_name(key))

    return index.once(("label values", during, key), read)


def group_records(rows: Iterable[WorkloadRow]) -> dict[NameInCluster, list[WorkloadRow]]:
    """Returns each workload's records, in order of time."""
    found: dict[NameInCluster, list[WorkloadRow]] = {}
    for row in rows:
        found.setdefault((row.namespace, row.workload, row.uid), []).append(row)
    for own in found.values():
        if len(own) > 1:
            own.sort(key=lambda row: (row.from_ms, row.basis, row.start_ms or 0))
    return found
