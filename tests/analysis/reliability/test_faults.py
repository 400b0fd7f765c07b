"""When a fault begins, and what ends it."""

import json
import random

import pytest

import gpuledger
from tests.analysis.reliability.hardware import STEP, XID, Node, at, card, certify, hours
from tests.scenario import DAY, HOUR, Recording, Sacct, period, stop_clock, unix

ECC = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"


def faults(books, **options):
    nodes = books.ledger.faults(**options).nodes
    return [(one.check, hours(one.start), hours(one.end), one.ended_by) for node in nodes for one in node.faults]


def struck(code=79, until=6 * HOUR):
    """A card that works until its XID at 1:00, and then does nothing."""
    return Node().works(0, 0, HOUR, "a/p").idles(0, HOUR, until).xid(code, HOUR, until)


def test_a_fatal_xid_stays_open_for_as_long_as_nothing_ends_it(books):
    (node,) = books.ingest(struck(until=2 * DAY)).ledger.faults().nodes
    (fault,) = node.open_faults
    assert (node.status, node.gpus, fault.gpu, fault.action) == ("critical", 1, "GPU-0", "reboot")
    assert (fault.cause, fault.last_seen) == ("XID 79 (fallen off the bus)", at(2 * DAY - STEP))


@pytest.mark.parametrize(("code", "is_fault"), [(54, True), (151, True), (13, False), (109, False)])
def test_only_a_fatal_xid_is_a_fault(books, code, is_fault):
    assert bool(faults(books.ingest(struck(code)))) == is_fault
    assert [(event.node, event.detail.split()[1]) for event in books.ledger.node_history()] == [("n1", str(code))]


def test_a_code_that_was_always_shown_or_shows_again_after_an_outage_is_no_new_error(books):
    recording = Recording()
    for during in ((0, HOUR), (2 * HOUR, 3 * HOUR)):
        recording.gpu(0, *during, "a/p").series(XID, card(), 79, *during)
    assert faults(books.ingest(recording)) == []


@pytest.mark.parametrize(("minutes", "expected"), [(4, (None, None)), (6, (3, "worked"))])
def test_a_card_is_sound_from_the_start_of_the_workload_that_works_on_it(books, minutes, expected):
    node = struck(until=3 * HOUR).idles(0, 3 * HOUR, 4 * HOUR, "b/q").works(0, 4 * HOUR, 4 * HOUR + minutes * 60, "b/q")
    assert faults(books.ingest(node)) == [("xid", 1, *expected)]


@pytest.mark.parametrize(
    ("until", "power", "ending"),
    [
        (110, lambda now: 400 + now % 7, None),
        (180, 400, None),
        (180, lambda now: 60 + now % 7, None),
        (180, lambda now: 400 + now % 7, "worked"),
    ],
)
def test_work_that_goes_on_through_a_fault_counts_only_after_an_hour_and_if_it_draws_varying_power(
    books, until, power, ending
):
    node = Node().gpu(0, 0, until * 60, "a/p", util=100, power=power).xid(74, HOUR, until * 60)
    assert [fault[3] for fault in faults(books.ingest(node))] == [ending]


@pytest.mark.parametrize(("code", "ending"), [(0, (2, "restarted")), (79, (None, None))])
def test_a_card_that_comes_back_without_its_code_was_restarted(books, code, ending):
    node = struck(until=HOUR + 600).idles(0, 2 * HOUR, 3 * HOUR).gauge(XID, code, 2 * HOUR, 3 * HOUR)
    assert faults(books.ingest(node)) == [("xid", 1, *ending)]


def test_a_boot_that_the_agent_reports_ends_an_xid_and_a_later_one_is_a_new_fault(books):
    node = Node().idles(0, 0, 5 * HOUR).xid_event(79, HOUR).xid_event(79, 4 * HOUR)
    node.agent("boot_time_seconds", unix(2 * HOUR), 2 * HOUR + 600, 5 * HOUR)
    assert faults(books.ingest(node)) == [("xid", 1, 2, "restarted"), ("xid", 4, None, None)]


