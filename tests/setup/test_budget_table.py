"""Budgets from a CSV file, as people save it."""

from datetime import date
from decimal import Decimal

import pytest

from gpuledger.core.errors import InputError
from gpuledger.model.settings.sections.budgets import Budget, TopUp
from gpuledger.setup.load import read_settings

CLEAN = """\
name,team,account,amount,service_units,top_up,from,until,carry_over
NSF,,phys,,250000,,2026-09-15,2027-09-15,yes
NSF,,,,,50000,2026-11-20,,
,vision,,1200.50,,,2026-01-01,2027-01-01,
"""


@pytest.fixture
def read(tmp_path):
    def read(text, entry='per = "period"'):
        (tmp_path / "budgets.csv").write_bytes(text.encode())
        (tmp_path / "settings.toml").write_text(f'[[budget]]\ncsv = "budgets.csv"\n{entry}\n')
        return read_settings(tmp_path / "settings.toml").budget

    return read


def test_rows_become_budgets_and_top_ups(read):
    grant, team = read(CLEAN, 'per = "period"\nthresholds = [0.5]')
    assert grant == Budget(
        name="NSF",
        match={"account": "phys"},
        service_units=250000,
        per="period",
        start=date(2026, 9, 15),
        until=date(2027, 9, 15),
        carry_over=True,
        top_up=(TopUp(on=date(2026, 11, 20), add=Decimal(50000)),),
        thresholds=(0.5,),
    )
    assert (team.team, team.amount, team.carry_over) == ("vision", Decimal("1200.50"), False)


@pytest.mark.parametrize(
    "text",
    [
        "Allocations 2026\n\n" + CLEAN.replace("\n", "\r\n") + "Total,,,1200.50,250000,,,,\n",
        CLEAN.replace(",", ";").replace("1200.50", "1.200,50").replace("250000", "250.000"),
        CLEAN.replace("1200.50", '"$1,200.50"').replace("250000", '"250,000"'),
        CLEAN.replace("service_units", "Service Units").replace("top_up", "Top-up").replace("yes", "TRUE"),
    ],
)
def test_other_forms_give_the_same(read, text):
    assert read(text) == read(CLEAN)


def test_a_top_up_for_one_team_of_a_glob(read):
    (budget,) = read("team,gpu_hours,top_up,from\n*,100,,\nnlp,,20,2026-11-03\n", 'per = "month"')
    assert budget.top_up == (TopUp(on=date(2026, 11, 3), add=Decimal(20), to="nlp"),)


def test_a_row_with_no_name_is_called_after_its_account(read):
    (budget,) = read("account,service_units,top_up,from\nphys,100,,\nphys,,20,2026-11-03\n", 'per = "month"')
    assert (budget.name, len(budget.top_up)) == ("phys", 1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('a,"1,500",,,', "line 2: amount '1,500' could have a thousands separator"),
        ("a,€5,,,", "line 2: amount '€5' is not a number"),
        ("a,0,,,", "line 2: amount '0' is not over 0"),
        ("a,0.125,,,", "line 2: amount 0.125 has more decimals"),
        ("a,5,5,2026-01-01,", "line 2: The row has amount and top_up"),
        ("a,,,,", "line 2: The row has no limit"),
        (",5,,,", "line 2: The row does not say whose"),
        ("a,5,,,\na,6,,2026-03-01,", "line 3: Line 2 gives the same budget"),
        ("nlp,5,,,\nNLP,6,,,", "line 3: The team 'NLP' is 'nlp'"),
        ("a,5,,,2026-02-01\na,,1,2026-03-01,", "line 3: The top-up fits no budget in force on 2026-03-01"),
        ("a,5,,,\na,,1,,", "line 3: A top-up has one day"),
    ],
)
def test_a_bad_row_is_named(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(f"team,amount,top_up,from,until\n{rows}\n", 'per = "month"')


def test_a_table_must_say_what_time_its_limits_are_for(read):
    with pytest.raises(InputError, match="for each month or for the whole period"):
        read(CLEAN, "")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("carry_over = true", "carry_over needs the budget's first month"),
        ("from = 2026-02-01\ntop_up = [{ on = 2026-01-01, add = 1 }]", "on is not among the budget's days"),
        ('team = "a*"\ntop_up = [{ on = 2026-01-01, add = 1, to = "b" }]', "'b' does not have this budget"),
        ("top_up = [{ on = 2026-01-01, add = 1.500 }]", "1.500 has more decimals"),
        ('team = "a"\ndepartment = "b"', "has `team` and `department`"),
    ],
)
def test_mistakes_in_the_settings(tmp_path, entry, message):
    (tmp_path / "settings.toml").write_text(f"[[budget]]\namount = 5\n{entry}\n")
    with pytest.raises(InputError, match=message):
        read_settings(tmp_path / "settings.toml")
