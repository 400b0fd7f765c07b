"""The pages' HTML, on ledgers whose figures can be worked out on paper."""

import json
import re
from html import unescape

import httpx
import pytest

from tests.scenario import DAY, HOUR, Books, Recording, job_table, stop_clock, unix
from tests.web.conftest import serving

RATE = '[[rate]]\nper_gpu_hour = "2.00"\n'
NOVEMBER = "month=2026-11"


def text_of(html, element_id=None):
    """Of the whole page, or from an element's start to the first end tag of its kind."""
    if element_id:
        html = re.search(rf'<(\w+)[^>]* id="{element_id}"[^>]*>(.*?)</\1>', html, re.DOTALL)[2]
    return " ".join(unescape(re.sub(r"<script.*?</script>|<[^>]*>", " ", html, flags=re.DOTALL)).split())


def links_in(html):
    return [unescape(address) for address in re.findall(r'(?:href|src)="([^"#]+)"', html)]


def series_in(html):
    """Of the first chart."""
    figure = json.loads(re.search(r'<script type="application/json">(.*?)</script>', html)[1])
    return {trace["name"]: trace["y"] for trace in figure["data"]}


def page(url, path, status=200):
    reply = httpx.get(url + path, timeout=60, verify=False)
    assert reply.status_code == status, reply.text
    return reply.text


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """Team tN holds a GPU for N hours, with nothing measured. The largest has an odd name."""
    rows = [f"job{n},t{n},1,0,{n}" for n in range(1, 200)] + ["a b#c?d%2F&e,../a/b?c#d,1,0,200"]
    books = Books(tmp_path_factory.mktemp("crowd"), RATE).ingest(job_table(*rows))
    with serving(books.ledger) as url:
        yield url


def test_200_teams_are_the_largest_and_the_others_and_still_add_up(crowd):
    html = page(crowd, f"/?{NOVEMBER}")
    assert text_of(html, "cost") == "$40,200.00"
    assert "Total of all pages 20,100.0 unknown unknown 0% $40,200.00 1 to 10 of 200" in text_of(html, "teams")
    series = series_in(html)
    assert (len(series), series["t199"]) == (8, [48] * 8 + [14])
    assert sum(day or 0 for days in series.values() for day in days) == 40_200


def test_paging_reaches_every_row_once_and_keeps_the_order(crowd):
    path, seen = f"/usage?{NOVEMBER}&by=workload&usage.sort=-held_gpu_hours", []
    while path:
        html = page(crowd, path)
        seen += re.findall(r">job(\d+)</a>", html)
        path = next(map(unescape, re.findall(r'href="([^"#]+)#usage-table">Next<', html)), None)
    assert seen == [str(n) for n in range(199, 0, -1)]
    assert "151 to 200 of 200" in text_of(html)
    assert "The list ends before this page" in page(crowd, f"/usage?{NOVEMBER}&usage.page=9")


def test_odd_names_survive_in_links(crowd):
    team = page(crowd, next(link for link in links_in(page(crowd, "/")) if link.startswith("/team?")))
    assert "../a/b?c#d held 200 GPU-hours, for $400.00" in text_of(team)
    workload = page(crowd, next(link for link in links_in(team) if link.startswith("/workload?")))
    assert ("<h1>a b#c?d%2F&amp;e</h1>" in workload, text_of(workload, "cost")) == (True, "$400.00")


def test_what_was_not_measured_is_unknown_and_not_0(crowd):
    fleet, team = page(crowd, "/"), page(crowd, "/team?team=t1")
    assert [text_of(fleet, name) for name in ("utilization", "free")] == ["unknown"] * 2
    assert text_of(fleet, "states").count("Held") == 1 and "not measured 20,100.0" in text_of(fleet, "states")
    assert [text_of(team, name) for name in ("utilization", "wait")] == ["unknown"] * 2
    assert text_of(team).count("Not measured") == 4
    assert list(series_in(team)) == ["held"]


