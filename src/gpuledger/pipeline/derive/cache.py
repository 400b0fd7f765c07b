"""Caches what metering last read or worked out, since each window starts from the result of the window before."""

import hashlib
from functools import cache

from gpuledger.ledger.catalog.files import FileEntry
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.catalog.packed_facts import pack, unpack
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.storage.folder import Files
from gpuledger.metering.holdings import History, build_history
from gpuledger.metering.nodes.fleet import Fleet, build_fleet, with_listings
from gpuledger.model.evidence import RECORDS, Kind, Span, Subject
from gpuledger.model.readings import Readings
from gpuledger.pipeline.derive.shards import Contents

_MOST_HISTORIES = 10_000
_MOST_FILES = 3
_MOST_SAMPLES = 4_000_000


class MeteringCache:
    """Holds workloads' histories, the fleet and a few files of readings. Pickling it gives a worker an empty cache."""

    def __init__(self, max_gap_ms: int) -> None:
        self.max_gap_ms = max_gap_ms
        self.contents: dict[FileEntry, Contents] = {}
        """What each file of readings names, for the files that are metered in shards."""
        self._histories: dict[Subject, tuple[bytes, History]] = {}
        self._earlier_histories: dict[Subject, tuple[bytes, History]] = {}
        self._readings: dict[str, Readings] = {}
        self._fleet: tuple[bytes, Fleet] | None = None

    def __reduce__(self) -> tuple[type["MeteringCache"], tuple[int]]:
        return MeteringCache, (self.max_gap_ms,)

    def history(self, subject: Subject, packed: bytes, spans: list[Span] | None = None) -> History:
        """Returns the history of a workload with these packed spans. A caller that has them unpacked passes `spans`."""
        known = self._histories.get(subject) or self._earlier_histories.pop(subject, None)
        if not known or known[0] != packed:
            known = packed, build_history(subject, spans or unpack(packed), self.max_gap_ms)
        if len(self._histories) >= _MOST_HISTORIES:
            self.next_window()
        self._histories[subject] = known
        return known[1]

    def next_window(self) -> None:
        """Forgets the histories that the last window did not use."""
        self._earlier_histories, self._histories = self._histories, {}

    def fleet(self, index: Index) -> Fleet:
        """Returns the cluster's cards and nodes, which are worked out again only if their facts have changed."""
        facts = index.packed_of_kind(Kind.CARD, Kind.NODE, Kind.EXPORTER, Kind.MEMORY) | index.packed_about([RECORDS])
        votes = index.host_votes()
        basis = hashlib.sha256(pack((list(facts.items()), list(votes.items())))).digest()
        if self._fleet and self._fleet[0] == basis:
            return self._fleet[1]
        demand_on = cache(index.demand_on)
        # The cards of a node mostly have the very same spans.
        spans_of = cache(unpack)
        unpacked = {subject: spans_of(spans) for subject, spans in facts.items()}
        fleet = with_listings(build_fleet(unpacked, votes, demand_on, self.max_gap_ms), unpacked, self.max_gap_ms)
        # A fleet that depended on the pods' demand is not cached, since the pods are no part of `basis`.
        self._fleet = None if demand_on.cache_info().currsize else (basis, fleet)
        return fleet

    def forget_contents_before(self, instant_ms: int) -> None:
        self.contents = {entry: own for entry, own in self.contents.items() if entry.end_ms > instant_ms}

    def readings(self, files: Files, entry: FileEntry) -> Readings:
        kept = self._readings
        if entry.path not in kept:
            kept[entry.path] = parquet.readings_from_bytes(files.content(entry))
            while len(kept) > _MOST_FILES or (len(kept) > 1 and sum(map(len, kept.values())) > _MOST_SAMPLES):
                del kept[next(iter(kept))]
        return kept[entry.path]
