import os
import subprocess
from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

from tests.books.exports.statements import ODD_NAMES, exported, ledger_of, line, november, odd_names, statement, sums
from tests.testbed.servers import require

VALIDATOR = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuledger-tests/focus-validator")
# Without these, the validator skips the rules for the columns that each feature brings.
FEATURES = "ACCOUNT_NAMING NEGOTIATED_PRICING PUBLIC_PRICE_LIST SUB_ACCOUNT UNIT_PRICING USAGE_MEASUREMENT"


def broken_and_passed_rules(path):
    program = VALIDATOR / "bin/focus-validator"
    require(str(program))
    # It opens its own files, and writes its log, by relative paths.
    (path.parent / "focus_validator").symlink_to(next(VALIDATOR.glob("lib/*/site-packages/focus_validator")))
    features = ",".join(f"{name}_SUPPORTED" for name in FEATURES.split())
    options = ["--validate-version=1.2", "--block-download", "--output-type=unittest", "--output-destination=rules.xml"]
    command = [program, f"--data-file={path}", f"--applicability-criteria={features}", *options]
    subprocess.run(command, cwd=path.parent, check=True, capture_output=True, timeout=600)
    cases = ElementTree.parse(path.parent / "rules.xml").iter("testcase")
    verdicts = {case.get("name").split()[0]: {child.tag for child in case} for case in cases}
    broken = {rule for rule, tags in verdicts.items() if tags & {"failure", "error"}}
    return broken, {rule for rule, tags in verdicts.items() if not tags}


def test_a_closed_month_passes_the_finops_validator(closed_books, tmp_path):
    closed = closed_books.ledger.statement("2026-11")
    assert {one.kind for one in closed.lines} == {"usage", "adjustment", "credit"}
    assert {one.charge for one in closed.lines} == {"gpus", "unused", "shared", "idle", None}
    rows, _ = exported(closed_books.ledger, "focus", months="2026-11")
    assert sums(rows, "InvoiceId", "BilledCost") == {team.number: str(team.total) for team in closed.teams}

    assert {(row["HostProviderName"], row["ServiceProviderName"]) for row in rows} == {(closed.issuer, closed.issuer)}

    closed_books.ledger.export("focus", tmp_path / "focus.csv", months="2026-11")
    broken, passed = broken_and_passed_rules(tmp_path / "focus.csv")
    # It wants InvoiceId both empty (004) and filled (005) in every row.
    assert broken == {"InvoiceId-C-004-C"}
    assert len(passed) > 200


def test_billed_cost_is_the_statement_and_other_costs_are_products(books):
    rows, _ = exported(ledger_of(books, november()), "focus")
    assert list(sums(rows, "InvoiceId", "BilledCost").values()) == ["352.00", "84.83", "0.00", "60.00"]
    metered = [row for row in rows if row["ListUnitPrice"]]
    assert len(metered) == 10
    for row in metered:
        for cost in ("List", "Contracted"):
            assert Decimal(row[f"{cost}Cost"]) == Decimal(row[f"{cost}UnitPrice"]) * Decimal(row["PricingQuantity"])
    assert [rows[0][name] for name in ("ListCost", "ContractedCost", "BilledCost")] == ["120.0", "105.0", "105.00"]


def test_corrections_are_charged_to_the_month_that_they_correct(books):
    rows, _ = exported(ledger_of(books, november()), "focus", team="vision")
    names = "ChargeCategory", "ChargeClass", "ChargePeriodStart", "BilledCost"
    assert [tuple(row[name] for name in names) for row in rows[-3:]] == [
        ("Adjustment", "", "2026-10-31T23:00:00Z", "20.00"),
        ("Usage", "Correction", "2026-09-30T22:00:00Z", "7.00"),
        ("Credit", "Correction", "2026-09-30T22:00:00Z", "-25.00"),
    ]


def test_the_day_that_the_clocks_go_back_has_25_hours(books):
    october = statement([line("nlp", "25.00", 25.0, "1")], "2026-10", closed=False, days=(25,))
    (row,), _ = exported(ledger_of(books, october), "focus")
    assert (row["ChargePeriodStart"], row["ChargePeriodEnd"]) == ("2026-10-24T22:00:00Z", "2026-10-25T23:00:00Z")
    assert (row["InvoiceId"], row["x_StatementStatus"]) == ("", "open")


def test_a_loader_that_guesses_types_finds_decimals_and_text(books):
    yen = statement([line("nlp", "700", 2.0, "350", cost_centre="4711")], currency="JPY")
    rows, _ = exported(ledger_of(books, yen), "focus")
    assert (rows[0]["BilledCost"], rows[0]["BillingAccountId"]) == ("350.0", "cost-centre/4711")


def test_names_stay_text(books):
    rows, _ = exported(ledger_of(books, odd_names()), "focus")
    assert rows[0]["SubAccountId"] == "'" + ODD_NAMES[0]
