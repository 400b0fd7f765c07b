"""Lets a test run on Slurm nodes that gpuledger has drained, and on no other drained node.

Slurm starts nothing on a drained node. So the nodes are reserved for the launch, and only then resumed. Afterwards
they are drained again, and only then released. A kill at any point leaves them closed to tenants.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import json

from gpuledger.certification.launchers.protocol import Launch, LauncherError
from gpuledger.core.errors import SourceError
from gpuledger.model.health import HOOK_REASON_PREFIX
from gpuledger.sources.slurm import drains

_ANSWER_SECONDS, _POLL_SECONDS = 60, 0.5


def open_for_test(launch: Launch) -> str | None:
    """Returns the reservation in which a launch must run, or None if no node of it is drained. It can be repeated."""
    with _as_launcher_error():
        nodes = drains.read_nodes(launch.nodes)
        drained = {name: node.reason for name, node in nodes.items() if drains.is_own_reason(node.reason)}
        if not (reasons := drained | _read_reasons(launch)):
            return None
        (unfinished := launch.folder / "drained.part").write_bytes(json.encode(reasons))
        unfinished.replace(_reasons_file(launch))
        if _reservation_of(launch) not in drains.read_reservations():
            drains.reserve(_reservation_of(launch), launch.nodes, str(os.getuid()))
        for name in drained:
            drains.resume(name)
        _await_answer(list(reasons))
    return _reservation_of(launch)


def drain_again(launch: Launch) -> None:
    """Gives the nodes back their reasons, unless somebody has deleted the reservation or drained a node meanwhile."""
    with _as_launcher_error():
        if (reasons := _read_reasons(launch)) and _reservation_of(launch) in drains.read_reservations():
            for name, node in drains.read_nodes(list(reasons)).items():
                if not node.reason or node.reason.startswith(HOOK_REASON_PREFIX):
                    drains.drain(name, reasons[name])


def end_reservation(launch: Launch) -> None:
    """Deletes a launch's reservation, which Slurm allows once its job has ended."""
    with _as_launcher_error():
        if _reasons_file(launch).exists() and _reservation_of(launch) in drains.read_reservations():
            drains.delete_reservation(_reservation_of(launch))


def _await_answer(names: list[str]) -> None:
    """Waits a while for resumed nodes, which Slurm shows as not responding until it has next heard from them."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while any(node.state.endswith("*") for node in drains.read_nodes(names).values()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _reservation_of(launch: Launch) -> str:
    return drains.RESERVATION_PREFIX + launch.token


def _reasons_file(launch: Launch) -> Path:
    return launch.folder / "drained.json"


def _read_reasons(launch: Launch) -> dict[str, str]:
    path = _reasons_file(launch)
    return json.decode(path.read_bytes(), type=dict[str, str]) if path.exists() else {}


@contextmanager
def _as_launcher_error() -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise LauncherError(str(error)) from None
