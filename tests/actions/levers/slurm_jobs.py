"""Questions to the real Slurm."""

from datetime import UTC, datetime


def state_of(cluster, job, field="%T"):
    return cluster.run(f"squeue --noheader --states=all --jobs={job} --format={field}").partition("\n")[0]


def started_run(cluster, job):
    """Waits for a job to run, and returns its raw id and its start."""
    cluster.wait(f"job {job}", lambda: state_of(cluster, job) == "RUNNING")
    raw_id, start = state_of(cluster, job, "%A,%S").split(",")
    return raw_id, round(datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp())


def limits_of(cluster, account):
    return cluster.run(f"sacctmgr -n -P show association account={account} format=GrpTRES").partition("\n")[0]
