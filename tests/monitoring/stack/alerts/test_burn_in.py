"""The alerts about burn-in jobs and certifications."""

import pytest

from tests.monitoring.stack.alerts.cases import Case, check_case
from tests.monitoring.stack.promtool import series

FAILURES = "nvcre_hardware_failures_detected_total"


def of_job(metric, job, namespace="burn", **more):
    return series(metric, namespace=namespace, job=job, workflow="w", **more)


TOO_LOW = "Low goodput in m: {} has a goodput of {}%, under 75%."
FOUND = "Burn-in found failing hardware in {}: {} hardware failures were detected in the last hour."

CASES = [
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
    check_case(case, tmp_path)
