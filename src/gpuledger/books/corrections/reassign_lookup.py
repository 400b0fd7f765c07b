"""Finds the pods and runs that a reassignment is to cover. Money moves, so any doubt about the name is refused."""

from collections.abc import Sequence
from itertools import pairwise
from zoneinfo import ZoneInfo

from gpuledger.analysis.usage.job import FoundWorkload, find_candidates, find_job
from gpuledger.core import times
from gpuledger.core.errors import InputError
from gpuledger.core.findings import some_of
from gpuledger.core.times import BEGINNING_MS, FOREVER_MS, Interval
from gpuledger.ledger.store import Snapshot
from gpuledger.model.results.reassignments import Reassignment
from gpuledger.model.usage import WorkloadRow

# After a run that ended in one of these states, Slurm starts the same job again.
_STARTED_AGAIN = ("REQUEUED", "RESIZING", "PREEMPTED", "NODE_FAIL")
_NOT_OVER = ("running", "pending", "suspended", "unknown")


def find_one_workload(
    snapshot: Snapshot, wanted: str, cluster: str | None, period: Interval | None, zone: ZoneInfo
) -> FoundWorkload:
    """Finds a workload as `gpuledger job` does, but refuses a name that several have had.

    With a period, only the pods and runs that held GPUs in it are taken, and a name may recur within it.
    """
    found = find_job(snapshot, wanted, cluster)
    _require_one_kind(snapshot, wanted, found)
    if period is None:
        _require_one_life(found, zone)
        return found
    rows = [row for row in found.rows if row.start_ms and row.start_ms < period[1] and (row.end_ms or 0) > period[0]]
    if not rows:
        raise InputError(f"{wanted} held no GPU in this period.")
    return found._replace(rows=rows)


def find_runs(snapshot: Snapshot, reassignment: Reassignment) -> FoundWorkload | None:
    """Returns what the ledger has today under the names of a reassignment's runs, or None if it has nothing."""
    names = {run.workload for run in reassignment.runs}
    readings = find_candidates(snapshot, reassignment.full_name, reassignment.cluster)
    places = [one for reading in readings for one in reading if one.rows[0].namespace == (reassignment.namespace or "")]
    rows = [row for one in places for row in one.rows if row.workload in names]
    return places[0]._replace(rows=rows) if rows else None


def is_over(row: WorkloadRow) -> bool:
    """Tells whether a scheduler has said that the pod or run has ended."""
    return row.basis == "scheduler" and row.state is not None and row.state.lower() not in _NOT_OVER


def time_covered(found: FoundWorkload, zone: ZoneInfo) -> Interval:
    """Returns the whole months in which the workload can have usage, so that other months pay nothing for it.

    An end that no scheduler has confirmed may still move, so it is left open.
    """
    start_ms, end_ms = found.lifetime()
    first, last = (times.month_interval(times.local_date(edge_ms, zone), zone) for edge_ms in (start_ms, end_ms))
    is_start_known = all(row.basis == "scheduler" for row in found.rows)
    return first[0] if is_start_known else BEGINNING_MS, last[1] if all(map(is_over, found.rows)) else FOREVER_MS


def _require_one_kind(snapshot: Snapshot, wanted: str, found: FoundWorkload) -> None:
    """Refuses a name that a pod and an owner share, or two kinds of owner, such as a Job and a Deployment."""
    if not (namespace := found.rows[0].namespace):
        return
    candidates = (one for reading in find_candidates(snapshot, wanted, found.cluster) for one in reading)
    kinds = {one.owner or f"Pod/{one.name}" for one in candidates if one.rows[0].namespace == namespace}
    if len(kinds) > 1:
        choices = some_of((f"{namespace}/{kind}" for kind in kinds), 10)
        raise InputError(f"Several workloads are called {wanted!r}. Give one of {choices}.")


def _require_one_life(found: FoundWorkload, zone: ZoneInfo) -> None:
    """Refuses a pod's name or a job's id that was used again. An owner's pods may share a name."""
    lives: dict[str, dict[str, WorkloadRow]] = {}
    for row in sorted(found.rows, key=lambda row: (row.basis, row.from_ms)):
        if row.start_ms and row.uid and (not row.namespace or row.workload == found.name):
            lives.setdefault(row.workload, {})[row.uid] = row
    for name, by_uid in lives.items():
        runs = sorted(by_uid.values(), key=lambda row: row.start_ms or 0)
        if any(earlier.state not in _STARTED_AGAIN for earlier, _ in pairwise(runs)):
            raise InputError(
                f"{len(runs):,} workloads are called {name!r}, which started at {_list_starts(runs, zone)}. "
                f"Give a period that holds those that are meant{', or the uid of one' if runs[0].namespace else ''}."
            )


def _list_starts(runs: Sequence[WorkloadRow], zone: ZoneInfo) -> str:
    return some_of((times.rfc3339(run.start_ms or 0, zone) for run in runs), 5)
