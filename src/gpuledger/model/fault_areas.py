"""Which part of the hardware a fault is in, and which parts a certification's tests exercise.

A pass clears a fault only if it tested all of the fault's areas. Beside the parts in `Area`, an area can be one test,
as `test:NAME` or `diag:NAME`, whose failure only the same test can clear.
"""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from gpuledger.model.health import Check
from gpuledger.model.results.certification import JobRecord, WorkflowRecord
from gpuledger.model.xids import NVLINK_5_XIDS

Area = Literal["gpu", "memory", "nvlink", "network", "pcie", "heat"]

_OF_CHECK: dict[str, Area] = {
    **dict.fromkeys((Check.GPU_COUNT, Check.GPU_LOST, Check.XID), "gpu"),
    **dict.fromkeys((Check.ECC, Check.REMAPPED_ROWS, Check.RETIRED_PAGES), "memory"),
    **dict.fromkeys((Check.SXID, Check.NVLINK, Check.FABRIC), "nvlink"),
    **dict.fromkeys((Check.SLOWDOWN, Check.TEMPERATURE), "heat"),
    Check.PCIE: "pcie",
    Check.INFINIBAND: "network",
}
_OF_XID: dict[str, Area] = {
    **{f"xid_{code}": "memory" for code in (48, 63, 64, 92, 94, 95, 140)},
    **{f"xid_{code}": "nvlink" for code in (74, 136, 155, *NVLINK_5_XIDS)},
}
# These are the names of DCGM's tests, in versions 3 and 4. Its other tests look at how the node is set up.
_OF_DIAGNOSTIC: dict[str, tuple[Area, ...]] = {
    **dict.fromkeys(("memory", "gpu_memory", "memtest"), ("gpu", "memory")),
    **dict.fromkeys(("diagnostic", "sm_stress", "targeted_stress", "targeted_power", "pulse_test"), ("gpu", "heat")),
    "pcie": ("gpu", "pcie"),
    "nvbandwidth": ("gpu", "nvlink"),
}


def areas_of_fault(check: str, code: str) -> list[str]:
    """Returns what a certification must test to clear a health check's fault, such as `xid` with the code `xid_48`."""
    return [_OF_XID.get(code) or _OF_CHECK.get(check) or f"test:{code}"]


def covers(tested: Collection[str], areas: Collection[str]) -> bool:
    """Tells whether a pass clears a fault. A verdict from ledger format 1 names no areas, and any pass matches it."""
    return not tested or set(areas) <= set(tested)


def areas_tested(workflows: Iterable[WorkflowRecord], node: str) -> list[str]:
    """Returns the areas that a node's passed jobs exercised."""
    areas: set[str] = set()
    for workflow in workflows:
        for job in _jobs_on(workflow, node, "passed"):
            areas |= {_own_area(workflow), *workflow.covers, *_areas_under_load(workflow, job)}
            for name in _diagnostics(job, "pass"):
                areas |= {f"diag:{name}", *_OF_DIAGNOSTIC.get(name, ())}
    return sorted(areas)


def areas_failed(workflows: Iterable[WorkflowRecord], node: str) -> list[str]:
    """Returns the areas that later passes must test, to clear a node's failed verdict."""
    areas: set[str] = set()
    for workflow in (one for one in workflows if node not in one.passed_nodes):
        for job in _jobs_on(workflow, node, "failed"):
            if failed := _diagnostics(job, "fail"):
                areas |= {f"diag:{name}" for name in failed}
            else:
                # One of NCCL's tests is as good as another, if it uses the same links.
                areas |= _areas_under_load(workflow, job) if workflow.nccl_test else {_own_area(workflow)}
    return sorted(areas)


def _jobs_on(workflow: WorkflowRecord, node: str, status: str) -> list[JobRecord]:
    return [job for job in workflow.jobs if job.status == status and node in job.nodes]


def _own_area(workflow: WorkflowRecord) -> str:
    return f"test:{workflow.name if workflow.category == 'command' else workflow.category}"


def _areas_under_load(workflow: WorkflowRecord, job: JobRecord) -> set[str]:
    if workflow.nccl_test == "loopback":
        return {"gpu", "network"}
    if not workflow.nccl_test and workflow.category != "training":
        return set()
    areas = {"gpu", "nvlink"} if workflow.nccl_test else {"gpu", "nvlink", "heat"}
    return areas | {"network"} if len(job.nodes) > 1 else areas


def _diagnostics(job: JobRecord, status: str) -> set[str]:
    diagnostics = job.measurements.diagnostics if job.measurements else None
    tests = diagnostics.tests if diagnostics else []
    return {re.sub(r"\W+", "_", test.name.lower()) for test in tests if test.status == status}
