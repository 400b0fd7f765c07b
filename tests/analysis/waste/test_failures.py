"""Hung jobs, crash loops, idle cloud nodes, and idle readings that must not be believed."""

import pytest

from tests.analysis.waste.cases import IDLE, busy, found, pausing, restless
from tests.scenario import HOUR, MINUTE, Recording, Sacct, unix

SPINNING = {"util": 100, "power": restless(120)}


@pytest.mark.parametrize(
    ("first", "second", "hours"),
    [
        (SPINNING, SPINNING, 4),
        (SPINNING, {"util": 0, "power": restless(70)}, 4),
        (SPINNING, busy(), None),
        (SPINNING | {"occupancy": 0.4}, SPINNING, None),
        ({"util": 100}, {"util": 100}, None),
        (SPINNING | {"model": "Unheard of"}, SPINNING | {"model": "Unheard of"}, None),
    ],
)
def test_a_job_is_hung_only_if_no_gpu_works_and_power_shows_it(books, first, second, hours):
    books.ingest(Recording().gpu(0, 0, 2 * HOUR, "a/p", **first).gpu(1, 0, 2 * HOUR, "a/p", **second))
    assert found(books) == ({("hung_job", "a/p"): hours} if hours else {})


def failing_pods(starts, phase="Failed", readings=IDLE):
    """Each pod of one Job holds a card of its own for 10 minutes."""
    recording = Recording()
    for number, start in enumerate(minute * MINUTE for minute in starts):
        name, end = f"try-{number}", start + 10 * MINUTE
        recording.pod(f"a/{name}", start, end + MINUTE, created_by_kind="Job", created_by_name="try")
        own = {"namespace": "a", "pod": name, "uid": f"uid-{name}"}
        recording.series("kube_pod_status_phase", own | {"phase": phase}, 1, end, end + MINUTE)
        recording.series("kube_pod_completion_time", own, unix(end), end, end + MINUTE)
        recording.gpu(number, start, end, f"a/{name}", **readings)
    return recording


@pytest.mark.parametrize(
    ("recording", "is_loop"),
    [
        (failing_pods([0, 12, 24]), True),
        (failing_pods([0, 12]), False),
        (failing_pods([0, 0, 1]), False),
        (failing_pods([0, 60, 120]), False),
        (failing_pods([0, 12, 24], phase="Succeeded"), False),
        (failing_pods([0, 12, 24], readings=busy()), False),
    ],
)
def test_a_crash_loop_is_idle_pods_that_fail_one_soon_after_another(books, recording, is_loop):
    assert found(books.ingest(recording)) == ({("crash_loop", "a/Job/try"): 0.5} if is_loop else {})


@pytest.mark.parametrize("restarts", [True, False])
def test_a_container_that_restarts_in_place_is_a_crash_loop(books, restarts):
    """It works for the first minute of every ten. Five runs have ended, with 9 idle minutes in each."""
    recording = Recording().pod("a/p", 0, HOUR).gpu(0, 0, HOUR, "a/p", util=lambda at: 50 if at % 600 < 60 else 0)
    own = {"namespace": "a", "pod": "p", "uid": "uid-p", "container": "main"}
    recording.series("kube_pod_container_status_restarts_total", own, lambda at: at // 600 if restarts else 0, 0, HOUR)
    assert found(books.ingest(recording)) == ({("crash_loop", "a/p"): 0.75} if restarts else {})


@pytest.mark.parametrize("state", ["FAILED", "COMPLETED"])
def test_the_tasks_of_an_array_that_fail_in_turn_are_one_crash_loop(books, state):
    sacct, recording = Sacct(), Recording()
    for task, start in enumerate(range(0, 1800, 600)):
        sacct.run(f"7_{task}", start, start + 600, raw=10 + task, state=state)
        recording.gpu(0, start, start + 600, hpc_job=10 + task, **IDLE)
    assert found(books.ingest(sacct, recording)) == ({("crash_loop", "7"): 0.5} if state == "FAILED" else {})


def test_a_cloud_node_is_idle_only_while_none_of_its_cards_is_held(books):
    recording = Recording().gpu(0, 0, HOUR, "a/p", util=80).gpu(0, HOUR, 3 * HOUR, util=0).gpu(1, 0, 3 * HOUR, util=0)
    recording.gpu(2, 0, 3 * HOUR, node="owned", util=0)
    books.configure('[[cloud_node]]\nnodes = "n1"\nper_hour = 10').ingest(recording)
    assert found(books) == found(books, rate=1) == {("idle_cloud_node", "n1"): 4}
    assert books.ledger.waste().totals["cost"] == 20


def test_a_holder_is_not_idle_while_a_card_of_its_node_works_with_no_holder(books):
    recording = Recording().gpu(0, 0, 3 * HOUR, "a/p", util=0).gpu(1, 0, 3 * HOUR, util=pausing((60, 180)))
    books.ingest(recording.gpu(2, 0, 3 * HOUR, "b/q", node="n2", util=0))
    leads = {("maybe_wrong_card", "a/p"): 0, ("busy_without_holder", "n1"): 0}
    assert found(books) == {("held_idle", "a/p"): 2, ("held_idle", "b/q"): 3} | leads


@pytest.mark.parametrize(("strategy", "code"), [("mps", "maybe_wrong_card"), ("time-slicing", "held_idle")])
def test_under_mps_a_holder_may_work_on_a_card_that_another_holds(books, strategy, code):
    sharing = {"label_nvidia_com_gpu_replicas": 4, "label_nvidia_com_gpu_sharing_strategy": strategy}
    recording = Recording().node("labels", 1, 0, HOUR, **sharing).pod("a/p", 0, HOUR).pod("b/q", 0, HOUR)
    books.ingest(recording.gpu(0, 0, HOUR, "a/p", util=0).gpu(1, 0, HOUR, "b/q", util=80))
    assert list(found(books)) == [(code, "a/p")]


@pytest.mark.parametrize(
    ("watts", "settings", "is_idle"), [(40, "", True), (200, "", False), (200, '[waste.idle_watts]\n"*" = 220', True)]
)
def test_an_unknown_model_that_draws_much_power_is_not_idle(books, watts, settings, is_idle):
    books.configure(settings).ingest(Recording().gpu(0, 0, HOUR, "a/p", model="New", util=0, power=restless(watts)))
    assert found(books) == ({("held_idle", "a/p"): 1} if is_idle else {})
