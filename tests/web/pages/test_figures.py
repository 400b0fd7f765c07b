"""Figures and sentences of the pages that could mislead."""

import json
import re
from html import escape

import httpx

from tests.books.months import accept_all_breaks
from tests.scenario import DAY, HOUR, Recording, Sacct, job_table, period, stop_clock, unix
from tests.web.conftest import CLOSED, serving
from tests.web.pages.reading import link_in, rows_in
from tests.web.test_pages import NOVEMBER, RATE, page, text_of


def figure_in(html, card):
    return json.loads(re.search(rf'id="{card}".*?<script type="application/json">(.*?)</script>', html, re.S)[1])


def test_data_health_has_each_clusters_gaps_in_a_past_month(books):
    """`whole` has all of November. `late` has only its last day, and `stopped` ends 20 days before the month does."""
    stop_clock(unix(40 * DAY))
    for cluster, (first, last) in {"whole": (-1, 29), "late": (28, 29), "stopped": (-1, 9)}.items():
        books.ingest(job_table(f"job,{cluster}-team,1,{first * 24},{last * 24}"), cluster=cluster)
    token, admin = (books.ledger.create_token(**who)[1] for who in ({"team": "stopped-team"}, {"admin": True}))
    with serving(books.ledger) as url:
        html, own = (
            httpx.get(f"{url}/data-health?{NOVEMBER}", headers={"Authorization": f"Bearer {one}"}).text
            for one in (admin, token)
        )
        as_admin = {"Authorization": f"Bearer {admin}"}
        earlier = [httpx.get(f"{url}/data-health?month={one}", headers=as_admin).text for one in ("2026-10", "2026-09")]
    assert [("3 of 3" in text, "no data in this period" in text) for text in earlier] == [(True, False), (False, True)]
    assert "2 of 3 clusters lack data" in html and text_of(html, "behind") == "stopped is 20d 00h behind that."
    assert text_of(html, "complete") == f"{1 - (696 + 480) / (3 * 720):.1%}"
    assert rows_in(html, "gaps") == [
        ["late", "All data before the first of it", "2026-11-01 00:00", "2026-11-30 00:00", "696.0"],
        ["stopped", "All data", "2026-11-11 00:00", "2026-12-01 00:00", "480.0"],
    ]
    assert [row[:2] for row in rows_in(own, "clusters")] == [["stopped", "480.0"]] and ">whole<" not in own


def test_data_that_runs_a_moment_into_a_day_gives_no_figure_for_it(books):
    """One card is half busy on Monday. Three more are read once, and that lasts for 10 seconds of Tuesday."""
    recording = Recording().gpu(0, 20 * HOUR, DAY, "nlp/long", util=50)
    for card in (1, 2, 3):
        recording.gpu(card, DAY - 50, DAY, "nlp/short", util=95)
    with serving(books.configure(RATE).ingest(recording).ledger) as url:
        by_day = httpx.get(f"{url}/api/v1/report?by=day&{NOVEMBER}").json()["rows"]
        health, plan = (httpx.get(f"{url}/api/v1/{path}?{NOVEMBER}").json() for path in ("data-health", "capacity"))
        days_drawn = figure_in(page(url, f"/?{NOVEMBER}"), "over-time")["data"][0]["x"]
        tuesday = httpx.get(f"{url}/api/v1/timelines/team?name=nlp&{NOVEMBER}").json()["points"][2]
    assert 0 < by_day[1]["held_gpu_hours"] < 0.01 and [one["day"] for one in health["days"]] == days_drawn == [
        "2026-11-02"
    ]
    assert (tuesday["at"][:10], tuesday["utilization_ratio"], tuesday["held_gpus"]) == ("2026-11-03", None, None)
    assert plan["hour_of_week"][0][20] == 1 and plan["hour_of_week"][1] == [None] * 24
    assert {ratio for row in plan["heatmap"]["ratios"] for ratio in row[12:]} == {None}


