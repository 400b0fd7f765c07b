import pytest

import gpuledger
from tests.books.months import NOVEMBER, RATE, jobs
from tests.scenario import HOUR, Recording


@pytest.fixture
def november(books):
    """One pod holds a card for three hours, with no readings in the second."""
    books.configure(
        RATE + 'team = [{ name = "A", match = { namespace = "a" } }, { name = "B" }]\nbilling.min_coverage = 0'
    )
    recording = Recording().pod("a/train", 0, 3 * HOUR).gpu(0, 0, HOUR, "a/train", util=80)
    return books.ingest(recording.gpu(0, 2 * HOUR, 3 * HOUR, "a/train", util=40).gpu(1, 0, HOUR, "b/other"))


def test_a_line_comes_down_to_rules_holdings_cards_hours_and_gaps(november):
    result = november.ledger.explain(november.ledger.statement("2026-11").lines[0].id)
    assert [(rule["place"], rule["billed_gpu_hours"]) for rule in result.rules] == [("team[1]", 3), ("rate[1]", 3)]
    assert [(row["workload"], row["start"], row["end"], row["cost"]) for row in result.holdings] == [
        ("train", "2026-11-02T00:00:00Z", "2026-11-02T03:00:00Z", 6)
    ]
    assert sum(row["cost"] for row in result.cards) == 6 and result.cards[0]["gpu"] == "GPU-0"
    assert [(row["busy_gpu_hours"], row["cost"]) for row in result.hours] == [(0.8, 2), (None, 2), (0.4, 2)]
    assert [(gap["from"], gap["unmeasured_gpu_hours"]) for gap in result.gaps] == [("2026-11-02T01:00:00Z", 1)]
    assert november.ledger.explain(team="A", period=NOVEMBER).holdings == result.holdings


def test_a_workload_comes_down_to_its_own_samples(november):
    samples = november.ledger.explain(workload="a/train", samples=True).samples
    assert [(one["gpu"], one["value"]) for one in samples] == [("GPU-0", 0.8)] * 120 + [("GPU-0", 0.4)] * 120


def test_a_closed_line_keeps_its_rate_and_says_what_has_changed(books):
    (line,) = books.configure(RATE).ingest(jobs("1 a 1 10-05 10")).ledger.close("2026-10").statement.lines
    books.ingest(jobs("2 a 1 10-06 1")).configure("rate = [{ per_gpu_hour = 5 }]")
    result = books.ledger.explain(line.id)
    assert result.findings[0].message == "The line was closed at $20.00. Today's data gives $22.00."
    assert [row["end"] for row in result.holdings] == ["2026-10-05T10:00:00Z", "2026-10-06T01:00:00Z"]
    repriced = books.ledger.explain(books.ledger.statement("2026-11").lines[1].id)
    assert repriced.steps[0] == "Statements before 2026-11 billed a $20.00 for 2026-10."
    assert "$20.00 for 10.0000 GPU-hours" in repriced.steps[1] and "gives $55.00" in repriced.steps[1]


def test_a_closed_line_is_found_after_its_cluster_is_renamed(books):
    (line,) = books.configure(RATE).ingest(jobs("1 a 1 10-05 10")).ledger.close("2026-10").statement.lines
    books.ledger.rename_cluster("default", "prod")
    result = books.ledger.explain(line.id)
    assert ([row["cost"] for row in result.holdings], result.findings[0].code) == ([20], "low_coverage")


def test_every_kind_of_line_can_be_explained(books):
    books.configure("""
        billing.idle = "platform"
        pool = [{ month = "2026-11", amount = 400 }]
        reservation = [{ nodes = "n2", team = "a" }]
        team = [{ name = "tools", match = { namespace = "t" }, spread = "cost" }]
        cost_centre = [{ team = "a", split = { X = 50, Y = 50 } }]
    """)
    held = Recording().gpu(0, 0, HOUR, "a/p").gpu(1, 0, HOUR, "t/p")
    books.ingest(held.gpu(2, 0, HOUR, node="n2").gpu(3, 0, HOUR)).ledger.credit("a", 1, reason="Sorry", month="2026-11")
    explained = {line.charge: books.ledger.explain(line.id) for line in books.ledger.statement("2026-11").lines}
    assert set(explained) == {"gpus", "unused", "shared", "idle", None}
    assert [(row["node"], row["cost"]) for row in explained["unused"].cards] == [("n2", 100)]
    assert {rule["place"] for rule in explained["unused"].rules} == {"pool[1]", "reservation[1]"}
    assert explained["shared"].holdings == [] and "by hand" in explained[None].steps[0]
    assert explained[None].line["description"] == "Sorry"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Say what to explain"),
        ({"line": "A"}, "not a statement line's id"),
        ({"line": "2026-11-000000000000"}, "No statement has"),
        ({"team": "a"}, "held no GPU"),
        ({"team": "A", "samples": True}, "needs --workload"),
    ],
)
def test_bad_questions(november, arguments, message):
    with pytest.raises(gpuledger.InputError, match=message):
        november.ledger.explain(**arguments)
