from datetime import date

import pytest

from gpuledger.core.errors import InputError
from tests.books.months import RATE, amounts, jobs
from tests.scenario import HOUR
from tests.sources.slurm.sacct import job, records

GRANT = (
    'budget = [{ name = "grant", team = "a", per = "period", from = 2026-10-16, until = 2027-01-01, gpu_hours = 1000 }]'
)


def shown(row, *keys):
    return [str(row[key]) for key in keys]


def test_burn_forecast_and_the_day_it_runs_out(books, clock):
    clock("2026-11-11T00:00Z")
    books.configure(RATE + 'budget = [{ team = "*", amount = 1000, thresholds = [0.25, 0.4, 0.9] }, { amount = 500 }]')
    report = books.ingest(jobs("1 a 1 11-01 240", "2 b 1 11-01 24")).ledger.budget()
    a, b, fleet = report.rows
    assert shown(a, "spent", "balance", "burn_per_day", "forecast") == ["480.00", "520.00", "48.00", "1440.00"]
    assert (a["runs_out"], a["status"]) == (date(2026, 11, 21), "at_risk")
    assert shown(b, "burn_per_day", "forecast", "runs_out", "status") == ["0.00", "48.00", "None", "ok"]
    assert shown(fleet, "spent", "runs_out", "status") == ["528.00", "2026-11-10", "over"]
    assert [(one.subject, one.severity) for one in report.findings] == [
        ("a at 40%", "warning"),
        ("a", "warning"),
        ("fleet at 100%", "error"),
    ]
    assert [row["team"] for row in books.ledger.budget(team="b").rows] == ["b"]


def test_time_that_is_not_ingested_yet_is_forecast_and_not_taken_as_thrift(books, clock):
    clock("2026-11-25T00:00Z")
    (row,) = books.configure(RATE + "budget = [{ amount = 2000 }]").ingest(jobs("1 a 1 11-01 240")).ledger.budget().rows
    assert shown(row, "burn_per_day", "forecast") == ["48.00", "1440.00"]


def test_a_few_hours_are_too_little_for_a_forecast(books, clock):
    clock("2026-11-01T06:00Z")
    (row,) = books.configure(RATE + "budget = [{ amount = 20 }]").ingest(jobs("1 a 1 11-01 6")).ledger.budget().rows
    assert shown(row, "spent", "forecast", "status") == ["12.00", "None", "ok"]


def test_a_month_that_has_ended_has_no_forecast(books):
    books.configure(RATE + "budget = [{ amount = 1000 }]").ingest(jobs("1 a 1 11-01 360"))
    assert shown(books.ledger.budget("2026-11").rows[0], "forecast", "runs_out", "status") == ["720.00", "None", "ok"]


@pytest.mark.parametrize(("month", "code"), [("2026-11", "unpriced_usage"), ("2026-10", "period_not_ingested")])
def test_unknown_spending_is_not_zero(books, month, code):
    report = (
        books.configure('budget = [{ team = "a", amount = 9 }]')
        .ingest(jobs("1 a 1 11-01 720"))
        .ledger.budget(month, team="a")
    )
    assert (report.rows[0]["spent"], report.rows[0]["status"], [one.code for one in report.findings]) == (
        None,
        None,
        [code],
    )


def test_a_grant_in_gpu_hours_runs_over_months_and_needs_no_rate(books, clock):
    clock("2026-11-11T00:00Z")
    (row,) = books.configure(GRANT).ingest(jobs("1 a 1 10-01 984", "2 b 8 10-20 24")).ledger.budget().rows
    assert (row["spent"], row["forecast"], row["runs_out"]) == (26 * 24, 77 * 24, date(2026, 11, 26))
    assert books.ledger.budget("2026-10").rows[0]["spent"] == 16 * 24
    assert [one.code for one in books.ledger.budget("2026-09").findings] == ["no_budget"]


def test_shared_cost_and_credits_count_and_a_match_narrows(books):
    books.configure(
        RATE
        + """
        team = [{ name = "tools", match = { team = "t" }, spread = "even" }]
        budget = [{ team = "a", amount = 100 }, { name = "L4", match = { gpu_model = "L4" }, amount = 100 }]
    """
    )
    books.ingest(jobs("1 a 1 11-01 10", "2 t 1 11-02 3 L4")).ledger.credit("a", 5, reason="Sorry", month="2026-11")
    assert [row["spent"] for row in books.ledger.budget("2026-11").rows] == [21, 6]
    assert books.ledger.statement("2026-11", team="a").total == 21


def standing(books, month, *keys):
    return {row["team"] or row["name"]: shown(row, *keys) for row in books.ledger.budget(month).rows}


