"""What the engine asks of a launcher. A launcher keeps nothing that a new process could not find again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from gpuledger.certification.plan import Ranks
from gpuledger.core.errors import SourceError
from gpuledger.core.programs import run_program

_CLIENT_SECONDS = 120


class LauncherError(SourceError):
    """The launcher could not do its part. This says nothing of the hardware."""


class StillRunning(LauncherError):
    """A job was asked to stop and has not, as on a node that has died. Asking again would not help."""


class Node(Struct, frozen=True, kw_only=True):
    name: str
    gpu_model: str | None = None
    gpus: int | None = None
    rack: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """The states that keep the scheduler from using the node, such as `cordoned`."""
    is_set_aside: bool = False
    """Whether the node's only problem is a drain that gpuledger itself made, so that it can be tested."""


class Launch(NamedTuple):
    """One attempt at one job."""

    token: str
    """A unique name that is valid for a Slurm job and for a Kubernetes object."""
    folder: Path
    nodes: Sequence[str]

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def known_as(self) -> Path:
        """The file in which a scheduler's launcher notes the name under which the ledger will know the job."""
        return self.folder / "known-as"


class Workload(NamedTuple):
    """What to run, and how many copies: one for each GPU, one for each node, or just one."""

    command: Sequence[str]
    ranks: Ranks
    gpus_per_node: int | None
    env: Mapping[str, str]
    image: str | None
    timeout_seconds: int


class Observation(NamedTuple):
    """What a launcher sees of a launch."""

    state: Literal["absent", "queued", "running", "exited", "lost"]
    """An `absent` launch was never started. A `lost` one ended in a way that is not the test's doing."""
    started_ms: int | None = None
    ended_ms: int | None = None
    exit_code: int | None = None
    cause: str = ""
    """Why the launch is lost, or why it is still queued."""


class Launcher(Protocol):
    """A way of starting tests on nodes. Each method may raise LauncherError."""

    def fleet(self) -> list[Node] | None:
        """Returns the scheduler's nodes as they are now, or None if there is no scheduler."""

    def leader(self, launch: Launch) -> str:
        """Returns the address at which the other nodes of a job reach its first node."""

    def preview_command(self, launch: Launch, workload: Workload) -> list[str]:
        """Returns the command that a dry run shows."""

    def start(self, launch: Launch, workload: Workload) -> None: ...

    def observe(self, launches: Sequence[Launch]) -> list[Observation]:
        """Returns the state of each launch, and brings its log up to date."""

    def stop(self, launches: Sequence[Launch]) -> None:
        """Stops the launches, and returns once nothing of them runs. It also cleans up after those that have ended."""


def run_client(command: Sequence[str], stdin: bytes = b"") -> bytes:
    """Runs a scheduler's client, such as `squeue`, and returns its output. Any failure raises LauncherError."""
    return run_program(command, _CLIENT_SECONDS, stdin, LauncherError)


def written_ms(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns // 1_000_000
    except FileNotFoundError:
        return None


def number_in(path: Path) -> int | None:
    """Returns the number in a file, or None until the file has been written whole."""
    try:
        text = path.read_text()
    except FileNotFoundError:
        return None
    return int(text) if text.endswith("\n") and text.strip().isdecimal() else None


def mpirun(hosts: Sequence[str], workload: Workload, options: Sequence[str]) -> list[str]:
    """Returns the command that starts a workload with Open MPI."""
    each = (workload.gpus_per_node or 1) if workload.ranks == "gpu" else 1
    placement = ["-np", str(each * len(hosts)), "-H", ",".join(f"{host}:{each}" for host in hosts)]
    exported = [word for name in workload.env for word in ("-x", name)]
    return ["mpirun", *placement, "--bind-to", "none", *exported, *options, *workload.command]