def test_the_heatmaps_cells_start_at_their_time_and_its_rows_lead_to_their_nodes(books):
    with serving(books.ingest(Recording().gpu(0, 4 * HOUR, 8 * HOUR, "a/p", node="n7", step=120)).ledger) as url:
        html = page(url, f"/capacity?{NOVEMBER}")
    figure = figure_in(html, "heatmap")
    edges, (cells,) = figure["data"][0]["x"], figure["data"][0]["z"]
    assert len(edges) == len(cells) + 1
    assert [edges[at : at + 2] for at, cell in enumerate(cells) if cell] == [["2026-11-02 04:00", "2026-11-02 08:00"]]
    assert figure["rowLinks"] == [link_in(html, "n7")] == [f"/node?{NOVEMBER}&name=n7&in=default"]


def test_a_number_of_gpus_to_buy_names_the_pool_that_it_leaves_out(books):
    """Both pools are full, with work waiting. `old` has five weeks of history, and `new` two days."""
    stop_clock(unix(28 * DAY))
    books.configure(
        'inventory = [{ nodes = "n1", gpu_model = "H100", gpus_per_node = 2, cluster = "old" }, '
        '{ nodes = "n2", gpu_model = "L4", gpus_per_node = 8, cluster = "new", from = 2026-11-28 }]'
    )
    for cluster, node, gpus, first in (("old", "n1", 2, -7), ("new", "n2", 8, 26)):
        runs = Sacct()
        for day in range(first, 28):
            runs.run(100 + day, day * DAY, (day + 1) * DAY, gpus, nodes=node, submitted=max(day - 1, first) * DAY)
        books.ingest(runs, cluster=cluster, period=period(first * DAY, 28 * DAY))
    with serving(books.ledger) as url:
        headline = text_of(re.search("<h1>.*</h1>", page(url, f"/capacity?{NOVEMBER}"))[0])
    assert re.search(r"Buy .*\d+ GPU", headline)
    assert headline.endswith("That leaves out L4 in new (where work waits most), with no forecast yet.")


def test_each_workload_with_a_finding_shows_it_with_its_remedy(site):
    findings = [one for one in site.get("admin", "waste", month=CLOSED)["findings"] if one["workload"]]
    assert len(findings) >= 2
    for one in findings:
        with site.client(one["team"]) as client:
            html = client.get(link_in(client.get(f"/waste?month={CLOSED}").text, escape(one["workload"]))).text
        assert one["message"] in text_of(html, "waste") and one["remedy"] in text_of(html, "waste")