def test_what_is_left_carries_over_and_a_top_up_adds_to_its_month(books):
    books.configure(
        RATE
        + """
        [[budget]]
        team = "*"
        amount = 100
        from = 2026-09-01
        carry_over = true
        top_up = [{ on = 2026-10-20, add = 50, to = "b" }, { on = 2026-11-05, add = 1 }]
    """
    )
    books.ingest(jobs("1 a 1 09-01 10", "2 a 1 10-01 200", "3 b 1 10-01 10", "4 a 1 11-01 1"))
    keys = "budget", "carried_over", "topped_up", "balance"
    assert standing(books, "2026-10", *keys) == {
        "a": ["180.00", "80.00", "0.00", "-220.00"],
        "b": ["250.00", "100.00", "50.00", "230.00"],
    }
    # An overspent month takes nothing from the next, and a team with no usage keeps its balance.
    assert standing(books, "2026-11", *keys) == {
        "a": ["101.00", "0.00", "1.00", "99.00"],
        "b": ["331.00", "230.00", "1.00", "331.00"],
    }


def test_an_allocation_carries_over_into_one_that_follows_it(books):
    budget = '[[budget]]\nname = "{}"\nteam = "a"\nper = "period"\ngpu_hours = 100\nfrom = 2026-{}\nuntil = 2026-{}\n'
    first = budget.format("NSF", "09-01", "10-15") + "carry_over = true\n"
    books.configure(first + budget.format("other", "10-15", "12-01") + budget.format("NSF", "10-15", "12-01"))
    books.ingest(jobs("1 a 1 10-14 30", "2 a 1 11-01 1"))
    rows = books.ledger.budget("2026-11").rows
    assert [(row["name"], row["budget"], row["spent"]) for row in rows] == [("other", 100, 7), ("NSF", 176, 7)]


def test_a_department_has_one_budget_for_all_the_teams_under_it(books):
    books.configure(
        RATE
        + """
        department = [{ name = "ml", teams = ["a", "b"], parent = "science" }, { name = "science", teams = ["c"] }]
        budget = [{ department = "*", amount = 100 }, { name = "hours", department = "science", gpu_hours = 50 }]
    """
    )
    books.ingest(jobs("1 a 1 11-01 1", "2 b 1 11-01 2", "3 c 1 11-01 4", "4 d 1 11-01 8"))
    books.ledger.credit("b", 3, reason="Sorry", month="2026-11")
    assert standing(books, "2026-11", "department", "spent") == {
        "ml": ["ml", "3.00"],
        "science": ["science", "11.00"],
        "hours": ["science", "7.0"],
    }
    assert books.ledger.budget("2026-11", team="a").rows == []


TWO_ACCOUNTS = """
usage_factor = [{ qos = "normal", factor = 1 }]
team = [{ name = "lab", match = { account = "*" } }]
cost_centre = [{ team = "lab", name = "NSF", match = { account = "a" } }, { team = "lab", name = "NIH" }]
budget = [
    { name = "a", match = { account = "a" }, amount = 100 },
    { name = "b", match = { account = "b" }, amount = 100 },
    { name = "NSF", match = { cost_centre = "NSF" }, amount = 100 },
    { name = "units", match = { account = "a" }, service_units = 1000 },
    { name = "hours", gpu_hours = 100 },
]
"""


@pytest.fixture
def lab(books):
    """Account a has 10 hours, which are 100 service units and cost 20.00, and account b has 30 hours."""
    both = job(1, 0, 10 * HOUR, 10), job(2, 0, 30 * HOUR, 1, account="b", nodes="n2")
    return books.configure(RATE + TWO_ACCOUNTS).ingest(records(*both))


def spent(books):
    return [float(row["spent"]) for row in books.ledger.budget("2026-11").rows]


def test_a_credit_reaches_the_budgets_and_the_cost_centre_of_the_usage_that_it_refunds(lab):
    assert spent(lab) == [20, 60, 20, 100, 40]
    lab.ledger.close("2026-11", force="A test")
    lab.ledger.credit("lab", 5, reason="A bad node", month="2026-11", where="workload=1")
    assert spent(lab) == [15, 60, 15, 75, 37.5]
    assert amounts(lab.ledger.statement("2026-12"), "credit", by="cost_centre") == {"NSF": "-5.00"}
    with pytest.raises(InputError, match="No usage that lab pays for in 2026-11 fits"):
        lab.ledger.credit("lab", 5, reason="A slip", month="2026-11", where="workload=3")


def test_a_credit_for_no_particular_usage_goes_where_the_teams_money_went(lab):
    lab.ledger.credit("lab", 8, reason="Goodwill", month="2026-11")
    assert spent(lab) == [18, 54, 18, 100, 40]


def test_a_refund_frees_every_kind_of_budget(lab):
    lab.ledger.reassign("1", refund=True, reason="An outage")
    assert spent(lab) == [0, 60, 0, 0, 30]


def test_service_units_that_are_not_known_are_not_taken_as_unspent(lab):
    report = lab.configure('budget = [{ team = "a", service_units = 9 }]').ledger.budget("2026-11")
    assert (report.rows[0]["spent"], report.findings[0].code) == (None, "usage_factor_unknown")
