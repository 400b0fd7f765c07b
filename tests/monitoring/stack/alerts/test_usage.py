"""The alerts about how GPUs are used and waited for."""

import pytest

from gpuledger.model.metrics import DCGM_BLANKS
from gpuledger.model.settings.sections.waste import Waste
from gpuledger.monitoring.stack.options import Options
from tests.monitoring.stack.alerts.cases import Case, check_case
from tests.monitoring.stack.promtool import ENGINE, UTIL, card, gpu, series

XID, POWER, TEMP = "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_TEMP"


def idle(index, namespace, workload, host="n1", **more):
    said = f"{namespace} holds an idle GPU: {workload} has left GPU {index} of {host} under 5.0% busy for 30m."
    return card(index, host) | {"namespace": namespace, "workload": workload} | more, said


SLICE = {"GPU_I_ID": "7", "GPU_I_PROFILE": "1g.10gb"}

CASES = [
    Case(
        "GPUIdleTenant",
        {
            # Seven of eight are idle, and the tenant's mean is 12%.
            **{gpu(UTIL, index, "a/train"): "0x6 90" for index in range(7)},
            gpu(UTIL, 7, "a/train"): "100x7",
            gpu(UTIL, 0, host="free", namespace="gpu-operator", pod="nvidia-dcgm-exporter-x"): "0x7",
            gpu(UTIL, 0, "b/blank", host="n2"): f"{DCGM_BLANKS[0]}x7",
            gpu(UTIL, 1, "b/pauses", host="n2"): "0 0 0 50 0 0 0 0",
            gpu(UTIL, 2, "b/at-the-threshold", host="n2"): "5x7",
            gpu(UTIL, 3, "b/copies", host="n2"): "0x7",
            gpu("DCGM_FI_PROF_DRAM_ACTIVE", 3, "b/copies", host="n2"): "0.4x7",
            gpu(ENGINE, 4, "b/counters-stuck", host="n2", **SLICE): "0x7",
            gpu(POWER, 4, "b/counters-stuck", host="n2", **SLICE): "250x7",
            gpu(ENGINE, 5, "b/a-ratio-is-no-percent", host="n2", GPU_I_ID=1, GPU_I_PROFILE="3g.40gb"): "0.9x7",
            gpu(ENGINE, 5, "c/slice", host="n2", **SLICE): "0.01x6 0.5",
            gpu(POWER, 5, "c/slice", host="n2", **SLICE): "400x7",
        },
        (25, 30, 35),
        [*(idle(index, "a", "train") for index in range(7)), idle(5, "c", "slice", "n2", **SLICE)],
    ),
    Case(
        "GPUSaturated",
        {
            gpu(UTIL, 0): "96 96 50",
            gpu(ENGINE, 1, **SLICE): "0.97 0.97 0.5",
            gpu(UTIL, 2): "95x2",
            gpu(UTIL, 3): "_ 99 0",
        },
        (0, 5, 10),
        [({"node": "n1"}, "n1 has saturated GPUs: 2 of its GPUs have been over 95.0% busy for 5m.")],
    ),
    Case(
        "GPUSharedSaturated",
        {
            gpu(UTIL, 0, "a/p", vgpu=0): "98 98 50",
            gpu(UTIL, 0, "b/p", vgpu=1): "98 98 50",
            gpu(UTIL, 1, "a/alone", prometheus_replica=0): "98x2",
            gpu(UTIL, 1, "a/alone", prometheus_replica=1): "98x2",
        },
        (0, 5, 10),
        [(card(0), "Workloads on a shared GPU slow each other: GPU 0 of n1 has several holders, and is 98% busy.")],
    ),
    Case(
        "GPUCapacityStranded",
        # Quiet all along. Business hours are from 00:30 to 03:30 in UTC.
        {gpu(UTIL, 0, cluster="quiet"): "10x42", gpu(ENGINE, 0, cluster="busy"): "0.3x42"},
        (145, 150, 210),
        [
            (
                {"cluster": "quiet"},
                "The GPUs are mostly unused in business hours: Utilization has been under 20.0% for 120m, and is 10%.",
            )
        ],
        Options(timezone="Asia/Kolkata", waste=Waste(business_hours=(6, 9))),
    ),
    Case(
        "GPUQueueObjectiveMissed",
        {
            series("kube_pod_container_resource_requests", namespace="a", pod="p", resource="nvidia_com_gpu"): "8x7",
            series("kube_pod_created", namespace="a", pod="p"): "0x7",
            series("kube_pod_status_scheduled_time", namespace="a", pod="p"): "_x5 1400x2",
        },
        (15, 20, 30),
        [
            (
                {"namespace": "a"},
                "a waits too long for GPUs: The 95th percentile of its waits is 20m 0s, and the objective is 600s.",
            )
        ],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.alert)
def test_an_alert_is_silent_then_fires_then_clears(case, tmp_path):
    check_case(case, tmp_path)
