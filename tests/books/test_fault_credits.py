"""Health tied to money."""

from decimal import Decimal

import pytest

import gpuledger
from gpuledger.books.bill import line_id
from tests.analysis.reliability.hardware import XID, Node, at, certify
from tests.books.months import RATE, accept_all_breaks, amounts
from tests.scenario import DAY, HOUR, Recording, Sacct, unix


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


def jobs(books):
    rows = books.ledger.proposed_credits().rows
    return [(job.workload, job.ground, job.held_gpu_hours, str(job.cost)) for row in rows for job in row.jobs]


def killed_at_ten(state="FAILED", healthy_team="b"):
    """Job 1 has 24 GPUs on three nodes until XID 79 at 10:00. After a reboot, job 2 works on that card from 11:00."""
    node = Node().works(0, 0, 10 * HOUR, job=1).idles(0, 10 * HOUR, 10 * HOUR + 240).xid(79, 10 * HOUR, 10 * HOUR + 240)
    node.works(0, 11 * HOUR, 14 * HOUR, job=2).gauge(XID, 0, 11 * HOUR, 14 * HOUR)
    runs = Sacct().run(1, 0, 10 * HOUR, 24, nodes="n[1-3]", state=state)
    return node, runs.run(2, 11 * HOUR, 14 * HOUR, account=healthy_team)


@pytest.mark.parametrize("state", ["FAILED", "NODE_FAIL", "CANCELLED"])
def test_the_job_that_a_fault_killed_is_refunded_whole_and_the_healthy_one_gets_nothing(books, state):
    (row,) = books.configure(RATE).ingest(*killed_at_ten(state)).ledger.proposed_credits().rows
    assert (row.team, row.node, row.gpu, row.held_gpu_hours, str(row.due)) == ("a", "n1", "GPU-0", 240, "480.00")
    (credit,) = books.ledger.accept_credits("all")
    assert credit.reason == (
        "the lost work of 1 (240 GPU-hours x $2.00 = $480.00), "
        "after XID 79 (fallen off the bus) on n1 at 2026-11-02T10:00:00Z"
    )
    assert books.ledger.accept_credits("all") == [] and books.ledger.statement("2026-11").total == 6


def test_a_job_that_completed_lost_no_work(books):
    assert proposed(books.configure(RATE).ingest(*killed_at_ten("COMPLETED"))) == []


@pytest.mark.parametrize(("limit", "expected"), [(None, 48), ("90m", 3), ("0s", None)])
def test_node_fail_refunds_the_last_day_or_what_the_settings_say(books, limit, expected):
    books.configure(RATE + (f'faults.lost_work = "{limit}"' if limit else ""))
    runs = Sacct().run(1, 0, 30 * HOUR + 1800, 2, state="NODE_FAIL").run(2, 0, HOUR, state="FAILED")
    books.ingest(runs.run(1, 31 * HOUR, 40 * HOUR, 2, submitted=30 * HOUR + 1800).run(3, 0, HOUR, 0, state="NODE_FAIL"))
    assert jobs(books) == ([("1", "lost_work", expected, f"{2 * expected}.00")] if expected else [])


def test_lost_work_across_the_end_of_a_month_is_refunded_in_each(books):
    books.configure(RATE).ingest(Sacct().run(1, -DAY - 3 * HOUR, -DAY + 2 * HOUR, state="NODE_FAIL"))
    assert [(row.month, row.due) for row in books.ledger.proposed_credits().rows] == [("2026-10", 6), ("2026-11", 4)]
    assert [row.due for row in books.ledger.proposed_credits(gpuledger.Period(month="2026-10")).rows] == [6]


def test_jobs_that_were_given_the_bad_card_are_refunded_for_as_long_as_it_was_bad(books):
    node = Node().idles(0, 0, 30 * HOUR).xid(48, HOUR, 40 * HOUR).idles(1, 0, 30 * HOUR)
    node.idles(0, 30 * HOUR, 32 * HOUR, job=1).idles(1, 30 * HOUR, 32 * HOUR, job=1)
    node.idles(0, 32 * HOUR, 40 * HOUR, job=2).works(1, 32 * HOUR, 40 * HOUR, job=2)
    runs = Sacct().run(1, 30 * HOUR, 32 * HOUR, 2, state="FAILED").run(2, 32 * HOUR, 40 * HOUR, 2)
    books.configure(RATE).ingest(node, runs).ledger.repair("n1", note="Reset", at=at(35 * HOUR + 1800))
    assert jobs(books) == [("1", "lost_work", 4, "8.00"), ("2", "bad_hardware", 3.5, "7.00")]


