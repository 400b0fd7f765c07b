"""However a table was saved, it gives the clean table's runs."""

import io
import zipfile
from datetime import UTC, timedelta

import pytest

from gpuledger.model.runs import RUN_SCHEMA, gres_in
from tests.sources.tables.tables import BERLIN, HEADER, JOBS, at, ms, read, runs, text, workbook

CLEAN = text()


def test_the_clean_table():
    batch, findings = read(CLEAN, table="lab")
    first, second, third, waiting = batch.runs.to_pylist()
    assert (batch.cluster, batch.runs.schema, findings) == ("default", RUN_SCHEMA, [])
    assert batch.covered == (ms("2026-11-02 00:00+01:00"), ms("2026-11-14 00:00+01:00"))
    assert first == {
        "table": "lab",
        "job": "12",
        "raw_id": "12",
        "submitted_ms": ms("2026-11-02 06:45Z"),
        "eligible_ms": ms("2026-11-02 06:45Z"),
        "start_ms": ms("2026-11-02 07:00Z"),
        "end_ms": ms("2026-11-02 17:00Z"),
        "finished": True,
        "time_limit_ms": None,
        "state": "COMPLETED",
        "user": "ana",
        "account": "",
        "team": "vision",
        "partition": "",
        "qos": "",
        "reservation": "",
        "nodes": "",
        "gres": '[["gpu","H100",8.0]]',
        "tasks": 1,
        "suspended_ms": None,
        "doubts": None,
        "listed_from_ms": None,
        "listed_until_ms": None,
        "job_name": None,
        "wckey": None,
        "billing": None,
        "utilization": 6500,
    }
    assert (second["team"], gres_in(second["gres"])) == ("Büro, Süd", (("gpu", "A100", 0.5),))
    assert (third["team"], third["utilization"], third["eligible_ms"]) == ("", None, None)
    assert [waiting[key] for key in ("state", "finished", "start_ms", "end_ms")] == ["PENDING", False, None, None]


def with_column(name, spell, title=None):
    position = HEADER.index(name)
    rows = [list(row) for row in [HEADER, *JOBS]]
    rows[0][position] = title or name
    for row in rows[1:]:
        row[position] = row[position] if row[position] == "" else spell(row[position])
    return rows


def percent_cells(book):
    for cell in book["Jobs"]["I"][1:]:
        cell.number_format = "0.0%"


def with_saved_formula():
    source = zipfile.ZipFile(io.BytesIO(workbook(lambda book: book["Jobs"].cell(2, 3, "=2*4"))))
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</f><v />", b"</f><v>8</v>"))
    return out.getvalue()


def hidden_copy(book):
    book.copy_worksheet(book["Jobs"]).sheet_state = "hidden"


def serial(moment):
    return f"{(moment - at('1899-12-30')) / timedelta(days=1):.6f}"


