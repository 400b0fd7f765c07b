"""The state, the rate and the error counters of each InfiniBand or RoCE port, from sysfs.

Adapters often have ports that were never cabled, and counters that rose long ago. So a port must be up only if the
settings name it or it has carried traffic, and a counter matters only when it rises.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.agent.health.history import CounterHistory
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.core.findings import counted
from gpuledger.core.times import HOUR_MS
from gpuledger.model.health import Action, Status

# The standard gives this counter 8 bits, and it stays at its highest value.
_LINK_DOWNED_CEILING = 255
# The history notes under this name that a port has carried traffic, which a reset of its counters would hide.
_USED = " used"


class _Limit(NamedTuple):
    cause: str
    rise: int
    hours: int
    status: Status = Status.WARNING


# A port is at fault when one of its counters rises by so much within so many hours.
_LIMITS = {
    "link_downed": _Limit("flapping", 3, 12, Status.CRITICAL),
    "link_error_recovery": _Limit("link_recoveries", 5, 1),
    "symbol_error": _Limit("symbol_errors", 120, 1),
    "port_rcv_errors": _Limit("receive_errors", 1000, 1),
    "excessive_buffer_overrun_errors": _Limit("buffer_overruns", 1, 1),
    "local_link_integrity_errors": _Limit("integrity_errors", 1, 1),
}


class Port(NamedTuple):
    name: str
    """The adapter and the port's number, as in `mlx5_0/1`."""
    board: str
    link_layer: str
    state: str
    physical_state: str
    rate_gbps: float | None
    counters: dict[str, int]
    is_virtual: bool
    """Whether it is a virtual function of an adapter in this host. Those come and go with the pods that use them."""

    @property
    def is_active(self) -> bool:
        return "ACTIVE" in self.state


def check(node: Node) -> Outcome:
    ports, unread = read_ports(node.places.sysfs)
    if wanted := node.settings.infiniband_ports:
        ports = [port for port in ports if port.name in wanted or port.name.partition("/")[0] in wanted]
        found = {name for port in ports for name in (port.name, port.name.partition("/")[0])}
        missing, status = [name for name in wanted if name not in found], _status_of_outage(node)
        evidence = "It is in infiniband_ports, and not in sysfs."
    else:
        ports = [port for port in ports if not port.is_virtual]
        used = {name.removesuffix(_USED) for name in node.counters if name.endswith(_USED)}
        # A port can also be renamed, or moved into a pod's network namespace.
        missing, status = sorted(used - {port.name for port in ports}), Status.WARNING
        evidence = "It has carried traffic since the boot, and is no longer in sysfs."
    faults = [
        Fault("missing_port", status, Action.INSPECT, "No such port", evidence, one) for one in missing if not unread
    ]
    for port in ports:
        if port.counters.get("port_rcv_data"):
            node.counters[port.name + _USED] = CounterHistory(1, node.now_ms, [])
        faults += [*_judge_state(port, node), *_judge_rate(port, ports, node), *_judge_counters(port, node)]
    active = sum(port.is_active for port in ports)
    passed = f"Active: {counted(active, 'port')}." if active else None
    return Outcome(faults, unread, passed, {port.name for port in ports})


def read_ports(sysfs: Path) -> tuple[list[Port], list[str]]:
    """Returns the ports, and a sentence for each that cannot be read. `sysfs` may also be class/infiniband."""
    adapters = sysfs / "class/infiniband" if (sysfs / "class").is_dir() else sysfs
    if adapters != sysfs and not adapters.exists():
        return [], []
    ports, unread = [], []
    for folder in sorted(
        port for one in adapters.iterdir() if (one / "ports").is_dir() for port in (one / "ports").iterdir()
    ):
        try:
            ports.append(_read_port(folder))
        except OSError as error:
            unread.append(f"Cannot read {error.filename or folder}: {error.strerror}.")
        except ValueError:
            unread.append(f"{folder}/state is not the state of a port.")
    return ports, unread


