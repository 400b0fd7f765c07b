"""Puts the agent together from its options, and runs it until it is told to stop."""

import gc
import logging
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING

from gpuledger.agent.health.checker import GRACE_SECONDS, Checker
from gpuledger.agent.health.monitor import Monitor
from gpuledger.agent.health.settings import HealthSettings, Places
from gpuledger.agent.holders import Holders
from gpuledger.agent.loop import Clock, Loop, NodeIdentity, Schedule
from gpuledger.agent.nvml import count_cards
from gpuledger.agent.observations import NodeOccupancy
from gpuledger.agent.procfs import Proc
from gpuledger.agent.sampler import Sampler
from gpuledger.agent.sinks import choose_sinks, open_sinks
from gpuledger.agent.slurm import Jobs
from gpuledger.agent.windows import NodeSample
from gpuledger.core.errors import InputError, SourceError, needing_extra

if TYPE_CHECKING:
    from gpuledger.agent.kubelet import Pods

_log = logging.getLogger(__name__)
_KUBELET_SOCKET = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
_FLUSH_SECONDS = 10
_VERDICT_SECONDS = 1
# A sample's time-out is the time between samples, within these bounds.
_SHORTEST_TIMEOUT_SECONDS, _LONGEST_TIMEOUT_SECONDS = 2, 5
# This is the ledger's default for telemetry.max_gap.
_MAX_GAP_SECONDS = 300


@dataclass(frozen=True)
class HolderSources:
    """The options that say where the agent finds jobs and pods."""

    proc: Path
    job_mapping: Path
    squeue: bool | None
    """Whether to ask squeue. With None, the agent asks it if it is installed."""
    kubelet_socket: str
    """The socket's path, `auto` or `none`."""
    pod_logs: Path


def start_logging(level: str, folder: Path | None, to_stdout: bool) -> None:
    handler: logging.Handler = logging.StreamHandler(sys.stdout if to_stdout else sys.stderr)
    if folder and not to_stdout:
        path = folder / "nvml_monitor_logs" / f"{socket.gethostname()}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(path, maxBytes=2**20, backupCount=2)
    logging.basicConfig(level=level, handlers=[handler], format="%(asctime)s %(levelname)s %(message)s")


def run(
    sink_names: Sequence[str],
    sink_options: Sequence[str],
    schedule: Schedule,
    node: NodeIdentity,
    sources: HolderSources | None,
    health: tuple[HealthSettings, Places] | None,
) -> None:
    """Runs the agent. Without `sources` it takes no readings, and without `health` it gives no verdicts."""
    # The command line makes garbage collection rare, which suits an ingest and not a process that runs for months.
    gc.set_threshold(2000, 10, 10)
    wait = _wait_for_signals()
    chosen = choose_sinks(sink_names, sink_options)
    sample_node = _sampler(sources, schedule).sample_node if sources else _sample_nothing
    sinks = open_sinks(chosen)
    if schedule.window_seconds > _MAX_GAP_SECONDS:
        _log.warning("Windows are over 5 minutes long, so set telemetry.max_gap in the ledger to twice their length.")
    Loop(sample_node, sinks, node, Clock(wait), _monitor(*health, schedule).check if health else list).run(schedule)
    deadline = time.monotonic() + _FLUSH_SECONDS
    failures = [failure for sink in sinks if (failure := sink.finish(deadline))]
    if failures and schedule.once:
        raise SourceError(" ".join(failures))
    for failure in failures:
        _log.error("%s", failure)


def _sampler(sources: HolderSources, schedule: Schedule) -> Sampler:
    cards = count_cards()
    proc = Proc(sources.proc)
    ask_squeue = bool(shutil.which("squeue")) if sources.squeue is None else sources.squeue
    holders = Holders(proc, Jobs(proc, sources.job_mapping, ask_squeue), _pods(sources))
    _log.info(
        "Sampling %d GPUs every %g s, in windows of %g s.", cards, schedule.collect_seconds, schedule.window_seconds
    )
    timeout_seconds = min(max(schedule.collect_seconds, _SHORTEST_TIMEOUT_SECONDS), _LONGEST_TIMEOUT_SECONDS)
    return Sampler(cards, holders, proc, timeout_seconds)


def _sample_nothing(at_ms: int, _: bool) -> NodeSample:
    return NodeSample(at_ms, [], NodeOccupancy())


def _monitor(settings: HealthSettings, places: Places, schedule: Schedule) -> Monitor:
    # A slow round must not hold up the samples, unless there is no later window to carry its verdict.
    wait_seconds = settings.timeout_seconds + 2 * GRACE_SECONDS if schedule.once else _VERDICT_SECONDS
    return Monitor(Checker(settings, places, watch_xids=True), wait_seconds)


def _pods(sources: HolderSources) -> "Pods | None":
    wanted = sources.kubelet_socket
    if wanted == "none" or (wanted == "auto" and not os.access(_KUBELET_SOCKET, os.F_OK)):
        return None
    if not wanted:
        raise InputError("--kubelet-socket is empty. Give a path, auto or none.")
    with needing_extra("agent", "Naming pods (which --kubelet-socket none turns off)"):
        from gpuledger.agent.kubelet import Pods
    return Pods(_KUBELET_SOCKET if wanted == "auto" else Path(wanted).absolute(), sources.pod_logs)


def _wait_for_signals() -> Callable[[float], bool]:
    """Returns a function that sleeps, and returns True early on SIGTERM or SIGINT.

    It listens on a pipe, since a signal may arrive on any thread, and a handler must take no lock.
    """
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return lambda seconds: bool(select.select([readable], [], [], seconds)[0])
