"""CSV, Parquet and xlsx, the choice of months, and how files are written."""

import errno
import json
import stat
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuledger import InputError
from gpuledger.books.exports import workbook
from gpuledger.books.exports.files import whole_file
from tests.books.exports.statements import ODD_NAMES, exported, ledger_of, line, november, odd_names, statement, sums


def test_lines_and_days_as_csv(books):
    ledger = ledger_of(books, november())
    rows, result = exported(ledger, "csv")
    assert sums(rows, "team", "amount") == {"vision": "352.00", "nlp": "84.83", "tools": "0.00", "(platform)": "60.00"}
    credit = rows[4]
    assert (credit["amount"], credit["rate"], credit["corrects"]) == ("-25.00", "", "2026-10")
    assert (result.rows, result.findings) == (13, [])
    days, _ = exported(ledger, "csv", view="days", team="nlp")
    assert [(row["day"], row["charge"], row["billed_gpu_hours"], row["coverage"], row["amount"]) for row in days] == [
        ("2026-11-02", "gpus", "8.333333333", "0.9", "16.66"),
        ("2026-11-02", "unused", "10.0", "", "20.00"),
        ("2026-11-03", "gpus", "8.333333333", "0.9", "16.67"),
        ("2026-11-03", "unused", "10.0", "", "20.00"),
    ]


def test_names_stay_text_in_csv(books):
    rows, _ = exported(ledger_of(books, odd_names()), "csv")
    assert [row["team"] for row in rows][:4] == ["'" + ODD_NAMES[0], *ODD_NAMES[1:3], r"nul\x00, tab\x09 and\x0d=line"]


@pytest.mark.parametrize(("currency", "amount"), [("JPY", "701"), ("USD", "90071992547409.93"), ("KWD", "7.001")])
def test_parquet_keeps_every_digit(books, tmp_path, currency, amount):
    rate = "0.12345678901234"
    ledger = ledger_of(books, statement([line("nlp", amount, 2.0, rate)], currency=currency))
    for view in ("lines", "days", "teams", "months"):
        ledger.export("parquet", tmp_path / view, view=view)
        column = pq.read_table(tmp_path / view)["amount" if view in ("lines", "days") else "total"]
        assert str(sum(column.to_pylist())) == amount
    assert pq.read_table(tmp_path / "lines")["rate"].to_pylist() == [Decimal(rate)]
    assert pq.read_table(tmp_path / "days").schema.field("day").type == pa.date32()


def sheets(path):
    book = openpyxl.load_workbook(path)
    assert all(sheet.freeze_panes == "A2" for sheet in book)
    return {
        sheet.title: [{head.value: cell for head, cell in zip(sheet[1], row, strict=True)} for row in [*sheet.rows][1:]]
        for sheet in book
    }


def test_a_workbook_has_real_numbers_and_dates(books, tmp_path):
    ledger_of(books, november()).export("xlsx", tmp_path / "gpus.xlsx")
    found = sheets(tmp_path / "gpus.xlsx")
    assert list(found) == ["Months", "Teams", "Lines", "Days", "Workloads", "Notes"]
    assert sum(row["amount"].value for row in found["Lines"]) == pytest.approx(496.83)
    assert found["Lines"][0]["amount"].number_format == "#,##0.00"
    assert found["Days"][0]["day"].value.date() == date(2026, 11, 2)
    assert found["Days"][0]["effective_gpu_hours"].value is None
    assert found["Months"][0]["starts_at"].value == datetime.fromisoformat("2026-10-31T23:00")


def test_names_stay_text_in_a_workbook(books, tmp_path):
    ledger_of(books, odd_names()).export("xlsx", tmp_path / "gpus.xlsx")
    cells = [row["team"] for row in sheets(tmp_path / "gpus.xlsx")["Lines"]]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells][:3] == ODD_NAMES[:3]


def test_too_many_rows_for_a_sheet(books, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MOST_ROWS", 12)
    with pytest.raises(InputError, match="use parquet"):
        ledger_of(books, november()).export("xlsx", tmp_path / "gpus.xlsx")
    assert not (tmp_path / "gpus.xlsx").exists()


@pytest.mark.parametrize(
    ("months", "expected"),
    [
        ((), ["2026-01", "2026-11", "2026-12"]),
        ("2026-2..2099-12", ["2026-11", "2026-12"]),
        (["2026-12", "2026-01", "2026-01..2026-10"], ["2026-01", "2026-12"]),
        ("2026-05", ["2026-05"]),
    ],
)
def test_the_choice_of_months(books, months, expected):
    held = [statement([line("nlp", "7.00", 2.0, "3.50")], month) for month in ("2026-01", "2026-11", "2026-12")]
    _, result = exported(ledger_of(books, *held), "csv", months=months)
    assert result.months == expected
    assert ("month_empty" in [finding.code for finding in result.findings]) == (months == "2026-05")


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("jornal", {}, "Did you mean 'journal'"),
        ("journal", {}, "needs --month"),
        ("csv", {"months": "November"}, "not a month"),
        ("csv", {"months": "2026-11..2026-01"}, "Write 2026-01..2026-11"),
        ("csv", {"months": "2020-01..2020-03"}, "no data for these months"),
        ("csv", {"team": "vison"}, "Did you mean 'vision'"),
        ("csv", {"view": "day"}, "Did you mean 'days'"),
        ("xlsx", {"view": "days"}, "for csv and parquet"),
        ("warehouse", {}, "Leave out --out"),
    ],
)
def test_bad_arguments_leave_the_file_alone(books, tmp_path, kind, options, said):
    (tmp_path / "out").write_text("before")
    with pytest.raises(InputError, match=said):
        ledger_of(books, november()).export(kind, tmp_path / "out", **options)
    assert (tmp_path / "out").read_text() == "before"


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "out"
    path.write_text("before")
    path.chmod(0o600)
    with pytest.raises(InputError, match="No space"), whole_file(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert {one.name: one.read_text() for one in tmp_path.iterdir()} == {"out": "before"}
    (tmp_path / "link").symlink_to(path)
    with whole_file(tmp_path / "link") as file:
        file.write(b"after")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("after", 0o600)


def test_paths_that_cannot_be_written(books, tmp_path):
    books.path.mkdir()
    (books.path / "catalog").write_text("the books")
    for path, said in ((tmp_path, "directory"), (tmp_path / "no/out", "No such"), (books.path / "catalog", "ledger's")):
        with pytest.raises(InputError, match=said):
            ledger_of(books, november()).export("csv", path)


def test_the_command(closed_books, run, tmp_path):
    common = "--month", "2026-11", "--ledger", closed_books.path, "--config", closed_books.config
    piped = run("export", "csv", *common)
    summary = json.loads(run("export", "csv", *common, "--out", "lines.csv", "--format", "json").stdout)
    assert piped.stdout == (tmp_path / "lines.csv").read_text()
    assert f"Wrote {summary['rows']} rows for 2026-11" in piped.stderr
    assert (summary["destination"], summary["open_months"]) == ("lines.csv", [])
    assert "--out" in run("export", "xlsx", *common, expect=2).stderr
