"""The period, the team and the filters stay with the reader, and the figures keep to them."""

import httpx
import pytest

from tests.scenario import DAY, HOUR, Recording, job_table, stop_clock, unix
from tests.web.conftest import CLOSED, OPEN, serving
from tests.web.pages.reading import link_in, rows_in
from tests.web.test_pages import RATE, page, text_of


@pytest.fixture
def read(site):
    def read(who, address):
        with site.client(who, follow_redirects=True) as client:
            reply = client.get(address)
        assert reply.status_code == 200, reply.text
        return reply.text

    return read


def test_a_filter_and_a_team_hold_from_page_to_page(read):
    html = read("finance", f"/?month={CLOSED}&gpu_model=NVIDIA+H100+80GB+HBM3")
    assert text_of(html, "held") == "12.0"
    html = read("finance", link_in(html, "vision"))
    for name in ("Statements", "Health", "Usage", "Fleet"):
        html = read("finance", link_in(html, name))
        assert ("does not apply to this page" in html) == (name == "Statements")
    assert (text_of(html, "held"), [row[0] for row in rows_in(html, "teams")]) == ("8.0", ["vision"])


def test_the_same_day_twice_is_that_day_and_reversed_dates_get_a_hint(read):
    day = f"{CLOSED}-01"
    for dates in (f"month={OPEN}&first_day={day}&last_day={day}", f"from={day}&to={day}"):
        html = read("vision", f"/usage?by=node&{dates}")
        assert (text_of(html, "period").split()[0], "date-hint" in html, len(rows_in(html, "usage"))) == ("1", False, 2)
    before = text_of(read("vision", f"/usage?month={CLOSED}"), "period")
    for dates in (f"first_day={CLOSED}-09&last_day={day}", f"from={CLOSED}-09&to={day}", "first_day=soon"):
        html = read("vision", f"/usage?by=node&month={CLOSED}&{dates}")
        assert "on or after the first" in text_of(html, "date-hint")
        assert (text_of(html, "period"), "Usage by node" in html) == (before, True)


def test_a_node_is_shown_in_the_period_that_led_to_it_and_in_any_other(books):
    """The ledger's newest month is November, and the tenant used the node only in October."""
    books.configure(RATE).ingest(
        Recording().gpu(0, -3 * DAY, -3 * DAY + HOUR, "old/job").gpu(0, 0, 2 * HOUR, "new/job")
    )
    token = books.ledger.create_token(team="old")[1]
    with (
        serving(books.ledger) as url,
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}) as client,
    ):
        line = books.ledger.statement("2026-10").lines[0].id
        for start in (f"/explain?line={line}", "/workload?name=old/job"):
            assert text_of(client.get(link_in(client.get(start).text, "n1")).text, "held") == "1.0"
        empty = client.get("/node?name=n1&month=2026-11")
        assert (empty.status_code, text_of(empty.text, "period")) == (200, "November 2026")
        assert empty.text.replace("n1", "n9") == client.get("/node?name=n9&month=2026-11").text


def test_dates_go_with_their_own_months_budget_and_statement_and_what_is_left_is_shown(books):
    stop_clock(unix(3 * DAY))
    books.configure(RATE + '[[budget]]\nteam = "nlp"\namount = "100.00"\n')
    with serving(books.ingest(job_table("october,nlp,1,-100,-90", "november,nlp,2,0,30")).ledger) as url:
        october = page(url, "/team?team=nlp&from=2026-10-20&to=2026-11-01")
        assert "As of October 2026" in text_of(october, "budgets")
        assert "$20.00 of $100.00 · $80.00 left" in text_of(october, "budgets")
        assert text_of(page(url, link_in(october, "See the statement")), "total") == "$20.00"
        assert "$120.00 of $100.00 · $20.00 over" in text_of(page(url, "/team?team=nlp&last=7d"), "budgets")
