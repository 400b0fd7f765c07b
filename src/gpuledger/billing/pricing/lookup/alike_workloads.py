"""Finds the workloads that neither the rules nor the keys tell apart, so that a query sums them as one.

A team rule on a label needs the label of each of a month's workloads, but a price only for each of its values.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.billing.pricing.lookup.attributes import RUN_KEYS, Attributes
from gpuledger.billing.pricing.lookup.key_lookup import KeyLookup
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
        workloads = sums.select([*context, "workload", "uid"]).take(rows)
        for key, classify in keys.items():
            values = _find_values(lookup, key, cluster_id, workloads, absent)
            classes[f"class of {key}"][rows] = _number_classes(values, classify)
    numbers, count = marks.only([*context, "apart"], **classes).number_groups([*context, "apart", *classes])
    return examples_of(numbers, count)[numbers]


def _number_classes(values: list[Any], classify: Classify) -> Ints:
    numbers: dict[Hashable, int] = {}
    number_of = {
        value: -1 if value is _INHERITED else numbers.setdefault(classify(value), len(numbers)) for value in set(values)
    }
    return np.fromiter(map(number_of.__getitem__, values), np.int64, len(values))


def _find_values(
    lookup: KeyLookup, key: str, cluster_id: int, workloads: pa.Table, absent: Mapping[str, int]
) -> list[Any]:
    """Returns each row's value of a key, or `_INHERITED`. Only what cannot be found in bulk is asked of `lookup`."""
    values, is_unsettled = _find_in_bulk(lookup.attributes, key, cluster_id, workloads)
    rest = np.flatnonzero(is_unsettled)
    names, columns = workloads.column_names, [column.to_pylist() for column in workloads.take(rest).columns]
    value_of, group = lookup.getter(key), dict(absent)
    for row, own in zip(rest.tolist(), zip(*columns, strict=True), strict=True):
        group.update(zip(names, own))  # noqa: B905
        values[row] = value_of(group)
    return values


def _find_in_bulk(attributes: Attributes, key: str, cluster_id: int, workloads: pa.Table) -> tuple[list[Any], Mask]:
    """Returns the values that one look-up gives, and the rows for which that is not enough."""
    is_run = pc.not_equal(workloads["scheduler"], "").fill_null(False)
    if key in RUN_KEYS:
        values = list(map(attributes.run_values(key, cluster_id).get, workloads["uid"].to_pylist()))
        return values, ~is_run.to_numpy()
    if key != "owner" and not key.startswith((LABEL_PREFIX, ANNOTATION_PREFIX)):
        return [None] * len(workloads), np.ones(len(workloads), bool)
    # A run's labels are kept under its name alone, or else under the raw id with which its uid begins.
    namespaces, uids = (pc.if_else(is_run, "", workloads[name]).to_pylist() for name in ("namespace", "uid"))
    ids = list(zip(namespaces, workloads["workload"].to_pylist(), uids, strict=True))
    labels = attributes.label_values(key, cluster_id)
    found = list(map(labels.constant.get, ids))
    lacks_value = ~np.fromiter(map(bool, found), bool, len(found))
    is_unsettled = np.fromiter(map(labels.changing.__contains__, ids), bool, len(ids)) if labels.changing else False
    raw_ids = pc.list_element(pc.split_pattern(workloads["uid"], "@", max_splits=1), 0)
    has_other_id = pc.and_(is_run, pc.not_equal(raw_ids, workloads["workload"])).fill_null(False).to_numpy()
    return [value or _INHERITED for value in found], is_unsettled | (lacks_value & has_other_id)
