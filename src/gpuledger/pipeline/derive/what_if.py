"""Meters a scratch copy of the ledger, for a reader whose settings or rights keep it from metering the ledger."""

from gpuledger.core import times
from gpuledger.core.progress import Progress
from gpuledger.core.times import Interval
from gpuledger.ledger.scratch import Scratch
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.changes import Changes
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive import remeter
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.freshness import is_index_stale
from gpuledger.pipeline.derive.index import whole_days
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.pipeline.workers import Workers


class WhatIf:
    """A scratch copy of the ledger that is metered under other settings."""

    def __init__(self, snapshot: Snapshot, settings: Settings) -> None:
        self.scratch, self._settings = Scratch(snapshot), settings
        self._needs_new_index = is_index_stale(snapshot, settings)
        self._metered: list[Interval] = []

    def meter(self, wanted: list[Interval], progress: Progress) -> None:
        """Meters only what was asked for, since the work is thrown away."""
        settings = self._settings
        with self.scratch.write() as transaction:
            remeter.refresh_index(transaction, settings, progress, with_usage=False)
            new = times.without(wanted, self._metered)
            if self._needs_new_index and new:
                # Under a new index, a day that had no usage at all may have some.
                days = whole_days(new)
                with Workers() as workers:
                    for cluster_id in transaction.catalog.clusters():
                        metering_cache = MeteringCache(settings.telemetry.max_gap_ms)
                        cluster = ClusterMeter(transaction, cluster_id, settings, metering_cache, workers)
                        remeter.remeter(transaction, cluster, Changes({None: days}), progress)
            for interval in new:
                remeter.refresh_in(transaction, interval, settings, progress)
        self._metered = times.union([*self._metered, *new])
