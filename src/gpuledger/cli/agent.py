"""The node agent's command. It takes the flags of `gcm nvml_monitor`, and the defaults in GCM's own file."""

import math
import socket
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from gpuledger.agent.sinks import describe_sinks
from gpuledger.cli import options
from gpuledger.cli.health import HealthConfig, KernelLog, StateDir, Sysfs
from gpuledger.core.errors import InputError
from gpuledger.model.health import KERNEL_LOG, STATE_DIR, SYSFS

_GCM_CONFIG = Path("/etc/fb-gcm/config.toml")


class Level(StrEnum):
    DEBUG = "DEBUG"
    INFO = "INFO"
    WARNING = "WARNING"
    ERROR = "ERROR"
    CRITICAL = "CRITICAL"


def _read_defaults(context: Context, path: Path | None) -> None:
    """Sets the command's defaults from GCM's settings file, if there is one."""
    if path is None and not _GCM_CONFIG.is_file():
        return
    from gpuledger.agent.gcm.config_file import read_defaults

    context.default_map = read_defaults(path or _GCM_CONFIG, [str(option.name) for option in context.command.params])


def agent(
    sink: Annotated[
        list[str] | None, Option(metavar="NAME", help="Where to write. Repeatable. [default: stdout]")
    ] = None,
    sink_opts: Annotated[
        list[str] | None, Option("--sink-opt", "-o", metavar="KEY=VALUE", help="A sink's option. Repeatable.")
    ] = None,
    cluster: Annotated[options.Text, Option(metavar="NAME", help="The cluster's name in the ledger.")] = None,
    node_name: Annotated[
        options.Text,
        Option(metavar="NAME", envvar="NODE_NAME", help="As the scheduler knows it. [default: the host's]"),
    ] = None,
    collect_interval: Annotated[float, Option(metavar="SECONDS", min=0.2, max=300, help="Between samples.")] = 10,
    push_interval: Annotated[float, Option(metavar="SECONDS", min=0.2, max=86400, help="A window's length.")] = 60,
    interval: Annotated[
        float, Option(metavar="SECONDS", min=0, max=86400, help="Lengthens windows to this, so that they leave no gap.")
    ] = 0,
    once: Annotated[bool, Option("--once", help="Write one window of --push-interval, and exit.")] = False,
    heterogeneous_cluster_v1: Annotated[
        bool, Option("--heterogeneous-cluster-v1", help="Add derived_cluster, as CLUSTER.PARTITION.")
    ] = False,
    job_mapping_dir: Annotated[Path, Option(metavar="DIR", help="Where the Slurm hooks note jobs.")] = Path(
        "/run/dcgm-exporter/job-mapping"
    ),
    squeue: Annotated[
        bool | None,
        Option(
            "--squeue/--no-squeue",
            help="Ask squeue, if it is installed, for each new job's account.",
        ),
    ] = None,
    kubelet_socket: Annotated[str, Option(metavar="PATH", help="The pod-resources socket, auto or none.")] = "auto",
    pod_logs_dir: Annotated[Path, Option(metavar="DIR", help="Its folders' names give pods' uids.")] = Path(
        "/var/log/pods"
    ),
    proc_dir: Annotated[Path, Option(metavar="DIR", help="The host's processes.")] = Path("/proc"),
    health: Annotated[bool, Option("--health/--no-health", help="Check the node's health in each window.")] = True,
    health_only: Annotated[bool, Option("--health-only", help="Write the verdicts, and no readings.")] = False,
    health_config: HealthConfig = None,
    kernel_log: KernelLog = None,
    sysfs: Sysfs = None,
    state_dir: StateDir = None,
    log_level: Annotated[
        Level, Option(case_sensitive=False, metavar="LEVEL", help="From DEBUG to CRITICAL.")
    ] = Level.INFO,
    log_folder: Annotated[options.File, Option(metavar="DIR", help="Log there, and not to stderr.")] = None,
    stdout: Annotated[bool, Option("--stdout", help="Log to stdout.")] = False,
    config: Annotated[
        options.File,
        Option(
            metavar="FILE", is_eager=True, callback=_read_defaults, help=f"GCM's settings. [default: {_GCM_CONFIG}]"
        ),
    ] = None,
    ledger: options.UnusedPath = None,
) -> None:
    """Sample this node's GPUs, name the job or pod on each, and check their health."""
    from gpuledger.agent import start
    from gpuledger.agent.health.settings import Places, read_settings
    from gpuledger.agent.loop import NodeIdentity, Schedule

    if math.isnan(collect_interval + push_interval + interval):
        raise InputError("An interval is not a number. Give seconds.")
    if health_only and not health:
        raise InputError("--health-only and --no-health leave nothing to do. Drop one of them.")
    places = Places(Path(kernel_log or KERNEL_LOG), Path(sysfs or SYSFS), proc_dir, Path(state_dir or STATE_DIR))
    start.start_logging(log_level.value, log_folder, stdout)
    start.run(
        sink or (),
        sink_opts or (),
        Schedule(collect_interval, push_interval if once else max(push_interval, interval), once),
        NodeIdentity(node_name or socket.gethostname(), cluster, heterogeneous_cluster_v1),
        None if health_only else start.HolderSources(proc_dir, job_mapping_dir, squeue, kubelet_socket, pod_logs_dir),
        (read_settings(health_config), places) if health else None,
    )


agent.__doc__ = f"{agent.__doc__}\n\n\b\n{describe_sinks()}"