def test_a_job_is_refunded_the_card_that_went_missing_under_it(books):
    node = Node().works(0, 0, HOUR + 1800, job=1).xid(79, HOUR + 1680, HOUR + 1800).works(1, 0, 4 * HOUR, job=1)
    books.configure(RATE).ingest(node, Sacct().run(1, 0, 4 * HOUR, 2))
    assert jobs(books) == [("1", "bad_hardware", pytest.approx(2.5 + 2 / 60), "5.07")]


def test_with_verdicts_and_no_telemetry_only_a_job_that_failed_at_the_fault_is_refunded(books):
    node = Node().fault("xid", "xid_79", 2 * HOUR, 5 * HOUR, is_event=True, UUID="GPU-0")
    runs = Sacct().run(1, 0, 2 * HOUR, 2, state="FAILED").run(2, 0, 2 * HOUR, state="CANCELLED").run(3, 0, 5 * HOUR)
    books.configure(RATE).ingest(runs.run(4, 3 * HOUR, 4 * HOUR, state="FAILED"), node)
    assert jobs(books) == [("1", "lost_work", 4, "8.00")] and books.last.findings == []


def test_a_card_that_goes_on_working_and_a_neighbours_failure_get_nothing(books):
    node = Node().works(0, 0, 5 * HOUR, job=1).xid(74, HOUR, 5 * HOUR).works(1, 0, HOUR, job=2).idles(1, HOUR, 5 * HOUR)
    runs = Sacct().run(1, 0, 5 * HOUR, state="FAILED").run(2, 0, HOUR, state="FAILED")
    assert proposed(books.configure(RATE).ingest(node, runs)) == []


@pytest.mark.parametrize(("kind", "expected"), [("PyTorchJob", ["w0", "w1"]), ("Job", ["w0"]), ("StatefulSet", [])])
def test_the_pods_of_one_training_job_are_lost_together_and_a_server_loses_nothing(books, kind, expected):
    recording = Node().works(0, 0, 2 * HOUR, "a/w0").idles(0, 2 * HOUR, 3 * HOUR).xid(79, 2 * HOUR, 3 * HOUR)
    for pod, node in (("w0", "n1"), ("w1", "n2")):
        recording.pod(f"a/{pod}", 0, 2 * HOUR, node=node, created_by_kind=kind, created_by_name="llama")
    books.configure(RATE).ingest(recording.pod("b/other", 0, 3 * HOUR, node="n3"))
    assert jobs(books) == [(pod, "lost_work", 2, "4.00") for pod in expected]


def goes_on_until_five(util, power, read_until=5 * HOUR):
    """Job 1 works on two nodes until 2:00, and then shows these readings until its time limit."""
    recording = Node()
    for number, node in enumerate(("n1", "n2")):
        recording.gpu(number, 0, 2 * HOUR, node=node, hpc_job=1, util=90, power=lambda now: 500 + now % 7)
        recording.gpu(number, 2 * HOUR, read_until, node=node, hpc_job=1, util=util, power=lambda now: power + now % 7)
    return recording, Sacct().run(1, 0, 5 * HOUR, 2, nodes="n[1-2]", state="TIMEOUT")


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ((0, 70), [("1", "lost_work", 10, "20.00")]),
        ((100, 120), [("1", "lost_work", 10, "20.00")]),
        ((100, 600), []),
        ((0, 70, 5 * HOUR // 2), [("1", "bad_hardware", 0.5, "1.00")]),
    ],
    ids=["idle", "spinning", "working", "unread"],
)
def test_a_job_that_hangs_until_its_time_limit_is_refunded_whole(books, readings, expected):
    recording, runs = goes_on_until_five(*readings)
    assert jobs(books.configure(RATE).ingest(recording.xid_event(74, 2 * HOUR), runs)) == expected


def test_a_port_that_goes_down_hangs_a_job_of_several_nodes_and_ends_no_job_of_one(books):
    recording, runs = goes_on_until_five(100, 120)
    recording.checked("infiniband", 0, 0, 2 * HOUR).fault("infiniband", "link_down", 2 * HOUR, 5 * HOUR)
    runs.run(2, 0, 2 * HOUR + 600, state="FAILED")
    assert jobs(books.configure(RATE).ingest(recording, runs)) == [("1", "lost_work", 10, "20.00")]


