"""Finds a pod's user and queue, which are keys that several labels and annotations can give (rule 13)."""

from collections.abc import Sequence
from functools import cached_property

from gpuledger.billing.pricing.lookup.attributes import Attributes
from gpuledger.model.keys import ANNOTATION_PREFIX, LABEL_PREFIX, NAMESPACE_LABEL_PREFIX
from gpuledger.model.pod_attributes import (
    NOTEBOOK_LABEL,
    PROFILE_LABEL,
    PROFILE_OWNER,
    PROFILE_VALUE,
    QUEUE_SOURCES,
    USER_SOURCES,
)
from gpuledger.model.settings.schema import Telemetry
from gpuledger.model.usage import WorkloadRow

NOTEBOOK_KEY = LABEL_PREFIX + NOTEBOOK_LABEL
_PROFILE = NAMESPACE_LABEL_PREFIX + PROFILE_LABEL
_PROFILE_OWNER = ANNOTATION_PREFIX + PROFILE_OWNER


class PodKeys:
    """The users and queues of one period's pods. A pod keeps those that it started with, as a Slurm job does."""

    def __init__(self, attributes: Attributes, telemetry: Telemetry) -> None:
        self._attributes, self._user_from, self._max_gap_ms = attributes, telemetry.user_from, telemetry.max_gap_ms

    @cached_property
    def pods_name_users(self) -> bool:
        """Whether the pods of one namespace may have different users."""
        return self._attributes.some_pod_may_have((*self._user_from, *USER_SOURCES, NOTEBOOK_KEY))

    @cached_property
    def pods_name_queues(self) -> bool:
        return self._attributes.some_pod_may_have(QUEUE_SOURCES)

    def sources_of(self, key: str) -> list[str]:
        """Returns the labels and annotations that some pod may have, and that can give its `user` or `queue`."""
        keys = (*self._user_from, *USER_SOURCES, NOTEBOOK_KEY) if key == "user" else QUEUE_SOURCES
        own = (one for one in keys if not one.startswith(NAMESPACE_LABEL_PREFIX))
        return [one for one in own if self._attributes.some_pod_may_have([one])]

    def user_changes_ms(self) -> set[int]:
        """Returns the instants at which the user that a namespace names changed."""
        return self._attributes.namespace_changes_ms((*self._user_from, _PROFILE, _PROFILE_OWNER))

    def user(self, cluster_id: int, namespace: str, rows: Sequence[WorkloadRow], at_ms: int) -> str | None:
        """Returns the user of a pod with these records. With no records, only its namespace can name one."""

        def of_namespace(key: str) -> str | None:
            return self._attributes.of_namespace(key, cluster_id, namespace, at_ms)

        for key in self._user_from:
            if user := self._at_start(rows, [key]) or of_namespace(key):
                return user
        if user := self._at_start(rows, USER_SOURCES):
            return user
        if self._at_start(rows, [NOTEBOOK_KEY]) and (user := self._attributes.creator(cluster_id, rows[-1])):
            return user
        return of_namespace(_PROFILE_OWNER) if of_namespace(_PROFILE) == PROFILE_VALUE else None

    def queue(self, rows: Sequence[WorkloadRow]) -> str | None:
        return self._at_start(rows, QUEUE_SOURCES)

    def _at_start(self, rows: Sequence[WorkloadRow], keys: Sequence[str]) -> str | None:
        """Returns the value of the first key that the pod had once it ran, or else that it had while it waited."""
        # A label that is set as the pod is admitted shows only in a later scrape.
        running = [row for row in rows if row.start_ms and row.until_ms > row.start_ms + self._max_gap_ms]
        values = (self._attributes.own_label(key, row) for row in (*running, *reversed(rows)) for key in keys)
        return next(filter(None, values), None)
