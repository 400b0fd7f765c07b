"""Finds the workloads that neither the rules nor the keys tell apart, so that a query sums them as one.

A team rule on a label needs the label of each of a month's workloads, but a price only for each of its values.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import pyarrow as pa

from gpuledger.billing.pricing.key_lookup import Group
from gpuledger.ledger.query.usage import BUCKET

# Beside a workload's name and uid, these are all that its keys are looked up by.
_CONTEXT = ("cluster_id", "status", "namespace", "scheduler", "user", "partition", BUCKET)


def pick_alike(
    getters: Sequence[Callable[[Group], Hashable]], apart: Collection[str], absent: Mapping[str, int], sums: pa.Table
) -> list[int]:
    """Returns, for each row of sums by workload, the first row for which the getters give the same.

    The workloads that are named in `apart` stand only for themselves. `absent` has the columns that `sums` may lack.
    """
    names = [name for name in _CONTEXT if name in sums.column_names]
    contexts = zip(*(sums[name].to_pylist() for name in names), strict=True)
    groups: dict[tuple[object, ...], tuple[dict[str, object], dict[object, int]]] = {}
    stand_ins = []
    for row, (context, workload, uid) in enumerate(
        zip(contexts, sums["workload"].to_pylist(), sums["uid"].to_pylist(), strict=True)
    ):
        if context not in groups:
            groups[context] = {**absent, **dict(zip(names, context, strict=True))}, {}
        group, first_rows = groups[context]
        group["workload"], group["uid"] = workload, uid
        values = (workload, uid) if workload in apart else (tuple([value_of(group) for value_of in getters]),)
        stand_ins.append(first_rows.setdefault(values, row))
    return stand_ins
