"""The alerts about the monitoring itself."""

import pytest

from tests.monitoring.stack.alerts.cases import Case, check_case
from tests.monitoring.stack.promtool import UTIL, gpu, series

SENT = "prometheus_remote_storage_queue_highest_sent_timestamp_seconds"


def left_out(namespace, what):
    said = (
        f"The bill leaves out the {what} from {namespace}: Only a monitor or rule in that namespace gives them, and it "
        "is not trusted. If only admins can write there, add it to kubernetes.trusted_namespaces. Otherwise, scrape "
        "them with a monitor in a trusted namespace."
    )
    return {"namespace": namespace, "series": what}, said


CASES = [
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
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.alert)
def test_an_alert_is_silent_then_fires_then_clears(case, tmp_path):
    check_case(case, tmp_path)
