"""The input of the reconciliation checks: one snapshot of the ledger, over at most one month."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

from gpuledger.billing.rules import models
from gpuledger.books.reconciliation.witnesses import Witnesses
from gpuledger.core import times
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.scans import one_of
from gpuledger.ledger.query.usage import UsageFiles, UsageQuery
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.inventory import Inventory
from gpuledger.model.settings.schema import Billing, BillingModel, Settings


@dataclass(frozen=True)
class Scope:
    snapshot: Snapshot
    settings: Settings
    during: Interval
    """The whole hours to check, all of one month. They lie between `books_start` and the end of the running hour."""
    now_ms: int
    period_end_ms: int | None
    """The end of the period that was asked for, or None if the question is about all that was ingested."""
    model: BillingModel | None = None
    """The billing model that was asked for, in place of the settings'."""
    _witnesses: dict[int, Witnesses] = field(default_factory=dict)
    _inventories: dict[tuple[int, date], Inventory] = field(default_factory=dict)

    @cached_property
    def clusters(self) -> dict[int, str]:
        """The names of the clusters, by id."""
        return self.snapshot.catalog.clusters()

    @cached_property
    def terms(self) -> Billing:
        """The billing terms of the month."""
        first_day = times.local_date(self.during[0], self.settings.zone).replace(day=1)
        return models.terms_on(self.settings.billing, first_day, self.model)

    def usage(self, cluster_id: int | None = None, during: Interval | None = None) -> UsageFiles:
        """Returns the usage of one cluster or of all, by default over the whole scope."""
        during = during or self.during
        return UsageFiles(self.snapshot, self.snapshot.catalog.files(FileKind.USAGE, during, cluster_id), during)

    def usage_within(self, cluster_id: int, intervals: Iterable[Interval]) -> UsageFiles:
        """Returns the usage in only those files that overlap the intervals, of which there must be at least one."""
        wanted = times.union(intervals)
        hours = times.hour_start_ms(wanted[0][0], self.settings.zone), wanted[-1][1]
        files = self.snapshot.catalog.files(FileKind.USAGE, hours, cluster_id)
        return UsageFiles(self.snapshot, [file for file in files if times.within([file.interval], wanted)], hours)

    def usage_of_days_with(self, cluster_id: int, nodes: Collection[str], test: str) -> UsageFiles:
        """Returns the usage of at least those days on which some held usage of the nodes passes a SQL test.

        The test may ask about `on_card`, `time_us` and `unlabelled_us`, and must pass their sum if it passes any row.
        So rollups can answer it, and a check reads no hourly row of a day that is in order.
        """
        usage, zone = self.usage(cluster_id), self.settings.zone
        if not usage.has_rollups:
            return usage
        hours = times.hour_starts(*self.during, zone)
        days = [list(own) for _, own in groupby(hours, lambda hour_ms: times.local_date(hour_ms, zone))]
        buckets = {hour_ms: day[0] for day in days for hour_ms in day}
        query = UsageQuery(self.during, ["node"], ["time_us", "unlabelled_us"], buckets)
        found = usage.buckets_with(query, f"status = 'held' AND {test} AND {one_of('node', nodes)}")
        intervals = pairwise([*(day[0] for day in days), self.during[1]])
        wanted = [interval for interval in intervals if interval[0] in found]
        return self.usage_within(cluster_id, wanted) if wanted else UsageFiles(self.snapshot, [], self.during)

    @cached_property
    def node_sums(self) -> list[dict[str, Any]]:
        """Usage by cluster, node, scheduler and status, which rollups make quick to get.

        The rows are also split by `on_card` (the time is on a known card) and `shared` (the device had other
        holders, or room for them).
        """
        sums = ["time_us", "unowned_us", "unlabelled_us"]
        return self.usage().groups(UsageQuery(self.during, ["cluster_id", "node", "scheduler"], sums))

    @cached_property
    def holder_sums(self) -> list[dict[str, Any]]:
        """Usage by cluster, namespace and status, split by `on_card` and `shared` as in `node_sums`."""
        sums = ["time_us", "unlabelled_us", "activity_measured_us", "occupancy_measured_us", "sm_activity_measured_us"]
        return self.usage().groups(UsageQuery(self.during, ["cluster_id", "namespace"], sums))

    def witnesses(self, cluster_id: int) -> Witnesses:
        if cluster_id not in self._witnesses:
            self._witnesses[cluster_id] = Witnesses(self.snapshot, cluster_id, self.settings.telemetry.max_gap_ms)
        return self._witnesses[cluster_id]

    def inventory(self, cluster_id: int, at_ms: int) -> Inventory:
        key = cluster_id, times.local_date(at_ms, self.settings.zone)
        if key not in self._inventories:
            self._inventories[key] = Inventory(self.settings, self.clusters[cluster_id], key[1])
        return self._inventories[key]

    def runs_slurm(self, cluster_id: int) -> bool:
        """Tells whether the ledger has records of the cluster's jobs, which decides the remedy that fits it."""
        return bool(self.snapshot.catalog.files(FileKind.RUNS, cluster_id=cluster_id))

    def clip(self, start_ms: int, end_ms: int) -> Interval | None:
        """Returns the part of an interval that is in the scope and in the past, if there is one."""
        start_ms, end_ms = max(start_ms, self.during[0]), min(end_ms, self.during[1], self.now_ms)
        return (start_ms, end_ms) if start_ms < end_ms else None
