"""The options of a simulated Slurm cluster, its nodes and partitions, and the kinds of job that its users submit."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from gpuledger.simulator.hardware import A100, H100, GpuModel
from gpuledger.simulator.spec import FleetSpec


@dataclass(frozen=True)
class SlurmSpec:
    """The options of a simulated Slurm cluster. Equal specs give equal records and equal samples."""

    start: datetime
    hours: int
    seed: int = 1
    nodes: int = 4
    scrape_seconds: int = 60
    cluster: str = "hpc"
    telemetry: bool = True
    job_length: int = 1
    clock: FleetSpec = field(init=False, repr=False, compare=False)
    """A fleet spec with the same period and scrape interval and one Prometheus, which converts seconds to ticks."""

    def __post_init__(self) -> None:
        clock = FleetSpec(self.start, self.hours, self.seed, self.nodes, self.scrape_seconds, 1, self.cluster)
        object.__setattr__(self, "clock", clock)


class Node(NamedTuple):
    name: str
    partition: str
    model: GpuModel

    @property
    def maps_jobs(self) -> bool:
        """Whether a prolog tells this node's exporter which job holds each card."""
        return self.partition != "exclusive"


class WorkloadPattern(NamedTuple):
    """One kind of job. `weight` is its relative share of the submissions to its partition."""

    account: str
    users: tuple[str, ...]
    name: str
    partition: str
    qos: str
    weight: int
    gpus_per_node: tuple[int, ...]
    minutes: int
    activity_ratio: float
    nodes: int = 1
    tasks: int = 1
    used_ratio: float = 1.0
    """The fraction of the job's cards that its program uses at all."""


# These partitions have a GPU type among the tracked TRES. Slurm records the others as plain gres/gpu.
TRACKED_TYPES = {"h100": "h100", "exclusive": "h100"}
QOS_PRIORITY = {"high": 2, "normal": 1, "low": 0}
PATTERNS = (
    WorkloadPattern("climate", ("imani", "jonas"), "forecast", "h100", "normal", 1, (8,), 150, 0.9, nodes=2),
    WorkloadPattern("climate", ("imani", "keiko"), "downscale", "h100", "high", 5, (2, 4), 80, 0.75),
    WorkloadPattern("genomics", ("lars", "mei"), "basecall", "h100", "low", 2, (1,), 50, 0.55, tasks=6),
    WorkloadPattern("physics", ("noor", "oleg"), "lattice", "h100", "normal", 4, (2, 4), 120, 0.85, used_ratio=0.5),
    WorkloadPattern("chemistry", ("priya", "quinn"), "md", "a100", "normal", 5, (1, 2), 140, 0.7),
    WorkloadPattern("genomics", ("mei", "rosa"), "fold", "a100", "low", 1, (1,), 40, 0.6, tasks=5),
    WorkloadPattern("teaching", ("sam", "tariq", "uma"), "interactive", "a100", "high", 4, (1,), 100, 0.12),
    WorkloadPattern("physics", ("oleg",), "plasma", "exclusive", "normal", 2, (8,), 170, 0.8),
    WorkloadPattern("chemistry", ("quinn",), "dft", "exclusive", "normal", 1, (8,), 100, 0.45, used_ratio=0.75),
    WorkloadPattern("genomics", ("lars",), "align", "cpu", "normal", 2, (0,), 60, 0.0),
    WorkloadPattern("climate", ("jonas",), "regrid", "cpu", "low", 1, (0,), 30, 0.0),
)


def build_nodes(spec: SlurmSpec) -> tuple[Node, ...]:
    """Returns the nodes. Four nodes already have every partition, and room for a job that needs two."""
    partitions = ("exclusive" if index == 2 else "a100" if index % 4 == 1 else "h100" for index in range(spec.nodes))
    return tuple(
        Node(f"gpu{index + 1:03d}", partition, A100 if partition == "a100" else H100)
        for index, partition in enumerate(partitions)
    )
