"""Gives each GPU group the work that waited for it. A pod that fits no node is not demand."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from gpuledger.analysis.capacity.groups import Cluster, GpuGroup, GpuGroups
from gpuledger.analysis.capacity.step_functions import GpuIntervals, split
from gpuledger.analysis.waits.waits import Waits
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.query.frames import Frame
from gpuledger.metering.runs.run_records import ints
from gpuledger.model.hardware import normalize_model_name


def add_waits(groups: GpuGroups, models: Mapping[str, Mapping[str, str]]) -> None:
    """Adds the waits of the history and the period to their groups, up to the end of the scheduler's records."""
    during = min(groups.history.interval[0], groups.hours.interval[0]), groups.hours.interval[1]
    for cluster_id, name in groups.cluster_names.items():
        cluster = groups.clusters[name]
        waits = Waits(groups.snapshot, cluster_id, groups.settings, during, models.get(name))
        if cluster.recorded:
            for table in waits.tables(["gpu_model"]):
                _add_table(groups, cluster, table, during)
        backlog = waits.backlog
        cluster.unsized_waiting = times.union([*cluster.unsized_waiting, *backlog.unsized])
        if len(backlog.gpus.gpus):
            cluster.waits_known = True
            # A gauge says neither which model is wanted, nor how many GPUs a job needs on a node.
            group = _group_of(groups, cluster, "")
            group.waiting.append(backlog.gpus)
            group.needs.append(0)


def _add_table(groups: GpuGroups, cluster: Cluster, table: pa.Table, during: Interval) -> None:
    queued_ms, left_ms = ints(table, "queued_ms"), np.minimum(ints(table, "left_ms"), cluster.recorded[-1][1])
    need, tasks, fits_no_node = table["gpus"].to_numpy(), ints(table, "tasks"), table["fits_no_node"].to_numpy()
    waits = GpuIntervals(queued_ms, left_ms, need * tasks)
    cluster.waits_known |= bool((queued_ms > 0).any())
    waited = (queued_ms > 0) & (np.maximum(queued_ms, during[0]) < np.minimum(left_ms, during[1]))
    cluster.unsized_waiting += waits.take(waited & np.isnan(need)).intervals()
    oversized = waited & fits_no_node & (left_ms > groups.hours.interval[0])
    cluster.oversized_pods += zip(tasks[oversized].tolist(), need[oversized].tolist(), strict=True)
    is_demand = waited & (need > 0) & ~fits_no_node
    for (model,), rows in split(Frame.of(table.select(["gpu_model"])), ["gpu_model"]):
        if len(rows := rows[is_demand[rows]]):
            group = _group_of(groups, cluster, model)
            # A job that spans nodes needs whole ones.
            on_a_node = np.floor(np.minimum(need[rows], group.node_gpus))
            for size in np.unique(on_a_node).tolist():
                group.waiting.append(waits.take(rows[on_a_node == size]).merged())
                group.needs.append(int(size))


def _group_of(groups: GpuGroups, cluster: Cluster, model: str) -> GpuGroup:
    own = [group for group in groups.by_key.values() if group.cluster is cluster]
    return group_named(model, own) or groups.get(cluster.name, model or None)


def group_named(model: str, groups: Sequence[GpuGroup]) -> GpuGroup | None:
    """Returns the one group that a waiting job can mean.

    Such a job names its model loosely, as `h100` or as a node's label has it, or not at all.
    """
    groups = [group for group in groups if group.gpus["time"].any()]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(normalize_model_name(model))}(?![a-z0-9])" if model else "")
    exact = [group for group in groups if model and group.gpu_model == model]
    fitting = exact or [group for group in groups if word.search(normalize_model_name(group.gpu_model or ""))]
    return fitting[0] if len(fitting) == 1 else None
