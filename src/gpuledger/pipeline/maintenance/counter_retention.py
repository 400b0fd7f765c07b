"""Drops the token counters of expired days. Their sums stay."""

from itertools import groupby

from gpuledger.billing.pricing.token_sums import counter_files
from gpuledger.core.times import BEGINNING_MS, DAY_MS, FOREVER_MS, without
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.storage import provenance
from gpuledger.ledger.storage.counter_files import counters_to_bytes
from gpuledger.ledger.store import Store
from gpuledger.model.counters import Counters
from gpuledger.pipeline.derive.tokens import days_needing_counters
from gpuledger.pipeline.maintenance import merge


def drop_counters(store: Store, cluster_id: int) -> int:
    """Drops the counters that no unexpired day needs, and returns the number of their samples.

    An empty file takes each day's place, so that the ingests on which its sums rest stay known and are not retracted.
    """
    with store.read() as snapshot:
        if not (expired := expiry.expired(snapshot, cluster_id)):
            return 0
        entries = counter_files(snapshot, cluster_id, (BEGINNING_MS, FOREVER_MS))
    unneeded = [entry for entry in entries if not without(days_needing_counters(entry.interval), expired)]
    nothing, dropped = memoryview(counters_to_bytes(Counters.concatenate([]))), 0
    for _, of_day in groupby(unneeded, lambda entry: entry.start_ms // DAY_MS):
        with store.write() as transaction:
            if not (own := list(filter(transaction.catalog.is_listed, of_day))):
                continue
            ingests = provenance.union_of(tuple(transaction.catalog.ingests_of(entry)) for entry in own)
            interval = own[0].start_ms, max(entry.end_ms for entry in own)
            merge.replace(transaction, own, [])
            empty, _ = transaction.put(FileKind.COUNTERS, cluster_id, interval, 0, nothing, expiry.DROPPED_FILE)
            for ingest_id in ingests:
                transaction.catalog.claim(ingest_id, empty)
        dropped += sum(entry.entries for entry in own)
    return dropped
