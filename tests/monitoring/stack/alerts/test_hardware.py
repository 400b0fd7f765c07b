"""The alerts about cards, nodes and links that fail."""

import pytest

from gpuledger.model.metrics import DCGM_BLANKS, FAULT_LAST, HEALTH_STATUS
from tests.monitoring.stack.alerts.cases import Case, check_case
from tests.monitoring.stack.promtool import UTIL, card, gpu, series

XID, POWER, TEMP = "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_TEMP"


def xid(index, code, what):
    holder = {0: ", under a/p", 1: ", under (slurm)/41, under (slurm)/42"}.get(index, "")
    labels = {"UUID": f"GPU-n1-{index}", "gpu": str(index), "node": "n1", "xid": str(code)}
    advice = {
        79: " The code means: fallen off the bus. Reboot the node.",
        48: " The code means: double-bit ECC error. Reset the GPU, or reboot the node.",
    }.get(code, "")
    return labels, f"XID {code} on GPU {index} of n1{holder}: {what} GPU-n1-{index} in the last 15 minutes.{advice}"


def memory_errors(index, count):
    said = f"GPU-n1-{index} has had {count}. Work that ran on it may be corrupt."
    return card(index), f"Uncorrectable memory errors on GPU {index} of n1: {said}"


def fabric_manager(node, state):
    return series("node_systemd_unit_state", name="nvidia-fabricmanager.service", state=state, instance=f"{node}:9100")


def port(metric, number):
    return series(f"node_infiniband_{metric}", node="n1", device="mlx5_0", port=number)


def on_port(number, said):
    return {"node": "n1", "device": "mlx5_0", "port": str(number)}, f"mlx5_0 port {number} of n1 is {said}"


XIDS = {
    gpu(XID, 0, "a/p"): "0 79 79 stale",
    # The code stays, on a new series for each new holder.
    gpu(XID, 0, "a/next"): "_x3 79x5",
    # The fault ends the job, and the next one is not to blame.
    gpu(UTIL, 0, "a/p"): "90 90 stale",
    gpu(UTIL, 0, "a/next"): "_x2 90x6",
    gpu(XID, 1): "0 13x7",
    **{gpu(UTIL, 1, hpc_job=job): "50x8" for job in (41, 42)},
    # Harmless.
    gpu(XID, 7): "0 63x7",
    gpu(XID, 2): f"{DCGM_BLANKS[0]}x8",
    gpu("DCGM_FI_DEV_XID_ERROR", 3): "0 48x7",
    gpu("gpuledger_agent_xid_events", 4, xid=94): "_ 1 stale",
    gpu(XID, 5): "0 109x7",
    gpu(XID, 6): "0 32x7",
}
FALLEN_OFF = {"check": "xid", "status": "critical", "cause": "xid_79", "action": "reboot", "UUID": "GPU-a"}
FLAPPING = {"check": "infiniband", "status": "warning", "cause": "flaps", "action": "inspect", "part": "mlx5_0/1"}
# As from the agent, a fault that is over has no staleness marker.
VERDICTS = {
    series(HEALTH_STATUS.name, Hostname="n1", check="xid"): "0 2 0 0 0",
    series(FAULT_LAST.name, Hostname="n1", **FALLEN_OFF): "_ 290",
    series(HEALTH_STATUS.name, Hostname="n1", check="infiniband"): "1 1 1 1 0",
    series(FAULT_LAST.name, Hostname="n1", **FLAPPING): "0+300x3",
    series(HEALTH_STATUS.name, Hostname="n2", check="xid"): "3x4",
}
STOPPED = "The fabric manager of {} is down: CUDA programs cannot start on a node with NVSwitches without it."
UNRELIABLE = "unreliable: In 15 minutes it went down, or had over 30 symbol or receive errors."

