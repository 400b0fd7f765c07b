"""The simulated fleets that the benchmarks read."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from gpuledger.simulator import Fleet, FleetSpec, simulate
from tests.simulator.truth import Truth, truth_of

# 512 GPUs, the size that the targets are set for.
FULL_NODES = 64
UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_NOISY_METRICS = (UTILIZATION, "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_PROF_SM_OCCUPANCY")
# A month of 30 days.
_START = datetime(2025, 4, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Dataset:
    name: str
    spec: FleetSpec
    metrics: tuple[str, ...] | None = None
    """None is all that the fleet has."""
    copies: int = field(default=1, repr=False)
    """The server has the fleet so many times, under other names. `truth` is that of one."""

    @cached_property
    def fleet(self) -> Fleet:
        return simulate(self.spec)

    @cached_property
    def truth(self) -> Truth:
        return truth_of(self.fleet)

    def period(self, hours: int | None = None) -> tuple[str, str]:
        """All of the data, or its first hours, as --from and --to take it."""
        end = self.spec.start + timedelta(hours=hours or self.spec.hours)
        return f"{self.spec.start:%FT%TZ}", f"{end:%FT%TZ}"

    def __str__(self) -> str:
        gpus = self.copies * sum(len(node.cards) for node in self.fleet.world.nodes)
        return f"{gpus:,} GPUs x {self.spec.hours} h at {self.spec.scrape_seconds} s"


def thousands_of_gpus(thousands: int, hours: int) -> Dataset:
    """Without incidents, since an upgrade of every exporter within the hour would double the series."""
    spec = FleetSpec(_START, hours=hours, nodes=125, scrape_seconds=30, replicas=1, incidents=False)
    return Dataset(f"scale-{hours}h-{thousands}x", spec, copies=thousands)


def datasets(nodes: int) -> dict[str, Dataset]:
    day = FleetSpec(_START, hours=24, nodes=nodes, scrape_seconds=30, replicas=1)
    every = (
        Dataset("ingest", day),
        # These values change at every scrape, so they compress least.
        Dataset("noisy", replace(day, kube_state=False, incidents=False), _NOISY_METRICS),
        Dataset("cpu-pods", replace(day, cpu_pods_per_gpu_pod=10)),
        # Without the exporter's upgrade, one metric name covers the month.
        Dataset("report", replace(day, hours=720, kube_state=False, incidents=False), (UTILIZATION,)),
    )
    return {dataset.name: dataset for dataset in every}
