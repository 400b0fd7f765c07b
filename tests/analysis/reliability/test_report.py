"""Availability, MTBF, MTTR, causes, lemons and cost."""

import gzip
import json
from datetime import UTC, datetime, timedelta

import pytest

import gpuledger
from gpuledger.ledger.store import Store
from gpuledger.model.evidence import Kind, Span, Subject, pairs
from gpuledger.model.readings import Batch
from gpuledger.pipeline.ingest.commit import IngestWriter, Window
from gpuledger.setup.load import read_settings
from tests.analysis.reliability.hardware import Node, at, certify
from tests.books.months import RATE, amounts
from tests.scenario import DAY, HOUR, Recording, Sacct, period, spelled, unix

FLEET = """
inventory = [
    { nodes = "n[1-2]", gpu_model = "H100", gpus_per_node = 8, rack = "r1" },
    { nodes = "n[3-4]", gpu_model = "A100", gpus_per_node = 4, rack = "r2" },
]
"""
TEN_HOURS = period(0, 10 * HOUR)


def outages(*rows):
    """Each row is a node, a start and an end in hours, and a cause."""
    lines = [
        f"{node},{spelled(start * HOUR)},{spelled(end and end * HOUR)},{cause}" for node, start, end, cause in rows
    ]
    return Recording(["node,start,end,cause", *lines])


def slurm_events(books, *events):
    facts = {}
    for node, start, end, state, reason in events:
        start_ms, end_ms = (int(unix(hours * HOUR) * 1000) for hours in (start, end))
        detail = pairs(state=state, reason=reason, since_ms=str(start_ms))
        facts.setdefault(Subject(Kind.NODE, node), []).append(Span("out_of_service", detail, "", start_ms, end_ms, 0))
    writer = IngestWriter(Store(books.path), read_settings(books.config), "sacct", "", lambda: 1)
    writer.commit(Window([Batch("default", facts=facts)], None))
    writer.finish()
    return books


def figures(row):
    return row.up_hours, row.down_hours, row.outages


def codes(report):
    return {finding.code for finding in report.findings}


def test_overlapping_outages_are_one_and_each_group_has_its_own_figures(books):
    table = outages(("n1", 1, 3, "GPU"), ("N1", 2, 4, "fan"), ("n1", 6, 7, "gpu"), ("n3", 8, 12, ""))
    report = books.configure(RATE + FLEET).ingest(table).ledger.reliability(TEN_HOURS)
    totals = report.totals
    assert (totals.nodes, *figures(totals), totals.availability) == (4, 34, 6, 3, 0.85)
    assert (totals.mtbf_hours, totals.mttr_hours) == (pytest.approx(34 / 3), 2)
    assert (totals.down_gpu_hours, str(totals.down_cost), report.findings) == (40, "80.00", [])
    assert [(row.gpu_model, row.availability) for row in report.gpu_models] == [("H100", 0.8), ("A100", 0.9)]
    assert [(row.rack, row.outages) for row in report.racks] == [("r1", 2), ("r2", 1)]
    assert [(row.node, row.mtbf_hours) for row in report.nodes] == [("n1", 3), ("n3", 8), ("n2", None), ("n4", None)]
    assert [(row.cause, row.outages, row.down_cost) for row in report.causes] == [("GPU", 2, 64), ("not given", 1, 16)]
    assert figures(books.ledger.reliability(TEN_HOURS, where="rack=r2").totals) == (18, 2, 1)
    with pytest.raises(gpuledger.InputError, match="no key 'label:x'"):
        books.ledger.reliability(where="label:x=y")


def test_the_time_to_repair_is_the_whole_length_of_the_outages_that_ended(books):
    books.configure(FLEET).ingest(outages(("n1", 1, 5, ""), ("n2", 6, 8, ""), ("n3", 9, None, ""), ("n4", 9, 12, "")))
    report = books.ledger.reliability(period(4 * HOUR, 10 * HOUR))
    assert (report.totals.outages, report.totals.mttr_hours) == (4, 3)
    assert {row.node: row.mttr_hours for row in report.nodes} == {"n1": 4, "n2": 2, "n3": None, "n4": None}


