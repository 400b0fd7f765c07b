"""The waits of jobs that Kueue holds back before they have pods, and the hours that preemption costs."""

import random

import pytest

from tests.analysis.waits.test_queue import rows
from tests.scenario import H100, HOUR, MINUTE, Recording, Sacct, period, unix
from tests.sources.kubernetes.kueue import Workload, pod_set, watch

DAY_SHIFT = period(0, 8 * HOUR)


def pod(recording, name, created, start, end, owner="PyTorchJob/ft", gpus=2, **options):
    """A pod of the namespace `b`, which is scraped from its creation. With no `start`, it is never placed."""
    own = {"namespace": "b", "pod": name, "uid": f"uid-{name}"}
    owned = dict(zip(("created_by_kind", "created_by_name"), owner.split("/"), strict=True)) if owner else {}
    if start != created:
        recording.pod(f"b/{name}", created, start or end, gpus, node=None, **owned, **options)
    if start is not None:
        recording.pod(f"b/{name}", start, end, gpus, **owned, **options)
    return recording.series("kube_pod_created", own, unix(created), created, end)


def job(recording, created, end, *runs):
    labels = {"namespace": "b", "job_name": "j"}
    for start, stop in runs:
        recording.series("kube_job_status_start_time", labels, unix(start), start, stop)
    return recording.series("kube_job_created", labels, unix(created), created, end)


def cluster():
    return Recording().node("status_capacity", 8, 0, 8 * HOUR, resource="nvidia_com_gpu")


def figures(books, *names, during=DAY_SHIFT):
    row = rows(books, during)["b"]
    return [pytest.approx(row[name], abs=1e-3) for name in names]


def codes(books, **options):
    return {finding.code for finding in books.ledger.queue(DAY_SHIFT, **options).findings}


@pytest.fixture
def preempted_job():
    """It is admitted at 01:00, preempted at 02:00, and admitted again at 06:00."""
    recording = job(cluster(), 0, 8 * HOUR, (HOUR, 2 * HOUR), (6 * HOUR, 8 * HOUR))
    pod(recording, "first", HOUR, HOUR, 2 * HOUR, "Job/j")
    return pod(recording, "second", 6 * HOUR, 6 * HOUR, 8 * HOUR, "Job/j")


def test_a_job_waits_again_from_when_it_lost_its_pods(books, preempted_job):
    books.ingest(preempted_job)
    names = "started", "wait_max_seconds", "waiting_gpu_hours", "preempted", "preempted_gpu_hours"
    assert figures(books, *names) == [2, 4 * HOUR, 10, 1, 2]
    assert figures(books, *names, during=period(3 * HOUR, 8 * HOUR)) == [1, 4 * HOUR, 6, 0, 0]
    assert figures(books, *names, during=period(2 * HOUR, 3 * HOUR)) == [0, None, 2, 1, 2]


def test_a_job_with_a_reused_name_waits_from_its_own_creation(books):
    recording = job(job(cluster(), 0, 2 * HOUR, (HOUR, 2 * HOUR)), 3 * HOUR, 8 * HOUR, (5 * HOUR, 8 * HOUR))
    pod(recording, "old", HOUR, HOUR, 2 * HOUR, "Job/j")
    books.ingest(pod(recording, "new", 5 * HOUR, 5 * HOUR, 8 * HOUR, "Job/j"))
    assert figures(books, "waiting_gpu_hours", "wait_max_seconds", "preempted") == [6, 2 * HOUR, 0]


def test_a_pod_that_replaces_one_which_failed_at_once_did_not_wait(books):
    recording = pod(job(cluster(), 0, 8 * HOUR, (HOUR, 8 * HOUR)), "failed", HOUR, HOUR, HOUR + 30, "Job/j")
    books.ingest(pod(recording, "retry", HOUR + MINUTE, HOUR + MINUTE, 2 * HOUR, "Job/j"))
    assert figures(books, "waiting_gpu_hours") == [2]


