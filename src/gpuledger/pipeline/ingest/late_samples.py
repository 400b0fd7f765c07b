"""Finds time for which a server has more samples now than when it was read, as after a remote write caught up.

The server's samples are counted before each read, and the counts are stored once the read is committed. So whatever
arrives in between, and whatever a failed read missed, shows as a higher count the next time.
"""

from msgspec import json

from gpuledger.core.findings import Finding
from gpuledger.core.times import DAY_MS, HOUR_MS, Interval, parse_duration_ms, within
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.sources.exporters.normalise import Normaliser
from gpuledger.sources.http import Refused, TooLarge
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.sample_counts import SLOT_MS, Count, SampleCounter, slot_start_ms

# Late samples are looked for this far before the point where a read resumes.
LATEST_ARRIVAL_MS = DAY_MS
# This kind of state holds the counts of the time that was read last, by source and given cluster.
_COUNTS = "sample-counts"


class LateSamples:
    """Checks for late samples during one read of one server."""

    def __init__(self, store: Store, server: Prometheus, normaliser: Normaliser, cluster: str | None) -> None:
        self.findings: list[Finding] = []
        self._store, self._source = store, server.name
        self._key = json.encode([server.name, cluster or ""]).decode()
        self.counter = SampleCounter(server, normaliser)
        self._settle_ms = parse_duration_ms(normaliser.telemetry.settle)
        # The next read may begin `settle` before the newest sample, and looks back from there.
        self._kept_ms = LATEST_ARRIVAL_MS + self._settle_ms + SLOT_MS
        self._counts: list[Count] = []

    def find(self, period: Interval, now_ms: int, resumes: bool) -> list[Interval]:
        """Counts the period's samples, which must happen before the period is read.

        If the read `resumes` an earlier one, this returns the earlier time that must be read again.
        """
        start_ms = period[0]
        # The samples of the last minutes are still coming in, and the next read covers them anyway.
        settled_ms = min(period[1], now_ms - self._settle_ms)
        try:
            counts = self.counter.count_newest((slot_start_ms(start_ms), settled_ms), self._kept_ms)
            if not resumes:
                self._counts = [count for count in counts if count.start_ms >= start_ms]
                return []
            earlier, late = self._count_again(start_ms)
        except (TooLarge, Refused) as error:
            if resumes:
                self.findings.append(self._not_checked(error))
            return []
        self._counts = [*earlier, *counts]
        return late

    def save(self, now_ms: int) -> None:
        """Stores the counts. The period, and all the time that `find` returned, must have been committed."""
        if not self._counts:
            return
        with self._store.write() as transaction:
            # Counts that lie in the future were made under a wrong clock.
            by_slot = {slot: count for slot, count in self._stored(transaction).items() if count.end_ms <= now_ms}
            by_slot |= {count.start_ms: count for count in self._counts}
            oldest_ms = slot_start_ms(max(by_slot) - self._kept_ms)
            kept = sorted(count for count in by_slot.values() if count.start_ms >= oldest_ms)
            transaction.state.put(_COUNTS, self._key, kept)

    def _count_again(self, start_ms: int) -> tuple[list[Count], list[Interval]]:
        """Returns the counts of the whole slots before the start, and the time before it whose count has risen."""
        with self._store.read() as snapshot:
            stored = self._stored(snapshot)
        slot_ms = slot_start_ms(start_ms)
        whole = self.counter.count_newest((slot_ms - LATEST_ARRIVAL_MS, slot_ms), LATEST_ARRIVAL_MS)
        counts = list(whole)
        if slot_ms < start_ms:
            # The read begins inside this slot, which can only be compared as far as it was counted.
            counts.append(self.counter.count((slot_ms, stored[slot_ms].end_ms if slot_ms in stored else start_ms)))
        before = {slot: count.samples for slot, count in stored.items()}
        risen = [count for count in counts if count.samples > before.get(count.start_ms, 0)]
        if not risen:
            return whole, []
        with self._store.read() as snapshot:
            # Time that nobody asked for, or that was retracted, stays out of the ledger.
            _, read_before = snapshot.catalog.sources().get(self._source, (set(), []))
        late = within([(count.start_ms, min(count.end_ms, start_ms)) for count in risen], read_before)
        if late and stored:
            hours = (start_ms - late[0][0]) / HOUR_MS
            message = f"Samples reached the server up to {hours:.1f} hours late, and their time was read again."
            remedy = "Nothing is missing. If this is usual, raise telemetry.settle, so that less is read twice."
            self.findings.append(Finding("late_samples", "info", self._source, message, remedy))
        # A count includes a sample at its very end.
        return whole, [(first_ms, last_ms + 1) for first_ms, last_ms in late]

    def _stored(self, snapshot: Snapshot) -> dict[int, Count]:
        return {count.start_ms: count for count in snapshot.state.get(_COUNTS, self._key, list[Count]) or []}

    def _not_checked(self, error: Exception) -> Finding:
        return Finding(
            "late_samples_not_checked",
            "warning",
            self._source,
            f"The server would not count its samples, so any that came later than telemetry.settle are missed. {error}",
            "If samples can be that late, ingest the month once more before you close it.",
        )