def test_a_node_that_its_scheduler_last_showed_as_down_is_not_repaired(books):
    recording = Recording().gpu(9, 0, 6 * HOUR, node="other", step=120)
    for node, until in (("n1", 2), ("n2", 3)):
        recording.node("status_capacity", 8, 0, 3 * HOUR, node, resource="nvidia_com_gpu")
        recording.node(
            "status_condition",
            lambda at, until=until: int(not HOUR <= at < until * HOUR),
            0,
            3 * HOUR,
            node,
            condition="Ready",
            status="true",
        )
    books.configure(FLEET).ingest(recording)
    report = books.ledger.reliability(TEN_HOURS)
    assert {row.node: row.mttr_hours for row in report.nodes if row.outages} == {"n1": 1, "n2": None}


def test_a_slurm_event_that_lasts_until_the_last_read_is_not_repaired(books):
    books.configure(FLEET).ledger.ingest(books.save(Sacct().run(1, 0, 5 * HOUR)), period(0, 5 * HOUR))
    slurm_events(books, ("n1", 1, 2, "down", "fan"), ("n2", 1, 5, "down", "fan"))
    totals = books.ledger.reliability(TEN_HOURS).totals
    assert (totals.outages, totals.mttr_hours) == (2, 1)


def test_slurms_events_are_outages_unless_they_were_planned(books):
    runs = Sacct().run(1, 0, 2 * HOUR, 16, nodes="n[1-2]", state="NODE_FAIL").run(2, 0, 10 * HOUR, nodes="n3")
    slurm_events(
        books.configure(RATE + FLEET).ingest(runs),
        ("n2", 2, 3, "down", "Not responding"),
        ("n2", 3, 4, "rebooting", ""),
        ("n1", 5, 6, "rebooting", ""),
        ("n4", 0, 5, "maintenance", "upgrade"),
        ("login1", 0, 9, "down", "no GPU in it"),
    )
    report = books.ledger.reliability(TEN_HOURS)
    assert (*figures(report.totals), report.totals.planned_hours) == (32, 2, 1, 6)
    worst, (cause,), (team,) = report.nodes[0], report.causes, report.teams
    assert (worst.node, worst.failed_jobs, worst.refund_cost, cause.cause) == ("n2", 1, 64, "Not responding")
    assert (team.team, team.failed_jobs, team.refund_gpu_hours) == ("a", 1, 32)
    assert report.totals.refund_cost == sum(row.cost for row in books.ledger.proposed_credits().rows)


def test_an_outage_that_runs_on_past_what_was_watched_gives_no_availability_there(books):
    books.configure(FLEET).ingest(outages(("n1", 1, None, "Parts")), Sacct().run(1, 30 * DAY, 31 * DAY, nodes="n2"))
    december = books.ledger.reliability(gpuledger.Period(month="2026-12")).totals
    assert (december.outages, december.availability, december.mtbf_hours) == (1, None, None)


def test_a_node_that_goes_down_during_maintenance_is_out_only_from_its_end(books):
    windows = [(node, 2, 5, "maintenance", "upgrade") for node in ("n1", "n2")]
    slurm_events(books.configure(FLEET), *windows, ("n1", 3, 4, "down", "firmware"), ("n2", 3, 7, "down", "firmware"))
    totals = books.ingest(Sacct().run(1, 0, HOUR)).ledger.reliability(TEN_HOURS).totals
    assert (totals.outages, totals.down_hours, totals.planned_hours) == (1, 2, 6)


