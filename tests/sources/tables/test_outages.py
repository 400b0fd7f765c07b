"""Tables of outages, as people save them."""

import pytest

import gpuledger
from gpuledger.sources.tables import outages
from tests.scenario import DAY, Recording, period

HEADER, FAN = "node,start,end,cause", "n1,2026-11-02 01:00,2026-11-02 03:00,fan"


def read(books, text, **options):
    report = books.ingest(Recording([text]), **options).ledger.reliability(period(0, DAY))
    return [(row.node, row.down_hours) for row in report.nodes], [row.cause for row in report.causes]


@pytest.mark.parametrize(
    "text",
    [
        f"Repair log\n\n{HEADER}\n\n{FAN}\n{HEADER}\n{FAN}\nTotal,,,2\nExported on Monday",
        "Reason;Hostname;Start (UTC);Resolved;Ticket\r\nfan;n1;02.11.2026 01:00;02.11.2026 03:00;17",
        "NODE\tFROM\tTO\tCAUSE\n n1 \t2 Nov 2026 1:00 am\t2026-11-02T04:00:00+01:00\t\x1b[31mfan\x1b[0m",
    ],
)
def test_a_table_as_people_save_it(books, text):
    assert read(books, text) == ([("n1", 2)], ["fan"])
    assert {finding.code for finding in books.last.findings if finding.severity != "info"} == set()


def test_a_workbook_with_a_host_list(books, tmp_path):
    from datetime import datetime

    import xlsxwriter

    with xlsxwriter.Workbook(tmp_path / "log.xlsx", {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        workbook.add_worksheet("Notes").write_row(0, 0, ["Kept by", "operations"])
        sheet = workbook.add_worksheet("Log")
        sheet.write_row(0, 0, ["Node", "Start", "End"])
        sheet.write_row(1, 0, ["n[1-2]", *(datetime.fromisoformat(f"2026-11-02T0{hour}:00") for hour in (1, 3))])
    books.ledger.ingest(tmp_path / "log.xlsx")
    assert [(row.node, row.down_hours) for row in books.ledger.reliability().nodes] == [("n1", 2), ("n2", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node,start,cause\nn1,2026-11-02 01:00,fan", "lacks the column end"),
        (HEADER, "has no outages"),
        (f"{HEADER}\nn1,2026-11-02 04:00,2026-11-02 03:00,", "line 2: end .* is before start"),
        (f"{HEADER}\n,2026-11-02 01:00,,fan", "line 2: node is empty"),
        (f"{HEADER}\nn2,,,fan\n{FAN}", "line 2: it has no start"),
        (f"{HEADER}\nn1,soon,2026-11-02 03:00,fan", "line 2: start 'soon' is not a time"),
        (f"{HEADER}\nn1,2049-01-01 01:00,,", "has not come yet"),
        (f"{HEADER}\nn1,2026-11-02 01:00", "has 2 cells where the header has 4"),
        (f"{HEADER}\nn1,01/02/2026 01:00,01/02/2026 03:00,", "--date-order"),
        ("id,group,node,start,end\n1,a,n1,2026-11-02 01:00,2026-11-02 03:00", "jobs or one of outages"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_whole(books, text, message):
    with pytest.raises(gpuledger.SourceError, match=message):
        books.ingest(Recording([text]))
    assert not books.ledger._store.exists() or books.ledger.ingests() == []


def test_a_column_that_is_mapped_says_that_the_table_is_one_of_outages(books):
    text = "team,box,start,end\nnetwork,n1,2026-11-02 01:00,2026-11-02 03:00"
    assert read(books, text, columns={"node": "box"}) == ([("n1", 2)], ["not given"])


def test_too_many_outages_are_refused(books, monkeypatch):
    monkeypatch.setattr(outages, "MAX_OUTAGES", 3)
    with pytest.raises(gpuledger.SourceError, match="over 3 outages"):
        books.ingest(Recording([HEADER, FAN.replace("n1", "n[1-4]")]))