CASES = [
    Case(
        "GPUXidError",
        XIDS,
        (0, 15, 25),
        [xid(index, code, "The driver reported a fault of") for index, code in ((0, 79), (3, 48), (4, 94), (5, 109))],
    ),
    Case("GPUXidFromApplication", XIDS, (0, 15, 20), [xid(*one, "A program faulted on") for one in ((1, 13), (6, 32))]),
    Case(
        "GPUUncorrectableECC",
        {
            **{gpu(UTIL, index): "0x15" for index in range(4)},
            gpu("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", 0): "_ 1 1 0x12",
            gpu("DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL", 1): "3 5x14",
            gpu("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", 2): "3x15",
            gpu("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", 3): f"{DCGM_BLANKS[2]}x15",
        },
        (0, 5, 70),
        [memory_errors(0, 1), memory_errors(1, 2)],
    ),
    Case(
        "GPURowRemapFailed",
        {gpu(UTIL, 0): "0x2", gpu("DCGM_FI_DEV_ROW_REMAP_FAILURE", 0): "0 1 0"},
        (0, 5, 10),
        [(card(0), "GPU 0 of n1 cannot repair its memory: GPU-n1-0 failed to remap a row.")],
    ),
    Case(
        "GPUHot",
        {
            **{gpu(UTIL, index): "0x3" for index in range(3)},
            gpu(TEMP, 0, "a/p"): "88 stale",
            gpu(TEMP, 0, "a/next"): "_ 88 88 70",
            gpu(TEMP, 1): "84x3",
            gpu(TEMP, 2): f"{DCGM_BLANKS[0]}x3",
        },
        (5, 10, 15),
        [(card(0), "GPU 0 of n1 is hot: It is at 88 C, and has been at 85 or more for 10m.")],
    ),
    Case(
        "GPUNodeUnhealthy",
        VERDICTS,
        (0, 5, 10),
        [
            (
                {"node": "n1", **FALLEN_OFF},
                "n1 is unfit for work: xid_79: The check xid found it on GPU-a. The recommended action is reboot.",
            )
        ],
    ),
    Case(
        "GPUNodeDegraded",
        VERDICTS,
        (5, 10, 20),
        [
            (
                {"node": "n1", **FLAPPING},
                "n1 needs a look: flaps: The check infiniband found it on mlx5_0/1. The recommended action is inspect.",
            )
        ],
    ),
    Case(
        "GPUMissing",
        {
            gpu(UTIL, 0): "0x4",
            gpu(UTIL, 1): "0 stale _ _ 0",
            gpu("gpuledger_agent_up", 0, host="n2"): "1 0 0 0 1",
            gpu(UTIL, 0, host="removed"): "0 stale",
        },
        (10, 15, 20),
        [({"node": node}, f"{node} has lost GPUs: 1 of its GPUs no longer report.") for node in ("n1", "n2")],
    ),
    Case(
        "GPUFabricManagerDown",
        {
            fabric_manager("n1", "active"): "1 0 0 1",
            fabric_manager("n2", "failed"): "0 1 1 0",
            fabric_manager("no-switches", "active"): "0x3",
        },
        (5, 10, 15),
        [({"node": node}, STOPPED.format(node)) for node in ("n1", "n2")],
    ),
    Case(
        "InfiniBandLinkDown",
        {port("state_id", 1): "4 1 2 4", port("state_id", 2): "1x3", port("state_id", 3): "4x3"},
        (5, 10, 15),
        [on_port(1, "down: It was active within the last day.")],
    ),
    Case(
        "InfiniBandLinkErrors",
        {
            port("link_downed_total", 1): "2 3x5",
            port("symbol_error_total", 2): "0 500x5",
            port("port_errors_received_total", 3): "0 500x5",
            port("symbol_error_total", 4): "900+1x6",
        },
        (5, 10, 25),
        [on_port(number, UNRELIABLE) for number in (1, 2, 3)],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.alert)
def test_an_alert_is_silent_then_fires_then_clears(case, tmp_path):
    check_case(case, tmp_path)
