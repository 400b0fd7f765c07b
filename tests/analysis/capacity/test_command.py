import csv
import json
import os
import shutil

import pytest

from gpuledger import InputError, Period
from gpuledger.books.exports.html import charts
from gpuledger.cli.capacity_tables import sparkline
from tests.analysis.capacity.fleets import codes, inventory, pending, plan
from tests.scenario import DAY, HOUR, Books, Recording, Sacct

MARKUP = "</script><img src=x onerror=alert(1)><b>"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    recording = Recording().gpu(0, 0, 2 * HOUR, "a/p", util=0, model=MARKUP, node="<i>n").gpu(1, 0, HOUR, util=80)
    books = Books(tmp_path_factory.mktemp("fleet"), 'quota = [{ team = "a", gpus = 1 }]\nrate = [{ per_gpu_hour = 2 }]')
    return books.ingest(pending(recording, "b/w", 0, HOUR, 1))


def test_the_formats(fleet, run):
    common = [
        "capacity",
        "--ledger",
        fleet.path,
        "--config",
        fleet.config,
        "--from",
        "2026-11-02",
        "--to",
        "2026-11-03",
    ]
    document = json.loads(run(*common, "--format", "json").stdout)
    assert (document["peak_held_gpus"], document["mean_held_gpus"], len(document["hours"])) == (1, 1, 24)
    assert (document["hours"][0]["hour"], document["reclaim"]["idle_cost"]) == ("2026-11-02T00:00:00Z", "4.00")
    rows = list(csv.DictReader(run(*common, "--by", "cluster", "--format", "csv").stdout.splitlines()))
    assert [row["held_gpus"] for row in rows[:3]] == ["1.0", "1.0", ""]
    short, long = run(*common).stdout, run(*common, "--details").stdout
    assert "Held GPUs were idle for 2 GPU-hours in all, worth $4.00." in short
    assert (short.count("gpu_model"), "verdict" in short, "at quota" in short) == (1, True, False)
    assert (long.count("gpu_model"), "at quota" in long) == (2, True)


def test_a_sparkline_leaves_unknown_blank():
    assert sparkline([0, 0, 3, 5, None, None, 8, None], 8, 4) == "▁▅ █"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "team"}, "Use cluster, gpu_model"),
        ({"where": "team=a"}, "--where cannot be 'team'"),
        ({"headroom": 20}, "such as 0.2"),
        ({"headroom": float("nan")}, "out of range"),
        ({"period": Period(last="5y")}, "at most 1,100"),
        ({"html": "/no/such/folder/plan.html"}, "Cannot write"),
    ],
)
def test_bad_input(books, options, message):
    with pytest.raises(InputError, match=message):
        books.ledger.capacity(**options)


def test_no_data(books, fleet, tmp_path):
    books.configure(inventory(8))
    for report in (books.ledger.capacity(html=tmp_path / "empty.html"), plan(fleet, 200, start=100)):
        assert (report.peak_held_gpus, report.mean_held_gpus, report.rows) == (None, None, [])
        assert codes(report) == {"empty_period"}
    assert "Nothing is known about this period." in (tmp_path / "empty.html").read_text()


def test_the_heatmap_is_by_card_while_the_fleet_is_small(fleet):
    grid = plan(fleet, 3).heatmap
    assert dict(zip(grid.rows, grid.ratios, strict=True)) == {"<i>n GPU-0": [0, 0, None], "n1 GPU-1": [0.8, None, None]}
    assert charts.heatmap(grid, "UTC")["data"][0]["y"][0] == "&lt;i&gt;n GPU-0"


def test_the_heatmap_of_a_large_fleet_is_bounded(books):
    books.configure(inventory(8, "n[1-512]")).ingest(Sacct().run(1, 0, DAY // 2, 16, nodes="n[9-10]"))
    grid = plan(books, 90 * 24).heatmap
    assert (grid.measure, len(grid.rows), len(grid.starts)) == ("held", 128, 180)
    assert (grid.rows[2], grid.ratios[2][0], grid.ratios[2][-1]) == ("n9 to n12", 0.5, None)


def test_the_page_draws_itself_with_no_request_and_keeps_names_as_text(fleet, tmp_path):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not installed")
    from playwright.sync_api import sync_playwright

    report = plan(fleet, html=(path := tmp_path / "plan.html"))
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.route(lambda url: not url.startswith("file:"), lambda route: (problems.append(route), route.abort()))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: problems.append(line.text) if line.type == "error" else None)
        page.goto(path.as_uri())
        page.wait_for_selector("#heatmap .hm image", state="attached")
        assert page.inner_text("h1") == report.verdict.headline
        assert page.locator(".chart").count() == page.locator(".chart .plot-container").count() > 3
        assert MARKUP in page.inner_text("table") and "<i>n" in page.text_content("#heatmap")
        assert "$4.00" in page.inner_text("#waste")
        assert (page.locator("img").count(), problems) == (0, [])
