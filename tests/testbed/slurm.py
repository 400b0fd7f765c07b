"""Starts real Slurm with slurmdbd: three nodes, each with four stand-in GPUs.

Slurm listens on every interface, so it runs in a network namespace that has only loopback. It has a process
namespace too: when the first process there ends, the kernel ends every daemon and job, even if the tests are killed.
"""

import os
import shlex
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import pytest

from tests.testbed.servers import require

NODES = ("n1", "n2", "n3")
_CLIENTS = ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "sreport")
_PROGRAMS = (*_CLIENTS, "slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd", "ip", "nsenter", "unshare")
_UNSHARE = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
_WAIT_SECONDS = 90

_SLURMDBD_CONF = """\
AuthInfo=socket={folder}/munge.sock
DbdHost=localhost
DbdPort=19319
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageUser=root
StorageHost=127.0.0.1
StoragePort=19306
"""
_SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=localhost
SlurmctldPort=19317
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
MailProg=/bin/true
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
GresTypes=gpu,shard
Prolog={folder}/prolog
Epilog={folder}/epilog
PrologFlags=Alloc
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePort=19319
AccountingStoragePass={folder}/munge.sock
AccountingStorageTRES=gres/gpu,gres/gpu:h100,gres/shard
AccountingStoreFlags=job_comment
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[19321-19322] CPUs=16 Gres=gpu:h100:4
NodeName=n3 NodeHostname=localhost NodeAddr=127.0.0.1 Port=19323 CPUs=16 Gres=gpu:h100:4,shard:16
PartitionName=gpu Nodes=ALL Default=YES TRESBillingWeights=CPU=1,GRES/gpu=10,GRES/shard=3
PartitionName=debug Nodes=n1
"""


@dataclass(frozen=True)
class Cluster:
    folder: Path

    @property
    def proc(self) -> Path:
        """/proc as the cluster's own processes see it."""
        return self.folder / "proc"

    @property
    def environment(self) -> dict[str, str]:
        """With these variables, Slurm's commands reach this cluster from outside its namespace."""
        return {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "SLURM_CONF": f"{self.folder}/slurm.conf"}

    def run(self, command: str, check: bool = True) -> str:
        done = subprocess.run(
            shlex.split(command),
            env={**self.environment, "TZ": "UTC"},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_WAIT_SECONDS,
        )
        if check and done.returncode:
            raise RuntimeError(f"{command} failed: {done.stderr}{done.stdout}")
        return done.stdout.strip()

    def submit(self, options: str, script: str) -> str:
        return self.run(f"sbatch --parsable --output=/dev/null {options} --wrap {shlex.quote(script)}")

    def mapping(self, node: str) -> dict[str, list[str]]:
        """The jobs that dcgm-exporter would see on each of a node's GPUs."""
        paths = (self.folder / "mapping" / node).glob("[0-9]*")
        return {path.name: jobs for path in paths if (jobs := path.read_text().split())}

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                logs = (f"{log.name}:\n{log.read_text(errors='replace')[-800:]}" for log in self.folder.glob("*.log"))
                raise RuntimeError("\n".join([f"Gave up waiting for {what}.", *logs]))
            time.sleep(0.2)


@contextmanager
def slurm(more_settings: str = "") -> Iterator[Cluster]:
    _require_namespaces()
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as stack:
        cluster = Cluster(Path(name))
        daemons: list[subprocess.Popen] = []
        stack.callback(lambda: [daemon.wait() for daemon in daemons])
        script = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && read -r _"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        first = stack.enter_context(subprocess.Popen([*_UNSHARE, "bash", "-c", script], **pipes))
        if first.stdout.readline() != b"ready\n":
            raise RuntimeError("The namespace's loopback interface did not come up.")
        spaces = f"/proc/{first.pid}/ns"
        _configure(cluster.folder, f"{spaces}/net", more_settings)
        cluster.proc.symlink_to(f"/proc/{first.pid}/root/proc")
        enter = ["nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]

        def start(log_name: str, command: str) -> None:
            with (cluster.folder / f"{log_name}.log").open("wb") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                daemons.append(subprocess.Popen([*enter, *command.split()], env=cluster.environment, **streams))

        _start_daemons(cluster, start)
        yield cluster


def _require_namespaces() -> None:
    for program in _PROGRAMS:
        require(program)
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        reason = "real Slurm needs root, and the right to make namespaces"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)


def _configure(folder: Path, network: str, more_settings: str) -> None:
    folder.chmod(0o755)
    for name in ("bin", "state", "mapping", *(f"spool-{node}" for node in NODES)):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder) + more_settings)
    (folder / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(folder=folder))
    (folder / "slurmdbd.conf").chmod(0o600)
    for index in range(4):
        os.mknod(folder / f"nvidia{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    gpus = f"NodeName=n[1-3] Name=gpu Type=h100 File={folder}/nvidia[0-3]\n"
    (folder / "gres.conf").write_text(gpus + "NodeName=n3 Name=shard Count=16\n")
    for name in _CLIENTS:
        _script(folder / "bin" / name, f'exec nsenter --net={network} {shutil.which(name)} "$@"')
    # The nodes share one file system, so each gets a folder of its own.
    for name in ("prolog", "epilog"):
        hook = files("gpuledger.sources.slurm") / "hooks" / f"{name}.sh"
        _script(folder / name, f"DCGM_HPC_JOB_MAPPING_DIR={folder}/mapping/$SLURMD_NODENAME exec /bin/sh {hook}")


def _script(path: Path, line: str) -> None:
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def _start_daemons(cluster: Cluster, start: Callable[[str, str], None]) -> None:
    folder = cluster.folder
    cluster.run(f"mungekey --create --keyfile {folder}/key")
    munge_files = f"--key-file {folder}/key --pid-file {folder}/munge.pid --seed-file {folder}/seed"
    start("munge", f"munged --foreground --force --socket {folder}/munge.sock {munge_files}")
    database = f"--no-defaults --user=root --datadir={folder}/db --innodb-log-file-size=8M"
    cluster.run(f"mariadb-install-db {database} --auth-root-authentication-method=normal --skip-test-db")
    start("mariadb", f"mariadbd {database} --socket={folder}/db.sock --bind-address=127.0.0.1 --port=19306")
    ping = f"mariadb-admin --no-defaults --socket={folder}/db.sock ping"
    cluster.wait("MariaDB", lambda: "alive" in cluster.run(ping, check=False))
    start("slurmdbd", "slurmdbd -D")
    cluster.wait("slurmdbd", lambda: "cpu" in cluster.run("sacctmgr --noheader show tres", check=False))
    start("slurmctld", "slurmctld -D")
    for node in NODES:
        start(node, f"slurmd -D -N {node}")
    idle = "sinfo --noheader --partition=gpu --format=%D,%t"
    cluster.wait("the nodes", lambda: cluster.run(idle, check=False) == "3,idle")
