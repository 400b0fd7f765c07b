"""Keeps the current record of every run in job files.

A job file holds a range of job ids, and is rewritten whenever one of its jobs changes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, counted, some_of
from gpuledger.core.hostlist import expand
from gpuledger.core.times import EARLIEST_MS
from gpuledger.ledger.catalog.files import FileEntry, FileKind
from gpuledger.ledger.storage import parquet, provenance
from gpuledger.ledger.store import Snapshot, Transaction
from gpuledger.metering.changes import Changes
from gpuledger.metering.runs import run_records
from gpuledger.metering.runs.current_records import changed_table_jobs, in_order_of_ingests, merge_records
from gpuledger.metering.runs.run_records import ORDER
from gpuledger.model.evidence import Facts, Kind, Span, Subject
from gpuledger.model.runs import RunDoubt


def with_order(runs: pa.Table, ingest_id: int) -> pa.Table:
    """Adds the column that orders records: of two records of one run, the later ingest's corrects the earlier one's."""
    return runs.append_column(ORDER, pa.array(np.full(len(runs), ingest_id, np.int64)))


def read_ordered_runs(snapshot: Snapshot, entry: FileEntry) -> pa.Table:
    """Returns the records of an evidence file, each ordered under the last ingest that brought it."""
    reads = provenance.reads_in(provenance.read_evidence_file(snapshot, entry))
    return pa.concat_tables(with_order(runs, max(ingest_set)) for ingest_set, runs in reads)


def read_all_runs(snapshot: Snapshot, cluster_id: int) -> Iterator[pa.Table]:
    """Yields all of a cluster's records. Slurm's come in any order, and job tables in the order of their ingests."""
    table_rows = []
    for entry in snapshot.catalog.files(FileKind.RUNS, cluster_id=cluster_id):
        runs = read_ordered_runs(snapshot, entry)
        in_slurm = pc.equal(runs["table"], "")
        table_rows.append(runs.filter(pc.invert(in_slurm)))
        yield runs.filter(in_slurm)
    if table_rows:
        yield from in_order_of_ingests(pa.concat_tables(table_rows))


def nodes_in(runs: pa.Table) -> Facts:
    """Returns a fact for each node that the runs name, which ties an exporter's longer host name to that node.

    The facts have no time, since only the node's existence matters.
    """
    hostlists = pc.unique(runs["nodes"]).to_pylist()
    return {Subject(Kind.NODE, node): [Span("runs", (), "", 0, 0, 0)] for node in set().union(*map(expand, hostlists))}


def upsert_jobs(
    transaction: Transaction, cluster_id: int, runs: pa.Table, changes: Changes, replace: bool
) -> list[Finding]:
    """Merges records from `with_order` into the job files, and adds the time that they change to `changes`."""
    catalog, index = transaction.catalog, transaction.index(cluster_id)
    job_files = {entry.fingerprint: entry for entry in catalog.files(FileKind.JOBS, cluster_id=cluster_id)}
    twins: list[str] = []
    findings: list[Finding] = []
    for job_file, new in run_records.split_by_job_file(runs):
        entry = job_files.get(job_file)
        before = parquet.runs_from_bytes(transaction.content(entry)) if entry else new.slice(0, 0)
        if job_file.startswith("table:") and not replace and (jobs := changed_table_jobs(before, new)):
            raise InputError(
                f"This table would change {counted(len(jobs), 'job')} in the ledger ({some_of(jobs)}). Pass --replace "
                "if it corrects them, the table's period (--month) if they are further runs of those jobs, or "
                "--table NAME if they are other jobs with the same numbers."
            )
        after = merge_records(before, new)
        changes.add(None, run_records.changed_time(before, after))
        if index.has_any(Kind.JOB):
            # Labels that named these jobs outside their runs were billed, and no longer are.
            first_seen = new.filter(pc.invert(pc.is_in(new["raw_id"], run_records.started(before)["raw_id"])))
            changes.add(
                None, index.time_ranges(Kind.JOB, {*first_seen["job"].to_pylist(), *first_seen["raw_id"].to_pylist()})
            )
        twins += after["job"].filter(run_records.has_doubt(after, RunDoubt.IN_TWO_ZONES)).to_pylist()
        findings += _spelling_findings(new, after)
        catalog.remove_files([entry] if entry else [])
        first_ms, after_ms = run_records.lives(after)
        interval = max(EARLIEST_MS, int(first_ms.min())), int(after_ms.max())
        transaction.put(
            FileKind.JOBS, cluster_id, interval, len(after), memoryview(parquet.runs_to_bytes(after)), job_file
        )
    return [*findings, *_twin_findings(twins)]


def _spelling_findings(new: pa.Table, current: pa.Table) -> Iterator[Finding]:
    """Warns of teams that differ only in letter case between a new job table and the stored rows.

    One table's spellings are joined as it is read. To change an earlier table's spelling would move its bills.
    """
    own = {team.casefold(): team for team in pc.unique(new["team"]).to_pylist()}
    for stored in pc.unique(current["team"]).to_pylist():
        if (team := own.get(stored.casefold(), stored)) != stored:
            yield Finding(
                "table_team_spellings",
                "warning",
                team,
                f"This table has the team {team!r}, and earlier rows have {stored!r}. They are billed as two teams.",
                "If they are one, add a [[team]] rule that matches both, or fix the table and pass --replace.",
            )


def _twin_findings(jobs: Sequence[str]) -> Iterator[Finding]:
    if jobs:
        yield Finding(
            "run_in_two_zones",
            "warning",
            some_of(jobs),
            f"The ledger now has each of {counted(len(jobs), 'job')} ({some_of(jobs)}) twice, a whole number of "
            "quarter hours apart, and bills both. One source was probably read in the wrong time zone.",
            "Retract that ingest, and repeat it with --timezone.",
        )
