"""With rollups, the checks read only the days that are suspect, and find what they would find in all the rows."""

import pytest

from gpuledger.ledger.query import rollups
from tests.books.reconciliation.helpers import at_stake
from tests.scenario import DAY, HOUR, Recording

pytestmark = pytest.mark.usefixtures("zone")
LATER = 2 * DAY


@pytest.fixture(params=["UTC", "Asia/Kolkata"])
def zone(request, books, monkeypatch):
    monkeypatch.setattr(rollups, "FEWEST_ROWS", 1)
    books.configure(f'timezone = "{request.param}"\n')


def breaks_of(books, cause):
    return {node: hours for (own, node), hours in at_stake(books).items() if own == cause}


def idle_cards(count, start, end):
    fleet = Recording()
    for card in range(count):
        fleet.gpu(card, start, end, util=0)
    return fleet


@pytest.mark.parametrize(("earlier_cards", "expected"), [(2, {"n1": 4}), (4, {})])
def test_a_node_is_as_large_as_on_any_day_of_the_month(books, earlier_cards, expected):
    """A pod holds four GPUs over midnight, while only two cards are seen."""
    start, end = LATER - HOUR, LATER + HOUR
    books.ingest(idle_cards(earlier_cards, 0, HOUR), idle_cards(2, start, end).pod("a/one", start, end, 4))
    assert breaks_of(books, "node_overbooked") == expected


def test_a_record_outlives_its_label_over_midnight(books):
    in_order = Recording().gpu(0, 0, HOUR, "a/early").pod("a/early", 0, HOUR)
    late = Recording().gpu(0, LATER - 2 * HOUR, LATER - HOUR, "a/train").gpu(0, LATER - HOUR, LATER + HOUR, util=0)
    books.ingest(in_order, late.pod("a/train", LATER - 2 * HOUR, LATER + HOUR))
    assert breaks_of(books, "record_outlives_label") == {"n1": 2}
