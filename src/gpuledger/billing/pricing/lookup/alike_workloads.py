"""Finds the workloads that neither the rules nor the keys tell apart, so that a query sums them as one.

A team rule on a label needs the label of each of a month's workloads, but a price only for each of its values.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.billing.pricing.lookup.attributes import RUN_KEYS
from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
from gpuledger.billing.pricing.lookup.own_labels import NameInCluster
from gpuledger.billing.pricing.lookup.pod_keys import NOTEBOOK_KEY
from gpuledger.ledger.query.frames import Frame, examples_of
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.model.keys import ANNOTATION_PREFIX, LABEL_PREFIX
from gpuledger.model.readings import Ints, Mask

# Beside a workload's name and uid, these are all that its keys are looked up by.
_CONTEXT = ("cluster_id", "status", "namespace", "scheduler", "user", "partition", BUCKET)
# A function that gives two values of a key the same class only if they need not be told apart.
Classify = Callable[[str | None], Hashable]
# This is the value of a workload that has none of its own. All such workloads with one context inherit the same.
_INHERITED = object()


def pick_alike(
    lookup: KeyLookup, keys: Mapping[str, Classify], apart: Collection[str], absent: Mapping[str, int], sums: pa.Table
) -> Ints:
    """Returns, for each row of sums by workload, one row that stands for all those with the same classes of values.

    The workloads that are named in `apart` stand only for themselves. `absent` has the columns that `sums` may lack.
    """
    context = [name for name in _CONTEXT if name in sums.column_names]
    marks = Frame.of(sums.select(context))
    is_apart = pc.is_in(sums["workload"], pa.array(apart, pa.string())).to_numpy(zero_copy_only=False)
    marks["apart"] = np.where(is_apart, np.arange(len(sums)), -1)
    classes = {f"class of {key}": np.zeros(len(sums), np.int64) for key in keys}
    for cluster_id in pc.unique(sums["cluster_id"]).to_pylist():
        rows = np.flatnonzero(marks["cluster_id"] == cluster_id)
        workloads = _Workloads(lookup, cluster_id, sums.select([*context, "workload", "uid"]).take(rows))
        for key, classify in keys.items():
            classes[f"class of {key}"][rows] = _number_classes(workloads.find_values(key, absent), classify)
    numbers, count = marks.only([*context, "apart"], **classes).number_groups([*context, "apart", *classes])
    return examples_of(numbers, count)[numbers]


def _number_classes(values: list[Any], classify: Classify) -> Ints:
    numbers: dict[Hashable, int] = {}
    number_of = {
        value: -1 if value is _INHERITED else numbers.setdefault(classify(value), len(numbers)) for value in set(values)
    }
    return np.fromiter(map(number_of.__getitem__, values), np.int64, len(values))


class _Workloads:
    """The rows of sums by workload that are in one cluster."""

    def __init__(self, lookup: KeyLookup, cluster_id: int, rows: pa.Table) -> None:
        self._lookup, self._cluster_id, self._rows = lookup, cluster_id, rows
        self._is_run = pc.not_equal(rows["scheduler"], "").fill_null(False)

    def find_values(self, key: str, absent: Mapping[str, int]) -> list[Any]:
        """Returns each row's value of a key, or `_INHERITED`. Only what cannot be found in bulk is looked up singly."""
        values, is_unsettled = self._find_in_bulk(key)
        rest = np.flatnonzero(is_unsettled)
        names, columns = self._rows.column_names, [column.to_pylist() for column in self._rows.take(rest).columns]
        value_of, group = self._lookup.getter(key), dict(absent)
        for row, own in zip(rest.tolist(), zip(*columns, strict=True), strict=True):
            group.update(zip(names, own))  # noqa: B905
            values[row] = value_of(group)
        return values

    def _find_in_bulk(self, key: str) -> tuple[list[Any], Mask]:
        """Returns the values that one look-up gives, and the rows for which that is not enough."""
        attributes, count = self._lookup.attributes, len(self._rows)
        if key in RUN_KEYS:
            values = list(map(attributes.run_values(key, self._cluster_id).get, self._rows["uid"].to_pylist()))
            return values, ~self._is_run.to_numpy()
        if key == "owner" or key.startswith((LABEL_PREFIX, ANNOTATION_PREFIX)):
            return self._find_own_values(key)
        sources = self._lookup.pod_keys.sources_of(key) if key in ("user", "queue") else []
        if not sources or sources[0] == NOTEBOOK_KEY:
            return [None] * count, np.ones(count, bool)
        # Among the workloads of one context, the first source decides. One that only a later source names is left open.
        values, is_unsettled = self._find_own_values(sources[0])
        for later, is_changing in map(self._find_own_values, sources[1:]):
            only_later = [
                own is _INHERITED and other is not _INHERITED for own, other in zip(values, later, strict=True)
            ]
            is_unsettled = is_unsettled | is_changing | np.array(only_later, bool)
        return values, is_unsettled

    def _find_own_values(self, key: str) -> tuple[list[Any], Mask]:
        count = len(self._rows)
        constant, changing = self._lookup.attributes.label_values(key, self._cluster_id)
        found = list(map(constant.get, self._names))
        lacks_value = ~np.fromiter(map(bool, found), bool, count)
        is_changing = np.fromiter(map(changing.__contains__, self._names), bool, count) if changing else False
        return [value or _INHERITED for value in found], is_changing | (lacks_value & self._has_other_id)

    @cached_property
    def _names(self) -> list[NameInCluster]:
        """A run's labels are kept under its name alone, or else under the raw id with which its uid begins."""
        namespaces, uids = (pc.if_else(self._is_run, "", self._rows[name]).to_pylist() for name in ("namespace", "uid"))
        return list(zip(namespaces, self._rows["workload"].to_pylist(), uids, strict=True))

    @cached_property
    def _has_other_id(self) -> Mask:
        raw_ids = pc.list_element(pc.split_pattern(self._rows["uid"], "@", max_splits=1), 0)
        differs: Mask = pc.and_(self._is_run, pc.not_equal(raw_ids, self._rows["workload"])).fill_null(False).to_numpy()
        return differs