def test_a_kubernetes_node_is_down_while_not_ready_and_the_cordon_after_it_but_not_as_it_joins(books):
    def is_ready(now):
        return int(now >= 360 and not HOUR <= now < 2 * HOUR)

    node = Recording().node("status_capacity", 8, 0, 4 * HOUR, resource="nvidia_com_gpu")
    node.node("status_condition", is_ready, 0, 4 * HOUR, condition="Ready", status="true")
    node.node("spec_unschedulable", lambda now: int(1.5 * HOUR <= now < 3 * HOUR), 0, 4 * HOUR)
    report = books.ingest(node.pod("a/p", 600, 1200)).ledger.reliability(TEN_HOURS)
    assert (figures(report.totals), report.totals.planned_hours, report.causes[0].cause) == (
        (1.9, 2, 1),
        0.1,
        "NotReady",
    )


def test_a_fault_is_an_outage_of_its_card_until_the_repair_and_its_tests_are_over(books):
    node = Node().idles(0, 0, 10 * HOUR).idles(1, 0, 10 * HOUR).xid(79, HOUR, 10 * HOUR)
    books.configure(RATE).ingest(node).ledger.repair("n1", note="Reseated", at=at(4 * HOUR))
    report = certify(books, 4 * HOUR, 5 * HOUR, "passed").ledger.reliability()
    assert (figures(report.totals), report.totals.down_gpu_hours) == ((6, 4, 1), 3 + 2)
    assert [row.cause for row in report.causes] == ["XID 79 (fallen off the bus)"]


def test_time_that_no_source_watched_is_not_called_available(books):
    report = books.configure(FLEET).ingest(Sacct().run(1, 0, 10 * HOUR)).ledger.reliability(TEN_HOURS)
    assert (report.totals.availability, codes(report)) == (None, {"outages_not_watched"})
    report = books.configure("").ingest(outages(("x1", 1, 2, "fan"))).ledger.reliability(period(-3 * DAY, DAY))
    assert (report.totals.up_hours, report.totals.down_cost) == (2 * 48 - 1, None)
    assert codes(report) == {"outages_not_watched", "nodes_only_in_outages"}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_table_that_names_no_cluster_goes_with_the_cluster_of_its_nodes_and_changes_no_usage(books, is_first):
    sources = [outages(("n1", -1000, -999, "old"), ("n1", 1, 2, "fan")), Sacct("hpc").run(1, 0, 10 * HOUR)]
    ledger = books.ingest(*sources[:: 1 if is_first else -1]).ledger
    assert [(row.cluster, *figures(row)) for row in ledger.reliability(TEN_HOURS).nodes] == [("hpc", 9, 1, 1)]
    assert ledger.reliability().totals.outages == 2
    assert (ledger.report().start, ledger.report().totals["held_gpu_hours"]) == (at(0), 10)