def test_a_wait_that_only_a_gauge_shows_is_not_passed_off_as_a_short_one(books):
    recording = cluster().series("kueue_pending_workloads", {"cluster_queue": "q", "status": "active"}, 1, 0, 4 * HOUR)
    books.ingest(pod(recording, "ft-master-0", 4 * HOUR, 4 * HOUR + 30, 8 * HOUR))
    assert figures(books, "started", "wait_p50_seconds") == [1, None]
    assert codes(books) == {"wait_unknown", "waits_missing"}
    assert codes(books, where="team=b") == {"wait_unknown"}


def test_the_wait_of_a_pod_from_kueue_is_known_only_if_a_gauge_shows_that_nothing_was_held(books):
    books.ingest(pod(cluster(), "p", HOUR, HOUR + 30, 2 * HOUR, labels={"kueue_x_k8s_io_local_queue_name": "main"}))
    assert figures(books, "started", "wait_max_seconds") == [1, None]
    books.ingest(Recording().series("kueue_pending_workloads", {"cluster_queue": "q"}, 0, 0, 2 * HOUR))
    assert figures(books, "started", "wait_max_seconds") == [1, 30]


def test_a_gauge_adds_nothing_to_waits_that_are_known(books, preempted_job):
    def pending(at):
        return int(at <= HOUR or 2 * HOUR <= at <= 6 * HOUR)

    books.ingest(preempted_job.series("kueue_pending_workloads", {"cluster_queue": "q"}, pending, 0, 8 * HOUR))
    assert codes(books) == set()


def test_a_workload_without_pods_has_its_team_queue_owner_and_labels(books, monkeypatch):
    books.configure('team = [{ name_from = "label:team" }]')
    watch(books, monkeypatch, 2 * HOUR, 4 * HOUR, Workload(HOUR, pod_set(count=4, labels={"team": "nlp"})))
    (row,) = books.ledger.queue(period(0, 4 * HOUR), by="team,queue,owner,workload,size,gpu_model").rows
    assert list(row.values())[:6] == ["nlp", "research", "PyTorchJob/ft", "ft", "2-4", H100.replace(" ", "-")]
    assert [row["waiting"], row["longest_waiting_seconds"], row["waiting_gpu_hours"]] == [4, 3 * HOUR, 24]


def test_the_first_pods_take_over_their_workloads_wait(books, monkeypatch):
    recording = cluster()
    for name in ("one", "two"):
        pod(recording, name, 4 * HOUR, 4 * HOUR + 30 * MINUTE, 6 * HOUR)
    pod(recording, "replacement", 6 * HOUR, 6 * HOUR, 8 * HOUR, labels={"kueue_x_k8s_io_podset": "main"})
    watch(books.ingest(recording), monkeypatch, 0, 8 * HOUR, Workload(0, pod_set(count=2)).admit(4 * HOUR))
    waits = {name: row["wait_max_seconds"] / HOUR for name, row in rows(books, DAY_SHIFT, "workload").items()}
    assert (waits, figures(books, "waiting_gpu_hours")) == ({"one": 4.5, "two": 4.5, "replacement": 0}, [18])


@pytest.mark.parametrize(("admitted", "waited"), [(3 * HOUR, [1, 0, 6]), (None, [0, 1, 16])])
def test_a_gated_pod_and_its_workload_wait_once(books, monkeypatch, admitted, waited):
    books.ingest(pod(cluster(), "gated", 0, admitted, 8 * HOUR, owner=None))
    workload = Workload(1, owners=["Pod/gated"])
    watch(books, monkeypatch, 0, 8 * HOUR, workload.admit(admitted) if admitted else workload)
    assert figures(books, "started", "waiting", "waiting_gpu_hours") == waited
    assert list(rows(books, DAY_SHIFT, "workload")) == ["gated"]


def test_a_gated_pod_does_not_wait_for_gpus_while_its_workload_is_inactive(books, monkeypatch):
    books.ingest(pod(cluster(), "gated", 0, None, 8 * HOUR, owner=None))
    watch(books, monkeypatch, 0, 8 * HOUR, Workload(0, owners=["Pod/gated"]).activate(HOUR, False))
    assert figures(books, "waiting", "waiting_gpu_hours") == [0, 2]