def test_a_repair_ends_a_fault_is_logged_and_can_be_retracted(books):
    (repair,) = books.ingest(struck()).ledger.repair("N1", note="Reseated the card", at=at(2 * HOUR))
    assert faults(books) == [("xid", 1, 2, "repair")] and faults(books, period=period(0, HOUR * 2))[0][2] == 2
    assert books.ledger.faults().nodes[0].repairs == [repair] and faults(books, open_only=True) == []
    entry = books.ledger.log()[-1]
    assert (entry.action, entry.subject, entry.detail) == ("repair", "n1", "Reseated the card")
    assert books.ledger.verify(deep=True).ok
    books.ledger.retract(max(one.id for one in books.ledger.ingests()))
    assert faults(books) == [("xid", 1, None, None)]


def test_the_repair_of_one_card_leaves_the_others_fault(books):
    books.ingest(struck().idles(1, 0, 6 * HOUR).xid(48, 2 * HOUR, 6 * HOUR, 1))
    books.ledger.repair("n1", gpu="gpu-1", note="Reset", at=at(3 * HOUR))
    assert faults(books) == [("xid", 1, None, None), ("xid", 2, 3, "repair")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nodes": "n2"}, "no node 'n2'"),
        ({"nodes": "n[1-"}, "list of nodes"),
        ({"note": " "}, "Say what was done"),
        ({"gpu": "GPU-9"}, "It has GPU-0"),
        ({"at": "2049-01-01"}, "not between 2015 and now"),
        ({"cluster": "other"}, "no node 'n1'"),
    ],
)
def test_a_repair_that_cannot_be_meant_is_refused(books, arguments, message):
    ledger = books.ingest(Node().idles(0, 0, HOUR)).ledger
    with pytest.raises(gpuledger.InputError, match=message):
        ledger.repair(**{"nodes": "n1", "note": "Done"} | arguments)
    assert len(ledger.ingests()) == 1


def test_a_repair_under_a_hosts_long_name_makes_no_second_node(books):
    books.ingest(Node("n1.site").idles(0, 0, 2 * HOUR)).ledger.repair("n1", note="Done", at=at(HOUR))
    books.ingest(Sacct().run(1, 0, HOUR))
    assert books.total("capacity") == 2 and [len(node.repairs) for node in books.ledger.faults().nodes] == [1]


@pytest.mark.parametrize(
    ("code", "test", "clears"),
    [
        (48, {"test": "nccl"}, False),
        (48, {"test": "Persistence Mode"}, False),
        (48, {"test": "GPU Memory"}, True),
        (74, {"test": "GPU Memory"}, False),
        (74, {"test": "nccl"}, True),
        (79, {"test": "command"}, False),
        (79, {"test": "command", "covers": ["gpu"]}, True),
    ],
)
def test_a_pass_clears_only_a_fault_that_it_tested(books, code, test, clears):
    certify(books.ingest(struck(code)), 2 * HOUR, 3 * HOUR, "passed", **test)
    assert faults(books) == [("xid", 1, 3, "certification") if clears else ("xid", 1, None, None)]


