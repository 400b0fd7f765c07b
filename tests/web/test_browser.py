"""The pages in real Chromium. Every test also fails on a console error, or a request to anywhere but the service."""

import json
import shutil
from contextlib import contextmanager
from decimal import Decimal

import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from gpuledger.cli import app
from tests.testbed.servers import require
from tests.web.conftest import CLOSED, MARKUP, OPEN

# Other hosts are shut out here, since a route of Playwright's would turn off the cache that holds the compiled Plotly.
# The last two flags spare the time that drawing through an emulated GPU takes.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-software-rasterizer"]


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@contextmanager
def signed_in(browser, url, token, **options):
    page, problems = browser.new_page(**options), []
    page.set_default_timeout(90_000)
    own = (f"{url}/", "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: problems.append(line.text) if line.type == "error" else None)
    try:
        page.goto(f"{url}/")
        page.get_by_label("Token").fill(token)
        press(page, "button", "Sign in", drawn=options.get("java_script_enabled", True))
        yield page
    finally:
        page.context.close()
    assert problems == []


def press(page, role, name, *, within="body", drawn=True):
    with page.expect_navigation():
        page.locator(within).get_by_role(role, name=name).first.click()
    if drawn:
        page.wait_for_selector(".chart:not(.drawn)", state="detached")


def command(site, *arguments):
    done = CliRunner().invoke(
        app, [*arguments, "--ledger", str(site.path), "--config", str(site.config), "--format", "json"]
    )
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def dollars(amount):
    return f"${Decimal(amount):,}"


def shows_usage(page, totals):
    assert page.inner_text("#cost") == dollars(totals["cost"])
    assert page.inner_text("#held") == f"{totals['held_gpu_hours']:,.1f}"
    assert page.inner_text("#utilization") == f"{totals['busy_gpu_hours'] / totals['held_gpu_hours']:.0%}"


def last_cells(page, table):
    rows = page.locator(f"{table} tbody tr").all()
    return {row.locator("th a").inner_text(): row.locator("td").last.inner_text() for row in rows}


def test_finance_finds_the_command_lines_figures_on_every_page(browser, site):
    with signed_in(browser, site.url, site.tokens["finance"]) as page:
        press(page, "link", "Last month")
        assert page.url.endswith(f"/?month={CLOSED}")
        month = "--month", CLOSED
        report = command(site, "report", *month)
        shows_usage(page, report["totals"])
        costs = {row["team"]: dollars(row["cost"]) for row in report["rows"]}
        assert last_cells(page, "#teams") == costs
        drawn = page.evaluate("document.querySelector('.chart').data.flatMap(trace => trace.y)")
        assert drawn == [float(row["cost"]) for row in report["rows"]]
        assert dollars(command(site, "compare", *month)["totals"]["blend"]["cost"]) in page.inner_text(
            "#billing-models"
        )
        for budget in command(site, "budget", *month)["rows"]:
            assert f"{dollars(budget['spent'])} of {dollars(budget['budget'])}" in page.inner_text("#budgets")

        press(page, "link", "vision", within="#teams")
        shows_usage(page, command(site, "report", *month, "--where", "team=vision")["totals"])
        waits = command(site, "queue", *month, "--where", "team=vision")["totals"]
        assert (page.inner_text("#wait"), waits["wait_p95_seconds"]) == ("1m 57s", pytest.approx(117))
        waste = command(site, "waste", *month, "--where", "team=vision")["totals"]
        assert page.inner_text("#wasted") == dollars(waste["cost"])
        assert page.locator(".chart .plot-container").count() == 6

        press(page, "link", "resnet", within="#workloads")
        shows_usage(page, command(site, "job", "vision/resnet", *month)["totals"])
        press(page, "link", "n1", within="#cards")
        node = command(site, "report", *month, "--where", "node=n1")["totals"]
        assert page.inner_text("#held") == f"{node['held_gpu_hours']:.1f}"
        press(page, "link", "Last month")

        press(page, "link", "Remove the filter")
        press(page, "link", "Usage")
        assert last_cells(page, "#usage-table") == costs
        press(page, "link", "Capacity")
        plan = command(site, "capacity", *month)
        assert page.inner_text("h1") == plan["verdict"]["headline"]
        assert page.inner_text("#peak-held") == f"{plan['peak_held_gpus']:.1f}"
        assert page.locator("#heatmap .hm image").count() == 1
        press(page, "link", "Waste")
        waste = command(site, "waste", *month)
        assert dollars(waste["totals"]["cost"]) in page.inner_text("h1")
        assert waste["findings"][0]["message"] in page.inner_text("#findings")

        press(page, "link", "Statements")
        assert page.inner_text("#total") == dollars(command(site, "statement", CLOSED)["total"])
        press(page, "link", "vision", within="#teams")
        line = command(site, "statement", CLOSED, "--team", "vision")["lines"][0]
        with page.expect_download() as download:
            page.locator("#downloads").get_by_role("link", name="CSV").click()
        assert line["id"] in download.value.path().read_text() and "nlp" not in download.value.path().read_text()
        press(page, "link", "Explain")
        assert page.inner_text("#amount") == dollars(line["amount"])
        assert page.locator("#steps li").all_inner_texts() == command(site, "explain", line["id"])["steps"]
        press(page, "link", "Health", within="header.top")
        assert page.inner_text("#coverage") == "100.0%"
        press(page, "button", "Sign out")
        page.goto(f"{site.url}/waste")
        assert page.inner_text("h1") == "Sign in"


def test_names_with_markup_stay_text_in_charts(browser, site):
    with signed_in(browser, site.url, site.tokens["admin"], color_scheme="dark") as page:
        assert MARKUP in page.locator("#over-time .legend li").all_inner_texts()
        page.hover("#over-time .nsewdrag", force=True)
        assert MARKUP in page.wait_for_selector("#over-time .hoverlayer .legend").text_content()
        press(page, "link", MARKUP, within="#teams")
        press(page, "link", "<i>pod", within="#workloads")
        assert (page.inner_text("h1"), page.locator("main i").count()) == ("<i>pod", 0)


def test_a_tenant_on_a_phone_under_a_path_prefix(browser, own_site):
    phone = {"viewport": {"width": 375, "height": 700}, "has_touch": True}
    with own_site(path_prefix="/gpus") as site, signed_in(browser, site.url, site.tokens["vision"], **phone) as page:
        assert page.url.endswith("/gpus/team") and page.inner_text("h1").startswith("vision held 12 GPU-hours")
        names = page.locator(".top nav a").all_inner_texts()
        assert names == ["Team", "Usage", "Waste", "Statements", "Health"]
        for name in names[::-1]:
            press(page, "link", name, within=".top")
            assert page.evaluate("document.documentElement.scrollWidth") == 375, name
            assert "nlp" not in page.content(), name
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.textContent") == "Skip to the content"
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.textContent") == "This month"


def test_dates_and_filters_work_without_script(browser, site):
    with signed_in(browser, site.url, site.tokens["finance"], java_script_enabled=False) as page:
        page.get_by_text("Filter", exact=True).click()
        page.get_by_role("combobox", name="GPU model").select_option(index=1)
        press(page, "button", "Apply", drawn=False)
        page.get_by_text("Dates", exact=True).click()
        page.get_by_label("First day").fill(f"{CLOSED}-01")
        page.get_by_label("Last day").fill(f"{OPEN}-01")
        press(page, "button", "Show dates", drawn=False)
        dates = "--from", f"{CLOSED}-01", "--to", f"{OPEN}-02"
        shows_usage(page, command(site, "report", *dates, "--where", "gpu_model=*A100*")["totals"])
        assert page.inner_text("#held") == "32.0"
        press(page, "link", "Remove the filter", drawn=False)
        shows_usage(page, command(site, "report", *dates)["totals"])
        page.locator("#over-time summary").click()
        assert f"{CLOSED}-01" in page.inner_text("#over-time table")


def test_slow_sections_load_by_themselves_into_a_page_that_keeps_the_rest(browser, large_site):
    held_back = []
    with signed_in(browser, large_site.url, large_site.tokens["vision"]) as page:
        page.wait_for_selector(".pending", state="detached")
        page.route("**/*wait=1", lambda route: held_back.append(route))
        with page.expect_request("**/*wait=1"):
            press(page, "link", "Last month")
        assert page.locator("#waste .pending.loading").is_visible()
        page.locator("#month-to-date a").focus()
        while not held_back:
            page.wait_for_timeout(10)
        held_back[0].continue_()
        waste = command(large_site, "waste", "--month", CLOSED, "--where", "team=vision")["totals"]
        assert page.inner_text("#wasted") == dollars(waste["cost"])
        assert page.locator(".pending").count() == 0
        assert page.evaluate("document.activeElement.textContent") == "See the statement"
        assert page.locator(".chart .plot-container").count() == 6


def test_escape_closes_a_popover_sorting_stays_at_the_table_and_the_heatmap_leads_to_a_node(browser, site):
    with signed_in(browser, site.url, site.tokens["finance"], viewport={"width": 1200, "height": 500}) as page:
        page.get_by_text("Dates", exact=True).click()
        page.get_by_label("First day").focus()
        page.keyboard.press("Escape")
        assert not page.get_by_label("First day").is_visible()
        assert page.evaluate("document.activeElement.textContent") == "Dates"
        press(page, "link", "Effective", within="#billing-models")
        assert 0 <= page.locator("#billing-table").bounding_box()["y"] < 500 < page.evaluate("scrollY")
        press(page, "link", "Capacity", within=".top")
        with page.expect_navigation():
            page.locator("#heatmap .ytick text", has_text="nlp-node").click()
        assert page.inner_text("h1") == "nlp-node"


def test_a_statement_shows_its_amounts_on_a_phone_and_a_dark_page_prints_in_black(browser, site):
    options = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"}
    right_edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    with signed_in(browser, site.url, site.tokens["vision"], **options) as page:
        colours = (
            "[getComputedStyle(document.body).color, getComputedStyle(document.querySelector('.xtick text')).fill]"
        )
        on_screen = page.evaluate(colours)
        page.emulate_media(media="print")
        assert on_screen != page.evaluate(colours) == ["rgb(22, 27, 38)", "rgb(89, 98, 122)"]
        page.emulate_media(media="screen")
        page.goto(f"{site.url}/statements?month={CLOSED}")
        assert 300 < max(page.eval_on_selector_all("#lines td.strong", right_edges)) <= 375
        page.set_content(page.request.get(f"{site.url}/api/v1/statements/{CLOSED}/download?kind=html").text())
        assert 300 < max(page.eval_on_selector_all("td.figure", right_edges)) <= 375