@pytest.mark.parametrize(("title", "east"), [("cluster", "east"), ("Cluster Name", "East")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_column_of_clusters_tells_nodes_of_one_name_apart(books, order, title, east):
    rows = [(east, "n1", 1, 2), ("west", "n1", 1, 4), ("west", "n1", 5, 6), ("", "n2", 1, 3)]
    lines = [f"{cluster},{node},{spelled(start * HOUR)},{spelled(end * HOUR)}" for cluster, node, start, end in rows]
    table = Recording([f"{title},node,start,end", *lines])
    with pytest.raises(gpuledger.SourceError, match="cannot all be east"):
        books.ingest(table, cluster="east")
    west = Sacct("west").run(1, 0, 10 * HOUR).run(2, 0, 10 * HOUR, nodes="n2")
    report = books.ingest(*[table, Sacct("east").run(1, 0, 10 * HOUR), west][::order]).ledger.reliability(TEN_HOURS)
    assert sorted((row.cluster, *figures(row)) for row in report.nodes) == [
        ("east", 9, 1, 1),
        ("west", 6, 4, 2),
        ("west", 8, 2, 1),
    ]


def test_the_outage_of_a_node_that_only_the_inventory_knows_goes_with_that_nodes_cluster(books):
    books.configure(FLEET).ingest(Sacct("hpc").run(1, 0, 10 * HOUR), outages(("n2", 1, 2, "Dead on arrival")))
    report = books.ledger.reliability(TEN_HOURS)
    assert ({row.cluster for row in report.nodes}, figures(report.totals)) == ({"hpc"}, (39, 1, 1))


def test_a_table_of_outages_does_not_take_the_inventory_from_a_cluster_of_job_tables(books):
    books.configure(
        FLEET + 'billing.idle = "platform"\npool = [{ month = "2026-11", amount = 17280, cluster = "hpc" }]'
    )
    jobs = Recording(["job,team,start,end,gpus,gpu_model", f"1,a,{spelled(0)},{spelled(DAY)},2,H100"])
    books.ingest(jobs, cluster="hpc", period=gpuledger.Period(month="2026-11"))
    before = amounts(books.ledger.statement("2026-11"))
    books.ingest(outages(("n2", 1, 2, "fan")))
    assert amounts(books.ledger.statement("2026-11")) == before == {"(platform)": "17232.00", "a": "48.00"}
    assert {row.cluster for row in books.ledger.reliability(TEN_HOURS).nodes} == {"hpc"}


@pytest.mark.parametrize("order", [1, -1])
def test_an_outage_with_no_end_lasts_until_a_later_table_gives_one_which_is_a_repair(books, order):
    first, second = [outages(("n1", 1, None, "GPU")), outages(("n1", 1, 3, "GPU"))][::order]
    books.ingest(Node().idles(0, 0, 10 * HOUR).xid(79, HOUR, 10 * HOUR), first)
    assert books.ledger.reliability(TEN_HOURS).totals.down_hours == (9 if order == 1 else 2)
    assert figures(books.ingest(second).ledger.reliability(TEN_HOURS).totals) == (8, 2, 1)
    assert books.ledger.faults().nodes[0].faults[0].ended_by == "repair"


@pytest.mark.parametrize(("others", "lemons"), [(0, ["n1"]), (3, [])])
def test_a_lemon_fails_far_more_often_than_the_other_nodes(books, others, lemons):
    rows = [(f"n{node}", 3 * n, 3 * n + 1, "fan") for node in range(1, 5) for n in range(3 if node == 1 else others)]
    books.configure(FLEET).ingest(outages(*rows), Sacct().run(7, 8 * HOUR, 9 * HOUR, state="NODE_FAIL"))
    report = books.ledger.reliability(TEN_HOURS)
    assert [lemon.node for lemon in report.lemons] == lemons
    evidence = "4 failures where the other nodes' rate gives 0.0; 3 of them from fan; 3 repairs; 1 job ended (7)."
    assert [lemon.evidence for lemon in report.lemons] == [evidence] * len(lemons)


def test_the_public_fault_trace(books, field_data):
    events = json.loads(gzip.decompress((field_data / "health" / "fault_trace.json.gz").read_bytes()))
    zero, names, begun, lines = datetime(2025, 1, 1, tzinfo=UTC), {}, {}, ["node,start,end,cause"]
    for event in events:
        node = names.setdefault(event["node_id"], f"s{len(names) + 1}")
        key, moment = (node, json.dumps(event["fault_type"])), zero + timedelta(days=event["event_time"])
        if event["event_type"] == "fault_start":
            begun.setdefault(key, []).append(moment)
        else:
            lines.append(f"{node},{begun[key].pop(0).isoformat()},{moment.isoformat()},{event['fault_type']['Level']}")
    books.configure('inventory = [{ nodes = "s[1-400]", gpu_model = "GPU", gpus_per_node = 8 }]')
    report = books.ingest(Recording(lines)).ledger.reliability(gpuledger.Period(start=zero, end=zero + timedelta(349)))
    totals = report.totals
    assert (len(lines) - 1, totals.nodes, totals.outages, round(totals.availability, 5)) == (584, 400, 582, 0.97685)
    assert (round(totals.mtbf_hours / 24, 1), round(totals.mttr_hours / 24, 4)) == (234.3, 5.5521)
    assert len(report.lemons[0].failures) == 14