def test_a_pass_does_not_clear_a_fault_that_came_while_it_ran(books):
    assert faults(certify(books.ingest(struck()), HOUR // 2, 2 * HOUR, "passed")) == [("xid", 1, None, None)]


def test_a_failed_memory_test_outlasts_an_nccl_pass_and_keeps_the_node_unavailable(books):
    certify(books.ingest(Node().idles(0, 0, 10 * HOUR)), 0, HOUR, "failed", test="memtest")
    assert faults(certify(books, 2 * HOUR, 3 * HOUR, "passed")) == [("certification", 1, None, None)]
    certify(books, 5 * HOUR, 6 * HOUR, "passed", test="Memtest")
    assert faults(books) == [("certification", 1, 6, "certification")]
    assert books.total("unavailable") == 6 and books.ledger.verify(deep=True).ok


def test_a_failure_between_nodes_outlasts_a_pass_on_one_and_ends_with_a_repair(books):
    certify(books.ingest(Node().idles(0, 0, 10 * HOUR)), 0, HOUR, "failed", others=["n2"])
    certify(books, 2 * HOUR, 3 * HOUR, "passed").ledger.repair("n1", note="New cable", at=at(4 * HOUR))
    assert faults(books) == [("certification", 1, 4, "repair")]
    assert books.total("unavailable") == 4 and books.ledger.verify(deep=True).ok


def test_a_gauges_fault_outlasts_silence_blanks_work_and_a_repair_until_the_gauge_falls(books):
    node = Node().works(0, 0, 6 * HOUR, "a/p").gauge(ECC, lambda now: (now >= HOUR and 2) or 0, 0, 2 * HOUR)
    node.gauge(ECC, 9223372036854775794, 2 * HOUR, 3 * HOUR).gauge(ECC, 2, 3 * HOUR, 5 * HOUR)
    books.ingest(node).ledger.repair("n1", note="Looked at it", at=at(4 * HOUR))
    assert faults(books) == [("ecc", 1, None, None)]
    assert faults(books.ingest(Node().gauge(ECC, 0, 5 * HOUR, 6 * HOUR))) == [("ecc", 1, 5, "cleared")]


@pytest.mark.parametrize(
    ("metric", "value", "status"),
    [
        ("DCGM_FI_DEV_ROW_REMAP_FAILURE", 1, "critical"),
        ("DCGM_FI_DEV_ROW_REMAP_FAILURE", 0, "ok"),
        ("DCGM_FI_DEV_ROW_REMAP_FAILURE", "NaN", "unknown"),
        ("DCGM_FI_DEV_CLOCKS_EVENT_REASONS", 0x44, "warning"),
        ("DCGM_FI_DEV_CLOCKS_EVENT_REASONS", 0x05, "ok"),
    ],
)
def test_an_exporters_gauges_give_a_verdict(books, metric, value, status):
    books.ingest(Node().idles(0, 0, HOUR).gauge(metric, value, 0, HOUR))
    assert books.ledger.faults(period(0, HOUR)).nodes[0].status == status


def test_a_node_is_ok_only_while_its_checks_are_fresh_and_readable(books):
    node = Node().checked("xid", 0, 0, 2 * HOUR).checked("ecc", 0, 0, HOUR).checked("ecc", 3, HOUR, 2 * HOUR)
    books.ingest(node, Node("n2").checked("xid", 0, 0, 2 * HOUR))
    for now, expected in ((HOUR - 1, ["ok", "ok"]), (2 * HOUR, ["unknown", "ok"]), (3 * HOUR, ["unknown", "unknown"])):
        stop_clock(unix(now))
        assert [one.status for one in books.ledger.faults().nodes] == expected


@pytest.mark.parametrize(("later", "ending"), [(None, (None, None)), (0, (3, "cleared")), (9, (3, "replaced"))])
def test_a_card_that_falls_silent_beside_others_is_only_a_warning(books, later, ending):
    node = Node().idles(0, 0, HOUR + 1).idles(1, 0, 4 * HOUR)
    books.ingest(node if later is None else node.idles(later, 3 * HOUR, 4 * HOUR))
    assert faults(books) == [("gpu_lost", 1, *ending)] and books.ledger.faults().nodes[0].gpus == 2
    assert books.ledger.faults().nodes[0].faults[0].severity == "warning"
    assert books.ledger.reliability().totals.outages == 0


def test_a_silent_exporter_loses_no_card(books):
    node = Node().idles(0, 0, HOUR).idles(1, 0, HOUR + 240).idles(0, 3 * HOUR, 4 * HOUR).idles(1, 3 * HOUR, 4 * HOUR)
    assert faults(books.ingest(node)) == []


@pytest.mark.parametrize(("code", "is_watched", "warns"), [(45, False, True), (45, True, False), (13, False, False)])
def test_a_code_that_may_have_replaced_a_fatal_one_is_pointed_out(books, code, is_watched, warns):
    books.ingest(struck(code).checked("xid", 0 if is_watched else 3, 0, 2 * HOUR))
    for result in (books.ledger.faults(), books.ledger.proposed_credits()):
        assert ("xid_may_hide_fatal" in {finding.code for finding in result.findings}) == warns


def test_a_repair_ends_a_logged_xid_that_the_agent_still_reports_but_work_does_not(books):
    node = struck(until=2 * HOUR).works(0, 2 * HOUR, 5 * HOUR, "b/q").xid_event(79, HOUR)
    books.ingest(node.fault("xid", "xid_79", HOUR, 5 * HOUR, is_event=True, UUID="GPU-0"))
    assert faults(books) == [("xid", 1, None, None)]
    books.ledger.repair("n1", note="Reset", at=at(4 * HOUR))
    assert faults(books) == [("xid", 1, 4, "repair")]


def test_an_xid_that_the_agent_still_reports_after_a_gap_was_not_cleared(books):
    node = Node()
    for during in ((HOUR, 2 * HOUR), (3 * HOUR, 4 * HOUR)):
        labels = {"check": "xid", "status": "critical", "cause": "xid_79", "action": "reboot", "UUID": "GPU-0"}
        node.checked("xid", 2, *during)
        for edge in ("start", "last"):
            node.agent(f"health_fault_{edge}_seconds", unix(HOUR), *during, **labels)
    assert faults(books.ingest(node)) == [("xid", 1, None, None)]
    assert faults(books.ingest(Node().checked("xid", 0, 4 * HOUR, 5 * HOUR))) == [("xid", 1, 4, "cleared")]


def test_a_code_that_stands_through_slow_scrapes_is_one_error(books):
    node = Node().gpu(0, 0, 5 * HOUR, step=1200, util=0)
    node.series(XID, card(), lambda now: 79 * (now >= HOUR), 0, 5 * HOUR, 1200)
    ledger = books.configure('telemetry.max_gap = "45m"').ingest(node).ledger
    assert faults(books) == [("xid", 1, None, None)] and len(ledger.node_history()) == 1


def flapping_port():
    node = Node("n1.site").idles(0, 0, 6 * HOUR).checked("infiniband", 0, 0, HOUR)
    node.fault("infiniband", "link_down", HOUR, 2 * HOUR, part="mlx5_0/1").checked("infiniband", 3, 2 * HOUR, 3 * HOUR)
    node.checked("infiniband", 0, 3 * HOUR, 4 * HOUR)
    return node.fault("infiniband", "link_down", 4 * HOUR, 6 * HOUR, part="mlx5_0/1").xid(79, 5 * HOUR, 6 * HOUR)


FLAPS = [("infiniband", 1, 3, "cleared"), ("infiniband", 4, None, None), ("xid", 5, None, None)]


@pytest.mark.parametrize("seed", range(3))
def test_any_split_or_order_of_the_verdicts_gives_the_same_faults(books, seed):
    lines, rng = flapping_port().lines, random.Random(seed)
    parts = [Recording(rng.sample(lines, len(lines) // 2)) for _ in range(2)]
    parts.append(Recording(set(lines) - {*parts[0].lines, *parts[1].lines}))
    assert faults(books.ingest(*rng.sample(parts, 3), Sacct().run(1, 0, HOUR))) == FLAPS
    (node,) = books.ledger.faults().nodes
    assert (node.node, node.faults[1].cause) == ("n1", "infiniband: link down on mlx5_0/1")
    assert node.checked == node.faults[1].last_seen == at(6 * HOUR - STEP)


def test_the_agents_records_give_the_same_verdicts_as_its_series(books):
    records = []
    for now in range(0, 3 * HOUR, STEP):
        is_bad, host = (
            HOUR <= now < 2 * HOUR,
            {"gpuledger_agent": 1, "hostname": "n1", "start_ms": int(unix(now) * 1000)},
        )
        records.append(host | {"record": "health", "health_status": {"ecc": 2 * is_bad}, "boot_time_seconds": unix(0)})
        fault = {"check": "ecc", "status": "critical", "cause": "uncorrected_errors", "gpu_uuid": "GPU-0"}
        fault |= {"health_fault_start_seconds": unix(HOUR), "health_fault_last_seconds": unix(now)}
        records += [host | {"record": "health_fault"} | fault] if is_bad else []
    assert faults(books.ingest(Recording(map(json.dumps, records)))) == [("ecc", 1, 2, "cleared")]
