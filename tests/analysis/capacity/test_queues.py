"""What the gauges and objects of Kueue, KAI and Volcano add to a plan, and pods that fit no node."""

import numpy as np
import pytest

from gpuledger.simulator import Series
from tests.analysis.capacity.fleets import codes, pending, plan
from tests.metering.test_fractions import ask
from tests.pipeline.fleets import MIDNIGHT_MS, PERIOD, read
from tests.scenario import A100, DAY, H100, HOUR, MINUTE, Recording, unix
from tests.sources.kubernetes.kueue import GPU, Workload, pod_set, watch
from tests.testbed import prometheus

END = 4 * HOUR
GPUS_OF_QUEUE = {"cluster_queue": "q", "flavor": "h100", "cohort": "all", "resource": GPU}


def full_node(gpus=2):
    recording = Recording().node("status_capacity", gpus, 0, END, resource="nvidia_com_gpu").pod("a/work", 0, END, gpus)
    for card in range(gpus):
        recording.gpu(card, 0, END, "a/work", util=lambda at: 80 + at % 7)
    labels = {"namespace": "a", "pod": "work", "uid": "uid-work"}
    return recording.series("kube_pod_created", labels, unix(0), 0, END)


def with_waiting_jobs(count=1, queue="q", **labels):
    return full_node().series("kueue_pending_workloads", {"cluster_queue": queue} | labels, count, 0, END)


def test_work_of_unknown_size_leaves_no_verdict(books):
    assert plan(books.ingest(full_node())).verdict.action == "keep"
    report = plan(books.ingest(with_waiting_jobs()))
    assert (report.verdict.action, report.rows[0].verdict.action) == ("unknown", "unknown")
    assert (report.unsized_waiting_hours, "waiting_unsized" in codes(report)) == (4, True)


def test_one_clusters_unsized_work_leaves_the_fleet_without_a_verdict(books):
    report = plan(books.ingest(with_waiting_jobs(), cluster="x").ingest(full_node(), cluster="y"))
    assert [one.verdict.action for one in (*report.rows, report)] == ["unknown", "keep", "unknown"]


@pytest.mark.parametrize(
    "recording",
    [
        lambda: with_waiting_jobs(0),
        lambda: with_waiting_jobs(replica_role="follower"),
        lambda: with_waiting_jobs(lambda at: int(at % (2 * MINUTE) == MINUTE)),
        lambda: with_waiting_jobs(queue="cpus").series("kueue_cluster_queue_nominal_quota", GPUS_OF_QUEUE, 2, 0, END),
        lambda: with_waiting_jobs().series(
            "kueue_cluster_queue_resource_pending", {"cluster_queue": "q", "resource": GPU}, 0, 0, END
        ),
    ],
    ids=["none", "standby", "admitted at once", "a queue without GPUs", "jobs without GPUs"],
)
def test_gauges_that_show_no_wait_for_gpus_leave_the_verdict(books, recording):
    report = plan(books.ingest(recording()))
    assert (report.verdict.action, report.unsized_waiting_hours) == ("keep", 0)


def test_a_gauge_of_waiting_gpus_is_demand_and_a_gated_pod_is_in_it(books):
    recording = pending(with_waiting_jobs(2), "b/gated", 0, END, 1)
    recording.series("kueue_cluster_queue_resource_pending", {"cluster_queue": "q", "resource": GPU}, 3, 0, END)
    report = plan(books.ingest(recording))
    assert (report.reclaim.short_gpu_hours, report.unsized_waiting_hours, report.verdict.action) == (12, 0, "buy")


def test_workloads_take_the_place_of_the_gauge_and_wait_for_their_flavors_model(books, monkeypatch):
    books.ingest(with_waiting_jobs(5, "research").gpu(9, 0, END, node="n2", model=A100))
    report = plan(watch(books, monkeypatch, 0, END, Workload(0, pod_set(count=3))))
    assert {row.gpu_model: row.reclaim.waiting_gpu_hours for row in report.rows} == {H100: 24, A100: 0}
    assert (report.unsized_waiting_hours, report.verdict.action) == (0, "buy")


