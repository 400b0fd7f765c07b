"""Waits, from every scheduler."""

import json
import re

import pytest

from tests.scenario import DAY, HOUR, MINUTE, Recording, Sacct, job_table, period, unix


def pod(recording, name, created, scheduled, end, **options):
    namespace, own = name.split("/")
    recording.pod(
        name, created if scheduled is None else scheduled, end, node=None if scheduled is None else "n1", **options
    )
    labels = {"namespace": namespace, "pod": own, "uid": f"uid-{own}"}
    return recording.series("kube_pod_created", labels, unix(created), end - 30, end)


def rows(books, during=None, by="team", **options):
    return {row.pop(by): row for row in books.ledger.queue(during or period(0, 4 * HOUR), by=by, **options).rows}


@pytest.fixture
def slurm(books):
    records = Sacct()
    for job, minutes in enumerate((0, 10, 20, 40), 1):
        records.run(job, HOUR + minutes * MINUTE, 2 * HOUR, 2 ** (job - 1), submitted=0, eligible=HOUR)
    records.run("5_[1-3]", None, None, 2, submitted=3 * HOUR, raw=5).run(6, None, None, submitted=0, eligible="Unknown")
    records.run(7, None, HOUR, 4, submitted=0, state="CANCELLED").run(8, 3 * HOUR, 4 * HOUR, 0, submitted=0)
    return books.ingest(records)


def test_slurm_waits_from_eligible_to_start(slurm):
    assert rows(slurm) == {
        "a": {
            "started": 4,
            "waiting": 3,
            "wait_p50_seconds": 900,
            "wait_p95_seconds": 2220,
            "wait_max_seconds": 2400,
            "longest_waiting_seconds": 3600,
            "waiting_gpu_hours": (20 + 80 + 320) / 60 + 6 + 4,
            "met_objective_ratio": 0.5,
            "preempted": 0,
            "preempted_gpu_hours": 0,
        }
    }
    assert rows(slurm, objective="20m")["a"]["met_objective_ratio"] == 0.75
    assert {size: row["started"] for size, row in rows(slurm, by="size").items()} == {"1": 1, "2-4": 2, "5-8": 1}


def test_a_job_that_started_after_the_period_was_waiting_at_its_end(books):
    books.ingest(Sacct().run(1, 2 * HOUR, 3 * HOUR, submitted=-HOUR))
    row = rows(books, period(0, HOUR))["a"]
    assert [row[key] for key in ("started", "waiting", "longest_waiting_seconds", "waiting_gpu_hours")] == [
        0,
        1,
        7200,
        1,
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_a_waiting_record_gives_way_to_its_run(books, order):
    books.ingest(*[Sacct().run(1, None, None, submitted=0), Sacct().run(1, HOUR, 2 * HOUR, submitted=0)][::order])
    assert (rows(books)["a"]["started"], rows(books)["a"]["waiting"]) == (1, 0)


def test_pods_wait_from_creation_to_scheduling(books):
    recording = pod(Recording(), "a/p", 0, 3510, 4 * HOUR, priority_class="high")
    pod(recording, "b/still", HOUR, None, 4 * HOUR, gpus=8)
    books.ingest(pod(recording, "b/deleted", 0, None, HOUR))
    found = rows(books)
    assert (found["a"]["wait_p95_seconds"], list(rows(books, by="priority_class"))) == (3510, ["high", None])
    assert [found["b"][key] for key in ("started", "waiting", "longest_waiting_seconds", "waiting_gpu_hours")] == [
        0,
        1,
        10800,
        25,
    ]


def test_waiting_stops_where_its_own_clusters_data_does(books):
    books.ingest(pod(Recording().gpu(0, 0, HOUR), "a/stuck", 600, None, HOUR), cluster="x")
    books.ingest(pod(Recording(), "b/p", 0, 30, 4 * HOUR), cluster="y")
    stuck = rows(books)["a"]
    assert [stuck["waiting"], stuck["longest_waiting_seconds"]] == [1, 3000]
    assert stuck["waiting_gpu_hours"] == pytest.approx(50 / 60)
    assert "queue_not_current" in {one.code for one in books.ledger.queue(period(0, 4 * HOUR)).findings}
    assert rows(books, period(2 * HOUR, 4 * HOUR)) == {}


@pytest.mark.parametrize("with_start_time", [True, False])
def test_a_suspended_jobs_first_pods_waited_since_the_job_was_made(books, with_start_time):
    owner, job = {"created_by_kind": "Job", "created_by_name": "j"}, {"namespace": "a", "job_name": "j"}
    recording = pod(Recording(), "a/first", HOUR, HOUR + 30, 2 * HOUR, **owner)
    pod(recording, "a/retry", 2 * HOUR, 2 * HOUR + 30, 3 * HOUR, **owner).series(
        "kube_job_created", job, unix(0), 0, HOUR
    )
    if with_start_time:
        recording.series("kube_job_status_start_time", job, unix(HOUR), HOUR, 2 * HOUR)
    waits = {name: row["wait_max_seconds"] for name, row in rows(books.ingest(recording), by="workload").items()}
    assert waits == {"first": 3630, "retry": 30}


def test_tables_and_team_rules(books):
    books.ingest(
        job_table("1,a,1,1,2,2026-11-02T00:30:00", "2,b,1,,,2026-11-02T03:00:00", "3,c,1,1,2,", more="submitted")
    )
    books.configure('queue.objective = "1h"\nteam = [{ name = "ab", match = { team = ["a", "b"] } }]')
    found = rows(books)
    assert [found["ab"][key] for key in ("started", "waiting", "wait_p50_seconds", "met_objective_ratio")] == [
        1,
        1,
        1800,
        1,
    ]
    assert (found["c"]["started"], found["c"]["wait_p50_seconds"]) == (1, None)
    assert "wait_unknown" in {one.code for one in books.ledger.queue().findings}


def test_a_pod_that_was_on_its_node_when_first_seen_has_no_known_wait(books):
    recording = pod(Recording(), "a/p", -DAY, 0, HOUR)
    recording.series("kube_pod_created", {"namespace": "a", "pod": "p", "uid": "uid-p"}, unix(-DAY), 0, HOUR)
    books.ingest(Recording(line for line in recording.lines if "scheduled_time" not in line))
    assert rows(books)["a"]["wait_p50_seconds"] is None


def test_nothing_waited(books):
    assert [one.code for one in books.ledger.queue(period(0, DAY)).findings] == ["empty_period"]


def test_the_command(slurm, run):
    common = ["queue", "--ledger", slurm.path, "--month", "2026-11"]
    assert re.search(r"a +4 +15m +37m +40m +50% +3 ", run(*common).stdout)
    assert (
        json.loads(run(*common, "--by", "partition,gpu_model,day", "--format", "json").stdout)["rows"][0]["started"]
        == 4
    )


def test_reservation_pods_are_no_workloads(books):
    recording = Recording().pod("nlp/train", 0, HOUR).pod("kai-resource-reservation/gpu-reservation-n1-x", 0, HOUR)
    books.ingest(recording.pod("holders/card", 0, HOUR))

    def namespaces():
        return {row["namespace"] for row in books.ledger.queue(period(0, HOUR), by="namespace").rows}

    assert namespaces() == {"nlp", "holders"}
    books.configure('[[telemetry.dialect]]\nname = "own"\nreservation_namespaces = ["holders"]')
    assert namespaces() == {"nlp"}
