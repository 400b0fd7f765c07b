"""Keeps a job table's column of clusters from putting rows in one cluster that the ledger has in another (rule 6).

A table corrects only the rows of its own clusters, so those in the other one would be billed as well.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.errors import InputError
from gpuledger.core.findings import counted, some_of
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.metering.runs.run_records import table_job_file, uids, without_removed_rows
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.readings import Batch


def refuse_moved_rows(batches: Iterable[Batch], table: str, store: Store) -> Iterator[Batch]:
    """Yields the batches of a file that was given no cluster. Those of a job table come only once all are checked."""
    held_back = []
    for batch in batches:
        if batch.runs and batch.runs["table"][0].as_py():
            held_back.append(batch)
        else:
            yield batch
    if any(batch.cluster != DEFAULT_CLUSTER for batch in held_back):
        with store.read() as snapshot:
            held_back = _spelled_as_before(snapshot, table, held_back)
            _check(snapshot, table, {batch.cluster: batch.runs for batch in held_back})
    yield from held_back


def _spelled_as_before(snapshot: Snapshot, table: str, batches: list[Batch]) -> list[Batch]:
    """Gives each cluster's name the letter case that it had in earlier tables of this name."""
    files = snapshot.catalog.files(FileKind.JOBS)
    with_rows = {entry.cluster_id for entry in files if entry.fingerprint == table_job_file(table)}
    known = {name for name, cluster_id in snapshot.catalog.cluster_ids().items() if cluster_id in with_rows}
    spellings = {name.casefold(): name for name in sorted(known)}
    return [
        one if one.cluster in known else replace(one, cluster=spellings.get(one.cluster.casefold(), one.cluster))
        for one in batches
    ]


def _check(snapshot: Snapshot, table: str, by_cluster: dict[str, pa.Table]) -> None:
    cluster_ids, rows = snapshot.catalog.cluster_ids(), pa.concat_tables(by_cluster.values())
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        own = [runs for name, runs in by_cluster.items() if cluster_ids.get(name) == cluster_id]
        for stored in JobFiles(snapshot, cluster_id).called([table_job_file(table)]):
            if cluster == DEFAULT_CLUSTER and not own:
                raise InputError(
                    f"This table puts its rows in {some_of(by_cluster)}, and the ledger has earlier rows under no "
                    f"cluster name. So that nothing is billed twice, pass --cluster {DEFAULT_CLUSTER} to keep them "
                    f"together. Or first name their cluster with `gpuledger rename-cluster {DEFAULT_CLUSTER} NAME`, or "
                    "retract the earlier tables and ingest them again. If they are other jobs, pass --table NAME."
                )
            listed = uids(pa.concat_tables([rows.slice(0, 0), *own]))
            billed = without_removed_rows(stored)
            is_moved = pc.and_not(pc.is_in(uids(billed), uids(rows)), pc.is_in(uids(billed), listed))
            if jobs := billed["job"].filter(is_moved).to_pylist():
                raise InputError(
                    f"The ledger has {counted(len(jobs), 'job')} of this table ({some_of(jobs)}) in the cluster "
                    f"{cluster!r}, and the table puts them in another. So that nothing is billed twice, list them in "
                    f"{cluster!r} too, with 0 GPUs, and pass --replace. Or retract the earlier table. If they are "
                    "other jobs with the same numbers, pass --table NAME."
                )
