"""Gives a reader usage that is true to its settings, without changing what anyone else sees.

Under the ledger's own settings, stale days are metered in the ledger: every reader would get those same figures. For a
what-if, on a read-only ledger, and in an older format, they are metered in a scratch copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gpuledger.core.progress import Progress
from gpuledger.core.times import Interval
from gpuledger.ledger.catalog.sqlite_copy import VersionedCache, version_of
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.settings.schema import Settings
from gpuledger.pipeline.derive.freshness import is_fresh, meter_alike, whole_months

if TYPE_CHECKING:
    from gpuledger.pipeline.derive.what_if import WhatIf

# This empty interval serves a reader that needs only the index.
_NO_TIME = 0, 0


class MeteredReader:
    """Opens snapshots whose usage matches given settings. It reuses its scratch copy until the ledger or settings
    change.
    """

    def __init__(self) -> None:
        self._what_if: VersionedCache[WhatIf] = VersionedCache()

    @contextmanager
    def read(
        self, store: Store, settings: Settings, intervals: Sequence[Interval], progress: Progress
    ) -> Iterator[Snapshot]:
        """Yields a snapshot whose index, and whose usage in the months that the intervals touch, match the settings."""
        wanted = whole_months(intervals, settings) or [_NO_TIME]
        with store.read() as snapshot:
            if _is_fresh(snapshot, wanted, settings):
                yield snapshot
                return
            is_own = _meters_as_the_ledger(snapshot, wanted, settings)
        if is_own and store.is_writable():
            _refresh_ledger(store, wanted, progress)
        with store.read() as snapshot:
            if _is_fresh(snapshot, wanted, settings):
                yield snapshot
                return
            from gpuledger.pipeline.derive.what_if import WhatIf

            version = store.name, version_of(snapshot.as_stored), settings
            what_if = self._what_if.get(version, lambda: WhatIf(snapshot, settings))
            what_if.meter(wanted, progress)
            with what_if.scratch.read() as metered:
                yield metered


def _is_fresh(snapshot: Snapshot, wanted: list[Interval], settings: Settings) -> bool:
    return all(is_fresh(snapshot, interval, settings) for interval in wanted)


def _meters_as_the_ledger(snapshot: Snapshot, wanted: list[Interval], settings: Settings) -> bool:
    """Returns whether the ledger's own settings would give the same usage, in a ledger of the current format."""
    own = snapshot.records.current_settings()
    alike = all(meter_alike(snapshot, interval, settings, own) for interval in wanted)
    return alike and not snapshot.has_older_format


def _refresh_ledger(store: Store, wanted: list[Interval], progress: Progress) -> None:
    from gpuledger.pipeline.derive import remeter

    with store.write() as transaction:
        # The settings are read again, since others may have been applied while this reader waited for the lock.
        own = transaction.records.current_settings()
        for interval in wanted:
            remeter.refresh_in(transaction, interval, own, progress)
    store.collect_garbage()
