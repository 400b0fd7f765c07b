import re
import shutil
import subprocess
from html import escape

import pytest
from playwright.sync_api import sync_playwright

from gpuledger import InputError
from gpuledger.books.exports.html.statement_chart import daily_chart
from gpuledger.books.exports.html.statement_page import statement_html
from gpuledger.model.results.statements import split_by_team
from tests.books.exports.statements import ODD_NAMES, ledger_of, line, november, odd_names, statement
from tests.testbed.servers import require


def words(one):
    body = statement_html(one).partition("<body>")[2]
    return " ".join(re.sub("<[^>]+>", " ", body).split())


def test_a_teams_page_holds_its_own_figures_alone():
    text = words(split_by_team(november())["vision"])
    for expected in (
        "Closed Number GPU-2026-11-001",
        "$352.00 Last month $100.00 (+252.0% since)",
        "60.00 60.00 $3.50 $210.00",
        "October 2026 +2.00 $7.00",
        "Subtotal -$18.00",
        "CC-1 $212.00 CC-2 $140.00",
        "train-0 25.0 50% 90% $10.00",
        "90.0% coverage",
        "5e" * 32,
    ):
        assert expected in text
    assert not re.search(r"nlp|tools|496\.83", text)


def test_a_sole_cost_centre_is_in_the_heading():
    assert "Cost centre CC-3 Time zone" in words(split_by_team(november())["nlp"])


def test_the_months_page_leads_with_the_teams():
    text = words(november(forced_reason="Audit on Friday"))
    assert text.index("vision GPU-2026-11-001 100.0 90% $100.00 $352.00") < text.index("100.00 100.00 $3.50 $350.00")
    assert "≈$3.333333" in text
    assert "Audit on Friday" in text


def test_open_and_provisional_months_are_marked():
    assert "Not final" in words(november(closed=False))
    running = words(november(closed=False, provisional=True))
    assert "Provisional" in running
    assert "since)" not in running
    assert not re.search("Not final|Provisional", words(november()))


def test_a_month_with_nothing():
    assert "¥0" in words(statement([], currency="JPY", previous_total=None))


def test_bars_are_to_scale():
    chart = daily_chart(statement([line("a", "60.00", 2.0, "30"), line("b", "20.00", 2.0, "10", gpu_model="L4")]))
    levels = {label: y for y, label in chart.grid_lines}
    assert [bar.y for bar in chart.bars] == pytest.approx([levels["$30"], levels["$40"]] * 2, abs=0.11)
    assert [bar.x + chart.bar_width / 2 for bar in chart.bars[::2]] == pytest.approx(
        [x for x, day in chart.days if day.day in (2, 3)], abs=0.2
    )


def test_free_hours_and_many_models_are_charted():
    chart = daily_chart(statement([line("a", "0.00", 1.0 + index, "0", gpu_model=f"m{index}") for index in range(8)]))
    assert (chart.title, chart.series) == ("Billed GPU-hours by day", ["m7", "m6", "m5", "m4", "Others"])
    assert chart.bars[4].title == "2026-11-02, Others: 5.0 h"


def test_each_team_gets_a_file_whatever_its_name(books, tmp_path):
    ledger = ledger_of(books, odd_names())
    paths = ledger.write_statement("2026-11", tmp_path / "new/folder", each_team=True)
    assert sorted(paths) == sorted((tmp_path / "new/folder").iterdir())
    assert len({path.name.lower() for path in paths}) == len(ODD_NAMES) + 1
    assert all(re.fullmatch(r"2026-11[-\w.]{0,80}\.html", path.name, re.ASCII) for path in paths)
    assert f"<h1>{escape(ODD_NAMES[1])}</h1>" in paths[2].read_text()
    assert not any("\x00" in path.read_text() for path in paths)
    with pytest.raises(InputError, match="not both"):
        ledger.write_statement("2026-11", tmp_path, team="nlp", each_team=True)


def test_in_a_browser_and_on_paper(closed_books, tmp_path):
    require("chromium")
    require("pdftotext")
    (tmp_path / "odd.html").write_text(statement_html(odd_names()))
    (real,) = closed_books.ledger.write_statement("2026-11", tmp_path / "vision.html", team="vision")
    closed = closed_books.ledger.statement("2026-11", team="vision")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "odd.html").as_uri())
        assert len(requests) == 1
        assert page.locator("script").count() == 0
        assert ODD_NAMES[1] in page.inner_text("body")
        # The width inside A4's margins.
        page.set_viewport_size({"width": 672, "height": 1000})
        page.emulate_media(media="print")
        assert page.evaluate("document.documentElement.scrollWidth") == 672
        page.goto(real.as_uri())
        for paper in ("A4", "Letter"):
            printed = subprocess.check_output(["pdftotext", "-", "-"], input=page.pdf(format=paper)).decode()
            assert printed.count("\f") <= 2
            assert f"${closed.total:,}" in printed
            assert closed.checksum in printed