FORMS = {
    "decimal commas": text(delimiter=";", number=lambda number: str(number).replace(".", ",")),
    "tabs": text(delimiter="\t"),
    "pipes": text(delimiter="|"),
    "sep line": "sep=^\n" + text(delimiter="^"),
    "crlf": text(newline="\r\n"),
    "cr": text(newline="\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "titles": "GPU jobs; November, 2026\nTeam,all\n\n" + CLEAN,
    "empty rows and columns": text([[], ["", *HEADER, ""], [""] * 11, *(["", *job, ""] for job in JOBS), []]),
    "repeated header": text([HEADER, *JOBS[:2], ["Page 2"], HEADER[::-1], *(job[::-1] for job in JOBS[2:])]),
    "other header": text(
        [["Job ID", " TEAM", "GPUs", "Start time", "End", "User", "GPU\xa0Model", *HEADER[7:]], *JOBS]
    ),
    "padding": text(time=lambda moment: f"\xa0{moment} ", number=lambda number: f" {number}\xa0"),
    "two-line cell": text([[*HEADER, "note"], *([*job, 'a\n"b"'] for job in JOBS)]),
    "thousands": text(with_column("gpus", "{:,}".format)),
    "thousands by space": text(with_column("gpus", lambda gpus: f"{gpus:,}".replace(",", "\u202f"))),
    "thousands by dot": text(delimiter=";", number=lambda number: f"{number:,}".translate({44: 46, 46: 44})),
    "float ids": text(with_column("job", float)),
    "guarded ids": text(with_column("job", '="{}"'.format)),
    "percent signs": text(with_column("utilization", lambda ratio: f"{ratio * 100:g} %")),
    "percent header": text(with_column("utilization", lambda ratio: ratio * 100, "Utilization (%)")),
    "utc header": text(with_column("start", lambda moment: moment - timedelta(hours=1), "start (UTC)")),
    "null words": CLEAN.replace("4,,,cy", "4,NULL,n/a,cy"),
    "offsets": text(time=lambda moment: moment.replace(tzinfo=BERLIN).isoformat()),
    "utc": text(time=lambda moment: f"{moment.replace(tzinfo=BERLIN).astimezone(UTC):%F %T} UTC"),
    "unix seconds": text(time=lambda moment: f"{moment.replace(tzinfo=BERLIN).timestamp():.0f}"),
    "unix milliseconds": text(time=lambda moment: f"{moment.replace(tzinfo=BERLIN).timestamp():.0f}000"),
    "serials": text(time=serial),
    "xlsx": workbook(),
    "xlsx of text": workbook(Jobs=[HEADER, *([str(cell) for cell in job] for job in JOBS)]),
    "xlsx with a cover": workbook(
        About=[["Jobs", "November"]], Jobs=[["Title"], [], *(["", *r] for r in [HEADER, *JOBS])]
    ),
    "xlsx with percent cells": workbook(percent_cells, Jobs=with_column("utilization", float, "utilization %")),
    "xlsx with a formula": with_saved_formula(),
    "xlsx with a hidden copy": workbook(hidden_copy),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    assert runs(FORMS[form]) == runs(CLEAN)


@pytest.mark.parametrize(
    "spelling",
    [
        "%d.%m.%Y %H:%M",
        "%d.%m.%y, %H.%M Uhr",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y %I:%M:%S%p",
        "%d/%m/%Y %H:%M:%S",
        "%d-%m-%Y %H:%M",
        "%Y/%m/%d %H:%M",
        "%d %b %Y %H:%M",
        "%d-%b-%y %H:%M",
        "%A, %B %d, %Y at %I:%M %p",
        "%a %b %d %H:%M:%S CET %Y",
        "%a, %d %b %Y %H:%M:%S +0100",
        "%Y-%m-%d %H:%M:%S.000+01",
        "%Y%m%dT%H%M%S",
        "%Y%m%d%H%M",
    ],
)
def test_spellings_of_time(spelling):
    assert runs(text(time=lambda moment: moment.strftime(spelling))) == runs(CLEAN)


@pytest.mark.parametrize(
    "footer", ["Total,,1036.5,,,,,,", ",Grand total,1036.5", ",,1036.5,,,,,,0.8", "Exported by ana, 5 Nov", "4 rows"]
)
def test_a_footer_is_named_and_not_billed(footer):
    batch, (finding,) = read(CLEAN + footer)
    assert batch.runs.to_pylist() == runs(CLEAN)
    assert finding.code == "table_rows_not_jobs"
    assert "line 6" in finding.message


def test_own_names_beat_standard_ones():
    content = text([["ID", *HEADER[1:], "job"], *([*job, "train"] for job in JOBS)])
    assert runs(content, columns={"job": "id"}) == runs(CLEAN)


def test_a_named_sheet():
    content = workbook(October=[HEADER, JOBS[0]], November=[HEADER, *JOBS])
    assert runs(content, sheet="november") == runs(CLEAN)


def test_a_merged_team_stands_for_its_rows():
    content = workbook(lambda book: book["Jobs"].merge_cells("B2:B4"))
    assert [run["team"] for run in runs(content)] == ["vision", "vision", "vision", "nlp"]
