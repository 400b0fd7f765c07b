"""Every alert under promtool: silent at first, firing for its subject and not for the twins beside it, then clear."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from gpuledger.model.metrics import DCGM_BLANKS, FAULT_LAST, HEALTH_STATUS
from gpuledger.model.settings.sections.waste import Waste
from gpuledger.monitoring.stack.options import Options
from tests.monitoring.stack.promtool import ENGINE, UTIL, all_rules, card, gpu, needed_for, run_tests, series

XID, POWER, TEMP = "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_TEMP"
SENT = "prometheus_remote_storage_queue_highest_sent_timestamp_seconds"
FAILURES = "nvcre_hardware_failures_detected_total"
ALERTS = {rule["alert"]: rule for rule in all_rules(Options()) if "alert" in rule}


@dataclass
class Case:
    alert: str
    inputs: dict[str, str]
    """A value every five minutes."""
    minutes: tuple[int, int, int]
    """At which it is silent, fires, and is clear."""
    firing: list[tuple[dict[str, str], str]]
    """Each alert's labels, and its summary and description."""
    options: Options = field(default_factory=Options)


def idle(index, namespace, workload, host="n1", **more):
    said = f"{namespace} holds an idle GPU: {workload} has left GPU {index} of {host} under 5.0% busy for 30m."
    return card(index, host) | {"namespace": namespace, "workload": workload} | more, said


def xid(index, code, what):
    holder = {0: ", under a/p", 1: ", under (slurm)/41, under (slurm)/42"}.get(index, "")
    labels = {"UUID": f"GPU-n1-{index}", "gpu": str(index), "node": "n1", "xid": str(code)}
    advice = {
        79: " The code means: fallen off the bus. Reboot the node.",
        48: " The code means: double-bit ECC error. Reset the GPU, or reboot the node.",
    }.get(code, "")
    return labels, f"XID {code} on GPU {index} of n1{holder}: {what} GPU-n1-{index} in the last 15 minutes.{advice}"


def left_out(namespace, what):
    said = (
        f"The bill leaves out the {what} from {namespace}: Only a monitor or rule in that namespace gives them, and it "
        "is not trusted. If only admins can write there, add it to kubernetes.trusted_namespaces. Otherwise, scrape "
        "them with a monitor in a trusted namespace."
    )
    return {"namespace": namespace, "series": what}, said


def memory_errors(index, count):
    said = f"GPU-n1-{index} has had {count}. Work that ran on it may be corrupt."
    return card(index), f"Uncorrectable memory errors on GPU {index} of n1: {said}"


def fabric_manager(node, state):
    return series("node_systemd_unit_state", name="nvidia-fabricmanager.service", state=state, instance=f"{node}:9100")


def port(metric, number):
    return series(f"node_infiniband_{metric}", node="n1", device="mlx5_0", port=number)


def on_port(number, said):
    return {"node": "n1", "device": "mlx5_0", "port": str(number)}, f"mlx5_0 port {number} of n1 is {said}"


def budget(name, spent_ratio, forecast):
    figures = {"limit": "1000x20", "spent_ratio": spent_ratio, "forecast": forecast}
    return {
        series(f"gpuledger_budget_{figure}", budget=name, unit="USD", instance=instance): values
        for figure, values in figures.items()
        for instance in ("running", "standby")
    }


def of_job(metric, job, namespace="burn", **more):
    return series(metric, namespace=namespace, job=job, workflow="w", **more)


