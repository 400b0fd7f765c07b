"""Finds the time in a month that was never read from a live source, which stands in the way of a close."""

import shlex
from collections.abc import Iterator, Mapping

from gpuledger.books.bill import Bill
from gpuledger.core import times
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import percent
from gpuledger.core.source_names import ingest_command, is_kubernetes
from gpuledger.core.times import HOUR_MS, MINUTE_MS, Interval
from gpuledger.ledger.catalog import source_cards
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.store import Snapshot
from gpuledger.model.settings.sections.schedule import SCRAPED

# Windows that were asked for by hand may miss each other by a moment.
_IGNORED_GAP_MS = MINUTE_MS


def check_sources_ingested(bill: Bill) -> Iterator[Finding]:
    """Yields an error for each live source that was not read for all of the month.

    A source that has not been read since before the previous month gets only a warning.
    """
    # Another machine that shares the ledger may have a clock that is a little ahead.
    zone, sources = bill.settings.zone, bill.biller.snapshot.catalog.sources(bill.biller.pricing.now_ms + HOUR_MS)
    start_ms = max(bill.interval[0], times.dates_interval(bill.settings.books_start, None, zone)[0])
    end_ms = min(bill.interval[1], bill.biller.pricing.now_ms)
    last_month = times.month_interval(times.first_day(times.month_after(bill.month, -1)), zone)
    for source, (_, windows) in sorted(sources.items()):
        if source_cards.is_file(source) or not windows or windows[0][0] >= end_ms:
            continue
        gaps = _long_gaps([(start_ms, end_ms)], windows)
        if gaps and (gaps := _long_gaps(gaps, _covered_by_replicas(bill.biller.snapshot, source, sources))):
            if windows[-1][1] <= last_month[0]:
                message = f"{source} was last read up to {times.rfc3339(windows[-1][1], zone)}."
                yield Finding("source_stopped", "warning", source, message, "If it is still in use, ingest it first.")
                continue
            given = bill.biller.snapshot.catalog.given_cluster(source)
            command = shlex.join(ingest_command(source, given))
            first, last = times.rfc3339(gaps[0][0], zone), times.rfc3339(gaps[-1][1], zone)
            missing_ms = sum(end - start for start, end in gaps)
            if source.startswith(SCRAPED) or is_kubernetes(source):
                # Every restart may leave a gap, and nobody can scrape or watch the past.
                if 1 - missing_ms / (end_ms - start_ms) < bill.terms.min_coverage:
                    yield _not_scraped(bill, source, missing_ms, f"between {first} and {last}")
                continue
            yield Finding(
                "source_not_ingested",
                "error",
                source,
                f"{missing_ms / HOUR_MS:,.1f} hours of {bill.month} were never read from "
                f"{source}, between {first} and {last}.",
                f"Run: {command} --from {first} --to {last}. If the fleet began later, set books_start.",
            )


def _not_scraped(bill: Bill, source: str, missing_ms: int, when: str) -> Finding:
    verb, lack = "scraped", "Exporters keep no history."
    if is_kubernetes(source):
        verb, lack = "read", "The API server has no history, so ingest that time from Prometheus if you can."
    return Finding(
        "time_not_scraped",
        "error",
        source,
        f"{missing_ms / HOUR_MS:,.1f} hours of {bill.month} were not {verb} from {source}, {when}. "
        f"billing.min_coverage allows {percent(1 - bill.terms.min_coverage, 1)} of the month.",
        f"{lack} If the books begin later, set books_start; otherwise close with --force REASON.",
    )


def _long_gaps(wanted: list[Interval], covered: list[Interval]) -> list[Interval]:
    return [(start, end) for start, end in times.without(wanted, covered) if end - start > _IGNORED_GAP_MS]


def _covered_by_replicas(
    snapshot: Snapshot, source: str, sources: Mapping[str, tuple[set[tuple[int, str]], list[Interval]]]
) -> list[Interval]:
    """Returns the time in which other sources brought the same evidence, for every cluster of this one."""
    brought = sources[source][0]
    if is_kubernetes(source):
        # An exporter's labels can stand in for the API server too. Reconciliation judges how well they do.
        clusters = {cluster_id for cluster_id, _ in brought}
        others = (windows for kinds, windows in sources.values() if any(own in clusters for own, _ in kinds))
        return times.union(window for windows in others for window in windows)
    wanted = {(cluster_id, kind) for cluster_id, kind in brought if kind != FileKind.FACTS} or brought
    covered = [(times.BEGINNING_MS, times.FOREVER_MS)] if wanted else []
    for cluster_id, kind in wanted:
        cards = source_cards.cards_of(snapshot, source, cluster_id) if kind == FileKind.READINGS else set()
        replicas_windows = [
            window
            for other, (its_evidence, windows) in sources.items()
            if (cluster_id, kind) in its_evidence and _may_share_a_card(snapshot, other, cluster_id, cards)
            for window in windows
        ]
        covered = times.within(covered, replicas_windows)
    return covered


def _may_share_a_card(snapshot: Snapshot, source: str, cluster_id: int, cards: set[str]) -> bool:
    """Sources whose cards are not known, such as a scheduler's records, are matched by their cluster alone."""
    if not cards:
        return True
    its_cards = source_cards.cards_of(snapshot, source, cluster_id)
    return not its_cards or not its_cards.isdisjoint(cards)