def use_of(report):
    (use,) = report.queues
    return use.quota_gpus, use.limit_gpus, use.mean_used_gpus, use.borrowed_gpu_hours, use.unused_gpu_hours


def three_then_one(scale=1):
    return lambda at: scale * (3 if at < HOUR else 1)


@pytest.mark.parametrize(
    ("labels", "gauges", "limit"),
    [
        (
            GPUS_OF_QUEUE,
            {
                "kueue_cluster_queue_nominal_quota": 2,
                "kueue_cluster_queue_borrowing_limit": 4,
                "kueue_cluster_queue_resource_usage": three_then_one(),
            },
            6,
        ),
        ({"queue_name": "q"}, {"kai_queue_deserved_gpus": 2, "kai_queue_allocated_gpus": three_then_one()}, None),
        (
            {"queue_name": "q", "resource": GPU},
            {
                "volcano_queue_deserved_scalar_resources": 2000,
                "volcano_queue_capacity_scalar_resources": 6000,
                "volcano_queue_allocated_scalar_resources": three_then_one(1000),
            },
            6,
        ),
    ],
    ids=["kueue", "kai", "volcano"],
)
def test_quota_and_borrowing_come_from_the_gauges_of_any_replica(books, labels, gauges, limit):
    recording = full_node()
    for name, value in gauges.items():
        for replica in ("one", "two"):
            recording.series(name, labels | {"instance": replica}, value, 0, END)
        recording.series(name, labels | {"resource": "cpu"}, 64, 0, END)
    assert use_of(plan(books.ingest(recording))) == (2, limit, 1.5, 1, 3)


def test_a_queue_without_a_bound_borrows_nothing(books):
    recording = full_node().series("kai_queue_deserved_gpus", {"queue_name": "q"}, -1, 0, END)
    books.ingest(recording.series("kai_queue_allocated_gpus", {"queue_name": "q"}, 2, 0, END))
    assert use_of(plan(books)) == (None, None, 2, 0, 0)


def test_a_quota_whose_use_is_not_known_has_no_figures_of_use(books):
    books.ingest(full_node().series("kueue_cluster_queue_nominal_quota", GPUS_OF_QUEUE, 2, 0, END))
    assert use_of(plan(books)) == (2, None, None, None, None)


def test_gauges_give_the_same_in_any_pieces_and_across_midnight(books):
    def piece(start, end):
        recording = (
            Recording().gpu(0, start, end).series("kueue_cluster_queue_nominal_quota", GPUS_OF_QUEUE, 2, start, end)
        )
        return recording.series(
            "kueue_cluster_queue_resource_usage", GPUS_OF_QUEUE, lambda at: 3 if at < DAY + HOUR else 1, start, end
        )

    books.ingest(piece(DAY + HOUR, DAY + 2 * HOUR), piece(DAY - 2 * HOUR, DAY + 600), piece(DAY, DAY + HOUR))
    assert use_of(plan(books, 26, 22)) == (2, None, 2.5, 3, 1)


def test_quota_and_borrowing_come_from_kueues_objects(books, monkeypatch, run, tmp_path):
    workloads = Workload(0, pod_set(gpus=1)).admit(0), Workload(0, name="short").admit(0).finish(HOUR)
    report = plan(watch(books.ingest(full_node()), monkeypatch, 0, END, *workloads), html=tmp_path / "plan.html")
    assert use_of(report) == pytest.approx((2, 6, 1.5, 1, 3), abs=1e-3)
    assert (report.queues[0].gpu_model, report.queues[0].cohort) == (H100, "all")
    assert plan(books, where="gpu_model=*A100*").queues == []
    assert "research" in (tmp_path / "plan.html").read_text()
    assert "borrowed" in run("capacity", "--ledger", books.path, "--details").stdout