SLICE = {"GPU_I_ID": "7", "GPU_I_PROFILE": "1g.10gb"}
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
BUDGETS = (
    budget("fast", "0.5x20", "1200x13 900x6")
    | budget("gone", "0.9 1.1x13 0x5", "900 1500x13 0x5")
    | budget("fine", "0.5x20", "999x20")
)
TOO_LOW = "Low goodput in m: {} has a goodput of {}%, under 75%."
STOPPED = "The fabric manager of {} is down: CUDA programs cannot start on a node with NVSwitches without it."
UNRELIABLE = "unreliable: In 15 minutes it went down, or had over 30 symbol or receive errors."
FOUND = "Burn-in found failing hardware in {}: {} hardware failures were detected in the last hour."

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
    Case(
        "GPUExporterDown",
        {
            series("up", job="nvidia-dcgm-exporter", instance="n1:9400"): "0 0 1",
            series("up", job="dcgm-exporter", node="n2", prometheus_replica=0): "0x2",
            series("up", job="dcgm-exporter", node="n2", prometheus_replica=1): "1x2",
            series("up", job="another", node="n1"): "0x2",
        },
        (0, 5, 10),
        [
            (
                {"node": "n1", "job": "nvidia-dcgm-exporter"},
                "nvidia-dcgm-exporter on n1 cannot be scraped: The use of its GPUs is not being measured.",
            )
        ],
    ),
    Case(
        "GPUMetricsAbsent",
        {gpu(UTIL, 0): "_x4 0"},
        (10, 15, 20),
        [({}, "Prometheus sees no GPU: No exporter is being scraped, or a filter drops their series.")],
    ),
    Case(
        "GPURemoteWriteBacklog",
        {
            series(SENT, instance="p", remote_name="stuck"): "0x4 1500",
            series(SENT, instance="p", remote_name="well"): "0+295x5",
        },
        (15, 20, 25),
        [
            (
                {"instance": "p", "remote_name": "stuck"},
                "Remote write stuck is behind: p has sent nothing newer than 20m 0s ago.",
            )
        ],
    ),
    Case(
        "GPUSeriesLeftOut",
        {
            gpu(UTIL, 0, _gpuledger_tenant="nvidia"): "50x2 stale",
            series("kube_pod_container_resource_requests", _gpuledger_tenant="kube-system"): "1x2 stale",
            series("vllm:prompt_tokens_total", pod="chat", _gpuledger_tenant="nlp"): "1x2 stale",
            # A trusted monitor has this card and this pod too.
            **{gpu(UTIL, 1, **mark): "50x3" for mark in ({}, {"_gpuledger_tenant": "copy"})},
            **{series("vllm:prompt_tokens_total", pod="b", **mark): "1x3" for mark in ({}, {"_gpuledger_tenant": "b"})},
        },
        (5, 10, 15),
        [
            left_out("nvidia", "GPU readings"),
            left_out("kube-system", "pods' requests"),
            left_out("nlp", "token counters"),
        ],
    ),
    Case(
        "GPULedgerTaskFailing",
        {series("gpuledger_task_up", task="main"): "0x12 1", series("gpuledger_task_up", task="flaky"): "0x5 1 0x6"},
        (55, 60, 65),
        [({"task": "main"}, "gpuledger's task main is failing: No run has succeeded for an hour.")],
    ),
    Case(
        "GPUBudgetBurn",
        BUDGETS,
        (55, 65, 70),
        [
            (
                {"budget": "fast", "unit": "USD"},
                "The budget fast will not last: At the last week's burn, 120% of it will be spent by its end.",
            )
        ],
    ),
    Case(
        "GPUBudgetSpent",
        BUDGETS,
        (5, 10, 75),
        [({"budget": "gone", "unit": "USD"}, "The budget gone is spent: 110% of it is gone.")],
    ),
    Case(
        "GPUBillUnreconciled",
        {"gpuledger_month_reconciled_ratio": "0.9x20", "gpuledger_month_within_tolerance": "0x13 1x6"},
        (55, 65, 70),
        [
            (
                {},
                "This month's bill does not reconcile: Its open breaks are over the tolerance, "
                "and 90% of it reconciles.",
            )
        ],
    ),
    Case(
        "NVCREHighHardwareFailureRate",
        {
            # One failure in an hour is enough, also a node's first, whose counter is born at 1.
            of_job(FAILURES, "j", "first", node="n1"): "_x14 1x15",
            of_job(FAILURES, "j", "again", node="n1"): "1x13 2x15",
            of_job(FAILURES, "j", "long-ago", node="n1"): "3x29",
        },
        (75, 80, 135),
        [({"namespace": namespace}, FOUND.format(namespace, 1)) for namespace in ("first", "again")],
    ),
    Case(
        "NVCRELowGoodput",
        {
            of_job("nvcre_goodput_ratio", "low", measurement="m"): "0.5x3 0.9",
            of_job("nvcre_goodput_ratio", "zero", measurement="m"): "0x3 0.9",
            of_job("nvcre_goodput_ratio", "good", measurement="m"): "0.75x4",
            of_job("nvcre_goodput_ratio", "ended", measurement="m"): "0.5x4",
            of_job("nvcre_job_status", "ended", status="succeeded"): "1x4",
            of_job("nvcre_job_status", "low", status="succeeded"): "0x4",
        },
        (10, 15, 20),
        [
            ({"namespace": "burn", "job": job, "measurement": "m"}, TOO_LOW.format(job, percent))
            for job, percent in (("low", 50), ("zero", 0))
        ],
    ),
    Case(
        "NVCRECertificationFailed",
        {
            series("nvcre_certification_status", namespace="burn", certification="bad", status="failed"): "1 1 stale",
            series("nvcre_certification_status", namespace="burn", certification="good", status="failed"): "0x2",
            series("nvcre_certification_status", namespace="burn", certification="good", status="succeeded"): "1x2",
        },
        (0, 5, 10),
        [
            (
                {"namespace": "burn", "certification": "bad"},
                "The certification bad failed: At least one of its categories failed, in burn.",
            )
        ],
    ),
    Case(
        "NVCREJobStuck",
        {
            # Scraped without honorLabels, so that every job has the engine's own `job`.
            of_job(metric, "engine", "nvcre", exported_job=job, exported_namespace="burn", **more): values
            for job, passes in (("stuck", "7x6 8"), ("moving", "7+20x7"))
            for metric, more, values in (
                ("nvcre_job_status", {"status": "in_progress"}, "1x7"),
                ("nvcre_reconcile_total", {"result": "requeue"}, passes),
            )
        },
        (25, 30, 35),
        [
            (
                {"namespace": "burn", "job": "stuck"},
                "The burn-in job stuck is stuck: It is in progress in burn, and the engine has stopped looking at it.",
            )
        ],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.alert)