@pytest.mark.parametrize("seed", range(4))
def test_a_job_and_its_workload_give_the_same_waits_however_they_were_read(books, monkeypatch, preempted_job, seed):
    chance = random.Random(seed)
    workload = Workload(0, owners=["Job/j"]).admit(HOUR).evict(2 * HOUR).admit(6 * HOUR)
    watches = [sorted(chance.sample(range(0, 8 * HOUR, 600), 2)) for _ in range(seed)] or [(0, 8 * HOUR)]
    for start, end in watches:
        watch(books, monkeypatch, start, end, workload, cuts=chance.sample(range(start + 1, end), 2))
    books.ingest(preempted_job)
    assert figures(books, "started", "waiting_gpu_hours", "preempted_gpu_hours") == [2, 10, 2]


def twice_preempted():
    workload = Workload(0).admit(HOUR).evict(2 * HOUR).admit(3 * HOUR).evict(4 * HOUR).admit(7 * HOUR)
    recording = cluster()
    for hour in (1, 3, 7):
        pod(recording, f"run-{hour}", hour * HOUR, hour * HOUR, (hour + 1) * HOUR)
    return workload, recording


def test_each_readmission_has_its_own_wait(books, monkeypatch):
    workload, recording = twice_preempted()
    watch(books.ingest(recording), monkeypatch, 0, 8 * HOUR, workload)
    found = {
        name: (row["wait_max_seconds"], row["preempted"]) for name, row in rows(books, DAY_SHIFT, "workload").items()
    }
    assert found == {"run-1": (HOUR, 1), "run-3": (HOUR, 1), "run-7": (3 * HOUR, 0)}
    assert books.ledger.verify(deep=True).findings == []


def test_a_later_wait_that_nobody_saw_is_unknown(books, monkeypatch):
    """The condition Requeued still has the time of the first eviction."""
    workload, recording = twice_preempted()
    watch(books.ingest(recording), monkeypatch, 7 * HOUR + 600, 8 * HOUR, workload)
    assert figures(books, "started", "wait_max_seconds", during=period(6 * HOUR, 8 * HOUR)) == [1, None]


def test_another_eviction_is_no_preemption_and_its_backoff_is_no_wait(books, monkeypatch, preempted_job):
    workload = Workload(0, owners=["Job/j"]).admit(HOUR).evict(2 * HOUR, "PodsReadyTimeout").requeue(5 * HOUR)
    watch(books.ingest(preempted_job), monkeypatch, 0, 8 * HOUR, workload.admit(6 * HOUR))
    assert figures(books, "waiting_gpu_hours", "preempted") == [4, 0]


def test_workloads_of_one_name_stay_apart_and_a_deleted_one_waits_no_more(books, monkeypatch):
    old, new = Workload(0, uid="old").delete(HOUR), Workload(2 * HOUR, uid="new").admit(5 * HOUR).finish(6 * HOUR)
    watch(books, monkeypatch, 0, 8 * HOUR, old, new, Workload(7 * HOUR, name="last").delete(8 * HOUR - 60))
    names = "started", "waiting", "wait_max_seconds", "waiting_gpu_hours"
    assert figures(books, *names) == [1, 0, 3 * HOUR, 2 + 6 + 2 * 59 / 60]


def test_a_workload_that_had_finished_when_it_was_first_read_still_has_its_wait(books, monkeypatch):
    watch(books, monkeypatch, 7 * HOUR, 8 * HOUR, Workload(0, pod_set(count=2)).admit(HOUR).finish(2 * HOUR))
    assert figures(books, "started", "waiting_gpu_hours") == [2, 4]


def test_pods_that_had_finished_do_not_wait_again(books, monkeypatch):
    workload = Workload(0, pod_set(count=4, gpus=1)).admit(HOUR)
    workload.status["reclaimablePods"] = [{"name": "main", "count": 3}]
    watch(books, monkeypatch, 0, 8 * HOUR, workload.evict(2 * HOUR))
    assert figures(books, "waiting", "waiting_gpu_hours") == [1, 4 + 6]


