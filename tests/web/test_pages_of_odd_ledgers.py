"""Ledgers whose edges once gave a wrong figure or an error."""

import httpx

from tests.analysis.reliability.hardware import XID, card
from tests.scenario import HOUR, Recording
from tests.web.conftest import serving

DAY = {"from": "2026-11-02", "to": "2026-11-03"}


def test_a_node_shows_its_errors_and_no_spike_where_the_data_ends(books):
    recording = Recording().gpu(0, HOUR, 2 * HOUR + 1, "a/p").gpu(1, 0, HOUR, node="n2")
    books.ingest(recording.series(XID, card(), lambda at: 79 * (at >= 5400), HOUR, 2 * HOUR))
    with serving(books.ledger) as url:
        points = httpx.get(f"{url}/api/v1/timelines/node", params=DAY | {"name": "n1"}).json()["points"]
        page = httpx.get(f"{url}/node", params=DAY | {"name": "n1"}).text
    assert [point["held_gpus"] for point in points[:4]] == [None, 1, None, None]
    assert "XID 79 (fallen off the bus) on GPU-0" in page


def test_a_team_has_a_gap_and_no_zero_once_its_cluster_stops(books):
    stops = Recording().gpu(0, 0, HOUR, "a/p").gpu(0, HOUR, 2 * HOUR, util=0)
    goes_on = Recording().gpu(1, 0, HOUR, "b/p", node="n2").gpu(1, HOUR, 4 * HOUR, node="n2", util=0)
    books.ingest(stops, cluster="stops").ingest(goes_on, cluster="goes-on")
    with serving(books.ledger) as url:
        answers = {team: httpx.get(f"{url}/api/v1/timelines/team", params=DAY | {"name": team}).json() for team in "ab"}
    held = {team: [point["held_gpus"] for point in answer["points"][:4]] for team, answer in answers.items()}
    assert held == {"a": [1, 0, None, None], "b": [1, 0, 0, 0]}


def test_a_budget_whose_spending_is_unknown(books):
    books.configure('budget = [{ amount = 10 }, { team = "a", amount = 10 }]').ingest(
        Recording().gpu(0, 0, HOUR, "a/p")
    )
    with serving(books.ledger) as url:
        pages = [httpx.get(url + path, params=DAY | more) for path, more in (("/", {}), ("/team", {"team": "a"}))]
    assert [(page.status_code, "unknown</span> of $10.00" in " ".join(page.text.split())) for page in pages] == [
        (200, True)
    ] * 2