def _read_port(folder: Path) -> Port:
    def optional(path: Path) -> str:
        # A virtual function has no counters, and a port that is down may refuse to give its rate.
        with suppress(OSError):
            return path.read_text(errors="replace").strip()
        return ""

    if not re.fullmatch(r"\d: \w+", state := (folder / "state").read_text().strip()):
        raise ValueError(state)
    adapter = folder.parent.parent
    rate = re.match(r"\d+(\.\d+)?(?= Gb)", optional(folder / "rate"))
    counters = {name: optional(folder / "counters" / name) for name in (*_LIMITS, "port_rcv_data")}
    return Port(
        f"{adapter.name}/{folder.name}",
        optional(adapter / "board_id"),
        optional(folder / "link_layer"),
        state,
        optional(folder / "phys_state"),
        float(rate[0]) if rate else None,
        {name: int(value) for name, value in counters.items() if value.isdecimal()},
        (adapter / "device/physfn").exists(),
    )


def _status_of_outage(node: Node) -> Status:
    return Status.WARNING if node.is_starting else Status.CRITICAL


def _judge_state(port: Port, node: Node) -> Iterator[Fault]:
    if port.is_active:
        return
    evidence = f"Its state is {port.state}, and its physical state {port.physical_state}."
    # An Ethernet port that nobody uses also goes down once, when the boot has no more need of it.
    was_up = port.link_layer != "Ethernet" and port.counters.get("link_downed")
    if node.settings.infiniband_ports or port.name + _USED in node.counters or was_up:
        yield Fault("port_down", _status_of_outage(node), Action.INSPECT, "The port is down", evidence, port.name)
    elif port.link_layer != "Ethernet":
        evidence += " If it is not cabled, list the others in infiniband_ports."
        yield Fault("port_down", Status.WARNING, Action.INSPECT, "The port has never been up", evidence, port.name)


def _judge_rate(port: Port, ports: list[Port], node: Node) -> Iterator[Fault]:
    # An Ethernet port beside InfiniBand ones serves another network, unless the settings name it.
    if (
        not port.is_active
        or not port.rate_gbps
        or (port.link_layer == "Ethernet" and not node.settings.infiniband_ports)
    ):
        return
    alike = (one for one in ports if one.is_active and (one.board, one.link_layer) == (port.board, port.link_layer))
    expected = node.settings.infiniband_rate_gbps
    if port.rate_gbps < (wanted := expected or max(one.rate_gbps or 0 for one in alike)):
        summary = f"The rate is {port.rate_gbps:g} of {wanted:g} Gb/s"
        evidence = f"infiniband_rate_gbps = {expected}" if expected else "Another adapter of this model is faster."
        yield Fault(
            "slow_port", Status.CRITICAL if expected else Status.WARNING, Action.INSPECT, summary, evidence, port.name
        )


def _judge_counters(port: Port, node: Node) -> Iterator[Fault]:
    if port.counters.get("link_downed") == _LINK_DOWNED_CEILING:
        evidence = "link_downed has stopped at 255. Reset the port's counters, with perfquery -R."
        yield Fault("flaps_hidden", Status.WARNING, Action.INSPECT, "Flaps cannot be counted", evidence, port.name)
    for counter, limit in _LIMITS.items():
        if counter not in port.counters:
            continue
        name, value, since_ms = f"{port.name} {counter}", port.counters[counter], node.now_ms - limit.hours * HOUR_MS
        rises = []
        # After a longer pause, nobody can say when the counter rose.
        if (before := node.counters.get(name)) and before.read_ms > since_ms:
            rises = [(at_ms, rise) for at_ms, rise in before.rises if at_ms > since_ms]
            if value > before.value:
                rises.append((node.now_ms, value - before.value))
        node.counters[name] = CounterHistory(value, node.now_ms, rises)
        if (total := sum(rise for _, rise in rises)) >= limit.rise:
            summary = f"{counter} rose by {total:,} within {counted(limit.hours, 'hour')}"
            fault = Fault(limit.cause, limit.status, Action.INSPECT, summary, f"It stands at {value:,}.", port.name)
            yield replace(fault, first_ms=rises[0][0], last_ms=rises[-1][0])
