"""Owners, prices, filters, the command, and what is said when little can be known."""

import csv
import json
from decimal import Decimal

import pytest

import gpuledger
from tests.analysis.waste.cases import codes, found
from tests.scenario import A100, DAY, HOUR, MINUTE, Recording, Sacct, job_table, period


@pytest.fixture
def idlers(books):
    recording = Recording().gpu(0, 0, 2 * HOUR, "a/dear", util=0).gpu(1, 0, 3 * HOUR, "b/cheap", model=A100, util=0)
    return books.ingest(recording.gpu(2, 0, 3 * HOUR, "c/works", util=90))


def costs(books, during=None, **options):
    findings = books.ledger.waste(during, **options).findings
    return [(one.team, one.gpu_hours, one.cost and str(one.cost)) for one in findings if one.gpu_hours]


def test_ranked_by_hours_without_rates_and_by_money_with_them(idlers):
    assert costs(idlers) == [("b", 3, None), ("a", 2, None)]
    assert idlers.ledger.waste().totals["cost"] is None
    idlers.configure('[[rate]]\ngpu_model = "*H100*"\nper_gpu_hour = 4')
    assert costs(idlers) == [("a", 2, "8.00"), ("b", 3, None)]
    assert "unpriced_usage" in codes(idlers)
    assert costs(idlers, rate="1") == [("b", 3, "3.00"), ("a", 2, "2.00")]


def test_waste_has_the_price_of_a_held_hour_whatever_the_billing_model(idlers):
    idlers.configure('[billing]\nmodel = "active"\n[[rate]]\nper_gpu_hour = 2')
    assert costs(idlers) == [("b", 3, "6.00"), ("a", 2, "4.00")]


def test_a_pool_is_divided_by_held_hours(books):
    books.configure('[[pool]]\nmonth = "2026-11"\namount = 100')
    books.ingest(Recording().gpu(0, 0, HOUR, "a/p", util=0).gpu(1, 0, 3 * HOUR, "b/q", util=90))
    assert costs(books) == [("a", 1, str(books.report(where="team=a").totals["cost"]))]


def test_a_change_of_owner_and_rate_divides_a_finding(books):
    books.configure(
        '[[team]]\nname = "old"\nmatch = { namespace = "a" }\nuntil = 2026-11-02\n'
        "[[rate]]\nper_gpu_hour = 3\n[[rate]]\nper_gpu_hour = 6\nfrom = 2026-11-02"
    )
    books.ingest(Recording().gpu(0, -20 * MINUTE, 20 * MINUTE, "a/p", util=0))
    assert costs(books) == [("a", pytest.approx(1 / 3), "2.00"), ("old", pytest.approx(1 / 3), "1.00")]


def test_teams_by_label(books):
    books.configure('[[team]]\nname = "vision"\nmatch = { "label:group" = "cv" }')
    recording = Recording().pod("a/p", 0, HOUR, labels={"group": "cv"}).pod("a/q", 0, HOUR)
    books.ingest(recording.gpu(0, 0, HOUR, "a/p", util=0).gpu(1, 0, HOUR, "a/q", util=0))
    assert {one.workload: one.team for one in books.ledger.waste(checks="held_idle").findings if one.team} == {
        "p": "vision",
        "q": "a",
    }


def test_filters_and_limits(idlers):
    for where in ("team=a", "workload=dear", "gpu=GPU-0", {"gpu_model": "*h100*"}):
        assert found(idlers, where=where) == {("held_idle", "a/dear"): 2}
    assert idlers.ledger.waste(where="team=a").totals["held_gpu_hours"] == 2
    report = idlers.ledger.waste(limit=1, rate=1)
    assert (report.omitted_findings, report.totals["gpu_hours"], report.totals["cost"]) == (1, 5, Decimal("5.00"))
    assert codes(idlers, where="team=nobody") == {"no_match"}


def test_a_period_with_no_data(idlers):
    for start in (3 * HOUR, 40 * DAY):
        report = idlers.ledger.waste(period(start, start + DAY), rate=1)
        assert [one.code for one in report.findings] == ["empty_period"]
        assert (report.totals["gpu_hours"], report.totals["cost"]) == (None, None)


def test_scheduler_records_alone_are_not_judged(books):
    report = books.ingest(Sacct().run(1, 0, 9 * HOUR, gpus=8)).ledger.waste(rate=1)
    assert [(one.code, one.severity) for one in report.findings] == [("not_measured", "warning")]
    assert (report.totals["gpu_hours"], report.totals["held_gpu_hours"]) == (None, 72)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"checks": "held_idel"}, "held_idle"), ({"limit": 0}, "--limit"), ({"where": "day=2026-11-02"}, "no key 'day'")],
)
def test_bad_arguments(idlers, options, said):
    with pytest.raises(gpuledger.InputError, match=said):
        idlers.ledger.waste(**options)


@pytest.mark.parametrize(
    "line",
    ['idle_for = "soon"', 'idle_for = "90s"', 'unheld_for = "9y"', "idle_below = 5", "business_hours = [17, 9]"],
)
def test_bad_settings(books, line):
    with pytest.raises(gpuledger.InputError, match=line.split()[0]):
        books.configure(f"[waste]\n{line}").ledger.waste()


def test_the_command(books, run):
    books.ingest(Recording().gpu(0, 0, 2 * HOUR, "=a/[bold]p", util=0))
    command = "waste", "--ledger", books.path, "--rate", "3.50", "--month", "2026-11"
    finding = json.loads(run(*command, "--format", "json").stdout)["findings"][0]
    assert (finding["subject"], finding["gpu_hours"], finding["cost"]) == ("=a/[bold]p", 2, "7.00")
    assert finding.keys() >= {"code", "severity", "message", "remedy", "team", "cluster", "from", "to", "evidence"}
    (row,) = csv.DictReader(run(*command, "--format", "csv").stdout.splitlines())
    assert (row["team"], row["cost"]) == ("'=a", "7.00")
    table = run(*command).stdout
    assert all(text in table for text in ("=a/[bold]p held 1 GPU", "$7.00", "Stop it", "100%"))


def test_a_table_row_of_thousands_of_gpus_overflows_nothing(books):
    books.ingest(job_table("1,vision,100000,0,5,0.01", more="utilization"))
    assert 0 < books.ledger.waste().totals["gpu_hours"] <= 500_000


def test_pods_that_are_priced_as_one_keep_their_own_findings(books):
    recording = Recording().gpu("free", 0, HOUR, util=0)
    for card, project in enumerate(("cv-1", "cv-2", "nlp", None)):
        recording.gpu(card, 0, HOUR, f"a/p{card}", util=0)
        recording.pod(f"a/p{card}", 0, HOUR, labels=project and {"project": project})
    books.ingest(recording).configure(
        'team = [{ name = "t", match = { "label:project" = "cv-*" } }]\n'
        'rate = [{ per_gpu_hour = 1 }, { per_gpu_hour = 3, match = { "label:project" = "nlp" } }]'
    )
    found = books.ledger.waste(period(0, HOUR), checks="held_idle").findings
    costs = {one.workload: (one.team, one.cost) for one in found if one.workload}
    assert costs == {"p0": ("t", 1), "p1": ("t", 1), "p2": ("a", 3), "p3": ("a", 1)}