@pytest.mark.parametrize(("start", "hours"), [(0, 4), (2 * HOUR, 3)])
def test_a_job_that_runs_out_of_time_working_on_its_other_card_is_refunded_only_the_bad_one(books, start, hours):
    node = Node().works(0, 0, HOUR).idles(0, HOUR, 5 * HOUR).xid(48, HOUR, 5 * HOUR).works(1, start, 5 * HOUR)
    books.configure(RATE).ingest(node, Sacct().run(1, start, 5 * HOUR, 2, state="TIMEOUT"))
    assert jobs(books) == [("1", "bad_hardware", hours, f"{2 * hours}.00")]


@pytest.mark.parametrize(
    ("util", "state", "is_refunded"), [(90, "FAILED", True), (90, "CANCELLED", False), (0, "FAILED", False)]
)
def test_a_silent_card_is_refunded_only_to_a_job_that_was_working_on_it_and_failed(books, util, state, is_refunded):
    node = Node().works(0, 0, 2 * HOUR, util=util, job=1).idles(1, 0, 5 * HOUR)
    runs = Sacct().run(1, 0, 2 * HOUR, state=state).run(2, 3 * HOUR, 4 * HOUR, 2, state="FAILED")
    assert jobs(books.configure(RATE).ingest(node, runs)) == [("1", "lost_work", 2, "4.00")] * is_refunded


@pytest.mark.parametrize(
    ("metric", "since", "state", "is_lost"),
    [
        ("ROW_REMAP_PENDING", 0, "TIMEOUT", False),
        ("ROW_REMAP_PENDING", 0, "FAILED", True),
        ("ECC_DBE_VOL_TOTAL", 2 * HOUR, "FAILED", False),
    ],
)
def test_a_state_that_jobs_outlive_or_that_is_of_unknown_age_ends_no_job(books, metric, since, state, is_lost):
    node = Node().works(0, 0, 2 * HOUR + 1800, job=1)
    node.gauge(f"DCGM_FI_DEV_{metric}", lambda now: int(now >= 2 * HOUR), since, 3 * HOUR)
    books.configure(RATE).ingest(node, Sacct().run(1, 0, 2 * HOUR + 1800, state=state))
    assert jobs(books) == [("1", "lost_work", 2.5, "5.00") if is_lost else ("1", "bad_hardware", 0.5, "1.00")]


@pytest.mark.parametrize("code", [13, 31, 43])
def test_a_job_that_died_of_its_own_bug_just_before_a_fault_gets_nothing(books, code):
    node = Node().works(0, 0, HOUR, job=1).idles(0, HOUR, 2 * HOUR).xid_event(code, HOUR - 10).xid_event(79, HOUR + 240)
    assert jobs(books.configure(RATE).ingest(node, Sacct().run(1, 0, HOUR, state="FAILED"))) == []


