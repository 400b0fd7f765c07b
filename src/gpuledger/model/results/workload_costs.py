"""Who spent a month's money. These shapes are stored with a closed month: fields may only be added, with defaults."""

from collections.abc import Iterable
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.model.results.base import Result


class WorkloadCost(Struct, frozen=True, kw_only=True):
    """What one workload cost one team on one GPU model. A team's rows add up to its lines for held GPUs."""

    team: str
    department_path: str | None
    cost_centre: str | None
    """This is None where the cost is split between cost centres."""
    cluster: str
    namespace: str | None
    workload: str
    job_name: str | None
    owner: str | None
    user: str | None
    account: str | None
    gpu_model: str | None
    held_gpu_hours: float
    busy_gpu_hours: float | None
    billed_gpu_hours: float
    cost: Decimal | None
    note: str | None = None
    """Why the workload was reassigned or refunded, if it was."""
    billed_service_units: float | None = None
    """The service units that the cost is for, or None if the workload was priced by the GPU-hour."""

    @property
    def job(self) -> str:
        return name_of_job(self.namespace, self.workload, self.job_name, self.owner)


class WorkloadCosts(Result, frozen=True, kw_only=True):
    """All the workloads of a month's statement, each team's costliest first."""

    month: str
    currency: str
    as_billed: bool
    """False for a month that was closed before workloads were stored. Its rows come from today's data."""
    rows: list[WorkloadCost]


class Spender(Struct, frozen=True, kw_only=True):
    """A user, or all the workloads of one name, with their part of a team's cost for held GPUs."""

    name: str | None
    """None stands for all the rest: those that are too small to be listed, and workloads that name no user."""
    users: list[str] = []
    """For a job, the users who spent most on it."""
    workloads: int
    held_gpu_hours: float
    cost: Decimal | None


def split_workloads(workloads: WorkloadCosts, teams: Iterable[str]) -> dict[str, WorkloadCosts]:
    """Returns the workloads of each of these teams by themselves."""
    rows: dict[str, list[WorkloadCost]] = {team: [] for team in teams}
    for row in workloads.rows:
        if row.team in rows:
            rows[row.team].append(row)
    return {team: replace(workloads, rows=own) for team, own in rows.items()}


def name_of_job(namespace: str | None, workload: str, job_name: str | None, owner: str | None) -> str:
    """Returns the name that people know a workload by, which many runs or pods may share."""
    return "/".join(filter(None, (namespace, job_name or owner or workload)))
