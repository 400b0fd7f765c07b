"""A plan says which nodes to test, how to launch on them, and with which tests. The manual describes each key."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gpuledger.model.fault_areas import Area
from gpuledger.model.results.measurements import LogKind

Text = Annotated[str, Meta(min_length=1)]
Slug = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}\Z",
        description="up to 63 letters, digits and . _ -",
    ),
]
VariableName = Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*\Z", description="a name of letters, digits and _")]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Command = Annotated[list[str], Meta(min_length=1)]
Scale = Literal["full", "rack", "node", "diagnose"]
Ranks = Literal["gpu", "node", "once"]


class Target(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The nodes that a plan tests, and the racks that they are in."""

    nodes: str | list[str] | None = None
    """A host list, or a list of names that are taken as they are."""
    labels: dict[str, str] = field(default_factory=dict)
    gpu_model: Text | None = None
    gpus_per_node: Count | None = None
    max_nodes: Count | None = None
    cordoned: bool = False
    topology_key: Text | None = None
    racks: dict[str, str | list[str]] = field(default_factory=dict)


class Launching(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The plan's `[launcher]` table, which says how tests are started."""

    kind: Literal["local", "ssh", "slurm", "kubernetes"] = "local"
    poll_seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 10.0
    options: list[str] = field(default_factory=list)
    """Further arguments for ssh, sbatch or kubectl."""
    mpi_options: list[str] = field(default_factory=list)
    """Further arguments for mpirun or srun."""
    namespace: Slug | None = None
    gpu_resource: Text = "nvidia.com/gpu"
    pod: dict[str, Any] = field(default_factory=dict)
    container: dict[str, Any] = field(default_factory=dict)


class Health(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How the nodes' health is checked while tests run on them."""

    command: Command | None = None
    conditions: list[str] = field(default_factory=list)
    interval_seconds: Annotated[float, Meta(ge=0.01, le=86400)] = 60.0


class Category(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One test of a plan: its entry in a catalog, with the plan's defaults and its own keys laid over that."""

    use: Slug
    name: Slug
    command: Command
    ranks: Ranks = "once"
    values: dict[str, str | int | Annotated[float, Meta(ge=-1e300, le=1e300)]] = field(default_factory=dict)
    env: dict[VariableName, str] = field(default_factory=dict)
    image: Text | None = None
    log: LogKind | None = None
    nccl_test: Text | None = None
    covers: list[Area] = field(default_factory=list)
    profile: str | dict[str, Any] | None = None
    thresholds: dict[str, Any] = field(default_factory=dict)
    scale: Scale = "full"
    nodes_per_job: Count | None = None
    max_concurrent: Count | None = None
    iterations: Annotated[int, Meta(ge=1, le=1000)] = 1
    timeout: str = "1h"
    stall_multiplier: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    stall_grace: str = "2m"
    startup_timeout: str = "20m"
    max_restarts: Annotated[int, Meta(ge=0, le=1000)] = 0


class Plan(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Slug
    cluster: Text = "default"
    deadline: str = "24h"
    target: Target = Target()
    launcher: Launching = Launching()
    health: Health = Health()
    categories: list[Category] = field(default_factory=list)

    @property
    def namespace(self) -> str:
        return self.launcher.namespace or self.cluster