@pytest.mark.parametrize("was_cordoned", [False, True])
def test_a_pod_that_is_lost_with_its_node_is_refunded_and_a_planned_reboot_is_no_outage(books, was_cordoned):
    node = Node().works(0, 0, 2 * HOUR, "a/lost").works(1, 0, 2 * HOUR, "b/kept").works(1, 3 * HOUR, 4 * HOUR, "b/kept")
    node.pod("a/lost", 0, 2 * HOUR + 360).pod("b/kept", 0, 4 * HOUR).idles(0, 3 * HOUR, 5 * HOUR)
    node.node(
        "status_condition", lambda now: int(now // HOUR != 2), 0, 5 * HOUR, condition="Ready", status="true"
    ).node("spec_unschedulable", lambda now: int(was_cordoned and HOUR <= now < 3 * HOUR), 0, 5 * HOUR)
    assert jobs(books.configure(RATE).ingest(node)) == ([] if was_cordoned else [("lost", "lost_work", 2, "4.00")])
    totals = books.ledger.reliability().totals
    assert (totals.outages, totals.failed_jobs, totals.planned_hours) == ((0, 0, 2) if was_cordoned else (1, 1, 0))


def test_a_pod_whose_data_merely_ends_was_not_killed(books):
    node = Node().works(0, 0, 2 * HOUR, "a/p").idles(0, 2 * HOUR, 2 * HOUR + 1800, "a/p")
    books.configure(RATE).ingest(node.xid(79, 2 * HOUR, 2 * HOUR + 1800))
    assert jobs(books) == [("p", "bad_hardware", 0.5, "1.00")]


def test_hours_under_several_faults_are_refunded_once(books):
    node = Node().idles(0, 0, 6 * HOUR, "a/p").xid(48, HOUR, 6 * HOUR).xid_event(79, 3 * HOUR)
    node.gauge("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", lambda now: int(now >= HOUR), 0, 6 * HOUR)
    assert proposed(certify(books.configure(RATE).ingest(node), HOUR, 2 * HOUR, "failed")) == [("a", 5, "10.00")]


def test_a_refund_stays_given_when_later_evidence_puts_it_under_another_fault(books):
    node, runs = killed_at_ten("NODE_FAIL")
    (credit,) = books.configure(RATE).ingest(runs).ledger.accept_credits("all")
    (row,) = books.ingest(node).ledger.proposed_credits().rows
    assert not credit.reference.startswith(row.id) and (row.cost, row.credited, row.due) == (480, 480, 0)


def test_a_refund_stays_given_when_a_record_renames_the_job(books):
    node = Node().works(0, 0, 2 * HOUR, job=17).idles(0, 2 * HOUR, 3 * HOUR).xid(79, 2 * HOUR, 3 * HOUR)
    assert [credit.amount for credit in books.configure(RATE).ingest(node).ledger.accept_credits("all")] == [-4]
    assert proposed(books.ingest(Sacct().run("12_3", 0, 2 * HOUR, raw=17, state="FAILED"))) == [("a", 2, "0.00")]


def test_what_the_last_release_credited_counts_for_the_jobs_that_it_was_for(books):
    node = Node().works(0, 0, 10 * HOUR + 240, job=1).xid(79, 10 * HOUR, 14 * HOUR).idles(0, 10 * HOUR + 240, 11 * HOUR)
    runs = Sacct().run(1, 0, 10 * HOUR + 180, 24, nodes="n[1-3]", state="FAILED").run(2, 11 * HOUR, 14 * HOUR)
    books.configure(RATE).ingest(node.works(0, 11 * HOUR, 14 * HOUR, job=2), runs)
    # That release paid for the card alone: three minutes of the victim, and all three hours of the healthy job.
    reference = line_id("2026-11", "fault", "a", "GPU-0", int(unix(10 * HOUR) * 1000)) + "/1"
    reason = "3.1 GPU-hours on n1 after XID 79 (fallen off the bus), from 2026-11-02T10:00:00Z"
    books.ledger.credit("a", "6.10", reason=reason, month="2026-11", reference=reference)
    (row,) = books.ledger.proposed_credits().rows
    assert [str(amount) for amount in (row.cost, row.credited, row.due)] == ["482.40", "0.10", "482.30"]
    (credit,) = books.ledger.accept_credits("all")
    assert credit.reference == f"{row.id}/2" and credit.reason.endswith(", less $0.10 credited before")
    assert proposed(books) == [("a", 241.2, "0.00")]


def test_a_credit_by_hand_for_the_job_and_a_refund_of_it_are_not_given_again(books):
    books.configure(RATE).ingest(Sacct().run(1, 0, 5 * HOUR, state="NODE_FAIL").run(2, 0, 4 * HOUR, state="NODE_FAIL"))
    books.ledger.credit("a", "3.00", reason="Sorry", month="2026-11", where="workload=1")
    books.ledger.reassign("2", refund=True, reason="Sorry")
    assert proposed(books) == [("a", 4, "0.00"), ("a", 5, "7.00")]


def test_credits_given_bit_by_bit_add_up_to_the_exact_cost(books):
    books.configure('rate = [{ per_gpu_hour = "1.00" }]').ingest(Sacct().run(99, 0, 60))
    certify(books, 0, HOUR, "failed")
    for number in range(5):
        books.ingest(Sacct().run(number + 1, 2 * HOUR + 1200 * number, 2 * HOUR + 1200 * (number + 1)))
        books.ledger.accept_credits("all")
    (row,) = books.ledger.proposed_credits().rows
    assert row.cost == sum(job.cost for job in row.jobs) == Decimal("1.67") and row.due == 0
    assert amounts(books.ledger.statement("2026-11"), "credit") == {"a": "-1.67"}
