"""Sorting, paging, downloads, grouping and search."""

import csv
import io
import re
from decimal import Decimal

import httpx
import openpyxl
import pytest

from gpuledger.model.keys import REPORT_KEYS
from gpuledger.web import limits
from tests.scenario import HOUR, Books, Recording, Sacct, job_table
from tests.web.conftest import CLOSED, OPEN, serving
from tests.web.pages.reading import link_in, rows_in, table_in
from tests.web.test_pages import NOVEMBER, RATE, page, text_of

ODD_NAMES = ("=1+1", "<r>é</r>")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Job 9000+N of the team lab holds a GPU on n1 for N hours. There are also two odd teams, and three pods."""
    jobs = Sacct()
    jobs.lines[0] += "|User|JobName"
    for n in range(1, 131):
        jobs.run(9000 + n, 0, n * HOUR, account="lab").lines[-1] += f"|ana|run-{n}"
    odd = job_table(*(f"odd{n},{name},1,0,1" for n, name in enumerate(ODD_NAMES)))
    pods = Recording().gpu("idle", 0, HOUR, node="spare", util=0, power=60)
    for card, (pod, util) in enumerate((("web/b", 90), ("web/a", 10), ("db/c", 50))):
        pods.gpu(card, 0, HOUR, pod, node="k1", util=util).pod(pod, 0, HOUR, node="k1", labels={"app": pod[0]})
    books = Books(tmp_path_factory.mktemp("tables"), RATE).ingest(pods, cluster="pods")
    with serving(books.ingest(jobs, cluster="slurm").ingest(odd, cluster="table").ledger) as url:
        yield url


def csv_of(reply):
    assert reply.headers["content-type"] == "text/csv; charset=utf-8", reply.text
    return list(csv.DictReader(io.StringIO(reply.text)))


@pytest.mark.parametrize(
    ("path", "table"), [("/node?name=n1", "workloads"), ("/team?team=lab", "workloads"), ("explain", "holdings")]
)
def test_a_long_list_pages_to_its_true_end_and_stays_at_the_table(url, path, table):
    if path == "explain":
        path = link_in(page(url, "/statements?team=lab"), "Explain")
    last = link_in(table_in(page(url, path), table), "Last")
    html = page(url, last)
    assert last.endswith(f"#{table}-table") and "to 130 of 130" in text_of(table_in(html, table))
    assert rows_in(html, table)[-1][0].split()[0] == "9001" and not link_in(table_in(html, table), "Next")


@pytest.mark.parametrize(
    ("path", "table"), [("/usage?by=workload&cluster=pods", "usage"), ("/node?name=k1", "workloads")]
)
def test_a_heading_sorts_one_way_and_then_the_other(url, path, table):
    """The report sorts the one table, and the page the other."""
    for heading, order in (("Utilization", "bca"), ("Workload", "abc")):
        html = page(url, path)
        for expected in (order, order[::-1]):
            html = page(url, link_in(table_in(html, table), heading))
            assert "".join(row[0][0] for row in rows_in(html, table)) == expected


def test_what_is_unknown_comes_last_both_ways(url):
    for sort in ("utilization", "-utilization"):
        assert [row[3][:7] == "unknown" for row in rows_in(page(url, f"/?teams.sort={sort}"), "teams")] == [
            0,
            0,
            1,
            1,
            1,
        ]


def test_a_download_has_every_row_in_the_order_shown_and_says_whose_it_is(url):
    reply = httpx.get(
        url + link_in(page(url, "/usage?by=workload&team=lab&usage.sort=held_gpu_hours&usage.page=2"), "CSV")
    )
    assert reply.headers["content-disposition"] == 'attachment; filename="usage-by-workload-lab-2026-11.csv"'
    rows = csv_of(reply)
    assert [row["workload"] for row in rows] == [str(9000 + n) for n in range(1, 131)]
    assert (sum(Decimal(row["cost"]) for row in rows), rows[0]["currency"]) == (130 * 131, "USD")


def test_names_stay_text_in_spreadsheets(url):
    path = f"{url}/?from=2026-11-02&to=2026-11-04&download=teams."
    assert {"'=1+1", "<r>é</r>"} <= {row["team"] for row in csv_of(httpx.get(path + "csv"))}
    reply = httpx.get(path + "xlsx")
    assert 'filename="teams-fleet-2026-11-02-to-2026-11-03.xlsx"' in reply.headers["content-disposition"]
    cells = {
        row[0].value: (row[0].data_type, row[1].value)
        for row in openpyxl.load_workbook(io.BytesIO(reply.content)).active
    }
    assert [cells[name] for name in ODD_NAMES] == [("s", 1)] * 2
    odd = httpx.get(f"{url}/api/v1/statements/2026-11/download", params={"team": ODD_NAMES[1]})
    assert odd.headers["content-disposition"].endswith("filename*=UTF-8''statement-r-%C3%A9-r-2026-11.csv")


def test_a_list_of_the_api_is_whole_as_csv(url, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_ROWS", 100)
    whole, part = (
        httpx.get(f"{url}/api/v1/report?by=workload&format=csv&{NOVEMBER}{more}") for more in ("", "&limit=5")
    )
    assert (len(csv_of(whole)), "link" in whole.headers, len(csv_of(part)), "link" in part.headers) == (135, 0, 5, 1)
    assert 'filename="report-fleet-2026-11.csv"' in whole.headers["content-disposition"]
    assert httpx.get(f"{url}/api/v1/report?format=csv&month=2020-01").text.startswith("team,held_gpu_hours,")


def test_every_list_of_the_api_comes_as_csv(site):
    needed = {"team_timeline": "name=vision", "node_timeline": "name=n1", "explain": "team=vision", "search": "q=n"}
    with site.client("admin") as client:
        routes = {path: one["get"] for path, one in client.get("/openapi.json").json()["paths"].items() if "get" in one}
        lists = {
            path: one for path, one in routes.items() if "format" in (own["name"] for own in one.get("parameters", ()))
        }
        for path, route in lists.items():
            query = needed.get(route["operationId"], "name=resnet")
            reply = client.get(f"{path.format(month=CLOSED)}?format=csv&month={CLOSED}&{query}")
            assert all(None not in row and None not in row.values() for row in csv_of(reply)), path
            assert re.match(r"[a-z_]+[,\n]", reply.text), path
        lines = csv_of(client.get(f"/api/v1/statements/{OPEN}?format=csv"))
    others = {routes[path]["operationId"] for path in routes.keys() - lists.keys()}
    assert others == {"me", "month_to_date", "download"}
    assert "-1.50" in {line["amount"] for line in lines}


def test_usage_groups_by_any_key_and_its_names_lead_to_their_workloads(url):
    for key in (*REPORT_KEYS, "node_label:pool", "namespace,day"):
        assert rows_in(page(url, f"/usage?by={key}&cluster=pods&usage.sort=-{key}"), "usage"), key
    html = page(url, "/usage?by=label:&label=app&cluster=pods")
    assert [row[:2] for row in rows_in(html, "usage")] == [["w", "2.0"], ["d", "1.0"]]
    assert sorted(row[0][0] for row in rows_in(page(url, link_in(html, "w")), "usage")) == ["a", "b"]


def test_an_idle_node_is_listed_and_has_its_cards_measured(url):
    nodes = page(url, "/usage?by=node")
    assert ["spare pods", "0.0", "unknown", "not held", "not held", "$0.00"] in rows_in(nodes, "usage")
    html = page(url, link_in(nodes, "spare"))
    assert text_of(html, "utilization") == "0%" and "no activity reading" not in text_of(html)
    assert rows_in(html, "cards")[0][1:6] == ["0.0", "1.0", "0.0", "0%", "60"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("LAB", [("lab", "team")]),
        ("ana", [("ana", "user")]),
        ("spar", [("spare", "node")]),
        ("odd", [("odd0", "workload"), ("odd1", "workload")]),
        ("RUN-129", [("9129", "workload")]),
        ("9007&month=2020-01", [("9007", "workload")]),
        ("odd*", []),
        ("%25", []),
    ],
)
def test_search_finds_each_kind_of_name(url, query, found):
    matches = httpx.get(f"{url}/api/v1/search?q={query}").json()["matches"]
    assert [(one["name"], one["kind"]) for one in matches] == found
    for name, _ in found:
        assert 'class="tiles"' in (html := page(url, link_in(page(url, f"/search?q={query}"), name))) or rows_in(
            html, "usage"
        )


def test_a_tenant_finds_only_its_own(site):
    def names(who, text):
        return sorted((one["name"], one["namespace"]) for one in site.get(who, "search", q=text)["matches"])

    assert names("admin", "worker") == [("worker", "nlp"), ("worker", "vision")]
    assert names("vision", "worker") == [("worker", "vision")]
    assert names("vision", "n") == [("n1", None), ("n2", None), ("resnet", "vision"), ("vision", None)]
    assert names("admin", "bert-secret") and not names("vision", "bert-secret") and not names("vision", "nlp/worker")