def test_a_tenants_remedies_name_no_command(books):
    light = Recording()
    for card in range(4):
        light.gpu(card, 0, DAY, f"nlp/p{card}", step=240, util=lambda at: 20 + at // 240 % 2, occupancy=0.05)
    tokens = [books.ingest(light).ledger.create_token(admin=True)[1], books.ledger.create_token(team="nlp")[1]]
    with serving(books.ledger) as url:
        replies = [
            httpx.get(f"{url}/api/v1/waste?check=low_team_efficiency", headers={"Authorization": f"Bearer {one}"})
            for one in tokens
        ]
    for_admin, for_tenant = (reply.json()["findings"][0]["remedy"] for reply in replies)
    assert "`gpuledger report" in for_admin and for_tenant == "Raise batch sizes, feed data faster, or share cards."


def test_the_two_kinds_of_idle_time_have_two_names(site):
    with site.client("admin") as client:
        capacity, waste = (text_of(client.get(f"{path}?month={CLOSED}").text) for path in ("/capacity", "/waste"))
    assert "Held and idle" in waste and "All idle time" in capacity and "Held and idle" not in capacity


def test_two_teams_print_as_two_statements_and_each_warns_of_missing_data(own_site):
    with own_site() as site:
        site.tokens["both"] = site.ledger.create_token(team=["vision", "nlp"])[1]
        parts = [site.ledger.statement(CLOSED, team=team).teams[0] for team in ("nlp", "vision")]
        with site.client("both") as client:
            reply = client.get(f"/api/v1/statements/{CLOSED}/download?kind=html")
            assert "were never ingested" in text_of(client.get(f"/statements?month={CLOSED}&team=nlp").text, "notes")
    printed = re.findall(r'<h1>(.*?)</h1>.*?<b>(\S+)</b></dd>.*?Data is missing.*?"total">(.*?)<', reply.text, re.S)
    assert printed == [(one.team, one.number, f"${one.total}") for one in parts]
    assert (reply.text.count("<html"), reply.text.count("</html>"), "gpuledger ingest" in reply.text) == (1, 1, False)


def test_an_adjustment_says_what_the_team_was_billed_before_and_a_debit_is_no_credit(books):
    """The late job ran on another model, for which nothing had been billed."""
    stop_clock(unix(40 * DAY))
    books.configure(RATE).ingest(job_table("early,nlp,1,0,10,H100", more="gpu_model"))
    assert accept_all_breaks(books).ledger.close("2026-11", force="A test.").outcome == "closed"
    books.ingest(job_table("late,nlp,1,0,3,L4", more="gpu_model"))
    books.ledger.credit("nlp", "7.00", reason="Storage", month="2026-12", debit=True)
    with serving(books.ledger) as url:
        statement = page(url, "/statements?month=2026-12&team=nlp")
        explained = page(url, link_in(statement, "Explain"))
    assert "billed nlp $20.00 for 2026-11. Of that, none was under this line's charge, L4." in text_of(
        explained, "steps"
    )
    assert NOVEMBER in link_in(explained, "late")
    assert rows_in(statement, "lines")[1][0].startswith("Storage added charge")


def test_a_refund_is_traced_to_its_fault_its_jobs_and_hours_times_rate(books):
    """The card falls off the bus half an hour before the end of the job that holds it."""
    recording = Recording().gpu(0, 0, 2 * HOUR, "nlp/train").pod("nlp/train", 0, 2 * HOUR)
    books.configure(RATE).ingest(
        recording.series(
            "DCGM_FI_DEV_XID_ERRORS", {"UUID": "GPU-0", "Hostname": "n1"}, lambda at: 79 * (at >= 5400), 0, 2 * HOUR
        )
    )
    (credit,) = books.ledger.accept_credits("all")
    line = next(one for one in books.ledger.statement("2026-11").lines if one.kind == "credit")
    with serving(books.ledger) as url:
        html = page(url, f"/explain?line={line.id}")
    hours, steps = -credit.amount / 2, text_of(html, "steps")
    assert "XID 79" in steps and "GPU-0 of n1" in steps and f"x $2.00 = ${-credit.amount}." in steps and hours >= 0.5
    assert [(row[0].split()[0], row[3:]) for row in rows_in(html, "holdings")] == [
        ("train", [f"{hours:.1f}", f"${-credit.amount}"])
    ]


def test_a_refund_of_lost_work_is_explained_although_it_has_no_card(books):
    books.configure(RATE).ingest(Sacct().run(1, 0, 5 * HOUR, state="NODE_FAIL")).ledger.accept_credits("all")
    line = next(one for one in books.ledger.statement("2026-11").lines if one.kind == "credit")
    with serving(books.ledger) as url:
        steps = text_of(page(url, f"/explain?line={line.id}"), "steps")
    assert "NODE_FAIL on n1" in steps and "x $2.00 = $10.00." in steps


def test_a_cluster_that_stops_is_a_warning_on_the_statements_of_its_teams_alone(books):
    """The cluster of nlp stops after two hours, while that of the other team goes on for the whole month."""
    stop_clock(unix(40 * DAY))
    books.configure(RATE).ingest(job_table("long,lab,1,-24,720"), cluster="whole")
    ledger = books.ingest(Recording().gpu(0, 0, 2 * HOUR, "nlp/train").pod("nlp/train", 0, 2 * HOUR)).ledger
    headers = {"Authorization": f"Bearer {ledger.create_token(team=['lab', 'nlp'])[1]}"}
    with serving(ledger) as url, httpx.Client(base_url=url, headers=headers, timeout=120) as client:
        notes = text_of(client.get(f"/statements?{NOVEMBER}").text, "notes")
        _, lab, nlp = client.get("/api/v1/statements/2026-11/download?kind=html").text.split("<h1>")
    assert "The bill of nlp may be incomplete" in notes and "lab" not in notes
    assert ("Data is missing" in lab, "Data is missing" in nlp) == (False, True)


def test_utilization_says_how_little_of_the_time_was_measured(books):
    books.ingest(job_table("seen,nlp,1,0,1,0.5", "unseen,nlp,1,0,9,", more="utilization"))
    with serving(books.ledger) as url:
        html = text_of(page(url, f"/team?team=nlp&{NOVEMBER}"))
    assert "busy 50% of the time that was measured, which is 10% of what it held." in html
