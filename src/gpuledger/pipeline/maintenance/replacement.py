"""Decides whether later ingests have brought back everything that a damaged evidence file held.

The file cannot be read, but the ledger still knows much about it: the catalog has its number of samples, the index has
its facts, the job files have its records, and the usage has each card's measured time. Where there is doubt, the file
stays listed as damaged, since only an admin may give data up.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.findings import counted, some_of
from gpuledger.core.times import Interval, union, within, without
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.damaged import hours_needing
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.catalog.packed_facts import GatheredFacts, pack_facts, unpack
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.label_facts import label_facts_in
from gpuledger.metering.pods.records import LABEL_FACTS
from gpuledger.metering.runs import run_records
from gpuledger.metering.spans import bridge_gaps
from gpuledger.model.evidence import SPAN_GAP_MS, Kind, Pairs, Span, Subject
from gpuledger.model.usage import MEASURED_COLUMNS

# New holders divide a card's time in another way, and each part is rounded.
_ROUNDING_US = 1_000_000
# For each card and hour, the measured microseconds of each signal.
MeasuredTime = dict[tuple[str, int], list[int]]


def is_beyond_ingests(snapshot: Snapshot, entry: FileEntry) -> bool:
    """Returns whether no ingest can bring the file back, because a source with samples is refused for expired days."""
    catalog = snapshot.catalog
    ingests = (ingest for ingest_id in catalog.ingests_of(entry) for ingest in catalog.ingests(ingest_id))
    return not expiry.unexpired(snapshot, [entry]) and any(ingest.samples for ingest in ingests)


def replacements_for(snapshot: Snapshot, entry: FileEntry, since_id: int) -> list[FileEntry]:
    """Returns the files of ingests after `since_id` that may stand for a damaged one, if they cover all its time."""
    catalog = snapshot.catalog
    later: dict[FileEntry, set[int]] = {}
    for other in catalog.files(FileKind(entry.kind), entry.interval, entry.cluster_id):
        ingests = {one for one in catalog.ingests_of(other) if one > since_id}
        if ingests and other != entry and not snapshot.damage(other):
            later[other] = ingests
    if not later or is_beyond_ingests(snapshot, entry):
        return []
    brought = min(one.start_ms for one in later), max(one.end_ms for one in later)
    if entry.kind == FileKind.READINGS:
        return [] if without([entry.interval], [brought]) else _of_metered_cards(snapshot, entry, list(later))
    if without([entry.interval], [expiry.around(brought, SPAN_GAP_MS)]):
        return []
    if not _is_read_again(snapshot, entry, set().union(*later.values())):
        return []
    sources = {catalog.source_of(one)[0] for one in catalog.ingests_of(entry)}
    return [other for other, ingests in later.items() if any(catalog.source_of(one)[0] in sources for one in ingests)]


def what_is_lacking(snapshot: Snapshot, entry: FileEntry, replacements: list[FileEntry], max_gap_ms: int) -> str | None:
    """Returns what would be lost with the damaged file, in words that follow "what was ingested again", or None."""
    if entry.kind == FileKind.RUNS:
        return _lacking_runs(snapshot, entry)
    if entry.kind != FileKind.COUNTERS and (subjects := sorted(_subjects_with_lost_facts(snapshot, entry, max_gap_ms))):
        return f"lacks some of what the ledger knew about {some_of(subjects)}"
    samples = sum(one.entries for one in replacements)
    if entry.kind in (FileKind.READINGS, FileKind.COUNTERS) and samples < entry.entries:
        return f"has {counted(samples, 'sample')}, and the file had {entry.entries:,}"
    return None


def measured_time(snapshot: Snapshot, readings: FileEntry) -> MeasuredTime:
    """Returns the measured time in the usage around a file of readings. Damaged usage files are left out."""
    measured: MeasuredTime = {}
    for entry in snapshot.catalog.files(FileKind.USAGE, hours_needing(readings), readings.cluster_id):
        if snapshot.damage(entry):
            continue
        rows = parquet.usage_from_bytes(snapshot.content(entry)).filter(pc.field("gpu").is_valid())
        sums = rows.group_by(["gpu", "hour_ms"]).aggregate([(name, "sum") for name in MEASURED_COLUMNS])
        for row in sums.to_pylist():
            # Where a zone is half an hour off UTC, an hour can lie in the files of two days.
            totals = measured.setdefault((row["gpu"], row["hour_ms"]), [0] * len(MEASURED_COLUMNS))
            for position, name in enumerate(MEASURED_COLUMNS):
                totals[position] += row[f"{name}_sum"]
    return measured


def cards_measured_less(before: MeasuredTime, after: MeasuredTime) -> set[str]:
    """Returns the cards with less measured time in any hour. More of one card cannot make up for less of another."""
    nothing = [0] * len(MEASURED_COLUMNS)
    return {
        card
        for (card, hour_ms), earlier in before.items()
        if any(
            now < then - _ROUNDING_US for then, now in zip(earlier, after.get((card, hour_ms), nothing), strict=True)
        )
    }


def _of_metered_cards(snapshot: Snapshot, entry: FileEntry, later: list[FileEntry]) -> list[FileEntry]:
    """Leaves out the later files that have only other cards. Such files must go on belonging to their own ingests
    alone.
    """
    cards = {card for (card, _), measured_us in measured_time(snapshot, entry).items() if any(measured_us)}

    def has_any_card(file: FileEntry) -> bool:
        return any(one.origin.card in cards for one in parquet.readings_from_bytes(snapshot.content(file)).series)

    return list(filter(has_any_card, later)) or later


def _is_read_again(snapshot: Snapshot, entry: FileEntry, later_ids: set[int]) -> bool:
    """Returns whether later ingests have read each of the file's sources for the same time again.

    The interval of a later file cannot show this, since one long job widens it.
    """
    catalog, again = snapshot.catalog, dict[str, list[Interval]]()
    for one in later_ids:
        windows = (expiry.around(window, SPAN_GAP_MS) for window in catalog.windows_of(one))
        again.setdefault(catalog.source_of(one)[0], []).extend(windows)
    wanted = ((catalog.source_of(one)[0], catalog.windows_of(one)) for one in catalog.ingests_of(entry))
    return all(
        source in again and not without(within(windows, [entry.interval]), union(again[source]))
        for source, windows in wanted
    )


def _lacking_runs(snapshot: Snapshot, entry: FileEntry) -> str | None:
    """Names the current records from the file's ingests that no intact file has. Slurm purges old records."""
    catalog, ingests = snapshot.catalog, pa.array(snapshot.catalog.ingests_of(entry))
    missing: dict[tuple[object, ...], str] = {}
    for partition in catalog.files(FileKind.JOBS, entry.interval, entry.cluster_id):
        if snapshot.damage(partition):
            return f"cannot be checked, because {partition.path} is damaged too"
        current = parquet.runs_from_bytes(snapshot.content(partition))
        own = current.filter(pc.is_in(current[run_records.ORDER], ingests))
        first_ms, after_ms = run_records.lives(own)
        own = own.filter((first_ms < entry.end_ms) & (first_ms >= entry.start_ms) & (after_ms > entry.start_ms))
        missing.update(zip(_identities(own), own["job"].to_pylist(), strict=True))
    for other in catalog.files(FileKind.RUNS, entry.interval, entry.cluster_id):
        if missing and not snapshot.damage(other):
            for identity in _identities(parquet.runs_from_bytes(snapshot.content(other))):
                missing.pop(identity, None)
    return f"lacks the current record of {some_of(set(missing.values()))}" if missing else None


