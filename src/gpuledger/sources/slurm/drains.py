"""Reads and changes why Slurm's nodes are drained, and the reservations in which gpuledger tests a drained node."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuledger.core import hostlist
from gpuledger.model.health import HOOK_REASON_PREFIX
from gpuledger.sources.slurm.commands import lines_of

CASE_REASON_PREFIX = "gpuledger case "
RESERVATION_PREFIX = "gpuledger-"
_RESERVATION = re.compile(r"ReservationName=(\S+) .*?\bNodes=(\S+)")


class NodeState(NamedTuple):
    state: str
    """The state as sinfo prints it, such as `idle`, `draining` or `down*`."""
    reason: str
    """Why the node is out of service. Slurm demands a reason for that, so a node that has none is in service."""


def is_own_reason(reason: str) -> bool:
    """Returns whether a policy or a health hook of gpuledger gave this reason."""
    return reason.startswith((CASE_REASON_PREFIX, HOOK_REASON_PREFIX))


def read_nodes(names: Sequence[str] = ()) -> dict[str, NodeState]:
    """Returns the state of these nodes, or with no names that of all."""
    chosen = [f"--nodes={','.join(names)}"] if names else []
    lines = lines_of("sinfo", "--all", "--local", "--noheader", "--Node", "--format=%N|%T|%E", *chosen)
    rows = (line.split("|", 2) for line in lines if line.count("|") >= 2)
    return {name: NodeState(state, "" if reason == "none" else reason) for name, state, reason in rows}


def drain(node: str, reason: str) -> None:
    lines_of("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")


def resume(node: str) -> None:
    lines_of("scontrol", "update", f"NodeName={node}", "State=RESUME")


def read_comment(node: str) -> str:
    lines = lines_of("sinfo", "--all", "--local", "--noheader", "--Node", f"--nodes={node}", "--Format=Comment:")
    comment = lines[0].strip() if lines else ""
    return "" if comment == "(null)" else comment


def set_comment(node: str, comment: str) -> None:
    lines_of("scontrol", "update", f"NodeName={node}", f"Comment={comment}")


def read_reservations() -> dict[str, Sequence[str]]:
    """Returns the nodes of each reservation that gpuledger has made, by its name."""
    found = filter(None, map(_RESERVATION.match, lines_of("scontrol", "--oneliner", "show", "reservation")))
    return {one[1]: hostlist.expand(one[2]) for one in found if one[1].startswith(RESERVATION_PREFIX)}


def reserve(name: str, nodes: Sequence[str], user: str) -> None:
    """Keeps all other new jobs off the nodes until the reservation is deleted.

    A maintenance reservation also keeps out the jobs of other reservations that have the same nodes.
    """
    lines_of(
        *("scontrol", "create", "reservation", f"ReservationName={name}", f"Nodes={','.join(nodes)}", f"Users={user}"),
        *("StartTime=now", "Duration=UNLIMITED", "Flags=MAINT,IGNORE_JOBS"),
    )


def delete_reservation(name: str) -> None:
    lines_of("scontrol", "delete", f"ReservationName={name}")
