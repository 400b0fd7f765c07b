"""A credit follows its workload through reassignments, and no hour is refunded twice."""

from decimal import Decimal

import pytest

from gpuledger import Period
from gpuledger.books.bill import line_id
from tests.analysis.reliability.hardware import certify
from tests.books.months import amounts
from tests.scenario import DAY, HOUR, Sacct, unix

WHY = {"reason": "A mistake"}
SETTINGS = """
rate = [{ per_gpu_hour = 3, match = { team = "b" } }, { per_gpu_hour = 2 }]
faults.lost_work = "4h"
"""
CENTRES = """cost_centre = [
    { team = "a", name = "NSF", match = { account = "none" } },
    { team = "a", name = "lab", match = { state = "NODE_FAIL" } },
    { team = "a", name = "core" },
]"""


def failed(books, settings=""):
    """Job 1 of team a costs 20, of which its last 4 hours, or 8, are lost. Teams a and b also pay 2 and 3."""
    runs = Sacct().run(1, 0, 10 * HOUR, state="NODE_FAIL").run(2, 0, HOUR, nodes="n2")
    return books.configure(SETTINGS + settings).ingest(runs.run(3, 0, HOUR, nodes="n3", account="b")).ledger


def close(ledger):
    assert ledger.close("2026-11", force="It is a short test.").outcome == "closed"


def paid(ledger, by="team"):
    """Returns all that is billed for November, once every proposal has been accepted."""
    ledger.accept_credits("all")
    statements = [ledger.statement("2026-11")]
    if statements[0].status == "closed":
        statements.append(ledger.statement("2026-12"))
    sums = {}
    for statement in statements:
        for key, amount in amounts(statement, by=by).items():
            sums[key] = sums.get(key, 0) + Decimal(amount)
    return {key: amount for key, amount in sums.items() if amount}


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("is_accepted", [False, True])
def test_whoever_pays_for_a_job_has_its_refund_once(books, is_accepted, is_closed):
    ledger = failed(books)
    if is_accepted:
        ledger.accept_credits("all")
    if is_closed:
        close(ledger)
    refund = ledger.reassign("1", refund=True, **WHY)
    assert paid(ledger) == {"a": 2, "b": 3}
    ledger.undo_reassignment(refund.id, **WHY)
    assert len(ledger.accept_credits("all")) == (0 if is_accepted else 1) and paid(ledger) == {"a": 14, "b": 3}
    move = ledger.reassign("1", team="b", **WHY)
    assert ledger.accept_credits("all") == [] and paid(ledger) == {"a": 2, "b": 21}
    refund = ledger.reassign("1", refund=True, **WHY)
    ledger.undo_reassignment(move.id, **WHY)
    assert paid(ledger) == {"a": 2, "b": 3}
    ledger.undo_reassignment(refund.id, **WHY)
    assert ledger.accept_credits("all") == [] and paid(ledger) == {"a": 14, "b": 3}


def test_a_dry_run_says_what_would_move_and_a_repeat_moves_nothing(books):
    ledger = failed(books)
    ledger.accept_credits("all")
    (finding,) = ledger.reassign("1", team="b", dry_run=True, **WHY).findings
    assert finding.message == "Credit 1 follows 1: $8.00 is taken back from a, and $12.00 goes to b."
    assert paid(ledger) == {"a": 14, "b": 3}
    assert [ledger.reassign("1", team="b", **WHY).outcome for _ in range(2)] == ["reassigned", "unchanged"]
    assert paid(ledger) == {"a": 2, "b": 21}
    (line,) = (one for one in ledger.statement("2026-11").lines if (one.kind, one.team) == ("credit", "b"))
    assert "moved with its cost" in ledger.explain(line.id).steps[0]


@pytest.mark.parametrize(
    ("until", "expected"), [(6, {"a": 2, "b": 21}), (7, {"a": 2, "b": 21}), (3, {"a": 8, "b": 12})]
)
def test_only_the_credit_for_the_hours_that_move_goes_with_them(books, until, expected):
    ledger = failed(books)
    ledger.accept_credits("all")
    ledger.reassign("1", Period(start="2026-11-02", end=f"2026-11-02T0{until}:00:00Z"), team="b", **WHY)
    assert ledger.accept_credits("all") == [] and paid(ledger) == expected


def test_the_credit_for_a_failed_run_stays_when_only_the_next_run_moves(books):
    ledger = failed(books)
    books.ingest(Sacct().run(1, DAY, DAY + 5 * HOUR, submitted=10 * HOUR)).ledger.accept_credits("all")
    assert ledger.reassign("1", Period(start="2026-11-03", end="2026-11-04"), team="b", **WHY).findings == []
    assert paid(ledger) == {"a": 14, "b": 18}


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize(
    ("payer", "expected"), [({"team": "b"}, {"core": 2, None: 21}), ({"grant": "NSF"}, {"core": 2, "NSF": 12, None: 3})]
)
def test_no_cost_centre_keeps_a_credit_without_its_cost(books, payer, expected, is_closed):
    ledger = failed(books, CENTRES)
    assert paid(ledger, "cost_centre") == {"lab": 12, "core": 2, None: 3}
    if is_closed:
        close(ledger)
    ledger.reassign("1", **payer, **WHY)
    assert paid(ledger, "cost_centre") == expected


def test_a_credit_by_hand_follows_its_job_and_still_counts_against_the_refund(books):
    ledger = failed(books)
    ledger.credit("a", 4, reason="Sorry", month="2026-11", where="workload=1")
    ledger.reassign("1", team="b", **WHY)
    assert [(row.team, row.credited, row.due) for row in ledger.proposed_credits().rows] == [("b", 6, 6)]
    assert paid(ledger) == {"a": 2, "b": 21}


def test_a_credit_that_was_taken_back_by_hand_is_not_taken_back_again(books):
    ledger = failed(books)
    ledger.accept_credits("all")
    ledger.credit("a", 8, debit=True, reason="Not ours", month="2026-11", where="workload=1")
    assert ledger.reassign("1", team="b", **WHY).findings == [] and paid(ledger) == {"a": 2, "b": 21}


def test_a_credit_that_a_new_team_rule_leaves_behind_is_pointed_out(books):
    ledger = failed(books)
    ledger.accept_credits("all")
    assert ledger.proposed_credits().findings == []
    books.configure(SETTINGS + 'team = [{ name = "c", match = { account = "a" } }]')
    (warning,) = books.ledger.proposed_credits().findings
    assert (warning.code, warning.message) == ("credit_with_other_team", "Credit 1 went to a, but c now pays for 1.")


def test_of_the_last_releases_credit_for_two_jobs_one_part_moves(books):
    runs = Sacct().run(1, 0, 2 * HOUR).run(2, 2 * HOUR, 3 * HOUR).run(3, 0, HOUR, nodes="n3", account="b")
    ledger = certify(books.configure(SETTINGS).ingest(runs), 0, HOUR, "failed").ledger
    reference = line_id("2026-11", "fault", "a", "n1", int(unix(HOUR) * 1000)) + "/1"
    reason = "2 GPU-hours on n1 after a failed certification, from 2026-11-02T01:00:00Z"
    ledger.credit("a", 4, reason=reason, month="2026-11", reference=reference)
    ledger.reassign("1", team="b", **WHY)
    assert ledger.accept_credits("all") == [] and paid(ledger) == {"b": 6}
