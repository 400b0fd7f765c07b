"""The health checks, one to a module. Each has `check`, and those that ask NVML also have `read_card`."""

from collections.abc import Callable
from typing import NamedTuple

from gpuledger.agent.health.cards import ReadCard
from gpuledger.agent.health.checks import (
    ecc,
    fabric,
    gpu_count,
    gpu_lost,
    infiniband,
    nvlink,
    pcie,
    processes,
    remapped_rows,
    retired_pages,
    site,
    slowdown,
    sxid,
    temperature,
    xid,
)
from gpuledger.agent.health.node import Node
from gpuledger.agent.health.verdicts import Outcome
from gpuledger.model.health import Check


class CheckKind(NamedTuple):
    check: Callable[[Node], Outcome]
    read_card: ReadCard | None = None
    stands_alone: bool = False
    """Whether the check needs neither the driver nor the kernel log, and so does not wait for them."""


# A verdict lists the checks in this order, and names a node's first critical fault by it.
CHECKS = {
    Check.XID: CheckKind(xid.check),
    Check.SXID: CheckKind(sxid.check),
    Check.GPU_COUNT: CheckKind(gpu_count.check),
    Check.GPU_LOST: CheckKind(gpu_lost.check, gpu_lost.read_card),
    Check.ECC: CheckKind(ecc.check, ecc.read_card),
    Check.REMAPPED_ROWS: CheckKind(remapped_rows.check, remapped_rows.read_card),
    Check.RETIRED_PAGES: CheckKind(retired_pages.check, retired_pages.read_card),
    Check.SLOWDOWN: CheckKind(slowdown.check, slowdown.read_card),
    Check.TEMPERATURE: CheckKind(temperature.check, temperature.read_card),
    Check.NVLINK: CheckKind(nvlink.check, nvlink.read_card),
    Check.FABRIC: CheckKind(fabric.check, fabric.read_card),
    Check.PCIE: CheckKind(pcie.check, pcie.read_card),
    Check.INFINIBAND: CheckKind(infiniband.check, stands_alone=True),
    Check.PROCESSES: CheckKind(processes.check, processes.read_card),
    Check.SITE: CheckKind(site.check, stands_alone=True),
}
