"""From a Certification's spec to a plan and its times, and from a record to a status, with no cluster."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from gpuledger.certification.controller import spec, status
from gpuledger.core.errors import InputError
from gpuledger.core.times import rfc3339, to_ms
from gpuledger.model.results.certification import JobRecord, Reason, WorkflowRecord
from tests.deploy.test_chart import CHART
from tests.testbed.kubernetes import helm_alone

GUIDE = Path(__file__).parents[3] / "docs/guide/certification-objects.md"


def certification(**written):
    return {"metadata": {"name": "rack", "namespace": "burn-in"}, "spec": {"defaults": {"image": "i"}} | written}


def test_the_definition_has_exactly_the_keys_that_are_read():
    flags = "--set=controller.enabled=true,controller.namespaces={burn-in}"
    only = "--show-only=templates/controller/certification-definition.yaml"
    (version,) = yaml.safe_load(helm_alone("template", CHART, flags, only).stdout)["spec"]["versions"]
    keys = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    assert {table: keys[table]["properties"].keys() for table in spec.TABLES} == {
        table: spellings.keys() for table, spellings in spec.TABLES.items()
    }
    assert keys["categories"]["items"]["properties"].keys() == spec.CATEGORY_KEYS.keys()


def test_a_spec_cannot_run_a_command_or_read_a_file_where_the_controller_runs():
    launcher = {"kind": "local", "options": ["--kubeconfig=/mine"], "namespace": "kube-system"}
    written = certification(launcher=launcher, health={"command": ["{node}"]}, categories=[{"use": "dcgm-diag"}] * 2)
    written["spec"]["catalogs"] = ["/missing.toml"]
    plan = spec.plan_of(written, "berlin", None)
    assert (plan.launcher.kind, plan.launcher.options, plan.namespace) == ("kubernetes", [], "burn-in")
    assert plan.health.command is None
    assert [category.name for category in plan.categories] == ["rack-dcgm-diag", "rack-dcgm-diag-2"]


def test_all_errors_come_at_once_in_the_words_of_the_spec():
    categories = [{"use": "dcgm-diag", "nodesPerJob": 2}, {"use": "nccl-all-reduec"}]
    with pytest.raises(InputError) as raised:
        spec.plan_of(certification(deadline="soon", categories=categories), "berlin", None)
    for said in ("deadline:", "categories[0].nodesPerJob means nothing", "categories[1].use", "nccl-all-reduce"):
        assert said in str(raised.value)


def test_a_schedule_keeps_its_hour_when_the_clocks_change():
    written = certification(schedule="0 4 * * 0", timeZone="Europe/Berlin")
    before_ms = spec.next_time_ms(written, to_ms(datetime(2027, 3, 20, tzinfo=UTC)))
    after_ms = spec.next_time_ms(written, before_ms)
    assert (rfc3339(before_ms), rfc3339(after_ms)) == ("2027-03-21T03:00:00Z", "2027-03-28T02:00:00Z")


def test_a_schedule_may_be_one_of_crons_nicknames():
    assert rfc3339(spec.next_time_ms(certification(schedule="@weekly"), 0)) == "1970-01-04T00:00:00Z"


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({"schedule": "weekly"}, "as for cron"),
        ({"schedule": ""}, "as for cron"),
        ({"schedule": "0 2 * * *", "timeZone": "Europe/Berlim"}, "Europe/Berlin"),
        ({"schedule": "0 2 * * *", "timeZone": "../x"}, "not known"),
    ],
)
def test_a_wrong_schedule_is_explained(written, said):
    with pytest.raises(InputError, match=said):
        spec.next_time_ms(certification(**written), 0)


def test_the_status_of_a_huge_workflow_fits_an_object_and_shows_the_failure_first():
    def job(number, status):
        nodes, reasons = [f"{'n' * 60}-{number}"], [Reason("workload_failed", "x" * 9000)]
        return JobRecord(name=f"job-{number}", nodes=nodes, gpu_model=None, gpus=8, status=status, reasons=reasons)

    jobs = [*(job(number, "inconclusive") for number in range(19_999)), job(19_999, "failed")]
    record = WorkflowRecord(name="w", category="command", scale="node", status="failed", jobs=jobs)
    shown = status.workflow_status({"metadata": {"generation": 1}}, "run", record, 0)
    assert (shown["jobCount"], shown["jobs"][0]["name"]) == (20_000, "job-19999")
    assert len(json.dumps(shown)) < 500_000


def test_the_guides_examples_are_valid():
    examples = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", GUIDE.read_text(), re.S)]
    assert [len(spec.plan_of(example, "berlin", None).categories) for example in examples] == [2, 1]
    assert spec.next_time_ms(examples[1], 0)
