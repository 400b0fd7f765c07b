import re
from datetime import UTC, datetime

import pytest

import gpuledger
from gpuledger import Period
from gpuledger.core import times
from gpuledger.demo_site.cases import stopped_notebooks
from gpuledger.demo_site.site import DemoSite

DECEMBER = Period(month="2026-12")


def test_it_prints_three_notes_and_leaves_the_users_files_alone(demo):
    assert re.search(r"total .*\$[\d,]+\.\d\d", demo.printed)
    simulated, refund, doubt = re.findall(r"^(?:info|warning|error): (.*)", demo.printed, re.M)
    assert "simulated" in simulated and re.search(r"\$[1-9][\d.]+ is due to \w", refund) and "nobody held" in doubt
    assert [path.name for path in demo.home.iterdir()] == ["gpuledger.toml"]
    with pytest.raises(gpuledger.InputError, match="not an empty folder"):
        gpuledger.demo(keep=demo.home)


def test_every_cluster_covers_both_months_and_all_reconciles_but_for_one_break(demo):
    for cluster, gpus in (("simulated-slurm", 16), ("simulated-k8s", 32)):
        totals = demo.ledger.report(where={"cluster": cluster}).totals
        assert totals["capacity_gpu_hours"] == pytest.approx(gpus * 61 * 24, abs=1), cluster
    (only,) = demo.ledger.reconcile().breaks
    assert (only.code, only.id[:7], only.accepted) == ("unowned_work", "2026-12", False)


def test_one_month_is_closed_and_the_next_is_ready(demo):
    closed, closing = demo.ledger.statement("2026-11"), demo.ledger.close("2026-12", dry_run=True)
    assert (closed.status, closed.forced_reason, closing.outcome) == ("closed", None, "would_close")
    lines = closing.statement.lines
    assert "teaching" in {line.team for line in lines if line.kind == "adjustment" and line.amount > 0}
    callers = {line.team for line in lines if line.served_model and line.amount > 0}
    assert callers == {"search", "recsys", "speech", "data-science", "vision"}


def test_the_nodes_have_verdicts_and_a_policy_has_saved_something(demo):
    assert sorted(node.status for node in demo.ledger.faults().nodes) == [*["ok"] * 5, "warning"]
    cases = demo.ledger.action_log(DECEMBER).actions
    assert cases and {(case.team, case.applied, case.undo) for case in cases} == {("data-science", True, None)}
    trial = Period(start="2026-12-01", end="2026-12-08")
    assert demo.ledger.savings(trial, where="team=data-science").saved["totals"]["cost"] > 0


def test_it_says_how_to_try_the_forms_on_its_own_ledger(demo):
    assert f"`gpuledger token create --admin --name you --ledger {demo.folder}`" in demo.advice


@pytest.mark.parametrize("day", ["2027-01-31", "2027-02-09", "2027-03-01", "2028-02-29"])
def test_the_storys_events_lie_within_their_months_on_any_day(demo, tmp_path, day):
    site = DemoSite(tmp_path, 1, times.to_ms(datetime.fromisoformat(day).replace(hour=13, tzinfo=UTC)))
    assert times.month_after(site.first_month) == site.last_month == times.month_after(day[:7], -1)
    for job, month in ((site.moved, site.first_month), (site.hurt, site.last_month), (site.unowned, site.last_month)):
        assert {times.rfc3339(site.at_ms(second))[:7] for second in (job.start, job.end + 86400)} == {month}
    assert stopped_notebooks(site, demo.ledger._settings.policy[0])
