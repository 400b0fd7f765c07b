"""Finds the value of a key, such as `rack` or `label:project`, for a group of usage rows.

A key that is a usage column, or a field of the workload's record, needs only its row in `model.keys`. A derived key
also needs a method here, and, if its value can change while a workload runs, a case in `changes_ms`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.billing.pricing.lookup.node_labels import NodeLabels
from gpuledger.billing.pricing.lookup.pod_keys import PodKeys
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.query.usage import BUCKET
from gpuledger.ledger.store import Snapshot
from gpuledger.model.keys import (
    ANNOTATION_PREFIX,
    LABEL_PREFIX,
    NAMESPACE_LABEL_PREFIX,
    NODE_LABEL_PREFIX,
    Origin,
    columns_for,
    key_named,
)
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import Status, WorkloadRow

# A group of usage rows as a query gives it, with the cluster's name added.
Group = Mapping[str, Any]
Getter = Callable[[Group], str | None]

_HELD = Status.HELD.value


class KeyLookup:
    """Gives the values of all keys but those of time, for the usage of one period."""

    def __init__(
        self, snapshot: Snapshot, settings: Settings, during: Interval, node_labels: NodeLabels | None = None
    ) -> None:
        self._settings = settings
        self._attributes = Attributes(snapshot, during, settings.telemetry.max_gap_ms)
        self.pod_keys = PodKeys(self._attributes, settings.telemetry)
        self._clusters = snapshot.catalog.clusters()
        self.node_labels = node_labels or NodeLabels(snapshot, settings.zone, settings.telemetry.max_gap_ms)
        self._local_date = cache(lambda instant_ms: times.local_date(instant_ms, settings.zone))
        self._inventory = cache(lambda cluster, day: Inventory(settings, cluster, day))

    def columns(self, keys: Collection[str]) -> set[str]:
        """Returns the usage columns that a query must group by to know the values of these keys.

        A job's user and partition are columns, so only a ledger whose pods name theirs is read by workload for them.
        Likewise, a label that only namespaces have is read by namespace.
        """
        pods = self.pod_keys
        columns = columns_for("namespace" if self._is_of_namespaces(key) else key for key in keys)
        names_pods = ("user" in keys and pods.pods_name_users) or ("queue" in keys and pods.pods_name_queues)
        if names_pods or columns & {"workload", "uid"}:
            columns |= {"workload", "uid"}
        return columns

    def _is_of_namespaces(self, key: str) -> bool:
        if key.startswith((LABEL_PREFIX, ANNOTATION_PREFIX)):
            return not self._attributes.some_pod_may_have([key])
        return key.startswith(NAMESPACE_LABEL_PREFIX)

    @property
    def attributes(self) -> Attributes:
        return self._attributes

    def is_column(self, key: str) -> bool:
        """Tells whether a key's value is simply that of the usage column with its name."""
        return key != "user" and key_named(key).origin is Origin.COLUMN

    def getter(self, key: str) -> Getter:
        """Returns a function that gives a group's value of the key. `team` is a job table's, before any team rule."""
        origin = key_named(key).origin
        if key == "user":
            return self._user
        if key.startswith(NODE_LABEL_PREFIX):
            return lambda group: self.node_labels.value(group["cluster"], group["node"], key, group[BUCKET])
        if self._is_of_namespaces(key):
            return lambda group: self._of_namespace(key, group)
        if self.is_column(key):
            return _column(key)
        if origin is Origin.WORKLOAD_RECORD:
            return lambda group: self._from_record(key, group)
        derived: dict[str, Getter] = {
            "team": _column("table_team"),
            "cluster": _column("cluster"),
            "rack": self._rack,
            "parent_account": self._parent_account,
            "queue": self._queue,
        }
        return derived[key]

    def of_pod(self, key: str, cluster_id: int, row: WorkloadRow, at_ms: int) -> str | None:
        """Returns a key's value from one record of a pod, which need not have any usage yet."""
        if key == "user":
            return self.pod_keys.user(cluster_id, row.namespace, self._rows_like(cluster_id, row), at_ms)
        if key == "queue":
            return self.pod_keys.queue(self._rows_like(cluster_id, row))
        if key.startswith(NODE_LABEL_PREFIX):
            return self.node_labels.value(self._clusters[cluster_id], row.node, key, row.start_ms or at_ms)
        return self._attributes.of_row(key, (cluster_id, row.namespace, row.workload, row.uid), row, at_ms)

    def changes_ms(self, keys: Collection[str]) -> set[int]:
        """Returns the instants at which one of the keys may change its value for the same usage columns."""
        changes: set[int] = set()
        if "rack" in keys:
            dates = (day for entry in self._settings.inventory for day in (entry.start, entry.until))
            changes |= {times.midnight_ms(day, self._settings.zone) for day in dates if day}
        if "parent_account" in keys:
            changes |= self._attributes.account_changes_ms()
        of_namespaces = {key for key in keys if self._is_of_namespaces(key)}
        if labels := [key for key in {*keys} - of_namespaces if key.startswith((LABEL_PREFIX, ANNOTATION_PREFIX))]:
            changes |= self._attributes.label_changes_ms(labels)
        if of_namespaces:
            changes |= self._attributes.namespace_changes_ms(of_namespaces)
        if "owner" in keys:
            changes = changes.union(
                *(self._attributes.label_values("owner", own).changes_ms() for own in self._clusters)
            )
        if "user" in keys:
            changes |= self.pod_keys.user_changes_ms()
        for key in keys:
            if key.startswith(NODE_LABEL_PREFIX):
                changes |= self.node_labels.changes_ms(key)
        return changes

    def _rack(self, group: Group) -> str | None:
        declared = self._inventory(group["cluster"], self._local_date(group[BUCKET])).on(group["node"] or "")
        return declared[0].rack if declared else None

    def _parent_account(self, group: Group) -> str | None:
        if group["status"] != _HELD:
            return None
        return self._attributes.parent_account(group["cluster_id"], group["account"], group[BUCKET])

    def _of_namespace(self, key: str, group: Group) -> str | None:
        if group["status"] != _HELD:
            return None
        return self._attributes.of_namespace(key, group["cluster_id"], group["namespace"], group[BUCKET])

    def _user(self, group: Group) -> str | None:
        if group.get("user") or not group.get("namespace"):
            return group.get("user") or None
        rows = self._rows_of(group) if self.pod_keys.pods_name_users else ()
        return self.pod_keys.user(group["cluster_id"], group["namespace"], rows, group[BUCKET])

    def _queue(self, group: Group) -> str | None:
        if group.get("namespace") and self.pod_keys.pods_name_queues:
            return self.pod_keys.queue(self._rows_of(group))
        return group.get("partition") or None

    def _rows_of(self, group: Group) -> Sequence[WorkloadRow]:
        return self._attributes.rows_of((group["cluster_id"], group["namespace"], group["workload"], group["uid"]))

    def _rows_like(self, cluster_id: int, row: WorkloadRow) -> Sequence[WorkloadRow]:
        """Returns all records of the pod that has this one. A pod that has not started has only this one to go by."""
        return self._attributes.rows_of((cluster_id, row.namespace, row.workload, row.uid)) or [row]

    def _from_record(self, key: str, group: Group) -> str | None:
        if group["status"] != _HELD:
            return None
        workload = group["cluster_id"], group["namespace"], group["workload"], group["uid"]
        look_up = self._attributes.of_run if group["scheduler"] else self._attributes.of_workload
        return look_up(key, workload, group[BUCKET])


def format_time_key(key: str, at_ms: int, zone: ZoneInfo) -> str:
    """Returns the value of `hour`, `day` or `month` for the hour that starts at an instant."""
    if key == "hour":
        return times.rfc3339(at_ms, zone)
    day = times.local_date(at_ms, zone)
    return day.isoformat() if key == "day" else times.month_name(day)


def _column(name: str) -> Getter:
    return lambda group: group.get(name) or None