def test_an_alert_is_silent_then_fires_then_clears(case, tmp_path):
    rules = all_rules(case.options)
    (alert,) = (rule for rule in rules if rule.get("alert") == case.alert)
    alert["annotations"] = {"said": "{summary}: {description}".format(**alert["annotations"])}
    firing = [
        {"exp_labels": labels | alert["labels"], "exp_annotations": {"said": said}} for labels, said in case.firing
    ]
    checks = [
        {"alertname": case.alert, "eval_time": f"{minute}m", "exp_alerts": expected}
        for minute, expected in zip(case.minutes, ([], firing, []), strict=True)
    ]
    groups = [{"name": "needed", "rules": [*needed_for([alert["expr"], alert["annotations"]["said"]], rules), alert]}]
    run_tests(tmp_path, groups, case.inputs, "5m", alert_rule_test=checks)


def test_every_alert_has_a_case_that_fires():
    assert {case.alert for case in CASES if case.firing} == set(ALERTS)


def test_every_alert_has_a_runbook_entry_with_its_severity_and_what_to_do():
    page = (Path(__file__).parents[3] / "docs/reference/alerts.md").read_text()
    entries = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL))
    assert set(entries) == set(ALERTS)
    for name, alert in ALERTS.items():
        assert entries[name].startswith(f"**{alert['labels']['severity'].title()}.**")
        assert "**Do:**" in entries[name]


def test_an_alert_links_to_its_entry_where_the_site_keeps_the_runbook():
    linked = {rule.get("alert"): rule for rule in all_rules(Options(runbook_url="https://wiki.example/alerts"))}
    assert linked["GPUHot"]["annotations"]["runbook_url"] == "https://wiki.example/alerts#gpuhot"
    assert "runbook_url" not in ALERTS["GPUHot"]["annotations"]