def test_a_live_read_fetches_the_gauges(tmp_path):
    def series(name, labels, value):
        times_ms = MIDNIGHT_MS + np.arange(60) * 60_000
        return Series({"__name__": name} | labels, times_ms, np.full(60, float(value)))

    site = [
        series("DCGM_FI_DEV_GPU_UTIL", {"UUID": "GPU-0", "Hostname": "n1"}, 0),
        series("kueue_pending_workloads", {"cluster_queue": "q", "status": "active"}, 1),
        series("kueue_cluster_queue_nominal_quota", GPUS_OF_QUEUE, 2),
        series("kueue_cluster_queue_borrowing_limit", GPUS_OF_QUEUE, np.inf),
        series("kueue_cluster_queue_resource_usage", GPUS_OF_QUEUE, 3),
    ]
    with prometheus(tmp_path) as server:
        server.load(site)
        report = read(tmp_path / "ledger", server.url).capacity(PERIOD)
    assert (use_of(report), report.unsized_waiting_hours) == ((2, None, 3, 1, 0), 1)


@pytest.mark.parametrize(
    ("gpus", "more", "is_demand"),
    [
        (2, lambda recording: recording, True),
        (8, lambda recording: recording, False),
        (
            8,
            lambda recording: recording.node("status_capacity", 8, -DAY, -DAY + HOUR, "n2", resource="nvidia_com_gpu"),
            True,
        ),
        (8, lambda recording: recording.node("labels", 1, 0, END, label_karpenter_sh_nodepool="small"), True),
        (64, lambda recording: recording.node("labels", 1, 0, END, label_karpenter_sh_nodepool="small"), False),
    ],
    ids=["fits", "too large", "a pool that is back at zero", "a pool that may never have grown", "beyond any cloud"],
)
def test_a_pod_that_fits_no_node_is_a_finding_and_not_demand(books, gpus, more, is_demand):
    report = plan(books.ingest(pending(more(full_node()), "b/large", 0, END, gpus)))
    assert (report.reclaim.waiting_gpu_hours, report.verdict.action) == (
        (4 * gpus, "buy") if is_demand else (0, "keep")
    )
    assert ("fits_no_node" in codes(report)) != is_demand
    assert ("fits_no_node" in codes(books.ledger.queue())) != is_demand


def test_a_job_that_spans_nodes_fits_if_each_of_its_pods_does(books, monkeypatch):
    jobs = Workload(0, pod_set(count=8)), Workload(0, pod_set(gpus=16), name="typo", owners=["Job/typo"])
    report = plan(watch(books.ingest(full_node()), monkeypatch, 0, END, *jobs))
    assert (report.reclaim.waiting_gpu_hours, "fits_no_node" in codes(report)) == (64, True)


@pytest.mark.parametrize(
    ("card_mib", "asked_mib", "labels", "waiting_gpu_hours"),
    [
        (16_000, 8_000, {}, 2),
        (160_000, 120_000, {}, 3),
        (16_000, 20_000, {}, 0),
        (16_000, 20_000, {"label_karpenter_sh_nodepool": "small"}, 4),
        (16_000, 2_000_000, {"label_karpenter_sh_nodepool": "small"}, 0),
    ],
)
def test_a_request_for_memory_is_weighed_against_the_clusters_cards(
    books, card_mib, asked_mib, labels, waiting_gpu_hours
):
    recording = full_node().node("labels", 1, 0, END, label_nvidia_com_gpu_memory=str(card_mib), **labels)
    request = {"namespace": "b", "pod": "p", "uid": "uid-p", "container": "main", "resource": "nvidia_com_gpumem"}
    pending(recording, "b/p", 0, END, 1).series("kube_pod_container_resource_requests", request, asked_mib, 0, END)
    report = plan(books.ingest(recording))
    assert report.reclaim.waiting_gpu_hours == waiting_gpu_hours
    assert ("fits_no_node" in codes(report)) == (not waiting_gpu_hours)


def test_a_pod_that_got_a_node_waited_for_its_share_of_that_nodes_card(books):
    recording = full_node().node("labels", 1, 0, END, label_nvidia_com_gpu_memory="160000")
    pod = {"namespace": "b", "pod": "p", "uid": "uid-p"}
    ask(recording, "b/p", start=2 * HOUR, end=END, gpumem=120_000).series("kube_pod_created", pod, unix(0), 0, END)
    assert plan(books.ingest(recording)).reclaim.waiting_gpu_hours == 1.5
