"""Health tied to money."""

from datetime import timedelta

import pytest

import gpuledger
from gpuledger.certification.evidence import store_certification
from gpuledger.ledger.store import Store
from gpuledger.model.results.certification import Certification, JobRecord, NodeRecord, Reason, Span, WorkflowRecord
from gpuledger.setup.load import read_settings
from tests.books.months import RATE, accept_all_breaks, amounts
from tests.scenario import DAY, HOUR, START, Recording, Sacct

XID = "DCGM_FI_DEV_XID_ERRORS"
CARD = {"UUID": "GPU-0", "Hostname": "n1"}


def certify(books, start, end, verdict, workloads=(), node="n1"):
    began, ended = START + timedelta(seconds=start), START + timedelta(seconds=end)
    job = JobRecord(name="j", nodes=[node], gpu_model=None, gpus=None, status=verdict, workloads=list(workloads))
    tested = {"under_test": [Span(began, ended)], "verdict": verdict, "verdict_at": ended}
    record = Certification(
        id=f"run-{start}",
        name="run",
        namespace="",
        cluster="default",
        launcher="local",
        status=verdict,
        started=began,
        updated=ended,
        nodes=[NodeRecord(name=node, gpu_model=None, gpus=None, rack=None, reasons=[Reason("x", "slow")], **tested)],
        workflows=[WorkflowRecord(name="w", category="c", scale="", status=verdict, jobs=[job])],
    )
    store_certification(Store(books.path), read_settings(books.config), record, lambda: 1)
    return books


def proposed(books):
    return [(row.team, row.held_gpu_hours, str(row.due)) for row in books.ledger.proposed_credits().rows]


@pytest.mark.parametrize("telemetry_first", [True, False])
def test_time_under_test_and_from_a_failure_to_the_next_pass_is_unavailable(books, telemetry_first):
    recording = Recording().gpu(0, 0, 10 * HOUR, node="n1.site").gpu(1, 0, 10 * HOUR, node="n2")
    books.ingest(*[recording] * telemetry_first)
    for start, verdict in ((1, "failed"), (3, "inconclusive"), (5, "passed"), (8, "passed")):
        certify(books, start * HOUR, (start + 1) * HOUR, verdict)
    assert (books.ingest(recording).total("unavailable"), books.total("free")) == (6, 14)
    assert [event.kind for event in books.ledger.node_history("n1")] == ["passed", "passed", "failed"]
    assert books.ledger.verify(deep=True).ok and accept_all_breaks(books).ledger.close("2026-11").outcome == "closed"


def test_a_failed_node_with_no_telemetry_stays_unavailable_in_days_ingested_later(books):
    books.configure('inventory = [{ nodes = "n[1-2]", gpu_model = "H100", gpus_per_node = 2 }]')
    certify(books.ingest(Sacct().run(1, 0, HOUR, nodes="n2")), 11 * HOUR, 12 * HOUR, "failed")
    assert books.ingest(Sacct().run(2, DAY + HOUR, DAY + 2 * HOUR, nodes="n2")).total("unavailable") == 2 * (13 + 24)
    assert books.ledger.verify(deep=True).ok


def test_a_certification_is_not_offered_as_a_source_to_ingest_from(books):
    certify(books.ingest(Recording().gpu(0, 0, HOUR, node="n1")), HOUR, 2 * HOUR, "passed")
    findings = {one.code: one for one in books.ledger.report(gpuledger.Period(month="2026-11")).findings}
    assert (
        findings["period_not_ingested"].remedy == "If the fleet ran then, ingest its records or samples for that time."
    )


def test_the_tests_themselves_are_on_no_bill(books):
    pods = Recording().pod("cert/burn-1-0-x7k2p", 0, HOUR, 8, node="k1").pod("a/burn-1-0-x7k2p", 0, HOUR, node="k2")
    books.ingest(Sacct().run(7, 0, HOUR, 8, account="root").run(8, HOUR, 2 * HOUR, account="b"), pods)
    certify(books, 0, HOUR, "passed", ["7", "cert/burn-1"])
    assert (books.held(), books.total("unavailable")) == ({"a": 1, "b": 1}, 16)


def test_hours_after_a_failed_verdict_are_proposed_and_credited_once(books):
    books.configure(RATE).ingest(
        Sacct().run(1, 0, 4 * HOUR, 2, account="a").run(2, 0, 4 * HOUR, nodes="n2", account="b")
    )
    certify(books, HOUR, 5 * HOUR // 2, "failed")
    assert proposed(books) == [("a", 3, "6.00")]
    assert len(books.ledger.accept_credits("all")) == 1 and books.ledger.accept_credits("all") == []
    books.ingest(Sacct().run(3, 5 * HOUR, 6 * HOUR, account="a"))
    (row,) = books.ledger.proposed_credits().rows
    assert (row.cost, row.credited, row.due, row.workloads) == (8, 6, 2, ["1", "3"])
    books.ledger.accept_credits(row.id)
    assert amounts(books.ledger.statement("2026-11"), "credit") == {"a": "-8.00"}
    by_account = 'budget = [{ match = { account = "a" }, gpu_hours = 100 }]'
    held = books.total("held", where="account=a")
    assert books.configure(RATE + by_account).ledger.budget("2026-11").rows[0]["spent"] == held - 4
    with pytest.raises(gpuledger.InputError, match="No credit 'x'"):
        books.ledger.accept_credits("x")


@pytest.mark.parametrize(("code", "expected"), [(79, [("a", 24, "48.00")]), (46, [("a", 24, "48.00")]), (13, [])])
def test_a_fatal_xid_counts_for_a_day_on_its_own_card(books, code, expected):
    recording = Recording().gpu(0, 0, 30 * HOUR, "a/p", step=300).gpu(1, 0, 30 * HOUR, "b/q", step=300)
    books.configure(RATE).ingest(recording.series(XID, CARD, lambda at: code * (at >= 5400), 0, 30 * HOUR, 300))
    assert proposed(books) == expected
    assert [(event.node, event.detail[:6]) for event in books.ledger.node_history()] == [("n1", f"XID {code}")]


def test_a_code_that_was_always_shown_or_shows_again_after_an_outage_is_no_new_error(books):
    recording = Recording()
    for during in ((0, HOUR), (2 * HOUR, 3 * HOUR)):
        recording.gpu(0, *during, "a/p").series(XID, CARD, 79, *during)
    assert proposed(books.configure(RATE).ingest(recording)) == []


def test_the_agents_events_count_until_the_node_passes(books):
    recording = Recording().gpu(0, 0, 5 * HOUR, "a/p")
    books.configure(RATE).ingest(recording.series("gpuledger_agent_xid_events", CARD | {"xid": 48}, 1, 0, 1))
    assert proposed(certify(books, HOUR, 2 * HOUR, "passed")) == [("a", 2, "4.00")]
