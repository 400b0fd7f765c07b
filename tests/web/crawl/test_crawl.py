"""Each role follows the links and forms of every page, in several scopes, and opens what it found in real Chromium.

No page is listed here, so a new one is covered as soon as something links to it. To keep CI short, the roles share out
the kinds of page for the browser. With CRAWL_EVERYTHING=1, each role opens every kind in the browser, and over HTTP
every workload, node and line in every scope.
"""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

import httpx
import pytest

import gpuledger
from tests.scenario import H100
from tests.web.conftest import CLOSED, OPEN
from tests.web.crawl.crawler import Crawler
from tests.web.test_access_walk import TRACES, page_paths
from tests.web.test_browser import browser, signed_in  # noqa: F401 - a fixture

EVERYTHING = os.environ.get("CRAWL_EVERYTHING") == "1"
ANSWERS = {"first_day": f"{CLOSED}-01", "last_day": f"{CLOSED}-01", "date": "2099-01-01", "q": "WORK", "label": "app"}
ANSWERS |= {"amount": "5.00", "team": "vision", "workload": "vision/resnet"}
# A chart is one picture to a screen reader, and its thousands of shapes would take most of the time.
# Only a serious or a critical finding fails the test, so the rules that can give no such finding are not run.
RUN_AXE = """async () => {
  const lesser = axe._audit.rules.filter(rule => ["minor", "moderate"].includes(rule.impact));
  const rules = Object.fromEntries(lesser.map(rule => [rule.id, { enabled: false }]));
  return (await axe.run({ exclude: ".chart > *" }, { rules, resultTypes: ["violations"] })).violations;
}"""
SCOPES = {
    "none": {},
    "closed month": {"month": CLOSED},
    "dates and hardware": {"from": f"{CLOSED}-01", "to": f"{OPEN}-02", "cluster": "default", "gpu_model": H100},
    "one team": {"month": OPEN, "team": "vision"},
    "no data": {"month": "2020-01"},
}
# Each role's scopes, and its browser. Those with the fewest pages come first, so that all have some to open.
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True}
ROLES = {
    "user": (["closed month"], PHONE),
    "department": (["dates and hardware"], {"color_scheme": "dark"}),
    "vision": (["none", "no data"], PHONE),
    "finance": (["one team"], {"color_scheme": "dark"}),
    "admin": (["closed month"], {}),
}


@cache
def axe():
    cache_folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    script = cache_folder / "gpuledger-tests/axe/node_modules/axe-core/axe.min.js"
    if not script.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("axe-core is missing: run .ci/install-axe")
    return script.read_text()


def secrets_of_others(site):
    """The other teams' names, and the amounts of nlp and of the fleet in both months."""
    amounts = set()
    for month in (CLOSED, OPEN):
        statement, report = site.ledger.statement(month), site.ledger.report(gpuledger.Period(month=month))
        amounts |= {
            statement.total,
            report.totals["cost"],
            *(row["cost"] for row in report.rows if row["team"] == "nlp"),
        }
    figures = (f"{amount:{separator}}" for amount in amounts if amount > 1000 for separator in (",", ""))
    return (*TRACES, "secret-user", "secret-model", ">8001<", ">8002<", "2,331.0", *figures)


def crawl(site, who, controls_tried):
    sees_fleet = who in ("admin", "finance")
    with site.client(who) as client:
        secrets = () if sees_fleet else secrets_of_others(site)
        crawler = Crawler(client, ANSWERS, secrets, controls_tried[who if EVERYTHING else sees_fleet])
        for scope in SCOPES if EVERYTHING else ROLES[who][0]:
            crawler.walk(httpx.URL("/", params=SCOPES[scope]), EVERYTHING or (who, scope) == ("vision", "none"))
    return crawler


def problems_in_browser(page, address):
    assert page.goto(address).status == 200, address
    page.wait_for_selector(".chart:not(.drawn), .pending", state="detached")
    if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
        yield f"{address} is wider than the screen"
    for found in page.evaluate(RUN_AXE):
        if found["impact"] in ("serious", "critical"):
            yield f"{address}: {found['id']} at {found['nodes'][0]['html'][:200]} {found['nodes'][0]['failureSummary']}"


def test_every_role_reaches_its_pages_with_no_error_lost_scope_or_leak(full_site, browser):  # noqa: F811
    problems, in_browser, controls_tried = [], set(), defaultdict(set)
    for who, (_, options) in ROLES.items():
        crawler = crawl(full_site, who, controls_tried)
        problems += (f"{who}: {one}" for one in crawler.problems)
        new = sorted(crawler.pages.keys() - (set() if EVERYTHING else in_browser))
        # A role that shares its pages with a later one leaves it half of them.
        own = new[::2] if who in ("department", "finance") and not EVERYTHING else new
        with signed_in(browser, full_site.url, full_site.tokens[who], **options) as page:
            page.add_init_script(axe())
            for path in own:
                problems += (f"{who}: {one}" for one in problems_in_browser(page, crawler.pages[path]))
        in_browser.update(own)
        print(f"{who}: {crawler.opened} requests, and {len(own)} of {len(crawler.pages)} kinds of page in the browser")
    assert not problems, "\n".join(problems[:40])
    routed = {path for path, methods in page_paths().items() if "get" in methods and "{" not in path}
    assert routed - in_browser == set()


def test_the_crawl_sees_an_error_a_lost_scope_a_leak_and_a_command():
    pages = {
        "/": '<div class="top"><a href="/a?month=2026-01">A</a></div><a href="/b">B</a><a href="#x">X</a>',
        "/a": "<p>The nlp team <code>gpuledger report</code></p>",
    }

    def answer(request):
        return httpx.Response(200 if request.url.path in pages else 404, html=pages.get(request.url.path, ""))

    crawler = Crawler(httpx.Client(base_url="http://pages", transport=httpx.MockTransport(answer)), {}, ("nlp",))
    crawler.walk("/?month=2026-02", every_subject=True)
    expected = "in another scope", "without {'period'}", "has no #x", "shows ['nlp']", "tells a tenant", "gives 404"
    assert [[what in one for one in crawler.problems].count(True) for what in expected] == [1] * 6


def test_the_browser_sees_a_serious_and_a_critical_finding_and_a_wide_page(browser):  # noqa: F811
    body = '<title>A page</title><html lang="en"><p style="color: #ddd; width: 9000px">Pale</p><img src="data:,">'
    with browser.new_page() as page:
        page.route("**/*", lambda route: route.fulfill(body=body, content_type="text/html"))
        page.add_init_script(axe())
        found = "\n".join(problems_in_browser(page, "http://127.0.0.1/"))
    assert all(what in found for what in ("wider than the screen", "color-contrast", "image-alt"))
