"""Checks that the ledger's files are intact, that its hours add up, and that its usage is what its evidence gives."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from gpuledger.core.actor import user_name
from gpuledger.core.errors import LedgerError
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.formatting import number
from gpuledger.core.progress import Progress
from gpuledger.core.times import (
    BEGINNING_MS,
    DAY_MS,
    FOREVER_MS,
    HOUR_MS,
    HOUR_US,
    Interval,
    cut_at_multiples,
    rfc3339,
    union,
    without,
)
from gpuledger.ledger.catalog import expiry
from gpuledger.ledger.catalog.files import SUMMARIES, FileEntry, FileKind
from gpuledger.ledger.query.scans import one_of
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.storage import parquet
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.model.results.usage import Verification
from gpuledger.model.settings.schema import Settings
from gpuledger.model.usage import Status
from gpuledger.pipeline.derive import partials, rollups
from gpuledger.pipeline.derive.cache import MeteringCache
from gpuledger.pipeline.derive.expired_usage import replace_lost_usage
from gpuledger.pipeline.derive.freshness import fingerprint
from gpuledger.pipeline.derive.index import possible_usage_time, whole_days
from gpuledger.pipeline.derive.remeter import rebuild
from gpuledger.pipeline.derive.tasks import ClusterMeter
from gpuledger.pipeline.derive.tokens import days_with_wrong_sums
from gpuledger.pipeline.maintenance import merge, repair

_ALL_TIME = BEGINNING_MS, FOREVER_MS
_REPORT_IT = "Run `gpuledger verify --repair`. If this stays, it is a fault in gpuledger: please report it."


def verify(store: Store, settings: Settings, progress: Progress, *, deep: bool) -> Verification:
    """Checks files, closed statements and hours. With `deep`, it also meters everything again and compares."""
    # A file may have been put back by hand. Whoever may only read the ledger can still verify it.
    with suppress(LedgerError):
        repair.repair_files(store, settings, {})
    with store.read() as snapshot:
        files, damaged = snapshot.catalog.files(), []
        findings = [
            Finding("catalog_damaged", "error", "catalog", f"The catalog is damaged: {problem}.", "Restore a backup.")
            for problem in snapshot.catalog_damage()[:10]
        ]
        for done, entry in enumerate(files):
            progress("Checking files", done / len(files))
            if damage := snapshot.damage(entry):
                damaged.append(entry)
                findings.append(_damaged_file(snapshot, entry, damage))
        findings += _check_closed_months(snapshot)
        if not findings:
            findings += _check_statuses(snapshot)
            findings += _check_conservation(snapshot, settings)
        if deep and not findings:
            findings += _check_against_evidence(snapshot, settings, progress)
        if deep:
            findings += _not_compared(snapshot, settings)
    if evidence := [entry for entry in damaged if entry.is_evidence]:
        repair.await_repair(store, evidence)
    return Verification(ok=all(one.severity != "error" for one in findings), files=len(files), findings=findings)


def rebuild_derived(
    store: Store, settings: Settings, now_ms: int, progress: Progress, discard_damaged: bool
) -> list[Finding]:
    """Rebuilds the index and usage of each cluster whose evidence is intact.

    `discard_damaged` first gives up the damaged files that cannot be rebuilt, and the findings say what was lost.
    """
    findings = []
    with store.write() as transaction:
        for cluster_id, cluster in transaction.catalog.clusters().items():
            damaged = list(filter(transaction.damage, transaction.catalog.files(cluster_id=cluster_id)))
            # Queries do without a summary, and `compact` makes it again.
            transaction.catalog.remove_files(entry for entry in damaged if entry.kind in SUMMARIES)
            lost = [entry for entry in damaged if entry.is_evidence]
            lost_usage = [entry for entry in damaged if expiry.is_expired_usage(transaction, entry)]
            discarded = [*lost, *lost_usage] if discard_damaged else []
            for entry in discarded:
                merge.replace(transaction, [entry], [])
                transaction.records.add_to_log(now_ms, user_name(), "discard", entry.path, _content_of(entry))
                content = f"{_content_of(entry)}, of the cluster {cluster!r}"
                message = f"{entry.path} was given up for good. It held {content}."
                remedy = "Check that time's report. The next statement adjusts a closed month for it."
                findings.append(Finding("file_discarded", "warning", entry.path, message, remedy))
            if discard_damaged or not lost:
                rebuild(transaction, cluster_id, settings, progress)
            if discard_damaged and cluster_id in transaction.catalog.clusters():
                meter = ClusterMeter(transaction, cluster_id, settings, MeteringCache(settings.telemetry.max_gap_ms))
                replace_lost_usage(
                    transaction, meter, [one.interval for one in lost_usage if one.kind == FileKind.USAGE]
                )
    store.collect_garbage()
    return findings


def _damaged_file(snapshot: Snapshot, entry: FileEntry, damage: str) -> Finding:
    restoring = "`gpuledger restore BACKUP --damaged-only`"
    if entry.is_evidence:
        remedy = f"Its source cannot be read again. Use {restoring}, or else `gpuledger verify --discard-damaged`."
        if commands := repair.commands_for(snapshot, entry):
            remedy = (
                f"Use {restoring}; or ingest it again, adding any credentials and options that the source needs: "
                + " && ".join(commands)
            )
    elif expiry.is_expired_usage(snapshot, entry):
        remedy = (
            f"Its samples are past their retention, so only a backup has it. Use {restoring}. With no backup, "
            "`gpuledger verify --discard-damaged` gives its readings up, and bills what the scheduler's records show."
        )
    else:
        remedy = "Run `gpuledger verify --repair`, which rebuilds it from the evidence."
    code = "file_missing" if damage == "is missing" else "file_damaged"
    return Finding(code, "error", entry.path, f"{entry.path} {damage}. It holds {_content_of(entry)}.", remedy)


def _content_of(entry: FileEntry) -> str:
    return f"{entry.kind} from {rfc3339(entry.start_ms)} to {rfc3339(entry.end_ms)}"


def _check_closed_months(snapshot: Snapshot) -> Iterator[Finding]:
    for month in snapshot.records.closed():
        try:
            snapshot.records.statement(month)
        except LedgerError:
            message = f"The closed statement of {month}, or the settings stored with it, no longer match its checksum."
            yield Finding("statement_damaged", "error", month, message, "Restore the catalog from a backup.")


def _check_statuses(snapshot: Snapshot) -> Iterator[Finding]:
    """Checks that capacity = held + free + unavailable + unknown on every node and in every hour, expired or not."""
    usage = UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE), _ALL_TIME)
    # Held time that has no holder is on nobody's bill.
    is_counted = f"{one_of('status', [one.value for one in Status])} AND (status != 'held' OR workload IS NOT NULL)"
    for row in usage.rows(
        f"""
        SELECT cluster_id, list(DISTINCT coalesce(node, '?')) AS nodes, sum(lost_us)::HUGEINT AS lost_us,
               min(hour_ms) AS first_ms, max(hour_ms) + {HOUR_MS:d} AS after_ms
        FROM (SELECT cluster_id, node, hour_ms, sum(time_us) - sum(if({is_counted}, time_us, 0)) AS lost_us
              FROM usage GROUP BY ALL)
        WHERE lost_us != 0 GROUP BY ALL ORDER BY cluster_id
        """
    ):
        message = (
            f"{number(row['lost_us'] / HOUR_US)} GPU-hours of the capacity of {some_of(row['nodes'])}, from "
            f"{rfc3339(row['first_ms'])} to {rfc3339(row['after_ms'])}, are not held, free, unavailable or unknown."
        )
        yield Finding("not_conserved", "error", snapshot.catalog.clusters()[row["cluster_id"]], message, _REPORT_IT)


def _check_conservation(snapshot: Snapshot, settings: Settings) -> Iterator[Finding]:
    """Checks that held, free, unavailable and unknown time add up to each card's time in the fleet.

    Expired days are left out, since a card that was first seen after them may have been in the fleet then. So are days
    that were metered under other rules or settings.
    """
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        usage = expiry.unexpired(snapshot, snapshot.catalog.files(FileKind.USAGE, cluster_id=cluster_id))
        current = [entry for entry in usage if _is_current(entry, cluster, settings)]
        left_out = [*expiry.expired(snapshot, cluster_id), *(entry.interval for entry in set(usage) - set(current))]
        metered = {row["gpu"]: row for row in UsageFiles(snapshot, current, _ALL_TIME).card_hours()}
        stays: dict[str, list[Interval]] = {}
        for cards in MeteringCache(settings.telemetry.max_gap_ms).fleet(snapshot.index(cluster_id)).cards.values():
            for uuid, timeline in cards.items():
                stays.setdefault(uuid, []).extend((start, end) for start, end, card in timeline if card.in_fleet)
        wrong = []
        for uuid, own in sorted(stays.items()):
            life_ms = sum(end_ms - start_ms for start_ms, end_ms in without(own, left_out))
            if life_ms and not (uuid in metered and _adds_up(metered[uuid], life_ms, len(union(own)))):
                wrong.append(uuid)
        if wrong:
            message = f"The hours of {some_of(wrong)} do not add up to their time in the fleet."
            yield Finding("not_conserved", "error", cluster, message, _REPORT_IT)


def _adds_up(card: dict[str, int], life_ms: int, stays: int) -> bool:
    # Each of a card's stays in the fleet goes on for one interval after its last reading, and that is at most an hour.
    whole_life = life_ms * 1000 <= card["time_us"] <= (life_ms + stays * HOUR_MS) * 1000
    # Where clocks change by half an hour, one of the zone's hours has 90 minutes.
    no_overfull_hour = card["fullest_us"] <= HOUR_US or card["fullest_us"] == HOUR_US * 3 // 2
    return whole_life and no_overfull_hour and not card["impossible_rows"]


def _check_against_evidence(snapshot: Snapshot, settings: Settings, progress: Progress) -> Iterator[Finding]:
    """Meters every unexpired day again, and compares the result with the stored usage and its summaries."""
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        meter = ClusterMeter(snapshot, cluster_id, settings, MeteringCache(settings.telemetry.max_gap_ms))
        stored = snapshot.catalog.files(FileKind.USAGE, cluster_id=cluster_id)
        for entry in stored:
            if rollups.has_wrong_rollup(snapshot, entry):
                message = f"The rollup of {rfc3339(entry.start_ms)[:10]} is not what its hourly usage gives."
                yield Finding("usage_differs", "error", cluster, message, _REPORT_IT)
            if partials.has_wrong_partials(snapshot, entry, settings):
                message = f"The partial results of {rfc3339(entry.start_ms)[:10]} are not what its hourly usage gives."
                yield Finding("usage_differs", "error", cluster, message, _REPORT_IT)
        for day_ms, _ in days_with_wrong_sums(snapshot, cluster_id, settings):
            message = f"The tokens of {rfc3339(day_ms)[:10]} are not what their counters give."
            yield Finding("usage_differs", "error", cluster, message, _REPORT_IT)
        taken = [*(entry.interval for entry in stored), *expiry.expired(snapshot, cluster_id)]
        unstored = without(whole_days(possible_usage_time(snapshot, cluster_id)), taken)
        parts: dict[Interval, FileEntry | None] = {
            day: None for one in unstored for day in cut_at_multiples(*one, DAY_MS)
        }
        parts |= {
            one.interval: one for one in expiry.unexpired(snapshot, stored) if _is_current(one, cluster, settings)
        }
        for done, interval in enumerate(sorted(parts)):
            progress(f"Metering {cluster} again", done / len(parts))
            fresh = pa.concat_tables([parquet.no_usage(), *meter.rows(interval)])
            kept = parquet.usage_from_bytes(snapshot.content(file)) if (file := parts[interval]) else parquet.no_usage()
            if parquet.in_order(fresh) != parquet.in_order(kept):
                message = f"The usage of {rfc3339(interval[0])[:10]} is not what its evidence gives."
                yield Finding("usage_differs", "error", cluster, message, _REPORT_IT)


def _not_compared(snapshot: Snapshot, settings: Settings) -> Iterator[Finding]:
    """Yields findings about the days that a deep check cannot compare."""
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        stored = snapshot.catalog.files(FileKind.USAGE, cluster_id=cluster_id)
        unexpired = expiry.unexpired(snapshot, stored)
        if other := [entry for entry in unexpired if not _is_current(entry, cluster, settings)]:
            message = f"The usage of {_days(other)} was metered under other settings or rules, and was not compared."
            remedy = "The next report of those days meters them again, and so does `gpuledger verify --repair`."
            yield Finding("other_settings", "info", cluster, message, remedy)
        if expired := set(stored) - set(unexpired):
            message = f"The usage of {_days(expired)} was not compared, since its samples are past their retention."
            yield Finding("samples_expired", "info", cluster, message, "Its files' checksums were checked.")


def _is_current(usage: FileEntry, cluster: str, settings: Settings) -> bool:
    return usage.fingerprint == fingerprint(usage.start_ms - usage.start_ms % DAY_MS, cluster, settings)


def _days(usage: Iterable[FileEntry]) -> str:
    return counted(len({entry.start_ms // DAY_MS for entry in usage}), "day")