def _identities(runs: pa.Table) -> Iterable[tuple[object, ...]]:
    """Returns a key for each record's content, so that an older record of a run cannot stand in for the billed one."""
    columns = ("end_ms", "finished", "user", "account", "team", "partition", "qos", "nodes", "gres", "utilization")
    # The last size of a resized job begins at its Submit, whatever Start its evidence has.
    began = pc.max_element_wise(runs["start_ms"], runs["submitted_ms"]).to_pylist()
    return zip(began, *(runs[name].to_pylist() for name in ("table", "raw_id", *columns)), strict=True)


def _subjects_with_lost_facts(snapshot: Snapshot, entry: FileEntry, max_gap_ms: int) -> Iterator[str]:
    """Yields the cards, nodes and pods of which the index knows more, in the file's time, than the intact files do."""
    of_labels = entry.kind == FileKind.READINGS
    stated = _facts_in_whole_files(snapshot, entry, max_gap_ms)
    for subject, packed_spans in snapshot.index(entry.cluster_id).packed_of_kind(*Kind).items():
        known = [
            span
            for span in unpack(packed_spans)
            if span.first_ms < entry.end_ms
            and entry.start_ms <= span.last_ms
            and _comes_from_labels(subject, span) == of_labels
        ]
        if known:
            left = _time_by_fact(bridge_gaps(subject, stated.get(subject, []), max_gap_ms))
            if any(without(within(time, [entry.interval]), left[fact]) for fact, time in _time_by_fact(known).items()):
                yield subject.name


def _facts_in_whole_files(snapshot: Snapshot, entry: FileEntry, max_gap_ms: int) -> GatheredFacts:
    facts, nearby = GatheredFacts(), expiry.around(entry.interval, 2 * max(SPAN_GAP_MS, max_gap_ms))
    for kind in {FileKind.FACTS, FileKind(entry.kind)}:
        for other in snapshot.catalog.files(kind, nearby, entry.cluster_id):
            if snapshot.damage(other):
                continue
            if kind == FileKind.FACTS:
                facts.add(pack_facts(parquet.facts_from_bytes(snapshot.content(other))))
            else:
                facts.add(pack_facts(label_facts_in(parquet.readings_from_bytes(snapshot.content(other)))))
    return facts


def _comes_from_labels(subject: Subject, span: Span) -> bool:
    return subject.kind in (Kind.CARD, Kind.EXPORTER, Kind.UNCONFIRMED) or span.fact in LABEL_FACTS


def _time_by_fact(spans: Iterable[Span]) -> dict[tuple[str, Pairs], list[Interval]]:
    """Returns the time in which each fact held, whichever scrape target stated it."""
    time: dict[tuple[str, Pairs], list[Interval]] = defaultdict(list)
    for span in spans:
        time[span.fact, span.detail].append((span.first_ms, span.last_ms + 1))
    return time