def test_estimates_are_marked_and_a_filter_narrows(books):
    seen = Recording().gpu("a", 0, HOUR, "nlp/train", util=60).gpu("b", 0, HOUR, "nlp/blind", power=100)
    seen.gpu("c", 0, HOUR, "vision/train", model="L4", node="n2", util=20)
    books.configure('[billing]\nmodel = "active"\n' + RATE).ingest(seen)
    with serving(books.ledger) as url:
        whole, narrowed = page(url, "/"), page(url, "/?gpu_model=L4&cluster=")
        assert "nlp 2.0 0.6 60% 50% $4.00 1.0 h estimated" in text_of(whole, "teams")
        assert "Held and busy 0.8 26.7% Held, not busy 1.2 40.0% Held, not measured 1.0" in text_of(whole, "states")
        assert (text_of(narrowed, "cost"), text_of(narrowed, "utilization")) == ("$2.00", "20%")
        assert "estimated" not in text_of(narrowed, "teams")
        assert 'id="cost"' not in page(url, "/?gpu_model=L*")
        assert "No waits are known" in page(url, "/team?team=nlp")


def test_with_no_rate_hours_stand_in_for_money(books):
    with serving(books.ingest(job_table("one,nlp,4,0,2")).ledger) as url:
        html = page(url, "/")
    assert (text_of(html, "cost"), series_in(html)) == ("no rate", {"nlp": [8]})
    assert "$0" not in html


def test_the_burn_ends_at_what_the_budget_has_spent(books):
    books.configure(RATE + '[[budget]]\nteam = "nlp"\namount = "100.00"\n')
    with serving(books.ingest(job_table("one,nlp,1,0,30")).ledger) as url:
        html = page(url, f"/team?team=nlp&{NOVEMBER}")
    assert "$60.00 of $100.00" in text_of(html, "budgets")
    burn = series_in(html[html.index('id="budgets"') :])
    assert (burn["spent"][:4], set(burn["budget"])) == ([0, 48, 60, None], {100})


def test_a_running_month_has_a_forecast_and_its_pool_is_provisional(books):
    """By 12 November, 11 days of a pool of $100 a day are divided. The last 7 had 2 GPUs, and 19 days are left."""
    stop_clock(unix(10 * DAY - 1))
    books.configure('[[pool]]\nmonth = "2026-11"\namount = "3000.00"\n')
    with serving(books.ingest(job_table("small,nlp,1,0,72", "large,nlp,2,72,240")).ledger) as url:
        html, statement = page(url, "/team?team=nlp"), page(url, "/statements")
        served = httpx.get(f"{url}/api/v1/month-to-date?team=nlp").json()
    assert (served["cost"], served["forecast_held_gpu_hours"], served["forecast_cost"]) == ("1100.00", 1320, "3559")
    so_far, forecast = text_of(html, "month-to-date").split("forecast")
    assert "GPU-hours held 408.0 Cost $1,100.00" in so_far
    assert f"GPU-hours held {408 + 19 * 48:,} Cost ${1100 + 19 * 48 * 1100 / 408:,.0f}" in forecast
    assert "provisional" in text_of(html) and "$1,100.00 so far" in text_of(statement)


def test_a_job_with_a_slash_in_its_name_has_a_page(books):
    with serving(books.ingest(job_table("sweep/7,nlp,4,0,2")).ledger) as url:
        assert text_of(page(url, "/workload?name=sweep/7"), "held") == "8.0"


def test_an_empty_ledger_says_what_to_do(books):
    with serving(books.ledger) as url:
        assert "gpuledger ingest" in page(url, "/") and "gpuledger ingest" in page(url, "/data-health")
        for path in ("/usage", "/capacity", "/waste", "/statements"):
            assert 'class="empty"' in page(url, path), path


@pytest.mark.parametrize("path", ["/?", "/team?team=t1&", "/usage?", "/capacity?", "/waste?", "/workload?name=job1&"])
def test_a_period_with_no_data_shows_no_figure(crowd, path):
    assert 'class="tiles"' not in page(crowd, path + "month=2025-01")


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/?month=soon", 400, "2026-11"),
        ("/statements?month=13", 400, "2026-11"),
        ("/usage?usage.page=<i>", 400, "page"),
        ("/usage?by=<i>", 400, "namespace"),
        ("/usage?where.<i>=a", 400, "namespace"),
        ("/waste?check=<i>", 400, "held_idle"),
        ("/explain?line=<i>", 400, "line"),
        ("/workload", 400, "name"),
        ("/workload?name=<i>", 404, "<i>"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(crowd, path, status, said):
    html = page(crowd, path, status)
    assert said in text_of(html, "message") and "<i>" not in html
