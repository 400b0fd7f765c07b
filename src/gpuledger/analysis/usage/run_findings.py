"""Finds the nodes on which `hpc_job` labels and Slurm's records disagree. Doubts about the bill itself are breaks."""

from collections.abc import Iterator

from gpuledger.core.findings import Finding
from gpuledger.core.hostlist import compress
from gpuledger.core.times import HOUR_US, Interval
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.query.usage import UsageFiles
from gpuledger.ledger.store import Snapshot
from gpuledger.metering.runs.run_records import lacks_raw_id
from gpuledger.model.evidence import Kind

# A label comes and goes up to a minute after its job does. A node's mapping is broken when it is off by much more.
_BROKEN_PART = 0.1
_BROKEN_US = HOUR_US // 4


def run_findings(snapshot: Snapshot, period: Interval) -> Iterator[Finding]:
    for cluster_id, cluster in snapshot.catalog.clusters().items():
        if snapshot.catalog.files(FileKind.JOBS, period, cluster_id) and snapshot.index(cluster_id).has_any(Kind.JOB):
            yield from _mapping_findings(snapshot, cluster_id, cluster, period)


def _has_tasks_without_raw_ids(snapshot: Snapshot, cluster_id: int, period: Interval) -> bool:
    job_files = JobFiles(snapshot, cluster_id).columns(["table", "raw_id"], period)
    return any(lacks_raw_id(runs).any() for _, runs in job_files)


def _mapping_findings(snapshot: Snapshot, cluster_id: int, cluster: str, period: Interval) -> Iterator[Finding]:
    """Compares `hpc_job` with sacct, node by node."""
    files = UsageFiles(snapshot, snapshot.catalog.files(FileKind.USAGE, period, cluster_id), period)
    nodes = [node for node in files.job_mapping() if node["node"]]
    for column, wrong, usual_remedy in (
        ("unlabelled_us", "no hpc_job label named the job that Slurm had there", "Check the prolog on those nodes."),
        ("disowned_us", "hpc_job named a job that Slurm did not have there then", "Check the epilog on those nodes."),
        ("unrecorded_us", "hpc_job named a job that the ledger has no record of", "Ingest sacct for that time."),
    ):
        if broken := [node for node in nodes if node[column] >= max(_BROKEN_US, _BROKEN_PART * node["recorded_us"])]:
            where, hours = compress(node["node"] for node in broken), sum(node[column] for node in broken) / HOUR_US
            remedy = usual_remedy
            if column == "unlabelled_us" and _has_tasks_without_raw_ids(snapshot, cluster_id, period):
                remedy = "Ingest records that have JobIDRaw, by which labels name array tasks. Then check the prolog."
            message = f"On {where[:200]} in {cluster}, for {hours:,.1f} GPU-hours, {wrong}."
            yield Finding("job_mapping_broken", "warning", where, message, remedy)