def test_a_workload_of_unknown_size_waits_for_no_number_of_gpus(books, monkeypatch):
    books.ingest(Recording().gpu(0, 0, 8 * HOUR))
    watch(books, monkeypatch, 0, 8 * HOUR, Workload(0, pod_set(gpus=0, resourceClaims=[{"name": "cards"}])))
    assert figures(books, "waiting", "waiting_gpu_hours") == [1, None]
    assert (list(rows(books, DAY_SHIFT, "size")), codes(books)) == ([None], {"waiting_unsized"})
    assert books.ledger.capacity(DAY_SHIFT).unsized_waiting_hours == 8


def test_the_schedulers_preemption_of_a_pod_costs_its_whole_run(books):
    own = {"namespace": "b", "pod": "p", "uid": "uid-p", "reason": "PreemptionByScheduler"}
    recording = pod(cluster(), "p", 0, 0, 3 * HOUR, owner=None)
    books.ingest(recording.series("kube_pod_status_disruption_reason", own, 1, 3 * HOUR - 30, 3 * HOUR))
    assert figures(books, "preempted", "preempted_gpu_hours", during=period(2 * HOUR, 4 * HOUR)) == [1, 6]
    assert books.held("state") == {"Preempted": 6}


def test_slurms_preemption_costs_the_whole_run(books, run):
    books.ingest(Sacct().run(1, 0, 3 * HOUR, 4, account="b", state="PREEMPTED").run(2, 0, 3 * HOUR, account="b"))
    assert figures(books, "preempted", "preempted_gpu_hours", during=period(2 * HOUR, 4 * HOUR)) == [1, 12]
    assert "preempted" in run("queue", "--ledger", books.path).stdout


@pytest.mark.parametrize("owner", [None, "PyTorchJob/admitted"])
def test_a_pod_that_kueue_does_not_hold_back_explains_none_of_its_gauge(books, owner):
    recording = cluster().series("kueue_pending_workloads", {"cluster_queue": "q"}, 1, 0, 4 * HOUR)
    pod(recording, "stuck", 0, None, 8 * HOUR, owner)
    books.ingest(pod(recording, "ft-0", 4 * HOUR, 4 * HOUR, 8 * HOUR, labels={"kueue_x_k8s_io_local_queue_name": "q"}))
    assert figures(books, "started", "wait_p50_seconds") == [1, None]


def test_the_jobs_of_a_job_set_are_one_job_to_a_gauge(books):
    recording = cluster().series("kueue_pending_workloads", {"cluster_queue": "q"}, 2, 0, 4 * HOUR)
    for name in ("j", "k"):
        own = {"namespace": "b", "job_name": name}
        recording.series("kube_job_created", own, unix(0), 0, 8 * HOUR)
        recording.series("kube_job_status_start_time", own, unix(4 * HOUR), 4 * HOUR, 8 * HOUR)
        pod(
            recording, name, 4 * HOUR, 4 * HOUR, 8 * HOUR, f"Job/{name}", labels={"jobset_sigs_k8s_io_jobset_name": "s"}
        )
    assert "waits_missing" in codes(books.ingest(recording))


def test_owners_in_lower_case_are_the_same_owners(books):
    labels = {"ray_io_originated_from_cr_name": "tune", "ray_io_originated_from_crd": "rayjob"}
    recording = pod(cluster(), "worker", 0, 0, HOUR, "raycluster/tune-x", labels=labels)
    books.ingest(pod(recording, "master", 0, 0, HOUR, "pytorchjob/ft"))
    assert set(books.held("owner")) == {"RayJob/tune", "PyTorchJob/ft"}


def test_the_units_of_a_divided_node_make_no_room_for_more_cards_than_it_has(books):
    recording = Recording().gpu(0, 0, HOUR).node("status_capacity", 10, 0, HOUR, resource="volcano_sh_vgpu_number")
    books.ingest(pod(recording, "wide", 0, None, HOUR, gpus=4))
    assert "fits_no_node" in codes(books)
