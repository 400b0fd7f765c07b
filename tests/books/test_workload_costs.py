"""Statements that say who spent the money, and how other totals relate to them."""

import re

import openpyxl
import pytest

from gpuledger import Period
from gpuledger.books.exports import workbook
from gpuledger.books.exports.html.statement_page import statement_html
from tests.books.exports.statements import exported
from tests.books.exports.test_statement_page import words
from tests.books.exports.test_tables import sheets
from tests.books.months import NOVEMBER, RATE, jobs
from tests.scenario import HOUR, Sacct

FORMULA, MARKUP = "=1+1", "<b>ann</b>"


def sacct(*runs):
    """Runs of one GPU, each as its id, account, first and last hour, user and name."""
    records = Sacct()
    records.lines[0] += "|User|JobName"
    for job, account, start, end, user, name in runs:
        records.run(job, start * HOUR, end * HOUR, account=account).lines[-1] += f"|{user}|{name}"
    return records


@pytest.fixture
def spent(books):
    """Team a has a sweep of 12 small runs by two users, and one large job."""
    sweep = [(n + 1, "a", 0, 1, MARKUP if n < 9 else "bo", FORMULA) for n in range(12)]
    return books.configure(RATE).ingest(sacct(*sweep, (20, "a", 0, 5, "bo", "train"), (21, "b", 0, 2, "cy", "secret")))


@pytest.mark.parametrize("closed", [False, True])
def test_a_teams_statement_names_its_users_and_jobs(spent, closed):
    if closed:
        spent.ledger.close("2026-11", force="It is a short test.")
    statement = spent.ledger.statement("2026-11", team="a")
    own = statement.teams[0]
    assert [(one.name, one.workloads, one.cost) for one in own.users] == [(MARKUP, 9, 18), ("bo", 4, 16)]
    assert [(one.name, one.users, one.cost) for one in own.jobs] == [
        (FORMULA, [MARKUP, "bo"], 24),
        ("train", ["bo"], 10),
    ]
    text = words(statement)
    assert "Workload User Held hours Cost 20 train bo 5.0 $10.00" in text
    assert MARKUP not in statement_html(statement) and "secret" not in text


def test_the_spreadsheet_has_every_workload_as_it_was_billed_and_shows_no_empty_column(spent, tmp_path):
    spent.ledger.close("2026-11", force="It is a short test.")
    spent.ingest(sacct((30, "a", 0, 9, "bo", "late"))).ledger.export(
        "xlsx", tmp_path / "a.xlsx", months="2026-11", team="a"
    )
    rows = sheets(tmp_path / "a.xlsx")["Workloads"]
    assert (len(rows), sum(row["cost"].value for row in rows)) == (13, 34)
    assert (rows[1]["job_name"].value, rows[1]["job_name"].data_type) == (FORMULA, "s")
    for sheet in openpyxl.load_workbook(tmp_path / "a.xlsx"):
        hidden = {n for one in sheet.column_dimensions.values() if one.hidden for n in range(one.min, one.max + 1)}
        empty = {cells[0].column for cells in sheet.columns if all(cell.value is None for cell in cells[1:])}
        assert empty == hidden
    rows, result = exported(spent.ledger, "csv", months="2026-11", view="workloads")
    assert (len(rows), rows[1]["job_name"], result.findings[0].code) == (14, "'" + FORMULA, "part_of_statement")


def test_the_workloads_of_many_months_take_several_sheets(books, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MOST_ROWS", 4)
    books.configure(RATE).ingest(
        jobs(*(f"{month}{n} a 1 {month}-05 1" for month in ("09", "10", "11") for n in (1, 2)))
    )
    books.ledger.export("xlsx", tmp_path / "all.xlsx")
    found = sheets(tmp_path / "all.xlsx")
    assert [len(found[name]) for name in ("Workloads", "Workloads 2")] == [4, 2]


def test_statements_say_what_was_reassigned_without_naming_the_other_team(spent):
    spent.ledger.reassign("20", team="b", reason="Wrong <account>")
    spent.ledger.reassign("1", refund=True, reason="Outage")
    a, b = (words(spent.ledger.statement("2026-11", team=team)) for team in "ab")
    assert "20 was moved to another team (reassignment 1): Wrong &lt;account&gt;." in a
    assert "1 was refunded (reassignment 2): Outage." in a and "Outage" not in b
    assert "20 was moved to b (reassignment 1)" in b
    assert re.search(r"refunded · line \S+ 1.00 1.00 \$0.00 \$0.00", a)


def test_a_department_sees_only_the_workloads_of_its_own_time(books):
    books.configure(
        RATE + 'department = [{ name = "x", teams = ["a"], until = 2026-11-10 }, '
        '{ name = "y", teams = ["a"], from = 2026-11-10 }]'
    )
    table = sacct((1, "a", 0, 1, "ann", "early"), (2, "a", 400, 402, "bo", "late"))
    own = books.ingest(table).ledger.statement("2026-11", department="y", team="a").teams[0]
    assert [(one.name, one.cost) for one in (*own.users, *own.jobs)] == [("bo", 4), ("late", 4)]


def test_a_report_of_a_month_says_how_it_relates_to_the_statement(books):
    def note(during=NOVEMBER, **options):
        return ledger.report(during, **options).statement_note

    ledger = books.configure(RATE).ingest(jobs("1 a 1 11-05 10", "2 b 1 11-06 5")).ledger
    assert note() == "The open statement has the same total."
    ledger.credit("a", 3, reason="Outage", month="2026-11")
    assert note().endswith("The open statement adds any credits.")
    ledger.close("2026-11")
    books.ingest(jobs("3 a 1 11-07 4"))
    assert note() == (
        "The closed statement comes to $27.00. Late data or corrections have added $8.00 since the close, which a "
        "later statement adjusts. The statement also has -$3.00 for credits."
    )
    assert note(where="team=b") == "The closed statement has the same total."
    assert "a part of the month's usage" in note(where="workload=1") and "another way" in note(rate=1)
    assert note(Period(start="2026-11-01", end="2026-11-20")) is None
