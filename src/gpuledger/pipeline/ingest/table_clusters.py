"""Keeps a job table's column of clusters from putting rows in one cluster that the ledger has in another (rule 6).

A table corrects only the rows of its own clusters, so those in the other one would be billed as well.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from gpuledger.core.errors import InputError
from gpuledger.core.findings import counted, some_of
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Snapshot, Store
from gpuledger.metering.runs.run_records import table_job_file, uids
from gpuledger.model.evidence import DEFAULT_CLUSTER
from gpuledger.model.readings import Batch


def refuse_moved_rows(batches: Iterable[Batch], table: str, store: Store) -> Iterator[Batch]:
    """Yields the batches of a file that was given no cluster. Those of a job table come only once all are checked."""
    held_back, by_cluster = [], {}
    for batch in batches:
        if batch.runs and batch.runs["table"][0].as_py():
            held_back.append(batch)
            by_cluster[batch.cluster] = batch.runs
        else:
            yield batch
    if by_cluster.keys() - {DEFAULT_CLUSTER}:
        with store.read() as snapshot:
            _check(snapshot, table, by_cluster)
    yield from held_back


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
            is_moved = pc.and_not(pc.is_in(uids(stored), uids(rows)), pc.is_in(uids(stored), listed))
            # A row with no GPUs is how a job is removed from a cluster.
            if jobs := stored["job"].filter(pc.and_(is_moved, pc.not_equal(stored["gres"], ""))).to_pylist():
                raise InputError(
                    f"The ledger has {counted(len(jobs), 'job')} of this table ({some_of(jobs)}) in the cluster "
                    f"{cluster!r}, and the table puts them in another. So that nothing is billed twice, pass --cluster "
                    f"{cluster} to keep them there, or retract the earlier table. If they are other jobs with the same "
                    "numbers, pass --table NAME."
                )
